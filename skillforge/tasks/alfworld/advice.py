"""Skills that say where to search: writing them at random, true or not, and reading them."""

import random
import re
from collections.abc import Collection, Sequence

from skillforge.skills import Skill
from skillforge.text import words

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
