"""The dialogue of an agent that has a system prompt or tools: as an API takes them, or in a model's chat template."""

import copy
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

from jinja2 import TemplateError

from skillforge import readers, tool_calls
from skillforge.agent.prompts import Dialogue
from skillforge.benchmark import Benchmark
from skillforge.episodes import Turn
from skillforge.model.tokens import Tokens
from skillforge.prompt_form import PromptForm

_TOOLS_IN_WORDS = (
    'To call a tool, write <tool_call>{"name": NAME, "arguments": {...}}</tool_call>. These are your tools:\n'
)


def _render(tokens: Tokens, messages: list[dict[str, Any]], tools: list[Any], think: bool) -> str:
    """Nothing, if the template refuses such messages."""
    options = {"tools": tools or None, "enable_thinking": think}
    try:
        return tokens.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
    except (TemplateError, TypeError):
        return ""


def _for_results(tokens: Tokens, tools: list[Any], think: bool) -> Tokens | None:
    """Tokens that go on with a tool's result. None if the template has no tools, or calls that we cannot read back."""
    name = tools[0]["function"]["name"]
    call = {"id": "call00001", "type": "function", "function": {"name": name, "arguments": {"key": "@value@"}}}
    messages: list[dict[str, Any]] = [
        {"role": "user", "content": "@first@"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call00001", "name": name, "content": "@result@"},
    ]
    opening, _, rest = _render(tokens, messages, tools, think).partition("@first@")
    reply, found, after = rest.partition("@result@")
    ids = tokens.tokenizer.encode(reply, add_special_tokens=False)
    is_readable = "@value@" in (tool_calls.read_action(reply, finished=False) or "")
    if not (found and name in opening and is_readable and tokens.end in ids):
        return None
    results = copy.copy(tokens)
    results.between = ids[len(ids) - ids[::-1].index(tokens.end) :]
    results.after = tokens.tokenizer.encode(after, add_special_tokens=False)
    return results


def _adapted(tokens: Tokens, system: str, tools: list[Any], think: bool) -> tuple[Tokens, Tokens]:
    """The tokens that open a conversation, and those that go on after a call.

    What the template has no place for is said in words: tools in the system prompt, and that in the first message.
    """
    results = _for_results(tokens, tools, think) if tools else None
    if tools and not results:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        system = f"{system}\n\n{_TOOLS_IN_WORDS}{listed}".strip()
    messages = [{"role": "system", "content": "@system@"}] if system else []
    messages.append({"role": "user", "content": "@first@"})
    before = _render(tokens, messages, tools if results else [], think).partition("@first@")[0]
    head, has_system, tail = before.partition("@system@")
    opening = copy.copy(tokens)
    as_ids = functools.partial(tokens.tokenizer.encode, add_special_tokens=False)
    if has_system or not system:
        opening.before = as_ids(head) + tokens.encode(system) + as_ids(tail)
    else:
        opening.before = tokens.before + tokens.encode(f"{system}\n\n")
    return opening, results or opening


class OwnDialogue(Dialogue):
    system: str
    tools: list[Any]
    result_tokens: Tokens | None = None

    @classmethod
    def maker(cls, benchmark: Benchmark, form: PromptForm) -> Callable[..., Dialogue]:
        """Takes what Dialogue takes. The file and the template are read once for all episodes."""
        system = readers.read_text(form.system_prompt).strip() if form.system_prompt else ""
        tools = tool_calls.declarations(benchmark)
        adapted = functools.cache(lambda tokens: _adapted(tokens, system, tools, form.think))

        def make(*args: Any) -> Dialogue:
            dialogue = cls(*args)
            dialogue.system = system
            dialogue.tools = tools
            if dialogue.tokens:
                dialogue.tokens, dialogue.result_tokens = adapted(dialogue.tokens)
            return dialogue

        return make

    def size(self) -> int:
        return len(self.ids) if self.tokens else len(json.dumps([self.messages, self.tools], ensure_ascii=False)) // 4

    def render(self, turns: Sequence[Turn], parts: dict[str, str]) -> None:
        super().render(turns, parts)
        if self.system:
            self.messages = [{"role": "system", "content": self.system}, *self.messages]

    def record(
        self, text: str, ids: list[int], logprobs: list[float], learnt: bool = True, tool_calls: Sequence[Any] = ()
    ) -> None:
        super().record(text, ids, logprobs, learnt)
        if tool_calls and self.tools:
            spoken = text.partition("<tool_call>")[0].strip()
            self.messages[-1] = {"role": "assistant", "content": spoken or None, "tool_calls": list(tool_calls)}

    def extend(self, text: str) -> None:
        """An API wants an answer to each call, by its id."""
        calls = self.messages[-1].get("tool_calls", [])
        if calls:
            each = getattr(self.step, "each", [])
            results = each if len(each) == len(calls) else [text] * len(calls)
            pairs = zip(calls, results, strict=True)
            answers = [{"role": "tool", "tool_call_id": call["id"], "content": result} for call, result in pairs]
            self.messages = [*self.messages, *answers]
        elif self.result_tokens and isinstance(self.episode.turns[-1].action, tool_calls.Calls):
            self.messages = [*self.messages, {"role": "tool", "content": text}]
            self.ids = self.result_tokens.continued(self.ids, text)
        else:
            super().extend(text)
