"""From failures to lessons: kinds, the teacher's tries, merging, parents, and learning when a skill applies."""

import random
import re

import pytest
from helpers import ROOT, rows_of
from rules_simulation import RULES, answer, learn

import forge
from skillforge import Benchmark, Episode, Library, Reply, Skill, Step, Task, Turn, files, trials
from skillforge.config import PromptForm, Rules
from skillforge.frozen.evolve import Evolve
from skillforge.lessons import Practice
from skillforge.rollout import Job
from skillforge.teacher import Evidence, Teacher

TOWNS = ("ash", "birch", "cedar", "elm", "fir", "oak")
ASKED = {"size": "how big is {}", "mayor": "who runs {}", "age": "when was {} founded"}
TASKS = {f"{fact} {town}": Task(f"{fact} {town}", goal.format(town)) for fact, goal in ASKED.items() for town in TOWNS}


class Atlas(Benchmark):
    """A task is won by the action that is its id."""

    instructions = "Look up the size, mayor or age."
    max_turns = 1

    def start(self, task):
        self.started.append(task.id)
        return Lookup(task)


class Lookup:
    def __init__(self, task):
        self.task = task

    def reset(self):
        return Step("Ask.")

    def step(self, action):
        return Step("Done.", done=True, success=action == self.task.id)


def played(name, action="pass", skills=(), feedback=""):
    turns = [Turn("Ask.", action, action, "Done.")]
    return Episode(TASKS[name], list(skills), turns, success=action == name, feedback=feedback)


def knows_all(text):
    return next(name for name, task in TASKS.items() if f"{task.goal}\n" in text)


def last_asked(messages):
    return next(message["content"] for message in reversed(messages) if message["role"] == "user")


def cycle(library, episodes, reply, evidence=None, **changes):
    """Returns the exchanges, and the tasks that the teacher played."""
    atlas = Atlas()
    atlas.started = []
    evidence = evidence or Evidence(instructions=atlas.instructions)
    evidence.add(episodes, keep=8)
    teacher = Teacher(lambda asked, *_: [Reply(reply(last_asked(messages))) for messages in asked])
    practice = Practice.of(atlas, trials.Goals(list(TASKS.values())), PromptForm(think=False, top_k=1))
    rules = Rules(**{"promotion": "contest", "teacher_tries": 0} | changes)
    return forge.cycle(library, rules, 1, teacher, "an atlas", evidence, practice), atlas.started


def by_example(library, episodes, reply=knows_all, **changes):
    return cycle(library, episodes, reply, **{"teacher_request": "example", "teacher_tries": 2} | changes)


def test_one_request_for_each_kind_of_failure_and_the_commonest_first():
    failures = [played("age ash", feedback="Ask the clerk.")]
    failures += [played(f"size {town}", feedback="Use the map.") for town in TOWNS[:3]]
    exchanges, _ = cycle(Library(), failures, lambda text: f"Rule: {re.findall('Feedback: (.*)', text)[0]}")
    assert [re.findall("Feedback: (.*)", exchange["request"]) for exchange in exchanges] == [
        ["Use the map."] * 3,
        ["Ask the clerk."],
    ]


def test_a_failure_is_asked_about_once_and_its_kind_waits_for_its_contender():
    library, evidence = Library(), Evidence()
    assert len(cycle(library, [played("size ash")], lambda _: "Rule: no", evidence)[0]) == 1
    assert cycle(library, [], lambda _: 1 / 0, evidence)[0] == []
    assert len(cycle(library, [played("size elm")], lambda _: "Rule: Use the map.", evidence)[0]) == 1
    assert cycle(library, [played("size fir")], lambda _: 1 / 0, evidence)[0] == []


@pytest.mark.parametrize(("result", "is_listed"), [("lost", True), ("undecided", False)])
def test_the_teacher_is_told_that_a_lesson_did_not_help_only_if_it_lost(result, is_listed):
    cycle(library := Library(), [played("size ash")], lambda _: "Rule: To say how big, use the map.")
    library.skills[0].contest.result = result
    library.move(library.skills[0], "retired", 1, result)
    (exchange,), _ = cycle(library, [played("size elm")], lambda _: "Rule: no")
    assert ("did not help" in exchange["request"]) == is_listed


def test_the_teacher_tries_only_what_was_never_won_and_writes_from_its_win():
    episodes = [played("size ash"), played("mayor elm"), played("mayor elm", "mayor elm")]
    reply = lambda text: "Rule: Do as it did." if "Write one" in text else knows_all(text)  # noqa: E731
    exchanges, started = cycle(Library(), episodes, reply, teacher_tries=3)
    assert started == ["size ash"] * 3 and [len(exchange["tries"]) for exchange in exchanges] == [3, 0]
    assert "Actions: size ash\nWon" in exchanges[0]["request"]


def test_an_example_is_the_win_that_the_tries_agree_on_and_a_lost_task_gives_none():
    library = Library()
    exchanges, _ = by_example(library, [played("size ash"), played("age elm")], lambda text: "size ash")
    assert sorted(exchange["outcome"] for exchange in exchanges) == ["unusable", "usable"]
    (skill,) = library.in_state("contender")
    assert (skill.title, skill.principle, skill.cues("helped")) == ("how big is ash", "size ash", ["big how"])


def test_a_lesson_that_differs_only_in_its_values_says_where_a_live_skill_applies():
    library = Library()
    by_example(library, [played("size ash", "area ash")])
    library.skills[0].state = "active"
    library.skills[0].extra["helped_on"] = ["large"]
    assert library.retrieve(TASKS["size oak"], 1) == []
    exchanges, _ = by_example(library, [played("size elm", "area elm"), played("age elm", "year elm")])
    assert {exchange["task"]: exchange["outcome"] for exchange in exchanges} == {
        "size elm": "merged",
        "age elm": "usable",
    }
    assert library.retrieve(TASKS["size oak"], 1) == [library.skills[0]]
    assert library.retrieve(TASKS["mayor ash"], 1) == []  # though it has the example's own value


def test_the_teacher_sees_examples_as_its_own_earlier_replies():
    atlas, asked = Atlas(), []
    atlas.started = []
    teacher = Teacher(lambda conversations, *_: asked.extend(conversations) or [Reply("pass")])
    job = Job(TASKS["age elm"], [Skill("s1", "how big is ash", "size ash")], 0)
    Practice.of(atlas, trials.Goals([]), PromptForm(think=False)).play(teacher, [job], True)
    assert [(message["role"], message["content"]) for message in asked[0]] == [
        ("user", f"{atlas.instructions}\nReply with one action.\n\nhow big is ash"),
        ("assistant", "size ash"),
        ("user", "when was elm founded\nAsk."),
    ]


def test_without_the_contest_every_lesson_is_appended():
    library = Library()
    for town in TOWNS[:2]:
        by_example(library, [played(f"size {town}")], promotion="uses", new_skills=1, max_mutations=0)
    assert [(skill.principle, skill.state) for skill in library.skills] == [
        ("size ash", "trial"),
        ("size birch", "trial"),
    ]


def test_rules_about_different_things_are_not_merged():
    library = Library([Skill("s1", "Ash", "For ash, use the old map.")])
    (exchange,), _ = cycle(library, [played("size elm")], lambda _: "Rule: For elm, use the old map.")
    assert exchange["outcome"] == "usable" and library.skills[1].parent is None


@pytest.mark.parametrize(
    ("lesson", "parent"),
    [
        ("For ash, use the new map.", "s1"),  # it rewords it
        ("Ask a clerk about ash.", "s1"),  # that skill advised what lost
        ("Use the new map.", None),
    ],
)
def test_whether_a_lesson_is_a_child_follows_from_what_it_says(lesson, parent):
    library = Library(
        [Skill("s1", "Ash", "For ash, use the old map."), Skill("s2", "Elm", "For elm, use the old map.")]
    )
    cycle(library, [played("size ash", "old map", ["s1", "s2"])], lambda _: f"Rule: {lesson}")
    assert (library.skills[2].parent, library.skills[2].contest.rival) == (parent, parent)


def test_a_lesson_gets_three_chances_and_a_skill_that_was_retired_from_use_none():
    library = Library([Skill("s1", "Old", "Guess at random.", state="retired")])
    outcomes = []
    for lesson in ("Guess at random.", *["Use the map."] * 4):
        (exchange,), _ = cycle(library, [played("size ash")], lambda _, lesson=lesson: f"Rule: {lesson}")
        outcomes.append(exchange["outcome"])
        library.skills[-1].state = "retired"
    assert outcomes == ["copy", "usable", "usable", "usable", "copy"]


def test_a_skill_steps_aside_on_tasks_like_one_where_it_harmed():
    library = Library([Skill("s1", "Towns", "In ash, count the houses."), Skill("s2", "Any", "Be quick.")])
    assert library.relevance("who runs ash")["s1"] > 0
    library.skills[0].note("harmed", "runs who")
    assert library.relevance("who runs ash")["s1"] == 0 < library.relevance("how big is ash")["s1"]


@pytest.mark.parametrize(
    ("with_it", "without", "kind"), [("size ash", "pass", "helped"), ("pass", "size ash", "harmed")]
)
def test_a_trial_notes_where_a_skill_helped_or_harmed(with_it, without, kind):
    library = Library([Skill("s1", "Look", "Look it up.")])
    cycle(library, [played("size ash", with_it, ["s1"]), played("size ash", without)], lambda _: "Rule: no")
    assert library.skills[0].extra == {f"{kind}_on": ["big how"]}


def test_a_failure_for_want_of_a_withheld_skill_asks_for_nothing():
    library = Library([Skill("s1", "Ash", "For ash, say size ash.")])
    assert cycle(library, [played("size ash", feedback="Not for ash.")], lambda _: 1 / 0)[0] == []


def test_a_task_that_the_group_mostly_won_asks_for_nothing():
    episodes = [played("size ash"), played("size ash", "size ash"), played("size ash", "size ash")]
    assert cycle(Library(), episodes, lambda _: 1 / 0)[0] == []


def test_a_lesson_is_about_what_was_on_show_where_the_loss_parted_from_the_win():
    loss, win = played("size ash", feedback="It is not big."), played("size ash", "size ash")
    loss.turns.insert(0, Turn("You are in ash.", "", "wait", "Ask."))
    win.turns.insert(0, Turn("You are in ash.", "", "knock", "Ask."))
    (exchange,), _ = cycle(Library(), [loss, win], lambda _: "Rule: no")
    assert exchange["request"].endswith("For ash, it seems that the agent should knock.")


def test_failures_are_told_apart_by_the_last_result_that_they_got():
    failures = [played(f"{fact} {town}") for fact in ("size", "age") for town in TOWNS[:2]]
    for failure in failures:
        failure.turns[0].result = f"No such {'big' if 'size' in failure.task.id else 'founded'} thing."
        failure.turns.append(Turn("", "Sorry.", "Sorry."))
    exchanges, _ = cycle(Library(), failures, lambda _: "Rule: no")
    assert [set(re.findall(r"No such (\w+)", each["request"])) for each in exchanges] == [{"big"}, {"founded"}]


def test_where_nothing_won_the_request_names_an_action_that_is_left():
    failure = played("size ash", "guess", feedback="Not for ash.")
    failure.last_offer = ["guess", "measure"]
    (exchange,), _ = cycle(Library(), [failure], lambda _: "Rule: no")
    assert exchange["request"].endswith("For ash, one guess is that the agent should measure.")


def test_the_cases_of_an_earlier_releases_checkpoint_are_passed_over():
    old = {"goal": "who runs ash", "type": None, "skills": [], "failure": "", "action": "", "win": "", "choices": {}}
    assert len(cycle(Library(), [played("size ash")], lambda _: "Rule: no", Evidence(cases=[old]))[0]) == 1


@pytest.mark.parametrize("seed", range(3))
def test_twelve_hidden_rules_are_learnt_within_a_thousand_episodes(seed):
    library, success = learn(seed)
    assert success >= 0.9 and len(library.live()) <= len(RULES)


def test_evolve_starts_from_nothing_counts_the_teachers_tries_and_exports_no_order(api, tmp_path):
    rng = random.Random(0)
    api.answer = lambda messages: answer(messages, rng) if "order" in messages[0]["content"] else "Hello."
    sizes = {"steps": 12, "limit": 12, "group_size": 2, "concurrency": 1}  # in small groups some tasks are never won
    forge.run_evolve(
        Evolve(env=str(ROOT / "tests/rules_simulation.py"), model=api.url, think=False, out=tmp_path, **sizes)
    )
    tries = sum(row.get("teacher_episodes", 0) for row in rows_of(tmp_path / "metrics.jsonl"))
    assert tries == sum(len(row["tries"]) for row in rows_of(tmp_path / "teacher.jsonl")) > 0
    assert files.read_json(tmp_path / "usage.json")["calls"] == len(api.requests)
    library = Library.load(tmp_path / "forged.json")
    library.export(tmp_path / "export")
    exported = "".join(path.read_text() for path in tmp_path.glob("export/*/SKILL.md"))
    assert "Always send" in exported and not re.search(r"\b5\d\d\d\b", exported)
