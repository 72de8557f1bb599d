"""What `--model` and `--skills` can name, and what is saved beside a model's weights."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.episodes import UserError

FORMAT = 1
NOTE = "skillforge.json"
LIBRARY = "skills.json"
FORGED = "forged.json"  # of `evolve`, whose LIBRARY is this one only if it did no worse on validation
WORDING = "prompt.txt"
SYSTEM_PROMPT = "system_prompt.txt"
TRAJECTORIES = "sft_trajectories.json"  # marks a SkillFurnace export
PIPELINE = ("Seed", "PreRetire", "TrainSft", "TrainGrpo")  # any other command counts as coming after these


def is_export(folder: Path) -> bool:
    return (folder / TRAJECTORIES).exists()


def checkpoints(run: Path) -> list[Path]:
    """Oldest first. One that is being written has a hidden name."""
    return sorted(run.glob("checkpoints/step-[0-9]*"))


def note_in(folder: Path) -> dict[str, Any]:
    path = folder / NOTE
    content = files.read_json(path) if path.exists() else {}
    if content.get("format", FORMAT) != FORMAT:
        raise UserError(f"{path} has format {content['format']} and this version reads {FORMAT}: update SkillForge")
    return content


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


def config_of(folder: Path) -> dict[str, Any]:
    """The config.json of a run. Nothing if the folder has none, or a model's, or one of the user's own."""
    with suppress(UserError):
        match files.read_json(folder / "config.json"):
            case {"command": str(), "flags": dict()} as config:
                return config
    return {}


def runs_in(recipe: Path) -> list[Path]:
    """The folders of a recipe's stages, in the order of the pipeline. Dates say nothing: a copy changes them."""

    def position(folder: Path) -> int:
        command, flags = configs[folder]["command"], configs[folder]["flags"]
        if flags.get("expert_episodes"):  # a warm-up
            return -2
        if flags.get("ssp"):  # self-play without skills, beside the stage that has them
            return -1
        return PIPELINE.index(command) if command in PIPELINE else len(PIPELINE)

    configs = {path.parent: config_of(path.parent) for path in sorted(recipe.glob("*/config.json"))}
    return sorted((folder for folder, config in configs.items() if config), key=position)


def library_in(path: Path) -> Path:
    """A run's folder stands for the library that it hands over, and a recipe's for that of its last such stage."""
    for run in (path, *reversed(runs_in(path))):
        for place in (run / "best", run / "final", run, *checkpoints(run)[-1:]):
            if (place / LIBRARY).is_file():
                return place / LIBRARY
    return path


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
    if form.get("system_prompt"):
        form["system_prompt"] = Path(locate(model), SYSTEM_PROMPT)
    if content.get("env") != env:
        form.pop("max_turns", None)
    return form
