"""A new skill gets in only by passing its screen, and then by winning on other tasks."""

import itertools
import math
import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from contest_simulation import contest_of
from helpers import SMALL, credit, episode, grpo_flags, jobs_of, rows_of

import forge
import report
import train_grpo
from skillforge import Episode, Library, Skill, Task, UserError, files, trials
from skillforge.frozen.evolve import Evolve
from skillforge.reporting import export
from skillforge.skills import Contest
from skillforge.teacher import Teacher

TASKS = [Task(f"t{number}", "polish the silver") for number in range(8)]


def forging(**changes):
    return train_grpo.TrainGrpo(
        out=Path("unused"), **{"promotion": "contest", "tasks_per_step": 4, "top_k": 3} | changes
    )


def seeds():
    texts = ["Polish silver with wool.", "Silver likes polish.", "Polish slowly.", "Sweep up."]
    return Library([Skill(f"s{number}", "Seed", text, uses=40, successes=20) for number, text in enumerate(texts, 1)])


def enter(library, principle, parent=None, **fields):
    contest = Contest(parent and parent.id, parent.text if parent else "", **fields)
    born = {"parent": parent and parent.id, "state": "contender", "contest": contest}
    return library.add(0, "mutation", title="New", principle=principle, **born)


def prompts(library, flags, step=1):
    jobs = jobs_of(TASKS, library, step, flags)
    shown = [tuple(skill.id for skill in job.skills) for job in jobs]
    return [shown[start : start + flags.group_size] for start in range(0, len(jobs), flags.group_size)]


def play(library, flags, wins, steps=10):
    for step in range(1, steps + 1):
        episodes = []
        for job in jobs_of(TASKS, library, step, flags):
            ids = [skill.id for skill in job.skills]
            episodes.append(Episode(job.task, ids, success=wins(ids), withheld_ids=job.withheld_ids))
        credit(library, episodes, flags)
        forge.cycle(library, flags, step)


@pytest.mark.parametrize("fitness", ["ratio", "lift"])
def test_a_group_sees_the_child_its_parent_or_neither_beside_the_same_other_skills(fitness):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    *contests, plain = prompts(library, forging(fitness=fitness))
    assert not any(child.id in ids for ids in plain)  # a quarter of the batch is left to find new failures
    for group in contests:
        assert Counter(frozenset(ids) - {"s2", "s3"} for ids in group) == {
            frozenset([child.id]): 4,
            frozenset(["s1"]): 2,
            frozenset(): 2,
        }


def test_a_new_skill_plays_against_its_absence_and_the_skill_that_it_pushes_out():
    library = seeds()
    new = enter(library, "Polish the silver, all silver.")
    assert sorted(map(len, prompts(library, forging(top_k=6))[0])) == [4] * 4 + [5] * 4
    group = prompts(library, forging(top_k=2))[0]
    assert sorted(map(len, group)) == [1] * 2 + [2] * 6 and sum(new.id in ids for ids in group) == 4


def test_a_test_that_is_passed_leaves_the_whole_half_to_the_other():
    library = seeds()
    enter(library, "Rub it with chalk.", library.skills[0], over_today=[1.0] * 5)
    assert sorted(map(len, prompts(library, forging())[0])) == [2] * 4 + [3] * 4


def test_its_tasks_are_drawn_on_purpose_and_never_the_one_that_it_came_from():
    library = seeds()
    tasks = [Task(str(number), "sell the gold") for number in range(100)]
    tasks += [Task(f"own {number}", "sell the tin", family="own") for number in range(3)]
    tasks += [Task(f"other {number}", "sell the tin") for number in range(3)]
    new = enter(library, "Tin sells on Mondays.", about="tin", origin="own 0")
    jobs = jobs_of(tasks, library, 1, forging())
    assert Counter(job.task.id for job in jobs if new in job.skills) == {f"other {number}": 4 for number in range(3)}


@pytest.mark.parametrize("group_size", [2, 8])
@pytest.mark.parametrize("helps", [False, True])
def test_the_screen_plays_its_own_task_and_is_no_evidence(helps, group_size):
    library = seeds()
    new = enter(library, "Rub the silver with chalk.", origin="t3", to_beat=0.0)
    flags = forging(group_size=group_size, retire=False)
    assert {job.task.id for job in jobs_of(TASKS, library, 1, flags) if new in job.skills} == {"t3"}
    play(library, flags, lambda ids: helps and new.id in ids, steps=1 if helps else trials.SCREEN // group_size)
    assert (new.contest.groups, new.contest.evidence, new.contest.to_beat is None) == (0, 0, helps)
    assert library.events[-1]["reason"] == ("mutation" if helps else "failed its screen")


def test_the_screen_does_not_blame_it_for_a_failure_at_another_turn():
    library = seeds()
    new = enter(library, "Rub the silver with chalk.", origin="t3", to_beat=0.0, turns=3)
    play(library, forging(retire=False), lambda _: False, steps=1)
    assert (new.state, new.contest.to_beat) == ("contender", None)


def test_a_placebo_does_not_win_by_pushing_out_a_false_parent():
    library = seeds()
    placebo = enter(library, "Bananas are yellow.", library.skills[0])
    play(library, forging(retire=False), lambda ids: "s1" not in ids)
    assert trials.odds(placebo.contest.over_today) >= 20 and placebo.contest.result == "lost"


@pytest.mark.parametrize(("harms", "state"), [(True, "retired"), (False, "active")])
def test_a_parent_that_does_worse_than_no_skill_goes_although_its_child_loses(harms, state):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    play(library, forging(retire_below=0.0, stable_uses=10**6), lambda ids: not (harms and "s1" in ids))
    assert (child.contest.result, library.skills[0].state) == ("lost", state)


def test_a_parent_that_a_cue_hides_still_has_to_play():
    library = seeds()
    parent = library.skills[0]
    parent.note("harmed", "polish silver")
    child = enter(library, "Rub it with chalk.", parent)
    assert parent not in library.retrieve(TASKS[0], 2)
    play(library, forging(top_k=2, retire_below=0.0), lambda ids: child.id in ids)
    assert (child.contest.result, parent.state) == ("won", "retired")


def test_under_lift_the_rest_of_its_groups_measures_the_parent():
    library = seeds()
    enter(library, "Bananas are yellow.", library.skills[0])
    play(library, forging(fitness="lift", tasks_per_step=3), lambda ids: "s1" not in ids, steps=1)
    assert library.skills[0].lift.interval()[0] == -1


def test_a_contender_is_hidden_until_it_wins_and_then_stands_where_its_parent_stood(tmp_path):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])  # it shares no word with the task
    before = [skill.id for skill in library.retrieve(TASKS[0], 2)]
    library.save(tmp_path / "skills.json")
    export.run_export(export.Export(source=tmp_path / "skills.json", to="agent-skills", out=tmp_path / "export"))
    assert Library.load(tmp_path / "skills.json") == library and len(Library.load(tmp_path / "export").skills) == 4
    assert set(before) == {"s1", "s2"} and child not in library.retrieve(TASKS[0], 99)

    play(library, forging(retire_below=0.0), lambda ids: child.id in ids)
    assert child.contest.result == "won" and library.skills[0].state == "retired" and len(library.live()) == 4
    assert {skill.id for skill in library.retrieve(TASKS[0], 2)} == {child.id, "s2"}


@pytest.mark.parametrize(("wins", "result"), [(lambda ids: "s5" not in ids, "lost"), (lambda ids: True, "undecided")])
def test_a_child_that_does_not_win_is_retired(wins, result):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    play(library, forging(contest_groups=12, retire=False, stable_above=1.0), wins)
    assert (child.state, child.contest.result) == ("retired", result) and library.skills[0].state != "retired"


def test_a_second_child_must_beat_the_winner_and_not_the_old_parent():
    library = seeds()
    twins = [enter(library, text, library.skills[0]) for text in ("Rub it with chalk.", "Chalk is the thing.")]
    play(library, forging(retire=False), lambda ids: any(twin.id in ids for twin in twins), 20)
    winner, other = sorted(twins, key=lambda twin: twin.state == "retired")
    assert (winner.contest.result, other.contest.result, other.contest.rival) == ("won", "lost", winner.id)


def test_under_no_retire_a_winner_enters_and_its_parent_stays():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    play(library, forging(retire=False), lambda ids: child.id in ids)
    assert child.contest.result == "won" and len(library.live()) == 5


def test_a_winner_without_a_parent_resets_only_those_that_are_about_the_same():
    library = seeds()
    gains = {"over_today": [1.0] * 2, "over_nothing": [1.0] * 2}
    winner = enter(library, "Rub it with chalk.", about="silver", over_today=[1.0] * 5, over_nothing=[1.0] * 5)
    unrelated = enter(library, "Dry the spoons first.", about="spoons", **gains)
    twin = enter(library, "Chalk is the thing.", about="silver", **gains)
    forge.cycle(library, forging(), 1)
    assert (winner.contest.result, unrelated.contest.over_today, twin.contest.over_today) == ("won", [1, 1], [])


def test_a_child_outlives_a_parent_that_is_retired_meanwhile():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0], over_today=[1.0] * 5, over_nothing=[0.5])
    library.skills[0].uses = 1000
    forge.cycle(library, forging(), 1)
    assert library.skills[0].state == "retired" and (child.contest.rival, child.contest.over_today) == (None, [0.5])
    assert any(child.id in ids for ids in prompts(library, forging())[0])


def test_few_contests_at_a_time_and_none_blocks_its_place_for_ever():
    library = seeds()
    unfit = enter(library, "Feed the horse.")
    waiting = enter(library, "Rub it with chalk.", library.skills[0])
    flags = forging(contests=1, retire=False, top_k=2)
    assert forge.cycle(library, flags, 0, Teacher(lambda *_: 1 / 0)) == []  # the teacher is not asked
    play(library, flags, lambda ids: True, steps=math.ceil(trials.MAX_IDLE / 3))  # three groups a step are open to it
    assert (unfit.contest.result, unfit.contest.groups, waiting.contest.groups) == ("undecided", 0, 0)
    assert any(waiting.id in ids for group in prompts(library, flags) for ids in group)


def test_a_rule_for_all_tasks_is_not_tested_on_the_wordiest_first():
    tasks = [Task(str(n), f"polish the silver{' cup and spoon' * (n % 2)}") for n in range(40)]
    library = Library()
    enter(library, "Polish each silver cup and spoon.")
    drawn = [
        task
        for seed in range(20)
        for task, _ in trials.draw_contests(library, tasks, forging(), 3, 4, 4, random.Random(seed))
    ]
    assert 0.3 < fmean("cup" in task.goal for task in drawn) < 0.7


def test_an_error_is_no_loss_for_either_side():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    group = [episode(False, [child.id]), episode(True, ["s1"])]
    group[0].error, group[1].withheld_ids = "it broke", [child.id]
    credit(library, group, forging(group_size=2))
    assert (child.contest.groups, child.contest.evidence) == (0, 0)


@pytest.mark.parametrize("gains", [(-1, 1), (-0.25, 0, 0.25), (-0.5, -0.5, 1)])
def test_without_a_mean_gain_the_odds_are_a_fair_bet_however_the_tasks_differ(gains):
    assert fmean(map(trials.odds, itertools.product(gains, repeat=5))) == pytest.approx(1)


@pytest.mark.parametrize(
    ("effects", "least", "most"),
    [((0.2, 0), 0.9, 1), ((0, 0), 0, 0.05), ((0, -0.4), 0, 0.05), ((0, 0, 0.5), 0, 0.05)],
    ids=["gains 20", "gains nothing", "a placebo for a false parent", "helps here and harms there"],
)
def test_planted_effects_over_200_seeds(effects, least, most):
    assert least <= fmean(contest_of(seed, *effects).result == "won" for seed in range(200)) <= most


def test_a_contest_of_an_earlier_release_opens_whole_and_goes_on(tmp_path):
    stored = {"rival": "s1", "retrieved_as": "Polish silver", "about": "silver", "groups": 4, "evidence": 1.5}
    stored |= {"wins": 9, "episodes": 16, "rival_wins": 5, "rival_episodes": 16, "idle": 30, "result": "open"}
    contender = {"title": "New", "principle": "Rub it with chalk.", "state": "contender", "contest": stored}
    files.write_json(tmp_path / "old.json", [*(skill.record() for skill in seeds().skills), contender])
    library = Library.load(tmp_path / "old.json")
    assert stored.items() <= library.skills[-1].record()["contest"].items()
    play(library, forging(retire_below=0.0), lambda ids: "s5" in ids)
    assert library.skills[-1].contest.result == "won"


def test_a_key_of_your_own_called_contest_is_kept_and_a_contender_needs_ours(tmp_path):
    files.write_json(tmp_path / "own.json", [{"title": "A", "principle": "B", "contest": {"rival": "Ann"}}])
    (skill,) = Library.load(tmp_path / "own.json").skills
    assert skill.contest is None and skill.record()["contest"] == {"rival": "Ann"}
    files.write_json(tmp_path / "bad.json", [{"title": "A", "principle": "B", "state": "contender"}])
    with pytest.raises(UserError, match="needs the `contest`"):
        Library.load(tmp_path / "bad.json")


def test_training_with_contests_resumes_to_the_same_library_and_validates_without_contenders(warm, tmp_path, api):
    settings = {"promotion": "contest", "teacher": api.url, "forge_every": 1, "retire_below": 0.0, "resume": True}
    train_grpo.main(grpo_flags(warm, tmp_path / "whole", steps=4, **settings))
    for steps in (2, 4):
        train_grpo.main(grpo_flags(warm, tmp_path / "broken", steps=steps, **settings))
    whole, broken = (Library.load(tmp_path / name / "final/skills.json") for name in ("whole", "broken"))
    assert whole == broken and any(skill.contest and skill.uses for skill in whole.skills)
    assert {row["skills"] for row in rows_of(tmp_path / "whole/metrics.jsonl")} == {18}


def test_evolve_finds_the_smithys_corrections_and_shows_them(api, tmp_path, capsys, drawn):
    """The agent obeys its skills and guesses the rest. The teacher only repeats the best choice that it is shown."""

    def answer(messages):
        text = messages[0]["content"]
        if "Write one better rule" in text:
            return f"Rule: For bronze, {text.rpartition('the agent should ')[2]}"
        if len(messages) < 5:
            return "heat" if len(messages) == 1 else "use hammer"
        advised = [bath for bath in ("oil", "water", "brine", "sand") if f"in {bath}." in text]
        return f"quench in {advised[0] if advised else rng.choice(['oil', 'water', 'brine', 'sand'])}"

    rng = random.Random(0)
    api.answer = answer
    (tmp_path / "bronze.py").write_text(BRONZE)
    Library([Skill("s1", "Bronze", "Quench bronze in oil.")]).save(tmp_path / "seeds.json")
    where = {"env": str(tmp_path / "bronze.py"), "skills": tmp_path / "seeds.json", "out": tmp_path / "out"}
    sizes = {"steps": 12, "tasks_per_step": 4, "forge_every": 1, "concurrency": 1, "teacher_tries": 0}
    forge.run_evolve(Evolve(model=api.url, **SMALL | where | sizes))
    compared = files.read_json(tmp_path / "out/comparison.json")
    assert (compared["before"]["success"], compared["after"]["success"]) == (0, 1)
    assert rows_of(tmp_path / "out/events.jsonl") == Library.load(tmp_path / "out").events
    capsys.readouterr()
    forge.run_show(forge.Show(tmp_path / "out"))
    assert "  was: Bronze: Quench bronze in oil.\n  now: Bronze: For bronze, quench in " in capsys.readouterr().out
    report.main(report.Report([tmp_path / "out"]))
    assert "wins with it" in (tmp_path / "out/report.html").read_text()


BRONZE = """
from skillforge.tasks import smithy

class Bronze(smithy.Smithy):
    def tasks(self, split):
        return [self.order(0, "bronze", "sword", customer) for customer in smithy.CUSTOMERS]
"""
