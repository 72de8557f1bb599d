"""The agent's prompt, turn by turn, and the rows of token ids that an episode leaves for training.

With --history N each turn has a fresh prompt, and so a row of its own. With --history all each turn's ids extend the
last turn's, and an episode is one row. A model behind a URL gets the same prompt as messages.
"""

from __future__ import annotations

import copy
import functools
import hashlib
import json
from collections.abc import Sequence
from string import Template
from typing import Any

from jinja2 import TemplateError

from skillforge import saved, tools
from skillforge.benchmark import Benchmark
from skillforge.config import WORDING, PromptForm
from skillforge.episodes import Episode, Messages, Reply, Row, Step, Turn, Unavailable, UserError
from skillforge.skills import Skill, as_prompt, describe
from skillforge.text import shorten


class Briefing:
    """What the prompts of all episodes share. Files and the chat template are read once."""

    def __init__(self, benchmark: Benchmark, form: PromptForm, tokens: Tokens | None) -> None:
        self.form = form
        self.wording = form.wording(benchmark.prompt_template or WORDING)
        self.system = form.system()
        self.tools = tools.declarations(benchmark)
        self.fields = {"instructions": benchmark.instructions, "format": benchmark.reply_format(form.think)}
        self.tokens = tokens  # None for an API
        self.result_tokens = tokens  # those that go on after a tool call
        if tokens and (self.system or self.tools):
            self.tokens, self.result_tokens = adapt_template(tokens, self.system, self.tools, form.think)


class Dialogue:
    """One episode as the agent sees it: `ids` for a sampler, `messages` for an API. A turn is `observe`, `record`."""

    def __init__(self, episode: Episode, skills: Sequence[Skill], briefing: Briefing) -> None:
        self.episode = episode
        self.briefing = briefing
        self.form = briefing.form
        self.tokens = briefing.tokens
        self.shown = list(skills)
        self.skills = as_prompt(skills, episode.task.goal)
        self.messages: Messages = []
        self.ids: list[int] = []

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

    def record(self, reply: Reply) -> None:
        """Add a reply exactly as it was sampled: tokenising its text again could give other ids."""
        self.messages = [*self.messages, reply.message or {"role": "assistant", "content": reply.text}]
        start = len(self.ids)
        self.ids = self.ids + reply.ids
        if reply.learnt and reply.ids:
            if not self.row.sampled:
                self.episode.rows.append(self.row)
            self.row.ids = self.ids
            self.row.sampled += range(start, len(self.ids))
            self.row.logprobs += reply.logprobs
            self.row.turns += [len(self.episode.turns)] * len(reply.ids)

    def extend(self, text: str) -> None:
        """Add the next observation to the transcript."""
        tokens = self.tokens
        news = [{"role": "user", "content": text}]
        if isinstance(self.episode.turns[-1].action, tools.Calls):
            tokens = self.briefing.result_tokens
            news = tools.as_messages(self.messages[-1], self.step, text, is_local=tokens is not None)
        self.messages = [*self.messages, *news]
        if tokens:
            self.ids = tokens.continued(self.ids, text)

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
            self.shrink(parts)
            cut = True
        self.row = Row([])
        return cut

    def render(self, turns: Sequence[Turn], parts: dict[str, str]) -> None:
        lines = [f"{turn.observation}\n> {turn.action or '(no action)'}" for turn in turns]
        history = "\n".join(["Recent turns:", *lines, "", "Now:"]) if turns else ""
        values = self.briefing.fields | parts | {"goal": self.episode.task.goal, "history": history}
        # A field that is empty takes its blank line with it.
        wording = self.briefing.wording.template
        paragraphs = [Template(part).safe_substitute(values) for part in wording.split("\n\n")]
        text = "\n\n".join(part for part in paragraphs if part.strip()).strip()
        system = [{"role": "system", "content": self.briefing.system}] if self.briefing.system else []
        self.messages = [*system, {"role": "user", "content": text}]
        if self.tokens:
            self.ids = self.tokens.opening(text)

    def size(self) -> int:
        """In tokens. An API's tokenizer is unknown, so there it is an estimate."""
        if self.tokens:
            return len(self.ids)
        if self.briefing.tools:
            return len(json.dumps([self.messages, self.briefing.tools], ensure_ascii=False)) // 4
        return sum(len(str(message.get("content"))) for message in self.messages) // 4

    def shrink(self, parts: dict[str, str]) -> None:
        """Take from the longest part until the prompt fits. Skills go whole: half a rule can mislead."""
        episode = self.episode
        skills = self.shown
        while self.size() > self.form.max_prompt_tokens:
            longest = max(parts, key=lambda name: len(parts[name]))
            if skills and (longest == "skills" or len(parts[longest]) < 50):
                skills = _without_one(skills, episode.task.goal)
                parts["skills"] = as_prompt(skills, episode.task.goal)
            elif len(parts[longest]) < 50:
                raise ValueError("the goal and instructions alone fill the prompt: raise --max-prompt-tokens")
            else:
                parts[longest] = shorten(parts[longest], len(parts[longest]) * 3 // 4)
            self.render([], parts)
        if not episode.turns:  # a skill that the first prompt lacks stays out, and gets no credit
            self.shown = skills
            self.skills = parts["skills"]
            shown_ids = [skill.id for skill in skills]
            episode.dropped_ids = [skill_id for skill_id in episode.skill_ids if skill_id not in shown_ids]
            episode.skill_ids = shown_ids


def rows_under(episode: Episode, skills: Sequence[Skill], briefing: Briefing) -> list[Row]:
    """The rows that the episode would have left, had the agent seen these skills and replied with the same tokens."""
    replies = [Reply(turn.reply) for turn in episode.turns]
    for row in episode.rows:
        for position, number, logprob in zip(row.sampled, row.turns, row.logprobs, strict=True):
            replies[number].ids.append(row.ids[position])
            replies[number].logprobs.append(logprob)
    other = Episode(episode.task, [skill.id for skill in skills])
    dialogue = Dialogue(other, skills, briefing)
    for step, reply, turn in zip(episode.seen, replies, episode.turns, strict=True):
        dialogue.observe(step)
        dialogue.record(reply)
        other.turns.append(turn)
    return other.rows


def _without_one(skills: list[Skill], goal: str) -> list[Skill]:
    """The last in rank goes, unless one is over twice as long as all the others together."""
    lengths = [len(describe(skill, goal)) for skill in skills]
    place = lengths.index(max(lengths)) if max(lengths) > sum(lengths) * 2 / 3 else len(skills) - 1
    return skills[:place] + skills[place + 1 :]


# --- The chat template as token ids ---


class Tokens:
    """A model's chat template as pieces of ids, so that a transcript can grow without being tokenised again."""

    def __init__(self, source: str, think: bool = False) -> None:
        self.tokenizer: Any = load_tokenizer(source)
        self.before, self.between, self.after = template_pieces(self.tokenizer, think)
        self.end = self.tokenizer.eos_token_id  # the token that closes a reply
        if self.between and self.between[0] in self.tokenizer.added_tokens_decoder:
            self.end = self.between.pop(0)
        self.stop = {self.end, self.tokenizer.eos_token_id} - {None}
        self.known = len(self.tokenizer)

    def encode(self, text: str) -> list[int]:
        """Text stays text: an observation that spells out a control token does not become one."""
        return list(_encode(self.tokenizer, text))

    def decode(self, ids: list[int]) -> str:
        """Models have more output rows than their tokenizers have tokens, and now and then they sample one."""
        return self.tokenizer.decode([token for token in ids if token < self.known and token not in self.stop])

    def opening(self, text: str) -> list[int]:
        return self.before + self.encode(text) + self.after

    def continued(self, ids: list[int], text: str) -> list[int]:
        """`ids`, which end in a reply, then the next user message."""
        closed = ids if ids[-1] in self.stop else [*ids, self.end]
        return closed + self.between + self.encode(text) + self.after

    def fingerprint(self) -> str:
        """Equal for two models when ids that one sampled mean the same to the other."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]


def load_tokenizer(source: str) -> Any:
    import transformers

    if saved.is_url(source):
        raise UserError(f"{source} is a URL, and this command needs the weights: give a hub name or a folder")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(saved.locate(source))
    except OSError as error:
        cause = str(error).splitlines()[0]
        raise Unavailable(f"cannot load the model {source} ({cause}): check its name, and the network") from None
    if not tokenizer.chat_template:
        raise UserError(f"{source} has no chat template: use an instruction-tuned model")
    return tokenizer


def _check_channels(text: str, source: str) -> None:
    """We know reasoning only inside <think> </think>. In a channel it would be taken for the reply."""
    if "<|channel|>" in text or "<|message|>" in text:  # gpt-oss
        raise UserError(f"{source} replies in channels, which only a server takes apart: serve it, and give its URL")
    if "<|think|>" in text:  # Gemma 4
        raise UserError(f"{source} reasons in a channel, which only a server takes apart: add --no-think, or serve it")


def template_pieces(tokenizer: Any, think: bool) -> list[list[int]]:
    """The ids before the first message, between a reply and the next message, and after a message."""
    markers = [
        {"role": "user", "content": "@first@"},
        {"role": "assistant", "content": "@reply@"},
        {"role": "user", "content": "@second@"},
    ]
    text = tokenizer.apply_chat_template(markers, tokenize=False, add_generation_prompt=True, enable_thinking=think)
    _check_channels(text, tokenizer.name_or_path)
    before = text.split("@first@")[0]
    between = text.split("@reply@")[1].split("@second@")[0]
    after = text.split("@second@")[1]
    return [tokenizer.encode(piece, add_special_tokens=False) for piece in (before, between, after)]


@functools.lru_cache(maxsize=128)  # the episodes of a group see the same texts
def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


# --- Second reading: a system prompt and tools in the chat template ---

_TOOLS_IN_WORDS = (
    'To call a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. These are your tools:\n'
)


def in_words(system: str, declared: list[Any]) -> str:
    """The system prompt, and after it the tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in declared)
    return f"{system}\n\n{_TOOLS_IN_WORDS}{listed}".strip() if declared else system


def _render(tokens: Tokens, messages: list[dict[str, Any]], declared: list[Any], think: bool) -> str:
    """Nothing, if the template refuses such messages."""
    options = {"tools": declared or None, "enable_thinking": think}
    try:
        return tokens.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    except (TemplateError, TypeError):
        return ""


def _for_results(tokens: Tokens, declared: list[Any], think: bool) -> Tokens | None:
    """Tokens that go on with a tool's result. None if the template has no tools, or calls that we cannot read back."""
    name = declared[0]["function"]["name"]
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"key": "@value@"}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "@first@"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "name": name, "content": "@result@"},
    ]
    opening, _, rest = _render(tokens, messages, declared, think).partition("@first@")
    reply, found, after = rest.partition("@result@")
    ids = tokens.tokenizer.encode(reply, add_special_tokens=False)
    is_readable = "@value@" in (tools.read_action(reply, finished=False) or "")
    if not (found and name in opening and is_readable and tokens.end in ids):
        return None
    results = copy.copy(tokens)
    results.between = ids[len(ids) - ids[::-1].index(tokens.end) :]
    results.after = tokens.tokenizer.encode(after, add_special_tokens=False)
    return results


def adapt_template(tokens: Tokens, system: str, declared: list[Any], think: bool) -> tuple[Tokens, Tokens]:
    """The tokens that open a conversation, and those that go on after a call.

    What the template has no place for is said in words: tools in the system prompt, and that in the first message.
    """
    results = _for_results(tokens, declared, think) if declared else None
    if declared and not results:
        system = in_words(system, declared)
    messages = [{"role": "system", "content": "@system@"}] if system else []
    messages.append({"role": "user", "content": "@first@"})
    before = _render(tokens, messages, declared if results else [], think).partition("@first@")[0]
    head, has_system, tail = before.partition("@system@")
    opening = copy.copy(tokens)
    as_ids = functools.partial(tokens.tokenizer.encode, add_special_tokens=False)
    if has_system or not system:
        opening.before = as_ids(head) + tokens.encode(system) + as_ids(tail)
    else:
        opening.before = tokens.before + tokens.encode(f"{system}\n\n")
    return opening, results or opening
