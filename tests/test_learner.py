"""These run on a GPU where there is one."""

import numpy as np
import peft
import pytest
import torch
import transformers
from helpers import grpo_flags, logprobs_of, make_learner, make_model, random_rows

from skillforge.episodes import Row, UserError
from skillforge.learner import split_rows, uses_lora
from skillforge.model import pick_dtype
from skillforge.packing import Pack, Span, into_blocks


def lora_for(flags):
    return uses_lora(flags, training=flags)


def gradient(learner, rows):
    for batch in learner.micro_batches(rows):
        learner.backward((learner.logprobs(batch) * learner.column(batch, "advantages")).sum())
    return torch.cat([weight.grad.flatten() for weight in learner.trained.values()])


def difference(a, b):
    return ((a - b).norm() / b.norm()).item()


def train(learner, steps=1):
    for seed in range(steps):
        gradient(learner, random_rows(seed))
        learner.step()


@pytest.mark.parametrize("kind", ["llama", "qwen2", "qwen3"])
def test_packed_and_row_by_row_gradients_agree(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("skillforge.learner.LOGIT_CHUNK", 7)
    monkeypatch.setattr("skillforge.packing.PIECE", 9)
    model = make_model(tmp_path, kind, initializer_range=0.1, attention_dropout=0.5)
    for seed in range(3):
        rows = random_rows(seed, 12)
        row_by_row = gradient(make_learner(model, pack=False, temperature=0.6), rows)
        for recompute in "on", "off":
            packed = gradient(make_learner(model, recompute=recompute, temperature=0.6), rows)
            assert difference(packed, row_by_row) < 1e-5, recompute


def test_bf16_stays_near_fp32(tiny):
    rows = random_rows(0, 12)
    rounded, exact = (gradient(make_learner(tiny, precision=name), rows) for name in ("bf16", "fp32"))
    assert 0 < difference(rounded, exact) < 0.05


@pytest.mark.parametrize(("recompute", "passes"), [("off", 1), ("on", 2)])
def test_shared_tokens_go_through_the_model_once(tiny, recompute, passes):
    learner, rows, seen = make_learner(tiny, recompute=recompute), random_rows(1, 12), []
    learner.model.model.layers[0].mlp.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[1]))
    gradient(learner, rows)
    assert seen == [len({tuple(row.ids[: n + 1]) for row in rows for n in range(row.sampled[-1])})] * passes


def test_packing_walks_a_shared_prefix_once(tiny, monkeypatch):
    walked, add = [], Pack.add
    monkeypatch.setattr(Pack, "add", lambda pack, path, tokens: walked.extend(tokens) or add(pack, path, tokens))
    make_learner(tiny).logprobs([Row([*range(2, 102), own, 5], [101]) for own in range(8)], grad=False)
    assert len(walked) == 100 + 8


def test_replies_share_a_call_of_attention_but_not_with_the_next_prompt():
    prompt = list(range(400))
    replies = [Span(15, np.array([*prompt, *range(start, start + 15)])) for start in (400, 415)]
    other_prompt = Span(160, np.arange(1000, 1160))
    assert [len(block) for block in into_blocks([*replies, other_prompt], 4000, 1159)] == [2, 1]


def test_gradients_do_not_depend_on_the_micro_batch(tiny):
    rows = random_rows(2, 12)
    assert len({len(split_rows(rows, budget, True)) for budget in (1, 400, 10**6)}) == 3
    whole = gradient(make_learner(tiny, micro_batch_tokens=10**6), rows)
    for budget in (1, 400):
        assert difference(gradient(make_learner(tiny, micro_batch_tokens=budget), rows), whole) < 1e-5


def test_ranks_get_each_row_once_and_about_equal_work(monkeypatch):
    rows, shares = [row for seed in range(20) for row in random_rows(seed)], []
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank in range(3):
        monkeypatch.setenv("RANK", str(rank))
        shares.append([row for batch in split_rows(rows, 500, True) for row in batch])
    assert sorted(id(row) for share in shares for row in share) == sorted(map(id, rows))
    work = [len({tuple(row.ids[: n + 1]) for row in share for n in range(len(row.ids))}) for share in shares]
    assert max(work) < 1.2 * min(work)


def test_a_small_step_moves_the_weights_of_a_bf16_checkpoint(tmp_path):
    learner = make_learner(make_model(tmp_path, dtype=torch.bfloat16), lr=1e-6, precision="bf16")
    before = [weight.clone() for weight in learner.trained.values()]
    train(learner)
    moved = [(old != new).flatten() for old, new in zip(before, learner.trained.values(), strict=True)]
    assert torch.cat(moved).float().mean() > 0.95


@pytest.mark.parametrize("mode", [{}, {"lora_rank": 4}, {"lora_rank": 4, "load_in_4bit": True}, {"adam_8bit": True}])
def test_the_reference_stays_the_starting_model(tiny, tmp_path, mode):
    rows, first = random_rows(0), make_learner(tiny, lr=1e-2, **mode)
    train(first)
    first.save_model(tmp_path)
    start, learner = first.logprobs(rows, grad=False), make_learner(tmp_path, lr=1e-2, **mode)
    train(learner, 2)
    now = learner.logprobs(rows, grad=False)
    assert torch.allclose(learner.reference_logprobs([rows])[0], start, atol=1e-5)
    assert torch.equal(learner.logprobs(rows, grad=False), now) and difference(now, start) > 1e-3
    frozen, base = (sum(x.numel() for x in weights) for weights in (learner.frozen, learner.model.parameters()))
    assert frozen < base / 4 or "lora_rank" not in mode  # an adapter's reference holds no second base


def test_a_pass_without_gradients_does_not_spoil_4bit_weights(tiny):
    rows, (fresh, used) = random_rows(0), (make_learner(tiny, lora_rank=4, load_in_4bit=True) for _ in range(2))
    used.logprobs(rows, grad=False)
    assert difference(gradient(used, rows), gradient(fresh, rows)) < 1e-5


@pytest.mark.parametrize("in_4bit", [False, True])
def test_merged_weights_compute_the_same_and_never_wear_the_base(tiny, in_4bit):
    learner, (row, *_) = make_learner(tiny, lora_rank=4, lr=1e-2, load_in_4bit=in_4bit), random_rows(0)
    base = {name: weight.clone() for name, weight in learner.model.named_parameters() if "lora_" not in name}
    train(learner, 2)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    for _ in range(100):
        plain.load_state_dict(dict(learner.weights()))
    assert torch.allclose(logprobs_of(plain, row.ids, row.sampled), learner.logprobs([row]).cpu(), atol=1e-3)
    assert all(torch.equal(learner.model.get_parameter(name), weight) for name, weight in base.items())


@pytest.mark.parametrize("rank", [0, 4])
def test_the_saved_model_loads_plainly_and_differs_from_the_base(tiny, tmp_path, rank):
    learner, (row, *_) = make_learner(tiny, lora_rank=rank, lr=1e-2), random_rows(0)
    train(learner, 2)
    learner.save_model(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained
    reloaded = peft.PeftModel.from_pretrained(base(tiny), tmp_path) if rank else base(tmp_path)
    logprobs = logprobs_of(reloaded, row.ids, row.sampled)
    assert torch.allclose(logprobs, learner.logprobs([row]).cpu(), atol=1e-4)
    assert (logprobs - logprobs_of(base(tiny), row.ids, row.sampled)).abs().max() > 0.01


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize(("own", "expected"), [(0, [0, 1]), ([9, 0], [9, 0, 1]), (None, [0, 1]), ([1, 0], [1, 0])])
def test_the_saved_model_stops_at_the_end_of_its_turn(tmp_path, rank, own, expected):
    base = make_model(tmp_path / "base", eos_token_id=own)
    transformers.AutoTokenizer.from_pretrained(base, eos_token="<|im_start|>").save_pretrained(base)  # id 0
    learner = make_learner(base, lora_rank=rank)
    assert learner.tokens.end == 1
    for name in "best", "final":
        learner.save_model(tmp_path / name)
        assert transformers.GenerationConfig.from_pretrained(tmp_path / name).eos_token_id == expected


@pytest.mark.parametrize("rank", [0, 4])
def test_a_base_with_sloppy_generation_settings_can_be_saved(tmp_path, rank):
    base = make_model(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text('{"temperature": 0.9, "top_p": 0.6}')  # and no do_sample
    make_learner(base, lora_rank=rank).save_model(tmp_path / "final")
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "final").temperature == 0.9


def test_combinations_that_cannot_work_are_refused_by_name(tiny, tmp_path, monkeypatch):
    with pytest.raises(UserError, match=r"--load-in-4bit .* --lora-rank"):
        lora_for(grpo_flags(tiny, load_in_4bit=True))
    make_learner(tiny, lora_rank=4).save_model(tmp_path)
    with pytest.raises(UserError, match="use --lora-rank 4"):
        lora_for(grpo_flags(tmp_path, lora_rank=8))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="--adam-8bit"):
        lora_for(grpo_flags(tiny, adam_8bit=True))


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ((), torch.float32),
        (("avx512_bf16",), torch.float32),
        (("avx512_bf16", "amx_bf16"), torch.bfloat16),
        (("avx512_bf16", "sse4a"), torch.bfloat16),
        (("sse4a",), torch.float32),
    ],
)
def test_a_cpu_computes_in_bf16_only_where_that_is_faster(monkeypatch, features, dtype):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(features, True))
    assert pick_dtype("auto", torch.device("cpu")) == dtype


def test_frozen_layers_stay_as_they_are_and_the_others_get_the_same_gradient(tiny, tmp_path):
    whole, partly, rows = make_learner(tiny), make_learner(tiny, frozen_share=0.5), random_rows(0)
    gradient(whole, rows), gradient(partly, rows)
    assert all(name.startswith(("model.layers.1.", "model.norm")) for name in partly.trained)
    assert all(difference(weight.grad, whole.trained[name].grad) < 1e-5 for name, weight in partly.trained.items())
    partly.step()
    partly.save_model(tmp_path)
    before, after = (transformers.AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tiny, tmp_path))
    assert {name for name in before if not torch.equal(before[name], after[name])} == set(partly.trained)


def test_an_adapter_with_frozen_layers_is_saved_whole_and_its_top_layer_always_learns(tiny, tmp_path):
    learner, rows = make_learner(tiny, lora_rank=2, frozen_share=1.0), random_rows(0)
    assert learner.trained and all(name.startswith("model.layers.1.") for name in learner.trained)
    train(learner)
    learner.save_model(tmp_path)
    again = make_learner(tmp_path)
    assert all(torch.equal(weight, learner.model.get_parameter(name)) for name, weight in again.trained.items())
    assert torch.equal(again.logprobs(rows), learner.logprobs(rows))
