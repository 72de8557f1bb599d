"""The expert of ALFWorld's drills. It sweeps every room in one fixed order, whatever it is looking for.

Each move then follows from the last one, which a small model can learn without going round in circles. The sweeper also
makes a small model's mistakes on purpose, so that its transcripts show how to go on after one.
"""

import random
import re
from collections.abc import Generator, Iterator
from difflib import get_close_matches

from skillforge.episodes import Slip
from skillforge.tasks.alfworld_expert import ANYTHING, APPLIANCES, Odds, Searcher, kind
from skillforge.tasks.alfworld_game import NOTHING


class Sweeper(Searcher):
    """`slips` is its chance of each mistake."""

    def __init__(self, goal: str, odds: Odds, rng: random.Random, slips: float = 0.0) -> None:
        super().__init__(goal, odds, rng)
        self.slips = slips
        self.at, self.contents = "", list[str]()  # the receptacle that it went to last, and what a search last showed

    def look_in_light(self, wanted: str, lamp: str) -> Iterator[str]:
        yield from self.take(wanted, self.search_order())
        others = [receptacle for receptacle in self.search_order() if receptacle != self.at]
        if found := self.in_view(lamp) or (yield from self.sweep(lamp, others)):
            yield f"use {found}"

    def carry(self, wanted: str, target: str) -> Iterator[str]:
        words = self.goal.replace("hot ", "heat ").split()
        verb = next((word for word in words if word in APPLIANCES), None)
        order, destination = self.search_order(), f"{target} 1"
        if "two" in words:  # or the second search could come upon the first thing
            order.sort(key=lambda receptacle: kind(receptacle) == target)
        for _ in range(2 if "two" in words else 1):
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
        places = self.odds.ranked(map(kind, self.receptacles), wanted)
        return [receptacle for place in places for receptacle in self.receptacles[::-1] if kind(receptacle) == place]

    def placing(self, thing: str) -> str:
        old_wording = f"put {thing} in/on {self.at}"
        return old_wording if old_wording in self.step.actions else f"move {thing} to {self.at}"

    def go(self, receptacle: str) -> Iterator[str]:
        """Nothing happens if it shares our location, which no text shows beforehand."""
        self.at = receptacle
        yield f"go to {receptacle}"
        if self.step.observation == NOTHING:
            yield f"examine {receptacle}"

    def in_view(self, wanted: str) -> str | None:
        return next((thing for thing in self.contents if kind(thing) == wanted and thing not in self.taken), None)

    def sweep(self, wanted: str, order: list[str]) -> Generator[str, None, str | None]:
        """Ends in front of a thing of the wanted type, and returns it."""
        for receptacle in order:
            yield from self.slip_to_nowhere(receptacle)
            yield from self.go(receptacle)
            if f"open {receptacle}" in self.step.actions:
                yield f"open {receptacle}"
            self.contents = re.findall(r"\ba (\w+ \d+)", self.step.observation)
            if thing := self.in_view(wanted):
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
        if slipped := self.rng.random() < self.slips and action not in self.step.actions:
            yield Slip(action)
        return slipped

    def slip_to_nowhere(self, before: str) -> Iterator[str]:
        """To a receptacle that the room lacks: one number too high, or the type before it in a room like it."""
        (place, number), types = before.split(), set(map(kind, self.receptacles))
        similar = max(self.odds.rooms, key=lambda room: (len(room & types), len(room)), default=types)
        places = self.odds.ranked(types | similar)
        above = places[: places.index(place)][-1:]
        absent = self.rng.choice([f"{place} {int(number) + 1}", *(f"{x} 1" for x in above)])
        if absent not in self.receptacles and (yield from self.slip(f"go to {absent}")):
            yield f"examine {absent}"

    def slip_in_taking(self, wanted: str) -> Iterator[str]:
        """A thing that is not there, or a wrong one, which goes back at once. Look-alikes tempt most."""
        others = [x for x in self.contents if f"take {x} from {self.at}" in self.step.actions and kind(x) != wanted]
        alike = get_close_matches(wanted, others, n=1, cutoff=0.45)
        if others and self.rng.random() < self.slips * (2 if alike else 0.3):
            wrong = self.rng.choice(alike or others)
            yield Slip(f"take {wrong} from {self.at}")
            yield self.placing(wrong)
        else:
            yield from self.slip(f"take {wanted} {self.rng.randint(1, 3)} from {self.at}")
