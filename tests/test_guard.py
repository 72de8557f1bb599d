"""Environments that are slow, hang, answer nonsense, or come from another package."""

import json
import os
import re

import pytest
from helpers import ROOT, as_args, environment, evaluated, grpo_flags, rows_of, run

import train_grpo
from skillforge import UserError, files


@pytest.mark.parametrize("flags", [{"concurrency": 32}, {"env_workers": 8}])
def test_slow_tools_step_side_by_side_each_in_its_own_thread(api, tmp_path, flags):
    step = "Own.meeting.wait()\nreturn Step('Met.', done=True, success=self.thread == threading.get_ident())"
    env = environment(tmp_path, step, "meeting = threading.Barrier(8, timeout=20)")
    results, _ = evaluated(tmp_path / "out", env=env, model=api.url, **flags)
    assert (results["n"], results["success"]) == (8, 1)


def test_an_environment_that_is_not_thread_safe_stays_in_the_main_thread(api, tmp_path):
    step = "return Step('Over.', done=True, success=threading.current_thread() is threading.main_thread())"
    env = environment(tmp_path, step, "thread_safe = False")
    assert evaluated(tmp_path / "out", env=env, model=api.url, concurrency=32)[0]["success"] == 1


@pytest.mark.parametrize("workers", [1, 4])
def test_a_hang_costs_its_own_episode(api, tmp_path, workers):
    step = """
    while self.number == 2 and not (HERE / "over").exists():
        try:
            time.sleep(0.1)
        except Exception:
            pass
    return Step("Over.", done=True, success=True)
    """
    flags = {"env_timeout": 1, "env_workers": workers}
    results, rows = evaluated(tmp_path / "out", env=environment(tmp_path, step), model=api.url, **flags)
    (tmp_path / "over").touch()
    assert (results["n"], results["errors"], results["success"]) == (7, 1, 1) and "--env-timeout" in rows[2]["error"]


@pytest.mark.parametrize("answer", ["Step('', done=True, score=float('nan'))", "('text', 1, True)", "None"])
def test_a_wrong_step_costs_its_episode_and_the_results_stay_json(api, tmp_path, answer):
    env = environment(tmp_path, f"return {answer} if self.number == 0 else Step('Over.', done=True)")
    results, _ = evaluated(tmp_path / "out", env=env, model=api.url)
    assert results["errors"] == 1
    json.loads((tmp_path / "out/results.json").read_text(), parse_constant=pytest.fail)


def test_training_takes_no_observation_and_numpys_numbers(warm, tmp_path):
    step = "import numpy\nreturn Step(None, done=True, success=numpy.bool_(self.number % 2), score=numpy.float32(0.5))"
    flags = grpo_flags(warm, tmp_path / "out", env=environment(tmp_path, step), steps=1, top_k=0, library="fixed")
    train_grpo.main(flags)
    assert rows_of(tmp_path / "out/metrics.jsonl")[0]["errors"] == 0


def test_a_task_that_is_no_task_is_refused_before_any_call(api, tmp_path):
    for tasks in ("[Task('test 1', None)]", "['Do it.']"):
        env = environment(tmp_path, "pass", f"def tasks(self, split):\n    return {tasks}")
        with pytest.raises(UserError, match="Task"):
            evaluated(tmp_path / "out", env=env, model=api.url)
    assert not api.requests


@pytest.mark.skipif("SKILLFORGE_TEST_VLLM" not in os.environ, reason="needs TextArena, which .ci/vllm-env installs")
def test_a_real_textarena_game_is_won_by_halving(api, tmp_path):
    def halve(messages):
        low, high, guess = 1, 20, 0
        for message in messages[1:]:
            if message["role"] == "assistant":
                guess = int(re.search(r"\d+", message["content"])[0])
            elif "higher" in message["content"]:
                low = guess + 1
            elif "lower" in message["content"]:
                high = guess - 1
        return f"[{(low + high) // 2}]"

    api.answer = halve
    args = as_args(env=ROOT / "examples/gym_games.py", model=api.url, history="all", limit=6, out=tmp_path)
    options = ["--env-options", "package=textarena", "game=GuessTheNumber-v0"]
    run("evaluate.py", *args, *options, python=os.environ["SKILLFORGE_TEST_VLLM"])
    results = files.read_json(tmp_path / "results.json")
    assert (results["n"], results["success"]) == (6, 1) and 1 < results["turns"] <= 5
