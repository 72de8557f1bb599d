"""A recipe's closing table, and its summary.json."""

import sys
from dataclasses import asdict
from pathlib import Path

from skillforge import files, stats
from skillforge.episodes import Episode
from skillforge.stages import read_episodes


def by_order(folder: Path) -> list[list[Episode]]:
    """An evaluation's episodes. A stream's come order after order, and others seed after seed."""
    results = files.read_json(folder / "results.json")
    parts = results["stream"]["orders"] if "stream" in results else results.get("repeats", 1)
    return stats.in_parts(read_episodes(folder / "episodes.jsonl"), parts)


def summarise(out: Path, names: list[str]) -> None:
    """A name is a row, read from OUT/test-NAME, or ROW:BASELINE for a paired difference."""
    results = {name: files.read_json(out / f"test-{name}" / "results.json") for name in names if ":" not in name}
    table = {}
    print(f"\n{'model':<16} {'n':>5} {'success':>8}  95% interval")
    for name, result in results.items():
        table[name] = {key: result[key] for key in ("n", "success", "interval")}
        low, high = result["interval"]
        score = ""
        if result.get("reward") == "score":
            table[name]["score"] = result["score"]
            score = f"  score {result['score']:.3f}"
        print(f"{name:<16} {result['n']:>5} {result['success']:>8.1%}  {low:.1%} to {high:.1%}{score}")
    if any(len(result["per_type"]) > 1 for result in results.values()):  # what the papers report for search QA
        means = [f"{name} {result['mean_over_types']['success']:.1%}" for name, result in results.items()]
        print(f"mean over types: {', '.join(means)}")
    comparisons = [name.split(":") for name in names if ":" in name]
    for name, baseline in comparisons:
        reward = stats.shared_reward([files.read_json(out / f"test-{row}/results.json") for row in (name, baseline)])
        difference = stats.paired(by_order(out / f"test-{baseline}"), by_order(out / f"test-{name}"), reward)
        table[name].setdefault("against", {})[baseline] = asdict(difference)
        print(f"{name} against {baseline}, paired{', in points' if reward == 'success' else ''}: {difference}")
    files.write_json(out / "summary.json", table)


if __name__ == "__main__":
    summarise(Path(sys.argv[1]), sys.argv[2:])
