"""Tool calls as actions, for a benchmark that declares `tools`.

The environment gets each call as one line of JSON, {"name": ..., "arguments": {...}}, and a reply that calls nothing as
its text. The calls of one reply are one turn, and are carried out in order.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from skillforge.episodes import Step
from skillforge.errors import UserError

_OPENING = re.compile(r'\{\s*"(?:name|arguments|parameters)"')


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


def as_text(name: str, arguments: Any) -> str:
    """An API gives the arguments as JSON text. If it is broken, the environment gets it as it is, to answer."""
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = arguments.strip()
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"


def _calls_in(text: str) -> Iterator[str]:
    """Templates wrap a call in different tags, or in none, but the JSON inside is much the same."""
    end = 0
    for opening in _OPENING.finditer(text):
        if opening.start() < end:
            continue
        try:
            call, end = json.JSONDecoder().raw_decode(text, opening.start())
        except (ValueError, RecursionError):
            continue
        if "name" in call and ("arguments" in call or "parameters" in call):
            arguments = call.get("arguments", call.get("parameters"))
            yield json.dumps({"name": call["name"], "arguments": arguments}, ensure_ascii=False)


class Calls(str):
    """An action that holds calls, one a line."""


def read_action(answer: str, finished: bool) -> str | None:
    calls = list(_calls_in(answer))
    if calls:
        return Calls("\n".join(calls))
    return answer if answer and finished and "<tool_call>" not in answer else None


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
    return Results("\n".join(each), last.actions, last.done, last.success, last.score, feedback, each)
