"""A library as a table for the terminal."""

from skillforge.library.contest_record import Contest
from skillforge.library.skill import Skill
from skillforge.library.store import Library


def _one_line(skill: Skill) -> str:
    return " ".join(f"{skill.title}: {skill.principle}".split())


def _best_first(skill: Skill) -> tuple[bool, float, float]:
    return skill.state == "retired", -skill.lift.z, -skill.fitness()


def describe_library(library: Library) -> list[str]:
    """Best first. The lift has a column if it was measured."""
    skills = sorted(library.skills, key=_best_first)
    columns = {
        "id": [skill.id for skill in skills],
        "state": [skill.state for skill in skills],
        "fitness": [f"{skill.fitness():.2f}" for skill in skills],
        "C/U": [f"{round(skill.successes, 1)}/{skill.uses}" for skill in skills],
        "lift [95% interval]": [skill.lift.describe() for skill in skills],
        "parent": [skill.parent or "-" for skill in skills],
        "type": [skill.task_type or "general" for skill in skills],
        "skill": [_one_line(skill) for skill in skills],
    }
    if not any(skill.lift.weight for skill in skills):
        del columns["lift [95% interval]"]
    padded = []
    for heading, cells in columns.items():
        width = max(map(len, [heading, *cells]))
        padded.append([cell.ljust(width) for cell in [heading, *cells]])
    return ["  ".join(row).rstrip() for row in zip(*padded, strict=True)]


def describe_contest(contest: Contest) -> str:
    rival = f"with {contest.rival}" if contest.rival else "without"
    own = f"{round(contest.wins, 1)}/{contest.episodes} wins with it"
    return f"{own}, {round(contest.rival_wins, 1)}/{contest.rival_episodes} {rival}, in {contest.groups} groups"


def describe_winners(library: Library) -> list[str]:
    """Each skill that won its contest, below its parent."""
    by_id = {skill.id: skill for skill in library.skills}
    lines = []
    for skill in library.skills:
        if skill.contest and skill.contest.result == "won":
            lines.append(f"{skill.id} won its contest: {describe_contest(skill.contest)}")
            if skill.parent in by_id:
                lines.append(f"  was: {_one_line(by_id[skill.parent])}")
            lines.append(f"  {'now' if skill.parent else 'new'}: {_one_line(skill)}")
    return lines
