"""What evaluate.py plays, what it records and what it prints."""

import shutil

import pytest
from helpers import SMALL, as_args, environment, evaluated, rows_of

import evaluate
import forge
import train_curator
import train_grpo
import train_sft
from skillforge import files, saved
from skillforge.config import launch
from skillforge.episodes import UserError

WIN = "return Step('Done.', done=True, success=True)"
ESCAPE = "\x1b]0;title\x07\x1b[2J\x9b31m"


# --- The benchmark that is played ---


def trained_on(env, model, folder):
    shutil.copytree(model, folder / "final")
    files.write_json(folder / "final" / saved.NOTE, {"env": env, "form": {}, "step": 1})
    return folder


@pytest.mark.parametrize(
    ("main", "kind", "role"),
    [
        (evaluate.main, evaluate.Evaluate, "model"),
        (evaluate.main, evaluate.Evaluate, "curator"),
        (train_grpo.main, train_grpo.TrainGrpo, "model"),
        (train_sft.main, train_sft.TrainSft, "model"),
        (forge.run_pre_retire, forge.PreRetire, "model"),
        (train_curator.main, train_curator.TrainCurator, "model"),
        (train_curator.main, train_curator.TrainCurator, "executor"),
    ],
)
def test_a_model_of_another_benchmark_needs_env(shallow, tmp_path, main, kind, role):
    models = {"model": shallow, role: trained_on("alfworld", shallow, tmp_path / "run")}
    with pytest.raises(UserError, match="was trained on alfworld: give --env alfworld"):
        main(kind(out=tmp_path / "out", **models))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("own", "given"), [("smithy", {}), ("alfworld", {"env": "smithy"})])
def test_the_smithy_is_played_if_it_is_the_models_own_or_was_asked_for(shallow, tmp_path, own, given):
    model = trained_on(own, shallow, tmp_path / "run")
    launch({evaluate.Evaluate: evaluate.main}, "", as_args(model=model, out=tmp_path / "out", limit=1, **SMALL | given))
    assert files.read_json(tmp_path / "out/results.json")["evaluated"]["env"] == "smithy"
    assert files.read_json(tmp_path / "out/config.json")["flags"]["env"] == "smithy"


# --- What is recorded ---


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_precision_is_recorded(shallow, tmp_path, precision):
    flags = SMALL | {"model": shallow, "precision": precision}
    results, _ = evaluated(tmp_path / "test", limit=1, **flags)
    assert results["evaluated"]["precision"] == precision
    sizes = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "stream_length": 2, "curator_tokens": 2}
    train_curator.main(train_curator.TrainCurator(out=tmp_path / "curator", **flags | sizes))
    assert files.read_json(tmp_path / "curator/config.json")["agent_precision"] == precision


def test_a_result_never_mixes_two_precisions(shallow, tmp_path):
    step = """
        if self.number == 0 and not (HERE / "fixed").exists():
            raise ValueError("not yet")
        return Step("Done.", done=True, success=(HERE / "fixed").exists())"""
    reads_anything = "def read_action(self, reply, finished=True):\n    return 'go'"
    flags = SMALL | {"model": shallow, "env": environment(tmp_path, step, reads_anything, tasks=3)}
    assert evaluated(tmp_path / "out", **flags)[0]["errors"] == 1
    (tmp_path / "fixed").touch()
    results, _ = evaluated(tmp_path / "out", **flags | {"precision": "bf16"})
    assert (results["success"], results["evaluated"]["precision"]) == (1, "bf16")


def test_a_servers_precision_is_unknown(tmp_path, api):
    assert evaluated(tmp_path, model=api.url, limit=1)[0]["evaluated"]["precision"] is None


# --- What is printed ---


def test_terminal_escapes_are_written_out(tmp_path, api, capsys):
    typed = f"def tasks(self, split):\n    return [Task(f'a {{n}}', 'Go.', {ESCAPE!r}) for n in range(3)]"
    env = environment(tmp_path, f"if self.number == 0:\n    raise ValueError(action)\n{WIN}", typed)
    skills = tmp_path / "skills.json"
    files.write_json(skills, {"format": 1, "skills": [{"title": ESCAPE, "principle": ESCAPE, "task_type": ESCAPE * 2}]})
    api.answer = lambda messages: f"<action>go {ESCAPE}</action>"
    evaluated(tmp_path / "out", model=api.url, env=env, skills=skills)
    with pytest.raises(SystemExit) as refusal:
        args = as_args(model=api.url, env=env, out=tmp_path / "strict", max_error_share=0)
        launch({evaluate.Evaluate: evaluate.main}, "", args)
    printed = "".join(capsys.readouterr())
    assert r"\x1b[2J" in printed and r"\x1b[2J" in str(refusal.value)
    assert set("\x1b\x07\x9b").isdisjoint(printed + str(refusal.value))


# --- A server's fault is never a loss ---


def failing_on(words):
    return lambda messages: 500 if words in str(messages) else "<action>go</action>"


def test_a_stream_neither_scores_nor_curates_a_task_whose_call_failed(tmp_path, api):
    api.answer = lambda messages: "Yes." if "yes or no" in str(messages) else failing_on("job 1")(messages)
    flags = {"model": api.url, "env": environment(tmp_path, WIN, tasks=3), "memory": "curator", "orders": 1}
    results, _ = evaluated(tmp_path / "out", **flags)
    assert (results["n"], results["errors"], results["success"], results["incomplete"]) == (2, 1, 1, True)
    assert (results["stream"]["per_order"], results["stream"]["outcome_accuracy"]) == ([1], 1)
    told = [row["request"].rpartition("Result: ")[2] for row in rows_of(tmp_path / "out/curator.jsonl")]
    assert told == ["success", "success"]


@pytest.mark.parametrize(("role", "words"), [("judge", "yes or no"), ("curator", "tool_call")])
def test_a_failed_call_of_a_streams_judge_or_curator_gives_no_result(tmp_path, api, role, words):
    api.answer = failing_on(words)
    with pytest.raises(UserError, match=f"the {role} failed"):
        evaluated(tmp_path / "out", model=api.url, env=environment(tmp_path, WIN, tasks=1), memory="curator", orders=1)
    assert not (tmp_path / "out/results.json").exists()


def test_the_curators_reward_leaves_out_a_task_whose_call_failed(shallow, tmp_path, api):
    api.answer = failing_on("job 1")
    sizes = {"steps": 1, "tasks_per_step": 3, "group_size": 2, "stream_length": 3, "curator_tokens": 2}
    flags = {"model": shallow, "executor": api.url, "env": environment(tmp_path, WIN, tasks=3), "content_weight": 0}
    train_curator.main(train_curator.TrainCurator(out=tmp_path / "out", **sizes | flags))
    (metrics,) = rows_of(tmp_path / "out/metrics.jsonl")
    assert (metrics["r_task"], metrics["success"], metrics["errors"]) == (1, 1, 6)


def test_a_seed_whose_episodes_all_ended_in_errors_has_no_rate(tmp_path, api):
    step = f"if not (HERE / 'once').exists():\n    (HERE / 'once').touch()\n    raise ValueError('once')\n{WIN}"
    api.answer = lambda messages: "<action>go</action>"
    results, _ = evaluated(tmp_path / "out", model=api.url, env=environment(tmp_path, step, tasks=1), repeats=2)
    assert (results["per_seed"], results["errors"]) == ([1], 1)
