"""Each shared token once: many sequences go through the model as one row, laid out as a prefix tree.

A token's activations depend only on the tokens before it, so sequences that begin alike can share them. Each
sequence adds only its new tokens to the row, and in attention those look back along their own path through the
tree. Nothing else in a transformer mixes positions, so the model runs unchanged but for its attention function.
The learner packs training rows. The sampler keeps the tree and its keys and values between calls, as its cache.
"""

from __future__ import annotations

import functools
import itertools
from bisect import bisect_left
from collections.abc import Iterable, Iterator, MutableSequence, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

ROOT = -1
PIECE = 160  # tokens of a span. Masked pairs are computed all the same, and in pieces there are fewer
MAX_MASK = 1024**2  # entries
# Rough costs, in pairs of query and key. They affect only speed.
CALL_COST = {"cpu": 4_000, "cuda": 400_000}  # of one call of attention
KEY_COST = 8  # of fetching one key


class Tree:
    """Gives each distinct prefix a numbered node."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[int, int], int] = {}  # (parent node, token) -> node
        self.unused: Iterator[int] = itertools.count()
        self.highest = 0  # of the numbers that have been in a pass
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


class Span(NamedTuple):
    """The run of new tokens that one sequence added to a pack."""

    length: int
    path: np.ndarray  # the nodes from the root to its last token


class Block(NamedTuple):
    """One call of attention, for some neighbouring tokens of a pack."""

    queries: int
    keys: Tensor  # the nodes that they attend to
    mask: Tensor | None  # [queries, keys]. None: plain causal attention


class Pack:
    """The tokens of one forward pass: those that the tree has not seen."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.ids: list[int] = []
        self.positions: list[int] = []  # of each token in its own sequence
        self.places: dict[int, int] = {}  # node -> index in `ids`
        self.spans: list[Span] = []
        self.blocks: list[Block] = []
        self.laid_out_for = 0  # the tokens of the pack whose blocks these were at first

    def add(self, path: MutableSequence[int], tokens: Sequence[int]) -> int:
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
                self.spans.append(Span(PIECE, np.array(path)))
                start = len(self.ids)
        if len(self.ids) > start:
            self.spans.append(Span(len(self.ids) - start, np.array(path)))
        return self.places[path[-1]]

    def run(self, model: Any, last: Pack | None = None) -> Tensor:
        """The final hidden states, [tokens, hidden]. The sampler gives its `last` pass, to save work."""
        device = model.device
        self.tree.highest = max(self.tree.highest, *self.places)
        self.nodes = torch.tensor(list(self.places), device=device)  # [tokens]
        if not (last and self.keep_blocks_of(last)):
            parts = into_blocks(self.spans, CALL_COST.get(device.type, CALL_COST["cuda"]), self.tree.highest)
            self.blocks = [Block(sum(span.length for span in part), *visible(part, device)) for part in parts]
            self.laid_out_for = len(self.ids)
        ids = torch.tensor([self.ids], device=device)  # [1, tokens]
        positions = torch.tensor([self.positions], device=device)  # [1, tokens]
        return model.model(input_ids=ids, position_ids=positions, use_cache=False, pack=self).last_hidden_state[0]

    def keep_blocks_of(self, last: Pack) -> bool:
        """In decoding, a token sees what the token before it saw, and itself. That spares walking every path again.

        False if this is no such pass, or if so many rows have ended or branched that the blocks no longer suit them.
        """
        is_decoding = len(self.ids) == len(self.spans) and len(last.ids) == len(last.spans) and all(self.positions)
        if not is_decoding or not 0.8 < len(self.ids) / last.laid_out_for < 1.25:
            return False
        before = [last.places.get(span.path[-2], -1) for span in self.spans]  # where each one's parent was in `last`
        if before[0] < 0 or before != sorted(before):
            return False
        blocks = []
        first = 0  # the place in `last` of the block's first token
        for count, keys, mask in last.blocks:
            start, stop = bisect_left(before, first), bisect_left(before, first + count)
            if mask is None and stop - start > 1:
                return False
            if start < stop:
                if mask is not None:
                    parents = [place - first for place in before[start:stop]]
                    seen = mask if parents == list(range(count)) else mask[parents]
                    mask = torch.cat([seen, only_itself(stop - start, mask.device)], dim=1)
                blocks.append(Block(stop - start, torch.cat([keys, self.nodes[start:stop]]), mask))
            first += count
        self.blocks = blocks
        self.laid_out_for = last.laid_out_for
        return True

    def keys_and_values(self, layer: int, new: Tensor) -> Iterable[Tensor]:
        """What each block attends to, [keys, 2, kv heads, head size]. `new` is this pass's own, in the same form."""
        cache = self.tree.cache
        if cache is None:  # a fresh tree numbers its nodes as the pack does its tokens
            keys = [block.keys for block in self.blocks]
            return new.index_select(0, torch.cat(keys)).split([len(nodes) for nodes in keys])
        stored = cache.get(layer, new[:0])
        if len(stored) <= self.tree.highest:
            room = new.new_empty(self.tree.highest * 3 // 2 + 1024 - len(stored), *new.shape[1:])
            stored = torch.cat([stored, room])
            cache[layer] = stored
        stored[self.nodes] = new
        return (stored.index_select(0, block.keys) for block in self.blocks)


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, pack: Pack, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each layer: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    query = query.to(value.dtype)  # under autocast the rotary embedding leaves fp32
    key = key.to(value.dtype)
    new = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)  # [tokens, 2, kv heads, size]
    queries = query[0].split([block.queries for block in pack.blocks], dim=1)  # for each block, [heads, queries, size]
    pasts = pack.keys_and_values(module.layer_idx, new)
    outputs = []
    for block_query, past, block in zip(queries, pasts, pack.blocks, strict=True):
        keys, values = past.permute(1, 2, 0, 3)  # each [kv heads, keys, size]
        outputs.append(attend(block_query, keys, values, block.mask, scaling).transpose(0, 1))  # [queries, heads, size]
    return torch.cat(outputs)[None], None


AttentionInterface.register("packed", packed_attention)


def is_packed(model: Any) -> bool:
    return model.config._attn_implementation == "packed"


# --- Attention over the tree, in blocks: each token sees the tokens on its own path, and no others ---


def into_blocks(spans: list[Span], call_cost: int, highest_node: int) -> list[list[Span]]:
    """Neighbouring spans share a call of attention, while that lowers both the whole cost and the cost of a query."""
    blocks: list[list[Span]] = []
    queries = 0  # of the last block
    keys = 0
    block_of = np.zeros(highest_node + 1, np.int32)  # for each node, the last block that attends to it, from 1

    def cost(query_count: int, key_count: int) -> int:
        return (query_count + KEY_COST) * key_count + call_cost

    for span in spans:
        before = cost(queries, keys)
        apart = before + cost(span.length, len(span.path))
        at_same_rate = before * (queries + span.length) / max(queries, 1)
        keys += int(np.count_nonzero(block_of[span.path] != len(blocks)))
        queries += span.length
        if blocks and cost(queries, keys) < min(apart, at_same_rate) and queries * keys <= MAX_MASK:
            blocks[-1].append(span)
        else:
            blocks.append([span])
            queries = span.length
            keys = len(span.path)
        block_of[span.path] = len(blocks)
    return blocks


def visible(block: list[Span], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The nodes that a block attends to, [keys], and the mask [queries, keys] that keeps each token to its own past."""
    on_device = partial(torch.as_tensor, device=device)
    nodes = np.concatenate([span.path for span in block])
    if len(block) == 1 and (device.type == "cuda" or block[0].length * len(nodes) > MAX_MASK):
        return on_device(nodes), None  # a single path is plain causal attention, which fused kernels do without one

    # Each distinct node gets a column. The sampler does this for every token, and np.unique would take far longer.
    is_key = np.zeros(nodes.max() + 1, bool)
    is_key[nodes] = True
    keys = np.flatnonzero(is_key)
    column_of = np.empty(len(is_key), np.int64)
    column_of[keys] = np.arange(len(keys))

    key_positions = np.full((len(block), len(keys)), len(keys), np.int32)  # a node off a span's path lies in its future
    in_order = np.arange(len(keys), dtype=np.int32)
    queries = []  # for each, its span and its position
    for number, (length, path) in enumerate(block):
        key_positions[number][column_of[path]] = in_order[: len(path)]
        queries += [(number, position) for position in range(len(path) - length, len(path))]
    spans, positions = on_device(np.array(queries, np.int32)).unbind(1)
    # The mask is the large part, so it is made on the device.
    hidden = on_device(key_positions).index_select(0, spans) > positions[:, None]
    return on_device(keys), torch.where(hidden, -torch.inf, 0.0).bfloat16()


@functools.lru_cache(maxsize=256)
def only_itself(tokens: int, device: torch.device) -> Tensor:
    """The mask [tokens, tokens] of tokens that do not see one another."""
    return torch.eye(tokens, device=device).log().bfloat16()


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


# --- Counting what packing saves ---


def new_tokens(sequences: Sequence[list[int]], pack: bool) -> list[int]:
    """What each sequence adds to the one before it."""
    return [len(ids) - (common_length(before, ids) if pack else 0) for before, ids in pairwise([[], *sequences])]


def common_length(a: list[int], b: list[int]) -> int:
    for place, (token, other) in enumerate(zip(a, b, strict=False)):
        if token != other:
            return place
    return min(len(a), len(b))
