import random
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
from helpers import episode, grpo_flags
from lift_simulation import World

import forge
import train_grpo
from benchmarks.trials import with_contenders
from skillforge import files
from skillforge.episodes import UserError
from skillforge.skills import Library, Lift, Skill
from skillforge.tasks.smithy import Smithy
from skillforge.trials import measure, plan_group

RULES = forge.Rules(fitness="lift")


def skill(state="active", id="s1", uses=100, **sums):
    return Skill(
        id, "Title", f"Rule {id}", state=state, uses=uses, successes=uses // 2, lift=Lift(**{"b": 50, "v": 4} | sums)
    )


def group(shown, withheld):
    episodes = [episode(won, ["s1"]) for won in shown] + [episode(won) for won in withheld]
    for without in episodes[len(shown) :]:
        without.withheld_ids = ["s1"]
    return episodes


def test_the_sums_equal_a_case_worked_out_on_paper():
    one = Skill("s1", "Title", "Rule")
    harmful = group([True] * 2 + [False] * 4, [True] * 2)  # 1/3 with it and 1 without
    measure([one], [harmful], 0.97)
    assert vars(one.lift) == pytest.approx({"a": -1, "b": 1.5, "v": 3 / 7, "harm": 0.7 - 0.245 * 3 / 7})
    assert one.lift.interval()[0] == pytest.approx(-2 / 3)
    measure([one], [group([True] * 6, [False] * 2)], 0.97)
    assert vars(one.lift) == pytest.approx({"a": 0.53, "b": 2.955, "v": 0.97**2 * 3 / 7 + 9 / 28, "harm": 0})


def test_little_evidence_is_called_so():
    one = Skill("s1", "Title", "Rule")
    assert one.lift.describe() == "not measured"
    for outcomes in (group([True] * 6, [True] * 2), group([True] * 6, [False] * 2), group([], [True])):
        measure([one], [outcomes], 0.97)
        _, low, high = one.lift.interval()
        assert one.lift.verdict() == "not enough evidence" and high - low > 0.9


@pytest.mark.parametrize(
    ("state", "sums", "after"),
    [
        ("active", {"harm": 5.0}, "active"),
        ("active", {"harm": 5.01}, "retired"),
        ("stable", {"harm": 5.01, "a": 20}, "retired"),
        ("active", {"a": 5.5}, "active"),
        ("active", {"a": 5.51}, "stable"),
        ("stable", {"a": 2.0}, "stable"),
        ("stable", {"a": 1.99}, "active"),
    ],
)
def test_each_rule_at_its_boundary(state, sums, after):
    library = Library([skill(state, **sums)])
    forge.cycle(library, RULES, 10)
    assert library.skills[0].state == after
    assert all(event["from"] == "active" for event in library.events if event["to"] == "retired")


def test_the_three_most_harmful_go_and_the_cap_takes_the_lowest_lift():
    library = Library([skill(id=f"s{n}", harm=6 + n, a=[1, -1, 0, 0, 0][n]) for n in range(5)])
    forge.cycle(library, forge.Rules(fitness="lift", cap=1), 10)
    assert [(x["skill"], x["reason"]) for x in library.events] == [
        *((f"s{n}", "harmful lift") for n in (4, 3, 2)),
        ("s1", "cap"),
    ]


def test_two_undecided_skills_are_mutated():
    others = [skill("stable", "a"), skill(id="b", uses=29), skill(id="c", harm=6), skill("trial", "d")]
    library = Library([*others, *(skill(id=f"s{n}") for n in range(4))])
    for seed in range(20):
        assert [x.id[0] for x in forge.draw_parents(library, RULES, random.Random(seed))] == ["s", "s"]


def test_each_skill_is_withheld_from_two_of_eight_on_its_own_and_a_suspect_from_four():
    smithy = Smithy()
    library = Library.load(smithy.seed_skills)
    suspect = library.skills[-1]
    suspect.lift.harm, suspect.uses = 2.0, 10**6
    flags = train_grpo.Forging(out=Path("unused"), fitness="lift", top_k=4)
    jobs = train_grpo.draw_jobs(smithy.tasks("train"), library, 1, flags)
    assert jobs == train_grpo.draw_jobs(smithy.tasks("train"), library, 1, flags)
    for start in range(0, len(jobs), 8):
        counts = Counter(x for job in jobs[start : start + 8] for x in job.withheld_ids)
        assert counts.pop(suspect.id) == 4 and list(counts.values()) == [2, 2, 2]
    assert all(
        len({x.id for x in job.skills} | set(job.withheld_ids)) == len(job.skills) + len(job.withheld_ids) == 4
        for job in jobs
    )
    assert {len(job.withheld_ids) for job in jobs} >= {0, 1, 2, 3}
    flags.fitness = "ratio"
    assert not any(
        job.withheld_ids or suspect in job.skills
        for job in train_grpo.draw_jobs(smithy.tasks("train"), library, 1, flags)
    )


@pytest.mark.parametrize("trials", [1, 2, 9])
@pytest.mark.parametrize("promotion", ["uses", "contest"])
def test_a_group_holds_at_most_its_number_of_trials_and_suspects_come_first(trials, promotion):
    smithy = Smithy()
    library = Library.load(smithy.seed_skills)
    suspect = library.skills[-1]
    suspect.lift.harm = 2.0
    if promotion == "contest":
        library = with_contenders(library)
    settings = {"top_k": 4, "lift_trials": trials, "promotion": promotion, "contests": 99}
    flags = train_grpo.Forging(out=Path("unused"), fitness="lift", **settings)
    jobs = train_grpo.draw_jobs(smithy.tasks("train"), library, 1, flags)
    for start in range(0, len(jobs), 8):
        members = jobs[start : start + 8]
        tested = {skill_id for job in members for skill_id in job.withheld_ids}
        assert len(tested) == min(trials, 4)
        assert len({tuple(x.id for x in job.skills) for job in members}) <= 2**trials
        assert suspect.id in tested or promotion == "contest"


@pytest.mark.parametrize("promotion", ["uses", "contest"])
def test_a_split_group_tests_every_skill_with_two_prompts_and_a_contest_is_not_split_again(promotion):
    smithy = Smithy()
    library = Library.load(smithy.seed_skills)
    if promotion == "contest":
        library = with_contenders(library)
    settings = {"top_k": 4, "split_share": 0.3, "promotion": promotion, "contests": 99, "tasks_per_step": 200}
    flags = train_grpo.Forging(out=Path("unused"), fitness="lift", **settings)
    jobs = train_grpo.draw_jobs(smithy.tasks("train"), library, 1, flags)
    trials = Counter()
    for start in range(0, len(jobs), 8):
        members = jobs[start : start + 8]
        counts = Counter(skill_id for job in members for skill_id in job.withheld_ids)
        assert set(counts.values()) <= {4} and len({tuple(x.id for x in job.skills) for job in members}) <= 2
        trials[len(counts)] += 1
    assert trials == {1: 200} if promotion == "contest" else set(trials) == {0, 4} and 45 <= trials[4] <= 75


@pytest.mark.parametrize(
    ("settings", "learning"),
    [
        ({"fitness": "lift"}, 12),
        ({"fitness": "lift", "promotion": "contest"}, 12),
        ({"fitness": "lift", "split_share": 0.5}, 2),
        ({"promotion": "contest"}, 2),
        ({"promotion": "contest", "pool_contests": True}, 12),
        ({"promotion": "contest", "group_size": 7}, 12),
    ],
)
def test_a_half_of_four_or_more_is_compared_only_with_itself(settings, learning):
    groups = [group([True] * 4, [False] * 4), group([False] * 2, [True, False])]
    rows = train_grpo.training_rows(groups, grpo_flags("unused", **settings))
    assert sum(any(row.advantages) for row in rows) == learning
    assert sum(sum(row.weights) for row in rows) == pytest.approx(1)


def test_in_halves_a_useless_skill_is_not_blamed_for_a_strong_neighbour():
    """Each episode is won just when it shows the strong skill, so the halves differ as much as they can."""
    flags = train_grpo.Forging(out=Path("unused"), fitness="lift", split_share=1.0)
    rng, blamed = random.Random(0), []
    for _ in range(100):
        library = Library([Skill(name, "Title", "Rule") for name in ("strong", "useless")])
        for _ in range(12):
            played = []
            for withheld in plan_group(library.skills, 8, rng, flags):
                played.append(episode("strong" not in withheld, {"strong", "useless"} - set(withheld)))
                played[-1].withheld_ids = withheld
            train_grpo.credit(library, played, flags)
        assert library.skills[0].lift.verdict() == "helps"
        blamed.append(library.skills[1].lift.verdict() == "harms")
    assert fmean(blamed) <= 0.02


def test_a_withheld_skill_is_not_credited_and_errors_are_left_out():
    library, episodes = Library([Skill("s1", "Title", "Rule")]), group([True] * 6, [False] * 2)
    episodes[0].error, episodes[0].success = "broke", False
    train_grpo.credit(library, episodes, train_grpo.Forging(out=Path("unused"), fitness="lift"))
    assert library.skills[0].uses == 5 and library.skills[0].lift.interval()[0] == pytest.approx(1)


def test_intervals_cover_a_large_constant_effect():
    rng, covered = random.Random(0), []
    for _ in range(300):
        one = Skill("s1", "Title", "Rule")
        for _ in range(40):
            ease = rng.uniform(0.1, 0.7)
            measure(
                [one],
                [group([rng.random() < ease + 0.2 for _ in range(6)], [rng.random() < ease for _ in range(2)])],
                0.97,
            )
        covered.append(one.lift.interval()[1] <= 0.2 <= one.lift.interval()[2])
    assert 0.92 <= fmean(covered) <= 0.99


def test_lift_finds_the_planted_skills_where_fitness_does_not():
    by_lift, by_ratio = (World(0, "mixed").run(100, fitness=rule) for rule in ("lift", "ratio"))
    harmful = {x for x, effect in by_lift.effects.items() if effect < 0}
    assert len(harmful & set(by_lift.retired())) >= 0.8 * max(len(harmful), len(by_lift.retired()))
    assert len(harmful & set(by_ratio.retired())) < len(harmful & set(by_lift.retired()))


def test_lift_is_saved_shown_and_checked(tmp_path, capsys):
    library, path = Library([skill(a=10), Skill("s2", "Other", "Rule")]), tmp_path / "skills.json"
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
