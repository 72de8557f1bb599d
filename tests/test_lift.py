import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from helpers import credit, episode, grpo_flags, jobs_of
from lift_simulation import World

import forge
import train_grpo
from skillforge import files
from skillforge.config import Rules
from skillforge.episodes import UserError
from skillforge.skills import Library, Lift, Skill
from skillforge.tasks.smithy import Smithy
from skillforge.trials import lift_group, measure_lift

RULES = Rules(fitness="lift")


def skill(state="active", id="s1", uses=100, **sums):
    return Skill(
        id,
        "Title",
        f"Rule {id}",
        state=state,
        uses=uses,
        successes=uses // 2,
        lift=Lift(**{"weight": 50, "variance": 4} | sums),
    )


def group(shown, withheld):
    episodes = [episode(won, ["s1"]) for won in shown] + [episode(won) for won in withheld]
    for without in episodes[len(shown) :]:
        without.withheld_ids = ["s1"]
    return episodes


def test_the_sums_equal_a_case_worked_out_on_paper():
    one = Skill("s1", "Title", "Rule")
    measure_lift([one], [group([True] + [False] * 3, [True] * 4)])  # 1/4 with it and 1 without
    expected = {"extra_wins": -1.5, "weight": 2, "variance": 2.25, "harm": 0.7 * 1.5 - 0.245 * 2.25}
    assert vars(one.lift) == pytest.approx(expected) and one.lift.interval()[0] == pytest.approx(-3 / 4)
    measure_lift([one], [group([True] * 4, [False] * 4)])
    expected = {"extra_wins": 2 - 0.97 * 1.5, "weight": 3.94, "variance": 0.97**2 * 2.25 + 4, "harm": 0}
    assert vars(one.lift) == pytest.approx(expected)


def test_little_evidence_is_called_so():
    one = Skill("s1", "Title", "Rule")
    assert one.lift.describe() == "not measured"
    for outcomes in (group([True] * 6, [True] * 2), group([True] * 6, [False] * 2), group([], [True])):
        measure_lift([one], [outcomes])
        _, low, high = one.lift.interval()
        assert one.lift.verdict() == "not enough evidence" and high - low > 0.9


@pytest.mark.parametrize(
    ("state", "sums", "after"),
    [
        ("active", {"harm": 5.0}, "active"),
        ("active", {"harm": 5.01}, "retired"),
        ("stable", {"harm": 5.01, "extra_wins": 20}, "retired"),
        ("active", {"extra_wins": 5.5}, "active"),
        ("active", {"extra_wins": 5.51}, "stable"),
        ("stable", {"extra_wins": 2.0}, "stable"),
        ("stable", {"extra_wins": 1.99}, "active"),
    ],
)
def test_each_rule_at_its_boundary(state, sums, after):
    library = Library([skill(state, **sums)])
    forge.cycle(library, RULES, 10)
    assert library.skills[0].state == after
    assert all(event["from"] == "active" for event in library.events if event["to"] == "retired")


def test_the_three_most_harmful_go_and_the_cap_takes_the_lowest_lift():
    library = Library([skill(id=f"s{n}", harm=6 + n, extra_wins=[1, -1, 0, 0, 0][n]) for n in range(5)])
    forge.cycle(library, Rules(fitness="lift", cap=1), 10)
    assert [(x["skill"], x["reason"]) for x in library.events] == [
        *((f"s{n}", "harmful lift") for n in (4, 3, 2)),
        ("s1", "cap"),
    ]


def test_two_undecided_skills_are_mutated():
    others = [skill("stable", "a"), skill(id="b", uses=29), skill(id="c", harm=6), skill("trial", "d")]
    library = Library([*others, *(skill(id=f"s{n}") for n in range(4))])
    for seed in range(20):
        assert [x.id[0] for x in forge.draw_parents(library, RULES, random.Random(seed))] == ["s", "s"]


def smithy_groups(library, **settings):
    flags = train_grpo.TrainGrpo(out=Path("unused"), top_k=4, **settings)
    jobs = jobs_of(Smithy().tasks("train"), library, 1, flags)
    assert jobs == jobs_of(Smithy().tasks("train"), library, 1, flags)
    return [jobs[start : start + 8] for start in range(0, len(jobs), 8)]


def test_two_prompts_test_every_skill_of_a_group_each_on_a_coin_of_its_own():
    groups = smithy_groups(Library.load(Smithy.seed_skills), fitness="lift")
    for jobs in groups:
        assert list(Counter(x for job in jobs for x in job.withheld_ids).values()) == [4] * 4
        assert len({tuple(x.id for x in job.skills) for job in jobs}) == 2
        assert all(len({x.id for x in job.skills} | set(job.withheld_ids)) == 4 for job in jobs)
        assert all(len(job.skills) + len(job.withheld_ids) == 4 for job in jobs)
    assert {len(job.withheld_ids) for jobs in groups for job in jobs} >= {1, 2, 3}


def test_a_suspect_is_in_every_group_however_often_it_was_used():
    library = Library.load(Smithy.seed_skills)
    suspect = library.skills[-1]
    suspect.lift.harm, suspect.uses = 2.0, 10**6
    for jobs in smithy_groups(library, fitness="lift"):
        assert any(suspect.id in job.withheld_ids for job in jobs)
    plain = smithy_groups(library, fitness="ratio")
    assert not any(job.withheld_ids or suspect in job.skills for jobs in plain for job in jobs)


@pytest.mark.parametrize("fitness", ["ratio", "lift"])
@pytest.mark.parametrize("promotion", ["uses", "contest"])
@pytest.mark.parametrize("group_size", [7, 8])
def test_advantages_are_over_the_whole_group_whatever_the_trial(fitness, promotion, group_size):
    groups = [group([True] * 4, [False] * 4), group([False] * 2, [True, False])]
    flags = grpo_flags("unused", fitness=fitness, promotion=promotion, group_size=group_size, divide_by_std=False)
    rows = train_grpo.training_rows(groups, flags)
    assert [row.advantages[0] for row in rows] == [0.5] * 4 + [-0.5] * 4 + [-0.25, -0.25, 0.75, -0.25]
    assert sum(sum(row.weights) for row in rows) == pytest.approx(1)


def test_in_halves_a_useless_skill_is_not_blamed_for_a_strong_neighbour():
    """Each episode is won just when it shows the strong skill, so the halves differ as much as they can."""
    flags = train_grpo.TrainGrpo(out=Path("unused"), fitness="lift")
    rng, blamed = random.Random(0), []
    for _ in range(100):
        library = Library([Skill(name, "Title", "Rule") for name in ("strong", "useless")])
        for _ in range(12):
            played = []
            for _, withheld in lift_group(library.skills, 8, rng):
                played.append(episode("strong" not in withheld, {"strong", "useless"} - set(withheld)))
                played[-1].withheld_ids = withheld
            credit(library, played, flags)
        assert library.skills[0].lift.verdict() == "helps"
        blamed.append(library.skills[1].lift.verdict() == "harms")
    assert fmean(blamed) <= 0.02


def test_a_withheld_skill_is_not_credited_and_errors_are_left_out():
    library, episodes = Library([Skill("s1", "Title", "Rule")]), group([True] * 6, [False] * 2)
    episodes[0].error, episodes[0].success = "broke", False
    credit(library, episodes, train_grpo.TrainGrpo(out=Path("unused"), fitness="lift"))
    assert library.skills[0].uses == 5 and library.skills[0].lift.interval()[0] == pytest.approx(1)


def test_intervals_cover_a_large_constant_effect():
    rng, covered = random.Random(0), []
    for _ in range(300):
        one = Skill("s1", "Title", "Rule")
        for _ in range(40):
            ease = rng.uniform(0.1, 0.7)
            with_it, without = ([rng.random() < ease + gain for _ in range(4)] for gain in (0.2, 0))
            measure_lift([one], [group(with_it, without)])
        covered.append(one.lift.interval()[1] <= 0.2 <= one.lift.interval()[2])
    assert 0.92 <= fmean(covered) <= 0.995


def test_lift_finds_the_planted_skills_where_fitness_does_not():
    by_lift, by_ratio = (World(0, "mixed").run(100, fitness=rule) for rule in ("lift", "ratio"))
    harmful = {x for x, effect in by_lift.effects.items() if effect < 0}
    assert len(harmful & set(by_lift.retired())) >= 0.8 * max(len(harmful), len(by_lift.retired()))
    assert len(harmful & set(by_ratio.retired())) < len(harmful & set(by_lift.retired()))


def test_lift_is_saved_shown_and_checked(tmp_path, capsys):
    library, path = Library([skill(extra_wins=10), Skill("s2", "Other", "Rule")]), tmp_path / "skills.json"
    library.save(path)
    assert Library.load(path) == library and "lift" not in files.read_json(path)["skills"][1]
    forge.run_show(forge.Show(path))
    assert "50/100  +0.20 [+0.12, +0.28] helps" in capsys.readouterr().out
    for bad in ("high", {"v": -1}, {"c": 1}, {"a": "1"}, {"a": float("nan")}):
        files.write_json(path, [{"title": "T", "principle": "P", "lift": bad}])
        with pytest.raises(UserError, match="skill 1: `lift`"):
            Library.load(path)


@pytest.mark.parametrize("extra_wins", [20, -20])
def test_a_verdict_fades_with_its_evidence(extra_wins):
    lift = Lift()
    lift.add(extra_wins, 40, 10, 0.97)
    assert lift.verdict() == ("helps" if extra_wins > 0 else "harms")
    for _ in range(200):
        lift.add(0, 0, 0, 0.97)
        _, low, high = lift.interval()
        assert lift.verdict() == "not enough evidence" or low > 0 or high < 0
    assert lift.describe().endswith("[-1.00, +1.00] not enough evidence")
