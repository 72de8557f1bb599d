import pytest
from helpers import rows_of

import train_grpo


def test_wandb_gets_the_same_metrics_offline_under_one_id_across_a_resume(warm, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # or it would go on copying what later tests print
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    out = tmp_path / "out"
    try:
        for steps in (1, 2):
            settings = {"steps": steps, "tasks_per_step": 1, "valid_every": 0, "wandb": True, "resume": True}
            train_grpo.main(train_grpo.TrainGrpo(model=warm, out=out, **settings))
            assert wandb.run.offline and wandb.run.config["steps"] == steps
            expected = rows_of(out / "metrics.jsonl")[-1]
            assert {key: wandb.run.summary[key] for key in expected} == expected
    finally:
        wandb.teardown()
    assert {path.name for path in out.glob("wandb/offline-*/*.wandb")} == {
        f"run-{(out / 'wandb/id.txt').read_text()}.wandb"
    }
