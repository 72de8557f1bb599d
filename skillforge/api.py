"""A model behind an OpenAI-compatible URL, as a chat."""

import json
import os
import re
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

from skillforge.episodes import Chat, Messages, Reply, UserError
from skillforge.tools import as_text

KEY_VARIABLE = "OPENAI_API_KEY"
TIMEOUT_SECONDS = 300
RETRIES = 2
RATE_LIMIT_SECONDS = 300  # how long a server may answer nothing but 429
_PAUSE_SECONDS = 5.0  # after a 429 that does not say how long to wait


class Refused(ValueError):
    """The server answered 400: perhaps the fault of this one request, such as its length."""


class Keeper(Protocol):
    """Keeps replies as they arrive, so that a resumed run does not pay for them again."""

    def reply_to(self, request: dict[str, Any]) -> Reply | None: ...

    def keep_reply(self, request: dict[str, Any], reply: Reply) -> None: ...


@dataclass
class Access:
    """How one role's requests differ from plain ones, and the flag that says so."""

    options: str | None = None
    key_variable: str = KEY_VARIABLE
    options_flag: str = "--api-options"

    def key(self) -> str:
        key = os.environ.get(self.key_variable, "").strip()
        if not key and self.key_variable != KEY_VARIABLE:  # it is not quoted, since it may be the key itself
            raise UserError("the variable that was named for a key is not set: give its name, not the key, and set it")
        return key

    def fields(self) -> dict[str, Any]:
        try:
            fields = json.loads(self.options or "{}")
        except (ValueError, RecursionError):
            fields = None
        if not isinstance(fields, dict):
            raise UserError(f"""{self.options_flag} is no JSON object: write it as in '{{"seed": null}}'""")
        if "messages" in fields or fields.get("stream"):
            raise UserError(f"{self.options_flag} cannot set messages or stream: drop that field")
        return fields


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


def _read(answer: dict[str, Any]) -> Reply:
    """The client checks nothing of an answer's shape: a wrong one raises here."""
    choice = answer["choices"][0]
    if choice.get("finish_reason") == "error" or choice.get("error"):
        raise ValueError(choice.get("error") or "it broke off")
    content = choice["message"].get("content") or ""
    if not isinstance(content, str):  # a list of parts, among which reasoning is no text
        parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
        content = "".join(part["text"] for part in parts if part.get("type", "text") in ("text", "output_text"))
    calls = choice["message"].get("tool_calls") or []
    for number, call in enumerate(calls):
        call["id"] = call.get("id") or f"call{number:05}"
        content += as_text(call["function"]["name"], call["function"].get("arguments") or {})
    used = answer.get("usage") or {}
    usage = (int(used.get("prompt_tokens") or 0), int(used.get("completion_tokens") or 0))
    return Reply(content, finished=choice.get("finish_reason") != "length", usage=usage, tool_calls=calls)


def _pause(headers: Any) -> float:
    """Retry-After holds seconds or a date."""
    import urllib3

    wanted = headers.get("retry-after", "")
    try:
        return float(wanted) if re.fullmatch(r"\d+\.\d+", wanted) else urllib3.Retry().parse_retry_after(wanted)
    except urllib3.exceptions.InvalidHeader:
        return _PAUSE_SECONDS


@dataclass
class _Batch:
    """What the calls of one batch share."""

    last_answer: float = field(default_factory=time.monotonic)
    abandoned: threading.Event = field(default_factory=threading.Event)


class _Api:
    def __init__(self, url: str, model: str | None, concurrency: int, access: Access, keeper: Keeper | None) -> None:
        import openai

        self.model = model
        self.concurrency = concurrency
        self.access = access
        self.keeper = keeper
        self.key = access.key()
        self.fields = access.fields()
        base = url.rstrip("/").removesuffix("/chat/completions")
        self.client = openai.OpenAI(
            base_url=base, api_key=self.key or "none", timeout=TIMEOUT_SECONDS, max_retries=RETRIES
        )

    def cause(self, error: Exception) -> str:
        """Servers quote the key that they refuse, and it must not reach a log."""
        text = str(error).replace(self.key, "[key]") if self.key else str(error)
        return text[:300]

    def refusal(self, error: Exception, request: dict[str, Any]) -> Refused:
        """If the server names one of the request's fields, show how to do without it."""
        named = [name for name in request if re.search(rf"\b{re.escape(name)}\b", str(error))]
        changes: dict[str, Any] = dict.fromkeys(set(named) - {"model", "messages", "tools"})
        if "max_tokens" in changes and "max_completion_tokens" in str(error):
            changes["max_completion_tokens"] = 4096
        remedy = f"; if it rejects that field, try {self.access.options_flag} '{json.dumps(self.fields | changes)}'"
        return Refused(self.cause(error) + (remedy if changes else ""))

    def post(self, request: dict[str, Any], batch: _Batch) -> Reply | Exception:
        """The client retries what fails on the way. Here we wait out rate limits, and retry an answer that is none."""
        import openai

        empty_answers = 0
        while True:
            try:
                reply = _read(self.client.post("/chat/completions", body=request, cast_to=object))
                batch.last_answer = time.monotonic()
                return reply
            except openai.RateLimitError as error:
                pause = max(_pause(error.response.headers), 0.1)
                too_long = time.monotonic() + pause > batch.last_answer + RATE_LIMIT_SECONDS
                if too_long or error.code == "insufficient_quota" or batch.abandoned.wait(pause):
                    return ConnectionError(self.cause(error))
            except (openai.BadRequestError, openai.UnprocessableEntityError) as error:
                return self.refusal(error, request)
            except openai.APIError as error:
                return ConnectionError(self.cause(error))
            except (LookupError, TypeError, AttributeError, ValueError) as error:
                empty_answers += 1
                if empty_answers > RETRIES or batch.abandoned.wait(empty_answers / 2):
                    return ConnectionError(f"its answer holds no reply: {type(error).__name__} {self.cause(error)}")

    def ask(self, messages: Messages, settings: dict[str, Any], batch: _Batch) -> Reply | Exception:
        if messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        request = {"model": self.model, "messages": messages} | settings | self.fields
        request = {name: value for name, value in request.items() if value is not None}
        kept = self.keeper.reply_to(request) if self.keeper else None
        reply = kept or self.post(request, batch)
        if self.keeper and not kept and isinstance(reply, Reply):
            self.keeper.keep_reply(request, reply)
        return reply

    def __call__(
        self,
        conversations: Sequence[Messages],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
        tools: list[Any] | None = None,
    ) -> list[Reply | Exception]:
        batch = _Batch()
        shared = {"max_tokens": max_tokens, "temperature": temperature, "tools": tools}
        settings = [shared | {"seed": seed % 2**31} for seed in seeds]
        with ThreadPoolExecutor(self.concurrency) as pool:
            try:
                return list(pool.map(self.ask, conversations, settings, [batch] * len(seeds)))
            finally:
                batch.abandoned.set()  # after Ctrl-C no call goes on waiting


def api_chat(
    url: str,
    model: str | None,
    role: str,
    name_flag: str,
    concurrency: int = 8,
    access: Access | None = None,
    keeper: Keeper | None = None,
) -> Chat:
    """Makes one small call at once, so that a wrong URL, key, field or model name shows before any long work."""
    _check_url(url, role)
    access = access or Access()
    api = _Api(url, model, concurrency, access, None)
    patient = api.client
    api.client = patient.with_options(timeout=60, max_retries=1)
    remedy = f"check that the server is up, that the URL ends in /v1, {name_flag} and {access.key_variable}"
    if model is None:
        try:
            served = [entry.id for entry in api.client.models.list()]
        except Exception as error:
            raise UserError(f"cannot reach the {role} at {url} ({api.cause(error)}): {remedy}") from None
        if len(served) != 1:
            raise UserError(f"{url} serves {len(served)} models ({', '.join(served[:5])}): name one with {name_flag}")
        api.model = served[0]
    (greeting,) = api([[{"role": "user", "content": "Say OK."}]], [0], 16, 1.0)
    if isinstance(greeting, Refused) and access.options_flag in str(greeting):
        raise UserError(f"the {role} at {url} refuses our request: {greeting}")
    if isinstance(greeting, Exception):
        raise UserError(f"cannot reach the {role} at {url} ({greeting}): {remedy}")
    api.client = patient
    api.keeper = keeper
    return api
