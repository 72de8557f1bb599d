"""Reading run folders, for later stages, `forge.py show`, the exports and the report. A run may still be going."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from skillforge import files, saved
from skillforge.episodes import Episode, UserError
from skillforge.skills import Library, describe_library
from skillforge.stats import Difference

Record = dict[str, Any]


@dataclass
class Stage:
    """The folder that one command wrote."""

    folder: Path
    command: str
    flags: Record

    @classmethod
    def at(cls, folder: Path) -> Stage | None:
        config = saved.config_of(folder)
        if not config or config["command"] == "Ablate":
            return None
        return cls(folder, config["command"], config["flags"])

    def log(self, name: str) -> list[Record]:
        """Without the last line, if that is still being written."""
        path = self.folder / name
        if not path.exists():
            return []
        lines = path.read_bytes().decode(errors="replace").split("\n")[:-1]
        return [files.parse_json(line, path, number) for number, line in enumerate(lines, 1) if line.strip()]

    @cached_property
    def metrics(self) -> list[Record]:
        return self.log("metrics.jsonl")

    @cached_property
    def snapshots(self) -> dict[int, Library]:
        """The library by step, oldest first. SFT changes no library, and pre-retirement's result is step 0."""
        if self.command == "TrainSft":
            return {}
        reached = self.metrics[-1]["step"] if self.metrics else 0  # a killed run may have left later files
        paths = {int(path.stem.removeprefix("step-")): path for path in self.folder.glob("libraries/step-*.json")}
        for model in (*saved.checkpoints(self.folder), self.folder / "final"):
            step = saved.note_in(model).get("step")
            if step:
                paths.setdefault(step, model / saved.LIBRARY)
        for name in (saved.LIBRARY, saved.FORGED):
            if (self.folder / name).exists():
                paths[reached] = self.folder / name
        return {step: Library.load(paths[step]) for step in sorted(paths) if step <= reached}

    @property
    def min_uses(self) -> int:
        return max(self.flags.get("min_uses", 5), 1)

    def place_of(self, flag: str) -> Path | None:
        """The folder that a flag named. First as seen from this one: the two may have been moved together."""
        named = self.flags.get(flag)
        if not named:
            return None
        beside = self.folder.resolve() / os.path.relpath(named, self.flags["out"])
        for place in (beside.resolve(), Path(named).expanduser()):
            if place.exists():
                return place
        return None


def stages_in(folder: Path) -> list[Stage]:
    """A stage's folder, or a recipe's, in the order of the pipeline."""
    own = Stage.at(folder)
    if own:
        return [own]
    return [stage for stage in map(Stage.at, saved.runs_in(folder)) if stage]


def with_library(stages: list[Stage]) -> Stage | None:
    """The last stage that worked on a library."""
    return next((stage for stage in reversed(stages) if stage.snapshots), None)


def latest_library(path: Path) -> Library:
    """Of a run as far as it has come, or in a model folder, a skills file or an Agent Skills folder."""
    stages = stages_in(path)
    stage = with_library(stages)
    if stage and stage.command == "Evolve" and (stage.folder / "comparison.json").exists():
        return Library.load(stage.folder / saved.LIBRARY)  # the one that it handed back
    if stage:
        return stage.snapshots[max(stage.snapshots)]
    folder = Path(saved.locate(str(stages[-1].folder))) if stages else path
    return Library.load(folder / saved.LIBRARY if (folder / saved.LIBRARY).exists() else path)


# --- Whether a run has finished, and its result in a few lines ---


_METRICS = ("success", "reward", "loss", "valid_success", "skills")


def _content(last: Path) -> dict[str, Any]:
    return files.read_json(last) if last.suffix == ".json" and last.name != saved.LIBRARY else {}


def is_complete(last: Path, steps: int = 0) -> bool:
    """`last` is what the command writes last. It may say that it lacks episodes, or came after fewer steps."""
    if not last.exists():
        return False
    content = _content(last)
    return not content.get("incomplete") and content.get("steps", steps) >= steps


def describe_result(last: Path) -> list[str]:
    folder = last.parent
    lines = []
    if last.is_dir():  # a trained model
        rows = list(files.read_jsonl(folder / "metrics.jsonl")) if (folder / "metrics.jsonl").exists() else []
        for row in rows[-1:]:
            metrics = [f"{name} {row[name]:.3g}" for name in _METRICS if name in row]
            lines.append("  ".join([f"step {row['step']}", *metrics]))
        return [*lines, f"The model is {saved.locate(str(folder))}"]
    if (folder / saved.LIBRARY).exists():
        lines += describe_library(Library.load(folder / saved.LIBRARY))
    content = _content(last)
    for name, figures in ({"": content} | content).items():
        if isinstance(figures, dict) and {"n", "success"} <= set(figures):
            score = f", score {figures['score']:.3f}" if content.get("reward") == "score" else ""
            lines.append(f"{name} won {figures['success']:.1%} of {figures['n']} episodes{score}".lstrip())
    if "difference" in content:
        lines.append(f"Paired difference: {Difference(**content['difference'])}")
    return lines


# --- The episodes of a pre-retirement ---


def pre_retirement_flags(folder: Path) -> dict[str, Any]:
    config = files.read_json(folder / "config.json") if (folder / "summary.json").exists() else {}
    if config.get("command") != "PreRetire":
        raise UserError(f"{folder} is not a finished pre-retirement: give the --out of `forge.py pre-retire`")
    return config["flags"]


def read_episodes(path: Path) -> list[Episode]:
    return [Episode.from_json(record) for record in files.read_jsonl(path)]


def pre_retirement_episodes(folder: Path) -> list[Episode]:
    pre_retirement_flags(folder)  # no other folder will do: the episodes of an evaluation must never teach
    return read_episodes(folder / "episodes.jsonl")


def retirement_filter(episodes: list[Episode], library: Library) -> list[Episode]:
    """The wins that owe nothing to a retired skill."""
    retired = {skill.id for skill in library.in_state("retired")}
    wins = [episode for episode in episodes if episode.success and episode.rows]
    return [episode for episode in wins if retired.isdisjoint(episode.skill_ids)]
