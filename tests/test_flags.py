"""Flags: their help, their ranges, and that a call from Python does what the command line does."""

import contextlib
import io
import pickle
import re
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import get_type_hints

import pytest
from helpers import as_args, form_of, random_rows

import ablate
import evaluate
import forge
import train_curator
import train_grpo
import train_selfplay
import train_sft
from skillforge import files
from skillforge.config import ModelFlags, PromptForm, TrainingFlags, launch
from skillforge.episodes import UserError
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.learner import Learner
from skillforge.prompts import Tokens
from skillforge.sampler import load_sampler
from skillforge.skills import Library, Skill

KINDS = [
    train_grpo.TrainGrpo,
    train_sft.TrainSft,
    train_curator.TrainCurator,
    train_selfplay.TrainSelfplay,
    evaluate.Evaluate,
    Seed,
    Evolve,
    forge.PreRetire,
    forge.Cycle,
    ablate.Ablate,
]


def parsed(kind, *args):
    seen = []
    launch({kind: seen.append}, "", list(map(str, args)))
    return seen[0]


@pytest.mark.parametrize("kind", KINDS)
def test_help_opens_with_the_main_flags_and_lists_each_flag_once(kind, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    with contextlib.redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit, match="0"):
        parsed(kind, "--help")
    boxes = re.split(r"(?m)^\W+\w+ options \W+$", printed.getvalue())[1:]
    listed = [re.findall(r"^\W --([\w-]+)", box, re.MULTILINE) for box in boxes]
    names = [[{"from": "source"}.get(flag, flag.replace("-", "_")) for flag in box] for box in listed]
    assert set(names[0]) == set(kind.MAIN_FLAGS.split()) and len(names[0]) <= 13
    assert sorted(name for box in names for name in box) == sorted(field.name for field in fields(kind))
    assert len(boxes) > 2


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind is not ablate.Ablate])
def test_a_script_names_every_group_of_flags_that_it_has(kind):
    assert kind.__mro__[1:-1] == kind.__bases__


@pytest.mark.parametrize("kind", KINDS)
def test_each_number_has_its_range_at_the_flag(kind):
    hints = get_type_hints(kind, include_extras=True)
    numbers = [field.name for field in fields(kind) if re.search(r"\b(int|float)\b", str(hints[field.name]))]
    assert [name for name in numbers if "Ge(ge=" not in str(hints[name])] in ([], ["seeds"])


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"steps": 0}, "--steps is 0: it should be greater than or equal to 1"),
        ({"gamma": 2}, "--gamma is 2.*less than or equal to 1"),
        ({"history": -1}, "--history is -1"),
        ({"lr": float("nan")}, "--lr is nan"),
        ({"kl": float("inf")}, "--kl is inf"),
    ],
)
def test_a_range_holds_from_python_as_on_the_command_line(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        train_grpo.main(train_grpo.TrainGrpo(out=tmp_path, **changes))
    with pytest.raises(SystemExit, match=words):
        launch({train_grpo.TrainGrpo: train_grpo.main}, "", as_args(out=tmp_path, **changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [({"library": "fix"}, "--library is fix: it should be 'forge', 'fixed'"), ({"steps": 2.5}, "valid integer")],
)
def test_python_is_refused_what_the_parser_would_refuse(tmp_path, changes, words):
    with pytest.raises(UserError, match=words):
        train_grpo.main(train_grpo.TrainGrpo(out=tmp_path, **changes))


def test_a_path_may_be_text_and_a_model_a_path(warm, tmp_path):
    evaluate.main(evaluate.Evaluate(model=Path(warm), out=str(tmp_path), limit=1))
    assert files.read_json(tmp_path / "config.json")["flags"]["history"] == "all"


def test_a_flag_of_your_own_without_a_range_may_be_negative():
    @dataclass(kw_only=True)
    class Own(train_grpo.TrainGrpo):
        bonus: float = 0.0

    assert parsed(Own, "--out", "x", "--bonus", -1).bonus == -1


@pytest.mark.parametrize("changes", [{}, {"history": 5}, {"think": True, "top_k": 3}, {"show_actions": False}])
def test_a_model_brings_its_form_to_python_as_to_the_command_line(warm, changes):
    flags = train_grpo.TrainGrpo(model=warm, out=Path("x"), **changes)
    assert flags == parsed(train_grpo.TrainGrpo, *as_args(model=warm, out="x", **changes))
    expected = {"history": "all", "think": False, "show_actions": False, "top_k": 2} | changes
    for copy in (flags, replace(flags, seed=1), pickle.loads(pickle.dumps(flags)), type(flags)(**vars(flags))):
        assert {name: getattr(form_of(copy), name) for name in expected} == expected


def test_flags_may_be_made_before_their_model_and_changed_after(warm, tmp_path):
    flags = evaluate.Evaluate(model=str(tmp_path / "later"), out=tmp_path / "out", limit=1)
    flags.top_k = 1
    (tmp_path / "later").symlink_to(warm)
    evaluate.main(flags)
    recorded = files.read_json(tmp_path / "out/config.json")["flags"]
    assert (recorded["history"], recorded["max_reply_tokens"], recorded["top_k"]) == ("all", 6, 1)


def test_learner_and_sampler_need_only_their_own_flags(tiny):
    learner = Learner(ModelFlags(model=tiny), TrainingFlags(lora_rank=2), Tokens(tiny), lr=1e-3)
    (row, *_) = random_rows(0)
    assert learner.logprobs([row]).shape == (len(row.sampled),)
    (sample,) = load_sampler(ModelFlags(model=tiny), PromptForm()).sample([row.ids], [0], 3, 1.0, [])
    assert len(sample.ids) == 3


def test_a_path_may_start_with_a_tilde_that_no_shell_has_expanded(tmp_path, api, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    Library([Skill("s1", "Care", "Take care.")]).export("~/skills")
    (tmp_path / "system.txt").write_text("You are a smith.")
    paths = ["--out=~/run", "--skills=~/skills", "--system-prompt=~/system.txt"]
    launch({evaluate.Evaluate: evaluate.main}, "", [*paths, *as_args(model=api.url, limit=1, max_turns=1)])
    assert (tmp_path / "run/results.json").exists() and not (tmp_path / "~").exists()
