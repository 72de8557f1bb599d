"""Run folders and libraries of the earlier releases open, and resume to what those releases would have reached."""

import io
import json
import shutil
import subprocess
import sys
import tarfile

import pytest
from helpers import ROOT, SMALL, as_args, rows_of

from skillforge import Library, Skill, files
from skillforge.skills import Lift

# Runs scripts one after another in one process, since loading torch takes longer than these runs do.
DRIVER = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_lift_keeps_its_keys_in_files(tmp_path):
    Library([Skill("s1", "Look", "Look first.", lift=Lift(2, 4, 3))]).save(tmp_path / "skills.json")
    assert files.read_json(tmp_path / "skills.json")["skills"][0]["lift"] == {"a": 2, "b": 4, "v": 3, "harm": 0}


@pytest.fixture(scope="module", params=["a7a5746", "46e30cb"])
def release(request, tmp_path_factory):
    commit = request.param
    archive = shutil.which("git") and subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True).stdout
    if not archive:
        pytest.skip(f"this copy has no git history back to {commit}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def run_all(checkout, commands):
    line = [sys.executable, "-c", DRIVER, json.dumps(commands)]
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
