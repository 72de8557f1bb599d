"""Load a benchmark by name or from your own file, and play one by hand.

    python envs.py play --env smithy
    python envs.py download alfworld

skillforge/tasks/smithy.py is a worked example of a benchmark.
"""

import importlib.util
import inspect
import pkgutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, TypeVar

import tyro

from skillforge.benchmark import Benchmark
from skillforge.config import AtLeastZero, ModelFlags, RunFlags, check_values, launch
from skillforge.episodes import UserError
from skillforge.guard import guard
from skillforge.masking import hide_secrets
from skillforge.tools import declarations

B = TypeVar("B", bound=Benchmark)
T = TypeVar("T")
BUILT_IN = {  # each is imported only when it is asked for
    "smithy": "skillforge.tasks.smithy:Smithy",
    "alfworld": "skillforge.tasks.alfworld.benchmark:ALFWorld",
    "webshop": "skillforge.tasks.webshop.benchmark:WebShop",
    "search": "skillforge.tasks.search.benchmark:Search",
    "reasoning": "skillforge.tasks.reasoning:Reasoning",
    "answers": "skillforge.tasks.answers:Answers",
    "sql": "skillforge.tasks.sql:Sql",
}


def import_file(path: Path, name: str) -> ModuleType | None:
    """Run a user's file as the module `name`. None if there is no such .py file."""
    spec = importlib.util.spec_from_file_location(name, path)
    if not (spec and spec.loader and path.is_file()):
        return None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.resolve().parent))  # for the modules beside it
    spec.loader.exec_module(module)
    return module


def subclasses_in(module: ModuleType, base: type[T]) -> list[type[T]]:
    """Those that the module defines, and not those that it imports."""
    classes = {thing for thing in vars(module).values() if isinstance(thing, type)}
    return [kind for kind in classes if kind.__module__ == module.__name__ and issubclass(kind, base)]


def find(name: str) -> type[Benchmark]:
    """A built-in benchmark, or the one subclass of Benchmark in your own .py file."""
    if name in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[name])
    path = Path(name).expanduser()
    module = import_file(path, f"user_env_{path.stem}")
    if module is None:
        raise UserError(f"there is no benchmark {name!r}: use {', '.join(BUILT_IN)}, or the path of your own .py file")
    hide_secrets(path.read_text(errors="replace"), is_code=True)  # so that its keys are known if an error quotes one

    benchmarks = subclasses_in(module, Benchmark)
    if len(benchmarks) != 1:
        raise UserError(f"{path} defines {len(benchmarks)} subclasses of skillforge.Benchmark: define exactly one")
    if not inspect.signature(benchmarks[0]).parameters:
        raise UserError(f"{path}: {benchmarks[0].__name__} is given --data when it is made; write __init__(self, data)")
    return benchmarks[0]


def load(name: str | Path, data: str | Path | None = None, **options: Any) -> Benchmark:
    """`options` are the further parameters of the benchmark's __init__."""
    return build(find(str(name)), data, options)


def build(kind: type[B], data: str | Path | None, options: dict[str, Any]) -> B:
    known = list(inspect.signature(kind).parameters)[1:]
    unknown = sorted(set(options) - set(known))
    if unknown:
        remedy = f"use {', '.join(known)}" if known else "drop it"
        raise UserError(f"{kind.name} has no option {unknown[0]!r}: {remedy}")
    return kind(Path(data).expanduser() if data else None, **options)


def options(pairs: tuple[str, ...]) -> dict[str, str]:
    chosen = {}
    for option in pairs:
        key, equals, value = option.partition("=")
        if not equals or key in ("name", "data"):
            raise UserError(f"--env-options has {key!r}: write the benchmark's own choices, each as KEY=VALUE")
        chosen[key.replace("-", "_")] = value
    return chosen


def from_flags(flags: RunFlags, concurrency: int = ModelFlags.concurrency) -> Benchmark:
    benchmark = load(flags.env, flags.data, **options(flags.env_options))
    declarations(benchmark)  # so that a wrong tool shows now
    if flags.env not in BUILT_IN:
        workers = flags.env_workers or (concurrency if concurrency > ModelFlags.concurrency else 1)
        guard(benchmark, flags.env_timeout, workers)
    return benchmark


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
    """The split that the task is in. Default: the training split."""
    task: AtLeastZero = 0
    """The task's place in the split, from 0."""


def play(flags: Play) -> None:
    check_values(flags)
    benchmark = load(flags.env, flags.data, **options(flags.env_options))
    tasks = benchmark.tasks(flags.split or benchmark.train_split)
    if flags.task >= len(tasks):
        raise UserError(f"--task is {flags.task} and the split has {len(tasks)} tasks: give a lower number")
    print(f"{benchmark.instructions}\nTask: {tasks[flags.task].goal}\n")
    env = benchmark.start(tasks[flags.task])
    try:
        step = env.reset()
        while not step.done:
            print(step.observation)
            if step.actions:
                print(f"[{' | '.join(step.actions)}]")
            typed = input("> ")
            step = env.step(benchmark.read_action(typed) or typed)  # as an agent's reply is read
        print(f"{step.observation}\n{'You won.' if step.success else 'You lost.'}")
    except EOFError:
        print()
    finally:
        if hasattr(env, "close"):
            env.close()


@dataclass
class Download:
    """Fetch a benchmark's official data, unless it is already there."""

    name: tyro.conf.Positional[Literal["alfworld", "sql"] | None] = None
    """The benchmark whose data to fetch. For sql, that is GeoQuery."""
    env: Literal["alfworld", "sql"] | None = None
    """The same, as the other commands name it."""
    data: Path | None = None
    """Where to put the data. Default: where the other scripts look without --data."""
    url: str | None = None
    """A mirror of ALFWorld's archive, or of GeoQuery's folder."""


def download(flags: Download) -> None:
    from skillforge.tasks import sql
    from skillforge.tasks.alfworld import benchmark as alfworld

    match flags.name or flags.env:
        case "alfworld":
            print(f"The games are in {alfworld.download(flags.data, flags.url or alfworld.GAMES_URL)}")
        case "sql":
            print(f"The database and its questions are in {sql.download(flags.data, flags.url)}")
        case None:
            raise UserError("say whose data to fetch: --env alfworld or --env sql")


@dataclass
class Almanac:
    """Write the small generated corpus of ./run.sh selfplay, with its test questions."""

    out: Path
    """A new folder for the corpus."""
    edition: Literal["main", "warm-up"] = "main"
    """The edition to write. The two share no person and no relation."""
    scattered: bool = False
    """Give each fact a passage of its own, so that a good query needs the question's verb."""


def write_almanac(flags: Almanac) -> None:
    from skillforge.sesa import almanac

    almanac.write(flags.edition, flags.out, flags.scattered)


if __name__ == "__main__":
    launch({Play: play, Download: download, Almanac: write_almanac}, __doc__)
