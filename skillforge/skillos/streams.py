"""A frozen agent meets tasks one after another, and a memory is edited after each: by a curator, or by a baseline."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from tqdm import tqdm

from skillforge import ranks, saved
from skillforge.benchmark import Benchmark
from skillforge.chat import ask_all
from skillforge.config import PromptForm
from skillforge.episodes import Chat, Episode, Reply, Row, Task, Turn
from skillforge.journal import Journal
from skillforge.judge import Judge, warn_of_missing
from skillforge.rollout import Job, Player, play
from skillforge.skillos import curation
from skillforge.skills import Library, Skill
from skillforge.stats import derive_seed
from skillforge.text import shorten

CHARACTERS_A_TOKEN = 3  # on the low side, since a curator behind a URL has no tokenizer to ask
PROMPT_TOKENS = 16384  # the default of --curator-prompt-tokens


@dataclass
class Stream:
    tasks: list[Task]
    play_seed: int  # the executor's
    seed: int  # the curator's
    library: Library = field(default_factory=lambda: Library(extra={"retrieval": "relevance"}))
    visits: list[Visit] = field(default_factory=list)

    @property
    def scored(self) -> list[Visit]:
        """A task whose episode ended in an error is neither won nor lost, and the memory never hears of it."""
        return [visit for visit in self.visits if visit.episode.error is None]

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
    won: bool | None  # as far as the memory is told. None: the self-judge gave no verdict
    request: str = ""
    reply: Reply = field(default_factory=lambda: Reply(""))
    calls: list[curation.Call] = field(default_factory=list)

    def story(self) -> str:
        result = {True: "success", False: "failure", None: "unknown"}[self.won]
        return f"{self.attempt}\nResult: {result}"

    def record(self) -> dict[str, Any]:
        faults = [call.fault for call in self.calls if call.fault]
        return {"request": self.request, "reply": self.reply.text, "faults": faults}

    def as_episode(self) -> Episode:
        """The curator's own turn, to train on. Only its reply counts as sampled."""
        ids = self.reply.prompt + self.reply.ids
        sampled = list(range(len(self.reply.prompt), len(ids)))
        row = Row(ids, sampled, self.reply.logprobs, turns=[0] * len(sampled))
        turn = Turn(self.request, self.reply.text, self.reply.text)
        return Episode(self.episode.task, turns=[turn], rows=[row], success=not any(call.fault for call in self.calls))


class Memory(NamedTuple):
    request: Callable[[Visit, int], str]  # given a limit in characters. Empty: nothing to ask
    edit: Callable[[Visit], None]


Writer = Callable[[list[Visit]], Sequence[Reply]]  # answers each visit's request


def chat_writer(model: Chat, max_tokens: int, temperature: float) -> Writer:
    def write(visits: list[Visit]) -> list[Reply]:
        requests = [visit.request for visit in visits]
        seeds = [visit.seed for visit in visits]
        return ask_all(model, "curator", requests, seeds, max_tokens, temperature)

    return write


def describe_attempt(episode: Episode, limit: int, hide_end: bool) -> str:
    lines = [turn.observation for turn in episode.turns[:1]]
    for turn in episode.turns:
        lines += [f"> {turn.reply.strip()}", turn.result]
    if hide_end:
        lines = lines[:-1]
    return shorten("\n".join([f"Task: {episode.task.goal}", *lines]), limit)


def attempt_next(
    benchmark: Benchmark,
    streams: list[Stream],
    player: Player,
    form: PromptForm,
    limit: int,
    self_judge: Judge | None,
    journal: Journal | None,
) -> list[Visit]:
    """Retrieve, solve and judge the next task of each stream. An episode that ends in an error teaches nothing."""
    number = len(streams[0].visits) + 1
    jobs = []
    for stream in streams:
        task = stream.tasks[number - 1]
        jobs.append(Job(task, stream.library.nearest(task.goal, form.top_k), derive_seed(stream.play_seed, task.id)))
    play_jobs = journal.play_here if journal else play
    episodes = play_jobs(benchmark, jobs, player, form)

    hide_end = self_judge is not None and benchmark.shows_reward
    visits = []
    for stream, job, episode in zip(streams, jobs, episodes, strict=True):
        episode.rows = []  # the executor is never trained
        attempt = describe_attempt(episode, limit, hide_end)
        seed = derive_seed(stream.seed, number)
        shown = [skill for skill in job.skills if skill.id in episode.skill_ids]
        visit = Visit(number, seed, stream.library, shown, episode, attempt, episode.success)
        stream.visits.append(visit)
        if episode.error is None:
            visits.append(visit)
    if self_judge:
        questions = [f"{visit.attempt}\n\nDid the agent complete this task correctly?" for visit in visits]
        for visit, won in zip(visits, self_judge.ask(questions), strict=True):
            visit.won = won
    return visits


def play_streams(
    benchmark: Benchmark,
    streams: Sequence[Stream],
    player: Player,
    memory: Memory,
    write: Writer,
    form: PromptForm,
    self_judge: Judge | None = None,
    prompt_tokens: int = PROMPT_TOKENS,
    journal: Journal | None = None,
) -> list[Stream]:
    """All advance together, a task at a time, and each goes on to its last task whatever the curator writes."""
    for stream in streams:
        stream.library.embedder = form.embedder
    limit = prompt_tokens * CHARACTERS_A_TOKEN // 2  # in characters: half for the attempt, and half for the skills
    longest = max((len(stream.tasks) for stream in streams), default=0)
    for place in tqdm(range(longest), "streams", unit="task", leave=False, disable=None):
        unfinished = [stream for stream in streams if place < len(stream.tasks)]
        visits = attempt_next(benchmark, unfinished, player, form, limit, self_judge, journal)
        for visit in visits:
            if visit.won is not None:
                is_graded = visit.episode.graded and not self_judge
                visit.library.credit([replace(visit.episode, success=visit.won, graded=is_graded)])
            visit.request = memory.request(visit, limit)
        asking = [visit for visit in visits if visit.request]
        for visit, reply in zip(asking, write(asking), strict=True):
            visit.reply = reply
        for visit in visits:
            memory.edit(visit)
    return list(streams)


def in_orders(tasks: list[Task], orders: int, per_type: bool, seed: int) -> list[Stream]:
    """An evaluation's streams, order after order. All kinds of memory meet the same ones."""
    drawn = []
    for order in range(orders):
        order_seed = derive_seed(seed, "stream", order)
        parts = defaultdict(list)
        for task in random.Random(order_seed).sample(tasks, len(tasks)):
            parts[task.type if per_type else None].append(task)
        drawn += [Stream(part, order_seed, derive_seed(order_seed, name)) for name, part in parts.items()]
    return drawn


# --- What came of the streams ---


def episodes_of(streams: Sequence[Stream]) -> list[Episode]:
    return [visit.episode for stream in streams for visit in stream.visits]


def warn_of_lost_replies(streams: Sequence[Stream]) -> None:
    visits = [visit for stream in streams for visit in stream.scored]
    warn_of_missing([visit.won for visit in visits])
    cut_off = sum(not visit.reply.finished for visit in visits)
    if cut_off:
        count = f"{cut_off} of {len(visits)}"
        ranks.say(f"warning: {count} replies to edit the memory were cut off at --curator-tokens: raise it")


def write_repository(stream: Stream, folder: Path) -> None:
    """The live skills as Markdown files, and the library with its history."""
    stream.library.export(folder)
    stream.library.save(folder / saved.LIBRARY)


def _written_and_used(stream: Stream) -> tuple[int, int]:
    """An update makes a new record, which is still the same skill."""
    first_version: dict[str, str] = {}
    for skill in stream.library.skills:  # a parent comes before its child
        first_version[skill.id] = first_version[skill.parent] if skill.parent else skill.id
    used = {first_version[skill_id] for visit in stream.scored for skill_id in visit.episode.skill_ids}
    return len(set(first_version.values())), len(used)


def use_figures(played: Sequence[Stream]) -> dict[str, float]:
    """Sums over the streams. A use is a retrieval, and it won if its task truly did, whatever the memory was told."""
    visits = [visit for stream in played for visit in stream.scored]
    counts = [_written_and_used(stream) for stream in played]
    return {
        "skills_written": sum(written for written, _ in counts),
        "skills_used": sum(used for _, used in counts),
        "uses": sum(len(visit.episode.skill_ids) for visit in visits),
        "uses_won": sum(len(visit.episode.skill_ids) for visit in visits if visit.episode.success),
        "outcome_accuracy": fmean(visit.won == visit.episode.success for visit in visits),
    }
