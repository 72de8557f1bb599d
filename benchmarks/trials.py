"""What lift and the contest add to the time of a GRPO step. All three ways play the same tasks with the same weights.

    python -m benchmarks.trials --model runs/smithy/sft --steps 3 --tasks-per-step 8 --out runs/trials

Under the contest every live skill has a contender, so every group plays one: that is its dearest case.
"""

import time
from copy import deepcopy
from dataclasses import replace
from typing import Any

import envs
import train_grpo
from skillforge import inputs
from skillforge.agent.local import ModelPlayer
from skillforge.agent.playing import play_on_all_ranks
from skillforge.command_line import launch
from skillforge.library import contests
from skillforge.library.store import Library
from skillforge.model import policy
from skillforge.model.tokens import Tokens
from train_grpo import TrainGrpo


def with_contenders(library: Library) -> Library:
    library = deepcopy(library)
    for parent in library.live():
        entry: dict[str, Any] = contests.entry_for(parent)
        reworded = f"Remember: {parent.principle}"
        library.add(0, "mutation", title=parent.title, principle=reworded, parent=parent.id, **entry)
    return library


def main(flags: TrainGrpo) -> None:
    benchmark = envs.from_flags(flags)
    train = benchmark.tasks(benchmark.train_split)
    library = inputs.load_library(flags, benchmark)
    tokens = Tokens(flags.model, flags.think)
    learner, sampler = policy.load_policy(replace(flags, lr=0.0), tokens)
    player = ModelPlayer(sampler, tokens, flags.temperature)
    ways = {
        "warming up": (replace(flags, steps=1), library),
        "plain": (flags, library),
        "contest": (replace(flags, promotion="contest", contests=len(library.live())), with_contenders(library)),
        "lift": (replace(flags, fitness="lift"), library),
    }
    seconds = {}
    for name, (own, shown) in ways.items():
        began = time.perf_counter()
        for step in range(1, own.steps + 1):
            episodes = play_on_all_ranks(benchmark, train_grpo.draw_jobs(train, shown, step, own), player, own)
            sampler.sleep()
            groups = train_grpo.into_groups(episodes, own.group_size)
            train_grpo.update(learner, train_grpo.training_rows(groups, own), own)
            sampler.sync(learner.weights())
        seconds[name] = (time.perf_counter() - began) / own.steps
    print(f"A plain step: {seconds['plain']:.1f} s")
    for name in ("contest", "lift"):
        print(f"{name}: {seconds[name]:.1f} s, {seconds[name] / seconds['plain']:.2f} times as long (target: 1.3)")


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
