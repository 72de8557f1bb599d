"""Which places pay, over many games. One game shows only where its own objects lie, so no single failure can say."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from skillforge.benchmark import Attempt
from skillforge.stats import above_the_mean
from skillforge.text import unnumbered

LEAST_GAMES = 8  # with a win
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
                name = unnumbered(actions[turn])
                worth = outcome * _DISCOUNT ** (len(actions) - turn)
                stages[verb, frozenset(verbs[: turn + 1])].append((name, worth))
    return above_the_mean(stages.values())


def best_tries(games: Sequence[Sequence[Attempt]]) -> list[str]:
    """The best first. A try that paid in one game alone says nothing of the others."""
    gains = defaultdict(list)
    for attempts in games:
        for name, gain in _gains(attempts).items():
            gains[name].append(gain)
    clear = [name for name, own in gains.items() if len(own) > 1 and sum(own) > _CLEAR * math.hypot(*own)]
    return sorted(clear, key=lambda name: -sum(gains[name]))[:_LISTED]


def sum_up(games: Sequence[Sequence[Attempt]]) -> str:
    tries = best_tries(games)
    if not tries or sum(any(outcome for _, outcome in attempts) for attempts in games) < LEAST_GAMES:
        return ""
    found = f"In many tasks, it won more often when it chose one of these actions: {'; '.join(tries)}."
    return f"{found}\n\nWrite one rule for the agent, as one sentence that tells it to prefer all of those actions."
