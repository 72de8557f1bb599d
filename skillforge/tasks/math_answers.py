"""Whether an answer means what the gold means: as words, as a number with its unit, or as mathematics."""

import re
from dataclasses import replace
from decimal import Context, Decimal
from typing import Any

import math_verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from skillforge.tasks import notation

WORDS = ("yes", "no", "true", "false")
_MAX_MATH = 1000  # characters. A longer answer is compared only as text
_ROUNDED_DIGITS = 6  # a decimal with this many significant digits may stand for a fraction or a root

# math-verify's defaults drop the t of 2t as a unit, and fall back on any number in a text that they cannot read.
_LATEX = math_verify.LatexExtractionConfig(try_extract_without_anchor=False)
_LATEX = replace(_LATEX, normalization_config=replace(_LATEX.normalization_config, units=False))


def as_word(answer: str) -> str:
    """`b` for \\text{(B)}, and `yes` for Yes."""
    return re.sub(r"\\(text|math)[a-z]*|[\s{}().$]", "", answer).lower()


def is_right(answer: str, gold: str) -> bool:
    if as_word(answer) == as_word(gold) and re.fullmatch("|".join(["[a-z]", *WORDS]), as_word(gold)):
        return True
    answer = notation.tidy(answer)
    gold = notation.tidy(gold)
    if max(len(answer), len(gold)) > _MAX_MATH:
        return answer.split() == gold.split()
    value, unit = notation.split_unit(answer)
    gold_value, gold_unit = notation.split_unit(gold)
    if unit and gold_unit and unit != gold_unit:
        return False
    if notation.as_compared(answer) == notation.as_compared(gold):  # also for notation that math-verify cannot read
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
    number = notation.as_number(answer)
    gold_number = notation.as_number(gold)
    if number is not None and gold_number is not None:
        return _without_noise(number) == _without_noise(gold_number)
    if gold_number is None and (notation.has_words(gold) or notation.has_loose_digits(gold)):
        return False
    if number is None and notation.has_loose_digits(answer):
        return False
    if answer.count("'") != gold.count("'"):  # math-verify drops them
        return False
    parsed, parsed_gold = map(_parse, _with_capitals_renamed(*map(notation.as_exact_latex, (answer, gold))))
    if parsed is None or parsed_gold is None:
        return False
    try:
        same = _same_number(parsed, parsed_gold, number or gold_number)
    except (Exception, TimeoutException):  # sympy fails in many ways on what a model writes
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
    found = math_verify.parse(rf"\boxed{{{text}}}", [_LATEX], "no_fallback", "first_match")
    return found[0] if found else None


@timeout(5)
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
