"""Read the kinds of skills file: ours, a plain list that a person typed, SkillRL's banks, and Agent Skills."""

import itertools
from pathlib import Path
from typing import Any

from skillforge import readers
from skillforge.errors import UserError
from skillforge.library.skill_fields import Record, checked_fields, tidy_keys

FORMAT = 1
RANKING = "ranked_by_fitness"  # the key of a library that was not trained with the default fitness
EVENT_KEYS = ("step", "skill", "from", "to", "reason", "uses", "successes")
SKILLRL_KEYS = ("general_skills", "task_specific_skills", "query_type_skills", "common_mistakes")


def read_library(path: Path) -> tuple[list[Record], list[Record], Record]:
    """The fields of each skill, the events, and the file's other keys."""
    if path.is_dir() or path.suffix.lower() == ".md":
        from skillforge.library import skill_folders  # only such a library needs YAML

        return [vars(skill) for skill in skill_folders.read_folder(path)], [], {}
    content = readers.read_json(path)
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
