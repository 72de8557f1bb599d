"""Skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

The description is the skill's condition and the body its principle. Its other fields are under `metadata`.
"""

import json
import math
import os
import re
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from slugify import slugify

from skillforge import files
from skillforge.episodes import UserError
from skillforge.skill_files import TEXTS, Record, checked_fields
from skillforge.skills import Skill

FILE = "SKILL.md"
PREFIX = "skillforge-"  # of our keys in `metadata`, where every value must be a string
FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_NOT_SKILLS = (".git", "node_modules", "site-packages")  # folders whose skills are not the user's
_KINDS = {"place": int, "extra": dict, "originals": dict}  # of the keys that are no field of a skill


def portable(text: str) -> str:
    """What is left of `text` in a UTF-8 file whose line endings an editor may change."""
    return re.sub("\r\n?", "\n", text).encode(errors="replace").decode().strip()


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def split(text: str) -> tuple[Record, str]:
    """The front matter and the body."""
    match = FRONT_MATTER.match(portable(text.removeprefix("\ufeff")))
    if not match:
        raise ValueError("it has no front matter: begin with `name:` and `description:` between two lines of ---")
    try:
        front = yaml.load(match[1], yaml.BaseLoader)  # builds only strings, lists and maps: `name: no` stays a word
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 2}" if mark else "the front matter"
        cause = getattr(error, "problem", str(error).splitlines()[0])
        raise ValueError(f"{where} is not valid YAML ({cause}): mend it, or put the value in quotes") from None
    for key in ("name", "description"):
        if not (isinstance(front, dict) and isinstance(front.get(key), str) and front[key].strip()):
            raise ValueError(f"`{key}` is missing, empty or not text: add it to the front matter")
    body = match[2].strip()
    if not body:
        raise ValueError("it has no body: write the skill's instructions below the front matter")
    return front, body


def own_fields(metadata: Any) -> Record:
    """Takes our keys out of `metadata`."""
    if not isinstance(metadata, dict):
        raise ValueError("`metadata` is not a map: write it as indented `key: value` lines")
    our_keys = [key for key in metadata if key.startswith(PREFIX)]
    fields = {}
    for key in our_keys:
        name = key.removeprefix(PREFIX)
        value = metadata.pop(key)
        try:
            fields[name] = value if name in TEXTS else json.loads(value)
            if not isinstance(fields[name], _KINDS.get(name, object)):
                raise TypeError
        except (ValueError, TypeError):
            raise ValueError(f"`{key}` does not hold the JSON that an export writes: mend it, or remove it") from None
    return fields


def parse(text: str) -> tuple[Skill, int | None]:
    """The skill in a SKILL.md, and its place if it has one. Raises ValueError with what is wrong."""
    front, body = split(text)
    name = front.pop("name").strip()
    shown = {"when_to_apply": front.pop("description").strip(), "principle": body}
    metadata = front.pop("metadata", None) or {}
    fields = own_fields(metadata)
    place = fields.pop("place", None)
    originals = fields.pop("originals", {})  # of texts that the file cannot show as they are
    for key, value in shown.items():
        match originals.get(key):
            case [stamp, original] if stamp == checksum(value):  # nobody has edited what is shown
                shown[key] = original
    extra = fields.pop("extra", {}) | front
    if metadata:
        unshown = extra.get("metadata")
        extra["metadata"] = unshown | metadata if isinstance(unshown, dict) else metadata
    record = checked_fields({"title": name} | extra | fields | shown)
    record.setdefault("id", name)
    return Skill.from_record(record), place


def skill_files_in(path: Path) -> list[Path]:
    """A SKILL.md, or those at any depth of a folder. One that links also lead to counts once."""
    if not path.is_dir():
        return [path]
    found: dict[Path, Path] = {}
    visited = set()
    for folder, subfolders, names in os.walk(path, followlinks=True):
        here = Path(folder)
        if here.resolve() in visited:
            subfolders.clear()
            continue
        visited.add(here.resolve())
        subfolders[:] = sorted(name for name in subfolders if name not in _NOT_SKILLS)
        for name in names:
            if name.lower() == FILE.lower():
                found.setdefault((here / name).resolve(), here / name)
    return sorted(found.values())


def read_folder(path: Path) -> list[Skill]:
    """In the order of their export. Skills that people added follow, by folder name."""
    file_of: dict[str, Path] = {}
    found = []
    for file in skill_files_in(path):
        try:
            skill, place = parse(files.read_text(file))
        except ValueError as error:
            raise UserError(f"{file}: {error}") from None
        if skill.id in file_of:
            twin = file_of[skill.id]
            raise UserError(f"{file}: {twin} has the id {skill.id!r} too; change one's `{PREFIX}id`, else its name")
        file_of[skill.id] = file
        found.append((sys.maxsize if place is None else place, file, skill))
    if not found:
        raise UserError(f"{path} has no {FILE} at any depth: name a skills file or an Agent Skills folder")
    return [skill for _, _, skill in sorted(found)]


# --- Writing ---


MAX_NAME = 64  # the specification's limits, in characters
MAX_DESCRIPTION = 1024
MAX_COMPATIBILITY = 500
OPTIONAL = ("license", "compatibility", "allowed-tools")  # the specification's other keys, kept among a skill's extras
_NOT_TEXT = ("yes", "no", "on", "off", "true", "false", "null")  # to YAML, unless they are quoted


def unique_names(titles: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}  # a set that keeps its order
    repeats: Counter[str] = Counter()  # so that the search for a free number goes on where it stopped
    for title in titles:
        slug = slugify(title) or "skill"
        name = slug[:MAX_NAME].rstrip("-")
        stem = slug[: MAX_NAME - 8]  # long titles that differ only where the number goes share their numbers
        while name in names:
            repeats[stem] += 1
            ending = f"-{repeats[stem] + 1}"
            name = slug[: MAX_NAME - len(ending)].rstrip("-") + ending
        names[name] = None
    return list(names)


def quoted(value: str) -> str:
    """One line of YAML. The reference parser ends the front matter at any three hyphens, so those are escaped."""
    line = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
    return re.sub("-(?=--)", r"\\x2d", line)


def _can_show(value: Any) -> bool:
    """Whether it reads back from the front matter as it is: text, or lists and maps that end in text."""
    if isinstance(value, dict):
        return bool(value) and all(len(key) <= MAX_NAME and _can_show(inner) for key, inner in value.items())
    if isinstance(value, list):
        return bool(value) and all(map(_can_show, value))
    return isinstance(value, str)


def _as_yaml(label: str, value: Any) -> list[str]:
    """The lines of `key: value` or of `- value`, in the block style that the reference parser demands."""
    if isinstance(value, str):
        return [f"{label} {quoted(value)}"]
    entries = [("-", inner) for inner in value] if isinstance(value, list) else _labelled(value)
    lines = [label]
    for inner_label, inner in entries:
        lines += [f"  {line}" for line in _as_yaml(inner_label, inner)]
    return lines


def _labelled(record: Record) -> list[tuple[str, Any]]:
    """Keys are quoted only where they need it."""
    entries = []
    for key, value in record.items():
        is_plain = re.fullmatch(r"[a-zA-Z]\w*(-\w+)*", key, re.ASCII) and key.lower() not in _NOT_TEXT
        entries.append((f"{key if is_plain else quoted(key)}:", value))
    return entries


def _take_metadata(extra: Record) -> Record:
    """The keys of the skill's own `metadata` go back there. What cannot, such as a number, stays in `extra`."""
    own = extra.get("metadata")
    if not isinstance(own, dict) or not own:
        return {}
    shown = {key: value for key, value in own.items() if _can_show({key: value}) and not key.startswith(PREFIX)}
    extra["metadata"] = {key: value for key, value in own.items() if key not in shown}
    if not extra["metadata"]:
        del extra["metadata"]
    return shown


def render(skill: Skill, name: str, place: int = 0) -> str:
    """The text of a SKILL.md. `place` is the skill's position in its library."""
    description = portable(skill.when_to_apply or f"{skill.title}: {skill.principle}")
    if len(description) > MAX_DESCRIPTION:
        description = description[: MAX_DESCRIPTION - 1] + "…"
    shown = {"when_to_apply": description, "principle": portable(skill.principle)}
    fields: Record = replace(skill, extra={}).record() | {"extra": dict(skill.extra), "place": place, "originals": {}}
    # Where the file cannot show a text as it is, the original counts for as long as nobody edits what is shown.
    for key, text in shown.items():
        original = fields.pop(key)
        if original != text:
            fields["originals"][key] = [checksum(text), original]

    front: Record = {"name": name, "description": description}
    for key in OPTIONAL:
        value = skill.extra.get(key)
        is_valid = key != "compatibility" or (isinstance(value, str) and len(value) <= MAX_COMPATIBILITY)
        if value and _can_show(value) and is_valid:
            front[key] = fields["extra"].pop(key)
    front["metadata"] = _take_metadata(fields["extra"])
    for key, value in fields.items():
        if value not in (None, {}):
            front["metadata"][PREFIX + key] = value if key in TEXTS else json.dumps(value, ensure_ascii=False)
    lines = []
    for label, value in _labelled(front):
        lines += _as_yaml(label, value)
    return "\n".join(["---", *lines, "---", "", shown["principle"], ""])


def write_folder(skills: list[Skill], folder: Path) -> None:
    names = unique_names(skill.title for skill in skills)
    for place, (skill, name) in enumerate(zip(skills, names, strict=True)):
        files.write_text(folder / name / FILE, render(skill, name, place))
