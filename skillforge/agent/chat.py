"""Teachers, judges and frozen agents behind one function, whether the flag names a URL or a local model."""

import functools
from collections.abc import Sequence

from skillforge import locating
from skillforge.agent.api import Access, Keeper, api_chat
from skillforge.agent.local import ModelPlayer, sampler_chat
from skillforge.agent.players import ChatPlayer
from skillforge.agent.rollout import Player
from skillforge.errors import UserError
from skillforge.flags import Compute, Frozen, TeacherFlags
from skillforge.model import policy
from skillforge.model.tokens import Tokens
from skillforge.replies import Chat, Reply


def local_chat(model: str, compute: Compute, think: bool = False) -> Chat:
    """Checks the name now, and loads the weights when they are first needed."""
    get_sampler = functools.cache(functools.partial(policy.load_frozen_sampler, model, compute))
    tokens = Tokens(model, think)
    policy.check_frozen(model, compute)
    return sampler_chat(get_sampler, tokens)


def _access(role: str, flags: Compute) -> Access:
    """The teacher may have options and a key of its own."""
    access = Access(flags.api_options, flags.api_key_variable)
    if role == "teacher" and isinstance(flags, TeacherFlags):
        access.key_variable = flags.teacher_key_variable or access.key_variable
        access.options = flags.teacher_options or access.options
        access.options_flag = "--teacher-options"
    return access


def connect(
    role: str, source: str, api_model: str | None, compute: Compute, think: bool = False, keeper: Keeper | None = None
) -> Chat:
    """For the flags --ROLE and --ROLE-model."""
    if locating.is_url(source):
        return api_chat(source, api_model, role, f"--{role}-model", compute.concurrency, _access(role, compute), keeper)
    return local_chat(source, compute, think)


def connect_teacher(flags: TeacherFlags) -> Chat:
    if flags.teacher == "policy":
        raise UserError("there is no policy here to teach: give --teacher (a URL or a model), or --max-mutations 0")
    return connect("teacher", flags.teacher, flags.teacher_model, flags)


def frozen_agent(flags: Frozen, role: str = "model", keeper: Keeper | None = None) -> tuple[Player, Chat]:
    """--model, local or behind a URL: as a player, and to be asked other things."""
    if locating.is_url(flags.model):
        chat = api_chat(
            flags.model, flags.api_model, role, "--api-model", flags.concurrency, _access(role, flags), keeper
        )
        return ChatPlayer(chat, flags.temperature), chat
    tokens = Tokens(flags.model, flags.think)
    sampler = policy.load_sampler(flags)
    return ModelPlayer(sampler, tokens, flags.temperature), sampler_chat(lambda: sampler, Tokens(flags.model))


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
