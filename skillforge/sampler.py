"""Sampling replies: token ids in, token ids and their log-probabilities out.

A GRPO step calls `sample` for each turn, `sleep` before the update, and `sync` after it. There are two samplers: ours
on transformers, which runs anywhere, and vLLM. Both draw from the model's own distribution at one temperature: the
top-k, top-p and repetition penalty of a checkpoint's generation_config.json would bias training.
"""

from __future__ import annotations

import logging
import os
import random
import tempfile
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from textwrap import shorten
from typing import Any, Protocol

import torch
from torch import Tensor

from skillforge import int8, machine, ranks, saved
from skillforge.config import ModelFlags, PromptForm
from skillforge.episodes import Unavailable, UserError
from skillforge.model import (
    DTYPE_NAMES,
    AdaptedWeights,
    base_of,
    cannot_write,
    check_loads,
    check_syncs_to_vllm,
    config_of,
    describe_device,
    load_model,
    pick_device,
    pick_dtype,
    save_adapter,
)
from skillforge.packing import Pack, Tree, is_packed, new_tokens

PREFILL_TOKENS = 2048  # a pass is started once this many new prompt tokens wait
MAX_CACHED_TOKENS = 2**19  # however small the model: the tree itself takes memory
LOGITS_AS_TOKENS = 64  # a row's logits take about as much memory as this many cached tokens
TEACHER_TOKENS = 8192  # more context in vLLM, for when the policy is its own teacher
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM makes room for one of these
Prompts = Sequence[list[int]]


@dataclass
class Sample:
    ids: list[int] = field(default_factory=list)  # with the stop token, if one came
    logprobs: list[float] = field(default_factory=list)


class Sampler(Protocol):
    def sample(
        self, prompts: Prompts, seeds: Sequence[int], max_tokens: int, temperature: float, stop: Collection[int]
    ) -> list[Sample]:
        """One reply for each prompt, drawn with that prompt's seed."""

    def forget(self) -> None:
        """Empty the cache of earlier prompts."""

    def sleep(self) -> None:
        """Give memory back while the learner works."""

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Wake up with new weights of the same architecture, and forget all that the old ones cached."""


# --- With transformers ---


class TransformersSampler:
    """Computes a token once, whether it is shared within a call (a group) or with the call before (the last turn)."""

    def __init__(self, model: Any, shared: bool = False) -> None:
        self.model = model
        self.shared = shared  # it is the learner's own model, and needs no weights sent
        self.tokens_computed = 0
        self.token_bytes = cache_bytes(model)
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
        packed = is_packed(self.model)
        advance = self.advance_packed if packed else self.advance_plain
        self.tree.keep_only(prompts)
        self.last_pack: Pack | None = None  # its nodes may now have other meanings
        samples = [Sample() for _ in prompts]
        generators = [random.Random(seed) for seed in seeds]
        # For each row, what the model has read of it. A path is an array, which numpy copies far faster than a list.
        pasts: list[Any] = [array("q") if packed else [] for _ in prompts]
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

    def advance_packed(self, paths: list[array[int]], tokens: list[list[int]]) -> Tensor:
        """Extend each path through the tree. Returns the next token's logits, [rows, vocabulary]."""
        logits = []
        pack = Pack(self.tree)
        last_places = []
        for row, path in enumerate(paths):
            last_places.append(pack.add(path, tokens[row]))
            if len(pack.ids) >= PREFILL_TOKENS or row == len(paths) - 1:
                places, of_row = torch.tensor(last_places).unique(return_inverse=True)  # a group often shares one
                logits.append(self.model.lm_head(pack.run(self.model, self.last_pack)[places])[of_row])
                self.tokens_computed += len(pack.ids)
                self.last_pack = pack
                pack = Pack(self.tree)
                last_places = []
        return torch.cat(logits)

    def advance_plain(self, caches: list[list[Any]], tokens: list[list[int]]) -> Tensor:
        """The same row by row, for a model that is not packed. Each of `caches` is empty or holds its row's cache."""
        logits = []
        for cache, ids in zip(caches, tokens, strict=True):
            inputs = torch.tensor([ids], device=self.model.device)
            past = cache.pop() if cache else None
            output = self.model(inputs, past_key_values=past, use_cache=True, logits_to_keep=1)
            cache.append(output.past_key_values)
            logits.append(output.logits[0, -1])
            self.tokens_computed += len(ids)
        return torch.stack(logits)

    def sleep(self) -> None:
        """Empty the cache. It may then take a third of the memory, and half as much again as room to grow."""
        self.tree = Tree()
        self.tree.cache = {}
        self.last_pack = None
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


def cache_bytes(model: Any) -> int:
    """Of one token's keys and values, in all layers."""
    values = 0
    for layer in model.config.get_text_config().per_layer_config:  # Gemma 4's layers differ in size
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        size = getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads
        values += 2 * heads * size
    return values * model.dtype.itemsize


# --- With vLLM, inside this process: one engine a rank, asleep while the learner works ---


class VllmSampler:
    def __init__(self, engine: Any, takes_adapters: bool = False, has_base: bool = True, has_head: bool = True) -> None:
        self.engine = engine
        self.takes_adapters = takes_adapters
        self.has_base = has_base  # the checkpoint that the engine read is not the base of an adapter on 4 bits
        self.has_head = has_head  # vLLM's Gemma 2 has no output layer but its embedding
        self.adapter: Any = None  # the request for it
        self.adapters_sent = 0
        self.folder = tempfile.TemporaryDirectory(prefix="skillforge-adapter-")
        self.asleep = False

    def sample(
        self, prompts: Prompts, seeds: Sequence[int], max_tokens: int, temperature: float, stop: Collection[int]
    ) -> list[Sample]:
        import vllm

        shared = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "logprobs": 0,
            "detokenize": False,
            "ignore_eos": True,  # only our own stop tokens end a reply, as with the other sampler
        }
        settings = [vllm.SamplingParams(seed=seed, stop_token_ids=list(stop), **shared) for seed in seeds]
        inputs = [{"prompt_token_ids": ids} for ids in prompts]
        results = self.engine.generate(inputs, settings, use_tqdm=False, lora_request=self.adapter)
        samples = []
        for result in results:
            output = result.outputs[0]
            chosen = zip(output.token_ids, output.logprobs, strict=True)
            samples.append(Sample(list(output.token_ids), [scores[token].logprob for token, scores in chosen]))
        return samples

    def forget(self) -> None:
        self.engine.reset_prefix_cache()

    def sleep(self) -> None:
        """Level 1 parks an adapter's base in main memory. Level 2 drops the weights: `sync` sends every one of them."""
        if not self.asleep:
            self.engine.sleep(level=1 if self.takes_adapters else 2)
            self.asleep = True

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The KV cache wakes last, so that the weights have room while they travel."""
        torch.cuda.empty_cache()
        if self.asleep:
            self.engine.wake_up(tags=["weights"])
        if self.takes_adapters and isinstance(weights, AdaptedWeights):
            self._send_adapter(weights)
        else:
            self._reload(weights)
            self.adapter = None
            self.has_base = False
        self.engine.reset_prefix_cache()  # reloading keeps what the old weights cached
        if self.asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up(tags=["kv_cache"])
        self.asleep = False

    def _reload(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        if not self.has_head:
            weights = ((name, weight) for name, weight in weights if name != "lm_head.weight")
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})

    def _send_adapter(self, weights: AdaptedWeights) -> None:
        """vLLM reads adapters from disk, and serves the old one again under a name or a number that it has seen."""
        from vllm.lora.request import LoRARequest

        if not self.has_base:
            self._reload(weights.base())
            self.has_base = True
        state = {name: weight.cpu() for name, weight in weights.adapter()}
        try:
            save_adapter(weights.model, state, Path(self.folder.name))
        except Exception as error:
            raise cannot_write(Path(self.folder.name), error) from error
        self.adapters_sent += 1
        self.adapter = LoRARequest(f"adapter-{self.adapters_sent}", self.adapters_sent, self.folder.name)


def start_vllm(flags: ModelFlags, form: PromptForm, lora_rank: int) -> VllmSampler:
    """It has read the base model. An adapter or 4-bit weights have yet to be synced."""
    device, dtype = announce(flags.model, flags, "vllm")
    if device.type == "cuda" and dtype == torch.float32:
        lora_rank = 0  # vLLM's kernels for adapters take no fp32, where merging loses nothing
    engine = start_engine(base_of(flags.model), dtype, device, flags, form, lora_rank)
    has_head = config_of(flags.model).model_type != "gemma2"
    return VllmSampler(engine, takes_adapters=lora_rank > 0, has_base=not flags.load_in_4bit, has_head=has_head)


def start_engine(
    model: str, dtype: torch.dtype, device: torch.device, flags: ModelFlags, form: PromptForm, lora_rank: int = 0
) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so that weights can be handed over in memory
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    machine.put_programs_on_path()
    import vllm

    longest = form.max_prompt_tokens + form.max_reply_tokens + TEACHER_TOKENS
    context = getattr(config_of(model).get_text_config(), "max_position_embeddings", longest)
    options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": flags.gpu_memory}
    if device.type == "cpu":
        options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.1}
        options["enable_chunked_prefill"] = False  # vLLM 0.32 on a CPU crashes when it splits a prompt that has a seed
    if lora_rank > max(ADAPTER_RANKS):
        raise UserError(f"vLLM takes adapters up to rank {max(ADAPTER_RANKS)}: lower it, or use --sampler transformers")
    if lora_rank:
        options |= {"enable_lora": True, "max_lora_rank": min(rank for rank in ADAPTER_RANKS if rank >= lora_rank)}
    if ranks.count() > 1:
        ranks.join()
        options["distributed_executor_backend"] = "external_launcher"
    engine = vllm.LLM(
        model,
        dtype=dtype,
        seed=flags.seed + ranks.rank(),
        max_model_len=min(longest, context),
        logprobs_mode="processed_logprobs",  # after the temperature, as the learner computes them
        generation_config="vllm",  # not the checkpoint's
        enable_prefix_caching=True,
        **options,
    )
    reloading = logging.getLogger("vllm.model_executor.model_loader.reload.inplace")
    reloading.setLevel(logging.WARNING)  # only now: vLLM resets its loggers as it starts
    reloading.addFilter(_refuse_missing_weights)
    return engine


def _refuse_missing_weights(record: logging.LogRecord) -> bool:
    """vLLM only warns of them, and then samples from whatever is in their place."""
    if "not loaded" in record.getMessage():
        warning = shorten(record.getMessage(), 300)
        raise UserError(f"vLLM did not take all the weights ({warning}): use --sampler transformers")
    return True


# --- Choosing a sampler. learner.load_policy loads the one for a model that is trained ---


def wants_vllm(flags: ModelFlags) -> bool:
    installed = find_spec("vllm") is not None
    if flags.sampler == "vllm" and not installed:
        raise Unavailable(
            "--sampler vllm: vLLM is not installed; run `pip install vllm==0.32.0`, or use --sampler transformers"
        )
    device = pick_device(flags.device)
    suits = device.type == "cuda" and pick_dtype(flags.precision, device) == torch.bfloat16
    return flags.sampler == "vllm" or (flags.sampler == "auto" and suits and installed)


def check_sampler(flags: ModelFlags, training: bool) -> None:
    if not wants_vllm(flags):
        return
    if training or saved.adapter(flags.model) or flags.load_in_4bit:
        check_syncs_to_vllm(flags.model)
    if pick_device(flags.device).type == "cuda" and machine.compiler_fault():
        raise Unavailable(f"{machine.compiler_fault()}. To go on without it, add --sampler transformers")


def announce(model: str, flags: ModelFlags, sampler: str) -> tuple[torch.device, torch.dtype]:
    device = pick_device(flags.device)
    dtype = pick_dtype(flags.precision, device)
    ranks.say(f"{model}: {describe_device(device, dtype)}, sampler {sampler}")
    return device, dtype


def load_sampler(flags: ModelFlags, form: PromptForm) -> Sampler:
    """For --model, when it is not trained."""
    check_sampler(flags, training=False)
    in_4bit = bool(flags.load_in_4bit)
    if not wants_vllm(flags):
        return load_frozen_sampler(flags.model, flags, in_4bit)
    lora_rank = saved.adapter(flags.model).get("r", 0)
    sampler = start_vllm(flags, form, lora_rank)
    if lora_rank or in_4bit:
        device = pick_device(flags.device)
        place = device if in_4bit else torch.device("cpu")  # quantising is far too slow on a CPU
        model = load_model(flags.model, pick_dtype(flags.precision, device), place, in_4bit=in_4bit)
        sampler.sync(AdaptedWeights(model))
    return sampler


def load_frozen_sampler(model: str, flags: ModelFlags, in_4bit: bool = False, scored: bool = True) -> Sampler:
    """With transformers: a process can have only one vLLM engine. A `scored` model is never quantised unasked."""
    device = pick_device(flags.device)
    by_default = flags.precision == "auto" and not scored and int8.pays_off(model, device)
    if (flags.precision == "int8" or by_default) and not in_4bit:
        int8.check(model, device)
        ranks.say(f"{model}: {describe_device(device, torch.int8)}, sampler transformers")
        return TransformersSampler(int8.load_in_int8(model))
    device, dtype = announce(model, flags, "transformers")
    return TransformersSampler(load_model(model, dtype, device, in_4bit=in_4bit))


def precision_of(flags: ModelFlags) -> str:
    """What the sampler of `load_sampler` plays in, for a result to record: fp32, bf16, int8 or 4-bit."""
    if flags.load_in_4bit:
        return "4-bit"
    if flags.precision == "int8" and not wants_vllm(flags):
        return "int8"
    return DTYPE_NAMES[pick_dtype(flags.precision, pick_device(flags.device))]


def check_frozen(model: str, flags: ModelFlags) -> None:
    """For a teacher or a judge, whose weights load only when it is first asked."""
    check_loads(model)
    if flags.precision == "int8":
        int8.check(model, pick_device(flags.device))
