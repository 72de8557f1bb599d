"""vLLM inside the training process: one engine a rank, asleep while the learner works."""

import os
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from skillforge import ranks
from skillforge.flags import SamplerFlags
from skillforge.model.sampler import Sample

TEACHER_TOKENS = 8192  # more context, for when the policy is its own teacher


def start_engine(model: str, dtype: torch.dtype, device: torch.device, flags: SamplerFlags) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # in this process, so that weights can be handed over in memory
    os.environ["VLLM_NO_USAGE_STATS"] = "1"
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    import vllm

    longest = flags.max_prompt_tokens + flags.max_reply_tokens + TEACHER_TOKENS
    options: dict[str, Any] = {"enable_sleep_mode": True, "gpu_memory_utilization": flags.gpu_memory}
    if device.type == "cpu":
        options = {"enforce_eager": True, "kv_cache_memory_bytes": 2**30, "gpu_memory_utilization": 0.1}
        options["enable_chunked_prefill"] = False  # vLLM 0.32 on a CPU crashes when it splits a prompt that has a seed
    if ranks.count() > 1:
        ranks.join()
        options["distributed_executor_backend"] = "external_launcher"
    return vllm.LLM(
        model,
        dtype=dtype,
        seed=flags.seed + ranks.rank(),
        max_model_len=min(longest, transformers.AutoConfig.from_pretrained(model).max_position_embeddings),
        logprobs_mode="processed_logprobs",  # after the temperature, as the learner computes them
        generation_config="vllm",  # not the checkpoint's
        enable_prefix_caching=True,
        **options,
    )


class VllmSampler:
    def __init__(self, engine: Any) -> None:
        self.engine = engine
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
        results = self.engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
        samples = []
        for result in results:
            output = result.outputs[0]
            chosen = zip(output.token_ids, output.logprobs, strict=True)
            samples.append(Sample(list(output.token_ids), [scores[token].logprob for token, scores in chosen]))
        return samples

    def sleep(self) -> None:
        if not self.asleep:
            self.engine.sleep(level=2)  # drops the weights too: `sync` sends every one of them
            self.asleep = True

    def sync(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """The KV cache wakes last, so that the weights have room while they travel."""
        torch.cuda.empty_cache()
        if self.asleep:
            self.engine.wake_up(tags=["weights"])
        self.engine.collective_rpc("reload_weights", kwargs={"weights_iterator": weights})
        self.engine.reset_prefix_cache()  # reloading keeps what the old weights cached
        if self.asleep:
            torch.cuda.empty_cache()
            self.engine.wake_up(tags=["kv_cache"])
        self.asleep = False
