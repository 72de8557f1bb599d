"""Which failures in a log are of one kind, for `forge.py seed --from`.

A failure is described by the words of its task, errors, ending and feedback. A word counts if failures have it more
often than wins do, and counts more if few failures have it. Failures with mostly the same such words are one kind.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from skillforge.episodes import Episode
from skillforge.stats import wins_and_failures
from skillforge.text import shorten, terms

RARE = 0.005  # a word that a smaller share of the failures has is a task's own value
ALIKE = 0.6  # a cosine
COMPARED = 200  # a failure is compared with this many kinds, the commonest


def _words(episode: Episode) -> frozenset[str]:
    errors = [turn.result for turn in episode.turns if turn.result.startswith("Error")][:5]
    ending = [text for turn in episode.turns[-1:] for text in (turn.action or "", turn.result)]
    texts = [episode.task.goal, *errors, *ending, episode.feedback]
    return frozenset(word for text in texts for word in terms(shorten(text, 500)) if not word.isdigit())


def kinds_of_failure(episodes: Sequence[Episode]) -> list[list[Episode]]:
    """The commonest first."""
    wins, failures = wins_and_failures(episodes)
    described = list(map(_words, failures))
    in_failures = Counter(word for words in described for word in words)
    in_wins = Counter(word for episode in wins for word in _words(episode))

    weights = {}
    for word, count in in_failures.items():
        share = count / len(failures)
        excess = 1 - in_wins[word] / max(len(wins), 1) / share
        if count >= max(2, RARE * len(failures)) and excess > 0.5:
            weights[word] = (excess * math.log(1 + 1 / share)) ** 2

    def weight(words: frozenset[str]) -> float:
        return math.fsum(weights[word] for word in words)

    same = defaultdict(list)
    for failure, words in zip(failures, described, strict=True):
        same[words.intersection(weights)].append(failure)
    kinds: list[tuple[frozenset[str], float, list[Episode]]] = []
    for words in sorted(same, key=lambda words: -len(same[words])):
        own = weight(words)
        alike = (
            kind for other, theirs, kind in kinds[:COMPARED] if weight(words & other) > ALIKE * (own * theirs) ** 0.5
        )
        kind = next(alike, None)
        if kind:
            kind += same[words]
        else:
            kinds.append((words, own, same[words]))
    return sorted((kind for _, _, kind in kinds), key=lambda kind: -len(kind))
