"""What a SkillForge recipe costs in time, disk and GPU memory.

--check measures the pace of this machine. --dry-run has no GPU, and works the pace out from a GPU's data sheet and the
assumptions below, which docs/gpus.md explains. Both then add up the stages in the same way.
"""

import math
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tabulate import tabulate

from skillforge import files, saved
from skillforge.benchmark import Benchmark
from skillforge.config import PromptForm
from skillforge.recipes.catalogue import SHAPES
from skillforge.recipes.plans import Role

Stages = list[tuple[Role, Any]]  # each with its script's dataclass, filled in
_SFT = ("warm-up", "cold start")


# --- Adding up the stages ---


@dataclass
class Pace:
    """In seconds, with all ranks at work."""

    play: float
    """To play one episode of a batch."""
    learn: float
    """To learn from one."""
    between_steps: float
    """To send the weights to the sampler, and a step's share of saving them."""


def count_episodes(
    grpo: Any, stages: Stages, benchmark: Benchmark | type[Benchmark], size_of: Callable[[str], int]
) -> tuple[int, int]:
    """Beside GRPO's steps: the episodes that are played, and the most that SFT learns from."""

    def tasks(split: str, limit: int | None) -> int:
        return min(size_of(split), limit) if limit else size_of(split)

    played = 0
    if grpo.valid_every:
        played += math.ceil(grpo.steps / grpo.valid_every) * tasks(benchmark.valid_split, grpo.valid_limit)
    trial = sum(flags.episodes for role, flags in stages if role == "pre-retirement")
    imitated = 0
    for role, flags in stages:
        if role in _SFT:
            imitated += (flags.expert_episodes or trial) * flags.epochs
        elif role == "evaluation":
            played += flags.repeats * tasks(flags.split or benchmark.test_split, flags.limit)
    return played + trial, imitated


def seconds(grpo: Any, played: int, imitated: int, pace: Pace) -> tuple[float, float]:
    """Of one step of GRPO, and of all stages."""
    step = grpo.tasks_per_step * grpo.group_size * (pace.play + pace.learn) + pace.between_steps
    return step, grpo.steps * step + played * pace.play + imitated * pace.learn


def disk_bytes(grpo: Any, stages: Stages, itemsize: int) -> int:
    """GRPO at its peak, and the models that SFT has left. `itemsize` is the bytes of a finished model's weight."""
    from skillforge.learner import peak_bytes, trained_weights

    models = sum(role in _SFT for role, _ in stages)
    model = trained_weights(grpo.model, grpo.lora_rank) * itemsize
    return peak_bytes(grpo, training=grpo, steps=grpo.steps, itemsize=itemsize) + models * model


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


# --- An estimate without a GPU ---


@dataclass(frozen=True)
class Gpu:
    name: str
    gb: int
    bf16_tflops: float
    """Dense. 0: it has no bf16."""
    fp32_tflops: float
    gb_a_second: int

    def itemsize(self, flags: Any) -> int:
        """Of the numbers that it computes in."""
        return 2 if self.bf16_tflops and flags.precision != "fp32" else 4

    def uses_vllm(self, flags: Any) -> bool:
        return flags.sampler == "vllm" or (flags.sampler == "auto" and self.itemsize(flags) == 2)


GPUS = (  # from NVIDIA's data sheets
    Gpu("H100", 80, 989, 67, 3350),
    Gpu("A100", 80, 312, 19.5, 2039),
    Gpu("RTX 4090", 24, 165, 83, 1008),
    Gpu("L4", 24, 121, 30, 300),
    Gpu("T4", 16, 0, 8.1, 320),
)
SHARE_OF_TFLOPS = 0.25  # that is reached
SHARE_OF_BANDWIDTH = 0.5
DECODE_SECONDS = {"vllm": 0.011, "transformers": 0.03}  # the least for one more token of a batch
SECONDS_BETWEEN_STEPS = 5
SECONDS_TO_START = 60  # for each stage
OPENING_TOKENS = 300  # an episode's instructions, goal and skills
USABLE_MEMORY = 0.95  # CUDA itself takes the rest


def with_shape(model: str, scratch: str) -> str:
    """A recipe's own model becomes a folder with its config alone, so that a plan needs no network."""
    if model not in SHAPES:
        return model
    names = "model_type vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads tie_word_embeddings"
    files.write_json(Path(scratch, model, "config.json"), dict(zip(names.split(), SHAPES[model], strict=True)))
    return str(Path(scratch, model))


def weights_of(model: str) -> int:
    from skillforge.model import without_weights

    with tempfile.TemporaryDirectory() as scratch:
        return without_weights(with_shape(model, scratch)).num_parameters()


class Estimate:
    """`turns` is an episode's limit. The model of `grpo` is the one that the recipe starts from."""

    def __init__(self, grpo: Any, stages: Stages, form: PromptForm, turns: int, ranks: int) -> None:
        from skillforge.learner import trained_weights, uses_lora
        from skillforge.model import check_loads, config_of

        self.grpo = grpo
        self.stages = stages
        self.form = form
        self.turns = turns
        self.ranks = ranks
        self.prompt_tokens = 50 if form.history == "all" and not form.show_actions else 500  # that a turn adds
        self.reply_tokens = form.max_reply_tokens // 4 if form.think else min(form.max_reply_tokens, 10)
        self.lora = uses_lora(grpo, training=grpo)
        with tempfile.TemporaryDirectory() as scratch:
            model = with_shape(grpo.model, scratch)
            check_loads(model, to_train=True)
            self.config = config_of(model).get_text_config()
            self.weights = weights_of(model)
            self.trained = trained_weights(model, grpo.lora_rank)
            self.disk = {size: disk_bytes(replace(grpo, model=model), stages, size) for size in (2, 4)}
        self.teacher = 0 if grpo.teacher == "policy" or saved.is_url(grpo.teacher) else weights_of(grpo.teacher)

    def pace(self, gpu: Gpu) -> Pace:
        grpo = self.grpo
        tflops = gpu.bf16_tflops if gpu.itemsize(grpo) == 2 else gpu.fp32_tflops
        tokens = OPENING_TOKENS + self.turns * (self.prompt_tokens + self.reply_tokens)
        forward = 2 * self.weights * tokens / (SHARE_OF_TFLOPS * tflops * 1e12 * self.ranks)  # over one episode

        # Each token reads all weights once for the whole batch, which waits for its longest reply.
        reading = self.weights * gpu.itemsize(grpo) / (SHARE_OF_BANDWIDTH * gpu.gb_a_second * 1e9)
        decode = max(reading, DECODE_SECONDS["vllm" if gpu.uses_vllm(grpo) else "transformers"])
        longest = min(2 * self.reply_tokens, self.form.max_reply_tokens)
        at_once = min(grpo.tasks_per_step * grpo.group_size, self.form.batch_size * self.ranks)
        play = forward + self.turns * longest * decode / at_once

        # A trained layer is run forward, again for gradient checkpointing, and backward at twice the cost.
        passes = grpo.updates_per_batch * (1 + 3 * (1 - grpo.frozen_share)) + (grpo.kl > 0)
        return Pace(play, passes * forward, SECONDS_BETWEEN_STEPS)

    def learner_bytes(self, flags: Any, gpu: Gpu) -> tuple[float, float]:
        """On each GPU, in a stage that trains: what the learner always holds, and what an update adds to that."""
        from skillforge.learner import LOGIT_CHUNK

        config = self.config
        size = gpu.itemsize(flags)
        embedding = config.vocab_size * config.hidden_size
        if self.lora:
            base = 0.7 * self.weights if flags.load_in_4bit else size * self.weights / self.ranks
            held = base + 4 * self.trained / self.ranks
        else:
            held = 4 * self.weights / self.ranks
        trainable = self.trained - embedding if flags.frozen_share and not self.lora else self.trained
        trained = trainable * (1 - flags.frozen_share) / self.ranks
        moments = (2 if flags.adam_8bit else 8) * trained

        tokens = max(flags.micro_batch_tokens, self.form.max_prompt_tokens + self.form.max_reply_tokens)
        kept_layers = config.num_hidden_layers if flags.recompute == "off" else 1
        inside_a_layer = 6 * getattr(config, "intermediate_size", 4 * config.hidden_size)
        activations = size * tokens * (config.num_hidden_layers * config.hidden_size + kept_layers * inside_a_layer)
        unsharded = 2 * embedding * 8 if self.ranks > 1 else 0  # with the output layer, and their gradients
        logits = 3 * LOGIT_CHUNK * config.vocab_size * 4
        return held + moments, 4 * trained + activations + unsharded + logits

    def memory_bytes(self, gpu: Gpu) -> tuple[float, float]:
        """The most on each GPU while sampling, and while learning."""
        size = gpu.itemsize(self.grpo)
        held, update = self.learner_bytes(self.grpo, gpu)
        held += size * self.teacher
        engine = 0.0
        if gpu.uses_vllm(self.grpo):
            engine = max(self.grpo.gpu_memory * gpu.gb * 1e9, size * self.weights)
        elif self.ranks > 1 or (size == 2 and not self.lora):  # our sampler cannot share the learner's model
            held += size * self.weights
        in_sft = [sum(self.learner_bytes(flags, gpu)) for role, flags in self.stages if role in _SFT]
        return held + engine, max([held + update, *in_sft])

    def describe(self, played: int, imitated: int) -> str:
        """A table with a row for each of GPUS, from what `count_episodes` gives."""
        rows = []
        for gpu in GPUS:
            memory = self.memory_bytes(gpu)
            disk = self.disk[4 if self.lora else gpu.itemsize(self.grpo)]
            _, working = seconds(self.grpo, played, imitated, self.pace(gpu))
            hours = (working + SECONDS_TO_START * len(self.stages)) / 3600
            time = f"about {hours:.0f} h" if hours > 2 else f"about {hours:.1f} h"
            fits = max(memory) <= USABLE_MEMORY * gpu.gb * 1e9
            sizes = [f"{math.ceil(size / 1e9)} GB" for size in (*memory, disk)]
            rows.append([f"{self.ranks} x {gpu.name}, {gpu.gb} GB", *sizes, time if fits else "does not fit"])

        lines = [tabulate(rows, ["GPUs", "Sampling, each", "Learning, each", "Disk in --out", "Time"], "plain")]
        a_turn = f"{self.prompt_tokens} prompt and {self.reply_tokens} reply tokens a turn"
        lines.append(f"Every episode is taken to reach turn {self.turns}, with {a_turn}.")
        if self.ranks > 1:
            lines.append(f"Loading needs up to {4 * self.weights * (self.ranks + 1) / 1e9:.0f} GB of main memory.")
        return "\n".join(lines)
