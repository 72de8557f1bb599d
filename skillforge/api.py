"""A model behind an OpenAI-compatible URL, as a chat: which key it gets, how it is asked, and how its answer is read.

A call that fails gives an exception in place of its reply, so a server's fault is never scored against the agent.
"""

import json
import os
import queue
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol
from urllib.parse import urlsplit

from tqdm import tqdm

from skillforge import saved
from skillforge.config import ModelFlags
from skillforge.episodes import Messages, Reply, UserError
from skillforge.masking import hide_secrets, without_secrets
from skillforge.tools import calls_of, read_arguments

RETRIES = 2
PATIENCE_SECONDS = 300.0  # how long a server may give no reply, because it hangs or limits our rate
PROBE_SECONDS = 120.0
NOTICE_SECONDS = 30.0  # of silence, until the user is told
PAUSE_SECONDS = 5.0  # after a rate limit that does not say how long to wait
SHORTEST_CUT = 1000  # tokens. No server's context is shorter than this

Request = dict[str, Any]


@dataclass(frozen=True)
class Role:
    """Whom we ask, and with which settings. Its name is also its flag."""

    name: str  # model, executor, teacher, curator or judge
    source: str  # a URL, or a local model
    api_model: str | None
    max_tokens: int
    temperature: float
    key_variable: str | None = None  # its own, which comes before --api-key-variable
    options: str | None = None  # its own, which take the place of --api-options
    tools: list[Any] | None = None

    def flag(self, suffix: str) -> str:
        is_shared = self.name in ("model", "executor") or (suffix == "options" and self.name != "teacher")
        return f"--api-{suffix}" if is_shared else f"--{self.name}-{suffix}"


class Keeper(Protocol):
    """Keeps replies as they arrive, so that a resumed run does not pay for them again."""

    def reply_to(self, request: Request) -> Reply | None: ...

    def keep_reply(self, request: Request, reply: Reply) -> None: ...


class Meter(Protocol):
    """Is told of each call before it is made, and may forbid it with a UserError."""

    def count_calls(self, calls: int) -> None: ...

    def count_tokens(self, replies: Sequence[Reply | Exception]) -> None: ...


class ServerError(ConnectionError):
    """A call that gave no reply. `status` is HTTP's, also where the server hid it inside a 200."""

    def __init__(self, cause: str, status: int = 502, pause: float = 0.0) -> None:
        super().__init__(cause)
        self.status = status
        self.pause = pause  # the seconds that the server asks us to wait


class Refused(ServerError, ValueError):
    """Perhaps the fault of this one request, such as its length."""


# --- Which server gets which key ---


def _origin(url: str) -> tuple[str, str, int]:
    try:
        parts = urlsplit(url)
        return parts.scheme, parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        raise UserError("a server's URL is malformed: write it as in http://localhost:8000/v1") from None


def _is_openai(url: str) -> bool:
    """OpenAI's own host, or the one that OPENAI_BASE_URL puts in its place."""
    scheme, host, port = _origin(url)
    if (scheme, port) == ("https", 443) and re.fullmatch(r"([a-z]+\.)?api\.openai\.com", host):
        return True
    return _origin(url) == _origin(os.environ.get("OPENAI_BASE_URL", "").strip())


def _gets_shared_secrets(url: str, flags: Mapping[str, Any]) -> bool:
    """Those of --api-key-variable and --api-options are for one server.

    It is the agent's or, if that is local, the only one without a key of its own. `flags` are all of the script's.
    """
    agent = flags.get("executor") or flags["model"]
    others = [flags.get(role) for role in ("teacher", "curator", "judge") if not flags.get(f"{role}_key_variable")]
    claimants = [agent] if saved.is_url(agent) else [url, *others]
    return {_origin(source) for source in claimants if source and saved.is_url(source)} == {_origin(url)}


def key_for(url: str, own_variable: str | None, flags: Mapping[str, Any]) -> str:
    variable = own_variable or (flags["api_key_variable"] if _gets_shared_secrets(url, flags) else None)
    if not variable:
        return os.environ.get("OPENAI_API_KEY", "").strip() if _is_openai(url) else ""
    if not os.environ.get(variable, "").strip():  # it is not quoted, since it may be the key itself
        raise UserError("the variable that was named for a key is not set: give its name, not the key, and set it")
    return os.environ[variable].strip()


def open_client(url: str, key: str, **options: Any) -> Any:
    """The openai client adds headers from the environment. They are meant for OpenAI, so no other server gets them."""
    import openai

    headers: dict[str, Any] = {}
    if not _is_openai(url):
        custom = re.findall(r"(?m)^\s*([^:\n]+?)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        headers = dict.fromkeys([*custom, "OpenAI-Organization", "OpenAI-Project"], openai.Omit())
        headers["Authorization"] = f"Bearer {key or 'none'}"
    if "@" in urlsplit(url).netloc or urlsplit(url).query:
        raise UserError("a server's URL may hold no credentials or query: give its key by --api-key-variable")
    base = url.rstrip("/").removesuffix("/chat/completions")
    return openai.OpenAI(base_url=base, api_key=key or "none", default_headers=headers, **options)


# --- Reading an answer, and sending it back ---

# Values of finish_reason, as various servers spell them. Any other, such as abort or content_filter, is a fault.
_ENDED = {"", "stop", "tool_calls", "function_call", "eos", "eos_token", "stop_sequence", "end_turn", "tool_use"}
_ENDED |= {"end", "complete", "completed", "finished", "normal", "unknown"}
_CUT_OFF = {"length", "max_tokens", "max_output_tokens", "model_length", "repetition"}
_REASONING_PARTS = ("thinking", "redacted_thinking", "reasoning")
_STANDARD_FIELDS = {"role", "content", "tool_calls", "tool_call_id"}


def _error_inside(error: Any) -> ServerError:
    """Gateways such as OpenRouter answer 200 at once, and put a later error in the body."""
    code = str(error.get("code") or error.get("status")) if isinstance(error, dict) else ""
    status = int(code) if re.fullmatch(r"[45]\d\d", code) else 502
    if status >= 500 and re.search(r"(?i)rate.?limit|too many requests", str(error)):
        status = 429
    return ServerError(f"its answer holds no reply: {error}", status, PAUSE_SECONDS if status == 429 else 0)


def _text_of(content: Any) -> str:
    """Content is a text or a list of parts, among which reasoning is no text."""
    if not isinstance(content, dict):
        return content if isinstance(content, str) else "".join(map(_text_of, content or []))
    kind = content.get("type", "text")
    if kind in _REASONING_PARTS:
        return ""
    if kind not in ("text", "output_text", "refusal"):
        raise ServerError(f"its reply has a part of the type {kind!r}, which we cannot read", 415)
    return content["refusal" if kind == "refusal" else "text"]


def read_answer(answer: Any, has_tools: bool) -> Reply:
    """The client checks nothing of an answer's shape, so a wrong one raises here."""
    if not isinstance(answer, dict) or not answer.get("choices"):
        raise _error_inside(answer.get("error", answer) if isinstance(answer, dict) else answer)
    choice = answer["choices"][0]
    if answer.get("error") or choice.get("error"):
        raise _error_inside(answer.get("error") or choice["error"])
    reason = str(choice.get("finish_reason") or "").lower()
    if reason not in _ENDED | _CUT_OFF:
        raise ServerError(f"its reply ended with the finish_reason {reason!r}")

    message = choice["message"] | {"role": "assistant"}
    older_form = message.pop("function_call", None)
    if older_form and not message.get("tool_calls"):
        message["tool_calls"] = [{"function": older_form}]
    for number, call in enumerate(message.get("tool_calls") or []):
        if "function" not in call:
            raise ServerError(f"its reply has a tool call of the type {call.get('type')!r}, which we cannot read", 415)
        call |= {"id": call.get("id") or f"call{number:05}", "type": "function"}
    text = _text_of(message.get("content") or message.get("refusal"))
    calls = calls_of(message)
    if calls and "<tool_call>" not in text:  # for the log and for a curator. An agent's action comes from the message
        text += "".join(f"<tool_call>{call}</tool_call>" for call in calls.split("\n"))
    if calls and not has_tools:  # then nobody will answer them, so they cannot go back
        message = {"role": "assistant", "content": text}
    if reason == "tool_calls" and not text:
        raise ServerError("its reply announces a call of a tool, and holds none")

    used = answer.get("usage") or {}
    prompt, completion, total = (int(used.get(f"{name}_tokens") or 0) for name in ("prompt", "completion", "total"))
    usage = (prompt, max(completion, total - prompt))  # some count the reasoning only in the total
    return Reply(text, finished=reason not in _CUT_OFF, usage=usage, message=message)


def _sendable(message: dict[str, Any]) -> dict[str, Any]:
    """A message as it came, but for what servers write and then refuse: empty fields, and broken arguments."""
    message = {name: value for name, value in message.items() if value not in (None, []) or name == "content"}
    content = message.get("content")
    if not (content.strip() if isinstance(content, str) else content):
        message["content"] = None if "tool_calls" in message else "(empty)"
    if "tool_calls" in message:
        message["tool_calls"] = [
            call if _has_valid_arguments(call) else call | {"function": call["function"] | {"arguments": "{}"}}
            for call in message["tool_calls"]
        ]
    return message


def _has_valid_arguments(call: dict[str, Any]) -> bool:
    arguments = call["function"].get("arguments")
    return bool(str(arguments or "").strip()) and isinstance(read_arguments(arguments), dict)


# --- Asking ---


def _read_options(options: str | None, flag: str) -> Request:
    try:
        fields = json.loads(options or "{}")
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise UserError(f"""{flag} is no JSON object: write it as in '{{"seed": null}}'""")
    if "messages" in fields or fields.get("stream"):
        raise UserError(f"{flag} cannot set messages or stream: drop that field")
    return fields


def _asked_pause(headers: Mapping[str, str]) -> float:
    """Retry-After holds seconds or a date."""
    import urllib3

    wanted = headers.get("retry-after", "")
    try:
        return float(wanted) if re.fullmatch(r"\d+\.\d+", wanted) else urllib3.Retry().parse_retry_after(wanted)
    except urllib3.exceptions.InvalidHeader:
        return PAUSE_SECONDS


class Api:
    """Making one probes the server, so that a wrong URL, key, field or model name shows before any long work."""

    def __init__(self, role: Role, flags: ModelFlags, keeper: Keeper | None = None, meter: Meter | None = None) -> None:
        import openai

        self.role = role
        self.concurrency = flags.concurrency
        self.keeper = keeper
        self.meter = meter
        self.key = key_for(role.source, role.key_variable, vars(flags))
        self.fields = _read_options(role.options or flags.api_options, role.flag("options"))
        if not role.options and not _gets_shared_secrets(role.source, vars(flags)):
            shown = without_secrets(self.fields, in_request=True)
            self.fields = {name: value for name, value in self.fields.items() if shown[name] == value}
        http_client = openai.DefaultHttpxClient(event_hooks={"request": [self._count]})
        self.client = open_client(
            role.source, self.key, timeout=PATIENCE_SECONDS, max_retries=RETRIES, http_client=http_client
        )
        self.unwanted: set[str] = set()  # fields of its own messages that it does not take back
        self.longest_read = 0  # the characters of the longest prompt that it is known to read whole
        self.measuring = threading.Lock()
        self.last_trouble = ""
        self.model = role.api_model or self._only_model()
        greeting = self.probe()
        if isinstance(greeting, Exception):
            raise self._cannot_reach(greeting)
        self.greeting_tokens = greeting.usage[0]

    def __call__(
        self,
        conversations: Sequence[Messages],
        seeds: Sequence[int],
        max_tokens: int,
        temperature: float,
        tools: list[Any] | None = None,
    ) -> list[Reply | Exception]:
        pairs = zip(conversations, seeds, strict=True)
        requests = [self._request(messages, seed, max_tokens, temperature, tools) for messages, seed in pairs]
        return self._side_by_side(self._ask, requests, PATIENCE_SECONDS)

    def probe(self) -> Reply | Exception:
        """One short prompt, with all the settings that this role will send."""
        role = self.role
        greeting = [{"role": "user", "content": "Say OK."}]
        request = self._request(greeting, 0, role.max_tokens, role.temperature, role.tools)
        return self._side_by_side(self._post, [request], PROBE_SECONDS)[0]

    def _only_model(self) -> str:
        try:
            served = [entry.id for entry in self.client.with_options(timeout=30, max_retries=1).models.list()]
        except Exception as error:  # whatever answers at a wrong URL, in whatever shape
            raise self._cannot_reach(self._as_server_error(error, {})) from None
        if len(served) != 1:
            listed = f"{len(served)} models ({', '.join(served[:5])})"
            raise UserError(f"{self.role.source} serves {listed}: name one with {self.role.flag('model')}")
        return served[0]

    def _cannot_reach(self, error: Exception) -> UserError:
        who = f"the {self.role.name} at {self.role.source}"
        if isinstance(error, ServerError) and error.status in (400, 401, 403, 422):
            return UserError(f"{who} refuses our request: {error}")
        remedy = f"check that the server is up, that the URL ends in /v1, and {self.role.flag('model')}"
        return UserError(f"cannot reach {who} ({error}): {remedy}")

    def _request(self, messages: Messages, seed: int, max_tokens: int, temperature: float, tools: Any) -> Request:
        if messages[-1]["role"] == "assistant":  # first words, which only a local model can go on from
            messages = messages[:-1]
        request: Request = {"model": self.model, "messages": [_sendable(message) for message in messages]}
        request |= {"max_tokens": max_tokens, "temperature": temperature, "tools": tools or None, "seed": seed % 2**31}
        return {name: value for name, value in (request | self.fields).items() if value is not None}

    def _side_by_side(self, ask: Callable[..., Reply], requests: list[Request], patience: float) -> list[Any]:
        """In daemon threads. A ThreadPoolExecutor would wait for a call that hangs, even after Ctrl-C."""
        workers = min(self.concurrency, len(requests))
        waiting = deque([*enumerate(requests), *[None] * workers])  # a None ends a thread
        answers: queue.SimpleQueue[tuple[int, Any]] = queue.SimpleQueue()
        stop = threading.Event()

        def work() -> None:
            for number, request in iter(waiting.popleft, None):
                try:
                    answers.put((number, None if stop.is_set() else ask(request, stop)))
                except ServerError as error:
                    answers.put((number, error))
                except Exception as error:  # it ends the run, once the calls that are under way have been kept
                    stop.set()
                    answers.put((number, error))

        self.last_trouble = ""
        try:
            for _ in range(workers):
                threading.Thread(target=work, daemon=True).start()
            replies = self._collect(answers, len(requests), patience)
        finally:
            stop.set()
        for reply in replies:
            if isinstance(reply, Exception) and not isinstance(reply, ServerError):
                raise reply
        return replies

    def _collect(self, answers: queue.SimpleQueue[tuple[int, Any]], count: int, patience: float) -> list[Any]:
        """Tells the user of a silence, and gives up all that is missing when it has lasted too long."""
        replies: dict[int, Any] = {}
        last_reply = time.monotonic()
        notice = NOTICE_SECONDS
        while len(replies) < count:
            try:
                number, reply = answers.get(timeout=max(last_reply + min(notice, patience) - time.monotonic(), 0))
            except queue.Empty:
                silence = f"no reply in {min(notice, patience):.0f} s{self.last_trouble}"
                if notice >= patience:
                    return [replies.get(number, ServerError(silence, 504)) for number in range(count)]
                tqdm.write(f"waiting up to {patience:.0f} s for the {self.role.name}: {silence}", file=sys.stderr)
                notice *= 2
                continue
            replies[number] = reply
            if isinstance(reply, Reply):
                last_reply = time.monotonic()
        return [replies[number] for number in range(count)]

    def _ask(self, request: Request, stop: threading.Event) -> Reply:
        reply = self.keeper.reply_to(request) if self.keeper else None
        if reply is None:
            reply = self._post_history(request, stop)
            self._require_whole_prompt(request, reply, stop)
            if self.keeper:
                self.keeper.keep_reply(request, reply)
        return reply

    def _post_history(self, request: Request, stop: threading.Event, unwanted: Sequence[str] = ()) -> Reply:
        """Most servers want their reasoning back, but some refuse it. Those name the field, and then go without it."""
        left_out = self.unwanted.union(unwanted)
        messages = [{name: old[name] for name in old if name not in left_out} for old in request["messages"]]
        try:
            reply = self._post(request | {"messages": messages}, stop)
        except Refused as error:
            extras = {name for message in messages for name in message} - _STANDARD_FIELDS
            named = [name for name in extras if name in str(error)]
            if not named:
                raise
            return self._post_history(request, stop, [*unwanted, *named])
        self.unwanted.update(unwanted)
        return reply

    def _require_whole_prompt(self, request: Request, reply: Reply, stop: threading.Event) -> None:
        """Ollama cuts a long prompt and does not say so. Then a few more words at its start add no tokens.

        The test costs a call, so it is made only for a prompt that is clearly longer than any that passed it.
        """
        counted = reply.usage[0]
        if counted < SHORTEST_CUT or counted == self.greeting_tokens:  # some servers always give the same number
            return
        messages = [{name: old[name] for name in old if name not in self.unwanted} for old in request["messages"]]
        length = len(str(messages))
        first = next(message for message in messages if message["role"] == "user")
        first["content"] = "ok " * 32 + first["content"]
        with self.measuring, suppress(ServerError):  # a server that refuses the longer prompt does not cut
            if length <= 1.05 * self.longest_read:
                return
            if 0 < self._post(request | {"messages": messages}, stop).usage[0] <= counted:
                raise UserError(
                    f"the {self.role.name} at {self.role.source} cuts a prompt to {counted} tokens: raise the server's"
                    " context length (for Ollama, OLLAMA_CONTEXT_LENGTH or num_ctx), or lower --max-prompt-tokens"
                )
            self.longest_read = length

    def _post(self, request: Request, stop: threading.Event) -> Reply:
        """The client retries a broken connection and a 5xx. It cannot see into a 200, nor outlast a rate limit."""
        import openai

        broken_answers = 0
        while True:
            try:
                answer = self.client.post("/chat/completions", body=request, cast_to=object)
                reply = read_answer(answer, "tools" in request)
                break
            except UserError:  # the meter's
                raise
            except (openai.APIError, ServerError, LookupError, TypeError, AttributeError, ValueError) as cause:
                error = self._as_server_error(cause, request)
                if error.status == 429:
                    again = error.pause < PATIENCE_SECONDS and "insufficient_quota" not in str(error)
                else:
                    broken_answers += 1
                    was_retried = isinstance(cause, openai.APIError)
                    again = not was_retried and error.status >= 500 and broken_answers <= RETRIES
            self.last_trouble = f", after: {error}"
            if not again or stop.wait(max(error.pause, 0.1, broken_answers / 2)):
                raise error
        if self.meter:
            self.meter.count_tokens([reply])
        return reply

    def _count(self, http_request: Any) -> None:
        """The client calls this before each attempt, so its retries count too."""
        if self.meter and http_request.method == "POST":
            self.meter.count_calls(1)

    def _as_server_error(self, error: Exception, request: Request) -> ServerError:
        """With a remedy if we know one, and without the key, which servers quote when they refuse it."""
        import openai

        status, pause, cause = 502, 0.0, str(error)
        if isinstance(error, ServerError):
            status, pause = error.status, error.pause
        elif isinstance(error, openai.APIStatusError):
            status, pause = error.status_code, _asked_pause(error.response.headers)
            cause = f"HTTP {status}: {error.body}"  # the client's own message leaves most of it out
        elif not isinstance(error, openai.APIError):
            cause = f"its answer has a shape that we cannot read ({type(error).__name__}: {error})"

        remedy = ""
        settings = set(request) - {"model", "messages", "tools"}
        changes: Request = {name: None for name in sorted(settings) if re.search(rf"(?i)\b{re.escape(name)}\b", cause)}
        if "max_tokens" in changes and "max_completion_tokens" in cause:
            changes["max_completion_tokens"] = 4096
        if status in (401, 403):
            remedy = f"; name the variable that holds this server's key with {self.role.flag('key-variable')}"
        elif status in (400, 422) and changes:
            beside = ", beside the options that it has" if self.fields else ""
            remedy = f"; if it rejects that field, try {self.role.flag('options')} '{json.dumps(changes)}'{beside}"
        cause = cause.replace(self.key, "[key]") if self.key else cause
        kind = Refused if status in (400, 413, 415, 422) else ServerError
        return kind(hide_secrets(cause, is_code=True)[:400] + remedy, status, pause)
