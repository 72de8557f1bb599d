"""Attention over a prefix tree, in blocks: each token sees the tokens on its own path, and no others."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

# Rough costs, in pairs of query and key. They affect only speed.
CALL_COST = {"cpu": 4_000, "cuda": 400_000}  # of one call of attention
KEY_COST = 8  # of fetching one key
MAX_MASK = 1024**2


class Span(NamedTuple):
    """The run of new tokens that one sequence added to a pack."""

    length: int
    path: list[int]  # the nodes from the root to its last token


def into_blocks(spans: list[Span], call_cost: int) -> list[list[Span]]:
    """Neighbouring spans share a call of attention, while that lowers both the whole cost and the cost of a query."""
    blocks: list[list[Span]] = []
    queries = 0  # of the last block
    keys: set[int] = set()

    def cost(query_count: int, key_count: int) -> int:
        return (query_count + KEY_COST) * key_count + call_cost

    for span in spans:
        before = cost(queries, len(keys))
        apart = before + cost(span.length, len(span.path))
        at_same_rate = before * (queries + span.length) / max(queries, 1)
        keys.update(span.path)
        queries += span.length
        if blocks and cost(queries, len(keys)) < min(apart, at_same_rate) and queries * len(keys) <= MAX_MASK:
            blocks[-1].append(span)
        else:
            blocks.append([span])
            queries = span.length
            keys = set(span.path)
    return blocks


def visible(block: list[Span], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The nodes that a block attends to, [keys], and the mask [queries, keys] that keeps each token to its own past."""
    nodes = torch.from_numpy(np.concatenate([span.path for span in block]))
    if len(block) == 1 and (device.type == "cuda" or block[0].length * len(nodes) > MAX_MASK):
        return nodes.to(device), None  # a single path is plain causal attention, which fused kernels do without one
    nodes, columns = nodes.unique(return_inverse=True)
    key_positions = torch.full((len(block), len(nodes)), len(nodes))  # a node off a span's path lies in its future
    queries = []  # for each, its span and its position
    for number, own_columns in enumerate(columns.split([len(span.path) for span in block])):
        end = len(own_columns)
        key_positions[number, own_columns] = torch.arange(end)
        queries += [(number, position) for position in range(end - block[number].length, end)]
    spans, positions = torch.from_numpy(np.array(queries)).to(device).unbind(1)
    hidden = key_positions.to(device)[spans] > positions[:, None]  # the large part, so it is made on the device
    return nodes.to(device), torch.where(hidden, -torch.inf, 0.0).bfloat16()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Query [heads, queries, size] against key and value [kv heads, keys, size]. The result has the query's shape."""
    heads, queries, size = query.shape
    kv_heads, keys, _ = key.shape
    if mask is None:
        key = key.repeat_interleave(heads // kv_heads, dim=0)  # [heads, keys, size]
        value = value.repeat_interleave(heads // kv_heads, dim=0)
        causal = causal_lower_right(queries, keys)
        return scaled_dot_product_attention(query[None], key[None], value[None], causal, scale=scale)[0]
    grouped = query.reshape(kv_heads, -1, size)  # the heads that share a key read it together
    if query.is_cpu and query.dtype == torch.bfloat16 and queries >= 24:
        # The CPU's fused kernel gains nothing from bf16. Two matrix products do, once there are enough queries.
        scores = ((grouped * scale) @ key.transpose(1, 2)).view(heads, queries, keys) + mask
        return (scores.softmax(dim=-1).view(kv_heads, -1, keys) @ value).view(query.shape)
    mask = mask.to(query.dtype).repeat(heads // kv_heads, 1)  # [grouped queries, keys]
    return scaled_dot_product_attention(grouped[None], key[None], value[None], mask, scale=scale).reshape(query.shape)
