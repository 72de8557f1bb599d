"""Words of a text, and shortening one."""

from unicodedata import normalize

import regex

from skillforge import unspaced

STOP_WORDS = frozenset({"a", "an", "and", "for", "in", "is", "it", "of", "on", "or", "some", "the", "to", "with"})
CUT = " [...] "
WORD = regex.compile(r"[\p{L}\p{N}_]\w*")  # unlike that of `re`, this \w keeps a vowel mark with its letter


def words(text: str) -> list[str]:
    """In a script without spaces, each letter counts as one."""
    return WORD.findall(unspaced.LETTER.sub(r" \g<0> ", normalize("NFKC", text).casefold()))


def terms(text: str) -> list[str]:
    spaced = unspaced.RUN.sub(unspaced.pairs, normalize("NFKC", text).casefold())
    return [word for word in WORD.findall(spaced) if word not in STOP_WORDS]


def shorten(text: str, length: int) -> str:
    """At most about `length` characters, with the cut in the middle marked."""
    if len(text) <= length:
        return text
    return text[: length // 2] + CUT + text[len(text) - length // 2 :]
