"""Paired differences of any two evaluations, pooled seeds, sweeps and the paper's controls."""

import csv
import random
import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import tyro
from helpers import SMALL, rows_of
from in_process import commands_run_here  # noqa: F401
from test_report import page_of, write_stage

import ablate
import forge
import train_grpo
import train_sft
from skillforge import Library, Skill, files, stats
from skillforge.episodes import Episode, Task, UserError
from skillforge.reporting import tables

pytestmark = pytest.mark.usefixtures("drawn", "commands_run_here")


def parsed(kind, *args):
    return tyro.cli(kind, args=list(map(str, args)))


def evaluation(folder, wins, scores=None, goal="Go.", results=None, **flags):
    """Of 40 tasks, of which the first `wins` are won."""
    scores = scores or [0.0] * 40
    episodes = [Episode(Task(str(n), goal), success=n < wins, score=scores[n]) for n in range(40)]
    write_stage(folder, "Evaluate", **{"seed": 0} | flags)
    files.write_jsonl(folder / "episodes.jsonl", map(Episode.readable, episodes))
    files.write_json(folder / "results.json", stats.with_interval(episodes) | (results or {}))
    return folder


def student(folder, seed, wins, code="as released"):
    """What ablate.py leaves, from a shared cold start that lay at another path for each student."""
    for variant, won in zip(("fixed", "forge"), wins, strict=True):
        place = folder / variant / f"seed-{seed}"
        write_stage(place / "grpo", "TrainGrpo", [{"success": 0.5}], library=variant, seed=seed, model=f"{folder}-sft")
        inputs = {"model": {"model.safetensors": "same"}, "code": {"train_grpo.py": code}}
        files.write_json(place / "grpo/inputs.json", {"inputs": inputs})
        evaluation(place / "test", won, seed=seed, model=str(place / "grpo"))
    return folder


def test_any_two_evaluations_get_their_paired_difference(tmp_path, capsys):
    first, second = evaluation(tmp_path / "a", 20), evaluation(tmp_path / "b", 30, model="other/model")
    expected = "b against a, on 40 tasks +25.0 [+10.2, +39.8] better"  # t(49) x sqrt(7.5 / 39 / 40 + 1 / 40^2)
    assert expected in page_of(first, second).text and expected in capsys.readouterr().out.replace(":", "")
    assert "+25.0" in page_of(first, evaluation(tmp_path / "reseeded", 30, seed=1)).text


@pytest.mark.parametrize(("first", "words"), [("score", "score +3.000 [+2.8"), ("success", "+25.0 [")])
def test_graded_scores_are_compared_only_when_both_say_so(tmp_path, first, words):
    before = evaluation(tmp_path / "a", 20, [0.0] * 40, results={"reward": first})
    after = evaluation(tmp_path / "b", 30, [3.0] * 40, results={"reward": "score"}, top_k=1)
    assert f"on 40 tasks {words}" in page_of(before, after).text


def test_a_scores_interval_does_not_depend_on_its_unit():
    def difference(unit):
        sides = [[[Episode(Task(str(n), ""), score=unit * (n % 3 + gain)) for n in range(9)]] for gain in (0, 1)]
        return stats.paired(*sides, "score")

    assert difference(100).low == pytest.approx(10_000 * difference(0.01).low) and difference(0.01).low > 0


def test_other_tasks_under_the_same_ids_and_incomplete_results_are_not_compared(tmp_path):
    others = evaluation(tmp_path / "b", 30, goal="Stop."), evaluation(tmp_path / "c", 9, results={"incomplete": True})
    text = page_of(evaluation(tmp_path / "a", 20), *others).text
    assert "b shares no task" in text and "c is not complete" in text and "c not finished" in text
    assert not re.search(r"on \d+ tasks", text)


def test_a_class_pools_its_seeds_and_a_changed_method_stays_apart(tmp_path, drawn):
    pupils = [student(tmp_path / name, seed, (10 + seed, 20 + seed)) for seed, name in enumerate(["ann", "bo", "cy"])]
    text = page_of(*pupils).text
    assert "fixed/test pools 3 seeds: success 27.5%" in text
    assert "forge/test against fixed/test, on 40 tasks +25.0" in text
    assert len({line.get_color() for line in drawn["Training success"].lines}) == 2
    assert r"forge/test & 3 & $52.5 \pm 2.5$" in " ".join(
        (pupils[0] / "report-figures/summary.tex").read_text().split()
    )

    text = page_of(pupils[0], student(tmp_path / "changed", 7, (10, 24), code="edited")).text
    assert (
        " pools " not in text and "changed/forge/seed-7/test against ann/forge/seed-0/test, on 40 tasks +10.0" in text
    )
    assert " pools " not in page_of(pupils[0], student(tmp_path / "same-seed", 0, (10, 20))).text


def test_luck_with_other_seeds_is_called_noise():
    rng = random.Random(0)

    def runs(count):
        rates = [rng.gauss(0.6, 0.1) for _ in range(count)]
        return [[Episode(Task(str(n), ""), success=rng.random() < rate) for n in range(60)] for rate in rates]

    differences = [stats.paired(runs(3), runs(4), same_seeds=False) for _ in range(100)]
    assert fmean(difference.low < 0 < difference.high for difference in differences) >= 0.92


def test_the_share_of_retired_skills_that_had_been_stable(tmp_path, capsys):
    library = Library([Skill(name, name, name) for name in ("stale", "poor", "weak", "early")])
    stale, poor, weak, early = library.skills
    library.move(early, "retired", 0, "pre-retirement")
    library.move(stale, "stable", 0, "pre-retirement")
    library.save(tmp_path / "libraries/step-000000.json")
    library.move(stale, "active", 1, "demoted")
    for skill in (stale, poor, weak, library.add(1, "mutation", "contender", title="Loser", principle="Lose.")):
        library.move(skill, "retired", 1, "a reason")
    library.save(tmp_path / "libraries/step-000001.json")
    words = "1 of 3 retired skills (33%) had once been stable"
    assert words in page_of(write_stage(tmp_path, metrics=[{}])).text and words in capsys.readouterr().out


def test_a_sweep_names_a_variant_for_each_value():
    def planned(*args):
        return ablate.plan(parsed(ablate.Ablate, "--out", "x", *args))

    assert {name: runs[0].kl for name, runs in planned("--sweep", "kl", 0, 0.01).items()} == {
        "kl-0": 0,
        "kl-0.01": 0.01,
    }
    assert [runs[0].think for runs in planned("--sweep", "think", "true", "False").values()] == [True, False]
    crossed = planned("--variants", "lift", "lr0.1=--lr 0.1", "--sweep", "teacher", "../a b")
    assert list(crossed) == ["lift-teacher-.._a-b", "lr0.1-teacher-.._a-b"]
    assert [(runs[0].teacher, runs[0].lr) for runs in crossed.values()] == [("../a b", None), ("../a b", 0.1)]
    for args, words in [
        ("kl", "then its values"),
        ("lk 0", "vary --lk"),
        ("seed 1", "vary --seed"),
        ("kl -1", "is -1"),
    ]:
        with pytest.raises(SystemExit, match=words):
            ablate.launch({ablate.Ablate: ablate.plan}, "", ["--out", "x", "--sweep", *args.split()])


def test_an_arm_is_named_if_its_training_or_its_test_ran_other_code(tmp_path):
    def record(stage, changes=(), **code):
        inputs = {"code": {"forge.py": "a", "report.py": "a"} | {f"{name}.py": text for name, text in code.items()}}
        files.write_json(tmp_path / stage / "inputs.json", {"inputs": inputs, "accepted_changes": list(changes)})

    names = ["base", "same", "trained", "tested", "resumed", "old"]
    for number, name in enumerate(names):
        for seed in (0, 1):
            write_stage(tmp_path / name / f"seed-{seed}/grpo", "TrainGrpo", seed=seed, kl=number)
            evaluation(tmp_path / name / f"seed-{seed}/test", 20, seed=seed)
            for stage in ("grpo", "test") if name != "old" else ():
                record(f"{name}/seed-{seed}/{stage}")
    record("same/seed-0/grpo", report="b")
    record("trained/seed-0/grpo", forge="b")
    record("trained/seed-1/grpo", forge="b")
    record("tested/seed-1/test", forge="b")
    record("resumed/seed-0/grpo", ["the code (forge.py)"])
    table = tables.summarise(tmp_path, {name: {} for name in names})
    assert [row["notes"] for row in table.values()] == [
        [],
        [],
        ["ran other code (forge.py)"],
        ["seed 1 ran other code (forge.py)"],
        ["seed 0 ran on after a change to the code (forge.py)"],
        ["ran code that cannot be compared, since a run recorded none"],
    ]


def test_the_latex_table_has_the_numbers_and_escapes_the_names():
    row = {"seeds": [0, 1], "per_seed": [0.5, 0.7], "notes": []}
    difference = {"mean": -0.1, "low": -0.25, "high": 0.05, "reward": "success"}
    other = row | {"difference": difference, "notes": ["--x 5%"]}
    text = " ".join(tables.as_latex({"lr_1": row, r"[a]&\hline": other}).split())
    assert r"\midrule lr\_1 & 2 & $60.0 \pm 14.1$ & & \\" in text
    assert (
        r"{[}a]\&\textbackslash{}hline$^{1}$ & 2 & $60.0 \pm 14.1$ & $-10.0$ & $[-25.0, +5.0]$ \\ \bottomrule" in text
    )
    assert r"$^{1}$-{}-x 5\%." in text


QUICK = {"steps": 1, "tasks_per_step": 1, "valid_every": 0, "limit": 8, "resume": True}


def test_a_sweep_writes_a_csv_and_a_narrower_resume_drops_nothing(warm, tmp_path):
    flags = ablate.Ablate(model=warm, out=tmp_path, sweep=("temperature", "0.5", "2"), seeds=(0, 1), **SMALL | QUICK)
    ablate.main(flags)
    table, text = files.read_json(tmp_path / "summary.json"), (tmp_path / "summary.csv").read_text()
    cool, hot = csv.DictReader(text.splitlines())
    assert (hot["flag"], hot["value"], hot["seeds"], hot["baseline"]) == ("temperature", "2", "2", "temperature-0.5")
    rates = [files.read_json(path)["success"] for path in tmp_path.glob("temperature-0.5/*/test/results.json")]
    assert float(cool["success"]) == fmean(rates) and cool["difference"] == ""
    assert float(hot["low"]) < float(hot["success"]) - fmean(rates) < float(hot["high"])

    ablate.main(replace(flags, sweep=("temperature", "2"), seeds=(1,)))
    assert files.read_json(tmp_path / "summary.json") == table and (tmp_path / "summary.csv").read_text() == text
    ablate.main(replace(flags, sweep=(), variants=("fixed",), seeds=(1,)))
    assert list(files.read_json(tmp_path / "summary.json")) == [*table, "fixed"]


def test_the_arms_without_pre_retirement_share_a_cold_start_of_their_own(warm, tmp_path):
    made = tmp_path / "made"
    strict = {"pre_retire_below": 1.0, "significance": 1.0, "pre_retire_uses": 1, "max_pre_retired": 6}
    forge.run_pre_retire(forge.PreRetire(model=warm, out=made / "pre", episodes=192, **SMALL | strict))
    train_sft.main(train_sft.TrainSft(model=warm, source=made / "pre", out=made / "sft", epochs=1, lr=1e-5))
    sft = Path(shutil.move(made, tmp_path / "moved")) / "sft"
    variants = ("forge", "no-pre-retirement", "no-forging", "longer=--epochs 2")
    flags = ablate.Ablate(model=str(sft), out=tmp_path / "out", variants=variants, seeds=(0,), **QUICK)
    ablate.main(flags)

    starts = flags.out / "cold-starts"
    assert sorted(path.name for path in starts.glob("*/*/")) == ["pre-retire", "sft", "sft"]
    played = rows_of(sft.with_name("pre") / "episodes.jsonl")
    assert rows_of(starts / "max-pre-retired-0/pre-retire/episodes.jsonl") == played
    assert len(rows_of(starts / "max-pre-retired-0/sft/episodes.jsonl")) == sum(row["success"] for row in played)
    again = files.read_json(starts / "epochs-2/sft/config.json")["flags"]
    assert (again["epochs"], again["lr"], again["source"]) == (2, 1e-5, str(sft.with_name("pre")))
    libraries = [
        Library.load(path) for name in variants[:3] for path in flags.out.glob(f"{name}/*/grpo/final/sk*s.json")
    ]
    assert [len(library.in_state("retired")) for library in libraries] == [6, 0, 0]
    ablate.main(flags)
    assert "no-forging against forge" in page_of(flags.out).text

    with pytest.raises(UserError, match="makes the cold start again"):
        ablate.main(replace(flags, model=warm, out=tmp_path / "none"))
    assert not (tmp_path / "none").exists()


def test_a_secret_reaches_every_run_and_no_file(warm, tmp_path, capsys):
    """Also a cold start that is made again, from flags that were stored without it."""
    env = tmp_path / "guarded.py"
    env.write_text("""
from skillforge.tasks import smithy

class Guarded(smithy.Smithy):
    def __init__(self, data, password):
        assert password.startswith("s3cr3t")
        super().__init__(data)
""")
    own = {"env": str(env), "env_options": ("password=s3cr3t2",)}
    runs = tmp_path / "runs"
    forge.run_pre_retire(forge.PreRetire(model=warm, out=runs / "pre", episodes=96, **SMALL | own))
    train_sft.main(train_sft.TrainSft(model=warm, source=runs / "pre", out=runs / "sft", epochs=1, lr=1e-5, **own))
    variants = ("longer=--epochs 2 --env-options password=s3cr3t3",)
    sweep = ("env-options", "password=s3cr3t4", "password=s3cr3t5")
    ablate.main(
        ablate.Ablate(
            model=str(runs / "sft"), out=runs / "out", variants=variants, sweep=sweep, seeds=(0,), **QUICK | own
        )
    )
    assert len(files.read_json(runs / "out/summary.json")) == 2
    assert "s3cr3t" not in "".join(capsys.readouterr())
    for path in runs.rglob("*"):
        assert "s3cr3t" not in path.name and not (path.is_file() and b"s3cr3t" in path.read_bytes()), path


def arm(name):
    return ablate.plan(ablate.Ablate(out=Path("x"), variants=(name,), tasks_per_step=4, max_mutations=1))[name][0]


@pytest.mark.parametrize(
    ("name", "weights"),
    [
        ("forge", [0.6, 0.3, 0]),
        ("parents-inverse", [1 / 0.4, 1 / 0.7, 0]),
        ("parents-uniform", [1, 1, 0]),
        ("matched-budget", [10, 30, 60]),
    ],
)
def test_how_each_arm_draws_parents(name, weights):
    counts = [(10, 4), (30, 21), (60, 60)]
    library = Library([Skill(str(n), "", "", uses=uses, successes=wins) for n, (uses, wins) in enumerate(counts)])
    rules, rng = arm(name), random.Random(0)
    drawn = Counter(parent.id for _ in range(20_000) for parent in forge.draw_parents(library, rules, rng))
    assert [drawn[key] / 20_000 for key in "012"] == pytest.approx([w / sum(weights) for w in weights], abs=0.01)


def test_two_states_shield_no_skill():
    counts = {"stable": 60, "active": 90, "trial": 0}
    library = Library(
        [Skill(state, "", "", state=state, uses=wins and 100, successes=wins) for state, wins in counts.items()]
    )
    forge.cycle(library, arm("two-states"), 1)
    assert {skill.state for skill in library.skills} == {"active"}


def test_one_skill_is_the_best_one_and_not_the_least_used():
    library = Library([Skill("apt", "Iron", "Heat iron.", uses=9, successes=9), Skill("new", "Calm", "Be calm.")])
    flags = arm("one-skill")
    jobs = train_grpo.draw_jobs([Task("t", "Heat iron.")], library, 1, flags, flags.top_k)
    assert {skill.id for job in jobs for skill in job.skills} == {"apt"}
