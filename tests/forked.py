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


def _as_program(arguments, environment, logs):
    os.environ.update(environment)
    for descriptor, log in enumerate(logs, 1):  # stdout, then stderr
        with open(log, "a") as file:
            os.dup2(file.fileno(), descriptor)
    sys.argv = arguments
    runpy.run_path(arguments[0], run_name="__main__")


def start(script, *args, logs=(os.devnull, os.devnull), **variables):
    arguments = [str(ROOT / script), *map(str, args)]
    process = _CONTEXT.Process(target=_as_program, args=(arguments, os.environ | variables, logs), daemon=True)
    process.start()
    return process


def on_two_ranks(script, *args):
    """With the variables and the store that torchrun would give them. Returns their stdout."""
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    with tempfile.NamedTemporaryFile("r") as output, tempfile.NamedTemporaryFile("r") as errors:
        logs = output.name, errors.name
        ranks = [start(script, *args, logs=logs, RANK=n, LOCAL_RANK=n, WORLD_SIZE="2", **shared) for n in "01"]
        try:
            running = {rank.sentinel: rank for rank in ranks}
            while running:
                ended = wait(list(running), timeout=900)
                assert ended, "the ranks hang"
                rank = running.pop(ended[0])
                rank.join()
                assert rank.exitcode == 0, output.read()[-2000:] + errors.read()[-5000:]
        finally:
            for rank in ranks:
                rank.kill()
        return output.read()
