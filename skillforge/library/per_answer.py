"""A first library for tasks whose right answers are a few labels: one skill a label, which carries examples of it.

A label's name often says little of which tasks it is for, and a small agent cannot tell from a rule alone.
"""

import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from skillforge.episodes import Episode, Task
from skillforge.library.store import Library
from skillforge.library.teacher import FORM
from skillforge.text import shorten

_MAX_ANSWERS = 100
_TASKS_SHOWN = 8
_MISTAKES_SHOWN = 2
_EXAMPLE_CHARACTERS = 500


def tasks_by_answer(right_answers: Mapping[Task, str | None]) -> dict[str, list[Task]]:
    """Nothing, unless the answers are few and come again and again."""
    groups = defaultdict(list)
    for task, answer in right_answers.items():
        if answer is not None:
            groups[answer].append(task)
    is_few = len(groups) <= min(_MAX_ANSWERS, len(right_answers) / 2)
    return dict(sorted(groups.items())) if is_few else {}


def _goal(task: Task) -> str:
    return shorten(task.goal, _EXAMPLE_CHARACTERS)


def request(
    opening: str, answer: str, tasks: list[Task], episodes: Sequence[Episode], examples: int, rng: random.Random
) -> tuple[str, dict[str, Any]]:
    """The teacher's request for one answer's skill, and the fields that the skill starts with."""
    shuffled = rng.sample(tasks, len(tasks))
    listed = [f"- {_goal(task)}" for task in shuffled[:_TASKS_SHOWN]]
    paragraphs = [opening]
    own = set(tasks)
    mistakes = [episode for episode in episodes if episode.task in own and episode.turns and not episode.success]
    for episode in mistakes[:_MISTAKES_SHOWN]:
        said = shorten(episode.turns[-1].action or "nothing", 100)
        paragraphs.append(f"Task: {_goal(episode.task)}\nIt answered {said}. The right answer is {answer}.")
    paragraphs.append("\n".join([f"The right answer to each of these tasks is {answer}:", *listed]))
    paragraphs.append(f"Write one short sentence that says for which tasks the agent should answer {answer}. {FORM}")
    solved = [{"task": _goal(task), "answer": answer} for task in shuffled[:examples]]
    return "\n\n".join(paragraphs), {"title": answer, "extra": {"examples": solved} if solved else {}}


def complete(library: Library, requests: list[tuple[str, dict[str, Any]]], exchanges: list[dict[str, Any]]) -> None:
    """Each skill keeps its answer as its title, and an answer that got no usable rule still has its examples."""
    by_id = {skill.id: skill for skill in library.skills}
    for (_, fields), exchange in zip(requests, exchanges, strict=True):
        if "skill" in exchange:
            by_id[exchange["skill"]].title = fields["title"]
        elif fields["extra"]:
            library.add(0, "seeded", principle=f"Answer {fields['title']} to tasks like the example.", **fields)
    library.extra["retrieval"] = "relevance"  # how often a label was got right says nothing of which task it fits
