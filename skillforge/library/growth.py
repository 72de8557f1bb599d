"""Skills that have no live parent: for failures that no skill covers, for SkillRL's growth, and for a first library."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from skillforge.episodes import Episode
from skillforge.library.evidence import CASES_KEPT, Case, Evidence, describe_episode
from skillforge.library.requests import cases_about, evidence_request
from skillforge.library.searches import best_tries
from skillforge.library.skill import Skill
from skillforge.library.store import Library
from skillforge.library.teacher import ASK, FORM
from skillforge.text import terms

_PER_TYPE = 3  # SkillRL's limit of new skills for a task type, in one cycle
_MANY_CASES = 8
_CORRECTIONS = 4  # the most that are tried for one skill
_FOUND_WANTING = ("pre-retirement", "low fitness", "harmful lift")  # reasons for a retirement


def uncovered(library: Library, cases: Sequence[Case]) -> list[Case]:
    """The cases in which no skill that was shown speaks both of the goal and of the last action."""
    terms_of = {skill.id: set(terms(skill.text)) for skill in library.live()}

    def is_covered(case: Case) -> bool:
        shown = [terms_of[skill_id] for skill_id in case["skills"] if skill_id in terms_of]
        return any(own.intersection(terms(case["goal"])) and own.intersection(terms(case["action"])) for own in shown)

    return [case for case in cases if not is_covered(case)]


def _search_request(environment: str, evidence: Evidence, tries: Sequence[str]) -> str:
    """It shows no episode and no other rule: a small teacher would write about that one task, or copy that rule."""
    opening = f"An agent plays {environment}. {evidence.instructions}".strip()
    found = f"In many tasks, it won more often when it chose one of these actions: {'; '.join(tries)}."
    ask = f"Write one rule for the agent, as one sentence that tells it to prefer all of those actions. {FORM}"
    return "\n\n".join([opening, found, ask])


def new_skill_requests(
    environment: str, library: Library, evidence: Evidence, count: int, most: int, rng: random.Random
) -> list[tuple[str, list[Case]]]:
    """From the failures that no skill covers. Each request shows other ones, `most` at a time.

    Once many searches have been seen, the first request holds the tries that paid instead. It comes with the cases that
    it sums up, since its rule is meant for all tasks like those.
    """
    cases = uncovered(library, evidence.cases)
    if not cases:
        return []
    requests: list[tuple[str, list[Case]]] = []
    tries = best_tries(evidence.cases)
    if tries and sum(bool(case["win"]) for case in evidence.cases) >= _MANY_CASES:
        requests.append((_search_request(environment, evidence, tries), evidence.cases))
    while len(requests) < count:
        shuffled = rng.sample(cases, len(cases))
        requests.append((evidence_request(environment, library, evidence, shuffled, None, most), []))
    return requests


def to_correct(library: Library, cases: Sequence[Case]) -> list[Skill]:
    """Skills that were retired for doing badly, and have no heir yet, on whose tasks the agent both wins and loses.

    While the cases are few, a skill waits for a goal that shares a word with it, or its tries would go to other tasks.
    """
    goal_words = set(terms(" ".join(case["goal"] for case in cases)))
    wanting = {event["skill"] for event in library.events if event["reason"] in _FOUND_WANTING}
    found = []
    for skill in library.in_state("retired"):
        children = [child for child in library.skills if child.parent == skill.id]
        all_lost = all(child.contest and child.contest.result in ("lost", "undecided") for child in children)
        is_due = skill.id in wanting and all_lost and len(children) < _CORRECTIONS
        has_its_tasks = len(cases) >= CASES_KEPT or not goal_words.isdisjoint(terms(skill.search_text))
        if is_due and has_its_tasks and any(case["win"] for case in cases_about(skill, cases)):
            found.append(skill)
    return found


def growth_request(environment: str, task_type: str | None, failures: Sequence[str]) -> str:
    opening = f"An agent plays {environment}, and often loses tasks of the type {task_type or 'general'}:"
    return "\n\n".join([opening, *failures, f"{ASK} {FORM}"])


def growth_requests(environment: str, evidence: Evidence, below: float, most: int) -> list[tuple[str, Any]]:
    """For each task type whose success is `below` this, a few requests that each show other failures."""
    requests = []
    for task_type, outcomes in evidence.outcomes.items():
        if fmean(outcomes) >= below:
            continue
        failures = evidence.of_type.get(task_type, [])
        for part in range(min(_PER_TYPE, most, len(failures))):
            request = growth_request(environment, task_type, failures[part::_PER_TYPE])
            request = f"{evidence.instructions}\n\n{request}".lstrip()
            requests.append((request, {"title": "Lesson", "task_type": task_type or None}))
    return requests


def seed_request(environment: str, task_type: str | None, episodes: Sequence[Episode]) -> str:
    of_type = f" of the type {task_type}" if task_type else ""
    opening = f"An agent plays {environment}. Some of its tasks{of_type}:"
    lesson = "Find what decided these tasks, and would decide others like them."
    return "\n\n".join([opening, *map(describe_episode, episodes), f"{lesson} {ASK} {FORM}"])
