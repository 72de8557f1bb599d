"""Weights as plain tensors, however they are held: sharded, or in 4 bits."""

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
