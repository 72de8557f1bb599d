"""Training as a GPU runs it: in bf16, with Qwen2.5-1.5B's heads and vocabulary, and rows long enough for fused kernels.

Without a GPU the same tests run on the CPU, with tiny shapes. The other test files also take a GPU where there is one,
but nearly all in fp32.
"""

import os
import random
import sys
from importlib.util import find_spec

import pytest
import torch
from helpers import form_of, grpo_flags, make_learner, make_model, rows_of, run
from test_learner import difference, gradient
from test_ranks import VLLM, VLLM_ENV
from test_sampler import policy_of
from torch.nn.attention import SDPBackend, sdpa_kernel

import train_grpo
from skillforge import files
from skillforge.episodes import Row
from skillforge.learner import load_learner

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"
WIDE = {"hidden_size": 1536, "num_attention_heads": 12, "head_dim": 128, "vocab_size": 151_936}
PROMPT_TOKENS, REPLY_TOKENS = (1500, 24) if CUDA else (40, 4)
BF16 = {"device": DEVICE, "precision": "bf16"}
ROUNDING = 0.03  # the most that bf16 may put between a sampler's and the learner's mean log-probability
MODES = {
    "full": {"lr": 1e-3},
    "lora": {"lr": 1e-2, "lora_rank": 8},
    "4-bit": {"lr": 1e-2, "lora_rank": 8, "load_in_4bit": True},
    "8-bit adam": {"lr": 1e-3, "adam_8bit": True},
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = WIDE if CUDA else {"hidden_size": 128}  # heads times their size, as vLLM takes it to be
    return make_model(tmp_path_factory.mktemp("model"), "qwen2", dtype=torch.bfloat16, **shape)


def sampled_rows(sampler, seed=0):
    """Two groups, whose prompts part halfway. Every other reply won."""
    rng = random.Random(seed)
    shared, first, second = (rng.choices(range(2, 1000), k=PROMPT_TOKENS // 2) for _ in range(3))
    prompts = [shared + first] * 4 + [shared + second] * 4
    positions = list(range(PROMPT_TOKENS, PROMPT_TOKENS + REPLY_TOKENS))
    rows = []
    for number, sample in enumerate(sampler.sample(prompts, range(8), REPLY_TOKENS, 1.0, stop=[])):
        advantages, weights = [(-1.0) ** number] * REPLY_TOKENS, [1 / (8 * REPLY_TOKENS)] * REPLY_TOKENS
        rows.append(Row(prompts[number] + sample.ids, positions, sample.logprobs, [], advantages, weights))
    return rows


def gap(learner, rows):
    return (learner.logprobs(rows, grad=False) - learner.column(rows, "logprobs")).abs().mean().item()


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_fused_kernels_give_packed_rows_the_plain_gradient(model, precision, tolerance):
    plain, sampler = policy_of(model, device=DEVICE, pack=False)
    rows = sampled_rows(sampler)
    learner = make_learner(model, device=DEVICE, precision=precision)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]):  # the third stores every score
        packed = gradient(learner, rows)
    assert packed.device.type == DEVICE and difference(packed, gradient(plain, rows)) < tolerance


@pytest.mark.parametrize("mode", MODES)
def test_sampler_and_learner_agree_before_and_after_a_sync(model, mode):
    learner, sampler = policy_of(model, **BF16, **MODES[mode])
    before = sampled_rows(sampler)
    assert gap(learner, before) < ROUNDING
    sampler.sleep()
    for _ in range(3):
        train_grpo.update(learner, before, learner.flags)
    sampler.sync(learner.weights())
    assert gap(learner, sampled_rows(sampler)) < ROUNDING < gap(learner, before) / 3
    recorded, advantages = (learner.column(before, name) for name in ("logprobs", "advantages"))
    gains = learner.logprobs(before, grad=False) - recorded
    assert gains[advantages > 0].mean() > gains[advantages < 0].mean() + ROUNDING


@pytest.mark.parametrize("mode", MODES)
def test_a_checkpoint_resumes_to_the_same_next_update(model, tmp_path, mode):
    straight, sampler = policy_of(model, **BF16, **MODES[mode])
    flags, first, second = straight.flags, sampled_rows(sampler, seed=1), sampled_rows(sampler, seed=2)
    train_grpo.update(straight, first, flags)
    for folder in "whole", "without adam":
        straight.save_model(tmp_path / folder)
    straight.save_optimizer(tmp_path / "whole")

    def next_change(learner):
        before = torch.cat([weight.detach().flatten() for weight in learner.trained.values()])
        train_grpo.update(learner, second, flags)
        return torch.cat([weight.detach().flatten() for weight in learner.trained.values()]) - before

    expected = next_change(straight)
    resumed, forgetful = (
        difference(next_change(load_learner(flags, flags, form_of(flags), tmp_path / folder, reference=True)), expected)
        for folder in ("whole", "without adam")
    )
    assert resumed < 0.05 < forgetful / 4  # a GPU adds gradients up in no fixed order, and stores the moments in bf16


@pytest.mark.parametrize("mode", ["full", "4-bit"])
def test_a_whole_run_forges_validates_and_resumes(warm, tmp_path, mode):
    settings = BF16 | MODES[mode] | {"sampler": "transformers", "forge_every": 1, "valid_every": 1, "valid_limit": 4}
    for steps in 1, 2:
        train_grpo.main(grpo_flags(warm, tmp_path, steps=steps, resume=True, retire_below=0.0, **settings))
    metrics = rows_of(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in metrics] == [1, 2] and metrics[1]["kl"] > 0
    assert all(row["gap"] < ROUNDING and not row["teacher_failed"] for row in metrics)


@pytest.mark.skipif(not (find_spec("vllm") if CUDA else VLLM), reason="needs vLLM")
def test_vllm_gives_its_memory_back_and_wakes_with_the_new_weights(model, tmp_path):
    python, environment = (sys.executable, os.environ) if CUDA else (VLLM, VLLM_ENV)
    run("tests/on_ranks.py", "vllm_sleeps", model, tmp_path / "found.json", python=python, env=environment)
    found = files.read_json(tmp_path / "found.json")
    assert found["synced"] < ROUNDING < found["stale"] / 3
    assert found["freed"] > 0.1 or not CUDA  # on a CPU, sleep frees nothing
