"""From a recipe's record to its stages in order, with the model that each one starts from. Nothing is run here."""

import shlex
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from skillforge import files, hints
from skillforge.episodes import UserError
from skillforge.recipes.catalogue import BEFORE_CONTESTS, Sesa, SkillForge, SkillOS
from skillforge.recipes.request import Request, has_flag, value_of, words_of
from skillforge.recipes.routing import Router, Stage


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
    last_line: str | None = None
    without_questions: "Plan | None" = None
    """What to run instead if the dry run of evaluate.py finds no questions in --data."""


def make_plan(request: Request, router: Router) -> Plan:
    recipe = request.recipe
    if isinstance(recipe, SkillForge):
        if request.action == "check":
            return _check(recipe, request)
        return _skillforge(_as_it_began(recipe, request), request, router)
    if request.ablate or request.action == "check":
        raise UserError(f"--ablate and --check work with SkillForge's recipes, and {request.name} is not one")
    if isinstance(recipe, SkillOS):
        return _skillos(recipe, request)
    if isinstance(recipe, Sesa):
        return _sesa(recipe, request)
    raise UserError(f"the recipe {request.name} names no method: make it a SkillForge, SkillOS or Sesa record")


def _began_with(request: Request, folder: str, flag: str, default: object) -> bool:
    """Is a stage resumed that began before its recipe had this flag, and so with the script's default?"""
    config = Path(request.out, folder, "config.json")
    if not request.resume or not config.exists():
        return False
    stored = files.read_json(config)["flags"]
    return flag not in stored or (stored[flag] == default and not has_flag(request.flags, flag.replace("_", "-")))


def _as_it_began(recipe: SkillForge, request: Request) -> SkillForge:
    trainer = "ablation" if request.ablate else "grpo"
    if _began_with(request, trainer, "promotion", "uses") or _began_with(request, "warm-up", "frozen_share", 0):
        earlier: dict[str, Any] = BEFORE_CONTESTS.get(request.name, {})
        return replace(recipe, **earlier)
    return recipe


def _with_flags(stage: Stage, flags: list[str]) -> Stage:
    return replace(stage, flags=[*stage.flags, *flags])


def _check(recipe: SkillForge, request: Request) -> Plan:
    if request.ablate:
        raise UserError("--check tries one training run, and --ablate makes many: drop one of them")
    flags = [*request.skills, *shlex.split(recipe.grpo), "--recipe", request.name]
    return Plan([Stage("check", "check.py", "trainer", request.model, flags)])


def _skillforge(recipe: SkillForge, request: Request, router: Router) -> Plan:
    out = request.out
    warm_up = Stage("warm-up", "train_sft.py", "warm-up", request.model, shlex.split(recipe.warm_up))
    warms_up = bool(recipe.warm_up) or has_flag(request.flags, "expert-episodes")
    start = f"{out}/warm-up" if warms_up else request.model

    pre_retire = Stage("pre-retire", "forge.py pre-retire", "pre-retirement", start, shlex.split(recipe.pre_retire))
    sft = Stage("sft", "train_sft.py", "cold start", start, ["--from", f"{out}/pre-retire", *shlex.split(recipe.sft)])
    trainer = Stage("grpo", "train_grpo.py", "trainer", f"{out}/sft", shlex.split(recipe.grpo))
    test = Stage("test", "evaluate.py", "evaluation", request.model, shlex.split(recipe.evaluate))
    if request.ablate:
        trainer = _as_ablation(trainer, test, request, router)

    # The earlier stages have not made their models yet, so each dry run is given the first model and library.
    dry_runs = []
    for stage in (test, pre_retire, sft, trainer):
        dry_runs.append(replace(_with_flags(stage, request.skills), model=request.model))

    stages = [warm_up, pre_retire, sft, trainer] if warms_up else [pre_retire, sft, trainer]
    stages[0] = _with_flags(stages[0], request.skills)
    if request.ablate:
        return Plan(stages, dry_runs, report=f"{out}/ablation")

    rows = ["warm-up", "sft", "grpo"] if warms_up else ["sft", "grpo"]
    for row in rows:
        own = test if row == "grpo" else _with_flags(test, shlex.split(recipe.evaluate_start))
        stages.append(replace(own, folder=f"test-{row}", model=f"{out}/{row}"))
    last_line = "The skills: " + shlex.join([*hints.command("forge.py"), "show", f"{out}/grpo"])
    return Plan(stages, dry_runs, report=out, table=rows, winners_in=f"{out}/grpo", last_line=last_line)


def _as_ablation(grpo: Stage, test: Stage, request: Request, router: Router) -> Stage:
    """ablate.py trains and then evaluates, so the flags that only the evaluation takes travel in --test-flags."""
    ablation = replace(grpo, folder="ablation", script="ablate.py", ignores=("test-flags", "split", "limit"))
    for_training = router.user_flags(ablation)
    for_test_alone = [flag for flag in router.user_flags(test) if flag not in for_training]
    test_flags = shlex.join([*test.flags, *words_of(for_test_alone)])
    return _with_flags(ablation, ["--gpus", str(request.gpus), f"--test-flags={test_flags}"])


def _skillos(recipe: SkillOS, request: Request) -> Plan:
    out = request.out
    model = request.model
    streams = shlex.split(recipe.streams)
    stages = []

    users_executor = value_of(request.flags, "executor")
    first_executor = users_executor or model
    executor = first_executor
    if recipe.executor and not users_executor:
        stages.append(Stage("executor", "train_sft.py", "warm-up", model, shlex.split(recipe.executor)))
        executor = f"{out}/executor"

    start = model
    if recipe.warm_up:
        stages.append(Stage("warm-up", "train_sft.py", "warm-up", model, [*streams, *shlex.split(recipe.warm_up)]))
        start = f"{out}/warm-up"

    trainer_flags = [*streams, *shlex.split(recipe.curator)]
    if _began_with(request, "curator", "outcome", "true"):
        trainer_flags += ["--outcome", "true"]
    trainer = Stage("curator", "train_curator.py", "trainer", start, trainer_flags)
    stages.append(_with_flags(trainer, ["--executor", executor]))

    # Each row of the table is the same executor with another memory.
    memories = {
        "no-memory": ["--memory", "none"],
        "reasoningbank": ["--memory", "reasoningbank", "--curator", model],
        "memp": ["--memory", "memp", "--curator", model],
        "untrained": ["--memory", "curator", "--curator", model],
    }
    if has_flag(request.flags, "curator") or has_flag(request.flags, "curator-model"):
        memories["chat-model"] = ["--memory", "curator"]  # the rival: the user's flags say who it is
    if recipe.warm_up:
        memories["warm-up"] = ["--memory", "curator", "--curator", start]
    memories["curator"] = ["--memory", "curator", "--curator", f"{out}/curator"]

    test_flags = [*streams, *shlex.split(recipe.evaluate)]
    test = Stage("test", "evaluate.py", "evaluation", executor, test_flags, ignores=("memory",))
    rival = replace(test, role="rival")
    for row, memory in memories.items():
        stage = rival if row == "chat-model" else test
        stages.append(replace(_with_flags(stage, memory), folder=f"test-{row}"))

    dry_runs = [
        replace(_with_flags(rival, ["--memory", "curator"]), model=first_executor),
        replace(_with_flags(trainer, ["--executor", first_executor, *request.skills]), model=model),
    ]
    before_training = "warm-up" if recipe.warm_up else "untrained"
    return Plan(stages, dry_runs, report=out, table=[*memories, "curator:no-memory", f"curator:{before_training}"])


def _sesa(recipe: Sesa, request: Request) -> Plan:
    out = request.out
    start = request.model
    trainer_flags = shlex.split(recipe.selfplay)
    if _began_with(request, "sesa", "promotion", "uses"):
        trainer_flags += ["--promotion", "uses"]
    judge = [flag for flag in request.flags if flag.name.startswith("judge")]  # the tests score as training does
    test_flags = [*shlex.split(recipe.evaluate), *words_of(judge)]
    almanacs = []
    training = []

    if recipe.warm_up or has_flag(request.flags, "expert-episodes"):
        practice = f"{out}/.almanac-warm-up"  # hidden from a --data that holds --out
        almanacs.append(["--edition", "warm-up", "--out", practice, *shlex.split(recipe.almanac)])
        flags = [*request.skills, *shlex.split(recipe.warm_up), "--data", practice]
        training.append(Stage("warm-up", "train_sft.py", "warm-up", start, flags, ignores=("data", "env-options")))
        start = f"{out}/warm-up"
        if not has_flag(request.flags, "data"):
            almanac = f"{out}/almanac"
            almanacs.append(["--out", almanac, *shlex.split(recipe.almanac)])
            # No test question has one of these targets as its answer.
            trainer_flags = ["--data", almanac, "--targets", f"{almanac}/targets.txt", *trainer_flags]
            test_flags = ["--data", almanac, *test_flags]

    sesa = Stage("sesa", "train_selfplay.py", "trainer", start, [*request.skills, *trainer_flags])
    training.append(sesa)
    ssp = Stage("ssp", "train_selfplay.py", "trainer", start, [*trainer_flags, "--ssp"], ignores=("no-ssp",))

    with_cards = Stage("test-sesa-on", "evaluate.py", "evaluation", f"{out}/sesa", test_flags)
    without_cards = replace(_with_flags(with_cards, ["--top-k", "0"]), ignores=("top-k",))
    tests = [
        with_cards,
        replace(without_cards, folder="test-sesa-off"),
        replace(without_cards, folder="test-ssp", model=f"{out}/ssp"),
        replace(without_cards, folder="test-warm-start", model=start),
    ]

    note = f"--data has no questions to evaluate on. Those that self-play wrote are in {out}/sesa/questions.jsonl"
    return Plan(
        stages=[*training, ssp, *tests],
        dry_runs=[replace(sesa, model=request.model), replace(with_cards, model=request.model)],
        almanacs=almanacs,
        report=out,
        table=["warm-start", "ssp", "sesa-off", "sesa-on", "sesa-on:warm-start", "sesa-on:ssp", "sesa-on:sesa-off"],
        winners_in=f"{out}/sesa",
        without_questions=Plan(training, report=out, last_line=note),
    )
