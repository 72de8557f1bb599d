"""Replies that the token limit cut off are counted and shown, and their reasoning is neither an action nor a skill."""

from types import SimpleNamespace

import pytest
from helpers import CHATML, SMALL, grpo_flags, make_model, rows_of

import evaluate
import train_curator
import train_grpo
from skillforge import Library, PromptForm, Reply, files
from skillforge.chat import ApiPlayer, sampler_chat
from skillforge.prompts import Tokens
from skillforge.recipes.catalogue import RECIPES
from skillforge.reporting import furnace
from skillforge.rollout import Job, ModelPlayer, play
from skillforge.tasks.smithy import Smithy
from skillforge.teacher import Teacher

MUSING = " Okay, it fails often. Perhaps <action>heat</action> would do.\nRule: Heat it first. But wait, the"
ANSWER = f"{MUSING}</think>Rule: Quench it in oil.\n\n<action>quench</action>"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return Tokens(make_model(tmp_path_factory.mktemp("opened"), template=CHATML + "<think>\n"))


def sampler_saying(text, tokens):
    ids = tokens.encode(text)
    sample = SimpleNamespace(ids=ids, logprobs=[0.0] * len(ids))
    return SimpleNamespace(sample=lambda prompts, *_: [sample] * len(prompts), forget=lambda: None)


def server_saying(text):
    return lambda conversations, *_: [Reply(text, finished=False)] * len(conversations)


def api_player(text):
    api = server_saying(text)
    api.role = SimpleNamespace(temperature=1.0, tools=None)
    return ApiPlayer(api)


def played(player):
    smithy = Smithy()
    return play(smithy, [Job(smithy.tasks("train")[0], [], 0)], player, PromptForm(max_turns=1))[0]


def learnt(chat):
    library = Library()
    Teacher(chat).write_skills(library, 1, [("Write a rule.", {"title": "Lesson"})], "new")
    return [skill.principle for skill in library.skills]


@pytest.mark.parametrize(("text", "action", "rules"), [(MUSING, None, []), (ANSWER, "quench", ["Quench it in oil."])])
def test_only_what_follows_the_reasoning_counts(opened, text, action, rules):
    sampler = sampler_saying(text, opened)
    episode = played(ModelPlayer(sampler, opened, 1.0))
    assert episode.turns[0].action == played(api_player(text)).turns[0].action == action
    assert learnt(sampler_chat(lambda: sampler, opened)) == learnt(server_saying(text)) == rules
    assert furnace.as_row(furnace.trajectory(episode, opened)["conversations"][0], opened).ids == episode.rows[0].ids


def test_a_model_that_does_not_think_keeps_what_it_finished(tiny):
    tokens = Tokens(tiny)
    assert played(ModelPlayer(sampler_saying(MUSING, tokens), tokens, 1.0)).turns[0].action == "heat"
    assert played(api_player("<action>heat</action> and")).turns[0].action == "heat"
    assert learnt(server_saying("Rule: Heat it first. Then")) == ["Heat it first."]
    assert learnt(sampler_chat(lambda: sampler_saying(" heat it. Then", tokens), tokens)) == [
        "The agent should heat it."
    ]


@pytest.mark.parametrize("read", [furnace.read_category, furnace.read_flaw])
def test_musing_is_no_label(read):
    with pytest.raises(ValueError, match="cut off"):
        furnace.read_label(read, Reply("Okay, there are 8 kinds. Let me", finished=False))


@pytest.mark.parametrize(("limit", "share"), [(1, 1), (12, 0)])
def test_a_step_and_a_result_show_the_share(warm, tmp_path, capsys, limit, share):
    changes = {"max_reply_tokens": limit, "top_k": 0, "temperature": 0.3}
    train_grpo.main(grpo_flags(warm, tmp_path / "grpo", steps=1, **changes))
    evaluate.main(evaluate.Evaluate(model=warm, out=tmp_path / "test", limit=4, **changes))
    assert rows_of(tmp_path / "grpo/metrics.jsonl")[0]["cut_replies"] == share
    assert files.read_json(tmp_path / "test/results.json")["cut_replies"] == share
    printed = capsys.readouterr().out
    assert f"cut {share:4.0%}" in printed and f" {share:.1%} cut off" in printed
    assert printed.count("raise --max-reply-tokens") == 2 * share


def test_a_curator_that_is_cut_off_is_warned_of(warm, tmp_path, capsys):
    sizes = {"steps": 1, "tasks_per_step": 1, "group_size": 2, "stream_length": 2, "curator_tokens": 1}
    train_curator.main(train_curator.TrainCurator(model=warm, out=tmp_path, content_weight=0, **SMALL | sizes))
    assert rows_of(tmp_path / "metrics.jsonl")[0]["curator_cut_replies"] > 0.5
    assert "raise --curator-tokens" in capsys.readouterr().out


def test_no_recipe_lets_qwen3_think_within_the_default_limit():
    flags = [recipe.shared for recipe in RECIPES.values() if "Qwen3" in recipe.model]
    assert flags and all("--no-think" in shared or "--max-reply-tokens 4096" in shared for shared in flags)
