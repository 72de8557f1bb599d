"""The report's charts. Each function takes plain numbers and returns a PNG."""

import io
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

PALETTE = ("#2563b0", "#d9730d", "#1d8a63", "#b5398c", "#6f54c4", "#8a6a3b", "#2a9fb8", "#c63d34", "#5c6670", "#9a9a1c")
COLOURS = {"stable": "#1d8a63", "active": "#2563b0", "trial": "#e2a93b", "retired": "#c3c8ce"}
COLOURS["contender"] = "#b5398c"
COLOURS |= {"helps": "#1d8a63", "harms": "#c63d34", "not enough evidence": "#7b858f"}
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
}
WIDTH = 4.4  # inches
HEIGHT = 2.9
SMOOTH_FROM = 30  # points


@dataclass
class Line:
    label: str  # lines with one label share a colour and a legend entry
    colour: str
    points: list[tuple[int, float]]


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


def png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        # A letter that the font lacks is a box here, and whole in the tables.
        warnings.filterwarnings("ignore", "Glyph")
        figure.savefig(buffer, format="png", dpi=170)
    return buffer.getvalue()


def as_percent(value: float, _: float) -> str:
    return f"{round(100 * value, 4) + 0:g}%"


def over_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def smoothed(values: Sequence[float]) -> list[float]:
    """The mean over a window of about a tenth of the run, centred on each point."""
    reach = len(values) // 20
    return [fmean(values[max(0, place - reach) : place + reach + 1]) for place in range(len(values))]


@mpl.rc_context(STYLE)
def curves(title: str, lines: list[Line], share: bool = False) -> bytes:
    labels = {line.label for line in lines}
    legend_rows = math.ceil(len(labels) / 2) if len(labels) > 1 else 0
    figure, axes = canvas(title, HEIGHT + 0.18 * legend_rows)
    handles = {}
    for line in lines:
        steps, values = zip(*line.points, strict=True)
        long = len(values) >= SMOOTH_FROM
        noisy = long and not all(isinstance(value, int) for value in values)  # counts are drawn as they are
        if noisy:
            axes.plot(steps, values, color=line.colour, alpha=0.3 / math.sqrt(len(lines)), linewidth=0.8)
        shown = smoothed(values) if noisy else values
        style = "-" if long else "o-"
        handles[line.label] = axes.plot(steps, shown, style, color=line.colour, linewidth=1.6, markersize=3)[0]
    over_steps(axes)
    if share:
        low, high = axes.get_ylim()
        margin = 0.02 * (high - low)
        axes.set_ylim(max(low, -margin), min(high, 1 + margin))
        axes.yaxis.set_major_formatter(as_percent)
    if len(labels) > 1:
        figure.legend(handles.values(), handles, loc="outside lower center", ncols=2)
    return png(figure)


@mpl.rc_context(STYLE)
def stacked(title: str, steps: list[int], layers: dict[str, list[float]]) -> bytes:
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
    return png(figure)


@mpl.rc_context(STYLE)
def estimates(title: str, rows: list[Estimate], baseline: float | None = None) -> bytes:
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
    return png(figure)
