"""The one function that plays episodes, and the three kinds of player: a sampler, an API and a scripted expert."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from tqdm import tqdm

from skillforge.episodes import Benchmark, Env, Episode, Expert, Slip, Step, Task, Turn
from skillforge.errors import UserError
from skillforge.prompts import Dialogue, Form
from skillforge.skills import Skill

if TYPE_CHECKING:
    from skillforge.chat import Chat
    from skillforge.sampler import Sampler
    from skillforge.tokens import Tokens

T = TypeVar("T")
NO_ACTION = "That reply held no action."


def derive_seed(*names: object) -> int:
    """A seed for one purpose. All randomness comes from here, so a resumed run has no random state to restore."""
    return random.Random(repr(names)).getrandbits(62)


def draw_tasks(tasks: Sequence[T], start: int, count: int, seed: int) -> list[T]:
    """Places `start` to `start + count` of an endless order: every task once, then again, shuffled anew each time."""
    if not tasks:
        raise UserError("the training split has no tasks: check --data")
    epochs = range(start // len(tasks), (start + count - 1) // len(tasks) + 1)
    order = [task for epoch in epochs for task in random.Random(derive_seed(seed, epoch)).sample(tasks, len(tasks))]
    return order[start % len(tasks) :][:count]


@dataclass
class Job:
    task: Task
    skills: Sequence[Skill]
    seed: int
    withheld_ids: list[str] = field(default_factory=list)


@dataclass
class Reply:
    text: str
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finished: bool = True  # False when the token limit cut it off
    usage: tuple[int, int] = (0, 0)  # tokens of the prompt and of the reply; an API may not say
    prompt: list[int] = field(default_factory=list)  # from a local chat, for training on the reply
    learnt: bool = True  # False for an expert's slip


@dataclass
class Live:
    """An episode under way."""

    job: Job
    episode: Episode
    dialogue: Dialogue
    env: Env | None = None
    expert: Expert | None = None
    over: bool = False

    def seed(self) -> int:
        return derive_seed(self.job.seed, len(self.episode.turns))

    def finish(self, error: Exception | None = None) -> None:
        if isinstance(error, UserError):  # not this episode's accident: a dead retriever, say
            raise error
        if error is not None:
            self.episode.error, self.episode.success = f"{type(error).__name__}: {error}", False
        self.close()

    def close(self) -> None:
        env, self.env, self.over = self.env, None, True
        if close := getattr(env, "close", None):
            with suppress(Exception):  # the outcome is already known
                close()


class Player(Protocol):
    @property
    def tokens(self) -> Tokens | None: ...

    def reply(self, batch: Sequence[Live], max_tokens: int) -> Sequence[Reply | Exception]: ...


@dataclass
class ModelPlayer:
    sampler: Sampler
    tokens: Tokens
    temperature: float

    def reply(self, batch: Sequence[Live], max_tokens: int) -> Sequence[Reply]:
        prompts, seeds, stop = [live.dialogue.ids for live in batch], [live.seed() for live in batch], self.tokens.stop
        samples = self.sampler.sample(prompts, seeds, max_tokens, self.temperature, stop)
        return [
            Reply(self.tokens.decode(x.ids), x.ids, x.logprobs, x.ids[-1] in stop, (len(prompt), len(x.ids)))
            for prompt, x in zip(prompts, samples, strict=True)
        ]


@dataclass
class ChatPlayer:
    chat: Chat
    temperature: float
    tokens: None = None

    def reply(self, batch: Sequence[Live], max_tokens: int) -> Sequence[Reply | Exception]:
        conversations, seeds = [live.dialogue.messages for live in batch], [live.seed() for live in batch]
        replies = self.chat(conversations, seeds, max_tokens, self.temperature)
        for reply in replies:
            if isinstance(reply, ConnectionError):  # going on would score only the episodes that ended early
                raise UserError(f"the model's server stopped answering ({reply}): check it, and use --resume")
        return replies


@dataclass
class ExpertPlayer:
    benchmark: Benchmark
    tokens: Tokens

    def reply(self, batch: Sequence[Live], max_tokens: int) -> Sequence[Reply]:
        replies = []
        for live in batch:
            live.expert = live.expert or self.benchmark.expert(
                live.job.task, live.job.skills, random.Random(live.job.seed)
            )
            action = live.expert(live.dialogue.step)
            text = self.benchmark.write_action(action, live.dialogue.form.think)
            ids = [*self.tokens.encode(text), self.tokens.end]
            replies.append(Reply(text, ids, learnt=not isinstance(action, Slip)))
        return replies


def play(
    benchmark: Benchmark,
    jobs: Sequence[Job],
    player: Player,
    form: Form,
    batch_size: int = 128,
    label: str | None = None,
) -> list[Episode]:
    """One episode a job, in order. Up to `batch_size` advance together, and a new one starts when one ends."""
    wording, max_turns = form.wording(), form.max_turns or benchmark.max_turns
    episodes = [Episode(job.task, [skill.id for skill in job.skills], withheld_ids=job.withheld_ids) for job in jobs]
    waiting, batch = deque(zip(jobs, episodes, strict=True)), list[Live]()
    progress = tqdm(desc=label, total=len(jobs), unit="episode", leave=False, disable=None if label else True)
    try:
        while waiting or batch:
            while waiting and len(batch) < batch_size:
                job, episode = waiting.popleft()
                dialogue = Dialogue(episode, job.skills, benchmark, form, wording, player.tokens)
                batch.append(live := Live(job, episode, dialogue))
                try:
                    live.env = benchmark.start(job.task)
                    take(live, live.env.reset(), max_turns)
                except Exception as error:
                    live.finish(error)
            if playing := [live for live in batch if not live.over]:
                for live, step in act(benchmark, playing, player.reply(playing, form.max_reply_tokens)):
                    try:
                        take(live, step, max_turns)
                    except Exception as error:
                        live.finish(error)
            progress.update(sum(live.over for live in batch))
            batch = [live for live in batch if not live.over]
    finally:
        progress.close()
        for live in batch:
            live.close()
    return episodes


def act(
    benchmark: Benchmark, batch: list[Live], replies: Sequence[Reply | Exception]
) -> Iterator[tuple[Live, Step | Exception]]:
    """Record each reply and carry out its action. A malformed reply costs the turn, and the world does not move."""
    acting, envs, actions = [], list[Any](), []
    for live, reply in zip(batch, replies, strict=True):
        if isinstance(reply, Exception):
            yield live, reply
            continue
        action = benchmark.read_action(reply.text, reply.finished)
        seen = live.dialogue.step
        live.dialogue.record(reply.text, reply.ids, reply.logprobs, reply.learnt)
        live.episode.turns.append(Turn(seen.observation, reply.text, action))
        if action is None:
            yield live, replace(seen, observation=f"{NO_ACTION} {seen.observation.removeprefix(NO_ACTION).lstrip()}")
        else:
            acting.append(live)
            envs.append(live.env)
            actions.append(action)
    if acting:
        yield from zip(acting, benchmark.step_all(envs, actions), strict=True)


def take(live: Live, step: Step | Exception, max_turns: int) -> None:
    """Take the environment's answer: end the episode, or build its next prompt."""
    if isinstance(step, Exception):
        raise step
    episode = live.episode
    episode.success, episode.score = bool(step.success), float(step.score or step.success)
    if episode.turns:
        episode.turns[-1].result = step.observation
    if step.done or len(episode.turns) >= max_turns:
        live.finish()
    else:
        live.dialogue.observe(step)
