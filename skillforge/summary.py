"""A recipe's closing table, and its summary.json: `python -m skillforge.summary OUT ROW...`."""

import sys
from pathlib import Path

from skillforge import files


def summarise(out: Path, names: list[str]) -> None:
    results = {name: files.read_json(out / f"test-{name}" / "results.json") for name in names}
    table = {name: {key: result[key] for key in ("n", "success", "interval")} for name, result in results.items()}
    files.write_json(out / "summary.json", table)
    print(f"\n{'model':<10} {'n':>5} {'success':>8}  95% interval")
    for name, row in table.items():
        print(f"{name:<10} {row['n']:>5} {row['success']:>8.1%}  {row['interval'][0]:.1%} to {row['interval'][1]:.1%}")


if __name__ == "__main__":
    summarise(Path(sys.argv[1]), sys.argv[2:])
