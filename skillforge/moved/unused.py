"""Released functions that SkillForge itself no longer calls."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from skillforge.flags import Common, remembered_form
from skillforge.replies import Reply


def inherit_form(flags: Common, args: Sequence[str]) -> None:
    """Give `flags` the prompt form of their model, except where the command line `args` says otherwise."""
    options = [arg.partition("=")[0] for arg in args if arg.startswith("--")]
    given = {option[2:].replace("-", "_").removeprefix("no_") for option in options}
    for name, value in remembered_form(flags).items():
        if name not in given:
            setattr(flags, name, value)


def judged(reply: Reply | Exception, read: Callable[[Reply], str]) -> dict[str, Any]:
    """What came of asking a teacher for a label."""
    from skillforge.formats.labels import read_label
    from skillforge.library.teacher import outcome_of

    return outcome_of(reply, partial(read_label, read))
