import csv
import random
import shlex
import signal
import subprocess
import time
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean

import pytest
import tyro
from helpers import ROOT, SMALL, as_args, command, rows_of, weights_of
from in_process import commands_run_here, run_script  # noqa: F401
from test_report import page_of

import ablate
import evaluate
import train_grpo
from skillforge import files, machine, stats
from skillforge.config import Rules, prompt_form
from skillforge.episodes import Episode, Task, UserError
from skillforge.recipes.catalogue import RECIPES


def played(outcomes):
    return [
        Episode(Task(str(n), ""), success=bool(won), error="broke" if won is None else None)
        for n, won in enumerate(outcomes)
    ]


def test_a_difference_is_paired_by_task_and_leaves_out_errors():
    before, after = played([0] * 20 + [1] * 20 + [None, 1]), played([1] * 10 + [0] * 10 + [1] * 20 + [1, None])
    difference = stats.paired([before], [after[::-1]])
    assert difference.mean == 0.25 and difference.high == pytest.approx(
        0.25 + 2.01 * (7.5 / 39 / 40 + 1 / 1600) ** 0.5, abs=1e-3
    )
    assert str(difference).endswith("better") and str(stats.paired([after], [before])).endswith("worse")
    assert str(stats.paired([played([0, 0])], [played([1, 1])])).endswith("within noise")


def test_a_seed_that_was_stored_without_its_tasks_families_is_paired_with_the_others():
    def seeds(outcomes):
        plain = played(outcomes)
        return [plain, [replace(each, task=replace(each.task, family=f"of {each.task.id}")) for each in plain]]

    assert stats.paired(seeds([0, 0, 1, 1]), seeds([0, 1, 1, 1])).mean == 0.25


def test_luck_with_the_seeds_is_called_noise():
    rng = random.Random(0)

    def runs():
        return [played([rng.random() < rate for _ in range(100)]) for rate in [rng.gauss(0.6, 0.1) for _ in range(3)]]

    assert fmean("within noise" in str(stats.paired(runs(), runs())) for _ in range(200)) >= 0.92


def test_variants_change_only_their_own_flags_and_survive_the_command_line():
    variants = (
        *ablate.VARIANTS,
        "own=--kl 0 --history 5 --valid-limit None --prompt None --embedder None --env-options 'a=b c' d=1",
    )
    flags = ablate.Ablate(
        out=Path("out"), variants=variants, seed=4, lr=1e-5, valid_limit=9, test_flags="--temperature 0", **SMALL
    )
    runs = ablate.plan(flags)
    assert [run.seed for run in runs["lift"]] == [4, 5, 6]
    assert replace(runs["lift"][0], fitness="ratio", out=Path("out/forge/seed-4/grpo")) == runs["forge"][0]
    own, test = runs["own"][0], ablate.test_of(runs["no-skills"][1], flags)
    assert (own.kl, own.history, own.valid_limit, own.lr, own.env_options) == (0, 5, None, 1e-5, ("a=b c", "d=1"))
    assert (test.temperature, test.top_k, test.seed, test.model) == (0, 0, 5, "out/no-skills/seed-5/grpo")
    for run in (own, test):
        assert tyro.cli(type(run), args=ablate.as_args(run)) == run


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"variants": ("forge", "lfit")}, "no variant 'lfit'"),
        ({"variants": ("../x=--kl 0",)}, "no variant"),
        ({"variants": ("lift", "Lift=--kl 0")}, "twice"),
        ({"variants": ("forge", "x=--group-size 1")}, "--group-size 2 or more"),
        ({"split": "tset"}, "no split"),
        ({"variants": ("forge", "x=--test-split tset")}, "no split"),
        ({"variants": ("x=--test-lr 0",)}, "cannot vary --test-lr"),
        ({"variants": ("x=--test-seed 9",)}, "cannot vary --test-seed"),
        ({"script": "absent.py"}, "no script"),
        ({"script": str(ROOT / "evaluate.py")}, "needs one subclass"),
    ],
)
def test_bad_input_is_refused_before_the_first_run(warm, tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        ablate.main(ablate.Ablate(model=warm, out=tmp_path / "out", **SMALL | changes))
    assert not (tmp_path / "out").exists()


def test_an_ablation_is_stopped_resumed_and_never_redone(warm, tmp_path, capsys):
    small = SMALL | {
        "model": warm,
        "out": tmp_path,
        "resume": True,
        "steps": 4,
        "tasks_per_step": 2,
        "valid_every": 0,
        "limit": 12,
        "jobs": 2,
    }
    with subprocess.Popen(
        command("ablate.py", *as_args(**small), "--variants", "fixed", "lift", "--seeds", 7)
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("*/*/grpo/metrics.jsonl")):
            time.sleep(0.03)
        process.send_signal(signal.SIGTERM)
        assert process.wait(120) == 143 and not (tmp_path / "summary.json").exists()
    flags = ablate.Ablate(variants=("fixed", "lift"), seeds=(7,), **small)
    ablate.main(flags)
    table, runs = files.read_json(tmp_path / "summary.json"), [tmp_path / name / "seed-7" for name in flags.variants]
    fixed, lift = (files.read_json(run / "test/results.json")["success"] for run in runs)
    assert table["lift"]["success"] == lift and table["lift"]["difference"]["mean"] == pytest.approx(lift - fixed)
    assert [row["step"] for row in rows_of(runs[1] / "grpo/metrics.jsonl")] == [1, 2, 3, 4]
    assert weights_of(runs[1] / "grpo/final") and not list(tmp_path.glob("*/*/grpo/checkpoints"))
    assert [any(x["withheld_ids"] for x in rows_of(run / "grpo/samples.jsonl")) for run in runs] == [False, True]
    capsys.readouterr()
    ablate.main(flags)
    assert "started" not in (printed := capsys.readouterr().out) and "With one seed" in printed
    for changes, words in (
        ({"steps": 9}, "no checkpoint"),
        ({"steps": 3}, "more than"),
        ({"variants": ("lift=--kl 0",)}, "was run with"),
    ):
        with pytest.raises(UserError, match=words):
            ablate.main(replace(flags, **changes))


def test_a_difference_counts_every_repeat_of_a_task():
    before, after = played([1, 1]) + played([0, 0]), played([1, 1]) + played([1, 0])
    assert stats.paired([before], [after]).mean == 0.25


@pytest.mark.parametrize(
    ("cards", "gpus", "expected"), [("0", 1, "0 0 0"), ("0123", 2, "0,1 2,3 0,1"), ("57", 1, "5 7 5"), ("", 1, "  ")]
)
def test_more_jobs_than_cards_share_them(tmp_path, monkeypatch, cards, gpus, expected):
    monkeypatch.setattr(machine, "gpus", lambda: list(cards))
    monkeypatch.setattr(subprocess, "Popen", lambda *_, env, **__: env["CUDA_VISIBLE_DEVICES"])
    flags = ablate.Ablate(model="unused", out=tmp_path / "run", jobs=3, gpus=gpus)
    assert " ".join(ablate.start([], flags, place, flags) for place in range(3)) == expected


def planned(*args):
    flags = tyro.cli(ablate.Ablate, args=["--out", "out", *args])
    return flags, {name: runs[0] for name, runs in ablate.plan(flags).items()}


def settings_of_test(run, flags):
    return asdict(replace(ablate.test_of(run, flags), model="", out=Path()))


def validation_of(run):
    return train_grpo.validation_form(run, prompt_form(run, run.model, run.env))


@pytest.mark.parametrize(
    "changes",
    [
        "--temperature 1.5",
        "--top-k 1 --max-turns 2 --reward score",
        "--history all --no-think --no-show-actions --max-reply-tokens 9 --max-prompt-tokens 99",
        "--env-options a=1 --data elsewhere --precision bf16",
    ],
)
def test_training_flags_reach_neither_the_test_nor_validation(changes):
    flags, runs = planned("--variants", "forge", f"own={changes}")
    test = settings_of_test(runs["own"], flags)
    assert test == settings_of_test(runs["forge"], flags)
    assert "auto" not in [test[name] for name in asdict(validation_of(runs["own"]))]  # which would ask the model
    assert validation_of(runs["own"]) == validation_of(runs["forge"])


def test_a_variant_changes_its_test_and_its_validation_by_asking():
    variants = [*ablate.VARIANTS, "bare=--test-top-k 0 --test-no-think --test-limit 3"]
    flags, runs = planned("--variants", *variants, "--test-flags=--top-k 6")
    usual = settings_of_test(runs["forge"], flags)
    tests = {name: settings_of_test(run, flags) for name, run in runs.items()}
    asked = {name: dict(test.items() - usual.items()) for name, test in tests.items() if test != usual}
    assert asked == {
        "no-skills": {"top_k": 0},
        "one-skill": {"top_k": 1},
        "bare": {"top_k": 0, "think": False, "limit": 3},
    }
    assert [validation_of(runs[name]).top_k for name in ("forge", *asked)] == [6, 0, 1, 0]
    assert runs["bare"].top_k == "auto"
    assert validation_of(planned("--variants", "own=--valid-flags='--top-k 3'")[1]["own"]).top_k == 3
    flags, runs = planned("--sweep", "test-think", "true", "false")
    assert [ablate.test_of(run, flags).think for run in runs.values()] == [True, False]


@pytest.mark.parametrize(("recipe", "cap"), [("smithy", 100), ("alfworld-forge", 100), ("webshop", 95), ("search", 85)])
def test_paper_is_the_papers_rule_under_any_recipe(recipe, cap):
    words = shlex.split(f"{RECIPES[recipe].shared} {RECIPES[recipe].grpo} --fitness lift --library append --cap 7")
    run = planned(*words, "--variants", "paper")[1]["paper"]
    assert (run.retire_below, run.stable_above, run.retire_seed_uses, run.mutations) == (0.4, 0.7, 50, 5)
    assert asdict(Rules(cap=cap, teacher_request=run.teacher_request)).items() <= asdict(run).items()
    assert run.library == "forge"


def test_a_paper_that_began_under_other_thresholds_goes_on_with_them_and_says_so(tmp_path):
    config = {"command": "TrainGrpo", "flags": {"retire_below": 0.25, "cap": 100}}
    files.write_json(tmp_path / "paper/seed-0/grpo/config.json", config)
    flags = ablate.Ablate(out=tmp_path, variants=("paper",), retire_below=0.25)
    assert [run.retire_below for run in ablate.plan(flags)["paper"]] == [0.25] * 3
    assert ablate._variants(flags)[0].facts == {"remark": "not the paper's rule: it began with --retire-below 0.25"}


@pytest.mark.parametrize(
    ("shared", "changes", "reason"),
    [
        ("", "--clip 0.1 --clip-high 0.3", "--clip needs --mini-batches"),
        ("--mini-batches 2", "--clip 0.1", None),
        ("--updates-per-batch 2", "--clip-high 0.3", None),
        ("", "--clip 0.1 --mini-batches 2", None),
        ("", "--clip 0.1 --test-top-k 0", None),
        ("", "--gamma 0.5", "--gamma needs --turn-advantage"),
        ("--turn-advantage", "--gamma 0.5", None),
        ("", "--stable-z 1", "--stable-z needs --fitness lift"),
        ("--fitness lift", "--stable-z 1", None),
        ("", "--admit-odds 3", "--admit-odds needs --promotion contest"),
        ("--steps 9", "--library fixed", "--library needs a forging cycle"),
        ("--steps 10", "--library fixed", None),
        ("--steps 9", "--forge-every 3", None),
        ("--library fixed", "--no-retire", "--retire needs a library that is not fixed"),
        ("", "--top-k 6", "it has the same flags"),
    ],
)
def test_a_variant_that_cannot_differ_is_named_before_training(shared, changes, reason, capsys):
    flags, _ = planned(*shared.split(), "--variants", "forge", f"own={changes}")
    ablate._warn(ablate.plan(flags), flags)
    printed = capsys.readouterr().out
    assert f"own cannot differ from forge: {reason}" in printed if reason else "cannot differ" not in printed


QUICK = {"steps": 1, "tasks_per_step": 2, "valid_every": 0, "limit": 8, "resume": True, "library": "fixed"}


@pytest.mark.usefixtures("commands_run_here", "drawn")
def test_the_table_says_what_a_difference_does_not_show(warm, tmp_path, capsys):
    variants = ("forge", "hot=--temperature 1.5", "clip=--clip 0.1", "bare=--test-top-k 0", "learns=--lr 0.01")
    flags = ablate.Ablate(model=warm, out=tmp_path, variants=variants, seeds=(0,), lr=0, **SMALL | QUICK)
    ablate.main(flags)
    printed = capsys.readouterr().out
    lines = {line.split()[0]: line for line in printed.partition("Points against")[2].splitlines()}
    assert "note: hot trains with --temperature 1.5, and is tested with --temperature 1.0" in printed
    assert "+0.0 [" in lines["hot"] and lines["hot"].endswith("] ended with the same weights")
    assert "] cannot differ: --clip needs" in lines["clip"]
    assert lines["bare"].endswith("same weights; tested with --top-k 0, not 2")
    assert lines["learns"].endswith(("within noise", "worse", "better"))
    assert "within noise" not in lines["hot"] + lines["clip"] + lines["bare"]
    rows = {row["variant"]: row for row in csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())}
    assert rows["hot"]["notes"] == "ended with the same weights" and rows["learns"]["notes"] == ""
    assert "tested with -{}-top-k 0" in (tmp_path / "summary.tex").read_text()

    # As an earlier release left it: tested under its training flags.
    table = files.read_json(tmp_path / "summary.json")
    test = tmp_path / "hot/seed-0/test"
    test.rename(tmp_path / "dropped")
    evaluate.main(evaluate.Evaluate(model=str(test.with_name("grpo")), out=test, temperature=1.5, limit=8, **SMALL))
    (tmp_path / "dropped/config.json").unlink()
    assert "same weights; tested with --temperature 1.5, not 1.0" in page_of(tmp_path).text
    ablate.main(flags)
    assert files.read_json(tmp_path / "summary.json") == table
    assert files.read_json(test.with_name("grpo") / "earlier-test-1/config.json")["flags"]["temperature"] == 1.5


OWN_SCRIPT = """
from dataclasses import dataclass
from unittest.mock import patch

import train_grpo
from skillforge.config import launch


@dataclass(kw_only=True)
class Bonus(train_grpo.TrainGrpo):
    bonus: float = 0.0
    penalty: float = 0.0
    group_size: int = 3


def main(flags):
    with patch.object(train_grpo, "reward", lambda episode, flags: flags.bonus - flags.penalty):
        train_grpo.main(flags)


if __name__ == "__main__":
    launch({Bonus: main}, __doc__)
"""


@pytest.mark.usefixtures("commands_run_here")
def test_your_own_script_is_swept_and_an_edit_to_it_is_named(warm, tmp_path, drawn):
    script, out = tmp_path / "mine/bonus.py", tmp_path / "out"
    files.write_text(script, OWN_SCRIPT)
    shared = as_args(model=warm, out=out, script=script, penalty=2, **SMALL | QUICK)
    line = [str(ROOT / "ablate.py"), *map(str, shared), "--sweep", "bonus", "-1", "5", "--seeds", "0"]
    run_script(line)
    logged = [rows_of(out / name / "seed-0/grpo/metrics.jsonl")[0] for name in ("bonus--1", "bonus-5")]
    assert [(row["reward"], row["n"]) for row in logged] == [(-3, 6), (3, 6)]
    assert "other code" not in (out / "summary.csv").read_text()

    files.write_text(script, OWN_SCRIPT + "# edited")
    run_script([*line, "1"])
    for row in files.read_json(out / "summary.json").values():
        assert row["notes"][-1] == "seed 1 ran other code (mine/bonus.py)"
    assert "seed 1 ran other code" in page_of(out).text
    assert [list(line.get_ydata()) for line in drawn["Reward"].lines] == [[-3], [3]]


def test_a_scripts_own_defaults_hold_in_a_call_from_python(warm, tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(ablate, "_check", lambda runs, flags: checked.extend(runs))
    script = str(ROOT / "examples/skill_sd.py")
    ablate.main(ablate.Ablate(model=warm, out=tmp_path, script=script, sweep=("distil", "0"), steps=3, dry_run=True))
    assert {(run.distil, run.top_k, run.library, run.steps) for run in checked} == {(0, 0, "fixed", 3)}
