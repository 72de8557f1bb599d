"""ALFWorld's drills, and the expert that plays them."""

import random

import pytest
from alfworld_games import write_game, write_games

from skillforge.config import PromptForm
from skillforge.episodes import UserError
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, play
from skillforge.tasks.alfworld.benchmark import TASK_TYPES, ALFWorld


def sweep(root, kind, moved):
    write_game(root / "valid_unseen" / f"{kind}-Tiny" / "trial_1", kind, moved=moved)
    benchmark = ALFWorld(root, warm_up="drills")
    task = next(task for task in benchmark.tasks("valid_unseen") if task.type == TASK_TYPES[kind])
    env = benchmark.start(task)
    expert = benchmark.expert(task, [], random.Random(0))
    step = env.reset()
    actions = []
    while not step.done and len(actions) < benchmark.max_turns:
        actions.append(expert(step))
        step = env.step(actions[-1])
    assert step.success
    return actions


def test_the_sweeper_cannot_know_where_a_thing_is_before_seeing_it(tmp_path):
    root = write_games(tmp_path)
    near, far = (sweep(root, "pick_and_place_simple", {"book 1": place}) for place in ("cabinet 2", "cabinet 1"))
    assert near[:4] == far[:4] == ["go to countertop 1", "go to desk 1", "go to cabinet 2", "open cabinet 2"]
    assert near[4] == "take book 1 from cabinet 2"
    assert far[4:6] == ["go to cabinet 1", "open cabinet 1"]


def test_the_sweeper_does_not_deliver_one_thing_twice(tmp_path):
    moved = {"pen 1": "shelf 1, shelf 2", "pen 2": "cabinet 2"}
    actions = sweep(write_games(tmp_path), "pick_two_obj_and_place", moved)
    assert sorted(action[:10] for action in actions if action.startswith("take")) == ["take pen 1", "take pen 2"]


def test_the_sweeper_looks_at_a_receptacle_that_it_cannot_go_to(tmp_path):
    actions = sweep(write_games(tmp_path), "pick_and_place_simple", {"book 1": "shelf 1"})
    assert actions[-6:-2] == ["go to shelf 2", "go to shelf 1", "examine shelf 1", "take book 1 from shelf 1"]


def drills(benchmark, tokens, count, history="all"):
    rng = random.Random(0)
    jobs = [Job(benchmark.practice(rng)[0], [], seed) for seed in range(count)]
    return play(
        benchmark, jobs, ExpertPlayer(benchmark, tokens), PromptForm(history=history, think=False, show_actions=False)
    )


@pytest.mark.parametrize("history", [2, "all"])
def test_a_slip_stays_in_the_transcript_and_is_not_imitated(tmp_path, tiny, history):
    tokens = Tokens(tiny)
    slips = 0
    for episode in drills(ALFWorld(write_games(tmp_path), warm_up="drills"), tokens, 120, history):
        learnt = {turn for row in episode.rows for turn in row.turns}
        wanted = [token for n in sorted(learnt) for token in [*tokens.encode(episode.turns[n].reply), tokens.end]]
        assert [row.ids[at] for row in episode.rows for at in row.sampled] == wanted
        for number, turn in enumerate(episode.turns):
            if (
                episode.success
                and turn.result == "Nothing happens."
                and not turn.action.startswith(("go to", "examine"))
            ):
                slips += 1
                assert number not in learnt
                assert any(tokens.decode(tokens.encode(turn.result)) in tokens.decode(x.ids) for x in episode.rows)
    assert slips > 5


def test_drills_have_to_be_asked_for(tmp_path):
    assert ALFWorld(write_games(tmp_path)).practice(random.Random(0)) is None
    with pytest.raises(UserError, match="choose games, drills or advice"):
        ALFWorld(tmp_path, warm_up="drill")
