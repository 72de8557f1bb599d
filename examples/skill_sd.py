"""The policy plays without skills, and learns from itself shown them (the idea of Skill-SD, self-distillation).

    python examples/skill_sd.py --model runs/smithy/sft --skills examples/true-skills.json --out runs/skill-sd

It changes one thing: the advantage. A token gains by how much likelier the skills make it. That is the gradient of a
KL from the policy to itself with skills. The library stays fixed, since no episode is shown it.
"""

import sys
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Literal
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # the checkout, for train_grpo.py

import envs
import train_grpo
from skillforge import Episode, Library
from skillforge.config import AtLeastOne, AtLeastZero, Auto, NotNegative, launch, prompt_form, settle
from skillforge.prompts import Briefing, Tokens
from skillforge.runs import Run

if TYPE_CHECKING:
    from skillforge.learner import Learner


@dataclass(kw_only=True)
class TrainGrpo(train_grpo.TrainGrpo):
    distil: NotNegative = 0.1
    """The weight of a token's gain in log-probability under the skills. 0: plain GRPO without skills."""
    teacher_skills: AtLeastOne = 4
    """Skills that the policy is shown as its own teacher."""
    top_k: Auto | AtLeastZero = 0
    """Skills that the policy is shown when it plays."""
    library: Literal["forge", "fixed", "append"] = "fixed"
    """The skills stay as they are."""


def learn(
    library: Library, briefing: Briefing, learner: "Learner", groups: list[list[Episode]], flags: TrainGrpo
) -> dict[str, float]:
    episodes = list(chain(*groups))
    skills = [library.retrieve(episode.task, flags.teacher_skills) for episode in episodes]
    taught = chain(*train_grpo.logprobs_under(learner, briefing, episodes, skills))
    rows = train_grpo.training_rows(groups, flags)  # their tokens come in the same order
    for row in rows:
        gains = [next(taught) - as_sampled for as_sampled in row.logprobs]
        row.advantages = [old + flags.distil * gain for old, gain in zip(row.advantages, gains, strict=True)]
    return train_grpo.update(learner, rows, flags)


def main(flags: TrainGrpo) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env)
    benchmark = envs.from_flags(flags)
    library = Run(flags, form).load_library(benchmark)
    briefing = Briefing(benchmark, form, Tokens(flags.model, form.think))
    with patch.object(train_grpo, "learn", partial(learn, library, briefing)):
        train_grpo.main(flags)


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
