"""Past episodes of a user's own agent, for `forge.py seed --from`. docs/evolve.md has the forms.

A conversation may be in OpenAI's chat or Responses format, or in Anthropic's. Each tool call becomes a turn of its own,
with its result. An unknown kind of message or part is refused, since dropping it would hide what happened.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from skillforge import files, saved
from skillforge.episodes import Episode, Task, Turn, UserError
from skillforge.skill_files import Record, tidy_keys

MAX_BYTES = 2**30
_OUTCOME_KEYS = ("success", "outcome", "score", "reward")
_ROW_KEYS = (*_OUTCOME_KEYS, "task", "type", "feedback", "error", "steps", "turns", "messages", "input", "output")
_STEP_KEYS = ("observation", "action", "result", "error", "is_error")
_MESSAGE_KEYS = ("role", "content", "tool_calls", "function_call", "tool_call_id", "error", "is_error")
_WORDS = {
    **dict.fromkeys(("true", "yes", "success", "win", "won", "pass", "passed"), 1.0),
    **dict.fromkeys(("false", "no", "failure", "fail", "failed", "loss", "lost"), 0.0),
}
_NO_ERROR = ("", "false", "no", "none", "null", "nan", "n/a", "0", "0.0", "{}")

# The values of `type`, in a message's parts and in Responses items
_TEXTS = ("text", "input_text", "output_text", "refusal")
_MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "file", "input_file", "document")
_MEDIA_KEYS = {"source", "data", "image_url", "input_audio", "file", "file_data"}  # where such a part has its bytes
_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "function_call", "custom_tool_call")
_RESULTS = ("tool_result", "_call_output")  # endings, as in web_search_tool_result and function_call_output
_HOSTED_CALLS = ("mcp_call", "web_search_call", "file_search_call", "code_interpreter_call")  # they hold their result
_SKIPPED = ("thinking", "redacted_thinking", "reasoning", "mcp_list_tools")  # neither an action nor a result


def _text(value: Any) -> str:
    """Of a list of parts, their texts. Any other data as JSON."""
    if isinstance(value, list):
        return "\n".join(map(_text, value)).strip()
    if not isinstance(value, dict):
        return "" if value is None else str(value)
    if value.get("type") in _MEDIA and not _MEDIA_KEYS.isdisjoint(value):
        return f"[{value['type']}]"
    for key in ("text", "refusal"):
        if key in value and (value.get("type") in _TEXTS or len(value) == 1):
            return _text(value[key])
    return json.dumps(value, ensure_ascii=False)


def _objects(value: Any, key: str) -> list[Record]:
    entries = value or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"`{key}` must be a list of objects")
    return entries


def _error(value: Any) -> str:
    """Nothing for `"error": false` and its like."""
    text = _text(value).strip()
    return "" if text.lower() in _NO_ERROR else text


def _result(text: str, entry: Record) -> str:
    """It starts with "Error: " if its entry in the log marks it as one."""
    error = _error(entry.get("error"))
    if not (error or _error(entry.get("is_error")) or entry.get("status") in ("error", "failed")):
        return text
    cause = "" if error.lower() == "true" or error in text else error
    return "Error: " + f"{cause} {text}".strip().removeprefix("Error: ")


# --- A conversation ---


Speaker = Literal["user", "assistant"]


@dataclass
class Event:
    kind: Speaker | Literal["call", "result"]
    text: str
    call_id: str = ""  # a call and its result share it


def _call(call: Any, call_id: Any) -> Event:
    """As name(arguments), whichever API made it."""
    if not (isinstance(call, dict) and call.get("name")):
        return Event("call", _text(call), _text(call_id))
    arguments = next((call[key] for key in ("arguments", "input", "args") if key in call), None)
    return Event("call", f"{call['name']}({_text(arguments)})", _text(call_id))


def _part_events(part: Record, speaker: Speaker) -> Iterator[Event]:
    kind = _text(part.get("type") or ("text" if "text" in part else ", ".join(part)))
    call_id = _text(part.get("call_id") or part.get("tool_use_id") or part.get("id"))
    if kind in (*_TEXTS, *_MEDIA):
        yield Event(speaker, _text(part | {"type": kind}))
    elif kind in _CALLS:
        yield _call(part, call_id)
    elif kind.endswith(_RESULTS):
        yield Event("result", _result(_text(part.get("content", part.get("output"))), part), call_id)
    elif kind in _HOSTED_CALLS:
        arguments = [part.get(key) for key in ("action", "queries", "code")]
        yield _call({"name": kind, "arguments": arguments} | part, call_id)
        outputs = [part.get(key) for key in ("output", "outputs", "results")]
        yield Event("result", _result(_text(outputs), part), call_id)
    elif kind not in _SKIPPED:
        raise ValueError(f"cannot read a part of the kind {kind[:40]!r}: make it text or a tool call, or remove it")


def _content_events(content: Any, speaker: Speaker) -> list[Event]:
    """Texts that follow one another become one."""
    events: list[Event] = []
    for part in content if isinstance(content, list) else [content]:
        is_part = isinstance(part, dict) and (isinstance(content, list) or "type" in part)
        for event in _part_events(part, speaker) if is_part else [Event(speaker, _text(part))]:
            if events and event.kind == events[-1].kind == speaker:
                events[-1].text += f"\n{event.text}"
            else:
                events.append(event)
    return events


def _message_events(message: Record) -> Iterator[Event]:
    role = _text(message.get("role")).strip().lower()
    if role in ("tool", "function"):
        yield Event("result", _result(_text(message.get("content")), message), _text(message.get("tool_call_id")))
    elif role in ("user", "assistant"):
        if not {"content", "tool_calls", "function_call", "refusal"} & set(message):
            raise ValueError(f"a message has {list(message)}: put its text under `content`")
        content = message.get("content") or message.get("refusal")
        yield from _content_events(content, "user" if role == "user" else "assistant")
        langchain = message.get("additional_kwargs")  # where it keeps the calls as the API gave them
        if isinstance(langchain, dict) and not message.get("tool_calls"):
            message = message | langchain
        for call in _objects(message.get("tool_calls"), "tool_calls"):
            yield _call(call.get("function") or call.get("custom") or call, call.get("id"))
        if message.get("function_call"):
            yield _call(message["function_call"], None)
    elif role not in ("system", "developer"):
        raise ValueError(f"a message has the role {role[:40]!r}: use user, assistant, tool or system")


def _events(messages: list[Record]) -> Iterator[Event]:
    for entry in messages:
        message = tidy_keys(entry, _MESSAGE_KEYS)
        is_item = "role" not in message and message.get("type") not in (None, "message")
        yield from _part_events(message, "assistant") if is_item else _message_events(message)


def read_conversation(messages: list[Record]) -> tuple[str, list[Turn]]:
    """The task is the first thing that the user says. Whatever follows an action is its result."""
    opening: list[str] = []
    is_opening = True  # until the agent acts after the user has spoken
    turns: list[Turn] = []
    unanswered: list[tuple[str, Turn]] = []  # calls, with their ids
    just_said = False  # the last turn is only words, which a call may go with
    for event in _events(messages):
        if event.kind in ("assistant", "call"):
            is_opening = is_opening and not opening
            if not (event.kind == "call" and just_said):
                turns.append(Turn(turns[-1].result if turns else "", event.text if event.kind != "call" else "", None))
            turns[-1].action = event.text or None
            if event.kind == "call":
                unanswered.append((event.call_id, turns[-1]))
        elif not turns or (event.kind == "user" and is_opening):
            opening.append(event.text)
        else:
            turn = _take_call(unanswered, event.call_id) if event.kind == "result" and unanswered else turns[-1]
            turn.result = f"{turn.result}\n{event.text}".strip()
        just_said = event.kind == "assistant"
    return _text(opening), turns


def _take_call(unanswered: list[tuple[str, Turn]], call_id: str) -> Turn:
    """The call with this id, else the oldest: some logs have no ids."""
    ids = [own_id for own_id, _ in unanswered]
    return unanswered.pop(ids.index(call_id) if call_id in ids else 0)[1]


# --- An episode, and a file of them ---


def _from_steps(entries: list[Record]) -> list[Turn]:
    """Without a `result`, a step's result is the next step's observation."""
    steps = [tidy_keys(entry, _STEP_KEYS) for entry in entries]
    turns = []
    for step, following in zip(steps, [*steps[1:], {}], strict=False):
        if "action" not in step:
            raise ValueError("a step has no `action`: add one")
        action = _text(step["action"])
        result = _text(step.get("result")) or _text(following.get("observation"))
        turns.append(Turn(_text(step.get("observation")), action, action or None, _result(result, step)))
    return turns


def _conversation(row: Record) -> list[Record]:
    """`messages`, or the `input` and `output` of a call to the Responses API."""
    if row.get("messages"):
        return _objects(row["messages"], "messages")
    messages = []
    for key, role in (("input", "user"), ("output", "assistant")):
        is_text = isinstance(row.get(key), str)
        messages += [{"role": role, "content": row[key]}] if is_text else _objects(row.get(key), key)
    return messages


def _outcome(row: Record, key: str) -> float:
    written = str(row[key]).strip().lower()
    with suppress(ValueError):
        outcome = float(_WORDS.get(written, written))
        if 0 <= outcome <= 1:
            return outcome
    raise ValueError(f"`{key}` is {written[:40]!r}: write true, false, or a score from 0 to 1")


def _episode(entry: Record, number: int) -> Episode | None:
    """None if it does not say how it ended."""
    row = tidy_keys(entry, _ROW_KEYS)
    task = row["task"] if isinstance(row.get("task"), dict) else {"goal": row.get("task")}  # ours is an object
    key = "steps" if row.get("steps") else "turns"
    if row.get(key) and not row.get("messages"):
        said, turns = "", _from_steps(_objects(row[key], key))
    else:
        said, turns = read_conversation(_conversation(row))
    goal = _text(task.get("goal")) or said
    if turns and said not in ("", goal):
        turns[0].observation = said

    error = _error(row.get("error")) or None
    if not goal or not (turns or error):
        raise ValueError("it needs a `task` and its `steps`, or `messages` of a user and an assistant")
    outcomes = [_outcome(row, key) for key in _OUTCOME_KEYS if row.get(key) not in (None, "")]
    if not (outcomes or error):
        return None
    task_type = _text(row.get("type") or task.get("type")).strip() or None
    episode = Episode(Task(str(number), goal, task_type), turns=turns, feedback=_text(row.get("feedback")), error=error)
    if outcomes:
        episode.success = outcomes[0] == 1
        episode.score = outcomes[-1]
        episode.graded = 0 < episode.score < 1
    return episode


def read_logs(path: Path) -> list[Episode]:
    if not path.is_file():
        raise UserError(f"--from {path} is no file: give one with an episode a line")
    command = saved.config_of(path.parent).get("command")
    if command == "Evaluate" or (command == "Evolve" and path.name != "samples.jsonl"):
        raise UserError(f"{path} holds held-out episodes, which must not teach: give episodes of training tasks")
    episodes = []
    unrated = []  # the numbers of their lines
    for number, line in enumerate(files.read_text(path, MAX_BYTES).split("\n"), 1):
        text = line.strip().removeprefix("\ufeff")  # files that were joined have a byte-order mark each
        if not text:
            continue
        if not text.startswith("{"):
            raise UserError(f"{path}, line {number}: not a JSON object; write one {{...}} on each line, and no list")
        row = files.parse_json(text, path, number)
        try:
            episode = _episode(row, number)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {number}: {error}") from None
        if episode:
            episodes.append(episode)
        else:
            unrated.append(number)
    if unrated:
        lack = f"{len(unrated)} of {len(unrated) + len(episodes)} rows have no outcome, the first at line {unrated[0]}"
        if not episodes:
            raise UserError(f"{path}: {lack}: add `success` (true or false), or a `score` from 0 to 1")
        print(f"{lack}. They are skipped")
    errors = [episode for episode in episodes if episode.error]
    if len(errors) == len(episodes):
        raise UserError(f"{path} holds no episode with an outcome and without an `error`: write one on each line")
    if errors:
        first = f"line {errors[0].task.id} has {str(errors[0].error)[:80]!r}"
        print(f"{len(errors)} of {len(episodes)} episodes have an `error`, and are neither wins nor losses: {first}")
    return episodes
