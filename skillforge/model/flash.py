"""Attention over a prefix tree on a GPU: the spans' paths are laid end to end, and FlashAttention takes them at once.

A GPU waits for calls far longer than for arithmetic, so copying a shared prefix for each span is the cheaper way there.
"""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skillforge.model.attention import Span

MAX_KEYS = 2**17  # of one call: their copies take 0.3 GB for a model of 7B


def can_serve(model: Any) -> bool:
    in_bf16 = model.dtype == torch.bfloat16 or torch.is_autocast_enabled("cuda")
    return in_bf16 and torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability()[0] >= 8


class FlashBlock:
    """Spans that share one call."""

    def __init__(self, spans: list[Span], device: torch.device) -> None:
        lengths = [span.length for span in spans]
        depths = [len(span.path) for span in spans]
        self.queries = sum(lengths)
        self.nodes = torch.from_numpy(np.concatenate([span.path for span in spans])).to(device)  # [keys]
        self.query_starts = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
        self.key_starts = torch.tensor([0, *accumulate(depths)], dtype=torch.int32, device=device)
        self.longest = max(2, *lengths)  # at 1 the kernel regroups the heads, in a way that is meant only for decoding
        self.deepest = max(depths)

    def attend(self, query: Tensor, past: Tensor, scale: float) -> Tensor:
        """As Block.attend. The kernel's causal mask ends at the last key, which is where a span lies in its path."""
        key, value = past.unbind(1)
        layout = (self.query_starts, self.key_starts, self.longest, self.deepest)
        # torch's varlen_attn wraps this operator, but takes shared key heads differently from version to version.
        return torch.ops.aten._flash_attention_forward(
            query, key, value, *layout, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=scale
        )[0]


def flash_blocks(spans: list[Span], device: torch.device) -> list[FlashBlock]:
    count = max(1, MAX_KEYS // max(len(span.path) for span in spans))
    return [FlashBlock(spans[start : start + count], device) for start in range(0, len(spans), count)]
