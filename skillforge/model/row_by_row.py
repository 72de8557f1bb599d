"""For models that cannot be packed, and for --no-pack: one sequence at a time, with the model's own attention."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def next_logits(model: Any, caches: list[list[Any]], tokens: list[list[int]]) -> Tensor:
    """[rows, vocabulary]. Each of `caches` is empty or holds its row's cache, and is brought up to date."""
    logits = []
    for cache, ids in zip(caches, tokens, strict=True):
        past = cache.pop() if cache else None
        output = model(torch.tensor([ids], device=model.device), past_key_values=past, use_cache=True, logits_to_keep=1)
        cache.append(output.past_key_values)
        logits.append(output.logits[0, -1])
    return torch.stack(logits)


def logits_and_targets(
    model: Any, sequences: Sequence[list[int]], sampled: Sequence[list[int]]
) -> tuple[Tensor, Tensor]:
    """For all sampled tokens end to end: the logits that predict them, [tokens, vocabulary], and their ids."""
    logits = []
    targets = []
    for ids, positions in zip(sequences, sampled, strict=True):
        inputs = torch.tensor([ids], device=model.device)  # [1, length]
        wanted = torch.tensor(positions, device=model.device)
        logits.append(model(inputs, logits_to_keep=wanted - 1, use_cache=False).logits[0])
        targets.append(inputs[0, wanted])
    return torch.cat(logits), torch.cat(targets)
