"""One HTML page about a run, finished or still going, or about several side by side. It needs no network.

    python report.py runs/smithy
    python report.py runs/ratio runs/lift --out runs/compared.html

The main figures are also written beside the page as PNG, and all into the folder report-figures as PDF and SVG.
Evaluations of the same tasks get a paired difference, which is printed too. Runs that differ only in their seed are
pooled, and their table is written into that folder as LaTeX.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import tyro
from slugify import slugify

from skillforge import files
from skillforge.config import launch
from skillforge.episodes import UserError
from skillforge.reporting import comparisons, figures, page, reading, tables
from skillforge.reporting.figures import CHARTS, Chart, draw_curves
from skillforge.stages import stages_in


@dataclass
class Report:
    runs: tyro.conf.Positional[list[Path]]
    """Folders: a recipe's, one stage's, or one that holds several runs, such as an ablation's."""
    out: Path | None = None
    """The page to write. Default: report.html in the first folder."""


def main(flags: Report) -> None:
    runs = reading.find_runs(flags.runs)
    out = flags.out or flags.runs[0] / "report.html"
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out} is not a page: name a file that ends in .html")
    folder = flags.runs[0]
    has_its_own_table = len(flags.runs) == 1 and (folder / "summary.json").exists()
    compared = comparisons.compare(flags.runs, [] if has_its_own_table else reading.evaluation_stages(runs))
    ablation = {}
    if has_its_own_table and not stages_in(folder):
        ablation = tables.table_in(folder, {}) or tables.stored_table(folder)  # its episodes may have been deleted
    table = ablation or compared.table
    for line in compared.lines():
        print(line)
    runs = reading.coloured(runs, compared.pooled_as)
    results = reading.held_out(runs)
    sections = [page.details(run) for run in runs]
    pictures = {name: draw_curves(runs, charts) for name, charts in CHARTS.items()}
    pictures["health"] += draw_curves(runs, [Chart("loss", "SFT loss")], supervised=True)
    pictures["learning"] += draw_curves(runs, figures.environment_charts(runs))
    pictures["summary"] = figures.draw_summary(table, runs)
    pictures["held_out"] = figures.draw_held_out(results)
    html = page.render(
        runs=runs,
        pictures=pictures,
        sections=sections,
        results=results,
        differing=reading.differing_flags(runs),
        differences=compared.differences | reading.differences(ablation, runs),
        notes=compared.notes,
    )
    files.write_text(out, html)

    main_pictures = {picture.name: picture for picture in chain(*pictures.values()) if picture.main}
    for number, section in enumerate(sections, 1):
        if section["staleness"]:
            print(f"{section['run'].name}: {section['staleness']}")
        prefix = f"{number}-{section['run'].name}-" if len(runs) > 1 else ""
        for picture in section["skill_pictures"] + section["mix_pictures"] + section["time_pictures"]:
            main_pictures[prefix + picture.name] = picture
    for name, picture in main_pictures.items():
        out.with_name(f"{out.stem}-{slugify(name)}.png").write_bytes(picture.png)

    for_paper = out.with_name(f"{out.stem}-figures")
    of_a_single_run = main_pictures if len(runs) == 1 else {}
    for name, picture in ({each.name: each for each in chain(*pictures.values())} | of_a_single_run).items():
        figures.save_for_paper(picture.figure, for_paper, slugify(name))
    if pictures["summary"]:
        files.write_text(for_paper / "summary.tex", tables.as_latex(table))
    print(f"wrote {out}, {len(main_pictures)} figures beside it, and those for a paper in {for_paper}")


if __name__ == "__main__":
    launch({Report: main}, __doc__)
