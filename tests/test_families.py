"""Each family in the manual's table does what its row says. tests/test_ranks.py tries those that vLLM is sent."""

import re
import sys

import pytest
import torch
import transformers
from families import NESTED, SETTINGS, make_family
from helpers import CHATML, ROOT, form_of, grpo_flags, logprobs_of, make_model
from test_sampler import frozen, policy_of

import check
import evaluate
import train_grpo
from skillforge import sampler as samplers
from skillforge.chat import local_chat
from skillforge.config import ModelFlags
from skillforge.episodes import Row, UserError
from skillforge.model import PACKED, SYNCED_TO_VLLM
from skillforge.packing import is_packed
from skillforge.prompts import Tokens
from skillforge.sampler import start_engine

TABLE = {}  # family -> plays, trains, shares prefixes, trains with vLLM
for line in (ROOT / "docs/gpus.md").read_text().splitlines():
    cells = [cell.strip() for cell in line.split("|")[1:-1]]
    if len(cells) == 6 and set(cells[2:]) <= {"yes", "no"}:
        TABLE |= dict.fromkeys(re.findall(r"`(\w+)`", cells[1]), tuple(cell == "yes" for cell in cells[2:]))
PROMPTS = [[*range(2, 70), last] for last in (5, 6)]
HARMONY = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}<|start|>assistant"
)


def sampled_rows(sampler):
    samples = sampler.sample(PROMPTS, range(2), 5, 1.0, [])
    return [Row(ids + x.ids, list(range(69, 74)), x.logprobs) for ids, x in zip(PROMPTS, samples, strict=True)]


def forbid_weights(monkeypatch):
    monkeypatch.delattr(transformers.PreTrainedModel, "from_pretrained")
    monkeypatch.delattr(samplers, "start_engine")
    monkeypatch.setattr(samplers, "find_spec", lambda name: name)  # as if vLLM were installed


def test_the_table_has_each_family_that_the_code_names():
    assert set(TABLE) == set(SETTINGS) >= {*PACKED, *SYNCED_TO_VLLM}
    assert {family for family, row in TABLE.items() if row[3]} == set(SYNCED_TO_VLLM)


@pytest.mark.parametrize("family", SETTINGS)
def test_a_family_works_or_is_refused_before_its_weights_load(tmp_path, monkeypatch, family):
    plays, trains, packs, syncs = TABLE[family]
    model = make_family(tmp_path / "model", family)
    if plays:
        sampler = frozen(model, device="cpu")
        auto = transformers.AutoModelForImageTextToText if family in NESTED else transformers.AutoModelForCausalLM
        plain = auto.from_pretrained(model, attn_implementation="eager")
        for row in sampled_rows(sampler):
            assert torch.allclose(logprobs_of(plain, row.ids, row.sampled), torch.tensor(row.logprobs), atol=1e-4)
        assert is_packed(sampler.model) == packs
    for rank in (0, 4) if trains else ():
        learner, sampler = policy_of(model, lora_rank=rank, lr=1e-2)
        before = sampled_rows(sampler)
        train_grpo.update(learner, check.rewarded(before, -1), learner.flags)
        sampler.sync(learner.weights())
        assert check.gap(learner, sampled_rows(sampler)) < 1e-4 < 1e-2 < check.gap(learner, before)

    forbid_weights(monkeypatch)
    for works, attempt in [
        (plays, lambda: evaluate.main(evaluate.Evaluate(model=model, out=tmp_path / "out", sampler="transformers"))),
        (plays, lambda: local_chat(model, ModelFlags())),
        (trains, lambda: train_grpo.main(grpo_flags(model, tmp_path / "out"))),
        (syncs, lambda: train_grpo.main(grpo_flags(model, tmp_path / "out", sampler="vllm"))),
        (syncs, lambda: frozen(model, sampler="vllm", load_in_4bit=True)),
    ]:
        if not works:
            with pytest.raises(UserError, match=f"of the family {family}"):
                attempt()


def test_vllm_finds_the_context_length_in_nested_settings(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {})
    monkeypatch.setitem(sys.modules, "vllm", type("vllm", (), {"LLM": lambda _, **options: options}))
    model = make_family(tmp_path, "gemma3")
    flags = grpo_flags(model)
    options = start_engine(model, torch.bfloat16, torch.device("cuda"), flags, form_of(flags), lora_rank=24)
    assert (options["max_model_len"], options["max_lora_rank"]) == (8192, 32)


def test_a_model_that_reasons_in_channels_is_refused(tmp_path):
    with pytest.raises(UserError, match="replies in channels"):
        Tokens(make_model(tmp_path / "oss", template=HARMONY))
    gemma = make_model(tmp_path / "gemma", template="{% if enable_thinking %}<|think|>{% endif %}" + CHATML)
    with pytest.raises(UserError, match="--no-think"):
        Tokens(gemma, think=True)
    assert Tokens(gemma, think=False).before
