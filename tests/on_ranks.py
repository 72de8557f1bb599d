"""Programs that the tests start on two ranks, or in the environment that has vLLM."""

import operator
import sys
from pathlib import Path
from unittest.mock import MagicMock

sys.path.insert(0, str(Path(__file__).parents[1]))

import pytest
import torch
from helpers import grpo_flags, make_learner, random_rows
from test_sampler import frozen, policy_of

import check
import train_grpo
from skillforge import files, ranks
from skillforge.episodes import Row, UserError
from skillforge.model import whole

FORGING = {"forge_every": 1, "retire_below": 0.0, "device": "cpu", "max_mutations": 1, "top_k": 1}
CASES = {
    "full": {},
    "small micro-batches": {"micro_batch_tokens": 1, "recompute": "on"},
    "row by row": {"pack": False},
    "lora": {"lora_rank": 4},
    "4-bit": {"lora_rank": 4, "load_in_4bit": True},
}


def uneven_rows():
    """Even work; five short rows against one long one; and one row against none."""
    short = [Row([n, 3, 4], [2], [-6.3], [], [1.0], [0.1]) for n in range(5)]
    return [random_rows(0, 12), [*short, Row([9] * 15, [14], [-6.3], [], [-1.0], [0.1])], short[:1]]


def gradients(model):
    """The whole gradient of each update, in each mode."""
    found = {}
    for name, settings in CASES.items():
        learner = make_learner(model, device="cpu", kl=0.5, grad_clip=0, **settings)
        found[name] = seen = []

        def record(*_, learner=learner, seen=seen):
            seen.append(torch.cat([whole(weight.grad).flatten() for weight in learner.trained.values()]))

        learner.optimizer = torch.optim.SGD(learner.trained.values(), lr=0.1)  # Adam would magnify rounding
        learner.optimizer.register_step_pre_hook(record)
        for rows in uneven_rows():
            train_grpo.update(learner, rows, learner.flags)
    return found


def save_gradients(model, out):
    found = gradients(model)
    if ranks.rank() == 0:
        torch.save(found, out)


def fail_on_one_rank(model, out):
    if ranks.rank() == 1:
        train_grpo.training_rows = lambda *_: 1 / 0
    train_grpo.main(grpo_flags(model, out, device="cpu"))


def train_whole_and_broken(model, out, teacher):
    """Also records the library that each rank holds at the end."""
    settings = FORGING | {"teacher": teacher}
    report, real = {}, train_grpo.Run.end_step

    def end_step(run, step, learner, library, *args, **options):
        report[run.folder.name] = ranks.gather([(skill.id, skill.principle, skill.uses) for skill in library.skills])
        real(run, step, learner, library, *args, **options)

    train_grpo.Run.end_step = end_step
    train_grpo.main(grpo_flags(model, Path(out, "whole"), steps=4, save_every=2, keep_checkpoints=2, **settings))
    train_grpo.main(grpo_flags(model, Path(out, "broken"), steps=2, **settings))
    ranks.on_first(lambda: files.write_json(Path(out, "libraries.json"), report))


def resume_broken(model, out, teacher):
    settings = FORGING | {"teacher": teacher}
    train_grpo.main(grpo_flags(model, out, steps=4, resume=True, **settings))


def stale_vllm(model, out):
    """The gap after a large change: with no sync, with no reset of the prefix cache, and with both."""
    learner, sampler = policy_of(model, sampler="vllm", temperature=0.6)
    prompt = list(range(2, 402))  # long enough to fill some blocks of the cache

    def gap(prompts=(prompt,) * 4):
        pairs = zip(prompts, sampler.sample(prompts, range(len(prompts)), 6, 0.6, []), strict=True)
        rows = [Row(ids + x.ids, list(range(len(ids), len(ids) + 6)), x.logprobs) for ids, x in pairs]
        return check.gap(learner, rows)

    gaps = {"more than one batch": gap([[first, *prompt] for first in range(3, 43)]), "start": gap()}
    with torch.no_grad():
        for weight in learner.trained.values():
            weight.add_(torch.randn_like(weight) * 0.1)
    gaps["no sync"] = gap()
    reset, sampler.engine.reset_prefix_cache = sampler.engine.reset_prefix_cache, lambda: None
    sampler.sync(learner.weights())
    gaps["no reset"] = gap()
    sampler.engine.reset_prefix_cache = reset
    sampler.sync(learner.weights())
    gaps["synced"] = gap()
    a, b = ([x.ids for x in sampler.sample([prompt] * 4, range(4), 6, 2.0, [])] for _ in range(2))
    stopped = sampler.sample([prompt], [0], 6, 2.0, [a[0][0]])[0].ids
    with pytest.raises(UserError, match=r"did not take all the weights.*down_proj"):
        sampler.sync((name, weight) for name, weight in learner.weights() if "down_proj" not in name)
    files.write_json(Path(out), {"gaps": gaps, "first": a, "again": b, "stopped": stopped})


def shake(learner):
    with torch.no_grad():
        for weight in learner.trained.values():
            weight.add_(torch.randn_like(weight) * 0.05)


def sampled_gap(learner, sampler):
    prompts = [list(range(2, 202))] * 2
    pairs = zip(prompts, sampler.sample(prompts, range(2), 6, 1.0, []), strict=True)
    return check.gap(learner, [Row(ids + x.ids, list(range(200, 206)), x.logprobs) for ids, x in pairs])


def vllm_follows(model):
    """One engine takes an adapter, then another, and then all weights. The gaps before and after each sync."""
    adapted, sampler = policy_of(model, sampler="vllm", lora_rank=4)
    gaps = []
    for learner in adapted, adapted, make_learner(model):
        shake(learner)
        stale = sampled_gap(learner, sampler)
        sampler.sleep()
        sampler.sync(learner.weights())
        gaps.append([stale, sampled_gap(learner, sampler), sampler.adapter is not None])
    return gaps


def vllm_follows_each(folder, *families):
    """In one process, since importing vLLM takes longer than the rest. On a CPU it allows several engines."""
    files.write_json(Path(folder, "gaps.json"), {family: vllm_follows(f"{folder}/{family}") for family in families})


def vllm_plays_a_saved_adapter_on_4_bits(model, out):
    learner = make_learner(model, lora_rank=4, load_in_4bit=True)
    shake(learner)
    learner.save_model(Path(out))
    sampler = frozen(out, sampler="vllm", load_in_4bit=True)
    assert sampler.adapter and sampled_gap(learner, sampler) < 1e-3


def vllm_sleeps(model, out):
    """The share of the GPU's memory that sleep frees, and the gaps around the sync after it."""
    learner, sampler = policy_of(model, sampler="vllm", precision="bf16", gpu_memory=0.3)

    def free():
        return operator.truediv(*torch.cuda.mem_get_info()) if torch.cuda.is_available() else 0.0

    shake(learner)
    stale, awake = sampled_gap(learner, sampler), free()
    sampler.sleep()
    freed = free() - awake
    sampler.sync(learner.weights())
    files.write_json(Path(out), {"freed": freed, "stale": stale, "synced": sampled_gap(learner, sampler)})


def vllm_suspends_expandable_segments():
    """vLLM's own code for its pool, with the allocator's real settings. Only CUDA's part is left out."""
    from vllm.device_allocator import cumem

    settings = torch._C._accelerator_getAllocatorSettings
    torch.cuda.memory._snapshot = lambda: {"allocator_settings": {"PYTORCH_CUDA_ALLOC_CONF": settings()}}
    cumem.use_memory_pool_with_allocator = MagicMock()
    with cumem.CuMemAllocator.use_memory_pool(MagicMock(), "weights"):
        assert settings() == "expandable_segments:False"
    assert settings() == "expandable_segments:True"


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
