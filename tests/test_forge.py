import copy
import random
from collections import Counter
from pathlib import Path

import pytest
from helpers import episode, rows_of

import forge
from skillforge.config import Rules
from skillforge.episodes import Reply, Task, UserError
from skillforge.skills import Library, Skill
from skillforge.teacher import ASK, Evidence, Teacher, read_skill

RULES = Rules()


def library_of(*specs):
    """Each spec is (state, successes, uses) and perhaps a generation."""
    skills = [Skill(f"s{n}", "title", f"old rule {n}", "", None, x[0], x[2], x[1], *x[3:]) for n, x in enumerate(specs)]
    return Library(skills)


def states(library):
    return [skill.state for skill in library.skills]


def writer(conversations, seeds, max_tokens, temperature):
    return [Reply(f"Try the way of {seed}.") for seed in seeds]


WRITER = Teacher(writer)


@pytest.mark.parametrize(
    ("spec", "after"),
    [
        (("trial", 5, 9), "trial"),
        (("trial", 5, 10), "active"),
        (("stable", 50, 100), "stable"),
        (("stable", 49, 100), "active"),
        (("stable", 0, 4), "stable"),
        (("active", 20, 50), "active"),
        (("active", 19, 50), "retired"),
        (("active", 0, 49), "active"),
        (("active", 0, 19, 1), "active"),
        (("active", 7, 20, 1), "retired"),
        (("active", 8, 20, 1), "active"),
        (("active", 21, 30), "stable"),
        (("active", 69, 100), "active"),
        (("active", 29, 29), "active"),
        (("stable", 10, 100), "retired"),  # demoted and retired in one cycle
        (("trial", 0, 20, 1), "retired"),
        (("trial", 30, 30), "stable"),
        (("retired", 90, 100), "retired"),
    ],
)
def test_each_rule_at_its_boundary(spec, after):
    library = library_of(spec)
    forge.cycle(library, RULES, 10)
    assert states(library) == [after]


def test_the_three_lowest_retire():
    library = library_of(*[("active", wins, 100) for wins in (30, 10, 39, 0, 20)])
    forge.cycle(library, RULES, 10)
    assert states(library) == ["active", "retired", "active", "retired", "retired"]


def test_the_cap_takes_the_lowest_active_whatever_their_use():
    library = library_of(("trial", 0, 9), ("stable", 5, 10), *[("active", wins, 10) for wins in (9, 8, 7, 6, 5)])
    forge.cycle(library, Rules(cap=7), 10)
    assert "retired" not in states(library)
    forge.cycle(library, Rules(cap=3), 20)
    assert states(library) == ["trial", "stable", "active", *["retired"] * 4]
    forge.cycle(library, Rules(cap=0), 30)
    assert [skill.id for skill in library.live()] == ["s0", "s1"]


def test_the_cap_comes_after_mutation():
    library = library_of(("active", 5, 10))
    forge.cycle(library, Rules(cap=1), 10, WRITER)
    assert states(library) == ["retired", "trial"]


def test_no_retire_also_lifts_the_cap():
    library = library_of(("active", 0, 100))
    forge.cycle(library, Rules(retire=False, cap=0), 10)
    assert states(library) == ["active"]


def test_moving_average_fitness_sees_a_skill_go_bad():
    library = library_of(("stable", 900, 1000))
    library.credit([episode(False, ["s0"])] * 30)
    by_average = copy.deepcopy(library)
    forge.cycle(library, RULES, 10)
    forge.cycle(by_average, Rules(fitness="average"), 10)
    assert states(library) + states(by_average) == ["stable", "retired"]


def test_parents_lie_in_the_band_and_weaker_ones_are_drawn_more():
    outside = [("active", 39, 100), ("active", 71, 100), ("active", 2, 4), ("stable", 5, 10), ("trial", 3, 6)]
    library = library_of(("active", 2, 5), ("active", 7, 10), *outside)
    assert sorted(x.id for x in forge.draw_parents(library, RULES, random.Random(0))) == ["s0", "s1"]
    one = Rules(max_mutations=1)
    drawn = Counter(forge.draw_parents(library, one, random.Random(seed))[0].id for seed in range(3000))
    assert drawn["s0"] / 3000 == pytest.approx(0.6 / 0.9, abs=0.03)
    assert len({x.id for x in forge.draw_parents(library_of(*[("active", 5, 10)] * 9), RULES, random.Random(0))}) == 5


def test_a_child_is_born_on_trial_is_retrieved_and_leaves_trial():
    library = library_of(("active", 5, 10, 2), ("retired", 0, 99))
    library.skills[0].task_type = "iron"
    forge.cycle(library, RULES, 10, WRITER)
    parent, _, child = library.skills
    assert (child.id, child.state, child.uses, child.generation, child.parent) == ("s2", "trial", 0, 3, "s0")
    assert (child.task_type, parent.state) == ("iron", "active")
    assert library.retrieve_for_training([Task("t", "old rule", "iron")], 6) == [[child]]
    library.credit([episode(True, ["s2"])] * 10)
    forge.cycle(library, RULES, 20)
    assert child.state == "active"


def test_a_skill_merged_from_two_takes_their_place_and_names_both(tmp_path):
    library = library_of(("active", 5, 10), ("stable", 9, 10, 2), ("active", 5, 10))
    library.skills[0].task_type = "iron"
    library.merge(*library.skills[:2], step=10, title="Both", principle="Do both.")
    library.save(tmp_path / "skills.json")
    _, merged = Library.load(tmp_path / "skills.json").live()
    assert (merged.state, merged.generation, merged.task_type, merged.uses) == ("trial", 3, None, 0)
    assert merged.extra == {"merged_from": ["s0", "s1"]} and states(library)[:2] == ["retired"] * 2


def test_the_teacher_sees_goal_actions_and_outcome():
    library, evidence = library_of(("active", 6, 12)), Evidence()
    failures = [episode(False, ["s0"], turns=n) for n in range(1, 11)]
    failures[-1].turns[-1].result = "start " + "x" * 5000 + " end"
    evidence.add([*failures, episode(True, ["s0"], turns=40), episode(False, [], turns=40)], keep=8)
    (exchange,) = forge.cycle(library, RULES, 10, WRITER, "the smithy", evidence)
    request = exchange["request"]
    assert request.count("Task: the goal") == 8 and request.count("act 39") == 1  # the win, and not the other's loss
    for part in (
        "the smithy",
        "old rule 0",
        "6 of the 12",
        "0.50",
        "act 0; act 1",
        "act 9",
        "result 8",
        "[...]",
        "x end",
    ):
        assert part in request


@pytest.mark.parametrize(
    ("reply", "outcome"),
    [
        (Reply(""), "unusable"),
        (Reply('{"title": "half a'), "unusable"),
        (Reply("<think>Let me see what to write"), "unusable"),
        (Reply("Quench the iron in the", finished=False), "unusable"),
        (Reply(ASK), "unusable"),
        (Reply("word " * 500), "unusable"),
        (Reply("OLD rule 0!"), "copy"),
        (ConnectionError("down"), "failed"),
    ],
)
def test_a_bad_reply_leaves_the_library_whole(reply, outcome):
    library = library_of(("active", 5, 10))
    (exchange,) = forge.cycle(library, RULES, 10, Teacher(lambda *_: [reply]))
    assert exchange["outcome"] == outcome and library == library_of(("active", 5, 10))


@pytest.mark.parametrize(
    "text",
    [
        "Title: Oil\nRule: Quench iron in oil.\nWhen: Iron is hot.",
        "<think>Rule: no</think>Sure:\n1. **Title:** Oil\n**Rule**: Quench iron in oil.\nwhen to apply: Iron is hot.",
        '```json\n{"title": "Oil", "principle": "Quench iron in oil.", "when_to_apply": "Iron is hot."}\n```',
        'Here it is:\n\n"Quench iron in oil."\nTitle: Oil\nWhen: Iron is hot.',
    ],
)
def test_forms_of_a_usable_reply(text):
    expected = {"title": "Oil", "principle": "Quench iron in oil.", "when_to_apply": "Iron is hot."}
    assert read_skill(Reply(text)) == expected


def test_append_only_grows_the_weak_types_and_removes_nothing():
    library, evidence = library_of(("active", 0, 100)), Evidence()
    evidence.add([episode(n < 4, turns=n + 1, task_type="iron") for n in range(10)], 8)
    evidence.add([episode(n < 3, turns=n + 1, task_type="tin") for n in range(10)], 8)
    forge.append_only(library, RULES, 10, WRITER, "smithy", evidence)
    assert [(x.state, x.task_type) for x in library.skills] == [("active", None), *[("trial", "tin")] * 3]


@pytest.mark.parametrize("seed", range(20))
def test_invariants_over_random_histories(seed, tmp_path):
    legal = {(None, "trial"), ("trial", "active"), ("active", "stable"), ("stable", "active"), ("active", "retired")}
    rng = random.Random(seed)
    library, rules = library_of(*[("active", 0, 0)] * 8), Rules(cap=rng.randint(4, 14))
    replayed = {skill.id: "active" for skill in library.skills}
    for step in range(1, 16):
        for skill in library.live():
            chance = rng.random()
            library.credit([episode(rng.random() < chance, [skill.id]) for _ in range(rng.randrange(25))])
        forge.cycle(library, rules, step, Teacher(writer, seed=seed))
        assert len(library.live()) <= rules.cap or not library.in_state("active")
    for event in library.events:
        assert (event["from"], event["to"]) in legal and replayed.get(event["skill"]) == event["from"]
        replayed[event["skill"]] = event["to"]
    assert list(replayed.items()) == [(skill.id, skill.state) for skill in library.skills] and len(replayed) > 8
    library.save(tmp_path / "skills.json")
    assert Library.load(tmp_path / "skills.json") == library


def pre_retired(records, others=(0, 0), **changes):
    """One skill for each (successes, uses), beside `others` episodes of the same type that saw no skill."""
    library = library_of(*[("active", 0, 0)] * len(records))
    played = [episode(n < wins, [f"s{s}"]) for s, (wins, uses) in enumerate(records) for n in range(uses)]
    played += [episode(n < others[0]) for n in range(others[1])]
    library.credit(played)
    forge.pre_retire(library, played, forge.PreRetire(out=Path("unused"), **changes))
    assert [(skill.successes, skill.uses) for skill in library.skills] == records
    return states(library)


def test_pre_retirement_at_its_boundaries():
    found = pre_retired([(0, 2), (0, 3), (29, 100), (30, 100), (69, 100), (70, 100), (0, 0)], others=(900, 1000))
    assert found == ["active", "retired", "retired", "active", "active", "stable", "active"]


def test_pre_retirement_spares_a_weak_models_library():
    weak = [(2, 20), (1, 20), (3, 20), (2, 20), (2, 20)]
    assert pre_retired(weak) == ["active"] * 5
    assert pre_retired(weak, significance=1) == ["retired", "retired", "active", "retired", "active"]
    assert pre_retired(weak, significance=1, max_pre_retired=None) == ["retired"] * 5
    assert pre_retired(weak, significance=1, max_pre_retired=0) == ["active"] * 5


def test_a_cycle_whose_teacher_answers_no_call_writes_nothing(tmp_path, api):
    api.objection = lambda request: 400 if request["messages"][0]["content"].startswith("An agent") else None
    library_of(("active", 5, 10)).save(tmp_path / "before.json")
    with pytest.raises(UserError, match="the teacher has answered no call"):
        forge.run_cycle(forge.Cycle(skills=tmp_path / "before.json", out=tmp_path / "after.json", teacher=api.url))
    assert not (tmp_path / "after.json").exists()


def test_the_commands_cycle_and_show(tmp_path, api, capsys):
    before, after = tmp_path / "before.json", tmp_path / "after.json"
    library_of(("active", 0, 50), ("active", 5, 10)).save(before)
    forge.run_cycle(forge.Cycle(skills=before, out=tmp_path / "plain.json", max_mutations=0))
    assert states(Library.load(tmp_path / "plain.json")) == ["retired", "active"]
    forge.run_cycle(forge.Cycle(skills=before, out=after, teacher=api.url))
    assert states(Library.load(after)) == ["retired", "active", "trial"]
    assert rows_of(tmp_path / "after.teacher.jsonl")[0]["skill"] == "s2"
    capsys.readouterr()
    forge.run_show(forge.Show(after, events=True))
    shown = capsys.readouterr().out
    assert "Try the bath" in shown and "s0 active -> retired (low fitness, 0/50)" in shown
    with pytest.raises(UserError, match="exists"):
        forge.run_cycle(forge.Cycle(skills=before, out=before))
    assert states(Library.load(before)) == ["active", "active"]
