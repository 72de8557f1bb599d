"""Skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

The description is the skill's condition and the body its principle. Its other fields go under `metadata`.
`render` and `parse` work on text alone; `write_folder` and `read_folder` use the disk.
"""

import itertools
import json
import math
import re
import sys
import zlib
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from slugify import slugify

from skillforge import files
from skillforge.errors import UserError
from skillforge.skill_files import TEXTS, Record, checked
from skillforge.skills import Skill

FILE = "SKILL.md"
MAX_NAME, MAX_DESCRIPTION, MAX_COMPATIBILITY = 64, 1024, 500
OPTIONAL = ("license", "compatibility", "allowed-tools")  # the specification's other keys, kept among a skill's extras
PREFIX = "skillforge-"  # of our keys in `metadata`, where every value must be a string
FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)


def unique_names(titles: Iterable[str]) -> list[str]:
    names: list[str] = []
    for title in titles:
        slug = slugify(title) or "skill"
        endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        candidates = (slug[: MAX_NAME - len(ending)].rstrip("-") + ending for ending in endings)
        names.append(next(name for name in candidates if name not in names))
    return names


def quoted(value: str) -> str:
    """One line of YAML. The reference parser ends the front matter at any three hyphens, so those are escaped."""
    line = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
    return re.sub("-(?=--)", r"\\x2d", line)


def portable(text: str) -> str:
    """What is left of `text` in a UTF-8 file whose line endings an editor may change."""
    return re.sub("\r\n?", "\n", text).encode(errors="replace").decode().strip()


def checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def render(skill: Skill, name: str, place: int = 0) -> str:
    """The text of a SKILL.md. `place` is the skill's position in its library."""
    description = portable(skill.when_to_apply or f"{skill.title}: {skill.principle}")
    if len(description) > MAX_DESCRIPTION:
        description = description[: MAX_DESCRIPTION - 1] + "…"
    shown = {"when_to_apply": description, "principle": portable(skill.principle)}
    fields: Record = replace(skill, extra={}).record() | {"extra": dict(skill.extra), "place": place}
    # Where the file cannot show a text as it is, the original counts for as long as nobody edits what is shown.
    fields["originals"] = {
        key: [checksum(text), original] for key, text in shown.items() if (original := fields.pop(key)) != text
    }
    front = {"name": name, "description": description}
    for key in OPTIONAL:
        if isinstance(value := skill.extra.get(key), str) and 0 < len(value) <= MAX_COMPATIBILITY:
            front[key] = fields["extra"].pop(key)
    metadata = {
        PREFIX + key: value if key in TEXTS else json.dumps(value, ensure_ascii=False)
        for key, value in fields.items()
        if value not in (None, {})
    }
    lines = [f"{key}: {quoted(value)}" for key, value in front.items()]
    lines += ["metadata:", *(f"  {key}: {quoted(value)}" for key, value in metadata.items())]
    return "\n".join(["---", *lines, "---", "", shown["principle"], ""])


def split(text: str) -> tuple[Record, str]:
    """The front matter and the body."""
    if not (match := FRONT_MATTER.match(portable(text.removeprefix("\ufeff")))):
        raise ValueError("it has no front matter: begin with `name:` and `description:` between two lines of ---")
    try:
        front = yaml.load(match[1], yaml.BaseLoader)  # builds only strings, lists and maps: `name: no` stays a word
    except (yaml.YAMLError, RecursionError) as error:
        mark, cause = getattr(error, "problem_mark", None), getattr(error, "problem", str(error).splitlines()[0])
        where = f"line {mark.line + 2}" if mark else "the front matter"
        raise ValueError(f"{where} is not valid YAML ({cause}): mend it, or put the value in quotes") from None
    for key in ("name", "description"):
        if not (isinstance(front, dict) and isinstance(front.get(key), str) and front[key].strip()):
            raise ValueError(f"`{key}` is missing, empty or not text: add it to the front matter")
    if not match[2].strip():
        raise ValueError("it has no body: write the skill's instructions below the front matter")
    return front, match[2].strip()


def own_fields(metadata: Any) -> Record:
    """Takes our keys out of `metadata`."""
    if not isinstance(metadata, dict):
        raise ValueError("`metadata` is not a map: write it as indented `key: value` lines")
    fields = {}
    for key in [key for key in metadata if key.startswith(PREFIX)]:
        name, value = key.removeprefix(PREFIX), metadata.pop(key)
        try:
            fields[name] = value if name in TEXTS else json.loads(value)
            if not isinstance(fields[name], {"place": int, "extra": dict, "originals": dict}.get(name, object)):
                raise TypeError
        except (ValueError, TypeError):
            raise ValueError(f"`{key}` does not hold the JSON that an export writes: mend it, or remove it") from None
    return fields


def parse(text: str) -> tuple[Skill, int | None]:
    """The skill in a SKILL.md, and its place if it has one. Raises ValueError with what is wrong."""
    front, body = split(text)
    name, metadata = front.pop("name").strip(), front.pop("metadata", None) or {}
    shown = {"when_to_apply": front.pop("description").strip(), "principle": body}
    fields = own_fields(metadata)
    place, originals = fields.pop("place", None), fields.pop("originals", {})
    for key, value in shown.items():
        match originals.get(key):
            case [stamp, original] if stamp == checksum(value):
                shown[key] = original
    extra = fields.pop("extra", {}) | front | ({"metadata": metadata} if metadata else {})
    try:
        record = checked({"title": name} | extra | fields | shown, 1)
    except ValueError as error:
        raise ValueError(str(error).removeprefix("skill 1: ")) from None
    return Skill(**{"id": name} | record), place


def write_folder(skills: list[Skill], folder: Path) -> None:
    for place, (skill, name) in enumerate(zip(skills, unique_names(skill.title for skill in skills), strict=True)):
        files.write_text(folder / name / FILE, render(skill, name, place))


def skill_files_in(path: Path) -> list[Path]:
    """Of a SKILL.md, one skill's folder, or a folder of those."""
    if not path.is_dir():
        return [path]
    return sorted(path.glob(FILE)) or sorted(path.glob(f"*/{FILE}"))


def read_folder(path: Path) -> list[Skill]:
    """In the order of their export. Skills that people added follow, by folder name."""
    found: dict[str, tuple[int, Path, Skill]] = {}
    for file in skill_files_in(path):
        try:
            skill, place = parse(files.read_text(file))
        except ValueError as error:
            raise UserError(f"{file}: {error}") from None
        if twin := found.get(skill.id):
            raise UserError(f"{file}: {twin[1]} has the id {skill.id!r} too; change one's `{PREFIX}id`, else its name")
        found[skill.id] = (sys.maxsize if place is None else place, file, skill)
    if not found:
        raise UserError(f"{path} has no {FILE} in it or one level down: name a skills file or an Agent Skills folder")
    return [skill for _, _, skill in sorted(found.values())]
