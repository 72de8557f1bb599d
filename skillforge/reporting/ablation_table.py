"""An ablation's table: in the terminal, in summary.json and in summary.csv."""

import csv
import io
from dataclasses import asdict
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from skillforge import files, saved
from skillforge.reporting.comparisons import Evaluation, Pool
from skillforge.stats import Difference

Table = dict[str, dict[str, Any]]  # a row for each variant. The first is the baseline


def table_of(pools: dict[str, Pool]) -> Table:
    baseline = next(iter(pools.values()))
    table = {}
    for name, pool in pools.items():
        first = next(iter(pool.by_seed.values()))
        rates = pool.means("success")
        row = {"n": len(first.episodes), "success": fmean(rates), "seeds": list(pool.by_seed), "per_seed": rates}
        row["steps"] = saved.note_in(first.folder.with_name("grpo") / "final").get("step")
        if pool.reward == "score":
            row |= {"score": fmean(pool.means("score")), "score_per_seed": pool.means("score")}
        if pool is not baseline and pool.tasks & baseline.tasks:
            row["difference"] = asdict(pool.against(baseline))
        table[name] = row
    return table


def summarise(out: Path, names: list[str], swept: dict[str, dict[str, str]]) -> Table:
    """Of every run that has finished in `out`, under this command line or an earlier one.

    `swept` has the flag and the value of each variant that --sweep made.
    """
    earlier = files.read_json(out / "summary.json") if (out / "summary.json").exists() else {}
    keeps_its_baseline = earlier and next(iter(earlier)) not in names
    pools = {name: Pool() for name in ([*earlier, *names] if keeps_its_baseline else [*names, *earlier])}
    tests = sorted(out.glob("*/seed-[0-9]*/test"), key=lambda test: (len(test.parent.name), test))
    for test in tests:
        seed = test.parent.name.removeprefix("seed-")
        if seed.isdecimal() and Evaluation(test).is_complete:
            pools.setdefault(test.parents[1].name, Pool()).by_seed[int(seed)] = Evaluation(test)

    table = table_of({name: pool for name, pool in pools.items() if pool.by_seed})
    for name, row in table.items():
        sweep = swept.get(name) or earlier.get(name, {}).get("sweep")
        if sweep:
            row["sweep"] = sweep
    files.write_json(out / "summary.json", table)
    files.write_text(out / "summary.csv", _as_csv(table))
    return table


def _as_csv(table: Table) -> str:
    """One header and plain numbers, as pandas, pgfplots and spreadsheets want it."""
    records = []
    for name, row in table.items():
        record = {"variant": name, **row.get("sweep", {}), "steps": row["steps"], "seeds": len(row["seeds"])}
        record["n"] = row["n"]
        for reward, by_seed in (("success", row["per_seed"]), ("score", row.get("score_per_seed", []))):
            if by_seed:
                record |= {reward: fmean(by_seed), f"{reward}_sd": stdev(by_seed) if len(by_seed) > 1 else None}
        if "difference" in row:
            difference = row["difference"]
            record |= {"baseline": next(iter(table)), "difference_in": difference["reward"]}
            record |= {"difference": difference["mean"], "low": difference["low"], "high": difference["high"]}
        records.append({key: f"{value:.6g}" if isinstance(value, float) else value for key, value in record.items()})
    text = io.StringIO()
    columns = dict.fromkeys(key for record in records for key in record)
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def print_table(table: Table) -> None:
    baseline, first = next(iter(table.items()))
    print(f"\n{len(first['seeds'])} seeds, {first['n']} tasks. Points against {baseline}, with a paired 95% interval.")
    width = max(16, *map(len, table))
    for name, row in table.items():
        per_seed = " ".join(f"{rate:6.1%}" for rate in row["per_seed"])
        score = f"score {row['score']:.3f}  " if "score" in row else ""
        difference = Difference(**row["difference"]) if "difference" in row else ""
        print(f"{name:<{width}} {row['success']:6.1%}  ({per_seed})  {score}{difference}".rstrip())
    if any(len(row["seeds"]) == 1 for row in table.values()):
        print("With one seed, the intervals leave out how much one training run differs from another.")
