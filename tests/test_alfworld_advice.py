"""The expert of warm_up=advice: it knows no places, obeys the skills, and reads only what the policy is shown."""

import random
import re
from collections import Counter

import pytest
from alfworld_games import write_games

import envs
import forge
from skillforge import Episode, Library, Reply, Skill, Step, Task, Turn, trials
from skillforge.config import Rules
from skillforge.lessons import Practice
from skillforge.tasks.alfworld.drills import order_of_search, read_advice, write_advice
from skillforge.tasks.alfworld.expert import treatment_in
from skillforge.tasks.alfworld.searches import best_tries, sum_up
from skillforge.teacher import Evidence, Teacher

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


def searched(games):
    """Things lie on the shelf. Every attempt starts at the rug, and goes to the bin once it has found its thing."""
    lost = (["go rug", "go box 1", "go box 2", "go bed"], 0)
    return [[(["go rug", f"go shelf {number}", "grab it", "go bin"], 1), lost] for number in range(games)]


def test_the_best_tries_of_a_search_leave_out_what_only_follows_from_finding():
    assert best_tries(searched(2)) == ["go shelf", "go rug"]
    assert best_tries(searched(1)) == []


def test_tries_are_compared_though_no_two_searches_began_alike():
    orders = [("go rug", "go bed"), ("go bed", "go rug")]
    assert best_tries([[([first, "go shelf"], 1), ([second, "go box"], 0)] for first, second in orders]) == ["go shelf"]


@pytest.mark.parametrize("games", [7, 8])
def test_after_many_searches_the_first_request_holds_only_the_tries_that_paid(games):
    tasks = [Task(str(number), f"find the {'cup' if number % 2 else 'pen'}") for number in range(games)]
    evidence = Evidence()
    for task, attempts in zip(tasks, searched(games), strict=True):
        played = [([Turn("A room.", action, action) for action in actions], won) for actions, won in attempts]
        evidence.add([Episode(task, turns=turns, success=bool(won)) for turns, won in played], keep=8)
    library = Library([Skill("s1", "Cats", "To find cats, call."), Skill("s2", "Dogs", "To find dogs, whistle.")])
    rules = Rules(promotion="contest", max_mutations=0, new_skills=1)
    practice = Practice(trials.Goals(tasks), sum_up=sum_up)
    teacher = Teacher(lambda *_: [Reply("Prefer a shelf.")])
    (exchange,) = forge.cycle(library, rules, 1, teacher, "tag", evidence, practice)
    assert ("these actions: go shelf; go rug." in exchange["request"]) == ("Task:" not in exchange["request"])
    assert ("Task:" in exchange["request"]) == (games == 7)
    library.skills[-1].state = "active"  # it has none of the goals' words, and is retrieved by them all the same
    assert library.retrieve(tasks[-1], 1) == [library.skills[-1]] or games == 7
