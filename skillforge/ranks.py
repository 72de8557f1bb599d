"""Several processes under torchrun. With one process, every function here does nothing and torch is not loaded."""

import os
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, TypeVar

from tqdm import tqdm

from skillforge.errors import UserError
from skillforge.joining import join, local_rank  # noqa: F401

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def gather(value: T) -> list[T]:
    """Every rank's value, on every rank."""
    if count() == 1:
        return [value]
    import torch

    join()
    values: list[Any] = [None] * count()
    torch.distributed.all_gather_object(values, value)
    return values


def on_first(work: Callable[[], T]) -> T:
    """Rank 0 does the work while the others wait. All get its result, or its refusal."""
    result: Any = None
    if rank() == 0:
        try:
            result = work()
        except UserError as error:
            result = error
    result = gather(result)[0]
    if isinstance(result, UserError):
        raise result
    return result


def spread(work: Callable[[Sequence[Any]], list[T]], items: Sequence[Any]) -> list[T]:
    """Each rank works on a run of neighbouring items, which keeps groups together. All get all results, in order."""
    start = len(items) * rank() // count()
    stop = len(items) * (rank() + 1) // count()
    shares = gather(work(items[start:stop]))
    return list(chain(*shares))


def progress(label: str, done: int, steps: int) -> Any:
    """The steps that are left, with a progress bar where rank 0 writes to a terminal."""
    return tqdm(range(done + 1, steps + 1), label, steps, initial=done, disable=True if rank() else None)


def say(message: str) -> None:
    """Print once, above any progress bar."""
    if rank() == 0:
        tqdm.write(message)
