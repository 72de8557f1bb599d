"""What streams made of their skills, for the metrics, results.json and the report. Each retrieval counts as a use."""

from collections.abc import Sequence
from statistics import fmean

from skillforge.skillos.streams import Stream


def _written_and_used(stream: Stream) -> tuple[int, int]:
    """An update makes a new record, which is still the same skill."""
    first_version: dict[str, str] = {}
    for skill in stream.library.skills:  # a parent comes before its child
        first_version[skill.id] = first_version[skill.parent] if skill.parent else skill.id
    scored = [visit.episode for visit in stream.visits if visit.episode.error is None]
    used = {first_version[skill_id] for episode in scored for skill_id in episode.skill_ids}
    return len(set(first_version.values())), len(used)


def figures(played: Sequence[Stream]) -> dict[str, float]:
    """The counts are sums over the streams. A use succeeded if its task truly did, whatever the memory was told."""
    visits = [visit for stream in played for visit in stream.visits if visit.episode.error is None]
    counts = [_written_and_used(stream) for stream in played]
    return {
        "skills_written": sum(written for written, _ in counts),
        "skills_used": sum(used for _, used in counts),
        "uses": sum(len(visit.episode.skill_ids) for visit in visits),
        "uses_won": sum(len(visit.episode.skill_ids) for visit in visits if visit.episode.success),
        "outcome_accuracy": fmean(visit.won == visit.episode.success for visit in visits),
    }
