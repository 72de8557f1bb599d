"""Prove in a few minutes that sample, sleep, update, sync and resume work on this machine, before a day is spent.

    ./run.sh alfworld --check
    torchrun --nproc-per-node 8 check.py [the flags of train_grpo.py]

It trains the model away from its own replies on purpose: only weights that have moved can show a stale sampler.
"""

from __future__ import annotations

import gc
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import envs
import train_grpo
from skillforge import ranks, saved, scores
from skillforge.episodes import Row
from skillforge.errors import UserError
from skillforge.flags import launch
from skillforge.meter import Meter
from skillforge.rollout import Job, ModelPlayer, derive_seed
from skillforge.runs import Run, load_library
from skillforge.tokens import Tokens

if TYPE_CHECKING:
    from skillforge.learner import Learner

MAX_UPDATES = 12


@dataclass(kw_only=True)
class Check(train_grpo.TrainGrpo):
    pass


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


def main(flags: Check) -> None:
    run, benchmark = Run(flags), envs.from_flags(flags)
    library, tokens = load_library(flags, benchmark), Tokens(flags.model, flags.think)
    tasks = scores.choose_tasks(benchmark, benchmark.train_split, ranks.count())
    train_grpo.check_setup(flags)
    if flags.dry_run:
        return
    run.start()

    import torch

    learner, sampler = train_grpo.load_policy(flags, tokens)
    tolerance = 1e-3 if learner.dtype == torch.float32 else flags.gap_warning

    def sample() -> list[Row]:
        seeds = [derive_seed(flags.seed, member) for member in range(flags.group_size)]
        jobs = [Job(task, library.retrieve(task, flags.top_k), seed) for task in tasks for seed in seeds]
        player = ModelPlayer(sampler, tokens, flags.temperature)
        return [
            row
            for x in scores.play_on_all_ranks(benchmark, jobs, player, replace(flags, max_turns=2))
            for row in x.rows
        ]

    def free_gb() -> float:
        return torch.cuda.mem_get_info()[0] / 1e9 if learner.device.type == "cuda" else 0.0

    rows, awake = sample(), free_gb()
    sampler.sleep()
    freed, before = free_gb() - awake, gap(learner, rows)
    verdict("sample", before < tolerance, f"{type(sampler).__name__} and the learner differ by {before:.1e} a token")
    if awake and type(sampler).__name__ == "VllmSampler":
        verdict("sleep", freed > 0.5, f"vLLM gave back {freed:.1f} GB")
    else:
        ranks.say("sleep   --  called, but only vLLM on a GPU has memory to give back")

    moved, updates, target = 0.0, 0, 3 * flags.gap_warning
    while moved < target and updates < MAX_UPDATES:
        learner.optimizer.param_groups[0]["lr"] = 1e-5 * 2**updates
        train_grpo.update(learner, rewarded(rows, -1), flags)
        moved, updates = gap(learner, rows), updates + 1
    verdict("update", moved >= target, f"{updates} updates moved the log-probabilities by {moved:.2f}")

    # With the optimiser's state in place, the largest micro-batch that these flags allow, every token of it trained.
    learner.optimizer.param_groups[0]["lr"] = 0.0
    if learner.device.type == "cuda":
        longest = flags.max_prompt_tokens + flags.max_reply_tokens
        parts = math.ceil(flags.micro_batch_tokens / longest)
        length = longest if parts == 1 else flags.micro_batch_tokens // parts
        full = [Row([n] * length, list(range(1, length)), [0.0] * (length - 1)) for n in range(parts * ranks.count())]
        train_grpo.update(learner, rewarded(full, 1), flags)
    ranks.say(f"memory  --  peak so far {Meter(learner.device).peak_gb():.1f} GB")

    sampler.sync(learner.weights())
    fresh = sample()
    sampler.sleep()
    after = gap(learner, fresh)
    verdict("sync", after < tolerance, f"with the new weights they differ by {after:.1e}")

    def one_more_update(learner: Learner) -> float:
        learner.optimizer.param_groups[0]["lr"] = 1e-5 * 2 ** (updates - 1)
        train_grpo.update(learner, rewarded(fresh, 1), flags)
        return gap(learner, rows)

    run.save_checkpoint(1, learner, library, state={})
    straight, learner_class = one_more_update(learner), type(learner)
    del learner.model, learner.layers, learner.scorer, learner.trained, learner.optimizer
    gc.collect()
    resumed = one_more_update(
        learner_class(flags, tokens, 0, flags.temperature, saved.checkpoints(run.folder)[0], flags.kl > 0)
    )
    verdict(
        "resume",
        abs(resumed - straight) < tolerance / 3,
        f"the next update ends at {resumed:.4f}, against {straight:.4f}",
    )
    run.drop_checkpoints()


if __name__ == "__main__":
    launch({Check: main}, __doc__)
