"""Which episodes of a group see which skills, when groups double as the randomised trials of lift and of contests."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from skillforge.episodes import Episode, Task
from skillforge.library import contests, withholding
from skillforge.library.skill import Skill
from skillforge.library.store import Library

Group = list[tuple[list[Skill], list[str]]]  # for each episode: the skills that it sees, and the ids that it lacks


def plan(
    library: Library, tasks: Sequence[Task], retrieved: Sequence[list[Skill]], flags: Any, seed: int
) -> list[Group]:
    """A group for each task and its skills. `flags` are train_grpo.py's Forging."""
    rng = random.Random(seed)
    lift = flags if flags.fitness == "lift" else None
    fixtures = contests.Fixtures(library, flags.top_k, flags) if flags.promotion == "contest" else None
    groups = []
    for task, skills in zip(tasks, retrieved, strict=True):
        fixture = fixtures.choose(task, skills) if fixtures else None
        if fixture:
            contender, place = fixture
            groups.append(contests.plan_group(skills, contender, place, flags.group_size, rng, lift))
            continue
        plans = withholding.plan_group(skills, flags.group_size, rng, lift) if lift else [[]] * flags.group_size
        groups.append([([skill for skill in skills if skill.id not in withheld], withheld) for withheld in plans])
    return groups


def by_prompt(groups: list[list[Episode]]) -> list[list[Episode]]:
    """Each half as a group of its own: that it won more with other skills says nothing of its actions."""
    parts = defaultdict(list)
    for number, group in enumerate(groups):
        for episode in group:
            parts[number, *episode.withheld_ids].append(episode)
    return list(parts.values())
