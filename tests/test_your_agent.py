"""`skillforge.measure` and `skillforge.evolve`, around a function."""

import asyncio
import random
import re
import subprocess
import sys
import threading

import pytest
from helpers import ROOT
from rules_simulation import RULES, WAYS, Depot

import skillforge
from skillforge import Library, Outcome, Skill, Task, UserError, files

TRAIN, TEST = Depot().tasks("train"), Depot().tasks("test")[::5]


class Clerk:
    """It obeys a rule about its goods, and otherwise guesses."""

    def __init__(self, fails=lambda call: False):
        self.calls = 0
        self.fails = fails
        self.rng = random.Random(0)

    def __call__(self, task, skills):
        self.calls += 1
        if self.fails(self.calls):
            raise OSError("The line is down.")
        goods = task.id.split()[1]
        advised = re.search(rf"send {goods} by (\w+)", skills)
        way = advised[1] if advised else self.rng.choice(WAYS)
        return Outcome(way == RULES[goods], f"ship by {way}", f"Always send {goods} by {RULES[goods]}.")


def repeat_feedback(request):
    return "Rule: " + re.findall("Feedback: (.*)", request)[-1]


def evolve(run, out, **changes):
    return skillforge.evolve(run, **{"train": TRAIN, "teacher": repeat_feedback, "out": out} | changes)


def test_measure_tells_a_helpful_a_harmful_and_a_useless_skill_apart(capsys):
    library = Library([Skill(name, name.title(), f"Be {name}.") for name in ("good", "bad", "idle")])
    rng = random.Random(0)

    def run(task, skills):
        return rng.random() < 0.5 + 0.3 * ("good" in skills) - 0.3 * ("bad" in skills)

    effects = skillforge.measure(run, [f"Task {number}." for number in range(100)], skills=library)
    assert {name: effect.verdict for name, effect in effects.items()} == {
        "good": "helps",
        "bad": "harms",
        "idle": "undecided",
    }
    assert effects["good"].low < 0.3 < effects["good"].high and effects["good"].runs == 400
    assert "400 of 400 runs, 0 errors" in capsys.readouterr().out and not library.skills[0].lift.weight


def test_measures_interval_covers_a_planted_effect_in_about_19_of_20_seeds():
    library = Library([Skill("s1", "Look", "Look first.")])
    rng = random.Random(0)

    def run(task, skills):
        return rng.random() < int(task.goal) / 100 + 0.2 * bool(skills)

    effects = [skillforge.measure(run, map(str, range(40)), library, seed=seed)["s1"] for seed in range(100)]
    assert sum(effect.low <= 0.2 <= effect.high for effect in effects) >= 90


def test_evolve_writes_the_first_skills_and_a_second_call_pays_nothing(tmp_path, capsys):
    clerk = Clerk()
    library = evolve(clerk, tmp_path, test=TEST, max_runs=1100)
    compared = files.read_json(tmp_path / "comparison.json")
    assert compared["after"]["success"] >= 0.9 and compared["difference"]["low"] > 0
    assert clerk.calls == files.read_json(tmp_path / "usage.json")["runs"] <= 1100
    assert "+Always send tea by rail." in capsys.readouterr().out and Library.load(tmp_path) == library
    assert evolve(lambda *_: 1 / 0, tmp_path, test=TEST, max_runs=1100, teacher=lambda _: 1 / 0) == library


def test_the_teachers_answers_become_examples_once_the_agent_wins_with_them(tmp_path):
    requests = []

    def run(task, skills):
        """It copies the way from an example about the same goods."""
        goods = task.id.split()[1]
        shown = re.search(rf"{goods}.*: (ship by \w+)", skills)
        answer = shown[1] if shown else "ship by magic"
        told = [{"role": "system", "content": f"Run the depot.{skills}"}, {"role": "user", "content": task.goal}]
        return Outcome(answer == f"ship by {RULES[goods]}", [*told, {"role": "assistant", "content": answer}])

    def teacher(request):
        requests.append(request)
        (goods,) = {task.id.split()[1] for task in TRAIN if request.endswith(task.goal)}
        return "ship by luck" if goods == "tea" else f"ship by {RULES[goods]}"

    settings = {"teacher": teacher, "teacher_request": "example", "top_k": 3, "group_size": 2, "admit_odds": 2}
    library = evolve(run, tmp_path, max_runs=700, **settings)
    assert len(library.live()) >= 3 and "luck" not in str(library.skills)
    assert all(
        run(task, skillforge.as_prompt([skill])).score
        for skill in library.live()
        for task in TRAIN
        if task.goal == skill.title
    )
    assert all(request.startswith("Run the depot.") and "Skills:" not in request for request in requests)
    assert files.read_json(tmp_path / "usage.json")["runs"] <= 700
    assert evolve(lambda *_: 1 / 0, tmp_path, max_runs=700, **settings | {"teacher": lambda _: 1 / 0}) == library


def test_an_interrupted_call_goes_on_within_the_same_budget(tmp_path):
    clerk = Clerk()

    def interrupted(task, skills):
        if clerk.calls == 200:
            raise KeyboardInterrupt
        return clerk(task, skills)

    with pytest.raises(KeyboardInterrupt):
        evolve(interrupted, tmp_path / "broken", max_runs=400)
    resumed = evolve(clerk, tmp_path / "broken", max_runs=400)
    assert clerk.calls == 384 and resumed == evolve(Clerk(), tmp_path / "whole", max_runs=400)


def test_an_exception_is_a_counted_error_and_is_not_paid_for_again(tmp_path):
    clerk = Clerk(fails=lambda call: call % 10 == 0)
    library = evolve(clerk, tmp_path, max_runs=400)
    assert files.read_json(tmp_path / "usage.json") == {"runs": 384, "errors": 38} and library.live()
    assert "The line is down." in (tmp_path / "traceback.txt").read_text()
    assert evolve(clerk, tmp_path, max_runs=400) == library and clerk.calls == 384


def test_a_broken_agent_stops_the_run_soon_and_retries_never_pass_max_runs(tmp_path):
    clerk = Clerk(fails=lambda call: call <= 10 or call % 3 == 0)
    library = Library([Skill("s1", "Look", "Look first.")])
    with pytest.raises(UserError, match=r"keeps failing .*line is down"):
        skillforge.measure(clerk, TRAIN, library, out=tmp_path, max_runs=60)
    assert clerk.calls == 10
    for _ in range(2):
        skillforge.measure(clerk, TRAIN, library, out=tmp_path, max_runs=60)
    assert clerk.calls == 60


def test_async_runs_go_side_by_side_on_one_loop_also_inside_a_running_one():
    loops = set()
    together = asyncio.Barrier(4)

    async def run(task, skills):
        loops.add(asyncio.get_running_loop())
        await asyncio.wait_for(together.wait(), 30)
        return 0.75 if skills else 0.25

    async def notebook():
        return skillforge.measure(run, list("abcdefgh"), Library([Skill("s1", "Look", "Look first.")]), concurrency=4)

    assert asyncio.run(notebook())["s1"].lift == 0.5 and len(loops) == 1


def test_by_default_the_function_runs_in_the_callers_thread():
    threads = set()
    library = Library([Skill("s1", "Look", "Look first.")])
    skillforge.measure(lambda *_: threads.add(threading.current_thread()) or True, ["a"], library)
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": "one task"}, "list of strings"),
        ({"train": [Task("1", "a"), Task("1", "b")]}, "same id"),
        ({"test": TRAIN[:1]}, "share a task"),
        ({"max_runs": 100}, "at least 320"),
        ({"group_sise": 4}, "no setting 'group_sise'"),
        ({"group_size": 1}, "with and without"),
    ],
)
def test_bad_input_is_refused_before_any_run(changes, message, tmp_path):
    clerk = Clerk()
    with pytest.raises(UserError, match=message):
        evolve(clerk, tmp_path / "out", **changes)
    assert clerk.calls == 0 and not (tmp_path / "out").exists()


def test_a_folder_that_holds_something_else_is_left_alone(tmp_path):
    (tmp_path / "skills.json").write_text("mine")
    with pytest.raises(UserError, match="holds something else"):
        evolve(Clerk(), tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize("result", [None, "yes", 7, float("nan"), Outcome(-1)])
def test_a_result_that_is_no_score_is_refused_at_once(result, tmp_path):
    with pytest.raises(UserError, match="score from 0 to 1"):
        evolve(lambda *_: result, tmp_path)
    assert files.read_json(tmp_path / "usage.json")["runs"] == 1


def test_a_teacher_that_never_answers_stops_the_run(tmp_path):
    with pytest.raises(UserError, match=r"answered no call .*ZeroDivisionError"):
        evolve(Clerk(), tmp_path, teacher=lambda _: 1 / 0)


def test_the_manuals_example_runs_without_torch(api, tmp_path):
    api.answer = lambda messages: "Rule: Answer in capitals."
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/your-agent.md").read_text(), re.S)[1]
    before = f"""
import sys
URL, system_prompt, tasks = {api.url!r}, "", [f"Say {{word}} {{n}}." for word in "abc" for n in range(9)]
def my_agent(system, goal):
    answer = goal.upper() if "capitals" in system else goal
    return answer, [{{"role": "user", "content": goal}}, {{"role": "assistant", "content": answer}}]
grade = str.isupper
"""
    Library([Skill("s1", "Kind", "Be kind.")]).export(tmp_path / "skills")
    after = "assert 'torch' not in sys.modules and 'capitals' in library.live()[0].principle"
    environment = {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, "-c", before + program + after], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


def test_around_an_agent_of_the_openai_agents_sdk(api, other_api, tmp_path):
    agents = pytest.importorskip("agents", reason="pip install openai-agents")
    import openai

    agents.set_tracing_disabled(True)
    model = agents.OpenAIChatCompletionsModel("only", openai.AsyncOpenAI(base_url=api.url, api_key="none"))

    @agents.function_tool
    def ship(goods: str, way: str) -> str:
        return "It arrives." if RULES[goods] == way else f"Error: {goods} goes only by {RULES[goods]}."

    def answer(messages):
        if messages[-1]["role"] == "tool":
            return messages[-1]["content"]
        goods = re.search(r": (\w+)", messages[-1]["content"])[1]
        advised = re.search(rf"{goods} goes only by (\w+)", messages[0]["content"])
        call = {"name": "ship", "arguments": f'{{"goods": "{goods}", "way": "{advised[1] if advised else "post"}"}}'}
        return {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": call}]}

    async def run(task, skills):
        agent = agents.Agent(name="Clerk", instructions=f"Ship it.\n{skills}", model=model, tools=[ship])
        result = await agents.Runner.run(agent, task.goal)
        return Outcome(result.final_output == "It arrives.", trace=result.to_input_list())

    api.answer = answer
    other_api.answer = lambda messages: "".join(re.findall(r"Error: (.*?\.)", messages[0]["content"])[:1]) or "Hello."
    train = [task for task in TRAIN if task.id.split()[1] in ("tea", "glass", "wool")]
    library = evolve(run, tmp_path, train=train, teacher=other_api.url, max_runs=200, tasks_per_step=8, concurrency=4)
    assert "tea goes only by rail." in [skill.principle for skill in library.live()]
    assert 'ship({"goods": "tea", "way": "post"})' in (tmp_path / "teacher.jsonl").read_text().replace("\\", "")
