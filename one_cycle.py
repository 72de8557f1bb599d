"""One forging cycle on a library file, without playing.

python forge.py cycle --skills FILE --out FILE --max-mutations 0
"""

from dataclasses import dataclass
from pathlib import Path

import forge
from skillforge import files, inputs
from skillforge.agent.chat import connect_teacher
from skillforge.command_line import launch
from skillforge.errors import UserError
from skillforge.flags import settle
from skillforge.library import news
from skillforge.library.evidence import Evidence
from skillforge.library.store import Library


@dataclass(kw_only=True)
class Cycle(forge.Rules):
    """One forging cycle on a library file, by the counts that it holds."""

    MAIN_FLAGS = "skills out env failures_from teacher max_mutations"

    skills: Path
    """The library to forge. It is not changed."""
    out: Path
    """A new file for the result. The teacher's replies go beside it."""
    env: str = "an environment"
    """The environment's name, as the teacher is told it."""
    failures_from: Path | None = None
    """A pre-retirement folder, whose failed episodes the teacher sees."""


def run_cycle(flags: Cycle) -> None:
    settle(flags)
    library = Library.load(flags.skills)
    if flags.out.exists():
        raise UserError(f"--out {flags.out} exists: name a new file")
    evidence = Evidence()
    if flags.failures_from:
        evidence.add(inputs.pre_retirement_episodes(flags.failures_from), flags.max_failures)
    chat = connect_teacher(flags) if flags.asks_teacher else None
    known = len(library.events)
    step = max((event["step"] for event in library.events), default=0) + 1
    exchanges = forge.cycle(library, flags, step, chat, flags.env, evidence)
    library.save(flags.out)
    if exchanges:
        files.append_jsonl(flags.out.with_suffix(".teacher.jsonl"), exchanges)
    print("\n".join(news.describe_events(library, library.events[known:])) or "nothing changed")


if __name__ == "__main__":
    launch({Cycle: run_cycle}, __doc__)
