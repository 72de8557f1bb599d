"""Playing episodes: all advance together, a turn at a time. Nothing here changes a library.

Start at `play`. In each turn a player replies to all prompts, `act` carries out the actions, and `take` builds each
next prompt from the environment's answer.
"""

from __future__ import annotations

import math
import random
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from tqdm import tqdm

from skillforge import files, ranks, stats, tools
from skillforge.benchmark import Benchmark, Expert, Slip
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply, Step, Task, Turn, UserError, still_thinking
from skillforge.masking import hide_known_secrets
from skillforge.prompts import Briefing, Dialogue, Tokens
from skillforge.skills import Library, Skill
from skillforge.stats import derive_seed

if TYPE_CHECKING:
    from skillforge.sampler import Sample, Sampler


NO_ACTION = "That reply held no action."
_QUOTED_SOURCE = re.compile(r'(?m)^(([ |]+)File ".*\n)(?:\2  .*\n)+')  # in a traceback. It may hold a key


@dataclass
class Job:
    """One episode to play."""

    task: Task
    skills: Sequence[Skill]
    seed: int
    withheld_ids: list[str] = field(default_factory=list)  # skills that a trial keeps out of this prompt

    def new_episode(self, graded: bool) -> Episode:
        return Episode(self.task, [skill.id for skill in self.skills], withheld_ids=self.withheld_ids, graded=graded)


def note_error(episode: Episode, error: Exception) -> None:
    calls = _QUOTED_SOURCE.sub(r"\1", "".join(traceback.format_exception(error)))
    episode.error = hide_known_secrets(f"{type(error).__name__}: {error}")
    episode.traceback = hide_known_secrets(calls)
    episode.success = False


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

    @contextmanager
    def catching_errors(self) -> Iterator[None]:
        """An exception ends this episode as an error, which is neither a win nor a loss."""
        try:
            yield
        except UserError:  # not this episode's accident: a dead retriever, say
            raise
        except Exception as error:
            note_error(self.episode, error)
            self.close()

    def close(self) -> None:
        with suppress(Exception):  # it may have no `close`, and the outcome is already known
            self.env.close()
        self.env = None
        self.over = True


class Player(Protocol):
    """Who replies: a local model, an expert, or a server (in chat.py), which has no `tokens`."""

    @property
    def tokens(self) -> Tokens | None: ...

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply | Exception]: ...


def play(
    benchmark: Benchmark,
    jobs: Sequence[Job],
    player: Player,
    form: PromptForm,
    label: str | None = None,
    keep: Callable[[Job, Episode], None] | None = None,
) -> list[Episode]:
    """One episode a job, in order. Up to --batch-size advance together. `keep` is given each as soon as it ends."""
    briefing = Briefing(benchmark, form, player.tokens)
    max_turns = form.max_turns or benchmark.max_turns
    episodes = [job.new_episode(graded=form.reward == "score") for job in jobs]
    waiting = deque(zip(jobs, episodes, strict=True))
    batch: list[RunningEpisode] = []
    progress = tqdm(desc=label, total=len(jobs), unit="episode", leave=False, disable=None if label else True)
    try:
        while waiting or batch:
            while waiting and len(batch) < form.batch_size:
                job, episode = waiting.popleft()
                batch.append(RunningEpisode(job, episode, Dialogue(episode, job.skills, briefing)))
            begin(benchmark, [live for live in batch if not live.episode.turns], max_turns)
            playing = [live for live in batch if not live.over]
            replies = player.reply(playing, form.max_reply_tokens) if playing else []
            for live, step in act(benchmark, playing, replies):
                with live.catching_errors():
                    take(live, step, max_turns)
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


def begin(benchmark: Benchmark, newcomers: list[RunningEpisode], max_turns: int) -> None:
    """All are started before any is reset, so that environments which start in threads do so side by side."""
    for live in newcomers:
        with live.catching_errors():
            live.env = benchmark.start(live.job.task)
    for live in newcomers:
        if not live.over:
            with live.catching_errors():
                take(live, live.env.reset(), max_turns)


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
        action = tools.calls_of(reply.message) or benchmark.read_action(reply.text, reply.finished)
        seen = live.dialogue.step
        live.dialogue.record(reply)
        live.episode.seen.append(seen)
        live.episode.last_offer = seen.actions
        live.episode.turns.append(Turn(seen.observation, reply.text, action, finished=reply.finished))
        if action is None:
            observation = f"{NO_ACTION} {seen.observation.removeprefix(NO_ACTION).lstrip()}"
            yield live, replace(seen, observation=observation, reward=0.0)
        else:
            acting.append(live)
            actions.append(action)
    if acting:
        envs = [live.env for live in acting]
        steps = tools.step_all(benchmark, envs, actions) if benchmark.calls_tools else benchmark.step_all(envs, actions)
        yield from zip(acting, steps, strict=True)


def take(live: RunningEpisode, step: Step | Exception, max_turns: int) -> None:
    """Take the environment's answer: end the episode, or build its next prompt."""
    if isinstance(step, Exception):
        raise step
    episode = live.episode
    step = checked(step)
    episode.success = step.success
    episode.score = step.score
    episode.metrics |= step.metrics
    if step.feedback not in episode.feedback:
        episode.feedback = f"{episode.feedback} {step.feedback}".strip()
    if episode.turns:
        episode.turns[-1].result = step.observation
        episode.turns[-1].reward = step.reward
    if not step.done and len(episode.turns) < max_turns:
        live.dialogue.observe(step)
    elif not 0 <= episode.outcome <= 1:
        raise UserError(f"--reward score needs scores from 0 to 1, and an episode ended with {step.score}: scale them")
    else:
        live.close()


def checked(step: Step) -> Step:
    """With plain values. What has none costs its episode here, and not the run somewhere later."""
    if not isinstance(step, Step):
        raise TypeError(f"the environment answered with a {type(step).__name__}: return a skillforge.Step")
    score = float(step.score or bool(step.success))
    if not math.isfinite(score) or str(step.success).lower() == "nan" or step.success in ("False", "false"):
        raise ValueError(f"a Step has success={step.success!r} and score={step.score!r}: give a bool and a number")
    observation = "" if step.observation is None else str(step.observation)
    actions = [] if step.actions is None else [str(action) for action in step.actions]
    feedback = str(step.feedback or "")
    metrics = {str(name): float(value) for name, value in step.metrics.items()}
    if not all(map(math.isfinite, [step.reward, *metrics.values()])):
        raise ValueError(f"a Step has reward={step.reward!r} and metrics={step.metrics!r}: give finite numbers")
    plain = Step(
        observation, actions, bool(step.done), bool(step.success), score, feedback, float(step.reward), metrics
    )
    return replace(step, **vars(plain))


# --- Players ---


@dataclass
class ModelPlayer:
    sampler: Sampler
    tokens: Tokens
    temperature: float

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply]:
        if not any(live.episode.turns for live in batch):
            self.sampler.forget()  # what other games left there would change the last bits, and a resumed run lacks it
        prompts = [live.dialogue.ids for live in batch]
        seeds = [live.seed() for live in batch]
        samples = self.sampler.sample(prompts, seeds, max_tokens, self.temperature, self.tokens.stop)
        return [as_reply(prompt, sample, self.tokens) for prompt, sample in zip(prompts, samples, strict=True)]


def as_reply(prompt: list[int], sample: Sample, tokens: Tokens, first_words: str = "") -> Reply:
    finished = sample.ids[-1] in tokens.stop
    text = first_words + tokens.decode(sample.ids)
    if not finished and "think>" not in text and still_thinking(tokens.decode(tokens.after)):
        text = f"<think>{text}"  # the chat template opened it, and the reply was cut off inside
    return Reply(text, sample.ids, sample.logprobs, finished, (len(prompt), len(sample.ids)))


@dataclass
class ExpertPlayer:
    """The benchmark's scripted player, which the warm-up imitates."""

    benchmark: Benchmark
    tokens: Tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply]:
        replies = []
        for live in batch:
            if live.expert is None:
                live.expert = self.benchmark.expert(live.job.task, live.job.skills, random.Random(live.job.seed))
            action = live.expert(live.dialogue.step)
            text = self.benchmark.write_action(action, live.dialogue.form.think)
            ids = [*self.tokens.encode(text), self.tokens.end]
            replies.append(Reply(text, ids, learnt=not isinstance(action, Slip)))
        return replies


# --- On all ranks ---


def play_on_all_ranks(
    benchmark: Benchmark,
    jobs: list[Job],
    player: Player,
    form: PromptForm,
    label: str | None = None,
    out: Path | None = None,
) -> list[Episode]:
    """Each rank plays its share, and all get every episode. `out` keeps the first error's traceback."""
    shown = label if ranks.rank() == 0 else None
    episodes = ranks.spread(lambda share: play(benchmark, share, player, form, shown), jobs)
    report_troubles(episodes, out)
    return episodes


def play_each_once(
    benchmark: Benchmark,
    tasks: list[Task],
    library: Library,
    player: Player,
    form: PromptForm,
    seed: int,
    repeats: int = 1,
    play_jobs: Callable[..., list[Episode]] = play_on_all_ranks,
) -> list[Episode]:
    """All tasks under `seed`, then under each next seed."""
    jobs = evaluation_jobs(tasks, library, form.top_k, seed, repeats)
    episodes = play_jobs(benchmark, jobs, player, form, "evaluating")
    return [episode for repeat in range(repeats) for episode in episodes[repeat::repeats]]


def evaluation_jobs(tasks: list[Task], library: Library, top_k: int, seed: int, repeats: int = 1) -> list[Job]:
    """A task's repeats stand side by side, to share their tokens."""
    jobs = []
    for task in tasks:
        skills = library.retrieve(task, top_k)
        jobs += [Job(task, skills, derive_seed(seed + repeat, "evaluate", task.id)) for repeat in range(repeats)]
    return jobs


# --- Telling the user of errors, of skills that did not fit, and of replies that were cut off ---


TRACEBACK = "traceback.txt"


def report_troubles(episodes: Sequence[Episode], run: Path | None) -> None:
    dropped = sorted({skill_id for episode in episodes for skill_id in episode.dropped_ids})
    if dropped:
        count = sum(bool(episode.dropped_ids) for episode in episodes)
        ranks.say(
            f"warning: in {count} of {len(episodes)} episodes some skills did not fit the prompt, and were neither"
            f" shown nor credited ({', '.join(dropped[:10])}): raise --max-prompt-tokens, or lower --top-k"
        )
    check_errors(episodes, run)
    warn_of_cut_replies(stats.cut_replies(episodes))


def check_errors(episodes: Sequence[Episode], run: Path | None = None) -> None:
    """Warn, or stop if nothing else is left. The run's folder keeps the first traceback."""
    failed = [episode for episode in episodes if episode.error]
    if not failed:
        return
    first = failed[0].error
    if run:
        if ranks.rank() == 0 and not (run / TRACEBACK).exists():
            files.write_text(run / TRACEBACK, f"In the task {failed[0].task.id}:\n{failed[0].traceback}")
        first = f"{first} (see {run / TRACEBACK})"
    if len(failed) == len(episodes):
        raise UserError(f"all {len(failed)} episodes ended in an error; fix it and use --resume. The first: {first}")
    ranks.say(f"warning: {len(failed)} of {len(episodes)} episodes ended in an error, not counted: {first}")


def warn_of_cut_replies(share: float, flag: str = "--max-reply-tokens") -> None:
    if share > 0.2:
        ranks.say(f"warning: {share:.0%} of replies were cut off: raise {flag}, or use --no-think if the model thinks")


def require_complete(episodes: Sequence[Episode], max_error_share: float) -> None:
    """The episodes that get through are seldom a fair sample.

    One accident is borne however few the episodes are, unless the share is 0.
    """
    errors = [episode.error for episode in episodes if episode.error]
    borne = max(max_error_share * len(episodes), 1) if max_error_share else 0
    if len(errors) > borne:
        raise UserError(
            f"incomplete: {len(errors)} of {len(episodes)} episodes ended in an error. Fix it and use --resume, which"
            f" plays only those, or raise --max-error-share. The first: {errors[0]}"
        )
