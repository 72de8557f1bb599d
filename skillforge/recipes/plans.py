"""From a command line of ./run.sh to the commands of its stages. Nothing is run here.

`read_request` reads the command line, `make_plan` puts the recipe's stages in order, and `Router` gives each its flags.
"""

import difflib
import functools
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, get_type_hints

from skillforge import files
from skillforge.episodes import UserError
from skillforge.masking import without_secrets
from skillforge.recipes.catalogue import DEFAULT, RECIPES, Recipe, Sesa, SkillForge, SkillOS
from skillforge.tasks.index_cache import cache_home

# --- Flags, as words ---


@dataclass
class Flag:
    words: list[str]
    """As typed, with its values: ["--seeds", "0", "1"]."""

    @property
    def name(self) -> str:
        return self.words[0].removeprefix("--").replace("_", "-")

    @property
    def field(self) -> str:
        """Its name in a script's dataclass, and so in config.json."""
        return self.name.removeprefix("no-").replace("-", "_")

    def value(self) -> str:
        if len(self.words) < 2 or not self.words[1]:
            raise UserError(f"--{self.name} needs a value: write it after the flag")
        return self.words[1]


def flag_for(name: str, value: Any) -> Flag:
    """What one would type to give a field this value."""
    name = name.replace("_", "-")
    if isinstance(value, bool):
        return Flag([f"--{name}" if value else f"--no-{name}"])
    values = value if isinstance(value, list | tuple) else [value]
    return Flag([f"--{name}", *map(str, values)])


def split_flags(words: list[str]) -> list[Flag]:
    """A word that starts with two dashes begins a flag. Any other, -1 for one, is a value of the flag before it."""
    flags: list[Flag] = []
    takes_values = False
    for word in words:
        if word.startswith("--"):
            flags.append(Flag(word.split("=", 1)))
            takes_values = "=" not in word
        elif takes_values:
            flags[-1].words.append(word)
        else:
            raise UserError(f"'{without_secrets(word)}' is not a flag: write ./run.sh RECIPE --flag value")
    return flags


def read_flags(line: str) -> list[Flag]:
    return split_flags(shlex.split(line))


def words_of(flags: list[Flag]) -> list[str]:
    """A value that is itself a flag is joined on, as in --valid-flags=--no-think."""
    words = []
    for flag in flags:
        is_nested = len(flag.words) == 2 and flag.words[1].startswith("--")
        words += ["=".join(flag.words)] if is_nested else flag.words
    return words


def has_flag(flags: list[Flag], name: str) -> bool:
    return any(flag.name == name for flag in flags)


def value_of(flags: list[Flag], name: str) -> str | None:
    """The last one wins, as in the scripts."""
    values = [flag.value() for flag in flags if flag.name == name]
    return values[-1] if values else None


@functools.cache
def flag_names(flag_class: type) -> set[str]:
    """All that a script's dataclass accepts on the command line, without the leading dashes."""
    plain = get_type_hints(flag_class)
    annotated = get_type_hints(flag_class, include_extras=True)
    names = set()
    for flag in fields(flag_class):
        name = flag.name
        for annotation in getattr(annotated[flag.name], "__metadata__", ()):
            name = getattr(annotation, "name", None) or name  # tyro.conf.arg(name=...) renames a flag
        name = name.replace("_", "-")
        names.add(name)
        if plain[flag.name] in (bool, bool | None):
            names.add(f"no-{name}")
    return names


# --- The command line ---


@dataclass
class Request:
    name: str
    recipe: Recipe
    model: str
    gpus: int
    out: str
    """Kept as typed, not as a Path: a stage's --model is made from it, and --resume compares that as text."""
    action: str = "run"
    """run, dry-run, verify, check or setup."""
    ablate: bool = False
    resume: bool = False
    skills: list[str] = field(default_factory=list)
    """--skills and its file, for the first stages. The later ones find the library beside their model."""
    flags: list[Flag] = field(default_factory=list)
    """All the others, which the router hands to the stages."""

    @property
    def as_published(self) -> bool:
        return isinstance(self.recipe, SkillForge) and self.recipe.as_published

    @property
    def uses_skillrl_bank(self) -> bool:
        return self.skills == ["--skills", str(skillrl_bank())]


def read_request(words: list[str]) -> Request:
    action = "run"
    if words and words[0] == "setup":
        action = "setup"
        words = words[1:]

    name = DEFAULT
    if words and not words[0].startswith("--"):
        name = words[0]
        words = words[1:]
    if name == "test":
        raise UserError("the tests are not installed with the package: run ./run.sh test in a checkout")
    if name not in RECIPES:
        raise UserError(f"there is no recipe '{name}': --help lists them")

    recipe = RECIPES[name]
    request = Request(name, recipe, recipe.model, recipe.gpus, out=f"runs/{name}", action=action)
    if request.as_published:
        request.skills = ["--skills", str(skillrl_bank())]
    for flag in split_flags(words):
        _add_flag(request, flag)
    return request


def skillrl_bank() -> Path:
    """Where `./run.sh setup` puts it."""
    return cache_home() / "skillforge" / "skillrl" / "alfworld.json"


def _add_flag(request: Request, flag: Flag) -> None:
    match flag.name:
        case "out":
            request.out = flag.value()
        case "model":
            request.model = flag.value()
        case "gpus":
            if not flag.value().isdecimal():
                raise UserError(f"--gpus is {flag.value()}: give a whole number")
            request.gpus = int(flag.value())
        case "skills":
            request.skills = flag.words
        case "resume":
            request.resume = True
        case "ablate":
            request.ablate = True
        case "check" | "dry-run" | "verify":
            request.action = flag.name
        case _:
            request.flags.append(flag)


# --- How a flag finds its stages: it goes to every stage whose script has it, unless ONLY_FOR says otherwise ---

Role = Literal["warm-up", "pre-retirement", "cold start", "trainer", "evaluation", "rival"]

# Several stages have these flags, but one value would not suit them all: a learning rate for GRPO is none for SFT.
ONLY_FOR: dict[str, Role] = {
    "lr": "trainer",
    "grad-clip": "trainer",
    "temperature": "trainer",
    "save-every": "trainer",
    "keep-checkpoints": "trainer",
    "stable-above": "trainer",
    "executor": "trainer",
    "judge": "trainer",
    "judge-model": "trainer",
    "judge-tokens": "trainer",
    "epochs": "cold start",
    "episodes-per-step": "cold start",
    "from": "cold start",
    "expert-episodes": "warm-up",
    "role": "warm-up",
    "expert": "warm-up",
    "curator": "rival",
    "curator-model": "rival",
}

# A recipe may lack these stages, and --check leaves them out. Their flags are then ignored, with a warning.
_OPTIONAL_SCRIPTS = ("forge.py pre-retire", "train_sft.py", "evaluate.py")


@dataclass(frozen=True)
class Stage:
    folder: str
    """Its own, inside --out."""
    script: str
    role: Role
    model: str
    settings: str
    """Its flags in the recipe's record."""
    inputs: tuple[str, ...] = ()
    """The flags that give it its place in the plan, such as --from for the folder of an earlier stage."""
    ignores: tuple[str, ...] = ()
    """The user's flags that must not reach it, such as --top-k for a test without skills."""

    def given(self, *inputs: str) -> "Stage":
        return replace(self, inputs=(*self.inputs, *inputs))


@dataclass
class Router:
    request: Request
    flag_class_of: Callable[[str], type]
    """From a script to its dataclass. run.py gives it, because nothing in this package may import a script."""

    def arguments(self, stage: Stage, first: Stage) -> list[str]:
        """The last value of a flag wins: the user's over the stage's, and the stage's over the shared.

        `first` is the plan's first stage.
        """
        recipes = words_of(self._recipes_flags(stage, first))
        arguments = [*recipes, "--model", stage.model, *stage.inputs, *words_of(self.users_flags(stage))]
        return [*arguments, "--resume"] if self.request.resume else arguments

    def users_flags(self, stage: Stage) -> list[Flag]:
        return [flag for flag in self.request.flags if self._takes(stage, flag)]

    def _recipes_flags(self, stage: Stage, first: Stage) -> list[Flag]:
        """A recipe may have been edited since a run began. A stage that has begun goes on with the values it had."""
        users = {flag.field for flag in self.users_flags(stage)}
        accepted = self._accepted_by(stage.script)
        shared = [flag for flag in read_flags(self.request.recipe.shared) if flag.name in accepted]
        shared = [flag for flag in shared if flag.field not in users]
        own = [flag for flag in read_flags(stage.settings) if flag.field not in users]
        if stored := self.stored(stage):
            return [_as_stored(flag, stored) for flag in shared + own if flag.field in stored]

        # One that has not begun must still play the benchmark and the prompts of the first stage.
        not_shared = {flag.field for flag in read_flags(first.settings)}
        stored = {name: value for name, value in self.stored(first).items() if name not in not_shared}
        return [_as_stored(flag, stored) if flag.field in stored else flag for flag in shared] + own

    def stored(self, stage: Stage) -> dict[str, Any]:
        """The flags that it began with, if it is being resumed."""
        config = Path(self.request.out, stage.folder, "config.json")
        return files.read_json(config).get("flags", {}) if self.request.resume and config.exists() else {}

    def check_flags(self, stages: list[Stage]) -> None:
        """Refuse a mistyped flag, and say which other flags will have no effect."""
        accepted: set[str] = set()
        for stage in stages:
            accepted |= self._accepted_by(stage.script)
        for flag in read_flags(self.request.recipe.shared):
            if flag.name not in accepted and not self._may_be_ignored(flag):
                raise self._unknown(flag, accepted)

        unused = []
        for flag in self.request.flags:
            if any(self._takes(stage, flag) for stage in stages):
                continue
            if not self._may_be_ignored(flag):
                raise self._unknown(flag, accepted)
            unused.append(flag)
        if unused:
            print(
                f"warning: no stage of this run uses {shlex.join(without_secrets(words_of(unused)))}", file=sys.stderr
            )

    def _accepted_by(self, script: str) -> set[str]:
        return flag_names(self.flag_class_of(script))

    def _takes(self, stage: Stage, flag: Flag) -> bool:
        if flag.name in stage.ignores:
            return False
        if flag.name in ONLY_FOR and ONLY_FOR[flag.name] != stage.role:
            return False
        return flag.name in self._accepted_by(stage.script)

    def _may_be_ignored(self, flag: Flag) -> bool:
        """Is it meant for a stage that this run does not have?"""
        if flag.name == "executor":
            return True  # only SkillOS has one
        if ONLY_FOR.get(flag.name) == "trainer":
            return False  # every run has a trainer
        return any(flag.name in self._accepted_by(script) for script in _OPTIONAL_SCRIPTS)

    def _unknown(self, flag: Flag, accepted: set[str]) -> UserError:
        similar = difflib.get_close_matches(flag.name, accepted - {flag.name}, n=1, cutoff=0.75)
        remedy = f"did you mean --{similar[0]}?" if similar else "each script's --help lists its flags"
        return UserError(f"no stage of {self.request.name} takes --{flag.name}: {remedy}")


def _as_stored(flag: Flag, stored: dict[str, Any]) -> Flag:
    value = stored[flag.field]
    if "[hidden-" in str(value):
        raise UserError(f"this run began with a secret in --{flag.name}, which is never stored: give it again")
    return flag_for(flag.field, value)


# --- Each method's stages in order, with the model that each one starts from ---


@dataclass
class Plan:
    stages: list[Stage]
    dry_runs: list[Stage] = field(default_factory=list)
    """Before the first stage, so that a script refuses its flags, data or teacher now, and not an hour from now."""
    almanacs: list[list[str]] = field(default_factory=list)
    """The flags of each `envs.py almanac` that writes data for them."""
    report: str | None = None
    """The folder that report.py draws at the end."""
    table: list[str] = field(default_factory=list)
    """The closing table: ROW is the stage test-ROW, and ROW:BASELINE a paired difference."""
    winners_in: str | None = None
    """The folder whose skills that won a contest are shown below the table."""
    without_questions: "Plan | None" = None
    """What to run instead if the dry run of evaluate.py finds no questions in --data."""


def make_plan(request: Request, router: Router) -> Plan:
    recipe = request.recipe
    if isinstance(recipe, SkillForge):
        if request.action == "check":
            return _check(recipe, request)
        return _skillforge(recipe, request, router)
    if request.ablate or request.action == "check":
        raise UserError(f"--ablate and --check work with SkillForge's recipes, and {request.name} is not one")
    if isinstance(recipe, SkillOS):
        return _skillos(recipe, request)
    if isinstance(recipe, Sesa):
        return _sesa(recipe, request)
    raise UserError(f"the recipe {request.name} names no method: make it a SkillForge, SkillOS or Sesa record")


def _check(recipe: SkillForge, request: Request) -> Plan:
    if request.ablate:
        raise UserError("--check tries one training run, and --ablate makes many: drop one of them")
    stage = Stage("check", "check.py", "trainer", request.model, recipe.grpo)
    return Plan([stage.given(*request.skills, "--recipe", request.name)])


def _skillforge(recipe: SkillForge, request: Request, router: Router) -> Plan:
    out = request.out
    warm_up = Stage("warm-up", "train_sft.py", "warm-up", request.model, recipe.warm_up)
    warms_up = bool(recipe.warm_up) or has_flag(request.flags, "expert-episodes")
    start = f"{out}/warm-up" if warms_up else request.model

    pre_retire = Stage("pre-retire", "forge.py pre-retire", "pre-retirement", start, recipe.pre_retire)
    sft = Stage("sft", "train_sft.py", "cold start", start, recipe.sft).given("--from", f"{out}/pre-retire")
    cold_start = [pre_retire, sft] if recipe.cold_start else []
    trainer = Stage("grpo", "train_grpo.py", "trainer", f"{out}/sft" if recipe.cold_start else start, recipe.grpo)
    test = Stage("test", "evaluate.py", "evaluation", request.model, recipe.evaluate)
    if request.ablate:
        trainer = _as_ablation(trainer, test, request, router)

    # The earlier stages have not made their models yet, so each dry run is given the first model and library.
    dry_runs = []
    for stage in (test, *cold_start, trainer):
        dry_runs.append(replace(stage.given(*request.skills), model=request.model))

    stages = [warm_up, *cold_start, trainer] if warms_up else [*cold_start, trainer]
    stages[0] = stages[0].given(*request.skills)
    if request.ablate:
        return Plan(stages, dry_runs, report=f"{out}/ablation")

    models = {stage.folder: f"{out}/{stage.folder}" for stage in stages if stage.role != "pre-retirement"}
    if list(models) == ["grpo"]:
        models = {"untrained": request.model} | models
    for row, model in models.items():
        settings = recipe.evaluate if row == "grpo" else f"{recipe.evaluate} {recipe.evaluate_start}"
        stages.append(replace(test, folder=f"test-{row}", model=model, settings=settings))
    return Plan(stages, dry_runs, report=out, table=list(models), winners_in=f"{out}/grpo")


def _as_ablation(grpo: Stage, test: Stage, request: Request, router: Router) -> Stage:
    """ablate.py trains and then evaluates, so the flags that only the evaluation takes travel in --test-flags."""
    ablation = replace(grpo, folder="ablation", script="ablate.py", ignores=("test-flags", "split", "limit"))
    settings = read_flags(router.stored(ablation).get("test_flags", test.settings))
    given_already = settings + router.users_flags(ablation)
    for_test_alone = [flag for flag in router.users_flags(test) if flag not in given_already]
    test_flags = shlex.join(words_of(settings + for_test_alone))
    return ablation.given("--gpus", str(request.gpus), f"--test-flags={test_flags}")


def _skillos(recipe: SkillOS, request: Request) -> Plan:
    out = request.out
    model = request.model
    stages = []

    users_executor = value_of(request.flags, "executor")
    first_executor = users_executor or recipe.executor_model or model
    executor = first_executor
    if recipe.executor and not users_executor:
        stages.append(
            Stage("executor", "train_sft.py", "warm-up", first_executor, recipe.executor, ignores=("expert",))
        )
        executor = f"{out}/executor"

    start = model
    if recipe.warm_up:
        warm_up = Stage("warm-up", "train_sft.py", "warm-up", model, f"{recipe.streams} {recipe.warm_up}")
        stages.append(warm_up.given("--executor", executor) if recipe.executor_model else warm_up)
        start = f"{out}/warm-up"

    trainer = Stage("curator", "train_curator.py", "trainer", start, f"{recipe.streams} {recipe.curator}")
    stages.append(trainer.given("--executor", executor))

    # Each row of the table is the same executor with another memory.
    writer = ["--curator", recipe.rival_model or model]
    memories = {
        "no-memory": ["--memory", "none"],
        "wins": ["--memory", "wins"],
        "reasoningbank": ["--memory", "reasoningbank", *writer],
        "memp": ["--memory", "memp", *writer],
        "untrained": ["--memory", "curator", *writer],
    }
    if has_flag(request.flags, "curator") or has_flag(request.flags, "curator-model"):
        memories["chat-model"] = ["--memory", "curator"]  # the rival: the user's flags say who it is
    if recipe.warm_up:
        memories["warm-up"] = ["--memory", "curator", "--curator", start]
    memories["curator"] = ["--memory", "curator", "--curator", f"{out}/curator"]

    settings = f"{recipe.streams} {recipe.evaluate}"
    test = Stage("test", "evaluate.py", "evaluation", executor, settings, ignores=("memory",))
    rival = replace(test, role="rival")
    for row, memory in memories.items():
        stage = rival if row == "chat-model" else test
        stages.append(replace(stage.given(*memory), folder=f"test-{row}"))

    dry_runs = [
        replace(rival.given("--memory", "curator"), model=first_executor),
        replace(trainer.given("--executor", first_executor, *request.skills), model=model),
    ]
    gains = [f"curator:{row}" for row in memories if row != "curator"]
    return Plan(stages, dry_runs, report=out, table=[*memories, *gains])


def _sesa(recipe: Sesa, request: Request) -> Plan:
    out = request.out
    warms_up = bool(recipe.warm_up) or has_flag(request.flags, "expert-episodes")
    start = f"{out}/warm-up" if warms_up else request.model
    trainer = Stage("sesa", "train_selfplay.py", "trainer", start, recipe.selfplay)
    judge = [flag for flag in request.flags if flag.name.startswith("judge")]  # the tests score as training does
    with_cards = Stage("test-sesa-on", "evaluate.py", "evaluation", f"{out}/sesa", recipe.evaluate)
    with_cards = with_cards.given(*words_of(judge))
    almanacs = []
    training = []

    if warms_up:
        practice = f"{out}/.almanac-warm-up"  # hidden from a --data that holds --out
        almanacs.append(["--edition", "warm-up", "--out", practice, *shlex.split(recipe.almanac)])
        warm_up = Stage("warm-up", "train_sft.py", "warm-up", request.model, recipe.warm_up)
        training.append(replace(warm_up.given(*request.skills, "--data", practice), ignores=("data", "env-options")))
    if warms_up and not has_flag(request.flags, "data"):
        almanac = f"{out}/almanac"
        almanacs.append(["--out", almanac, *shlex.split(recipe.almanac)])
        # No test question has one of these targets as its answer.
        trainer = trainer.given("--data", almanac, "--targets", f"{almanac}/targets.txt")
        with_cards = with_cards.given("--data", almanac)

    sesa = trainer.given(*request.skills)
    training.append(sesa)
    ssp = replace(trainer.given("--ssp"), folder="ssp", ignores=("no-ssp",))

    without_cards = replace(with_cards.given("--top-k", "0"), ignores=("top-k",))
    tests = [
        with_cards,
        replace(without_cards, folder="test-sesa-off"),
        replace(without_cards, folder="test-ssp", model=f"{out}/ssp"),
        replace(without_cards, folder="test-warm-start", model=start),
    ]

    return Plan(
        stages=[*training, ssp, *tests],
        dry_runs=[replace(sesa, model=request.model), replace(with_cards, model=request.model)],
        almanacs=almanacs,
        report=out,
        table=["warm-start", "ssp", "sesa-off", "sesa-on", "sesa-on:warm-start", "sesa-on:ssp", "sesa-on:sesa-off"],
        winners_in=f"{out}/sesa",
        without_questions=Plan(training, report=out),
    )
