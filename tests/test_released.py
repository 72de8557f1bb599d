"""Programs and run folders of the release a7a5746 keep working."""

import importlib
import io
import json
import shutil
import subprocess
import sys
import tarfile
from dataclasses import replace
from unittest import mock

import pytest
from helpers import ROOT, SMALL, as_args, rows_of
from skillforge.moved.old_module import new_homes
from skillforge.moved.table import MOVED

import run
import train_grpo
from skillforge import Library, Skill, files
from skillforge.config import launch
from skillforge.recipes.plans import make_plan
from skillforge.recipes.request import read_request
from skillforge.recipes.routing import Router
from skillforge.sampler import PREFILL_TOKENS
from skillforge.skills import Lift

RELEASE = "a7a5746"
# Runs scripts one after another in one process, since loading torch takes longer than these runs do.
DRIVER = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize("old_module", MOVED)
def test_each_moved_name_is_the_thing_in_its_new_home(old_module):
    module = importlib.import_module(old_module)
    for old_name, (home, name) in new_homes(old_module).items():
        assert getattr(module, old_name) is vars(importlib.import_module(home))[name]
    assert not hasattr(module, "never_there")


@pytest.mark.parametrize(
    "program",
    [
        "import skillforge; skillforge.skills.Library",
        "from envs import Smithy",
        "import forge, envs; forge.PreRetire, envs.Smithy",
        "import skillforge, forge; forge.Evidence",
        "from skillforge.episodes import *; Benchmark, Task",
        "from skillforge.tasks import alfworld_game; alfworld_game.Game",
    ],
)
def test_old_imports_work_whichever_comes_first(program):
    subprocess.run([LIGHT_PYTHON, "-c", program], cwd=ROOT, check=True)


def test_another_projects_module_of_the_same_name_is_left_alone(tmp_path):
    (tmp_path / "evaluate.py").touch()
    program = f"import sys; sys.path.append({str(ROOT)!r}); import skillforge, evaluate; evaluate.play_streams"
    result = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert "has no attribute 'play_streams'" in result.stderr


def test_patching_an_old_path_reaches_the_code(monkeypatch):
    before = PREFILL_TOKENS
    with mock.patch("skillforge.sampler.PREFILL_TOKENS", 7):
        assert PREFILL_TOKENS == 7
    assert before == PREFILL_TOKENS
    monkeypatch.setattr("skillforge.sampler.PREFILL_TOKENS", 8)
    assert PREFILL_TOKENS == 8
    monkeypatch.undo()
    assert before == PREFILL_TOKENS


def test_lift_keeps_its_old_field_names_in_code_and_in_files(tmp_path):
    lift = Lift(a=1.0, b=4.0, v=2.0)
    lift.add(a=1.0, b=0.0, v=0.0, decay=1.0)
    lift.v += 1
    assert (lift.a, lift.b, lift.v) == (lift.extra_wins, lift.weight, lift.variance) == (2, 4, 3)
    assert vars(replace(lift, a=7)) == {"a": 7, "b": 4, "v": 3, "harm": 0}
    Library([Skill("s1", "Look", "Look first.", lift=lift)]).save(tmp_path / "skills.json")
    assert files.read_json(tmp_path / "skills.json")["skills"][0]["lift"] == {"a": 2, "b": 4, "v": 3, "harm": 0}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = shutil.which("git") and subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"this copy has no git history back to {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run_all(checkout, commands):
    line = [PYTHON, "-c", DRIVER, json.dumps(commands)]
    result = subprocess.run(line, cwd=checkout, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr[-3000:]


def without_times(folder):
    rows = rows_of(folder / "metrics.jsonl")
    return [{key: row[key] for key in row if "second" not in key and "memory" not in key} for row in rows]


def test_runs_of_the_release_resume_to_what_the_release_would_have_reached(release, warm, tmp_path):
    data = tmp_path / "almanac"
    shared = SMALL | {"model": warm, "lr": 1e-4, "resume": True, "tasks_per_step": 2}
    forging = {"forge_every": 1, "valid_every": 0, "max_mutations": 0, "retire_seed_uses": 8}
    methods = {
        "grpo": ["train_grpo.py", *as_args(**shared | forging)],
        "curator": ["train_curator.py", *as_args(**shared, stream_length=2, curator_tokens=4, judge_tokens=2)],
        "selfplay": ["train_selfplay.py", *as_args(**shared, data=data, max_turns=2)],
    }

    def runs(name, steps):
        return [[*line, *as_args(out=tmp_path / name / method, steps=steps)] for method, line in methods.items()]

    run_all(release, [["envs.py", "almanac", "--out", str(data)], *runs("whole", 2), *runs("resumed", 1)])
    run_all(ROOT, [*runs("resumed", 2), ["report.py", str(tmp_path / "whole/grpo")]])
    for method in methods:
        whole = tmp_path / "whole" / method
        resumed = tmp_path / "resumed" / method
        assert len(without_times(whole)) == 2
        for row, expected in zip(without_times(resumed), without_times(whole), strict=True):
            assert {key: row[key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-5)
        assert Library.load(resumed / "final/skills.json") == Library.load(whole / "final/skills.json")
    assert "Quench iron in sand." in (tmp_path / "whole/grpo/report.html").read_text()


def test_the_default_recipe_resumes_a_run_that_the_releases_recipe_began(release, warm, tmp_path):
    """Its flags have changed since, and a resumed run must keep its own."""
    stages = [["train_grpo.py", *as_args(model=warm, out=tmp_path / "grpo", **SMALL | {"max_reply_tokens": 8})]]
    stages[0] += as_args(steps=1, tasks_per_step=8, lr=2e-5, valid_every=10, teacher_tokens=40, top_k=4, valid_limit=1)
    run_all(release, stages)
    request = read_request(["--resume", *as_args(out=tmp_path, precision="fp32", valid_limit=1, teacher="policy")])
    router = Router(request, run.flag_class_of)
    (stage,) = [stage for stage in make_plan(request, router).stages if stage.folder == "grpo"]
    args = [*router.arguments(stage), *as_args(model=warm, out=tmp_path / "grpo", steps=2)]
    launch({train_grpo.TrainGrpo: train_grpo.main}, "", args)
    assert len(rows_of(tmp_path / "grpo/metrics.jsonl")) == 2


def test_the_default_recipe_resumes_a_warm_up_that_the_releases_recipe_began(tmp_path):
    files.write_json(tmp_path / "warm-up/config.json", {"flags": {"expert_episodes": 2000}})
    request = read_request(["--resume", "--out", str(tmp_path)])
    flags = {stage.folder: stage.flags for stage in make_plan(request, Router(request, run.flag_class_of)).stages}
    assert "2000" in flags["warm-up"] and "240" in flags["pre-retire"] and "80" in flags["grpo"]
    assert not {"--frozen-share", "--limit"} & {word for words in flags.values() for word in words}
