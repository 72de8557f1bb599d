"""Each example changes the one thing that it says, and is plain GRPO when its flag is 0."""

from collections import Counter

import pytest
from helpers import SMALL, as_args, rows_of, run, weights_of

import train_grpo
from examples import skill0, skill_sd, ucb
from skillforge import Library, Skill, Task

SIZES = SMALL | {"steps": 3, "tasks_per_step": 4, "lr": 1e-3, "valid_every": 0}


def train(example, model, out, **changes):
    example.main(example.TrainGrpo(model=model, out=out, **SIZES | changes))
    return {name: weight.tolist() for name, weight in weights_of(out / "final").items()}


@pytest.mark.parametrize(
    ("example", "flag", "shared"), [(skill0, "withdraw_over", {}), (ucb, "ucb", {}), (skill_sd, "distil", {"top_k": 0})]
)
def test_its_flag_changes_the_weights_and_at_0_does_not(warm, tmp_path, example, flag, shared):
    plain = train(train_grpo, warm, tmp_path / "plain", **shared)
    assert train(example, warm, tmp_path / "off", **shared, **{flag: 0}) == plain
    assert train(example, warm, tmp_path / "on", **shared, **{flag: 2}) != plain


def test_skill0_withdraws_the_skills_and_runs_as_a_script(warm, tmp_path):
    run("examples/skill0.py", *as_args(model=warm, out=tmp_path / "out", withdraw_over=2, **SIZES), cwd=tmp_path)
    assert {row["step"]: len(row["skill_ids"]) for row in rows_of(tmp_path / "out/samples.jsonl")} == {1: 2, 2: 1, 3: 0}


def test_ucb_prefers_a_seldom_tried_skill_only_in_training():
    library = Library([Skill("known", "A", "B", uses=900, successes=630), Skill("new", "A", "B")], flags={"ucb": 0.5})
    task = Task("t", "a goal")
    chosen = [ucb.retrieve(library, task, 1, planned)[0].id for planned in (None, Counter(), Counter(new=900))]
    assert chosen == ["known", "new", "known"]


def test_skill_sd_moves_a_token_by_what_the_skills_add_to_it(warm, tmp_path, monkeypatch):
    def a_nat_likelier(learner, briefing, episodes, skills):
        assert all(len(shown) == 4 and not played.skill_ids for played, shown in zip(episodes, skills, strict=True))
        return [[logprob + 1 for row in played.rows for logprob in row.logprobs] for played in episodes]

    advantages, update = [], train_grpo.update
    monkeypatch.setattr(train_grpo, "logprobs_under", a_nat_likelier)
    monkeypatch.setattr(train_grpo, "reward", lambda *_: 0.0)
    monkeypatch.setattr(train_grpo, "update", lambda *args: advantages.extend(args[1]) or update(*args))
    train(skill_sd, warm, tmp_path, steps=1, top_k=0, distil=0.25)
    assert {round(value, 6) for row in advantages for value in row.advantages} == {0.25}
