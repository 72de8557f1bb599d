"""A tiny invented ALFWorld data set, so that the benchmark is tested without the official files.

The files hold only the parts that the simulator reads. The official engine could not play them.
"""

import json
from pathlib import Path

SPLITS = ("train", "valid_train", "valid_seen", "valid_unseen")

# A name here is the one that a player sees. The two shelves share a location, and so do sink and basin.
RECEPTACLES = {
    "cabinet 1": 1,
    "cabinet 2": 2,
    "countertop 1": 3,
    "desk 1": 4,
    "fridge 1": 5,
    "microwave 1": 6,
    "shelf 1": 7,
    "shelf 2": 7,
    "sink 1": 8,
    "sinkbasin 1": 8,
}
OBJECTS = {
    "apple 1": "countertop 1",
    "book 1": "shelf 2",
    "desklamp 1": "desk 1",
    "knife 1": "countertop 1",
    "mug 1": "cabinet 2",
    "pen 1": "desk 1",
    "pen 2": "desk 1",
}
PROPERTIES = {
    "openable": ["cabinet 1", "cabinet 2", "fridge 1", "microwave 1"],
    "pickupable": ["apple 1", "book 1", "knife 1", "mug 1", "pen 1", "pen 2"],
    "cleanable": ["apple 1", "mug 1"],
    "heatable": ["apple 1", "mug 1"],
    "coolable": ["apple 1", "mug 1"],
    "sliceable": ["apple 1"],
    "toggleable": ["desklamp 1"],
    "isReceptacleObject": ["mug 1"],
}


def placed(thing, place, condition="", variable="?o"):
    facts = f"(objectType {variable} {thing}Type) (receptacleType ?r {place}Type) (inReceptacle {variable} ?r)"
    return f"(exists ({variable} - object) (and {facts} {condition}))"


def somewhere(condition):
    return f"(exists (?r - receptacle) {condition})"


SECOND_PEN = placed("pen", "cabinet", "(not (= ?o ?o2))", variable="?o2")
LAMP_AND_BOOK = """
    (exists (?lamp - object ?r - receptacle ?a - agent ?l - location)
        (and (objectType ?lamp desklampType) (isToggled ?lamp) (inReceptacle ?lamp ?r)
             (receptacleAtLocation ?r ?l) (atLocation ?a ?l)))
    (exists (?o - object ?a - agent) (and (objectType ?o bookType) (holds ?a ?o)))"""
GAMES = {  # the start of the task folder's name: sentence, goal
    "pick_and_place_simple": ("put some book on desk.", somewhere(placed("book", "desk"))),
    "look_at_obj_in_light": ("look at book under the desklamp.", LAMP_AND_BOOK),
    "pick_clean_then_place_in_recep": ("put a clean mug in shelf.", somewhere(placed("mug", "shelf", "(isClean ?o)"))),
    "pick_heat_then_place_in_recep": ("put a hot apple in fridge.", somewhere(placed("apple", "fridge", "(isHot ?o)"))),
    "pick_cool_then_place_in_recep": (
        "cool some mug and put it in desk.",
        somewhere(placed("mug", "desk", "(isCool ?o)")),
    ),
    "pick_two_obj_and_place": (
        "find two pen and put them in cabinet.",
        somewhere(placed("pen", "cabinet", SECOND_PEN)),
    ),
}


def pddl_id(name):
    kind, number = name.split()
    if kind == "sinkbasin":
        return "Sink_bar_0_bar_SinkBasin"
    return f"{kind.title()}_bar_{9 - int(number)}"  # numbers count down in id order


def type_of(name):
    return name.split()[0] + "Type"


def problem(goal, objects):
    facts = ["(= (total-cost) 0)", f"(atLocation agent1 {pddl_id('loc 9')})"]
    for receptacle, location in RECEPTACLES.items():
        facts.append(f"(receptacleType {pddl_id(receptacle)} {type_of(receptacle)})")
        facts.append(f"(receptacleAtLocation {pddl_id(receptacle)} {pddl_id(f'loc {location}')})")
        allowed = ["apple 1", "mug 1"] if receptacle in ("fridge 1", "microwave 1") else PROPERTIES["pickupable"]
        facts += [f"(canContain {type_of(receptacle)} {type_of(thing)})" for thing in allowed]
    for thing, places in objects.items():
        facts.append(f"(objectType {pddl_id(thing)} {type_of(thing)})")
        for receptacle in places.split(", "):
            facts.append(f"(inReceptacle {pddl_id(thing)} {pddl_id(receptacle)})")
            facts.append(f"(objectAtLocation {pddl_id(thing)} {pddl_id(f'loc {RECEPTACLES[receptacle]}')})")
    for predicate, things in PROPERTIES.items():
        facts += [f"({predicate} {pddl_id(thing)})" for thing in things]
    return "(define (problem tiny)\n(:init\n" + "\n".join(facts) + f")\n(:goal (and {goal})))"


def domain(wording):
    sink = "(receptacleType ?r SinkType)" if wording == "put" else "; (receptacleType ?r SinkType)"
    return f"""(define (domain tiny)
        (:action CleanObject :precondition (or {sink}
            (receptacleType ?r SinkBasinType)) :effect (isClean ?o))
        (:action HeatObject :precondition (receptacleType ?r MicrowaveType) :effect (isHot ?o))
        (:action CoolObject :precondition (receptacleType ?r FridgeType) :effect (isCool ?o)))"""


def grammar(sentence, wording):
    verb, preposition, arrival = {"put": ("put", "in/on", "lend"), "move": ("move", "to", "r")}[wording]
    texts = {
        "task": f"Your task is to: {sentence}",
        "GotoLocation.feedback": f"You arrive at {{{arrival}.name}}.",
        "PutObject.feedback": f"You {verb} the {{o.name}} {preposition} the {{r.name}}.",
    }
    actions = f'action PutObject {{ template :: "{verb} {{o}} {preposition} {{r}}"; }}'
    if wording == "move":
        texts["help.feedback"] = "\nSome advice.\n"
        actions += ' action help { template :: "help"; }'
    return json.dumps({rule: [{"rhs": text}] for rule, text in texts.items()}, indent=1) + "\n" + actions


def write_game(trial, kind, wording="move", moved=None, solvable=True):
    """One game file in the folder `trial`. `moved` gives objects other receptacles: {"mug 1": "shelf 1, shelf 2"}."""
    sentence, goal = GAMES[kind]
    game = {
        "pddl_domain": domain(wording),
        "grammar": grammar(sentence, wording),
        "pddl_problem": problem(goal, OBJECTS | (moved or {})),
        "solvable": solvable,
    }
    trial.mkdir(parents=True, exist_ok=True)
    (trial / "game.tw-pddl").write_text(json.dumps(game))


def write_games(folder, wording="move"):
    """One game of each type in each split, in the wording "move" or "put". Returns the json_2.1.1 folder."""
    root = Path(folder) / "json_2.1.1"
    for split in SPLITS:
        for kind in GAMES:
            write_game(root / split / f"{kind}-Tiny" / "trial_1", kind, wording)
    return root
