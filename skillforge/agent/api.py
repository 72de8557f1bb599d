"""A model behind an OpenAI-compatible URL, as a chat."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from skillforge.errors import UserError
from skillforge.replies import Chat, Messages, Reply

KEY_VARIABLE = "OPENAI_API_KEY"
TIMEOUT_SECONDS = 300
RETRIES = 2


def _key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip()


def _cause(error: Exception, key: str) -> str:
    """Servers quote the key that they refuse, and it must not reach a log."""
    text = str(error).replace(key, "[key]") if key else str(error)
    return text[:300]


def _check_url(url: str, role: str) -> None:
    try:
        parts = urlsplit(url)
        parts.port  # noqa: B018 - reading it checks it
    except ValueError:
        raise UserError(f"the {role}'s URL is malformed: write it as in http://localhost:8000/v1") from None
    if "@" in parts.netloc or parts.query:
        raise UserError(
            f"the {role}'s URL would be logged with its credentials or query: put the key in {KEY_VARIABLE}"
        )


def api_chat(url: str, model: str | None, role: str, name_flag: str, concurrency: int = 8) -> Chat:
    """Makes one small call at once, so that a wrong URL, key or model name shows before any long work."""
    import openai

    _check_url(url, role)
    key = _key()
    base = url.rstrip("/").removesuffix("/chat/completions")
    client = openai.OpenAI(base_url=base, api_key=key or "none", timeout=TIMEOUT_SECONDS, max_retries=RETRIES)

    def ask(messages: Any, seed: int, max_tokens: int, temperature: float, client: Any = client) -> Reply | Exception:
        if messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        settings = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed % 2**31}
        try:
            answer = client.chat.completions.create(model=model, messages=messages, **settings)
            choice = answer.choices[0]
            used = answer.usage
            usage = (used.prompt_tokens or 0, used.completion_tokens or 0) if used else (0, 0)
            return Reply(choice.message.content or "", finished=choice.finish_reason != "length", usage=usage)
        except openai.BadRequestError as error:  # this request's own fault, such as its length
            return ValueError(_cause(error, key))
        except Exception as error:  # also a reply of the wrong shape, which the client does not check
            return ConnectionError(_cause(error, key))

    remedy = f"check that the server is up, that the URL ends in /v1, {name_flag} and {KEY_VARIABLE}"
    impatient = client.with_options(timeout=60, max_retries=1)
    if model is None:
        try:
            served = [entry.id for entry in impatient.models.list()]
        except Exception as error:
            raise UserError(f"cannot reach the {role} at {url} ({_cause(error, key)}): {remedy}") from None
        if len(served) != 1:
            raise UserError(f"{url} serves {len(served)} models ({', '.join(served[:5])}): name one with {name_flag}")
        model = served[0]
    greeting = ask([{"role": "user", "content": "Say OK."}], 0, 16, 1.0, impatient)
    if isinstance(greeting, Exception):
        raise UserError(f"cannot reach the {role} at {url} ({greeting}): {remedy}")

    def chat(
        conversations: Sequence[Messages], seeds: Sequence[int], max_tokens: int, temperature: float
    ) -> list[Reply | Exception]:
        ask_one = partial(ask, max_tokens=max_tokens, temperature=temperature)
        with ThreadPoolExecutor(concurrency) as pool:
            return list(pool.map(ask_one, conversations, seeds))

    return chat
