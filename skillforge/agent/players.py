"""The players that have no sampler: a model behind an API, and a benchmark's scripted expert."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from skillforge.agent.rollout import RunningEpisode
from skillforge.benchmark import Benchmark, Slip
from skillforge.errors import UserError
from skillforge.model.tokens import Tokens
from skillforge.replies import Chat, Reply


def _with_think_tag(reply: Reply | Exception) -> Reply | Exception:
    """A server's chat template may open <think> itself. So prose that was cut off before any </think> is reasoning."""
    if isinstance(reply, Exception) or reply.finished or "</think>" in reply.text:
        return reply
    return reply if reply.text.lstrip().startswith("<") else replace(reply, text=f"<think>{reply.text}")


@dataclass
class ChatPlayer:
    chat: Chat
    temperature: float
    tokens: None = None

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply | Exception]:
        conversations = [live.dialogue.messages for live in batch]
        seeds = [live.seed() for live in batch]
        tools = getattr(batch[0].dialogue, "tools", None) if batch else None
        chat = partial(self.chat, tools=tools) if tools else self.chat  # type: ignore[call-arg]
        replies = chat(conversations, seeds, max_tokens, self.temperature)
        for reply in replies:
            if isinstance(reply, ConnectionError):  # going on would score only the episodes that ended early
                raise UserError(f"the model's server stopped answering ({reply}): check it, and use --resume")
        return [_with_think_tag(reply) for reply in replies]


@dataclass
class ExpertPlayer:
    benchmark: Benchmark
    tokens: Tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply]:
        replies = []
        for live in batch:
            if live.expert is None:
                live.expert = self.benchmark.expert(live.job.task, live.job.skills, random.Random(live.job.seed))
            action = live.expert(live.dialogue.step)
            text = self.benchmark.write_action(action, live.dialogue.form.think)
            ids = [*self.tokens.encode(text), self.tokens.end]
            replies.append(Reply(text, ids, learnt=not isinstance(action, Slip)))
        return replies
