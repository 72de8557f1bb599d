"""The solved tasks that a skill may carry, under its key `examples`: [{"task": "...", "answer": "..."}].

They say better than its rule which tasks it is for, so it is retrieved by them too. A prompt shows only one.
"""

from typing import Any

from rank_bm25 import BM25Plus

from skillforge.text import terms


def _solved(extra: dict[str, Any]) -> list[dict[str, str]]:
    """Anything else under `examples` is a key of the user's own."""
    entries = extra["examples"] if isinstance(extra["examples"], list) else []
    return [entry for entry in entries if isinstance(entry, dict) and set(entry) == {"task", "answer"}]


def search_text(extra: dict[str, Any]) -> str:
    return " ".join(str(example["task"]) for example in _solved(extra))


def nearest(extra: dict[str, Any], goal: str) -> str:
    """As text for the prompt. A task is never shown as its own example: training would learn nothing from it."""
    others = [example for example in _solved(extra) if example["task"] != goal]
    if not others:
        return ""
    index = BM25Plus([terms(str(example["task"])) or [""] for example in others], delta=0)
    example = others[index.get_scores(terms(goal)).argmax()]
    return f"\n  Example: {example['task']} -> {example['answer']}"
