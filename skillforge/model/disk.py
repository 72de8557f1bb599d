"""The room that training needs on disk, which is checked before it starts."""

import math
import shutil
from pathlib import Path

import torch

from skillforge import locating
from skillforge.errors import UserError
from skillforge.flags import LearnerFlags, Training
from skillforge.model import families, loading


def stored_dtype(flags: LearnerFlags) -> torch.dtype:
    """Of Adam's moments and of finished models. On a GPU those were sampled in bf16, and no resume is bit for bit."""
    device = loading.pick_device(flags.device)
    is_full = not (flags.lora_rank or locating.adapter(flags.model))
    return loading.pick_dtype(flags.precision, device) if is_full and device.type == "cuda" else torch.float32


def trained_weights(flags: LearnerFlags) -> int:
    model = families.without_weights(flags.model)
    rank = flags.lora_rank or locating.adapter(flags.model).get("r")
    if not rank:
        return model.num_parameters()
    matrices = [weight for name, weight in model.named_parameters() if weight.ndim > 1 and "embed" not in name]
    return sum(rank * sum(weight.shape) for weight in matrices)


def model_bytes(flags: LearnerFlags) -> int:
    return trained_weights(flags) * stored_dtype(flags).itemsize


def peak_bytes(flags: LearnerFlags, steps: int) -> int:
    """The checkpoints, and the best and the final model."""
    weights = trained_weights(flags)
    model = weights * stored_dtype(flags).itemsize
    moments = 2 * weights if flags.adam_8bit else 2 * model
    checkpoint = 4 * weights + moments
    saves = math.ceil(steps / flags.save_every)
    if saves > flags.keep_checkpoints:  # the peak comes as one more is written, before there is a final model
        return (flags.keep_checkpoints + 1) * checkpoint + model
    return saves * checkpoint + 2 * model


def free_bytes(folder: Path) -> int:
    """On the disk where the folder is, or will be."""
    folder = folder.absolute()
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def check_room(flags: Training, steps: int, learners: int = 1) -> None:
    written = sum(path.stat().st_size for path in flags.out.rglob("*") if path.is_file())  # by the run that we resume
    needed = learners * peak_bytes(flags, steps) - written
    free = free_bytes(flags.out)
    if needed > free:
        raise UserError(
            f"models and checkpoints will take {needed / 1e9:.3g} GB of disk, and {flags.out} has {free / 1e9:.3g} GB "
            "free: make room, name an --out on another disk, or train less with --lora-rank"
        )


def cannot_write(folder: Path, error: BaseException) -> UserError:
    """safetensors, tokenizers and torch each have their own exception for this, and some hold a whole traceback."""
    cause = str(error).strip().rpartition("\n")[2]
    return UserError(
        f"cannot write {folder} ({cause}): its disk has {free_bytes(folder) / 1e9:.3g} GB free; "
        "make room, check that you may write there, and use --resume"
    )
