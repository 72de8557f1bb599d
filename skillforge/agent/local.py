"""A sampler in this process, as the player of episodes or as a chat for a teacher or judge."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from skillforge.agent.rollout import RunningEpisode
from skillforge.model.tokens import Tokens
from skillforge.replies import Chat, Messages, Reply, still_thinking

if TYPE_CHECKING:
    from skillforge.model.sampler import Sample, Sampler


def _as_reply(prompt: list[int], sample: Sample, tokens: Tokens, first_words: str = "") -> Reply:
    finished = sample.ids[-1] in tokens.stop
    text = first_words + tokens.decode(sample.ids)
    if not finished and "think>" not in text and still_thinking(tokens.decode(tokens.after)):
        text = f"<think>{text}"  # the chat template opened it, and the reply was cut off inside
    return Reply(text, sample.ids, sample.logprobs, finished, (len(prompt), len(sample.ids)))


def _forget(sampler: Sampler) -> None:
    if hasattr(sampler, "forget"):  # a sampler need not have a cache to empty
        sampler.forget()


@dataclass
class ModelPlayer:
    sampler: Sampler
    tokens: Tokens
    temperature: float

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply]:
        if not any(live.episode.turns for live in batch):
            _forget(self.sampler)  # what other games left there would change the last bits, and a resumed run lacks it
        prompts = [live.dialogue.ids for live in batch]
        seeds = [live.seed() for live in batch]
        samples = self.sampler.sample(prompts, seeds, max_tokens, self.temperature, self.tokens.stop)
        return [_as_reply(prompt, sample, self.tokens) for prompt, sample in zip(prompts, samples, strict=True)]


def sampler_chat(get_sampler: Callable[[], Sampler], tokens: Tokens) -> Chat:
    def as_ids(messages: Messages) -> list[int]:
        ids = tokens.opening(messages[0]["content"])
        for message in messages[1:]:
            text = message["content"]
            ids = tokens.continued(ids, text) if message["role"] == "user" else ids + tokens.encode(text)
        return ids

    def chat(
        conversations: Sequence[Messages], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> Sequence[Reply | Exception]:
        prompts = [as_ids(messages) for messages in conversations]
        try:
            samples = get_sampler().sample(prompts, seeds, max_tokens, temperature, tokens.stop)
        except Exception as error:  # no weights, no memory, or too long a prompt
            return [error] * len(prompts)
        _forget(get_sampler())  # others need the memory until the next call
        replies = []
        for messages, prompt, sample in zip(conversations, prompts, samples, strict=True):
            first_words = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
            replies.append(replace(_as_reply(prompt, sample, tokens, first_words), prompt=prompt))
        return replies

    return chat
