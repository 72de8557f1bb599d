"""Each shared token once: many sequences go through the model as one row, laid out as a prefix tree.

A token's activations depend only on the tokens before it, so sequences that begin alike can share them. Each
sequence adds only its new tokens to the row, and in attention those look back along their own path through the
tree. Nothing else in a transformer mixes positions, so the model runs unchanged but for its attention function.
The learner packs training rows. The sampler keeps the tree and its keys and values between calls, as its cache.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.bias import causal_lower_right
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

ROOT = -1
# Rough costs of attention, in pairs of query and key: of one call, and of fetching one key. They affect only speed.
CALL_COST, KEY_COST = {"cpu": 4_000, "cuda": 400_000}, 8
MAX_MASK = 1024**2  # pairs
LOGIT_CHUNK = 1024  # positions whose logits exist at once: 0.6 GB in fp32 with Qwen's vocabulary


def can_pack(config: Any) -> bool:
    """Only plain causal attention and a plain output layer are packed. Other models go row by row."""
    plain = config.model_type in ("llama", "mistral", "qwen2", "qwen3")
    return plain and getattr(config, "sliding_window", None) is None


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
                if (edge := (node, token)) not in self.nodes:
                    break
                node = kept[edge] = self.nodes[edge]
        self.nodes, taken = kept, set(kept.values())
        self.unused = (node for node in itertools.count() if node not in taken)


class Span(NamedTuple):
    """The run of new tokens that one sequence added to a pack."""

    length: int
    path: list[int]  # the nodes from the root to its last token


class Pack:
    """The tokens of one forward pass: those that the tree has not seen."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self.ids: list[int] = []
        self.positions: list[int] = []
        self.places: dict[int, int] = {}  # node -> index in `ids`
        self.spans: list[Span] = []

    def add(self, path: list[int], tokens: Sequence[int]) -> int:
        """Extend `path`, in place, by `tokens`. Returns the last token's index in this pack."""
        start, end = len(self.ids), len(path) + len(tokens)
        for token in tokens:
            edge = (path[-1] if path else ROOT, token)
            if new := edge not in self.tree.nodes:
                self.tree.nodes[edge] = next(self.tree.unused)
            path.append(self.tree.nodes[edge])
            # The last token's output is wanted even when an earlier pass cached its key and value.
            if new or (len(path) == end and path[-1] not in self.places):
                self.places[path[-1]] = len(self.ids)
                self.ids.append(token)
                self.positions.append(len(path) - 1)
        if length := len(self.ids) - start:
            self.spans.append(Span(length, path.copy()))
        return self.places[path[-1]]

    def run(self, model: Any) -> Tensor:
        """The final hidden states, [tokens, hidden]."""
        device = model.device
        blocks = into_blocks(self.spans, CALL_COST.get(device.type, CALL_COST["cuda"]))
        keys, masks = zip(*(visible(block, device) for block in blocks), strict=True)
        self.key_nodes, self.key_counts = torch.cat(keys), [len(nodes) for nodes in keys]
        self.masks, self.query_counts = masks, [sum(span.length for span in block) for block in blocks]
        self.nodes, self.highest = torch.tensor(list(self.places), device=device), max(self.places)
        ids, positions = torch.tensor([self.ids], device=device), torch.tensor([self.positions], device=device)
        return model.model(input_ids=ids, position_ids=positions, use_cache=False, pack=self).last_hidden_state[0]

    def keys_and_values(self, layer: int, new: Tensor) -> Iterable[Tensor]:
        """What each block attends to. `new` is this pass's own, [tokens, 2, kv heads, head size]."""
        if (cache := self.tree.cache) is None:  # a fresh tree numbers its nodes as the pack does its tokens
            return new.index_select(0, self.key_nodes).split(self.key_counts)
        stored = cache.get(layer, new[:0])
        if len(stored) <= self.highest:
            room = new.new_empty(self.highest * 3 // 2 + 1024 - len(stored), *new.shape[1:])
            stored = cache[layer] = torch.cat([stored, room])
        stored[self.nodes] = new
        return (stored.index_select(0, nodes) for nodes in self.key_nodes.split(self.key_counts))


def into_blocks(spans: list[Span], call_cost: int) -> list[list[Span]]:
    """Neighbouring spans share a call of attention, for as long as that lowers the cost of a query."""

    def cost_per_query() -> float:
        return ((queries + KEY_COST) * len(keys) + call_cost) / max(queries, 1)

    blocks: list[list[Span]] = []
    queries, keys = 0, set[int]()
    for span in spans:
        before = cost_per_query()
        keys.update(span.path)
        queries += span.length
        if blocks and cost_per_query() < before and queries * len(keys) <= MAX_MASK:
            blocks[-1].append(span)
        else:
            blocks.append([span])
            queries, keys = span.length, set(span.path)
    return blocks


def visible(block: list[Span], device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The nodes that a block attends to, and the mask [queries, nodes] that keeps each token to its own past."""
    nodes = torch.from_numpy(np.concatenate([span.path for span in block]))
    if len(block) == 1 and (device.type == "cuda" or block[0].length * len(nodes) > MAX_MASK):
        return nodes.to(device), None  # a single path is plain causal attention, which fused kernels do without one
    nodes, columns = nodes.unique(return_inverse=True)
    masks = []
    for span, own in zip(block, columns.split([len(span.path) for span in block]), strict=True):
        position = torch.full((len(nodes),), len(span.path))  # a node off this path counts as being in the future
        position[own] = torch.arange(len(span.path))
        masks.append(position > torch.arange(len(span.path) - span.length, len(span.path))[:, None])
    return nodes.to(device), torch.where(torch.cat(masks).to(device), -torch.inf, 0.0).bfloat16()


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float) -> Tensor:
    """Query [heads, queries, size] against key and value [kv heads, keys, size]."""
    (heads, queries, size), (kv_heads, keys, _) = query.shape, key.shape
    if mask is None:
        key, value = (x.repeat_interleave(heads // kv_heads, dim=0)[None] for x in (key, value))
        return F.scaled_dot_product_attention(query[None], key, value, causal_lower_right(queries, keys), scale=scale)[
            0
        ]
    grouped = query.reshape(kv_heads, -1, size)  # the heads that share a key read it together
    if query.is_cpu and query.dtype == torch.bfloat16 and queries >= 24:
        # The CPU's fused kernel gains nothing from bf16. Two matrix products do, once there are enough queries.
        scores = ((grouped * scale) @ key.transpose(1, 2)).view(heads, queries, keys) + mask
        return (scores.softmax(dim=-1).view(kv_heads, -1, keys) @ value).view(query.shape)
    mask = mask.to(query.dtype).repeat(heads // kv_heads, 1)
    return F.scaled_dot_product_attention(grouped[None], key[None], value[None], mask, scale=scale).reshape(query.shape)


def packed_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, *, pack: Pack, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """What transformers calls in each layer: [1, heads, tokens, size] in, [1, tokens, heads, size] out."""
    query, key = query.to(value.dtype), key.to(value.dtype)  # under autocast the rotary embedding leaves fp32
    new = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)
    queries, pasts = query[0].split(pack.query_counts, dim=1), pack.keys_and_values(module.layer_idx, new)
    outputs = []
    for block_query, past, block_mask in zip(queries, pasts, pack.masks, strict=True):
        keys, values = past.permute(1, 2, 0, 3)
        outputs.append(attend(block_query, keys, values, block_mask, scaling).transpose(0, 1))
    return torch.cat(outputs)[None], None


AttentionInterface.register("packed", packed_attention)


class Scorer(nn.Module):
    """Log-probabilities of sampled tokens. A module, so that FSDP2 can wrap the whole computation."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model, self.temperature = model, temperature

    def forward(self, sequences: Sequence[list[int]], sampled: Sequence[list[int]]) -> Tensor:
        """One value for each position in `sampled`, all sequences end to end."""
        device = self.model.device
        tokens = [ids[at] for ids, positions in zip(sequences, sampled, strict=True) for at in positions]
        if self.model.config._attn_implementation != "packed":
            inputs = [torch.tensor([ids], device=device) for ids in sequences]
            wanted = [torch.tensor(positions, device=device) - 1 for positions in sampled]
            rows = [
                self.model(x, logits_to_keep=at, use_cache=False).logits[0]
                for x, at in zip(inputs, wanted, strict=True)
            ]
            return self.pick(torch.cat(rows), torch.tensor(tokens, device=device))

        pack, wanted_pairs = Pack(Tree()), []
        for ids, positions in zip(sequences, sampled, strict=True):
            path: list[int] = []
            pack.add(path, ids[: positions[-1]])
            wanted_pairs += [(path[at - 1], ids[at]) for at in positions]  # a token is predicted from the one before
        pairs, inverse = torch.tensor(wanted_pairs).unique(dim=0, return_inverse=True)
        places, targets = pairs.to(device).unbind(1)
        chunks = list(zip(pack.run(self.model)[places].split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True))
        # All but the last chunk of logits are dropped, and made again in the backward pass.
        parts = [checkpoint(self.head, *chunk, use_reentrant=False) for chunk in chunks[:-1]]
        return torch.cat([*parts, self.head(*chunks[-1])])[inverse.to(device)]

    def head(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return self.pick(self.model.lm_head(hidden), tokens)

    def pick(self, logits: Tensor, tokens: Tensor) -> Tensor:
        return -F.cross_entropy(logits.float() / self.temperature, tokens, reduction="none")
