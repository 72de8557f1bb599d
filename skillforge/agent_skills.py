"""Skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

The body is the skill's principle. The description of a skill that a person wrote is its condition. An export keeps
the other fields under `metadata`, so that it reads back as it was. Skills are plain records here, as in a skills file.
"""

import json
import math
import re
import shutil
import sys
import zlib
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError
from slugify import slugify

from skillforge import files, ranks
from skillforge.episodes import UserError
from skillforge.skill_files import TEXTS, Contents, Record, SkillFields, checked_fields, checked_retrieval

FILE = "SKILL.md"
PREFIX = "skillforge-"  # of our keys in `metadata`, where every value must be a string
ORIGINS = "skill_folders"  # a library's key: by id, where each skill was read from
MAX_NAME = 64  # the specification's limits, in characters
MAX_DESCRIPTION = 1024
OPTIONAL = {"license": math.inf, "compatibility": 500, "allowed-tools": math.inf}  # its other keys, with their limits

_FRONT_MATTER = re.compile(r"---[ \t]*\n(.*?)^---[ \t]*$(.*)", re.DOTALL | re.MULTILINE)
_ENTRY = re.compile(r"^( *)([\w-]+):[ \t]+(\S.*(?:\n\1[ \t]+.*)*)", re.MULTILINE)  # indent, key, and value's lines
_NOT_SKILLS = (".git", "node_modules", "site-packages")  # folders whose skills are not the user's
_KINDS = {"place": int, "extra": dict, "originals": dict, "library": dict}  # of our keys that are no field of a skill


def portable(text: str) -> str:
    """What is left of `text` in a UTF-8 file whose line endings an editor may change."""
    return re.sub("\r\n?", "\n", text).encode(errors="replace").decode().strip()


def _checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


# --- Reading ---


def _load_yaml(text: str) -> Any:
    return yaml.load(text, yaml.BaseLoader)  # builds only strings, lists and maps: `name: no` stays a word


def _quote_if_invalid(entry: re.Match[str]) -> str:
    """People write `description: Use when: ...`. That is not YAML, but other agents read it."""
    with suppress(yaml.YAMLError):
        _load_yaml(entry[0])
        return entry[0]
    indent, key, value = entry.groups()
    escaped = value.replace("'", "''")
    return f"{indent}{key}: '{escaped}'"


def split(text: str, lenient: bool = False) -> tuple[Record, str]:
    """The front matter and the body. SkillOS's curator is not read leniently: it is rewarded for valid files."""
    match = _FRONT_MATTER.match(portable(text.removeprefix("\ufeff")))
    if not match:
        raise ValueError("it has no front matter: begin with `name:` and `description:` between two lines of ---")
    try:
        front = _load_yaml(match[1])
    except (yaml.YAMLError, RecursionError) as error:
        if lenient and isinstance(error, yaml.YAMLError):
            return split(f"---\n{_ENTRY.sub(_quote_if_invalid, match[1])}---{match[2]}")
        mark = getattr(error, "problem_mark", None)
        where = f"line {mark.line + 2}" if mark else "the front matter"
        cause = getattr(error, "problem", str(error).splitlines()[0])
        raise ValueError(f"{where} is not valid YAML ({cause}): fix it, or put the value in quotes") from None
    for key in ("name", "description"):
        if not (isinstance(front, dict) and isinstance(front.get(key), str) and front[key].strip()):
            raise ValueError(f"`{key}` is missing, empty or not text: add it to the front matter")
    body = match[2].strip()
    if not body:
        raise ValueError("it has no body: write the skill's instructions below the front matter")
    return front, body


def _take_our_keys(metadata: Any) -> Record:
    if not isinstance(metadata, dict):
        raise ValueError("`metadata` is not a map: write it as indented `key: value` lines")
    ours = {}
    for key in [key for key in metadata if key.startswith(PREFIX)]:
        name = key.removeprefix(PREFIX)
        value = metadata.pop(key)
        try:
            ours[name] = value if name in TEXTS else json.loads(value)
            if not isinstance(ours[name], _KINDS.get(name, object)):
                raise TypeError
        except (ValueError, TypeError):
            raise ValueError(f"`{key}` does not hold the JSON that an export writes: fix it, or remove it") from None
    return ours


def parse(text: str) -> tuple[Record, int, Record]:
    """The skill in a SKILL.md, its place in its library, and that library's settings. Raises ValueError."""
    front, body = split(text, lenient=True)
    name = front.pop("name").strip()
    shown = {"when_to_apply": front.pop("description").strip(), "principle": body}
    metadata = front.pop("metadata", None) or {}
    ours = _take_our_keys(metadata)
    place = ours.pop("place", sys.maxsize)
    settings = checked_retrieval(ours.pop("library", {}))

    originals = ours.pop("originals", {})
    for key, value in shown.items():
        match originals.get(key):
            case [stamp, original] if stamp == _checksum(value):  # nobody has edited what is shown
                shown[key] = original
    extra = ours.pop("extra", {}) | front
    if metadata:
        unshown = extra.get("metadata")
        extra["metadata"] = unshown | metadata if isinstance(unshown, dict) else metadata
    record = checked_fields({"title": name} | extra | ours | shown)
    return record | {"id": record["id"] or name}, place, settings


def _files_in(path: Path) -> list[Path]:
    """A SKILL.md, or those at any depth of a folder."""
    if not path.is_dir():
        return [path]
    found = files.walk(path, is_skipped=lambda folder: folder.name in _NOT_SKILLS)
    return sorted(file for file in found if file.name.lower() == FILE.lower())


def _origin(file: Path, top: Path, name: str) -> Record:
    """A SKILL.md that lies loose in a folder of another name owns none of the files beside it."""
    folder = file.parent.absolute()
    if top.is_dir() and file.parent != top:
        return {"name": name, "place": file.parent.relative_to(top).as_posix(), "files": str(folder)}
    is_its_own = folder.resolve().name == name
    return {"name": name, "place": unique_names([name])[0], "files": str(folder) if is_its_own else ""}


def read_folder(path: Path) -> Contents:
    """In the order of their export. Skills that people added follow, by folder name. A copy counts once."""
    found: dict[str, tuple[int, Path, Record]] = {}  # by id
    settings: Record = {}
    folders = {}
    for file in _files_in(path):
        text = files.read_text(file)
        try:
            record, place, own_settings = parse(text)
        except ValueError as error:
            raise UserError(f"{file}: {error}") from None
        _, first_file, first = found.setdefault(record["id"], (place, file, record))
        if record != first:
            clash = f"{first_file} has the id {record['id']!r} too, but is another skill"
            raise UserError(f"{file}: {clash}; change one's `{PREFIX}id`, else its name")
        settings |= own_settings
        is_a_bare_export = place < sys.maxsize and len(list(file.parent.iterdir())) == 1
        if first_file == file and not is_a_bare_export:
            folders[record["id"]] = _origin(file, path, split(text, lenient=True)[0]["name"].strip())
    if not found:
        raise UserError(f"{path} has no {FILE} at any depth: name a skills file or an Agent Skills folder")
    return [record for _, _, record in sorted(found.values())], [], settings | ({ORIGINS: folders} if folders else {})


# --- Writing ---


class _Dumper(yaml.SafeDumper):
    """All but plain words go in double quotes, where they take one line and can hold escapes."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        is_plain = re.fullmatch(r"[a-zA-Z]\w*(-\w+)*", text, re.ASCII)
        return self.represent_scalar("tag:yaml.org,2002:str", text, style=None if is_plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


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


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"


def _description(skill: Record, is_the_users: bool) -> str:
    """The specification asks for both what a skill does and when to use it: an agent chooses by this alone."""
    if (is_the_users or skill["id"] == skill["title"]) and skill["when_to_apply"]:  # its author's words
        return _cut(portable(skill["when_to_apply"]), MAX_DESCRIPTION)
    what = " ".join(f"{skill['title']}: {skill['principle']}".split())
    when = skill["when_to_apply"] or (f"In tasks of the type {skill['task_type']}." if skill["task_type"] else "")
    ending = _cut(f" When to use: {' '.join(when.split())}", MAX_DESCRIPTION // 2) if when else ""
    return portable(_cut(what, MAX_DESCRIPTION - len(ending)) + ending)


def _take_metadata(extra: Record) -> Record:
    """The skill's own `metadata` goes back there. It may map only text to text, so the rest stays in `extra`."""
    own = extra.get("metadata")
    if not isinstance(own, dict) or not own:
        return {}
    keys = [key for key in own if key.isprintable() and 0 < len(key) <= MAX_NAME and not key.startswith(PREFIX)]
    shown = {key: own[key] for key in keys if isinstance(own[key], str)}
    extra["metadata"] = {key: value for key, value in own.items() if key not in shown}
    if not extra["metadata"]:
        del extra["metadata"]
    return shown


def render(skill: Record, name: str, place: int, settings: Record, is_the_users: bool = False) -> str:
    """The text of a SKILL.md. Each has its library's `settings`, since people copy single folders."""
    ours = {key: value for key, value in skill.items() if key in SkillFields.model_fields}
    extra = {key: value for key, value in skill.items() if key not in ours}
    shown = {"when_to_apply": _description(skill, is_the_users), "principle": portable(skill["principle"])}
    originals = {}  # where the file shows another text, the original counts for as long as nobody edits what is shown
    for key, text in shown.items():
        original = ours.pop(key)
        if original != text:
            originals[key] = [_checksum(text), original]

    front: Record = {"name": name, "description": shown["when_to_apply"]}
    for key, limit in OPTIONAL.items():
        if isinstance(extra.get(key), str) and 0 < len(extra[key]) <= limit:
            front[key] = extra.pop(key)
    front["metadata"] = _take_metadata(extra)
    ours |= {"extra": extra, "place": place, "originals": originals, "library": settings}
    for key, value in ours.items():
        if value not in (None, {}):
            front["metadata"][PREFIX + key] = value if key in TEXTS else json.dumps(value, ensure_ascii=False)
    lines = yaml.dump(front, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)
    lines = re.sub("-(?=--)", r"\\x2d", lines)  # the reference parser ends the front matter at any three hyphens
    return f"---\n{lines}---\n\n{shown['principle']}\n"


class Origin(BaseModel):
    name: str
    place: str  # of its folder, below the one that was read
    files: str  # the path of that folder


def _checked_origin(record: Any) -> Origin:
    with suppress(ValidationError):
        origin = Origin.model_validate(record)
        place = Path(origin.place)
        if place.parts and not place.is_absolute() and ".." not in place.parts:
            return origin
    raise UserError(f"`{ORIGINS}` holds {record!r:.80}, which is no place of a skill: fix it, or remove it")


def _copy_side_files(source: Path, target: Path, top: Path) -> None:
    """Hidden files stay behind, since they may hold keys. So do the skills inside it, and what links point to."""

    def is_skill(folder: Path) -> bool:
        return folder.is_dir() and any(path.name.lower() == FILE.lower() for path in folder.iterdir())

    def skipped(parent: str, names: list[str]) -> list[str]:
        unwanted = [name for name in names if name.startswith(".") or name.lower() in (FILE.lower(), *_NOT_SKILLS)]
        paths = [Path(parent, name) for name in names]
        return unwanted + [path.name for path in paths if is_skill(path) or path.resolve() == top.resolve()]

    if not is_skill(source):
        ranks.say(f"warning: the skill's folder {source} is gone, so its other files are not exported")
    elif source.resolve() != target.resolve():
        with files.writing(target):
            shutil.copytree(source, target, symlinks=True, ignore=skipped, dirs_exist_ok=True)


def write_folder(skills: list[Record], settings: Record, folder: Path, origins: Record) -> None:
    """A skill with an origin, by its id, keeps that name and folder, and the other files in it."""
    kept = {skill_id: _checked_origin(origin) for skill_id, origin in origins.items()}
    taken = sorted({Path(origin.place).parts[0] for origin in kept.values()})
    new_names = iter(
        unique_names([*taken, *(each["title"] for each in skills if each["id"] not in kept)])[len(taken) :]
    )
    for number, skill in enumerate(skills):
        origin = kept.get(skill["id"])
        name = origin.name if origin else next(new_names)
        target = folder / (origin.place if origin else name)
        if origin and origin.files:
            _copy_side_files(Path(origin.files), target, folder)
        files.write_text(target / FILE, render(skill, name, number, settings, is_the_users=bool(origin)))
