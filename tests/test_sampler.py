import json
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from helpers import CPU, form_of, grpo_flags, logprobs_of, make_learner, make_model, random_rows, rows_of, weights_of

import train_grpo
from skillforge import packing
from skillforge.chat import sampler_chat
from skillforge.config import ModelFlags, PromptForm
from skillforge.learner import load_policy
from skillforge.model import load_model
from skillforge.packing import is_packed
from skillforge.prompts import Tokens
from skillforge.sampler import TransformersSampler, VllmSampler, draw, load_sampler


def sampler_of(model):
    return TransformersSampler(load_model(model, torch.float32, CPU))


def frozen(model, **changes):
    """As an evaluation loads it."""
    flags = grpo_flags(model, **changes)
    return load_sampler(flags, form_of(flags))


def policy_of(model, **changes):
    """A learner and its sampler."""
    flags = grpo_flags(model, **{"sampler": "transformers"} | changes)
    return load_policy(flags, flags, form_of(flags), checkpoint=None, reference=True)


def gap(model, prompts, samples, temperature):
    plain = transformers.AutoModelForCausalLM.from_pretrained(model)
    gaps = []
    for prompt, sample in zip(prompts, samples, strict=True):
        ids = prompt + sample.ids
        gaps.append(logprobs_of(plain, ids, range(len(prompt), len(ids)), temperature) - torch.tensor(sample.logprobs))
    return torch.cat(gaps).abs().max()


def test_rows_with_the_same_tokens_share_their_logits(tiny):
    sampler, rows = sampler_of(tiny), []
    sampler.model.lm_head.register_forward_hook(lambda _, inputs, logits: rows.append(len(logits)))
    prompts = [[9, 8, 7], [5, 6]] * 8
    samples = sampler.sample(prompts, range(16), 1, 1.0, stop=[])
    assert rows == [2] and gap(tiny, prompts, samples, 1.0) < 1e-4 and len({x.ids[0] for x in samples}) > 8


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {}), ("qwen2", {}), ("qwen3", {}), ("mistral", {"sliding_window": 8}), ("gpt2", {})],
)
def test_log_probabilities_are_those_of_plain_transformers_across_turns(tmp_path, monkeypatch, kind, settings):
    monkeypatch.setattr("skillforge.sampler.PREFILL_TOKENS", 100)
    settings = settings | ({"head_dim": 16} if kind == "gpt2" else {})
    model = make_model(tmp_path, kind, initializer_range=0.2, **settings)
    sampler, prompts = sampler_of(model), [row.ids for row in random_rows(0, 12)]
    assert (sampler.model.config._attn_implementation == "packed") == (not settings)
    for turn in range(3):  # some rows go on, some start again, and the cache reuses the room of the rest
        samples = sampler.sample(prompts, range(len(prompts)), 4, 0.6, stop=range(100))
        assert gap(model, prompts, samples, 0.6) < 1e-3
        longer = [prompt + sample.ids + [5, 6] for prompt, sample in zip(prompts, samples, strict=True)]
        prompts = longer[::2] + prompts[1:4] + [row.ids for row in random_rows(turn + 1)]


def test_a_token_is_computed_once_within_a_group_and_across_turns(tiny):
    sampler, prefix = sampler_of(tiny), list(range(2, 102))
    sampler.sample([[*prefix, n] for n in range(8)], range(8), 1, 1.0, [])
    assert sampler.tokens_computed == 100 + 8
    sampler.sample([[*prefix, n, 9, 9] for n in range(4)], range(4), 1, 1.0, [])
    assert sampler.tokens_computed == 108 + 4 * 2
    assert len(sampler.tree.nodes) == 100 + 4 * 3  # the four that ended are forgotten


def test_a_seed_repeats_in_any_batch_and_seeds_differ(tiny):
    together = sampler_of(tiny).sample([[3, 4]] * 4, range(4), 8, 1.0, [])
    alone = sampler_of(tiny).sample([[3, 4]], [2], 8, 1.0, [])
    assert alone[0].ids == together[2].ids and len({tuple(sample.ids) for sample in together}) == 4


def test_draws_follow_the_distribution():
    logits = torch.tensor([[0.0, 0.1, 0.0, 0.2, 0.7, 0.0]]).log().expand(1000, -1)
    tokens, _ = draw(logits, [0.0, 1 - 1e-16, *((n + 0.5) / 1000 for n in range(1, 999))], 1.0)
    assert Counter(tokens) == {1: 100, 3: 200, 4: 700}
    assert draw(logits[:1], [0.99], 0.0)[0] == [4]


def test_the_checkpoints_generation_config_is_ignored(tiny, tmp_path):
    biased = make_model(tmp_path)
    config = {"do_sample": True, "top_k": 1, "repetition_penalty": 9.0, "temperature": 0.1}
    Path(biased, "generation_config.json").write_text(json.dumps(config))
    clean, other = (frozen(x).sample([[3, 4]] * 8, range(8), 5, 1.0, []) for x in (tiny, biased))
    assert clean == other and len({sample.ids[0] for sample in other}) > 4


def test_after_a_sync_the_sampler_has_the_new_weights_and_no_old_cache(tiny, tmp_path):
    sampler, learner, prompts = sampler_of(tiny), make_learner(tiny), [list(range(2, 30))]
    sampler.sample(prompts, [0], 4, 1.0, [])
    with torch.no_grad():
        for weight in learner.trained.values():
            weight.add_(torch.randn_like(weight) * 0.1)
    learner.save_model(tmp_path)
    assert gap(tmp_path, prompts, sampler.sample(prompts, [0], 4, 1.0, []), 1.0) > 0.1
    sampler.sync(learner.weights())
    assert gap(tmp_path, prompts, sampler.sample(prompts, [0], 4, 1.0, []), 1.0) < 1e-4


def test_vllm_sleeps_and_wakes_in_the_order_that_a_gpu_needs():
    calls = []

    class Engine:
        def __getattr__(self, name):
            return lambda *args, **kwargs: calls.append((name, *args, *kwargs.values()))

    sampler = VllmSampler(Engine())
    sampler.sleep()
    sampler.sleep()
    sampler.sync("all")
    reload = ("collective_rpc", "reload_weights", {"weights_iterator": "all"})
    assert calls == [("sleep", 2), ("wake_up", ["weights"]), reload, ("reset_prefix_cache",), ("wake_up", ["kv_cache"])]


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
def test_a_failed_call_leaves_nothing_false_in_the_cache(tiny, error):
    sampler, prompts = frozen(tiny), [list(range(2, 40))]
    expected = sampler.sample(prompts, [0], 4, 1.0, [])
    sampler.sleep()
    sampler.sample([list(range(50, 90))], [0], 4, 1.0, [])

    def fail(*_):
        raise error

    with sampler.model.model.layers[1].register_forward_pre_hook(fail), pytest.raises(error):
        sampler.sample(prompts, [0], 4, 1.0, [])
    assert sampler.sample(prompts, [0], 4, 1.0, []) == expected


@pytest.mark.parametrize("pack", [True, False])
def test_a_batch_over_the_budget_goes_in_parts_with_the_same_result(tiny, monkeypatch, pack):
    prompts = [[first, *range(2, 100)] for first in range(40)]
    expected = policy_of(tiny, device="cpu", pack=pack)[1].sample(prompts, range(40), 5, 1.0, [])
    monkeypatch.setattr("skillforge.machine.MAIN_MEMORY", 3 * 1000 * 1024)  # a token takes 1,024 bytes
    sampler, rows = policy_of(tiny, device="cpu", pack=pack)[1], []
    monkeypatch.setattr("skillforge.sampler.draw", lambda *args: rows.append(len(args[0])) or draw(*args))
    samples = sampler.sample(prompts, range(40), 5, 1.0, [])
    assert [sample.ids for sample in samples] == [sample.ids for sample in expected]
    assert sampler.budget == 1000 and max(rows) == 5
    assert all(len(layer) < 1.5 * 1000 + 1024 for layer in sampler.tree.cache.values())


def test_a_chat_gives_its_cache_back(tiny):
    sampler = sampler_of(tiny)
    (reply,) = sampler_chat(lambda: sampler, Tokens(tiny))([[{"role": "user", "content": "Is it iron?"}]], [0], 2, 0.0)
    assert reply.ids and not sampler.tree.cache


@pytest.mark.parametrize(("precision", "shared"), [("fp32", True), ("bf16", False)])
def test_no_pack_reaches_the_policys_sampler(tiny, precision, shared):
    _, sampler = policy_of(tiny, pack=False, precision=precision)
    assert sampler.shared == shared and not is_packed(sampler.model)


@pytest.mark.parametrize(
    "after_the_update", [{"valid_every": 1, "valid_limit": 16}, {"forge_every": 1, "retire_below": 0.0}]
)
def test_a_resume_after_a_validation_or_a_teacher_is_bit_for_bit(warm, tmp_path, after_the_update):
    for folder, steps in ("whole", 3), ("broken", 1), ("broken", 2), ("broken", 3):
        train_grpo.main(grpo_flags(warm, tmp_path / folder, steps=steps, resume=True, device="cpu", **after_the_update))
    whole, broken = (weights_of(tmp_path / folder / "final") for folder in ("whole", "broken"))
    assert all(torch.equal(whole[name], broken[name]) for name in whole)
    gaps = [[row["gap"] for row in rows_of(tmp_path / folder / "metrics.jsonl")] for folder in ("whole", "broken")]
    assert gaps[0] == gaps[1]


@pytest.mark.parametrize("call_cost", [0, 4_000, 400_000])
@pytest.mark.parametrize("seed", range(3))
def test_rows_keep_their_keys_while_they_branch_and_end(tiny, monkeypatch, seed, call_cost):
    monkeypatch.setitem(packing.CALL_COST, "cpu", call_cost)
    kept, keep_blocks_of = [], packing.Pack.keep_blocks_of
    monkeypatch.setattr(packing.Pack, "keep_blocks_of", lambda *args: kept.append(keep_blocks_of(*args)) or kept[-1])
    prompts = [row.ids for row in random_rows(seed) for _ in range(3)]
    sampler = load_sampler(ModelFlags(model=tiny, precision="fp32"), PromptForm())
    samples = sampler.sample(prompts, range(len(prompts)), 20, 0.12, stop=range(0, 1400, 12))
    assert sum(kept) > 5 and not all(kept) and len({len(sample.ids) for sample in samples}) > 2
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    for prompt, sample in zip(prompts, samples, strict=True):
        positions = range(len(prompt), len(prompt) + len(sample.ids))
        expected = logprobs_of(plain, prompt + sample.ids, positions, temperature=0.12)
        assert sample.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
