"""What `--model` can name, and what is saved beside a model's weights: its library and its prompt form."""

from dataclasses import fields
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.errors import UserError
from skillforge.prompt_form import PromptForm

FORMAT = 1
NOTE = "skillforge.json"
LIBRARY = "skills.json"
WORDING = "prompt.txt"
TRAJECTORIES = "sft_trajectories.json"  # marks a SkillFurnace export


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def is_export(folder: Path) -> bool:
    return (folder / TRAJECTORIES).exists()


def checkpoints(run: Path) -> list[Path]:
    """Oldest first. One that is being written has a hidden name."""
    return sorted(run.glob("checkpoints/step-[0-9]*"))


def locate(model: str) -> str:
    """A run folder stands for its best model, else its final one, else its last checkpoint."""
    folder = Path(model).expanduser()
    if is_url(model) or not (folder.exists() or model.startswith((".", "/", "~"))):
        return model
    for place in (folder / "best", folder / "final", *checkpoints(folder)[-1:], folder):
        config = place / "config.json"
        if (place / "adapter_config.json").exists() or (config.exists() and "model_type" in files.read_json(config)):
            return str(place.resolve())
    raise UserError(f"there is no model in {model}: give a hub name, a model folder or a training run's folder")


def adapter(model: str) -> dict[str, Any]:
    """The LoRA settings of a model, or nothing if it is a full one."""
    config = Path(locate(model), "adapter_config.json")
    return files.read_json(config) if config.exists() else {}


def note(model: str) -> dict[str, Any]:
    return note_in(Path(locate(model)))


def note_in(folder: Path) -> dict[str, Any]:
    path = folder / NOTE
    content = files.read_json(path) if path.exists() else {}
    if content.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} has format {content['format']} and this version reads {FORMAT}: update SkillForge")
    return content


def form_of(model: str, env: str) -> dict[str, Any]:
    """The flags that a model was trained with. Its turn limit holds only on its own benchmark."""
    content = note(model)
    form = content.get("form", {})
    if form.get("prompt"):
        form["prompt"] = Path(locate(model), WORDING)
    if content.get("env") != env:
        form.pop("max_turns", None)
    return form


def write_note(folder: Path, flags: Any, **facts: Any) -> None:
    form = {field.name: getattr(flags, field.name) for field in fields(PromptForm)}
    form["load_in_4bit"] = flags.load_in_4bit
    if flags.prompt:
        files.write_text(folder / WORDING, files.read_text(flags.prompt))
        form["prompt"] = WORDING
    files.write_json(folder / NOTE, {"format": FORMAT, "env": flags.env, "form": form, **facts})
