"""Train variants over several seeds from one cold start, and compare them on the same held-out tasks.

    python ablate.py --env smithy --model runs/smithy/sft --variants forge lift "no-kl=--kl 0" --out runs/ablation
    ./run.sh RECIPE --ablate       the same, with the recipe's cold start and settings

Each run is train_grpo.py, then evaluate.py, in OUT/VARIANT/seed-N. The first variant is the baseline.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import tyro

import evaluate
import train_grpo
from skillforge import files, inputs, intervals, ranks, saved, scores
from skillforge.command_line import launch
from skillforge.errors import UserError
from skillforge.flags import Common, settle
from skillforge.prompt_form import PromptForm
from skillforge.ranges import AtLeastOne, check_ranges
from skillforge.runs import Run
from train_grpo import TrainGrpo

VARIANTS = {
    "forge": "",
    "no-skills": "--top-k 0",
    "fixed": "--library fixed",
    "append": "--library append",
    "lift": "--fitness lift",
    "contest": "--promotion contest",
    "paper": "--promotion uses --fitness ratio",
    "average": "--fitness average",
    "no-retirement": "--no-retire",
    "no-mutation": "--max-mutations 0",
    "no-std": "--no-divide-by-std",
    "token-mean": "--loss-mean token",
    "gigpo": "--turn-advantage",
}


@dataclass(kw_only=True)
class Ablate(TrainGrpo):
    HEADING = "ablation"
    MAIN_FLAGS = "out resume env data model variants seeds steps tasks_per_step lr teacher jobs"

    variants: tuple[str, ...] = ("forge", "no-skills", "fixed", "append", "lift")
    """What to compare: names from VARIANTS in ablate.py, or your own as "NAME=FLAGS". --resume accepts more."""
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
    """Runs at once, each with its own cards or its share of the cores. Their output then goes to log files."""


def as_args(flags: Common) -> list[str]:
    """The command line for these flags. The form is always in it, or the model would bring its own."""
    always = {"load_in_4bit", *(field.name for field in fields(PromptForm))}
    args = []
    for field in fields(flags):
        value = getattr(flags, field.name)
        if value == field.default and field.name not in always:
            continue
        name = field.name.replace("_", "-")
        if isinstance(value, bool):
            args.append(f"--{name}" if value else f"--no-{name}")
        elif isinstance(value, tuple):
            args += [f"--{name}", *map(str, value)]
        else:
            args += [f"--{name}", str(value)]
    return args


def changed(flags: Common, kind: Any, changes: str, where: str) -> Any:
    """Flags of this `kind`: those that it shares with `flags`, then a command line on top."""
    shared = kind(**{field.name: getattr(flags, field.name) for field in fields(kind) if hasattr(flags, field.name)})
    try:
        args = shlex.split(changes)
    except ValueError as error:
        raise UserError(f"cannot read the flags of {where} ({error}): check its quotes") from None
    result = tyro.cli(kind, args=args, default=shared, prog=where) if args else shared
    check_ranges(result)
    return result


def _read_variant(variant: str) -> tuple[str, str]:
    """Its name and its flags."""
    name, equals, changes = variant.partition("=")
    if equals and re.fullmatch(r"\w[\w-]*", name):
        return name, changes
    if variant in VARIANTS:
        return name, VARIANTS[name]
    raise UserError(f'there is no variant {name!r}: use {", ".join(VARIANTS)}, or "NAME=FLAGS"')


def plan(flags: Ablate) -> dict[str, list[TrainGrpo]]:
    """For each variant, the training flags of each seed."""
    seeds = dict.fromkeys(flags.seeds or range(flags.seed, flags.seed + 3))
    runs: dict[str, list[TrainGrpo]] = {}
    for name, changes in map(_read_variant, flags.variants):
        if name.lower() in map(str.lower, runs):
            raise UserError(f"--variants has {name} twice: drop one")
        own = changed(flags, TrainGrpo, changes, f"the variant {name}")
        folder = flags.out / name
        runs[name] = [replace(own, seed=seed, out=folder / f"seed-{seed}" / "grpo", resume=True) for seed in seeds]
    if not runs:
        raise UserError(f"--variants is empty: name some of {', '.join(VARIANTS)}")
    return runs


def test_of(run: TrainGrpo, flags: Ablate) -> evaluate.Evaluate:
    """Of the trained model, with the library that it ended with."""
    test = changed(run, evaluate.Evaluate, "", "")
    test = replace(test, split=flags.split, limit=flags.limit, skills=None)
    test = changed(test, evaluate.Evaluate, flags.test_flags, "--test-flags")
    return replace(test, model=str(run.out), out=run.out.with_name("test"))


def commands(run: TrainGrpo, flags: Ablate) -> list[list[str]]:
    python = [sys.executable, "-u"]
    if flags.gpus > 1:
        python += ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(flags.gpus)]
    scripts = {"train_grpo.py": as_args(run), "evaluate.py": as_args(test_of(run, flags))}
    return [[*python, str(Path(__file__).with_name(script)), *args] for script, args in scripts.items()]


def start(command: list[str], run: TrainGrpo, place: int, flags: Ablate) -> subprocess.Popen[bytes]:
    """`place` is one of the --jobs places, and decides which cards the process gets."""
    if flags.jobs == 1:
        return subprocess.Popen(command)
    all_ranks = flags.jobs * flags.gpus
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(all_ranks)))).split(",")
    share = {
        "CUDA_VISIBLE_DEVICES": ",".join(cards[place * flags.gpus : (place + 1) * flags.gpus]),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // all_ranks)),
    }
    run.out.parent.mkdir(parents=True, exist_ok=True)
    with run.out.with_name("log.txt").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | share)


@dataclass
class _Job:
    run: TrainGrpo
    process: subprocess.Popen[bytes]
    later_commands: list[list[str]]


def carry_out(waiting: list[TrainGrpo], folder: Run, flags: Ablate) -> None:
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
                    raise UserError(f"{job.run.out.parent} failed (see {where}): mend it, and use --resume")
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


def compare(runs: dict[str, list[TrainGrpo]]) -> dict[str, dict[str, Any]]:
    tested = {}  # for each variant, the test's episodes of each seed
    for name, variant in runs.items():
        tested[name] = [inputs.read_episodes(run.out.with_name("test") / "episodes.jsonl") for run in variant]
    baseline = next(iter(runs))
    table = {}
    for name, by_seed in tested.items():
        rates = [scores.success_rate(episodes) for episodes in by_seed]
        seeds = [run.seed for run in runs[name]]
        table[name] = {"n": len(by_seed[0]), "success": fmean(rates), "seeds": seeds, "per_seed": rates}
        if name != baseline:
            table[name]["difference"] = asdict(intervals.paired(tested[baseline], by_seed))
    return table


def print_table(table: dict[str, dict[str, Any]]) -> None:
    baseline, first = next(iter(table.items()))
    print(f"\n{len(first['seeds'])} seeds, {first['n']} tasks. Points against {baseline}, with a paired 95% interval.")
    for name, row in table.items():
        per_seed = " ".join(f"{rate:6.1%}" for rate in row["per_seed"])
        difference = intervals.Difference(**row["difference"]) if "difference" in row else ""
        print(f"{name:<16} {row['success']:6.1%}  ({per_seed})  {difference}".rstrip())
    if len(first["seeds"]) == 1:
        print("With one seed, the intervals leave out how much one training run differs from another.")


def _is_finished(run: TrainGrpo) -> bool:
    return (run.out.parent / "test/results.json").exists() and not saved.checkpoints(run.out)


def main(flags: Ablate) -> None:
    settle(flags)
    if ranks.count() > 1:
        raise UserError("ablate.py starts torchrun itself: run it with python, and give --gpus")
    folder = Run(flags)
    runs = plan(flags)
    seed_by_seed = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
    evaluate.main(replace(test_of(seed_by_seed[0], flags), model=flags.model, out=flags.out / "dry-run", dry_run=True))
    for run in seed_by_seed:
        train_grpo.main(replace(run, dry_run=True))
        if saved.note_in(run.out / "final").get("step", 0) > run.steps:
            raise UserError(
                f"{run.out} ran for more than --steps {run.steps}: resume it with the same, or name a new --out"
            )
    if flags.dry_run:
        return
    folder.start()
    with folder.catching_signals():
        carry_out([run for run in seed_by_seed if not _is_finished(run)], folder, flags)
    table = compare(runs)
    files.write_json(flags.out / "summary.json", table)
    print_table(table)


if __name__ == "__main__":
    launch({Ablate: main}, __doc__)
