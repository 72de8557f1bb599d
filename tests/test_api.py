"""Servers as they really are: choosy about fields, rate-limited, and with answers of several shapes."""

import signal
import subprocess
import threading

import pytest
from helpers import as_args, command, environment, evaluated

from forge import run_seed
from skillforge.api import Api, Role, ServerError, key_for
from skillforge.config import ModelFlags
from skillforge.episodes import UserError
from skillforge.frozen.seed import Seed

HELLO = [[{"role": "user", "content": "Hello."}]]
WIN = "return Step('Over.', done=True, success=True)"
OPENAI = "https://api.openai.com/v1"  # only ever given to key_for, which makes no call


def connect(api, options=None, **flags):
    return Api(Role("model", api.url, None, 16, 1.0), ModelFlags(model=api.url, api_options=options, **flags))


def body(reason="stop", usage=None, **message):
    return 200, {"choices": [{"message": {"content": "Go."} | message, "finish_reason": reason}], "usage": usage}


@pytest.fixture
def pauses(monkeypatch):
    """The pauses between a call's tries, which then take no time."""
    seconds = []

    class Stop(threading.Event):
        def wait(self, timeout=None):
            seconds.append(timeout)
            return self.is_set()

    names = {"Event": Stop, "Lock": threading.Lock, "Thread": threading.Thread}
    monkeypatch.setattr("skillforge.api.threading", type("threading", (), names))
    return seconds


@pytest.fixture
def release():
    """A server hangs by waiting for this."""
    event = threading.Event()
    yield event
    event.set()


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


def test_a_minute_of_rate_limits_is_waited_out_as_the_server_asks(api, pauses):
    chat = connect(api)
    api.answer = lambda messages: (429, {}, {"Retry-After": "20"}) if sum(pauses) < 60 else "At last."
    assert chat(HELLO, [1], 5, 1.0)[0].text == "At last." and pauses == [20, 20, 20]

    for hopeless in ((429, {}, {"Retry-After": "3600"}), (429, {"error": {"code": "insufficient_quota"}})):
        api.answer = lambda messages, answer=hopeless: answer
        assert isinstance(chat(HELLO, [1], 5, 1.0)[0], ServerError) and len(pauses) == 3


@pytest.mark.parametrize(
    "limited",
    [
        {"error": {"code": 429, "message": "Busy."}},
        {"error": {"code": "rate_limit_exceeded"}},
        {"error": "Too many requests"},
        {"choices": [{"message": {"content": "Ha"}, "error": {"code": "429"}}]},
    ],
)
def test_a_rate_limit_inside_a_200_is_waited_out(api, pauses, limited):
    chat = connect(api)
    api.answer = lambda messages: (200, limited) if sum(pauses) < 60 else "At last."
    assert chat(HELLO, [1], 5, 1.0)[0].text == "At last."


def test_calls_run_at_once(api):
    chat = connect(api, concurrency=3)
    meeting = threading.Barrier(3, timeout=20)
    api.answer = lambda messages: str(meeting.wait())
    assert sorted(reply.text for reply in chat(HELLO * 3, range(3), 5, 1.0)) == ["0", "1", "2"]


def test_content_may_be_parts_among_which_reasoning_is_no_text(api):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Go "}, {"type": "text", "text": "on."}]
    api.answer = lambda messages: {"content": parts}
    assert connect(api)(HELLO, [1], 5, 1.0)[0].text == "Go on."


def test_an_answer_that_holds_no_reply_is_asked_for_again(api, pauses):
    bodies = {"a": {"choices": []}, "b": {"choices": None}, "c": {}, "d": {"choices": [{"message": None}]}}
    chat = connect(api)
    api.answer = lambda messages: (200, bodies.pop(name)) if (name := messages[0]["content"]) in bodies else "Here."
    replies = chat([[{"role": "user", "content": name}] for name in "abcd"], [1] * 4, 5, 1.0)
    assert [reply.text for reply in replies] == ["Here."] * 4 and not bodies


@pytest.mark.parametrize("reason", ["abort", "error", "content_filter", "insufficient_system_resource"])
def test_a_reply_that_the_server_broke_off_is_asked_for_again_and_then_an_error(api, pauses, reason):
    chat = connect(api)
    api.answer = lambda messages: body(reason)
    (error,) = chat(HELLO, [1], 5, 1.0)
    assert isinstance(error, ServerError) and reason in str(error) and len(api.requests) == 1 + 3


@pytest.mark.parametrize(
    ("message", "name"),
    [({"content": [{"type": "image_url"}]}, "image_url"), ({"tool_calls": [{"type": "custom"}]}, "custom")],
)
def test_what_we_cannot_read_is_refused_by_name(api, message, name):
    chat = connect(api)
    api.answer = lambda messages: body(**message)
    (error,) = chat(HELLO, [1], 5, 1.0)
    assert isinstance(error, ServerError) and name in str(error)


@pytest.mark.parametrize(("total", "reply_tokens"), [(None, 3), (10, 3), (510, 503)])
def test_reasoning_that_only_the_total_shows_is_counted(api, total, reply_tokens):
    api.answer = lambda messages: body(usage={"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": total})
    assert connect(api)(HELLO, [1], 5, 1.0)[0].usage == (7, reply_tokens)


def test_only_a_refusal_is_the_fault_of_its_request(api):
    chat = connect(api)
    api.answer = lambda messages: int(messages[0]["content"])
    errors = chat([[{"role": "user", "content": status}] for status in ("400", "503")], [1, 1], 5, 1.0)
    assert [isinstance(error, ValueError) for error in errors] == [True, False]


def test_calls_that_nobody_offered_tools_for_stay_text(api):
    api.answer = lambda messages: body(content=None, tool_calls=[{"function": {"name": "insert", "arguments": "{}"}}])
    (reply,) = connect(api)(HELLO, [1], 5, 1.0)
    assert reply.text == '<tool_call>{"name": "insert", "arguments": {}}</tool_call>'
    assert reply.message == {"role": "assistant", "content": reply.text}


def words(messages):
    return sum(len(message["content"].split()) for message in messages)


@pytest.mark.parametrize(
    "count",
    [
        lambda messages: min(words(messages), 4096),
        lambda messages: words(messages if words(messages) < 4096 else messages[2:]),
    ],
    ids=["cuts tokens", "drops old messages"],
)
def test_a_server_that_cuts_the_prompt_stops_the_run(api, count):
    api.answer = lambda messages: body(usage={"prompt_tokens": count(messages)})
    chat = connect(api)

    def ask(length):
        messages = [{"role": role, "content": "word " * length} for role in ("user", "assistant", "user")]
        return chat([messages], [1], 5, 1.0)[0].text

    assert [ask(1300) for _ in range(5)] == ["Go."] * 5 and len(api.requests) == 1 + 5 + 1
    with pytest.raises(UserError, match="OLLAMA_CONTEXT_LENGTH"):
        ask(1400)


def test_a_server_that_always_gives_the_same_count_cuts_nothing(api):
    api.answer = lambda messages: body(usage={"prompt_tokens": 4096})
    assert connect(api)(HELLO, [1], 5, 1.0)[0].text == "Go."


def test_a_task_that_always_fails_is_a_counted_error(api, tmp_path):
    api.answer = lambda messages: 500 if "job 7." in messages[0]["content"] else "go"
    results, _ = evaluated(tmp_path / "out", env=environment(tmp_path, WIN, tasks=100), model=api.url)
    assert (results["n"], results["errors"], results["success"]) == (99, 1, 1)


def test_a_server_that_hangs_is_reported_and_given_up(api, tmp_path, monkeypatch, capsys, release):
    def hang(messages):
        if api.requests[1:]:
            for name, seconds in {"NOTICE": 0.1, "PROBE": 0.3}.items():
                monkeypatch.setattr(f"skillforge.api.{name}_SECONDS", seconds)
            release.wait()
        return "go"

    monkeypatch.setattr("skillforge.api.PATIENCE_SECONDS", 2.0)
    api.answer = hang
    with pytest.raises(UserError, match=r"stopped answering \(no reply in"):
        evaluated(tmp_path / "out", env=environment(tmp_path, WIN), model=api.url)
    assert "for the model: no reply in" in capsys.readouterr().err


def test_one_ctrl_c_ends_a_run_whose_server_hangs(api, tmp_path, release):
    hangs = threading.Event()

    def hang(request):
        if api.requests[1:]:
            hangs.set()
            release.wait()

    api.objection = hang
    args = as_args(env=environment(tmp_path, WIN), model=api.url, out=tmp_path / "out")
    with subprocess.Popen(command("evaluate.py", *args)) as process:
        try:
            assert hangs.wait(300)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()


# --- Keys ---


@pytest.fixture
def keys(monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name in ("OPENAI_API_KEY", "A", "B"):
        monkeypatch.setenv(name, f"key of {name}")


@pytest.mark.parametrize(
    ("url", "gets_it"),
    [
        (OPENAI, True),
        ("https://eu.api.openai.com:443/v1", True),
        ("http://api.openai.com/v1", False),
        ("https://api.openai.com:8443/v1", False),
        ("https://api.openai.com.example/v1", False),
        ("http://localhost:8000/v1", False),
        ("http://localhost:9000/v1", True),
    ],
)
def test_the_default_key_is_for_openai_and_its_base_url(keys, monkeypatch, url, gets_it):
    monkeypatch.setenv("OPENAI_BASE_URL", "http://localhost:9000/v1/")
    assert key_for(url, None, vars(ModelFlags(model=url))) == ("key of OPENAI_API_KEY" if gets_it else "")
    assert key_for(url, None, vars(ModelFlags(model=url, api_key_variable="OPENAI_API_KEY")))


@pytest.mark.parametrize(
    ("flags", "key"),
    [
        ({"model": "http://here:1/other/v1"}, "key of A"),
        ({"model": "http://here:2/v1"}, ""),
        ({"model": "http://there:1/v1"}, ""),
        ({"model": "https://here:1/v1"}, ""),
        ({"model": "local", "executor": "http://there:1/v1"}, ""),
        ({"model": "local", "teacher": "policy"}, "key of A"),
        ({"model": "local", "teacher": "http://there:1/v1"}, ""),
        ({"model": "local", "teacher": "http://there:1/v1", "teacher_key_variable": "B"}, "key of A"),
    ],
)
def test_a_named_key_is_for_one_server(keys, flags, key):
    judge = "http://here:1/v1"
    assert key_for(judge, None, flags | {"judge": judge, "api_key_variable": "A"}) == key


def test_another_server_gets_nothing_that_is_meant_for_openai(api, tmp_path, monkeypatch):
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private\nauthorization: Bearer private")
    evaluated(tmp_path / "out", env=environment(tmp_path, WIN, tasks=1), model=api.url)
    assert len(api.headers) > len(api.requests) and "private" not in str(api.headers)

    monkeypatch.setenv("OPENAI_BASE_URL", api.url)
    connect(api)
    assert {"openai-organization", "x-gateway"} <= {name.lower() for name, _ in api.headers[-1]}


@pytest.mark.parametrize("role", ["judge", "curator"])
def test_a_role_on_another_server_needs_a_key_of_its_own(api, other_api, tmp_path, keys, role):
    other_api.objection = lambda request: None if other_api.keys[-1] == "Bearer key of B" else 401
    flags = {"env": environment(tmp_path, WIN, tasks=1), "model": api.url, "api_key_variable": "A", role: other_api.url}
    flags |= {"memory": "memp", "orders": 1}
    with pytest.raises(UserError, match=f"--{role}-key-variable"):
        evaluated(tmp_path / "out", **flags)
    evaluated(tmp_path / "out", **flags, **{f"{role}_key_variable": "B"})
    assert "key of A" not in str(other_api.headers) and set(api.keys) == {"Bearer key of A"}


def test_a_401_names_the_flag_and_not_the_key(api, keys):
    api.answer = lambda messages: 401
    with pytest.raises(UserError, match="--api-key-variable") as refusal:
        connect(api, api_key_variable="A")
    assert "key of A" not in str(refusal.value)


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
