"""Every recipe in the catalogue, from its first stage to its table, with a tiny model.

The stages run inside this process, because starting Python and loading torch would take most of the time.
"""

import functools
import io
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import recipe_data
from helpers import ROOT, as_args, rows_of
from in_process import commands_run_here, run_script  # noqa: F401
from test_installed import git_url, install

import run
import train_sft
from skillforge import files
from skillforge.recipes.catalogue import RECIPES, Sesa, SkillForge, SkillOS
from skillforge.recipes.plans import read_flags, value_of

FORM = {"history": "all", "think": False, "show_actions": False, "max_reply_tokens": 32, "precision": "fp32"}
SIZES = {"gpus": 1, "seed": 3, "steps": 1, "tasks_per_step": 2, "group_size": 2, "limit": 2, "lr": 7e-6}

pytestmark = pytest.mark.usefixtures("commands_run_here", "drawn")


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def data_of(tmp_path_factory):
    @functools.cache
    def write(env):
        folder = tmp_path_factory.mktemp(env)
        recipe_data.WRITERS[env](folder)
        return folder

    return write


@pytest.fixture(scope="module")
def winner_of(shallow, data_of, tmp_path_factory):
    """A model that has the benchmark's one solution by heart: the cold start needs wins to learn from."""

    @functools.cache
    def train(env):
        folder = tmp_path_factory.mktemp("winner")
        taught = env
        if env == "reasoning":
            taught = folder / "solved.py"
            taught.write_text(recipe_data.SOLVED_REASONING)
        lessons = {"expert_episodes": 4, "epochs": 20, "episodes_per_step": 1, "lr": 1e-2, "top_k": 0}
        out = folder / "model"
        train_sft.main(
            train_sft.TrainSft(env=str(taught), data=data_of(env), model=shallow, out=out, **lessons, **FORM)
        )
        return out

    return train


def recipes_of(method):
    return [name for name, recipe in RECIPES.items() if isinstance(recipe, method)]


def env_of(name):
    return value_of(read_flags(RECIPES[name].shared), "env")


def flags_of(out, folder):
    return files.read_json(out / folder / "config.json")["flags"]


def stages_with(out, name, value):
    folders = {path.parent.name for path in out.glob("*/config.json")}
    return {folder for folder in folders if flags_of(out, folder).get(name) == value}


def run_recipe(name, out, capsys, **flags):
    """Returns the stages' folders, in the order of their echoed commands."""
    capsys.readouterr()
    run.main([name, *as_args(out=out, **FORM | SIZES | flags)])
    printed = capsys.readouterr().out
    folders = [Path(shlex.split(line)[-1]).name for line in re.findall(r"^\$ .*", printed, re.M)]
    assert stages_with(out, "seed", 3) == set(folders)
    assert "Finished in" in printed
    return folders


def sizes_in_table(out):
    assert (out / "report.html").exists()
    return {name: row["n"] for name, row in files.read_json(out / "summary.json").items()}


def test_each_recipe_is_of_a_method_that_is_tested_here():
    assert {*recipes_of(SkillForge), *recipes_of(SkillOS), *recipes_of(Sesa)} == set(RECIPES)


def test_a_recipe_without_a_cold_start_trains_the_model_as_it_is(shallow, data_of, api, tmp_path, capsys):
    api.answer = lambda messages: "SELECT crop FROM mill"
    flags = {"model": shallow, "data": data_of("sql"), "teacher": api.url, "steps": 3}
    assert run_recipe("sql-cpu", tmp_path, capsys, **flags) == ["grpo", "test-untrained", "test-grpo"]
    assert sizes_in_table(tmp_path) == {"untrained": 2, "grpo": 2}
    assert stages_with(tmp_path, "model", str(shallow)) == {"grpo", "test-untrained"}
    (skill,) = files.read_json(tmp_path / "grpo/final/skills.json")["skills"]
    assert skill["principle"] == "SELECT crop FROM mill" and skill["contest"]["groups"] > 0


@pytest.mark.parametrize("name", [name for name in recipes_of(SkillForge) if RECIPES[name].cold_start])
def test_a_skillforge_recipe(name, data_of, winner_of, request, tmp_path, capsys):
    env = env_of(name)
    flags = {"top_k": 0, "max_turns": 5, "epochs": 1, "repeats": 1, "valid_limit": 2, "teacher": "policy"}
    if env == "smithy":
        flags |= {"model": request.getfixturevalue("warm"), "episodes": 96}
    else:
        flags |= {"model": winner_of(env), "data": data_of(env), "episodes": 6}
    if RECIPES[name].as_published:
        flags["skills"] = ROOT / "skillforge/tasks/alfworld/skills.json"
    rows = ["sft", "grpo"]
    training = ["pre-retire", "sft", "grpo"]
    if RECIPES[name].warm_up:
        flags["expert_episodes"] = 40 if env == "smithy" else 2  # without skills, the smithy's expert guesses
        if "warm_up=advice" in RECIPES[name].warm_up:  # its expert is not meant to be quick
            flags |= {"expert_episodes": 8, "max_turns": 12}
        rows.insert(0, "warm-up")
        training.insert(0, "warm-up")

    folders = run_recipe(name, tmp_path, capsys, **flags)

    assert folders == [*training, *(f"test-{row}" for row in rows)]
    assert sizes_in_table(tmp_path) == dict.fromkeys(rows, 2)
    assert stages_with(tmp_path, "env", env) == set(folders)
    assert stages_with(tmp_path, "lr", SIZES["lr"]) == {"grpo"}
    assert stages_with(tmp_path, "model", str(tmp_path / "sft")) == {"grpo", "test-sft"}
    assert len(rows_of(tmp_path / "pre-retire" / "episodes.jsonl")) == flags["episodes"]
    assert len(rows_of(tmp_path / "grpo" / "metrics.jsonl")) == 1


def test_the_notebooks_cells(data_of, winner_of, tmp_path, monkeypatch, capsys):
    """As IPython would run them, but that the commands run in this process, and pip installs into a new environment."""
    git_url(tmp_path / "checkout")
    subprocess.run(["git", "archive", "-o", tmp_path / "skillforge.zip", "HEAD"], cwd=tmp_path / "checkout", check=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.setattr(sys, "stdin", io.StringIO())
    tiny = {"model": winner_of("alfworld"), "data": data_of("alfworld"), "teacher": "policy", "top_k": 0}
    tiny |= {"expert_episodes": 8, "episodes": 6, "max_reply_tokens": 32, "device": "cpu"}
    variables = {}
    for cell in files.read_json(ROOT / "examples/t4.ipynb")["cells"]:
        source = "".join(cell["source"]) if cell["cell_type"] == "code" else ""
        if source.startswith("%pip install"):
            programs = install(tmp_path / source.split()[-1], tmp_path / "env")
        elif source.startswith("!"):
            for line in source.format(**variables).splitlines():
                program, script, *arguments = shlex.split(line.removeprefix("!"))
                assert (programs / program).exists()
                run_script([str(ROOT / f"{script}.py"), *arguments])
        else:
            exec(source, variables)
        if cell["metadata"].get("tags") == ["parameters"]:
            variables["FLAGS"] = shlex.join(as_args(**SIZES | tiny))

    out = tmp_path / variables["OUT"]
    assert sizes_in_table(out) == {"warm-up": 2, "sft": 2, "grpo": 2}
    assert len(stages_with(out, "precision", "fp32") & stages_with(out, "sampler", "transformers")) == 7
    assert list(variables["plt"].gca().lines[0].get_xdata()) == [1]
    assert "1 x T4" in capsys.readouterr().out
    variables["plt"].close()


@pytest.mark.parametrize("name", recipes_of(SkillOS))
def test_a_skillos_recipe(name, shallow, data_of, api, tmp_path, capsys, monkeypatch):
    env = env_of(name)
    api.answer = lambda messages: "SELECT crop FROM mill" if env == "sql" else "no"
    flags = {"model": shallow, "judge": api.url, "stream_length": 2, "curator_tokens": 4, "orders": 1}
    flags |= {"max_turns": 3 if env == "smithy" else 1, "max_reply_tokens": 4}
    flags |= {"outcome": "true", "groups": "type"}  # tags would need an embedding model from the hub
    rows = ["no-memory", "wins", "reasoningbank", "memp", "untrained", "curator"]
    training = ["curator"]
    if env != "smithy":
        flags["data"] = data_of(env)
    if RECIPES[name].warm_up:
        flags |= {"expert_episodes": 8, "curator": api.url}
        rows[-1:-1] = ["chat-model", "warm-up"]
        training = ["executor", "warm-up", "curator"]
    if RECIPES[name].executor_model:
        monkeypatch.setitem(RECIPES, name, replace(RECIPES[name], executor_model=str(shallow), rival_model=""))
        flags["expert"] = api.url

    folders = run_recipe(name, tmp_path, capsys, **flags)

    tests = [f"test-{row}" for row in rows]
    assert folders == [*training, *tests]
    assert sizes_in_table(tmp_path) == dict.fromkeys(rows, 2)
    assert set(files.read_json(tmp_path / "summary.json")["curator"]["against"]) == set(rows[:-1])
    assert stages_with(tmp_path, "judge", api.url) == {"curator"}
    assert stages_with(tmp_path, "curator_tokens", 4) == {"curator", *tests}
    assert stages_with(tmp_path, "curator", str(tmp_path / "curator")) == {"test-curator"}
    assert {flags_of(tmp_path, test)["model"] for test in tests} == {flags_of(tmp_path, "curator")["executor"]}
    assert len(rows_of(tmp_path / "curator" / "metrics.jsonl")) == 1


@pytest.mark.parametrize("name", recipes_of(Sesa))
def test_a_sesa_recipe(name, shallow, data_of, tmp_path, capsys):
    flags = {"model": shallow, "teacher": "policy", "top_k": 1, "max_turns": 3, "questions_per_target": 2}
    flags["max_reply_tokens"] = 4
    training = ["sesa", "ssp"]
    if RECIPES[name].warm_up:
        flags["expert_episodes"] = 6
        training.insert(0, "warm-up")
    else:
        flags |= {"data": data_of("search"), "embedder": None}  # it would come from the hub

    folders = run_recipe(name, tmp_path, capsys, **flags)

    without_cards = ["test-sesa-off", "test-ssp", "test-warm-start"]
    assert folders == [*training, "test-sesa-on", *without_cards]
    assert sizes_in_table(tmp_path) == dict.fromkeys(["warm-start", "ssp", "sesa-off", "sesa-on"], 2)
    assert set(files.read_json(tmp_path / "summary.json")["sesa-on"]["against"]) == {"warm-start", "ssp", "sesa-off"}
    assert stages_with(tmp_path, "top_k", 0) == set(without_cards)
    assert stages_with(tmp_path, "ssp", True) == {"ssp"}
    assert stages_with(tmp_path, "data", flags_of(tmp_path, "sesa")["data"]) == set(folders) - {"warm-up"}
    assert len(rows_of(tmp_path / "sesa" / "metrics.jsonl")) == 1


def test_selfplay_on_documents_without_questions_trains_and_does_not_evaluate(shallow, data_of, tmp_path, capsys):
    documents = tmp_path / "documents"
    documents.mkdir()
    (documents / "corpus.jsonl").write_text((data_of("search") / "corpus.jsonl").read_text())
    out = tmp_path / "out"

    folders = run_recipe("selfplay", out, capsys, model=shallow, data=documents, teacher="policy", expert_episodes=6)

    assert folders == ["warm-up", "sesa"]
    assert flags_of(out, "sesa")["data"] == str(documents)
    assert flags_of(out, "warm-up")["data"] == str(out / ".almanac-warm-up")
    assert (out / "report.html").exists() and not (out / "summary.json").exists()


def test_an_ablation(data_of, winner_of, tmp_path, capsys):
    flags = {"model": winner_of("search"), "data": data_of("search"), "teacher": "policy", "top_k": 0}
    flags |= {"expert_episodes": 2, "episodes": 6, "seeds": 5, "variants": "no-kl=--kl 0", "ablate": True}

    folders = run_recipe("search-cpu", tmp_path, capsys, **flags)

    assert folders == ["warm-up", "pre-retire", "sft", "ablation"]
    table = files.read_json(tmp_path / "ablation" / "summary.json")
    assert (table["no-kl"]["n"], table["no-kl"]["seeds"]) == (2, [5])
    trained = flags_of(tmp_path, "ablation/no-kl/seed-5/grpo")
    tested = flags_of(tmp_path, "ablation/no-kl/seed-5/test")
    assert (trained["model"], trained["kl"], trained["temperature"]) == (str(tmp_path / "sft"), 0, 1)
    assert (tested["limit"], tested["temperature"]) == (2, 0)
    assert (tmp_path / "ablation" / "report.html").exists()


def test_a_resumed_recipe_goes_on_with_the_flags_that_its_stages_began_with(warm, tmp_path, monkeypatch, capsys):
    """The recipe was edited in between, and a flag of the first run no longer exists."""
    flags = {"model": warm, "teacher": "policy", "top_k": 0, "expert_episodes": 40, "episodes": 96, "valid_limit": 1}
    earlier = replace(RECIPES["smithy"], sft="--epochs 2", grpo="--valid-every 10 --max-failures 2", evaluate="")
    with monkeypatch.context() as patch:
        patch.setitem(RECIPES, "smithy", earlier)
        run_recipe("smithy", tmp_path, capsys, **flags)
    config = files.read_json(tmp_path / "grpo/config.json")
    del config["flags"]["promotion"]
    config["flags"]["pool_contests"] = True
    files.write_json(tmp_path / "grpo/config.json", config)

    run_recipe("smithy", tmp_path, capsys, **flags, resume=True, steps=2)

    assert len(rows_of(tmp_path / "grpo/metrics.jsonl")) == 2
    grpo = flags_of(tmp_path, "grpo")
    assert (grpo["promotion"], grpo["valid_every"], grpo["max_failures"]) == ("uses", 10, 2)
