import re

import pytest
import torch
from helpers import make_model, random_rows
from test_sampler import frozen, gap

from skillforge import int8
from skillforge.api import Role
from skillforge.chat import connect, local_chat
from skillforge.config import ModelFlags
from skillforge.episodes import UserError
from skillforge.sampler import precision_of

pytestmark = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 CPU")


def test_one_huge_channel_does_not_round_the_others_away_and_rows_stay_apart(monkeypatch):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 32), torch.randn(9, 256)
    inputs[:, 3], inputs[0], inputs[1] = 150, 0, 1000 * inputs[1]
    with torch.no_grad():
        layer.weight[:, 3] = 0
        rounded, exact = int8.Int8Linear(layer), layer(inputs)
        errors = (rounded(inputs) - exact).norm(dim=1)
        assert errors[0] == 0 and torch.equal(rounded(inputs[4:5]), rounded(inputs)[4:5])
        monkeypatch.setattr(int8, "_mixed", lambda values: values)
        assert (errors[2:] < (int8.Int8Linear(layer)(inputs) - exact).norm(dim=1)[2:] / 3).all()


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("mistral", {"sliding_window": 8}), ("qwen2", {"dtype": torch.bfloat16}), ("granite", {"logits_scaling": 8.0})],
)
def test_a_frozen_model_samples_near_its_true_probabilities(tmp_path, capsys, kind, settings):
    model = make_model(tmp_path, kind, initializer_range=0.1, **settings)
    sampler, prompts = frozen(model, device="cpu", precision="int8"), [row.ids for row in random_rows(0)]
    assert not any(isinstance(module, torch.nn.Linear) for module in sampler.model.modules())
    assert 0 < gap(model, prompts, sampler.sample(prompts, range(len(prompts)), 4, 1.0, stop=[]), 1.0) < 0.15
    assert "precision int8" in capsys.readouterr().out


def said_precision(capsys):
    return re.search(r"precision (\S+),", capsys.readouterr().out)[1]


@pytest.mark.parametrize(
    ("role", "precision", "large", "has_bf16", "rounded"),
    [
        ("teacher", "auto", 1, False, True),
        ("judge", "auto", 1, False, True),
        ("curator", "auto", 1, False, False),
        ("curator", "int8", 10**9, True, True),
        ("judge", "auto", 10**9, False, False),
        ("judge", "auto", 1, True, False),
        ("judge", "fp32", 1, False, False),
    ],
)
def test_auto_takes_it_only_for_a_large_teacher_or_judge_without_bf16(
    tiny, monkeypatch, capsys, role, precision, large, has_bf16, rounded
):
    monkeypatch.setattr(int8, "LARGE", large)
    monkeypatch.setattr(int8, "cpu_gains_from_bf16", lambda: has_bf16)
    chat = connect(Role(role, tiny, None, 1, 0.0), ModelFlags(device="cpu", precision=precision))
    chat([[{"role": "user", "content": "Is it iron?"}]], [0], 1, 0.0)
    assert (said_precision(capsys) == "int8") == rounded
    assert not int8.pays_off(tiny, torch.device("cuda"))


@pytest.mark.parametrize(("asked", "taken"), [("auto", "fp32"), ("bf16", "bf16"), ("int8", "int8")])
def test_an_agent_is_quantised_only_when_asked_and_its_precision_is_known(tiny, monkeypatch, capsys, asked, taken):
    monkeypatch.setattr(int8, "LARGE", 1)
    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)  # no bf16
    sampler = frozen(tiny, device="cpu", precision=asked)
    assert isinstance(sampler.model.lm_head, int8.Int8Linear) == (taken == "int8")
    assert said_precision(capsys) == precision_of(ModelFlags(device="cpu", precision=asked)) == taken
    assert precision_of(ModelFlags(device="cpu", precision=asked, load_in_4bit=True)) == "4-bit"


def test_a_teacher_that_cannot_have_it_is_refused_before_it_is_asked(tmp_path):
    with pytest.raises(UserError, match="serves only the families"):
        local_chat(make_model(tmp_path, "gpt2", head_dim=16), ModelFlags(device="cpu", precision="int8"))
