"""`forge.py seed` and `evolve`, with a scripted agent behind a local OpenAI-compatible server."""

import re
import subprocess

import pytest
from helpers import SMALL, as_args, command, environment, rows_of, run

import envs
from forge import run_evolve, run_seed
from skillforge import files
from skillforge.config import RunFlags
from skillforge.episodes import UserError
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.skills import Library, Skill

DOORS = """
from skillforge import Benchmark, Step, Task

class Door:
    def __init__(self, key):
        self.key = key
    def reset(self):
        return Step("Which way?")
    def step(self, action):
        return Step("It was " + self.key, done=True, success=action == self.key)

class Doors(Benchmark):
    def __init__(self, data, key="left"):
        self.key = key
    def tasks(self, split):
        marker = "practice" if split == "train" else "SECRET"
        return [Task(f"{split}{n}", f"Open {marker} door {n}.", "ab"[n % 2]) for n in range(12)]
    def start(self, task):
        return Door(self.key)
"""


def agent(messages):
    """Goes left, unless a skill or an odd door sends it right. As a teacher it writes a new rule each time."""
    text = messages[0]["content"]
    if text.startswith("An agent plays"):
        return f"Rule: Think of number {sum(map(ord, text))}."
    return "right" if "Go right" in text or re.search(r"door (1|2)\.", text) else "left"


@pytest.fixture
def settings(api, tmp_path):
    api.answer = agent
    (tmp_path / "doors.py").write_text(DOORS)
    skills = [{"title": "Door", "principle": "Go right to open a door."}, {"title": "Calm", "principle": "Be calm."}]
    files.write_json(tmp_path / "skills.json", skills)
    return {
        "env": str(tmp_path / "doors.py"),
        "model": api.url,
        "out": tmp_path / "out",
        "resume": True,
        "think": False,
    }


def evolved(settings, **changes):
    small = {"skills": settings["out"].with_name("skills.json"), "steps": 4, "tasks_per_step": 4, "forge_every": 2}
    run_evolve(Evolve(**settings | small | changes))
    return files.read_json((settings | changes)["out"] / "comparison.json")


def test_evolve_retires_the_harmful_skill_and_shows_the_gain(settings, api, capsys):
    result, out = evolved(settings), settings["out"]
    bad, calm, *children = Library.load(out / "skills.json").skills
    assert (bad.state, calm.state, calm.lift.verdict()) == ("retired", "active", "not enough evidence")
    assert children and all(child.uses for child in children)
    assert (result["before"]["success"], result["after"]["success"]) == (0, 10 / 12) and result["difference"]["low"] > 0
    calls = len(api.requests)
    assert result["usage"] == {
        "calls": calls,
        "prompt_tokens": 7 * calls,
        "reply_tokens": 3 * calls,
        "uncounted_calls": 0,
    }
    assert re.search(r"before 0.0%, after 83.3%.* better", capsys.readouterr().out)
    assert "SECRET" not in str(rows_of(out / "teacher.jsonl") + rows_of(out / "samples.jsonl"))


def test_without_a_teacher_the_harmful_skill_leaves_by_its_lift(settings):
    evolved(settings, max_mutations=0)
    bad, calm = Library.load(settings["out"] / "skills.json").skills
    assert (bad.state, bad.lift.verdict(), calm.state) == ("retired", "harms", "active")


@pytest.mark.parametrize("limit", [{"max_calls": 165}, {"max_total_tokens": 1650}])
def test_the_budget_leaves_room_for_the_comparison_and_a_larger_one_goes_on(settings, limit):
    settings |= {"max_mutations": 1, "new_skills": 0}
    short = evolved(settings, steps=8, **limit)
    assert 2 < short["steps"] < 8 and short["usage"]["calls"] <= 165 and short["after"]["n"] == 12
    evolved(settings, steps=8)
    evolved(settings, steps=8, out=settings["out"].with_name("whole"))
    assert Library.load(settings["out"] / "skills.json") == Library.load(
        settings["out"].with_name("whole") / "skills.json"
    )


def test_no_call_is_made_past_the_budget(settings, api):
    with pytest.raises(UserError, match="budget is spent"):
        evolved(settings, max_calls=11, library="fixed")
    assert len(api.requests) == 11


def test_the_budget_counts_probes_retries_and_the_calls_of_a_run_that_was_killed(settings, api):
    skills = settings["out"].with_name("skills.json")
    api.answer = lambda messages: 500 if len(api.requests) % 7 == 0 else agent(messages)
    api.objection = lambda request: process.terminate() if len(api.requests) >= 9 else None
    settings["library"] = "fixed"  # else so small a budget is refused
    with subprocess.Popen(command("forge.py", "evolve", *as_args(**settings, skills=skills, max_calls=30))) as process:
        assert process.wait(300) != 0
    api.objection = lambda request: None
    with pytest.raises(UserError, match="budget is spent"):
        evolved(settings, max_calls=30, steps=40, tasks_per_step=16, forge_every=2)
    assert 9 < len(api.requests) <= files.read_json(settings["out"] / "usage.json")["calls"] == 30


def test_a_dead_server_ends_the_run_and_resume_loses_nothing(settings, api):
    api.answer = lambda messages: 500 if len(api.requests) > 60 else agent(messages)
    with pytest.raises(UserError, match="stopped answering"):
        evolved(settings, concurrency=1, batch_size=4)
    api.answer = agent
    assert evolved(settings)["after"]["success"] == 10 / 12
    assert [row["step"] for row in rows_of(settings["out"] / "metrics.jsonl")] == [1, 2, 3, 4]


def test_seed_distils_wins_and_failures_of_training_tasks(settings, api):
    flags = Seed(episodes=12, general=2, per_type=1, **settings)
    api.answer = lambda messages: 500 if messages[0]["content"].startswith("An agent") else agent(messages)
    with pytest.raises(UserError, match="no usable skill"):
        run_seed(flags)
    api.answer, api.requests = agent, []
    run_seed(flags)
    requests = [request["messages"][0]["content"] for request in api.requests[2:]]  # after the two probes
    assert len(requests) == 4 and all(
        "Won with: It was left" in x and "Actions: right" in x and "SECRET" not in x for x in requests
    )
    library = Library.load(settings["out"] / "skills.json")
    assert sorted(str(skill.task_type) for skill in library.skills) == ["None", "None", "a", "b"]


def test_a_run_that_was_begun_under_earlier_defaults_keeps_them(settings):
    old = {"contests": 4, "contest_groups": 100, "tasks_per_step": 8, "group_size": 8, "forge_every": 5}
    evolved(settings, steps=1, **old)
    config = files.read_json(settings["out"] / "config.json")
    del config["flags"]["teacher_tries"]
    files.write_json(settings["out"] / "config.json", config)
    for steps in (2, 3):
        run_evolve(Evolve(**settings | {"steps": steps, "skills": settings["out"].with_name("skills.json")}))
    assert (old | {"teacher_tries": 0}).items() <= files.read_json(settings["out"] / "config.json")["flags"].items()
    assert [row["n"] for row in rows_of(settings["out"] / "metrics.jsonl")] == [64] * 3


def test_evolve_needs_skills_or_a_teacher(settings):
    with pytest.raises(UserError, match="no teacher is asked"):
        evolved(settings, skills=None, max_mutations=0)
    assert not settings["out"].exists()


def test_a_local_model_evolves_its_own_library(warm, tmp_path):
    small = {"steps": 2, "tasks_per_step": 2, "limit": 5, "teacher_tokens": 4, "forge_every": 1, "stable_uses": 1}
    run_evolve(Evolve(model=warm, out=tmp_path, **SMALL | small))
    usage = files.read_json(tmp_path / "usage.json")
    assert usage["prompt_tokens"] > usage["reply_tokens"] >= usage["calls"] >= 42 and not usage["uncounted_calls"]
    assert any(skill.lift.weight for skill in Library.load(tmp_path / "skills.json").skills)


def test_options_reach_the_benchmark_and_a_wrong_one_is_named(settings):
    assert envs.from_flags(RunFlags(out=settings["out"], env=settings["env"], env_options=("key=a=b",))).key == "a=b"
    for options, words in (("ky=1",), "no option 'ky': use key"), (("key",), "KEY=VALUE"), (("data=x",), "KEY=VALUE"):
        with pytest.raises(UserError, match=words):
            envs.from_flags(RunFlags(out=settings["out"], env=settings["env"], env_options=options))


def test_forge_has_the_commands():
    assert {"seed", "evolve", "export"} <= set(re.findall(r"\w+", run("forge.py", "--help").stdout))


def test_a_users_skill_leaves_only_on_evidence_against_it(settings, tmp_path):
    Library([Skill(f"s{n}", f"Topic {n}", f"Mind case {n}.") for n in range(150)]).save(tmp_path / "skills.json")
    evolved(settings, env=environment(tmp_path, "return Step('Done.', done=True, success=True)"), steps=2, group_size=2)
    assert len(Library.load(settings["out"] / "forged.json").live()) == 150


@pytest.mark.parametrize(("cap", "asked"), [(0, False), (1, True)])
def test_the_cap_limits_what_is_added(settings, cap, asked):
    evolved(settings, cap=cap, retire=False, steps=3)
    assert (settings["out"] / "teacher.jsonl").exists() == asked


def without_valid(tmp_path, line):
    tasks = f"""
    def tasks(self, split):
        if split == "valid":
            {line}
        return [Task(f"{{split}} {{n}}", f"Do job {{n}}.") for n in range(5)]
    """
    return environment(tmp_path, "return Step('Done.', done=True)", tasks)


@pytest.mark.parametrize("line", ["return []", "return {}[split]", "raise __import__('skillforge').UserError('no')"])
def test_a_benchmark_without_validation_tasks_gives_training_tasks(settings, tmp_path, capsys, line):
    evolved(settings, env=without_valid(tmp_path, line), steps=1, group_size=2)
    assert "1 training tasks are set aside" in capsys.readouterr().out


@pytest.mark.parametrize(("line", "kind"), [("return {}['question']", KeyError), ("return int('x')", ValueError)])
def test_a_fault_in_the_validation_tasks_is_the_users_traceback(settings, tmp_path, line, kind):
    with pytest.raises(kind) as raised:
        evolved(settings, env=without_valid(tmp_path, line))
    assert raised.traceback[-1].path.name == "own_environment.py"


def test_evolve_stops_for_a_teacher_that_passes_the_probe_and_never_answers(settings, api):
    api.objection = lambda request: 500 if request["messages"][0]["content"].startswith("An agent") else None
    with pytest.raises(UserError, match="the teacher has answered no call"):
        evolved(settings)
    api.objection = lambda request: None
    assert evolved(settings)["after"]["success"] == 10 / 12
    assert {row["outcome"] for row in rows_of(settings["out"] / "teacher.jsonl")} <= {"usable", "copy"}


@pytest.mark.parametrize("status", [400, 500])
def test_a_task_that_the_server_always_fails_stops_neither_evolve_nor_its_resume(settings, api, status):
    api.objection = lambda request: status if "door 3." in request["messages"][0]["content"] else None
    for steps in (3, 4):
        result = evolved(settings, steps=steps, max_mutations=0, group_size=2)
        assert (result["steps"], result["incomplete"], result["after"]["errors"]) == (steps, True, 1)


@pytest.mark.parametrize("own_server", [False, True])
def test_the_teacher_is_probed_with_its_own_temperature(settings, api, other_api, own_server):
    server = other_api if own_server else api
    complaint = (400, {"error": {"message": "invalid temperature: only 1 is allowed for this model"}})
    server.objection = lambda request: None if request.get("temperature", 1) == 1 else complaint
    flags = settings | {"teacher": other_api.url if own_server else "policy", "episodes": 4, "general": 1}
    with pytest.raises(UserError, match=r"""--teacher-options '\{"temperature": null\}'"""):
        run_seed(Seed(**flags))
    assert not settings["out"].exists()
    run_seed(Seed(**flags, teacher_options='{"temperature": null}'))
    assert Library.load(settings["out"]).skills
