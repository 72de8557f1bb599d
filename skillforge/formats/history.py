"""A library's history as SkillFurnace has it: snapshots, and retirement events. The report shows them too."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from skillforge.skills import Library, Skill

Record = dict[str, Any]

WAS_GOOD = 0.7  # delayed obsolescence: fitness reached this,
NOW_BAD = 0.4  # and later fell below this


def identity(skill: Skill) -> Record:
    keys = ("title", "principle", "when_to_apply", "task_type", "generation", "parent")
    return {"skill_id": skill.id} | {key: getattr(skill, key) for key in keys}


def standing(skill: Skill, min_uses: int) -> Record:
    lift = skill.lift.interval()
    return {
        "state": skill.state,
        "uses": skill.uses,
        "successes": skill.successes,
        "fitness": skill.fitness(min_uses),
        "lift": dict(zip(("estimate", "low", "high"), lift, strict=True)) if lift else None,
    }


def snapshot_rows(snapshots: dict[int, Library], min_uses: int) -> list[Record]:
    """A retired skill has its last row in the first snapshot that shows it retired."""
    rows = []
    gone: set[str] = set()
    for step, library in snapshots.items():
        present = [skill for skill in library.skills if skill.id not in gone]
        rows += [{"step": step} | identity(skill) | standing(skill, min_uses) for skill in present]
        gone |= {skill.id for skill in library.in_state("retired")}
    return rows


def own_events(snapshots: dict[int, Library]) -> list[Record]:
    """What happened before the first snapshot is at step 0, whatever an earlier run's steps were."""
    earlier = len(snapshots[min(snapshots)].events)
    events = snapshots[max(snapshots)].events
    return [event | {"step": 0} for event in events[:earlier]] + events[earlier:]


def _went_stale(fitnesses: list[float]) -> bool:
    return any(fitness >= WAS_GOOD and min(fitnesses[place:]) < NOW_BAD for place, fitness in enumerate(fitnesses))


def _grouped(records: list[Record], key: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def retirement_events(snapshots: dict[int, Library], min_uses: int) -> list[Record]:
    library = snapshots[max(snapshots)]
    events = _grouped(own_events(snapshots), "skill")
    rows = _grouped(snapshot_rows(snapshots, min_uses), "skill_id")
    children = _grouped([identity(skill) for skill in library.skills], "parent")

    def retirement(skill: Skill) -> Record:
        changes = events[skill.id]
        history = rows[skill.id]
        last = next((event for event in changes if event["to"] == "retired"), {"step": 0, "reason": "not recorded"})
        measured = [row["fitness"] for row in history if row["uses"] >= min_uses]  # below that, 0.5 is a placeholder
        family = [child["skill_id"] for child in children[skill.parent]] if skill.parent else []
        return identity(skill) | {
            "siblings": [other for other in family if other != skill.id],
            "birth_step": next((event["step"] for event in changes if event["from"] is None), 0),
            "retirement_step": last["step"],
            "reason": last["reason"],
            "peak_fitness": max(measured, default=None),
            "final_fitness": measured[-1] if measured else None,
            "once_stable": any("stable" in (event["from"], event["to"]) for event in changes),
            "delayed_obsolescence": _went_stale(measured),
            "failure_category": None,
            "flaw": None,
            "label_source": None,
            "fitness_history": [{key: row[key] for key in ("step", *standing(skill, min_uses))} for row in history],
            "transitions": [{key: event[key] for key in ("step", "from", "to", "reason")} for event in changes],
        }

    return sorted(map(retirement, library.in_state("retired")), key=lambda event: event["retirement_step"])


def broken_rules(
    trajectories: list[Record], rows: list[Record], retirements: list[Record], steps: list[int]
) -> list[str]:
    """The paper's two integrity rules."""
    present = {(row["step"], row["skill_id"]) for row in rows}
    used = sorted({skill_id for record in trajectories for skill_id in record["skill_ids"]})
    broken = []
    for skill_id in used:
        if (0, skill_id) not in present:
            broken.append(f"{skill_id} is used in SFT but is not in snapshot 0")
    for event in retirements:
        for step in steps:
            if event["birth_step"] <= step <= event["retirement_step"] and (step, event["skill_id"]) not in present:
                broken.append(f"{event['skill_id']} lived at step {step} but is not in that snapshot")
    return broken


def summarise(retirements: list[Record]) -> Record:
    """The paper's figures. Skills that left before the first step have no life to measure, and are counted apart."""
    lived = [event for event in retirements if event["retirement_step"] > 0]
    measured = [event for event in lived if event["peak_fitness"] is not None]
    columns = {
        "mean_peak_fitness": [event["peak_fitness"] for event in measured],
        "mean_fitness_drop": [event["peak_fitness"] - event["final_fitness"] for event in measured],
        "mean_lifespan_steps": [event["retirement_step"] - event["birth_step"] for event in lived],
        "share_once_stable": [event["once_stable"] for event in lived],
        "share_delayed_obsolescence": [event["delayed_obsolescence"] for event in lived],
    }
    counts = {"retired_before_step_1": len(retirements) - len(lived), "retired_in_the_run": len(lived)}
    return counts | {name: fmean(values) if values else None for name, values in columns.items()}
