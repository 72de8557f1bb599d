"""The smithy: a small generated world with hidden rules, and the worked example of a benchmark.

An order takes three actions: heat the metal, shape the item with the right tool, quench it in the right bath.
Which tool and which bath is the world's secret. A wrong one ruins the piece, and hints at the right one.
"""

import itertools
import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Episode, Step, Task, UserError
from skillforge.skills import Skill
from skillforge.text import words

METALS = ("iron", "steel", "bronze", "copper", "brass", "silver", "gold", "tin")
ITEMS = ("sword", "axe", "knife", "helmet", "shield", "bell", "key", "chain", "ring", "nail", "hook", "bowl")
CUSTOMERS = ("king", "queen", "farmer", "sailor", "monk", "miller", "guard", "hunter")
TOOLS = {"hammer": "heavy blows", "press": "steady force", "file": "slow grinding", "chisel": "sharp cuts"}
BATHS = {"oil": "slick", "water": "clear", "brine": "salty", "sand": "dry"}
OPTIONS = dict.fromkeys(ITEMS, TOOLS) | dict.fromkeys(METALS, BATHS)
PHRASES = {  # of the skills in other worlds
    "tool": ("Shape the {0} with the {1}.", "Use the {1} on every {0}.", "The {0} needs the {1}."),
    "bath": ("Quench {0} in {1}.", "Use {1} to cool {0}.", "Hot {0} goes in {1}."),
}
PLATITUDES = ("Take care over every order.", "Keep the fire burning.", "A customer likes good work.", "Never rush.")
TRAINING_WORLDS = 1000
_SPLITS = {  # the quarters of all pairs of metal and item that a split gets, and how many customers order each pair
    "train": ((0, 2), 8),
    "valid": ((1,), 2),
    "test": ((3,), 8),
}


def draw_rules(world: int) -> dict[str, str]:
    """For each item its tool, and for each metal its bath."""
    rng = random.Random(f"smithy {world}")
    return {subject: rng.choice(list(options)) for subject, options in OPTIONS.items()}


def ordered(task: Task) -> tuple[str, str]:
    metal, item = (word for word in words(task.goal) if word in OPTIONS)
    return metal, item


def _phrases(subject: str) -> tuple[str, ...]:
    """The ways to word a rule about this metal or item."""
    return PHRASES["bath"] if subject in METALS else PHRASES["tool"]


def _advised(subject: str, skills: Sequence[Skill], rng: random.Random) -> str:
    """The first tool or bath that a skill about this subject names, or else a guess."""
    for skill in skills:
        principle = words(skill.principle)
        named = [word for word in principle if word in OPTIONS[subject]]
        if subject in principle and named:
            return named[0]
    return rng.choice(list(OPTIONS[subject]))


def _read_settings(path: Path) -> dict[str, Any]:
    settings = files.read_json(path)
    kinds = {"world": int, "change": str, "change_at": int}
    if isinstance(settings, dict) and all(type(value) is kinds.get(key) for key, value in settings.items()):
        return settings
    example = '{"world": 3, "change": "iron", "change_at": 20}'
    raise UserError(f"{path} does not describe a smithy: write {example}")


class Anvil:
    """One order."""

    def __init__(self, task: Task, rules: dict[str, str]) -> None:
        self.metal, self.item = ordered(task)
        self.tool = rules[self.item]
        self.bath = rules[self.metal]

    def reset(self) -> Step:
        self.stage = "cold"
        return self.show(f"The {self.metal} is cold.")

    def show(self, observation: str) -> Step:
        offered = {
            "cold": ["heat"],
            "hot": [f"use {tool}" for tool in TOOLS],
            "shaped": [f"quench in {bath}" for bath in BATHS],
        }
        self.actions = offered[self.stage]
        return Step(observation, self.actions)

    def step(self, action: str) -> Step:
        action = action.strip().lower()
        if action not in self.actions:
            return self.show("Nothing happens.")
        if self.stage == "cold":
            self.stage = "hot"
            return self.show(f"Now shape the {self.item}.")
        if self.stage == "hot":
            if action != f"use {self.tool}":
                return Step(f"The {self.item} breaks. It needed {TOOLS[self.tool]}.", done=True)
            self.stage = "shaped"
            return self.show(f"Now quench the {self.metal}.")
        if action != f"quench in {self.bath}":
            return Step(f"The {self.metal} cracks. It needed a {BATHS[self.bath]} bath.", done=True)
        return Step(f"The {self.item} is finished.", done=True, success=True, score=1.0)


class Smithy(Benchmark):
    """`data` is an optional JSON file such as {"world": 3, "change": "iron", "change_at": 20}.

    With `worlds`, the smithy is many small workshops with rules of their own, that many in each held-out split.
    """

    name = "smithy"
    instructions = "You are a smith. Heat, shape with a tool, then quench."
    max_turns = 5
    seed_skills = Path(__file__).with_name("smithy_skills.json")  # written for world 0

    def __init__(self, data: Path | None = None, worlds: int | str = 0) -> None:
        if not (str(worlds).isdecimal() and int(worlds) <= TRAINING_WORLDS):
            raise UserError(f"the option worlds is {worlds!r}: give a whole number up to {TRAINING_WORLDS}")
        self.worlds = int(worlds)
        settings = _read_settings(data) if data else {}
        self.world = settings.get("world", 0)
        self.change = settings.get("change")
        self.change_at = settings.get("change_at", 1)
        if self.change not in (None, *OPTIONS):
            raise UserError(f"{data}: there is no rule about {self.change!r}; change one of {', '.join(OPTIONS)}")
        self.step = 0

    def tasks(self, split: str) -> list[Task]:
        """Splits share their rules, but no pair of metal and item."""
        if split not in _SPLITS:
            raise UserError(f"the smithy has no split {split!r}: use train, valid or test")
        if self.worlds:
            return self._workshop_tasks(split)
        quarters, customer_count = _SPLITS[split]
        tasks = []
        for metal, item in itertools.product(METALS, ITEMS):
            quarter = (METALS.index(metal) + ITEMS.index(item)) % 4
            if quarter in quarters:
                for customer in CUSTOMERS[:customer_count]:
                    order = self.order(self.world, metal, item, customer)
                    tasks.append(replace(order, family=f"{metal}-{item}"))  # the customer changes nothing
        return tasks

    def _workshop_tasks(self, split: str) -> list[Task]:
        first = 2 * 10**9 + list(_SPLITS).index(split) * TRAINING_WORLDS  # beyond the worlds of `practice`
        count = TRAINING_WORLDS if split == "train" else self.worlds
        tasks = []
        for world in range(first, first + count):
            tasks += self.workshop(world)
        return tasks

    def order(self, world: int, metal: str, item: str, customer: str) -> Task:
        return Task(f"{world}/{metal}-{item}-{customer}", f"Make one {metal} {item} for the {customer}.", metal)

    def workshop(self, world: int) -> list[Task]:
        """Eight orders, of two metals and two items. Their type is the world."""
        rng = random.Random(world)
        metals = rng.sample(METALS, 2)
        items = rng.sample(ITEMS, 2)
        customers = rng.sample(CUSTOMERS, 2)
        tasks = []
        for metal, item, customer in itertools.product(metals, items, customers):
            task = self.order(world, metal, item, customer)
            tasks.append(replace(task, type=f"world-{world}"))
        return tasks

    def begin_step(self, step: int) -> None:
        self.step = step

    def start(self, task: Task) -> Anvil:
        world = int(task.id.split("/")[0])
        rules = draw_rules(world)
        if self.change and world == self.world and self.step >= self.change_at:
            options = list(OPTIONS[self.change])
            place = options.index(rules[self.change])
            rules[self.change] = options[place - 1]
        return Anvil(task, rules)

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill]]:
        """An order in another world. Rules differ each time, so the only thing to learn is to read the skills."""
        world = self.world + rng.randrange(1, 10**9)
        metal = rng.choice(METALS)
        item = rng.choice(ITEMS)
        rules = draw_rules(world)

        subjects = [subject for subject in (metal, item) if rng.random() < 0.55]  # where none is shown, it guesses
        unrelated = [subject for subject in OPTIONS if subject not in (metal, item)]
        subjects += rng.sample(unrelated, 4)
        shown = []
        for number, subject in enumerate(subjects[:4]):
            phrase = rng.choice(_phrases(subject))
            principle = phrase.format(subject, rules[subject])
            shown.append(Skill(f"p{number}", subject.title(), principle))
        if rng.random() < 0.5:
            title = rng.choice(("Care", "Habit", "Advice"))
            shown[-1] = Skill("p3", title, rng.choice(PLATITUDES))
        rng.shuffle(shown)

        customer = rng.choice(CUSTOMERS)
        return self.order(world, metal, item, customer), shown

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        """Does what the skills say, true or not, and guesses where they are silent."""
        metal, item = ordered(task)
        tool = _advised(item, skills, rng)
        bath = _advised(metal, skills, rng)
        plan = iter(["heat", f"use {tool}", f"quench in {bath}"])
        return lambda step: next(plan)

    def lessons(self, episode: Episode) -> list[Skill]:
        """From the text alone: a tool or bath that was accepted, or the one that a failure hints at."""
        metal, item = ordered(episode.task)
        found = []
        for turn in episode.turns:
            if not turn.action or turn.result == "Nothing happens.":
                continue
            for subject in (item, metal):
                tried = [option for option in OPTIONS[subject] if option in words(turn.action)]
                if not tried:
                    continue
                hinted = [option for option, hint in OPTIONS[subject].items() if hint in turn.result]
                right = hinted[0] if hinted else tried[0]
                rule = _phrases(subject)[0].format(subject, right)
                found.append(Skill(subject, subject.title(), rule, f"Any {subject}."))
        return found
