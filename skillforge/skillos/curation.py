"""The curator's three calls on a repository of Markdown skills (SkillOS, arXiv 2605.06614).

A skill's name, description and body are the store's title, condition and principle. Names never become paths here:
`agent_skills.write_folder` makes a slug of each when a repository is written to disk.
"""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

import yaml

from skillforge import agent_skills
from skillforge.episodes import after_thinking
from skillforge.skills import Library, Skill

INSERT = "new_skill_insert"
UPDATE = "skill_update"
DELETE = "skill_delete"
_CALL = re.compile(r"<tool_call>(.*?)(?:(</tool_call>)|(?=<tool_call>)|\Z)", re.DOTALL)  # its text, and its end if any
ARGUMENTS = {  # required, optional
    INSERT: ({"skill_name", "content"}, set[str]()),
    UPDATE: ({"skill_name"}, {"new_name", "new_content"}),
    DELETE: ({"skill_name"}, set[str]()),
}
INSTRUCTIONS = f"""You keep the skills that an agent reads before a task. After this attempt, edit them by calls:
{INSERT}(skill_name, content)
{UPDATE}(skill_name, new_name, new_content), where either change may be left out
{DELETE}(skill_name)
Write each as <tool_call>{{"name": ..., "arguments": {{...}}}}</tool_call>
Content is Markdown that opens with `name:` and `description:` between two lines of ---.
A skill is one reusable idea, true to the attempt, and names nothing that only this task had."""


@dataclass
class Call:
    name: str  # empty if it could not be read
    content: str = ""  # what it wrote
    fault: str | None = None  # why it did not run


def markdown(skill: Skill) -> str:
    front = {"name": skill.title, "description": skill.when_to_apply or skill.title}
    return f"---\n{yaml.safe_dump(front, sort_keys=False, allow_unicode=True, width=math.inf)}---\n{skill.principle}"


def read_content(content: str) -> dict[str, str]:
    """The call's own `skill_name` counts, whatever name the front matter gives."""
    front, body = agent_skills.split(content)
    condition = front["description"].strip()
    return {"when_to_apply": "" if condition == front["name"].strip() else condition, "principle": body}


def read_call(text: str) -> tuple[str, dict[str, str]]:
    try:
        call: Any = json.loads(text, strict=False)  # models put real line breaks in the content
        name = call["name"]
        arguments = {key: value for key, value in call["arguments"].items() if value is not None}
        required, optional = ARGUMENTS[name]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise ValueError("it is not one of the three calls, in JSON") from None
    if not required <= set(arguments) <= required | optional:
        raise ValueError("an argument is missing or unknown")
    if not all(isinstance(value, str) and value.strip() for value in arguments.values()):
        raise ValueError("an argument is empty or not text")
    return name, {key: agent_skills.portable(value) for key, value in arguments.items()}


def run_call(library: Library, name: str, arguments: dict[str, str], step: int) -> None:
    """Checks everything first, so that a call that raises ValueError has changed nothing."""
    by_name = {skill.title: skill for skill in library.live()}
    target = arguments["skill_name"]
    if name == INSERT:
        if target in by_name:
            raise ValueError("a skill has that name already")
        library.add(step, "inserted", "active", title=target, **read_content(arguments["content"]))
    elif target not in by_name:
        raise ValueError("no skill has that name")
    elif name == DELETE:
        library.move(by_name[target], "retired", step, "deleted")
    else:
        title = arguments.get("new_name", target)
        if len(arguments) == 1:
            raise ValueError("it gives neither a new name nor new content")
        if title != target and title in by_name:
            raise ValueError("another skill has the new name")
        changes = read_content(arguments["new_content"]) if "new_content" in arguments else {}
        library.rewrite(by_name[target], step, title=title, **changes)


def apply(library: Library, reply: str, step: int) -> list[Call]:
    """Run the calls of one reply, in order. One that was opened and never closed is a call too, and a faulty one."""
    calls = []
    for text, closed in _CALL.findall(after_thinking(reply)):
        call = Call("")
        calls.append(call)
        try:
            call.name, arguments = read_call(text if closed else "")
            run_call(library, call.name, arguments, step)
            call.content = arguments.get("content") or arguments.get("new_content", "")
        except ValueError as error:
            call.fault = str(error)
    return calls


def refuse(reply: str) -> list[Call]:
    """The calls of a reply that was cut off. None of them runs."""
    return [Call("", fault="the reply was cut off") for _ in _CALL.findall(after_thinking(reply))]


def write_call(name: str, **arguments: str) -> str:
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}</tool_call>"
