"""What the scripts share. Nothing here imports a script, and importing this loads no torch.

The flat files are the core. They never import a folder, so a reader of SkillForge can skip all folders but tasks/.
"""

from skillforge.benchmark import Benchmark, Env, Slip
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply, Step, Task, Turn, UserError, after_thinking
from skillforge.skills import Library, Skill, as_prompt

__all__ = [
    "Benchmark",
    "Env",
    "Episode",
    "Library",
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
]
