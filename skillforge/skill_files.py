"""A skills file, as plain records: reading and checking one, and saving one that other programs count outcomes in too.

It may be in our format, a list that a person typed, or a bank of SkillRL.
"""

import itertools
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock
from pydantic import BaseModel, Field, NonNegativeFloat, NonNegativeInt, PositiveInt, ValidationError

from skillforge import files
from skillforge.episodes import UserError

FORMAT = 1
AVERAGE_DECAY = 0.95  # the share of a skill's `average` that is kept from one episode to the next
TEXTS = ("id", "title", "principle", "when_to_apply", "task_type", "state", "parent")
EVENT_KEYS = ("step", "skill", "from", "to", "reason", "uses", "successes")
SKILLRL_KEYS = ("general_skills", "task_specific_skills", "query_type_skills", "common_mistakes")

Record = dict[str, Any]
Contents = tuple[list[Record], list[Record], Record]  # the fields of each skill, the events, and the other keys


def tidy_keys(entry: Any, known: Iterable[str]) -> Record:
    """Accept `Title` and `When to apply`. Keys that are not ours keep their spelling."""
    if not isinstance(entry, dict):
        raise ValueError(f"found {str(entry)[:40]!r} in place of an object: write its keys and values inside {{ }}")
    spellings = {name.replace("_", ""): name for name in known}
    tidy: Record = {}
    for key, value in entry.items():
        bare = re.sub(r"[\s_-]", "", key.lower())
        tidy[spellings.get(bare, str(key))] = value
    if len(tidy) < len(entry):
        raise ValueError(f"a key is there twice in different spellings, among {list(entry)}: remove one")
    return tidy


# --- One skill ---


class LiftSums(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    extra_wins: float = Field(0.0, alias="a")
    weight: float = Field(0.0, alias="b", ge=0)
    variance: float = Field(0.0, alias="v", ge=0)
    harm: float = Field(0.0, ge=0)


_TEXT = "but must be text: put it in quotes"
_COUNT = "but must be a whole number, 0 or more: fix it, or remove it"


class SkillFields(BaseModel, allow_inf_nan=False):
    """What a file may say of a skill. A field's description ends the message about a wrong value."""

    id: str | None = Field(None, description=_TEXT)
    title: str = Field(description=_TEXT)
    principle: str = Field(description=_TEXT)
    when_to_apply: str = Field("", description=_TEXT)
    task_type: str | None = Field(None, description=_TEXT)
    state: Literal["trial", "active", "stable", "retired", "contender"] = Field(
        "active", description="an unknown state: use trial, active, stable, retired or contender"
    )
    uses: NonNegativeInt = Field(0, description=_COUNT)
    successes: NonNegativeInt | NonNegativeFloat = Field(
        0, union_mode="left_to_right", description="but must be a number, 0 or more: fix it, or remove it"
    )
    generation: NonNegativeInt = Field(0, description=_COUNT)
    parent: str | None = Field(None, description=_TEXT)
    average: float | None = Field(None, ge=0, le=1, description="but must be from 0 to 1: fix it, or remove it")
    lift: LiftSums = Field(
        LiftSums.model_construct(), description="not the sums that training measures: remove it, or rename your key"
    )


def checked_fields(entry: Any) -> Record:
    """An empty or null value means the default. What is not ours ends under `extra`."""
    extra = tidy_keys(entry, SkillFields.model_fields)
    given = {key: extra.pop(key, None) for key in SkillFields.model_fields}
    for key in TEXTS:
        if type(given[key]) in (str, int):
            given[key] = str(given[key]).strip()
    if isinstance(given["state"], str):
        given["state"] = given["state"].lower()
    try:
        skill = SkillFields(**{key: value for key, value in given.items() if value not in (None, "")})
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        if given[key] in (None, ""):
            raise ValueError(f"`{key}` is missing or empty: add one") from None
        raise ValueError(f"`{key}` is {repr(given[key])[:40]}, {SkillFields.model_fields[key].description}") from None
    if skill.successes > skill.uses:
        raise ValueError("it has more `successes` than `uses`: fix the counts, or remove both")
    if skill.average is None:
        skill.average = skill.successes / skill.uses if skill.uses else 0.5
    return dict(skill) | {"lift": dict(skill.lift), "extra": extra}


# --- Reading a file ---


def read_file(path: Path) -> Contents:
    content = files.read_json(path)
    try:
        if isinstance(content, list):
            content = {"skills": content}
        content = tidy_keys(content, ("format", "skills", "events", *SKILLRL_KEYS, *Retrieval.model_fields))
        version = content.pop("format", FORMAT)
        if version not in (FORMAT, str(FORMAT)):
            raise ValueError(f"it has format {version!r} and this version reads format {FORMAT}: update SkillForge")
        records = _checked_skills(_take_entries(content))
        events = _take_events(content)
        content |= checked_retrieval(content)
    except ValueError as error:
        raise UserError(f"{path}: {error}") from None
    return records, events, content


def _as_list(value: Any, name: str) -> list[Any]:
    if not isinstance(value, list):
        raise ValueError(f"`{name}` must be a list: put it in [ ]")
    return value


def _take_entries(content: Record) -> list[Any]:
    if "skills" in content:
        return _as_list(content.pop("skills"), "skills")
    if any(key in content for key in SKILLRL_KEYS):
        return _take_skillrl_entries(content)
    raise ValueError('no skills found: write a list such as [{"title": "...", "principle": "..."}]')


def _take_skillrl_entries(bank: Record) -> list[Record]:
    """Its common mistakes count as general skills."""
    typed: list[tuple[str | None, Any]] = [(None, bank.pop("general_skills", []))]
    for key in ("task_specific_skills", "query_type_skills"):
        typed += tidy_keys(bank.pop(key, {}), ()).items()
    entries = []
    for task_type, skills in typed:
        for skill in _as_list(skills, task_type or "general_skills"):
            entry = tidy_keys(skill, ("skill_id",))
            skill_id = entry.pop("skill_id", None)
            own_type = "look_at_obj_in_light" if task_type == "examine" else task_type
            entries.append({"id": skill_id, **entry, "task_type": own_type})
    names = {"mistake_id": "id", "description": "title", "how_to_avoid": "principle"}
    for mistake in _as_list(bank.pop("common_mistakes", []), "common_mistakes"):
        entry = {names.get(key, key): value for key, value in tidy_keys(mistake, names).items()}
        if entry.get("title"):
            entry["title"] = f"Mistake to avoid: {entry['title']}"
        entries.append(entry)
    return entries


def _checked_skills(entries: list[Any]) -> list[Record]:
    """A skill without an id gets the first of s1, s2... that is free."""
    records = []
    taken = set()
    for number, entry in enumerate(entries, 1):
        try:
            record = checked_fields(entry)
        except ValueError as error:
            raise ValueError(f"skill {number}: {error}") from None
        if record["id"] and record["id"] in taken:
            raise ValueError(f"skill {number}: the id {record['id']!r} is used twice; change or remove one")
        taken.add(record["id"])
        records.append(record)
    free = (f"s{number}" for number in itertools.count(1) if f"s{number}" not in taken)
    return [record | {"id": record["id"] or next(free)} for record in records]


def _take_events(content: Record) -> list[Record]:
    events = _as_list(content.pop("events", None) or [], "events")
    for number, event in enumerate(events, 1):
        match event:
            case {"step": int(), "skill": str(), "successes": int() | float()} if set(EVENT_KEYS) <= set(event):
                continue
        raise ValueError(f"event {number} needs {', '.join(EVENT_KEYS)}, as they were: fix it, or remove `events`")
    return events


class Ranking(BaseModel):
    min_uses: NonNegativeInt
    moving_average: bool


class Retrieval(BaseModel):
    """The keys of a library that say how skills are retrieved from it."""

    retrieval: Any = None  # "relevance": by that alone, as in SkillOS and SESA. "cues": only those that fit
    top_k: PositiveInt | None = None
    ranked_by_fitness: Ranking | None = None  # if it was not trained with the default fitness
    retired_types: list[str] | None = None  # of an export, which leaves out the retired skills


def checked_retrieval(content: Record) -> Record:
    """Those of a library's keys that belong to Retrieval."""
    try:
        return Retrieval.model_validate(content).model_dump(exclude_unset=True)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        value = repr(content[key])[:40]
        raise ValueError(f"`{key}`, a setting of retrieval, cannot be {value}: fix it, or remove it") from None


# --- Saving ---


Counts = tuple[int, float, float]  # a skill's uses, successes and average


def _counts(records: list[Record]) -> dict[str, Counts]:
    return {record["id"]: (record["uses"], record["successes"], record["average"]) for record in records}


def _add_outcomes(ours: Record, theirs: Record, earlier: Counts) -> None:
    """Both went on from the `earlier` counts. `ours` becomes what it would be had their outcomes come first."""
    uses, successes, average = earlier
    if theirs["uses"] > uses:
        faded = AVERAGE_DECAY ** max(ours["uses"] - uses, 0)
        ours["uses"] += theirs["uses"] - uses
        ours["successes"] = max(0, min(ours["successes"] + theirs["successes"] - successes, ours["uses"]))
        ours["average"] = max(0.0, min(ours["average"] + faded * (theirs["average"] - average), 1.0))


class Ledger:
    """Remembers which of one library's outcomes each file has already, so that every outcome counts once.

    Only counts are merged. Texts and states are those of the last program to save.
    """

    def __init__(self, records: list[Record]) -> None:
        self.source: Path | None = None  # the file that the library was loaded from
        self.has_recorded = False  # whether a user's own program has counted an outcome in it
        self._at_first = _counts(records)
        self._at_last_save: dict[Path, dict[str, Counts]] = {}

    def save(self, path: Path, records: list[Record], events: list[Record], extra: Record) -> None:
        path = Path(os.path.realpath(path.expanduser()))
        content = {"format": FORMAT, **extra, "skills": records, "events": events}
        own_counts = _counts(records)
        if self.has_recorded or path == self.source:
            with files.writing(path), FileLock(path.parent / f".{path.name}{files.LOCK}"):
                self._merge(path, records)
                files.write_json(path, content)
        else:  # as in training, whose files nobody else writes
            files.write_json(path, content)
        self._at_last_save[path] = own_counts

    def _merge(self, path: Path, records: list[Record]) -> None:
        in_file: list[Record] = []
        with suppress(UserError):  # there is no library there yet
            in_file = read_file(path)[0] if path.is_file() else []
        earlier = self._at_last_save.get(path, self._at_first)
        is_our_file = path == self.source or path in self._at_last_save  # elsewhere, s1 may be quite another skill
        by_id = {record["id"]: record for record in records}
        for theirs in in_file:
            ours = by_id.get(theirs["id"])
            if ours and (is_our_file or ours["principle"].strip() == theirs["principle"]):
                _add_outcomes(ours, theirs, earlier.get(theirs["id"], (0, 0, 0.5)))
