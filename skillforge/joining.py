"""How the processes that torchrun has started find their cards and one another, once. ranks.py has the rest."""

import atexit
import os
import time
from datetime import timedelta


def local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0))


def join() -> None:
    """Meet the other ranks. The time limit is long because they wait here for a slow teacher."""
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return
    import torch

    if not torch.distributed.is_initialized():
        if torch.cuda.is_available():
            torch.cuda.set_device(local_rank())
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        torch.distributed.init_process_group(backend, timeout=timedelta(hours=2))
        # Gloo's threads need the GIL to free their last tensors, and abort the process if Python is shutting down by
        # then. Under FSDP2 they outlive destroy_process_group, so give them a moment.
        atexit.register(time.sleep, 1)
