"""How an answer is scored against the gold answers: exact match, and F1."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from unicodedata import category, normalize

from skillforge.tasks.question_files import one_spelling
from skillforge.text import LETTER

NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_SIGNED_OR_DIVIDED = re.compile(r"-\d[\d.,/]*|\d[\d,]*[./]\d+")


def normalise(text: str) -> str:
    text = one_spelling(text).lower()
    if _SIGNED_OR_DIVIDED.fullmatch(text.strip(" .")):  # without its punctuation, -2.5 would be 25
        return text.strip().rstrip(".").replace(",", "")
    if LETTER.search(text):  # each letter is a word, and the script's own punctuation goes too
        spaced = LETTER.sub(r" \g<0> ", normalize("NFKC", text))
        text = "".join(character for character in spaced if not category(character).startswith("P"))
    bare = text.translate(NO_PUNCTUATION)
    without_articles = re.sub(r"\b(a|an|the)\b", " ", bare)
    kept = without_articles.split() or bare.split() or text.split()  # else the gold "A" would accept "the"
    return " ".join(kept)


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
