"""Our simulator of one ALFWorld game: the rules of the official engine in Python, its quirks included.

A game file holds a PDDL problem (the facts of one room, and a goal), a PDDL domain (the rules) and a grammar (the
texts). The rules are the same in every game, so `Game` writes them out. Only the problem, and the few phrases that
changed between releases, are read from the file.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from skillforge.episodes import Step

TREATMENTS = {"clean": "isclean", "heat": "ishot", "cool": "iscool"}
AGENT = "agent1"

Atom = tuple[str, ...]  # a predicate, then its arguments
Facts = defaultdict[str, set[tuple[str, ...]]]  # predicate -> the arguments that it is true of


# --- Reading a game file ---


@dataclass(frozen=True)
class Wording:
    """What differs between the files from before ALFWorld 0.4 and the later ones."""

    place_command: str
    place_reply: str
    arrives_at_location: bool  # "loc 12" rather than "desk 1"
    help: str  # empty where the game has no such command
    appliances: dict[str, list[str]]  # "heat" -> the receptacle types that do it


@dataclass(frozen=True)
class Problem:
    """The start of a game. Things go by the names that a player sees, such as "mug 2"."""

    sentence: str
    facts: Facts
    goal: list[Atom]
    rank: dict[str, int]  # the engine lists things in the order of their PDDL ids
    wording: Wording


def find(pattern: str, text: str, what: str) -> str:
    match = re.search(pattern, text, re.DOTALL)
    if match is None:
        raise ValueError(f"it has no {what}")
    return match[1]


def read_phrase(grammar: str, rule: str) -> str:
    pattern = rf'"{rule}": \[\s*{{\s*"rhs": ("[^\n]*?")\s*}}'
    quoted = find(pattern, grammar, f"text for {rule}")
    return json.loads(quoted)


def read_sentence(grammar: str) -> str:
    return read_phrase(grammar, "task").removeprefix("Your task is to: ")


def read_wording(domain: str, grammar: str) -> Wording:
    domain = re.sub(r";.*", "", domain.lower())  # later files turn the plain sink off with a comment
    appliances = {}
    for verb in TREATMENTS:
        precondition = find(rf"\(:action {verb}object(.*?):effect", domain, f"rule for {verb}")
        appliances[verb] = re.findall(r"\(receptacletype \?r (\w+)\)", precondition)
    return Wording(
        place_command=find(r'action PutObject {\s*template :: "(.*?)"', grammar, "command for placing"),
        place_reply=read_phrase(grammar, "PutObject.feedback").replace(".name}", "}"),
        arrives_at_location="{lend.name}" in read_phrase(grammar, "GotoLocation.feedback"),
        help=read_phrase(grammar, "help.feedback").lstrip("\n") if "action help" in grammar else "",
        appliances=appliances,
    )


def read_atoms(pddl: str) -> list[Atom]:
    """The innermost brackets, leaving out the variable lists of `exists`."""
    return [tuple(inside.split()) for inside in re.findall(r"\(([\w=][^()]*)\)", pddl)]


def name_things(ids: list[str]) -> dict[str, str]:
    """Map "mug_bar_<coordinates>" to "mug 2". Numbers count down within a kind."""
    kinds = {}
    for thing in ids:
        if "_bar_" in thing:
            kind = thing.split("_bar_")[0]
            if "basin" in thing:  # "sink_bar_<coordinates>_bar_sinkbasin"
                kind += "basin"
            kinds[thing] = kind
    remaining = Counter(kinds.values())
    names = {}
    for thing, kind in kinds.items():
        names[thing] = f"{kind} {remaining[kind]}"
        remaining[kind] -= 1
    return names


def read_problem(file: dict[str, Any]) -> Problem:
    pddl = re.sub(r";.*", "", file["pddl_problem"].lower())
    _, _, after_init = pddl.partition("(:init")
    start, _, after_goal = after_init.partition("(:goal")
    start = re.sub(r"\(=\s*\([^()]*\)", "", start)  # distances and costs matter only to a planner
    atoms = read_atoms(start)

    goal_text, _, _ = after_goal.partition("(:metric")
    goal = read_atoms(goal_text)
    if not goal or re.search(r"\((or|forall|imply)\b|\(not\s*\([^=]", after_goal):
        raise ValueError("its goal is not a conjunction of facts")
    goal.sort(key=lambda atom: atom[0] == "=")  # an inequality can be tested only once both sides are bound

    mentioned: set[str] = set()
    for atom in atoms:
        mentioned.update(atom[1:])
    ids = sorted(mentioned)
    names = name_things(ids)
    rank = {names.get(thing, thing): position for position, thing in enumerate(ids)}

    facts: Facts = defaultdict(set)
    for predicate, *things in atoms:
        arguments = [names.get(thing, thing) for thing in things]
        facts[predicate].add(tuple(arguments))
    agents = [agent for agent, _ in facts["atlocation"]]
    if agents != [AGENT]:
        raise ValueError("it has no starting place")

    wording = read_wording(file["pddl_domain"], file["grammar"])
    return Problem(read_sentence(file["grammar"]), facts, goal, rank, wording)


# --- Playing it ---


OPPOSITES = {"ishot": "iscool", "iscool": "ishot"}
NOTHING = "Nothing happens."


def satisfied(goal: Sequence[Atom], facts: Facts, bound: dict[str, str]) -> bool:
    """Whether some choice of the ?variables makes every atom true. In these goals "=" always stands under `not`."""
    if not goal:
        return True
    atom = goal[0]
    rest = goal[1:]
    predicate = atom[0]
    terms = tuple([bound.get(term, term) for term in atom[1:]])
    if predicate == "=":
        return terms[0] != terms[1] and satisfied(rest, facts, bound)
    if not any(term.startswith("?") for term in terms):
        return terms in facts[predicate] and satisfied(rest, facts, bound)
    matches = list(facts[predicate])
    for position, term in enumerate(terms):
        if not term.startswith("?"):
            matches = [fact for fact in matches if fact[position] == term]
    for fact in matches:
        choice = dict(zip(terms, fact, strict=True))
        if satisfied(rest, facts, bound | choice):
            return True
    return False


def listing(names: Sequence[str], article: str = "a ") -> str:
    items = [article + name for name in names]
    if not items:
        return "nothing"
    if len(items) == 1:
        return items[0]
    return ", ".join(items[:-1]) + ", and " + items[-1]


class Game:
    """One play of one game. The state is a set of facts, and each command is a method that returns its reply."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.wording = problem.wording
        self.location_of = {fact[0]: fact[1] for fact in problem.facts["receptacleatlocation"]}
        types = problem.facts["objecttype"] | problem.facts["receptacletype"]
        self.type_of = {fact[0]: fact[1] for fact in types}
        self.receptacles = self.in_order(list(self.location_of))
        self.reset()

    def reset(self) -> Step:
        copied = {predicate: set(rows) for predicate, rows in self.problem.facts.items()}
        self.facts: Facts = defaultdict(set, copied)
        _, self.location = next(iter(self.facts["atlocation"]))
        self.held: str | None = None
        room = self.look(visible=self.receptacles)
        return self.report(f"-= Welcome to TextWorld, ALFRED! =-\n\n{room}\n\nYour task is to: {self.problem.sentence}")

    def step(self, action: str) -> Step:
        command = self.commands.get(action.strip())
        observation = command() if command else NOTHING
        return self.report(observation)

    def report(self, observation: str) -> Step:
        self.commands = dict(self.admissible())
        won = satisfied(self.problem.goal, self.facts, {})
        return Step(observation, sorted(self.commands), done=won, success=won, score=float(won))

    def true(self, predicate: str, *things: str) -> bool:
        return things in self.facts[predicate]

    def in_order(self, things: list[str]) -> list[str]:
        return sorted(things, key=self.problem.rank.__getitem__)

    def things(self, predicate: str, where: str) -> list[str]:
        return self.in_order([thing for thing, place in self.facts[predicate] if place == where])

    def closed(self, receptacle: str) -> bool:
        return self.true("openable", receptacle) and not self.true("opened", receptacle)

    def admissible(self) -> Iterator[tuple[str, Callable[[], str]]]:
        """Each command that works now, with the call that carries it out."""
        yield "look", self.look
        yield "inventory", self.inventory
        if self.wording.help:
            yield "help", lambda: self.wording.help
        for receptacle in self.receptacles:
            if self.location_of[receptacle] == self.location:  # several can share a location
                yield from self.admissible_at(receptacle)
            else:
                yield f"go to {receptacle}", partial(self.go, receptacle)
        if self.held is None:
            return
        yield f"examine {self.held}", partial(self.describe_object, self.held)
        if self.type_of[self.held] in ("knifetype", "butterknifetype"):
            for thing in self.things("objectatlocation", self.location):
                if self.true("sliceable", thing):
                    yield f"slice {thing} with {self.held}", partial(self.slice, thing)

    def admissible_at(self, receptacle: str) -> Iterator[tuple[str, Callable[[], str]]]:
        held = self.held
        closed = self.closed(receptacle)
        kind = self.type_of[receptacle]
        yield f"examine {receptacle}", partial(self.describe_receptacle, receptacle)
        if closed:
            yield f"open {receptacle}", partial(self.open, receptacle)
        elif self.true("openable", receptacle):
            yield f"close {receptacle}", partial(self.close_door, receptacle)
        for thing in self.things("inreceptacle", receptacle):
            if self.true("toggleable", thing):
                yield f"use {thing}", partial(self.use, thing)
            if held is None and not closed and self.true("pickupable", thing):
                yield f"take {thing} from {receptacle}", partial(self.take, thing, receptacle)
        if held is None:
            return
        if not closed and self.true("cancontain", kind, self.type_of[held]):
            command = self.wording.place_command.format(o=held, r=receptacle)
            yield command, partial(self.place, held, receptacle)
        for verb, appliances in self.wording.appliances.items():  # these work through a closed door
            if kind in appliances and self.true(f"{verb}able", held):
                yield f"{verb} {held} with {receptacle}", partial(self.treat, verb, held, receptacle)

    def go(self, receptacle: str) -> str:
        self.location = self.location_of[receptacle]
        self.facts["atlocation"] = {(AGENT, self.location)}
        where = self.location if self.wording.arrives_at_location else receptacle
        return f"You arrive at {where}. {self.describe_receptacle(receptacle)}"

    def open(self, receptacle: str) -> str:
        self.facts["opened"].add((receptacle,))
        return f"You open the {receptacle}. {self.describe_receptacle(receptacle)}"

    def close_door(self, receptacle: str) -> str:  # not `close`, which the rollout calls when an episode ends
        self.facts["opened"].discard((receptacle,))
        return f"You close the {receptacle}."

    def take(self, thing: str, receptacle: str) -> str:
        self.held = thing
        self.facts["holds"] = {(AGENT, thing)}
        self.facts["inreceptacle"].discard((thing, receptacle))  # it stays in any other receptacle that lists it
        self.facts["takenfrom"].add((thing, receptacle))
        self.facts["objectatlocation"].discard((thing, self.location))
        return f"You pick up the {thing} from the {receptacle}."

    def place(self, thing: str, receptacle: str) -> str:
        self.held = None
        self.facts["holds"] = set()
        self.facts["inreceptacle"].add((thing, receptacle))
        self.facts["takenfrom"].discard((thing, receptacle))
        self.facts["objectatlocation"].add((thing, self.location))
        return self.wording.place_reply.format(o=thing, r=receptacle)

    def treat(self, verb: str, thing: str, appliance: str) -> str:
        state = TREATMENTS[verb]
        self.facts[state].add((thing,))
        if state in OPPOSITES:
            self.facts[OPPOSITES[state]].discard((thing,))
        return f"You {verb} the {thing} using the {appliance}."

    def use(self, lamp: str) -> str:
        self.facts["istoggled"].add((lamp,))  # goals and texts ask whether it was ever switched, so it never goes off
        return f"You turn on the {lamp}."

    def slice(self, thing: str) -> str:
        self.facts["issliced"].add((thing,))
        return f"You sliced the {thing} with the {self.held}."

    def inventory(self) -> str:
        return f"You are carrying: a {self.held}." if self.held else "You are not carrying anything."

    def look(self, visible: Sequence[str] = ()) -> str:
        """Only the opening text passes `visible`: the engine's own `look` sees nothing from the middle of the room."""
        faced = self.things("receptacleatlocation", self.location)
        if not faced:
            return f"You are in the middle of a room. Looking quickly around you, you see {listing(visible)}."
        # The engine knows that a thing is not in a receptacle only once it has been taken out of it.
        beside = []
        for thing in self.things("objectatlocation", self.location):
            for receptacle in faced:
                if self.true("takenfrom", thing, receptacle):
                    beside.append(thing)
        return f"You are facing the {listing(faced, article='')}. Next to it, you see {listing(beside)}."

    def describe_receptacle(self, receptacle: str) -> str:
        if self.closed(receptacle):
            return f"The {receptacle} is closed."
        contents = listing(self.things("inreceptacle", receptacle))
        if self.true("openable", receptacle):
            return f"The {receptacle} is open. In it, you see {contents}."
        return f"On the {receptacle}, you see {contents}."

    def describe_object(self, thing: str) -> str:
        if self.true("isreceptacleobject", thing):
            contents = listing(self.things("inreceptacleobject", thing))
            return f"This is a normal {thing}. In it, you see {contents}."
        states = [state for state in ("hot", "cool", "clean") if self.true(f"is{state}", thing)]
        adjectives = " and ".join(states)
        if self.true("issliced", thing):
            adjectives = f"{adjectives} sliced".strip()
        if adjectives == "cool":
            adjectives = "cold"
        if adjectives:
            return f"This is a {adjectives} {thing}."
        if self.true("istoggled", thing):
            return f"This {thing} is on."
        return f"There's nothing special about {thing}."
