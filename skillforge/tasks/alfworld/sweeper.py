"""The expert of ALFWorld's drills. It sweeps every room in one fixed order, whatever it is looking for.

Each move then follows from the last one, which a small model can learn without going round in circles. The sweeper also
makes a small model's mistakes on purpose, so that its transcripts show how to go on after one.
"""

import random
from collections.abc import Generator, Iterator
from difflib import get_close_matches

from skillforge.benchmark import Slip
from skillforge.tasks.alfworld.expert import (
    ANYTHING,
    APPLIANCES,
    Odds,
    Searcher,
    count_in,
    kind,
    things_in,
    treatment_in,
)
from skillforge.tasks.alfworld.game import NOTHING


class Sweeper(Searcher):
    """`slips` is its chance of each mistake."""

    def __init__(self, goal: str, odds: Odds, rng: random.Random, slips: float = 0.0) -> None:
        super().__init__(goal, odds, rng)
        self.slips = slips
        self.at = ""  # the receptacle that it went to last
        self.contents: list[str] = []  # what a search last showed

    def look_in_light(self, wanted: str, lamp: str) -> Iterator[str]:
        yield from self.take(wanted, self.search_order())
        found = self.in_view(lamp)
        if not found:
            others = [receptacle for receptacle in self.search_order() if receptacle != self.at]
            found = yield from self.sweep(lamp, others)
        if found:
            yield f"use {found}"

    def carry(self, wanted: str, target: str) -> Iterator[str]:
        verb = treatment_in(self.goal)
        count = count_in(self.goal)
        destination = f"{target} 1"
        order = self.search_order()
        if count == 2:  # or the second search could come upon the first thing
            order.sort(key=lambda receptacle: kind(receptacle) == target)
        for _ in range(count):
            thing = yield from self.take(wanted, order)
            if thing is None:
                return
            order = order[order.index(self.at) :]  # the second search goes on from where the first one ended
            if verb:
                appliance = f"{APPLIANCES[verb]} 1"
                if self.at != appliance:
                    yield from self.slip(f"{verb} {thing} with {appliance}")
                    yield from self.go(appliance)
                yield f"{verb} {thing} with {appliance}"
            if self.at != destination:
                yield from self.go(destination)
            if f"open {destination}" in self.step.actions:
                yield from self.slip(self.placing(thing))
                yield f"open {destination}"
            yield self.placing(thing)

    def search_order(self, wanted: str = ANYTHING) -> list[str]:
        """The fullest type first, and within a type 3, 2, 1, as the room's description lists them."""
        order = []
        for place in self.odds.ranked(map(kind, self.receptacles), wanted):
            order += [receptacle for receptacle in reversed(self.receptacles) if kind(receptacle) == place]
        return order

    def placing(self, thing: str) -> str:
        return self.placing_in(thing, self.at)

    def go(self, receptacle: str) -> Iterator[str]:
        """Nothing happens if it shares our location, which no text shows beforehand."""
        self.at = receptacle
        yield f"go to {receptacle}"
        if self.step.observation == NOTHING:
            yield f"examine {receptacle}"

    def in_view(self, wanted: str) -> str | None:
        for thing in self.contents:
            if kind(thing) == wanted and thing not in self.taken:
                return thing
        return None

    def sweep(self, wanted: str, order: list[str]) -> Generator[str, None, str | None]:
        """Ends in front of a thing of the wanted type, and returns it."""
        for receptacle in order:
            yield from self.slip_to_nowhere(receptacle)
            yield from self.go(receptacle)
            if f"open {receptacle}" in self.step.actions:
                yield f"open {receptacle}"
            self.contents = things_in(self.step.observation)
            thing = self.in_view(wanted)
            if thing:
                return thing
            yield from self.slip_in_taking(wanted)
        return None

    def take(self, wanted: str, order: list[str]) -> Generator[str, None, str | None]:
        thing = yield from self.sweep(wanted, order)
        if thing:
            yield from self.slip_in_taking(wanted)
            self.taken.add(thing)
            yield f"take {thing} from {self.at}"
        return thing

    def slip(self, action: str) -> Generator[str, None, bool]:
        """Now and then plays this action, if it cannot work. Returns whether it did."""
        slipped = self.rng.random() < self.slips and action not in self.step.actions
        if slipped:
            yield Slip(action)
        return slipped

    def slip_to_nowhere(self, before: str) -> Iterator[str]:
        """To a receptacle that the room lacks: one number too high, or the type before it in a room like it."""
        place, number = before.split()
        types = {kind(receptacle) for receptacle in self.receptacles}
        similar = max(self.odds.rooms, key=lambda room: (len(room & types), len(room)), default=types)
        places = self.odds.ranked(types | similar)
        position = places.index(place)

        candidates = [f"{place} {int(number) + 1}"]
        if position > 0:
            candidates.append(f"{places[position - 1]} 1")
        absent = self.rng.choice(candidates)
        if absent in self.receptacles:
            return
        slipped = yield from self.slip(f"go to {absent}")
        if slipped:
            yield f"examine {absent}"

    def slip_in_taking(self, wanted: str) -> Iterator[str]:
        """A thing that is not there, or a wrong one, which goes back at once. Look-alikes tempt most."""
        takeable = [thing for thing in self.contents if f"take {thing} from {self.at}" in self.step.actions]
        others = [thing for thing in takeable if kind(thing) != wanted]
        alike = get_close_matches(wanted, others, n=1, cutoff=0.45)
        temptation = 2 if alike else 0.3
        if others and self.rng.random() < self.slips * temptation:
            wrong = self.rng.choice(alike or others)
            yield Slip(f"take {wrong} from {self.at}")
            yield self.placing(wrong)
        else:
            number = self.rng.randint(1, 3)
            yield from self.slip(f"take {wanted} {number} from {self.at}")
