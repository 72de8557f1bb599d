"""One HTML page about a run, finished or still going, or about several side by side. It needs no network.

    python report.py runs/smithy
    python report.py runs/ratio runs/lift --out runs/compared.html

The main figures are also written beside the page, as PNG files. Evaluations of the same tasks get a paired difference,
which is printed too, and runs that differ only in their seed are pooled.
"""

from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import tyro
from slugify import slugify

from skillforge import files
from skillforge.config import launch
from skillforge.episodes import UserError
from skillforge.reporting import comparisons, page, reading
from skillforge.reporting.figures import CHARTS, Chart, draw_curves, draw_held_out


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
    has_its_own_table = len(flags.runs) == 1 and (flags.runs[0] / "summary.json").exists()
    compared = comparisons.compare(flags.runs, [] if has_its_own_table else reading.evaluation_stages(runs))
    for line in compared.lines():
        print(line)
    runs = reading.coloured(runs, compared.pooled_as)
    results = reading.held_out(runs)
    sections = [page.details(run) for run in runs]
    pictures = {name: draw_curves(runs, charts) for name, charts in CHARTS.items()}
    pictures["health"] += draw_curves(runs, [Chart("loss", "SFT loss")], supervised=True)
    pictures["held_out"] = draw_held_out(results)
    html = page.render(
        runs=runs,
        pictures=pictures,
        sections=sections,
        results=results,
        differing=reading.differing_flags(runs),
        differences=compared.differences | reading.differences([] if compared.differences else flags.runs, runs),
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
    print(f"wrote {out}, and {len(main_pictures)} figures beside it")


if __name__ == "__main__":
    launch({Report: main}, __doc__)
