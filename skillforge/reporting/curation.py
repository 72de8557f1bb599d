"""SkillOS's analyses: the mix of the curator's calls, how many skills are used, and how many of those uses succeed."""

from skillforge.reporting import figures
from skillforge.reporting.pictures import Picture
from skillforge.reporting.reading import Run, read_if_there
from skillforge.stages import Stage

_CALLS = ("inserts", "updates", "deletes")
_SHARES = {  # a part and its whole, as skillos/analyses.py names them
    "Skills that were used": ("skills_used", "skills_written"),
    "Uses that succeeded": ("uses_won", "uses"),
}


def _draw_call_mix(stage: Stage) -> list[Picture]:
    """A step without a valid call has no mix."""
    lines = [figures.Line(name, colour, []) for name, colour in zip(_CALLS, figures.PALETTE, strict=False)]
    for row in stage.metrics:
        calls = [row.get(f"calls_{name}", 0) for name in _CALLS]
        if any(calls):
            for line, count in zip(lines, calls, strict=True):
                line.points.append((row["step"], count / sum(calls)))
    title = "Mix of the curator's valid calls"
    return [Picture("call-mix", title, figures.curves(title, lines, share=True))] if lines[0].points else []


def _draw_use_in_training(stage: Stage) -> list[Picture]:
    lines = []
    for (label, (part, whole)), colour in zip(_SHARES.items(), figures.PALETTE, strict=False):
        points = [(row["step"], row[part] / row[whole]) for row in stage.metrics if row.get(whole) and part in row]
        if points:
            lines.append(figures.Line(label, colour, points))
    title = "Use of skills in training"
    return [Picture("skill-use", title, figures.curves(title, lines, share=True))] if lines else []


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
                rows.append(figures.Estimate(text, run.colour, counts[part] / counts[whole]))
        if rows:
            title = f"{label}, in the test streams"
            pictures.append(Picture(part, title, figures.estimates(title, rows)))
    return pictures


def draw_analyses(run: Run) -> list[Picture]:
    """Nothing for a run of another method."""
    return _draw_call_mix(run.main) + _draw_use_in_training(run.main) + _draw_use_in_tests(run)
