"""A sampler draws from the LoRA policy that the learner has, and not from a rounded merge of it."""

import pytest
import torch
from helpers import make_learner, make_model, random_rows
from test_sampler import frozen

import train_grpo
from skillforge import machine, ranks
from skillforge import sampler as samplers
from skillforge.learner import LORA_LR, sampler_for


def test_how_much_of_an_update_reaches_a_sampler_in_bf16(tmp_path):
    """With -s it prints the manual's figures: the weights' change in the sampler, against the true one."""
    learner = make_learner(make_model(tmp_path, "qwen2", dtype=torch.bfloat16), lora_rank=32, lr=LORA_LR, kl=0)
    base = dict(learner.weights().base())
    for step in range(1, 51):
        train_grpo.update(learner, random_rows(step), learner.flags)
        if step not in (1, 50):
            continue
        merged, adapter = dict(learner.weights()), dict(learner.weights().adapter())
        sums = torch.zeros(3)
        errors = torch.zeros(2)
        for name in (name for name in adapter if "lora_A" in name):
            plain = name.replace("lora_A.default.", "")
            down, up = adapter[name], adapter[name.replace("lora_A", "lora_B")]
            true = 2 * up @ down
            by_merging = merged[plain].bfloat16().float() - base[plain]
            by_adapter = 2 * up.bfloat16().float() @ down.bfloat16().float()
            sums += torch.stack([(change * true).sum().cpu() for change in (true, by_merging, by_adapter)])
            errors += torch.stack([(change - true).square().sum().cpu() for change in (by_merging, by_adapter)])
        merge_error, adapter_error = (errors / sums[0]).sqrt().tolist()
        of_merge, of_adapter = (sums[1:] / sums[0]).tolist()
        print(f"after step {step}: merged {of_merge:.1%}, as an adapter {of_adapter:.1%}")
        print(f"after step {step}, errors: merged {merge_error:.1%}, as an adapter {adapter_error:.1%}")
        assert of_adapter == pytest.approx(1, abs=0.01) and adapter_error < 0.01 and merge_error > 10 * adapter_error


@pytest.mark.parametrize("in_4bit", [False, True])
def test_a_separate_sampler_is_the_learners_policy_to_the_last_bit(tiny, monkeypatch, in_4bit):
    learner = make_learner(tiny, lora_rank=4, lr=1e-3, precision="bf16", load_in_4bit=in_4bit, sampler="transformers")
    train_grpo.update(learner, random_rows(0), learner.flags)
    shared = sampler_for(learner)
    monkeypatch.setattr(ranks, "count", lambda: 2)
    separate = sampler_for(learner)

    def sample(sampler):
        sampler.forget()  # a cached prompt is computed in other pieces, which round differently
        return sampler.sample([list(range(2, 40))], [0], 8, 1.0, [])

    assert shared.shared and not separate.shared and sample(separate) != sample(shared)
    separate.sync(learner.weights())
    assert sample(separate) == sample(shared)


def test_4_bits_for_vllm_are_made_on_the_card(tiny, monkeypatch):
    places = []
    monkeypatch.setattr(samplers, "wants_vllm", lambda _: True)
    monkeypatch.setattr(machine, "compiler_fault", lambda: None)
    monkeypatch.setattr(samplers, "pick_device", torch.device)
    monkeypatch.setattr(samplers, "describe_device", lambda *_: "")
    monkeypatch.setattr(samplers, "load_model", lambda _, dtype, place, in_4bit: places.append(place))
    monkeypatch.setattr(samplers, "start_engine", lambda *_: None)
    monkeypatch.setattr(samplers.VllmSampler, "sync", lambda *_: None)
    frozen(tiny, device="cuda", precision="bf16", load_in_4bit=True)
    assert places == [torch.device("cuda")]
