"""Time the ALFWorld simulator while the expert plays each game of a split, and report how the expert did.

python -m benchmarks.alfworld_step --data FOLDER [--split valid_unseen]
"""

from __future__ import annotations

import argparse
import random
from pathlib import Path
from statistics import mean
from time import perf_counter

from skillforge.episodes import UserError
from skillforge.tasks.alfworld.benchmark import ALFWorld

PLAYS = 3  # of each game, as the expert's search order is random


def measure(benchmark: ALFWorld, split: str) -> None:
    began = perf_counter()
    tasks = benchmark.tasks(split)
    seconds = perf_counter() - began
    print(f"listing: {1000 * seconds / len(tasks):.2f} ms a game, {len(tasks)} games")
    rng = random.Random(0)
    starts = []  # the seconds that each took
    steps = []
    wins = 0
    for task in tasks:
        experts = [benchmark.expert(task, [], rng) for _ in range(PLAYS)]
        benchmark.problem.cache_clear()  # so that the start includes reading the file
        began = perf_counter()
        env = benchmark.start(task)
        starts.append(perf_counter() - began)
        for expert in experts:
            step = env.reset()
            for _ in range(benchmark.max_turns):
                action = expert(step)
                began = perf_counter()
                step = env.step(action)
                steps.append(perf_counter() - began)
                if step.done:
                    break
            wins += step.success
    plays = PLAYS * len(tasks)
    print(f"start:   {1000 * mean(starts):.2f} ms")
    print(f"step:    {1000 * mean(steps):.3f} ms, over {len(steps)} steps")
    print(f"expert:  won {wins} of {plays}, {len(steps) / plays:.1f} turns a play")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="json_2.1.1 or its parent")
    parser.add_argument("--split", default=ALFWorld.valid_split)
    flags = parser.parse_args()
    try:
        measure(ALFWorld(flags.data), flags.split)
    except UserError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
