"""run.sh and check.py."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from helpers import ROOT, SMALL
from in_process import commands_run_here  # noqa: F401

import check
import run
from skillforge.episodes import UserError
from skillforge.recipes.catalogue import RECIPES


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
@pytest.mark.usefixtures("commands_run_here")
def test_a_recipe_refuses_bad_input_before_its_first_stage(tmp_path, monkeypatch, api, line, words):
    (tmp_path / "full" / "mine").mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    api.shutdown()
    api.server_close()
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(words)}.*$"):
        run.main(line.replace("DEAD", api.url).split())
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["full", "mine"]


def test_run_sh_ends_with_the_one_line_of_a_refusal(tmp_path):
    environment = os.environ | {"SKILLFORGE_PYTHON": sys.executable}
    line = [ROOT / "run.sh", "--split=tset"]
    result = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 1 and "no split 'tset'" in result.stderr and result.stderr.count("\n") == 1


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
