"""A library: its file as people write it, saving it beside other programs, and retrieval."""

import copy
import json
import multiprocessing
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alfworld_games import write_games
from helpers import Scripted, episode, evaluated

import envs
import forge
from skillforge import files
from skillforge.config import PromptFlags, PromptForm, prompt_form
from skillforge.episodes import Task, UserError
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.rollout import Job, play
from skillforge.skills import Contest, Library, Skill, as_prompt, describe_events, describe_library, describe_winners
from skillforge.stages import latest_library
from skillforge.text import shorten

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
        json.dumps(TYPED, ensure_ascii=False).encode("utf-16"),
        json.dumps(TYPED, ensure_ascii=False).encode("cp1252"),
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
        (bytes(range(256)), "save it again as UTF-8"),
        (b'[{"title": "a", "title": "b", "principle": "c"}]', "twice"),
        ([{"title": "a"}], "skill 1: `principle` is missing"),
        (["just text"], "skill 1: found 'just text'"),
        ([TYPED[1], TYPED[1]], "skill 2: the id 's1' is used twice"),
        ([TYPED[0] | {"state": "gone"}], "unknown state"),
        ([TYPED[0] | {"uses": -1}], "whole number"),
        ([TYPED[0] | {"successes": 2, "uses": 1}], "more `successes`"),
        ([TYPED[0] | {"principle": ["a"]}], "must be text"),
        ([TYPED[0] | {"average": 2}], "`average` is 2, but must be from 0 to 1"),
        ([TYPED[0] | {"uses": 3, "successes": float("nan")}], "`successes` is nan"),
        ([TYPED[0] | {"uses": 3, "successes": -1}], "`successes` is -1"),
        ([TYPED[0] | {"lift": {"b": -1}}], "rename your key"),
        ({"skills": [], "top_k": 0}, "`top_k`.*cannot be 0"),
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


def test_a_huge_file_is_refused(tmp_path):
    with (tmp_path / "skills.json").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(UserError, match="over the limit"):
        Library.load(tmp_path / "skills.json")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("text", ["", "é", "Hi", "Café", "“Quoted” costs 5 €", "¿Qué?", "Été à Évian", "Größe"])
def test_short_texts_are_decoded(tmp_path, text, encoding):
    (tmp_path / "text").write_bytes(text.encode(encoding))
    assert files.read_text(tmp_path / "text") == text


@pytest.mark.parametrize("text", ["Ã©", "a\x1b$B", "+AGE-", "# coding: latin-1 é", "~{", "鉄", "«»÷¤§"])
def test_what_we_wrote_is_never_taken_for_another_encoding(tmp_path, text):
    files.write_text(tmp_path / "text", text)
    assert files.read_text(tmp_path / "text") == text


@pytest.mark.parametrize("content", ["Привет, верните заказ.".encode("cp1251"), "Look first.".encode("utf-16-le")])
def test_other_encodings_are_refused_rather_than_misread(tmp_path, content):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match="save it again as UTF-8"):
        files.read_text(tmp_path / "text")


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
    assert [path.name for path in tmp_path.iterdir()] == ["skills.json"]


def test_a_save_goes_home_follows_a_link_and_keeps_the_mode(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Library().save("~/real.json")
    (tmp_path / "real.json").chmod(0o600)
    (tmp_path / "link.json").symlink_to("real.json")
    library = load(tmp_path, TYPED)
    library.save("link.json")
    assert (tmp_path / "link.json").is_symlink() and Library.load("~/real.json") == library
    assert (tmp_path / "real.json").stat().st_mode & 0o777 == 0o600


def test_a_save_never_replaces_what_is_no_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UserError, match="no plain file"):
        Library().save(tmp_path / "pipe")


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="there is no /dev/full")
def test_a_full_disk_is_named_when_a_log_grows():
    with pytest.raises(UserError, match="No space left"):
        files.append_jsonl(Path("/dev/full"), [{"step": 1}])


def counts_in(path):
    return [(skill.uses, skill.successes) for skill in Library.load(path).skills]


def record_often(path, shared=None):
    for number in range(10):
        library = shared or Library.load(path)
        library.record(library.skills, number % 2)
        library.save(path)


@pytest.mark.parametrize("workers", ["processes", "threads", "threads with one library"])
def test_no_outcome_is_lost_when_many_save_at_once(tmp_path, workers):
    library = load(tmp_path, TYPED)
    path = tmp_path / "skills.json"
    if workers == "processes":
        with multiprocessing.get_context("fork").Pool(4) as processes:
            processes.map(record_often, [path] * 4, chunksize=1)
    else:
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(record_often, [path] * 4, [None if workers == "threads" else library] * 4))
    assert counts_in(path) == [(40, 20)] * 2


def test_each_outcome_counts_once_however_often_and_wherever_it_is_saved(tmp_path):
    path = tmp_path / "skills.json"
    first, second, idle, in_turn = (load(tmp_path, TYPED) for _ in range(4))
    first.record(first.skills, True)
    second.record(second.skills, 0.25)
    second.skills[0].principle = "Look twice."
    for library in (first, first, second, idle, first, second):
        library.save(tmp_path / "backup.json")
        library.save(path)
    assert counts_in(path) == [(2, 1.25)] * 2 and Library.load(path).skills[0].principle == "Look twice."
    in_turn.record(in_turn.skills, True)
    in_turn.record(in_turn.skills, 0.25)
    assert Library.load(path).skills[1].average == pytest.approx(in_turn.skills[1].average)


def test_outcomes_add_up_when_each_program_loads_one_file_and_saves_another(tmp_path):
    for _ in range(3):
        library = load(tmp_path, [TYPED[0] | {"uses": 50, "successes": 40}])
        library.record(library.skills, True)
        library.save(tmp_path / "mine.json")
    assert counts_in(tmp_path / "mine.json") == [(53, 43)]
    other = load(tmp_path, [TYPED[1]])  # another skill, under the same id
    other.record(other.skills, False)
    other.save(tmp_path / "mine.json")
    assert counts_in(tmp_path / "mine.json") == [(1, 0)]


def test_trainings_saves_overwrite(tmp_path):
    library = load(tmp_path, [TYPED[1]])
    path = tmp_path / "run" / "forged.json"
    Library([Skill("s1", "Two", "Then act.", uses=9)]).save(path)
    for _ in range(2):
        library.credit([episode(True, ["s1"])])
        library.save(path)
    assert counts_in(path) == [(2, 2)] and list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "stages",
    [
        {"warm-up": ("TrainSft", {"expert_episodes": 9}), "sft": ("TrainSft", {}), "grpo": ("TrainGrpo", {})},
        {"ssp": ("TrainSelfplay", {"ssp": True}), "sesa": ("TrainSelfplay", {"ssp": False})},
        {"seed": ("Seed", {}), "evolve": ("Evolve", {})},
    ],
)
def test_a_recipes_library_is_its_last_stages_whatever_the_dates(tmp_path, stages):
    for age, (name, (command, flags)) in enumerate(stages.items()):
        files.write_json(tmp_path / name / "config.json", {"command": command, "flags": flags})
        os.utime(tmp_path / name / "config.json", (1000 - age, 1000 - age))
        files.write_jsonl(tmp_path / name / "metrics.jsonl", [{"step": 2}])
        for step, place in enumerate(["best", "final"] if command.startswith("Train") else [""], 1):
            Library([Skill("s1", name, f"Of step {step}.")]).save(tmp_path / name / place / "skills.json")
            files.write_json(tmp_path / name / place / "skillforge.json", {"step": step})
    files.write_json(tmp_path / "test" / "config.json", {"command": "Evaluate", "flags": {}})
    files.write_text(tmp_path / "mine" / "config.json", "// not JSON")
    assert Library.load(tmp_path).skills[0].title == list(stages)[-1]
    assert Library.load(tmp_path).skills[0].principle == "Of step 1."  # the best model's, as under --model
    assert latest_library(tmp_path).skills[0].title == list(stages)[-1]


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
    library.credit([episode(True, "a"), episode(False, "ab"), broken])
    assert [(x.uses, x.successes) for x in library.skills] == [(2, 1), (1, 0)]
    assert [x.average for x in library.skills] == pytest.approx([0.525 * 0.95, 0.475])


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


def test_with_one_place_training_mostly_shows_the_fitting_skill():
    library = Library([Skill("fits", "egg", "p", uses=500, successes=250), *(Skill(x, "t", "p") for x in "ab")])
    shown = Counter()
    for _ in range(200):  # batches of one task
        (skills,) = library.retrieve_for_training([Task("t", "egg")], 1)
        library.record(skills, 0.5)
        shown.update(ids(skills))
    assert shown["fits"] > 140 and min(shown["a"], shown["b"]) > 10


def test_a_library_carries_its_k(tmp_path):
    assert len(load(tmp_path, [TYPED[0]] * 9).retrieve("look")) == 6
    library = load(tmp_path, {"Top K": "2", "skills": [TYPED[0]] * 9})
    assert (len(library.retrieve("look")), len(library.retrieve("look", 3))) == (2, 3)
    flags = [PromptFlags(), PromptFlags(top_k=0), PromptFlags(top_k=6)]
    assert [prompt_form(x, "a/model", "smithy", tmp_path / "skills.json").top_k for x in flags] == [2, 0, 6]


def test_seed_and_evolve_write_the_k_that_evaluation_then_uses(api, tmp_path):
    rows = [
        {"question": f"My {word} number {n} is late.", "answer": word} for n in range(20) for word in ("card", "pin")
    ]
    files.write_jsonl(tmp_path / "rows.jsonl", rows)
    shared = {"env": "answers", "data": tmp_path / "rows.jsonl", "model": api.url, "think": False}
    forge.run_seed(Seed(out=tmp_path / "seed", episodes=2, **shared))
    small = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "limit": 1}
    forge.run_evolve(Evolve(out=tmp_path / "evolve", skills=tmp_path / "seed", top_k=2, **small, **shared))
    for stage, top_k in (("seed", 1), ("evolve", 2)):
        results, (played,) = evaluated(tmp_path / f"test-{stage}", skills=tmp_path / stage, limit=1, **shared)
        assert results["evaluated"]["top_k"] == len(played["skill_ids"]) == top_k


@pytest.mark.parametrize("length", [30, 500, 501, 507, 3000])
def test_a_task_is_never_its_own_example(length):
    goal = ("Where is my card? " * 200)[:length]
    examples = [{"task": shorten(goal, 500), "answer": "own"}, {"task": "A card.", "answer": "other"}]
    skills = [Skill("s1", "t", "p", extra={"examples": examples})]
    assert as_prompt(skills, goal).endswith("-> other") and as_prompt(skills, f"So, where? {goal}").endswith("-> own")


def test_a_skills_escapes_never_reach_the_terminal():
    text = "a\x1b[2J\x07\x9b\nb"
    library = Library([Skill(text, text, text, task_type=text)])
    library.add(1, text, title=text, principle=text, parent=text, contest=Contest(text, result="won"))
    lines = [*describe_library(library), *describe_winners(library), *describe_events(library, library.events)]
    assert all(line.isprintable() for line in lines) and sum(r"\x1b[2J" in line for line in lines) == len(lines) - 2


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
