"""Whether a run has finished, and its result in a few lines, for a --resume that has nothing left to do."""

from pathlib import Path
from typing import Any

from skillforge import locating, readers, saved
from skillforge.intervals import Difference
from skillforge.library.store import Library
from skillforge.library.table import describe_library

_METRICS = ("success", "reward", "loss", "valid_success", "skills")


def _content(last: Path) -> dict[str, Any]:
    return readers.read_json(last) if last.suffix == ".json" and last.name != saved.LIBRARY else {}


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
        rows = list(readers.read_jsonl(folder / "metrics.jsonl")) if (folder / "metrics.jsonl").exists() else []
        for row in rows[-1:]:
            metrics = [f"{name} {row[name]:.3g}" for name in _METRICS if name in row]
            lines.append("  ".join([f"step {row['step']}", *metrics]))
        return [*lines, f"The model is {locating.locate(str(folder))}"]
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
