"""The benchmark of speed runs, on tiny shapes. Nothing here depends on how long it takes."""

import re

import pytest

from benchmarks import speed
from skillforge.episodes import UserError

TINY = {"vocab_size": 3000, "hidden_size": 48, "intermediate_size": 32, "num_hidden_layers": 1}


def test_the_table_needs_no_model_and_names_the_rivals_that_are_missing(monkeypatch, capsys):
    monkeypatch.setattr(speed, "QWEN_1_5B", speed.QWEN_1_5B | TINY)
    monkeypatch.setattr(speed, "GPU_BATCH", speed.Batch(2, 20, 4, micro_batch_tokens=60, trl_rows=8))
    monkeypatch.setattr(speed, "apart", lambda work, *args: work(*args))
    monkeypatch.setattr(speed, "find_spec", lambda _: None)
    speed.main(speed.Speed(parts=("table",)))
    printed = capsys.readouterr().out
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in printed.splitlines() if line[:1] == "|"][2:]
    missing = {rival: theirs for _, _, rival, theirs, ratio in rows if not ratio}
    assert len(rows) == 6 and missing == {
        "vLLM": "not installed: vllm",
        "TRL": "not installed: trl",
        "TRL with vLLM": "not installed: trl, vllm",
    }
    distinct = int(re.search(r"(\d+) distinct tokens", printed)[1])
    assert 2 * (20 + 7 * 4) < distinct <= 2 * (20 + 8 * 4)  # two replies may begin alike


def test_a_row_gives_both_times_and_their_ratio():
    assert speed.compared("A step", (3.0, 40.2), "TRL", 0.06) == ["A step", "3.00 s, 40 GB", "TRL", "60.0 ms", "50.00"]


def test_a_rival_that_fails_is_named_as_failed(monkeypatch):
    monkeypatch.setattr(speed, "apart", lambda work, *args: work(*args))
    assert speed.attempt([], divmod, 1, 0).startswith("failed: ZeroDivisionError")


def test_the_parts_on_alfworld_need_a_model():
    with pytest.raises(UserError, match="give --model"):
        speed.main(speed.Speed())
