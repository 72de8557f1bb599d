"""The one function that plays episodes."""

import math
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

from tqdm import tqdm

from skillforge import tool_calls
from skillforge.agent.own_dialogue import OwnDialogue
from skillforge.agent.prompts import Dialogue
from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Episode, Step, Task, Turn
from skillforge.errors import UserError
from skillforge.library.skill import Skill
from skillforge.model.tokens import Tokens
from skillforge.prompt_form import PromptForm
from skillforge.randomness import derive_seed
from skillforge.replies import Reply

NO_ACTION = "That reply held no action."


@dataclass
class Job:
    task: Task
    skills: Sequence[Skill]
    seed: int
    withheld_ids: list[str] = field(default_factory=list)


@dataclass
class RunningEpisode:
    job: Job
    episode: Episode
    dialogue: Dialogue
    env: Any = None
    expert: Expert | None = None
    over: bool = False

    def seed(self) -> int:
        return derive_seed(self.job.seed, len(self.episode.turns))

    def finish(self, error: Exception | None = None) -> None:
        if isinstance(error, UserError):  # not this episode's accident: a dead retriever, say
            raise error
        if error is not None:
            self.episode.error = f"{type(error).__name__}: {error}"
            self.episode.traceback = "".join(traceback.format_exception(error))
            self.episode.success = False
        self.close()

    def close(self) -> None:
        with suppress(Exception):  # it may have no `close`, and the outcome is already known
            self.env.close()
        self.env = None
        self.over = True


class Player(Protocol):
    @property
    def tokens(self) -> Tokens | None: ...

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply | Exception]: ...


def play(
    benchmark: Benchmark,
    jobs: Sequence[Job],
    player: Player,
    form: PromptForm,
    batch_size: int = 128,
    label: str | None = None,
    keep: Callable[[Job, Episode], None] | None = None,
) -> list[Episode]:
    """One episode a job, in order. Up to `batch_size` advance together. `keep` is given each as soon as it ends."""
    wording = form.wording()
    new_dialogue = OwnDialogue.maker(benchmark, form) if benchmark.calls_tools or form.system_prompt else Dialogue
    max_turns = form.max_turns or benchmark.max_turns
    episodes = [Episode(job.task, [skill.id for skill in job.skills], withheld_ids=job.withheld_ids) for job in jobs]
    waiting = deque(zip(jobs, episodes, strict=True))
    batch: list[RunningEpisode] = []
    progress = tqdm(desc=label, total=len(jobs), unit="episode", leave=False, disable=None if label else True)
    try:
        while waiting or batch:
            while waiting and len(batch) < batch_size:
                job, episode = waiting.popleft()
                episode.graded = getattr(form, "reward", None) == "score"
                dialogue = new_dialogue(episode, job.skills, benchmark, form, wording, player.tokens)
                live = RunningEpisode(job, episode, dialogue)
                batch.append(live)
                try:
                    live.env = benchmark.start(job.task)
                except Exception as error:
                    live.finish(error)
            for live in batch:  # only now, so that environments which start in threads do so side by side
                if not live.over and not live.episode.turns:
                    try:
                        take(live, live.env.reset(), max_turns)
                    except Exception as error:
                        live.finish(error)
            playing = [live for live in batch if not live.over]
            replies = player.reply(playing, form.max_reply_tokens) if playing else []
            for live, step in act(benchmark, playing, replies):
                try:
                    take(live, step, max_turns)
                except Exception as error:
                    live.finish(error)
            for live in batch:
                if live.over and keep:
                    keep(live.job, live.episode)
            progress.update(sum(live.over for live in batch))
            batch = [live for live in batch if not live.over]
    finally:
        progress.close()
        for live in batch:
            live.close()
    return episodes


def act(
    benchmark: Benchmark, batch: list[RunningEpisode], replies: Sequence[Reply | Exception]
) -> Iterator[tuple[RunningEpisode, Step | Exception]]:
    """Record each reply and carry out its action. A malformed reply costs the turn, and the world does not move."""
    acting = []
    actions = []
    for live, reply in zip(batch, replies, strict=True):
        if isinstance(reply, Exception):
            yield live, reply
            continue
        action = benchmark.read_action(reply.text, reply.finished)
        seen = live.dialogue.step
        live.dialogue.record(reply.text, reply.ids, reply.logprobs, reply.learnt, reply.tool_calls)
        live.episode.turns.append(Turn(seen.observation, reply.text, action, finished=reply.finished))
        if action is None:
            yield live, replace(seen, observation=f"{NO_ACTION} {seen.observation.removeprefix(NO_ACTION).lstrip()}")
        else:
            acting.append(live)
            actions.append(action)
    if acting:
        step_all = partial(tool_calls.step_all, benchmark) if benchmark.calls_tools else benchmark.step_all
        steps = step_all([live.env for live in acting], actions)
        yield from zip(acting, steps, strict=True)


def checked(step: Step) -> Step:
    """With plain values. What has none costs its episode here, and not the run somewhere later."""
    if not hasattr(step, "observation"):
        raise TypeError(f"the environment answered with a {type(step).__name__}: return a skillforge.Step")
    score = float(step.score or bool(step.success))
    if not math.isfinite(score) or str(step.success).lower() == "nan" or step.success in ("False", "false"):
        raise ValueError(f"a Step has success={step.success!r} and score={step.score!r}: give a bool and a number")
    observation = "" if step.observation is None else str(step.observation)
    actions = [] if step.actions is None else [str(action) for action in step.actions]
    feedback = str(getattr(step, "feedback", None) or "")
    plain = Step(observation, actions, bool(step.done), bool(step.success), score, feedback)
    return replace(step, **vars(plain)) if isinstance(step, Step) else plain


def take(live: RunningEpisode, step: Step | Exception, max_turns: int) -> None:
    """Take the environment's answer: end the episode, or build its next prompt."""
    if isinstance(step, Exception):
        raise step
    episode = live.episode
    step = checked(step)
    episode.success = step.success
    episode.score = step.score
    if step.feedback not in episode.feedback:
        episode.feedback = f"{episode.feedback} {step.feedback}".strip()
    if episode.turns:
        episode.turns[-1].result = step.observation
    if not step.done and len(episode.turns) < max_turns:
        live.dialogue.observe(step)
    elif not 0 <= episode.outcome <= 1:
        raise UserError(f"--reward score needs scores from 0 to 1, and an episode ended with {step.score}: scale them")
    else:
        live.finish()
