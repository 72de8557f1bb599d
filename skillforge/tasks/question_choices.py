"""Rows with a list of choices, as in MMLU and ARC: finding the choices, and the one that the answer names."""

import re
import string
from collections.abc import Sequence
from typing import Any

from skillforge.tasks.question_files import CHOICE_COLUMN, CHOICES, Row, as_list, as_text, field, named_field

LETTERS = string.ascii_uppercase
_LABELLED = re.compile(r"\(?([A-Z])[).:] ?(.+)", re.DOTALL)

Readings = dict[str, int]  # a way to read an answer -> the place of the choice that it then names


def read_choices(row: Row, answer: str) -> dict[str, str]:
    """Their texts in the file's order, by the file's labels or else by letter. Empty if the row has none."""
    column, listed = named_field(row, CHOICES)
    labels = field(row, ["choices.label"])
    if listed is None:
        listed = _from_columns(row, answer)
    listed = as_list(listed)
    if not isinstance(listed, list) or len(listed) == 1 or len(listed) > len(LETTERS):
        raise ValueError(f'cannot read the choices under `{column}`: write 2 to 26 of them, as ["one", "two"]')
    if listed and all(isinstance(choice, dict) and "text" in choice for choice in listed):
        labels = [choice.get("label", letter) for letter, choice in zip(LETTERS, listed, strict=False)]
        listed = [choice["text"] for choice in listed]
    texts = [as_text(choice) for choice in listed]
    labelled = [match for match in map(_LABELLED.fullmatch, texts) if match]
    if "".join(match[1] for match in labelled) == LETTERS[: len(texts)]:
        texts = [match[2] for match in labelled]
    choices = dict(zip(map(as_text, labels or LETTERS), texts, strict=False))
    if len(choices) < len(texts):
        raise ValueError(f"the choices under `{column}` do not each have a label of their own: mend them")
    return choices


def _from_columns(row: Row, answer: str) -> list[Any]:
    """From `A`, `B`, or `option_1`, `option_2`. Numbers under `a` and `b` may just be those of a sum."""
    columns = sorted((name for name in row if CHOICE_COLUMN.fullmatch(name)), key=lambda name: (len(name), name))
    named = [name for name in columns if len(name) > 1]
    letters = [name for name, letter in zip(columns, LETTERS.lower(), strict=False) if name == letter]
    cells = [row[name] for name in named or letters]
    while cells and cells[-1] in (None, ""):  # this row has fewer choices than others
        cells.pop()
    has_words = any(re.search(r"[^\W\d]", str(cell)) for cell in [*cells, answer])
    return cells if len(cells) > 1 and (named or has_words or len(cells) > 3) else []


def readings(answer: str, choices: dict[str, str], is_index: bool = False) -> Readings:
    """An answer may be a choice's label, its text, or its place counted from 0."""
    labels = [label.upper() for label in choices]
    texts = [text.casefold() for text in choices.values()]
    found = {}
    if answer.isdecimal() and int(answer) < len(choices) and labels[0] == "A":
        found["place"] = int(answer)
    if is_index:
        return found
    labelled = _LABELLED.fullmatch(answer)
    label = answer.strip("().").upper()
    if labelled and (labelled[1], labelled[2]) in choices.items():
        label = labelled[1]
    if label in labels:
        found["label"] = labels.index(label)
    if answer.casefold() in texts and not (label in labels and label.isdecimal()):
        exact = answer in choices.values()
        found["text"] = list(choices.values()).index(answer) if exact else texts.index(answer.casefold())
    return found


def right_place(found: Readings, fitting: set[str], column: str) -> int:
    """Where 2 is both a choice and a place, the file decides: `fitting` are the ways that read all of its rows."""
    places = {place for way, place in found.items() if way in fitting} or set(found.values())
    if len(places) != 1:
        fault = "could name two of the `choices`" if places else "is no letter, text or place from 0 of the `choices`"
        raise ValueError(f"`{column}` {fault}: write the letter of the right one")
    return places.pop()


def with_choices(question: str, choices: Sequence[str]) -> str:
    listed = [f"{letter}) {text}" for letter, text in zip(LETTERS, choices, strict=False)]
    return "\n".join([question, "", *listed])


def ways_to_choose(choices: Sequence[str], place: int) -> tuple[str, ...]:
    """The letter, the text, and both. Not a text that is itself a letter. A repeated choice has two letters."""
    text = choices[place]
    letters = [letter for letter, other in zip(LETTERS, choices, strict=False) if other == text]
    is_letter = text.strip("().").upper() in list(LETTERS[: len(choices)])
    return (*letters, f"{LETTERS[place]}) {text}", *([text] if text and not is_letter else []))
