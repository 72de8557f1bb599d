"""The commands that a recipe starts: where each flag goes, and how a command is started and stopped."""

import copy
import functools
import os
import re
import shlex
import signal
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
import tyro
from helpers import ROOT

import envs
import evaluate
import run
from skillforge import Library, files, machine, saved
from skillforge.masking import without_secrets
from skillforge.recipes import runner
from skillforge.recipes.catalogue import LARGER_MODEL, MIDDLE_MODEL, RECIPES, SMALL_MODEL
from skillforge.recipes.plans import ONLY_FOR, flag_names

TESTS = {"test-warm-up", "test-sft", "test-grpo"}
SESA_TESTS = {"test-sesa-on", "test-sesa-off", "test-ssp", "test-warm-start"}
ALL = {"warm-up", "pre-retire", "sft", "grpo", *TESTS}


@pytest.fixture
def commands_of(monkeypatch, tmp_path):
    """From a command line to the commands that it would start, on a machine with 8 GPUs.

    The flags of each dry run are kept in `checked`, and the models that it would fetch in `fetched`.
    """
    commands = []
    load = run.load

    def record(command, capture=False):
        if command[1] == str(ROOT / "run.py"):
            run.main(command[2:])
        else:
            commands.append(command)
        return ""

    def start(line):
        for kept in (commands, start.checked, start.fetched):
            kept.clear()
        run.main(shlex.split(line))
        return list(commands)

    start.checked, start.fetched = [], []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("ALFWORLD_DATA", str(tmp_path / "no-games"))
    monkeypatch.setattr(run, "load", lambda script: (load(script)[0], start.checked.append))
    monkeypatch.setattr(machine, "gpus", lambda: list("01234567"))
    monkeypatch.setattr(runner, "execute", record)
    monkeypatch.setattr(runner, "fetch_model", lambda *model: start.fetched.append(model))
    monkeypatch.setattr(runner, "summarise", lambda out, rows: None)
    monkeypatch.setattr(runner, "latest_library", lambda folder: Library())
    return start


@functools.cache
def parsed(script, *args):
    return tyro.cli(run.load(script)[0], args=args)


def parse(command):
    """As its script would. None for a command that is no stage."""
    for script in run.SCRIPTS:
        name, *subcommand = script.split()
        if str(ROOT / name) in command:
            first_flag = command.index(str(ROOT / name)) + 1 + len(subcommand)
            return copy.deepcopy(parsed(script, *command[first_flag:]))
    return None


def stages_in(commands):
    return {flags.out.name: flags for flags in map(parse, commands) if flags}


@pytest.mark.parametrize(
    ("line", "name", "value", "folders"),
    [
        ("--max_turns=7", "max_turns", 7, ALL),
        ("--seed -1", "seed", -1, ALL),
        ("alfworld --no-think", "think", False, ALL - {"warm-up", "test-warm-up"}),
        ("--env-options a=1 b=2", "env_options", ("a=1", "b=2"), ALL),
        ("--no-pack", "pack", False, {"warm-up", "sft", "grpo"}),
        ("--lr 0.5", "lr", 0.5, {"grpo"}),
        ("--temperature 0.5", "temperature", 0.5, {"grpo"}),
        ("--stable-above 0.5", "stable_above", 0.5, {"grpo"}),
        ("--epochs 7", "epochs", 7, {"sft"}),
        ("--episodes 7", "episodes", 7, {"pre-retire"}),
        ("--limit 7", "limit", 7, TESTS),
        ("--expert-episodes 7", "expert_episodes", 7, {"warm-up"}),
        ("alfworld --expert-episodes 7", "expert_episodes", 7, {"warm-up"}),
        ("--skills mine", "skills", Path("mine"), {"warm-up"}),
        ("alfworld --skills mine", "skills", Path("mine"), {"pre-retire"}),
        ("selfplay --skills mine", "skills", Path("mine"), {"warm-up", "sesa"}),
        ("selfplay --top-k 7", "top_k", 7, {"warm-up", "sesa", "ssp", "test-sesa-on"}),
        ("curator --expert-episodes 7", "expert_episodes", 7, {"executor", "warm-up"}),
        ("curator --judge mine", "judge", "mine", {"curator"}),
        ("selfplay --judge mine", "judge", "mine", {"sesa", "ssp", *SESA_TESTS}),
        ("curator --curator mine", "curator", "mine", {"test-chat-model"}),
        ("curator --executor mine", "executor", "mine", {"curator"}),
        ("curator-sql --executor mine", "executor", "mine", {"warm-up", "curator"}),
        ("--ablate --variants forge 'own=--kl 0'", "variants", ("forge", "own=--kl 0"), {"ablation"}),
        ("search-cpu --ablate --limit 7", "test_flags", "--temperature 0 --limit 50 --limit 7", {"ablation"}),
        ("alfworld --check --lora-rank 7", "lora_rank", 7, {"check"}),
    ],
)
def test_a_flag_reaches_its_stages_and_no_others(commands_of, line, name, value, folders):
    stages = stages_in(commands_of(line))
    assert {folder for folder, flags in stages.items() if getattr(flags, name, None) == value} == folders


def test_a_new_flag_of_a_script_needs_no_other_edit(commands_of, monkeypatch):
    @dataclass(kw_only=True)
    class Louder(evaluate.Evaluate):
        be_loud: bool = False

    monkeypatch.setattr(evaluate, "Evaluate", Louder)
    stages = stages_in(commands_of("--be-loud"))
    assert {folder for folder, flags in stages.items() if getattr(flags, "be_loud", False)} == TESTS


def test_the_exceptions_are_flags_that_exist():
    names = set()
    for script in run.SCRIPTS:
        names |= flag_names(run.load(script)[0])
    assert set(ONLY_FOR) <= names


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("curator --fitness lift", "no stage of curator takes --fitness"),
        ("selfplay --no-steps", "no stage of selfplay takes --no-steps"),
        ("setup --nonsense", "no stage of smithy takes --nonsense"),
        ("--judge mine", "no stage of smithy takes --judge"),
        ("smithy 3", "'3' is not a flag"),
        ("--seed=1 curator", "'curator' is not a flag"),
        ("--out", "--out needs a value"),
        ("--gpus many", "--gpus is many"),
        ("curator --ablate", "curator is not one"),
        ("--ablate --check", "drop one"),
        ("test", "in a checkout"),
        ("alfworld-paper", "needs a --teacher"),
        ("alfworld-paper --teacher a/b", "run.sh setup alfworld-paper"),
    ],
)
def test_a_wrong_command_line_is_refused_before_any_command(commands_of, capsys, line, words):
    with pytest.raises(SystemExit, match=f"^error: .*{words}"):
        commands_of(line)
    assert not (commands_of.checked or commands_of.fetched or capsys.readouterr().out)


def test_a_flag_for_a_stage_that_the_recipe_lacks_is_ignored_aloud(commands_of, capsys):
    assert commands_of("curator --epochs 2") == commands_of("curator")
    assert capsys.readouterr().err == "warning: no stage of this run uses --epochs 2\n"


@pytest.mark.parametrize(
    ("line", "note"),
    [
        *((name, "the policy is its own teacher") for name in ("alfworld", "webshop", "search", "reasoning")),
        ("alfworld-lora --ablate", "the policy is its own teacher"),
        ("selfplay-search", "the solver distils its own cards"),
        *((line, None) for line in ("alfworld --teacher a/b", "smithy", "selfplay", "curator-webshop")),
    ],
)
def test_a_recipe_without_the_papers_teacher_says_so_first(commands_of, capsys, line, note):
    commands_of(line)
    printed = capsys.readouterr().out
    assert printed.startswith(f"note: {note}") if note else "note:" not in printed


@pytest.mark.parametrize(
    ("recipe", "folder", "flag", "before", "now"),
    [
        ("smithy", "grpo", "promotion", "uses", "contest"),
        ("selfplay", "sesa", "promotion", "uses", "contest"),
        *((f"curator-{env}", "curator", "outcome", "true", "judged") for env in ("alfworld", "webshop", "reasoning")),
    ],
)
def test_a_run_from_before_its_recipe_had_a_flag_goes_on_without_it(commands_of, recipe, folder, flag, before, now):
    """Its first resume writes the script's default into config.json, and the second must still go on."""
    assert getattr(stages_in(commands_of(recipe))[folder], flag) == now
    for stored, expected in ({}, before), ({flag: before}, before), ({flag: now}, now):
        files.write_json(Path("out", folder, "config.json"), {"flags": {"seed": 0} | stored})
        assert getattr(stages_in(commands_of(f"{recipe} --out out --resume"))[folder], flag) == expected


def test_a_stage_that_has_begun_keeps_its_values_and_the_others_follow_the_recipe(commands_of):
    """A warm-up from when the recipe had other sizes, and train_sft.py no --frozen-share."""
    began = {"expert_episodes": 2000, "epochs": 1, "lr": 2e-4, "think": True, "top_k": 3, "gone_since": 1}
    files.write_json(Path("out/warm-up/config.json"), {"flags": began})
    stages = stages_in(commands_of("--out out --resume"))
    warm_up = stages["warm-up"]
    assert (warm_up.expert_episodes, warm_up.lr, warm_up.frozen_share) == (2000, 2e-4, 0)
    assert (stages["grpo"].steps, stages["grpo"].lr, stages["grpo"].frozen_share) == (24, 2e-5, 0.67)
    assert {(flags.think, flags.top_k) for flags in stages.values()} == {(True, 3)}  # the prompts are one model's
    assert stages_in(commands_of("--out out --resume --expert-episodes 9"))["warm-up"].expert_episodes == 9


def test_a_first_stages_own_value_of_a_shared_flag_does_not_spread(commands_of):
    files.write_json(Path("out/warm-up/config.json"), {"flags": {"max_turns": 30}})
    stages = stages_in(commands_of("alfworld-forge --out out --resume"))
    assert (stages["warm-up"].max_turns, stages["grpo"].max_turns) == (30, 12)


def test_an_ablation_that_has_begun_keeps_its_test_flags(commands_of):
    files.write_json(Path("out/ablation/config.json"), {"flags": {"test_flags": "--limit 7"}})
    for users, expected in ("", "--limit 7"), ("--limit 7", "--limit 7"), ("--limit 8", "--limit 7 --limit 8"):
        assert stages_in(commands_of(f"--ablate --out out --resume {users}"))["ablation"].test_flags == expected


SECRETS = """--teacher http://me:hunter2@127.0.0.1:1/v1 --env-options password=hunter2
    --api-options '{"api_key": "hunter2"}'"""


@pytest.mark.parametrize("line", ["", "--ablate --variants 'own=--env-options token=hunter2 --kl 0'"])
def test_a_secret_reaches_the_stages_and_is_not_echoed(commands_of, capsys, line):
    stages = stages_in(commands_of(f"{line} {SECRETS} --executor http://me:hunter2@127.0.0.1:1"))
    assert {flags.env_options for flags in stages.values()} == {("password=hunter2",)}
    printed = "".join(capsys.readouterr())
    assert "password=" in printed and "no stage of this run uses" in printed and "hunter2" not in printed


def test_a_secret_that_was_not_stored_is_asked_for_again(commands_of):
    url = "http://me:hunter2@127.0.0.1:1/v1"
    files.write_json(Path("out/grpo/config.json"), {"flags": without_secrets({"teacher": url})})
    with pytest.raises(SystemExit, match=r"secret in --teacher.* give it again"):
        commands_of("--out out --resume")
    commands = commands_of(f"--out out --resume --teacher {url}")
    assert stages_in(commands)["grpo"].teacher == url and "hidden" not in str(commands)


def test_verify_checks_every_script_and_starts_no_stage(commands_of):
    assert commands_of("alfworld --verify --skills mine") == []
    checked = commands_of.checked
    assert [type(flags).__name__ for flags in checked] == ["Evaluate", "PreRetire", "TrainSft", "TrainGrpo"]
    assert {(flags.dry_run, flags.model, flags.skills) for flags in checked} == {
        (True, RECIPES["alfworld"].model, Path("mine"))
    }


def test_stages_on_several_gpus_are_started_and_echoed_with_torchrun(commands_of, capsys):
    *_, sft, ablation, _ = commands_of("alfworld --gpus 4 --ablate --out 'a b'")
    assert sft[1:5] == ["-m", "torch.distributed.run", "--nproc-per-node", "4"]
    assert ablation[1] == str(ROOT / "ablate.py") and parse(ablation).gpus == 4
    echoed = [shlex.split(line) for line in re.findall(r"^\$ (.*)", capsys.readouterr().out, re.M)]
    assert echoed[-2:] == [sft, ablation]


def test_in_an_activated_checkout_a_command_is_echoed_as_the_manual_writes_it(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(runner.shutil, "which", {"python": sys.executable}.get)
    assert runner.Runner([], ROOT, run.load, envs).command("forge.py show", "x") == ["python", "forge.py", "show", "x"]


def test_a_new_recipe_is_one_record(commands_of, monkeypatch):
    mine = replace(RECIPES["alfworld-cpu"], grpo="--teacher large", other_models=("own",))
    monkeypatch.setitem(RECIPES, "mine", mine)
    assert stages_in(commands_of("mine"))["grpo"].teacher == "large"
    download, play = commands_of("setup mine --data games")
    assert fetched(commands_of) == [[mine.model, "large", "own"], []]
    assert download[2:] == ["download", "alfworld", "--data", "games"]
    assert play[2:] == ["play", "--env", "alfworld", "--data", "games"]


def fetched(commands_of):
    """The chat models and the embedders."""
    models = commands_of.fetched
    return [[name for loader, name in models if loader == kind] for kind in ("AutoModelForCausalLM", "AutoModel")]


@pytest.mark.parametrize(
    ("line", "models", "embedders"),
    [
        ("smithy", [SMALL_MODEL, MIDDLE_MODEL], []),
        ("alfworld-forge", [SMALL_MODEL, LARGER_MODEL], []),
        ("selfplay-search", ["Qwen/Qwen3-4B"], ["intfloat/e5-base-v2"]),
        ("selfplay-search --embedder None --teacher policy", ["Qwen/Qwen3-4B"], []),
        ("curator-reasoning", ["Qwen/Qwen3-8B"], ["sentence-transformers/all-MiniLM-L6-v2"]),
        ("curator-reasoning --groups type", ["Qwen/Qwen3-8B"], []),
        ("selfplay --model a/b", ["a/b", SMALL_MODEL], []),  # which is still the teacher
        ("smithy --teacher http://127.0.0.1:1/v1 --embedder=a/e", [SMALL_MODEL], ["a/e"]),
        ("curator --executor a/x --judge a/j --curator a/c", [SMALL_MODEL, "a/x", "a/j", "a/c"], []),
        ("search-cpu --ablate --variants forge 'own=--embedder a/e --teacher a/t'", [SMALL_MODEL, "a/t"], ["a/e"]),
    ],
)
def test_setup_fetches_each_model_that_a_stage_loads_once(commands_of, line, models, embedders):
    commands_of(f"setup {line}")
    assert fetched(commands_of) == [models, embedders]


def test_setup_fetches_the_base_and_the_embedder_of_a_trained_adapter(commands_of, tmp_path):
    files.write_json(tmp_path / "mine/adapter_config.json", {"base_model_name_or_path": "a/base"})
    files.write_json(tmp_path / "mine" / saved.NOTE, {"format": saved.FORMAT, "form": {"embedder": "a/e"}})
    commands_of("setup alfworld --model mine")
    assert fetched(commands_of) == [["a/base"], ["a/e"]]


def test_a_model_that_cannot_be_fetched_is_named():
    with pytest.raises(SystemExit, match=r"^error: cannot fetch the model no/such"):
        run.main(["setup", "--model", "no/such"])  # the tests are offline


def test_the_runner_loads_neither_torch_nor_another_methods_script(tmp_path):
    program = """
import sys, run
from skillforge import Library
from skillforge.recipes import runner
runner.execute = runner.summarise = lambda *arguments, **options: ""
runner.latest_library = lambda folder: Library()
run.main(["--steps", "1", "--executor", "unused", "--out", sys.argv[1]])
print(*sys.modules)
"""
    modules = set(subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=ROOT, text=True).split())
    assert "train_grpo" in modules
    assert not modules & {"torch", "train_curator", "train_selfplay", "ablate"}


def test_a_command_that_fails_or_is_killed_ends_the_recipe_with_its_status():
    for program, status in [("raise SystemExit(3)", 3), ("import signal; signal.raise_signal(9)", 137)]:
        with pytest.raises(SystemExit, match=f"^{status}$"):
            runner.execute([sys.executable, "-c", program])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_is_given_time_to_save(tmp_path, number):
    program = f"""
import os, pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
os.kill({os.getpid()}, {int(number)})
signal.sigwait([signal.SIGTERM])
time.sleep(0.1)
pathlib.Path({str(tmp_path)!r}, "saved").touch()
"""
    with pytest.raises(SystemExit, match=r"^143$"):
        runner.execute([sys.executable, "-c", program])
    assert (tmp_path / "saved").exists()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="only Linux has a device that is always full")
def test_a_closed_pipe_and_a_full_disk_end_the_runner_without_a_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed, open("/dev/full", "w") as full:
        for output, status, said in (closed, 141, ""), (full, 1, "error: the disk is full"):
            line = [sys.executable, ROOT / "run.py", "--help"]
            result = subprocess.run(line, stdout=output, stderr=subprocess.PIPE, text=True)
            assert result.returncode == status and result.stderr.startswith(said)
            assert result.stderr.count("\n") == bool(said)


def test_a_command_on_a_cpu_keeps_freed_memory(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    monkeypatch.setattr(machine, "gpus", list)
    program = "import os; print(os.environ['GLIBC_TUNABLES'])"
    assert "glibc.malloc." in runner.execute([sys.executable, "-c", program], capture=True)


@pytest.mark.parametrize(("flags", "is_timed"), [([], True), (["--seed", "3"], True), (["--steps", "3"], False)])
def test_the_time_left_follows_this_machines_pace_and_only_for_the_measured_work(monkeypatch, flags, is_timed):
    planned = runner.Runner(flags, ROOT, run.load, envs)
    request, stages = planned.request, planned.plan.stages
    assert list(request.recipe.minutes) == [stage.folder for stage in stages]
    request.recipe = replace(request.recipe, minutes=dict.fromkeys(request.recipe.minutes, 2.0))
    monkeypatch.setattr(runner.time, "monotonic", iter([0, 120]).__next__)  # two stages, at twice the pace
    made = runner.Forecast(request, stages)
    assert "4. grpo" in made.opening() and ("about 14 min" in made.opening()) == is_timed
    assert made.heading(stages[2]) == "Stage 3 of 7: sft" + ". About 5 min left in all." * is_timed
