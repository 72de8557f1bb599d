"""Withdraw the skills as training goes on, so that the policy must learn what they say (the idea of SKILL0).

    python examples/skill0.py --model runs/smithy/sft --withdraw-over 20 --valid-flags="--top-k 0" --out runs/skill0

It changes one thing: how many skills a step retrieves. Test the result with `evaluate.py --top-k 0`.
"""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout, for train_grpo.py

import train_grpo
from skillforge import Library, Task
from skillforge.config import AtLeastZero, launch
from skillforge.rollout import Job

usual_jobs = train_grpo.draw_jobs


@dataclass(kw_only=True)
class TrainGrpo(train_grpo.TrainGrpo):
    withdraw_over: AtLeastZero = 100
    """Over this many steps, the number of skills in a prompt falls from --top-k to none. 0: it never falls."""


def draw_jobs(train: list[Task], library: Library, step: int, flags: TrainGrpo, top_k: int) -> list[Job]:
    share = max(0.0, 1 - (step - 1) / flags.withdraw_over) if flags.withdraw_over else 1.0
    return usual_jobs(train, library, step, flags, math.ceil(share * top_k))


def main(flags: TrainGrpo) -> None:
    with patch.object(train_grpo, "draw_jobs", draw_jobs):
        train_grpo.main(flags)


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
