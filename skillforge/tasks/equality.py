"""When a reply equals a gold answer. Each benchmark has its own rule, and two things hold for all three.

A gold accepts itself. A different number never wins: no rule drops a sign, a decimal point or a comparison.

`same_answer` (--env answers) compares text. It ignores letter case, spacing, underscores in place of spaces, a closing
full stop, quotes or stars around it all, brackets around letters, and a lead-in such as "Answer:". A number that stands
alone is compared by value, so 0.70 is 0.7. One with a leading zero is a code, so 01 is neither 001 nor 1.

`exact_match` (--env search) is SQuAD's rule, which the papers use: it ignores letter case, articles and punctuation.
We keep the punctuation that belongs to a number.

`same_math` (--env reasoning) compares words as text, numbers by value, and other mathematics by math-verify. One side
may leave out a unit. An answer may name its result, as in x = 2. Of any other equation, every side must be right.
"""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any

from skillforge.tasks.tables import one_spelling
from skillforge.text import LETTER


def _plain_characters(text: str) -> str:
    """Full-width and typeset characters as plain ones. NFKC alone would make 52 of 5², and 21/2 of 2½."""
    text = re.sub("[⁻⁰¹²³⁴-⁹]+", r"^{\g<0>}", text)
    text = re.sub("[¼-¾⅐-⅞]", r" \g<0>", text)
    return unicodedata.normalize("NFKC", text).translate(str.maketrans("\u2212\u2013\u2044。", "--/."))


# --- Labels and short answers ---

_LEAD_IN = r"^(\*{0,2})(?:the )?(?:right |correct |final )?(?:answer|label|category)(?: is\b:?\1|:\1|\1:)"
_WRAPPED = r"""(\*{1,3}(?!\*)|["'`])(.+)\1|\(?([^\W\d]+)\)"""
_AMOUNT = r"([$€£¥]?)([-+]?(?:(?:0|[1-9]\d*|[1-9]\d{0,2}(?:,\d{3})+)(?:\.\d+)?|\.\d+)(?:e[-+]\d{1,3})?) ?(%?)"


def _lowered(text: str) -> str:
    return " ".join(one_spelling(_plain_characters(text)).casefold().replace("_", " ").split())


def as_label(text: str) -> str:
    """Equal for two spellings of one label."""
    text = _lowered(text)
    for _ in range(3):  # as in **"(B)"**.
        text = text.rstrip(". ") or text
        wrapped = re.fullmatch(_WRAPPED, text)
        if wrapped:
            text = (wrapped[2] or wrapped[3]).strip()
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # pandas writes 1.0 for the label 1


def _as_amount(label: str) -> str | tuple[str, Decimal, str]:
    amount = re.fullmatch(_AMOUNT, label)
    return (amount[1], Decimal(amount[2].replace(",", "")), amount[3]) if amount else label


def same_answer(reply: str, golds: Sequence[str], labels: Collection[str] = ()) -> bool:
    """The reply must be the answer. One that only mentions it could mention every other too.

    A reply that is one of the task's `labels` means that label and no other, so that 1.1 and 1.10 stay apart.
    """
    said = {as_label(reply), *(as_label(re.sub(_LEAD_IN, "", text)) for text in (_lowered(reply), as_label(reply)))}
    right = set(map(as_label, golds))
    if said & set(map(as_label, labels)):
        return bool(said & right)
    return bool(set(map(_as_amount, said)) & set(map(_as_amount, right)))


# --- Search QA: exact match, and F1 ---

# The marks of 2.5, 3:30, -5, .5 and <5, but not the comma of 1,200
_IN_A_NUMBER = r"(?<=\d)(?!,\d{3}(?!\d))[^\w\s](?=\d)|(?<![\w.])(?:[<>]=? ?|-|\.(?=\d))(?=[-$.]{0,2}\d)"


def normalise(text: str) -> str:
    text = one_spelling(text).lower().replace("\u2212", "-")
    is_unspaced = LETTER.search(text)  # then each letter is a word, and the script's own punctuation goes too
    if is_unspaced:
        text = LETTER.sub(r" \g<0> ", unicodedata.normalize("NFKC", text))

    def kept(mark: re.Match[str]) -> str:
        is_punctuation = mark[0] in string.punctuation or (is_unspaced and unicodedata.category(mark[0][0])[0] == "P")
        return mark[0].strip() if mark[1] or not is_punctuation else ""

    bare = re.sub(rf"({_IN_A_NUMBER})|[^\w\s]|_", kept, text)
    without_articles = re.sub(r"\b(a|an|the)\b", " ", bare)
    return " ".join(without_articles.split() or bare.split() or text.split())  # else the gold "A" would accept "the"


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


# --- Mathematics: how it is written ---

_TEXT = r"\\(?:text(?:bf|it|rm|normal)?|math(?:rm|bf|it)|mbox)\s*\{([^{}]*)\}"
_SIGNS = {"\u00d7": r"\times ", "·": r"\cdot ", "π": r"\pi ", "∞": r"\infty "}
_SIGNS |= {"≤": r"\le ", "≥": r"\ge ", "±": r"\pm ", "、": ","}
_SPELLINGS = [  # a pattern and what replaces it, in this order
    (r"\{,\}|,\\!\s*", ","),
    (r"(?<!\\)\\[,;: ]|\\q?quad|~|\n", " "),
    (r"\\?\$|[€£¥₹]|(?<!\\)\\[!()\[\]]|\\displaystyle|\\(?:left|right)(?![a-z])", ""),
    (r"\\[dt]frac", r"\\frac"),
    (r"\\frac ?(\d) ?(\d)", r"\\frac{\1}{\2}"),
    (r"√(\d+|[a-z]|\([^()]*\))", r"\\sqrt{\1}"),
    (r"\^\s*\{?\\circ\}?|\\degree", "°"),
    (r"\\%", "%"),
    (r"\s+", " "),
    (r"^ ?(?:\\approx|≈)? ?| ?\.? ?$", ""),
    (rf"^{_TEXT}$", r"\1"),
    (r"^ ?(-?\d+) (\d+)/(\d+)", r"\1\\frac{\2}{\3}"),  # a mixed number
]
_THOUSANDS = r"[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)|[1-9]\d?(?:,\d\d)+,\d{3}"  # the last as in India
_NUMBER = rf"([-+]?(?:(?:{_THOUSANDS}|\d+)(?:\.\d+)?|\.\d+))"
_EXPONENT = r"(?:[eE]| ?(?:\\times|\\cdot|x|\*) ?10\^\{?)([-+]?\d{1,3})(?!\d)\}?"
_SMALL = "zero one two three four five six seven eight nine ten eleven twelve"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALES |= {"千": 10**3, "万": 10**4, "亿": 10**8, "億": 10**8, "lakh": 10**5, "crore": 10**7}
_UNITS = {"meter": "m", "metre": "m", "centimeter": "cm", "millimeter": "mm", "kilometer": "km", "mile": "mi"}
_UNITS |= {"gram": "g", "kilogram": "kg", "pound": "lb", "liter": "L", "litre": "L", "inch": "in", "inches": "in"}
_UNITS |= {"foot": "ft", "feet": "ft", "second": "s", "minute": "min", "hour": "h", "degree": "°", "percent": "%"}
_UNIT = r"(?:[%°]|[^\W\d_])(?:[^\W\d_]|[ /%°.']|(?<=[a-zA-Z])-(?=[a-z]{2})|\^\{?-?\d\}?)*"
_NO_UNIT = r"\b(?:or|and|not|is|to|than|at|squared|cubed|factorial|[ap]\.?m|[AP]M|BCE?)\b"
_NO_UNIT += r"|\b(?:negative|half|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand|million)ths|bn)\b"
_NO_UNIT += r"|[或不π,]|(?<![\^{-])\d"
_NAME = r"\b(?!Celsius|Fahrenheit|Kelvin|Joule|Newton|Watt|Volt|Ohm)[A-Z][a-z]{2}"  # as in 12 March
_FUNCTIONS = r"(?<![a-z])(?:(?:arc)?(?:sin|cos|tan|cot|sec|csc)h?|sqrt|log|ln|exp|pi)(?![a-z])"
_PRODUCT = r"[xyz]+|[abc]{2}|mn|pq|uv"  # letters that are more likely multiplied than a word


def last_boxed(text: str) -> str | None:
    """What the last \\boxed{...} holds. None if there is none, or it is empty or never closed."""
    openings = list(re.finditer(r"\\boxed\s*\{", text))
    if not openings:
        return None
    inside = text[openings[-1].end() :]
    depth = 1
    for mark in re.finditer(r"\\.|[{}]", inside):  # an escaped brace opens and closes nothing
        if mark[0] == "{":
            depth += 1
        elif mark[0] == "}":
            depth -= 1
        if depth == 0:
            return inside[: mark.start()].strip() or None
    return None


def tidy(text: str) -> str:
    """Plain LaTeX, without what only styles it: dollars, spacing, a closing full stop, a \\text{} around it all."""
    text = _plain_characters(text).translate(str.maketrans(_SIGNS))
    for pattern, replacement in _SPELLINGS:
        text = re.sub(pattern, replacement, text)
    return text.strip()


def unwrapped(text: str) -> str:
    return re.sub(_TEXT, r"\1", text)


def as_word(answer: str) -> str:
    """`b` for \\text{(B)}, and `yes` for Yes."""
    return re.sub(r"\\(text|math)[a-z]*|[\s{}().$]", "", answer).lower()


def as_compared(text: str) -> str:
    """A tidied text, without quotes and spaces, except between numbers. Words lose their case and a leading "the"."""
    text = re.sub(r"""^(?:["'「《]|\*\*)(.*?)\.?(?:["'」》]|\*\*)$""", r"\1", unwrapped(text).strip())
    if has_words(text) or not re.search(r"[\\^=_/]", text):
        text = re.sub(r"^the |,(?= \w\w)|(?<=[a-z])\.|(?<=[a-z]{3})-(?=[a-z]{3})", "", text.casefold())
    text = re.sub(r"(?<=\d)(?:,? |,(?!\d{3}\b))(?=\d)", ";", text)
    return re.sub(r"_\{(\w)\}", r"_\1", text.replace(" ", ""))


def as_number(text: str) -> Decimal | None:
    """Of 1,200.50, 1e-07, 3 \\times 10^{8}, 2 million or seven."""
    if text.lower() in _SMALL.split():
        return Decimal(_SMALL.split().index(text.lower()))
    number = re.fullmatch(rf"{_NUMBER}(?:{_EXPONENT})? ?({'|'.join(_SCALES)})?", unwrapped(text).strip())
    if not number:
        return None
    value = Decimal(f"{re.sub('[, ]', '', number[1])}e{number[2] or 0}")
    return value * _SCALES[number[3]] if number[3] else value


def split_unit(text: str) -> tuple[str, str]:
    """5 and cm^2, for 5 \\text{ cm}^2. Letters are no unit where they may be variables, or change the number."""
    amount = rf"{_NUMBER}(?:/\d+|{_EXPONENT})?(?: ?(?:{'|'.join(_SCALES)}))?"
    spaced = " ".join(re.sub(_TEXT, r" \1", text).split())
    spaced, bracketed = re.subn(rf"(?<=\d) ?\(({_UNIT})?\)$", r" \1", spaced)  # as ASDiv writes 14 (plums)
    if bracketed and re.fullmatch(amount, spaced.strip()):  # 3 (million), or 5 ($) without its sign
        return spaced.strip(), ""
    after_number = re.fullmatch(rf"(?P<value>(?>{amount}))(?P<unit> ?{_UNIT})", spaced)
    after_formula = re.fullmatch(rf"(?P<value>.*?[^\s=,])(?P<unit> ?(?:[%°]|{_TEXT}(?:\^\{{?\d\}}?)?))", text)
    found = after_number or after_formula
    if not found or (found is after_number and not _stands_apart(found["unit"])):
        return text, ""
    unit = unwrapped(found["unit"]).strip()
    names = [name if len(name) < 3 else name.lower() for name in unit.split()]  # but mW is not MW
    names = [name if len(name) < 3 else _UNITS.get(name, name.removesuffix("s")) for name in names]
    is_name = not bracketed and re.search(_NAME, unit)
    if unit in ("e", "i", "k") or set(names) & set(_SCALES) or re.search(_NO_UNIT, unit) or is_name:
        return text, ""
    return found["value"], re.sub("[{}.]", "", "".join(_UNITS.get(name, name) for name in names))


def _stands_apart(unit: str) -> bool:
    """5 cats, 5cm and 5° have a unit. 5t, 5 x and 5 pi are products."""
    after_space = rf" (?!(?:{_PRODUCT}|[a-fi-kn-rt-z]|{_FUNCTIONS})\b(?!-[a-z][a-z]))"
    return bool(re.match(rf"{after_space}|[^ a-zA-Z]|(?:[ckm]m|[km]g|m[lL]|lbs?|ft|mph|st|nd|rd|th)\b", unit))


def has_loose_digits(text: str) -> bool:
    """2 5, a date, a time or a version: math-verify would add, subtract or divide their parts."""
    dates = r"\d+([-/.:])\d+\1\d+|\d\d?:\d\d(?: ?[apAP]\.?[mM])?|\d+-\d+|\d+_\{?\d+\}?"
    return bool(re.search(r"(?<![\w^.])\d[\d.]*(?: +|[{)])\d", unwrapped(text)) or re.fullmatch(dates, text))


def has_words(text: str) -> bool:
    """math-verify would multiply their letters, in any order."""
    bare = re.sub(rf"\\[a-zA-Z]+|{_FUNCTIONS}|\b(?:and|or)\b", "#", text)
    if re.search(r"[^\W\d_a-zA-Z\u0370-\u03ff]", bare):  # a letter that is neither ASCII nor Greek
        return True
    if re.search(r"[\\^=_]", text):
        return False
    is_formula = re.search(r"[-+*/(<>#]|^\d", bare)
    runs = re.findall(r"[^\W\d]{3,}" if is_formula else r"[^\W\d](?:[ .]*\w)+", bare)
    return any(not re.fullmatch(_PRODUCT, run) for run in runs)


def as_exact_latex(text: str) -> str:
    """For math-verify, which rounds decimals to six places, and reads 2(5) as the mixed number 7."""

    def as_fraction(decimal: re.Match[str]) -> str:
        numerator, denominator = Decimal(decimal[0]).as_integer_ratio()
        fraction = rf"\frac{{{numerator}}}{{{denominator}}}"
        return "{" + fraction + "}" if decimal.string.endswith(("^", "_"), 0, decimal.start()) else fraction

    number = as_number(text)
    if number is not None:
        text = f"{number:f}"
    text = re.sub(r"(?<![\w^.])(\d[\d.]*|\([\d.]+\)) ?(?=\()", r"\1\\cdot", text)
    text = re.sub(r"(?<![\\a-z])(?=pi\b|(?:sin|cos|tan|log|ln|exp)\()", r"\\", text.replace("**", "^"))
    return re.sub(r"(?:\d*\.\d+|\d+(?=[eE][-+]\d\d))(?:[eE][-+]\d\d\b)?", as_fraction, text).replace("%", r"\%")


# --- Mathematics: when it is equal ---

_MAX_MATH = 1000  # characters. A longer answer is compared only as text
_ROUNDED_DIGITS = 6  # a decimal with this many significant digits may stand for a fraction or a root
_MAX_SECONDS = 5  # of one comparison by sympy
_EQUALS = re.compile(r"(?<![<>!])(?<!_\{\w)=|\\equiv")  # but not that of <= or of \sum_{i=1}
# A result's name, such as x, m + n, a_{10} or f(3), has no number to calculate with. Each entry of a list may have one.
_RESULT_NAME = r"(?! ?-)(?:_\{[^{}]*\}|_\d|(?<=[a-zA-Z'])\([^()]*\)|[^\d=])++="
_NAMED = re.compile(rf"(?:^|(?<=[,;])|(?<= or )|(?<= and ))(?:{_RESULT_NAME})+")


def same_math(answer: str, gold: str) -> bool:
    if as_word(answer) == as_word(gold) and re.fullmatch("[a-z]|yes|no|true|false", as_word(gold)):
        return True
    answer = tidy(answer)
    gold = tidy(gold)
    if max(len(answer), len(gold)) > _MAX_MATH:
        return answer.split() == gold.split()
    if len(_EQUALS.findall(answer)) > len(_EQUALS.findall(gold)):  # math-verify would read only the last side
        sides = _EQUALS.split(_NAMED.sub("", unwrapped(answer)))
        if len(sides) > 1:
            return all(same_math(side, gold) for side in sides if side.strip())
    value, unit = split_unit(answer)
    gold_value, gold_unit = split_unit(gold)
    if unit and gold_unit and unit != gold_unit:
        return False
    if as_compared(answer) == as_compared(gold):  # also for notation that math-verify cannot read
        return True
    if answer.isdecimal() and gold.startswith(f"{answer}_"):  # 52 for 52_8, since the question names the base
        return True
    if {unit, gold_unit} == {"%", ""}:  # 50% is 0.5, and also the 50 of a question that asks "how many percent?"
        if _same_value(_as_share(value, unit), _as_share(gold_value, gold_unit)):
            return True
        if unit and gold_value.startswith(("0.", ".", r"\frac")):
            return False
    return _same_value(value, gold_value)


def _as_share(value: str, unit: str) -> str:
    return rf"\frac{{{value}}}{{100}}" if unit else value


def _same_value(answer: str, gold: str) -> bool:
    import math_verify  # it loads sympy, which the other two rules can do without

    number = as_number(answer)
    gold_number = as_number(gold)
    if number is not None and gold_number is not None:
        return _without_noise(number) == _without_noise(gold_number)
    if gold_number is None and (has_words(gold) or has_loose_digits(gold)):
        return False
    if number is None and has_loose_digits(answer):
        return False
    if answer.count("'") != gold.count("'"):  # math-verify drops them
        return False
    parsed, parsed_gold = map(_parse, _with_capitals_renamed(*map(as_exact_latex, (answer, gold))))
    if parsed is None or parsed_gold is None:
        return False
    try:
        same = math_verify.utils.timeout(_MAX_SECONDS)(_same_number)(parsed, parsed_gold, number or gold_number)
    except (Exception, math_verify.errors.TimeoutException):  # sympy fails in many ways on what a model writes
        return False
    return math_verify.verify(parsed_gold, parsed, numeric_precision=100) if same is None else same


def _without_noise(number: Decimal) -> Decimal:
    """0.3 for the 0.30000000000000004 that a program wrote."""
    return number if abs(number) > 10**9 else Context(prec=15).create_decimal(number)


def _with_capitals_renamed(*texts: str) -> list[str]:
    """math-verify takes R for r. Where both occur, the capital becomes a letter that does not."""
    symbol = r"\\[a-zA-Z]+|[a-zA-Z]"
    used = set(re.findall(symbol, " ".join(texts)))
    capitals = sorted(name for name in used if name != name.lower() and name.lower() in used)
    spare = [letter for letter in "ujwvqzkn" if not {letter, letter.upper()} & used]
    renamed = {capital: f" {letter} " for capital, letter in zip(capitals, spare, strict=False)}
    return [re.sub(symbol, lambda found: renamed.get(found[0], found[0]), text) for text in texts]


def _parse(text: str) -> Any:
    """math-verify's defaults drop the t of 2t as a unit, and take any number from a text that they cannot read."""
    import math_verify

    latex = math_verify.LatexExtractionConfig(try_extract_without_anchor=False)
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))
    found = math_verify.parse(rf"\boxed{{{text}}}", [latex], "no_fallback", "first_match")
    return found[0] if found else None


def _same_number(first: Any, second: Any, decimal: Decimal | None) -> bool | None:
    """By their ratio, since math-verify takes any two tiny numbers as equal. None unless both are plain numbers.

    `decimal` is the one that was written as a decimal, if either was.
    """
    if not all(getattr(side, "is_number", False) and side.is_finite and side != 0 for side in (first, second)):
        return None
    error = abs(first.evalf(120) / second.evalf(120) - 1).evalf(120)
    if decimal and decimal != decimal.to_integral_value():
        decimal = _without_noise(decimal)
        if len(decimal.as_tuple().digits) >= _ROUNDED_DIGITS:
            last_place = Decimal(10) ** int(decimal.as_tuple().exponent)
            return bool(error <= float(last_place / 2 / abs(decimal)))
    return None if error < 1e-100 else False
