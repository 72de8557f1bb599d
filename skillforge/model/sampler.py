"""Tokens in, tokens out. A sampler draws from the model's own distribution at one temperature, and nothing else:
the top-k, top-p and repetition penalty of a checkpoint's generation_config.json would bias training.
"""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from skillforge.model import families, machine, row_by_row
from skillforge.model.batching import new_tokens
from skillforge.model.packing import Pack, Tree, is_packed

PREFILL_TOKENS = 2048  # a pass is started once this many new prompt tokens wait
MAX_CACHED_TOKENS = 2**19  # however small the model: the tree itself takes memory
LOGITS_AS_TOKENS = 64  # a row's logits take about as much memory as this many cached tokens
Prompts = Sequence[list[int]]


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)


class Sampler(Protocol):
    def sample(
        self, prompts: Prompts, seeds: Sequence[int], max_tokens: int, temperature: float, stop: Collection[int]
    ) -> list[Sample]: ...

    def sleep(self) -> None:
        """Give memory back while the learner works."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with new weights of the same architecture, and forget all that the old ones cached."""


def draw(logits: Tensor, uniforms: list[float], temperature: float) -> tuple[list[int], list[float]]:
    """One token a row, by inverting the cumulative distribution, so that a row's draw does not depend on its batch."""
    logprobs = torch.log_softmax(logits.float() / (temperature or 1.0), dim=-1)  # [rows, vocabulary]
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)  # [rows, 1]
    else:
        cumulative = logprobs.exp().cumsum(dim=-1)  # [rows, vocabulary]
        shares = (1 - cumulative.new_tensor(uniforms)[:, None]).clamp(min=1e-12)  # [rows, 1]
        tokens = torch.searchsorted(cumulative, shares * cumulative[:, -1:])
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


class TransformersSampler:
    """Computes a token once, whether it is shared within a call (a group) or with the call before (the last turn)."""

    def __init__(self, model: Any, shared: bool = False) -> None:
        self.model = model
        self.shared = shared  # it is the learner's own model, and needs no weights sent
        self.tokens_computed = 0
        self.token_bytes = families.cache_bytes(model)
        self.sleep()

    def sleep(self) -> None:
        """Empty the cache. It may then take a third of the memory, and half as much again as room to grow."""
        self.tree = Tree()
        self.tree.cache = {}
        torch.cuda.empty_cache()
        memory = torch.cuda.mem_get_info()[0] if self.model.device.type == "cuda" else machine.MAIN_MEMORY
        self.budget = min(memory // 3 // self.token_bytes, MAX_CACHED_TOKENS)

    forget = sleep

    @torch.no_grad()
    def sync(self, weights: Any) -> None:
        if not self.shared:
            own = self.model.state_dict()
            for name, weight in weights.adapter() if hasattr(self.model, "peft_config") else weights:
                own[name].copy_(weight)
        self.sleep()

    @torch.no_grad()
    def sample(
        self, prompts: Prompts, seeds: Sequence[int], max_tokens: int, temperature: float, stop: Collection[int]
    ) -> list[Sample]:
        needed = sum(new_tokens(prompts, is_packed(self.model))) + len(prompts) * (max_tokens + LOGITS_AS_TOKENS)
        if needed > self.budget and len(prompts) > 1:
            half = len(prompts) // 2
            first = self.sample(prompts[:half], seeds[:half], max_tokens, temperature, stop)
            return first + self.sample(prompts[half:], seeds[half:], max_tokens, temperature, stop)
        advance = self.advance_packed if is_packed(self.model) else self.advance_plain
        self.tree.keep_only(prompts)
        samples = [Sample() for _ in prompts]
        generators = [random.Random(seed) for seed in seeds]
        pasts: list[list[Any]] = [[] for _ in prompts]  # for each row, what the model has read of it
        pending = dict(enumerate(prompts))  # for each unfinished row, the tokens that the model has yet to read
        while pending:
            try:
                logits = advance([pasts[row] for row in pending], list(pending.values()))
            except BaseException:
                self.sleep()  # the tree now has nodes whose keys and values were never computed
                raise
            tokens, logprobs = draw(logits, [generators[row].random() for row in pending], temperature)
            for row, token, logprob in zip(list(pending), tokens, logprobs, strict=True):
                samples[row].ids.append(token)
                samples[row].logprobs.append(logprob)
                pending[row] = [token]
                if token in stop or len(samples[row].ids) == max_tokens:
                    del pending[row]
        return samples

    def advance_packed(self, paths: list[list[int]], tokens: list[list[int]]) -> Tensor:
        """Extend each path through the tree. Returns the next token's logits, [rows, vocabulary]."""
        logits = []
        pack = Pack(self.tree)
        last_places = []
        for row, path in enumerate(paths):
            last_places.append(pack.add(path, tokens[row]))
            if len(pack.ids) >= PREFILL_TOKENS or row == len(paths) - 1:
                places, of_row = torch.tensor(last_places).unique(return_inverse=True)  # a group often shares one
                logits.append(self.model.lm_head(pack.run(self.model)[places])[of_row])
                self.tokens_computed += len(pack.ids)
                pack = Pack(self.tree)
                last_places = []
        return torch.cat(logits)

    def advance_plain(self, caches: list[list[Any]], tokens: list[list[int]]) -> Tensor:
        self.tokens_computed += sum(map(len, tokens))
        return row_by_row.next_logits(self.model, caches, tokens)
