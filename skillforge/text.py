"""Words of a text, and shortening one."""

import re

STOP_WORDS = frozenset({"a", "an", "and", "for", "in", "is", "it", "of", "on", "or", "some", "the", "to", "with"})
CUT = " [...] "


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def terms(text: str) -> list[str]:
    return [word for word in words(text) if word not in STOP_WORDS]


def shorten(text: str, length: int) -> str:
    """At most about `length` characters, with the cut in the middle marked."""
    if len(text) <= length:
        return text
    return text[: length // 2] + CUT + text[len(text) - length // 2 :]
