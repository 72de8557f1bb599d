"""What is saved beside a model's weights: its library and its prompt form."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from skillforge import files, readers
from skillforge.errors import UserError
from skillforge.prompt_form import PromptForm

FORMAT = 1
NOTE = "skillforge.json"
LIBRARY = "skills.json"
FORGED = "forged.json"  # of `evolve`, whose LIBRARY is this one only if it did no worse on validation
WORDING = "prompt.txt"
SYSTEM_PROMPT = "system_prompt.txt"
TRAJECTORIES = "sft_trajectories.json"  # marks a SkillFurnace export


def is_export(folder: Path) -> bool:
    return (folder / TRAJECTORIES).exists()


def checkpoints(run: Path) -> list[Path]:
    """Oldest first. One that is being written has a hidden name."""
    return sorted(run.glob("checkpoints/step-[0-9]*"))


def note_in(folder: Path) -> dict[str, Any]:
    path = folder / NOTE
    content = readers.read_json(path) if path.exists() else {}
    if content.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} has format {content['format']} and this version reads {FORMAT}: update SkillForge")
    return content


def write_note(folder: Path, flags: Any, **facts: Any) -> None:
    form = {field.name: getattr(flags, field.name) for field in fields(PromptForm)}
    form["load_in_4bit"] = flags.load_in_4bit
    for flag, name in (("prompt", WORDING), ("system_prompt", SYSTEM_PROMPT)):
        if form[flag]:
            files.write_text(folder / name, readers.read_text(form[flag]))
            form[flag] = name
    files.write_json(folder / NOTE, {"format": FORMAT, "env": flags.env, "form": form, **facts})
