"""The flags of SkillOS's streams and judges. They stand here so that evaluate.py has them without loading SkillOS."""

from dataclasses import dataclass
from typing import Literal

from skillforge.config import AtLeastOne


@dataclass(kw_only=True)
class JudgeFlags:
    judge: str | None = None
    """Who judges: a local model, or an OpenAI-compatible URL (with its key in OPENAI_API_KEY)."""
    judge_model: str | None = None
    """When --judge is a URL, the model's name there. Default: the only one that it serves."""
    judge_tokens: AtLeastOne = 1024
    """The judge's reply is cut off after this many tokens."""


@dataclass(kw_only=True)
class Curating(JudgeFlags):
    curator_tokens: AtLeastOne = 4096
    """The curator's reply after each task is cut off after this many tokens."""
    curator_prompt_tokens: AtLeastOne = 16384
    """About the most tokens that the curator reads. A longer attempt loses its middle."""


@dataclass(kw_only=True)
class Streaming(Curating):
    memory: Literal["library", "none", "curator", "reasoningbank", "memp"] = "library"
    """library: --skills, unchanged. The others are streams, with no memory or with one that is kept in that way."""
    curator: str | None = None
    """Who writes the memory: a local model, a run folder or an OpenAI-compatible URL. Default: --model."""
    curator_model: str | None = None
    """When --curator is a URL, the model's name there. Default: the only one that it serves."""
    outcome: Literal["judged", "true"] = "judged"
    """What the memory is told of a task: a judge's view of the attempt, or the truth. The score is always the truth."""
    judge: str | None = None
    """A local model or a URL. It judges a stream's attempts in place of --model, or else inexact search answers."""
    orders: AtLeastOne = 3
    """Orders in which a stream's tasks arrive. Each order plays every task once."""
    stream_per_type: bool = False
    """Give each task type a stream and a memory of its own."""
