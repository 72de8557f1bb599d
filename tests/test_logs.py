"""`forge.py seed --from`, and a library in a user's own program."""

import json
import random
import re
import subprocess
import sys

import pytest
from helpers import ROOT, evaluated

from forge import run_seed
from skillforge import Library, Skill, UserError, files, stats
from skillforge.frozen.logs import read_logs
from skillforge.frozen.seed import Seed

ASKED = {"role": "user", "content": "Refund 7."}
ROW = {"task": "Refund the café's order.", "steps": [{"action": "refund"}], "success": False}


def read(tmp_path, *rows, encoding="utf-8"):
    text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    (tmp_path / "logs.jsonl").write_text(text, encoding=encoding)
    return read_logs(tmp_path / "logs.jsonl")


def course(tmp_path, **row):
    (logged,) = read(tmp_path, row | {"success": False})
    assert logged.task.goal == "Refund 7."
    return [(turn.action, turn.result) for turn in logged.turns]


def test_the_manuals_logs_give_a_library_without_an_environment(api, tmp_path):
    (lines,) = re.findall(r"```jsonl\n(.*?)```", (ROOT / "docs/evolve.md").read_text(), re.S)
    logs = tmp_path / "logs.jsonl"
    logs.write_text(lines + "\n", encoding="utf-8-sig", newline="\r\n")
    lost, won = read_logs(logs)
    assert (lost.success, won.success, won.task.goal) == (False, True, "Refund order 9.")

    run_seed(Seed(source=logs, teacher=api.url, general=1, out=tmp_path / "out"))
    request = api.requests[-1]["messages"][0]["content"]
    assert all(words in request for words in (lost.feedback, lost.turns[0].action, won.turns[0].action))
    assert len(Library.load(tmp_path / "out").skills) == 1


def test_a_tool_call_is_an_action_and_its_answer_a_result(tmp_path):
    messages = [
        {"role": "system", "content": "Be kind."},
        {"role": "user", "content": [{"type": "text", "text": "Find it."}]},
        {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look", "arguments": "{}"}}]},
        {"role": "tool", "content": "Found."},
    ]
    (tmp_path / "logs.jsonl").write_text(json.dumps({"messages": messages, "outcome": "false"}))
    (logged,) = read_logs(tmp_path / "logs.jsonl")
    assert (logged.task.goal, logged.turns[0].result, logged.success) == ("Find it.", "Found.", False)
    assert "look" in logged.turns[0].action


CHAT = [
    ASKED,
    {
        "role": "assistant",
        "content": "Let me see.",
        "tool_calls": [
            {"id": "a", "type": "function", "function": {"name": "look", "arguments": '{"id": 7}'}},
            {"id": "b", "type": "function", "function": {"name": "pay", "arguments": "{}"}},
        ],
    },
    {"role": "tool", "tool_call_id": "b", "content": "Never paid.", "status": "error"},
    {"role": "tool", "tool_call_id": "a", "content": "Found.", "error": False},
    {"role": "assistant", "content": "Sorry."},
]
OLD_CHAT = [
    ASKED,
    {"role": "assistant", "content": None, "function_call": {"name": "look", "arguments": '{"id": 7}'}},
    {"role": "function", "name": "look", "content": "Found."},
    {"role": "assistant", "function_call": {"name": "pay", "arguments": "{}"}},
    {"role": "function", "name": "pay", "content": None, "error": "Never paid."},
    {"role": "assistant", "content": None, "refusal": "Sorry."},
]
LANGCHAIN = [
    {"role": "assistant", "content": "", "additional_kwargs": message} if "function_call" in message else message
    for message in OLD_CHAT
]


ANTHROPIC = [
    ASKED,
    {
        "role": "assistant",
        "content": [
            {"type": "thinking", "thinking": "Hmm."},
            {"type": "text", "text": "Let me see."},
            {"type": "tool_use", "id": "a", "name": "look", "input": {"id": 7}},
            {"type": "tool_use", "id": "b", "name": "pay", "input": {}},
        ],
    },
    {
        "role": "user",
        "content": [
            {"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text", "text": "Found."}]},
            {"type": "tool_result", "tool_use_id": "b", "content": "Error: Never paid.", "is_error": True},
        ],
    },
    {"role": "assistant", "content": [{"type": "text", "text": "Sorry."}]},
]
RESPONSES = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Refund 7."}]},
    {"type": "reasoning", "summary": []},
    {"type": "function_call", "id": "fc_1", "call_id": "a", "name": "look", "arguments": '{"id": 7}'},
    {"type": "mcp_call", "id": "b", "name": "pay", "arguments": "{}", "output": None, "error": "Never paid."},
    {"type": "function_call_output", "call_id": "a", "output": "Found."},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Sorry."}]},
]


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": messages} for messages in (CHAT, OLD_CHAT, LANGCHAIN, ANTHROPIC, RESPONSES)),
        {"input": "Refund 7.", "output": RESPONSES[1:]},
    ],
)
def test_every_api_gives_the_same_calls_and_results(tmp_path, row):
    assert course(tmp_path, **row) == [('look({"id": 7})', "Found."), ("pay({})", "Error: Never paid."), ("Sorry.", "")]


def test_steps_keep_their_data_and_their_errors(tmp_path):
    steps = [
        {"action": [{"type": "file", "name": "a"}], "result": 0},
        {"action": "pay", "result": "No.", "is_error": True},
    ]
    assert course(tmp_path, task="Refund 7.", steps=steps) == [
        ('{"type": "file", "name": "a"}', "0"),
        ("pay", "Error: No."),
    ]


def test_the_agent_may_speak_first(tmp_path):
    hello, done = ({"role": "assistant", "content": text} for text in ("Hello.", "Done."))
    messages = [hello, ASKED, done, {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    assert course(tmp_path, messages=messages) == [("Hello.", ""), ("Done.", "[image_url]")]


@pytest.mark.parametrize("no_error", [False, None, 0, "", "false", "None", [], {}])
def test_a_row_that_has_no_error_counts(tmp_path, no_error):
    assert stats.success_rate(read(tmp_path, ROW | {"success": True}, *[ROW | {"error": no_error}] * 9)) == 0.1


def test_rows_with_an_error_are_left_out_aloud(tmp_path, capsys):
    episodes = read(tmp_path, ROW | {"success": True}, ROW | {"error": "timeout"}, {"task": "a", "error": True})
    assert stats.success_rate(episodes) == 1 and "2 of 3 episodes have an `error`" in capsys.readouterr().out


@pytest.mark.parametrize("config", ["[1, 2]", "// a comment", '{"command": "Evaluate"}', '{"a": 1, "a": 2}', ""])
def test_a_users_own_config_beside_the_log_is_none_of_ours(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    assert len(read(tmp_path, ROW)) == 1


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_log_that_windows_saved_is_read(tmp_path, encoding):
    assert read(tmp_path, ROW, ROW, encoding=encoding) == read(tmp_path, ROW, ROW)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"task": "a", "steps": [{"action": "b"}]}', "add `success`"),
        ('{"task": "a", "steps": [{"action": "b"}], "score": 70}', "from 0 to 1"),
        ('{"task": "a", "steps": [{"action": "b"}], "score": NaN}', "from 0 to 1"),
        ('{"task": "a", "steps": [{}], "success": true}', "no `action`"),
        ('{"messages": "hello", "success": true}', "list of objects"),
        ('{"messages": [{"role": "user", "content": [{"type": "hologram"}]}]}', "kind 'hologram'"),
        ('{"messages": [{"role": "assistant", "content": [{"toolUse": {}}]}]}', "kind 'toolUse'"),
        ('{"messages": [{"type": "teleport_call"}]}', "kind 'teleport_call'"),
        ('{"messages": [{"role": "model", "parts": []}]}', "role 'model'"),
        ('{"messages": [{"role": "assistant", "parts": []}]}', "'parts'"),
        ("[1]", "not a JSON object"),
        ('[\n{"task": "a"}\n]', "no list"),
    ],
)
def test_a_wrong_line_is_named(tmp_path, line, words):
    (tmp_path / "logs.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(UserError, match=f"line 2.*{words}"):
        read_logs(tmp_path / "logs.jsonl")


def test_an_evaluations_episodes_do_not_teach(api, tmp_path):
    evaluated(tmp_path, model=api.url, limit=1)
    with pytest.raises(UserError, match="held-out"):
        read_logs(tmp_path / "episodes.jsonl")


def test_the_manuals_program_counts_each_time_and_needs_no_torch(tmp_path):
    _, program = re.findall(r"```python\n(.*?)```", (ROOT / "docs/your-agent.md").read_text(), re.S)
    for folder in (tmp_path, tmp_path / "runs/evolve"):
        Library([Skill("s1", "Refunds", "Look the order up first.")]).save(folder / "skills.json")
    before = f"import sys; sys.path.insert(0, {str(ROOT)!r}); my_agent = lambda prompt: 'Look the order up' in prompt\n"
    after = "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", before + program * 3 + after], cwd=tmp_path, check=True)
    (skill,) = Library.load(tmp_path / "skills.json").skills
    assert (skill.uses, skill.successes) == (3, 3)


CAUSES = """the card has expired; the address lacks a postcode; stock ran out; a manager must sign; the coupon was used;
customs forms are missing; the parcel is too heavy; two accounts share an email; the warranty has lapsed; currency codes
differ; that courier never works weekends; fragile goods need padding""".replace("\n", " ").split("; ")


def planted(count, place):
    """A third fail. Each cause is rarer than the one before, and is mixed with values that say nothing."""
    rng = random.Random(0)
    for number in range(count):
        town = rng.choice(["Oslo", "Lima", "Cairo", "Perth", "Quito"])
        (cause,) = rng.choices(CAUSES, [0.72**rank for rank in range(len(CAUSES))])
        row = {"task": f"Handle order A{number} for {town}.", "success": rng.random() > 1 / 3}
        told = "" if row["success"] else f"Order A{number} for {town} was refused, because {cause}."
        first = {"action": f"look up A{number}", "result": "Found."}
        if told and place == "error":
            first |= {"result": told, "is_error": True}
        steps = [first, {"action": "wait", "result": "Done."}, {"action": "close", "result": "Closed."}]
        yield row | {"steps": steps, "feedback": told if place == "feedback" else ""}


def name_the_cause(messages):
    causes = [cause for cause in CAUSES if cause in messages[0]["content"]]
    return f"Rule: Check whether {causes[0]}." if causes else "Hello."


@pytest.mark.parametrize("place", ["feedback", "error"])
def test_each_of_twelve_kinds_of_failure_in_5000_episodes_gets_its_lesson(place, api, tmp_path, capsys):
    files.write_jsonl(tmp_path / "logs.jsonl", planted(5000, place))
    api.answer = name_the_cause
    run_seed(Seed(source=tmp_path / "logs.jsonl", teacher=api.url, out=tmp_path / "out"))
    principles = {skill.principle for skill in Library.load(tmp_path / "out").skills}
    assert principles == {f"Check whether {cause}." for cause in CAUSES}
    assert re.search(
        r"These 12 of 12 kinds hold (\d+) of the \1 failures. The teacher sees 36", capsys.readouterr().out
    )


def test_this_weeks_lessons_join_last_weeks_library_as_untested(api, tmp_path, capsys):
    rows = [*planted(100, "feedback"), {"task": "Wait.", "steps": [{"action": "wait"}]}]
    files.write_jsonl(tmp_path / "logs.jsonl", rows)
    known = Skill("s7", "Cards", f"Check whether {CAUSES[0]}.", state="stable", uses=9, successes=8)
    Library([known]).save(tmp_path / "last.json")
    stored = (tmp_path / "last.json").read_bytes()
    api.answer = name_the_cause
    run_seed(Seed(source=tmp_path / "logs.jsonl", skills=tmp_path / "last.json", teacher=api.url, out=tmp_path / "out"))
    library = Library.load(tmp_path / "out")
    first, *new = library.skills
    assert first == known and (tmp_path / "last.json").read_bytes() == stored
    assert new and all(skill.state == "trial" and CAUSES[0] not in skill.principle for skill in new)
    assert {event["reason"] for event in library.events} == {"from logs, untested"}
    assert "1 of 101 rows have no outcome, the first at line 101" in capsys.readouterr().out
