"""A teacher's reply in JSON, which only --teacher-request paper asks for."""

import json


def as_labelled_lines(text: str) -> list[str] | None:
    """A line `key: value` for each text in the reply's JSON object. None if it holds no such object."""
    try:
        record = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
    lines = []
    for key, value in record.items():
        parts = value if isinstance(value, list) else [value]
        if all(isinstance(part, str) for part in parts):
            lines.append(f"{key.replace('_', ' ')}: {' '.join(' '.join(parts).split())}")
    return lines
