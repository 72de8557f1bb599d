"""What `seed` and `evolve` share: a frozen agent, its teacher, and the budget of calls and tokens for both."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillforge import files, ranks, saved, stats
from skillforge.api import Api
from skillforge.benchmark import Benchmark
from skillforge.chat import connect_teacher, frozen_agent
from skillforge.config import AtLeastOne, ModelFlags, TeacherFlags
from skillforge.episodes import Chat, Episode, Messages, Reply, UserError
from skillforge.frozen import costs
from skillforge.journal import Journal
from skillforge.judge import JudgeFlags, connect_judge
from skillforge.rollout import Job, Player, RunningEpisode, require_complete
from skillforge.runs import Run
from skillforge.stages import read_episodes
from skillforge.teacher import Teacher

Replies = Sequence[Reply | Exception]


@dataclass(kw_only=True)
class Limits:
    """What a run may spend."""

    max_calls: AtLeastOne = 50_000
    """The most calls of agent, teacher and judge together, with probes and retries. It is never passed."""
    max_total_tokens: AtLeastOne = 20_000_000
    """The most tokens of prompts and replies, as the server counts them. The last calls under way can pass it."""


class Budget:
    """A call is written to usage.json before it is made, so a run that is killed and resumed forgets none."""

    def __init__(self, limits: Limits, run: Path) -> None:
        self.limits = limits
        self.path = run / "usage.json"
        self.lock = threading.Lock()
        nothing = dict.fromkeys(("calls", "prompt_tokens", "reply_tokens", "uncounted_calls"), 0)
        self.used = files.read_json(self.path) if self.path.exists() else nothing

    def spent(self) -> list[float]:
        """Calls, and tokens."""
        return [self.used["calls"], self.used["prompt_tokens"] + self.used["reply_tokens"]]

    def allows(self, calls: float, tokens: float) -> bool:
        spent_calls, spent_tokens = self.spent()
        return spent_calls + calls <= self.limits.max_calls and spent_tokens + tokens <= self.limits.max_total_tokens

    def count_calls(self, calls: int) -> None:
        with self.lock:
            if not self.allows(calls, calls):
                remedy = "raise --max-calls or --max-total-tokens, and use --resume"
                raise UserError(f"the budget is spent ({self}): {remedy}")
            self.used["calls"] += calls
            self.used["uncounted_calls"] += calls  # until their replies bring a count of tokens
            self._save()

    def count_tokens(self, replies: Replies) -> None:
        with self.lock:
            for reply in replies:
                if isinstance(reply, Reply) and any(reply.usage):
                    self.used["prompt_tokens"] += reply.usage[0]
                    self.used["reply_tokens"] += reply.usage[1]
                    self.used["uncounted_calls"] -= 1
            self._save()

    def _save(self) -> None:
        if self.path.with_name("config.json").exists():  # a run that fails its first probe leaves no folder
            files.write_json(self.path, self.used)

    def __str__(self) -> str:
        text = "{calls:,} calls, {prompt_tokens:,} prompt and {reply_tokens:,} reply tokens"
        if self.used["uncounted_calls"]:
            text += ", and no token count for {uncounted_calls:,} calls"
        return text.format(**self.used)


class Models:
    """The agent and its teacher, on one budget and one journal."""

    player: Player
    teacher: Teacher

    def __init__(self, run: Run, limits: Limits, judging: JudgeFlags) -> None:
        if ranks.count() > 1:
            raise UserError("this command runs in one process: start it with python, not torchrun")
        self.run = run
        self.limits = limits
        self.judging = judging
        self.budget = Budget(limits, run.folder)
        self.journal = Journal(run.folder)

    def connect_teacher(self, flags: TeacherFlags, model_flags: ModelFlags) -> None:
        self.teacher = connect_teacher(flags, model_flags, self.journal, self.budget)
        if not isinstance(self.teacher.chat, Api):
            self.teacher.chat = counted_chat(self.teacher.chat, self.budget)

    def connect(self, flags: ModelFlags, benchmark: Benchmark, teacher_flags: TeacherFlags | None) -> None:
        """Without `teacher_flags` there is no teacher. A local agent that teaches itself is loaded only once."""
        is_local = not saved.is_url(flags.model)
        teaches_itself = is_local and teacher_flags and teacher_flags.teacher == "policy"
        if teacher_flags and not teaches_itself:
            self.connect_teacher(teacher_flags, flags)
        judge = connect_judge(self.judging, flags, self.journal, self.budget)
        if judge:
            if not isinstance(judge.chat, Api):
                judge.chat = counted_chat(judge.chat, self.budget)
            benchmark.use_judge(judge.ask)
        player, chat = frozen_agent(flags, self.run.form, benchmark, keeper=self.journal, meter=self.budget)
        self.player = CountedPlayer(player, self.budget) if is_local else player
        if teacher_flags and teaches_itself:
            self.teacher = Teacher(counted_chat(chat, self.budget), teacher_flags.teacher_tokens, flags.seed)

    def check_judge(self, benchmark: Benchmark) -> None:
        if self.judging.judge and not benchmark.takes_a_judge:
            raise UserError("--judge scores free text under --env answers, and there is none here: drop it")
        earlier = saved.config_of(self.run.folder).get("flags")
        if earlier and bool(earlier.get("judge")) != bool(self.judging.judge):
            raise UserError(
                f"{self.run.folder} was scored in the other way: keep --judge as it was, or name a new --out"
            )

    # For --dry-run

    def agent_spending(
        self, flags: ModelFlags, benchmark: Benchmark, episodes: int, size: float
    ) -> list[costs.Spending]:
        """And its judge's. `size` is the tokens of a prompt."""
        form = self.run.form
        most = episodes * (form.max_turns or benchmark.max_turns)
        roles = [costs.Spending("agent", flags.model, episodes, most, size, form.max_reply_tokens)]
        if self.judging.judge:
            roles.append(
                costs.Spending("judge", self.judging.judge, 0, episodes, size + 100, self.judging.judge_tokens)
            )
        return roles

    def teacher_spending(self, flags: TeacherFlags, agent: ModelFlags, calls: int, size: float) -> costs.Spending:
        source = agent.model if flags.teacher == "policy" else flags.teacher
        return costs.Spending("teacher", source, calls, calls, size, flags.teacher_tokens)

    def print_plan(self, roles: list[costs.Spending]) -> None:
        costs.print_plan(roles, self.limits.max_calls, self.limits.max_total_tokens)

    # Playing

    def play_and_store(self, name: str, benchmark: Benchmark, jobs: list[Job], label: str | None) -> list[Episode]:
        """The episodes go to a file of this name. A resumed run plays only those again that ended in an error."""
        path = self.run.folder / f"{name}.jsonl"
        stored = read_episodes(path) if path.exists() else []
        if [episode.task for episode in stats.scored(stored)] == [job.task for job in jobs]:
            return stored
        self.journal.restore(jobs, stored)
        episodes = self.journal.play(benchmark, jobs, self.player, self.run.form, label)
        require_complete(episodes, self.run.flags.max_error_share)
        files.write_jsonl(path, map(Episode.readable, episodes))
        return episodes


# --- A server tells the budget of each call itself. A local model is wrapped ---


def counted_chat(chat: Chat, budget: Budget) -> Chat:
    def counted(conversations: Sequence[Messages], *settings: Any) -> Replies:
        budget.count_calls(len(conversations))
        replies = chat(conversations, *settings)
        budget.count_tokens(replies)
        return replies

    return counted


class CountedPlayer:
    def __init__(self, player: Player, budget: Budget) -> None:
        self.player = player
        self.budget = budget
        self.tokens = player.tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Replies:
        self.budget.count_calls(len(batch))
        replies = self.player.reply(batch, max_tokens)
        self.budget.count_tokens(replies)
        return replies
