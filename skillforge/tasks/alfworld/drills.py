"""Drills for ALFWorld's warm-up: a training game with another goal, in a lighter copy of its room.

A model learns 200 games by heart. Drills never repeat, and their shorter lists cost fewer tokens for the same lesson.
"""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

from skillforge.tasks.alfworld.expert import APPLIANCES, GOAL, count_in, kind
from skillforge.tasks.alfworld.problem import Facts, Problem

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
    words = problem.sentence.rstrip(".").split()
    sentence = " ".join(new_words.get(word, word) for word in words) + "."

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
