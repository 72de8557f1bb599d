"""Each shared token once: many sequences go through the model as one row, laid out as a prefix tree.

A token's activations depend only on the tokens before it, so sequences that begin alike can share them. Each
sequence adds only its new tokens to the row, and in attention those look back along their own path through the
tree. Nothing else in a transformer mixes positions, so the model runs unchanged but for its attention function.
The learner packs training rows. The sampler keeps the tree and its keys and values between calls, as its cache.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from skillforge.model.attention import CALL_COST, Span, attend, into_blocks, visible

ROOT = -1
PIECE = 160  # tokens of a span. Masked pairs are computed all the same, and in pieces there are fewer


def is_packed(model: Any) -> bool:
    return model.config._attn_implementation == "packed"


class Tree:
    """Gives each distinct prefix a numbered node."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node
        self.unused: Iterator[int] = itertools.count()
        self.cache: dict[int, Tensor] | None = None  # the sampler's: layer -> [nodes, 2, kv heads, head size]

    def keep_only(self, sequences: Sequence[Sequence[int]]) -> None:
        """Forget every node that is not on the way to one of these sequences, and reuse its number."""
        kept = {}
        for ids in sequences:
            node = ROOT
            for token in ids:
                edge = (node, token)
                if edge not in self.nodes:
                    break
                node = self.nodes[edge]
                kept[edge] = node
        self.nodes = kept
        taken = set(kept.values())
        self.unused = (node for node in itertools.count() if node not in taken)


class Pack:
    """The tokens of one forward pass: those that the tree has not seen."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.ids: list[int] = []
        self.positions: list[int] = []  # of each token in its own sequence
        self.places: dict[int, int] = {}  # node -> index in `ids`
        self.spans: list[Span] = []

    def add(self, path: list[int], tokens: Sequence[int]) -> int:
        """Extend `path`, in place, by `tokens`. Returns the last token's index in this pack."""
        start = len(self.ids)
        final_length = len(path) + len(tokens)
        for token in tokens:
            edge = (path[-1] if path else ROOT, token)
            is_new = edge not in self.tree.nodes
            if is_new:
                self.tree.nodes[edge] = next(self.tree.unused)
            node = self.tree.nodes[edge]
            path.append(node)
            # The last token's output is wanted even when an earlier pass cached its key and value.
            if is_new or (len(path) == final_length and node not in self.places):
                self.places[node] = len(self.ids)
                self.ids.append(token)
                self.positions.append(len(path) - 1)
            if len(self.ids) - start == PIECE and len(path) < 6 * PIECE:  # further on, the masks would grow too large
                self.spans.append(Span(PIECE, path.copy()))
                start = len(self.ids)
        if len(self.ids) > start:
            self.spans.append(Span(len(self.ids) - start, path.copy()))
        return self.places[path[-1]]

    def run(self, model: Any) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        device = model.device
        blocks = into_blocks(self.spans, CALL_COST.get(device.type, CALL_COST["cuda"]))
        keys, self.masks = zip(*(visible(block, device) for block in blocks), strict=True)
        self.key_nodes = torch.cat(keys)  # [the keys of all blocks]
        self.key_counts = [len(nodes) for nodes in keys]
        self.query_counts = [sum(span.length for span in block) for block in blocks]
        self.nodes = torch.tensor(list(self.places), device=device)  # [tokens]
        self.highest = max(self.places)
        ids = torch.tensor([self.ids], device=device)  # [1, tokens]
        positions = torch.tensor([self.positions], device=device)  # [1, tokens]
        return model.model(input_ids=ids, position_ids=positions, use_cache=False, pack=self).last_hidden_state[0]

    def keys_and_values(self, layer: int, new: Tensor) -> Iterable[Tensor]:
        """What each block attends to, [keys, 2, kv heads, head size]. `new` is this pass's own, in the same form."""
        cache = self.tree.cache
        if cache is None:  # a fresh tree numbers its nodes as the pack does its tokens
            return new.index_select(0, self.key_nodes).split(self.key_counts)
        stored = cache.get(layer, new[:0])
        if len(stored) <= self.highest:
            room = new.new_empty(self.highest * 3 // 2 + 1024 - len(stored), *new.shape[1:])
            stored = torch.cat([stored, room])
            cache[layer] = stored
        stored[self.nodes] = new
        return (stored.index_select(0, nodes) for nodes in self.key_nodes.split(self.key_counts))


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, pack: Pack, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each layer: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    query = query.to(value.dtype)  # under autocast the rotary embedding leaves fp32
    key = key.to(value.dtype)
    new = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)  # [tokens, 2, kv heads, size]
    queries = query[0].split(pack.query_counts, dim=1)  # for each block, [heads, queries, size]
    pasts = pack.keys_and_values(module.layer_idx, new)
    outputs = []
    for block_query, past, block_mask in zip(queries, pasts, pack.masks, strict=True):
        keys, values = past.permute(1, 2, 0, 3)  # each [kv heads, keys, size]
        outputs.append(attend(block_query, keys, values, block_mask, scaling).transpose(0, 1))  # [queries, heads, size]
    return torch.cat(outputs)[None], None


AttentionInterface.register("packed", packed_attention)
