"""The flags that mean the same in every script, and how a script starts."""

import io
import math
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import tyro

from skillforge import ranks, saved
from skillforge.errors import UserError
from skillforge.prompts import Form

AT_LEAST_ONE = {
    *("steps", "tasks_per_step", "group_size", "batch_size", "episodes", "expert_episodes", "epochs", "limit"),
    *("max_turns", "max_prompt_tokens", "max_reply_tokens", "micro_batch_tokens", "updates_per_batch"),
    *("save_every", "keep_checkpoints", "forge_every", "valid_limit", "teacher_tokens", "episodes_per_step"),
    *("concurrency", "withhold", "jobs", "gpus", "max_calls", "max_total_tokens", "orders", "judge_tokens"),
    *("curator_tokens", "curator_prompt_tokens", "tagged", "max_hops", "distil_every", "buffer_steps", "queue_size"),
    "repeats",
}
AT_MOST_ONE = {"gpu_memory", "gamma", "significance"}  # and all that end in _below, _above or _decay


@dataclass(kw_only=True)
class Compute:
    seed: int = 0
    """Of all that is random."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """auto: the first of the three that is there."""
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    """To compute in. auto: bf16 where the hardware has it. Trained weights are always fp32."""
    concurrency: int = 8
    """Calls to an API that are under way at once."""


@dataclass(kw_only=True)
class Common(Form, Compute):
    out: Path
    """The run's folder. It must be new or empty, unless --resume is given."""
    resume: bool = False
    """Go on with the run in --out, start it if there is none, and do nothing if it is finished."""
    env: str = "smithy"
    """A benchmark's name, or the path of your own .py file."""
    data: Path | None = None
    """The benchmark's data."""
    env_options: tuple[str, ...] = ()
    """The benchmark's own choices, each as KEY=VALUE."""
    model: str = "Qwen/Qwen2.5-7B-Instruct"
    """A hub name, a model folder or a run folder."""
    skills: Path | None = None
    """A skill library. Default: the one saved with the model, else the benchmark's seed skills."""
    temperature: float = 1.0
    """Of sampling."""
    batch_size: int = 128
    """Episodes that are played at once, on each rank."""
    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """auto: vLLM on a GPU with bf16, if it is installed."""
    gpu_memory: float = 0.6
    """The share of the card that vLLM takes while it is awake."""
    load_in_4bit: bool = False
    """Hold the frozen base in 4 bits. For LoRA."""
    dry_run: bool = False
    """Check the flags, data, skills and teacher, then stop."""

    def agent(self) -> str:
        """The model that plays the benchmark."""
        return self.model


@dataclass(kw_only=True)
class Frozen(Common):
    """For commands that train nothing, where --model may also be an OpenAI-compatible URL."""

    api_model: str | None = None
    """When --model is an OpenAI-compatible URL, the model's name there. Default: the only one that it serves."""


@dataclass(kw_only=True)
class Training(Common):
    lr: float | None = None
    """Default: the paper's for full training, and a larger one for LoRA."""
    lora_rank: int = 0
    """Train an adapter of this rank. 0: all weights, or the model's own adapter if it has one."""
    adam_8bit: bool = False
    """Keep Adam's moments in 8 bits. One process only."""
    grad_clip: float = 1.0
    """Largest gradient norm."""
    micro_batch_tokens: int = 4096
    """Distinct tokens in a forward pass. Lower it to save memory: the gradient stays the same."""
    recompute: Literal["auto", "on", "off"] = "auto"
    """Gradient checkpointing. auto: on, except on a CPU."""
    pack: bool = True
    """Compute shared prefixes once. --no-pack runs row by row, with the model's own attention."""
    save_every: int = 10
    """Steps between checkpoints."""
    keep_checkpoints: int = 1
    """Older ones are deleted."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, which you install yourself."""


def check_ranges(flags: Any) -> None:
    for field in fields(flags):
        name, value = field.name, getattr(flags, field.name)
        if type(value) not in (int, float):
            continue
        low = 1 if name in AT_LEAST_ONE else 0
        high = 1 if name in AT_MOST_ONE or name.endswith(("_below", "_above", "_decay")) else math.inf
        if not (low <= value <= high and math.isfinite(value)):
            allowed = f"from {low} to {high}" if high == 1 else f"of {low} or more"
            raise UserError(f"--{name.replace('_', '-')} is {value}: give a number {allowed}")


def inherit_form(flags: Common, args: Sequence[str]) -> None:
    """A model that was trained here is prompted as it was then, except where the command line says otherwise."""
    given = {arg.split("=")[0][2:].replace("-", "_").removeprefix("no_") for arg in args if arg.startswith("--")}
    for name, value in saved.form_of(flags.agent(), flags.env).items():
        if name not in given and (name != "load_in_4bit" or flags.agent() == flags.model):
            setattr(flags, name, value)


def launch(commands: dict[Any, Callable[[Any], object]], about: str | None, args: Sequence[str] | None = None) -> None:
    """Parse one of the dataclasses and call its function. A UserError ends the script with its one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's odd character must not end a run in a log file
    args = sys.argv[1:] if args is None else args
    if len(commands) == 1:
        flags = tyro.cli(next(iter(commands)), args=args, description=about)
    else:
        named = {re.sub("(?<=.)(?=[A-Z])", "-", kind.__name__).lower(): kind for kind in commands}
        flags = tyro.extras.subcommand_cli_from_dict(named, args=args, description=about)
    try:
        check_ranges(flags)
        if isinstance(flags, Common):
            inherit_form(flags, args)
        commands[type(flags)](flags)
    except UserError as error:
        sys.exit(
            f"error: {' '.join(str(error).split())}" if ranks.count() == 1 else f"error on rank {ranks.rank()}: {error}"
        )
    except KeyboardInterrupt:
        sys.exit(130)
