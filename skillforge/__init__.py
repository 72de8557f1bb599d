"""What the scripts share. Nothing here imports a script, and importing this loads no torch.

The flat files are the core. They never import a folder, so a reader of SkillForge can skip all folders but tasks/.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from skillforge.benchmark import Benchmark, Env, Slip
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Outcome, Reply, Step, Task, Turn, UserError, after_thinking
from skillforge.skills import Library, Skill, as_prompt

if TYPE_CHECKING:
    from skillforge.frozen.function import evolve, measure

__all__ = [
    "Benchmark",
    "Env",
    "Episode",
    "Library",
    "Outcome",
    "PromptForm",
    "Reply",
    "Skill",
    "Slip",
    "Step",
    "Task",
    "Turn",
    "UserError",
    "after_thinking",
    "as_prompt",
    "evolve",
    "measure",
]


def __getattr__(name: str) -> Any:
    """These two need most of the core, so they are loaded only when they are used."""
    if name in ("evolve", "measure"):
        return getattr(import_module("skillforge.frozen.function"), name)
    raise AttributeError(f"module 'skillforge' has no attribute {name!r}")
