"""Several processes under torchrun. With one process, every function here does nothing and torch is not loaded."""

import atexit
import os
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

from tqdm import tqdm

from skillforge.episodes import UserError
from skillforge.text import printable

T = TypeVar("T")


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def join() -> None:
    """Meet the other ranks. The time limit is long because they wait here for a slow teacher."""
    if count() == 1:
        return
    import torch

    if not torch.distributed.is_initialized():
        # With fewer GPUs than ranks, they can only be meant for the CPU.
        has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1)) and torch.cuda.is_available()
        if has_gpus:
            torch.cuda.set_device(local_rank())
        backend = "cpu:gloo,cuda:nccl" if has_gpus else "gloo"
        torch.distributed.init_process_group(backend, timeout=timedelta(hours=2))
        # Gloo's threads need the GIL to free their last tensors, and abort the process if Python is shutting down by
        # then. Under FSDP2 they outlive destroy_process_group, so give them a moment.
        atexit.register(time.sleep, 1)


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
    """Print once, above any progress bar. The message may quote a skill, a reply or an error."""
    if rank() == 0:
        tqdm.write(printable(message))
