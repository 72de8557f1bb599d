"""What the scripts share. Nothing here imports a script, and importing this loads no torch.

The files at the top hold the records, the flags and the run folder. With library/, model/, agent/ and tasks/ they are
the core. It never imports skillos/, sesa/, formats/, reporting/ or recipes/, so a reader of SkillForge can skip those.
"""

from skillforge import moved
from skillforge.benchmark import Benchmark, Env, Slip
from skillforge.episodes import Episode, Step, Task, Turn
from skillforge.errors import UserError
from skillforge.library.skill import Skill, as_prompt
from skillforge.library.store import Library
from skillforge.prompt_form import PromptForm
from skillforge.replies import Reply, after_thinking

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

moved.keep_old_names_working()
