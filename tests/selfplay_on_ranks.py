"""Self-play whose tiny model is given something to say. The tests also start it under torchrun."""

import re
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

import train_selfplay
from skillforge import model, ranks
from skillforge.config import launch
from skillforge.rollout import ModelPlayer
from skillforge.sesa import almanac

FACTS = almanac.draw_facts("main")


def reader(live):
    """Answers "... that SUBJECT RELATION?" from the passages in its prompt."""
    asked = " ".join(live.job.task.goal.rstrip("?").split()[-2:])
    found = re.search(rf"{asked} (\w+)\.", str(live.dialogue.messages))
    return f"<answer>{found[1] if found else 'nobody'}</answer>"


def meaning(live, luck):
    goal, first = live.job.task.goal, not live.episode.turns
    if goal.startswith("The answer is"):
        fact = next(x for x in FACTS if f"is {x.object}." in goal)
        question = almanac.question([fact]).text if luck % 4 else "Who?"
        return f"<search>{fact.subject}</search>" if first else f"<question>{question}</question>"
    if "without a search" in live.dialogue.step.observation:
        return reader(live)
    return f"<search>{goal.split()[-2]}</search>" if first else reader(live) if luck % 2 else "<answer>no</answer>"


def fluent_reply(seen, meaning=meaning, real=ModelPlayer.reply):
    """The tiny model samples and is trained. What its tokens are taken to say is scripted, and varies with them."""

    def reply(player, batch, max_tokens):
        seen.extend((live.job.task.goal, str(live.dialogue.messages)) for live in batch)
        pairs = zip(batch, real(player, batch, max_tokens), strict=True)
        return [replace(x, text=meaning(live, sum(x.ids)), finished=True) for live, x in pairs]

    return reply


def recording_roles(gradients, real=train_selfplay.load_roles):
    """Each update's whole gradient is kept, by role."""

    def load_roles(*args):
        roles = real(*args)
        for name, role in zip(("challenger", "solver"), roles, strict=True):
            trained = role.learner.trained.values()

            def record(*_, name=name, trained=trained):
                whole = [model.whole(weight.grad).flatten() for weight in trained]
                gradients.setdefault(name, []).append(torch.cat(whole))

            role.learner.optimizer = torch.optim.SGD(trained, lr=0.01)  # Adam would magnify rounding
            role.learner.optimizer.register_step_pre_hook(record)
        return roles

    return load_roles


def main(flags):
    gradients = {}
    ModelPlayer.reply = fluent_reply([])
    train_selfplay.load_roles = recording_roles(gradients)
    train_selfplay.main(flags)
    if ranks.rank() == 0:
        torch.save(gradients, flags.out / "gradients.pt")


if __name__ == "__main__":
    launch({train_selfplay.TrainSelfplay: main}, "")
