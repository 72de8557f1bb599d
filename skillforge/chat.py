"""Teachers, judges and frozen agents behind one function, whether the flag names a URL or a local model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from skillforge import saved
from skillforge.api import Api, Keeper, Meter, Role
from skillforge.benchmark import Benchmark
from skillforge.config import ModelFlags, PromptForm, TeacherFlags
from skillforge.episodes import Chat, Messages, Reply, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import ModelPlayer, Player, RunningEpisode, as_reply
from skillforge.teacher import TEMPERATURE, Teacher
from skillforge.tools import declarations

if TYPE_CHECKING:
    from skillforge.sampler import Sampler


def connect(
    role: Role, flags: ModelFlags, think: bool = False, keeper: Keeper | None = None, meter: Meter | None = None
) -> Chat:
    if saved.is_url(role.source):
        return Api(role, flags, keeper, meter)
    return local_chat(role.source, flags, think, scored=role.name in ("curator", "executor"))


def connect_teacher(
    flags: TeacherFlags, model_flags: ModelFlags, keeper: Keeper | None = None, meter: Meter | None = None
) -> Teacher:
    """A teacher that is not the agent of this process. Behind a URL it may have options and a key of its own."""
    source, api_model = flags.teacher, flags.teacher_model
    if source == "policy":
        if model_flags.model == ModelFlags.model:
            raise UserError("say who is to write the skills: give --teacher, a URL or a model")
        source, api_model = model_flags.model, model_flags.api_model
    role = Role(
        "teacher",
        source,
        api_model,
        flags.teacher_tokens,
        TEMPERATURE,
        flags.teacher_key_variable,
        flags.teacher_options,
    )
    chat = Api(role, model_flags, keeper, meter) if saved.is_url(source) else local_chat(source, model_flags)
    return Teacher(chat, flags.teacher_tokens, model_flags.seed)


def agent_role(flags: ModelFlags, form: PromptForm, benchmark: Benchmark, name: str = "model") -> Role:
    tools = declarations(benchmark)
    return Role(name, flags.model, flags.api_model, form.max_reply_tokens, form.temperature, tools=tools)


def frozen_agent(
    flags: ModelFlags,
    form: PromptForm,
    benchmark: Benchmark,
    name: str = "model",
    keeper: Keeper | None = None,
    meter: Meter | None = None,
) -> tuple[Player, Chat]:
    """--model, local or behind a URL: as a player, and to be asked other things."""
    if saved.is_url(flags.model):
        api = Api(agent_role(flags, form, benchmark, name), flags, keeper, meter)
        return ApiPlayer(api), api
    tokens = Tokens(flags.model, form.think)
    from skillforge.sampler import load_sampler

    sampler = load_sampler(flags, form)
    return ModelPlayer(sampler, tokens, form.temperature), sampler_chat(lambda: sampler, Tokens(flags.model))


def agent_precision(flags: ModelFlags) -> str | None:
    """What --model plays in, for a result to record. None behind a URL, where we cannot know."""
    if saved.is_url(flags.model):
        return None
    from skillforge.sampler import precision_of

    return precision_of(flags)


def ask_all(
    chat: Chat,
    role: str,
    requests: Sequence[str],
    seeds: Sequence[int],
    limit: int,
    temperature: float,
    begin: str = "",
) -> list[Reply]:
    """For replies that a reward or a score depends on: a failed call ends the run, and is never a zero."""
    if not requests:
        return []
    opening = [{"role": "assistant", "content": begin}] if begin else []
    conversations = [[{"role": "user", "content": request}, *opening] for request in requests]
    replies = []
    for reply in chat(conversations, seeds, limit, temperature):
        if isinstance(reply, Exception):
            raise UserError(f"the {role} failed ({reply}): check it, and use --resume")
        replies.append(reply)
    return replies


# --- A local model as a chat ---


def local_chat(model: str, flags: ModelFlags, think: bool = False, scored: bool = False) -> Chat:
    """Checks the name now, and loads the weights when they are first needed."""
    from skillforge.sampler import check_frozen, load_frozen_sampler

    tokens = Tokens(model, think)
    check_frozen(model, flags)
    return sampler_chat(functools.cache(partial(load_frozen_sampler, model, flags, scored=scored)), tokens)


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
        get_sampler().forget()  # others need the memory until the next call
        replies = []
        for messages, prompt, sample in zip(conversations, prompts, samples, strict=True):
            first_words = messages[-1]["content"] if messages[-1]["role"] == "assistant" else ""
            replies.append(replace(as_reply(prompt, sample, tokens, first_words), prompt=prompt))
        return replies

    return chat


# --- A server as a player ---


@dataclass
class ApiPlayer:
    api: Api
    tokens: None = None

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply | Exception]:
        """A failed call costs its own episode. But if the server is down, only the short episodes would be scored."""
        conversations = [live.dialogue.messages for live in batch]
        seeds = [live.seed() for live in batch]
        replies = self.api(conversations, seeds, max_tokens, self.api.role.temperature, self.api.role.tools)
        if any(isinstance(reply, Exception) for reply in replies):
            greeting = self.api.probe()
            if isinstance(greeting, Exception):
                raise UserError(f"the model's server stopped answering ({greeting}): check it, and use --resume")
        return [_with_think_tag(reply) for reply in replies]


def _with_think_tag(reply: Reply | Exception) -> Reply | Exception:
    """A server's chat template may open <think> itself. So prose that was cut off before any </think> is reasoning."""
    if isinstance(reply, Exception) or reply.finished or "</think>" in reply.text:
        return reply
    return reply if reply.text.lstrip().startswith("<") else replace(reply, text=f"<think>{reply.text}")
