"""The words of a text, in any script, and shortening one or making it safe to print."""

import itertools
from unicodedata import normalize

import regex

STOP_WORDS = frozenset({"a", "an", "and", "for", "in", "is", "it", "of", "on", "or", "some", "the", "to", "with"})
CUT = " [...] "
WORD = regex.compile(r"[\p{L}\p{N}_]\w*")  # unlike that of `re`, this \w keeps a vowel mark with its letter
CONTROL = regex.compile(r"(?![\n\t])[\p{Cc}\p{Cs}\u202a-\u202e\u2066-\u2069]")  # the last two ranges reorder a line


def words(text: str) -> list[str]:
    """In a script without spaces, each letter counts as one."""
    return WORD.findall(LETTER.sub(r" \g<0> ", normalize("NFKC", text).casefold()))


def terms(text: str) -> list[str]:
    spaced = RUN.sub(pairs, normalize("NFKC", text).casefold())
    return [word for word in WORD.findall(spaced) if word not in STOP_WORDS]


def unnumbered(text: str) -> str:
    """So that "go to desk 1" and "go to desk 2" count as one."""
    return regex.sub(r"\s+\d+\b", "", text)


def shorten(text: str, length: int) -> str:
    """At most about `length` characters, with the cut in the middle marked."""
    if len(text) <= length:
        return text
    return text[: length // 2] + CUT + text[len(text) - length // 2 :]


def printable(text: str) -> str:
    """For a terminal, which would obey control characters: they are written out, as in \\x1b. Lines and tabs stay."""
    return CONTROL.sub(lambda control: ascii(control[0])[1:-1], text.replace("\r\n", "\n"))


# Scripts whose words no space divides: Chinese, Japanese, Thai and its neighbours, and Korean with its particles.
# Finding their words takes a dictionary. Search engines do without one, by matching pairs of neighbouring letters.


_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
LETTER = regex.compile(rf"(?=\p{{L}})[{_SCRIPTS}]\p{{M}}*")  # with its vowel and tone marks
RUN = regex.compile(rf"(?:{LETTER.pattern})+")
NEGATION = regex.compile("[不别別勿没沒无無莫禁避]|ない|ません|ずに|るな|않|없|못|금지|[안마말]|ไม่|อย่า|ห้าม")
COLON = "\uff1a"
COLONS = (":", COLON)
STOPS = "。\uff01\uff1f"  # they end a sentence, and no space follows


def pairs(run: regex.Match) -> str:
    """A run as words: its pairs, and the letters that can be a word alone, which are its first and any ideograph."""
    letters = LETTER.findall(run[0])
    neighbours = [first + second for first, second in itertools.pairwise(letters)]
    ideographs = regex.findall(r"\p{Han}", "".join(letters[1:]))
    return " ".join(["", letters[0], *neighbours, *ideographs, ""])
