import copy
import json
import os
import random
from collections import Counter
from pathlib import Path

import pytest
from alfworld_games import write_games
from helpers import Scripted, episode

import envs
from skillforge import files
from skillforge import files as readers
from skillforge.config import PromptForm
from skillforge.episodes import Task, UserError
from skillforge.rollout import Job, play
from skillforge.skills import Library, Skill

TYPED = [{"title": "Café", "principle": "Look first."}, {"title": "Two", "principle": "Then act.", "id": "s1"}]


def load(tmp_path, content):
    path = tmp_path / "skills.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return Library.load(path)


def ids(skills):
    return [skill.id for skill in skills]


def test_a_typed_list_needs_only_title_and_principle(tmp_path):
    assert load(tmp_path, TYPED).skills == [Skill("s2", "Café", "Look first."), Skill("s1", "Two", "Then act.")]


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps(TYPED, indent=2, ensure_ascii=False).replace("\n", "\r\n").encode(),
        {"Skills": TYPED},
        [
            {"Title": " Café ", "PRINCIPLE": "Look first.", "When to apply": None, "task_type": "", "uses": "0"},
            TYPED[1],
        ],
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, TYPED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'[\n{"title": "a",}]', "line 2"),
        (b"", "not valid JSON"),
        (b"[" * 100_000, "nested too deeply"),
        (json.dumps(TYPED).encode("utf-16"), "not UTF-8"),
        (b'[{"title": "a", "title": "b", "principle": "c"}]', "twice"),
        ([{"title": "a"}], "skill 1: `principle` is missing"),
        (["just text"], "skill 1: found 'just text'"),
        ([TYPED[1], TYPED[1]], "skill 2: the id 's1' is used twice"),
        ([TYPED[0] | {"state": "gone"}], "unknown state"),
        ([TYPED[0] | {"uses": -1}], "whole number"),
        ([TYPED[0] | {"successes": 2, "uses": 1}], "more `successes`"),
        ([TYPED[0] | {"principle": ["a"]}], "must be text"),
        ({"format": 2, "skills": []}, "format 2"),
        ({"skills": [], "events": [{"step": 1}]}, "event 1 needs"),
        ({"other": []}, "no skills found"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named_with_its_cause(tmp_path, content, cause):
    with pytest.raises(UserError, match=cause) as error:
        load(tmp_path, content)
    assert "skills.json" in str(error.value) and "\n" not in str(error.value)


def test_a_huge_file_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_BYTES", 10)
    with pytest.raises(UserError, match="over the limit"):
        load(tmp_path, TYPED)


def test_keys_of_the_users_own_survive(tmp_path):
    load(tmp_path, {"Author": "me", "skills": [TYPED[0] | {"Tags": ["x"], "extra": 1}]}).save(tmp_path / "again.json")
    again = files.read_json(tmp_path / "again.json")
    assert (again["Author"], again["skills"][0]["Tags"], again["skills"][0]["extra"]) == ("me", ["x"], 1)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    library = load(tmp_path, TYPED)
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        Library().save(tmp_path / "skills.json")
    assert Library.load(tmp_path / "skills.json") == library


def test_a_skillrl_bank(tmp_path):
    skill = {"title": "t", "principle": "p", "when_to_apply": "w"}
    mistake = {"mistake_id": "e1", "description": "Loops.", "why_it_happens": "Forgets.", "how_to_avoid": "Note."}
    bank = {"general_skills": [skill | {"skill_id": "g1"}], "common_mistakes": [mistake]}
    skills = load(tmp_path, bank | {"task_specific_skills": {"examine": [skill | {"skill_id": "x1"}]}}).skills
    assert [(x.id, x.task_type) for x in skills] == [("g1", None), ("x1", "look_at_obj_in_light"), ("e1", None)]
    assert (skills[2].title, skills[2].principle) == ("Mistake to avoid: Loops.", "Note.")


@pytest.mark.skipif("SKILLFORGE_TEST_DATA" not in os.environ, reason="SKILLFORGE_TEST_DATA is not set")
@pytest.mark.parametrize(("name", "size"), [("alfworld", 55), ("webshop", 66), ("search", 41)])
def test_the_real_skillrl_banks(name, size):
    library = Library.load(Path(os.environ["SKILLFORGE_TEST_DATA"], "skill_banks", f"skillrl_{name}.json"))
    assert len(set(ids(library.live()))) == size


def test_fitness_is_a_half_until_five_uses():
    assert [Skill("s", "t", "p", uses=uses, successes=1).fitness() for uses in (4, 5)] == [0.5, 0.2]


def test_credit_counts_outcomes_and_not_errors():
    library, broken = Library([Skill("a", "t", "p"), Skill("b", "t", "p")]), episode(False, "ab")
    broken.error = "crashed"
    library.credit([episode(True, "a"), episode(False, "ab"), broken], decay=0.5)
    assert [(x.uses, x.successes, x.average) for x in library.skills] == [(2, 1, 0.375), (1, 0, 0.25)]


@pytest.mark.parametrize("size", [0, 1, 2, 4])
def test_a_match_outranks_a_non_match_in_small_libraries(size):
    skills = [Skill(f"s{n}", "Other", "sweep floors") for n in range(size // 2)]
    skills += [Skill(f"m{n}", "Match", "heat mugs") for n in range(size - size // 2)]
    library = Library(skills)
    assert all((score > 0) == name.startswith("m") for name, score in library.relevance("heat the egg").items())
    assert ids(library.retrieve(Task("t", "heat the egg"), 1)) == (["m0"] if size else [])


def test_candidates_follow_the_task_type():
    library = Library(
        [
            Skill("g", "t", "p"),
            Skill("h", "t", "p", task_type="heat"),
            Skill("c", "t", "p", task_type="cool", state="retired"),
        ]
    )
    found = {kind: ids(library.retrieve(Task("t", "goal", kind))) for kind in ("heat", "cool", "unknown")}
    assert found == {"heat": ["g", "h"], "cool": ["g"], "unknown": ["g", "h"]}


def test_half_the_places_go_to_the_tasks_own_type():
    general = [Skill(f"g{n}", "egg", "egg", uses=9, successes=9) for n in range(6)]
    own = [Skill(f"h{n}", "t", "p", task_type="heat", uses=20 + n) for n in range(4)]
    library, task = Library(general + own), Task("t", "egg", "heat")
    assert ids(library.retrieve(task, 6)) == ["g0", "g1", "g2", "h0", "h1", "h2"]
    assert ids(library.retrieve(task, 6, Counter())) == ["g0", "g1", "g2", "h0", "h1", "h2"]


def test_fitness_breaks_a_tie_in_relevance():
    library = Library([Skill("a", "egg", "p", uses=9, successes=2), Skill("b", "egg", "p", uses=9, successes=3)])
    assert ids(library.retrieve(Task("t", "egg"), 1)) == ["b"]


def test_training_gives_one_place_to_the_least_used_and_trial_first():
    library = Library([Skill("best", "egg", "p", uses=50, successes=50), *(Skill(x, "t", "p", uses=6) for x in "ab")])
    tasks = [Task("t", "egg")] * 2
    assert list(map(ids, library.retrieve_for_training(tasks, 2, 8))) == [["best", "a"], ["best", "b"]]
    library.skills.append(Skill("new", "t", "p", state="trial", uses=9))
    assert list(map(ids, library.retrieve_for_training(tasks, 2, 8))) == [["best", "new"]] * 2


@pytest.mark.parametrize("seed", range(30))
def test_retrieval_invariants(seed):
    rng, library = random.Random(seed), Library()
    for n in range(rng.randrange(15)):
        parent = rng.choice([None, *ids(library.skills)])
        text, state = (
            " ".join(rng.choices(["egg", "mug", "heat", "pan"], k=3)),
            rng.choice(["trial", "active", "retired"]),
        )
        library.skills.append(
            Skill(f"s{n}", "t", text, "", rng.choice([None, "a", "b"]), state, 9, rng.randrange(9), 0, parent)
        )
    before, task, k = copy.deepcopy(library), Task("t", "heat egg", "a"), rng.randrange(7)
    for planned in (None, Counter()):
        found = library.retrieve(task, k, planned)
        assert len(set(ids(found))) == len(found) <= k
        assert all(skill.state != "retired" and skill.parent not in ids(found) for skill in found)
        assert found == library.retrieve(task, k, planned) and library == before


def test_each_types_own_skills_reach_its_first_prompt(tmp_path):
    write_games(tmp_path, "move")
    benchmark = envs.load("alfworld", data=tmp_path)
    library, tasks = Library.load(benchmark.seed_skills), benchmark.tasks("valid_unseen")
    assert len({task.type for task in tasks}) == 6
    player = Scripted(lambda live: "look")
    play(benchmark, [Job(task, library.retrieve(task), 0) for task in tasks], player, PromptForm(max_turns=1))
    for task, (prompt,) in zip(tasks, player.prompts, strict=True):
        assert sum(x.principle in prompt["content"] for x in library.skills if x.task_type == task.type) == 3
