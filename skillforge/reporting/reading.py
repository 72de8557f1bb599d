"""Finding the runs to report on, and reading their results."""

import os
import re
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, cycle
from pathlib import Path
from statistics import fmean
from typing import Any

from skillforge import files, saved
from skillforge.episodes import UserError
from skillforge.masking import without_secrets
from skillforge.reporting.comparisons import Table, in_words
from skillforge.runs import MAY_CHANGE
from skillforge.skills import Library
from skillforge.stages import Stage, is_complete, latest_library, stages_in, with_library

Record = dict[str, Any]
PALETTE = ("#2563b0", "#d9730d", "#1d8a63", "#b5398c", "#6f54c4", "#8a6a3b", "#2a9fb8", "#c63d34", "#5c6670", "#9a9a1c")


@dataclass
class Run:
    name: str
    stages: list[Stage]
    colour: str = PALETTE[0]
    pooled_as: str = ""  # the name that it shares with runs in other folders

    @property
    def variant(self) -> str:
        """The seeds of one variant are drawn in one colour."""
        return self.pooled_as or re.sub(r"/seed-\d+(?=/|$)", "", self.name)

    @cached_property
    def main(self) -> Stage:
        """The stage whose skills and episodes are shown."""
        trained = [stage for stage in self.stages if stage.metrics]
        return with_library(self.stages) or (trained or self.stages)[-1]

    @cached_property
    def library(self) -> Library:
        """SFT and evaluation change no library: theirs is the one that they were given."""
        if self.main.snapshots:
            return latest_library(self.main.folder)
        evaluated = read_if_there(self.main.folder / "results.json").get("evaluated", {})
        given = evaluated.get("skills") or self.main.folder / "final" / saved.LIBRARY
        return Library.load(given) if Path(given).exists() else Library()


def runs_under(folder: Path, depth: int = 2) -> list[Path]:
    """The folder itself if it is a run. An ablation keeps its runs two levels down, in VARIANT/seed-N."""
    if stages_in(folder):
        return [folder]
    if depth == 0:
        return []
    order = list(read_if_there(folder / "summary.json")) if (folder / "config.json").exists() else []  # baseline first
    inside = sorted(folder.glob("[!.]*/"), key=lambda path: ([*order, path.name].index(path.name), path))
    return [run for path in inside for run in runs_under(path, depth - 1)]


def find_runs(named: list[Path]) -> list[Run]:
    if not named:
        raise UserError("there is no run to report on: name its folder")
    folders: list[Path] = []
    for folder in named:
        found = runs_under(folder.resolve())
        if not found:
            raise UserError(f"there is no run in {folder}: give the --out of a recipe, a stage or an ablation")
        folders += [path for path in found if path not in folders]
    shared = Path(os.path.commonpath(folders))
    if all(re.fullmatch(r"seed-\d+", str(path.relative_to(shared))) for path in folders):
        shared = shared.parent  # so that their names hold their variant's
    runs = [Run(path.name if path == shared else str(path.relative_to(shared)), stages_in(path)) for path in folders]
    return coloured(runs, {})


def coloured(runs: list[Run], pooled_as: dict[Path, str]) -> list[Run]:
    """A colour for each variant. A run whose last evaluation is pooled with others takes that pool's name."""
    runs = [replace(run, pooled_as=pooled_as.get(run.stages[-1].folder, "")) for run in runs]
    colours = dict(zip(dict.fromkeys(run.variant for run in runs), cycle(PALETTE)))
    return [replace(run, colour=colours[run.variant]) for run in runs]


def read_if_there(path: Path) -> Record:
    return files.read_json(path) if path.exists() else {}


def evaluations(stage: Stage, name: str) -> dict[str, Record]:
    """By name. evaluate.py makes one, and `forge.py evolve` two."""
    results = read_if_there(stage.folder / "results.json")
    compared = read_if_there(stage.folder / "comparison.json")
    if compared:
        return {f"{name} {when}": compared[when] | {"evaluated": compared} for when in ("before", "after")}
    if results.get("incomplete"):
        name += " (incomplete)"
    return {name: results} if "interval" in results else {}


def differences(table: Table, runs: list[Run]) -> dict[str, str]:
    """Those of an ablation's table, and those that `forge.py evolve` has worked out."""
    found = {}
    for place, (name, row) in enumerate(table.items()):
        found[f"{name} against {next(iter(table))}" if place else name] = in_words(row)
    for run in runs:
        for stage in run.stages:
            compared = read_if_there(stage.folder / "comparison.json")
            found[f"{label_of(stage, runs)}, after against before"] = in_words(compared)
    return {name: words for name, words in found.items() if words}


def label_of(stage: Stage, runs: list[Run]) -> str:
    run = next(run for run in runs if stage in run.stages)
    if len(runs) == 1:
        return stage.folder.name
    return run.name if len(run.stages) == 1 else f"{run.name}/{stage.folder.name}"


def progress(stage: Stage) -> str:
    done = stage.metrics[-1]["step"] if stage.metrics else 0
    steps = stage.flags.get("steps")
    if steps and done < steps:  # also a run that was resumed for longer, or stopped by its budget
        return f"at step {done} of {steps}"
    ends = ("final", "comparison.json") if steps else ("final", "results.json", saved.LIBRARY)
    return "finished" if any(is_complete(stage.folder / name) for name in ends) else "not finished"


def points(stage: Stage, key: str) -> list[tuple[int, float]]:
    return [(row["step"], row[key]) for row in stage.metrics if isinstance(row.get(key), int | float)]


def episodes_played(stage: Stage) -> dict[int, int]:
    """By the end of each step of training, the teacher's and dropped ones too. Nothing if a step does not say."""
    if not all("n" in row for row in stage.metrics):
        return {}
    played = accumulate(row["n"] + row.get("errors", 0) + row.get("teacher_episodes", 0) for row in stage.metrics)
    return dict(zip((row["step"] for row in stage.metrics), played, strict=True))


def latest_success(stage: Stage) -> float | None:
    """Over the last tenth of the steps."""
    values = [value for _, value in points(stage, "success")]
    return fmean(values[-max(1, len(values) // 10) :]) if values else None


def differing_flags(runs: list[Run]) -> list[str]:
    """Among the runs that have the flag."""
    given = defaultdict(set)
    for run in runs:
        for name, value in without_secrets(run.main.flags).items():
            given[name].add(repr(value))
    ignored = MAY_CHANGE - {"steps", "teacher", "teacher_model"}
    return [name for name, values in given.items() if len(values) > 1 and name not in ignored]


def _in_pipeline_order(stages: list[Stage]) -> list[Stage]:
    """An evaluation comes where the stage that made its model does."""
    names = [stage.folder.name for stage in stages]

    def position(stage: Stage) -> int:
        model = Path(stage.flags["model"]).name
        return names.index(model) if model in names else len(names)

    return sorted(stages, key=position)


def evaluation_stages(runs: list[Run]) -> list[tuple[str, Stage]]:
    """Each with its name."""
    stages = [stage for run in runs for stage in _in_pipeline_order(run.stages)]
    return [(label_of(stage, runs), stage) for stage in stages if stage.command == "Evaluate"]


def held_out(runs: list[Run]) -> list[Record]:
    results = []
    for run in runs:
        for stage in _in_pipeline_order(run.stages):
            for name, result in evaluations(stage, label_of(stage, runs)).items():
                results.append(result | {"name": name, "run": run})
    return results
