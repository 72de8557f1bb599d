"""The WebShop benchmark: its goals as tasks, their splits, and a scripted shopper for the warm-up to imitate."""

from __future__ import annotations

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Step, Task, UserError
from skillforge.skills import Skill
from skillforge.tasks.webshop.catalogue import Catalogue
from skillforge.tasks.webshop.products import GET_DATA, find_sources
from skillforge.tasks.webshop.shop import NO_LIMIT, Goal, Visit, draw_prices_and_goals

HELD_OUT = 500  # goals in `test`, and again in `valid`
GOALS_PER_PRODUCT = 20  # at most, in the split by product
EXPERT_TRIES = 3  # products that the expert opens before it settles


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


def check_option(name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise UserError(f"webshop has no {name}={value}: choose {' or '.join(allowed)}")


class WebShop(Benchmark):
    name = "webshop"
    instructions = "Buy the product that fits the task. Commands: search[words], click[text]. End with click[buy now]."
    max_turns = 15
    shows_reward = True
    thread_safe = False
    seed_skills = Path(__file__).with_name("skills.json")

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

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The original shop ignores `Click[...]`, so SkillRL lower-cases each reply for it."""
        return super().read_action(reply.lower(), finished)

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.place(task) not in self.splits["train"]:
            raise UserError(f"{task.id} is held out: the expert plays training tasks only")
        return Shopper(task.goal)


class Shopper:
    """The expert. It sees the goal and the pages: it buys the first affordable result that has the goal's options."""

    def __init__(self, goal: str) -> None:
        request = goal.lower().removeprefix("find me ")
        self.wish, _, limit = request.partition(", and price lower than ")
        self.limit = float(limit.split()[0]) if limit else NO_LIMIT
        self.named = re.findall(r"\w: (.+?)(?=, and [^:,]+: |$)", self.wish)  # the values in "color: red, and size: s"
        self.plan = self.actions()

    def __call__(self, step: Step) -> str:
        self.page = step
        return next(self.plan, "click[back to search]")

    def actions(self) -> Iterator[str]:
        query = self.wish.replace("[", "").replace("]", "")
        yield f"search[{query}]"
        for tries, asin in enumerate(self.affordable()[:EXPERT_TRIES]):
            if tries > 0:
                yield "click[< prev]"
            yield f"click[{asin.lower()}]"
            if all(f"click[{value}]" in self.page.actions for value in self.named):
                break
        values = self.named or self.mentioned()
        for value in values:
            yield f"click[{value}]"
        yield "click[buy now]"

    def affordable(self) -> list[str]:
        results = re.findall(r"\[SEP\] (\w+) \[SEP\] .*?\$([\d.]+)(?= to \$| \[SEP\]|$)", self.page.observation)
        within_limit = [asin for asin, price in results if float(price) <= self.limit]
        if within_limit:
            return within_limit
        return [asin for asin, _ in results]

    def mentioned(self) -> list[str]:
        """The page's option values that a goal in free wording contains."""
        found = []
        for action in self.page.actions[6:]:  # six buttons come first
            value = action.removeprefix("click[").removesuffix("]")
            if re.search(rf"(?<![\w.-]){re.escape(value)}(?!\w)", self.wish):
                found.append(value)
        longest = []  # "navy blue", and not also "blue"
        for value in found:
            inside_another = any(value != other and value in other for other in found)
            if not inside_another:
                longest.append(value)
        return longest
