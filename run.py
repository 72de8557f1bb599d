"""Run a recipe: its stages, one script after another, and then the closing table. ./run.sh hands over to this file.

    python run.py alfworld-cpu --steps 5 --out runs/short

The recipes are in skillforge/recipes/catalogue.py, and docs/recipes.md says how a flag finds its stages.
"""

import pkgutil
import sys
from pathlib import Path

from skillforge.episodes import UserError
from skillforge.hints import as_typed
from skillforge.recipes import catalogue, one_process, processes, runner
from skillforge.recipes.request import read_request

FLAG_CLASSES = {
    "train_sft.py": "train_sft:TrainSft",
    "forge.py pre-retire": "pre_retire:PreRetire",
    "train_grpo.py": "train_grpo:TrainGrpo",
    "evaluate.py": "evaluate:Evaluate",
    "train_curator.py": "train_curator:TrainCurator",
    "train_selfplay.py": "train_selfplay:TrainSelfplay",
    "ablate.py": "ablate:Ablate",
    "check.py": "check:Check",
}


def flag_class_of(script: str) -> type:
    """Imported when it is asked for, so that a recipe does not load another method's script."""
    return pkgutil.resolve_name(FLAG_CLASSES[script])


def main(words: list[str], may_share_a_process: bool = False) -> None:
    if "--help" in words or "-h" in words:
        print(as_typed(catalogue.usage()))
        sys.exit(0)
    try:
        request = read_request(words)
        if may_share_a_process and runner.can_share_a_process(request):
            processes.run(["-X", one_process.OPTION, __file__, *words])  # this process stays, to pass signals on
        else:
            runner.carry_out(request, Path(__file__).parent, flag_class_of)
    except UserError as error:
        sys.exit(f"error: {as_typed(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main(sys.argv[1:], may_share_a_process=not one_process.is_on())
