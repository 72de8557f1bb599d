"""train_curator.py, and the streams of evaluate.py."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import SMALL, as_args, episode, rows_of, run, weights_of
from test_curation import insert

import evaluate
import report
import train_curator
import train_grpo
import train_sft
from skillforge import files
from skillforge.agent import chat
from skillforge.errors import UserError
from skillforge.model.tokens import Tokens
from skillforge.replies import Reply
from skillforge.skillos import curation, demonstrations, memories, task_groups
from skillforge.skillos.streams import Stream, Visit
from skillforge.tasks import smithy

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
    ask_all = chat.ask_all
    monkeypatch.setattr(chat, "ask_all", lambda *args: [replace(x, finished=True) for x in ask_all(*args)])

    def apply(library, reply, step, real=curation.apply):
        return real(library, insert(f"n{step}") if sum(reply.encode()) % 2 == 0 else "", step)

    monkeypatch.setattr("skillforge.skillos.curation.apply", apply)


def test_only_the_curator_is_trained(tiny, warm, tmp_path, api, writing, monkeypatch):
    executors, rows, real_agent, real_update = [], [], chat.frozen_agent, train_grpo.update
    monkeypatch.setattr(
        "skillforge.agent.chat.frozen_agent", lambda *args: executors.append(real_agent(*args)) or executors[0]
    )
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
def test_a_dead_server_ends_the_run_and_is_never_a_zero(tiny, tmp_path, api, writing, role):
    api.answer = lambda messages: "heat" if messages[0]["content"] == "Say OK." else 500
    with pytest.raises(UserError, match="--resume"):
        train_curator.main(flags_of(tiny, tmp_path, steps=1, **{role: api.url}))
    assert not (tmp_path / "metrics.jsonl").exists()
    api.answer = lambda messages: "No."
    train_curator.main(flags_of(tiny, tmp_path, steps=1, resume=True, **{role: api.url}))
    assert len(rows_of(tmp_path / "metrics.jsonl")) == 1


def test_the_warm_up_shows_valid_calls_of_each_kind(tiny):
    flags = train_sft.TrainSft(out=Path("unused"), **SMALL)
    shown = demonstrations.demonstrations(smithy.Smithy(worlds=1), Tokens(tiny), flags, 40)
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
    assert sizes | {"memp": 0} == {"none": 0, "curator": 1, "reasoningbank": 8, "memp": 0}
    assert {result["n"] for result in results.values()} == {16}
    low, high = results["none"]["interval"]
    assert high - low > 0.32  # 8 tasks allow no less. Their second order brings no new one
    orders = [[row["task"]["id"] for row in rows_of(tmp_path / x / "episodes.jsonl")] for x in results]
    assert all(order == orders[0] for order in orders)
    assert orders[0][:8] != orders[0][8:] and set(orders[0][:8]) == set(orders[0][8:])
    assert "Do it well." in (tmp_path / "curator/repositories/stream-2/fire/SKILL.md").read_text()


def test_results_say_how_outcomes_were_judged(tiny, tmp_path, api):
    api.answer = lambda messages: "Yes."
    result = stream(tiny, tmp_path, memory="curator", judge=api.url, orders=1)
    assert (result["success"], result["stream"]["outcome"], result["stream"]["outcome_accuracy"]) == (0, "judged", 0)


def test_memory_from_a_test_stream_cannot_start_training(warm, tmp_path):
    stream(warm, tmp_path / "test", memory="curator", orders=1, limit=2)
    with pytest.raises(UserError, match="starts empty"):
        train_curator.main(flags_of(warm, tmp_path / "train", skills=tmp_path / "test/repositories/stream-1"))
