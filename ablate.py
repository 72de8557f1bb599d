"""Train variants over several seeds, and compare them on the same held-out tasks.

    python ablate.py --env smithy --model runs/smithy/sft --variants forge lift "no-kl=--kl 0" --out runs/ablation
    python ablate.py --env smithy --model runs/smithy/sft --sweep kl 0 0.001 0.01 --out runs/sweep
    ./run.sh RECIPE --ablate       the same, with the recipe's cold start and settings

Each run is train_grpo.py, then evaluate.py, in OUT/VARIANT/seed-N. The first variant is the baseline.
A variant that changes pre-retirement or SFT first gets a cold start of its own, in OUT/cold-starts.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, fields, replace
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import tyro

import evaluate
import train_grpo
from forge import PreRetire
from skillforge import machine, ranks, saved
from skillforge.config import AtLeastOne, RunFlags, check_values, hide_secrets, launch, prompt_form, settle
from skillforge.episodes import UserError
from skillforge.recipes.plans import flag_for, flag_names, split_flags, words_of
from skillforge.reporting.comparisons import Evaluation, print_table, summarise
from skillforge.runs import Run
from skillforge.stages import Stage
from train_grpo import TrainGrpo
from train_sft import TrainSft

# Every skill is active from the next cycle on, and none has the uses to become stable again.
_TWO_STATES = "--promotion uses --promote-uses 0 --demote-below 1 --stable-uses 1000000000"
VARIANTS = {
    "forge": "",
    "no-skills": "--top-k 0",
    "fixed": "--library fixed",
    "append": "--library append",
    "lift": "--fitness lift",
    "contest": "--promotion contest",
    "paper": "--promotion uses --fitness ratio",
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
    "one-skill": "--top-k 1 --no-explore",
}
_COLD_STARTS = "cold-starts"
_TAKEN_NAMES = (_COLD_STARTS, "config.json", "inputs.json", "summary.json", "summary.csv", "report.html")


@dataclass(kw_only=True)
class Ablate(TrainGrpo):
    MAIN_FLAGS = "out resume env data model variants sweep seeds steps tasks_per_step lr teacher jobs"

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
    """Further flags for evaluate.py alone, as in --test-flags="--temperature 0.4"."""
    gpus: AtLeastOne = 1
    """The ranks that each run is trained on."""
    jobs: AtLeastOne = 1
    """Runs at once, which share out the cards and the cores. Their output then goes to log files."""


def as_args(flags: RunFlags) -> list[str]:
    """The command line for these flags."""
    args = []
    for field in fields(flags):
        value = getattr(flags, field.name)
        if value != field.default:
            args += flag_for("from" if field.name == "source" else field.name, value).words
    return args


def _words(changes: str, where: str) -> list[str]:
    try:
        return shlex.split(changes)
    except ValueError as error:
        raise UserError(f"cannot read the flags of {where} ({error}): check its quotes") from None


def changed(values: dict[str, Any], kind: Any, changes: str = "", where: str = "") -> Any:
    """Flags of this `kind`: those of the values that it has, then a command line on top."""
    flags = kind(**{field.name: values[field.name] for field in fields(kind) if field.name in values})
    check_values(flags)  # which also turns a stored text into a Path, and a list into a tuple
    if changes:
        flags = tyro.cli(kind, args=_words(changes, where), default=flags, prog=where)
        check_values(flags)
    return flags


@dataclass
class _Variant:
    name: str
    changes: str
    swept: dict[str, str] | None = None  # the flag and the value that --sweep gave it

    def flags_for(self, kind: type) -> str:
        """A flag is GRPO's, unless only pre-retirement or SFT has it."""
        own = []
        for flag in split_flags(_words(self.changes, f"the variant {self.name}")):
            takers = [taker for taker in (TrainGrpo, PreRetire, TrainSft) if flag.name in flag_names(taker)]
            if not takers or flag.name in ("seed", "out"):
                raise UserError(f"the variant {self.name} cannot vary --{flag.name}: name a flag of training")
            if takers[0] is kind:
                own.append(flag)
        return shlex.join(words_of(own))

    def cold_start(self, out: Path) -> Path | None:
        """Variants that change the cold start in the same way share one."""
        changes = f"{self.flags_for(PreRetire)} {self.flags_for(TrainSft)}".replace("--", "").strip()
        return out / _COLD_STARTS / _as_name(changes) / "sft" if changes else None


def _as_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+", "_", text.replace(" ", "-"))


def _read_variant(variant: str) -> _Variant:
    name, equals, changes = variant.partition("=")
    if equals and re.fullmatch(r"\w[\w.+-]*", name) and name.lower() not in _TAKEN_NAMES:
        return _Variant(name, changes)
    if variant in VARIANTS:
        return _Variant(name, VARIANTS[name])
    raise UserError(f'there is no variant {name!r}: use {", ".join(VARIANTS)}, or "NAME=FLAGS"')


def _variants(flags: Ablate) -> list[_Variant]:
    named = [_read_variant(variant) for variant in flags.variants]
    if not flags.sweep:
        return named
    flag, *values = map(str, flags.sweep)
    flag = flag.lstrip("-").replace("_", "-")
    if not values:
        raise UserError("--sweep takes a flag without its dashes, and then its values: --sweep kl 0 0.01")
    is_switch = f"no-{flag}" in flag_names(TrainGrpo)
    switches = {"true": f"--{flag}", "false": f"--no-{flag}"} if is_switch else {}
    swept = []
    for base in [_Variant("", "")] if flags.variants == Ablate.variants else named:
        for value in values:
            change = switches.get(value.lower(), shlex.join([f"--{flag}", value]))
            shown = hide_secrets(value)  # it names a folder, and a row of the table
            name = _as_name(f"{base.name} {flag} {shown}".lstrip())
            swept.append(_Variant(name, f"{base.changes} {change}", {"flag": flag, "value": shown}))
    return swept


def plan(flags: Ablate) -> dict[str, list[TrainGrpo]]:
    """For each variant, the training flags of each seed."""
    seeds = dict.fromkeys(flags.seeds or range(flags.seed, flags.seed + 3))
    runs: dict[str, list[TrainGrpo]] = {}
    for variant in _variants(flags):
        name = variant.name
        if name.lower() in map(str.lower, runs):
            raise UserError(f"the variant {name} is there twice: drop one")
        own = changed(asdict(flags), TrainGrpo, variant.flags_for(TrainGrpo), f"the variant {name}")
        own = replace(own, model=str(variant.cold_start(flags.out) or own.model), resume=True)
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
    """Of the trained model, with the library that it ended with."""
    values = asdict(run) | {"split": flags.split, "limit": flags.limit, "skills": None}
    test = changed(values, evaluate.Evaluate, flags.test_flags, "--test-flags")
    return replace(test, model=str(run.out), out=run.out.with_name("test"))


def commands(run: TrainGrpo | _ColdStart, flags: Ablate) -> list[list[str]]:
    python = [sys.executable, "-u"]
    if flags.gpus > 1:
        python += ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(flags.gpus)]
    stages = run.stages if isinstance(run, _ColdStart) else {"train_grpo.py": run, "evaluate.py": test_of(run, flags)}
    lines = []
    for script, own in stages.items():
        name, *subcommand = script.split()
        lines.append([*python, str(Path(__file__).with_name(name)), *subcommand, *as_args(own)])
    return lines


def start(command: list[str], run: TrainGrpo | _ColdStart, place: int, flags: Ablate) -> subprocess.Popen[bytes]:
    """`place` is one of the --jobs places, and decides which cards the process gets."""
    if flags.jobs == 1:
        return subprocess.Popen(command)
    all_ranks = flags.jobs * flags.gpus
    own_cards = islice(cycle(machine.gpus()), place * flags.gpus, (place + 1) * flags.gpus)  # too few cards are shared
    share = {
        "CUDA_VISIBLE_DEVICES": ",".join(own_cards),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // all_ranks)),
    }
    run.out.parent.mkdir(parents=True, exist_ok=True)
    with run.out.with_name("log.txt").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | share)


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


def _warn_of_repeats(runs: dict[str, list[TrainGrpo]], flags: Ablate) -> None:
    def in_full(run: TrainGrpo) -> dict[str, Any]:
        return asdict(replace(run, out=flags.out)) | asdict(prompt_form(run, flags.model, run.env, run.skills))

    baseline, *others = runs
    for name in others:
        if in_full(runs[name][0]) == in_full(runs[baseline][0]):
            print(f"warning: {name} changes nothing, since {baseline} already has its flags")


def _check(runs: list[TrainGrpo], flags: Ablate) -> None:
    """Whatever a run would refuse, it refuses now."""
    evaluate.main(replace(test_of(runs[0], flags), model=flags.model, out=flags.out / "dry-run", dry_run=True))
    for run in runs:
        is_to_be_made = Path(run.model).is_relative_to(flags.out / _COLD_STARTS) and not run.out.exists()
        train_grpo.main(replace(run, model=flags.model if is_to_be_made else run.model, dry_run=True))
        if saved.note_in(run.out / "final").get("step", 0) > run.steps:
            raise UserError(
                f"{run.out} ran for more than --steps {run.steps}: resume it with the same, or name a new --out"
            )
        if _is_finished(run):
            test = replace(test_of(run, flags), dry_run=True)
            Run(test, prompt_form(test, test.model, test.env, test.skills))  # a file in --test-flags may have changed


def main(flags: Ablate) -> None:
    settle(flags)
    if ranks.count() > 1:
        raise UserError("ablate.py starts torchrun itself: run it with python, and give --gpus")
    folder = Run(flags, prompt_form(flags, flags.model, flags.env, flags.skills))
    runs = plan(flags)
    cold_starts = _cold_starts(flags)
    _warn_of_repeats(runs, flags)
    seed_by_seed = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
    _check(seed_by_seed, flags)
    if flags.dry_run:
        return
    folder.start()
    with folder.catching_signals():
        carry_out([start for start in cold_starts if not (start.out / "final").exists()], folder, flags)
        carry_out([run for run in seed_by_seed if not _is_finished(run)], folder, flags)
    swept = {variant.name: variant.swept for variant in _variants(flags) if variant.swept}
    print_table(summarise(flags.out, list(runs), swept))
    print(f"The table is in {flags.out / 'summary.csv'}")


if __name__ == "__main__":
    launch({Ablate: main}, __doc__)
