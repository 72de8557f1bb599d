"""A language model in memory: its device and precision, loading it, and its weights as plain tensors.

The weights may be whole, sharded over ranks, held in 4 bits, or a frozen base with a LoRA adapter. A model that cannot
work is refused from its config alone, before any weights load. docs/gpus.md has the table of families.
"""

import functools
import inspect
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from skillforge import machine, ranks, saved
from skillforge.episodes import Unavailable, UserError
from skillforge.packing import is_packed

transformers.logging.disable_progress_bar()
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and hardly two of our passes share one

DTYPE_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.int8: "int8"}
PACKED = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")  # plain causal attention, plain output layer
# vLLM knows these by the learner's names for their weights. A mixture's experts have other names there. SmolLM3 and
# OLMo it runs with transformers' own classes, which it alters so that no learner can be built in the same process.
SYNCED_TO_VLLM = ("llama", "mistral", "qwen2", "qwen3", "granite", "gemma2", "gemma3_text", "phi3")


# --- The device and the precision ---


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name in ("auto", "cuda") and not present["cuda"]:
        _check_for_idle_card()
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present[name]:
        raise Unavailable(f"--device {name}: torch finds no such device here; use --device auto")
    return torch.device("cuda", ranks.local_rank()) if name == "cuda" else torch.device(name)


@functools.cache
def _check_for_idle_card() -> None:
    """Without this, torch would take the CPU and say nothing."""
    if not machine.driver():
        return
    if torch.version.cuda is None:
        ranks.say("warning: there is an NVIDIA GPU, but this torch is built for the CPU: see docs/gpus.md")
        return
    cause = machine.driver_fault() or "check CUDA_VISIBLE_DEVICES, and that this job was given a GPU"
    raise Unavailable(f"torch cannot use the NVIDIA GPU; {cause}. To go on without it, add --device cpu")


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The precision to compute in. Emulated bf16 is slower than fp32, so `auto` wants it in the hardware."""
    if name in ("auto", "int8"):  # what cannot run in int8, such as training, takes the same as under auto
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        on_cpu = device.type == "cpu" and cpu_gains_from_bf16()
        name = "bf16" if on_gpu or on_cpu else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def cpu_gains_from_bf16() -> bool:
    """Intel's AVX-512 has bf16 too, but multiplies it more slowly than fp32. There only AMX counts."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and cpu.get("sse4a")))  # only AMD has SSE4a


def describe_device(device: torch.device, dtype: torch.dtype) -> str:
    name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    several = f" on {ranks.count()} ranks" if ranks.count() > 1 else ""
    return f"device {name}{several}, precision {DTYPE_NAMES[dtype]}"


# --- Loading ---


def load_model(source: str, dtype: torch.dtype, device: torch.device, pack: bool = True, in_4bit: bool = False) -> Any:
    """A frozen model, with its adapter if it has one. With `pack`, where it can be packed, it takes only `Pack`s."""
    check_loads(source)
    base = base_of(source)
    options: dict[str, Any] = {"attn_implementation": _attention_for(config_of(source), pack)}
    if in_4bit:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options |= {"quantization_config": nf4, "device_map": {"": device}}
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **options)
    scale_logits(model)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it would repack 4-bit weights, and spoil later gradients
            module.support_avx512bf16_for_cpu = False
    if saved.adapter(source):
        import peft

        peft.PeftModel.from_pretrained(model, saved.locate(source), torch_device="cpu")  # changes `model` in place
    if not in_4bit:  # such weights are loaded straight onto the device
        model.to(device)
    return model.requires_grad_(False).eval()


def _attention_for(config: Any, pack: bool) -> str | None:
    """None is transformers' own choice, which would drop Gemma 2's cap on the attention's logits."""
    if pack and config.model_type in PACKED and getattr(config, "sliding_window", None) is None:
        return "packed"
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def scale_logits(model: Any) -> None:
    """A `Pack` bypasses Granite's own code for this."""
    if is_packed(model) and model.config.model_type == "granite":
        scaling = model.config.logits_scaling
        model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits / scaling)


def add_adapter(model: Any, rank: int, seed: int) -> None:
    """A new LoRA adapter on every linear layer, in place. It changes nothing until it is trained."""
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(model, config)


# --- What the config alone tells ---


def base_of(source: str) -> str:
    """Where the full weights are: an adapter names its base."""
    return saved.adapter(source).get("base_model_name_or_path") or saved.locate(source)


def config_of(source: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(base_of(source))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise Unavailable(
            f"cannot load the model {base_of(source)} ({cause}): check its name, and the network"
        ) from None


def without_weights(source: str) -> Any:
    """The model's shapes, which take no memory."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(source))


def check_loads(source: str, to_train: bool = False) -> None:
    """Refuses a family that cannot be sampled from, or with `to_train` one that cannot be trained."""
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config_of(source)), None)
    if kind is None:
        raise _refuse(source, "which transformers does not load as a plain language model")
    if not {"past_key_values", "logits_to_keep"} <= set(inspect.signature(kind.forward).parameters):
        raise _refuse(source, "whose cache the transformers sampler cannot keep")
    has_vision = "text_config" in kind.config_class.sub_configs  # those weights would get no gradient
    if to_train and (has_vision or kind.__name__ == "Llama4ForCausalLM"):  # peft mistakes its router for a plain layer
        raise _refuse(source, "which can play but cannot be trained here")


def check_syncs_to_vllm(source: str) -> None:
    """For training, an adapter or 4 bits. Otherwise vLLM reads the checkpoint itself, whatever its family."""
    config = config_of(source)
    remedy = "use --sampler transformers, which is slower"
    if config.model_type not in SYNCED_TO_VLLM:
        raise _refuse(source, "whose weights cannot be sent to vLLM", remedy)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{source} is stored quantised, and vLLM is sent plain weights: {remedy}")
    for feature in ("use_dora", "modules_to_save", "lora_bias"):
        if saved.adapter(source).get(feature):
            raise UserError(f"{source} is an adapter with {feature}, which vLLM does not take: {remedy}")


def _refuse(source: str, reason: str, remedy: str = "choose a family from the table in docs/gpus.md") -> UserError:
    return UserError(f"{source} is of the family {config_of(source).model_type}, {reason}: {remedy}")


# --- Weights as plain tensors, to send to a sampler or to save ---


def local(tensor: Any) -> Tensor:
    """This rank's part of a weight."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def whole(tensor: Any) -> Tensor:
    """A weight as one plain tensor. Gathering a sharded one is a collective: every rank must ask."""
    if getattr(tensor, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(tensor.data, tensor.quant_state)
    return tensor.full_tensor().detach() if hasattr(tensor, "full_tensor") else tensor.detach()


class AdaptedWeights:
    """A LoRA model's weights. Iterating gives them merged, and `adapter` and `base` give the two parts.

    A sampler takes the parts wherever it can. A step changes a weight by less than bf16 can tell, so adding the adapter
    to a bf16 base would round most of the change away.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.merged = _merged(model)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self

    def __next__(self) -> tuple[str, Tensor]:
        return next(self.merged)

    def adapter(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, whole(weight)) for name, weight in self.model.named_parameters() if "lora_" in name)

    def base(self) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self.model.named_parameters(remove_duplicate=False):
            if "lora_" not in name:
                yield name.replace(".base_layer.", "."), whole(weight)


def _merged(model: Any) -> Iterator[tuple[str, Tensor]]:
    """An adapter is added to a copy. Merging it in and taking it out again would wear the base down by rounding."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if "lora_" in name:
            continue
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            delta = whole(layer.lora_B["default"].weight) @ whole(layer.lora_A["default"].weight)
            weight = weight + layer.scaling["default"] * (delta.T if layer.fan_in_fan_out else delta)
        yield name.replace(".base_layer.", "."), weight


def save_adapter(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """In peft's format, which vLLM reads too."""
    model.peft_config["default"].save_pretrained(folder)
    named = {f"base_model.model.{name.replace('.default.', '.')}": weight for name, weight in state.items()}
    save_file(named, folder / "adapter_model.safetensors")


def take_generation_config(model: Any, stop: set[int]) -> Any:
    """The settings that `generate` and servers will read. A base model's lack the token that ends a reply.

    They are saved apart, since transformers refuses to save a model with some that it loads, such as a temperature
    without `do_sample`.
    """
    generation = model.generation_config
    model.generation_config = transformers.GenerationConfig()
    own = generation.eos_token_id
    own = [own] if isinstance(own, int) else own or []
    generation.eos_token_id = own + sorted(stop - set(own))
    return generation


def free_bytes(folder: Path) -> int:
    """On the disk where the folder is, or will be."""
    folder = folder.absolute()
    return shutil.disk_usage(next(place for place in (folder, *folder.parents) if place.exists())).free


def cannot_write(folder: Path, error: BaseException) -> UserError:
    """safetensors, tokenizers and torch each have their own exception for this, and some hold a whole traceback."""
    cause = str(error).strip().rpartition("\n")[2]
    return UserError(
        f"cannot write {folder} ({cause}): its disk has {free_bytes(folder) / 1e9:.3g} GB free; "
        "make room, check that you may write there, and use --resume"
    )
