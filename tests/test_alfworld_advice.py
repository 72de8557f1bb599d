"""The expert of warm_up=advice: it knows no places, obeys the skills, and reads only what the policy is shown."""

import random
import re
from collections import Counter

import pytest
from alfworld_games import write_games

import envs
from skillforge import Skill, Step
from skillforge.tasks.alfworld.drills import order_of_search, read_advice, write_advice
from skillforge.tasks.alfworld.expert import treatment_in

ROOM = ["cabinet 1", "cabinet 2", "desk 1", "diningtable 1", "shelf 1", "toilet 1", "toiletpaperhanger 1"]
PLACES = sorted({name.split()[0] for name in ROOM})


def skill(principle):
    return Skill("s1", "Use the desk", principle, "Near a shelf.")


@pytest.mark.parametrize(
    ("principle", "advised", "avoided"),
    [
        ("Try shelves, dining tables and cabinet 2.", ["shelf", "diningtable", "cabinet"], []),
        ("Use the desklamp by the toiletpaperhanger or the sofa.", ["toiletpaperhanger"], []),
        ("Go to the desk instead of the cabinets.", ["desk"], ["cabinet"]),
        ("Don't open cabinets. Look at the toilet.", ["toilet"], ["cabinet"]),
    ],
)
def test_reading_advice(principle, advised, avoided):
    assert read_advice([skill(principle)], PLACES) == (advised, avoided)
    order = [name.split()[0] for name in order_of_search(ROOM, [skill(principle)], seed=0)]
    kinds = list(dict.fromkeys(order))
    assert kinds[: len(advised)] == advised and kinds[len(kinds) - len(avoided) :] == avoided


def test_with_or_without_random_advice_every_kind_of_place_comes_first_as_often():
    rng = random.Random(0)
    for shown in (lambda: [], lambda: [write_advice(PLACES, PLACES, [], rng)]):
        first = Counter(order_of_search(ROOM, shown(), seed)[0].split()[0] for seed in range(1800))
        assert set(first) == set(PLACES) and max(first.values()) < 1.3 * min(first.values())


def test_every_wording_that_it_writes_is_one_that_it_obeys():
    rng = random.Random(0)
    written = [write_advice(PLACES, PLACES, [], rng) for _ in range(500)]
    assert all(read_advice([one], PLACES)[0] for one in written)
    assert len({one.principle.split()[0] for one in written}) > 6


@pytest.mark.parametrize("wording", ["put", "move"])
def test_it_wins_its_drills_from_the_text_alone_and_starts_where_it_is_told(tmp_path, wording):
    write_games(tmp_path, wording)
    benchmark = envs.load("alfworld", tmp_path, warm_up="advice")
    rng = random.Random(0)
    obeyed = 0
    for _ in range(100):
        task, skills = benchmark.practice(rng)
        if treatment_in(task.goal) and not re.search("apple|mug", task.goal):
            continue  # the goals of these made-up games do not say what can be heated, so a drill may want a hot pen
        env, expert = benchmark.start(task), benchmark.expert(task, skills, rng)
        step, actions = env.reset(), []
        while not step.done and len(actions) < 40:
            actions.append(expert(Step(step.observation)))
            step = env.step(actions[-1])
        assert step.success, (task, actions)  # a lost drill would be left out, and the rest would teach luck
        advised, _ = read_advice(skills, {name.split()[0] for name in expert.room})
        if advised and advised[0] not in task.goal:
            assert actions[0].startswith(f"go to {advised[0]} ")
            obeyed += 1
    assert obeyed > 20
