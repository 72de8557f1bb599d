"""The scripts as a user meets them."""

import itertools
import os
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from alfworld_games import write_games
from helpers import ROOT, SMALL, episode, form_of, grpo_flags, make_model, rows_of, run, weights_of

import envs
import evaluate
import forge
import train_grpo
import train_sft
from skillforge import files, saved, stats
from skillforge.config import launch
from skillforge.episodes import Episode, Task, UserError
from skillforge.runs import Run
from skillforge.skills import Library, Skill
from skillforge.stages import retirement_filter
from skillforge.summary import by_order
from skillforge.tasks.smithy import OPTIONS, Smithy, draw_rules, ordered

OWN_ENV = """
from skillforge import Benchmark, Step, Task

class Coin:
    def __init__(self, task):
        self.task = task
    def reset(self):
        return Step("Now quench the iron. " + self.task.goal)
    def step(self, action):
        if self.task.id == "test/crash":
            raise RuntimeError("the coin rolled away")
        return Step("Over. " + self.task.goal, done=True, success=self.task.type == "heads")

class Coins(Benchmark):
    max_turns = 3
    def tasks(self, split):
        goal = "Call it." if split == "train" else "Call it, MARKER."
        return [Task(f"{split}/{name}", goal, name) for name in ("heads", "tails", "crash")]
    def start(self, task):
        return Coin(task)
"""


def evaluated(out, *args):
    launch({evaluate.Evaluate: evaluate.main}, "", [*map(str, args), "--out", str(out)])
    return files.read_json(out / "results.json"), rows_of(out / "episodes.jsonl")


@pytest.fixture
def own_env(tmp_path):
    (tmp_path / "coins.py").write_text(OWN_ENV)
    return str(tmp_path / "coins.py")


def test_each_task_once_with_any_batch_size_and_number_of_ranks(warm, tmp_path):
    args = ["--model", warm, "--limit", 13, "--precision", "fp32"]
    results, rows = evaluated(tmp_path / "128", *args)
    assert results["n"] == len({row["task"]["id"] for row in rows}) == 13 and len(results["per_type"]) == 8
    assert all(evaluated(tmp_path / str(size), *args, "--batch-size", size)[1] == rows for size in (1, 5))
    run("evaluate.py", *args, "--out", tmp_path / "ranks", "--device", "cpu", ranks=2)
    assert rows_of(tmp_path / "ranks" / "episodes.jsonl") == rows


def test_an_api_model_on_your_own_environment(own_env, api, tmp_path, capsys):
    api.answer = lambda messages: "<think>Easy.</think><action>heads</action>"
    results, rows = evaluated(tmp_path / "out", "--env", own_env, "--model", api.url)
    assert (results["n"], results["success"], results["errors"], len(rows)) == (2, 0.5, 1, 3)
    assert results["interval"] == pytest.approx([0.0945, 0.9055], abs=1e-4)
    assert {name: row["success"] for name, row in results["per_type"].items()} == {"heads": 1, "tails": 0}
    assert "the coin rolled away" in capsys.readouterr().out and api.requests[-1]["model"] == "only"


def test_an_api_that_dies_is_no_score_of_zero(api, tmp_path):
    api.answer = lambda messages: "OK" if len(api.requests) <= 2 else 503
    args = ["--model", api.url, "--limit", 2, "--batch-size", 1, "--resume", "--max-turns"]
    with pytest.raises(SystemExit, match="stopped answering"):
        evaluated(tmp_path, *args, 1)
    assert not (tmp_path / "results.json").exists()
    api.answer = lambda messages: "OK"
    assert evaluated(tmp_path, *args, 2)[0]["n"] == 2  # nothing was done yet, so a flag may still change


def test_repeats_are_the_evaluations_of_the_next_seeds(warm, tmp_path):
    same = ["--model", warm, "--limit", 8, "--precision", "fp32"]
    singles = [evaluated(tmp_path / str(seed), *same, "--seed", seed) for seed in (3, 4)]
    results, rows = evaluated(tmp_path / "test-both", *same, "--seed", 3, "--repeats", 2)
    assert rows == singles[0][1] + singles[1][1] and singles[0][1] != singles[1][1]
    assert results["per_seed"] == [single["success"] for single, _ in singles] and results["n"] == 16
    assert [len(part) for part in by_order(tmp_path / "test-both")] == [8, 8]


def test_repeats_do_not_narrow_the_interval():
    played = [Episode(Task(str(n), ""), success=n < 9) for n in range(10)]
    assert stats.with_interval(played * 3, repeats=3)["interval"] == stats.with_interval(played)["interval"]


def test_an_evaluation_is_done_again_when_its_model_has_trained_on(warm, tmp_path):
    for steps in (1, 2):
        train_grpo.main(grpo_flags(warm, tmp_path / "grpo", steps=steps, resume=True))
        results, _ = evaluated(tmp_path / "test", "--model", tmp_path / "grpo", "--limit", 2, "--resume")
        assert results["evaluated"]["model_step"] == steps


def test_a_models_library_is_not_used_on_another_benchmark(warm, own_env, tmp_path):
    assert evaluated(tmp_path / "out", "--model", warm, "--env", own_env)[0]["evaluated"]["skills"] is None


def test_held_out_tasks_never_teach_and_the_library_travels_with_the_model(warm, own_env, api, tmp_path):
    seeds, pre, sft, grpo, test = (tmp_path / name for name in ("seeds.json", "pre", "sft", "grpo", "test"))
    Library([Skill("s1", "Call", "Call it well.")]).save(seeds)
    shared = SMALL | {"env": own_env, "model": warm}
    forge.run_pre_retire(forge.PreRetire(skills=seeds, out=pre, episodes=12, **shared))
    train_sft.main(train_sft.TrainSft(source=pre, out=sft, env=own_env, model=warm))
    assert saved.note(str(sft))["form"]["history"] == "all"  # as the episodes were played
    settings = {"env": own_env, "teacher": api.url, "valid_every": 1, "forge_every": 2, "retire_below": 0.0}
    train_grpo.main(grpo_flags(sft, grpo, **settings))
    assert "Failed with" in str(api.requests) and "MARKER" not in str(api.requests)
    assert not any("MARKER" in path.read_text() for path in tmp_path.rglob("*.json*"))
    assert Library.load(saved.checkpoints(grpo)[0] / "skills.json").skills[0].uses == 12 + 2 * 4 * 8

    before = {path: path.read_bytes() for path in grpo.rglob("skills.json")}
    results, rows = evaluated(test, "--env", own_env, "--model", grpo, "--max-reply-tokens", 7)
    assert "MARKER" in str(rows) and before == {path: path.read_bytes() for path in before}
    assert results["evaluated"]["skills"] == str(Path(saved.locate(str(grpo)), "skills.json"))
    flags = files.read_json(test / "config.json")["flags"]
    assert (flags["history"], flags["think"], flags["max_reply_tokens"]) == ("all", False, 7)
    with pytest.raises(UserError, match="not a finished pre-retirement"):
        train_sft.main(train_sft.TrainSft(source=test, skills=seeds, out=tmp_path / "leak", **shared))
    other = make_model(tmp_path / "other")
    (Path(other) / "tokenizer.json").write_text((Path(other) / "tokenizer.json").read_text().replace("im_start", "x"))
    with pytest.raises(UserError, match="another model's tokens"):
        train_sft.main(train_sft.TrainSft(source=pre, out=tmp_path / "mixed", **shared | {"model": other}))


def test_sft_keeps_only_wins_that_saw_no_retired_skill():
    library = Library([Skill("a", "t", "p"), Skill("b", "t", "p", state="retired")])
    played = [episode(True, "a"), episode(True, "ab"), episode(False, "a"), episode(True)]
    assert retirement_filter(played, library) == [played[0], played[3]]


@pytest.mark.parametrize("wording", [None, "put", "move"])
def test_each_sft_episode_replays_to_a_win(tiny, tmp_path, wording):
    where = {"env": "alfworld", "data": tmp_path / "games"} if wording else {"env": "smithy", "data": None}
    if wording:
        write_games(where["data"], wording)
    train_sft.main(train_sft.TrainSft(model=tiny, out=tmp_path / "out", expert_episodes=12, epochs=1, **SMALL | where))
    benchmark, rows = envs.load(where["env"], where["data"]), rows_of(tmp_path / "out" / "episodes.jsonl")
    assert len(rows) == sum(files.read_json(tmp_path / "out" / "summary.json")["kept"].values()) > 0
    for row in rows:
        env = benchmark.start(Task(**row["task"]))
        step = env.reset()
        for turn in row["turns"]:
            assert turn["reply"] in step.actions
            step = env.step(turn["reply"])
        assert step.success


def test_sft_resumes_to_the_same_weights(tiny, tmp_path, monkeypatch):
    settings = SMALL | {"model": tiny, "expert_episodes": 40, "episodes_per_step": 8, "save_every": 2, "resume": True}
    train_sft.main(train_sft.TrainSft(out=tmp_path / "whole", **settings))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Run, "log", lambda self, name, step, row: 1 / (4 - step))
        train_sft.main(train_sft.TrainSft(out=tmp_path / "broken", **settings))
    train_sft.main(train_sft.TrainSft(out=tmp_path / "broken", **settings))
    whole, broken = (weights_of(tmp_path / name / "final") for name in ("whole", "broken"))
    assert all(whole[name].equal(broken[name]) for name in whole)
    assert rows_of(tmp_path / "broken" / "metrics.jsonl")[0]["step"] == 3


NO_TORCH = """
import os, runpy, sys
sys.addaudithook(lambda event, args: os._exit(99) if event == "import" and args[0] == "torch" else None)
del sys.argv[0]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def without_torch(script, *args, **options):
    """Runs a script in a Python where importing torch, and so loading any model, is an error."""
    line = [sys.executable, "-c", NO_TORCH, ROOT / script, *args]
    return subprocess.run(list(map(str, line)), capture_output=True, text=True, timeout=120, **options)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("evaluate.py --env alfworld --data nowhere --out new", "no ALFWorld games.*download"),
        ("evaluate.py --split tset --out new", "no split 'tset'.*train, valid or test"),
        ("evaluate.py --env smithie --out new", "no benchmark 'smithie'.*smithy"),
        ("evaluate.py --model ./nowhere --out new", "no model in ./nowhere"),
        ("evaluate.py --prompt nowhere.txt --out new", "cannot read nowhere.txt"),
        ("forge.py pre-retire --skills full/broken.json --out new", "broken.json, line 1.*fix"),
        ("train_sft.py --expert-episodes 5 --out full", "full is not empty.*--resume"),
        ("forge.py cycle --skills SEEDS --out .", "exists"),
        ("forge.py cycle --skills SEEDS --out new", "give --teacher"),
        ("forge.py cycle --skills SEEDS --out full/broken.json/x --max-mutations 0", "cannot write"),
        ("train_sft.py --out new", "--from.*--expert-episodes"),
        ("train_grpo.py --out full --resume", "no run of this command"),
        ("train_grpo.py --out full/broken.json", "a file"),
        ("train_grpo.py --out new --steps 0", "--steps is 0.*greater than or equal to 1"),
        ("train_grpo.py --out new --retire-below 40", "less than or equal to 1"),
        ("train_grpo.py --out new --group-size 1", "--group-size 2"),
        ("train_selfplay.py --out new --questions-per-target 1", "--questions-per-target 2"),
        ("train_sft.py --out new --expert-episodes 5 --skills missing.json --dry-run", "missing.json"),
        ("train_grpo.py --out new --teacher DEAD", "cannot reach the teacher.*server is up"),
        ("train_grpo.py --out new --teacher http://me:secret@127.0.0.1/v1", "credentials"),
    ],
)
def test_bad_input_gets_one_line_before_any_model_loads(tmp_path, api, line, words):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "broken.json").write_text("[{")
    api.shutdown()
    api.server_close()
    result = without_torch(
        *({"DEAD": api.url, "SEEDS": Smithy.seed_skills}.get(x, x) for x in line.split()), cwd=tmp_path
    )
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and "secret" not in result.stderr, result.stderr
    assert re.search(words, result.stderr)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["broken.json", "full"]
    assert (tmp_path / "full" / "broken.json").read_text() == "[{"


@pytest.mark.parametrize("line", ["train_grpo.py", "train_sft.py", "evaluate.py", "forge.py cycle", "envs.py play"])
def test_help_needs_no_torch(line):
    assert "--env" in without_torch(*line.split(), "--help").stdout


def test_show_and_play_need_no_torch():
    assert "Quench iron in sand." in without_torch("forge.py", "show", Smithy.seed_skills).stdout
    assert "You won." in without_torch("envs.py", "play", input="heat\nuse hammer\nquench in sand\n").stdout
    assert (
        "a dry bath.\nYou lost." in without_torch("envs.py", "play", input="heat\nuse hammer\nquench in oil\n").stdout
    )


def test_a_closed_pipe_and_a_full_disk_end_without_a_traceback():
    line = [sys.executable, ROOT / "forge.py", "show", Smithy.seed_skills]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b"" and process.wait() == 141
    if os.path.exists("/dev/full"):
        with open("/dev/full", "w") as full:
            result = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True)
        assert result.returncode == 1 and result.stderr.startswith("error: the disk is full")
        assert result.stderr.count("\n") == 1


def test_sft_learns_from_a_pre_retirement_with_a_system_prompt(warm, own_env, tmp_path):
    (tmp_path / "system.txt").write_text("You are a smith.")
    shared = {"env": own_env, "model": warm}
    pre = forge.PreRetire(out=tmp_path / "pre", episodes=6, system_prompt=tmp_path / "system.txt", **shared)
    forge.run_pre_retire(pre)
    (tmp_path / "system.txt").unlink()
    train_sft.main(train_sft.TrainSft(source=pre.out, out=tmp_path / "sft", epochs=1, **shared))
    assert form_of(evaluate.Evaluate(model=str(tmp_path / "sft"), out=tmp_path)).system() == "You are a smith."


def test_smithy_splits_share_no_pair_and_practice_is_in_other_worlds():
    smithy = envs.load("smithy")
    pairs = [{ordered(task) for task in smithy.tasks(split)} for split in ("train", "valid", "test")]
    assert not any(a & b for a, b in itertools.combinations(pairs, 2))
    assert all({subject for pair in split for subject in pair} == set(OPTIONS) for split in pairs)
    assert not any(smithy.practice(random.Random(seed))[0].id.startswith("0/") for seed in range(100))


def test_smithy_seeds_are_true_false_and_useless():
    rules, verdicts = draw_rules(0), []
    for skill in Library.load(Smithy.seed_skills).skills:
        rule = rules.get(skill.title.lower())
        verdicts.append(rule and rule in skill.principle)
    assert [verdicts.count(kind) for kind in (True, False, None)] == [12, 4, 2]


def test_a_smithy_rule_changes_mid_run(tmp_path):
    files.write_json(tmp_path / "world.json", {"change": "iron", "change_at": 5})
    smithy, won = envs.load("smithy", tmp_path / "world.json"), []
    for step in (4, 5):
        smithy.begin_step(step)
        env = smithy.start(smithy.tasks("train")[0])
        env.reset()
        won.append([env.step(action) for action in ("heat", "use hammer", "quench in sand")][-1].success)
    assert won == [True, False]


def test_a_mistyped_task_type_is_named_in_any_locale(tmp_path):
    Library([Skill("s1", "Iron", "Quench it.", task_type="Irön")]).save(tmp_path / "skills.json")
    args = ["--skills", tmp_path / "skills.json", "--out", tmp_path / "out", "--dry-run"]
    in_ascii = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = run("forge.py", "pre-retire", *args, env=in_ascii).stdout
    assert r"no task has the task_type ['Ir\xf6n']" in printed


def test_the_smithys_orders_of_one_pair_count_as_one_trial():
    orders = [Episode(task, success="iron" not in task.goal) for task in envs.load("smithy").tasks("test")]
    pairs = [Episode(Task(str(number), ""), success=order.success) for number, order in enumerate(orders[::8])]
    assert (len(orders), len(pairs)) == (192, 24)
    assert stats.with_interval(orders)["interval"] == stats.with_interval(pairs)["interval"]
    all_lost = [[Episode(played.task) for played in episodes] for episodes in (orders, pairs)]
    assert stats.paired([all_lost[0]], [orders]) == stats.paired([all_lost[1]], [pairs])


def test_success_by_turn_is_what_each_turn_limit_would_give(warm, tmp_path):
    same = ["--model", warm, "--precision", "fp32", "--max-turns"]
    whole, short = (evaluated(tmp_path / str(limit), *same, limit)[0] for limit in (5, 3))
    assert whole["success_by_turn"][:3] == [0, 0, short["success"]] and short["success"] > 0
    assert whole["success_by_turn"][-1] == whole["success"]
