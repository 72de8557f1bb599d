"""A key or a password reaches no file of a run, and no message."""

from dataclasses import replace

import pytest
from helpers import environment

import evaluate
from skillforge import files
from skillforge.chat import connect_teacher
from skillforge.config import launch
from skillforge.episodes import UserError
from skillforge.frozen.seed import Seed
from skillforge.masking import hide_secrets, without_secrets


@pytest.mark.parametrize(
    "text",
    [
        "password=hunter2",
        "db_password_2=hunter2",
        "pw=hunter2",
        "DB_PASS=a hunter2 & more",
        "db=postgresql://ann:hunter2@localhost/shop",
        "db=postgresql://ann:p@hunter2@localhost/shop",
        "dsn=host=localhost password=hunter2 user=ann",
        "retriever=http://localhost/search?api_key=hunter2",
        '{"api_key": "hunter2"}',
        '{"extra_headers": {"Authorization": "Bearer hunter2"}}',
        '{"extra_headers": {"X-Gateway": "hunter2A1b2C3d4E5f6G7h8"}}',
        '{"gateway": "sk-hunter2-0123456789"}',
        "mine=--env-options token=hunter2 --kl 0",
        """--api-options '{"accessToken": "hunter2"}'""",
        "API_KEY = 'hunter2'",
        'API_KEY: str = "hunter2"',
    ],
)
def test_a_secret_is_hidden_once_and_another_gives_another_mask(text):
    hidden = hide_secrets(text)
    assert "hunter2" not in hidden and hide_secrets(hidden) == hidden
    assert hide_secrets(text.replace("hunter2", "hunter3")) != hidden


@pytest.mark.parametrize(
    "text",
    [
        '{"max_tokens": 100, "reasoning_effort": "low", "seed": null}',
        "passages=2",
        "--api-key-variable=MINE",
        "bypass=yes",
        "OPENAI_API_KEY",
        "http://localhost:8000/v1",
        "meta-llama/Meta-Llama-3.1-8B-Instruct",
        "/cache/snapshots/12fd25f77366fa6b3b4b768ec3050bf629380bac",
    ],
)
def test_other_text_stays(text):
    assert hide_secrets(text) == text


def test_code_keeps_its_keyword_arguments_and_settings_are_hidden_by_name():
    assert hide_secrets("sorted(rows, key=len)", is_code=True) == "sorted(rows, key=len)"
    assert "hunter2" not in str(without_secrets({"settings": {"password": "hunter2", "size": 3}}))
    assert "4711" not in without_secrets('{"pin": 4711}')


def test_no_file_of_a_run_holds_one_and_a_resume_still_compares_them(api, tmp_path):
    own = """
    def __init__(self, data, password=""):
        self.settings = {"password": password}
        self.API_KEY = "hunter2-in-source"
    """
    step = """
    if self.number == 0:
        raise OSError("cannot reach postgresql://ann:hunter2@localhost")
    return Step("Over.", done=True)
    """
    api.answer = lambda messages: "go"
    flags = evaluate.Evaluate(env=environment(tmp_path, step, own), model=api.url, out=tmp_path / "out", resume=True)
    flags = replace(flags, env_options=("password=hunter2",), api_options='{"api_key": "hunter2"}')
    evaluate.main(replace(flags))
    assert api.requests[-1]["api_key"] == "hunter2" and (flags.out / "traceback.txt").exists()
    assert [path.name for path in flags.out.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
    evaluate.main(replace(flags))
    with pytest.raises(UserError, match="was run with --env-options") as refusal:
        evaluate.main(replace(flags, env_options=("password=hunter3",)))
    assert "hunter" not in str(refusal.value)

    config = files.read_json(flags.out / "config.json")  # as earlier releases stored it
    config["flags"]["env_options"] = ["password=hunter2"]
    files.write_json(flags.out / "config.json", config)
    evaluate.main(replace(flags))
    assert "hunter2" not in (flags.out / "config.json").read_text()


def test_an_error_message_holds_none():
    def fail(flags):
        raise UserError("cannot reach http://ann:hunter2@localhost")

    with pytest.raises(SystemExit, match=r"cannot reach http://\[hidden-\w+\]@localhost"):
        launch({evaluate.Evaluate: fail}, "", ["--out", "unused"])


def test_a_key_in_the_agents_options_does_not_reach_a_teacher_on_another_server(api):
    for model, sent in ((api.url, True), ("http://127.0.0.1:1/v1", False)):
        flags = Seed(model=model, teacher=api.url, out="unused", api_options='{"gate": "hunter2", "top_p": 0.5}')
        connect_teacher(flags, flags)
        assert ("gate" in api.requests[-1], api.requests[-1]["top_p"]) == (sent, 0.5)


@pytest.mark.parametrize("options", ['{"gate": "sesame"}', '{"keys": ["sesame"]}', '{"a": {"token": "\\"sesame"}}'])
def test_a_request_may_hold_one_under_any_name(options):
    hidden = without_secrets(options)
    assert "sesame" not in hidden and without_secrets(hidden) == hidden
    assert without_secrets(options.replace("sesame", "barley")) != hidden


def test_a_requests_standard_fields_and_the_name_of_a_keys_variable_stay():
    flags = {"api_options": '{"reasoning":{"effort":"low"},"stop":["."],"top_k":5}', "api_key_variable": "MINE"}
    assert without_secrets(flags) == flags


def test_an_error_may_quote_one_without_its_name_and_a_traceback_holds_no_source(api, tmp_path):
    own = """
    API_KEY = "sesame-in-source"
    def __init__(self, data, password=""):
        Own.given = password
    """
    step = """
    if self.number == 0:
        raise OSError(f"{Own.API_KEY} and {Own.given} were refused", len("sesame-unnamed"))
    return Step("Over.", done=True)
    """
    api.answer = lambda messages: "go"
    out = tmp_path / "out"
    env = environment(tmp_path, step, own)
    evaluate.main(evaluate.Evaluate(env=env, model=api.url, out=out, env_options=("password=sesame-in-flag",)))
    assert "were refused" in (out / "traceback.txt").read_text()
    assert [path.name for path in out.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()] == []
