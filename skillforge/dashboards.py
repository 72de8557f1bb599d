"""TensorBoard and Weights & Biases. Both are opt-in, and get each row of metrics.jsonl."""

import os
import uuid
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from skillforge import files, readers
from skillforge.errors import UserError

Dashboard = Callable[[int, dict[str, Any]], None]  # takes a step and its metrics


def check_installed(settings: dict[str, Any]) -> None:
    for name in ("tensorboard", "wandb"):
        package = find_spec(name) if settings.get(name) else None
        if settings.get(name) and not (package and package.origin):  # a folder of old logs has that name too
            raise UserError(f"--{name} needs a package that is missing: pip install {name}")


def open_dashboards(folder: Path, settings: dict[str, Any], step: int) -> list[Dashboard]:
    """Those that the flags ask for, to go on after `step`."""
    dashboards = []
    if settings.get("tensorboard"):
        dashboards.append(_tensorboard(folder, step))
    if settings.get("wandb"):
        dashboards.append(_wandb(folder, settings))
    return dashboards


def _tensorboard(folder: Path, done: int) -> Dashboard:
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter(folder / "tensorboard", purge_step=done + 1)

    def log(step: int, metrics: dict[str, Any]) -> None:
        for key, value in metrics.items():
            writer.add_scalar(key, value, step)
        writer.flush()

    return log


def _wandb(folder: Path, settings: dict[str, Any]) -> Dashboard:
    import wandb

    id_file = folder / "wandb" / "id.txt"  # so that a resumed run goes on with the same curves
    if not id_file.exists():
        files.write_text(id_file, uuid.uuid4().hex)
    try:
        run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "skillforge"),
            name=os.environ.get("WANDB_NAME", str(folder)),
            id=readers.read_text(id_file),
            dir=folder,
            config=settings,
            allow_val_change=True,
            resume="allow",
            reinit="finish_previous",
        )
    except wandb.Error as error:
        raise UserError(f"--wandb could not start ({error}): run `wandb login`, or set WANDB_MODE=offline") from None
    run.define_metric("*", step_metric="step")  # its own step cannot go back, and a killed run repeats some

    def log(step: int, metrics: dict[str, Any]) -> None:
        run.log({"step": step} | metrics)

    return log
