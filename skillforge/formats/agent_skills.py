"""Write skills in the Agent Skills format (agentskills.io/specification): one folder a skill, with a SKILL.md in it.

library/skill_folders.py says how a skill's fields are laid out there, and reads them back.
"""

import json
import math
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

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


def unique_names(titles: Iterable[str]) -> list[str]:
    names: dict[str, None] = {}  # a set that keeps its order
    for title in titles:
        slug = slugify(title) or "skill"
        name = slug[:MAX_NAME].rstrip("-")
        number = 1
        while name in names:
            number += 1
            ending = f"-{number}"
            name = slug[: MAX_NAME - len(ending)].rstrip("-") + ending
        names[name] = None
    return list(names)


def quoted(value: str) -> str:
    """One line of YAML. The reference parser ends the front matter at any three hyphens, so those are escaped."""
    line = yaml.safe_dump(value, default_style='"', allow_unicode=True, width=math.inf).rstrip("\n")
    return re.sub("-(?=--)", r"\\x2d", line)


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

    front = {"name": name, "description": description}
    for key in OPTIONAL:
        value = skill.extra.get(key)
        if isinstance(value, str) and 0 < len(value) <= MAX_COMPATIBILITY:
            front[key] = fields["extra"].pop(key)
    lines = [f"{key}: {quoted(text)}" for key, text in front.items()]
    lines.append("metadata:")
    for key, value in fields.items():
        if value not in (None, {}):
            text = value if key in TEXTS else json.dumps(value, ensure_ascii=False)
            lines.append(f"  {PREFIX}{key}: {quoted(text)}")
    return "\n".join(["---", *lines, "---", "", shown["principle"], ""])


def write_folder(skills: list[Skill], folder: Path) -> None:
    names = unique_names(skill.title for skill in skills)
    for place, (skill, name) in enumerate(zip(skills, names, strict=True)):
        files.write_text(folder / name / FILE, render(skill, name, place))
