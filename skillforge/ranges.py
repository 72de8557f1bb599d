"""The numbers that a flag allows, written as its type: `steps: AtLeastOne = 200`."""

import math
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from skillforge.errors import UserError


@dataclass(frozen=True)
class Range:
    low: float
    high: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.low <= value <= self.high and abs(value) < math.inf

    def __str__(self) -> str:
        return f"of {self.low} or more" if self.high == math.inf else f"from {self.low} to {self.high}"


AtLeastZero = Annotated[int, Range(0)]
AtLeastOne = Annotated[int, Range(1)]
NotNegative = Annotated[float, Range(0)]
ZeroToOne = Annotated[float, Range(0, 1)]


def range_in(hint: Any) -> Range | None:
    """Also inside a type such as `AtLeastOne | None`."""
    if isinstance(hint, Range):
        return hint
    for part in get_args(hint):
        found = range_in(part)
        if found:
            return found
    return None


def check_ranges(flags: Any) -> None:
    hints = get_type_hints(type(flags), include_extras=True)
    for field in fields(flags):
        value = getattr(flags, field.name)
        hint = hints[field.name]
        flag = f"--{field.name.replace('_', '-')}"
        allowed = range_in(hint)
        if allowed and isinstance(value, int | float) and value not in allowed:
            raise UserError(f"{flag} is {value}: give a number {allowed}")
        # The command line's parser refuses these two itself, and Python does not.
        if get_origin(hint) is Literal and value not in get_args(hint):
            raise UserError(f"{flag} is {value!r}: choose one of {', '.join(map(str, get_args(hint)))}")
        if isinstance(value, float) and any(part in (AtLeastZero, AtLeastOne) for part in (hint, *get_args(hint))):
            raise UserError(f"{flag} is {value}: give a whole number")
