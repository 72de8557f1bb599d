"""Train variants over several seeds, and compare them on one held-out test.

    python ablate.py --env smithy --model runs/smithy/sft --variants forge lift "no-kl=--kl 0" --out runs/ablation
    python ablate.py --env smithy --model runs/smithy/sft --sweep kl 0 0.001 0.01 --out runs/sweep
    python ablate.py --model runs/smithy/sft --script examples/ucb.py --sweep ucb 0 1 --out runs/ucb
    ./run.sh RECIPE --ablate       the same, with the recipe's cold start and settings

Each run is train_grpo.py, then evaluate.py, in OUT/VARIANT/seed-N. The first variant is the baseline.
A variant's flags change its training alone. To change its test, it must ask: "bare=--test-top-k 0".
A variant that changes pre-retirement or SFT first gets a cold start of its own, in OUT/cold-starts.
"""

import argparse
import contextlib
import functools
import io
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import envs
import evaluate
import train_grpo
from forge import PreRetire
from skillforge import machine, ranks, saved
from skillforge.config import (
    AtLeastOne,
    PromptFlags,
    Rules,
    RunFlags,
    check_values,
    launch,
    overridden,
    plain_errors,
    prompt_form,
    settle,
    split_line,
)
from skillforge.episodes import UserError
from skillforge.masking import hide_secrets
from skillforge.recipes.plans import Flag, flag_for, flag_names, split_flags, words_of
from skillforge.reporting.comparisons import Evaluation, why_alike
from skillforge.reporting.tables import print_table, summarise
from skillforge.runs import Run
from skillforge.stages import Stage
from train_grpo import TrainGrpo
from train_sft import TrainSft

# Every skill is active from the next cycle on, and none has the uses to become stable again.
_TWO_STATES = "--promotion uses --promote-uses 0 --demote-below 1 --stable-uses 1000000000"
# The defaults are the paper's rule. How a teacher is best asked depends on the teacher, so that stays as it is.
_PAPER = {name: value for name, value in asdict(Rules()).items() if name != "teacher_request"} | {"library": "forge"}
_PAPERS_CAPS = {"webshop": 95, "search": 85}
VARIANTS = {
    "forge": "",
    "no-skills": "--top-k 0 --test-top-k 0",
    "fixed": "--library fixed",
    "append": "--library append",
    "lift": "--fitness lift",
    "contest": "--promotion contest",
    "paper": "",  # _paper fills it in
    "no-std": "--no-divide-by-std",
    "token-mean": "--loss-mean token",
    "gigpo": "--turn-advantage",
    # The paper's controls
    "no-forging": "--max-pre-retired 0 --library fixed",
    "no-pre-retirement": "--max-pre-retired 0",
    "no-retirement": "--no-retire",
    "no-mutation": "--max-mutations 0",
    "self-mutation": "--teacher policy --teacher-model None",
    "matched-budget": f"--parents uses --no-retire {_TWO_STATES}",
    "two-states": _TWO_STATES,
    "average": "--fitness average",
    "parents-inverse": "--parents inverse",
    "parents-uniform": "--parents uniform",
    "one-skill": "--top-k 1 --no-explore --test-top-k 1",
}
_COLD_STARTS = "cold-starts"
_TAKEN_NAMES = [_COLD_STARTS, "config.json", "inputs.json", "report.html", "report-figures"]
_TAKEN_NAMES += ["summary.json", "summary.csv", "summary.tex"]


@dataclass(kw_only=True)
class Ablate(TrainGrpo):
    MAIN_FLAGS = "out resume env data model variants sweep seeds steps tasks_per_step lr teacher jobs"

    script: str | None = None
    """Your own script, to run in place of train_grpo.py. It has a subclass of TrainGrpo, and a main(flags)."""
    variants: tuple[str, ...] = ("forge", "no-skills", "fixed", "append", "lift")
    """What to compare: names from VARIANTS in ablate.py, or your own as "NAME=FLAGS". --resume accepts more."""
    sweep: tuple[str, ...] = ()
    """A flag without its dashes, and the values to compare: --sweep kl 0 0.01. With --variants, for each of them."""
    seeds: tuple[int, ...] = ()
    """The seeds that each variant is trained with. Default: three, from --seed on."""
    split: str | None = None
    """The split to compare the variants on. Default: the benchmark's test split."""
    limit: AtLeastOne | None = None
    """Compare on only this many tasks, spread evenly over the split."""
    test_flags: str = ""
    """Further flags for the test of every variant, as in --test-flags="--temperature 0.4"."""
    gpus: AtLeastOne = 1
    """The ranks that each run is trained on."""
    jobs: AtLeastOne = 1
    """Runs at once, which share out the GPUs and the cores. Their output then goes to log files."""


@functools.cache
def trainer(script: str | None) -> tuple[type[TrainGrpo], Callable[[Any], None]]:
    """The flags and the main function of --script."""
    if not script:
        return TrainGrpo, train_grpo.main
    path = Path(script).expanduser().resolve()
    module = envs.import_file(path, f"user_script_{path.stem}")
    if module is None:
        raise UserError(f"there is no script {script}: give --script a .py file, such as examples/ucb.py")
    kinds = envs.subclasses_in(module, TrainGrpo)
    if len(kinds) != 1 or not hasattr(module, "main"):
        raise UserError(f"{script} needs one subclass of train_grpo.TrainGrpo and a main(flags): see examples/ucb.py")
    return kinds[0], module.main


@functools.cache
def flags_with(script: str | None) -> type[Ablate]:
    """Ours, and the script's own flags and defaults."""
    kind, _ = trainer(script)
    if kind is TrainGrpo:
        return Ablate
    return dataclass(kw_only=True)(type("Ablate", (kind, Ablate), {"MAIN_FLAGS": Ablate.MAIN_FLAGS}))


def as_args(flags: RunFlags) -> list[str]:
    """The command line for these flags."""
    args = []
    for field in fields(flags):
        value = getattr(flags, field.name)
        if value != field.default:
            args += words_of([flag_for("from" if field.name == "source" else field.name, value)])
    return args


def changed(values: dict[str, Any], kind: Any, changes: str = "", where: str = "") -> Any:
    """Flags of this `kind`: those of the values that it has, then a command line on top."""
    flags = kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
    check_values(flags)  # which also turns a stored text into a Path, and a list into a tuple
    return overridden(flags, split_line(changes, f"the flags of {where}"), where) if changes else flags


@dataclass
class _Variant:
    name: str
    changes: str
    trainer: type[TrainGrpo]
    facts: dict[str, Any]  # for its row of the table

    def flags_for(self, kind: type) -> str:
        """A flag is GRPO's, unless only pre-retirement or SFT has it. --test-FLAG is the evaluation's."""
        kinds: list[type] = [self.trainer, PreRetire, TrainSft]
        own = []
        for flag in split_flags(split_line(self.changes, f"the flags of the variant {self.name}")):
            takers = [taker for taker in kinds if flag.name in flag_names(taker)]
            asked = flag.name.removeprefix("test-")
            if not takers and asked != flag.name and asked in flag_names(evaluate.Evaluate) - {"seed", "out", "model"}:
                takers = [evaluate.Evaluate]
                flag = Flag([f"--{asked}", *flag.words[1:]])
            if not takers or flag.name in ("seed", "out"):
                remedy = "name a flag of training, or one of evaluate.py as in --test-top-k"
                raise UserError(f"the variant {self.name} cannot vary --{flag.name}: {remedy}")
            if takers[0] is kind:
                own.append(flag)
        return shlex.join(words_of(own))

    def cold_start(self, out: Path) -> Path | None:
        """Variants that change the cold start in the same way share one."""
        changes = f"{self.flags_for(PreRetire)} {self.flags_for(TrainSft)}".replace("--", "").strip()
        return out / _COLD_STARTS / _as_name(changes) / "sft" if changes else None


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text.replace(" ", "-"))


def _as_line(values: dict[str, Any]) -> str:
    return shlex.join(words_of([flag_for(name, value) for name, value in values.items()]))


def _paper(flags: Ablate) -> _Variant:
    """One that began under other thresholds goes on with those, and its row says so."""
    rule = _PAPER | {"cap": _PAPERS_CAPS.get(flags.env, _PAPER["cap"])}
    begun = next((config.parent for config in flags.out.glob("paper/*/grpo/config.json")), None)
    stored = saved.config_of(begun).get("flags", {}) if begun else {}
    other = {name: stored[name] for name in rule if stored.get(name, rule[name]) != rule[name]}
    facts = {"remark": f"not the paper's rule: it began with {_as_line(other)}"} if other else {}
    return _Variant("paper", _as_line(rule | other), trainer(flags.script)[0], facts)


def _read_variant(variant: str, flags: Ablate) -> _Variant:
    if variant == "paper":
        return _paper(flags)
    kind, _ = trainer(flags.script)
    name, equals, changes = variant.partition("=")
    if equals and re.fullmatch(r"\w[\w.+-]*", name) and name.lower() not in _TAKEN_NAMES:
        return _Variant(name, changes, kind, {})
    if variant in VARIANTS:
        return _Variant(name, VARIANTS[name], kind, {})
    raise UserError(f'there is no variant {name!r}: use {", ".join(VARIANTS)}, or "NAME=FLAGS"')


def _variants(flags: Ablate) -> list[_Variant]:
    named = [_read_variant(variant, flags) for variant in flags.variants]
    if not flags.sweep:
        return named
    flag, *values = map(str, flags.sweep)
    flag = flag.lstrip("-").replace("_", "-")
    if not values:
        raise UserError("--sweep takes a flag without its dashes, and then its values: --sweep kl 0 0.01")
    kind, _ = trainer(flags.script)
    takers: dict[str, type] = {"": kind, "test-": evaluate.Evaluate}
    switches = {}
    for prefix, taker in takers.items():
        switch = flag.removeprefix(prefix)
        if flag.startswith(prefix) and f"no-{switch}" in flag_names(taker):
            switches = {"true": f"--{flag}", "false": f"--{prefix}no-{switch}"}
    swept = []
    for base in [_Variant("", "", kind, {})] if flags.variants == Ablate.variants else named:
        for value in values:
            change = switches.get(value.lower(), shlex.join([f"--{flag}", value]))
            shown = hide_secrets(value)  # it names a folder, and a row of the table
            name = _as_name(f"{base.name} {flag} {shown}".lstrip())
            swept.append(_Variant(name, f"{base.changes} {change}", kind, {"sweep": {"flag": flag, "value": shown}}))
    return swept


def _form_of(run: TrainGrpo, flags: Ablate) -> dict[str, Any]:
    """A cold start that is still to be made will remember what --model does."""
    is_cold_start = Path(run.model).is_relative_to(flags.out / _COLD_STARTS)
    return asdict(prompt_form(run, flags.model if is_cold_start else run.model, run.env, run.skills))


def _trained_apart(run: TrainGrpo, flags: Ablate) -> dict[str, Any]:
    """Where a variant's prompts differ in training, the values that all variants share."""
    own = _form_of(run, flags)
    return {name: value for name, value in _form_of(flags, flags).items() if value != own[name]}


def _valid_flags(run: TrainGrpo, variant: _Variant, flags: Ablate) -> str:
    """Validation chooses the model to test, so it too is the same for all, but for what a variant asks of its test."""
    apart = ("temperature", "embedder")  # validation has its own of the first, and training's of the second
    shared = {name: value for name, value in _trained_apart(run, flags).items() if name not in apart}
    asked = split_flags(shlex.split(variant.flags_for(evaluate.Evaluate)))
    asked = [flag for flag in asked if flag.name in flag_names(PromptFlags) - {"embedder"}]
    lines = [_as_line(shared), run.valid_flags, shlex.join(words_of(asked))]
    return " ".join(filter(None, lines)) if run.valid_every else run.valid_flags


def plan(flags: Ablate) -> dict[str, list[TrainGrpo]]:
    """For each variant, the training flags of each seed."""
    seeds = dict.fromkeys(flags.seeds or range(flags.seed, flags.seed + 3))
    runs: dict[str, list[TrainGrpo]] = {}
    for variant in _variants(flags):
        name = variant.name
        if name.lower() in map(str.lower, runs):
            raise UserError(f"the variant {name} is there twice: drop one")
        own = changed(asdict(flags), variant.trainer, variant.flags_for(variant.trainer), f"the variant {name}")
        own = replace(own, model=str(variant.cold_start(flags.out) or own.model), resume=True)
        own.valid_flags = _valid_flags(own, variant, flags)
        runs[name] = [replace(own, seed=seed, out=flags.out / name / f"seed-{seed}" / "grpo") for seed in seeds]
    if not runs:
        raise UserError(f"--variants is empty: name some of {', '.join(VARIANTS)}")
    return runs


@dataclass
class _ColdStart:
    out: Path  # of its SFT
    stages: dict[str, RunFlags]  # the flags of each script


def _again(stage: Stage, kind: Any, variant: _Variant, out: Path, flags: Ablate) -> Any:
    """The flags that an earlier stage was run with, and the variant's on top."""
    earlier = dict(stage.flags)
    for name in {"model", "data", "skills", "prompt", "system_prompt", "source"} & set(earlier):
        earlier[name] = stage.place_of(name) or earlier[name]
    for name in ("env_options", "api_options"):
        if "[hidden-" in str(earlier.get(name)):  # a secret is not stored, so it comes from this command line
            earlier[name] = getattr(flags, name)
    earlier |= {"out": out, "resume": True, "device": flags.device, "accept_changes": flags.accept_changes}
    return changed(earlier, kind, variant.flags_for(kind), f"the variant {variant.name}")


def _cold_starts(flags: Ablate) -> list[_ColdStart]:
    """Each is made as --model was, but for the variant's flags."""
    model = Path(flags.model).expanduser()
    sft = Stage.at(model) or Stage.at(model.parent)
    source = sft.place_of("source") if sft else None
    pre_retirement = Stage.at(source) if source else None
    starts = {}
    for variant in _variants(flags):
        out = variant.cold_start(flags.out)
        if out and sft and pre_retirement and not flags.skills:
            trained = _again(sft, TrainSft, variant, out, flags)
            stages = {"train_sft.py": trained}
            if variant.flags_for(PreRetire):
                played = _again(pre_retirement, PreRetire, variant, out.with_name("pre-retire"), flags)
                stages = {"forge.py pre-retire": played, "train_sft.py": replace(trained, source=played.out)}
            starts[out] = _ColdStart(out, stages)
        elif out and not flags.dry_run:  # a recipe's dry run comes before its cold start has been made
            remedy = "give --model the --out of `train_sft.py --from PRE_RETIREMENT`, keep that folder, and no --skills"
            raise UserError(f"the variant {variant.name} makes the cold start again: {remedy}")
    return list(starts.values())


def test_of(run: TrainGrpo, flags: Ablate) -> evaluate.Evaluate:
    """Of the trained model, with the library that it ended with. Its training flags have no say in it."""
    variant = next(variant for variant in _variants(flags) if variant.name == run.out.parents[1].name)
    values = asdict(flags) | {"skills": None, "seed": run.seed, "load_in_4bit": run.load_in_4bit, "resume": True}
    test = changed(values, evaluate.Evaluate, flags.test_flags, "--test-flags")
    test = changed(asdict(test), evaluate.Evaluate, variant.flags_for(evaluate.Evaluate), f"the variant {variant.name}")
    form = prompt_form(test, flags.model, test.env, test.skills or flags.skills)  # or each model would bring its own
    return replace(test, **asdict(form), model=str(run.out), out=run.out.with_name("test"))


def commands(run: TrainGrpo | _ColdStart, flags: Ablate) -> list[list[str]]:
    python = [sys.executable, "-u"]
    if flags.gpus > 1:
        python += ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(flags.gpus)]
    stages = run.stages if isinstance(run, _ColdStart) else {"train_grpo.py": run, "evaluate.py": test_of(run, flags)}
    lines = []
    for script, own in stages.items():
        name, *subcommand = script.split()
        path = Path(flags.script).expanduser() if flags.script and own is run else Path(__file__).with_name(name)
        lines.append([*python, str(path), *subcommand, *as_args(own)])
    return lines


def start(command: list[str], run: TrainGrpo | _ColdStart, place: int, flags: Ablate) -> subprocess.Popen[bytes]:
    """`place` is one of the --jobs places, and decides which GPUs the process gets."""
    paths = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]  # --script imports ours from here
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    if flags.jobs == 1:
        return subprocess.Popen(command, env=environment)
    all_ranks = flags.jobs * flags.gpus
    own_cards = islice(cycle(machine.gpus()), place * flags.gpus, (place + 1) * flags.gpus)  # too few GPUs are shared
    share = {
        "CUDA_VISIBLE_DEVICES": ",".join(own_cards),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // all_ranks)),
    }
    run.out.parent.mkdir(parents=True, exist_ok=True)
    with run.out.with_name("log.txt").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=environment | share)


@dataclass
class _Job:
    run: TrainGrpo | _ColdStart
    process: subprocess.Popen[bytes]
    later_commands: list[list[str]]


def carry_out(waiting: list[TrainGrpo] | list[_ColdStart], folder: Run, flags: Ablate) -> None:
    """Up to --jobs runs at once. After a signal or a failure, the others save and stop."""
    busy: dict[int, _Job] = {}
    try:
        while (waiting or busy) and not folder.signals:
            for place in range(flags.jobs):
                if waiting and place not in busy:
                    run = waiting.pop(0)
                    first, *later = commands(run, flags)
                    print(f"{run.out.parent}: started, {len(waiting)} more to go", flush=True)
                    busy[place] = _Job(run, start(first, run, place, flags), later)
            time.sleep(0.1)
            for place, job in list(busy.items()):
                status = job.process.poll()  # None while it runs
                if status and not folder.signals:
                    where = "above" if flags.jobs == 1 else job.run.out.with_name("log.txt")
                    raise UserError(f"{job.run.out.parent} failed (see {where}): fix it, and use --resume")
                if status == 0 and job.later_commands:
                    job.process = start(job.later_commands.pop(0), job.run, place, flags)
                elif status == 0:
                    shutil.rmtree(job.run.out / "checkpoints", ignore_errors=True)  # three times the model, each run
                    del busy[place]
    finally:
        for job in busy.values():
            job.process.terminate()
        for job in busy.values():
            job.process.wait()
    if folder.signals:
        print("stopped: run the same command with --resume to go on")
        sys.exit(128 + max(folder.signals))


def _is_finished(run: TrainGrpo) -> bool:
    return Evaluation(run.out.with_name("test")).is_complete and not saved.checkpoints(run.out)


def _warn(runs: dict[str, list[TrainGrpo]], flags: Ablate) -> None:
    """Of variants that may not measure what was meant."""
    (baseline, (first, *_)), *others = runs.items()
    test = test_of(first, flags)
    for name, (run, *_) in others:
        same_test = replace(test_of(run, flags), model=test.model, out=test.out) == test
        reason = why_alike(asdict(run) | _form_of(run, flags), asdict(first) | _form_of(first, flags))
        if reason and same_test:
            print(f"warning: {name} cannot differ from {baseline}: {reason}")
    for name, (run, *_) in runs.items():
        trained = _form_of(run, flags)
        tested = asdict(test_of(run, flags))
        differing = [flag for flag in _trained_apart(run, flags) if tested[flag] != trained[flag]]
        if differing:
            lines = [_as_line({flag: values[flag] for flag in differing}) for values in (trained, tested)]
            print(f"note: {name} trains with {lines[0]}, and is tested with {lines[1]}")


def _took_another_test(run: TrainGrpo, flags: Ablate) -> bool:
    """Its variant now asks for another, or it is from a release that tested each run under its training flags."""
    test = replace(test_of(run, flags), dry_run=True, accept_changes=True)
    if not (test.out / "config.json").exists():
        return False
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            Run(test, prompt_form(test, test.model, test.env, test.skills))
    except UserError:
        return True
    return False


def _set_aside(test: Path, into: Path) -> None:
    earlier = into / f"earlier-test-{len(list(into.glob('earlier-test-*'))) + 1}"
    print(f"{test} had other flags, and is taken again. The earlier result is now in {earlier}")
    test.rename(earlier)


def _check(runs: list[TrainGrpo], flags: Ablate) -> None:
    """Whatever a run would refuse, it refuses now."""
    _, train = trainer(flags.script)
    tests = [test_of(run, flags) for run in runs if run.seed == runs[0].seed]
    tests = [replace(test, model=flags.model, out=flags.out / "dry-run", dry_run=True) for test in tests]
    for test in {repr(test): test for test in tests}.values():
        evaluate.main(test)
    for run in runs:
        is_to_be_made = Path(run.model).is_relative_to(flags.out / _COLD_STARTS) and not run.out.exists()
        train(replace(run, model=flags.model if is_to_be_made else run.model, dry_run=True))
        if saved.note_in(run.out / "final").get("step", 0) > run.steps:
            raise UserError(
                f"{run.out} ran for more than --steps {run.steps}: resume it with the same, or name a new --out"
            )
        if _is_finished(run) and not _took_another_test(run, flags):
            test = replace(test_of(run, flags), dry_run=True)
            Run(test, prompt_form(test, test.model, test.env, test.skills))  # a file in --test-flags may have changed


def main(flags: Ablate) -> None:
    if not isinstance(flags, flags_with(flags.script)):  # a call from Python
        given = {name: value for name, value in asdict(flags).items() if value != getattr(Ablate, name, None)}
        flags = flags_with(flags.script)(**given)
    settle(flags)
    if ranks.count() > 1:
        raise UserError("ablate.py starts torchrun itself: run it with python, and give --gpus")
    folder = Run(flags, prompt_form(flags, flags.model, flags.env, flags.skills))
    runs = plan(flags)
    cold_starts = _cold_starts(flags)
    _warn(runs, flags)
    seed_by_seed = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
    _check(seed_by_seed, flags)
    if flags.dry_run:
        return
    folder.start()
    for run in seed_by_seed:
        if _took_another_test(run, flags):
            _set_aside(run.out.with_name("test"), into=run.out)
    with folder.catching_signals():
        carry_out([start for start in cold_starts if not (start.out / "final").exists()], folder, flags)
        carry_out([run for run in seed_by_seed if not _is_finished(run)], folder, flags)
    print_table(summarise(flags.out, {variant.name: variant.facts for variant in _variants(flags)}))
    print(f"The table is in {flags.out / 'summary.csv'} and summary.tex. For the figures, run report.py {flags.out}")


if __name__ == "__main__":
    first_look = argparse.ArgumentParser(add_help=False, allow_abbrev=False)  # --script decides which flags there are
    first_look.add_argument("--script")
    with plain_errors():
        launch({flags_with(first_look.parse_known_args()[0].script): main}, __doc__)
