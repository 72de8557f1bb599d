"""What the teacher is asked for a new rule. Nothing here knows a benchmark."""

import math
from collections import defaultdict
from collections.abc import Sequence

from skillforge.library.evidence import Case, Evidence
from skillforge.library.skill import Skill
from skillforge.library.store import Library
from skillforge.library.teacher import ASK, FORM, JSON_FORM
from skillforge.text import shorten, terms

_SKILLS_LISTED = 6  # of those that exist, and as many that were tried
_CHOICES_LISTED = 6
_CLEAR_CHOICE = 1.3  # standard errors. It only has to beat noise often enough for a contest to be worth playing


def _describe_parent(parent: Skill, fitness: float) -> str:
    condition = f" When: {parent.when_to_apply}" if parent.when_to_apply else ""
    record = f"It won {parent.successes:.0f} of the {parent.uses} episodes that showed it (fitness {fitness:.2f})."
    return f'Its rule is "{parent.title}": {parent.principle}{condition}\n{record}'


def mutation_request(environment: str, parent: Skill, fitness: float, failures: Sequence[str]) -> str:
    """--teacher-request paper: the parent and its failures, to be analysed, and the answer in JSON."""
    paragraphs = [f"An agent plays {environment}.", _describe_parent(parent, fitness)]
    if failures:
        paragraphs += ["Some episodes that it lost:", *failures]
    paragraphs.append(f"Analyse why it failed in spite of the rule, and write one better variant. {JSON_FORM}")
    return "\n\n".join(paragraphs)


def cases_about(skill: Skill, cases: Sequence[Case]) -> list[Case]:
    """Those whose goal shares the most words with the skill, if any does. A retired skill was shown in none."""
    if skill.state == "retired":
        cases = [case for case in cases if skill.task_type in (None, case["type"])]
    else:
        cases = [case for case in cases if skill.id in case["skills"]]
    shared = [len(set(terms(case["goal"])) & set(terms(skill.search_text))) for case in cases]
    return [case for case, count in zip(cases, shared, strict=True) if count == max(shared)]


def better_choices(cases: Sequence[Case]) -> list[str]:
    """The actions that won more often than their alternatives, over all these cases. The best first."""
    gains = defaultdict(list)
    for case in cases:
        for action, gain in case["choices"].items():
            gains[action].append(gain)
    clearness = {action: sum(own) / (math.hypot(*own) or 1) for action, own in gains.items()}
    least = min(_CLEAR_CHOICE, max(clearness.values(), default=0))  # one case alone reaches only 1
    clear = [action for action in gains if clearness[action] >= least and clearness[action] > 0]
    return sorted(clear, key=lambda action: -sum(gains[action]))[:_CHOICES_LISTED]


def _listed(heading: str, skills: Sequence[Skill]) -> list[str]:
    lines = [f"- {shorten(' '.join(skill.principle.split()), 300)}" for skill in skills[-_SKILLS_LISTED:]]
    return ["\n".join([heading, *lines])] if skills else []


def opening(environment: str, library: Library, evidence: Evidence, cases: Sequence[Case], parent: Skill | None) -> str:
    """The environment, the other skills that were shown in these cases, and what was tried for this place before."""
    seen = {skill_id for case in cases for skill_id in case["skills"]}
    others = [skill for skill in library.live() if skill.id in seen and skill is not parent]
    siblings = [skill for skill in library.skills if skill.parent == (parent.id if parent else None)]
    paragraphs = [f"An agent plays {environment}. {evidence.instructions}".strip()]
    paragraphs += _listed("It already has these rules:", others)
    paragraphs += _listed(
        "These were tried, and did not help:", [skill for skill in siblings if skill.state == "retired"]
    )
    return "\n\n".join(paragraphs)


def evidence_request(
    environment: str, library: Library, evidence: Evidence, cases: Sequence[Case], parent: Skill | None, most: int
) -> str:
    """For a child of `parent`, or a new skill. It shows the last `most` cases, those with a win first."""
    shown = sorted(cases, key=lambda case: bool(case["win"]))[::-1][:most]
    paragraphs = [opening(environment, library, evidence, shown, parent)]
    if parent:
        paragraphs.append(_describe_parent(parent, parent.fitness()))
        in_a_case = [case["failure"] for case in shown]
        further = [failure for failure in evidence.of_skill.get(parent.id, []) if failure not in in_a_case]
        paragraphs += further[::-1][: most - len(shown)]
    for case in reversed(shown):
        win = f"\nAnother attempt at the same task won.\n{case['win']}" if case["win"] else ""
        paragraphs.append(case["failure"] + win)
    paragraphs.append(f"{ASK} {FORM}")
    choices = better_choices(cases if parent else shown)
    if choices:  # last, since a small teacher writes about what it has just read
        subject = parent.title if parent else "these tasks"
        paragraphs.append(f"For {subject}, the agent won more often when it chose to {' or '.join(choices)}.")
    return "\n\n".join(paragraphs)
