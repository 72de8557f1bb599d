"""A scripted ALFWorld player for the warm-up to imitate.

It sees only the goal, the observations and the admissible actions, so it has to search as the model will. Its habits
are few and fixed, because a small model learns them from a few hundred transcripts.
"""

from __future__ import annotations

import random
import re
from collections import Counter
from collections.abc import Generator, Iterable, Iterator

from skillforge.episodes import Step, UserError

ANYTHING = "*"  # in `Odds`, stands for an object of any type
APPLIANCES = {"clean": "sinkbasin", "heat": "microwave", "cool": "fridge"}
GOAL = re.compile(
    r"(?:put|find|look at|examine|clean|heat|cool) (?:(?:a|some|two|the) )?(?:(?:clean|hot|cool) )?"
    r"(?P<wanted>\w+) .*?(?P<target>\w+)\.?"
)
NOISE = 1.0  # the spread of the log-normal factor on each type's odds, so that transcripts of one game differ


def kind(name: str) -> str:
    return name.partition(" ")[0]  # "mug 2" -> "mug"


def receptacles_in(actions: list[str]) -> list[str]:
    """The room's receptacles, from the opening actions, with "shelf 2" before "shelf 10"."""
    names = re.findall(r"^(?:go to|examine) (.+)", "\n".join(actions), re.MULTILINE)
    return sorted(names, key=lambda name: (kind(name), len(name), name))


def things_in(observation: str) -> list[str]:
    return re.findall(r"\ba (\w+ \d+)", observation)  # "a mug 2" -> "mug 2"


def treatment_in(goal: str) -> str | None:
    """Whether the goal asks to "clean", "heat" or "cool" the thing. None if it only has to be carried."""
    for word in goal.replace("hot ", "heat ").split():
        if word in APPLIANCES:
            return word
    return None


def count_in(goal: str) -> int:
    """How many things the goal asks for."""
    return 2 if "two" in goal.split() else 1


class Odds:
    """How often one receptacle of a type held an object of a type, in rooms that had both."""

    def __init__(self) -> None:
        self.hits: Counter[tuple[str, str]] = Counter()
        self.chances: Counter[tuple[str, str]] = Counter()
        self.rooms: list[set[str]] = []  # the types of receptacle in each

    def count_room(self, receptacles: list[str], placements: Iterable[tuple[str, ...]]) -> None:
        sizes = Counter(kind(receptacle) for receptacle in receptacles)
        self.rooms.append(set(sizes))
        found = {(kind(thing), receptacle) for thing, receptacle in placements if receptacle in receptacles}
        for thing, receptacle in found:
            self.hits[thing, kind(receptacle)] += 1
            self.hits[ANYTHING, kind(receptacle)] += 1
        present = {thing for thing, _ in found}
        for thing in present:
            for place, size in sizes.items():
                self.chances[thing, place] += size
                self.chances[ANYTHING, place] += size

    def of(self, thing: str, place: str) -> float:
        # A pair that was never met ranks below the usual places, and above those that were always empty.
        return (self.hits[thing, place] + 0.05) / (self.chances[thing, place] + 1)

    def ranked(self, places: Iterable[str], thing: str = ANYTHING) -> list[str]:
        """Types of receptacle, the likeliest first."""
        return sorted(set(places), key=lambda place: (-self.of(thing, place), place))


class Searcher:
    """Call it with each step of one episode, from the reset on. The plan is a generator of actions."""

    def __init__(self, goal: str, odds: Odds, rng: random.Random) -> None:
        self.goal = goal
        self.odds = odds
        self.rng = rng
        self.seen: dict[str, list[str]] = {}  # receptacle -> what was in it, in the order of the visits
        self.taken: set[str] = set()  # a thing can be listed in two receptacles, and must not count twice
        self.plan = self.play()

    def __call__(self, step: Step) -> str:
        self.step = step
        return next(self.plan, "look")  # the plan runs out only when the room has been searched in vain

    def play(self) -> Iterator[str]:
        goal = GOAL.fullmatch(self.goal)
        if goal is None:
            raise UserError(f"the ALFWorld expert cannot read the goal {self.goal!r}: use the official game files")
        self.receptacles = receptacles_in(self.step.actions)
        if self.goal.startswith(("look", "examine")):
            yield from self.look_in_light(goal["wanted"], goal["target"])
        else:
            yield from self.carry(goal["wanted"], goal["target"])

    def look_in_light(self, wanted: str, lamp: str) -> Iterator[str]:
        yield from self.take(wanted, self.search_order(wanted))
        found = yield from self.find(lamp, self.search_order(lamp))
        if found:
            thing, _ = found
            yield f"use {thing}"

    def carry(self, wanted: str, target: str) -> Iterator[str]:
        verb = treatment_in(self.goal)
        destination = f"{target} 1"
        order = self.search_order(wanted)
        if verb is None:  # a thing that only has to be carried seldom starts where it should end
            order = [receptacle for receptacle in order if receptacle != destination]
            order.sort(key=lambda receptacle: kind(receptacle) == target)
        for _ in range(count_in(self.goal)):
            thing = yield from self.take(wanted, order)
            if thing is None:
                return
            if verb:
                appliance = f"{APPLIANCES[verb]} 1"
                yield from self.if_possible(f"go to {appliance}")
                yield f"{verb} {thing} with {appliance}"
            yield from self.if_possible(f"go to {destination}")
            yield from self.if_possible(f"open {destination}")
            yield self.placing_in(thing, destination)

    def placing_in(self, thing: str, receptacle: str) -> str:
        """Games from before ALFWorld 0.4 say `put`, and later ones `move`."""
        old_wording = f"put {thing} in/on {receptacle}"
        if old_wording in self.step.actions:
            return old_wording
        return f"move {thing} to {receptacle}"

    def search_order(self, wanted: str) -> list[str]:
        """The likeliest type first, and within a type 1, 2, 3."""
        places = sorted({kind(receptacle) for receptacle in self.receptacles})
        weights = {}
        for place in places:
            noise = self.rng.lognormvariate(0, NOISE)
            weights[place] = self.odds.of(wanted, place) * noise
        return sorted(self.receptacles, key=lambda receptacle: -weights[kind(receptacle)])

    def if_possible(self, action: str) -> Iterator[str]:
        """Skips a `go to` where we stand already, and an `open` where there is no closed door."""
        if action in self.step.actions:
            yield action

    def look_into(self, receptacle: str) -> Iterator[str]:
        if f"go to {receptacle}" in self.step.actions:
            yield f"go to {receptacle}"
        elif f"open {receptacle}" not in self.step.actions:  # it shares our location, and no text has shown it yet
            yield f"examine {receptacle}"
        yield from self.if_possible(f"open {receptacle}")
        self.seen[receptacle] = things_in(self.step.observation)

    def find(self, wanted: str, order: list[str]) -> Generator[str, None, tuple[str, str] | None]:
        """Ends in front of a thing of the wanted type, and returns it with its receptacle."""
        for receptacle in list(self.seen) + order:  # memory first, which costs no turn
            if receptacle not in self.seen:
                yield from self.look_into(receptacle)
            for thing in self.seen[receptacle]:
                if kind(thing) == wanted and thing not in self.taken:
                    yield from self.if_possible(f"go to {receptacle}")
                    return thing, receptacle
        return None

    def take(self, wanted: str, order: list[str]) -> Generator[str, None, str | None]:
        found = yield from self.find(wanted, order)
        if found is None:
            return None
        thing, receptacle = found
        self.taken.add(thing)
        yield f"take {thing} from {receptacle}"
        return thing
