"""The WebShop benchmark: its options, and its goals as tasks."""

from __future__ import annotations

import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Task, UserError
from skillforge.tasks.webshop.catalogue import Catalogue
from skillforge.tasks.webshop.expert import Shopper
from skillforge.tasks.webshop.goals import draw_prices_and_goals, product_split, usual_split
from skillforge.tasks.webshop.pages import Visit
from skillforge.tasks.webshop.sources import GET_DATA, find_sources

if TYPE_CHECKING:
    from skillforge.skills import Skill


def check_option(name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise UserError(f"webshop has no {name}={value}: choose {' or '.join(allowed)}")


class WebShop(Benchmark):
    name = "webshop"
    instructions = "Buy the product that fits the task. Commands: search[words], click[text]. End with click[buy now]."
    max_turns = 15
    shows_reward = True
    thread_safe = False
    seed_skills = Path(__file__).parents[2] / "seeds" / "webshop.json"

    def __init__(
        self, data: Path | None = None, goals: str = "synthetic", split: str = "usual", goal_seed: str = "0"
    ) -> None:
        super().__init__(data)
        check_option("goals", goals, ("synthetic", "human"))
        check_option("split", split, ("usual", "product"))
        if not re.fullmatch(r"[0-9]{1,18}", str(goal_seed)):
            raise UserError(f"webshop has no goal_seed={goal_seed}: give a whole number, such as 0")
        seed = int(goal_seed)
        sources = find_sources(data)
        source = sources.human if goals == "human" else sources.attributes
        if not source.is_file():
            raise UserError(f"{source} is missing: {GET_DATA}")
        self.catalogue = Catalogue(sources, goals)
        self.prices, self.goals = draw_prices_and_goals(self.catalogue, seed)
        if not self.goals:
            raise UserError(f"{source} has no instruction for any product of {sources.items.name}: {GET_DATA}")
        self.splits = usual_split(self.goals) if split == "usual" else product_split(self.goals, seed)
        self.id_prefix = f"{goals}-{seed}/"
        self.settings = {"goals": goals, "split": split, "goal_seed": seed, "products": len(self.prices)}

    def task(self, place: int) -> Task:
        goal = self.goals[place]
        return Task(f"{self.id_prefix}{place}", goal.text(), goal.instruction.category)

    def tasks(self, split: str) -> list[Task]:
        if split not in self.splits:
            raise UserError(f"webshop has no split {split!r}: choose one of train, valid, test")
        if not self.splits[split]:
            remedy = "more products"
            if self.settings["split"] == "usual":
                remedy += ", or --env-options split=product"
            raise UserError(f"webshop's {len(self.goals)} goals leave none for {split!r}: use {remedy}")
        return [self.task(place) for place in self.splits[split]]

    def place(self, task: Task) -> int:
        place = task.id.removeprefix(self.id_prefix)
        in_range = place.isdecimal() and int(place) < len(self.goals)
        if not in_range or self.task(int(place)) != task:
            raise UserError(f"{task.id} is not a task of this shop: check --data and --env-options")
        return int(place)

    def start(self, task: Task) -> Visit:
        return Visit(self.catalogue, self.prices, self.goals[self.place(task)])

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.place(task) not in self.splits["train"]:
            raise UserError(f"{task.id} is held out: the expert plays training tasks only")
        return Shopper(task.goal)
