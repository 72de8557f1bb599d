"""SkillOS and SESA take nothing from a reply that was cut off. Each reply here would count if it had ended."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import Scripted, episode
from test_curation import ORDERS, SHOPS, insert, obedient, play, tags
from test_selfplay import LONG, cache, data, failures, flags_of, played  # noqa: F401

import train_curator
import train_selfplay
from skillforge.episodes import Reply, Task
from skillforge.sesa import cards
from skillforge.sesa.posing import Question
from skillforge.skillos import judge, streams, task_groups
from skillforge.skillos.memories import MEMORIES
from skillforge.skillos.streams import Stream, Visit
from skillforge.skills import Library
from skillforge.stream_flags import Curating
from skillforge.tasks.search.benchmark import Corpus

FLAGS = Curating(out=Path("unused"), think=False)
either_way = pytest.mark.parametrize("finished", [True, False])


def saying(text, finished):
    return lambda conversations, *_: [Reply(text, finished=finished) for _ in conversations]


@either_way
@pytest.mark.parametrize(("text", "verdict"), [("Yes, at first sight", True), ("No, wait, let me", False)])
def test_a_judge(finished, text, verdict):
    assert judge.ask(saying(text, finished), ["Is it?"], FLAGS) == [verdict if finished else None]


@either_way
def test_the_judge_of_a_solvers_answer(finished, capsys):
    wrong = played("<answer>Roca</answer>")
    train_selfplay.second_opinion([(Question(LONG, "Ines Roca"), wrong)], saying("Yes", finished), flags_of())
    assert wrong.success == finished
    assert ("--judge-tokens" in capsys.readouterr().out) != finished


@pytest.mark.parametrize("memory", ["curator", "reasoningbank", "memp"])
def test_a_missing_verdict_is_not_told_as_a_failure(memory):
    verdicts = iter([Reply("Yes."), Reply("No, but", finished=False)])
    reply = insert("a") if memory == "curator" else "Rule: Heat it first."
    (stream,) = play(memory, lambda _: reply, ORDERS[:2], self_judge=lambda *_: [next(verdicts)])
    second = stream.visits[1]
    assert second.shown and second.shown[0].uses == 0
    assert "failure" not in second.request and (memory == "memp" or "Result: unknown" in second.request)


def test_a_missing_verdict_is_not_a_no_in_the_curators_reward():
    stream = Stream([], 0, 0)
    for name in "ab":
        stream.visits.append(Visit(1, 0, stream.library, [], episode(True), name, True, reply=Reply(insert(name))))
        MEMORIES["curator"].edit(stream.visits[-1])
    questions = list(map(train_curator.content_question, stream.visits))
    cases = [(True, False), (True, None), (None, None)]
    assert [train_curator.r_cnt(stream, dict(zip(questions, case, strict=True))) for case in cases] == [0.5, 1, 0]


@either_way
@pytest.mark.parametrize(
    ("memory", "text"),
    [
        ("curator", f"I might write {insert('a')} or"),
        ("reasoningbank", "Title: A\nRule: Heat it first.\nTitle: B\nRule: Quench it last."),
        ("memp", "Heat, shape, quench."),
    ],
)
def test_a_memorys_writer(finished, memory, text, capsys):
    write = streams.chat_writer(saying(text, finished), FLAGS)
    rollouts = [Stream(ORDERS[:1], 0, 0)]
    streams.play_streams(SHOPS, rollouts, Scripted(obedient), MEMORIES[memory], write, FLAGS, saying("Yes.", True))
    assert bool(rollouts[0].library.skills) == finished
    assert train_curator.r_fc(rollouts[0]) == (finished and memory == "curator")
    streams.warn_of_lost_replies(rollouts)
    assert ("--curator-tokens" in capsys.readouterr().out) != finished


@either_way
def test_a_tagger(finished, tmp_path):
    tagger = saying(f"Perhaps {json.dumps(tags())}", finished)
    assert bool(task_groups.tag([Task("a", "a")], tagger, tmp_path / "tags.jsonl")) == finished


@either_way
def test_a_challenger(finished, data):  # noqa: F811
    moves = [Reply("<search>one</search>"), Reply(f"Say <question>{LONG}</question>, or", finished=finished)]
    player = Scripted(lambda live: moves[len(live.episode.turns)])
    posed = train_selfplay.pose(Corpus(data), ["Ines"], player, 1, replace(flags_of(), max_turns=2))
    assert {entry.fault for entry in posed} == {None if finished else "no_question"}


@either_way
@pytest.mark.parametrize("text", ["Rule: Search for the second person too.\nConfusion: The", "Rule: Search twice. And"])
def test_a_distiller(finished, text):
    bank = Library()
    (exchange,) = cards.distil(bank, failures(1), saying(text, finished), cards.CardRules(min_queued=1), 1)
    assert (exchange["outcome"], len(bank.skills)) == (("usable", 1) if finished else ("unusable", 0))
