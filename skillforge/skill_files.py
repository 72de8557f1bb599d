"""Read and check the three kinds of skills file: ours, a plain list that a person typed, and SkillRL's banks."""

import itertools
import math
import re
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.errors import UserError
from skillforge.lift import Lift

FORMAT = 1
STATES = ("trial", "active", "stable", "retired")
TEXTS = ("id", "title", "principle", "when_to_apply", "task_type", "state", "parent")
COUNTS = ("uses", "successes", "generation")
EVENT_KEYS = ("step", "skill", "from", "to", "reason", "uses", "successes")
SKILLRL_KEYS = ("general_skills", "task_specific_skills", "query_type_skills", "common_mistakes")

Record = dict[str, Any]


def read_library(path: Path) -> tuple[list[Record], list[Record], Record]:
    """The fields of each skill, the events, and the file's other keys."""
    if path.is_dir() or path.suffix.lower() == ".md":
        from skillforge import agent_skills  # which imports this module

        return [vars(skill) for skill in agent_skills.read_folder(path)], [], {}
    content = files.read_json(path)
    try:
        content = {"skills": content} if isinstance(content, list) else tidy_keys(content, ("skills", *SKILLRL_KEYS))
        if (version := content.pop("format", FORMAT)) != FORMAT:
            raise ValueError(f"it has format {version!r} and this version reads format {FORMAT}: update SkillForge")
        if "skills" in content:
            entries = as_list(content.pop("skills"), "skills")
        elif any(key in content for key in SKILLRL_KEYS):
            entries = from_skillrl(content)
        else:
            raise ValueError('no skills found: write a list such as [{"title": "...", "principle": "..."}]')
        records = [checked(entry, number) for number, entry in enumerate(entries, 1)]
        give_ids(records)
        events = as_list(content.pop("events", []), "events")
        for number, event in enumerate(events, 1):
            if not (isinstance(event, dict) and set(EVENT_KEYS) <= set(event) and type(event["step"]) is int):
                raise ValueError(f"event {number} needs {', '.join(EVENT_KEYS)}: mend it, or remove `events`")
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return records, events, content


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"`{name}` must be a list: put it in [ ]")
    return value


def tidy_keys(entry: Any, known: tuple[str, ...]) -> Record:
    """Accept `Title` and `When to apply`. Keys that are not ours keep their spelling."""
    if not isinstance(entry, dict):
        raise ValueError(f'found {str(entry)[:40]!r}: write an object such as {{"title": "...", "principle": "..."}}')
    spellings = {name.replace("_", ""): name for name in known}
    tidy: Record = {spellings.get(re.sub(r"[\s_-]", "", key.lower()), str(key)): value for key, value in entry.items()}
    if len(tidy) < len(entry):
        raise ValueError(f"a key is there twice in different spellings, among {list(entry)}: remove one")
    return tidy


def from_skillrl(bank: Record) -> list[Record]:
    """Takes the skills out of `bank`. Its common mistakes count as general skills."""
    typed = [(None, bank.pop("general_skills", []))]
    for key in ("task_specific_skills", "query_type_skills"):
        typed += tidy_keys(bank.pop(key, {}), ()).items()  # type: ignore[arg-type]
    entries = []
    for task_type, skills in typed:
        for skill in as_list(skills, task_type or "general_skills"):
            entry = tidy_keys(skill, ("skill_id",))
            own_type = "look_at_obj_in_light" if task_type == "examine" else task_type
            entries.append({"id": entry.pop("skill_id", None), **entry, "task_type": own_type})
    names = {"mistake_id": "id", "description": "title", "how_to_avoid": "principle"}
    for mistake in as_list(bank.pop("common_mistakes", []), "common_mistakes"):
        entry = {names.get(key, key): value for key, value in tidy_keys(mistake, tuple(names)).items()}
        entries.append(entry | {"title": entry.get("title") and f"Mistake to avoid: {entry['title']}"})
    return entries


def checked(entry: Any, number: int) -> Record:
    """One skill's fields. An empty or null value means the default."""
    try:
        extra, record = tidy_keys(entry, (*TEXTS, *COUNTS, "average", "lift")), dict[str, Any]()
        for key in TEXTS:
            value = extra.pop(key, None)
            if value is not None and type(value) not in (str, int):
                raise ValueError(f"`{key}` must be text: put it in quotes")
            if value is not None and str(value).strip():
                record[key] = str(value).strip()
        for key in COUNTS:
            value = str(extra.pop(key, None) or 0).strip().removesuffix(".0")
            if not value.isdecimal():
                raise ValueError(f"`{key}` is {value!r}: write a whole number, 0 or more")
            record[key] = int(value)
        record["average"] = extra.pop("average", record["successes"] / record["uses"] if record["uses"] else 0.5)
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
    except ValueError as error:
        raise ValueError(f"skill {number}: {error}") from None
    return record | {"extra": extra}


def checked_lift(sums: Any) -> Lift:
    if isinstance(sums, dict) and set(sums) <= set(vars(Lift())) and {*map(type, sums.values())} <= {int, float}:
        lift = Lift(**sums)
        if abs(lift.a) < math.inf and all(0 <= value < math.inf for value in (lift.b, lift.v, lift.harm)):
            return lift
    raise ValueError("`lift` holds the sums a, b, v and harm that training measures: remove it, or rename your key")


def give_ids(records: list[Record]) -> None:
    taken = set()
    for number, record in enumerate(records, 1):
        if "id" in record:
            if record["id"] in taken:
                raise ValueError(f"skill {number}: the id {record['id']!r} is used twice; change or remove one")
            taken.add(record["id"])
    unused = (f"s{number}" for number in itertools.count(1) if f"s{number}" not in taken)
    for record in records:
        if "id" not in record:
            record["id"] = next(unused)
