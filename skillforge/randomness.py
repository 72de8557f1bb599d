"""All randomness is derived from --seed and a purpose, so a resumed run has no random state to restore."""

import random
from collections.abc import Sequence
from typing import TypeVar

from skillforge.errors import UserError

T = TypeVar("T")


def derive_seed(*names: object) -> int:
    return random.Random(repr(names)).getrandbits(62)


def draw_tasks(tasks: Sequence[T], start: int, count: int, seed: int) -> list[T]:
    """Places `start` to `start + count` of an endless order: every task once, then again, shuffled anew each time."""
    if not tasks:
        raise UserError("the training split has no tasks: check --data")
    epoch, offset = divmod(start, len(tasks))
    order: list[T] = []
    while len(order) < offset + count:
        order += random.Random(derive_seed(seed, epoch)).sample(tasks, len(tasks))
        epoch += 1
    return order[offset : offset + count]
