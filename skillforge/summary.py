"""A recipe's closing table, and its summary.json: `python -m skillforge.summary OUT ROW... [ROW:BASELINE...]`."""

import sys
from dataclasses import asdict
from pathlib import Path

from skillforge import files, scores
from skillforge.episodes import Episode


def by_order(folder: Path) -> list[list[Episode]]:
    """An evaluation's episodes. A stream's come order after order, and others seed after seed."""
    episodes = list(map(Episode.from_json, files.read_jsonl(folder / "episodes.jsonl")))
    results = files.read_json(folder / "results.json")
    return scores.in_parts(episodes, results["stream"]["orders"] if "stream" in results else results.get("repeats", 1))


def summarise(out: Path, names: list[str]) -> None:
    results = {name: files.read_json(out / f"test-{name}" / "results.json") for name in names if ":" not in name}
    table = {name: {key: result[key] for key in ("n", "success", "interval")} for name, result in results.items()}
    print(f"\n{'model':<16} {'n':>5} {'success':>8}  95% interval")
    for name, row in table.items():
        print(f"{name:<16} {row['n']:>5} {row['success']:>8.1%}  {row['interval'][0]:.1%} to {row['interval'][1]:.1%}")
    if any(len(result["per_type"]) > 1 for result in results.values()):  # what the papers report for search QA
        means = (f"{name} {result['mean_over_types']['success']:.1%}" for name, result in results.items())
        print(f"mean over types: {', '.join(means)}")
    for name, baseline in (pair.split(":") for pair in names if ":" in pair):
        difference = scores.paired(by_order(out / f"test-{baseline}"), by_order(out / f"test-{name}"))
        table[name].setdefault("against", {})[baseline] = asdict(difference)
        print(f"{name} against {baseline}, paired, in points: {difference}")
    files.write_json(out / "summary.json", table)


if __name__ == "__main__":
    summarise(Path(sys.argv[1]), sys.argv[2:])
