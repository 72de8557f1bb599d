"""Scripts whose words no space divides: Chinese, Japanese, Thai and its neighbours, and Korean with its particles.

Finding their words takes a dictionary. Search engines do without one, by matching pairs of neighbouring letters.
"""

import itertools

import regex

_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
LETTER = regex.compile(rf"(?=\p{{L}})[{_SCRIPTS}]\p{{M}}*")  # with its vowel and tone marks
RUN = regex.compile(rf"(?:{LETTER.pattern})+")
NEGATION = regex.compile("[不别別勿没沒无無莫禁避]|ない|ません|ずに|るな|않|없|못|금지|[안마말]|ไม่|อย่า|ห้าม")
COLON = "\uff1a"
COLONS = (":", COLON)
STOPS = "。\uff01\uff1f"  # they end a sentence, and no space follows
LABELS = {  # a teacher that answers in the tasks' language may translate the labels too
    **dict.fromkeys(["标题", "標題", "タイトル", "제목", "หัวข้อ"], "title"),
    **dict.fromkeys(["规则", "規則", "原则", "原則", "ルール", "규칙", "กฎ"], "principle"),
    **dict.fromkeys(["何时", "何時", "时机", "适用", "条件", "條件", "いつ", "언제", "조건", "เมื่อ"], "when_to_apply"),
}


def pairs(run: regex.Match) -> str:
    """A run as words: its pairs, and the letters that can be a word alone, which are its first and any ideograph."""
    letters = LETTER.findall(run[0])
    neighbours = [first + second for first, second in itertools.pairwise(letters)]
    ideographs = regex.findall(r"\p{Han}", "".join(letters[1:]))
    return " ".join(["", letters[0], *neighbours, *ideographs, ""])
