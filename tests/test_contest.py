"""A child gets in only by beating its parent."""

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
from skillforge import Episode, Library, Reply, Skill, Task, UserError, files, trials
from skillforge.frozen.evolve import Evolve
from skillforge.reporting import export
from skillforge.teacher import Evidence, Teacher, to_correct

TASKS = [Task(f"t{number}", "polish the silver") for number in range(8)]


def forging(**changes):
    return train_grpo.TrainGrpo(
        out=Path("unused"), **{"promotion": "contest", "tasks_per_step": 4, "top_k": 3} | changes
    )


def seeds():
    texts = ["Polish silver with wool.", "Silver likes polish.", "Polish slowly.", "Sweep up."]
    return Library([Skill(f"s{number}", "Seed", text, uses=40, successes=20) for number, text in enumerate(texts, 1)])


def enter(library, principle, parent=None):
    entry = trials.entry_for(parent)
    return library.add(0, "mutation", title="New", principle=principle, parent=parent and parent.id, **entry)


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
def test_half_of_a_group_sees_the_child_in_its_parents_place_with_the_same_other_skills(fitness):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    groups = [group for group in prompts(library, forging(fitness=fitness)) if any("s1" in ids for ids in group)]
    assert groups
    for group in groups:
        with_child = [ids for ids in group if child.id in ids]
        with_parent = [ids for ids in group if "s1" in ids]
        assert len(with_child) == len(with_parent) == 4 and not set(with_child) & set(with_parent)
        assert Counter(tuple("s1" if name == child.id else name for name in ids) for ids in with_child) == Counter(
            with_parent
        )


def test_a_new_skill_plays_against_its_absence_or_the_skill_that_it_pushes_out():
    library = seeds()
    new = enter(library, "Polish the silver, all silver.")
    for group in prompts(library, forging(top_k=6)):
        assert sorted(map(len, group)) == [4] * 4 + [5] * 4
    for group in prompts(library, forging(top_k=2)):
        assert set(map(len, group)) == {2} and sum(new.id in ids for ids in group) == 4


def test_a_narrow_child_plays_only_the_tasks_that_its_parent_speaks_of():
    library = seeds()
    entry = trials.entry_for(library.skills[0], ["melt the silver", "cast the silver"])
    child = library.add(0, "mutation", title="New", principle="Rub it with chalk.", **entry)
    tasks = [Task("a", "sell the silver"), Task("b", "sell the gold")]
    jobs = jobs_of(tasks, library, 1, forging(top_k=4))
    assert Counter(job.task.id for job in jobs if child in job.skills) == {"a": 8}
    assert all(library.skills[0] in job.skills for job in jobs if job.task.id == "b")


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
def test_a_child_that_does_not_win_is_retired_and_the_teacher_hears_of_it(wins, result):
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    flags = forging(contest_groups=12, retire=False, stable_above=1.0)
    play(library, flags, wins)
    assert (child.state, child.contest.result) == ("retired", result) and library.skills[0].state != "retired"
    library.skills[0].state, library.skills[0].successes = "active", library.skills[0].uses // 2
    exchanges = forge.cycle(library, flags, 11, Teacher(lambda asked, *_: [Reply("Rub it with chalk!")] * len(asked)))
    (exchange,) = [exchange for exchange in exchanges if exchange["parent"] == "s1"]
    assert "did not help:\n- Rub it with chalk." in exchange["request"] and exchange["outcome"] == "copy"
    assert {other["outcome"] for other in exchanges if other is not exchange} <= {"usable"}  # for other places


def test_a_second_child_must_beat_the_winner_and_not_the_old_parent():
    library = seeds()
    twins = [enter(library, text, library.skills[0]) for text in ("Rub it with chalk.", "Chalk is the thing.")]
    play(library, forging(retire=False, contest_groups=12), lambda ids: any(twin.id in ids for twin in twins), 20)
    winner, other = sorted(twins, key=lambda twin: twin.state == "retired")
    assert (winner.contest.result, other.contest.result, other.contest.rival) == ("won", "undecided", winner.id)


def test_under_no_retire_a_winner_enters_and_its_parent_stays():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    play(library, forging(retire=False), lambda ids: child.id in ids)
    assert child.contest.result == "won" and len(library.live()) == 5


def test_a_winner_without_a_parent_resets_only_its_near_copy():
    library = seeds()
    texts = ("Rub it with chalk.", "Dry the spoons first.", "Always rub it with chalk!")
    winner, unrelated, copy = (enter(library, text) for text in texts)
    winner.contest.evidence, unrelated.contest.evidence, copy.contest.evidence = 9.0, 2.0, 2.0
    forge.cycle(library, forging(), 1)
    assert (winner.contest.result, unrelated.contest.evidence, copy.contest.evidence) == ("won", 2.0, 0)


def test_a_child_outlives_a_parent_that_is_retired_meanwhile():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    child.contest.evidence = 2.0
    library.skills[0].uses = 1000
    forge.cycle(library, forging(), 1)
    assert library.skills[0].state == "retired" and (child.contest.rival, child.contest.evidence) == (None, 0)
    assert any(child.id in ids for ids in prompts(library, forging())[0])


def test_few_contests_at_a_time_and_none_blocks_its_place_for_ever():
    library = seeds()
    unfit = enter(library, "Feed the horse.")
    unfit.task_type = "stable"
    library.skills[3].task_type = "silver"
    waiting = enter(library, "Rub it with chalk.", library.skills[0])
    flags = forging(contests=1, retire=False, top_k=2)
    assert forge.cycle(library, flags, 0, Teacher(lambda *_: 1 / 0)) == []  # the teacher is not asked
    play(library, flags, lambda ids: True, steps=trials.MAX_IDLE // 4)
    assert (unfit.contest.result, unfit.contest.groups, waiting.contest.groups) == ("undecided", 0, 0)
    assert any(waiting.id in ids for group in prompts(library, flags) for ids in group)


def test_an_error_is_no_loss_for_either_side():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    group = [episode(False, [child.id]), episode(True, ["s1"])]
    group[0].error, group[1].withheld_ids = "it broke", [child.id]
    credit(library, group, forging(group_size=2))
    assert (child.contest.groups, child.contest.evidence) == (0, 0)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 8, 12])
def test_without_a_gain_the_odds_are_a_fair_bet_whatever_the_task(size):
    """Exactly, over all ways to deal a group's wins to its halves. This is what lets every step look at the odds."""
    for wins in range(size + 1):
        by_half = []
        for half in {size // 2, (size + 1) // 2}:
            odds = []
            for shown in itertools.combinations(range(size), half):
                group = [Episode(TASKS[0], ["c"] * (member in shown), success=member < wins) for member in range(size)]
                sums = trials.group_sums(group, "c")
                odds.append(math.exp(trials.GAIN * sums.extra_wins - trials.GAIN**2 / 2 * sums.variance))
            by_half.append(fmean(odds))
        assert fmean(by_half) <= 1 + 1e-9


def test_in_a_group_of_odd_size_either_side_may_be_short():
    library = seeds()
    child = enter(library, "Rub it with chalk.", library.skills[0])
    plans = [trials.contest_group(library.skills[:2], child, 0, 3, random.Random(seed)) for seed in range(400)]
    assert fmean(sum(child in shown for shown, _ in plan) for plan in plans) == pytest.approx(1.5, abs=0.06)


@pytest.mark.parametrize(("effect", "least", "most"), [(0.2, 0.9, 1), (0, 0, 0.05), (-0.2, 0, 0.05)])
def test_planted_effects_over_200_seeds(effect, least, most):
    assert least <= fmean(contest_of(seed, effect).result == "won" for seed in range(200)) <= most


def test_a_false_skill_that_was_retired_gets_a_correction_and_a_gap_gets_a_new_skill():
    library = seeds()
    library.move(library.skills[0], "retired", 0, "pre-retirement")
    evidence = Evidence()
    played = [episode(True, turns=2), episode(False)]
    for attempt in played:
        attempt.task = TASKS[0]
    evidence.add(played, keep=8)
    replies = [Reply("Rub it with chalk."), Reply("Dry it well afterwards.")]
    forge.cycle(library, forging(max_mutations=1), 1, Teacher(lambda *_: replies), "the shop", evidence)
    entered = [(skill.parent, skill.contest.rival) for skill in library.in_state("contender")]
    assert entered == [("s1", None), (None, None)]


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
    assert whole == broken and any(skill.contest.groups for skill in whole.in_state("contender"))
    assert {row["skills"] for row in rows_of(tmp_path / "whole/metrics.jsonl")} == {18}


def test_evolve_finds_the_smithys_corrections_and_shows_them(api, tmp_path, capsys, drawn):
    """The agent obeys its skills and guesses the rest. The teacher only repeats the best choice that it is shown."""

    def answer(messages):
        text = messages[0]["content"]
        if "Write one better rule" in text:
            choice = text.partition("when it chose to ")[2].rstrip(".").split(" or ")[0]
            return f"Rule: For bronze, {choice}." if "Bronze" in text else "Rule: no"
        if len(messages) < 5:
            return "heat" if len(messages) == 1 else "use hammer"
        advised = [bath for bath in ("oil", "water", "brine", "sand") if f"in {bath}." in text]
        return f"quench in {advised[0] if advised else rng.choice(['oil', 'water', 'brine', 'sand'])}"

    rng = random.Random(0)
    api.answer = answer
    (tmp_path / "bronze.py").write_text(BRONZE)
    Library([Skill("s1", "Bronze", "Quench bronze in oil.")]).save(tmp_path / "seeds.json")
    where = {"env": str(tmp_path / "bronze.py"), "skills": tmp_path / "seeds.json", "out": tmp_path / "out"}
    sizes = {"steps": 12, "tasks_per_step": 4, "forge_every": 3, "concurrency": 1}
    forge.run_evolve(Evolve(model=api.url, **SMALL | where | sizes))
    compared = files.read_json(tmp_path / "out/comparison.json")
    assert (compared["before"]["success"], compared["after"]["success"]) == (0, 1)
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


def test_a_retired_skill_waits_for_its_own_tasks_until_the_cases_are_many():
    library = Library([Skill("s1", "Bell", "Shape the bell with the file.")])
    library.move(library.skills[0], "retired", 0, "pre-retirement")
    other, own = ({"goal": f"Make one {item}.", "type": None, "win": "Actions: heat"} for item in ("axe", "bell"))
    assert to_correct(library, [other] * 8) == []
    assert to_correct(library, [other, own]) == to_correct(library, [other] * 64) == library.skills
