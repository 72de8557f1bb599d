"""Servers as they really are: choosy about fields, rate-limited, and with answers of several shapes."""

import time

import pytest
from helpers import environment, evaluated

from skillforge.api import RATE_LIMIT_SECONDS, Access, _Batch, api_chat
from skillforge.episodes import UserError
from skillforge.frozen.seed import Seed, run_seed

HELLO = [[{"role": "user", "content": "Hello."}]]


def connect(api, options=None):
    return api_chat(api.url, None, "model", "--api-model", access=Access(options))


def test_options_add_fields_and_a_null_drops_one(api):
    connect(api, '{"seed": null, "max_tokens": null, "max_completion_tokens": 900}')(HELLO, [1], 5, 0.5)
    expected = {"model": "only", "messages": HELLO[0], "temperature": 0.5, "max_completion_tokens": 900}
    assert api.requests[-1] == expected


@pytest.mark.parametrize("options", ["{seed: null}", "[1]", '{"messages": []}', '{"stream": true}'])
def test_wrong_options_are_refused_before_any_call(api, options):
    with pytest.raises(UserError, match="--api-options"):
        connect(api, options)
    assert not api.requests


def test_a_rejected_field_shows_the_flag_that_mends_it(api):
    complaint = {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens' instead."}}
    api.answer = lambda messages: (400, complaint) if "max_tokens" in api.requests[-1] else "Fine."
    with pytest.raises(UserError, match="--api-options '") as refusal:
        connect(api)
    advice = str(refusal.value).rpartition("--api-options ")[2].strip("'")
    assert connect(api, advice)(HELLO, [1], 5, 1.0)[0].text == "Fine."


def test_a_minute_of_rate_limits_is_waited_out_as_the_server_asks(api, monkeypatch):
    waits = []
    batch = _Batch()
    monkeypatch.setattr(batch.abandoned, "wait", waits.append)
    monkeypatch.setattr(time, "monotonic", lambda: batch.last_answer + sum(waits))
    chat = connect(api)
    api.answer = lambda messages: (429, {}, {"Retry-After": "20"}) if sum(waits) < 60 else "At last."
    assert chat.ask(HELLO[0], {}, batch).text == "At last." and waits == [20, 20, 20]

    waits.clear()
    api.answer = lambda messages: (429, {}, {"Retry-After": "100"})
    assert isinstance(chat.ask(HELLO[0], {}, batch), ConnectionError) and sum(waits) <= RATE_LIMIT_SECONDS


def test_content_may_be_parts_among_which_reasoning_is_no_text(api):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Go "}, {"type": "text", "text": "on."}]
    api.answer = lambda messages: {"content": parts}
    assert connect(api)(HELLO, [1], 5, 1.0)[0].text == "Go on."


def test_an_answer_that_holds_no_reply_is_asked_for_again(api):
    bodies = {"a": {"choices": []}, "b": {"choices": None}, "c": {}, "d": {"choices": [{"message": None}]}}
    chat = connect(api)
    api.answer = lambda messages: (200, bodies.pop(name)) if (name := messages[0]["content"]) in bodies else "Here."
    replies = chat([[{"role": "user", "content": name}] for name in "abcd"], [1] * 4, 5, 1.0)
    assert [reply.text for reply in replies] == ["Here."] * 4 and not bodies


def test_agent_and_teacher_have_their_own_keys_and_options(api, tmp_path, monkeypatch):
    monkeypatch.setenv("AGENT_KEY", "first-secret")
    monkeypatch.setenv("TEACHER_KEY", "second-secret")
    env = environment(tmp_path, "return Step('Over.', done=True, success=self.number % 2)")
    agent = {"model": api.url, "api_key_variable": "AGENT_KEY", "api_options": '{"user": "agent"}'}
    teacher = {"teacher": api.url, "teacher_key_variable": "TEACHER_KEY", "teacher_options": '{"user": "teacher"}'}
    flags = Seed(env=env, out=tmp_path / "out", episodes=4, general=1, concurrency=1, **agent, **teacher)
    run_seed(flags)
    used = {(request["user"], key) for request, key in zip(api.requests, api.keys, strict=True)}
    assert used == {("agent", "Bearer first-secret"), ("teacher", "Bearer second-secret")}
    assert not any(b"-secret" in path.read_bytes() for path in flags.out.rglob("*") if path.is_file())


def test_a_key_given_in_place_of_its_variable_is_not_echoed(api, tmp_path):
    with pytest.raises(UserError, match="give its name") as refusal:
        evaluated(tmp_path, model=api.url, api_key_variable="sk-12345")
    assert "sk-12345" not in str(refusal.value)
