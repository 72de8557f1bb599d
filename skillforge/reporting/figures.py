"""The report's pictures. The first half draws plain numbers as a figure, and the second picks them out of a run."""

import base64
import io
import math
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from skillforge.reporting.comparisons import Table
from skillforge.reporting.reading import PALETTE, Record, Run, episodes_played, points, read_if_there
from skillforge.skills import Skill
from skillforge.stages import Stage
from skillforge.text import shorten

COLOURS = {"stable": "#1d8a63", "active": "#2563b0", "trial": "#e2a93b", "retired": "#c3c8ce"}
COLOURS |= {"contender": "#b5398c", "helps": "#1d8a63", "harms": "#c63d34", "not enough evidence": "#7b858f"}
STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a dollar sign
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa3ac",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef1",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "pdf.fonttype": 42,  # TrueType: publishers refuse the default, Type 3
}
WIDTH = 4.4  # inches
HEIGHT = 2.9
SMOOTH_FROM = 30  # points
DASHES = ("-", "--", "-.", ":", (0, (7, 1.5)))  # for a print in grey, and for curves that lie on each other


@dataclass
class Line:
    label: str  # lines with one label are the seeds of one variant
    colour: str
    points: list[tuple[int, float]]
    places: dict[int, int] | None = None  # of each step on the x axis, if that counts episodes


@dataclass
class Estimate:
    label: str
    colour: str
    value: float
    low: float = math.nan
    high: float = math.nan


def canvas(title: str, height: float = HEIGHT) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(WIDTH, height), layout="constrained")
    figure.suptitle(title, x=0.015, ha="left", weight="bold", size=10.5)
    return figure, figure.subplots()


@mpl.rc_context(STYLE)
def _save(figure: Figure, target: io.BytesIO | Path) -> None:
    with warnings.catch_warnings():
        # A letter that the font lacks is a box here, and whole in the tables.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(target, dpi=170)


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    _save(figure, buffer)
    return buffer.getvalue()


@mpl.rc_context(STYLE)
def save_for_paper(figure: Figure, folder: Path, name: str) -> None:
    """As PDF and SVG. A paper has captions, so the title moves to the axis that has no label."""
    axes = figure.axes[0]
    if len(figure.axes) == 1 and axes.get_xlabel():
        axes.set_ylabel(textwrap.fill(figure.get_suptitle().removesuffix(", by episodes"), 36))
    elif len(figure.axes) == 1:
        axes.set_xlabel(figure.get_suptitle())
    figure.suptitle("").set_visible(False)
    folder.mkdir(exist_ok=True)
    for kind in ("pdf", "svg"):
        _save(figure, folder / f"{name}.{kind}")


def as_percent(value: float, _: float) -> str:
    return f"{round(100 * value, 4) + 0:g}%"


def over_steps(axes: Axes, label: str = "Step") -> None:
    axes.set_xlabel(label)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def smoothed(values: Sequence[float]) -> list[float]:
    """The mean over a window of about a tenth of the run, centred on each point."""
    reach = len(values) // 20
    return [fmean(values[max(0, place - reach) : place + reach + 1]) for place in range(len(values))]


def _draw_seeds(axes: Axes, seeds: list[Line], dashes: Any) -> Line2D:
    """Their mean and its band, over the steps that all of them have. A seed that is ahead goes on alone, faintly."""
    colour = seeds[0].colour
    xs = []
    ys = []
    for line in seeds:
        steps, values = zip(*line.points, strict=True)
        is_noisy = len(values) >= SMOOTH_FROM and not all(isinstance(value, int) for value in values)  # not a count
        xs.append({step: line.places[step] if line.places else step for step in steps})
        ys.append(dict(zip(steps, smoothed(values) if is_noisy else values, strict=True)))
        if is_noisy and len(seeds) == 1:
            axes.plot(list(xs[0].values()), values, color=colour, alpha=0.25, linewidth=0.8)

    shared = [step for step in xs[0] if all(step in own for own in xs)]
    x, y = (np.array([[own[step] for step in shared] for own in part], float) for part in (xs, ys))  # [seeds, steps]
    style: Any = {"color": colour, "linestyle": dashes, "marker": "o" if len(shared) < SMOOTH_FROM else ""}
    (mean,) = axes.plot(x.mean(0), y.mean(0), linewidth=1.6, markersize=3, **style)
    if len(seeds) > 1:
        spread = y.std(0, ddof=1)
        floor = 0 if (y >= 0).all() else None  # a rate or a count has no band below zero
        low, high = (y.mean(0) - spread).clip(floor, math.inf), y.mean(0) + spread
        axes.fill_between(x.mean(0), low, high, color=colour, alpha=0.12, linewidth=0)
    for own_x, own_y in zip(xs, ys, strict=True):
        if len(own_x) > len(shared):
            axes.plot(list(own_x.values()), list(own_y.values()), color=colour, alpha=0.4, linewidth=0.7)
    return mean


@mpl.rc_context(STYLE)
def curves(title: str, lines: list[Line], share: bool = False) -> Figure:
    variants = defaultdict(list)
    for line in lines:
        variants[line.label].append(line)
    counts = sorted({len(seeds) for seeds in variants.values()})
    band = f"Mean ± s.d. over {' or '.join(map(str, counts))} seeds" if counts[-1] > 1 else ""
    columns = 3 if max(map(len, variants)) <= 14 else 2
    has_legend = len(variants) > 1 or bool(band)
    legend_rows = math.ceil(len(variants) / columns) + bool(band) if has_legend else 0

    figure, axes = canvas(title, HEIGHT + 0.18 * legend_rows)
    means = [_draw_seeds(axes, seeds, dashes) for seeds, dashes in zip(variants.values(), cycle(DASHES))]
    over_steps(axes, "Episodes played" if lines[0].places else "Step")
    if share:
        low, high = axes.get_ylim()
        margin = 0.02 * (high - low)
        axes.set_ylim(max(low, -margin), min(high, 1 + margin))
        axes.yaxis.set_major_formatter(as_percent)
    if has_legend:
        figure.legend(means, variants, loc="outside lower center", ncols=columns, title=band, handlelength=2.8)
    return figure


@mpl.rc_context(STYLE)
def stacked(title: str, steps: list[int], layers: dict[str, list[float]]) -> Figure:
    """Each value holds from its step to the next."""
    figure, axes = canvas(title)
    colours = [COLOURS.get(name, PALETTE[place % len(PALETTE)]) for place, name in enumerate(layers)]
    heights = [[*values, values[-1]] for values in layers.values()]
    end = steps[-1] + max(1, (steps[-1] - steps[0]) / 40)  # or the last value would have no width
    axes.stackplot([*steps, end], heights, labels=list(layers), colors=colours, step="post", linewidth=0)
    axes.margins(x=0)
    axes.yaxis.set_major_locator(MaxNLocator(6, integer=axes.get_ylim()[1] > 3, steps=[1, 2, 5, 10]))
    over_steps(axes)
    figure.legend(loc="outside lower center", ncols=4, columnspacing=1, handlelength=1, handletextpad=0.4)
    return figure


@mpl.rc_context(STYLE)
def estimates(title: str, rows: list[Estimate], baseline: float | None = None) -> Figure:
    """A dot and its interval a row, on a scale of percent."""
    figure, axes = canvas(title, 1.0 + 0.19 * max(len(rows), 4))
    places = range(len(rows))
    colours = [row.colour for row in rows]
    axes.hlines(places, [row.low for row in rows], [row.high for row in rows], colours, linewidth=1.6)
    axes.scatter([row.value for row in rows], places, 18, colours, zorder=3)
    if baseline is not None:
        axes.axvline(baseline, color="#5c6670", linewidth=0.8)
    axes.set_yticks(places, [row.label for row in rows], size=8)
    axes.set_ylim(len(rows) - 0.4, -0.6)
    axes.xaxis.set_major_formatter(as_percent)
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    return figure


@mpl.rc_context(STYLE)
def summary(title: str, table: Table, colours: list[str]) -> Figure:
    """Each variant's mean among its seeds, and beside it its difference from the first. Its notes stay with it."""
    is_graded = all("score" in row for row in table.values())
    reward, scale = ("score", 1) if is_graded else ("success", 100)
    labels = []
    notes: list[str] = []
    for name, row in table.items():
        labels.append(f"{name} ({len(notes) + 1})" if row["notes"] else name)
        if row["notes"]:
            notes.append(textwrap.fill(f"({len(notes) + 1}) {'; '.join(row['notes'])}", 115))
    footnotes = "\n".join(notes)

    height = 1.15 + 0.27 * len(table) + 0.14 * len(footnotes.splitlines())
    figure = Figure(figsize=(1.5 * WIDTH, height), layout="constrained")
    figure.suptitle(title, x=0.01, ha="left", weight="bold", size=10.5)
    left, right = figure.subplots(1, 2, sharey=True, gridspec_kw={"wspace": 0.06})
    for place, (row, colour) in enumerate(zip(table.values(), colours, strict=True)):
        seeds = [scale * value for value in row["score_per_seed" if is_graded else "per_seed"]]
        heights = [place + 0.6 * ((number + 0.5) / len(seeds) - 0.5) for number in range(len(seeds))]  # ties show
        left.plot(seeds, heights, "|", color=colour, markersize=4, alpha=0.7)
        left.plot(fmean(seeds), place, "o", color=colour, markersize=5)
        if row.get("difference", {}).get("reward") == reward:
            mean, low, high = (scale * row["difference"][key] for key in ("mean", "low", "high"))
            right.errorbar(mean, place, xerr=[[mean - low], [high - mean]], fmt="o", color=colour, ms=5, capsize=3)
    right.axvline(0, color="#5c6670", linewidth=0.8, zorder=1)
    right.tick_params(left=False)
    left.set_yticks(range(len(table)), labels)
    left.set_ylim(len(table) - 0.4, -0.6)
    left.set_xlabel(f"Held-out {'score' if is_graded else 'success (%)'}\nmean, and each seed")
    unit = "" if is_graded else " (points)"
    right.set_xlabel(f"Difference from {shorten(next(iter(table)), 24)}{unit}\nwith its paired 95% interval")
    if notes:
        figure.supxlabel(footnotes, x=0.01, ha="left", size=7.5)
    return figure


# --- What each picture shows of a run ---


class Chart(NamedTuple):
    key: str  # in metrics.jsonl. A chart is drawn if any run has logged its key
    title: str
    share: bool = False  # on a scale of percent
    main: bool = False  # also a PNG file
    by_episodes: bool = False  # played, in place of steps


CHARTS = {
    "learning": [
        Chart("success", "Training success", share=True, main=True),
        Chart("valid_success", "Validation success", share=True, main=True),
        Chart("success", "Training success, by episodes", share=True, main=True, by_episodes=True),
        Chart("valid_success", "Validation success, by episodes", share=True, by_episodes=True),
        Chart("reward", "Reward"),
        Chart("skills", "Live skills"),
        Chart("r_task", "Curator's r_task: success after the first task", share=True, main=True),
        Chart("r_fc", "Curator's r_fc: valid calls", share=True),
        Chart("r_cnt", "Curator's r_cnt: the judge's approval", share=True),
        Chart("r_comp", "Curator's r_comp: compression", share=True),
        Chart("posed_valid", "Valid questions", share=True, main=True),
        Chart("challenger_reward", "Challenger's reward"),
        Chart("turns", "Turns an episode"),
        Chart("reply_tokens", "Tokens a reply"),
        Chart("flat_groups", "Groups with equal rewards", share=True),
        Chart("malformed", "Malformed replies", share=True),
        Chart("cut_replies", "Replies cut off", share=True),
    ],
    "health": [
        Chart("gap", "Sampler gap (log-probability)", main=True),
        Chart("kl", "KL from the reference"),
        Chart("entropy", "Entropy (nats a token)"),
        Chart("clipped", "Clipped tokens", share=True),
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
    figure: Figure
    main: bool = True

    @cached_property
    def png(self) -> bytes:
        return png(self.figure)

    @property
    def url(self) -> str:
        return "data:image/png;base64," + base64.b64encode(self.png).decode()


def lines_of(runs: list[Run], chart: Chart, supervised: bool) -> list[Line]:
    """One line a stage. SFT is drawn apart: its steps and its loss are of another kind."""
    lines = []
    for run in runs:
        stages = [stage for stage in run.stages if (stage.command == "TrainSft") == supervised]
        stages = [stage for stage in stages if points(stage, chart.key)]
        for stage, own_colour in zip(stages, cycle(PALETTE)):
            label, colour = stage.folder.name, own_colour
            if len(runs) > 1:
                label, colour = run.variant if len(stages) == 1 else f"{run.variant}/{label}", run.colour
            places = episodes_played(stage) if chart.by_episodes else None
            if places or not chart.by_episodes:
                lines.append(Line(label, colour, points(stage, chart.key), places))
    return lines


def draw_curves(runs: list[Run], charts: list[Chart], supervised: bool = False) -> list[Picture]:
    pictures = []
    for chart in charts:
        lines = lines_of(runs, chart, supervised)
        if lines:
            name = f"{chart.key}-by-episodes" if chart.by_episodes else chart.key
            pictures.append(Picture(name, chart.title, curves(chart.title, lines, chart.share), chart.main))
    return pictures


def environment_charts(runs: list[Run]) -> list[Chart]:
    """An environment's own metrics are logged as env_NAME."""
    keys = {key for run in runs for stage in run.stages for row in stage.metrics for key in row}
    return [Chart(key, f"Environment: {key.removeprefix('env_')}") for key in sorted(keys) if key.startswith("env_")]


def draw_summary(table: Table, runs: list[Run]) -> list[Picture]:
    """A variant has the colour of its curves."""
    colours = {run.variant: run.colour for run in runs}
    title = "The variants on the held-out tasks"
    if len(table) < 2 or not all("notes" in row for row in table.values()):  # a stored table may be older
        return []
    return [Picture("summary", title, summary(title, table, [colours.get(name, "#5c6670") for name in table]))]


def _draw_estimates(name: str, title: str, rows: list[Estimate], baseline: float | None = None) -> list[Picture]:
    return [Picture(name, title, estimates(title, rows, baseline))] if rows else []


def _draw_layers(name: str, title: str, steps: list[int], layers: dict[str, list[float]]) -> list[Picture]:
    return [Picture(name, title, stacked(title, steps, layers))] if layers else []


def draw_held_out(results: list[Record]) -> list[Picture]:
    rows = []
    for result in results:
        label = shorten(result["name"], 30)
        rows.append(Estimate(label, result["run"].colour, result["success"], *result["interval"]))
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


def _draw_ranking(name: str, title: str, rows: list[Estimate], baseline: float | None = None) -> list[Picture]:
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
            fitnesses.append(Estimate(label, COLOURS[skill.state], skill.fitness(1)))
        interval = skill.lift.interval()
        if interval:
            lifts.append(Estimate(label, COLOURS[skill.lift.verdict()], *interval))
    pictures = _draw_ranking("fitness", "Fitness (C/U)", fitnesses)
    return pictures + _draw_ranking("lift", "Lift, with 95% intervals", lifts, baseline=0)


# --- SkillOS's analyses: the curator's calls, how many skills are used, and how many of those uses succeed ---


_CALLS = ("inserts", "updates", "deletes")
_SHARES = {  # a part and its whole, as the curator's metrics name them
    "Skills that were used": ("skills_used", "skills_written"),
    "Uses that succeeded": ("uses_won", "uses"),
}


def _draw_call_mix(stage: Stage) -> list[Picture]:
    """A step without a valid call has no mix."""
    lines = [Line(name, colour, []) for name, colour in zip(_CALLS, PALETTE, strict=False)]
    for row in stage.metrics:
        calls = [row.get(f"calls_{name}", 0) for name in _CALLS]
        if any(calls):
            for line, count in zip(lines, calls, strict=True):
                line.points.append((row["step"], count / sum(calls)))
    title = "Mix of the curator's valid calls"
    return [Picture("call-mix", title, curves(title, lines, share=True))] if lines[0].points else []


def _draw_use_in_training(stage: Stage) -> list[Picture]:
    lines = []
    for (label, (part, whole)), colour in zip(_SHARES.items(), PALETTE, strict=False):
        points = [(row["step"], row[part] / row[whole]) for row in stage.metrics if row.get(whole) and part in row]
        if points:
            lines.append(Line(label, colour, points))
    title = "Use of skills in training"
    return [Picture("skill-use", title, curves(title, lines, share=True))] if lines else []


def _draw_use_in_tests(run: Run) -> list[Picture]:
    """An evaluation without a memory, or with an empty one, has no row."""
    results = {stage.folder.name: read_if_there(stage.folder / "results.json") for stage in run.stages}
    pictures = []
    for label, (part, whole) in _SHARES.items():
        rows = []
        for name, result in results.items():
            counts = result.get("stream", {})
            if counts.get(whole):
                text = f"{name}: {counts[part]} of {counts[whole]}"
                rows.append(Estimate(text, run.colour, counts[part] / counts[whole]))
        pictures += _draw_estimates(part, f"{label}, in the test streams", rows)
    return pictures


def draw_analyses(run: Run) -> list[Picture]:
    """Nothing for a run of another method."""
    return _draw_call_mix(run.main) + _draw_use_in_training(run.main) + _draw_use_in_tests(run)
