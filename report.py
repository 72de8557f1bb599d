"""One HTML page about a run, finished or still going, or about several side by side. It needs no network.

    python report.py runs/smithy
    python report.py runs/ratio runs/lift --out runs/compared.html

The main figures are also written beside the page, as PNG files.
"""

from __future__ import annotations

import base64
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
import tyro
from slugify import slugify

from skillforge import figures, files, furnace, saved, scores
from skillforge.errors import UserError
from skillforge.exports import Stage, latest_library, stages_in, with_library
from skillforge.flags import launch
from skillforge.prompts import shorten
from skillforge.runs import MAY_CHANGE
from skillforge.skills import Library, Skill

Record = dict[str, Any]


class Chart(NamedTuple):
    key: str  # in metrics.jsonl. A chart is drawn if any run has logged its key
    title: str
    share: bool = False  # on a scale of percent
    main: bool = False  # also a PNG file


CHARTS = {
    "learning": [
        Chart("success", "Training success", share=True, main=True),
        Chart("valid_success", "Validation success", share=True, main=True),
        Chart("skills", "Live skills"),
        Chart("r_task", "Curator's r_task: success after the first task", share=True, main=True),
        Chart("r_fc", "Curator's r_fc: valid calls", share=True),
        Chart("r_cnt", "Curator's r_cnt: the judge's approval", share=True),
        Chart("r_comp", "Curator's r_comp: compression", share=True),
        Chart("posed_valid", "Valid questions", share=True, main=True),
        Chart("challenger_reward", "Challenger's reward"),
        Chart("turns", "Turns an episode"),
        Chart("flat_groups", "Groups with equal rewards", share=True),
        Chart("malformed", "Malformed replies", share=True),
    ],
    "health": [
        Chart("gap", "Sampler gap (log-probability)", main=True),
        Chart("kl", "KL from the reference"),
        Chart("grad_norm", "Gradient norm"),
    ],
}
MIXES = {  # the metrics that begin with each of these are stacked
    "calls_": "Curator's calls a task",
    "posed_": "What became of the questions",
    "solved_": "Valid questions, by how often they were solved",
}
QUESTIONS_SHOWN = 12
EPISODES_SHOWN = 4  # wins, and as many losses
SKILLS_DRAWN = 12  # in a figure: the highest and the lowest. The table has them all


@dataclass
class Report:
    runs: tyro.conf.Positional[list[Path]]
    """Folders: a recipe's, one stage's, or one that holds several runs, such as an ablation's."""
    out: Path | None = None
    """The page. Default: report.html in the first folder."""


@dataclass
class Picture:
    name: str
    title: str
    png: bytes
    main: bool = True

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


@dataclass
class Run:
    name: str
    stages: list[Stage]
    colour: str = figures.PALETTE[0]

    @property
    def variant(self) -> str:
        """The seeds of one variant are drawn in one colour."""
        return re.sub(r"/seed-\d+(?=/|$)", "", self.name)

    @cached_property
    def main(self) -> Stage:
        """The stage whose skills and episodes are shown."""
        return with_library(self.stages) or ([x for x in self.stages if x.metrics] or self.stages)[-1]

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
    return [run for path in sorted(folder.glob("[!.]*/")) if depth for run in runs_under(path, depth - 1)]


def find_runs(named: list[Path]) -> list[Run]:
    if not named:
        raise UserError("there is no run to report on: name its folder")
    folders: list[Path] = []
    for folder in named:
        if not (found := runs_under(folder.resolve())):
            raise UserError(f"there is no run in {folder}: give the --out of a recipe, a stage or an ablation")
        folders += [path for path in found if path not in folders]
    shared = Path(os.path.commonpath(folders))
    runs = [Run(path.name if path == shared else str(path.relative_to(shared)), stages_in(path)) for path in folders]
    colours = dict(zip(dict.fromkeys(run.variant for run in runs), cycle(figures.PALETTE)))
    return [Run(run.name, run.stages, colours[run.variant]) for run in runs]


def read_if_there(path: Path) -> Record:
    return files.read_json(path) if path.exists() else {}


def evaluations(stage: Stage, name: str) -> dict[str, Record]:
    """By name. evaluate.py makes one, and `forge.py evolve` two."""
    results = read_if_there(stage.folder / "results.json")
    if compared := read_if_there(stage.folder / "comparison.json"):
        return {f"{name} {when}": compared[when] | {"evaluated": compared} for when in ("before", "after")}
    return {name: results} if "interval" in results else {}


def differences(named: list[Path], runs: list[Run]) -> dict[str, scores.Difference]:
    """The paired comparisons that ablate.py and `forge.py evolve` have worked out."""
    found: Record = {}
    for table in (read_if_there(folder / "summary.json") for folder in named if not stages_in(folder)):
        found |= {f"{name} against {next(iter(table))}": row.get("difference") for name, row in table.items()}
    for stage in (stage for run in runs for stage in run.stages):
        compared = read_if_there(stage.folder / "comparison.json")
        found[f"{label_of(stage, runs)}, after against before"] = compared.get("difference")
    return {name: scores.Difference(**difference) for name, difference in found.items() if difference}


def label_of(stage: Stage, runs: list[Run]) -> str:
    run = next(run for run in runs if stage in run.stages)
    if len(runs) == 1:
        return stage.folder.name
    return run.name if len(run.stages) == 1 else f"{run.name}/{stage.folder.name}"


def progress(stage: Stage) -> str:
    done, steps = stage.metrics[-1]["step"] if stage.metrics else 0, stage.flags.get("steps")
    if steps and done < steps:  # also a run that was resumed for longer, or stopped by its budget
        return f"at step {done} of {steps}"
    ends = ("final", "comparison.json") if steps else ("final", "results.json", saved.LIBRARY)
    return "finished" if any((stage.folder / name).exists() for name in ends) else "not finished"


def points(stage: Stage, key: str) -> list[tuple[int, float]]:
    return [(row["step"], row[key]) for row in stage.metrics if isinstance(row.get(key), int | float)]


def latest_success(stage: Stage) -> float | None:
    """Over the last tenth of the steps."""
    values = [value for _, value in points(stage, "success")]
    return fmean(values[-max(1, len(values) // 10) :]) if values else None


def differing_flags(runs: list[Run]) -> list[str]:
    """Among the runs that have the flag."""
    given = defaultdict(set)
    for run in runs:
        for name, value in run.main.flags.items():
            given[name].add(repr(value))
    ignored = MAY_CHANGE - {"steps", "teacher", "teacher_model"}
    return [name for name, values in given.items() if len(values) > 1 and name not in ignored]


def lines_of(runs: list[Run], key: str, supervised: bool) -> list[figures.Line]:
    """One line a stage. SFT is drawn apart: its steps and its loss are of another kind."""
    lines = []
    for run in runs:
        stages = [x for x in run.stages if (x.command == "TrainSft") == supervised and points(x, key)]
        for stage, own_colour in zip(stages, cycle(figures.PALETTE)):
            label, colour = (run.variant, run.colour) if len(runs) > 1 else (stage.folder.name, own_colour)
            lines.append(figures.Line(label, colour, points(stage, key)))
    return lines


def draw_curves(runs: list[Run], charts: list[Chart], supervised: bool = False) -> list[Picture]:
    return [
        Picture(chart.key, chart.title, figures.curves(chart.title, lines, chart.share), chart.main)
        for chart in charts
        if (lines := lines_of(runs, chart.key, supervised))
    ]


def held_out(runs: list[Run]) -> list[Record]:
    def pipeline_order(run: Run) -> list[Stage]:
        """An evaluation comes where the stage that made its model does."""
        names = [stage.folder.name for stage in run.stages]
        return sorted(run.stages, key=lambda x: [*names, (made := Path(x.flags["model"]).name)].index(made))

    return [
        result | {"name": name, "run": run}
        for run in runs
        for stage in pipeline_order(run)
        for name, result in evaluations(stage, label_of(stage, runs)).items()
    ]


def draw_held_out(results: list[Record]) -> list[Picture]:
    rows = [figures.Estimate(shorten(x["name"], 30), x["run"].colour, x["success"], *x["interval"]) for x in results]
    title = "Held-out success, with 95% intervals"
    return [Picture("held-out", title, figures.estimates(title, rows))] if rows else []


def draw_states(stage: Stage) -> list[Picture]:
    if len(stage.snapshots) < 2:
        return []
    states = ("stable", "active", "trial", "retired")
    layers = {state: [float(len(x.in_state(state))) for x in stage.snapshots.values()] for state in states}
    return [Picture("states", "Skills by state", figures.stacked("Skills by state", list(stage.snapshots), layers))]


def draw_phases(stage: Stage) -> list[Picture]:
    phases = dict.fromkeys(key for row in stage.metrics for key in row if key.endswith("_seconds"))
    layers = {key.removesuffix("_seconds"): [row.get(key, 0.0) for row in stage.metrics] for key in phases}
    steps, title = [row["step"] for row in stage.metrics], "Seconds a step, by phase"
    return [Picture("phases", title, figures.stacked(title, steps, layers))] if layers else []


def draw_mixes(stage: Stage) -> list[Picture]:
    pictures, steps = [], [row["step"] for row in stage.metrics]
    for prefix, title in MIXES.items():
        keys = dict.fromkeys(key for row in stage.metrics for key in row if key.startswith(prefix) and row[key])
        layers = {key.removeprefix(prefix).replace("_", " "): [x.get(key, 0) for x in stage.metrics] for key in keys}
        pictures += [Picture(prefix, title, figures.stacked(title, steps, layers))] if layers else []
    return pictures


def draw_skills(skills: list[Skill], min_uses: int) -> list[Picture]:
    def drawn(name: str, title: str, rows: list[figures.Estimate], baseline: float | None = None) -> list[Picture]:
        rows = sorted(rows, key=lambda row: -row.value)
        if len(rows) > SKILLS_DRAWN:
            title += f": top and bottom {SKILLS_DRAWN // 2}"
            rows = rows[: SKILLS_DRAWN // 2] + rows[-SKILLS_DRAWN // 2 :]
        return [Picture(name, title, figures.estimates(title, rows, baseline))] if rows else []

    def label(skill: Skill) -> str:
        text = " ".join(f"{skill.id} {skill.title}".split())
        return text if len(text) <= 24 else text[:23] + "…"

    fitness = [figures.Estimate(label(x), figures.COLOURS[x.state], x.fitness(1)) for x in skills if x.uses >= min_uses]
    lift = [
        figures.Estimate(label(x), figures.COLOURS[x.lift.verdict()], *at) for x in skills if (at := x.lift.interval())
    ]
    return drawn("fitness", "Fitness (C/U)", fitness) + drawn("lift", "Lift, with 95% intervals", lift, baseline=0)


def changes(before: str, after: str) -> list[tuple[str, str]]:
    """The words of both texts, in runs that are `kept`, `removed` or `added`."""
    old, new, runs = before.split(), after.split(), []
    for kind, start, stop, new_start, new_stop in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        runs.append(("kept" if kind == "equal" else "removed", " ".join(old[start:stop])))
        runs.append(("added", "" if kind == "equal" else " ".join(new[new_start:new_stop])))
    return [(kind, text) for kind, text in runs if text]


def sample_episodes(stage: Stage) -> list[Record]:
    """Some wins and some others, spread from the run's first to its last."""
    played = stage.log("samples.jsonl") or stage.log("episodes.jsonl")
    chosen = set()
    for won in (True, False):
        places = [place for place, episode in enumerate(played) if episode["success"] == won]
        chosen |= {places[n * (len(places) - 1) // (EPISODES_SHOWN - 1)] for n in range(EPISODES_SHOWN) if places}
    return [played[place] for place in sorted(chosen)]


def details(run: Run) -> Record:
    """What the page shows of one run's skills, episodes and time."""
    stage, skills, min_uses = run.main, run.library.skills, run.main.min_uses
    history, children, seconds = defaultdict(list), defaultdict(list), Counter[str]()
    for row in furnace.snapshot_rows(stage.snapshots, min_uses):
        if row["uses"] >= min_uses:
            history[row["skill_id"]].append((row["step"], row["fitness"]))
    for skill in skills:
        children[skill.parent].append(skill)
    for row in stage.metrics:
        seconds.update({key.removesuffix("_seconds"): value for key, value in row.items() if key.endswith("_seconds")})
    by_id = {skill.id: skill for skill in skills}
    lifts = {skill.id: interval for skill in skills if (interval := skill.lift.interval())}
    retirements = furnace.retirement_events(stage.snapshots, min_uses) if stage.snapshots else []
    events = furnace.own_events(stage.snapshots) if stage.snapshots else []

    def rank(skill: Skill) -> tuple[bool, bool, float]:
        measure = lifts[skill.id][0] if skill.id in lifts else skill.fitness(min_uses)
        return skill.state == "retired", skill.id not in lifts, -measure

    return {
        "run": run,
        "skills": sorted(skills, key=rank),
        "by_id": by_id,
        "lifts": lifts,
        "widest_lift": max((abs(edge) for interval in lifts.values() for edge in interval), default=1),
        "history": history,
        "last_step": max(stage.snapshots, default=0),
        "roots": [skill for skill in skills if children[skill.id] and skill.parent not in by_id],
        "children": children,
        "born": {event["skill"]: event["step"] for event in events if event["from"] is None},
        "replies": Counter(row["outcome"] for row in stage.log("teacher.jsonl")),
        "retirements": retirements,
        "summary": furnace.summarise(retirements),
        "episodes": sample_episodes(stage),
        "questions": (posed := stage.log("posed.jsonl"))[:: len(posed) // QUESTIONS_SHOWN + 1],
        "mix_pictures": draw_mixes(stage),
        "seconds": seconds,
        "skill_pictures": draw_states(stage) + draw_skills(skills, min_uses),
        "time_pictures": draw_phases(stage),
    }


def render(**content: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("skillforge", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(changes=changes, progress=progress, latest_success=latest_success)
    environment.filters["shorten"] = shorten
    return environment.get_template("report.html").render(content)


def main(flags: Report) -> None:
    runs = find_runs(flags.runs)
    out = flags.out or flags.runs[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not a page: name a file that ends in .html")
    results, sections = held_out(runs), [details(run) for run in runs]
    pictures = {name: draw_curves(runs, charts) for name, charts in CHARTS.items()}
    pictures["health"] += draw_curves(runs, [Chart("loss", "SFT loss")], supervised=True)
    pictures["held_out"] = draw_held_out(results)
    tables = {"differing": differing_flags(runs), "results": results, "differences": differences(flags.runs, runs)}
    files.write_text(out, render(runs=runs, pictures=pictures, sections=sections, **tables))

    main_pictures = {x.name: x for group in pictures.values() for x in group if x.main}
    for number, section in enumerate(sections, 1):
        prefix = f"{number}-{section['run'].name}-" if len(runs) > 1 else ""
        main_pictures |= {prefix + x.name: x for kind in ("skill", "mix", "time") for x in section[f"{kind}_pictures"]}
    for name, picture in main_pictures.items():
        out.with_name(f"{out.stem}-{slugify(name)}.png").write_bytes(picture.png)
    print(f"wrote {out}, and {len(main_pictures)} figures beside it")


if __name__ == "__main__":
    launch({Report: main}, __doc__)
