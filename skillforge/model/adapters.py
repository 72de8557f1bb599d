"""A LoRA model's weights, for a sampler or for the disk.

A sampler takes the adapter apart from its base wherever it can. A step changes a weight by less than bf16 can tell,
so adding the adapter to a bf16 base would round most of the change away.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from skillforge.model.weights import whole


class AdaptedWeights:
    """Iterating gives the merged weights. `adapter` and `base` give the two parts."""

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


def merged_weights(model: Any) -> AdaptedWeights:
    """The weights of the plain model that computes what `model` does, one at a time, tied ones under both names."""
    return AdaptedWeights(model)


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
