"""Reading an ALFWorld game file.

A game file holds a PDDL problem (the facts of one room, and a goal), a PDDL domain (the rules) and a grammar (the
texts). The rules are the same in every game, so game.py writes them out in Python. Only the problem, and the few
phrases that changed between releases, are read from the file.
"""

from __future__ import annotations

import json
import re
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

TREATMENTS = {"clean": "isclean", "heat": "ishot", "cool": "iscool"}
AGENT = "agent1"

Atom = tuple[str, ...]  # a predicate, then its arguments
Facts = defaultdict[str, set[tuple[str, ...]]]  # predicate -> the arguments that it is true of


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
