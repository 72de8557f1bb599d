"""Rules that only the paper's ablations use. ablate.py names their arms."""

import random
from dataclasses import dataclass
from typing import Any, Literal

from skillforge.library.skill import Skill
from skillforge.library.store import Library


@dataclass(kw_only=True)
class ParentRule:
    HEADING = "forging"

    parents: Literal["weak", "inverse", "uniform", "uses"] = "weak"
    """How parents are drawn. weak: by 1 - fitness. inverse: by 1 / fitness. uses: any live skill, by its uses."""


@dataclass(kw_only=True)
class Exploring:
    HEADING = "forging"

    explore: bool = True
    """In training, one of the --top-k places goes to the least-used skill. --no-explore fills them all by rank."""


def draw_parents(library: Library, middling: list[Skill], rules: Any, rng: random.Random) -> list[Skill]:
    """Distinct skills. `middling` are those that the method itself would draw from, and `rules` is forge.Rules."""
    if rules.parents == "uses":
        weights = {skill.id: float(skill.uses) for skill in library.live() if skill.uses}
    elif rules.parents == "inverse":
        weights = {skill.id: 1 / max(rules.f(skill), 0.01) for skill in middling}
    else:
        weights = {skill.id: 1.0 for skill in middling}
    by_id = {skill.id: skill for skill in library.skills}
    parents: list[Skill] = []
    while weights and len(parents) < rules.mutations:
        (drawn,) = rng.choices(list(weights), list(weights.values()))
        parents.append(by_id[drawn])
        del weights[drawn]
    return parents
