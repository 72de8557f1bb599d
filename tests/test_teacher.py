"""What the teacher is shown, and how its rules are read."""

import random
import re

import pytest
from helpers import ROOT, episode

import forge
from skillforge import Episode, Library, Reply, Skill, Task, Turn
from skillforge.config import Rules
from skillforge.teacher import (
    JSON_FORM,
    Evidence,
    Teacher,
    best_tries,
    describe_episode,
    is_near_copy,
    new_skill_requests,
    read_skill,
    uncovered,
)


def attempt(task, actions, success, skill_ids=("s1", "s2")):
    turns = [Turn("A bare room.", action, action, f"After {action}.") for action in actions.split("; ")]
    return Episode(Task(task, f"find the {task}"), list(skill_ids), turns, success=success)


def library():
    return Library([Skill("s1", "Look", "Look low.", uses=10, successes=5), Skill("s2", "Rest", "Sit down often.")])


def asked(evidence, **rules):
    seen = []
    forge.cycle(
        library(), Rules(**rules), 1, Teacher(lambda sent, *_: seen.extend(sent) or [Reply("")]), "tag", evidence
    )
    (conversation,) = seen
    return conversation


def test_the_teacher_sees_instructions_start_a_win_beside_a_loss_and_the_other_skills():
    evidence = Evidence(instructions="Find things fast.")
    evidence.add([attempt("cat", "go shelf 2; grab cat", True), attempt("cat", "go box 1; give up", False)], keep=8)
    request = asked(evidence)[0]["content"]
    for part in ("Find things fast.", "Start: A bare room.", "- Sit down often.", '"Look": Look low.'):
        assert part in request
    assert re.search("go box 1; give up\nFailed with.*\nAnother attempt.*\nActions: go shelf 2; grab cat\nWon", request)
    assert request.count("Task:") == 1 and request.endswith("chose to go shelf.")  # `grab` only follows from it


def test_choices_add_up_over_tasks_and_luck_does_not():
    evidence = Evidence()
    for number, task in enumerate(["cat", "dog", "hen", "owl"]):
        lucky = number % 2 == 0
        outcomes = {f"go shelf {number}": True, "go box": False, "go bed": lucky, "go rug": not lucky}
        evidence.add([attempt(task, action, won) for action, won in outcomes.items()], keep=8)
    request = asked(evidence, max_failures=1)[0]["content"]
    assert request.count("Task:") == 1 and request.endswith(
        "For Look, the agent won more often when it chose to go shelf."
    )


def test_the_papers_request_shows_failures_and_asks_for_json():
    evidence = Evidence()
    evidence.add([attempt("cat", "go shelf", True), attempt("cat", "go box", False)], keep=8)
    request, first_words = (message["content"] for message in asked(evidence, teacher_request="paper"))
    assert "Analyse" in request and "go box" in request and "go shelf" not in request
    assert request.endswith(JSON_FORM) and first_words == "{"


def test_only_a_failure_that_no_skill_covers_asks_for_a_new_one():
    evidence = Evidence()
    evidence.add([attempt("cat", "go box", False), attempt("dog", "go box", False)], keep=8)
    skills = Library([Skill("s1", "Cat", "A cat is never in a box.")])
    assert [case["goal"] for case in uncovered(skills, evidence.cases)] == ["find the dog"]
    rules = Rules(new_skills=1, max_mutations=0)
    (exchange,) = forge.cycle(skills, rules, 1, Teacher(lambda *_: [Reply("A dog lies on the rug.")]), "tag", evidence)
    assert "find the cat" not in exchange["request"]
    assert (skills.skills[-1].state, skills.skills[-1].parent) == ("trial", None)


def test_evidence_stays_bounded():
    evidence = Evidence()
    for number in range(200):
        evidence.add([attempt(f"thing{number}", "go box", False), episode(True)], keep=8)
    assert len(evidence.cases) == 64 and len(evidence.of_skill["s1"]) == 8


def test_an_episode_is_shown_whole_while_it_fits_and_its_errors_first_when_it_does_not():
    played = attempt("cat", "; ".join(f"step {number}" for number in range(20)), False)
    played.turns[3].result = "Error: no such order"
    played.turns[5].result = "long " * 200
    whole = describe_episode(played, room=4000)
    assert all(turn.result in whole for turn in played.turns)
    short = describe_episode(played, room=200)
    assert "After step 3: Error: no such order" in short and "After step 17." in short and "long" not in short
    bare = describe_episode(played)
    assert "Error: no such order" in bare and "After step 19." in bare and "After step 17." not in bare


STEPS = "Follow these steps:\n1. Heat it.\n2. Shape it.\n3. Quench it."


@pytest.mark.parametrize(
    ("reply", "principle"),
    [
        (Reply(f"Rule: {STEPS}"), STEPS),
        (Reply(f"Title: Order\nRule: {STEPS}\nWhen: Always."), STEPS),
        (Reply(f"Rule: {STEPS}\n\nI hope that this helps."), STEPS),
        (Reply("Rule: Follow these steps:\n\n1. Heat it.\n\n2. Shape it.\n\n3. Quench it."), STEPS),
        (Reply(f"**Rule:**\n{STEPS}"), STEPS),
        (Reply(f"Rule: {STEPS}\n4. Then hand it to", finished=False), STEPS),
        (Reply("Rule: Heat it first.\nThen shape it.\nExplanation: it is soft."), "Heat it first.\nThen shape it."),
        (Reply("Rule: Do both:\n- Heat: well.\n- Shape it."), "Do both:\n- Heat: well.\n- Shape it."),
        (Reply('{"principle": ["Heat it.", "Shape it."]}'), "Heat it. Shape it."),
    ],
)
def test_a_rule_of_several_lines_is_kept_whole(reply, principle):
    assert read_skill(reply)["principle"] == principle


def test_a_condition_that_was_cut_off_is_dropped():
    reply = Reply("Title: Heat\nRule: Heat it well first.\nWhen: The metal is", finished=False)
    assert read_skill(reply) == {"title": "Heat", "principle": "Heat it well first."}


def test_labels_on_the_rules_own_line_are_read_as_labels():
    reply = Reply("Rule: Heat it well first. Title: Heat; When: The metal is cold.")
    expected = {"title": "Heat", "principle": "Heat it well first.", "when_to_apply": "The metal is cold."}
    assert read_skill(reply) == expected


def searched(tasks):
    """Things lie on the shelf. Every attempt starts at the rug, and goes to the bin once it has found its thing."""
    evidence = Evidence()
    for number in range(tasks):
        won = attempt(f"thing{number}", f"go rug; go shelf {number}; grab it; go bin", True)
        lost = attempt(f"thing{number}", "go rug; go box 1; go box 2; go bed", False)
        evidence.add([won, lost], keep=8)
    return evidence


def test_the_best_tries_of_a_search_leave_out_what_only_follows_from_finding():
    assert best_tries(searched(2).cases) == ["go shelf", "go rug"]
    assert best_tries(searched(1).cases) == []


def test_tries_are_compared_though_no_two_searches_began_alike():
    evidence = Evidence()
    for number, (first, second) in enumerate([("rug", "bed"), ("bed", "rug")]):
        won = attempt(f"thing{number}", f"go {first}; go shelf", True)
        evidence.add([won, attempt(f"thing{number}", f"go {second}; go box", False)], keep=8)
    assert best_tries(evidence.cases) == ["go shelf"]


def test_after_many_searches_the_first_request_for_a_new_skill_holds_only_the_tries_that_paid():
    (summed, cases), (full, _) = new_skill_requests("tag", library(), searched(8), 2, 1, random.Random(0))
    assert "these actions: go shelf; go rug." in summed and len(cases) == 8
    assert "Task:" not in summed and "Sit down" not in summed and full.count("Task:") == 1
    ((early, _),) = new_skill_requests("tag", library(), searched(7), 1, 1, random.Random(0))
    assert early.count("Task:") == 1


@pytest.mark.parametrize("is_older_checkpoint", [False, True])
def test_answers_of_one_turn_are_not_summed_up_as_a_search(is_older_checkpoint):
    evidence = Evidence()
    for number in range(8):
        evidence.add([attempt(f"thing{number}", "say yes", True), attempt(f"thing{number}", "say no", False)], keep=8)
    if is_older_checkpoint:
        for case in evidence.cases:
            del case["attempts"]
    ((request, _),) = new_skill_requests("tag", library(), evidence, 1, 1, random.Random(0))
    assert request.count("Task:") == 1


def test_a_rule_for_all_searches_is_retrieved_by_their_goals_though_it_has_none_of_their_words():
    skills = Library([Skill("s1", "Cats", "To find cats, call."), Skill("s2", "Dogs", "To find dogs, whistle.")])
    rules = Rules(promotion="contest", max_mutations=0, new_skills=1)
    forge.cycle(skills, rules, 1, Teacher(lambda *_: [Reply("Prefer a shelf.")]), "tag", searched(8))
    skills.skills[-1].state = "active"
    assert skills.retrieve("find the thing3", 1) == [skills.skills[-1]]


def test_a_rule_that_only_announces_its_steps_is_none():
    with pytest.raises(ValueError, match="no rule"):
        read_skill(Reply("Rule: Follow these simple steps:"))


@pytest.mark.parametrize(
    ("text", "is_copy"),
    [
        ("The agent should quench the bronze in oil.", True),
        ("Always quench bronze in oils!", True),
        ("Quench the hot bronze in oil.", True),
        ("Quench bronze in sand.", False),
        ("Never quench bronze in oil.", False),
        ("Don't quench bronze in oil.", False),
        ("Quench bronze in oil, and steel in water.", False),
    ],
)
def test_a_rewording_is_a_near_copy_and_a_correction_is_not(text, is_copy):
    assert is_near_copy(text, "Quench bronze in oil.") == is_copy


def test_the_teachers_code_knows_no_benchmark():
    code = "".join((ROOT / "skillforge" / name).read_text() for name in ("teacher.py", "trials.py", "skills.py"))
    assert not re.findall(r"(?i)alfworld|smithy|webshop|receptacle|quench", code)
