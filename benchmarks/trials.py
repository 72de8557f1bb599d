"""What lift and the contest add to the time of a GRPO step. All ways play the same tasks with the same weights.

    python -m benchmarks.trials --model runs/smithy/sft --steps 3 --tasks-per-step 8 --out runs/trials

Every live skill has a contender. As many play as --contests allows, or all of them: then every group holds a contest.
"""

import random
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import envs
import train_grpo
from benchmarks.speed import timed
from skillforge import trials
from skillforge.config import launch
from skillforge.learner import load_policy
from skillforge.prompts import Tokens
from skillforge.rollout import ModelPlayer, play_on_all_ranks
from skillforge.runs import load_library
from skillforge.skills import Library
from train_grpo import TrainGrpo


def with_contenders(library: Library) -> Library:
    library = deepcopy(library)
    for parent in random.Random(0).sample(library.live(), len(library.live())):  # the first ones play first
        entry: dict[str, Any] = trials.entry_for(parent)
        reworded = f"Remember: {parent.principle}"
        library.add(0, "mutation", title=parent.title, principle=reworded, parent=parent.id, **entry)
    return library


def main(flags: TrainGrpo) -> None:
    benchmark = envs.from_flags(flags)
    train = benchmark.tasks(benchmark.train_split)
    library = load_library(flags, benchmark)
    tokens = Tokens(flags.model, flags.think)
    learner, sampler = load_policy(replace(flags, lr=0.0), tokens)
    player = ModelPlayer(sampler, tokens, flags.temperature)
    ways = {
        "plain": (flags, library),
        "contest": (replace(flags, promotion="contest"), with_contenders(library)),
        "contest, all at once": (replace(flags, promotion="contest", contests=999), with_contenders(library)),
        "lift": (replace(flags, fitness="lift"), library),
        "lift, half of the groups split": (replace(flags, fitness="lift", split_share=0.5), library),
        "lift, three quarters split": (replace(flags, fitness="lift", split_share=0.75), library),
    }

    def run_step(step: int, own: TrainGrpo, shown: Library) -> None:
        episodes = play_on_all_ranks(benchmark, train_grpo.draw_jobs(train, shown, step, own), player, own)
        sampler.sleep()
        groups = train_grpo.into_groups(episodes, own.group_size)
        train_grpo.update(learner, train_grpo.training_rows(groups, own), own)
        sampler.sync(learner.weights())

    run_step(1, flags, library)  # untimed: the first step also claims memory
    totals = dict.fromkeys(ways, 0.0)
    for step in range(1, flags.steps + 1):
        for name, way in ways.items():  # in turns, so that a slow spell of the machine falls on all alike
            seconds, _ = timed(partial(run_step, step, *way))
            totals[name] += seconds
    for name, seconds in totals.items():
        print(f"{name}: {seconds / flags.steps:.1f} s a step, {seconds / totals['plain']:.2f} times a plain one")


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
