"""A run that breaks keeps what it has paid for, says that it is incomplete, and ends as an unbroken one would."""

import hashlib
import json

import pytest
from helpers import SMALL, environment, evaluated, rows_of

import forge
from skillforge import Library, Skill, UserError, files
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.journal import Journal

TWO_TURNS = (
    "self.turns = getattr(self, 'turns', 0) + 1\nreturn Step('On.', done=self.turns == 2, success=self.number % 2)"
)


def answer(messages):
    return f"Rule: Think of number {sum(map(ord, str(messages)))}."


def real_calls(api):
    return [request for request in api.requests if request["messages"][0]["content"] != "Say OK."]


def run_evaluate(out, **flags):
    return evaluated(out, **flags)


def run_seed(out, **flags):
    forge.run_seed(Seed(out=out, episodes=8, general=2, **flags))
    return Library.load(out), rows_of(out / "episodes.jsonl")


def run_evolve(out, **flags):
    Library([Skill("s1", "Calm", "Be calm.")]).save(out.with_name("skills.json"))
    small = {"steps": 2, "tasks_per_step": 2, "group_size": 2, "skills": out.with_name("skills.json")}
    forge.run_evolve(Evolve(out=out, **small | flags))
    return Library.load(out), files.read_json(out / "comparison.json")["after"]


@pytest.mark.parametrize("status", [400, 503])
@pytest.mark.parametrize(("command", "calls"), [(run_evaluate, 12), (run_seed, 12), (run_evolve, 12), (run_evolve, 52)])
def test_no_answered_call_is_made_again(api, tmp_path, command, calls, status):
    flags = {"env": environment(tmp_path, TWO_TURNS), "model": api.url, "concurrency": 1, "resume": True}
    api.answer = answer
    whole = command(tmp_path / "whole", **flags)
    needed = len(real_calls(api))

    api.requests.clear()
    api.answer = lambda messages: status if len(real_calls(api)) > calls else answer(messages)
    with pytest.raises(UserError, match="--resume"):
        command(tmp_path / "broken", **flags)
    api.requests.clear()
    api.answer = answer
    assert command(tmp_path / "broken", **flags) == whole
    assert calls + len(real_calls(api)) == needed
    assert not (tmp_path / "broken/unfinished").exists()


def test_errors_mark_the_result_keep_a_traceback_and_are_played_again(api, tmp_path, capsys):
    step = "assert self.number < 2 or (HERE / '.mended').exists(), 'the till is down'\nreturn Step('', done=True)"
    env = environment(tmp_path, step)
    with pytest.raises(UserError, match="6 of 8"):
        evaluated(tmp_path / "out", env=env, model=api.url)
    assert "INCOMPLETE" in capsys.readouterr().out
    assert files.read_json(tmp_path / "out/results.json")["incomplete"]
    assert 'own_environment.py", line' in (tmp_path / "out/traceback.txt").read_text()

    (tmp_path / ".mended").touch()
    results, _ = evaluated(tmp_path / "out", env=env, model=api.url)
    assert (results["n"], results["incomplete"]) == (8, False)


def test_episodes_that_were_kept_under_another_limit_do_not_count(api, tmp_path, capsys):
    flags = {"env": environment(tmp_path, TWO_TURNS), "model": api.url, "batch_size": 1}
    api.answer = lambda messages: 503 if len(api.requests) > 4 else "go"
    with pytest.raises(UserError, match="--resume"):
        evaluated(tmp_path / "out", max_turns=1, **flags)
    api.answer = lambda messages: "go"
    assert evaluated(tmp_path / "out", max_turns=2, **flags)[0]["turns"] == 2
    assert "--max-turns has changed" in capsys.readouterr().out


def test_at_a_share_of_0_one_error_fails_the_run(api, tmp_path):
    env = environment(tmp_path, "return Step('', done=True, score=1 / self.number)")
    assert evaluated(tmp_path / "borne", env=env, model=api.url)[0]["incomplete"]
    with pytest.raises(UserError, match="1 of 8"):
        evaluated(tmp_path / "strict", env=env, model=api.url, max_error_share=0.0)


def test_pre_retirement_plays_only_what_is_missing(warm, tmp_path):
    step = """
    if self.number == 5 and (HERE / ".stop").exists():
        raise KeyboardInterrupt
    with (HERE / "played.log").open("a") as log:
        log.write(f"{self.number}\\n")
    return Step("", done=True, success=len(action) % 2)
    """
    Library([Skill("s1", "Calm", "Be calm.")]).save(tmp_path / "skills.json")
    flags = {"env": environment(tmp_path, step), "skills": tmp_path / "skills.json", "episodes": 8, "batch_size": 1}

    def played(out):
        forge.run_pre_retire(forge.PreRetire(model=warm, out=out, resume=True, **SMALL | flags))
        return [row | {"rows": [tokens["ids"] for tokens in row["rows"]]} for row in rows_of(out / "episodes.jsonl")]

    whole = played(tmp_path / "whole")
    (tmp_path / ".stop").touch()
    with pytest.raises(KeyboardInterrupt):
        played(tmp_path / "broken")
    assert len((tmp_path / "played.log").read_text().split()) > 8
    (tmp_path / ".stop").unlink()
    assert played(tmp_path / "broken") == whole
    assert len((tmp_path / "played.log").read_text().split()) == 16


@pytest.mark.parametrize("lost_call", [3, 17], ids=["in play", "of the teacher"])
def test_seed_is_incomplete_after_an_outage_and_resume_completes_it(api, tmp_path, capsys, lost_call):
    flags = {"env": environment(tmp_path, TWO_TURNS), "model": api.url, "concurrency": 1, "resume": True}
    api.answer = answer
    whole = run_seed(tmp_path / "whole", **flags)
    missed = real_calls(api)[lost_call]

    api.objection = lambda request: 503 if request == missed else None
    if lost_call < 16:
        run_seed(tmp_path / "broken", **flags)
        assert "INCOMPLETE" in capsys.readouterr().out
    else:
        with pytest.raises(UserError, match="incomplete: the teacher failed 1 of 2"):
            run_seed(tmp_path / "broken", **flags)
    api.objection = lambda request: None
    assert run_seed(tmp_path / "broken", **flags) == whole
    assert "already finished" not in capsys.readouterr().out
    run_seed(tmp_path / "broken", **flags)
    assert "already finished" in capsys.readouterr().out


def test_a_reply_that_an_earlier_release_kept_has_its_calls(tmp_path):
    calls = [{"id": "a", "type": "function", "function": {"name": "pay", "arguments": "{}"}}]
    text = 'Now.<tool_call>{"name": "pay", "arguments": {}}</tool_call>'
    record = {"text": text, "finished": True, "usage": [7, 3], "tool_calls": calls, "kept": False}
    key = hashlib.sha256(json.dumps([None, {"model": "only"}]).encode()).hexdigest()
    files.write_jsonl(tmp_path / "unfinished/old.jsonl", [[key, record]])
    message = Journal(tmp_path).reply_to({"model": "only"}).message
    assert message == {"role": "assistant", "content": "Now.", "tool_calls": calls}
