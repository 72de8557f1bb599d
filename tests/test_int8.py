import pytest
import torch
from helpers import CPU, make_model, random_rows
from test_sampler import frozen, gap

from skillforge import int8
from skillforge.chat import local_chat
from skillforge.config import ModelFlags
from skillforge.episodes import UserError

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


@pytest.mark.parametrize(
    ("precision", "large", "has_bf16", "wanted"),
    [("auto", 1, False, True), ("auto", 10**9, False, False), ("auto", 1, True, False), ("fp32", 1, False, False)],
)
def test_auto_takes_it_only_for_a_large_model_without_bf16(tiny, monkeypatch, precision, large, has_bf16, wanted):
    monkeypatch.setattr(int8, "LARGE", large)
    monkeypatch.setattr(int8, "cpu_gains_from_bf16", lambda: has_bf16)
    assert int8.is_wanted(tiny, precision, CPU) == wanted
    assert not int8.is_wanted(tiny, "auto", torch.device("cuda"))


def test_a_teacher_that_cannot_have_it_is_refused_before_it_is_asked(tmp_path):
    with pytest.raises(UserError, match="serves only the families"):
        local_chat(make_model(tmp_path, "gpt2", head_dim=16), ModelFlags(device="cpu", precision="int8"))
