"""Tool calls as actions, for a benchmark that declares `tools`.

The environment gets each call as one line of JSON, {"name": ..., "arguments": {...}}, and a reply that calls nothing as
its text. The calls of one reply are one turn, and are carried out in order.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from skillforge.episodes import Messages, Step, UserError


class Calls(str):
    """An action that holds calls, one a line."""


@dataclass
class Results(Step):
    """The last step of several calls, with all their observations."""

    each: Sequence[str] = ()


def declarations(benchmark: Any) -> list[dict[str, Any]]:
    """As the API takes them. A benchmark may leave out the wrapping, and give only the function."""
    declared = []
    for tool in benchmark.tools if benchmark.calls_tools else ():
        function = tool.get("function", tool) if isinstance(tool, dict) else {}
        if not isinstance(function.get("name"), str):
            raise UserError(f"{benchmark.name} declares a tool without a name: give name, description and parameters")
        declared.append({"type": "function", "function": {key: function[key] for key in function if key != "type"}})
    return declared


# --- Reading calls: from an API's message, or from a model's text ---

_OBJECT = re.compile(r'\{\s*"')
_ARGUMENTS = ("arguments", "parameters", "input", "args")
_KINDS = ("function", "tool_use")
_TAGS = ("<tool_call>", "<function=", "[TOOL_CALLS]", "<|python_tag|>")


def read_arguments(arguments: Any) -> Any:
    """They often come as JSON text. If that is broken, the environment gets it as it is, to answer."""
    if not isinstance(arguments, str):
        return {} if arguments is None else arguments
    try:
        return json.loads(arguments.strip() or "{}")
    except (ValueError, RecursionError):
        return arguments.strip()


def _as_line(call: dict[str, Any]) -> str:
    arguments = read_arguments(next((call[key] for key in _ARGUMENTS if key in call), None))
    return json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False)


def calls_of(message: dict[str, Any]) -> Calls:
    """Those that a server has taken apart already. If there are any, what its text repeats of them does not count."""
    return Calls("\n".join(_as_line(call["function"]) for call in message.get("tool_calls") or []))


def _calls_in(text: str) -> Iterator[str]:
    """Templates wrap a call in different tags, or in none, but the JSON inside is much the same."""
    end = 0
    for opening in _OBJECT.finditer(text):
        if opening.start() < end:
            continue
        try:
            found, its_end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        call = found["function"] if isinstance(found.get("function"), dict) else found
        if "name" in call and ("arguments" in call or "parameters" in call or found.get("type") in _KINDS):
            end = its_end
            yield _as_line(call)


def read_action(answer: str, finished: bool) -> str | None:
    """The calls in a text, else the text itself. None if it was cut off, or tries a call that we cannot read."""
    calls = list(_calls_in(answer))
    if calls:
        return Calls("\n".join(calls))
    has_keys = re.search(r'"name"\s*:', answer) and re.search(r'"(arguments|parameters)"\s*:|"function"', answer)
    tries_a_call = has_keys or any(tag in answer for tag in _TAGS)
    return answer if answer and finished and not tries_a_call else None


# --- Carrying calls out, and telling the model what came of them ---


def step_all(benchmark: Any, envs: Sequence[Any], actions: Sequence[str]) -> list[Step | Exception]:
    """Every episode's first call, then every second one, and so on, while the episode lasts."""
    calls = [action.split("\n") if isinstance(action, Calls) else [action] for action in actions]
    steps: list[list[Any]] = [[] for _ in envs]
    going = list(range(len(envs)))
    while going:
        answers = benchmark.step_all([envs[at] for at in going], [calls[at][len(steps[at])] for at in going])
        for at, answer in zip(going, answers, strict=True):
            steps[at].append(answer)
        going = [at for at in going if len(steps[at]) < len(calls[at]) and not getattr(steps[at][-1], "done", True)]
    return [_as_one(own) for own in steps]


def _as_one(steps: list[Any]) -> Step | Exception:
    if len(steps) == 1 or not isinstance(steps[-1], Step):
        return steps[-1]
    each = [str(step.observation) for step in steps]
    feedback = " ".join(str(step.feedback) for step in steps if step.feedback)
    last = steps[-1]
    reward = sum(step.reward for step in steps)
    metrics = {name: value for step in steps for name, value in step.metrics.items()}
    return Results("\n".join(each), last.actions, last.done, last.success, last.score, feedback, reward, metrics, each)


def as_messages(reply: dict[str, Any], step: Step, text: str, is_local: bool) -> Messages:
    """An API wants an answer to each call of its `reply`, by the call's id, and takes no answer without one."""
    calls = reply.get("tool_calls")
    if not calls:
        return [{"role": "tool" if is_local else "user", "content": text}]
    results = step.each if isinstance(step, Results) and len(step.each) == len(calls) else [text] * len(calls)
    pairs = zip(calls, results, strict=True)
    return [{"role": "tool", "tool_call_id": call["id"], "content": result} for call, result in pairs]
