"""`forge.py export`, and the reading of run folders that it shares with the report. A run may still be going."""

from __future__ import annotations

import os
import shutil
from collections import Counter
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import tyro

from skillforge import agent_skills, files, furnace, saved, teacher
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.prompts import Form
from skillforge.runs import pre_retirement_episodes, retirement_filter
from skillforge.skills import Library
from skillforge.tokens import Tokens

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
        config = files.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
        ours = isinstance(config, dict) and {"command", "flags"} <= set(config)  # a model has a config.json too
        return cls(folder, config["command"], config["flags"]) if ours and config["command"] != "Ablate" else None

    def log(self, name: str) -> list[Record]:
        """Without the last line, if that is still being written."""
        path = self.folder / name
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
        numbered = enumerate((line.decode(errors="replace") for line in lines), 1)
        return [files.parse_json(line, path, number) for number, line in numbered if line.strip()]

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
            if step := saved.note_in(model).get("step"):
                paths.setdefault(step, model / saved.LIBRARY)
        if (self.folder / saved.LIBRARY).exists():
            paths[reached] = self.folder / saved.LIBRARY
        return {step: Library.load(paths[step]) for step in sorted(paths) if step <= reached}

    @property
    def min_uses(self) -> int:
        return max(self.flags.get("min_uses", 5), 1)

    def place_of(self, flag: str) -> Path | None:
        """The folder that a flag named. First as seen from this one: the two may have been moved together."""
        if not (named := self.flags.get(flag)):
            return None
        beside = self.folder.resolve() / os.path.relpath(named, self.flags["out"])
        return next((place for place in (beside.resolve(), Path(named).expanduser()) if place.exists()), None)


def stages_in(folder: Path) -> list[Stage]:
    """A stage's folder, or a recipe's, in the order of the pipeline."""
    if stage := Stage.at(folder):
        return [stage]
    found = [stage for path in sorted(folder.glob("*/config.json")) if (stage := Stage.at(path.parent))]

    def position(stage: Stage) -> int:
        if stage.flags.get("expert_episodes"):
            return -1
        return PIPELINE.index(stage.command) if stage.command in PIPELINE else len(PIPELINE)

    return sorted(found, key=position)


def with_library(stages: list[Stage]) -> Stage | None:
    """The last stage that worked on a library."""
    return next((stage for stage in reversed(stages) if stage.snapshots), None)


def latest_library(path: Path) -> Library:
    """Of a run as far as it has come, or in a model folder, a skills file or an Agent Skills folder."""
    stages = stages_in(path)
    if stage := with_library(stages):
        return stage.snapshots[max(stage.snapshots)]
    folder = Path(saved.locate(str(stages[-1].folder))) if stages else path
    return Library.load(folder / saved.LIBRARY if (folder / saved.LIBRARY).exists() else path)


def cold_start(stage: Stage, seen: frozenset[Path] = frozenset()) -> Path | None:
    """The pre-retirement folder or export behind a stage, by way of its --model and then SFT's --from."""
    if stage.command == "PreRetire":
        return stage.folder
    if stage.flags.get("source"):
        return stage.place_of("source")
    model = stage.place_of("model")
    places = (model, *model.parents[:2]) if model else ()  # RUN, RUN/final or RUN/checkpoints/step-N
    earlier = next(filter(None, map(Stage.at, places)), None)
    return cold_start(earlier, seen | {stage.folder}) if earlier and earlier.folder not in seen else None


def write_cold_start(source: Path, out: Path) -> tuple[list[Record], Record]:
    """The trajectories that SFT keeps and their prompt form. The library and wording that it needs go into `out`."""
    library = Library.load(source / saved.LIBRARY)
    library.save(out / saved.LIBRARY)
    if (source / saved.WORDING).exists():
        files.write_text(out / saved.WORDING, files.read_text(source / saved.WORDING))
    if not (stage := Stage.at(source)):
        return furnace.read_trajectories(source), furnace.played_with(source)
    episodes = pre_retirement_episodes(source)
    tokens = Tokens(str(stage.place_of("model") or stage.flags["model"]), stage.flags["think"])
    if files.read_json(source / "summary.json").get("vocabulary") != tokens.fingerprint():
        raise UserError(f"{stage.flags['model']} no longer has the tokenizer that {source} was played with: restore it")
    form = {field.name: stage.flags.get(field.name, field.default) for field in fields(Form)}
    form["prompt"] = form["prompt"] and saved.WORDING
    return [furnace.trajectory(episode, tokens) for episode in retirement_filter(episodes, library)], form


def training_episodes(stage: Stage, source: Path | None) -> list[Episode]:
    """The ones that the run kept a record of. No evaluation is read: held-out episodes never reach a teacher."""
    before = pre_retirement_episodes(source) if source and Stage.at(source) else []
    samples = [{key: value for key, value in row.items() if key != "step"} for row in stage.log("samples.jsonl")]
    return before + [Episode.from_json(record) for record in samples]


@dataclass(kw_only=True)
class Export(teacher.TeacherFlags):
    """Write a library as Agent Skills folders, or a run as the SkillFurnace data set."""

    source: tyro.conf.Positional[Path]
    """A recipe's or a stage's folder. For agent-skills, also a skills file or a model folder."""
    to: Literal["agent-skills", "furnace"]
    """agent-skills: a SKILL.md for each live skill. furnace: trajectories, snapshots and retirements."""
    out: Path
    """A new or empty folder."""
    teacher: str = "none"
    """Who labels the retired skills of a furnace: none, a local model, or an OpenAI-compatible URL."""


def label_retirements(retirements: list[Record], stage: Stage, source: Path | None, flags: Export) -> list[Record]:
    skills = {skill.id: skill for skill in stage.snapshots[max(stage.snapshots)].skills}
    environment, episodes = Path(stage.flags["env"]).stem, training_episodes(stage, source)
    cases = [furnace.case_against(skills[event["skill_id"]], environment, episodes) for event in retirements]
    exchanges = furnace.label(retirements, cases, teacher.connect(flags), flags)
    if failed := [exchange["cause"] for exchange in exchanges if exchange["outcome"] == "failed"]:
        print(f"warning: the teacher failed {len(failed)} of {len(exchanges)} calls: {failed[0]}")
    return exchanges


def export_furnace(flags: Export, out: Path) -> list[str]:
    if not (stage := with_library(stages_in(flags.source))):
        raise UserError(
            f"{flags.source} holds no history of a library: give the --out of a recipe, pre-retire, GRPO or evolve"
        )
    source = cold_start(stage)
    trajectories, form = write_cold_start(source, out) if source else ([], None)
    rows = furnace.snapshot_rows(stage.snapshots, stage.min_uses)
    retirements = furnace.retirement_events(stage.snapshots, stage.min_uses)
    if broken := furnace.broken_rules(trajectories, rows, retirements, list(stage.snapshots)):
        raise UserError(
            f"{stage.folder} breaks SkillFurnace's integrity rules ({'; '.join(broken[:3])}): check that its "
            "libraries/ is whole, and that it began with the library of its cold start"
        )
    labelling = flags.teacher not in ("none", "policy")  # an export has no policy
    exchanges = label_retirements(retirements, stage, source, flags) if labelling and retirements else []
    gaps = {
        "no SFT episodes: no pre-retirement folder was found behind this run's model": not source,
        "no SFT episodes: pre-retirement had no win without a retired skill": source and not trajectories,
        "no history: there is only snapshot 0": len(stage.snapshots) == 1,
        "no retirement events: no skill was retired": not retirements,
        "no labels: give --teacher to have the retired skills labelled": retirements and not labelling,
    }
    counts = {"trajectories": len(trajectories), "snapshots": len(stage.snapshots), "snapshot_rows": len(rows)}
    figures = counts | furnace.summarise(retirements)
    replies = {key: Counter(x["outcome"] for x in exchanges if x["asked_for"] == key) for key in furnace.QUESTIONS}
    lacks = [gap for gap, holds in gaps.items() if holds]
    about = {"format": saved.FORMAT, "env": stage.flags["env"], "form": form, "lacks": lacks}
    labels = {"teacher": flags.teacher, "teacher_model": flags.teacher_model, "replies": replies}
    files.write_json(out / furnace.TRAJECTORIES, trajectories)
    files.write_json(out / furnace.SNAPSHOTS, rows)
    files.write_json(out / furnace.RETIREMENTS, retirements)
    files.write_json(out / "summary.json", about | figures | labels)
    if exchanges:
        files.write_jsonl(out / "teacher.jsonl", exchanges)
    lines = [f"{name.replace('_', ' '):<28} {'-' if x is None else round(x, 2)}" for name, x in figures.items()]
    for key, outcomes in replies.items() if exchanges else ():
        lines.append(f"model-labelled {key}: {', '.join(f'{n} {outcome}' for outcome, n in outcomes.items())}")
    return [*lines, *lacks, f"the integrity rules hold: {flags.out}"]


def export_agent_skills(flags: Export, out: Path) -> list[str]:
    if not (skills := latest_library(flags.source).live()):
        raise UserError(f"{flags.source} has no live skill to export: name another library")
    agent_skills.write_folder(skills, out)
    return [f"wrote {len(skills)} live skills: {flags.out}"]


def run_export(flags: Export) -> None:
    export = export_furnace if flags.to == "furnace" else export_agent_skills
    out = flags.out.resolve()
    try:
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise UserError(f"--out {flags.out} is not empty, and may hold your edits: name a new folder")
        with files.whole_folder(out) as folder:
            try:
                lines = export(flags, folder)
            except BaseException:
                shutil.rmtree(folder)
                raise
    except OSError as error:
        raise UserError(f"cannot use {error.filename} ({error.strerror}): check the path") from None
    print(*lines, sep="\n")
