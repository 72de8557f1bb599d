"""Write skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

library/skill_folders.py says how a skill's fields are laid out there, and reads them back.
"""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml
from slugify import slugify

from skillforge import files
from skillforge.library.skill import Skill
from skillforge.library.skill_fields import TEXTS, Record
from skillforge.library.skill_folders import FILE, PREFIX, checksum, portable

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
