"""What the page, report.html, shows of each run."""

from collections import Counter, defaultdict
from difflib import SequenceMatcher
from functools import cache
from typing import Any

import jinja2

from skillforge.masking import without_secrets
from skillforge.reporting import figures, furnace
from skillforge.reporting.reading import Record, Run, latest_success, progress
from skillforge.skills import Skill, describe_contest
from skillforge.stages import Stage
from skillforge.text import shorten

QUESTIONS_SHOWN = 12
EPISODES_SHOWN = 4  # wins, and as many losses


def changes(before: str, after: str) -> list[tuple[str, str]]:
    """The words of both texts, in runs that are `kept`, `removed` or `added`."""
    old = before.split()
    new = after.split()
    runs = []
    for kind, start, stop, new_start, new_stop in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "equal":
            runs.append(("kept", " ".join(old[start:stop])))
        else:
            runs.append(("removed", " ".join(old[start:stop])))
            runs.append(("added", " ".join(new[new_start:new_stop])))
    return [(kind, text) for kind, text in runs if text]


def sample_episodes(stage: Stage) -> list[Record]:
    """Some wins and some others, spread from the run's first to its last."""
    played = stage.log("samples.jsonl") or stage.log("episodes.jsonl")
    chosen = set()
    for won in (True, False):
        places = [place for place, episode in enumerate(played) if episode["success"] == won]
        if places:
            chosen |= {places[part * (len(places) - 1) // (EPISODES_SHOWN - 1)] for part in range(EPISODES_SHOWN)}
    return [played[place] for place in sorted(chosen)]


def _fitness_history(stage: Stage) -> dict[str, list[tuple[int, float]]]:
    points = defaultdict(list)
    for row in furnace.snapshot_rows(stage.snapshots, stage.min_uses):
        if row["uses"] >= stage.min_uses:
            points[row["skill_id"]].append((row["step"], row["fitness"]))
    return points


def _seconds_by_phase(stage: Stage) -> Counter[str]:
    seconds: Counter[str] = Counter()
    for row in stage.metrics:
        seconds.update({key.removesuffix("_seconds"): value for key, value in row.items() if key.endswith("_seconds")})
    return seconds


def describe_staleness(retirements: list[Record]) -> str:
    """The paper's figure for skills that go stale. A contender that lost its contest was never in the library."""
    lived = [event for event in retirements if event["retirement_step"] > 0 and not _never_got_in(event)]
    if not lived:
        return ""
    stable = sum(event["once_stable"] for event in lived)
    return f"{stable} of {len(lived)} retired skills ({stable / len(lived):.0%}) had once been stable"


def _never_got_in(retirement: Record) -> bool:
    return any((change["from"], change["to"]) == ("contender", "retired") for change in retirement["transitions"])


def details(run: Run) -> Record:
    """One run's skills, episodes and time."""
    stage = run.main
    skills = run.library.skills
    by_id = {skill.id: skill for skill in skills}
    children = defaultdict(list)
    lifts = {}
    for skill in skills:
        children[skill.parent].append(skill)
        interval = skill.lift.interval()
        if interval:
            lifts[skill.id] = interval
    retirements = furnace.retirement_events(stage.snapshots, stage.min_uses) if stage.snapshots else []
    events = furnace.own_events(stage.snapshots) if stage.snapshots else []
    posed = stage.log("posed.jsonl")

    def rank(skill: Skill) -> tuple[bool, bool, float]:
        measure = lifts[skill.id][0] if skill.id in lifts else skill.fitness(stage.min_uses)
        return skill.state == "retired", skill.id not in lifts, -measure

    return {
        "run": run,
        "skills": sorted(skills, key=rank),
        "by_id": by_id,
        "lifts": lifts,
        "widest_lift": max((abs(edge) for interval in lifts.values() for edge in interval), default=1),
        "history": _fitness_history(stage),
        "last_step": max(stage.snapshots, default=0),
        "roots": [skill for skill in skills if (children[skill.id] or skill.contest) and skill.parent not in by_id],
        "children": children,
        "born": {event["skill"]: event["step"] for event in events if event["from"] is None},
        "replies": Counter(row["outcome"] for row in stage.log("teacher.jsonl")),
        "retirements": retirements,
        "summary": furnace.summarise(retirements),
        "staleness": describe_staleness(retirements),
        "episodes": sample_episodes(stage),
        "questions": posed[:: len(posed) // QUESTIONS_SHOWN + 1],
        "mix_pictures": figures.draw_mixes(stage) + figures.draw_analyses(run),
        "seconds": _seconds_by_phase(stage),
        "skill_pictures": figures.draw_states(stage) + figures.draw_skills(skills, stage.min_uses),
        "time_pictures": figures.draw_phases(stage),
    }


@cache
def _template() -> jinja2.Template:
    loader = jinja2.PackageLoader("skillforge.reporting", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.globals.update(changes=changes, progress=progress, latest_success=latest_success)
    environment.globals["describe_contest"] = describe_contest
    environment.filters.update(shorten=shorten, without_secrets=without_secrets)  # older runs stored their secrets
    return environment.get_template("report.html")


def render(**content: Any) -> str:
    return _template().render(content)
