"""run.sh, check.py and the wheel."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import pytest
from helpers import ROOT, SMALL, as_args, rows_of

import check
from skillforge import files
from skillforge.episodes import UserError
from skillforge.recipes.catalogue import RECIPES
from skillforge.skills import Library


def shell(*args, **options):
    return subprocess.run([ROOT / "run.sh", *map(str, args)], capture_output=True, text=True, timeout=900, **options)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("smithie", "no recipe 'smithie'"),
        ("--stepz 3", "takes --stepz: did you mean --steps?"),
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
    result = shell(*line.replace("DEAD", api.url).split(), cwd=tmp_path, env=os.environ | {"SKILLFORGE_PYTHON": PYTHON})
    assert result.returncode == 1 and words in result.stderr and result.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "mine"]


def test_help_lists_the_recipes_before_anything_is_installed(tmp_path):
    shutil.copy(ROOT / "run.sh", tmp_path)
    shutil.copytree(ROOT / "skillforge" / "recipes", tmp_path / "skillforge" / "recipes")
    bare_python = tmp_path / "python"
    bare_python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')  # -S: without site-packages
    bare_python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(bare_python), "SKILLFORGE_PYTHON": ""}
    printed = subprocess.check_output([tmp_path / "run.sh", "curator", "--help"], env=environment, text=True)
    assert re.findall(r"^  (\S+)", printed, re.M) == list(RECIPES)
    assert not (tmp_path / ".venv").exists()


def test_check_passes(tiny, tmp_path, capsys):
    check.main(check.Check(model=tiny, out=tmp_path, tasks_per_step=2, **SMALL))
    assert re.findall(r"(\w+) +ok", capsys.readouterr().out) == ["sample", "update", "sync", "resume"]


@pytest.mark.parametrize(
    ("broken", "name"), [("sampler.TransformersSampler.sync", "sync"), ("learner.Learner.load_optimizer", "resume")]
)
def test_check_fails_when_a_part_is_broken(tiny, tmp_path, monkeypatch, broken, name):
    monkeypatch.setattr(f"skillforge.{broken}", lambda *_: None)
    with pytest.raises(UserError, match=f"{name} FAILED"):
        check.main(check.Check(model=tiny, out=tmp_path, tasks_per_step=2, **SMALL | {"precision": "bf16"}))


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The wheel, unpacked as pip would, outside the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        wheel.extractall(folder / "site")
    return folder / "site"


def test_the_wheel_holds_the_scripts_inside_the_package(site):
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"skillforge"}
    assert {x.name for x in site.glob("skillforge/scripts/*.py")} == {x.name for x in ROOT.glob("*.py")}
    line = [sys.executable, "-m", "skillforge", "train_sft", "--out", "out", "--expert-episodes", "0"]
    assert "--expert-episodes is 0" in subprocess.run(line, cwd=site, capture_output=True, text=True).stderr


def test_a_recipe_from_the_wheel_survives_sigterm_and_requeueing_offline(site, warm, tmp_path):
    out = tmp_path / "a folder"
    sizes = {"expert_episodes": 40, "episodes": 96, "steps": 10, "tasks_per_step": 2, "limit": 9}
    args = as_args(model=warm, out=out, seed=3, lora_rank=4, resume=True, top_k=0, teacher="policy", **sizes)
    line = [PYTHON, "-m", "skillforge", "run", *args]
    installed = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, **installed) as process:
        while process.poll() is None and not (out / "grpo" / "metrics.jsonl").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    (checkpoint,) = (out / "grpo" / "checkpoints").iterdir()
    assert int(checkpoint.name[-6:]) == len(rows_of(out / "grpo" / "metrics.jsonl")) < 10

    result = subprocess.run(line, capture_output=True, text=True, timeout=900, **installed)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("is already finished") == 3 and "skillforge train_grpo" in result.stdout
    assert [row["step"] for row in rows_of(out / "grpo" / "metrics.jsonl")] == list(range(1, 11))
    assert {name: row["n"] for name, row in files.read_json(out / "summary.json").items()} == dict.fromkeys(
        ["warm-up", "sft", "grpo"], 9
    )
    assert {json.loads(path.read_text())["flags"]["seed"] for path in out.glob("*/config.json")} == {3}
    assert (out / "grpo" / "final" / "adapter_config.json").exists()
    assert len(Library.load(out / "grpo" / "final" / "skills.json").skills) == 18  # the seeds in the wheel
    assert (out / "report.html").exists() and not list(site.rglob(".venv"))
