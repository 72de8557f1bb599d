"""Lift's fields were once called a, b and v. They still are in its vars() and its keywords, as in a skills file."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

from skillforge.library.lift import Lift
from skillforge.moved.table import LIFT_FIELDS


def _taking_old_keywords(method: Callable[..., None]) -> Callable[..., None]:
    def translated(*args: Any, **keywords: Any) -> None:
        for old_name in LIFT_FIELDS.keys() & keywords:
            keywords[LIFT_FIELDS[old_name]] = keywords.pop(old_name)
        method(*args, **keywords)

    return translated


def _alias(name: str) -> property:
    return property(attrgetter(name), lambda record, value: setattr(record, name, value))


def keep_working() -> None:
    for old_name, new_name in LIFT_FIELDS.items():
        setattr(Lift, new_name, _alias(old_name))
    for method in ("__init__", "add"):
        setattr(Lift, method, _taking_old_keywords(getattr(Lift, method)))
