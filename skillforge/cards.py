"""SESA's memory: the solver's informative failures wait in a queue, and a teacher distils them into cards.

A card is a skill of the shared store: its title is the kind of question, its condition the trigger words, and its
principle the key distinction, the usual confusion and the query templates. Helpful is C, and hurt is U - C.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from skillforge import embeddings, teacher
from skillforge.chat import Chat
from skillforge.episodes import Episode
from skillforge.prompts import describe, shorten
from skillforge.rollout import Reply, derive_seed
from skillforge.skills import STOP_WORDS, Library, Skill, terms, words
from skillforge.tasks import posing

LONG_EVIDENCE, MAX_TEMPLATES = 1000, 3  # characters, and queries on a card
OPENERS = STOP_WORDS | {"how", "if", "name", "this", "what", "when", "where", "which", "who", "whom", "whose", "why"}
DETAIL = re.compile(r"^[\W\d]*(confusion|query)[*_]*:[*_ ]*(.+)$", re.IGNORECASE | re.MULTILINE)
ASK = (
    "Write a card that helps with other questions of this kind, and name no person, place or thing of this one. "
    "Give the key distinction as `Rule: ...`. You may add `Title:` the kind of question, `Confusion:` the usual "
    "mistake, `When:` trigger words, and up to three lines `Query:` with a search template each."
)


@dataclass(kw_only=True)
class CardRules(teacher.TeacherFlags):
    distil: bool = True
    """--no-distil writes no new cards."""
    distil_every: int = 10
    """Steps between passes."""
    queue_size: int = 300
    """Of failures. When it is full, the least informative goes."""
    min_queued: int = 20
    """A pass needs this many failures."""
    max_distilled: int = 30
    """In one pass, the most informative first."""
    same_cosine: float = 0.93
    """With --embedder, a card that is closer than this to another does not enter."""
    same_words: float = 0.7
    """Without it, one that shares more than this part of both cards' words."""
    evict_uses: int = 3
    """From this many uses, a card that is no seed leaves if it hurt more often than it helped."""
    cap: int = 800
    """Of live cards."""


@dataclass
class Failure:
    question: str
    answer: str
    attempt: str  # one wrong episode, as text
    cards: list[str]  # those that were shown, as text
    evidence: int  # characters
    times: int
    refusals: int = 0  # of the request itself, such as for its length. It then waits behind the others

    def priority(self) -> int:
        informative = 10 * bool(self.cards) + 5 * (self.times > 1) + 3 * (self.evidence > LONG_EVIDENCE)
        return informative - 20 * self.refusals


def answered(episode: Episode) -> bool:
    return episode.error is None and bool(posing.moves(episode, "answer"))


def credit(bank: Library, attempts: Sequence[Episode]) -> None:
    """One question counts once, by the majority of its well-formed attempts. A tie counts as neither."""
    results = [episode.success for episode in attempts if answered(episode)]
    if 2 * sum(results) != len(results):
        bank.credit([replace(attempts[0], success=2 * sum(results) > len(results), error=None)])


def enqueue(
    queue: list[Failure], question: posing.Question, attempts: Sequence[Episode], bank: Library, size: int
) -> None:
    """Informative: a well-formed wrong answer after a search. A question has one place, however often it fails."""
    wrong = [x for x in attempts if answered(x) and not x.success and posing.moves(x, "search")]
    if not wrong:
        return
    if known := next((x for x in queue if (x.question, x.answer) == (question.text, question.answer)), None):
        known.times += len(wrong)
        return
    attempt = "\n".join(f"> {turn.action}\n{shorten(turn.result, 2000)}" for turn in wrong[0].turns if turn.action)
    shown = [describe(skill) for skill in bank.skills if skill.id in wrong[0].skill_ids]
    evidence = sum(map(len, posing.evidence(wrong[0])))
    queue.append(Failure(question.text, question.answer, shorten(attempt, 8000), shown, evidence, len(wrong)))
    if len(queue) > size:
        queue.remove(min(queue, key=Failure.priority))


def request(failure: Failure) -> str:
    story = f"A search agent got this wrong.\nQuestion: {failure.question}\n{failure.attempt}"
    cards = ["These cards did not help:\n" + "\n".join(failure.cards)] if failure.cards else []
    return "\n\n".join([f"{story}\nThe right answer: {failure.answer}", *cards, ASK])


def read_card(reply: Reply, failure: Failure) -> dict[str, str]:
    """Raises ValueError with what is wrong."""
    card = {"title": "Lesson"} | teacher.read_skill(replace(reply, text=DETAIL.sub("", reply.text)))
    details = [(kind.lower(), text.strip()) for kind, text in DETAIL.findall(reply.text.rpartition("</think>")[2])]
    confusions, queries = ([text for kind, text in details if kind == wanted] for wanted in ("confusion", "query"))
    parts = [f"Usual confusion: {text}" for text in confusions[:1]] + [f"Query: {x}" for x in queries[:MAX_TEMPLATES]]
    card["principle"] = " ".join([card["principle"], *(shorten(part, teacher.MAX_CHARACTERS) for part in parts)])
    if names_entity(" ".join(card.values()), failure):
        raise ValueError("it names an entity of the question")
    return card


def names_entity(text: str, failure: Failure) -> bool:
    """The answer, or a word that both the question and the card write with a capital."""
    names = {word for word in re.findall(r"\w+", failure.question) if word[0].isupper()}
    shared = names.intersection(re.findall(r"\w+", text))
    has_answer = f" {' '.join(words(failure.answer))} " in f" {' '.join(words(text))} "
    return has_answer or any(word.casefold() not in OPENERS for word in shared)


def nearly_same(text: str, bank: Library, rules: CardRules) -> bool:
    """As any card that the bank ever had: one that was evicted does not come back."""
    others = [skill.text for skill in bank.skills]
    if bank.embedder:
        return any(x > rules.same_cosine for x in embeddings.similarities(bank.embedder, text, others, "query"))
    own = set(terms(text))
    return any(len(own & other) > rules.same_words * len(own | other) for other in map(set, map(terms, others)))


def distil(bank: Library, queue: list[Failure], chat: Chat, rules: CardRules, step: int) -> list[dict[str, Any]]:
    """One pass. A failure leaves the queue only once the teacher has answered."""
    if not queue or len(queue) < rules.min_queued:
        return []
    chosen = sorted(queue, key=Failure.priority, reverse=True)[: rules.max_distilled]
    conversations = [teacher.conversation(request(failure)) for failure in chosen]
    seeds = [derive_seed(rules.seed, "distil", step, place) for place in range(len(chosen))]
    replies, exchanges = chat(conversations, seeds, rules.teacher_tokens, rules.teacher_temperature), []
    for failure, reply in zip(chosen, replies, strict=True):
        exchanges.append(exchange := {"request": request(failure)})
        if isinstance(reply, Exception):
            exchange.update(outcome="failed", cause=str(reply))
            failure.refusals += isinstance(reply, ValueError)
            continue
        queue.remove(failure)
        exchange["reply"] = reply.text
        try:
            card = read_card(reply, failure)
        except ValueError as error:
            exchange.update(outcome="unusable", cause=str(error))
            continue
        if nearly_same(Skill("", card["title"], card["principle"], card.get("when_to_apply", "")).text, bank, rules):
            exchange.update(outcome="copy")
        else:
            added = bank.add(step, "distilled", "active", extra={"distilled": True}, **card)
            exchange.update(outcome="usable", skill=added.id)
    return exchanges


def net_score(card: Skill) -> int:
    """Helpful less hurt."""
    return 2 * card.successes - card.uses


def evict(bank: Library, rules: CardRules, step: int) -> None:
    for card in bank.live():
        if card.extra.get("distilled") and card.uses >= rules.evict_uses and net_score(card) < 0:
            bank.move(card, "retired", step, "hurt more than helped")
    for card in sorted(bank.live(), key=net_score)[: max(0, len(bank.live()) - rules.cap)]:
        bank.move(card, "retired", step, "cap")
