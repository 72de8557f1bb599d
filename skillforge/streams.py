"""A frozen agent meets tasks one after another, and a memory is edited after each: by a curator, or by a baseline."""

from __future__ import annotations

import random
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from skillforge import agent_skills, chat, curation, judge, saved, task_groups, teacher
from skillforge.chat import Chat
from skillforge.episodes import Benchmark, Episode, Row, Task, Turn, after_thinking
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.prompts import shorten
from skillforge.rollout import ExpertPlayer, Job, Player, Reply, derive_seed, play
from skillforge.skills import Library, Skill
from skillforge.tokens import Tokens

CHARACTERS_A_TOKEN = 3  # on the low side, since a curator behind a URL has no tokenizer to ask
SHOWN_LENGTH = 6  # of the streams of a warm-up
MAX_LESSONS = 3  # ReasoningBank's, from one task
MEMP_USES, MEMP_SUCCESS = 3, 0.5  # a workflow goes at this many uses with a success rate below this


@dataclass(kw_only=True)
class Curating(Common, judge.JudgeFlags):
    curator_tokens: int = 4096
    """Limit of the reply after each task."""
    curator_prompt_tokens: int = 16384
    """About the most that the curator reads. A longer attempt loses its middle."""


@dataclass
class Stream:
    tasks: list[Task]
    play_seed: int  # the executor's
    seed: int  # the curator's
    library: Library = field(default_factory=lambda: Library(extra={"retrieval": "relevance"}))
    visits: list[Visit] = field(default_factory=list)

    def repository_after(self, number: int) -> list[Skill]:
        state = {event["skill"]: event["to"] for event in self.library.events if event["step"] <= number}
        return [skill for skill in self.library.skills if state.get(skill.id) == "active"]


@dataclass
class Visit:
    """One task of a stream, and what the memory made of it."""

    number: int  # in the stream, from 1
    seed: int
    library: Library
    shown: list[Skill]
    episode: Episode
    attempt: str  # the episode as text
    won: bool | None  # as far as the memory is told. None: the self-judge's reply was neither yes nor no
    request: str = ""
    reply: Reply = field(default_factory=lambda: Reply(""))
    calls: list[curation.Call] = field(default_factory=list)

    def story(self) -> str:
        return f"{self.attempt}\nResult: {'success' if self.won else 'failure'}"

    def record(self) -> dict[str, Any]:
        return {"request": self.request, "reply": self.reply.text, "faults": [x.fault for x in self.calls if x.fault]}

    def as_episode(self) -> Episode:
        """The curator's own turn, to train on. Only its reply counts as sampled."""
        prompt, ids = self.reply.prompt, self.reply.ids
        row = Row(prompt + ids, list(range(len(prompt), len(prompt + ids))), self.reply.logprobs, [0] * len(ids))
        turn = Turn(self.request, self.reply.text, self.reply.text)
        return Episode(self.episode.task, turns=[turn], rows=[row], success=not any(call.fault for call in self.calls))


def describe_attempt(episode: Episode, limit: int, hide_end: bool) -> str:
    lines = [turn.observation for turn in episode.turns[:1]]
    for turn in episode.turns:
        lines += [f"> {turn.reply.strip()}", turn.result]
    return shorten("\n".join([f"Task: {episode.task.goal}", *(lines[:-1] if hide_end else lines)]), limit)


def curator_request(visit: Visit, limit: int) -> str:
    """It sees the skills that were retrieved, and not the whole repository."""
    skills = shorten("\n".join(map(curation.markdown, visit.shown)), limit) or "none"
    return f"{curation.INSTRUCTIONS}\n\nSkills:\n{skills}\n\n{visit.story()}"


def curator_edit(visit: Visit) -> None:
    visit.calls = curation.apply(visit.library, visit.reply.text, visit.number)


def lessons_request(visit: Visit, limit: int) -> str:
    wanted = "what made it work" if visit.won else "how to avoid this failure"
    form = "Give each as the three lines `Title: ...`, `When: ...` and `Rule: ...`."
    return f"{visit.story()}\n\nWrite up to {MAX_LESSONS} lessons for other tasks, on {wanted}. {form}"


def lessons_edit(visit: Visit) -> None:
    """ReasoningBank only ever appends."""
    parts = re.split(r"(?im)^(?=[^a-z\n]*title\W*:)", after_thinking(visit.reply.text))
    parts = parts[1:] or parts  # what comes before the first title is no lesson
    for part in parts[:MAX_LESSONS]:
        with suppress(ValueError):
            lesson = teacher.read_skill(Reply(part, finished=visit.reply.finished or part is not parts[-1]))
            visit.library.add(visit.number, "lesson", "active", **{"title": "Lesson"} | lesson)


def workflow_request(visit: Visit, limit: int) -> str:
    if visit.won:
        return f"{visit.story()}\n\nWrite the steps that solved this task, as a short workflow for others like it."
    if not visit.shown:
        return ""
    followed = f"The agent had this workflow:\n{shorten(visit.shown[0].principle, limit)}"
    return f"{visit.story()}\n\n{followed}\n\nWrite it again, so that it avoids this failure."


def workflow_edit(visit: Visit) -> None:
    """MemP: a workflow for each solved task, a failure rewrites the top one, and those that keep failing go."""
    library, text = visit.library, after_thinking(visit.reply.text)
    if text and visit.won:
        library.add(visit.number, "workflow", "active", title=visit.episode.task.goal, principle=text)
    elif text:
        library.rewrite(visit.shown[0], visit.number, principle=text)
    for skill in library.live():
        if skill.uses >= MEMP_USES and skill.fitness(MEMP_USES) < MEMP_SUCCESS:
            library.move(skill, "retired", visit.number, "low fitness")


class Memory(NamedTuple):
    request: Callable[[Visit, int], str]  # given a limit in characters. Empty: nothing to ask
    edit: Callable[[Visit], None]


MEMORIES = {
    "none": Memory(lambda visit, limit: "", lambda visit: None),
    "curator": Memory(curator_request, curator_edit),
    "reasoningbank": Memory(lessons_request, lessons_edit),
    "memp": Memory(workflow_request, workflow_edit),
}
Writer = Callable[[list[Visit]], Sequence[Reply]]  # answers each visit's request


def chat_writer(model: Chat, flags: Curating) -> Writer:
    def write(visits: list[Visit]) -> list[Reply]:
        requests, seeds = [visit.request for visit in visits], [visit.seed for visit in visits]
        return chat.ask_all(model, "curator", requests, seeds, flags.curator_tokens, flags.temperature)

    return write


def attempt_next(
    benchmark: Benchmark, streams: list[Stream], player: Player, flags: Curating, self_judge: Chat | None
) -> list[Visit]:
    """Retrieve, solve and judge the next task of each stream. An episode that ends in an error teaches nothing."""
    number, jobs = len(streams[0].visits) + 1, []
    for stream in streams:
        task = stream.tasks[number - 1]
        jobs.append(Job(task, stream.library.nearest(task.goal, flags.top_k), derive_seed(stream.play_seed, task.id)))
    limit, hide_end = flags.curator_prompt_tokens * CHARACTERS_A_TOKEN // 2, bool(self_judge and benchmark.shows_reward)
    for stream, job, episode in zip(streams, jobs, play(benchmark, jobs, player, flags, flags.batch_size), strict=True):
        episode.rows, attempt = [], describe_attempt(episode, limit, hide_end)  # the executor is never trained
        seed = derive_seed(stream.seed, number)
        stream.visits.append(Visit(number, seed, stream.library, list(job.skills), episode, attempt, episode.success))
    visits = [stream.visits[-1] for stream in streams if stream.visits[-1].episode.error is None]
    if self_judge:
        questions = [f"{visit.attempt}\n\nDid the agent complete this task correctly?" for visit in visits]
        for visit, won in zip(visits, judge.ask(self_judge, questions, flags), strict=True):
            visit.won = won
    return visits


def play_streams(
    benchmark: Benchmark,
    streams: Sequence[Stream],
    player: Player,
    memory: Memory,
    write: Writer,
    flags: Curating,
    self_judge: Chat | None = None,
) -> list[Stream]:
    """All advance together, a task at a time, and each goes on to its last task whatever the curator writes."""
    for stream in streams:
        stream.library.embedder = flags.embedder
    longest = max((len(stream.tasks) for stream in streams), default=0)
    for place in tqdm(range(longest), "streams", unit="task", leave=False, disable=None):
        visits = attempt_next(benchmark, [x for x in streams if place < len(x.tasks)], player, flags, self_judge)
        for visit in visits:
            visit.library.credit([replace(visit.episode, success=bool(visit.won))])
            visit.request = memory.request(visit, flags.curator_prompt_tokens * CHARACTERS_A_TOKEN // 2)
        asking = [visit for visit in visits if visit.request]
        for visit, reply in zip(asking, write(asking), strict=True):
            visit.reply = reply
        for visit in visits:
            memory.edit(visit)
    return list(streams)


def episodes_of(streams: Sequence[Stream]) -> list[Episode]:
    return [visit.episode for stream in streams for visit in stream.visits]


def write_repository(stream: Stream, folder: Path) -> None:
    """The live skills as Markdown files, and the library with its history."""
    agent_skills.write_folder(stream.library.live(), folder)
    stream.library.save(folder / saved.LIBRARY)


def demonstrations(benchmark: Benchmark, tokens: Tokens, common: Common, count: int) -> list[Episode]:
    """For train_sft.py: the benchmark's expert solves, a script curates, and each of its replies is one episode."""

    def write(visits: list[Visit]) -> list[Reply]:
        replies = []
        for x in visits:
            text = curation.demonstration(x.library, x.shown, benchmark.lessons(x.episode), random.Random(x.seed))
            replies.append(Reply(text, [*tokens.encode(text), tokens.end], prompt=tokens.opening(x.request)))
        return replies

    flags = Curating(**{x.name: getattr(common, x.name) for x in fields(Common)})
    draw, rng = task_groups.by_type(benchmark.tasks(benchmark.train_split), SHOWN_LENGTH), random.Random(flags.seed)
    streams: list[Stream] = []
    while sum(len(stream.tasks) for stream in streams) < count:
        streams.append(Stream(draw(rng), rng.getrandbits(62), rng.getrandbits(62)))
    play_streams(benchmark, streams, ExpertPlayer(benchmark, tokens), MEMORIES["curator"], write, flags)
    if errors := [episode.error for episode in episodes_of(streams) if episode.error]:
        raise UserError(f"the expert's episode ended in an error ({errors[0]}): mend the benchmark")
    return [x.as_episode() for stream in streams for x in stream.visits][:count]
