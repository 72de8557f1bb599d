"""The memories that a stream can keep: a curator's, and the baselines ReasoningBank, MemP and keeping every win.

At the end is a script that curates, whose replies a small curator imitates before GRPO.
"""

import random
import re
from contextlib import suppress
from dataclasses import replace
from itertools import chain

from skillforge.benchmark import Benchmark, as_examples
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply, Task, UserError, after_thinking, final_answer
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, Player, play
from skillforge.skillos import curation, task_groups
from skillforge.skillos.curation import DELETE, INSERT, UPDATE, markdown, write_call
from skillforge.skillos.streams import Memory, Stream, Visit, episodes_of, play_streams
from skillforge.skills import Library, Skill
from skillforge.teacher import read_skill
from skillforge.text import shorten

Lessons = dict[Task, list[Skill]]

MAX_LESSONS = 3  # ReasoningBank's, from one task
MEMP_USES = 3  # a workflow goes at this many uses,
MEMP_SUCCESS = 0.5  # if its success rate is below this


def curator_request(visit: Visit, limit: int) -> str:
    """It sees the skills that were retrieved, and not the whole repository."""
    skills = shorten("\n".join(map(markdown, visit.shown)), limit) or "none"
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
    """ReasoningBank only ever appends. Of a reply that was cut off, the lessons before the last are whole."""
    preface, *parts = re.split(r"(?im)^(?=[^a-z\n]*title\W*:)", after_thinking(visit.reply.text))
    if not visit.reply.finished:
        parts = [] if preface.strip() else parts[:-1]  # after a preface, they may be drafts in its reasoning
    elif not parts:
        parts = [preface]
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
    text = final_answer(visit.reply)
    if text and visit.won:
        library.add(visit.number, "workflow", "active", title=visit.episode.task.goal, principle=text)
    elif text:
        library.rewrite(visit.shown[0], visit.number, principle=text)
    for skill in library.live():
        if skill.uses >= MEMP_USES and skill.fitness(MEMP_USES) < MEMP_SUCCESS:
            library.move(skill, "retired", visit.number, "low fitness")


def keep_win(visit: Visit) -> None:
    for example in as_examples(visit.episode) if visit.won else []:
        visit.library.add(visit.number, "won", "active", title=example.title, principle=example.principle)


MEMORIES = {
    "none": Memory(lambda visit, limit: "", lambda visit: None),
    "wins": Memory(lambda visit, limit: "", keep_win),
    "curator": Memory(curator_request, curator_edit),
    "reasoningbank": Memory(lessons_request, lessons_edit),
    "memp": Memory(workflow_request, workflow_edit),
}


# --- The warm-up, for train_sft.py: a script curates ---

SHOWN_LENGTH = 6  # tasks in a stream
EXPERTS_BATCH = 64  # tasks, after which its wins join its examples
OTHER_CALLS = 0.2  # the share of replies that may update or delete, when the lessons are --expert's proven wins


def demonstration(library: Library, shown: list[Skill], lessons: list[Skill], rng: random.Random) -> str:
    """One reply. It draws evenly among the valid kinds of call: which is wise is left to GRPO."""
    names = {skill.title for skill in library.live()}
    new = [lesson for lesson in lessons if lesson.title not in names]
    inserts = [write_call(INSERT, skill_name=lesson.title, content=markdown(lesson)) for lesson in new]
    replies = ["\n".join(inserts)] if inserts else []
    if shown:
        old = rng.choice(shown)
        learned = {lesson.title: lesson for lesson in lessons}
        replies.append(write_call(UPDATE, skill_name=old.title, new_content=markdown(learned.get(old.title, old))))
        replies.append(write_call(DELETE, skill_name=old.title))
    return rng.choice(replies or [""])


def experts_lessons(benchmark: Benchmark, expert: Player, form: PromptForm, seed: int, count: int) -> Lessons:
    """From its wins on up to `count` training tasks. It is shown its earlier lessons, with which it wins more."""
    pool = benchmark.tasks(benchmark.train_split)
    tasks = random.Random(seed).sample(pool, min(count, len(pool)))
    lessons: Lessons = {}
    for start in range(0, len(tasks), EXPERTS_BATCH):
        notes = chain.from_iterable(lessons.values())
        earlier = Library([replace(note, id=f"note-{number}") for number, note in enumerate(notes)])
        batch = tasks[start : start + EXPERTS_BATCH]
        jobs = [Job(task, earlier.nearest(task.goal, form.top_k), seed) for task in batch]
        episodes = play(benchmark, jobs, expert, form, "the expert")
        lessons |= {episode.task: benchmark.lessons(episode) for episode in episodes if episode.success}
    if len(lessons) < 2:
        raise UserError(f"--expert won {len(lessons)} of {len(tasks)} tasks: give a stronger model")
    return lessons


def demonstrations(
    benchmark: Benchmark,
    tokens: Tokens,
    form: PromptForm,
    seed: int,
    count: int,
    executor: Player | None = None,
    taught: Lessons | None = None,
) -> list[Episode]:
    """Each of the script's replies is one episode. It notes what was `taught`, or else what the attempt shows.

    Without an `executor`, the benchmark's expert plays.
    """

    def write(visits: list[Visit]) -> list[Reply]:
        replies = []
        for visit in visits:
            rng = random.Random(visit.seed)
            lessons = taught[visit.episode.task] if taught else benchmark.lessons(visit.episode)
            shown = [] if taught and rng.random() > OTHER_CALLS else visit.shown
            text = demonstration(visit.library, shown, lessons, rng)
            replies.append(Reply(text, [*tokens.encode(text), tokens.end], prompt=tokens.opening(visit.request)))
        return replies

    draw = task_groups.by_type(list(taught or benchmark.tasks(benchmark.train_split)), SHOWN_LENGTH)
    rng = random.Random(seed)
    streams: list[Stream] = []
    while sum(len(stream.tasks) for stream in streams) < count:
        streams.append(Stream(draw(rng), rng.getrandbits(62), rng.getrandbits(62)))
    play_streams(benchmark, streams, executor or ExpertPlayer(benchmark, tokens), MEMORIES["curator"], write, form)
    for episode in episodes_of(streams):
        if episode.error:
            raise UserError(f"an episode ended in an error ({episode.error}): fix the benchmark, or --executor")
    episodes = [visit.as_episode() for stream in streams for visit in stream.visits]
    return episodes[:count]
