"""Check the fields of one skill, as a person may have typed them. Each function raises ValueError with the remedy."""

import math
import re
from typing import Any, get_type_hints

from skillforge.library.contest_record import Contest
from skillforge.library.lift import SAVED_AS, Lift

STATES = ("trial", "active", "stable", "retired", "contender")
TEXTS = ("id", "title", "principle", "when_to_apply", "task_type", "state", "parent")
COUNTS = ("uses", "successes", "generation")

Record = dict[str, Any]


def tidy_keys(entry: Any, known: tuple[str, ...]) -> Record:
    """Accept `Title` and `When to apply`. Keys that are not ours keep their spelling."""
    if not isinstance(entry, dict):
        raise ValueError(f'found {str(entry)[:40]!r}: write an object such as {{"title": "...", "principle": "..."}}')
    spellings = {name.replace("_", ""): name for name in known}
    tidy: Record = {}
    for key, value in entry.items():
        bare = re.sub(r"[\s_-]", "", key.lower())
        tidy[spellings.get(bare, str(key))] = value
    if len(tidy) < len(entry):
        raise ValueError(f"a key is there twice in different spellings, among {list(entry)}: remove one")
    return tidy


def _as_text(key: str, value: Any) -> str:
    if value is None:
        return ""
    if type(value) not in (str, int):
        raise ValueError(f"`{key}` must be text: put it in quotes")
    return str(value).strip()


def _as_count(key: str, value: Any) -> float:
    if key == "successes" and type(value) is float and value > 0 and not value.is_integer():
        return value  # a sum of graded scores
    digits = str(value or 0).strip().removesuffix(".0")
    if not digits.isdecimal():
        raise ValueError(f"`{key}` is {digits!r}: write a whole number, 0 or more")
    return int(digits)


def checked_lift(sums: Any) -> Lift:
    names = {key: name for name, key in SAVED_AS.items()}
    has_our_keys = isinstance(sums, dict) and set(sums) <= set(names)
    if has_our_keys and all(type(value) in (int, float) for value in sums.values()):
        lift = Lift(**{names[key]: value for key, value in sums.items()})
        if all(0 <= value < math.inf for value in (abs(lift.extra_wins), lift.weight, lift.variance, lift.harm)):
            return lift
    raise ValueError("`lift` holds the sums a, b, v and harm that training measures: remove it, or rename your key")


def _is_contest(value: Any) -> bool:
    """Anything else under `contest` is a key of the user's own."""
    kinds = get_type_hints(Contest) | {"evidence": int | float}
    if not isinstance(value, dict) or set(value) != set(kinds):
        return False
    return all(isinstance(value[name], kind) for name, kind in kinds.items())


def checked_fields(entry: Any) -> Record:
    """An empty or null value means the default. What is not ours ends under `extra`."""
    extra = tidy_keys(entry, (*TEXTS, *COUNTS, "average", "lift"))
    record: Record = {}
    for key in TEXTS:
        text = _as_text(key, extra.pop(key, None))
        if text:
            record[key] = text
    for key in COUNTS:
        record[key] = _as_count(key, extra.pop(key, None))
    ratio = record["successes"] / record["uses"] if record["uses"] else 0.5
    record["average"] = extra.pop("average", ratio)
    record["state"] = record.get("state", "active").lower()

    for key in ("title", "principle"):
        if key not in record:
            raise ValueError(f"`{key}` is missing or empty: add one")
    if record["state"] not in STATES:
        raise ValueError(f"unknown state {record['state']!r}: use one of {', '.join(STATES)}")
    if record["successes"] > record["uses"]:
        raise ValueError("it has more `successes` than `uses`: mend the counts, or remove both")
    if type(record["average"]) not in (int, float) or not 0 <= record["average"] <= 1:
        raise ValueError("`average` must be a number from 0 to 1: mend it, or remove it")
    record["lift"] = checked_lift(extra.pop("lift", None) or {})
    if _is_contest(extra.get("contest")):
        record["contest"] = Contest(**extra.pop("contest"))
    elif record["state"] == "contender":
        raise ValueError("a contender needs the `contest` that forging wrote: restore it, or use the state trial")
    return record | {"extra": extra}
