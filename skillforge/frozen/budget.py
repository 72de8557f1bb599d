"""Counting the calls and tokens of a frozen agent and its teacher, and stopping at a stated limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.config import AtLeastOne
from skillforge.episodes import Chat, Messages, Reply, UserError
from skillforge.rollout import Player, RunningEpisode

Replies = Sequence[Reply | Exception]


@dataclass(kw_only=True)
class Limits:
    max_calls: AtLeastOne = 50_000
    """The most calls of the model and the teacher together. It is never passed."""
    max_total_tokens: AtLeastOne = 20_000_000
    """The most tokens of prompts and replies, as the server counts them. The calls of one last turn can pass it."""


class Budget:
    """The totals are written after every batch of calls, so a resumed run does not start from nothing."""

    def __init__(self, limits: Limits, path: Path) -> None:
        self.limits = limits
        self.path = path
        nothing = dict.fromkeys(("calls", "prompt_tokens", "reply_tokens", "uncounted_calls"), 0)
        self.used = files.read_json(path) if path.exists() else nothing

    def spent(self) -> list[float]:
        """Calls, and tokens."""
        return [self.used["calls"], self.used["prompt_tokens"] + self.used["reply_tokens"]]

    def allows(self, calls: float, tokens: float) -> bool:
        spent_calls, spent_tokens = self.spent()
        return spent_calls + calls <= self.limits.max_calls and spent_tokens + tokens <= self.limits.max_total_tokens

    def require(self, calls: int) -> None:
        if not self.allows(calls, calls):
            raise UserError(f"the budget is spent ({self}): raise --max-calls or --max-total-tokens, and use --resume")

    def charge(self, replies: Replies) -> Replies:
        for reply in replies:
            if isinstance(reply, Reply) and reply.kept:
                continue
            prompt_tokens, reply_tokens = reply.usage if isinstance(reply, Reply) else (0, 0)
            self.used["calls"] += 1
            self.used["prompt_tokens"] += prompt_tokens
            self.used["reply_tokens"] += reply_tokens
            if prompt_tokens == 0:
                self.used["uncounted_calls"] += 1
        files.write_json(self.path, self.used)
        return replies

    def chat(self, chat: Chat) -> Chat:
        def counted(conversations: Sequence[Messages], *settings: Any) -> Replies:
            self.require(len(conversations))
            return self.charge(chat(conversations, *settings))

        return counted

    def player(self, player: Player) -> Player:
        return CountedPlayer(player, self)

    def __str__(self) -> str:
        text = "{calls:,} calls, {prompt_tokens:,} prompt and {reply_tokens:,} reply tokens"
        if self.used["uncounted_calls"]:
            text += ", and no token count for {uncounted_calls:,} calls"
        return text.format(**self.used)


class CountedPlayer:
    def __init__(self, player: Player, budget: Budget) -> None:
        self.player = player
        self.budget = budget
        self.tokens = player.tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Replies:
        self.budget.require(len(batch))
        return self.budget.charge(self.player.reply(batch, max_tokens))
