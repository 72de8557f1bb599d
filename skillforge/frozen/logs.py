"""Past episodes of a user's own agent, for `forge.py seed --from`. docs/evolve.md has the forms."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.episodes import Episode, Task, Turn, UserError

MAX_BYTES = 2**30
_OUTCOME_KEYS = ("success", "outcome", "score", "reward")
_WORDS = {
    **dict.fromkeys(("true", "yes", "success", "win", "won", "pass", "passed"), 1.0),
    **dict.fromkeys(("false", "no", "failure", "fail", "failed", "loss", "lost"), 0.0),
}

Record = dict[str, Any]


def _text(value: Any) -> str:
    """A message's content may be a list of parts."""
    if isinstance(value, list):
        return "\n".join(_text(part.get("text") if isinstance(part, dict) else part) for part in value).strip()
    if isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False)
    return "" if value is None else str(value)


def _outcome(record: Record, key: str) -> float:
    written = str(record[key]).strip().lower()
    with suppress(ValueError):
        outcome = float(_WORDS.get(written, written))
        if 0 <= outcome <= 1:
            return outcome
    raise ValueError(f"`{key}` is {written[:40]!r}: write true, false, or a score from 0 to 1")


def _objects(record: Record, key: str) -> list[Record]:
    entries = record.get(key) or []
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise ValueError(f"`{key}` must be a list of objects")
    return entries


def _from_messages(messages: list[Record]) -> tuple[str, list[Turn]]:
    """The task is what the user said before the agent's first reply. What follows a reply is its result."""
    goal = ""
    turns: list[Turn] = []
    for message in messages:
        text = _text(message.get("content"))
        if message.get("role") == "assistant":
            calls = [_text(call.get("function", call)) for call in _objects(message, "tool_calls")]
            turns.append(Turn(turns[-1].result if turns else "", text, " ".join(calls) or text or None))
        elif turns:
            turns[-1].result = f"{turns[-1].result}\n{text}".strip()
        elif message.get("role") == "user":
            goal = f"{goal}\n{text}".strip()
    return goal, turns


def _from_steps(steps: list[Record]) -> list[Turn]:
    """Without a `result`, a step's result is the next step's observation."""
    turns = []
    for step, following in zip(steps, [*steps[1:], {}], strict=False):
        if "action" not in step:
            raise ValueError("a step has no `action`: add one")
        action = _text(step["action"])
        result = _text(step.get("result") or following.get("observation"))
        turns.append(Turn(_text(step.get("observation")), action, action or None, result))
    return turns


def _episode(record: Any, number: int) -> Episode:
    if not isinstance(record, dict):
        raise ValueError("not a JSON object: write one {...} on each line")
    task = record["task"] if isinstance(record.get("task"), dict) else {"goal": record.get("task")}  # ours is one
    goal = _text(task.get("goal"))
    if "messages" in record:
        said, turns = _from_messages(_objects(record, "messages"))
        goal = goal or said
    else:
        turns = _from_steps(_objects(record, "steps") or _objects(record, "turns"))
    if not goal or not (turns or record.get("error")):
        raise ValueError("it needs a `task` and its `steps`, or `messages` of a user and an assistant")
    outcomes = [_outcome(record, key) for key in _OUTCOME_KEYS if record.get(key) is not None]
    if not outcomes:
        raise ValueError("it does not say how it ended: add `success` (true or false), or a `score` from 0 to 1")
    task_type = _text(record.get("type") or task.get("type")) or None
    episode = Episode(Task(str(number), goal, task_type), turns=turns, success=outcomes[0] == 1, score=outcomes[-1])
    episode.graded = 0 < episode.score < 1
    episode.feedback = _text(record.get("feedback"))
    episode.error = _text(record.get("error")) or None
    return episode


def read_logs(path: Path) -> list[Episode]:
    if not path.is_file() or path.stat().st_size > MAX_BYTES:
        raise UserError(f"--from {path} is no file of at most {MAX_BYTES >> 30} GB: give one with an episode a line")
    config = path.with_name("config.json")
    command = files.read_json(config).get("command") if config.exists() else None
    if command == "Evaluate" or (command == "Evolve" and path.name != "samples.jsonl"):
        raise UserError(f"{path} holds held-out episodes, which must not teach: give episodes of training tasks")
    episodes = []
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                text = line.decode("utf-8-sig").strip()
                if text:
                    episodes.append(_episode(files.parse_json(text, path, number), number))
            except UserError:
                raise
            except UnicodeDecodeError:
                raise UserError(f"{path}, line {number}: not UTF-8 text; save the file again as UTF-8") from None
            except (ValueError, RecursionError) as error:
                raise UserError(f"{path}, line {number}: {error}") from None
    if all(episode.error for episode in episodes):
        raise UserError(f"{path} holds no episode with an outcome: write one on each line")
    return episodes
