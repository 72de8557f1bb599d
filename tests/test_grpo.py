import math
import signal
import subprocess
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean

import pytest
import torch
import transformers
from helpers import (
    SMALL,
    as_args,
    command,
    environment,
    episode,
    form_of,
    grpo_flags,
    jobs_of,
    logprobs_of,
    make_learner,
    random_rows,
    rows_of,
    weights_of,
)
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train_grpo
from skillforge import files, ranks, saved, stats
from skillforge.episodes import Row, UserError
from skillforge.learner import load_policy
from skillforge.prompts import Briefing, rows_under
from skillforge.rollout import Job, ModelPlayer, play
from skillforge.runs import Meter, Run
from skillforge.skills import Library, Skill
from skillforge.tasks import smithy

FLAGS = grpo_flags("unused")


def train(model, out, **changes):
    train_grpo.main(grpo_flags(model, out, **changes))
    return rows_of(out / "metrics.jsonl")


@pytest.mark.parametrize("value", [0.0, 0.35, 9.9, 0.1])
@pytest.mark.parametrize("size", [1, 3, 7, 8])
def test_equal_rewards_give_exactly_zero(value, size):
    assert train_grpo.episode_advantages([value] * size) == [0.0] * size


def test_advantages_with_and_without_the_deviation():
    assert train_grpo.episode_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)
    assert train_grpo.episode_advantages([1, 0, 0, 0], divide_by_std=False) == [0.75, -0.25, -0.25, -0.25]


def test_a_short_win_and_a_long_loss_weigh_the_same():
    group = [episode(True, turns=3), episode(False, turns=50)]
    win, loss = train_grpo.training_rows([group], FLAGS)
    assert set(win.advantages) == {-value for value in loss.advantages} and win.advantages[0] > 0
    assert [sum(win.weights), sum(loss.weights)] == pytest.approx([0.5, 0.5])
    win, loss = train_grpo.training_rows([group], grpo_flags("unused", loss_mean="token"))
    assert [sum(win.weights), sum(loss.weights)] == pytest.approx([3 / 53, 50 / 53])


def test_the_penalty_for_malformed_replies():
    sloppy = episode(True, turns=4)
    sloppy.turns[0].action = None
    assert [train_grpo.reward(sloppy, grpo_flags("unused", malformed_penalty=x)) for x in (0, 0.4)] == [1, 0.9]


def test_gigpo_compares_turns_that_saw_the_same():
    group = [episode(True, turns=3, tokens_a_turn=1), episode(False, turns=2, tokens_a_turn=1)]
    flags = grpo_flags("unused", turn_advantage=True, divide_by_std=False, gamma=0.5)
    win, loss = train_grpo.training_rows([group], flags)
    assert (win.advantages, loss.advantages) == ([0.5 + 0.125, 0.5 + 0.25, 0.5], [-0.5 - 0.125, -0.5 - 0.25])


def test_the_loss_clips_caps_and_penalises():
    new, zero = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.0, 1.0]).log(), torch.zeros(6)
    sampled, advantages = -torch.tensor([1, 1, 1, 1, 1.5, 9]).log(), torch.tensor([1.0, -1, 1, -1, 1, 1])
    loss, kl, clipped = train_grpo.grpo_loss(new, zero, sampled, new + 1, advantages, grpo_flags("unused", kl=0.1))
    assert kl.tolist() == pytest.approx([math.e - 2] * 6)
    assert (loss - 0.1 * kl).tolist() == pytest.approx([-1.2, 1.5, -0.5, 0.8, -1.5, -2.0])
    assert clipped.tolist() == [True, False, False, True, False, False]
    higher, _, _ = train_grpo.grpo_loss(new, zero, zero, new, advantages, grpo_flags("unused", clip_high=0.4))
    assert higher[:4].tolist() == pytest.approx([-1.4, 1.5, -0.5, 0.8])


@pytest.mark.parametrize("updates", [1, 3])
def test_no_pass_is_spent_on_old_log_probabilities(tiny, updates):
    learner, passes = make_learner(tiny, kl=0, updates_per_batch=updates), []
    learner.scorer.register_forward_hook(lambda *_: passes.append(1))
    train_grpo.update(learner, random_rows(0), learner.flags)
    assert len(passes) == updates == next(iter(learner.optimizer.state.values()))["step"]


def test_each_mini_batch_gets_a_step_against_the_probabilities_from_before_the_first(tiny, monkeypatch):
    rows, olds, loss = random_rows(0), [], train_grpo.grpo_loss
    learner = make_learner(tiny, kl=0, mini_batches=2, updates_per_batch=2, lr=0.02, micro_batch_tokens=100)
    before = sorted(value for row in learner.score(rows) for value in row)
    monkeypatch.setattr(train_grpo, "grpo_loss", lambda *args: olds.extend(args[1].tolist()) or loss(*args))
    metrics = train_grpo.update(learner, rows, learner.flags)
    assert next(iter(learner.optimizer.state.values()))["step"] == 4 and 0 < metrics["clipped"] < 1
    assert sorted(olds)[::2] == pytest.approx(before, abs=1e-4)
    whole = sum(sum(row.weights) for row in rows)
    for count in (3, 99):
        parts = train_grpo.into_mini_batches(rows, count)
        assert [row.ids for part in parts for row in part] == [row.ids for row in rows]
        assert [sum(sum(row.weights) for row in part) for part in parts] == pytest.approx([whole] * min(count, 8))


def test_a_field_of_your_own_survives_the_filler_row(tiny, monkeypatch):
    @dataclass
    class Own(Row):
        targets: list = field(default_factory=list)

    learner = make_learner(tiny)
    monkeypatch.setattr(ranks, "gather", lambda count: [count, count + 1])
    _, filler = learner.micro_batches([Own([5, 6, 7], [1, 2], weights=[0.5, 0.5], targets=[3.0, 4.0])])
    assert learner.column(filler, "targets").shape == learner.logprobs(filler).shape
    assert learner.column(filler, "weights").tolist() == [0]


@pytest.mark.parametrize("history", ["all", 1])
def test_an_episode_is_scored_under_other_skills_or_none(warm, history):
    flags = grpo_flags(warm, history=history, show_actions=True)
    form, benchmark = form_of(flags), smithy.Smithy()
    learner, sampler = load_policy(flags, flags, form, None, reference=False)
    skills, briefing = Library.load(benchmark.seed_skills).skills, Briefing(benchmark, form, learner.tokens)
    jobs = [Job(task, skills[:2], seed) for seed, task in enumerate(benchmark.tasks("train")[:3])]
    played = play(benchmark, jobs, ModelPlayer(sampler, learner.tokens, 1.0), form)
    assert all(rows_under(one, skills[:2], briefing) == one.rows and len(one.turns) > 1 for one in played)

    others, model = [skills[2:5], [], skills[:2]], transformers.AutoModelForCausalLM.from_pretrained(f"{warm}/final")
    scores = train_grpo.logprobs_under(learner, briefing, played, others)
    for one, shown, own in zip(played, others, scores, strict=True):
        rows = rows_under(one, shown, briefing)
        assert (skills[2].principle in learner.tokens.decode(rows[0].ids)) == (skills[2] in shown)
        plain = torch.cat([logprobs_of(model, row.ids, row.sampled) for row in rows])
        assert own == pytest.approx(plain.tolist(), abs=1e-4)
        as_sampled = [logprob for row in one.rows for logprob in row.logprobs]
        assert (own == pytest.approx(as_sampled, abs=1e-4)) == (shown == skills[:2])


def test_dynamic_sampling_replaces_flat_groups_and_a_batch_with_none_left_is_no_crash(warm, tmp_path):
    settings = {"tasks_per_step": 2, "group_size": 4, "library": "fixed", "steps": 3}
    plain = train(warm, tmp_path / "plain", **settings)
    dynamic = train(warm, tmp_path / "dynamic", dynamic_sampling=30, **settings)
    assert [row["trained_rows"] for row in dynamic] == [8] * 3 != [row["trained_rows"] for row in plain]
    assert max(row["n"] for row in dynamic) > 8 == max(row["n"] for row in plain)
    always_won = environment(tmp_path, 'return Step("Over.", done=True, success=True)')
    flat = train(warm, tmp_path / "flat", env=always_won, dynamic_sampling=2, max_reply_tokens=30, **settings)
    assert [(row["n"], row["trained_rows"], row["loss"]) for row in flat] == [(24, 0, 0)] * 3


def test_a_phase_that_is_entered_twice_adds_up_its_time(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([0, 1, 3, 10, 14]).__next__)
    meter = Meter(torch.device("cpu"))
    for _ in range(2):
        with meter.phase("play"):
            pass
    monkeypatch.undo()
    assert meter.seconds == {"play": 6}


def test_an_environment_gives_rewards_for_turns_and_metrics_of_its_own(warm, tmp_path):
    step = """
    self.turns = getattr(self, "turns", 0) + 1
    return Step("On.", done=self.turns == 2, reward=0.25, metrics={"depth": self.turns})
    """
    read = "def read_action(self, reply, finished=True):\n    return reply"
    (row,) = train(warm, tmp_path / "out", env=environment(tmp_path, step, read), steps=1)
    assert (row["reward"], row["success"], row["env_depth"], row["clipped"]) == (0.5, 0, 2, 0)


def test_gigpo_gives_a_turns_reward_to_that_turn_and_the_earlier_ones():
    group = [episode(False, turns=3, tokens_a_turn=1) for _ in range(2)]
    group[0].turns[1].reward = 2.0
    advantages = train_grpo.turn_advantages(group, [2.0, 0.0], gamma=0.5)
    assert [advantages[0, turn] for turn in range(3)] == [0.5, 1.0, 0.0]


def test_entropy_and_the_length_of_a_reply():
    played = [episode(True, turns=1, tokens_a_turn=4), episode(True, turns=2, tokens_a_turn=1)]
    played[0].rows[0].logprobs = [-3.0] * 4
    assert train_grpo.reply_figures(played) == {"entropy": 2.0, "reply_tokens": 2.0}


def test_validation_has_its_own_settings(warm, tmp_path, monkeypatch):
    seen, play_each_once = [], train_grpo.play_each_once
    monkeypatch.setattr(train_grpo, "play_each_once", lambda *args: seen.append(args[3:5]) or play_each_once(*args))
    settings = {"steps": 1, "tasks_per_step": 1, "valid_every": 1, "valid_limit": 1, "temperature": 1.5}
    for name, valid_flags in (("plain", ""), ("own", "--temperature 0 --top-k 0")):
        train(warm, tmp_path / name, valid_flags=valid_flags, **settings)
    assert [(player.temperature, form.top_k, form.history) for player, form in seen] == [(1, 2, "all"), (0, 0, "all")]
    with pytest.raises(UserError, match="--top-k is -1"):
        train(warm, tmp_path / "bad", valid_flags="--top-k -1")


def test_skipping_flat_rows_drops_only_their_kl(tiny):
    rows, norms = random_rows(0), {}
    for row in rows[:4]:
        row.advantages = [0.0] * len(row.sampled)
    for kl in (0, 1):
        for exact in (False, True):
            learner = make_learner(tiny, kl=kl, exact_kl=exact)
            learner.frozen[0].mul_(3)
            metrics = train_grpo.update(learner, rows, learner.flags)
            assert metrics["trained_rows"] == len(rows) - 4 * (not exact)
            norms[kl, exact] = metrics["grad_norm"]
    assert norms[0, False] == pytest.approx(norms[0, True], rel=1e-5) and abs(norms[1, False] - norms[1, True]) > 1e-3


@pytest.mark.parametrize("sign", [1, -1])
def test_grpo_raises_the_reward_and_not_with_the_sign_flipped(warm, tmp_path, monkeypatch, sign):
    real, one_order = train_grpo.episode_advantages, smithy.Smithy().tasks("train")[:1]
    monkeypatch.setattr(smithy.Smithy, "tasks", lambda self, split: one_order)
    monkeypatch.setattr(train_grpo, "episode_advantages", lambda *args: [sign * x for x in real(*args)])
    metrics = train(warm, tmp_path, steps=28, tasks_per_step=1, group_size=32, top_k=0, lr=8e-4, save_every=99)
    success = [row["success"] for row in metrics]
    assert (fmean(success[-5:]) > fmean(success[:3]) + 0.15) == (sign == 1), success


def test_sampler_and_learner_agree_at_another_temperature_at_every_step(warm, tmp_path):
    metrics = train(warm, tmp_path, steps=6, tasks_per_step=1, temperature=0.6)
    assert [row["step"] for row in metrics] == [1, 2, 3, 4, 5, 6] and 0 < max(row["gap"] for row in metrics) < 1e-4
    assert {(row["flat_groups"], row["trained_rows"]) for row in metrics} == {(1, 0), (0, 8)}


def test_a_flat_step_still_measures_the_gap(tiny):
    learner = make_learner(tiny)
    flat = [replace(row, advantages=[0.0] * len(row.sampled)) for row in random_rows(0)]
    metrics = train_grpo.update(learner, flat, learner.flags)
    assert metrics["trained_rows"] == 0 and metrics["gap"] > 0.01


def test_a_stale_sampler_gets_a_warning(warm, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("skillforge.sampler.TransformersSampler.sync", lambda *_: None)
    train(warm, tmp_path, steps=3, top_k=0, precision="bf16", lr=0.05)
    assert "WARNING: sampler and learner disagree" in capsys.readouterr().out


def test_seeds_repeat_and_differ(warm, tmp_path):
    for name, seed in ("a", 0), ("b", 0), ("c", 1):
        train(warm, tmp_path / name, seed=seed)
    a, b, c = (rows_of(tmp_path / name / "samples.jsonl") for name in "abc")
    assert a == b != c


def outcome(out):
    metrics = [{key: row[key] for key in ("step", "success", "kl", "loss")} for row in rows_of(out / "metrics.jsonl")]
    weights = {name: weight.tolist() for name, weight in weights_of(out / "final").items()}
    return metrics, rows_of(out / "teacher.jsonl"), Library.load(out / "final" / "skills.json"), weights


@pytest.mark.parametrize("mode", [{}, {"lora_rank": 4}, {"adam_8bit": True}])
def test_four_steps_equal_two_a_kill_and_two_more(warm, tmp_path, api, monkeypatch, mode):
    settings = {
        "steps": 4,
        "save_every": 2,
        "forge_every": 3,
        "teacher": api.url,
        "retire_below": 0.0,
        "top_k": 1,
    } | mode
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    assert train(warm, whole, **settings)[-1]["kl"] > 0
    with monkeypatch.context() as patch:  # dies in step 4, halfway through its checkpoint
        real = Run._write_note
        patch.setattr(Run, "_write_note", lambda *args: real(*args) if args[-1]["step"] == 2 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            train(warm, broken, resume=True, **settings)
    assert (broken / "checkpoints" / ".step-000004.partial").exists()
    with (broken / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "succ')
    train(warm, broken, resume=True, **settings)
    assert outcome(broken) == outcome(whole) and outcome(whole)[2].in_state("trial")
    assert [path.name for path in (broken / "checkpoints").iterdir()] == ["step-000004"]


def test_resume_refuses_other_settings_and_extends_a_finished_run(warm, tmp_path, capsys):
    train(warm, tmp_path)
    with pytest.raises(UserError, match="--group-size 8"):
        train(warm, tmp_path, resume=True, group_size=4)
    assert len(train(warm, tmp_path, resume=True)) == 2 and "already finished" in capsys.readouterr().out
    assert len(train(warm, tmp_path, resume=True, steps=3)) == 3 == saved.note(str(tmp_path))["step"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_at_the_next_step(warm, tmp_path, number):
    args = as_args(model=warm, out=tmp_path, steps=10**6, save_every=10**6, tasks_per_step=1, library="fixed", **SMALL)
    with subprocess.Popen(command("train_grpo.py", *args), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not (tmp_path / "metrics.jsonl").exists():
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(120) == 128 + number
    assert saved.note_in(saved.checkpoints(tmp_path)[0])["step"] == len(rows_of(tmp_path / "metrics.jsonl"))


def test_the_best_model_is_kept_with_the_library_of_its_step(warm, tmp_path, monkeypatch):
    scores = iter([0.2, 0.6, 0.4])
    monkeypatch.setattr(stats, "mean_outcome", lambda _: next(scores))
    train(warm, tmp_path, steps=3, valid_every=1, valid_limit=1, forge_every=1)
    assert Path(saved.locate(str(tmp_path))).name == "best" and saved.note(str(tmp_path))["step"] == 2
    assert files.read_json(tmp_path / "best" / "skills.json") == files.read_json(
        tmp_path / "libraries" / "step-000002.json"
    )


def test_a_teacher_that_never_answers_stops_the_run_at_a_checkpoint(shallow, tmp_path, api):
    settings = {"forge_every": 1, "teacher": api.url, "parents": "uses", "tasks_per_step": 1, "max_turns": 1}
    api.objection = lambda request: 400 if request["messages"][0]["content"].startswith("An agent") else None
    with pytest.raises(UserError, match="the teacher has answered no call"):
        train(shallow, tmp_path, **settings)
    assert [path.name for path in saved.checkpoints(tmp_path)] == ["step-000001"]
    api.objection = lambda request: None
    metrics = train(shallow, tmp_path, resume=True, **settings)
    assert [bool(row["teacher_failed"]) for row in metrics] == [True, False]


def test_a_teacher_that_dies_costs_one_cycle_and_leaks_no_key(warm, tmp_path, api, capsys, monkeypatch):
    monkeypatch.setenv("OURS", "very-secret")
    named_key = {"teacher_key_variable": "OURS", "retire_below": 0.0, "max_mutations": 1}
    working, log = api.answer, tmp_path / "metrics.jsonl"
    api.answer = lambda messages: 500 if log.exists() and len(rows_of(log)) == 1 else working(messages)
    metrics = train(warm, tmp_path, steps=3, forge_every=1, teacher=api.url, **named_key)
    assert [(row["teacher_usable"], row["teacher_failed"]) for row in metrics] == [(1, 0), (0, 1), (1, 0)]
    printed = capsys.readouterr().out
    assert "warning: the teacher failed" in printed and "[key]" in printed and "very-secret" not in printed
    assert not any(b"very-secret" in path.read_bytes() for path in tmp_path.rglob("*.json*"))


def test_the_policy_or_a_local_model_can_teach(warm, tiny, tmp_path):
    for name, teacher in ("policy", "policy"), ("local", tiny):
        train(warm, tmp_path / name, forge_every=2, teacher=teacher, retire_below=0.0)
    policy, local = (
        [row["reply"] for row in rows_of(tmp_path / name / "teacher.jsonl")] for name in ("policy", "local")
    )
    assert len(policy) == len(local) == 5 and policy != local


def test_append_only_retires_nothing_even_without_a_teacher(warm, tmp_path, api):
    train(warm, tmp_path, library="append", teacher=api.url, max_mutations=0, forge_every=1, retire_seed_uses=1)
    assert not Library.load(tmp_path / "final" / "skills.json").events


def test_a_sampler_that_shares_a_recomputing_model_keeps_its_cache(warm, tmp_path):
    assert all(row["gap"] < 1e-4 for row in train(warm, tmp_path, pack=False, recompute="on", tasks_per_step=1))


def test_a_fixed_library_and_no_skills(warm, tmp_path):
    train(warm, tmp_path / "fixed", library="fixed", forge_every=1, retire_seed_uses=1)
    library = Library.load(tmp_path / "fixed" / "final" / "skills.json")
    assert not library.events and sum(skill.uses for skill in library.skills) == 2 * 4 * 8 * 2
    train(warm, tmp_path / "none", top_k=0, forge_every=1)
    assert not any(row["skill_ids"] for row in rows_of(tmp_path / "none" / "samples.jsonl"))


def test_tensorboard_gets_the_same_metrics(warm, tmp_path):
    metrics = train(warm, tmp_path, tensorboard=True)
    logged = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("success")
    assert [(point.step, point.value) for point in logged] == [(row["step"], row["success"]) for row in metrics]


def test_wandb_gets_the_same_metrics_offline_under_one_id_across_a_resume(warm, tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_CONSOLE", "off")  # or it would go on copying what later tests print
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    out = tmp_path / "out"
    try:
        for steps in (1, 2):
            settings = {"steps": steps, "tasks_per_step": 1, "valid_every": 0, "wandb": True, "resume": True}
            train_grpo.main(train_grpo.TrainGrpo(model=warm, out=out, **settings))
            assert wandb.run.offline and wandb.run.config["steps"] == steps
            expected = rows_of(out / "metrics.jsonl")[-1]
            assert {key: wandb.run.summary[key] for key in expected} == expected
    finally:
        wandb.teardown()
    assert {path.name for path in out.glob("wandb/offline-*/*.wandb")} == {
        f"run-{(out / 'wandb/id.txt').read_text()}.wandb"
    }


def test_gigpo_divides_both_advantages_by_their_deviation_or_neither():
    group = [episode(True, turns=2, tokens_a_turn=1), episode(False, turns=1, tokens_a_turn=1)]
    win, loss = train_grpo.training_rows([group], grpo_flags("unused", turn_advantage=True, gamma=0.5))
    unit = 0.5**0.5  # either of two different values, standardised
    assert win.advantages + loss.advantages == pytest.approx([2 * unit, unit, -2 * unit], abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "best"), [({}, "steady"), ({"min_uses": 2}, "lucky"), ({"fitness": "average"}, "rising")]
)
def test_retrieval_ranks_by_the_runs_fitness_in_training_and_afterwards(tmp_path, changes, best):
    counts = {"steady": (70, 100, 0.6), "lucky": (3, 3, 0.6), "rising": (40, 100, 0.9)}
    skills = [Skill(name, "A", "B", successes=c, uses=u, average=mean) for name, (c, u, mean) in counts.items()]
    library, task = Library(skills), episode(True).task
    jobs_of([task], library, 1, grpo_flags("unused", **changes))
    library.save(tmp_path / "skills.json")
    assert [skill.id for skill in Library.load(tmp_path / "skills.json").retrieve(task, 1)] == [best]
