"""Drills for ALFWorld's warm-up: a training game with another goal, in a lighter copy of its room.

A model learns 200 games by heart. Drills never repeat, and their shorter lists cost fewer tokens for the same lesson.
"""

import random
from collections import defaultdict
from dataclasses import replace

from skillforge.tasks.alfworld_expert import APPLIANCES, GOAL, kind
from skillforge.tasks.alfworld_game import Facts, Problem

LAMP = "desklamp"
KEPT_TYPES = 0.8  # the chance that a type of receptacle stays
MOVED = 0.3  # the chance that the wanted things are put elsewhere
TRIES = 20


def lighter_room(facts: Facts, rng: random.Random) -> Facts:
    """Some types of receptacle go, and so do the high numbers. What they held goes with them."""
    types = sorted({kind(receptacle) for receptacle, _ in facts["receptacleatlocation"]})
    kept = [place for place in types if rng.random() < KEPT_TYPES or place in APPLIANCES.values()]
    highest = rng.choice((2, 3, 4, 6, 9, 14))
    room = {f"{place} {number}" for place in kept for number in range(1, highest + 1)}
    return defaultdict(set, facts) | {
        "receptacleatlocation": {fact for fact in facts["receptacleatlocation"] if fact[0] in room},
        "inreceptacle": {fact for fact in facts["inreceptacle"] if fact[1] in room},
    }


def with_goal(problem: Problem, old: dict[str, str], new: dict[str, str]) -> Problem:
    """`old` and `new` name the "wanted" thing and its "target"."""
    words, types = {old[role]: new[role] for role in old}, {f"{old[role]}type": f"{new[role]}type" for role in old}
    sentence = " ".join(words.get(word, word) for word in problem.sentence.rstrip(".").split()) + "."
    return replace(problem, sentence=sentence, goal=[tuple(types.get(x, x) for x in atom) for atom in problem.goal])


def attempt(problem: Problem, old: dict[str, str], rng: random.Random) -> Problem | None:
    """None if the room that was drawn has no place for the goal that was drawn."""
    facts = lighter_room(problem.facts, rng)
    room, placed = sorted(name for name, _ in facts["receptacleatlocation"]), sorted(facts["inreceptacle"])
    needs = ["pickupable", *(atom[0] for atom in problem.goal if atom[0] in ("cleanable", "heatable", "coolable"))]
    fitting = sorted({thing for thing, _ in placed if all((thing,) in facts[need] for need in needs)})
    if not fitting:
        return None
    wanted = rng.choice(sorted(set(map(kind, fitting))))
    copies = [thing for thing in fitting if kind(thing) == wanted]
    holders = sorted({kind(name) for name in room if (f"{kind(name)}type", f"{wanted}type") in facts["cancontain"]})
    if not holders or len(copies) < 1 + ("two" in problem.sentence.split()):
        return None

    if rng.random() < MOVED:
        placed = [fact for fact in placed if fact[0] not in copies]
        for thing, place in zip(copies, rng.choices(holders, k=len(copies)), strict=True):
            placed.append((thing, rng.choice([name for name in room if kind(name) == place])))
    target = LAMP if old["target"] == LAMP else rng.choice(holders)
    done_already = len(needs) == 1 and any(thing in copies and kind(place) == target for thing, place in placed)
    if done_already or (target == LAMP and not any(kind(thing) == LAMP for thing, _ in placed)):
        return None

    share = rng.uniform(0.3, 1)
    facts["inreceptacle"] = {fact for fact in placed if kind(fact[0]) in (wanted, LAMP) or rng.random() < share}
    return with_goal(replace(problem, facts=facts), old, {"wanted": wanted, "target": target})


def drill(problem: Problem, seed: int) -> Problem:
    """A game of the same type. If none is found, the game itself."""
    rng, goal = random.Random(seed), GOAL.fullmatch(problem.sentence)
    attempts = (attempt(problem, goal.groupdict(), rng) for _ in range(TRIES) if goal)
    return next(filter(None, attempts), problem)
