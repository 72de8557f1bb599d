"""vLLM inside the training process: one engine a rank, asleep while the learner works."""

import logging
import os
import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from textwrap import shorten
from typing import Any

import torch
from torch import Tensor

from skillforge import ranks
from skillforge.errors import UserError
from skillforge.flags import SamplerFlags
from skillforge.model import families
from skillforge.model.adapters import AdaptedWeights, save_adapter
from skillforge.model.disk import cannot_write
from skillforge.model.sampler import Sample

TEACHER_TOKENS = 8192  # more context, for when the policy is its own teacher
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # vLLM makes room for one of these


def _refuse_missing_weights(record: logging.LogRecord) -> bool:
    """vLLM only warns of them, and then samples from whatever is in their place."""
    if "not loaded" in record.getMessage():
        warning = shorten(record.getMessage(), 300)
        raise UserError(f"vLLM did not take all the weights ({warning}): use --sampler transformers")
    return True


def start_engine(model: str, dtype: torch.dtype, device: torch.device, flags: SamplerFlags, lora_rank: int = 0) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so that weights can be handed over in memory
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    import vllm

    longest = flags.max_prompt_tokens + flags.max_reply_tokens + TEACHER_TOKENS
    context = getattr(families.config_of(model).get_text_config(), "max_position_embeddings", longest)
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
        self,
        prompts: Sequence[list[int]],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
        stop: Collection[int],
    ) -> list[Sample]:
        import vllm

        # ignore_eos: only our own stop tokens end a reply, as with the other sampler.
        shared = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "logprobs": 0,
            "detokenize": False,
            "ignore_eos": True,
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
