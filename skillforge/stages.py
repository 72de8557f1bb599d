"""Reading run folders, for `forge.py show`, the exports and the report. A run may still be going."""

from __future__ import annotations

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from skillforge import locating, readers, saved
from skillforge.library.store import Library

Record = dict[str, Any]
PIPELINE = ("PreRetire", "TrainSft", "TrainGrpo")  # any other command counts as coming after these


@dataclass
class Stage:
    """The folder that one command wrote."""

    folder: Path
    command: str
    flags: Record

    @classmethod
    def at(cls, folder: Path) -> Stage | None:
        config = readers.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        is_ours = isinstance(config, dict) and {"command", "flags"} <= set(config)  # a model has a config.json too
        if not is_ours or config["command"] == "Ablate":
            return None
        return cls(folder, config["command"], config["flags"])

    def log(self, name: str) -> list[Record]:
        """Without the last line, if that is still being written."""
        path = self.folder / name
        if not path.exists():
            return []
        lines = path.read_bytes().decode(errors="replace").split("\n")[:-1]
        return [readers.parse_json(line, path, number) for number, line in enumerate(lines, 1) if line.strip()]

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


def _position(stage: Stage) -> int:
    if stage.flags.get("expert_episodes"):
        return -1
    return PIPELINE.index(stage.command) if stage.command in PIPELINE else len(PIPELINE)


def stages_in(folder: Path) -> list[Stage]:
    """A stage's folder, or a recipe's, in the order of the pipeline."""
    own = Stage.at(folder)
    if own:
        return [own]
    inside = [Stage.at(path.parent) for path in sorted(folder.glob("*/config.json"))]
    return sorted((stage for stage in inside if stage), key=_position)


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
    folder = Path(locating.locate(str(stages[-1].folder))) if stages else path
    return Library.load(folder / saved.LIBRARY if (folder / saved.LIBRARY).exists() else path)
