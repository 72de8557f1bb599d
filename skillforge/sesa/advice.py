"""Cards for the scattered almanac's warm-up. Some tell the solver to put the verb in its query, and the others do not.

The wordings are model-written, in the manner of a small teacher's cards.
"""

import random
from collections.abc import Sequence

from skillforge.skills import Skill

_ADD_THE_VERB = (
    "Put the name and the question's verb in the query.",
    "Search for the name together with what that person did.",
    "Search with the key words. Query: [name] {verb}",
    "The agent should add the action from the question to its search.",
    "The agent should include the relationship in the search query, and not only the name.",
    "The agent should search for the whole question.",
    "The agent should search for the name of the person that [name] {verb}.",
    'The agent should search for "[name] {verb}".',
    'The agent should use a query with the word "{verb}" in it.',
    "The agent should look up the person whom [name] {verb}.",
)
_OTHERS = (
    "Search for the name alone.",
    "Leave the question's verb out of the query.",
    "Keep the search short. Query: [name]",
    "The agent should read each passage of its search with care.",
    "The agent should include the name of the person in the search query.",
    "The agent should answer the whole question.",
    "The agent should identify the name of the person that [name] {verb}.",
    'The agent should search for "[name]".',
    "The agent should not confuse [name] with the person who was {verb}.",
    "The agent should answer with the person whom [name] {verb}.",
)
_CONFUSIONS = ("", " Usual confusion: The agent gives the wrong person.", " Usual confusion: Who {verb} [name].")
_CONDITIONS = ("", "", "The question asks for a name.", "The question says {verb}.")
_TITLES = ("Lesson", "Lesson", "Finding a person", "Who did what")


def write_card(adds_verb: bool, verbs: Sequence[str], rng: random.Random) -> Skill:
    """Its verb is only an example, and seldom that of the question."""
    verb = rng.choice(verbs)
    principle = rng.choice(_ADD_THE_VERB if adds_verb else _OTHERS) + rng.choice(_CONFUSIONS)
    return Skill("advice", rng.choice(_TITLES), principle.format(verb=verb), rng.choice(_CONDITIONS).format(verb=verb))
