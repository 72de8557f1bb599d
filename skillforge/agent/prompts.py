"""The one prompt builder, in its two forms: a fresh prompt for each turn, or a growing transcript."""

from collections.abc import Sequence
from string import Template
from typing import Any

from skillforge.agent import fitting
from skillforge.benchmark import Benchmark
from skillforge.episodes import Episode, Row, Step, Turn
from skillforge.library.skill import Skill, as_prompt
from skillforge.model.tokens import Tokens
from skillforge.prompt_form import PromptForm
from skillforge.replies import Messages


class Dialogue:
    """One episode as the agent sees it: `messages` for an API, `ids` for a sampler. It fills the episode's rows."""

    def __init__(
        self,
        episode: Episode,
        skills: Sequence[Skill],
        benchmark: Benchmark,
        form: PromptForm,
        wording: Template,
        tokens: Tokens | None,
    ) -> None:
        self.episode = episode
        self.form = form
        self.wording = wording
        self.tokens = tokens
        reply_format = benchmark.reply_format(form.think)
        self.fixed = {"instructions": benchmark.instructions, "goal": episode.task.goal, "format": reply_format}
        self.shown = list(skills)
        self.skills = as_prompt(skills, episode.task.goal)
        self.messages: Messages = []
        self.ids: list[int] = []

    def size(self) -> int:
        """In tokens. An API's tokenizer is unknown, so there it is an estimate."""
        return len(self.ids) if self.tokens else sum(len(message["content"]) for message in self.messages) // 4

    def observe(self, step: Step) -> None:
        """Build the prompt for the next turn."""
        self.step = step
        actions = "Admissible actions: " + "; ".join(step.actions) if self.form.show_actions and step.actions else ""
        budget = self.form.max_prompt_tokens
        turns = self.episode.turns
        if self.form.history != "all":
            recent = turns[max(0, len(turns) - self.form.history) :]
            self.episode.cuts += self.begin_row(recent, actions, budget)
        elif not turns:
            self.episode.cuts += self.begin_row([], actions, budget)
        else:
            self.extend(f"{step.observation}\n\n{actions}" if actions else step.observation)
            if self.size() > budget:
                self.begin_row(turns, actions, budget * 2 // 3)  # leave the new transcript room to grow
                self.episode.cuts += 1

    def extend(self, text: str) -> None:
        self.messages = [*self.messages, {"role": "user", "content": text}]
        if self.tokens:
            self.ids = self.tokens.continued(self.ids, text)

    def begin_row(self, turns: Sequence[Turn], actions: str, history_budget: int) -> bool:
        """A fresh prompt that fits. Old turns go first; goal and reply format always stay. True if anything was cut."""
        parts = {"skills": self.skills, "observation": self.step.observation, "actions": actions}
        self.render(turns, parts)
        cut = False
        while turns and self.size() > history_budget:
            turns = turns[1 + len(turns) // 8 :]
            self.render(turns, parts)
            cut = True
        if self.size() > self.form.max_prompt_tokens:
            fitting.shrink(self, parts)
            cut = True
        self.row = Row([])
        return cut

    def render(self, turns: Sequence[Turn], parts: dict[str, str]) -> None:
        lines = [f"{turn.observation}\n> {turn.action or '(no action)'}" for turn in turns]
        history = "\n".join(["Recent turns:", *lines, "", "Now:"]) if turns else ""
        values = self.fixed | parts | {"history": history}
        # A field that is empty takes its blank line with it.
        paragraphs = [Template(part).safe_substitute(values) for part in self.wording.template.split("\n\n")]
        text = "\n\n".join(part for part in paragraphs if part.strip()).strip()
        self.messages = [{"role": "user", "content": text}]
        if self.tokens:
            self.ids = self.tokens.opening(text)

    def record(
        self, text: str, ids: list[int], logprobs: list[float], learnt: bool = True, tool_calls: Sequence[Any] = ()
    ) -> None:
        """Add a reply exactly as it was sampled: tokenising its text again could give other ids."""
        self.messages = [*self.messages, {"role": "assistant", "content": text}]
        start = len(self.ids)
        self.ids = self.ids + ids
        if learnt and ids:
            if not self.row.sampled:
                self.episode.rows.append(self.row)
            self.row.ids = self.ids
            self.row.sampled += range(start, len(self.ids))
            self.row.logprobs += logprobs
            self.row.turns += [len(self.episode.turns)] * len(ids)
