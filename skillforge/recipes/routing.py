"""How a flag finds its stages: it goes to every stage whose script has it, unless ONLY_FOR says otherwise."""

import dataclasses
import difflib
import functools
import shlex
import sys
import typing
from collections.abc import Callable
from dataclasses import dataclass

from skillforge.episodes import UserError
from skillforge.recipes.request import Flag, Request, shared_flags, words_of

Role = typing.Literal["warm-up", "pre-retirement", "cold start", "trainer", "evaluation", "rival"]

# Several stages have these flags, but one value would not suit them all: a learning rate for GRPO is none for SFT.
ONLY_FOR: dict[str, Role] = {
    "lr": "trainer",
    "grad-clip": "trainer",
    "temperature": "trainer",
    "save-every": "trainer",
    "keep-checkpoints": "trainer",
    "stable-above": "trainer",
    "judge": "trainer",
    "judge-model": "trainer",
    "judge-tokens": "trainer",
    "epochs": "cold start",
    "episodes-per-step": "cold start",
    "from": "cold start",
    "expert-episodes": "warm-up",
    "role": "warm-up",
    "curator": "rival",
    "curator-model": "rival",
}

# A recipe may lack these stages, and --check leaves them out. Their flags are then ignored, with a warning.
_OPTIONAL_SCRIPTS = ("forge.py pre-retire", "train_sft.py", "evaluate.py")


@dataclass(frozen=True)
class Stage:
    folder: str
    """Its own, inside --out."""
    script: str
    role: Role
    model: str
    flags: list[str]
    """The recipe's for this stage."""
    ignores: tuple[str, ...] = ()
    """The user's flags that must not reach it, such as --top-k for a test without skills."""


@functools.cache
def flag_names(flag_class: type) -> set[str]:
    """All that a script's dataclass accepts on the command line, without the leading dashes."""
    hints = typing.get_type_hints(flag_class, include_extras=True)
    names = set()
    for field in dataclasses.fields(flag_class):
        name = field.name
        for annotation in getattr(hints[field.name], "__metadata__", ()):
            name = getattr(annotation, "name", None) or name  # tyro.conf.arg(name=...) renames a flag
        name = name.replace("_", "-")
        names.add(name)
        if isinstance(field.default, bool):
            names.add(f"no-{name}")
    return names


@dataclass
class Router:
    request: Request
    flag_class_of: Callable[[str], type]
    """From a script to its dataclass. run.py gives it, because nothing in this package may import a script."""

    def user_flags(self, stage: Stage) -> list[Flag]:
        return [flag for flag in self.request.flags if self._takes(stage, flag)]

    def arguments(self, stage: Stage) -> list[str]:
        """The last value of a flag wins: the user's over the stage's, and the stage's over the shared."""
        accepted = self._accepted_by(stage.script)
        shared = [flag for flag in shared_flags(self.request.recipe) if flag.name in accepted]
        arguments = [*words_of(shared), "--model", stage.model, *stage.flags, *words_of(self.user_flags(stage))]
        if self.request.resume:
            arguments.append("--resume")
        return arguments

    def check_flags(self, stages: list[Stage]) -> None:
        """Refuse a mistyped flag, and say which other flags will have no effect."""
        accepted: set[str] = set()
        for stage in stages:
            accepted |= self._accepted_by(stage.script)
        for flag in shared_flags(self.request.recipe):
            if flag.name not in accepted and not self._may_be_ignored(flag):
                raise self._unknown(flag, accepted)

        unused = []
        for flag in self.request.flags:
            if any(self._takes(stage, flag) for stage in stages):
                continue
            if not self._may_be_ignored(flag):
                raise self._unknown(flag, accepted)
            unused.append(flag)
        if unused:
            print(f"warning: no stage of this run uses {shlex.join(words_of(unused))}", file=sys.stderr)

    def _accepted_by(self, script: str) -> set[str]:
        return flag_names(self.flag_class_of(script))

    def _takes(self, stage: Stage, flag: Flag) -> bool:
        if flag.name in stage.ignores:
            return False
        if flag.name in ONLY_FOR and ONLY_FOR[flag.name] != stage.role:
            return False
        return flag.name in self._accepted_by(stage.script)

    def _may_be_ignored(self, flag: Flag) -> bool:
        """Is it meant for a stage that this run does not have?"""
        if ONLY_FOR.get(flag.name) == "trainer":
            return False  # every run has a trainer
        if flag.name == "executor":
            return True  # only SkillOS has one
        return any(flag.name in self._accepted_by(script) for script in _OPTIONAL_SCRIPTS)

    def _unknown(self, flag: Flag, accepted: set[str]) -> UserError:
        similar = difflib.get_close_matches(flag.name, accepted - {flag.name}, n=1, cutoff=0.75)
        remedy = f"did you mean --{similar[0]}?" if similar else "each script's --help lists its flags"
        return UserError(f"no stage of {self.request.name} takes --{flag.name}: {remedy}")
