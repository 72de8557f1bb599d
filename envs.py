"""Load a benchmark by name or from your own file, and play one by hand. The smithy below is the worked example.

python envs.py play --env smithy
python envs.py download alfworld
"""

import importlib
import importlib.util
import inspect
import itertools
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import tyro

from skillforge import files, skills
from skillforge.episodes import Benchmark, Episode, Expert, Step, Task
from skillforge.errors import UserError
from skillforge.flags import Common, launch
from skillforge.skills import Skill, words

# The smithy. An order takes three actions: heat the metal, shape the item with the right tool, quench it in the
# right bath. Which tool and which bath is the world's secret. A wrong one ruins the piece, and hints at the right one.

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


def draw_rules(world: int) -> dict[str, str]:
    """For each item its tool, and for each metal its bath."""
    rng = random.Random(f"smithy {world}")
    return {subject: rng.choice(list(options)) for subject, options in OPTIONS.items()}


def ordered(task: Task) -> tuple[str, str]:
    metal, item = (word for word in words(task.goal) if word in OPTIONS)
    return metal, item


class Anvil:
    """One order."""

    def __init__(self, task: Task, rules: dict[str, str]) -> None:
        self.metal, self.item = ordered(task)
        self.tool, self.bath = rules[self.item], rules[self.metal]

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
    seed_skills = Path(skills.__file__).parent / "seeds" / "smithy.json"  # written for world 0

    def __init__(self, data: Path | None = None, worlds: int | str = 0) -> None:
        if not (str(worlds).isdecimal() and int(worlds) <= TRAINING_WORLDS):
            raise UserError(f"the option worlds is {worlds!r}: give a whole number up to {TRAINING_WORLDS}")
        self.worlds = int(worlds)
        settings = files.read_json(data) if data else {}
        kinds = {"world": int, "change": str, "change_at": int}
        if not isinstance(settings, dict) or any(type(value) is not kinds.get(key) for key, value in settings.items()):
            raise UserError(
                f'{data} does not describe a smithy: write {{"world": 3, "change": "iron", "change_at": 20}}'
            )
        self.world, self.change, self.change_at = (
            settings.get("world", 0),
            settings.get("change"),
            settings.get("change_at", 1),
        )
        if self.change not in (None, *OPTIONS):
            raise UserError(f"{data}: there is no rule about {self.change!r}; change one of {', '.join(OPTIONS)}")
        self.step = 0

    def tasks(self, split: str) -> list[Task]:
        """Splits share their rules, but no pair of metal and item."""
        shares = {"train": ((0, 2), 8), "valid": ((1,), 2), "test": ((3,), 8)}
        if split not in shares:
            raise UserError(f"the smithy has no split {split!r}: use train, valid or test")
        if self.worlds:
            first = 2 * 10**9 + list(shares).index(split) * TRAINING_WORLDS  # beyond the worlds of `practice`
            count = TRAINING_WORLDS if split == "train" else self.worlds
            return [task for world in range(first, first + count) for task in self.workshop(world)]
        quarters, customers = shares[split]
        pairs = [
            (metal, item) for m, metal in enumerate(METALS) for i, item in enumerate(ITEMS) if (m + i) % 4 in quarters
        ]
        return [self.order(self.world, *pair, customer) for pair in pairs for customer in CUSTOMERS[:customers]]

    def order(self, world: int, metal: str, item: str, customer: str) -> Task:
        return Task(f"{world}/{metal}-{item}-{customer}", f"Make one {metal} {item} for the {customer}.", metal)

    def workshop(self, world: int) -> list[Task]:
        """Eight orders, of two metals and two items. Their type is the world."""
        rng = random.Random(world)
        orders = itertools.product(*(rng.sample(names, 2) for names in (METALS, ITEMS, CUSTOMERS)))
        return [replace(self.order(world, *order), type=f"world-{world}") for order in orders]

    def begin_step(self, step: int) -> None:
        self.step = step

    def start(self, task: Task) -> Anvil:
        world = int(task.id.split("/")[0])
        rules = draw_rules(world)
        if self.change and world == self.world and self.step >= self.change_at:
            options = list(OPTIONS[self.change])
            rules[self.change] = options[options.index(rules[self.change]) - 1]
        return Anvil(task, rules)

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill]]:
        """An order in another world. Rules differ each time, so the only thing to learn is to read the skills."""
        world, metal, item = self.world + rng.randrange(1, 10**9), rng.choice(METALS), rng.choice(ITEMS)
        rules = draw_rules(world)
        subjects = [subject for subject in (metal, item) if rng.random() < 0.55]  # where none is shown, it guesses
        subjects += rng.sample([subject for subject in OPTIONS if subject not in (metal, item)], 4)
        shown = []
        for number, subject in enumerate(subjects[:4]):
            kind = "bath" if subject in METALS else "tool"
            shown.append(
                Skill(f"p{number}", subject.title(), rng.choice(PHRASES[kind]).format(subject, rules[subject]))
            )
        if rng.random() < 0.5:
            shown[-1] = Skill("p3", rng.choice(("Care", "Habit", "Advice")), rng.choice(PLATITUDES))
        rng.shuffle(shown)
        return self.order(world, metal, item, rng.choice(CUSTOMERS)), shown

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        """Does what the skills say, true or not, and guesses where they are silent."""

        def advised(subject: str) -> str:
            about = [words(skill.principle) for skill in skills if subject in words(skill.principle)]
            named = [word for principle in about for word in principle if word in OPTIONS[subject]]
            return named[0] if named else rng.choice(list(OPTIONS[subject]))

        metal, item = ordered(task)
        plan = iter(["heat", f"use {advised(item)}", f"quench in {advised(metal)}"])
        return lambda step: next(plan)

    def lessons(self, episode: Episode) -> list[Skill]:
        """From the text alone: a tool or bath that was accepted, or the one that a failure hints at."""
        found = []
        for turn, subject in itertools.product(episode.turns, reversed(ordered(episode.task))):
            tried = [option for option in OPTIONS[subject] if option in words(turn.action or "")]
            hinted = [option for option, hint in OPTIONS[subject].items() if hint in turn.result]
            if tried and turn.result != "Nothing happens.":
                rule = PHRASES["bath" if subject in METALS else "tool"][0].format(subject, (hinted or tried)[0])
                found.append(Skill(subject, subject.title(), rule, f"Any {subject}."))
        return found


B = TypeVar("B", bound=Benchmark)
BUILT_IN = {"alfworld": "ALFWorld", "webshop": "WebShop", "search": "Search", "reasoning": "Reasoning"}  # in tasks/


def find(name: str) -> type[Benchmark]:
    """A built-in benchmark, or the one subclass of Benchmark in your own .py file."""
    if name == "smithy":
        return Smithy
    if name in BUILT_IN:
        return getattr(importlib.import_module(f"skillforge.tasks.{name}"), BUILT_IN[name])
    path = Path(name).expanduser()
    spec = importlib.util.spec_from_file_location(f"user_env_{path.stem}", path)
    if not (spec and spec.loader and path.is_file()):
        raise UserError(
            f"there is no benchmark {name!r}: use smithy, {', '.join(BUILT_IN)}, or the path of your own .py file"
        )
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    spec.loader.exec_module(module)
    classes = {x for x in vars(module).values() if isinstance(x, type) and x.__module__ == spec.name}
    benchmarks = [x for x in classes if issubclass(x, Benchmark)]
    if len(benchmarks) != 1:
        raise UserError(
            f"{path} defines {len(benchmarks)} subclasses of skillforge.episodes.Benchmark: define exactly one"
        )
    if not inspect.signature(benchmarks[0]).parameters:
        raise UserError(f"{path}: {benchmarks[0].__name__} is given --data when it is made; write __init__(self, data)")
    return benchmarks[0]


def load(name: str | Path, data: str | Path | None = None, **options: Any) -> Benchmark:
    """`options` are the further parameters of the benchmark's __init__."""
    return build(find(str(name)), data, options)


def build(kind: type[B], data: str | Path | None, options: dict[str, Any]) -> B:
    known = list(inspect.signature(kind).parameters)[1:]
    if unknown := sorted(set(options) - set(known)):
        raise UserError(
            f"{kind.name} has no option {unknown[0]!r}: " + (f"use {', '.join(known)}" if known else "drop it")
        )
    return kind(Path(data).expanduser() if data else None, **options)


def options(flags: "Common | Play") -> dict[str, str]:
    chosen = {}
    for key, equals, value in (option.partition("=") for option in flags.env_options):
        if not equals or key in ("name", "data"):
            raise UserError(f"--env-options has {key!r}: write the benchmark's own choices, each as KEY=VALUE")
        chosen[key.replace("-", "_")] = value
    return chosen


def from_flags(flags: "Common | Play") -> Benchmark:
    return load(flags.env, flags.data, **options(flags))


@dataclass
class Play:
    """Play one task by hand."""

    env: str = "smithy"
    """A benchmark's name, or the path of your own .py file."""
    data: Path | None = None
    """The benchmark's data."""
    env_options: tuple[str, ...] = ()
    """The benchmark's own choices, each as KEY=VALUE."""
    split: str | None = None
    """Default: the training split."""
    task: int = 0
    """Its place in the split, from 0."""


def play(flags: Play) -> None:
    benchmark = from_flags(flags)
    tasks = benchmark.tasks(flags.split or benchmark.train_split)
    if flags.task >= len(tasks):
        raise UserError(f"--task is {flags.task} and the split has {len(tasks)} tasks: give a lower number")
    print(f"{benchmark.instructions}\nTask: {tasks[flags.task].goal}\n")
    env = benchmark.start(tasks[flags.task])
    try:
        step = env.reset()
        while not step.done:
            print(step.observation + (f"\n[{' | '.join(step.actions)}]" if step.actions else ""))
            step = env.step(input("> "))
        print(f"{step.observation}\n{'You won.' if step.success else 'You lost.'}")
    except EOFError:
        print()
    finally:
        getattr(env, "close", lambda: None)()


@dataclass
class Download:
    """Fetch a benchmark's official data, unless it is already there."""

    env: tyro.conf.Positional[Literal["alfworld"]]
    data: Path | None = None
    """Where to put it. Default: where --data looks by default."""
    url: str | None = None
    """A mirror of the official archive."""


def download(flags: Download) -> None:
    from skillforge.tasks import alfworld

    print(f"The games are in {alfworld.download(flags.data, flags.url or alfworld.GAMES_URL)}")


@dataclass
class Almanac:
    """Write the small generated corpus of ./run.sh selfplay, with its test questions."""

    out: Path
    """A new folder."""
    edition: Literal["main", "warm-up"] = "main"
    """The two share no person and no relation."""


def write_almanac(flags: Almanac) -> None:
    from skillforge.tasks import almanac

    almanac.write(flags.edition, flags.out)


if __name__ == "__main__":
    launch({Play: play, Download: download, Almanac: write_almanac}, __doc__)
