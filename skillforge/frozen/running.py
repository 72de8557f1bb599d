"""Running an agent that is your own function, within a budget: for the trials, and for the teacher's tries."""

import asyncio
import inspect
import json
import numbers
import threading
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from skillforge import files, stats
from skillforge.episodes import Episode, Messages, Outcome, Task, Turn, UserError, final_answer
from skillforge.frozen.logs import read_conversation
from skillforge.journal import Journal
from skillforge.lessons import as_solved_turns
from skillforge.rollout import Job, check_errors, note_error
from skillforge.skills import Skill, as_prompt
from skillforge.teacher import TEMPERATURE, Teacher

Agent = Callable[[Task, str], Outcome | float | Awaitable[Outcome | float]]

ERRORS_IN_A_ROW = 10  # then the agent is taken to be broken, and no more of the budget goes to it
FEW_EXAMPLES = 5


def _as_from_the_user(message: Any) -> Any:
    """The reader of logs would skip a system prompt, which the teacher needs to answer a task."""
    is_system = isinstance(message, dict) and message.get("role") in ("system", "developer")
    return message | {"role": "user"} if is_system else message


def _turns(trace: Any, skills: str) -> list[Turn]:
    """A trace that is no conversation is shown as text. The teacher sees only the start and end of a long action."""
    if not isinstance(trace, str):
        try:
            opening, turns = read_conversation(list(map(_as_from_the_user, trace)))
        except (ValueError, TypeError):
            trace = json.dumps(trace, default=str, ensure_ascii=False, indent=0)
        else:
            for first in turns[:1]:
                first.observation = opening.replace(skills, "")
            return turns
    return [Turn("", part, part) for part in (trace.splitlines() if len(trace) > 200 else [trace]) if part.strip()]


def _fill(episode: Episode, result: Any, skills: str) -> None:
    outcome = result if isinstance(result, Outcome) else Outcome(result)
    score = outcome.score.item() if hasattr(outcome.score, "item") else outcome.score  # numpy's bool is no number
    if not isinstance(score, numbers.Real) or not 0 <= float(score) <= 1:
        raise UserError(f"your function gave {score!r:.80}: return a bool, a score from 0 to 1, or an Outcome with one")
    episode.score = float(score)
    episode.success = episode.score == 1
    episode.graded = 0 < episode.score < 1
    episode.turns = _turns(outcome.trace or "", skills)
    episode.feedback = str(outcome.feedback or "")


class Runner:
    """It counts a run before it begins, so `max_runs` holds for all calls with one `out`, even after a kill."""

    def __init__(self, run: Agent, out: Path | None, max_runs: int, concurrency: int) -> None:
        self.run = run
        self.out = out
        self.max_runs = max_runs
        self.concurrency = concurrency
        self.journal = Journal(out, name="runs") if out else None
        self.usage = files.read_json(out / "usage.json") if out else {"runs": 0, "errors": 0}
        self.errors_in_a_row = 0
        self.lock = threading.Lock()
        self.loop = asyncio.new_event_loop()  # one for all runs, since an async client belongs to its first loop

    def _count(self, key: str) -> None:
        self.usage[key] += 1
        if self.out:
            files.write_json(self.out / "usage.json", self.usage)

    def _call(self, task: Task, skills: str) -> Any:
        async def awaited(result: Awaitable[Any]) -> Any:
            return await result

        result = self.run(task, skills)
        if inspect.isawaitable(result):
            return asyncio.run_coroutine_threadsafe(awaited(result), self.loop).result()
        return result

    def _play_one(self, job: Job) -> Episode:
        episode = job.new_episode(graded=False)
        with self.lock:
            if self.usage["runs"] >= self.max_runs or self.errors_in_a_row >= ERRORS_IN_A_ROW:
                episode.error = f"it was not run: {self}"
                return episode
            self._count("runs")
        skills = as_prompt(job.skills, job.task.goal)
        try:
            result = self._call(job.task, skills)
        except Exception as error:
            note_error(episode, error)
        else:
            _fill(episode, result, skills)
        with self.lock:
            self.errors_in_a_row = self.errors_in_a_row + 1 if episode.error else 0
            if episode.error:
                self._count("errors")
        if self.journal:
            self.journal.keep_episode(job, episode)
        return episode

    def can_pay(self, jobs: Sequence[Job], reserve: int) -> bool:
        cost = sum(not (self.journal and self.journal.episode_of(job)) for job in jobs)
        return not cost or self.usage["runs"] + cost + reserve <= self.max_runs

    def play(self, jobs: Sequence[Job], errors_are_final: bool = False) -> list[Episode]:
        """In forging they are: another outcome would change all later steps, which would then be paid for again."""
        kept = [self.journal.episode_of(job) if self.journal else None for job in jobs]
        missing = [job for job, episode in zip(jobs, kept, strict=True) if episode is None]
        pool = ThreadPoolExecutor(self.concurrency)
        try:
            played = list((pool.map if self.concurrency > 1 else map)(self._play_one, missing))
        finally:
            pool.shutdown(cancel_futures=True)
        new = iter(played)
        episodes = [episode or next(new) for episode in kept]

        failed = [episode for episode in played if episode.traceback]
        if failed and self.out:
            files.write_text(self.out / "traceback.txt", failed[0].traceback)
        if self.errors_in_a_row >= ERRORS_IN_A_ROW or not stats.scored(episodes):
            cause = (failed or episodes)[-1].error
            raise UserError(f"your function keeps failing ({cause}): fix it, and call again with the same `out`")
        check_errors(episodes)
        for job, episode in zip(missing, played, strict=True):
            if self.journal and episode.error and errors_are_final:
                self.journal.keep_episode(job, episode, even_an_error=True)
        return episodes

    def __str__(self) -> str:
        return f"{self.usage['runs']:,} of {self.max_runs:,} runs, {self.usage['errors']:,} errors"


@contextmanager
def running(run: Agent, out: str | Path | None, max_runs: int, concurrency: int) -> Iterator[Runner]:
    if not callable(run) or concurrency < 1:
        raise UserError("give your agent as a function of a task and its skills, and a `concurrency` of 1 or more")
    folder = Path(out).expanduser() if out else None
    with ExitStack() as ending:
        if folder:
            is_ours = (folder / "usage.json").exists() and "runs" in files.read_json(folder / "usage.json")
            if not is_ours and (folder.is_file() or any(folder.glob("[!.]*"))):
                raise UserError(f"`out` is {folder}, which holds something else: name a new folder")
            ending.callback(files.take_lock(folder).release)
            if not is_ours:
                files.write_json(folder / "usage.json", {"runs": 0, "errors": 0})
        runner = Runner(run, folder, max_runs, concurrency)
        thread = threading.Thread(target=runner.loop.run_forever, daemon=True)
        thread.start()
        try:
            yield runner
        finally:
            runner.loop.call_soon_threadsafe(runner.loop.stop)
            thread.join()
            runner.loop.close()


@dataclass
class Hints:
    """Only `run` can play a task. So the teacher tries one by writing an answer, which the agent gets as an example."""

    runner: Runner
    reserve: int  # runs that it must leave
    briefings: dict[Task, str] = field(default_factory=dict)  # what the agent was told, but for its goal and skills
    own_wins: list[Skill] = field(default_factory=list)  # the first few. They show the teacher what a reply looks like

    def note(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            goal = episode.task.goal
            for first in episode.turns[:1]:
                self.briefings[episode.task] = "".join(first.observation.rsplit(goal, 1)).strip()
            is_new = episode.success and all(win.title != goal for win in self.own_wins)
            if is_new and len(self.own_wins) < FEW_EXAMPLES and len(episode.turns) == 1:
                self.own_wins.append(Skill("win", goal, episode.turns[0].action or ""))

    def conversation(self, job: Job) -> Messages:
        examples = [*self.own_wins[len(job.skills) :], *job.skills]
        return as_solved_turns(self.briefings.get(job.task, ""), examples, job.task.goal)

    def play(self, teacher: Teacher, jobs: list[Job], by_example: bool) -> list[Episode]:
        """A task's different answers are tried one after another, the commonest first, until one wins."""
        if not by_example:
            return []
        seeds = [job.seed for job in jobs]
        replies = teacher.chat(list(map(self.conversation, jobs)), seeds, teacher.max_tokens, TEMPERATURE)
        episodes = []
        answers: dict[Task, Counter[str]] = defaultdict(Counter)
        for job, reply in zip(jobs, replies, strict=True):
            if isinstance(reply, Exception):
                episodes.append(Episode(job.task, error=str(reply)))
            elif final_answer(reply):
                answers[job.task][" ".join(final_answer(reply).split())] += 1
        while answers:
            hinted = []
            for task, counts in answers.items():
                answer = max(counts, key=lambda answer: counts[answer])
                del counts[answer]
                hinted.append(Job(task, [Skill("hint", task.goal, answer)], jobs[0].seed))
            if not self.runner.can_pay(hinted, self.reserve):
                break
            played = self.runner.play(hinted, errors_are_final=True)
            episodes += played
            answers = {each.task: answers[each.task] for each in played if answers[each.task] and not each.success}
        return episodes
