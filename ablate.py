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
from skillforge import files, ranks, saved, scores
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.flags import Common, check_ranges, launch
from skillforge.prompts import Form
from skillforge.runs import Run
from train_grpo import TrainGrpo

VARIANTS = {
    "forge": "",
    "no-skills": "--top-k 0",
    "fixed": "--library fixed",
    "append": "--library append",
    "lift": "--fitness lift",
    "average": "--fitness average",
    "no-retirement": "--no-retire",
    "no-mutation": "--max-mutations 0",
    "no-std": "--no-divide-by-std",
    "token-mean": "--loss-mean token",
    "gigpo": "--turn-advantage",
}


@dataclass(kw_only=True)
class Ablate(TrainGrpo):
    variants: tuple[str, ...] = ("forge", "no-skills", "fixed", "append", "lift")
    """Names from VARIANTS in this file, or your own as "NAME=FLAGS". With --resume you can add more."""
    seeds: tuple[int, ...] = ()
    """Default: three, from --seed on."""
    split: str | None = None
    """To compare on. Default: the benchmark's test split."""
    limit: int | None = None
    """Only this many of its tasks."""
    test_flags: str = ""
    """Further flags for evaluate.py alone, as in --test-flags="--temperature 0.4"."""
    gpus: int = 1
    """Ranks of each run."""
    jobs: int = 1
    """Runs at once, each with its own cards or its share of the cores. Their output then goes to log files."""


def as_args(flags: Common) -> list[str]:
    """The command line for these flags. The form is always in it, or the model would bring its own."""
    args = []
    for field in fields(flags):
        value, name = getattr(flags, field.name), field.name.replace("_", "-")
        if value == field.default and field.name not in {"load_in_4bit", *(x.name for x in fields(Form))}:
            continue
        if isinstance(value, bool):
            args.append(f"--{name}" if value else f"--no-{name}")
        else:
            args += [f"--{name}", *map(str, value if isinstance(value, tuple) else [value])]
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


def plan(flags: Ablate) -> dict[str, list[TrainGrpo]]:
    """For each variant, the training flags of each seed."""
    runs: dict[str, list[TrainGrpo]] = {}
    for name, equals, changes in (variant.partition("=") for variant in flags.variants):
        if not (re.fullmatch(r"\w[\w-]*", name) if equals else name in VARIANTS):
            raise UserError(f'there is no variant {name!r}: use {", ".join(VARIANTS)}, or "NAME=FLAGS"')
        if name.lower() in map(str.lower, runs):
            raise UserError(f"--variants has {name} twice: drop one")
        own = changed(flags, TrainGrpo, changes if equals else VARIANTS[name], f"the variant {name}")
        seeds = dict.fromkeys(flags.seeds or range(flags.seed, flags.seed + 3))
        runs[name] = [replace(own, seed=n, out=flags.out / name / f"seed-{n}" / "grpo", resume=True) for n in seeds]
    if not runs:
        raise UserError(f"--variants is empty: name some of {', '.join(VARIANTS)}")
    return runs


def test_of(run: TrainGrpo, flags: Ablate) -> evaluate.Evaluate:
    """Of the trained model, with the library that it ended with."""
    test = replace(changed(run, evaluate.Evaluate, "", ""), split=flags.split, limit=flags.limit, skills=None)
    test = changed(test, evaluate.Evaluate, flags.test_flags, "--test-flags")
    return replace(test, model=str(run.out), out=run.out.with_name("test"))


def commands(run: TrainGrpo, flags: Ablate) -> list[list[str]]:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", str(flags.gpus)]
    python = [sys.executable, "-u", *(torchrun if flags.gpus > 1 else [])]
    scripts = {"train_grpo.py": as_args(run), "evaluate.py": as_args(test_of(run, flags))}
    return [[*python, str(Path(__file__).with_name(script)), *args] for script, args in scripts.items()]


def start(command: list[str], run: TrainGrpo, place: int, flags: Ablate) -> subprocess.Popen[bytes]:
    if flags.jobs == 1:
        return subprocess.Popen(command)
    cards = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(flags.jobs * flags.gpus)))).split(",")
    share = {
        "CUDA_VISIBLE_DEVICES": ",".join(cards[place * flags.gpus :][: flags.gpus]),
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // (flags.jobs * flags.gpus))),
    }
    run.out.parent.mkdir(parents=True, exist_ok=True)
    with run.out.with_name("log.txt").open("a") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | share)


def carry_out(waiting: list[TrainGrpo], folder: Run, flags: Ablate) -> None:
    """Up to --jobs runs at once. After a signal or a failure, the others save and stop."""
    busy: dict[int, tuple[TrainGrpo, subprocess.Popen[bytes], list[list[str]]]] = {}
    try:
        while (waiting or busy) and not folder.signals:
            for place in (place for place in range(flags.jobs) if place not in busy and waiting):
                first, *rest = commands(run := waiting.pop(0), flags)
                print(f"{run.out.parent}: started, {len(waiting)} more to go", flush=True)
                busy[place] = run, start(first, run, place, flags), rest
            time.sleep(0.1)
            for place, (run, process, rest) in list(busy.items()):
                if process.poll() and not folder.signals:
                    where = "above" if flags.jobs == 1 else run.out.with_name("log.txt")
                    raise UserError(f"{run.out.parent} failed (see {where}): mend it, and use --resume")
                if process.returncode == 0 and rest:
                    busy[place] = run, start(rest[0], run, place, flags), rest[1:]
                elif process.returncode == 0:
                    shutil.rmtree(run.out / "checkpoints", ignore_errors=True)  # three times the model, for every run
                    del busy[place]
    finally:
        for _, process, _ in busy.values():
            process.terminate()
        for _, process, _ in busy.values():
            process.wait()
    if folder.signals:
        print("stopped: run the same command with --resume to go on")
        sys.exit(128 + max(folder.signals))


def compare(runs: dict[str, list[TrainGrpo]]) -> dict[str, dict[str, Any]]:
    def tested(run: TrainGrpo) -> list[Episode]:
        return list(map(Episode.from_json, files.read_jsonl(run.out.with_name("test") / "episodes.jsonl")))

    episodes = {name: list(map(tested, seeds)) for name, seeds in runs.items()}
    table, baseline = {}, next(iter(runs))
    for name, seeds in episodes.items():
        rates = list(map(scores.success_rate, seeds))
        table[name] = {
            "n": len(seeds[0]),
            "success": fmean(rates),
            "seeds": [x.seed for x in runs[name]],
            "per_seed": rates,
        }
        if name != baseline:
            table[name]["difference"] = asdict(scores.paired(episodes[baseline], seeds))
    return table


def print_table(table: dict[str, dict[str, Any]]) -> None:
    baseline, first = next(iter(table.items()))
    print(f"\n{len(first['seeds'])} seeds, {first['n']} tasks. Points against {baseline}, with a paired 95% interval.")
    for name, row in table.items():
        per_seed = " ".join(f"{rate:6.1%}" for rate in row["per_seed"])
        difference = scores.Difference(**row["difference"]) if "difference" in row else ""
        print(f"{name:<16} {row['success']:6.1%}  ({per_seed})  {difference}".rstrip())
    if len(first["seeds"]) == 1:
        print("With one seed, the intervals leave out how much one training run differs from another.")


def main(flags: Ablate) -> None:
    if ranks.count() > 1:
        raise UserError("ablate.py starts torchrun itself: run it with python, and give --gpus")
    folder, runs = Run(flags), plan(flags)
    waiting = [run for same_seed in zip(*runs.values(), strict=True) for run in same_seed]
    evaluate.main(replace(test_of(waiting[0], flags), model=flags.model, out=flags.out / "dry-run", dry_run=True))
    for run in waiting:
        train_grpo.main(replace(run, dry_run=True))
        if saved.note_in(run.out / "final").get("step", 0) > run.steps:
            raise UserError(
                f"{run.out} ran for more than --steps {run.steps}: resume it with the same, or name a new --out"
            )
    if flags.dry_run:
        return
    folder.start()
    with folder.catching_signals():
        carry_out(
            [
                run
                for run in waiting
                if saved.checkpoints(run.out) or not (run.out.parent / "test/results.json").exists()
            ],
            folder,
            flags,
        )
    files.write_json(flags.out / "summary.json", table := compare(runs))
    print_table(table)


if __name__ == "__main__":
    launch({Ablate: main}, __doc__)
