"""Episodes as figures. One that ended in an error is neither a win nor a loss."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from skillforge.episodes import Episode


def scored(episodes: Sequence[Episode]) -> list[Episode]:
    return [episode for episode in episodes if episode.error is None]


def by_type(episodes: Sequence[Episode]) -> dict[str | None, list[Episode]]:
    groups = defaultdict(list)
    for episode in scored(episodes):
        groups[episode.task.type].append(episode)
    return dict(groups)


def success_rate(episodes: Sequence[Episode]) -> float:
    return fmean(episode.success for episode in scored(episodes))


def mean_outcome(episodes: Sequence[Episode]) -> float:
    """The success rate, or under --reward score the mean score."""
    return fmean(episode.outcome for episode in scored(episodes))


def cut_replies(episodes: Sequence[Episode]) -> float:
    return fmean([not turn.finished for episode in episodes for turn in episode.turns] or [0])


def figures(episodes: Sequence[Episode]) -> dict[str, Any]:
    counted = scored(episodes)
    turns = [turn for episode in counted for turn in episode.turns]
    return {
        "n": len(counted),
        "success": success_rate(counted),
        "score": fmean(episode.score for episode in counted),
        "turns": len(turns) / len(counted),
        "malformed": sum(turn.action is None for turn in turns) / max(len(turns), 1),
        "cut_replies": cut_replies(counted),
        "cut_prompts": sum(episode.cuts for episode in counted),
        "errors": len(episodes) - len(counted),
    }
