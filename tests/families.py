"""A tiny model of each family in the manual's table, saved as that family's real checkpoints are."""

import torch
import transformers
from helpers import make_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SETTINGS = {  # those that set a family apart are large enough to show when they are ignored
    "llama": {},
    "mistral": {"sliding_window": None},
    "qwen2": {},
    "qwen3": {},
    "smollm3": {"no_rope_layers": [1, 0]},
    "granite": {"logits_scaling": 3.0, "attention_multiplier": 0.1, "embedding_multiplier": 2.0},
    "gemma2": {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 32},
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 32},
    "phi3": {},
    "qwen3_moe": EXPERTS,
    "mixtral": {"num_local_experts": 4},
    "qwen3_5": {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
        "tie_word_embeddings": False,
    },
    "llama4": {"num_local_experts": 2, "intermediate_size_mlp": 32},
    "gemma3": {},
    "gemma4": {"vocab_size_per_layer_input": 1500, "hidden_size_per_layer_input": 8, "pad_token_id": 0},
    "mistral3": {"sliding_window": None},
    "mamba": {},
}
NESTED = {"qwen3_5": "qwen3_5_text", "llama4": "llama4_text", "gemma3": "gemma3_text", "gemma4": "gemma4_text"}
NESTED |= {"mistral3": "mistral"}
VISION = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "depth": 1}


def make_family(folder, family):
    settings = SETTINGS[family] | {"initializer_range": 0.1, "hidden_size": 128}  # heads times their size
    make_model(folder, NESTED.get(family, family), **settings)
    if family in NESTED:
        text = transformers.AutoConfig.from_pretrained(folder).to_dict()
        config = transformers.AutoConfig.for_model(family, text_config=text, vision_config=dict(VISION))
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)
