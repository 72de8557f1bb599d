"""A card that cannot be used is never passed over in silence, and --check ends with its report."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import ROOT, SMALL, form_of, grpo_flags

import check
import evaluate
import train_grpo
import train_sft
from skillforge import machine, sampler
from skillforge.episodes import Episode, Row, Task, Turn, UserError
from skillforge.model import _check_for_idle_card, pick_device
from skillforge.tasks.smithy import Smithy


@pytest.fixture
def card(tmp_path, monkeypatch):
    """Call it with a version: nvidia-smi then lists two cards, and torch finds none."""

    def install(driver):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho {driver}\necho {driver}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        _check_for_idle_card.cache_clear()

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    yield install
    _check_for_idle_card.cache_clear()


@pytest.mark.parametrize(("driver", "words"), [("570.86.10", "570.86.10.*580 or later"), ("580.65", "given a GPU")])
def test_a_gpu_that_torch_cannot_use_stops_the_run(card, monkeypatch, driver, words):
    card(driver)
    with pytest.raises(UserError, match=f"{words}.*--device cpu"):
        pick_device("auto")
    assert pick_device("cpu").type == "cpu"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert pick_device("auto").type != "cuda"


def test_a_torch_for_the_cpu_is_warned_of_once(card, monkeypatch, capsys):
    card("580.65")
    monkeypatch.setattr(torch.version, "cuda", None)
    assert {pick_device("auto").type for _ in range(2)} != {"cuda"}
    assert capsys.readouterr().out.count("built for the CPU") == 1


def test_set_up_warns_of_the_driver_before_it_installs(card, tmp_path):
    card("550.54")
    shutil.copy(ROOT / "run.sh", tmp_path)
    shutil.copy(ROOT / "requirements.txt", tmp_path)
    (tmp_path / "skillforge").mkdir()
    shutil.copy(ROOT / "skillforge/machine.py", tmp_path / "skillforge")
    bare_python = tmp_path / "python"  # without site-packages, and it stops where the install would begin
    bare_python.write_text(f'#!/bin/sh\n[ "$2" != venv ] || exit 7\nexec "{sys.executable}" -S "$@"\n')
    bare_python.chmod(0o755)
    environment = os.environ | {"PYTHON": str(bare_python), "SKILLFORGE_PYTHON": ""}
    result = subprocess.run([tmp_path / "run.sh", "setup"], env=environment, capture_output=True, text=True)
    assert result.returncode == 7 and "warning: the NVIDIA driver is 550.54" in result.stderr


def test_set_up_tries_once_to_install_vllm_and_builds_nothing(card, tmp_path):
    card("580.65")
    for name in ("run.sh", "requirements.txt"):
        shutil.copy(ROOT / name, tmp_path)
    programs = tmp_path / ".venv/bin"
    programs.mkdir(parents=True)
    for name, body in ("python", "exit 0"), ("pip", f'echo "$@" >>"{tmp_path}/asked"; exit 1'):
        (programs / name).write_text(f"#!/bin/sh\n{body}\n")
        (programs / name).chmod(0o755)
    subprocess.run("cksum <requirements.txt >.venv/installed", shell=True, cwd=tmp_path, check=True)
    for _ in range(2):
        environment = os.environ | {"SKILLFORGE_PYTHON": ""}
        result = subprocess.run([tmp_path / "run.sh", "setup"], env=environment, capture_output=True, text=True)
        assert result.returncode == 0 and "vLLM did not install" in result.stderr
    (asked,) = (tmp_path / "asked").read_text().splitlines()
    assert "--only-binary :all:" in asked and "vllm==" in asked


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (None, ["0", "1", "2"]),
        ("2, 0", ["2", "0"]),
        ("", []),
        ("-1", []),
        ("1,7,2", ["1"]),
        ("GPU-b1,GPU-ff", ["GPU-b1"]),
        ("MIG-c0", ["MIG-c0"]),
    ],
)
def test_only_the_cards_that_cuda_will_see_are_counted(card, tmp_path, monkeypatch, visible, expected):
    card("")
    listing = [f"GPU {number}: NVIDIA H100 (UUID: GPU-b{number}e4)" for number in range(3)]
    listing.append("  MIG 3g.40gb     Device  0: (UUID: MIG-c0)")
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in listing))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert machine.gpus() == expected


def test_vllm_finds_this_pythons_programs_without_an_activated_environment(tiny, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"PATH": "/nowhere"})
    monkeypatch.setitem(sys.modules, "vllm", None)  # so that importing it fails
    flags = grpo_flags(tiny)
    with pytest.raises(ImportError):
        sampler.start_engine(tiny, torch.float32, torch.device("cpu"), flags, form_of(flags))
    assert shutil.which("torchrun") and os.get_exec_path()[1:] == ["/nowhere"]


def test_vllm_is_refused_without_a_compiler_or_headers(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(sampler, "wants_vllm", lambda _: True)
    monkeypatch.setattr(sampler, "pick_device", torch.device)
    monkeypatch.setattr(machine.sysconfig, "get_path", lambda *_: str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    flags = grpo_flags(tiny, device="cuda")
    with pytest.raises(UserError, match=r"C compiler.*--sampler transformers"):
        sampler.load_sampler(flags, form_of(flags))
    monkeypatch.setenv("CC", "mine")
    assert "has no Python.h" in machine.compiler_fault()
    (tmp_path / "Python.h").touch()
    assert machine.compiler_fault() is None


def test_each_run_says_what_it_runs_on(tiny, tmp_path, capsys):
    settings = SMALL | {"model": tiny, "device": "cpu"}
    train_sft.main(train_sft.TrainSft(out=tmp_path / "sft", expert_episodes=20, epochs=1, **settings))
    train_grpo.main(grpo_flags(tiny, tmp_path / "grpo", steps=1, tasks_per_step=1, device="cpu"))
    evaluate.main(evaluate.Evaluate(out=tmp_path / "test", limit=1, **settings))
    said = re.findall(r"device cpu, precision fp32, (.*)", capsys.readouterr().out)
    assert said == ["no sampler", "sampler transformers", "sampler transformers"]
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def report_in(printed):
    return dict(line.split(maxsplit=1) for line in printed.partition("SkillForge check\n")[2].splitlines())


def test_the_check_ends_with_a_report_even_when_it_fails(tiny, tmp_path, monkeypatch, capsys):
    settings = SMALL | {"model": tiny, "recipe": "smithy", "tasks_per_step": 2}
    check.main(check.Check(out=tmp_path / "good", **settings))
    report = report_in(capsys.readouterr().out)
    assert " ".join(report) == "run versions machine card sampler memory speed time disk result"
    assert report["result"] == "passed" and "torch 2" in report["versions"] and "after a sync" in report["sampler"]
    monkeypatch.setattr(train_grpo, "update", lambda *_: None)
    with pytest.raises(UserError, match="update FAILED"):
        check.main(check.Check(out=tmp_path / "bad", **settings))
    report = report_in(capsys.readouterr().out)
    assert "FAILED" in report["result"] and "gap" in report["sampler"]


def test_the_projection_adds_up_the_recipes_stages(tiny, tmp_path, monkeypatch):
    sizes = {"warm_up": "--expert-episodes 2000 --epochs 1", "pre_retire": "--episodes 240", "sft": ""}
    monkeypatch.setitem(check.RECIPES, "smithy", replace(check.RECIPES["smithy"], evaluate_start="--limit 7", **sizes))
    flags = check.Check(
        model=tiny, out=tmp_path, recipe="smithy", steps=20, valid_limit=5, tasks_per_step=1, group_size=2
    )
    batch = [Episode(Task("", ""), turns=[Turn("", "", "")] * count, rows=[Row([1, 2], [1])]) for count in (4, 1)]
    seconds = {"play": 10, "update": 5, "sync": 3, "save": 30}
    each = (10 + 1) / (4 + 1) * 5  # to play a whole episode, and as much to learn from it
    played = 4 * 5 + 240 + 2 * 7 + len(Smithy().tasks("test"))
    hours = (20 * (2 * 2 * each + 3 + 3) + (played + 2000 + 3 * 240) * each) / 3600
    assert (
        f"50 s a step and {hours:.1f} h in all"
        in check._projection(flags, Smithy(), 10, batch, batch[:1], seconds)["time"]
    )
