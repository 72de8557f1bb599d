"""What the teacher is shown, and how its rules are read."""

import re

import pytest
from helpers import ROOT, episode

import forge
from skillforge import Episode, Library, Reply, Skill, Task, Turn
from skillforge.config import Rules
from skillforge.teacher import JSON_FORM, Evidence, Teacher, describe_episode, is_near_copy, read_skill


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
    names = ("teacher.py", "lessons.py", "trials.py", "skills.py")
    code = "".join((ROOT / "skillforge" / name).read_text() for name in names)
    assert not re.findall(r"(?i)alfworld|smithy|webshop|receptacle|quench|sql|select|geoquery", code)
