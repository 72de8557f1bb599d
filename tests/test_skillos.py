"""The curator's calls, the streams and their baselines, and groups of related tasks."""

import json
import random
from copy import deepcopy
from dataclasses import replace

import pytest
from helpers import Scripted, episode
from rules_simulation import RULES, Depot
from test_judge import saying

import train_curator
from skillforge import agent_skills
from skillforge.config import PromptForm
from skillforge.episodes import Reply, Task, UserError
from skillforge.judge import Judge
from skillforge.skillos import curation, streams, task_groups
from skillforge.skillos.curation import DELETE, INSERT, UPDATE, write_call
from skillforge.skillos.memories import MEMORIES
from skillforge.skillos.streams import Stream, Visit
from skillforge.skills import Library, Skill
from skillforge.tasks import smithy

SHOPS = smithy.Smithy(worlds=2)
ORDERS = SHOPS.tasks("test")[:8]
FORM = PromptForm(think=False)


# --- The curator's calls ---


def content(body="Do it well.", description="Always."):
    return f"---\nname: any\ndescription: {description}\n---\n{body}"


def insert(name, body="Do it well."):
    return write_call(INSERT, skill_name=name, content=content(body))


def texts(library):
    return {skill.title: skill.principle for skill in library.live()}


@pytest.fixture
def library():
    library = Library()
    curation.apply(library, insert("a") + insert("b"), 1)
    return library


def test_the_three_calls(library):
    reply = [
        write_call(UPDATE, skill_name="a", new_content=content("Do it twice.", "At night.")),
        write_call(UPDATE, skill_name="a", new_name="c"),
        write_call(DELETE, skill_name="b"),
        insert("b", "Begin again."),
    ]
    assert [call.fault for call in curation.apply(library, "Some words.\n" + "\n".join(reply), 2)] == [None] * 4
    assert texts(library) == {"c": "Do it twice.", "b": "Begin again."}
    assert library.live()[0].when_to_apply == "At night."
    assert len({skill.id for skill in library.skills}) == 5


@pytest.mark.parametrize(
    "reply",
    [
        insert("a"),
        insert(" "),
        insert("new").removesuffix("</tool_call>"),
        write_call(INSERT, skill_name="new", content="No front matter."),
        write_call(INSERT, skill_name="new", content="---\nname: x\n---\nNo description."),
        write_call(INSERT, skill_name="new", content=content("")),
        write_call(INSERT, skill_name="new", content=content(description="[unclosed")),
        write_call(INSERT, skill_name="new"),
        write_call(INSERT, skill_name=3, content=content()),
        write_call(UPDATE, skill_name="A", new_name="c"),
        write_call(UPDATE, skill_name="a"),
        write_call(UPDATE, skill_name="a", new_name="b"),
        write_call(UPDATE, skill_name="a", new_name="c", new_content="No front matter."),
        write_call(DELETE, skill_name="c"),
        write_call(DELETE, skill_name="a", force="yes"),
        write_call("finish"),
        "<tool_call>skill_delete(a)</tool_call>",
        '<tool_call>{"name": ["x"], "arguments": []}</tool_call>',
        pytest.param(f"<tool_call>{'[' * 100_000}</tool_call>", id="deep"),
    ],
)
def test_a_malformed_call_changes_nothing(library, reply):
    before = deepcopy(library)
    (call,) = curation.apply(library, reply, 2)
    assert call.fault and not call.content and library == before


def test_calls_inside_reasoning_do_not_run(library):
    assert curation.apply(library, f"<think>{insert('c')}</think>No.", 2) == []
    assert curation.apply(library, f"<think>{insert('c')}", 2) == []


def test_no_name_writes_outside_the_repository(tmp_path):
    names = ["../x", "/etc/x", "..", "a/../../b", "C:\\x", "x" * 500, "\0", "skills.json", "\ud800", "X"]
    stream = Stream([], 0, 0)
    assert not any(call.fault for call in curation.apply(stream.library, "".join(map(insert, names)), 1))
    streams.write_repository(stream, folder := tmp_path / "deep" / "repository")
    assert [path.name for path in (*tmp_path.iterdir(), *folder.parent.iterdir())] == ["deep", "repository"]
    assert len(list(folder.glob("*/SKILL.md"))) == len(names)
    exported = [Skill.from_record(record) for record in agent_skills.read_folder(folder)[0]]
    assert exported == stream.library.live() == Library.load(folder / "skills.json").skills


# --- Streams and their memories ---


def obedient(live):
    """An executor that does what its skills say, and otherwise guesses."""
    live.expert = live.expert or SHOPS.expert(live.job.task, live.job.skills, random.Random(live.job.seed))
    return live.expert(live.dialogue.step)


def play(memory, write, tasks=ORDERS, script=obedient, self_judge=None, count=1, **changes):
    rollouts = [Stream(list(tasks), 0, n) for n in range(count)]

    def writer(visits):
        return [Reply(write(visit)) for visit in visits]

    form = replace(FORM, **changes)
    return streams.play_streams(SHOPS, rollouts, Scripted(script), MEMORIES[memory], writer, form, self_judge)


def note_lessons(visit):
    lessons = SHOPS.lessons(visit.episode)
    return "".join(write_call(INSERT, skill_name=x.title, content=curation.markdown(x)) for x in lessons)


def test_only_memory_helps_in_the_workshops():
    def last_half(memory):
        worlds = [SHOPS.workshop(world) for world in range(30)]
        return [x.episode.success for tasks in worlds for x in play(memory, note_lessons, tasks)[0].visits[4:]]

    assert sum(last_half("none")) < 0.15 * 120 and sum(last_half("curator")) > 0.7 * 120
    train, test = ({task.type for task in SHOPS.tasks(split)} for split in ("train", "test"))
    assert train.isdisjoint(test)


def test_the_curator_sees_the_retrieved_skills_and_not_the_repository():
    (stream,) = play("curator", lambda visit: insert(f"n{visit.number}", f"Body {visit.number}."), top_k=2)
    last = stream.visits[-1]
    assert len(stream.library.live()) == 8 and last.request.count("Body") == 2
    assert all(text in last.request for text in (last.episode.task.goal, last.episode.turns[-1].result, "Result:"))


def test_the_curator_cannot_end_the_stream():
    for reply in "", "Done.", write_call("finish"):
        assert len(play("curator", lambda _, reply=reply: reply)[0].visits) == 8


def test_each_reply_has_the_whole_limit():
    limits = []

    def model(conversations, seeds, max_tokens, temperature):
        limits.append(max_tokens)
        return [Reply("x " * max_tokens) for _ in conversations]

    write = streams.chat_writer(model, 77, 1.0)
    streams.play_streams(SHOPS, [Stream(ORDERS, 0, 0)], Scripted(obedient), MEMORIES["curator"], write, FORM)
    assert limits == [77] * 8


def test_an_unreadable_action_does_not_become_an_admissible_one():
    (stream,) = play("none", None, ORDERS[:1], script=lambda live: "one line\nand another")
    turns = stream.visits[0].episode.turns
    assert [turn.action for turn in turns] == [None] * 5 and turns[-1].result.endswith("is cold.")


def test_rollouts_keep_their_repositories_apart():
    first, second = play("curator", lambda visit: insert(str(visit.seed)), count=2)
    assert len(texts(first.library)) == 8 and texts(first.library).keys().isdisjoint(texts(second.library))
    assert not first.visits[0].shown and not second.visits[0].shown


def test_reasoningbank_appends_up_to_three_lessons():
    reply = "Here they are:\n" + "".join(f"Title: T{n}\nWhen: Hot.\nRule: Do thing {n} now.\n" for n in range(5))
    (stream,) = play("reasoningbank", lambda _: reply, ORDERS[:2])
    assert [skill.title for skill in stream.library.live()] == ["T0", "T1", "T2"] * 2


def test_memp_writes_rewrites_and_drops_a_workflow():
    def script(live):
        rules = SHOPS.start(live.job.task)
        right = ["heat", f"use {rules.tool}", f"quench in {rules.bath}"]
        return right[len(live.episode.turns)] if live.job.task == ORDERS[1] else "wait"

    (stream,) = play("memp", lambda visit: f"Workflow {visit.number}.", ORDERS[:5], script)
    kept = [[skill.principle for skill in stream.repository_after(number)] for number in range(1, 6)]
    assert kept == [[], ["Workflow 2."], ["Workflow 3."], ["Workflow 4."], []]
    assert stream.library.skills[0].title == ORDERS[1].goal


def test_a_self_judge_informs_the_memory_and_never_the_score():
    def always_yes(conversations, *_):
        assert "Result" not in conversations[0][0]["content"]
        return [Reply("Yes.") for _ in conversations]

    (stream,) = play("curator", lambda _: "", script=lambda live: "wait", self_judge=Judge(always_yes))
    assert all(x.request.endswith("Result: success") and not x.episode.success for x in stream.visits)


@pytest.mark.parametrize("memory", ["curator", "reasoningbank", "memp"])
def test_a_missing_verdict_is_not_told_as_a_failure(memory):
    verdicts = iter([Reply("Yes."), Reply("No, but", finished=False)])
    reply = insert("a") if memory == "curator" else "Rule: Heat it first."
    (stream,) = play(memory, lambda _: reply, ORDERS[:2], self_judge=Judge(lambda *_: [next(verdicts)]))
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


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(
    ("memory", "text"),
    [
        ("curator", f"I might write {insert('a')} or"),
        ("reasoningbank", "I might write:\nTitle: A\nRule: Heat it first.\nTitle: B\nRule: Quench it last."),
        ("memp", "Heat, shape, quench."),
    ],
)
def test_a_reply_that_was_cut_off_edits_no_memory(finished, memory, text, capsys):
    write = streams.chat_writer(saying(text, finished), 100, 1.0)
    rollouts = [Stream(ORDERS[:1], 0, 0)]
    streams.play_streams(
        SHOPS, rollouts, Scripted(obedient), MEMORIES[memory], write, FORM, Judge(saying("Yes.", True))
    )
    assert bool(rollouts[0].library.skills) == finished
    assert train_curator.r_fc(rollouts[0]) == (finished and memory == "curator")
    streams.warn_of_lost_replies(rollouts)
    assert ("--curator-tokens" in capsys.readouterr().out) != finished


def test_reasoningbank_keeps_the_whole_lessons_before_a_cut():
    write = streams.chat_writer(saying("Title: A\nRule: Heat it first.\nTitle: B\nRule: Quench it", False), 100, 1.0)
    rollouts = [Stream(ORDERS[:1], 0, 0)]
    streams.play_streams(SHOPS, rollouts, Scripted(obedient), MEMORIES["reasoningbank"], write, FORM)
    assert [skill.principle for skill in rollouts[0].library.skills] == ["Heat it first."]


def test_keeping_every_win_keeps_only_wins_and_asks_nobody():
    stream = Stream(Depot().tasks("train")[::12], 0, 0)
    streams.play_streams(Depot(), [stream], Scripted(lambda live: "rail"), MEMORIES["wins"], lambda asked: asked, FORM)
    won = [task.goal for task in stream.tasks if RULES[task.id.split()[1]] == "rail"]
    assert 0 < len(won) < len(stream.tasks) and not any(visit.request for visit in stream.visits)
    assert [(skill.title, skill.principle) for skill in stream.library.live()] == [(goal, "rail") for goal in won]


def test_a_skill_without_a_condition_comes_back_from_markdown_without_one():
    content = curation.markdown(Skill("", "how big is ash", "SELECT size"))
    assert curation.read_content(content) == {"when_to_apply": "", "principle": "SELECT size"}


# --- Groups of related tasks ---


def tags(**changes):
    phrases = {"concepts": "ab", "skills": "cd", "strategies": "e", "pitfalls": "f", "topics": "g"} | changes
    return {kind: x if kind == "difficulty" else list(x) for kind, x in ({"difficulty": 3} | phrases).items()}


def follows(**changes):
    return task_groups.follows(tags(), tags(**{"concepts": "ax", "topics": "h"} | changes), str.__eq__)


def test_similarity_is_the_weighted_mean_of_five_jaccard_scores():
    assert follows() == pytest.approx((5 * 1 / 3 + 4 + 3 + 1 + 2 * 0) / 15)


@pytest.mark.parametrize(
    "change",
    [
        {"difficulty": 2},
        {"concepts": "xy"},
        {"skills": "xy"},
        {"strategies": "x", "pitfalls": "x"},
        {"topics": "g"},
        {"concepts": "a"},  # brings nothing new
        {"concepts": "awxyz", "skills": "cwxyz", "strategies": "x"},  # too far
    ],
)
def test_each_gate_refuses(change):
    assert follows() and follows(**change) is None


def test_a_successor_that_is_too_similar_is_refused():
    last = tags(skills="cdefg")
    assert task_groups.follows(last, tags(skills="cdefgxyz", topics="gh"), str.__eq__) == pytest.approx(12.5 / 15)
    assert task_groups.follows(last, tags(skills="cdefgx", topics="gh"), str.__eq__) is None  # 13.3 / 15


def test_a_chain_takes_the_most_similar_successor_that_passes():
    tasks = [Task(name, name) for name in ("first", "far", "near")]
    known = {
        "first": tags(difficulty=1),
        "far": tags(concepts="axy", topics="h", skills="cz"),
        "near": tags(concepts="abq", topics="i", difficulty=2),
    }
    draw = task_groups.by_tags(tasks, known, 3, str.__eq__)
    assert [task.id for task in draw(random.Random(0))] == ["first", "near", "far"]
    with pytest.raises(UserError, match="no 4 of them form a chain"):
        task_groups.by_tags(tasks, known, 4, str.__eq__)(random.Random(0))


def test_tags_are_asked_for_once(tmp_path):
    asked, tasks = [], [Task(name, name) for name in ("good", "bad")]

    def tagger(conversations, *_):
        asked.extend(conversations)
        return [
            Reply(f"So: {json.dumps(tags())}" if x[0]["content"].startswith("good") else "{}") for x in conversations
        ]

    for _ in range(2):
        assert task_groups.tag(tasks, tagger, tmp_path / "tags.jsonl") == {"good": tags()}
    assert len(asked) == 2


@pytest.mark.parametrize("finished", [True, False])
def test_a_reply_that_was_cut_off_gives_no_tags(finished, tmp_path):
    tagger = saying(f"Perhaps {json.dumps(tags())}", finished)
    assert bool(task_groups.tag([Task("a", "a")], tagger, tmp_path / "tags.jsonl")) == finished


@pytest.mark.parametrize("wording", ["See [1]. {}", "```json\n{}\n```", "{} as in [2]"])
@pytest.mark.parametrize("written", [json.dumps(tags()), repr(tags()), json.dumps(tags()).replace("]", ",]")])
def test_tags_are_read_from_json_that_is_a_little_wrong(wording, written):
    assert task_groups.read_tags(wording.format(written)) == tags()


def test_a_sequence_has_one_type_unless_it_is_the_ablation():
    tasks, rng = SHOPS.tasks("test"), random.Random(0)
    related, mixed = task_groups.by_type(tasks, 6), task_groups.by_type(tasks, 10, mixed=True)
    for _ in range(10):
        assert len(sequence := set(related(rng))) == 6 and len({task.type for task in sequence}) == 1
        assert len({task.type for task in mixed(rng)}) == 2
