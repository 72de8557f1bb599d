"""Read skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

The description is the skill's condition and the body its principle. Its other fields are under `metadata`.
formats/agent_skills.py writes them.
"""

import json
import os
import re
import sys
import zlib
from pathlib import Path
from typing import Any

import yaml

from skillforge import readers
from skillforge.errors import UserError
from skillforge.library.skill import Skill
from skillforge.library.skill_fields import TEXTS, Record, checked_fields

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
    return Skill(**record), place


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
            skill, place = parse(readers.read_text(file))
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
