"""Counting the calls and tokens of a frozen agent and its teacher, and stopping at a stated limit."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.chat import Chat, Messages
from skillforge.errors import UserError
from skillforge.flags import Frozen
from skillforge.rollout import Live, Player, Reply

Replies = Sequence[Reply | Exception]


@dataclass(kw_only=True)
class Limits(Frozen):
    max_calls: int = 50_000
    """Of the model and the teacher together. Never passed."""
    max_total_tokens: int = 20_000_000
    """Prompts and replies, as the server counts them. The calls of one turn can pass it, and then no more are made."""


class Budget:
    """The totals are written after every batch of calls, so a resumed run does not start from nothing."""

    def __init__(self, limits: Limits, path: Path) -> None:
        self.limits, self.path = limits, path
        nothing = dict.fromkeys(("calls", "prompt_tokens", "reply_tokens", "uncounted_calls"), 0)
        self.used = files.read_json(path) if path.exists() else nothing

    def spent(self) -> list[float]:
        """Calls, and tokens."""
        return [self.used["calls"], self.used["prompt_tokens"] + self.used["reply_tokens"]]

    def allows(self, calls: float, tokens: float) -> bool:
        made, read = self.spent()
        return made + calls <= self.limits.max_calls and read + tokens <= self.limits.max_total_tokens

    def require(self, calls: int) -> None:
        if not self.allows(calls, calls):
            raise UserError(f"the budget is spent ({self}): raise --max-calls or --max-total-tokens, and use --resume")

    def charge(self, replies: Replies) -> Replies:
        for reply in replies:
            prompt, answer = reply.usage if isinstance(reply, Reply) else (0, 0)
            for name, amount in zip(self.used, (1, prompt, answer, prompt == 0), strict=True):
                self.used[name] += amount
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
        uncounted = ", and no token count for {uncounted_calls:,} calls" * bool(self.used["uncounted_calls"])
        return ("{calls:,} calls, {prompt_tokens:,} prompt and {reply_tokens:,} reply tokens" + uncounted).format(
            **self.used
        )


class CountedPlayer:
    def __init__(self, player: Player, budget: Budget) -> None:
        self.player, self.budget, self.tokens = player, budget, player.tokens

    def reply(self, batch: Sequence[Live], max_tokens: int) -> Replies:
        self.budget.require(len(batch))
        return self.budget.charge(self.player.reply(batch, max_tokens))
