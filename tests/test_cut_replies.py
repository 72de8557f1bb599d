"""Replies that the token limit cut off are counted, shown and warned of."""

import pytest
from helpers import SMALL, grpo_flags, rows_of

import evaluate
import train_curator
import train_grpo
from skillforge import files
from skillforge.recipes.catalogue import RECIPES


@pytest.mark.parametrize(("limit", "share"), [(1, 1), (12, 0)])
def test_a_step_and_a_result_show_the_share(warm, tmp_path, capsys, limit, share):
    changes = {"max_reply_tokens": limit, "top_k": 0, "temperature": 0.3}
    train_grpo.main(grpo_flags(warm, tmp_path / "grpo", steps=1, **changes))
    evaluate.main(evaluate.Evaluate(model=warm, out=tmp_path / "test", limit=4, **changes))
    assert rows_of(tmp_path / "grpo/metrics.jsonl")[0]["cut_replies"] == share
    assert files.read_json(tmp_path / "test/results.json")["cut_replies"] == share
    printed = capsys.readouterr().out
    assert f"cut {share:4.0%}" in printed and f" {share:.1%} cut off" in printed
    assert printed.count("raise --max-reply-tokens") == 2 * share


def test_a_curator_that_is_cut_off_is_warned_of(warm, tmp_path, capsys):
    sizes = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "stream_length": 2, "curator_tokens": 1}
    train_curator.main(train_curator.TrainCurator(model=warm, out=tmp_path, content_weight=0, **SMALL | sizes))
    assert rows_of(tmp_path / "metrics.jsonl")[0]["curator_cut_replies"] > 0.5
    assert "raise --curator-tokens" in capsys.readouterr().out


def test_no_recipe_lets_qwen3_think_within_the_default_limit():
    flags = [recipe.shared for recipe in RECIPES.values() if "Qwen3" in recipe.model]
    assert flags and all("--no-think" in shared or "--max-reply-tokens 4096" in shared for shared in flags)
