"""Keeping keys and passwords out of files and messages. Each is replaced by a mask, such as [hidden-1a2b3c4d]."""

import hashlib
import json
import os
import re
from contextlib import suppress
from typing import Any

_SECRET_NAME = (  # how the name of a secret ends
    r"(?:key|token|pwd|passphrase|authorization|credentials?|cookie|(?<![a-z])(?:pass|pw|pin|auth|sig)"
    r"|(?:secret|passw|api.?key)[\w-]{0,20}+(?<!variable))"
)
_PLAIN_FIELDS = {"model", "stop", "type", "effort", "reasoning_effort", "verbosity", "service_tier", "tool_choice"}
_SECRETS = [  # in each, the group is the secret
    r"://([^/\s]+)@",  # a URL's user and password
    rf"""(?i){_SECRET_NAME}\\?["']?\s*(?::\s*str\s*)?[:=]\s*\\?"((?:[^"\\\n]|\\[^"])+)""",  # JSON or code
    rf"""(?i){_SECRET_NAME}["']?\s*(?::\s*str\s*)?[:=]\s*'([^'\n]+)""",
    r"\b((?:sk-|hf_)[\w-]{16,})",
    r"(?i)\bbearer ([\w.~+/=-]{8,})",
]
_SECRETS_IN_FLAGS = [  # in code, these would match `sorted(key=...)` and a commit's hash
    rf"(?im){_SECRET_NAME}=(?![\"'])(.+?)(?= --|$)",
    r"(?<![\w/])((?=[a-zA-Z]*\d)(?=\d*[a-zA-Z])[a-zA-Z\d]{20,})(?![\w/.])",
]
_MASKS: dict[str, str] = {}  # of every secret that was met


def _mask(secret: str) -> str:
    """A resumed run can tell from it that the secret has changed. The hash is slow, against guessing."""
    if secret.startswith("[hidden-"):
        return secret
    if secret not in _MASKS:
        digest = hashlib.scrypt(secret.encode(errors="replace"), salt=b"skillforge", n=2**14, r=8, p=1, dklen=4)
        _MASKS[secret] = f"[hidden-{digest.hex()}]"
    return _MASKS[secret]


def hide_secrets(text: str, is_code: bool = False) -> str:
    """Masks what is named like a key or a password, what looks like one, and what the environment holds as one."""
    for pattern in _SECRETS if is_code else _SECRETS + _SECRETS_IN_FLAGS:
        text = re.sub(pattern, lambda found: _mask(found[1]).join(found[0].rsplit(found[1], 1)), text)
    for variable, value in os.environ.items():
        if re.search(f"(?i){_SECRET_NAME}$", variable) and not variable.endswith("PWD"):  # which is a folder
            secret = value.strip()
            if len(secret) >= 8 and secret in text:  # a shorter one is a placeholder, such as EMPTY
                text = text.replace(secret, _mask(secret))
    return text


def hide_known_secrets(error: str) -> str:
    """An error can quote a secret without its name. We know it again if it was in a flag or in the --env file."""
    error = hide_secrets(error)
    for secret in sorted(_MASKS, key=len, reverse=True):
        if len(secret) >= 6:
            error = error.replace(secret, _MASKS[secret])
    return error


def without_secrets(value: Any, name: str = "", in_request: bool = False) -> Any:
    """Flags or settings, as they may be stored or shown.

    A gateway may want its key under any name. So of a request's fields, only the texts of _PLAIN_FIELDS are shown.
    """
    if isinstance(value, dict):
        return {key: without_secrets(inner, str(key), in_request) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [without_secrets(inner, name, in_request) for inner in value]
    if type(value) in (str, int) and re.search(f"(?i){_SECRET_NAME}$", name):
        return _mask(str(value))
    if not isinstance(value, str):
        return value
    if in_request and name not in _PLAIN_FIELDS:
        return _mask(value)
    with suppress(ValueError, RecursionError):
        request = json.loads(value) if value.lstrip().startswith("{") else {}  # as --api-options has it
        hidden = without_secrets(request, in_request=True)
        if hidden != request:
            return json.dumps(hidden)
    return hide_secrets(value)
