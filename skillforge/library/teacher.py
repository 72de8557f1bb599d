"""Asking a teacher for skills, and reading its replies.

Small models write poor JSON, so the teacher answers in a sentence, with a title and a condition if it can manage them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from skillforge import unspaced
from skillforge.flags import TeacherFlags
from skillforge.library.json_replies import as_labelled_lines
from skillforge.replies import Chat, Messages, Reply, after_thinking, still_thinking
from skillforge.text import terms, words

LABELS = {"title": "title", "rule": "principle", "principle": "principle"}
LABELS |= {"when": "when_to_apply", "when to apply": "when_to_apply"} | unspaced.LABELS
LABELLED = re.compile(rf"^[\W\d]*({'|'.join(LABELS)})[*_\"]*[:{unspaced.COLON}][*_ ]*(.*)$", re.IGNORECASE)
_ANY_LABEL = re.compile(rf"\W*\w+(?: \w+)?\W*:|\W*\w{{1,4}}\W*{unspaced.COLON}")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]|step \d+\W)\s", re.IGNORECASE)
_FILLER = frozenset({"agent", "should", "must", "always", "you", "to", "be", "sure", "make", "then", "every", "please"})
_NEGATIONS = frozenset({"not", "no", "never", "avoid", "t"})  # "t" is what `words` leaves of n't
MIN_WORDS = 3  # of a usable principle
MAX_CHARACTERS = 800
ASK = "Write one better rule for the agent, as one short sentence that says what to do."
FORM = "Answer as `Rule: ...`. You may add lines `Title: ...` and `When: ...`."
JSON_FORM = 'Answer with nothing but JSON: {"title": "...", "principle": "...", "when_to_apply": "..."}'
FIRST_WORDS = "Rule: The agent should"  # without them a small model just continues the list of failures

Record = dict[str, Any]


@dataclass
class Request:
    text: str
    seed: int
    use: Callable[[Reply], Record]  # acts on the reply, and gives its `outcome`. A ValueError makes it unusable
    about: Record = field(default_factory=dict)  # for the log
    first_words: str = FIRST_WORDS
    error: Exception | None = None  # set if the call failed


def conversation(request: str, first_words: str = FIRST_WORDS) -> Messages:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": first_words}]


def consult(chat: Chat, requests: Sequence[Request], flags: TeacherFlags) -> list[Record]:
    """Ask, and use each reply. Returns what came of each request: a failed call or an unusable reply is only noted."""
    if not requests:
        return []
    conversations = [conversation(request.text, request.first_words) for request in requests]
    seeds = [request.seed for request in requests]
    replies = chat(conversations, seeds, flags.teacher_tokens, flags.teacher_temperature)
    exchanges = []
    for request, reply in zip(requests, replies, strict=True):
        if isinstance(reply, Exception):
            request.error = reply
        exchanges.append({"request": request.text} | request.about | outcome_of(reply, request.use))
    return exchanges


def outcome_of(reply: Reply | Exception, use: Callable[[Reply], Record]) -> Record:
    if isinstance(reply, Exception):
        return {"outcome": "failed", "cause": str(reply)}
    try:
        return {"reply": reply.text} | use(reply)
    except ValueError as error:
        return {"reply": reply.text, "outcome": "unusable", "cause": str(error)}


def is_near_copy(text: str, other: str) -> bool:
    """The same words, give or take a few. A short rule with one word swapped is no copy: it may be a correction."""
    own = {word.removesuffix("s") for word in terms(text) if word not in _FILLER}
    theirs = {word.removesuffix("s") for word in terms(other) if word not in _FILLER}
    if own & _NEGATIONS != theirs & _NEGATIONS or unspaced.NEGATION.findall(text) != unspaced.NEGATION.findall(other):
        return False
    least_shared = 0.75 if own <= theirs or theirs <= own else 0.9
    return len(own & theirs) >= least_shared * len(own | theirs)


def answer_in(reply: Reply) -> str:
    if still_thinking(reply.text):
        raise ValueError("it never left its reasoning")
    return after_thinking(reply.text)


def _lines_of(text: str) -> list[str]:
    lines = as_labelled_lines(text) if "{" in text else None
    text = re.sub(r"(?:(?<=\.)|;) +(?=(?:Title|When):)", "\n", text)  # a label may follow on the same line
    return text.splitlines() if lines is None else [line for line in lines if LABELLED.match(line)]


def _whole_rule(first: str, following: list[str]) -> str:
    """A rule goes on up to a label or a blank line. A list, and what a colon announces, may follow a blank line."""
    lines = [first]
    after_blank = False
    for line in following:
        is_announced = not words(lines[-1]) or lines[-1].rstrip("* ").endswith(unspaced.COLONS)
        is_item = _LIST_ITEM.match(line)
        if not words(line):
            after_blank = True
        elif LABELLED.match(line) or (not is_item and not is_announced and (after_blank or _ANY_LABEL.match(line))):
            break
        else:
            lines.append(line.strip())
            after_blank = False
    return "\n".join(lines).strip()


def read_skill(reply: Reply) -> dict[str, str]:
    """The fields in a reply: JSON, labelled lines, or just a sentence. Raises ValueError with what is wrong."""
    text = answer_in(reply)
    # A server's chat template may open <think> itself. Reasoning that is then cut off has no tag, only a prose opening.
    opens_an_answer = LABELLED.match(text.split("\n")[0]) or text.startswith(("{", "```"))
    if not (reply.finished or "</think>" in reply.text or opens_an_answer):
        raise ValueError("it was cut off before its answer")
    lines = _lines_of(text)
    fields: dict[str, str] = {}
    prose = ""
    for number, line in enumerate(lines, 1):
        labelled = LABELLED.match(line)
        if labelled and LABELS[labelled[1].lower()] not in fields:
            name = LABELS[labelled[1].lower()]
            fields[name] = _whole_rule(labelled[2], lines[number:]) if name == "principle" else labelled[2]
        elif not labelled and not prose and words(line) and not line.rstrip("* ").endswith(unspaced.COLONS):
            prose = _whole_rule(line, lines[number:])
    rule = fields.get("principle") or prose
    if not reply.finished and text.endswith(rule.rpartition("\n")[2]):  # cut off: keep only what is whole
        sentence_ends = [end.end() for end in re.finditer(rf"(?m)(?<!^\d)\.(?!\d)|[{unspaced.STOPS}]", rule)]
        rule = rule[: max(sentence_ends, default=0)]
    fields = {name: value for name, value in fields.items() if reply.finished or not text.endswith(value)}
    fields["principle"] = rule
    fields = {name: value.strip(' \t"`*-') for name, value in fields.items()}

    principle = fields["principle"]
    is_fragment = principle.startswith(("{", "[", "<")) or principle.endswith(unspaced.COLONS)
    if len(words(principle)) < MIN_WORDS or is_fragment:
        raise ValueError("it holds no rule")
    if max(map(len, fields.values())) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    our_words = " ".join(words(f"{ASK} {FORM} {FIRST_WORDS}"))
    quotes_an_episode = principle.startswith(("Task:", "Actions:", "Won with:", "Failed with:"))
    if quotes_an_episode or " ".join(words(principle)) in our_words:
        raise ValueError("it repeats the request")
    return {name: value for name, value in fields.items() if words(value)}
