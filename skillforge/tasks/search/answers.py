"""How an answer is scored against the gold answers: exact match, and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence

from skillforge.tasks.questions import one_spelling

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def normalise(text: str) -> str:
    text = one_spelling(text).lower().translate(NO_PUNCTUATION)
    without_articles = re.sub(r"\b(a|an|the)\b", " ", text)
    return " ".join(without_articles.split())


def exact_match(answer: str, gold: Sequence[str]) -> bool:
    return normalise(answer) in map(normalise, gold)


def f1(answer: str, gold: Sequence[str]) -> float:
    """Word overlap with the nearest gold answer."""
    return max((_overlap(answer, text) for text in gold), default=0.0)


def _overlap(answer: str, gold: str) -> float:
    given = Counter(normalise(answer).split())
    wanted = Counter(normalise(gold).split())
    if not given and not wanted:
        return 1.0
    shared = given & wanted
    return 2 * shared.total() / (given.total() + wanted.total())
