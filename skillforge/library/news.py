"""What a forging cycle did, as lines for the terminal."""

from collections import Counter
from typing import Any

from skillforge.library.store import Library


def describe_events(library: Library, events: list[dict[str, Any]]) -> list[str]:
    principles = {skill.id: " ".join(skill.principle.split()) for skill in library.skills}
    lines = []
    for event in events:
        change = f"{event['skill']} {event['from'] or 'new'} -> {event['to']}"
        cause = f"{event['reason']}, {round(event['successes'], 1)}/{event['uses']}"
        lines.append(f"  {change} ({cause}): {principles.get(event['skill'], '')[:80]}")
    return lines


def describe_replies(exchanges: list[dict[str, Any]]) -> str:
    outcomes = Counter(exchange["outcome"] for exchange in exchanges)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return f"  the teacher's {len(exchanges)} replies: {counts}"
