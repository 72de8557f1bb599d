"""Where an agent tries one thing after another: which tries pay, over many tasks. Nothing here knows a benchmark."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import fmean

from skillforge.library.evidence import Case

Attempt = tuple[list[str], float]  # an episode's actions, and its outcome

_DISCOUNT = 0.9  # for each turn between a try and the win: the last tries of a search are those that found something
_CLEAR = 0.7  # standard errors. A wrong try in the list costs a turn, and a right one left out can cost the task
_LISTED = 8


def _verbs(actions: Sequence[str]) -> list[str]:
    return [action.partition(" ")[0] for action in actions]


def _searching_verbs(attempts: Sequence[Attempt]) -> set[str]:
    """Those that even a win had to use more than once."""
    wins = [Counter(_verbs(actions)) for actions, outcome in attempts if outcome > 0]
    return {verb for uses in wins for verb in uses if uses[verb] > 1}


def _gains(attempts: Sequence[Attempt]) -> dict[str, float]:
    """For one task: how much better each try did than the others of its stage. Numbers are left out of its name.

    A stage lasts until a new verb is used. So the steps that only follow from finding are not compared with the search.
    """
    searching = _searching_verbs(attempts)
    stages = defaultdict(list)  # a verb, and all verbs so far -> each try and its worth
    for actions, outcome in attempts:
        verbs = _verbs(actions)
        for turn, verb in enumerate(verbs):
            if verb in searching:
                name = re.sub(r"\s+\d+\b", "", actions[turn])
                worth = outcome * _DISCOUNT ** (len(actions) - turn)
                stages[verb, frozenset(verbs[: turn + 1])].append((name, worth))
    gains: dict[str, float] = defaultdict(float)
    for tries in stages.values():
        if len({name for name, _ in tries}) > 1:
            mean = fmean(worth for _, worth in tries)
            for name, worth in tries:
                gains[name] += worth - mean
    return gains


def best_tries(cases: Sequence[Case]) -> list[str]:
    """The best first. A try that paid in one task alone says nothing of the others."""
    gains = defaultdict(list)
    for case in cases:
        for name, gain in _gains(case.get("attempts", [])).items():
            gains[name].append(gain)
    clear = [name for name, own in gains.items() if len(own) > 1 and sum(own) > _CLEAR * math.hypot(*own)]
    return sorted(clear, key=lambda name: -sum(gains[name]))[:_LISTED]
