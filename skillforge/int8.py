"""8-bit matrix products for a frozen model on an x86 CPU: a quarter of fp32's memory, and about twice its speed.

Each row of weights and each token is rounded on a scale of its own, so a reply does not depend on its batch.
Rounding moves the probabilities, so only a teacher or a judge gets it without `--precision int8`.
"""

import warnings
from functools import partial
from typing import Any

import scipy.linalg
import torch
from torch import Tensor, nn

from skillforge import saved
from skillforge.episodes import UserError
from skillforge.model import PACKED, config_of, cpu_gains_from_bf16, load_model, scale_logits, without_weights

LARGE = 10**9  # weights
_MIXED = 64  # neighbouring channels
_ROTATION = torch.tensor(scipy.linalg.hadamard(_MIXED) / _MIXED**0.5, dtype=torch.float32)
_LEVELS = 63  # of an input, on each side of zero. With more, AVX2's sums of two products would overflow 16 bits
_PARTS = 6  # in which a model is read


def _mixed(values: Tensor) -> Tensor:
    """A few huge channels would round all others to zero, so spread them out. Done to both sides, it cancels."""
    if values.shape[-1] % _MIXED:
        return values
    return (values.unflatten(-1, (-1, _MIXED)) @ _ROTATION).flatten(-2)


def _largest(rows: Tensor) -> Tensor:
    return rows.abs().amax(dim=-1, keepdim=True).clamp(min=1e-12)


class Int8Linear(nn.Module):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        weight = _mixed(layer.weight.float())
        scales = _largest(weight)[:, 0] / 127
        with warnings.catch_warnings(action="ignore"):  # deprecated, but torch's newer kernels need more than AVX2
            rounded = torch.quantize_per_channel(weight, scales, torch.zeros_like(scales).long(), 0, torch.qint8)
        self.packed = torch.ops.quantized.linear_prepack(rounded, None)
        self.bias = None if layer.bias is None else layer.bias.to(torch.float32, copy=True)

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = _mixed(inputs)
        sizes = _largest(inputs)  # [..., 1]
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        outputs = multiply(inputs / sizes, 1 / _LEVELS, _LEVELS + 1, self.packed).mul_(sizes)
        return outputs if self.bias is None else outputs.add_(self.bias)


def _obstacle(source: str, device: torch.device) -> str | None:
    config = config_of(source)
    if device.type != "cpu" or "fbgemm" not in torch.backends.quantized.supported_engines:
        return "it runs only on an x86 CPU"
    if config.model_type not in PACKED:
        return f"it serves only the families {', '.join(PACKED)}"
    if saved.adapter(source) or getattr(config, "quantization_config", None):
        return f"{source} is an adapter, or is stored quantised"
    return None


def check(source: str, device: torch.device) -> None:
    obstacle = _obstacle(source, device)
    if obstacle:
        raise UserError(f"--precision int8 cannot be used, since {obstacle}: use --precision auto")


def pays_off(source: str, device: torch.device) -> bool:
    """For a model that would be slow and large in fp32."""
    if cpu_gains_from_bf16() or _obstacle(source, device):
        return False
    return without_weights(source).num_parameters() >= LARGE


def load_in_int8(source: str) -> Any:
    """transformers maps the file into memory, and what was read stays there. So each part is read from a new load."""
    torch.backends.quantized.engine = "fbgemm"
    as_stored = config_of(source).dtype or torch.float32
    load = partial(load_model, source, as_stored, torch.device("cpu"))
    model = load()
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for part in range(_PARTS):
        mapped = load()
        for name in names[::-1][part::_PARTS]:  # the output layer first: it is the largest
            model.set_submodule(name, Int8Linear(mapped.get_submodule(name)))
        del mapped
    scale_logits(model)
    return model.float()
