"""Weights as plain tensors, however they are held: sharded, in 4 bits, or with an adapter."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def local(tensor: Any) -> Tensor:
    """This rank's part of a weight."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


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
