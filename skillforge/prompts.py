"""The one prompt builder, in its two forms."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import TYPE_CHECKING, Literal

from skillforge import files
from skillforge.episodes import Benchmark, Episode, Row, Step, Turn
from skillforge.errors import UserError

if TYPE_CHECKING:
    from skillforge.skills import Skill
    from skillforge.tokens import Tokens

WORDING = "$instructions\n$format\n\nTask: $goal\n\n$skills\n\n$history\n\n$observation\n\n$actions"
FIELDS = re.findall(r"\$(\w+)", WORDING)
CUT = " [...] "


@dataclass(kw_only=True)
class Form:
    """How the agent is prompted. A trained model remembers its form, which becomes the default wherever it is used."""

    history: int | Literal["all"] = 5
    """N: each turn is a fresh prompt with the last N turns. all: a transcript, which is many times cheaper."""
    think: bool = True
    """Ask for reasoning before the action."""
    show_actions: bool = True
    """List the admissible actions."""
    prompt: Path | None = None
    """A file of your own wording, with $instructions $format $goal $skills $history $observation $actions."""
    top_k: int = 6
    """Skills retrieved for an episode."""
    embedder: str | None = None
    """Retrieve by the cosine of this embedding model, such as intfloat/e5-base-v2. Default: BM25."""
    max_turns: int | None = None
    """Turn limit. Default: the benchmark's."""
    max_prompt_tokens: int = 4096
    """Longer prompts lose their oldest turns."""
    max_reply_tokens: int = 512
    """Limit of one reply."""

    def wording(self) -> Template:
        text = files.read_text(self.prompt) if self.prompt else WORDING
        used = {match["named"] or match["braced"] for match in Template.pattern.finditer(text)} - {None}
        if unknown := used - set(FIELDS):
            raise UserError(f"{self.prompt} has ${min(unknown)}: use ${', $'.join(FIELDS)}, or $$ for a dollar sign")
        if "observation" not in used:
            raise UserError(f"{self.prompt} never shows the agent what it sees: add $observation")
        return Template(text)


def shorten(text: str, length: int) -> str:
    """At most about `length` characters, with the cut in the middle marked."""
    return text if len(text) <= length else text[: length // 2] + CUT + text[len(text) - length // 2 :]


def describe(skill: Skill) -> str:
    return f"- {skill.title}: {skill.principle}" + (f" When: {skill.when_to_apply}" if skill.when_to_apply else "")


class Dialogue:
    """One episode as the agent sees it: `messages` for an API, `ids` for a sampler. It fills the episode's rows."""

    def __init__(
        self,
        episode: Episode,
        skills: Sequence[Skill],
        benchmark: Benchmark,
        form: Form,
        wording: Template,
        tokens: Tokens | None,
    ) -> None:
        self.episode, self.form, self.wording, self.tokens = episode, form, wording, tokens
        self.fixed = {
            "instructions": benchmark.instructions,
            "goal": episode.task.goal,
            "format": benchmark.reply_format(form.think),
        }
        self.skills = "\n".join(["Skills:", *map(describe, skills)]) if skills else ""
        self.messages: list[dict[str, str]] = []
        self.ids: list[int] = []

    def size(self) -> int:
        """In tokens. An API's tokenizer is unknown, so there it is an estimate."""
        return len(self.ids) if self.tokens else sum(len(message["content"]) for message in self.messages) // 4

    def observe(self, step: Step) -> None:
        """Build the prompt for the next turn."""
        self.step = step
        shown = step.actions if self.form.show_actions else []
        actions = "Admissible actions: " + "; ".join(shown) if shown else ""
        budget, turns = self.form.max_prompt_tokens, self.episode.turns
        if self.form.history != "all":
            self.episode.cuts += self.begin_row(turns[max(0, len(turns) - self.form.history) :], actions, budget)
        elif not turns:
            self.episode.cuts += self.begin_row([], actions, budget)
        else:
            text = f"{step.observation}\n\n{actions}" if actions else step.observation
            self.messages = [*self.messages, {"role": "user", "content": text}]
            if self.tokens:
                self.ids = self.tokens.continued(self.ids, text)
            if self.size() > budget:
                self.begin_row(turns, actions, budget * 2 // 3)  # leave the new transcript room to grow
                self.episode.cuts += 1

    def begin_row(self, turns: Sequence[Turn], actions: str, history_budget: int) -> bool:
        """A fresh prompt that fits. Old turns go first; goal and reply format always stay. True if anything was cut."""
        parts = {"skills": self.skills, "observation": self.step.observation, "actions": actions}
        kept = list(turns)
        self.render(kept, parts)
        cut = False
        while kept and self.size() > history_budget:
            kept, cut = kept[1 + len(kept) // 8 :], True
            self.render(kept, parts)
        while self.size() > self.form.max_prompt_tokens:
            longest = max(parts, key=lambda name: len(parts[name]))
            if len(parts[longest]) < 50:
                raise ValueError("the goal and instructions alone fill the prompt: raise --max-prompt-tokens")
            parts[longest], cut = shorten(parts[longest], len(parts[longest]) * 3 // 4), True
            self.render([], parts)
        self.row = Row([])
        return cut

    def render(self, turns: Sequence[Turn], parts: dict[str, str]) -> None:
        lines = [f"{turn.observation}\n> {turn.action or '(no action)'}" for turn in turns]
        values = self.fixed | parts | {"history": "\n".join(["Recent turns:", *lines, "", "Now:"]) if turns else ""}
        # A field that is empty takes its blank line with it.
        paragraphs = [Template(part).safe_substitute(values) for part in self.wording.template.split("\n\n")]
        text = "\n\n".join(part for part in paragraphs if part.strip()).strip()
        self.messages = [{"role": "user", "content": text}]
        if self.tokens:
            self.ids = self.tokens.opening(text)

    def record(self, text: str, ids: list[int], logprobs: list[float], learnt: bool = True) -> None:
        """Add a reply exactly as it was sampled."""
        self.messages = [*self.messages, {"role": "assistant", "content": text}]
        if not learnt:
            self.ids = self.ids + ids
        elif ids:
            if not self.row.sampled:
                self.episode.rows.append(self.row)
            self.row.sampled += range(len(self.ids), len(self.ids) + len(ids))
            self.row.logprobs += logprobs
            self.row.turns += [len(self.episode.turns)] * len(ids)
            self.row.ids = self.ids = self.ids + ids
