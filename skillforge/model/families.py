"""What works with each family of models. The rest is refused here, from its config alone, before any weights load.

tests/test_families.py tries each family that is named here, and holds the table in docs/gpus.md to what it finds.
"""

import inspect
from typing import Any

import torch
import transformers

from skillforge import locating
from skillforge.errors import UserError

PACKED = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "granite")  # plain causal attention, plain output layer
# vLLM knows these by the learner's names for their weights. A mixture's experts have other names there. SmolLM3 and
# OLMo it runs with transformers' own classes, which it alters so that no learner can be built in the same process.
SYNCED_TO_VLLM = ("llama", "mistral", "qwen2", "qwen3", "granite", "gemma2", "gemma3_text", "phi3")


def base_of(source: str) -> str:
    return locating.adapter(source).get("base_model_name_or_path") or locating.locate(source)


def config_of(source: str) -> Any:
    try:
        return transformers.AutoConfig.from_pretrained(base_of(source))
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot load the model {base_of(source)} ({cause}): check its name, and the network") from None


def without_weights(source: str) -> Any:
    """The model's shapes, which take no memory."""
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config_of(source))


def can_pack(config: Any) -> bool:
    """Other models go row by row."""
    return config.model_type in PACKED and getattr(config, "sliding_window", None) is None


def attention_for(config: Any, pack: bool) -> str | None:
    """None is transformers' own choice, which would drop Gemma 2's cap on the attention's logits."""
    if pack and can_pack(config):
        return "packed"
    return "eager" if getattr(config.get_text_config(), "attn_logit_softcapping", None) else None


def cache_bytes(model: Any) -> int:
    """Of one token's keys and values, in all layers."""
    values = 0
    for layer in model.config.get_text_config().per_layer_config:  # Gemma 4's layers differ in size
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        values += 2 * heads * size
    return values * model.dtype.itemsize


def _refuse(source: str, reason: str, remedy: str = "choose a family from the table in docs/gpus.md") -> UserError:
    return UserError(f"{source} is of the family {config_of(source).model_type}, {reason}: {remedy}")


def check_loads(source: str, to_train: bool = False) -> None:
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
        if locating.adapter(source).get(feature):
            raise UserError(f"{source} is an adapter with {feature}, which vLLM does not take: {remedy}")
