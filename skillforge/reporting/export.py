"""`forge.py export`: a library as Agent Skills, or a run as the SkillFurnace data set."""

import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import tyro
from tabulate import tabulate

from skillforge import files, saved
from skillforge.chat import connect_teacher
from skillforge.config import REMEMBERED, ModelFlags, PromptForm, TeacherFlags, settle
from skillforge.episodes import Episode, UserError
from skillforge.masking import without_secrets
from skillforge.prompts import Tokens
from skillforge.reporting import furnace
from skillforge.skills import Library
from skillforge.stages import Stage, latest_library, pre_retirement_episodes, retirement_filter, stages_in, with_library

Record = dict[str, Any]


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
    """The trajectories that SFT keeps and their prompt form. The library and the texts that it needs go into `out`."""
    library = Library.load(source / saved.LIBRARY)
    library.save(out / saved.LIBRARY)
    stage = Stage.at(source)  # None if it is itself an export
    played = stage.flags if stage else furnace.played_with(source)
    form = {name: played.get(name, getattr(PromptForm, name)) for name in REMEMBERED}
    form["tools"] = (files.read_json(source / "summary.json") if stage else played).get("tools", [])
    for flag, name in (("prompt", saved.WORDING), ("system_prompt", saved.SYSTEM_PROMPT)):
        if form[flag]:
            kept = source / name if (source / name).exists() else Path(form[flag])  # older runs kept no copy
            files.write_text(out / name, files.read_text(kept))
            form[flag] = name
    if not stage:
        return furnace.read_trajectories(source), form

    wins = retirement_filter(pre_retirement_episodes(source), library)
    tokens = Tokens(str(stage.place_of("model") or played["model"]), form["think"])
    if files.read_json(source / "summary.json").get("vocabulary") != tokens.fingerprint():
        raise UserError(f"{played['model']} no longer has the tokenizer that {source} was played with: restore it")
    templates = furnace.as_played(tokens, out, form)
    return [furnace.trajectory(episode, *templates) for episode in wins], form


def training_episodes(stage: Stage, source: Path | None) -> list[Episode]:
    """The ones that the run kept a record of. No evaluation is read: held-out episodes never reach a teacher."""
    before = pre_retirement_episodes(source) if source and Stage.at(source) else []
    samples = stage.log("samples.jsonl")
    for record in samples:
        record.pop("step", None)
    return before + [Episode.from_json(record) for record in samples]


@dataclass(kw_only=True)
class Export(TeacherFlags, ModelFlags):
    """Write a library as Agent Skills folders, or a run as the SkillFurnace data set."""

    source: tyro.conf.Positional[Path]
    """A recipe's or a stage's folder. For agent-skills, also a skills file or a model folder."""
    to: Literal["agent-skills", "furnace"]
    """agent-skills: a SKILL.md for each live skill. furnace: trajectories, snapshots and retirements."""
    out: Path
    """A new or empty folder to write to."""
    examples: bool = False
    """For agent-skills: also write the examples that skills carry. They are your training tasks, with their answers."""
    teacher: str = "none"
    """Who labels the retired skills of a furnace: none, a local model, or an OpenAI-compatible URL."""


def label_retirements(retirements: list[Record], stage: Stage, source: Path | None, flags: Export) -> list[Record]:
    skills = {skill.id: skill for skill in stage.snapshots[max(stage.snapshots)].skills}
    environment = Path(stage.flags["env"]).stem
    episodes = training_episodes(stage, source)
    cases = [furnace.case_against(skills[event["skill_id"]], environment, episodes) for event in retirements]
    return furnace.label(retirements, cases, connect_teacher(flags, model_flags=flags))


def _describe_figures(figures: Record, replies: dict[str, Counter[str]]) -> list[str]:
    rows = [(name.replace("_", " "), "-" if value is None else round(value, 2)) for name, value in figures.items()]
    lines = [tabulate(rows, tablefmt="plain", disable_numparse=True)]
    for question, outcomes in replies.items():
        if outcomes:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
            lines.append(f"model-labelled {question}: {counts}")
    return lines


def export_furnace(flags: Export, out: Path) -> list[str]:
    stage = with_library(stages_in(flags.source))
    if not stage:
        raise UserError(
            f"{flags.source} holds no history of a library: give the --out of a recipe, pre-retire, GRPO or evolve"
        )
    source = cold_start(stage)
    trajectories, form = write_cold_start(source, out) if source else ([], None)
    rows = furnace.snapshot_rows(stage.snapshots, stage.min_uses)
    retirements = furnace.retirement_events(stage.snapshots, stage.min_uses)
    broken = furnace.broken_rules(trajectories, rows, retirements, list(stage.snapshots))
    if broken:
        raise UserError(
            f"{stage.folder} breaks SkillFurnace's integrity rules ({'; '.join(broken[:3])}): check that its "
            "libraries/ is whole, and that it began with the library of its cold start"
        )
    labelling = flags.teacher not in ("none", "policy")  # an export has no policy
    exchanges = label_retirements(retirements, stage, source, flags) if labelling and retirements else []
    replies: dict[str, Counter[str]] = {question: Counter() for question in furnace.QUESTIONS}
    for exchange in exchanges:
        replies[exchange["asked_for"]][exchange["outcome"]] += 1

    gaps = {
        "no SFT episodes: no pre-retirement folder was found behind this run's model": not source,
        "no SFT episodes: pre-retirement had no win without a retired skill": source and not trajectories,
        "no history: there is only snapshot 0": len(stage.snapshots) == 1,
        "no retirement events: no skill was retired": not retirements,
        "no labels: give --teacher to have the retired skills labelled": retirements and not labelling,
    }
    lacks = [gap for gap, holds in gaps.items() if holds]
    counts = {"trajectories": len(trajectories), "snapshots": len(stage.snapshots), "snapshot_rows": len(rows)}
    figures = counts | furnace.summarise(retirements)
    about = {"format": saved.FORMAT, "env": stage.flags["env"], "form": form, "lacks": lacks}
    labelled_by = without_secrets({"teacher": flags.teacher, "teacher_model": flags.teacher_model, "replies": replies})
    files.write_json(out / saved.TRAJECTORIES, trajectories)
    files.write_json(out / furnace.SNAPSHOTS, rows)
    files.write_json(out / furnace.RETIREMENTS, retirements)
    files.write_json(out / "summary.json", about | figures | labelled_by)
    if exchanges:
        files.write_jsonl(out / "teacher.jsonl", exchanges)
    return [*_describe_figures(figures, replies), *lacks, f"the integrity rules hold: {flags.out}"]


def export_agent_skills(flags: Export, out: Path) -> list[str]:
    library = latest_library(flags.source)
    if not library.live():
        raise UserError(f"{flags.source} has no live skill to export: name another library")
    library.export(out, flags.examples)
    lines = [f"wrote {len(library.live())} live skills: {flags.out}"]
    count = sum(len(skill.examples) for skill in library.live())
    if count and flags.examples:
        lines.append(f"They hold {count} examples, which are your training tasks.")
    elif count:
        lines.append(f"Their {count} examples, your training tasks, are left out. To retrieve by them, add --examples")
    return lines


def run_export(flags: Export) -> None:
    settle(flags)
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
