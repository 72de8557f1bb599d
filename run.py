"""Run a recipe: its stages, one script after another, and then the closing table. ./run.sh hands over to this file.

    python run.py alfworld-cpu --steps 5 --out runs/short

The recipes are in skillforge/recipes/catalogue.py, and docs/recipes.md says how a flag finds its stages.
"""

import pkgutil
import sys
from collections.abc import Callable
from pathlib import Path

import envs
from skillforge.config import plain_errors
from skillforge.recipes import catalogue
from skillforge.recipes.runner import Runner

SCRIPTS = {  # what a stage can run: its flags, and its main function
    "train_sft.py": ("train_sft:TrainSft", "train_sft:main"),
    "forge.py pre-retire": ("forge:PreRetire", "forge:run_pre_retire"),
    "train_grpo.py": ("train_grpo:TrainGrpo", "train_grpo:main"),
    "evaluate.py": ("evaluate:Evaluate", "evaluate:main"),
    "train_curator.py": ("train_curator:TrainCurator", "train_curator:main"),
    "train_selfplay.py": ("train_selfplay:TrainSelfplay", "train_selfplay:main"),
    "ablate.py": ("ablate:Ablate", "ablate:main"),
    "check.py": ("check:Check", "check:main"),
}


def load(script: str) -> tuple[type, Callable[..., None]]:
    """Imported when it is asked for, so that a recipe does not load another method's script."""
    flag_class, main = SCRIPTS[script]
    return pkgutil.resolve_name(flag_class), pkgutil.resolve_name(main)


def main(words: list[str]) -> None:
    with plain_errors():
        if "--help" in words or "-h" in words:
            print(catalogue.usage())
        else:
            Runner(words, Path(__file__).parent, load, envs).carry_out()


if __name__ == "__main__":
    main(sys.argv[1:])
