"""What `--model` can name: a hub's model, a URL, a model folder or a run folder."""

from pathlib import Path
from typing import Any

from skillforge import readers
from skillforge.errors import UserError
from skillforge.saved import LIBRARY, SYSTEM_PROMPT, WORDING, checkpoints, note_in


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


def locate(model: str) -> str:
    """A run folder stands for its best model, else its final one, else its last checkpoint."""
    folder = Path(model).expanduser()
    if is_url(model) or not (folder.exists() or model.startswith((".", "/", "~"))):
        return model
    for place in (folder / "best", folder / "final", *checkpoints(folder)[-1:], folder):
        config = place / "config.json"
        if (place / "adapter_config.json").exists() or (config.exists() and "model_type" in readers.read_json(config)):
            return str(place.resolve())
    raise UserError(f"there is no model in {model}: give a hub name, a model folder or a training run's folder")


def library_in(path: Path) -> Path:
    """A run's folder stands for the library that it hands over, and a recipe's for that of its last such stage."""
    stages = sorted(path.glob("*/config.json"), key=lambda config: config.stat().st_mtime, reverse=True)
    for run in (path, *(config.parent for config in stages)):
        for place in (run / "best", run / "final", run, *checkpoints(run)[-1:]):
            if (place / LIBRARY).is_file():
                return place / LIBRARY
    return path


def adapter(model: str) -> dict[str, Any]:
    """The LoRA settings of a model, or nothing if it is a full one."""
    config = Path(locate(model), "adapter_config.json")
    return readers.read_json(config) if config.exists() else {}


def note(model: str) -> dict[str, Any]:
    return note_in(Path(locate(model)))


def form_of(model: str, env: str) -> dict[str, Any]:
    """The flags that a model was trained with. Its turn limit holds only on its own benchmark."""
    content = note(model)
    form = content.get("form", {})
    if form.get("prompt"):
        form["prompt"] = Path(locate(model), WORDING)
    if form.get("system_prompt"):
        form["system_prompt"] = Path(locate(model), SYSTEM_PROMPT)
    if content.get("env") != env:
        form.pop("max_turns", None)
    return form
