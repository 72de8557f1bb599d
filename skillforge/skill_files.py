"""Read the kinds of skills file: ours, a plain list that a person typed, SkillRL's banks, and Agent Skills."""

import itertools
import math
import re
from pathlib import Path
from typing import Any, get_type_hints

from skillforge import files
from skillforge.episodes import UserError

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


def checked_lift(sums: Any) -> Record:
    has_our_keys = isinstance(sums, dict) and set(sums) <= {"a", "b", "v", "harm"}
    are_numbers = has_our_keys and all(type(value) in (int, float) for value in sums.values())
    if are_numbers and all(0 <= (abs(value) if key == "a" else value) < math.inf for key, value in sums.items()):
        return sums
    raise ValueError("`lift` holds the sums a, b, v and harm that training measures: remove it, or rename your key")


def _is_contest(value: Any) -> bool:
    """Anything else under `contest` is a key of the user's own."""
    from skillforge.skills import Contest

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
        record["contest"] = extra.pop("contest")
    elif record["state"] == "contender":
        raise ValueError("a contender needs the `contest` that forging wrote: restore it, or use the state trial")
    return record | {"extra": extra}


FORMAT = 1
RANKING = "ranked_by_fitness"  # the key of a library that was not trained with the default fitness
EVENT_KEYS = ("step", "skill", "from", "to", "reason", "uses", "successes")
SKILLRL_KEYS = ("general_skills", "task_specific_skills", "query_type_skills", "common_mistakes")


def read_library(path: Path) -> tuple[list[Record], list[Record], Record]:
    """The fields of each skill, the events, and the file's other keys."""
    if path.is_dir() or path.suffix.lower() == ".md":
        from skillforge import agent_skills  # only such a library needs YAML

        return (
            [
                vars(skill) | {"lift": skill.record().get("lift", {}), "contest": skill.record().get("contest")}
                for skill in agent_skills.read_folder(path)
            ],
            [],
            {},
        )
    content = files.read_json(path)
    try:
        content = {"skills": content} if isinstance(content, list) else tidy_keys(content, ("skills", *SKILLRL_KEYS))
        version = content.pop("format", FORMAT)
        if version != FORMAT:
            raise ValueError(f"it has format {version!r} and this version reads format {FORMAT}: update SkillForge")
        records = [checked(entry, number) for number, entry in enumerate(_take_entries(content), 1)]
        give_ids(records)
        events = _take_events(content)
        _check_ranking(content)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return records, events, content


def _take_entries(content: Record) -> list[Any]:
    if "skills" in content:
        return as_list(content.pop("skills"), "skills")
    if any(key in content for key in SKILLRL_KEYS):
        return from_skillrl(content)
    raise ValueError('no skills found: write a list such as [{"title": "...", "principle": "..."}]')


def _take_events(content: Record) -> list[Record]:
    events = as_list(content.pop("events", []), "events")
    for number, event in enumerate(events, 1):
        if not (isinstance(event, dict) and set(EVENT_KEYS) <= set(event) and type(event["step"]) is int):
            raise ValueError(f"event {number} needs {', '.join(EVENT_KEYS)}: mend it, or remove `events`")
    return events


def _check_ranking(content: Record) -> None:
    match content.get(RANKING):
        case None | {"min_uses": int(), "moving_average": bool()}:
            return
    raise ValueError(f"`{RANKING}` holds the min_uses and moving_average that training ranked by: mend or remove it")


def as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"`{name}` must be a list: put it in [ ]")
    return value


def from_skillrl(bank: Record) -> list[Record]:
    """Takes the skills out of `bank`. Its common mistakes count as general skills."""
    typed: list[tuple[str | None, Any]] = [(None, bank.pop("general_skills", []))]
    for key in ("task_specific_skills", "query_type_skills"):
        typed += tidy_keys(bank.pop(key, {}), ()).items()
    entries = []
    for task_type, skills in typed:
        for skill in as_list(skills, task_type or "general_skills"):
            entry = tidy_keys(skill, ("skill_id",))
            skill_id = entry.pop("skill_id", None)
            own_type = "look_at_obj_in_light" if task_type == "examine" else task_type
            entries.append({"id": skill_id, **entry, "task_type": own_type})
    names = {"mistake_id": "id", "description": "title", "how_to_avoid": "principle"}
    for mistake in as_list(bank.pop("common_mistakes", []), "common_mistakes"):
        entry = {names.get(key, key): value for key, value in tidy_keys(mistake, tuple(names)).items()}
        if entry.get("title"):
            entry["title"] = f"Mistake to avoid: {entry['title']}"
        entries.append(entry)
    return entries


def checked(entry: Any, number: int) -> Record:
    try:
        return checked_fields(entry)
    except ValueError as error:
        raise ValueError(f"skill {number}: {error}") from None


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
