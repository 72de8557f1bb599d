"""`forge.py seed --from`, and a library in a user's own program."""

import json
import re
import subprocess
import sys

import pytest
from helpers import ROOT, evaluated

from skillforge import Library, Skill, UserError
from skillforge.frozen.logs import read_logs
from skillforge.frozen.seed import Seed, run_seed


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


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"task": "a", "steps": [{"action": "b"}]}', "how it ended"),
        ('{"task": "a", "steps": [{"action": "b"}], "score": 70}', "from 0 to 1"),
        ('{"task": "a", "steps": [{"action": "b"}], "score": NaN}', "from 0 to 1"),
        ('{"task": "a", "steps": [{}], "success": true}', "no `action`"),
        ('{"messages": "hello", "success": true}', "list of objects"),
        ("[1]", "not a JSON object"),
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


def test_the_readmes_program_runs_without_torch(tmp_path):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)
    assert len(program.splitlines()) <= 10
    (tmp_path / "runs/evolve").mkdir(parents=True)
    Library([Skill("s1", "Refunds", "Look the order up first.")]).save(tmp_path / "runs/evolve/skills.json")
    before = f"import sys; sys.path.insert(0, {str(ROOT)!r}); my_agent = lambda prompt: 'Look the order up' in prompt\n"
    after = "assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", before + program + after], cwd=tmp_path, check=True)
    (skill,) = Library.load(tmp_path / "skills.json").skills
    assert (skill.uses, skill.successes) == (1, 1)
