"""What a model is asked, and what it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Reply:
    text: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = True  # False when the token limit cut it off
    usage: tuple[int, int] = (0, 0)  # tokens of the prompt and of the reply; an API may not say
    prompt: list[int] = field(default_factory=list)  # from a local chat, for training on the reply
    learnt: bool = True  # False for an expert's slip
    tool_calls: list[Any] = field(default_factory=list)  # as an API gave them. `text` has them too
    kept: bool = False  # read from the journal of an interrupted run, so no call was made


Messages = list[dict[str, Any]]
# (conversations, a seed for each, reply limit, temperature) -> for each, its reply or why there is none
# A conversation may end with the assistant's first words. A local model goes on from them. An API is not sent them.
Chat = Callable[[Sequence[Messages], Sequence[int], int, float], Sequence[Reply | Exception]]


def still_thinking(reply: str) -> bool:
    return reply.rfind("<think>") > reply.rfind("</think>")


def after_thinking(reply: str) -> str:
    """What follows the reasoning: nothing, if the reply never left it."""
    return "" if still_thinking(reply) else reply.rpartition("</think>")[2].strip()
