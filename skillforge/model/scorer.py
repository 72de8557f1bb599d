"""The log-probabilities of sampled tokens. Logits are made only where a token was sampled."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from skillforge.model import row_by_row
from skillforge.model.batching import common_length
from skillforge.model.packing import Pack, Tree, is_packed

LOGIT_CHUNK = 1024  # positions whose logits exist at once: 0.6 GB in fp32 with Qwen's vocabulary


class Scorer(nn.Module):
    """A module, so that FSDP2 can wrap the whole computation."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature

    def forward(self, sequences: Sequence[list[int]], sampled: Sequence[list[int]]) -> Tensor:
        """[sampled tokens]: one value for each position in `sampled`, all sequences end to end."""
        if not is_packed(self.model):
            return self.pick(*row_by_row.logits_and_targets(self.model, sequences, sampled))
        pack = Pack(Tree())
        pairs: dict[tuple[int, int], int] = {}  # numbers each distinct token, with the place before it that predicts it
        wanted = []
        path: list[int] = []
        previous: list[int] = []
        for ids, positions in zip(sequences, sampled, strict=True):
            del path[common_length(previous, ids[: positions[-1] - 1]) :]  # what the row before has walked is kept
            pack.add(path, ids[len(path) : positions[-1]])
            wanted += [pairs.setdefault((path[position - 1], ids[position]), len(pairs)) for position in positions]
            previous = ids
        places, targets = torch.tensor(list(pairs), device=self.model.device).unbind(1)
        hidden = pack.run(self.model)[places]  # [distinct, hidden]
        *earlier, last = zip(hidden.split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True)
        # All but the last chunk of logits are dropped, and made again in the backward pass.
        parts = [checkpoint(self.head, *chunk, use_reentrant=False) for chunk in earlier]
        logprobs = torch.cat([*parts, self.head(*last)])  # [distinct]
        return logprobs[wanted]

    def head(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return self.pick(self.model.lm_head(hidden), tokens)

    def pick(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Logits [tokens, vocabulary] to log-probabilities [tokens], at the temperature that they were sampled at."""
        return -nn.functional.cross_entropy(logits.float() / self.temperature, tokens, reduction="none")
