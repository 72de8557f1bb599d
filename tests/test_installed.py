"""Installed by pip, from the wheel and from a git URL, far from the checkout. Nothing is downloaded."""

import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from helpers import ROOT, as_args

from skillforge import files, hints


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


def install(source, folder, quick):
    """Into a new environment, which borrows this one's libraries. Returns its folder of programs."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-cache-dir"]
    run([folder / "bin/python", "-m", "pip", "install", *offline, source], folder)
    if quick:  # its Python gives way to the tests' own, which then finds this copy
        python = folder / "bin/python"
        variables = shlex.join([f"PYTHONPATH={packages}", f"QUICK_PYTHON_IS={python}"])
        python.unlink()
        python.write_text(f'#!/bin/sh\nexec env {variables} {shlex.quote(PYTHON)} "$@"\n')
        python.chmod(0o755)
    return folder / "bin"


@pytest.mark.parametrize(("make", "activated"), [(wheel, True), (git_url, False)])
def test_an_installed_copy_trains_and_its_hints_work(make, activated, warm, tmp_path):
    programs = install(make(tmp_path / "source"), tmp_path / "env", quick=make is git_url and sys.executable != PYTHON)
    work = tmp_path / "work"
    work.mkdir()
    path = f"{programs}{os.pathsep}{os.environ['PATH']}" if activated else os.environ["PATH"]

    def typed(line, check=True):
        return run(["sh", "-c", line], work, check, PATH=path)

    name = "skillforge" if activated else shlex.quote(str(programs / "skillforge"))
    sizes = {"expert_episodes": 40, "episodes": 96, "steps": 1, "tasks_per_step": 2, "limit": 2, "valid_limit": 2}
    printed = typed(f"{name} run {shlex.join(as_args(model=warm, out='my run', top_k=0, teacher='policy', **sizes))}")
    assert files.read_json(work / "my run/summary.json")["grpo"]["n"] == 2
    assert printed.count(f"\n$ {name} ") == printed.count("\n$ ") == 7

    assert "Quench" in typed(re.search("The skills: (.*)", printed)[1])
    refusal = typed(f"{name} envs play --env alfworld --data nowhere", check=False)
    assert f"usage: {name} envs download" in " ".join(typed(re.search("`(.*)`", refusal)[1] + " --help").split())
    assert "Recipes:" in typed(re.search("'smithie': (.*) lists them", typed(f"{name} run smithie", check=False))[1])
    assert Path(re.search(r"\((\S+\.md)\)", typed(f"{name} envs play --env reasoning", check=False))[1]).exists()
    assert not re.search(r"python \w+\.py|run\.sh (?!test)", typed(f"{name} forge --help; {name} run --help"))


def test_in_a_checkout_a_hint_works_from_any_folder_without_activating(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.defpath)
    hint = hints.as_typed("`forge.py show --help`").strip("`")
    assert "Print a library" in run(["sh", "-c", hint], tmp_path)
    assert hints.as_typed("./run.sh --help") == f"{shlex.quote(str(ROOT / 'run.sh'))} --help"
    assert hints.as_typed("cannot read my/forge.py or `mine.py x`") == "cannot read my/forge.py or `mine.py x`"

    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    message = "run `python envs.py download alfworld` or ./run.sh setup; see docs/gpus.md"
    assert hints.as_typed(message) == message
