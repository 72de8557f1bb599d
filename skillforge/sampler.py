"""Tokens in, tokens out. A sampler draws from the model's own distribution at one temperature, and nothing else:
the top-k, top-p and repetition penalty of a checkpoint's generation_config.json would bias training.
"""

import random
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from typing import Any, Protocol

import torch
from torch import Tensor

from skillforge import models, ranks, saved
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.packing import Pack, Tree

PREFILL_TOKENS = 2048  # a pass is started once this many new prompt tokens wait


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)


class Sampler(Protocol):
    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
        stop: Collection[int],
    ) -> list[Sample]: ...

    def sleep(self) -> None:
        """Give memory back while the learner works."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with new weights of the same architecture, and forget all that the old ones cached."""


def draw(logits: Tensor, uniforms: list[float], temperature: float) -> tuple[list[int], list[float]]:
    """One token a row, by inverting the cumulative distribution, so that a row's draw does not depend on its batch."""
    logprobs = torch.log_softmax(logits.float() / (temperature or 1.0), dim=-1)  # [rows, vocabulary]
    if temperature == 0:
        tokens = logprobs.argmax(dim=-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(dim=-1)
        targets = (1 - cumulative.new_tensor(uniforms)[:, None]).clamp(min=1e-12) * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets)
    return tokens[:, 0].tolist(), logprobs.gather(1, tokens)[:, 0].tolist()


class TransformersSampler:
    """Computes a token once, whether it is shared within a call (a group) or with the call before (the last turn)."""

    def __init__(self, model: Any, shared: bool = False) -> None:
        self.model, self.shared = model, shared  # shared: it is the learner's own model, and needs no weights sent
        self.tokens_computed = 0
        self.sleep()

    def sleep(self) -> None:
        self.tree = Tree()
        self.tree.cache = {}

    @torch.no_grad()
    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        own = self.model.state_dict()
        for name, weight in [] if self.shared else weights:
            own[name].copy_(weight)
        self.sleep()

    @torch.no_grad()
    def sample(
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
        stop: Collection[int],
    ) -> list[Sample]:
        advance = self.advance_packed if self.model.config._attn_implementation == "packed" else self.advance_plain
        self.tree.keep_only(prompts)
        samples, generators = [Sample() for _ in prompts], [random.Random(seed) for seed in seeds]
        pasts: list[list[Any]] = [[] for _ in prompts]
        pending = dict(enumerate(prompts))  # for each unfinished row, the tokens that the model has yet to read
        while pending:
            logits = advance([pasts[row] for row in pending], list(pending.values()))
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
        hidden, pack, last = [], Pack(self.tree), []
        for row, path in enumerate(paths):
            last.append(pack.add(path, tokens[row]))
            if len(pack.ids) >= PREFILL_TOKENS or row == len(paths) - 1:
                hidden.append(pack.run(self.model)[last])
                self.tokens_computed += len(pack.ids)
                pack, last = Pack(self.tree), []
        return self.model.lm_head(torch.cat(hidden))

    def advance_plain(self, caches: list[list[Any]], tokens: list[list[int]]) -> Tensor:
        """The same for models that cannot be packed: row by row, each with transformers' own cache."""
        logits = []
        for cache, ids in zip(caches, tokens, strict=True):
            inputs = torch.tensor([ids], device=self.model.device)
            output = self.model(
                inputs, past_key_values=cache.pop() if cache else None, use_cache=True, logits_to_keep=1
            )
            cache.append(output.past_key_values)
            logits.append(output.logits[0, -1])
            self.tokens_computed += len(ids)
        return torch.stack(logits)


def wants_vllm(flags: Common) -> bool:
    if flags.sampler == "vllm" and not find_spec("vllm"):
        raise UserError(
            "--sampler vllm: vLLM is not installed; run ./run.sh setup on a GPU, or use --sampler transformers"
        )
    device = models.pick_device(flags.device)
    suits = device.type == "cuda" and models.pick_dtype(flags.precision, device) == torch.bfloat16
    return flags.sampler == "vllm" or (flags.sampler == "auto" and suits and find_spec("vllm") is not None)


def load_sampler(flags: Common, policy: Any = None, asleep: bool = False) -> Sampler:
    """A sampler of --model. In training, `policy` is the learner's model, and the caller syncs before sampling."""
    device = models.pick_device(flags.device)
    dtype, base = models.pick_dtype(flags.precision, device), models.base_of(flags.model)
    if wants_vllm(flags):
        from skillforge.vllm_sampler import VllmSampler, start_engine

        sampler = VllmSampler(start_engine(base, dtype, device, flags))
        if asleep:
            sampler.sleep()
        elif saved.adapter(flags.model) or flags.load_in_4bit:
            model = models.load_model(flags.model, dtype, torch.device("cpu"), in_4bit=flags.load_in_4bit)
            sampler.sync(models.merged_weights(model))
        return sampler
    if policy is None:
        return TransformersSampler(models.load_model(flags.model, dtype, device, in_4bit=flags.load_in_4bit))
    if ranks.count() == 1 and policy.dtype == dtype:
        return TransformersSampler(policy, shared=True)
    return TransformersSampler(models.load_model(base, dtype, device))
