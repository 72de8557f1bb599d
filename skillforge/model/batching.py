"""Dealing rows out to the ranks, and into micro-batches."""

from collections.abc import Sequence
from itertools import pairwise

from skillforge import ranks
from skillforge.episodes import Row


def common_length(a: list[int], b: list[int]) -> int:
    for place, (token, other) in enumerate(zip(a, b, strict=False)):
        if token != other:
            return place
    return min(len(a), len(b))


def new_tokens(sequences: Sequence[list[int]], pack: bool) -> list[int]:
    """What each sequence adds to the one before it."""
    return [len(ids) - (common_length(before, ids) if pack else 0) for before, ids in pairwise([[], *sequences])]


def own_share(rows: Sequence[Row], pack: bool) -> list[tuple[Row, int]]:
    """This rank's rows, each with its cost in new tokens. Sorting brings rows with a common prefix together."""
    rows = sorted(rows, key=lambda row: row.ids)
    costs = new_tokens([row.ids for row in rows], pack)
    # Lay the costs end to end and cut them into equal runs. A row goes to the rank whose run holds its middle.
    run_length = (sum(costs) + 1) / ranks.count()
    share = []
    start = 0
    for row, cost in zip(rows, costs, strict=True):
        if (start + cost / 2) // run_length == ranks.rank():
            share.append((row, cost))
        start += cost
    return share


def split_rows(rows: Sequence[Row], budget: int, pack: bool) -> list[list[Row]]:
    """This rank's micro-batches, of up to `budget` distinct tokens. A longer row is never cut."""
    batches: list[list[Row]] = []
    used = 0
    for row, cost in own_share(rows, pack):
        if pack and batches and used + cost <= budget:
            batches[-1].append(row)
            used += cost
        else:
            batches.append([row])
            used = len(row.ids)
    return batches
