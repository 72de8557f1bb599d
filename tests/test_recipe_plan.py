"""./run.sh RECIPE --dry-run on a laptop with no GPU, network or data, and what the paper's recipe fetches."""

import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import recipe_data
from helpers import ROOT
from in_process import commands_run_here  # noqa: F401

import envs
import run
from skillforge import Library, machine
from skillforge.recipes import catalogue, costs, runner
from skillforge.recipes.catalogue import RECIPES, SHAPES, SkillForge
from skillforge.recipes.plans import skillrl_bank

pytestmark = pytest.mark.usefixtures("commands_run_here")
SAMPLES = Path(os.environ.get("SKILLFORGE_TEST_DATA", ""))
needs_samples = pytest.mark.skipif("SKILLFORGE_TEST_DATA" not in os.environ, reason="SKILLFORGE_TEST_DATA is not set")


@pytest.fixture(autouse=True)
def laptop(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "games"))
    monkeypatch.setattr(machine, "gpus", list)


@pytest.fixture
def plan_of(capsys):
    def plan(line):
        run.main([*shlex.split(line), "--dry-run"])
        return capsys.readouterr().out

    return plan


def row_of(plan, gpu):
    """GB while sampling, while learning and on disk, and the hours if it fits."""
    line = re.search(rf"^\d+ x {gpu}, \d+ GB(.*)", plan, re.M)[1]
    return [float(number) for number in re.findall(r"[\d.]+", line)]


def test_the_plan_says_all_that_it_can_and_what_it_could_not_check(plan_of, tmp_path):
    plan = plan_of("alfworld")
    assert re.findall(r"^\d\. ([\w-]+)", plan, re.M) == ["pre-retire", "sft", "grpo", "test-sft", "test-grpo"]
    assert plan.count("--nproc-per-node 8") == 5 and "3,553 in train" in plan and "ESTIMATE" in plan
    assert "15.2 GB" in plan and "json_2.1.2_tw-pddl.zip" in plan
    assert row_of(plan, "H100")[:3] == [60, 33, 153] and len(row_of(plan, "L4")) == 3
    lacking = plan.partition("NOT MADE")[2]
    assert "needs 8 GPUs" in lacking and "no ALFWorld games" in lacking
    assert not list(tmp_path.iterdir())
    assert re.search(r"```text\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S)[1] in plan


@pytest.mark.parametrize("name", RECIPES)
def test_each_recipe_has_a_plan(plan_of, name):
    plan = plan_of(name)
    assert "Tasks: " in plan and RECIPES[name].model in plan.partition("Downloads")[2]
    assert ("x H100" in plan) == isinstance(RECIPES[name], SkillForge)


def test_the_plans_commands_are_those_that_run(plan_of, monkeypatch, capsys):
    line = "alfworld --gpus 2 --steps 3 --teacher http://me:hunter2@127.0.0.1:1/v1"
    plan = plan_of(line)
    planned = runner.Runner(line.split(), ROOT, run.load, envs)
    monkeypatch.setattr(runner, "execute", lambda command: "")
    for stage in planned.plan.stages:
        planned.run_stage(stage, "runs/alfworld")
    assert re.findall(r"^   (.*)", plan, re.M) == re.findall(r"^\$ (.*)", capsys.readouterr().out, re.M)
    assert "hunter2" not in plan


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--stepz 3", "did you mean --steps"),
        ("--steps 0", "--steps is 0"),
        ("--expert-episodes 0", "--expert-episodes is 0"),
        ("--group-size 1", "--group-size 2 or more"),
        ("--load-in-4bit", "add --lora-rank"),
        ("--adam-8bit", "does not work on 8 ranks"),
        ("--env-options colour=red", "no option 'colour'"),
        ("--env-options warm_up=none", "the option warm_up"),
        ("--data nowhere", "no ALFWorld games"),
        ("--skills nowhere.json", "nowhere.json"),
    ],
)
@pytest.mark.parametrize("name", ["alfworld", "alfworld-paper"])
def test_a_bad_flag_is_refused_there_too(plan_of, name, flags, words):
    with pytest.raises(SystemExit, match=f"^error: .*{words}"):
        plan_of(f"{name} {flags}")


def test_what_a_plan_only_lists_stops_a_run(plan_of, tiny, tmp_path, monkeypatch):
    recipe_data.write_alfworld(tmp_path / "games")
    monkeypatch.setattr("skillforge.learner.free_bytes", lambda folder: 0)
    for flags, words in [("--model no/such", "cannot load the model"), (f"--model {tiny}", "GB of disk")]:
        assert words in plan_of(f"alfworld --gpus 1 {flags}").partition("NOT MADE")[2]
        for action in ("", "--verify"):
            with pytest.raises(SystemExit, match=words):
                run.main(f"alfworld --gpus 1 {flags} {action}".split())


def test_the_estimate_follows_the_flags(plan_of):
    *memory, disk, hours = row_of(plan_of("alfworld"), "H100")
    assert row_of(plan_of("alfworld --steps 400"), "H100")[-1] == pytest.approx(2 * hours, rel=0.1)
    assert row_of(plan_of("alfworld --repeats 200"), "H100")[-1] > 1.5 * hours
    fewer = row_of(plan_of("alfworld --gpus 4"), "H100")
    assert fewer[0] > memory[0] and fewer[-1] > hours
    assert row_of(plan_of("alfworld --lora-rank 32"), "H100")[2] < disk / 10
    assert len(row_of(plan_of("alfworld --gpus 1"), "H100")) == 3
    assert row_of(plan_of(f"alfworld --teacher {catalogue.LARGER_MODEL}"), "H100")[0] == memory[0] + 3


@pytest.mark.parametrize(
    ("name", "gpu"), [("alfworld-hour", "L4"), ("alfworld-hour", "RTX 4090"), ("alfworld-t4", "T4")]
)
def test_the_small_recipes_are_estimated_to_fit_their_gpu_and_an_hour(plan_of, name, gpu):
    _, _, _, hours = row_of(plan_of(name), gpu)
    assert hours < 1


def test_the_shapes_give_the_published_numbers_of_weights():
    assert [round(costs.weights_of(name) / 1e9, 2) for name in SHAPES] == [0.13, 0.36, 1.71, 1.54, 3.09, 7.62]


def test_a_stand_in_for_the_train_split_is_warned_of_by_a_plan_and_a_run(plan_of, tiny, tmp_path, monkeypatch, capsys):
    recipe_data.write_alfworld(tmp_path / "games")
    line = f"alfworld --gpus 1 --model {tiny}"
    assert "4 games of train stand in" in plan_of(line)
    with monkeypatch.context() as patch:
        patch.setitem(catalogue.OFFICIAL_SPLITS["alfworld"], "train", 4)
        plan = plan_of(line)
        assert "WARNING" not in plan and "4 in train" in plan and "pass their checks" in plan
    shutil.rmtree(tmp_path / "games/json_2.1.1/train")
    run.main([*line.split(), "--verify"])  # a run prints what this does
    assert "TRAIN SPLIT IS MISSING. 4 games of valid_train" in capsys.readouterr().out


@needs_samples
def test_the_real_samples_are_counted(plan_of, tmp_path):
    with tarfile.open(SAMPLES / "alfworld/games_rebuilt_move_syntax.tar.xz") as archive:
        archive.extractall(tmp_path / "games", filter="data")
    plan = plan_of("alfworld")
    assert "200 in valid_train, 140 in valid_seen, 134 in valid_unseen" in plan
    assert "MISSING. 200 games of valid_train stand in for its 3,553" in plan


# --- The paper's recipe ---


@pytest.fixture
def served_bank(tmp_path, monkeypatch):
    """The file that a local server hands out in place of SkillRL's."""
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.setattr(catalogue, "SKILLRL_URL", f"http://127.0.0.1:{server.server_port}/bank.json")
    monkeypatch.setattr(runner, "fetch_model", lambda *model: None)
    monkeypatch.setattr(runner.Runner, "fetch_data", lambda self: None)
    yield tmp_path / "bank.json"
    server.shutdown()
    server.server_close()


def test_the_papers_plan_needs_neither_its_teacher_nor_its_skills(plan_of):
    plan = plan_of("alfworld-paper")
    assert plan.count("--split valid_unseen --repeats 5") == 2 and catalogue.SKILLRL_URL in plan
    assert plan.count(f"--skills {skillrl_bank()}") == 1
    lacking = plan.partition("NOT MADE")[2]
    assert "needs a --teacher" in lacking and "setup alfworld-paper" in lacking


def test_setup_takes_only_the_pinned_bank_and_only_once(served_bank, monkeypatch):
    skill = {"skill_id": "gen_1", "title": "Look", "principle": "Look first."}
    served_bank.write_text(json.dumps({"general_skills": [skill], "common_mistakes": [{"description": "Haste"}]}))
    with pytest.raises(SystemExit, match=r"could not download .*SHA256"):
        run.main(["setup", "alfworld-paper"])
    run.main(["setup", "alfworld-paper", "--skills", "mine.json"])
    assert not skillrl_bank().exists()

    monkeypatch.setattr(catalogue, "SKILLRL_SHA256", hashlib.sha256(served_bank.read_bytes()).hexdigest())
    run.main(["setup", "alfworld-paper"])
    served_bank.unlink()
    skillrl_bank().write_text("spoilt")
    run.main(["setup", "alfworld-paper"])
    assert [skill.id for skill in Library.load(skillrl_bank()).live()] == ["gen_1"]


@needs_samples
def test_the_real_bank_has_the_papers_44_skills(served_bank, plan_of, tiny, api, tmp_path):
    shutil.copy(SAMPLES / "skill_banks/skillrl_alfworld.json", served_bank)
    run.main(["setup", "alfworld-paper"])
    assert len(Library.load(skillrl_bank()).live()) == 44
    recipe_data.write_alfworld(tmp_path / "games")
    assert "pass their checks" in plan_of(f"alfworld-paper --gpus 1 --model {tiny} --teacher {api.url}")
    assert api.requests
