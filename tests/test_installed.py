"""Installed by pip, from the wheel and from a git URL, far from the checkout. Nothing is downloaded."""

import os
import re
import shutil
import signal
import site
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import pytest
from helpers import ROOT, as_args, rows_of

from skillforge import Library, files


def run(line, folder, check=True, **variables):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    result = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result.stdout + result.stderr


def wheel(folder):
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder], ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """Of a new repository with the files that git would take from the checkout, committed or not."""
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this copy is no git checkout")
    for name in run(["git", "ls-files", "--cached", "--others", "--exclude-standard"], ROOT).splitlines():
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit --no-gpg-sign -m copy"):
        run(["git", *words.split()], folder)
    return f"git+{folder.as_uri()}"


def install(source, folder):
    """Into a new environment, which borrows this one's libraries. Returns its folder of programs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    run([folder / "bin/python", "-m", "pip", "install", *offline, source], folder)
    return folder / "bin"


@pytest.mark.parametrize("make", [wheel, git_url])
def test_the_scripts_are_installed_inside_the_package(make, tmp_path):
    programs = install(make(tmp_path / "source"), tmp_path / "env")
    (packages,) = (tmp_path / "env").glob("lib/*/site-packages")
    assert {path.name.split("-")[0] for path in packages.iterdir()} == {"skillforge", "borrowed.pth"}
    scripts = {path.name for path in packages.glob("skillforge/scripts/*.py")}
    assert scripts == {path.name for path in ROOT.glob("*.py")}
    line = [programs / "skillforge", "train_sft", "--out", "out", "--expert-episodes", "0"]
    assert "--expert-episodes is 0" in run(line, tmp_path, check=False)
    assert "Recipes:" in run([programs / "skillforge", "run", "--help"], tmp_path)


def test_an_installed_recipe_survives_sigterm_and_its_echoed_commands_can_be_pasted(warm, tmp_path):
    programs = install(wheel(tmp_path / "source"), tmp_path / "env")
    out = tmp_path / "my run"
    sizes = {"expert_episodes": 40, "episodes": 96, "steps": 10, "tasks_per_step": 2, "limit": 9}
    args = as_args(model=warm, out=out.name, seed=3, lora_rank=4, resume=True, top_k=0, teacher="policy", **sizes)
    line = [programs / "skillforge", "run", *args]
    with subprocess.Popen(line, stdout=subprocess.DEVNULL, cwd=tmp_path) as process:
        while process.poll() is None and not (out / "grpo" / "metrics.jsonl").exists():
            time.sleep(0.02)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143
    (checkpoint,) = (out / "grpo" / "checkpoints").iterdir()
    assert int(checkpoint.name[-6:]) == len(rows_of(out / "grpo" / "metrics.jsonl")) < 10

    printed = run(line, tmp_path)
    assert printed.count("is already finished") == 3
    assert [row["step"] for row in rows_of(out / "grpo" / "metrics.jsonl")] == list(range(1, 11))
    table = files.read_json(out / "summary.json")
    assert {name: row["n"] for name, row in table.items()} == {"warm-up": 9, "sft": 9, "grpo": 9}
    assert {files.read_json(path)["flags"]["seed"] for path in out.glob("*/config.json")} == {3}
    assert (out / "grpo" / "final" / "adapter_config.json").exists()
    assert len(Library.load(out / "grpo" / "final" / "skills.json").skills) == 18  # the seeds in the wheel
    assert (out / "report.html").exists() and not list(tmp_path.rglob(".venv"))

    echoed = re.findall(r"^\$ (.*)", printed, re.M)
    assert len(echoed) == 7 and str(ROOT) not in printed
    assert "is already finished" in run(["sh", "-c", echoed[-1]], tmp_path)
    assert "Quench" in run(["sh", "-c", re.search("The skills: (.*)", printed)[1]], tmp_path)
