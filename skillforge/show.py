"""`forge.py show`."""

from dataclasses import dataclass
from pathlib import Path

import tyro

from skillforge.library.news import describe_events
from skillforge.library.table import describe_library, describe_winners
from skillforge.stages import latest_library


@dataclass
class Show:
    """Print a library, best first."""

    file: tyro.conf.Positional[Path]
    """A skills file, or a folder: a model's, a run's, or one of Agent Skills."""
    events: bool = False
    """Also print the library's history."""


def run_show(flags: Show) -> None:
    library = latest_library(flags.file)
    print(*describe_library(library), *describe_winners(library), sep="\n")
    if flags.events:
        for event, line in zip(library.events, describe_events(library, library.events), strict=True):
            print(f"step {event['step']:>4}{line}")
