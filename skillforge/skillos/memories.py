"""The memories that a stream can keep: a curator's, and the baselines ReasoningBank and MemP."""

import re
from contextlib import suppress

from skillforge.episodes import Reply
from skillforge.skillos import curation
from skillforge.skillos.streams import Memory, Visit
from skillforge.teacher import read_skill
from skillforge.text import shorten

MAX_LESSONS = 3  # ReasoningBank's, from one task
MEMP_USES = 3  # a workflow goes at this many uses,
MEMP_SUCCESS = 0.5  # if its success rate is below this


def curator_request(visit: Visit, limit: int) -> str:
    """It sees the skills that were retrieved, and not the whole repository."""
    skills = shorten("\n".join(map(curation.markdown, visit.shown)), limit) or "none"
    return f"{curation.INSTRUCTIONS}\n\nSkills:\n{skills}\n\n{visit.story()}"


def curator_edit(visit: Visit) -> None:
    if visit.reply.finished:
        visit.calls = curation.apply(visit.library, visit.reply.text, visit.number)
    else:
        visit.calls = curation.refuse(visit.reply.text)


def lessons_request(visit: Visit, limit: int) -> str:
    wanted = {True: "what made it work", False: "how to avoid this failure", None: "what it shows"}[visit.won]
    form = "Give each as the three lines `Title: ...`, `When: ...` and `Rule: ...`."
    return f"{visit.story()}\n\nWrite up to {MAX_LESSONS} lessons for other tasks, on {wanted}. {form}"


def lessons_edit(visit: Visit) -> None:
    """ReasoningBank only ever appends."""
    parts = re.split(r"(?im)^(?=[^a-z\n]*title\W*:)", curation.final_answer(visit.reply))
    parts = parts[1:] or parts  # what comes before the first title is no lesson
    for part in parts[:MAX_LESSONS]:
        with suppress(ValueError):
            lesson = read_skill(Reply(part))
            visit.library.add(visit.number, "lesson", "active", **{"title": "Lesson"} | lesson)


def workflow_request(visit: Visit, limit: int) -> str:
    if visit.won:
        return f"{visit.story()}\n\nWrite the steps that solved this task, as a short workflow for others like it."
    if visit.won is None or not visit.shown:
        return ""
    followed = f"The agent had this workflow:\n{shorten(visit.shown[0].principle, limit)}"
    return f"{visit.story()}\n\n{followed}\n\nWrite it again, so that it avoids this failure."


def workflow_edit(visit: Visit) -> None:
    """MemP: a workflow for each solved task, a failure rewrites the top one, and those that keep failing go."""
    library = visit.library
    text = curation.final_answer(visit.reply)
    if text and visit.won:
        library.add(visit.number, "workflow", "active", title=visit.episode.task.goal, principle=text)
    elif text:
        library.rewrite(visit.shown[0], visit.number, principle=text)
    for skill in library.live():
        if skill.uses >= MEMP_USES and skill.fitness(MEMP_USES) < MEMP_SUCCESS:
            library.move(skill, "retired", visit.number, "low fitness")


MEMORIES = {
    "none": Memory(lambda visit, limit: "", lambda visit: None),
    "curator": Memory(curator_request, curator_edit),
    "reasoningbank": Memory(lessons_request, lessons_edit),
    "memp": Memory(workflow_request, workflow_edit),
}
