"""A judge for free text, and what `seed` and `evolve` will spend."""

import json
import re

import pytest
from helpers import SMALL, evaluated

from forge import run_evolve, run_seed
from skillforge import UserError, files
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed


@pytest.fixture
def free_text(tmp_path, api, other_api):
    """The agent is right in other words about even rooms, and wrong about odd ones."""
    rows = [{"question": f"Where is room {n}?", "answer": f"It is behind the door number {n}."} for n in range(100)]
    files.write_jsonl(tmp_path / "rooms.jsonl", rows)

    def agent(messages):
        number = re.search(r"room (\d+)", messages[0]["content"])
        if "Write one better rule" in messages[0]["content"] or not number:
            return "Rule: Look at the doors."
        return "I do not know." if int(number[1]) % 2 else f"Go on.\nTake door {number[1]}."

    api.answer = agent
    other_api.answer = lambda messages: "Yes." if "Take door" in messages[0]["content"] else "No."
    return {"env": "answers", "data": tmp_path / "rooms.jsonl", "model": api.url, "think": False}


def test_a_judge_scores_other_wordings_and_without_one_the_user_is_told(free_text, other_api, tmp_path, capsys):
    assert evaluated(tmp_path / "exact", split="train", **free_text)[0]["success"] == 0
    assert capsys.readouterr().out.count("A judge is needed") == 1
    results, episodes = evaluated(tmp_path / "judged", split="train", judge=other_api.url, **free_text)
    assert all(each["success"] == (int(re.search(r"\d+", each["task"]["goal"])[0]) % 2 == 0) for each in episodes)
    assert results["evaluated"]["scored_by"] == "judge" and "A judge is needed" not in capsys.readouterr().out
    assert json.loads(other_api.requests[-1]["messages"][0]["content"].rpartition("}")[0] + "}")["right_answers"]


def test_the_judges_calls_are_inside_the_budget(free_text, api, other_api, tmp_path):
    flags = free_text | {"judge": other_api.url, "episodes": 20, "general": 1, "out": tmp_path / "out"}
    with pytest.raises(UserError, match="budget is spent"):
        run_seed(Seed(max_calls=30, **flags))
    assert len(api.requests) + len(other_api.requests) <= 30
    with pytest.raises(UserError, match="keep --judge as it was"):
        run_seed(Seed(resume=True, **flags | {"judge": None}))
    run_seed(Seed(resume=True, **flags))
    assert files.read_json(tmp_path / "out/usage.json")["calls"] == len(api.requests) + len(other_api.requests)


def test_a_judge_is_refused_where_there_is_no_free_text(api, tmp_path):
    with pytest.raises(UserError, match="there is none here"):
        run_evolve(Evolve(model=api.url, judge=api.url, out=tmp_path, **SMALL))


@pytest.mark.parametrize(("kind", "run"), [(Seed, run_seed), (Evolve, run_evolve)])
def test_a_dry_run_bounds_each_roles_calls_and_names_its_server(kind, run, free_text, api, other_api, tmp_path, capsys):
    flags = free_text | {"judge": other_api.url, "out": tmp_path / "out"} | ({"steps": 3} if kind is Evolve else {})
    run(kind(dry_run=True, **flags))
    plan = capsys.readouterr().out
    assert not api.requests and not other_api.requests and not (tmp_path / "out").exists()
    assert f"The judge at 127.0.0.1:{other_api.server_port} is sent tasks, their right answers" in plan
    most = dict(re.findall(r"(?m)^(agent|teacher|judge) +(?:\d+ to )?(\d+) ", plan))
    run(kind(**flags))
    assert int(most["agent"]) * 0.8 <= len(api.requests) <= int(most["agent"]) + int(most["teacher"]) + 2
    assert len(other_api.requests) <= int(most["judge"]) + 1


@pytest.mark.parametrize(("max_calls", "spent"), [(300, 0), (2000, 45)])
def test_a_budget_too_small_for_one_cycle_is_refused_before_it_is_spent(max_calls, spent, api, tmp_path):
    """A smithy episode may take one call, and these take five."""
    api.answer = lambda messages: "wait"
    with pytest.raises(UserError, match=f"--max-calls {max_calls} is too small for one forging cycle"):
        run_evolve(Evolve(model=api.url, max_calls=max_calls, think=False, out=tmp_path))
    assert len(api.requests) <= spent
