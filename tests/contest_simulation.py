"""How often the contest admits a child of a known effect, through the real retrieval, groups and cycle.

    python -m tests.contest_simulation --seeds 200

No language model takes part. Each task has its own chance of success, and the child adds its planted effect to that.
"""

import random
from pathlib import Path
from statistics import fmean

import tyro

import forge
import train_grpo
from skillforge import Episode, Library, Reply, Skill, Task, stats, trials
from skillforge.teacher import Teacher


def contest_of(seed, effect, **changes):
    """The record of one child, which a teacher writes in the first cycle."""
    rng = random.Random(f"{seed} {effect}")
    tasks = [Task(str(number), "a goal") for number in range(100)]
    chances = {task.id: rng.uniform(0.2, 0.8) for task in tasks}
    library = Library([Skill(f"s{number}", "Seed", f"rule {number}", uses=40, successes=20) for number in range(4)])
    settings = {"promotion": "contest", "max_mutations": 1, "new_skills": 0, "retire": False} | changes
    flags = train_grpo.TrainGrpo(out=Path("unused"), seed=seed, **settings)
    forge.cycle(library, flags, 0, Teacher(lambda *_: [Reply("Try it another way.")], seed=seed))
    (child,) = library.in_state("contender")
    step = 0
    while child.state == "contender":
        step += 1
        episodes = []
        for job in train_grpo.draw_jobs(tasks, library, step, flags, top_k=6):
            chance = chances[job.task.id] + (effect if child in job.skills else 0)
            ids = [skill.id for skill in job.skills]
            episodes.append(Episode(job.task, ids, success=rng.random() < chance, withheld_ids=job.withheld_ids))
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        forge.cycle(library, flags, step)
    return child.contest


def main(seeds: int = 200, fitness: str = "ratio", group_size: int = 8, drop_odds: int = 20):
    for effect in (0.4, 0.2, 0.1, 0.0, -0.1, -0.2):
        settings = {"fitness": fitness, "group_size": group_size, "drop_odds": drop_odds, "tasks_per_step": 4}
        played = [contest_of(seed, effect, **settings) for seed in range(seeds)]
        admitted = sum(contest.result == "won" for contest in played)
        groups = fmean(contest.groups for contest in played)
        print(f"{100 * effect:+3.0f} points: {admitted} of {seeds} admitted, after {groups:.0f} groups on average")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
