"""How often a lesson of a known effect is admitted, through the real screen, confirmation and cycle.

    python -m tests.contest_simulation --seeds 200

No language model takes part. Each task has its own chance of success, and a skill adds its planted effect to that.
"""

import random
from pathlib import Path
from statistics import fmean

import tyro

import forge
import train_grpo
from skillforge import Episode, Library, Reply, Skill, Task, stats, trials
from skillforge.lessons import Practice
from skillforge.teacher import Evidence, Teacher

TASKS = [Task(str(number), f"polish the {'silver' if number % 2 else 'brass'}") for number in range(100)]


def contest_of(seed, effect, parents_effect=0.0, spread=0.0, **changes):
    """The record of the first lesson, which is a child of s1. It gains `effect` + or - `spread`, as the task has it."""
    rng = random.Random(f"{seed} {effect}")
    chances = {task: rng.uniform(0.2, 0.8) for task in TASKS}
    library = Library([Skill("s1", "Seed", "Polish silver with wool."), Skill("s2", "Seed", "Sweep up.")])
    settings = {"promotion": "contest", "max_mutations": 1, "new_skills": 0, "retire": False, "tasks_per_step": 4}
    flags = train_grpo.TrainGrpo(out=Path("unused"), seed=seed, **settings | changes)
    evidence = Evidence()
    evidence.add([Episode(rng.choice(TASKS[1::2]), ["s1"])], keep=1)
    teacher = Teacher(lambda *_: [Reply("Polish silver with chalk.")])
    forge.cycle(library, flags, 0, teacher, "", evidence, Practice(trials.Goals(TASKS), top_k=6))
    (child,) = library.in_state("contender")
    step = 0
    while child.state == "contender":
        step += 1
        episodes = []
        for job in train_grpo.draw_jobs(TASKS, library, step, flags, top_k=6):
            ids = [skill.id for skill in job.skills]
            own = effect + (spread if int(job.task.id) % 4 == 1 else -spread)
            chance = chances[job.task] + own * (child.id in ids) + parents_effect * ("s1" in ids)
            episodes.append(Episode(job.task, ids, success=rng.random() < chance, withheld_ids=job.withheld_ids))
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        forge.cycle(library, flags, step)
    return child.contest


def main(seeds: int = 200, group_size: int = 8):
    lessons = {f"{100 * effect:+3.0f} points": (effect, 0, 0) for effect in (0.4, 0.2, 0.1, 0.0, -0.2)}
    lessons |= {"a placebo for a parent that costs 40": (0, -0.4, 0), "+50 on some tasks, -50 on others": (0, 0, 0.5)}
    for name, effects in lessons.items():
        played = [contest_of(seed, *effects, group_size=group_size) for seed in range(seeds)]
        admitted = sum(contest.result == "won" for contest in played)
        groups = fmean(contest.groups for contest in played)
        print(f"{name}: {admitted} of {seeds} admitted, after {groups:.0f} groups on average")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
