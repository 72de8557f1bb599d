import random
import signal
import subprocess
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import tyro
from helpers import SMALL, as_args, command, rows_of, weights_of

import ablate
from skillforge import files, machine, stats
from skillforge.episodes import Episode, Task, UserError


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
