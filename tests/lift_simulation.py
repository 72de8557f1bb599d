"""How well each rule finds harmful skills, with a scripted noisy agent and the real retrieval and lifecycle.

    python -m tests.lift_simulation --seeds 100

No language model takes part. Each skill has a planted effect on the log-odds of success, which the rules never see.
"""

import math
import random
from dataclasses import dataclass, field
from pathlib import Path

import tyro

import forge
import train_grpo
from skillforge import stats, trials
from skillforge.episodes import Episode, Reply, Task
from skillforge.skills import Library, Skill
from skillforge.teacher import Teacher

EASE = {f"type{n}": 1.0 - 0.5 * n for n in range(6)}  # in log-odds, as are the effects
EFFECTS = (-0.7, 0.0, 0.0, 0.5, 0.5)
WORDS = [f"word{n}" for n in range(60)]
TURN_STEP, TURNED_EFFECT, GRACE = 100, -1.0, 40
POINTS = 0.07  # in the additive world, the chance of success that one unit of effect adds


@dataclass
class World:
    """`kind` is mixed, neutral, turning (one good skill goes bad) or additive (effects are constant in success)."""

    seed: int
    kind: str
    effects: dict = field(default_factory=dict)

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.tasks = [Task(f"{name}/{n}", self.text(5), name) for name in EASE for n in range(100)]
        self.ease = {task.id: EASE[task.type] + self.rng.gauss(0, 1) for task in self.tasks}
        types = [None] * 12 + list(EASE) * 6
        self.library = Library([Skill(f"s{n}", "Skill", self.text(8), task_type=x) for n, x in enumerate(types)])
        self.turning = self.rng.choice([x for x in self.library.skills if self.effect(x.id) > 0] or [None])

    def text(self, count):
        return " ".join(self.rng.sample(WORDS, count))

    def effect(self, skill_id):
        """A child's is drawn like a seed's."""
        if skill_id not in self.effects:
            self.effects[skill_id] = 0.0 if self.kind == "neutral" else self.rng.choice(EFFECTS)
        return self.effects[skill_id]

    def play(self, job, step):
        ids = [skill.id for skill in job.skills]
        own, added = self.ease[job.task.id] + 2 * step / 200, sum(map(self.effect, ids))
        chance = (
            0.5 + 0.2 * math.tanh(own) + POINTS * added if self.kind == "additive" else 1 / (1 + math.exp(-own - added))
        )
        return Episode(job.task, ids, success=self.rng.random() < chance, withheld_ids=job.withheld_ids)

    def teacher(self, conversations, *_):
        return [Reply(self.text(8)) for _ in conversations]

    def run(self, steps=200, mutation=False, **changes):
        flags = train_grpo.TrainGrpo(out=Path("unused"), seed=self.seed, **changes)
        for step in range(1, steps + 1):
            jobs = train_grpo.draw_jobs(self.tasks, self.library, step, flags, top_k=6)
            trials.credit(
                self.library, stats.into_groups([self.play(job, step) for job in jobs], flags.group_size), flags
            )
            if step % flags.forge_every == 0:
                forge.cycle(self.library, flags, step, Teacher(self.teacher, seed=self.seed) if mutation else None)
            if self.kind == "turning" and step == TURN_STEP:
                self.effects[self.turning.id] = TURNED_EFFECT
        return self

    def retired(self, by_cap=False):
        events = [event for event in self.library.events if event["to"] == "retired"]
        return {event["skill"]: event["step"] for event in events if (event["reason"] == "cap") == by_cap}


def share(outcomes):
    outcomes = list(outcomes)
    return f"{sum(outcomes) / max(len(outcomes), 1):.1%} of {len(outcomes)}"


def main(
    seeds: int = 100,
    first_seed: int = 0,
    fitness: str = "lift",
    mutation: bool = False,
):
    def worlds(kind, **changes):
        settings = {"fitness": fitness, "mutation": mutation} | changes
        return [World(seed, kind).run(**settings) for seed in range(first_seed, first_seed + seeds)]

    def found(worlds, wanted):
        return share(x.id in w.retired() for w in worlds for x in w.library.skills if wanted(w, x))

    mixed = worlds("mixed")
    print("retired skills that were harmful:", share(w.effect(x) < 0 for w in mixed for x in w.retired()))
    print("harmful seed skills found:", found(mixed, lambda w, x: w.effect(x.id) < 0 and not x.generation))
    if mutation:
        print("harmful children found:", found(mixed, lambda w, x: w.effect(x.id) < 0 and x.generation))
        print("cap evictions that were harmful:", share(w.effect(x) < 0 for w in mixed for x in w.retired(by_cap=True)))
    print("retired when all are neutral:", found(worlds("neutral"), lambda w, x: True))
    turning = worlds("turning", steps=TURN_STEP + GRACE)
    still_there = [w for w in turning if (w.retired() | w.retired(by_cap=True)).get(w.turning.id, math.inf) > TURN_STEP]
    print("turned harmful, gone in 40 steps:", share(w.turning.id in w.retired() for w in still_there))
    if fitness == "lift":
        pairs = [
            (x.lift.interval(), POINTS * w.effect(x.id))
            for w in worlds("additive", steps=100, retire=False)
            for x in w.library.skills
        ]
        print("intervals that cover a constant effect:", share(x[1] <= true <= x[2] for x, true in pairs if x))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
