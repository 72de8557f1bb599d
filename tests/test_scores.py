"""--reward score, and feedback that only the teacher sees."""

import pytest
from helpers import environment, evaluated, grpo_flags, rows_of

import train_grpo
from forge import run_evolve
from skillforge import Library, Skill, UserError, files
from skillforge.frozen.evolve import Evolve

GRADED = "return Step('Marked.', done=True, score=0.8 if action == 'long' else 0.2, feedback='Too CURT.')"


def agent(messages):
    text = messages[0]["content"]
    if text.startswith("An agent plays"):
        return "Rule: Always write at length, with every detail."
    return "long" if "at length" in text else "short"


def evolved(api, tmp_path, **flags):
    api.answer = agent
    Library([Skill("s1", "Style", "Be brief.")]).save(tmp_path / "skills.json")
    given = {"env": environment(tmp_path, GRADED), "skills": tmp_path / "skills.json", "out": tmp_path / "out"}
    small = {"steps": 8, "tasks_per_step": 4, "forge_every": 2, "stable_uses": 8, "think": False}
    run_evolve(Evolve(model=api.url, reward="score", **given | small | flags))
    return Library.load(tmp_path / "out"), files.read_json(tmp_path / "out/comparison.json")


def test_a_score_decides_fitness_contests_and_the_comparison_where_nothing_is_ever_won(api, tmp_path):
    library, comparison = evolved(api, tmp_path, fitness="ratio", retire_below=0.0)
    _, winner = library.live()  # the same rule, written again, does not get in too
    assert "at length" in winner.principle and winner.fitness(1) == pytest.approx(0.8)
    assert comparison["after"]["success"] == 0 and comparison["difference"]["mean"] == pytest.approx(0.6)

    told = {
        request["messages"][0]["content"].startswith("An agent") for request in api.requests if "CURT" in str(request)
    }
    assert told == {True}


def test_lift_measures_a_difference_of_scores(api, tmp_path):
    Library([Skill("s1", "Style", "Write at length.")]).save(tmp_path / "good.json")
    library, _ = evolved(api, tmp_path, skills=tmp_path / "good.json", max_mutations=0)
    assert library.skills[0].lift.verdict() == "helps"


@pytest.mark.parametrize(("reward", "learns"), [("score", True), ("success", False)])
def test_a_score_gives_advantages(warm, tmp_path, reward, learns):
    env = environment(tmp_path, "return Step('Marked.', done=True, score=len(action) % 5 / 5)")
    flags = {"steps": 1, "temperature": 2.0, "top_k": 0, "library": "fixed"}
    train_grpo.main(grpo_flags(warm, tmp_path / "out", env=env, reward=reward, **flags))
    (metrics,) = rows_of(tmp_path / "out/metrics.jsonl")
    assert (metrics["flat_groups"] < 1) == learns


def test_scores_beyond_one_are_refused_only_where_they_count(api, tmp_path):
    env = environment(tmp_path, "return Step('Marked.', done=True, score=70)")
    assert evaluated(tmp_path / "shown", env=env, model=api.url)[0]["score"] == 70
    with pytest.raises(UserError, match="scores from 0 to 1"):
        evaluated(tmp_path / "counted", env=env, model=api.url, reward="score")
