"""Load a language model: its device and precision, in full or as a LoRA adapter on a base of 16 or 4 bits."""

from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch import Tensor

from skillforge import ranks, saved
from skillforge.errors import UserError
from skillforge.packing import can_pack

transformers.logging.disable_progress_bar()


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = next(kind for kind in present if present[kind])
    if not present[name]:
        raise UserError(f"--device {name}: torch finds no such device here; use --device auto")
    return torch.device("cuda", ranks.local_rank()) if name == "cuda" else torch.device(name)


def cpu_gains_from_bf16() -> bool:
    """Intel's AVX-512 has bf16 too, but multiplies it more slowly than fp32. There only AMX counts."""
    cpu = torch.cpu.get_capabilities()
    return bool(cpu.get("amx_bf16") or (cpu.get("avx512_bf16") and cpu.get("sse4a")))  # only AMD has SSE4a


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    """The precision to compute in. Emulated bf16 is slower than fp32, so `auto` wants it in the hardware."""
    if name == "auto":
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        on_cpu = device.type == "cpu" and cpu_gains_from_bf16()
        name = "bf16" if on_gpu or on_cpu else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def base_of(source: str) -> str:
    return saved.adapter(source).get("base_model_name_or_path") or saved.locate(source)


def load_model(source: str, dtype: torch.dtype, device: torch.device, pack: bool = True, in_4bit: bool = False) -> Any:
    """A frozen model, with its adapter if it has one. With `pack`, where it can be packed, it takes only `Pack`s."""
    base, options = base_of(source), dict[str, Any]()
    if pack and can_pack(transformers.AutoConfig.from_pretrained(base)):
        options["attn_implementation"] = "packed"
    if in_4bit:
        nf4 = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
        options |= {"quantization_config": nf4, "device_map": {"": device}}
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=dtype, **options)
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # it would repack 4-bit weights, and spoil later gradients
            module.support_avx512bf16_for_cpu = False
    if saved.adapter(source):
        import peft

        peft.PeftModel.from_pretrained(model, saved.locate(source), torch_device="cpu")  # changes `model` in place
    return (model if in_4bit else model.to(device)).requires_grad_(False).eval()


def add_adapter(model: Any, rank: int, seed: int) -> None:
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(model, config)


def whole(tensor: Any) -> Tensor:
    """A weight as one plain tensor. Gathering a sharded one is a collective: every rank must ask."""
    if getattr(tensor, "quant_state", None) is not None:
        from bitsandbytes.functional import dequantize_4bit

        return dequantize_4bit(tensor.data, tensor.quant_state)
    return tensor.full_tensor().detach() if hasattr(tensor, "full_tensor") else tensor.detach()


def merged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights of the plain model that computes what `model` does, one at a time, tied ones under both names.

    An adapter is added to a copy. Merging it in and taking it out again would wear the base down by rounding.
    """
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if "lora_" in name:
            continue
        weight = whole(parameter)
        if name.endswith(".base_layer.weight"):
            layer = model.get_submodule(name.removesuffix(".base_layer.weight"))
            delta = whole(layer.lora_B["default"].weight) @ whole(layer.lora_A["default"].weight)
            weight = weight + layer.scaling["default"] * (delta.T if layer.fan_in_fan_out else delta)
        yield name.replace(".base_layer.", "."), weight
