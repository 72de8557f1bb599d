"""The report's pictures: what each one shows of a run. figures.py draws them."""

import base64
from dataclasses import dataclass
from itertools import cycle
from typing import NamedTuple

from skillforge.reporting import figures
from skillforge.reporting.reading import Record, Run, points
from skillforge.skills import Skill
from skillforge.stages import Stage
from skillforge.text import shorten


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
        Chart("cut_replies", "Replies cut off", share=True),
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
SKILLS_DRAWN = 12  # in a figure: the highest and the lowest. The table has them all


@dataclass
class Picture:
    name: str
    title: str
    png: bytes
    main: bool = True

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def lines_of(runs: list[Run], key: str, supervised: bool) -> list[figures.Line]:
    """One line a stage. SFT is drawn apart: its steps and its loss are of another kind."""
    lines = []
    for run in runs:
        stages = [stage for stage in run.stages if (stage.command == "TrainSft") == supervised and points(stage, key)]
        for stage, own_colour in zip(stages, cycle(figures.PALETTE)):
            if len(runs) > 1:
                lines.append(figures.Line(run.variant, run.colour, points(stage, key)))
            else:
                lines.append(figures.Line(stage.folder.name, own_colour, points(stage, key)))
    return lines


def draw_curves(runs: list[Run], charts: list[Chart], supervised: bool = False) -> list[Picture]:
    pictures = []
    for chart in charts:
        lines = lines_of(runs, chart.key, supervised)
        if lines:
            png = figures.curves(chart.title, lines, chart.share)
            pictures.append(Picture(chart.key, chart.title, png, chart.main))
    return pictures


def _draw_estimates(
    name: str, title: str, rows: list[figures.Estimate], baseline: float | None = None
) -> list[Picture]:
    return [Picture(name, title, figures.estimates(title, rows, baseline))] if rows else []


def _draw_layers(name: str, title: str, steps: list[int], layers: dict[str, list[float]]) -> list[Picture]:
    return [Picture(name, title, figures.stacked(title, steps, layers))] if layers else []


def draw_held_out(results: list[Record]) -> list[Picture]:
    rows = []
    for result in results:
        label = shorten(result["name"], 30)
        rows.append(figures.Estimate(label, result["run"].colour, result["success"], *result["interval"]))
    return _draw_estimates("held-out", "Held-out success, with 95% intervals", rows)


def draw_states(stage: Stage) -> list[Picture]:
    if len(stage.snapshots) < 2:
        return []
    layers = {}
    for state in ("stable", "active", "trial", "contender", "retired"):
        layers[state] = [float(len(library.in_state(state))) for library in stage.snapshots.values()]
    if not any(layers["contender"]):
        del layers["contender"]
    return _draw_layers("states", "Skills by state", list(stage.snapshots), layers)


def _column(stage: Stage, key: str) -> list:
    return [row.get(key, 0.0) for row in stage.metrics]


def draw_phases(stage: Stage) -> list[Picture]:
    phases = dict.fromkeys(key for row in stage.metrics for key in row if key.endswith("_seconds"))
    layers = {key.removesuffix("_seconds"): _column(stage, key) for key in phases}
    return _draw_layers("phases", "Seconds a step, by phase", _column(stage, "step"), layers)


def draw_mixes(stage: Stage) -> list[Picture]:
    pictures = []
    for prefix, title in MIXES.items():
        keys = dict.fromkeys(key for row in stage.metrics for key in row if key.startswith(prefix) and row[key])
        layers = {key.removeprefix(prefix).replace("_", " "): _column(stage, key) for key in keys}
        pictures += _draw_layers(prefix, title, _column(stage, "step"), layers)
    return pictures


def _draw_ranking(name: str, title: str, rows: list[figures.Estimate], baseline: float | None = None) -> list[Picture]:
    rows = sorted(rows, key=lambda row: -row.value)
    if len(rows) > SKILLS_DRAWN:
        half = SKILLS_DRAWN // 2
        title += f": top and bottom {half}"
        rows = rows[:half] + rows[-half:]
    return _draw_estimates(name, title, rows, baseline)


def draw_skills(skills: list[Skill], min_uses: int) -> list[Picture]:
    fitnesses = []
    lifts = []
    for skill in skills:
        label = " ".join(f"{skill.id} {skill.title}".split())
        if len(label) > 24:
            label = label[:23] + "…"
        if skill.uses >= min_uses:
            fitnesses.append(figures.Estimate(label, figures.COLOURS[skill.state], skill.fitness(1)))
        interval = skill.lift.interval()
        if interval:
            lifts.append(figures.Estimate(label, figures.COLOURS[skill.lift.verdict()], *interval))
    pictures = _draw_ranking("fitness", "Fitness (C/U)", fitnesses)
    return pictures + _draw_ranking("lift", "Lift, with 95% intervals", lifts, baseline=0)
