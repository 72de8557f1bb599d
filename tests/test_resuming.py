"""--resume notices what has changed and nothing else, and one process has an --out at a time."""

import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, as_args, form_of, grpo_flags, rows_of, run

import ablate
import evaluate
import forge
import train_curator
import train_grpo
import train_selfplay
import train_sft
from skillforge import files, fingerprints
from skillforge.config import settle
from skillforge.episodes import UserError
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.runs import Run

ENV = """
import json
from pathlib import Path
from skillforge import Benchmark, Step, Task

class Door:
    def reset(self):
        return Step("Two doors.")
    def step(self, action):
        from parts.rules import RIGHT
        return Step("Over.", done=True, success=action == RIGHT)

class Doors(Benchmark):
    seed_skills = Path(__file__).with_name("seeds.json")
    def tasks(self, split):
        goals = json.loads(Path(__file__).with_name("goals.json").read_text())
        return [Task(f"{split}/{goal}", goal) for goal in goals]
    def start(self, task):
        return Door()
"""
SKILLS = '[{"title": "Door",\n "principle": "Go left."}]\n'


@pytest.fixture
def own(tmp_path, api):
    """The flags of an evaluation of your own environment, with all its files."""
    folder = tmp_path / "own"
    texts = {"doors.py": ENV, "parts/rules.py": "RIGHT = 'left'\n", "goals.json": '["a", "b"]', "plot.py": ""}
    texts |= {"seeds.json": SKILLS, "skills.json": SKILLS, "data/deep/rows.csv": "a,1\n", "prompt.txt": "$observation"}
    for name, text in texts.items():
        files.write_text(folder / name, text)
    api.answer = lambda messages: "left"
    named = {"skills": folder / "skills.json", "data": folder / "data", "prompt": folder / "prompt.txt"}
    return evaluate.Evaluate(env=str(folder / "doors.py"), model=api.url, out=tmp_path / "out", resume=True, **named)


def opened(flags):
    settle(flags)
    return Run(flags, form_of(flags))


def edit(flags, name, old, new):
    path = Path(flags.env).parent / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("skills.json", "left", "west", r"--skills \S+skills.json\."),
        ("seeds.json", "left", "west", "seed skills"),
        ("data/deep/rows.csv", "1", "2", r"--data \S+ \(deep\)"),
        ("prompt.txt", "$", "See: $", "--prompt"),
        ("goals.json", "b", "c", r"tasks \(test\)"),
    ],
)
def test_a_change_is_named_and_stops_the_resume(own, name, old, new, words, capsys):
    flags = replace(own, skills=None) if name == "seeds.json" else own
    evaluate.main(flags)
    edit(flags, name, old, new)
    capsys.readouterr()
    with pytest.raises(UserError, match=f"changed since .*{words}.*--accept-changes"):
        evaluate.main(flags)
    assert "100.0%" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "old", "words"), [("doors.py", "Two", r"--env \S+doors.py"), ("parts/rules.py", "left", "parts/rules.py")]
)
def test_a_change_of_code_is_said_and_recorded_and_the_run_goes_on(own, warm, name, old, words, capsys):
    flags = grpo_flags(warm, own.out, env=own.env, steps=1, tasks_per_step=1, resume=True)
    train_grpo.main(flags)
    edit(own, name, old, "west")
    train_grpo.main(replace(flags, steps=2))
    assert re.search(f"warning: changed since .*{words}", capsys.readouterr().out)
    assert re.search(words, str(files.read_json(own.out / "inputs.json")["accepted_changes"]))
    assert len(rows_of(own.out / "metrics.jsonl")) == 2


def test_a_finished_evaluation_says_that_it_is_from_before_a_change_of_code(own, api, capsys):
    evaluate.main(own)
    edit(own, "doors.py", "Two", "Six")
    api.requests.clear()
    evaluate.main(own)
    assert "already finished, from before that change" in capsys.readouterr().out and not api.requests


def test_what_changes_no_result_is_no_reason_to_refuse_and_the_result_is_printed_again(own, api, tmp_path, capsys):
    evaluate.main(own)
    table = capsys.readouterr().out
    copy = Path(shutil.copytree(tmp_path / "own", tmp_path / "copy", copy_function=shutil.copyfile))
    (copy / "skills.json").write_bytes(b"\xef\xbb\xbf" + SKILLS.replace("\n", "\r\n").encode())
    for name in ("plot.py", "data/.DS_Store", "data/slurm-1.out", "data/runs/other/.lock", "data/runs/other/x.jsonl"):
        files.write_text(copy / name, "new = 1")
    (copy / "data/circle").symlink_to(copy / "data")
    moved = {"skills": copy / "skills.json", "data": copy / "data", "prompt": copy / "prompt.txt"}
    api.requests.clear()
    evaluate.main(replace(own, env=str(copy / "doors.py"), model=f"{api.url}/", concurrency=2, **moved))
    api.shutdown()
    api.server_close()
    evaluate.main(own)
    assert capsys.readouterr().out.count(table) == 2 and not api.requests


def test_another_model_behind_the_url_is_a_change(own, api):
    evaluate.main(own)
    api.models = ["larger"]
    with pytest.raises(UserError, match=r"--model \S+ \(larger, only\)"):
        evaluate.main(own)


def test_told_to_go_on_a_finished_evaluation_is_played_again_and_the_old_one_kept(own, api):
    evaluate.main(own)
    edit(own, "skills.json", "left", "west")
    api.answer = lambda messages: "west"
    evaluate.main(replace(own, accept_changes=True))
    assert [files.read_json(own.out / name / "results.json")["success"] for name in ("earlier-1", "")] == [1, 0]
    api.requests.clear()
    evaluate.main(own)
    assert not api.requests


def test_an_incomplete_result_is_not_finished(own):
    evaluate.main(own)
    assert opened(own).finished("results.json")
    files.write_json(own.out / "results.json", files.read_json(own.out / "results.json") | {"incomplete": True})
    assert not opened(own).finished("results.json")


def test_training_goes_on_when_told_to_and_the_change_stays_on_record(warm, tmp_path, capsys):
    model = Path(shutil.copytree(warm, tmp_path / "model"))
    flags = grpo_flags(model, tmp_path / "out", steps=1, tasks_per_step=1, resume=True)
    train_grpo.main(flags)
    weights = model / "final/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(UserError, match=r"--model \S+ \(model.safetensors\)"):
        train_grpo.main(replace(flags, steps=2))
    train_grpo.main(replace(flags, steps=2, accept_changes=True))
    capsys.readouterr()
    train_grpo.main(replace(flags, steps=2))
    printed = capsys.readouterr().out
    assert "resumed after a change to --model" in printed and "already finished\nstep 2  success" in printed


def test_the_other_commands_print_their_result_again(own, warm, api, tmp_path, capsys):
    api.answer = lambda messages: "Rule: Take the left door." if "An agent plays" in messages[0]["content"] else "left"
    frozen = {"env": own.env, "model": api.url, "resume": True}
    pre = forge.PreRetire(model=warm, out=tmp_path / "pre", episodes=4, resume=True, **SMALL)
    commands = [
        (forge.run_seed, Seed(out=tmp_path / "seed", episodes=2, general=1, **frozen), "Take the left door."),
        (forge.run_evolve, Evolve(out=tmp_path / "evolve", steps=1, **frozen), "after won 100.0% of 2"),
        (forge.run_pre_retire, pre, "% of 4 episodes"),
    ]
    for main, flags, words in commands:
        main(flags)
        capsys.readouterr()
        api.requests.clear()
        main(flags)
        assert words in capsys.readouterr().out and not api.requests


@dataclass(kw_only=True)
class WithYourFlags(Seed):
    notes: Path | None = None


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (train_sft.TrainSft, "source"),
        (train_curator.TrainCurator, "executor"),
        (train_selfplay.TrainSelfplay, "targets"),
        (evaluate.Evaluate, "curator"),
        (ablate.Ablate, "data"),
        (WithYourFlags, "notes"),
    ],
)
def test_each_command_watches_its_own_inputs(kind, name, tmp_path):
    files.write_json(tmp_path / "input/config.json", {"model_type": "llama"})
    value = str(tmp_path / "input") if name in ("executor", "curator") else tmp_path / "input"
    flags = kind(out=tmp_path / "out", resume=True, **{name: value})
    opened(flags).start()
    files.write_text(tmp_path / "out/metrics.jsonl", "")
    opened(flags)
    files.write_text(tmp_path / "input/more.txt", "")
    with pytest.raises(UserError, match=rf"--{name} \S+ \(more.txt\)"):
        opened(flags)


def test_a_retriever_may_move_and_a_corpus_may_not_change(tmp_path):
    def start(out, *options):
        opened(evaluate.Evaluate(out=tmp_path / out, resume=True, env_options=options)).start()
        files.write_text(tmp_path / out / "episodes.jsonl", "")

    start("served", "retriever=http://127.0.0.1:1", "passages=2")
    start("served", "passages=2", "retriever=http://127.0.0.1:2", "timeout=5")
    with pytest.raises(UserError, match="was run with --env-options"):
        start("served", "passages=3", "retriever=http://127.0.0.1:2")
    start("local", f"corpus={tmp_path}/corpus.txt")
    files.write_text(tmp_path / "corpus.txt", "New.")
    with pytest.raises(UserError, match="the corpus"):
        start("local", f"corpus={tmp_path}/corpus.txt")


def test_a_huge_file_is_sampled_and_a_small_one_beside_it_is_read_whole(tmp_path):
    flags = evaluate.Evaluate(out=tmp_path / "out", data=tmp_path)
    (tmp_path / "questions").write_bytes(bytes(2**24))
    with (tmp_path / "corpus").open("wb") as file:
        file.truncate(2**38)  # sparse. Reading it whole would take many minutes
    before = fingerprints.of_flags(vars(flags) | {"embedder": None})
    for name, place in (("questions", 5_000_001), ("corpus", 2**38 - 1)):
        with (tmp_path / name).open("r+b") as file:
            file.seek(place)
            file.write(b"1")
    assert fingerprints.changes(before, fingerprints.of_flags(vars(flags) | {"embedder": None}), {"data": "D"}) == [
        "--data D (corpus, questions)"
    ]


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_an_edit_to_the_checkout_is_noticed_and_saved_without_keys(own, tmp_path):
    checkout = tmp_path / "checkout"
    shutil.copytree(ROOT / "skillforge", checkout / "skillforge")
    for script in ROOT.glob("*.py"):
        shutil.copy(script, checkout)

    def git(line):
        subprocess.run(["git", "-c", "user.name=x", "-c", "user.email=x", *line.split()], cwd=checkout, check=True)

    def append(name, line):
        (checkout / name).write_text(f"{(checkout / name).read_text()}{line}\n")

    def evaluated():
        args = as_args(env=own.env, model=own.model, out=own.out, resume=True)
        return run(checkout / "evaluate.py", *args, check=False, env=os.environ | {"MY_KEY": "open-sesame"})

    for line in ("init -q", "add *.py", "commit -q -m first"):
        git(line)
    append("evaluate.py", "MINE = 'open-sesame'")
    assert evaluated().returncode == 0
    diff = (own.out / "uncommitted.diff").read_text()
    assert "+MINE = '[hidden-" in diff and "RIGHT" not in diff
    git("commit -q -a -m second")  # changes no file
    append("skillforge/rollout.py", "# a comment")
    again = evaluated()
    assert again.returncode == 0 and "the code (skillforge/rollout.py)" in again.stdout
    git("reset -q --hard HEAD~")
    git(f"apply {own.out / 'uncommitted.diff'}")
    assert "MINE" in (checkout / "evaluate.py").read_text()


HOLDER = """
import os, sys
from pathlib import Path
from evaluate import Evaluate, Run
from skillforge import PromptForm
run = Run(Evaluate(out=Path(sys.argv[1]), resume=True), PromptForm())
run.start()
if os.fork() == 0:  # such as an environment's worker, which outlives a kill
    print("started", flush=True)
sys.stdin.read()
"""


def holder(out):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", HOLDER, out], cwd=ROOT, text=True, **pipes)


def test_a_second_process_is_refused_and_a_dead_one_blocks_nothing(own, tmp_path):
    begun_together = opened(own)
    with holder(own.out) as first:
        assert first.stdout.readline() == "started\n"
        for second in (begun_together.start, lambda: opened(own), lambda: opened(replace(own, resume=False))):
            with pytest.raises(UserError, match="in use by another process"):
                second()
        on_ranks = run("evaluate.py", *as_args(out=own.out, resume=True), ranks=2, check=False)
        assert on_ranks.returncode != 0 and "in use by another process" in on_ranks.stderr
        first.send_signal(signal.SIGKILL)
        first.wait()
        with pytest.raises(UserError, match="another process has used"):
            begun_together.start()
        evaluate.main(own)
    assert files.read_json(own.out / "results.json")["n"] == 2


FROM_PYTHON = """
import subprocess, sys
from evaluate import Evaluate, main
main(Evaluate(model=sys.argv[1], out=sys.argv[2], limit=1))
args = ["--model", sys.argv[1], "--out", sys.argv[2], "--limit", "1", "--resume"]
subprocess.run([sys.executable, "evaluate.py", *args])
"""


def test_a_call_from_python_lets_go_of_its_folder_when_it_returns(warm, tmp_path):
    result = subprocess.run([sys.executable, "-c", FROM_PYTHON, warm, tmp_path], cwd=ROOT, capture_output=True)
    assert b"already finished" in result.stdout, result.stderr
