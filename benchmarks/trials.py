"""What lift and the contest add to the time of a GRPO step. All ways play the same tasks with the same weights.

    python -m benchmarks.trials --model runs/smithy/sft --steps 3 --tasks-per-step 8 --out runs/trials

Every live skill has a contender, and as many play as --contests allows. They fill three quarters of the batch.
"""

import random
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import envs
import train_grpo
from benchmarks.speed import timed
from skillforge import stats
from skillforge.config import launch, prompt_form, settle
from skillforge.learner import load_policy
from skillforge.rollout import ModelPlayer, play_on_all_ranks
from skillforge.runs import Run
from skillforge.skills import Contest, Library
from train_grpo import TrainGrpo


def with_contenders(library: Library) -> Library:
    library = deepcopy(library)
    for parent in random.Random(0).sample(library.live(), len(library.live())):  # the first ones play first
        entry: dict[str, Any] = {"state": "contender", "contest": Contest(rival=parent.id)}
        reworded = f"Remember: {parent.principle}"
        library.add(0, "mutation", title=parent.title, principle=reworded, parent=parent.id, **entry)
    return library


def main(flags: TrainGrpo) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    benchmark = envs.from_flags(flags, flags.concurrency)
    train = benchmark.tasks(benchmark.train_split)
    library = Run(flags, form).load_library(benchmark)
    learner, sampler = load_policy(flags, replace(flags, lr=0.0), form, checkpoint=None, reference=flags.kl > 0)
    player = ModelPlayer(sampler, learner.tokens, form.temperature)
    ways = {
        "plain": (flags, library),
        "contest": (replace(flags, promotion="contest"), with_contenders(library)),
        "lift": (replace(flags, fitness="lift"), library),
    }

    def run_step(step: int, own: TrainGrpo, shown: Library) -> None:
        jobs = train_grpo.draw_jobs(train, shown, step, own, form.top_k)
        episodes = play_on_all_ranks(benchmark, jobs, player, form)
        sampler.sleep()
        groups = stats.into_groups(episodes, own.group_size)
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
