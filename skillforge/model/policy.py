"""Putting a sampler and a learner together. Each function loads torch only when it is called."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge import locating, ranks
from skillforge.errors import UserError
from skillforge.flags import Compute, SamplerFlags, Training
from skillforge.model import machine
from skillforge.model.tokens import Tokens

if TYPE_CHECKING:
    import torch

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


def _lora_rank(flags: SamplerFlags) -> int:
    return locating.adapter(flags.model).get("r") or getattr(flags, "lora_rank", 0)


def _check_sampler(flags: SamplerFlags, training: bool) -> None:
    from skillforge.model import families, loading

    if not wants_vllm(flags):
        return
    if training or locating.adapter(flags.model) or flags.load_in_4bit:
        families.check_syncs_to_vllm(flags.model)
    if loading.pick_device(flags.device).type == "cuda" and machine.compiler_fault():
        raise UserError(f"{machine.compiler_fault()}. To go on without it, add --sampler transformers")


def check_setup(flags: Training, learners: int = 1) -> None:
    """Refuse what cannot work, before any weights load."""
    from skillforge.model import disk, families
    from skillforge.model.trainable import uses_lora

    uses_lora(flags)
    families.check_loads(flags.model, to_train=True)
    _check_sampler(flags, training=True)
    ranks.on_first(lambda: disk.check_room(flags, getattr(flags, "steps", 1), learners))


def check_frozen(model: str, compute: Compute | None = None) -> None:
    """For a teacher or a judge, whose weights load only when it is first asked."""
    from skillforge.model import families, int8, loading

    families.check_loads(model)
    if compute and compute.precision == "int8":
        int8.check(model, loading.pick_device(compute.device))


def check_groups(temperature: float, *sizes: int) -> None:
    if temperature == 0 or min(sizes) < 2:
        raise UserError(
            "GRPO compares different episodes of a task: use --temperature above 0 and --group-size 2 or more"
        )


def _announce(model: str, compute: Compute, sampler: str) -> tuple[torch.device, torch.dtype]:
    from skillforge.model import loading

    device = loading.pick_device(compute.device)
    dtype = loading.pick_dtype(compute.precision, device)
    ranks.say(f"{model}: {loading.describe(device, dtype)}, sampler {sampler}")
    return device, dtype


def load_frozen_sampler(model: str, compute: Compute, in_4bit: bool = False) -> Sampler:
    """With transformers: a process can have only one vLLM engine."""
    import torch

    from skillforge.model import int8, loading
    from skillforge.model.sampler import TransformersSampler

    pack = getattr(compute, "pack", True)
    device = loading.pick_device(compute.device)
    if not in_4bit and int8.is_wanted(model, compute.precision, device):
        ranks.say(f"{model}: {loading.describe(device, torch.int8)}, sampler transformers")
        return TransformersSampler(int8.load_model(model, pack))
    device, dtype = _announce(model, compute, "transformers")
    return TransformersSampler(loading.load_model(model, dtype, device, pack, in_4bit))


def _load_vllm(flags: SamplerFlags, training: bool, asleep: bool) -> Sampler:
    import torch

    from skillforge.model import adapters, families, loading
    from skillforge.model.vllm_sampler import VllmSampler, start_engine

    device, dtype = _announce(flags.model, flags, "vllm")
    rank = _lora_rank(flags) if training or locating.adapter(flags.model) else 0
    if device.type == "cuda" and dtype == torch.float32:
        rank = 0  # vLLM's kernels for adapters take no fp32, where merging loses nothing
    engine = start_engine(families.base_of(flags.model), dtype, device, flags, rank)
    has_head = families.config_of(flags.model).model_type != "gemma2"
    sampler = VllmSampler(engine, takes_adapters=rank > 0, has_base=not flags.load_in_4bit, has_head=has_head)
    if asleep:
        sampler.sleep()
    elif locating.adapter(flags.model) or flags.load_in_4bit:
        place = device if flags.load_in_4bit else torch.device("cpu")  # quantising is far too slow on a CPU
        model = loading.load_model(flags.model, dtype, place, in_4bit=flags.load_in_4bit)
        sampler.sync(adapters.merged_weights(model))
    return sampler


def load_sampler(flags: SamplerFlags, policy: Any = None, asleep: bool = False) -> Sampler:
    """A sampler of --model. In training, `policy` is the learner's model, and the caller syncs before sampling."""
    from skillforge.model import loading
    from skillforge.model.sampler import TransformersSampler

    training = asleep or policy is not None
    _check_sampler(flags, training)
    if wants_vllm(flags):
        return _load_vllm(flags, training, asleep)
    if policy is None:
        return load_frozen_sampler(flags.model, flags, flags.load_in_4bit)
    device, dtype = _announce(flags.model, flags, "transformers")
    if ranks.count() == 1 and policy.dtype == dtype:
        return TransformersSampler(policy, shared=True)
    model = loading.load_model(flags.model, dtype, device, getattr(flags, "pack", True), flags.load_in_4bit)
    if _lora_rank(flags) and not locating.adapter(flags.model):
        loading.add_adapter(model, _lora_rank(flags), flags.seed)
    return TransformersSampler(model)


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
