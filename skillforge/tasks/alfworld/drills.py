"""Two warm-ups for small models: `--env-options warm_up=drills` and `warm_up=advice`.

A model learns 200 games by heart. A drill is a training game with another goal, in a lighter copy of its room. Drills
never repeat, and their shorter lists cost fewer tokens for the same lesson. Under `drills` the Sweeper plays them, and
under `advice` the Follower, which teaches the model to obey skills that say where to search.
"""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Collection, Generator, Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches

from skillforge.benchmark import Slip
from skillforge.episodes import Step
from skillforge.skills import Skill
from skillforge.tasks.alfworld.expert import (
    ANYTHING,
    APPLIANCES,
    GOAL,
    Odds,
    Searcher,
    count_in,
    kind,
    things_in,
    treatment_in,
)
from skillforge.tasks.alfworld.game import NOTHING, Facts, Problem
from skillforge.text import words

LAMP = "desklamp"
KEPT_TYPES = 0.8  # the chance that a type of receptacle stays
MOVED = 0.3  # the chance that the wanted things are put elsewhere
TRIES = 20


def lighter_room(facts: Facts, rng: random.Random) -> Facts:
    """Some types of receptacle go, and so do the high numbers. What they held goes with them."""
    types = sorted({kind(receptacle) for receptacle, _ in facts["receptacleatlocation"]})
    kept = [place for place in types if rng.random() < KEPT_TYPES or place in APPLIANCES.values()]
    highest = rng.choice((2, 3, 4, 6, 9, 14))
    numbers = range(1, highest + 1)
    room = {f"{place} {number}" for place, number in itertools.product(kept, numbers)}
    lighter = defaultdict(set, facts)
    lighter["receptacleatlocation"] = {fact for fact in facts["receptacleatlocation"] if fact[0] in room}
    lighter["inreceptacle"] = {fact for fact in facts["inreceptacle"] if fact[1] in room}
    return lighter


def with_goal(problem: Problem, old: dict[str, str], new: dict[str, str]) -> Problem:
    """`old` and `new` name the "wanted" thing and its "target"."""
    new_words = {old[role]: new[role] for role in old}
    old_words = problem.sentence.rstrip(".").split()
    sentence = " ".join(new_words.get(word, word) for word in old_words) + "."

    new_types = {f"{old[role]}type": f"{new[role]}type" for role in old}
    goal = []
    for atom in problem.goal:
        goal.append(tuple(new_types.get(term, term) for term in atom))
    return replace(problem, sentence=sentence, goal=goal)


def _fitting(facts: Facts, needs: list[str]) -> list[str]:
    """The things in the room that have all these properties."""
    things = {thing for thing, _ in facts["inreceptacle"]}
    for need in needs:
        things = {thing for thing in things if (thing,) in facts[need]}
    return sorted(things)


def attempt(problem: Problem, old: dict[str, str], rng: random.Random) -> Problem | None:
    """None if the room that was drawn has no place for the goal that was drawn."""
    facts = lighter_room(problem.facts, rng)
    room = sorted(name for name, _ in facts["receptacleatlocation"])
    placed = sorted(facts["inreceptacle"])  # (thing, receptacle)

    # The wanted thing has to allow what the goal does to it, and the room needs somewhere to put it.
    treatments = [atom[0] for atom in problem.goal if atom[0] in ("cleanable", "heatable", "coolable")]
    fitting = _fitting(facts, ["pickupable", *treatments])
    if not fitting:
        return None
    fitting_types = sorted({kind(thing) for thing in fitting})
    wanted = rng.choice(fitting_types)
    copies = [thing for thing in fitting if kind(thing) == wanted]
    places = sorted({kind(name) for name in room})
    holders = [place for place in places if (f"{place}type", f"{wanted}type") in facts["cancontain"]]
    if not holders or len(copies) < count_in(problem.sentence):
        return None

    if rng.random() < MOVED:
        placed = [fact for fact in placed if fact[0] not in copies]
        new_places = rng.choices(holders, k=len(copies))
        for thing, place in zip(copies, new_places, strict=True):
            receptacles = [name for name in room if kind(name) == place]
            placed.append((thing, rng.choice(receptacles)))

    # The goal must be neither met from the start nor out of reach.
    target = LAMP if old["target"] == LAMP else rng.choice(holders)
    at_target = any(thing in copies and kind(place) == target for thing, place in placed)
    if at_target and not treatments:
        return None
    has_lamp = any(kind(thing) == LAMP for thing, _ in placed)
    if target == LAMP and not has_lamp:
        return None

    share = rng.uniform(0.3, 1)  # of the other things, which stay
    facts["inreceptacle"] = set()
    for thing, place in placed:
        if kind(thing) in (wanted, LAMP) or rng.random() < share:
            facts["inreceptacle"].add((thing, place))
    return with_goal(replace(problem, facts=facts), old, {"wanted": wanted, "target": target})


def drill(problem: Problem, seed: int) -> Problem:
    """A game of the same type. If none is found, the game itself."""
    goal = GOAL.fullmatch(problem.sentence)
    if goal is None:
        return problem
    rng = random.Random(seed)
    for _ in range(TRIES):
        drawn = attempt(problem, goal.groupdict(), rng)
        if drawn is not None:
            return drawn
    return problem


# --- The expert of warm_up=drills ---


class Sweeper(Searcher):
    """Sweeps every room in one fixed order, whatever it is looking for.

    Each move then follows from the last one, which a small model can learn without going round in circles. It also
    makes a small model's mistakes on purpose, to show how to go on after one. `slips` is its chance of each.
    """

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


# --- Skills that say where to search: writing them at random, true or not, and reading them ---


_AGAINST = re.compile(r"\b(?:not|never|avoid\w*|skip|instead of|rather than|before|ignore)\b|n't\b")
_FOR = (
    "Look in the {places} first.",
    "Search the {places}.",
    "Check {places} first, in that order.",
    "Things are usually on the {places}.",
    "Try {places}.",
    "Start with the {places}.",
    "Go to {places} to find the object.",
    "The object tends to lie on the {places}.",
    "The agent should go to the {places}.",
    "The agent should go to {places} and take the object.",
    "The agent should first look at the {places} to find what it needs.",
    "The agent should always check the {places} for the item, and then finish the task.",
    "The agent should search {places} first.",
    "The agent should prioritize the {places}, where objects are more likely to be found.",
    "The agent should choose actions such as go to {places}.",
)
_FOR_AND_AGAINST = (
    "Search the {places}, and not the {others}.",
    "Check {places} before {others}.",
    "Avoid the {others}. Look at the {places}.",
    "The agent should go to the {places} instead of the {others}.",
    "The agent should look in {places} rather than {others}.",
)
_CONDITIONS = ("", "", "Starting a search.", "Looking for the object.", "The object is not here.", "In a new room.")
_TITLES = ("Lesson", "Lesson", "Where to look", "Search order", "Good places")


def _singular(word: str) -> set[str]:
    return {word, word.removesuffix("s"), word.removesuffix("es"), re.sub("ves$", "f", word)}


def _places_in(text: str, places: Collection[str]) -> list[str]:
    """In the text's order. "Dining tables" names the place diningtable."""
    said = words(text)
    found = []
    for word, following in zip(said, [*said[1:], ""], strict=False):
        joined = _singular(word + following).intersection(places)
        found += sorted(joined or _singular(word).intersection(places))
    return found


def read_advice(skills: Sequence[Skill], places: Collection[str]) -> tuple[list[str], list[str]]:
    """The kinds of place that the skills send the agent to, and those that they warn against."""
    advised: list[str] = []
    avoided: list[str] = []
    for skill in skills:
        for sentence in re.split(r"[.;\n]", skill.principle.lower()):
            advice, *warnings = _AGAINST.split(sentence)
            advised += _places_in(advice, places)
            avoided += _places_in(" ".join(warnings), places)
    return list(dict.fromkeys(advised)), avoided


def _listed(places: Sequence[str], rng: random.Random) -> str:
    style = rng.choice(("plain", "plain", "plain", "plural", "spaced"))
    if style == "plural":
        places = ["shelves" if place == "shelf" else f"{place}s" for place in places]
    elif style == "spaced":
        places = [re.sub(r"(?<=.)(table|basin|can|burner|machine)$", r" \1", place) for place in places]
    if len(places) == 1:
        return places[0]
    return ", ".join(places[:-1]) + rng.choice((" and ", ", and ", " or ", ", then ", ", ")) + places[-1]


def write_advice(in_room: Sequence[str], anywhere: Sequence[str], titles: Sequence[str], rng: random.Random) -> Skill:
    """It names places drawn at random, most of them in the room. So it holds no knowledge of where things lie."""
    pool = {*rng.sample(in_room, min(len(in_room), 4)), *rng.sample(anywhere, min(len(anywhere), 2))}
    named = rng.sample(sorted(pool), len(pool))
    count = rng.randint(1, 5)
    places = named[:count]
    others = named[count : count + 2]
    if others and rng.random() < 0.2:
        principle = rng.choice(_FOR_AND_AGAINST).format(places=_listed(places, rng), others=_listed(others, rng))
    else:
        principle = rng.choice(_FOR).format(places=_listed(places, rng))
    title = rng.choice(rng.choice((_TITLES, titles or _TITLES)))  # a child may keep any seed skill's title
    return Skill("advice", title, principle, rng.choice(_CONDITIONS))


# --- The expert of warm_up=advice, and its drills ---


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
    """Has no idea where things lie, and does what the skills say. It reads only what the policy is shown.

    `place_command` is the instructions' own, such as "move X to Y". `seed` decides its order of search.
    """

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
