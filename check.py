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
from skillforge import inputs, ranks, saved
from skillforge.agent.local import ModelPlayer
from skillforge.agent.playing import play_on_all_ranks
from skillforge.agent.rollout import Job
from skillforge.command_line import launch
from skillforge.episodes import Row
from skillforge.errors import UserError
from skillforge.flags import settle
from skillforge.model import policy
from skillforge.model.meter import Meter
from skillforge.model.tokens import Tokens
from skillforge.randomness import derive_seed
from skillforge.runs import Run

if TYPE_CHECKING:
    from skillforge.model.learner import Learner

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


def _free_gb(learner: Learner) -> float:
    import torch

    return torch.cuda.mem_get_info()[0] / 1e9 if learner.device.type == "cuda" else 0.0


def _largest_rows(flags: Check) -> list[Row]:
    """For each rank, the largest micro-batch that these flags allow, with every token of it trained."""
    longest = flags.max_prompt_tokens + flags.max_reply_tokens
    parts = math.ceil(flags.micro_batch_tokens / longest)
    length = longest if parts == 1 else flags.micro_batch_tokens // parts
    tokens = range(parts * ranks.count())
    return [Row([token] * length, list(range(1, length)), [0.0] * (length - 1)) for token in tokens]


def main(flags: Check) -> None:
    settle(flags)
    run = Run(flags)
    benchmark = envs.from_flags(flags)
    library = inputs.load_library(flags, benchmark)
    tokens = Tokens(flags.model, flags.think)
    tasks = inputs.choose_tasks(benchmark, benchmark.train_split, ranks.count())
    policy.check_setup(flags)
    if flags.dry_run:
        return
    run.start()

    import torch

    learner, sampler = policy.load_policy(flags, tokens)
    tolerance = 1e-3 if learner.dtype == torch.float32 else flags.gap_warning

    def sample() -> list[Row]:
        seeds = [derive_seed(flags.seed, member) for member in range(flags.group_size)]
        jobs = [Job(task, library.retrieve(task, flags.top_k), seed) for task in tasks for seed in seeds]
        player = ModelPlayer(sampler, tokens, flags.temperature)
        episodes = play_on_all_ranks(benchmark, jobs, player, replace(flags, max_turns=2))
        return [row for episode in episodes for row in episode.rows]

    def train(trained: Learner, rows: list[Row], advantage: float, lr: float) -> None:
        trained.optimizer.param_groups[0]["lr"] = lr
        train_grpo.update(trained, rewarded(rows, advantage), flags)

    rows = sample()
    free_while_awake = _free_gb(learner)
    sampler.sleep()
    freed = _free_gb(learner) - free_while_awake
    before = gap(learner, rows)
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
        train(learner, _largest_rows(flags), advantage=1, lr=0.0)
    ranks.say(f"memory  --  peak so far {Meter(learner.device).peak_gb():.1f} GB")

    sampler.sync(learner.weights())
    fresh = sample()
    sampler.sleep()
    after = gap(learner, fresh)
    verdict("sync", after < tolerance, f"with the new weights they differ by {after:.1e}")

    last_lr = 1e-5 * 2 ** (updates - 1)
    run.save_checkpoint(1, learner, library, state={})
    train(learner, fresh, advantage=1, lr=last_lr)
    straight = gap(learner, rows)
    del learner.model, learner.layers, learner.scorer, learner.trained, learner.optimizer
    gc.collect()
    learner = policy.load_learner(flags, tokens, saved.checkpoints(run.folder)[0])
    train(learner, fresh, advantage=1, lr=last_lr)
    resumed = gap(learner, rows)
    agree = abs(resumed - straight) < tolerance / 3
    verdict("resume", agree, f"the next update ends at {resumed:.4f}, against {straight:.4f}")
    run.drop_checkpoints()


if __name__ == "__main__":
    launch({Check: main}, __doc__)
