"""An ablation's table: in the terminal, and as JSON, CSV and LaTeX."""

import csv
import io
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tabulate import LATEX_ESCAPE_RULES, tabulate

from skillforge import files
from skillforge.reporting.comparisons import Evaluation, Pool, Table, in_words, table_of

_FACTS = ("sweep", "remark")  # which only ablate.py knows of a variant
_ESCAPES = str.maketrans(LATEX_ESCAPE_RULES | {"[": "{[}", "|": r"\textbar{}"})


def stored_table(out: Path) -> Table:
    return files.read_json(out / "summary.json") if (out / "summary.json").exists() else {}


def table_in(out: Path, facts: dict[str, dict[str, Any]]) -> Table:
    """Of every run that has finished in `out`. `facts` has an entry for each variant of this command line."""
    earlier = stored_table(out)
    keeps_its_baseline = earlier and next(iter(earlier)) not in facts
    pools = {name: Pool() for name in ([*earlier, *facts] if keeps_its_baseline else [*facts, *earlier])}
    tests = sorted(out.glob("*/seed-[0-9]*/test"), key=lambda test: (len(test.parent.name), test))
    for test in tests:
        seed = test.parent.name.removeprefix("seed-")
        if seed.isdecimal() and Evaluation(test).is_complete:
            pools.setdefault(test.parents[1].name, Pool()).by_seed[int(seed)] = Evaluation(test)

    table = table_of({name: pool for name, pool in pools.items() if pool.by_seed})
    for name, row in table.items():
        known = earlier.get(name, {}) | facts.get(name, {})
        row |= {fact: known[fact] for fact in _FACTS if fact in known}
        if "remark" in row:
            row["notes"].append(row["remark"])
    return table


def summarise(out: Path, facts: dict[str, dict[str, Any]]) -> Table:
    table = table_in(out, facts)
    files.write_json(out / "summary.json", table)
    files.write_text(out / "summary.csv", _as_csv(table))
    files.write_text(out / "summary.tex", as_latex(table))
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
        if row["notes"]:
            record["notes"] = "; ".join(row["notes"])
        records.append({key: f"{value:.6g}" if isinstance(value, float) else value for key, value in record.items()})
    text = io.StringIO()
    columns = dict.fromkeys(key for record in records for key in record)
    writer = csv.DictWriter(text, sorted(columns, key=lambda column: column == "notes"), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def _escaped(text: str) -> str:
    """TeX would also join a flag's two dashes into one."""
    return text.translate(_ESCAPES).replace("--", "-{}-")


def _mean_and_sd(values: list[float], scale: int, digits: int) -> str:
    spread = rf" \pm {scale * stdev(values):.{digits}f}" if len(values) > 1 else ""
    return f"${scale * fmean(values):.{digits}f}{spread}$"


def as_latex(table: Table) -> str:
    """A tabular for the booktabs package, and its notes. The caption is the paper's to write."""
    is_graded = all("score" in row for row in table.values())
    header = ["Variant", "Seeds", r"Success (\%)", *(["Score"] if is_graded else []), "Difference", r"95\% interval"]
    lines = []
    legend = f"Mean $\\pm$ s.d.\\ over seeds. Differences from {_escaped(next(iter(table)))} are paired by task,"
    notes = [f"{legend} and tasks of one family count as one."]
    for name, row in table.items():
        mark = ""
        if row["notes"]:
            mark = f"$^{{{len(notes)}}}$"
            notes.append(f"{mark}{_escaped('; '.join(row['notes']))}.")
        cells = [_escaped(name) + mark, str(len(row["seeds"])), _mean_and_sd(row["per_seed"], 100, 1)]
        if is_graded:
            cells.append(_mean_and_sd(row["score_per_seed"], 1, 3))
        if "difference" in row:
            scale, digits = (1, 3) if row["difference"]["reward"] == "score" else (100, 1)
            mean, low, high = (f"{scale * row['difference'][key]:+.{digits}f}" for key in ("mean", "low", "high"))
            cells += [f"${mean}$", f"$[{low}, {high}]$"]
        lines.append(cells + [""] * (len(header) - len(cells)))
    alignment = ["left"] + ["right"] * (len(header) - 1)
    body = tabulate(lines, header, "latex_raw", disable_numparse=True, colalign=alignment)
    for rule in ("toprule", "midrule", "bottomrule"):  # only the raw format leaves the maths as it is
        body = body.replace("\\hline", f"\\{rule}", 1)
    return "\n".join([r"% \usepackage{booktabs}", body, r"\par\smallskip{\footnotesize", *notes, r"\par}", ""])


def print_table(table: Table) -> None:
    baseline, first = next(iter(table.items()))
    print(f"\n{len(first['seeds'])} seeds, {first['n']} tasks. Points against {baseline}, with a paired 95% interval.")
    lines = []
    for name, row in table.items():
        per_seed = " ".join(f"{rate:.1%}" for rate in row["per_seed"])
        score = f"score {row['score']:.3f}" if "score" in row else ""
        lines.append([name, f"{row['success']:.1%}", f"({per_seed})", score, in_words(row)])
    print(tabulate(lines, tablefmt="plain", disable_numparse=True, colalign=("left", "right")))
    if any(len(row["seeds"]) == 1 for row in table.values()):
        print("With one seed, the intervals leave out how much one training run differs from another.")
