"""Scripts in real processes that start at once: each is forked from a Python that has loaded only the libraries."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from multiprocessing.connection import wait
from pathlib import Path

import torch

ROOT = Path(__file__).parents[1]
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["peft", "torch.distributed.checkpoint", "transformers.models.llama.modeling_llama"])


def _as_program(arguments, environment, log):
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def start(script, *args, log=os.devnull, **variables):
    arguments = [str(ROOT / script), *map(str, args)]
    process = _CONTEXT.Process(target=_as_program, args=(arguments, os.environ | variables, log), daemon=True)
    process.start()
    return process


def on_two_ranks(script, *args):
    """With the variables and the store that torchrun would give them. Returns all that they printed."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.NamedTemporaryFile("r") as log:
        ranks = [start(script, *args, log=log.name, RANK=n, LOCAL_RANK=n, WORLD_SIZE="2", **shared) for n in "01"]
        try:
            running = {rank.sentinel: rank for rank in ranks}
            while running:
                ended = wait(list(running), timeout=900)
                assert ended, "the ranks hang"
                rank = running.pop(ended[0])
                rank.join()
                assert rank.exitcode == 0, log.read()[-5000:]
        finally:
            for rank in ranks:
                rank.kill()
        return log.read()
