"""run.sh, check.py and the wheel."""

import json
import re
import signal
import subprocess
import sys
import time
import zipfile

import pytest
from helpers import ROOT, SMALL, as_args, rows_of

import check
from skillforge import files
from skillforge.errors import UserError

needs_venv = pytest.mark.skipif(not (ROOT / ".venv" / "installed").exists(), reason="./run.sh has not set up .venv")


def shell(*args, **options):
    return subprocess.run([ROOT / "run.sh", *map(str, args)], capture_output=True, text=True, timeout=900, **options)


@needs_venv
def test_a_recipe_survives_sigterm_and_requeueing_offline(warm, tmp_path):
    out = tmp_path / "a folder"
    settings = {
        "expert_episodes": 40,
        "episodes": 96,
        "steps": 30,
        "tasks_per_step": 2,
        "limit": 9,
        "teacher": "policy",
    }
    args = as_args(model=warm, out=out, seed=3, lora_rank=4, resume=True, top_k=0, **settings)
    with subprocess.Popen([ROOT / "run.sh", *args], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (out / "grpo" / "metrics.jsonl").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    (checkpoint,) = (out / "grpo" / "checkpoints").iterdir()
    assert int(checkpoint.name[-6:]) == len(rows_of(out / "grpo" / "metrics.jsonl")) < 30

    result = shell(*args)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is already finished") == 3 and "$ python train_grpo.py" in result.stdout
    assert [row["step"] for row in rows_of(out / "grpo" / "metrics.jsonl")] == list(range(1, 31))
    assert {name: row["n"] for name, row in files.read_json(out / "summary.json").items()} == dict.fromkeys(
        ["warm-up", "sft", "grpo"], 9
    )
    assert {json.loads(path.read_text())["flags"]["seed"] for path in out.glob("*/config.json")} == {3}
    assert (out / "grpo" / "final" / "adapter_config.json").exists()


@needs_venv
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("smithie", "no recipe 'smithie'"),
        ("--epochs 0", "--epochs is 0"),
        ("alfworld --gpus 99", "needs 99 GPUs"),
        ("alfworld --adam-8bit", "--adam-8bit does not work"),
        ("--out full", "not empty"),
        ("alfworld-cpu --data nowhere", "no ALFWorld games"),
        ("--split=tset", "no split 'tset'"),
        ("--teacher DEAD", "cannot reach the teacher"),
    ],
)
def test_a_recipe_refuses_bad_input_before_its_first_stage(tmp_path, api, line, words):
    (tmp_path / "full" / "mine").mkdir(parents=True)
    api.shutdown()
    api.server_close()
    result = shell(*line.replace("DEAD", api.url).split(), cwd=tmp_path)
    assert result.returncode == 1 and words in result.stderr and result.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "mine"]


def test_check_passes(tiny, tmp_path, capsys):
    check.main(check.Check(model=tiny, out=tmp_path, **SMALL))
    assert re.findall(r"(\w+) +ok", capsys.readouterr().out) == ["sample", "update", "sync", "resume"]


@pytest.mark.parametrize(
    ("broken", "name"), [("sampler.TransformersSampler.sync", "sync"), ("learner.Learner.load_optimizer", "resume")]
)
def test_check_fails_when_a_part_is_broken(tiny, tmp_path, monkeypatch, broken, name):
    monkeypatch.setattr(f"skillforge.{broken}", lambda *_: None)
    with pytest.raises(UserError, match=f"{name} FAILED"):
        check.main(check.Check(model=tiny, out=tmp_path, **SMALL | {"precision": "bf16"}))


def test_the_wheel_holds_the_scripts_inside_the_package(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
    assert {path.name.split("-")[0] for path in (tmp_path / "site").iterdir()} == {"skillforge"}
    assert {x.name for x in (tmp_path / "site/skillforge/scripts").iterdir()} == {x.name for x in ROOT.glob("*.py")}
    line = [sys.executable, "-m", "skillforge", "train_sft", "--out", tmp_path / "out", "--expert-episodes", "0"]
    assert (
        "--expert-episodes is 0" in subprocess.run(line, cwd=tmp_path / "site", capture_output=True, text=True).stderr
    )
    assert (tmp_path / "site/skillforge/seeds/smithy.json").exists()
