"""Prove in a few minutes that sample, sleep, update, sync and resume work on this machine, before a day is spent.

    ./run.sh alfworld --check
    torchrun --nproc-per-node 8 check.py [the flags of train_grpo.py]

It trains the model away from its own replies on purpose: only weights that have moved can show a stale sampler.
It ends with a report to paste into a bug report, which projects the time and the disk that training will take.
"""

from __future__ import annotations

import gc
import math
import platform
import shlex
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import tyro
from tabulate import tabulate

import envs
import train_grpo
from evaluate import Evaluate
from forge import PreRetire
from skillforge import machine, ranks, saved, stats
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.config import PromptForm, launch, prompt_form, settle
from skillforge.episodes import Episode, Row, UserError
from skillforge.prompts import Tokens
from skillforge.recipes import costs
from skillforge.recipes.catalogue import RECIPES, SkillForge
from skillforge.recipes.plans import Router, make_plan, read_request
from skillforge.rollout import Job, ModelPlayer, play_on_all_ranks
from skillforge.runs import Meter, Run, provenance
from skillforge.skills import Library
from skillforge.stats import derive_seed
from train_sft import TrainSft

if TYPE_CHECKING:
    from skillforge.learner import Learner

MAX_UPDATES = 12
TIMED_TURNS = 4


@dataclass(kw_only=True)
class Check(train_grpo.TrainGrpo):
    recipe: str | None = None
    """The report's time and disk include the other stages of this recipe. Default: they are GRPO's alone."""


def verdict(name: str, passed: bool, evidence: str) -> None:
    if not all(ranks.gather(passed)):
        raise UserError(f"{name} FAILED: {evidence}. Do not train with these settings; see docs/gpus.md")
    ranks.say(f"{name:<7} ok  {evidence}")


def rewarded(rows: list[Row], advantage: float) -> list[Row]:
    weight = 1 / sum(len(row.sampled) for row in rows)
    return [
        replace(row, advantages=[advantage] * len(row.sampled), weights=[weight] * len(row.sampled)) for row in rows
    ]


def gap(learner: Learner, rows: list[Row]) -> float:
    """The mean distance between the learner's log-probabilities and those recorded in the rows."""
    total = 0.0
    for batch in learner.micro_batches(rewarded(rows, 0)):
        distances = (learner.logprobs(batch, grad=False) - learner.column(batch, "logprobs")).abs()
        total += (distances * learner.column(batch, "weights")).sum().item()
    return sum(ranks.gather(total))


def _free_gb(learner: Learner) -> float:
    import torch

    return torch.cuda.mem_get_info()[0] / 1e9 if learner.device.type == "cuda" else 0.0


def _largest_rows(flags: Check, form: PromptForm) -> list[Row]:
    """For each rank, the largest micro-batch that these flags allow, with every token of it trained."""
    longest = form.max_prompt_tokens + form.max_reply_tokens
    parts = math.ceil(flags.micro_batch_tokens / longest)
    length = longest if parts == 1 else flags.micro_batch_tokens // parts
    tokens = range(parts * ranks.count())
    return [Row([token] * length, list(range(1, length)), [0.0] * (length - 1)) for token in tokens]


def _stages(flags: Check) -> costs.Stages:
    """The recipe's stages before and after GRPO."""
    if flags.recipe is None:
        return []
    if not isinstance(RECIPES.get(flags.recipe), SkillForge):
        raise UserError(f"--recipe {flags.recipe} is none of SkillForge's recipes: ./run.sh --help lists them")
    kinds = {"train_sft.py": TrainSft, "forge.py pre-retire": PreRetire, "evaluate.py": Evaluate}
    request = read_request([flags.recipe])
    stages: costs.Stages = []
    for stage in make_plan(request, Router(request, kinds.__getitem__)).stages:
        if stage.script in kinds:
            arguments = [*shlex.split(stage.settings), "--out", "unused"]
            stages.append((stage.role, tyro.cli(kinds[stage.script], args=arguments)))
    return stages


def _count_episodes(flags: Check, benchmark: Benchmark) -> tuple[int, int]:
    return costs.count_episodes(flags, _stages(flags), benchmark, lambda split: len(benchmark.tasks(split)))


def _rows_of(episodes: list[Episode]) -> list[Row]:
    return [row for episode in episodes for row in episode.rows]


def _projection(
    flags: Check,
    benchmark: Benchmark,
    limit: int,
    batch: list[Episode],
    updated: list[Episode],
    seconds: dict[str, float],
) -> dict[str, str]:
    """From the first turns of one batch, and an update on some of its groups. `limit` is an episode's turns."""
    from skillforge.learner import stored_dtype
    from skillforge.model import free_bytes

    turns = [len(episode.turns) for episode in batch]
    stretch = sum(limit if count == TIMED_TURNS else count for count in turns) / sum(turns)
    pace = costs.Pace(
        play=stretch * seconds["play"] / len(batch),
        learn=stretch * seconds["update"] / len(updated),
        between_steps=seconds["sync"] + seconds["save"] / flags.save_every,
    )
    step, total = map(costs.duration, costs.seconds(flags, *_count_episodes(flags, benchmark), pace))
    room = costs.disk_bytes(flags, _stages(flags), stored_dtype(flags, training=flags).itemsize)
    sampling = sum(len(row.sampled) for row in _rows_of(batch)) / seconds["play"]
    learning = sum(len(row.ids) for row in _rows_of(updated)) / seconds["update"]
    return {
        "speed": f"{sampling:,.0f} tokens a second sampled, {learning:,.0f} in an update",
        "time": f"roughly {step} a step and {total} in all, if episodes run to {limit} turns",
        "disk": f"{room / 1e9:.3g} GB at the peak, of {free_bytes(flags.out) / 1e9:.3g} GB free",
    }


def _setting(flags: Check) -> dict[str, str]:
    """The report's first lines."""
    import torch

    from skillforge.model import describe_device, pick_device, pick_dtype

    found = provenance()
    versions = ", ".join(f"{name} {version}" for name, version in sorted(found["versions"].items()))
    device = pick_device(flags.device)
    card = "none in use"
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        card = f"{memory / 1e9:.0f} GB, driver {machine.driver()}, CUDA {torch.version.cuda}"
    return {
        "run": f"{flags.recipe or 'GRPO alone'}: {flags.model} on {flags.env}, {flags.steps} steps",
        "versions": f"{versions}, commit {found['commit']}",
        "machine": f"{platform.platform()}, {describe_device(device, pick_dtype(flags.precision, device))}",
        "card": card,
    }


def _prove(flags: Check, run: Run, benchmark: Benchmark, library: Library, report: dict[str, str]) -> None:
    """Adds to the report as it goes."""
    import torch

    from skillforge.learner import load_learner, load_policy

    form = run.form
    learner, sampler = load_policy(flags, training=flags, form=form, checkpoint=None, reference=flags.kl > 0)
    player = ModelPlayer(sampler, learner.tokens, form.temperature)
    meter = Meter(learner.device)
    tasks = choose_tasks(benchmark, benchmark.train_split, ranks.count())
    tolerance = 1e-3 if learner.dtype == torch.float32 else flags.gap_warning

    def sample() -> list[Row]:
        seeds = [derive_seed(flags.seed, member) for member in range(flags.group_size)]
        jobs = [Job(task, library.retrieve(task, form.top_k), seed) for task in tasks for seed in seeds]
        return _rows_of(play_on_all_ranks(benchmark, jobs, player, replace(form, max_turns=2)))

    def train(trained: Learner, rows: list[Row], advantage: float, lr: float) -> None:
        trained.optimizer.param_groups[0]["lr"] = lr
        train_grpo.update(trained, rewarded(rows, advantage), flags)

    rows = sample()
    jobs = train_grpo.draw_jobs(benchmark.tasks(benchmark.train_split), library, 1, flags, form.top_k)
    limit = form.max_turns or benchmark.max_turns
    first_turns = replace(form, max_turns=min(TIMED_TURNS, limit))
    with meter.phase("play"):
        batch = stats.scored(play_on_all_ranks(benchmark, jobs, player, first_turns))
    free_while_awake = _free_gb(learner)
    sampler.sleep()
    freed = _free_gb(learner) - free_while_awake
    before = gap(learner, rows)
    report["sampler"] = f"{type(sampler).__name__}, gap {before:.1e} a token"
    verdict("sample", before < tolerance, f"{type(sampler).__name__} and the learner differ by {before:.1e} a token")
    if free_while_awake and type(sampler).__name__ == "VllmSampler":
        verdict("sleep", freed > 0.5, f"vLLM gave back {freed:.1f} GB")
    else:
        ranks.say("sleep   --  called, but only vLLM on a GPU has memory to give back")

    target = 3 * flags.gap_warning
    moved = 0.0
    updates = 0
    while moved < target and updates < MAX_UPDATES:
        train(learner, rows, advantage=-1, lr=1e-5 * 2**updates)
        moved = gap(learner, rows)
        updates += 1
    verdict("update", moved >= target, f"{updates} updates moved the log-probabilities by {moved:.2f}")

    if learner.device.type == "cuda":  # now that the optimiser's state is in place
        train(learner, _largest_rows(flags, form), advantage=1, lr=0.0)
    updated = batch[: flags.group_size * ranks.count()]
    with meter.phase("update"):
        train(learner, _rows_of(updated), advantage=1, lr=0.0)
    report["memory"] = f"{max(ranks.gather(meter.peak_gb())):.1f} GB at the peak"
    ranks.say(f"memory  --  {report['memory']}")

    with meter.phase("sync"):
        sampler.sync(learner.weights())
    fresh = sample()
    sampler.sleep()
    after = gap(learner, fresh)
    report["sampler"] += f", and {after:.1e} after a sync"
    verdict("sync", after < tolerance, f"with the new weights they differ by {after:.1e}")

    last_lr = 1e-5 * 2 ** (updates - 1)
    with meter.phase("save"):
        run.save_checkpoint(1, learner, library, state={})
    report |= _projection(flags, benchmark, limit, batch, updated, meter.seconds)
    train(learner, fresh, advantage=1, lr=last_lr)
    straight = gap(learner, rows)
    del learner.model, learner.layers, learner.scorer, learner.trained, learner.optimizer
    gc.collect()
    checkpoint = saved.checkpoints(run.folder)[0]
    learner = load_learner(flags, training=flags, form=form, checkpoint=checkpoint, reference=flags.kl > 0)
    train(learner, fresh, advantage=1, lr=last_lr)
    resumed = gap(learner, rows)
    agree = abs(resumed - straight) < tolerance / 3
    verdict("resume", agree, f"the next update ends at {resumed:.4f}, against {straight:.4f}")


def main(flags: Check) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    run = Run(flags, form)
    benchmark = envs.from_flags(flags, flags.concurrency)
    library = run.load_library(benchmark)
    Tokens(flags.model, form.think)  # refuses a model without a chat template
    choose_tasks(benchmark, benchmark.train_split, None)
    _count_episodes(flags, benchmark)  # so that a split that is missing shows now

    from skillforge.learner import check_setup  # only now, since torch takes seconds to load

    check_setup(flags, training=flags, out=flags.out, steps=flags.steps)
    if flags.dry_run:
        return
    run.start()

    report = _setting(flags)
    result = "FAILED, as the error says"
    try:
        _prove(flags, run, benchmark, library, report)
        result = "passed"
    finally:  # a bug report needs it most after a failure
        run.drop_checkpoints()
        table = tabulate((report | {"result": result}).items(), tablefmt="plain")
        ranks.say(f"\nSkillForge check\n{table}")


if __name__ == "__main__":
    launch({Check: main}, __doc__)
