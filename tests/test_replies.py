"""Reasoning that was cut off is neither an action nor a skill, also where the chat template opened its <think>."""

from types import SimpleNamespace

import pytest
from helpers import CHATML, make_model

import forge
from skillforge import Library, PromptForm, Reply
from skillforge.chat import ChatPlayer, sampler_chat
from skillforge.prompts import Tokens
from skillforge.reporting import furnace
from skillforge.rollout import Job, ModelPlayer, play
from skillforge.tasks.smithy import Smithy

MUSING = " Okay, it fails often. Perhaps <action>heat</action> would do.\nRule: Heat it first. But wait, the"
ANSWER = f"{MUSING}</think>Rule: Quench it in oil.\n\n<action>quench</action>"


@pytest.fixture(scope="module")
def opened(tmp_path_factory):
    return Tokens(make_model(tmp_path_factory.mktemp("opened"), template=CHATML + "<think>\n"))


def sampler_saying(text, tokens):
    ids = tokens.encode(text)
    sample = SimpleNamespace(ids=ids, logprobs=[0.0] * len(ids))
    return SimpleNamespace(sample=lambda prompts, *_: [sample] * len(prompts))


def server_saying(text):
    return lambda conversations, *_: [Reply(text, finished=False)] * len(conversations)


def played(player):
    smithy = Smithy()
    return play(smithy, [Job(smithy.tasks("train")[0], [], 0)], player, PromptForm(max_turns=1))[0]


def learnt(chat):
    library = Library()
    forge.write_skills(library, forge.Rules(), 1, chat, [("Write a rule.", {"title": "Lesson"})], "new")
    return [skill.principle for skill in library.skills]


@pytest.mark.parametrize(("text", "action", "rules"), [(MUSING, None, []), (ANSWER, "quench", ["Quench it in oil."])])
def test_only_what_follows_the_reasoning_counts(opened, text, action, rules):
    sampler = sampler_saying(text, opened)
    episode = played(ModelPlayer(sampler, opened, 1.0))
    assert episode.turns[0].action == played(ChatPlayer(server_saying(text), 1.0)).turns[0].action == action
    assert learnt(sampler_chat(lambda: sampler, opened)) == learnt(server_saying(text)) == rules
    assert furnace.as_row(furnace.trajectory(episode, opened)["conversations"][0], opened).ids == episode.rows[0].ids


def test_a_model_that_does_not_think_keeps_what_it_finished(tiny):
    tokens = Tokens(tiny)
    assert played(ModelPlayer(sampler_saying(MUSING, tokens), tokens, 1.0)).turns[0].action == "heat"
    assert played(ChatPlayer(server_saying("<action>heat</action> and"), 1.0)).turns[0].action == "heat"
    assert learnt(server_saying("Rule: Heat it first. Then")) == ["Heat it first."]
    assert learnt(sampler_chat(lambda: sampler_saying(" heat it. Then", tokens), tokens)) == [
        "The agent should heat it."
    ]


@pytest.mark.parametrize("read", [furnace.read_category, furnace.read_flaw])
def test_musing_is_no_label(read):
    with pytest.raises(ValueError, match="cut off"):
        furnace.read_label(read, Reply("Okay, there are 8 kinds. Let me", finished=False))
