"""A recipe's closing table, printed and saved as summary.json. For evaluations that you ran by hand:

    python -m skillforge.summary runs/rivals skillrl sesa sesa:skillrl

Each row NAME is read from the evaluation in OUT/test-NAME.
"""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import tyro
from tabulate import tabulate

from skillforge import files, stats
from skillforge.config import launch
from skillforge.episodes import Episode
from skillforge.stages import read_episodes


def by_order(folder: Path) -> list[list[Episode]]:
    """An evaluation's episodes. A stream's come order after order, and others seed after seed."""
    results = files.read_json(folder / "results.json")
    parts = results["stream"]["orders"] if "stream" in results else results.get("repeats", 1)
    return stats.in_parts(read_episodes(folder / "episodes.jsonl"), parts)


def print_results(results: dict[str, Any]) -> None:
    lines = []
    for name, result in results.items():
        low, high = result["interval"]
        score = f"score {result['score']:.3f}" if result.get("reward") == "score" else ""
        lines.append([name, result["n"], f"{result['success']:.1%}", f"{low:.1%} to {high:.1%}", score])
    headings = ["model", "n", "success", "95% interval", ""]
    print("\n" + tabulate(lines, headings, "plain", disable_numparse=True, colalign=("left", "right", "right")))
    if any(len(result["per_type"]) > 1 for result in results.values()):  # what the papers report for search QA
        means = [f"{name} {result['mean_over_types']['success']:.1%}" for name, result in results.items()]
        print(f"mean over types: {', '.join(means)}")


def summarise(out: Path, names: list[str]) -> None:
    """A name is a row, or ROW:BASELINE for the paired difference of two rows."""
    rows = [row for name in names for row in name.split(":", 1)]
    results = {row: files.read_json(out / f"test-{row}" / "results.json") for row in rows}
    print_results(results)
    table = {}
    for row, result in results.items():
        table[row] = {key: result[key] for key in ("n", "success", "interval")}
        if result.get("reward") == "score":
            table[row]["score"] = result["score"]
    for row, baseline in (name.split(":", 1) for name in names if ":" in name):
        reward = stats.shared_reward([results[row], results[baseline]])
        difference = stats.paired(by_order(out / f"test-{baseline}"), by_order(out / f"test-{row}"), reward)
        table[row].setdefault("against", {})[baseline] = asdict(difference)
        print(f"{row} against {baseline}, paired{', in points' if reward == 'success' else ''}: {difference}")
    files.write_json(out / "summary.json", table)


@dataclass
class Summary:
    out: tyro.conf.Positional[Path]
    """The folder that holds the evaluations."""
    row: tyro.conf.Positional[str]
    """The first row's NAME."""
    more: tyro.conf.Positional[tuple[str, ...]] = ()
    """Further rows, and ROW:BASELINE for each paired difference."""


def main(flags: Summary) -> None:
    summarise(flags.out, [flags.row, *flags.more])


if __name__ == "__main__":
    launch({Summary: main}, __doc__)
