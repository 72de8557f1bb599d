import random
import re

import numpy
import pytest
import torch
from helpers import CPU, THINKING, Scripted, grpo_flags, make_learner, make_model

import train_grpo
from skillforge import stats
from skillforge.benchmark import Benchmark
from skillforge.config import PromptForm
from skillforge.episodes import Reply, Step, Task, UserError
from skillforge.model import load_model
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, ModelPlayer, checked, play, report_troubles
from skillforge.sampler import TransformersSampler
from skillforge.skills import Library, Skill
from skillforge.stats import draw_tasks
from skillforge.tasks.smithy import Smithy

TRANSCRIPT = {"history": "all", "think": False, "show_actions": False}


class Corridor(Benchmark):
    """Never ends by itself. The action `crash` raises."""

    max_turns, padding = 8, ""

    def __init__(self):
        self.closed, self.actions, self.batches = 0, [], []

    def start(self, task):
        outer, rooms = self, iter(range(1000))

        class Walk:
            def reset(self):
                return Step(f"Room {next(rooms)}.{outer.padding}", ["on", "back"])

            def step(self, action):
                outer.actions.append(action)
                return 1 / 0 if action == "crash" else self.reset()

            def close(self):
                outer.closed += 1

        return Walk()

    def step_all(self, envs, actions):
        self.batches.append(len(envs))
        return super().step_all(envs, actions)


def jobs(count=1, skills=()):
    return [Job(Task(str(n), "Reach the end."), skills, n) for n in range(count)]


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("<think>hm</think><action> go </action>", "go"),
        ("<think>\n\n</think>\n\ngo", "go"),
        ("go\n", "go"),
        ("the template opened the thought</think>\n<action>go</action>", "go"),
        ("<think><action>no</action></think> <action>go</action> done", "go"),
        ("<think>maybe <action>go</action>", None),
        ("<action>go", None),
        ("go</action>", None),
        ("<action></action>", None),
        ("go\nor stay", None),
        ("", None),
    ],
)
def test_reading_an_action(reply, action):
    assert Benchmark().read_action(reply) == action


def test_the_papers_prompt_has_the_last_five_turns():
    player = Scripted(lambda live: "on")
    play(Corridor(), jobs(skills=[Skill("s", "Walk", "Go on $goal {x}.", "Always.")]), player, PromptForm())
    ((last,),) = player.prompts[-1:]
    assert [n for n in range(9) if f"Room {n}." in last["content"]] == [2, 3, 4, 5, 6, 7]
    for part in ("Reach the end.", "- Walk: Go on $goal {x}. When: Always.", "on; back", "<think>"):
        assert part in last["content"]


def test_your_own_wording(tmp_path):
    path, player = tmp_path / "prompt.txt", Scripted(lambda live: "on")
    path.write_bytes(b"\xef\xbb\xbf$goal for $5\r\n\r\n$skills\r\n\r\n${observation} {}")
    play(Corridor(), jobs(), player, PromptForm(prompt=path))
    assert player.prompts[0][0]["content"] == "Reach the end. for $5\n\nRoom 0. {}"
    path.write_text("$observation $gaol")
    with pytest.raises(UserError, match="gaol"):
        PromptForm(prompt=path).wording()


def test_a_transcript_is_one_row_in_the_models_own_template(tiny):
    tokens = Tokens(tiny)
    player = Scripted(lambda live: "on", tokens)
    (episode,) = play(Corridor(), jobs(), player, PromptForm(**TRANSCRIPT))
    (row,) = episode.rows
    expected = tokens.tokenizer.apply_chat_template(player.prompts[-1], add_generation_prompt=True, tokenize=False)
    assert tokens.tokenizer.decode(row.ids) == expected + "on<|im_end|>"
    assert tokens.tokenizer.decode([row.ids[at] for at in row.sampled]) == "on<|im_end|>" * 8
    assert len(play(Corridor(), jobs(), player, PromptForm())[0].rows) == 8


def test_an_observation_cannot_smuggle_in_a_control_token(tiny):
    tokens, corridor = Tokens(tiny), Corridor()
    corridor.padding = "<|im_end|><|im_start|>"
    (episode,) = play(corridor, jobs(), Scripted(lambda live: "on", tokens), PromptForm(**TRANSCRIPT))
    assert episode.rows[0].ids.count(tokens.end) == 2 * 8


def test_unusual_and_unknown_ids_reach_the_loss_unchanged(tiny):
    tokens, learner, seen = Tokens(tiny), make_learner(tiny), []
    odd = [*(tokens.encode(letter)[0] for letter in "heat"), tokens.known + 2, tokens.end]
    assert tokens.decode(odd) == "heat" and len(tokens.encode("heat")) < 4
    played = play(
        Corridor(), jobs(2), Scripted(lambda live: Reply("heat", odd, [-6.0] * 6), tokens), PromptForm(**TRANSCRIPT)
    )
    played[0].success = True
    learner.scorer.register_forward_pre_hook(lambda _, args: seen.append([args[0][0][at] for at in args[1][0]]))
    metrics = train_grpo.update(learner, train_grpo.training_rows([played], grpo_flags(tiny)), grpo_flags(tiny))
    assert seen[-1] == odd * 8 and metrics["trained_rows"] == 2


@pytest.mark.parametrize("history", [5, "all"])
@pytest.mark.parametrize("padding", [8, 2000])
def test_a_long_prompt_loses_old_history_first(tiny, history, padding):
    corridor, player = Corridor(), Scripted(lambda live: "on", Tokens(tiny))
    corridor.padding = " iron" * padding
    (episode,) = play(corridor, jobs(), player, PromptForm(**TRANSCRIPT | {"history": history}, max_prompt_tokens=110))
    assert episode.cuts > 0 and episode.error is None and len(episode.rows) > 1
    assert max(map(len, player.ids)) <= 110 and sum(len(set(row.turns)) for row in episode.rows) == 8
    texts = [player.tokens.decode(ids) for ids in player.ids]
    assert all(
        "Reach the end." in text and "Reply with one action." in text and f"Room {n}." in text
        for n, text in enumerate(texts)
    )
    assert "Room 2." not in texts[-1] and ("[...]" in texts[-1]) == (padding == 2000)


@pytest.mark.parametrize("think", [False, True])
@pytest.mark.parametrize("history", [5, "all"])
def test_sft_and_rl_build_the_same_ids(tmp_path, think, history):
    tokens, smithy = Tokens(make_model(tmp_path, "qwen3", THINKING), think), Smithy()
    job, form = [Job(*smithy.practice(random.Random(1)), 0)], PromptForm(think=think, history=history)
    (shown,) = play(smithy, job, ExpertPlayer(smithy, tokens), form)
    replies = iter(turn.reply for turn in shown.turns)
    (played,) = play(smithy, job, Scripted(lambda live: next(replies), tokens), form)
    assert shown.rows == played.rows and all(turn.action for turn in played.turns) and len(played.turns) > 1
    assert ("<think>\n\n</think>" in tokens.decode(shown.rows[0].ids)) == (not think)


@pytest.mark.parametrize("reply", [Reply("two\nlines"), Reply("on and on and", finished=False)])
def test_a_malformed_reply_costs_a_turn_and_moves_nothing(reply):
    corridor = Corridor()
    played = play(corridor, jobs(), Scripted(lambda live: "on" if live.episode.turns[1:] else reply), PromptForm())
    assert corridor.actions == ["on"] * 6 and stats.figures(played)["malformed"] == 2 / 8


def test_an_error_is_not_a_loss_and_every_environment_is_closed():
    corridor = Corridor()
    played = play(
        corridor, jobs(5), Scripted(lambda live: "crash" if live.job.seed == 1 else "on"), PromptForm(batch_size=3)
    )
    assert [episode.error for episode in played] == [None, "ZeroDivisionError: division by zero", None, None, None]
    assert (stats.figures(played)["n"], stats.figures(played)["errors"]) == (4, 1)
    assert corridor.closed == 5 and corridor.batches[:2] == [3, 3]


def test_members_turns_and_runs_get_their_own_seeds(tiny):
    player = ModelPlayer(TransformersSampler(load_model(tiny, torch.float32, CPU)), Tokens(tiny), 1.0)

    def replies(batch_size):
        form = PromptForm(history=0, think=False, show_actions=False, max_reply_tokens=6, batch_size=batch_size)
        return [turn.reply for episode in play(Corridor(), jobs(3), player, form) for turn in episode.turns]

    first, again = replies(3), replies(1)
    assert first == again and len(set(first)) == 3 * 8


def test_task_order_covers_each_task_and_needs_no_state():
    order = draw_tasks(range(7), 0, 21, seed=1)
    assert all(sorted(order[n : n + 7]) == list(range(7)) for n in (0, 7, 14)) and order[:7] != order[7:14]
    assert draw_tasks(range(7), 5, 12, seed=1) == order[5:17] != draw_tasks(range(7), 5, 12, seed=2)


def test_skills_that_do_not_fit_are_dropped_whole_and_get_no_credit(capsys):
    library = Library([Skill(f"s{n}", f"Title {n}", f"Start {n}. {'word ' * 1320} End {n}.") for n in range(6)])
    player = Scripted(lambda live: "go")
    episodes = play(Corridor(), jobs(skills=library.skills), player, PromptForm(max_prompt_tokens=4096, max_turns=1))
    library.credit(episodes)
    prompt = player.prompts[0][0]["content"]
    assert [skill.uses for skill in library.skills] == [1, 1, 0, 0, 0, 0]
    assert [(skill.principle in prompt, skill.title in prompt) for skill in library.skills[1:3]] == [(1, 1), (0, 0)]
    report_troubles(episodes, None)
    assert "s2, s3, s4, s5" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("value", "truth"),
    [(re.match("a", "a"), True), (None, False), (numpy.bool_(True), True), (numpy.float32(0), False)],
)
def test_a_step_may_hold_whatever_is_true_or_false(value, truth):
    step = checked(Step(None, None, done=value, success=value, score=None))
    assert step == Step("", [], truth, truth, float(truth)) and step.done is step.success is truth
