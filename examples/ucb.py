"""Retrieve by an upper confidence bound (UCB): in training, a skill that was seldom tried gets a bonus.

    python examples/ucb.py --model runs/smithy/sft --ucb 0.5 --out runs/ucb

It changes one thing: the bonus replaces the place that training keeps for the least-used skill. The other rules of
retrieval stay, and validation retrieves as usual.
"""

import math
import sys
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout, for train_grpo.py

import train_grpo
from skillforge import Library, Skill, Task
from skillforge.config import NotNegative, launch

usual_retrieve = Library.retrieve


@dataclass(kw_only=True)
class TrainGrpo(train_grpo.TrainGrpo):
    ucb: NotNegative = 0.5
    """The weight of the bonus. 0: retrieve as usual."""


def retrieve(
    library: Library, task: Task, k: int, planned: Counter[str] | None = None, suspects: Collection[str] = ()
) -> list[Skill]:
    """Only training passes `planned`: the uses that its batch has already handed out."""
    if planned is None or not library.flags["ucb"]:
        return usual_retrieve(library, task, k, planned, suspects)
    bounds = library.merits(task)
    uses = {skill.id: 1 + skill.uses + planned[skill.id] for skill in library.candidates(task)}
    for skill_id in bounds:
        bounds[skill_id] += library.flags["ucb"] * math.sqrt(math.log(sum(uses.values())) / uses[skill_id])
    with patch.object(library, "merits", return_value=bounds):
        return usual_retrieve(library, task, k)


def main(flags: TrainGrpo) -> None:
    with patch.object(Library, "retrieve", retrieve):
        train_grpo.main(flags)


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
