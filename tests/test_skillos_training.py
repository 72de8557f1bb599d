"""train_curator.py, and the streams of evaluate.py."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import SMALL, as_args, episode, rows_of, run, weights_of
from test_skillos import insert

import evaluate
import report
import train_curator
import train_grpo
from skillforge import chat, files
from skillforge.chat import frozen_agent
from skillforge.config import PromptForm
from skillforge.episodes import Reply, UserError
from skillforge.prompts import Tokens
from skillforge.reporting import figures
from skillforge.reporting.figures import draw_analyses
from skillforge.reporting.reading import Run
from skillforge.skillos import curation, memories, streams, task_groups
from skillforge.skillos.streams import Stream, Visit
from skillforge.stages import Stage
from skillforge.tasks import smithy

FORM = PromptForm(history="all", think=False, show_actions=False, top_k=2, max_reply_tokens=6)
WORLDS = {"env_options": ("worlds=1",), "top_k": 2, "curator_tokens": 8}
SIZES = {"steps": 2, "tasks_per_step": 2, "group_size": 3, "stream_length": 3, "judge_tokens": 2, "lr": 1e-4}


def flags_of(model, out="unused", **changes):
    return train_curator.TrainCurator(model=model, out=Path(out), **SMALL | WORLDS | SIZES | changes)


class Words:
    """A tokenizer to count with."""

    encode = staticmethod(str.split)


@pytest.fixture
def worked():
    """Four tasks. Each skill is 9 words as Markdown."""
    stream = Stream([], 0, 0)
    steps = [  # won, the curator's reply, the length of its prompt
        (True, insert("a"), 90),
        (False, insert("b") + insert("a"), 36),
        (True, "Nothing to add.", 12),
        (True, curation.write_call(curation.DELETE, skill_name="a"), 18),
    ]
    for number, (won, text, read) in enumerate(steps, 1):
        reply = Reply(text, prompt=[0] * read)
        stream.visits.append(Visit(number, 0, stream.library, [], episode(won), f"try {number}", won, reply=reply))
        memories.curator_edit(stream.visits[-1])
    return stream


def test_each_reward_term_against_a_case_worked_out_on_paper(worked):
    assert len(curation.markdown(worked.library.skills[0]).split()) == 9
    questions = list(map(train_curator.content_question, worked.visits))
    assert [bool(question) for question in questions] == [True, True, False, False]
    terms = train_curator.reward_terms(worked, {questions[0]: True, questions[1]: False}, Words)
    r_comp = ((1 - 9 / 90) + (1 - 18 / 36) + 0 + (1 - 9 / 18)) / 4  # 1 - 18 / 12 is floored
    assert terms == pytest.approx({"r_task": 2 / 3, "r_fc": (1 + 0.5 + 0 + 1) / 4, "r_cnt": 1 / 4, "r_comp": r_comp})
    assert train_curator.reward(terms, flags_of("")) == pytest.approx(2 / 3 + 0.625 + 0.1 * 0.25 + 0.05 * 0.475)
    only_calls = flags_of("", task_weight=0, call_weight=2, content_weight=0, compression_weight=0)
    assert train_curator.reward(terms, only_calls) == 1.25


def test_a_task_that_ended_in_an_error_is_not_a_failed_task(worked):
    worked.visits[1].episode.error = "ValueError: too long"
    assert train_curator.r_task(worked) == 1


def test_the_rollouts_of_a_group_share_their_tasks():
    draw = task_groups.by_type(smithy.Smithy(worlds=1).tasks("train"), 4)
    drawn = train_curator.draw_streams(draw, 1, flags_of(""))
    assert [x.tasks == drawn[0].tasks for x in drawn] == [True] * 3 + [False] * 3
    assert len({x.seed for x in drawn}) == len({id(x.library) for x in drawn}) == 6


@pytest.fixture
def writing(monkeypatch):
    """A tiny model writes no calls, so about half of its replies count as an insert. Nor does it end them."""
    monkeypatch.setattr(streams, "ask_all", lambda *args: [replace(x, finished=True) for x in chat.ask_all(*args)])

    def apply(library, reply, step, real=curation.apply):
        return real(library, insert(f"n{step}") if sum(reply.encode()) % 2 == 0 else "", step)

    monkeypatch.setattr("skillforge.skillos.curation.apply", apply)


def test_only_the_curator_is_trained(shallow, warm, tmp_path, api, writing, monkeypatch):
    executors, rows, real_agent, real_update = [], [], frozen_agent, train_grpo.update
    monkeypatch.setattr("train_curator.frozen_agent", lambda *args: executors.append(real_agent(*args)) or executors[0])
    monkeypatch.setattr(train_grpo, "update", lambda *args: rows.extend(args[1]) or real_update(*args))
    api.answer = lambda messages: "Yes."
    train_curator.main(flags_of(warm, tmp_path, judge=api.url))  # the executor is a copy of the same model

    before, executor = weights_of(Path(warm, "final")), executors[0][0].sampler.model.state_dict()
    assert all(torch.equal(weight, executor[name]) for name, weight in before.items())
    assert not any(torch.equal(weight, before[name]) for name, weight in weights_of(tmp_path / "final").items())
    tokens = Tokens(warm)
    assert len(rows) == 2 * 6 * 3
    for row in rows:
        assert curation.INSTRUCTIONS in tokens.decode(row.ids[: row.sampled[0]]) and len(row.sampled) <= 8
    assert all(len({x for row in rows[n : n + 3] for x in row.advantages}) == 1 for n in range(0, len(rows), 3))

    for metrics in rows_of(tmp_path / "metrics.jsonl"):
        assert 0 < metrics["r_cnt"] == metrics["r_fc"] == pytest.approx(metrics["calls_inserts"])  # the judge was asked
        assert metrics["gap"] < 1e-3
    report.main(report.Report([tmp_path]))
    assert all(x in (tmp_path / "report.html").read_text() for x in ("r_cnt", "r_comp", "calls a task"))
    assert (tmp_path / "report-call-mix.png").exists() and (tmp_path / "report-skill-use.png").exists()


@pytest.mark.parametrize(("outcome", "told", "accuracy"), [({}, "failure", 1), ({"outcome": "judged"}, "success", 0)])
def test_the_curator_can_learn_from_the_executors_own_verdict(shallow, tmp_path, api, outcome, told, accuracy):
    """The executor never wins and always says that it did. The judge, another model, is not asked about that."""
    api.answer = lambda messages: "Yes." if "Did the agent complete" in messages[0]["content"] else "wait"
    train_curator.main(flags_of(shallow, tmp_path, steps=1, executor=api.url, judge=shallow, **outcome))
    assert {row["request"].rpartition("Result: ")[2] for row in rows_of(tmp_path / "curator.jsonl")} == {told}
    (metrics,) = rows_of(tmp_path / "metrics.jsonl")
    assert (metrics["r_task"], metrics["outcome_accuracy"]) == (0, accuracy)


def test_the_use_of_skills_against_a_case_worked_out_on_paper():
    stream = Stream([], 0, 0)
    update = curation.write_call(curation.UPDATE, skill_name="a", new_name="d")
    curation.apply(stream.library, insert("a") + insert("b") + insert("c") + update, 1)  # s4 is s1, renamed
    for won, shown in (True, ["s1", "s2"]), (False, ["s4"]), (True, []), (True, ["s3"]):
        stream.visits.append(Visit(1, 0, stream.library, [], episode(won, shown), "", True))
    stream.visits[-1].episode.error = "ValueError: too long"
    expected = {"skills_written": 6, "skills_used": 4, "uses": 6, "uses_won": 4, "outcome_accuracy": 2 / 3}
    assert streams.use_figures([stream, stream]) == expected


def test_the_report_draws_the_shares_of_calls_and_of_uses(tmp_path, monkeypatch):
    drawn = {}
    for name in "curves", "estimates":
        monkeypatch.setattr(figures, name, lambda title, rows, *_, **__: drawn.setdefault(title, rows))
    counts = {"skills_written": 8, "skills_used": 2, "uses": 10, "uses_won": 7}
    calls = {"calls_inserts": 1.5, "calls_updates": 0.5, "calls_deletes": 0, "calls_invalid": 2}
    files.write_jsonl(
        tmp_path / "curator/metrics.jsonl", [{"step": 1, "calls_invalid": 1}, {"step": 2} | calls | counts]
    )
    files.write_json(tmp_path / "test/results.json", {"stream": counts})
    files.write_json(tmp_path / "none/results.json", {"stream": dict.fromkeys(counts, 0)})
    draw_analyses(Run("mine", [Stage(tmp_path / name, "", {}) for name in ("curator", "none", "test")]))

    mix, training, *tests = drawn.values()
    assert [line.points for line in mix + training] == [[(2, share)] for share in (0.75, 0.25, 0, 0.25, 0.7)]
    assert [(row.label, row.value) for (row,) in tests] == [("test: 2 of 8", 0.25), ("test: 7 of 10", 0.7)]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_resumed_run_equals_an_unbroken_one(warm, tmp_path, writing, lora_rank):
    settings = {"lora_rank": lora_rank, "temperature": 3.0}  # so that no group's replies are all alike
    train_curator.main(flags_of(warm, tmp_path / "whole", **settings))
    for steps in 1, 2:
        train_curator.main(flags_of(warm, tmp_path / "broken", steps=steps, resume=True, **settings))
    whole, broken = (weights_of(tmp_path / name / "final") for name in ("whole", "broken"))
    assert all(torch.equal(whole[name], broken[name]) for name in whole)
    assert rows_of(tmp_path / "whole/curator.jsonl") == rows_of(tmp_path / "broken/curator.jsonl")
    assert all(row["grad_norm"] for row in rows_of(tmp_path / "broken/metrics.jsonl"))


def test_two_ranks_play_and_learn_what_one_does(warm, tmp_path):
    settings = SMALL | WORLDS | SIZES | {"env_options": "worlds=1", "device": "cpu", "steps": 1}
    run("train_curator.py", *as_args(model=warm, out=tmp_path / "two", **settings), ranks=2)
    train_curator.main(flags_of(warm, tmp_path / "one", steps=1))
    assert rows_of(tmp_path / "two/curator.jsonl") == rows_of(tmp_path / "one/curator.jsonl")
    (two,), (one,) = (rows_of(tmp_path / name / "metrics.jsonl") for name in ("two", "one"))
    assert [two[key] for key in ("reward", "grad_norm")] == pytest.approx([one["reward"], one["grad_norm"]], rel=1e-3)


@pytest.mark.parametrize("role", ["executor", "judge"])
def test_a_dead_server_ends_the_run_and_is_never_a_zero(shallow, tmp_path, api, writing, role):
    api.answer = lambda messages: "heat" if messages[0]["content"] == "Say OK." else 500
    with pytest.raises(UserError, match="--resume"):
        train_curator.main(flags_of(shallow, tmp_path, steps=1, **{role: api.url}))
    assert not (tmp_path / "metrics.jsonl").exists()
    api.answer = lambda messages: "No."
    train_curator.main(flags_of(shallow, tmp_path, steps=1, resume=True, **{role: api.url}))
    assert len(rows_of(tmp_path / "metrics.jsonl")) == 1


def test_the_warm_up_shows_valid_calls_of_each_kind(shallow):
    shown = memories.demonstrations(smithy.Smithy(worlds=1), Tokens(shallow), FORM, 0, 40)
    assert len(shown) == 40 and all(x.success for x in shown)
    assert all(any(name in x.turns[0].reply for x in shown) for name in curation.ARGUMENTS)


def stream(model, out, **changes):
    evaluate.main(evaluate.Evaluate(model=model, out=out, **SMALL | WORLDS | {"judge_tokens": 2} | changes))
    return files.read_json(out / "results.json")


def test_every_memory_meets_the_same_streams(warm, tmp_path, api):
    api.answer = lambda messages: insert("Fire") if curation.INSERT in messages[0]["content"] else "Rule: Keep it hot."
    results = {
        memory: stream(warm, tmp_path / memory, memory=memory, curator=api.url, outcome="true", orders=2)
        for memory in memories.MEMORIES
    }
    sizes = {memory: result["stream"]["repository_size"] for memory, result in results.items()}
    assert sizes | {"memp": 0, "wins": 0} == {"none": 0, "wins": 0, "curator": 1, "reasoningbank": 8, "memp": 0}
    assert {result["n"] for result in results.values()} == {16}
    low, high = results["none"]["interval"]
    assert high - low > 0.32  # 8 tasks allow no less. Their second order brings no new one
    orders = [[row["task"]["id"] for row in rows_of(tmp_path / x / "episodes.jsonl")] for x in results]
    assert all(order == orders[0] for order in orders)
    assert orders[0][:8] != orders[0][8:] and set(orders[0][:8]) == set(orders[0][8:])
    assert "Do it well." in (tmp_path / "curator/repositories/stream-2/fire/SKILL.md").read_text()


def test_a_trained_curator_serves_an_executor_of_another_kind(shallow, warm, tmp_path, api, writing, drawn):
    train_curator.main(flags_of(shallow, tmp_path / "curator", steps=1, executor=warm, content_weight=0))
    api.answer = lambda messages: "heat"
    result = stream(api.url, tmp_path / "test", memory="curator", curator=str(tmp_path / "curator"), outcome="true")
    assert result["evaluated"]["curator_step"] == 1 and result["stream"]["uses"] > 0
    assert any("Do it well." in str(request["messages"]) for request in api.requests)
    report.main(report.Report([tmp_path]))
    assert "Uses that succeeded, in the test streams" in (tmp_path / "report.html").read_text()


def test_results_say_how_outcomes_were_judged(shallow, tmp_path, api):
    api.answer = lambda messages: "Yes."
    result = stream(shallow, tmp_path, memory="curator", judge=api.url, orders=1)
    assert (result["success"], result["stream"]["outcome"], result["stream"]["outcome_accuracy"]) == (0, "judged", 0)


def test_memory_from_a_test_stream_cannot_start_training(warm, tmp_path):
    stream(warm, tmp_path / "test", memory="curator", orders=1, limit=2)
    with pytest.raises(UserError, match="starts empty"):
        train_curator.main(flags_of(warm, tmp_path / "train", skills=tmp_path / "test/repositories/stream-1"))
