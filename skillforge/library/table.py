"""A library as a table for the terminal."""

from skillforge.library.skill import Skill
from skillforge.library.store import Library


def _best_first(skill: Skill) -> tuple[bool, float, float]:
    return skill.state == "retired", -skill.lift.z, -skill.fitness()


def describe_library(library: Library) -> list[str]:
    """Best first. The lift has a column if it was measured."""
    skills = sorted(library.skills, key=_best_first)
    columns = {
        "id": [skill.id for skill in skills],
        "state": [skill.state for skill in skills],
        "fitness": [f"{skill.fitness():.2f}" for skill in skills],
        "C/U": [f"{skill.successes}/{skill.uses}" for skill in skills],
        "lift [95% interval]": [skill.lift.describe() for skill in skills],
        "parent": [skill.parent or "-" for skill in skills],
        "type": [skill.task_type or "general" for skill in skills],
        "skill": [" ".join(f"{skill.title}: {skill.principle}".split()) for skill in skills],
    }
    if not any(skill.lift.weight for skill in skills):
        del columns["lift [95% interval]"]
    padded = []
    for heading, cells in columns.items():
        width = max(map(len, [heading, *cells]))
        padded.append([cell.ljust(width) for cell in [heading, *cells]])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]
