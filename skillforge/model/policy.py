"""Putting a sampler and a learner together. Each function loads torch only when it is called."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge import locating, ranks
from skillforge.errors import UserError
from skillforge.flags import Compute, SamplerFlags, Training
from skillforge.model.tokens import Tokens

if TYPE_CHECKING:
    from skillforge.model.learner import Learner
    from skillforge.model.sampler import Sampler

FULL_LR = 1e-6  # GRPO's defaults
LORA_LR = 2e-5


def wants_vllm(flags: SamplerFlags) -> bool:
    import torch

    from skillforge.model import loading

    installed = find_spec("vllm") is not None
    if flags.sampler == "vllm" and not installed:
        raise UserError(
            "--sampler vllm: vLLM is not installed; run `pip install vllm==0.32.0`, or use --sampler transformers"
        )
    device = loading.pick_device(flags.device)
    suits = device.type == "cuda" and loading.pick_dtype(flags.precision, device) == torch.bfloat16
    return flags.sampler == "vllm" or (flags.sampler == "auto" and suits and installed)


def check_setup(flags: Training) -> None:
    """Refuse what cannot work, before any weights load."""
    from skillforge.model.trainable import uses_lora

    uses_lora(flags)
    wants_vllm(flags)


def check_groups(temperature: float, *sizes: int) -> None:
    if temperature == 0 or min(sizes) < 2:
        raise UserError(
            "GRPO compares different episodes of a task: use --temperature above 0 and --group-size 2 or more"
        )


def load_frozen_sampler(model: str, compute: Compute, in_4bit: bool = False) -> Sampler:
    """With transformers: a process can have only one vLLM engine."""
    from skillforge.model import loading
    from skillforge.model.sampler import TransformersSampler

    device = loading.pick_device(compute.device)
    dtype = loading.pick_dtype(compute.precision, device)
    return TransformersSampler(loading.load_model(model, dtype, device, in_4bit=in_4bit))


def load_sampler(flags: SamplerFlags, policy: Any = None, asleep: bool = False) -> Sampler:
    """A sampler of --model. In training, `policy` is the learner's model, and the caller syncs before sampling."""
    from skillforge.model import loading, weights
    from skillforge.model.sampler import TransformersSampler

    device = loading.pick_device(flags.device)
    dtype = loading.pick_dtype(flags.precision, device)
    base = loading.base_of(flags.model)
    if wants_vllm(flags):
        from skillforge.model.vllm_sampler import VllmSampler, start_engine

        sampler = VllmSampler(start_engine(base, dtype, device, flags))
        if asleep:
            sampler.sleep()
        elif locating.adapter(flags.model) or flags.load_in_4bit:
            model = loading.load_model(flags.model, dtype, loading.pick_device("cpu"), in_4bit=flags.load_in_4bit)
            sampler.sync(weights.merged_weights(model))
        return sampler
    if policy is None:
        return load_frozen_sampler(flags.model, flags, flags.load_in_4bit)
    if ranks.count() == 1 and policy.dtype == dtype:
        return TransformersSampler(policy, shared=True)
    return TransformersSampler(loading.load_model(base, dtype, device))


def load_learner(flags: Training, tokens: Tokens, checkpoint: Path | None = None) -> Learner:
    """For GRPO. It keeps a reference only if the flags have a KL penalty."""
    from skillforge.model.learner import Learner
    from skillforge.model.trainable import uses_lora

    default_lr = LORA_LR if uses_lora(flags) else FULL_LR
    lr = default_lr if flags.lr is None else flags.lr
    return Learner(flags, tokens, lr, flags.temperature, checkpoint, reference=getattr(flags, "kl", 0) > 0)


def load_policy(flags: Training, tokens: Tokens, checkpoint: Path | None = None) -> tuple[Learner, Sampler]:
    engine = load_sampler(flags, asleep=True) if wants_vllm(flags) else None  # first, while the card is empty
    learner = load_learner(flags, tokens, checkpoint)
    sampler = engine or load_sampler(flags, learner.model)
    sampler.sync(learner.weights())
    return learner, sampler
