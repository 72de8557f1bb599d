"""Load a language model: its device and precision, in full or as a LoRA adapter on a base of 16 or 4 bits."""

import functools
from typing import Any

import torch
import transformers

from skillforge import locating, ranks
from skillforge.errors import UserError
from skillforge.model import families, machine, packing

transformers.logging.disable_progress_bar()
torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each shape, and hardly two of our passes share one


@functools.cache
def _check_for_idle_card() -> None:
    """Without this, torch would take the CPU and say nothing."""
    if not machine.driver():
        return
    if torch.version.cuda is None:
        ranks.say("warning: there is an NVIDIA card, but this torch is built for the CPU: see docs/gpus.md")
        return
    cause = machine.driver_fault() or "check CUDA_VISIBLE_DEVICES, and that this job was given a card"
    raise UserError(f"torch cannot use the NVIDIA card; {cause}. To go on without it, add --device cpu")


def pick_device(name: str) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name in ("auto", "cuda") and not present["cuda"]:
        _check_for_idle_card()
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
    if name in ("auto", "int8"):  # which is for frozen models alone
        on_gpu = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        on_cpu = device.type == "cpu" and cpu_gains_from_bf16()
        name = "bf16" if on_gpu or on_cpu else "fp32"
    return torch.bfloat16 if name == "bf16" else torch.float32


def describe(device: torch.device, dtype: torch.dtype) -> str:
    name = f"cuda ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else device.type
    several = f" on {ranks.count()} ranks" if ranks.count() > 1 else ""
    precision = {torch.bfloat16: "bf16", torch.int8: "int8"}.get(dtype, "fp32")
    return f"device {name}{several}, precision {precision}"


def scale_logits(model: Any) -> None:
    """A `Pack` bypasses Granite's own code for this."""
    if packing.is_packed(model) and model.config.model_type == "granite":
        scaling = model.config.logits_scaling
        model.lm_head.register_forward_hook(lambda _layer, _inputs, logits: logits / scaling)


def load_model(source: str, dtype: torch.dtype, device: torch.device, pack: bool = True, in_4bit: bool = False) -> Any:
    """A frozen model, with its adapter if it has one. With `pack`, where it can be packed, it takes only `Pack`s."""
    families.check_loads(source)
    base = families.base_of(source)
    options: dict[str, Any] = {"attn_implementation": families.attention_for(families.config_of(source), pack)}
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
    if locating.adapter(source):
        import peft

        peft.PeftModel.from_pretrained(model, locating.locate(source), torch_device="cpu")  # changes `model` in place
    if not in_4bit:  # such weights are loaded straight onto the device
        model.to(device)
    return model.requires_grad_(False).eval()


def add_adapter(model: Any, rank: int, seed: int) -> None:
    import peft

    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    peft.get_peft_model(model, config)
