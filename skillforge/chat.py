"""Teachers, judges and frozen agents behind one function: an OpenAI-compatible URL, a local model, or the policy."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from skillforge import saved
from skillforge.errors import UserError
from skillforge.flags import Compute, Frozen
from skillforge.rollout import ChatPlayer, ModelPlayer, Player, Reply
from skillforge.tokens import Tokens

if TYPE_CHECKING:
    from skillforge.sampler import Sampler

Messages = list[dict[str, str]]
# (conversations, a seed for each, reply limit, temperature) -> for each, its reply or why there is none
# A conversation may end with the assistant's first words. A local model goes on from them. An API is not sent them.
Chat = Callable[[Sequence[Messages], Sequence[int], int, float], Sequence[Reply | Exception]]

KEY_VARIABLE = "OPENAI_API_KEY"
TIMEOUT_SECONDS, RETRIES = 300, 2


def api_chat(url: str, model: str | None, role: str, name_flag: str, concurrency: int = 8) -> Chat:
    """Makes one small call at once, so that a wrong URL, key or model name shows before any long work."""
    import openai

    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - reading it checks it
    except ValueError:
        raise UserError(f"the {role}'s URL is malformed: write it as in http://localhost:8000/v1") from None
    if "@" in parts.netloc or parts.query:
        raise UserError(
            f"the {role}'s URL would be logged with its credentials or query: put the key in {KEY_VARIABLE}"
        )
    key = os.environ.get(KEY_VARIABLE, "").strip()
    base = url.rstrip("/").removesuffix("/chat/completions")
    client = openai.OpenAI(base_url=base, api_key=key or "none", timeout=TIMEOUT_SECONDS, max_retries=RETRIES)

    def cause(error: Exception) -> str:
        return (str(error).replace(key, "[key]") if key else str(error))[:300]  # servers quote the key that they refuse

    def ask(messages: Any, seed: int, max_tokens: int, temperature: float, client: Any = client) -> Reply | Exception:
        messages = messages[:-1] if messages[-1]["role"] == "assistant" else messages
        try:
            settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed % 2**31}
            answer = client.chat.completions.create(model=model, messages=messages, **settings)
            choice, used = answer.choices[0], answer.usage
            usage = (used.prompt_tokens or 0, used.completion_tokens or 0) if used else (0, 0)
            return Reply(choice.message.content or "", finished=choice.finish_reason != "length", usage=usage)
        except openai.BadRequestError as error:  # this request's own fault, such as its length
            return ValueError(cause(error))
        except Exception as error:  # also a reply of the wrong shape, which the client does not check
            return ConnectionError(cause(error))

    remedy = f"check that the server is up, that the URL ends in /v1, {name_flag} and {KEY_VARIABLE}"
    impatient = client.with_options(timeout=60, max_retries=1)
    if model is None:
        try:
            served = [entry.id for entry in impatient.models.list()]
        except Exception as error:
            raise UserError(f"cannot reach the {role} at {url} ({cause(error)}): {remedy}") from None
        if len(served) != 1:
            raise UserError(f"{url} serves {len(served)} models ({', '.join(served[:5])}): name one with {name_flag}")
        model = served[0]
    if isinstance(answer := ask([{"role": "user", "content": "Say OK."}], 0, 16, 1.0, impatient), Exception):
        raise UserError(f"cannot reach the {role} at {url} ({answer}): {remedy}")

    def chat(
        conversations: Sequence[Messages], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Reply | Exception]:
        with ThreadPoolExecutor(concurrency) as pool:
            return list(
                pool.map(functools.partial(ask, max_tokens=max_tokens, temperature=temperature), conversations, seeds)
            )

    return chat


def sampler_chat(get_sampler: Callable[[], Sampler], tokens: Tokens) -> Chat:
    def chat(
        conversations: Sequence[Messages], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Reply | Exception]:
        prompts = []
        for first, *rest in conversations:
            ids = tokens.opening(first["content"])
            for message in rest:
                text = message["content"]
                ids = tokens.continued(ids, text) if message["role"] == "user" else ids + tokens.encode(text)
            prompts.append(ids)
        try:
            samples = get_sampler().sample(prompts, seeds, max_tokens, temperature, tokens.stop)
        except Exception as error:  # no weights, no memory, or too long a prompt
            return [error] * len(prompts)
        begun = [messages[-1]["content"] if messages[-1]["role"] == "assistant" else "" for messages in conversations]
        return [
            Reply(
                start + tokens.decode(x.ids), x.ids, x.logprobs, x.ids[-1] in tokens.stop, (len(ids), len(x.ids)), ids
            )
            for start, ids, x in zip(begun, prompts, samples, strict=True)
        ]

    return chat


def local_chat(model: str, compute: Compute, think: bool = False) -> Chat:
    """Checks the name now, and loads the weights when they are first needed."""

    @functools.cache
    def get_sampler() -> Sampler:
        from skillforge import models
        from skillforge.sampler import TransformersSampler

        device = models.pick_device(compute.device)
        return TransformersSampler(models.load_model(model, models.pick_dtype(compute.precision, device), device))

    return sampler_chat(get_sampler, Tokens(model, think))


def connect(role: str, source: str, api_model: str | None, compute: Compute, think: bool = False) -> Chat:
    """For the flags --ROLE and --ROLE-model."""
    if saved.is_url(source):
        return api_chat(source, api_model, role, f"--{role}-model", compute.concurrency)
    return local_chat(source, compute, think)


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
    opening = [{"role": "assistant", "content": begin}] if begin else []
    conversations = [[{"role": "user", "content": request}, *opening] for request in requests]
    replies = []
    for reply in chat(conversations, seeds, limit, temperature) if requests else []:
        if isinstance(reply, Exception):
            raise UserError(f"the {role} failed ({reply}): check it, and use --resume")
        replies.append(reply)
    return replies


def frozen_agent(flags: Frozen, role: str = "model") -> tuple[Player, Chat]:
    """--model, local or behind a URL: as a player, and to be asked other things."""
    if saved.is_url(flags.model):
        chat = api_chat(flags.model, flags.api_model, role, "--api-model", flags.concurrency)
        return ChatPlayer(chat, flags.temperature), chat
    tokens = Tokens(flags.model, flags.think)
    from skillforge.sampler import load_sampler

    sampler = load_sampler(flags)
    return ModelPlayer(sampler, tokens, flags.temperature), sampler_chat(lambda: sampler, Tokens(flags.model))
