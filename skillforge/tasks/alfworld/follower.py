"""The expert of `warm_up=advice`, and its drills. It has no idea where things lie, and does what the skills say.

It reads only what the policy is shown: the instructions, the goal, the skills and the observations.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from skillforge.episodes import Step
from skillforge.skills import Skill
from skillforge.tasks.alfworld.advice import read_advice
from skillforge.tasks.alfworld.drills import LAMP
from skillforge.tasks.alfworld.expert import ANYTHING, GOAL, Odds, count_in, kind, things_in, treatment_in
from skillforge.tasks.alfworld.problem import Problem
from skillforge.tasks.alfworld.sweeper import Sweeper

_FOUND_WITHIN = 7  # receptacles, in a drill


def order_of_search(receptacles: Sequence[str], skills: Sequence[Skill], seed: int) -> list[str]:
    """The kinds of place that the skills name, then the others at random. Each as 3, 2, 1, as a room lists them."""
    places = sorted({kind(receptacle) for receptacle in receptacles})
    random.Random(seed).shuffle(places)
    advised, avoided = read_advice(skills, places)
    others = sorted((place for place in places if place not in advised), key=lambda place: place in avoided)
    ranking = advised + others
    return sorted(receptacles, key=lambda name: (ranking.index(kind(name)), -int(name.split()[1])))


class Follower(Sweeper):
    """`place_command` is the instructions' own, such as "move X to Y". `seed` decides its order of search."""

    def __init__(self, goal: str, skills: Sequence[Skill], place_command: str, seed: int, slips: float = 0.0) -> None:
        super().__init__(goal, Odds(), random.Random(f"slips {seed}"), slips)  # odds that were never counted
        self.skills = skills
        self.place_command = place_command
        self.seed = seed
        self.room: list[str] = []
        self.closed: set[str] = set()
        self.lamp: tuple[str, str] | None = None  # one that it came past, and its receptacle

    def __call__(self, step: Step) -> str:
        """The policy is not shown the admissible actions, so it works out from the text those that it asks about."""
        self.room = self.room or things_in(step.observation)
        self.closed.update(re.findall(r"The (\w+ \d+) is closed", step.observation))
        self.closed.difference_update(re.findall(r"The (\w+ \d+) is open", step.observation))
        actions = [f"go to {receptacle}" for receptacle in self.room]
        actions += [f"open {receptacle}" for receptacle in self.closed]
        actions += [f"take {thing} from {self.at}" for thing in things_in(step.observation) if kind(thing) != LAMP]
        for thing in things_in(step.observation):
            if kind(thing) == LAMP:
                self.lamp = (thing, self.at)
        return super().__call__(Step(step.observation, actions))

    def placing(self, thing: str) -> str:
        return self.place_command.replace("X", thing).replace("Y", self.at)

    def search_order(self, wanted: str = ANYTHING) -> list[str]:
        return order_of_search(self.receptacles, self.skills, self.seed)

    def look_in_light(self, wanted: str, lamp: str) -> Iterator[str]:
        order = self.search_order()
        yield from self.take(wanted, order)
        if not self.lamp:
            yield from self.sweep(lamp, order[order.index(self.at) + 1 :])
        if self.lamp:
            found, receptacle = self.lamp
            if receptacle != self.at:
                yield from self.go(receptacle)
            yield f"use {found}"


def hide_on_the_way(problem: Problem, skills: Sequence[Skill], seed: int) -> Problem:
    """Move the wanted things to some of the first few receptacles that the follower will try, whatever those are.

    Only wins are imitated. With things in their usual places, the wins would be the searches that began in the usual
    places, and the model would learn those from the expert's luck.
    """
    goal = GOAL.fullmatch(problem.sentence)
    if goal is None:
        return problem
    order = order_of_search([name for name, _ in problem.facts["receptacleatlocation"]], skills, seed)
    if not treatment_in(problem.sentence):  # or the goal could be met from the start
        order = [receptacle for receptacle in order if kind(receptacle) != goal["target"]]
    if not order:
        return problem
    rng = random.Random(f"hide {seed}")
    sought = sorted({thing for thing, _ in problem.facts["inreceptacle"] if kind(thing) in (goal["wanted"], LAMP)})
    placed = {fact for fact in problem.facts["inreceptacle"] if fact[0] not in sought}
    kept: dict[str, int] = defaultdict(int)  # of each kind: more copies than needed would make every search short
    for thing in rng.sample(sought, len(sought)):
        kept[kind(thing)] += 1
        if kept[kind(thing)] <= count_in(problem.sentence):
            placed.add((thing, rng.choice(order[:_FOUND_WITHIN])))
    facts = defaultdict(set, problem.facts)
    facts["inreceptacle"] = placed
    return replace(problem, facts=facts)
