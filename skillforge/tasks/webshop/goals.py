"""WebShop's goals: drawing them and the prices from a seed, and dividing them into splits."""

from __future__ import annotations

import itertools
import random
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from skillforge.tasks.webshop.catalogue import Catalogue
from skillforge.tasks.webshop.products import Instruction

HELD_OUT = 500  # goals in `test`, and again in `valid`
GOALS_PER_PRODUCT = 20  # at most, in the split by product
NO_LIMIT = 1_000_000

Option = tuple[str, str] | str  # a synthetic goal's (name, value), or a human goal's value


class Goal(NamedTuple):
    instruction: Instruction
    options: Sequence[Option]
    limit: int

    def text(self) -> str:
        text = self.instruction.text
        pairs = [": ".join(option) for option in self.options if isinstance(option, tuple)]
        if pairs:
            text += " with " + ", and ".join(pairs)
        if self.limit < NO_LIMIT:
            text += f", and price lower than {self.limit:.2f} dollars"
        return text


def draw_limit(price: float, rng: random.Random) -> int:
    """The higher of two of the next four multiples of ten."""
    next_ten = int(price // 10) * 10 + 10
    above = range(next_ten, 1000, 10)[:4]
    if len(above) < 2:
        return NO_LIMIT
    return max(rng.sample(above, 2))


def goals_of(instruction: Instruction, limit: int) -> list[Goal]:
    """A human instruction is one goal. A synthetic one is a goal for each combination of the product's options."""
    if isinstance(instruction.options, list):
        return [Goal(instruction, instruction.options, limit)]
    groups = []
    for name, values in sorted(instruction.options.items()):
        groups.append([(name, value) for value in values])
    return [Goal(instruction, options, limit) for options in itertools.product(*groups)]


def draw_prices_and_goals(catalogue: Catalogue, seed: int) -> tuple[list[float], list[Goal]]:
    """The draws come in the original's order, so that a seed gives the same shop here and there."""
    rng = random.Random(seed)
    prices = []
    for ends in catalogue.prices:
        if len(ends) == 2:
            prices.append(rng.uniform(*ends))
        else:
            prices.append(ends[0])
    goals = []
    for instruction in catalogue.instructions:
        limit = draw_limit(prices[instruction.product], rng)
        goals += goals_of(instruction, limit)
    random.Random(seed).shuffle(goals)
    return prices, goals


def usual_split(goals: Sequence[Goal]) -> dict[str, Sequence[int]]:
    places = range(len(goals))
    rest = places[HELD_OUT:]
    return {"train": rest[:-HELD_OUT], "valid": rest[-HELD_OUT:], "test": places[:HELD_OUT]}


def product_split(goals: Sequence[Goal], seed: int) -> dict[str, Sequence[int]]:
    """No product is in two splits, and none outweighs the others: ten of them make 40% of the usual goals."""
    by_product = defaultdict(list)
    for place, goal in enumerate(goals):
        by_product[goal.instruction.product].append(place)
    groups = [by_product[product][:GOALS_PER_PRODUCT] for product in sorted(by_product)]
    random.Random(seed).shuffle(groups)
    splits: dict[str, Sequence[int]] = {}
    for name in ("test", "valid"):
        places: list[int] = []
        for _ in range(len(by_product) // 5):  # a small shop keeps three fifths of its products for training
            if len(places) < HELD_OUT:
                places += groups.pop()
        splits[name] = sorted(places[:HELD_OUT])
    splits["train"] = sorted(itertools.chain.from_iterable(groups))
    return splits
