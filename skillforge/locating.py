"""What `--model` can name: a hub's model, a URL, a model folder or a run folder."""

from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.errors import UserError
from skillforge.saved import WORDING, checkpoints, note_in


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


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


def form_of(model: str, env: str) -> dict[str, Any]:
    """The flags that a model was trained with. Its turn limit holds only on its own benchmark."""
    content = note(model)
    form = content.get("form", {})
    if form.get("prompt"):
        form["prompt"] = Path(locate(model), WORDING)
    if content.get("env") != env:
        form.pop("max_turns", None)
    return form
