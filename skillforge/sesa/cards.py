"""SESA's memory: the solver's informative failures wait in a queue, and a teacher distils them into cards.

A card is a skill of the shared store: its title is the kind of question, its condition the trigger words, and its
principle the key distinction, the usual confusion and the query templates. Helpful is C, and hurt is U - C.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from skillforge.config import AtLeastOne, AtLeastZero, ContestRules, NotNegative
from skillforge.episodes import Episode, Reply, after_thinking
from skillforge.sesa import posing
from skillforge.skills import Contest, Library, Skill, describe, similarities
from skillforge.stats import derive_seed
from skillforge.tasks.search.retrievers import Retriever
from skillforge.teacher import MAX_CHARACTERS, Request, Teacher, read_skill
from skillforge.text import STOP_WORDS, shorten, terms, words

LONG_EVIDENCE = 1000  # characters
SAME_WORDS = 0.7  # without --embedder, a card is a copy if it shares over this part of its and another's words
MAX_TEMPLATES = 3  # queries on a card
OPENERS = STOP_WORDS | {"how", "if", "name", "this", "what", "when", "where", "which", "who", "whom", "whose", "why"}
DETAIL = re.compile(r"^[\W\d]*(confusion|query)[*_]*:[*_ ]*(.+)$", re.IGNORECASE | re.MULTILINE)
ASK = (
    "Write a card that helps with other questions of this kind, and name no person, place or thing of this one. "
    "Give the key distinction as `Rule: ...`. You may add `Title:` the kind of question, `Confusion:` the usual "
    "mistake, `When:` trigger words, and up to three lines `Query:` with a search template each."
)


@dataclass(kw_only=True)
class CardRules(ContestRules):
    """How cards are written, get in and leave."""

    distil: bool = True
    """Have the teacher distil failures into cards. --no-distil writes no new cards."""
    distil_every: AtLeastOne = 10
    """Steps between passes of distillation."""
    queue_size: AtLeastOne = 300
    """Failures that can wait to be distilled. When the queue is full, the least informative goes."""
    min_queued: AtLeastZero = 20
    """A pass of distillation is skipped while fewer failures than this wait."""
    max_distilled: AtLeastZero = 30
    """The most failures that one pass distils, the most informative first."""
    show_missed: bool = False
    """Show the teacher a passage with the answer, where the solver's searches brought up none."""
    mask_names: bool = False
    """Write [name] where a card names an entity of its question. Else such a card is refused."""
    same_cosine: NotNegative = 0.93
    """With --embedder, a new card is refused if its cosine with another is over this."""
    evict_uses: AtLeastZero = 3
    """From this many uses, a card that is no seed leaves if it hurt more often than it helped."""
    cap: AtLeastZero = 800
    """With more live cards than this, the distilled ones that helped least are retired. Seed cards stay."""


# --- Crediting cards, and queueing failures ---


@dataclass
class Failure:
    question: str
    answer: str
    attempt: str  # one wrong episode, as text
    cards: list[str]  # those that were shown, as text
    evidence: int  # characters
    times: int
    refusals: int = 0  # of the request itself, such as for its length. It then waits behind the others
    missed: str = ""  # a passage with the answer, if the attempt saw none
    turns: int = 0  # of the attempt. An earlier release's checkpoint does not say

    def contest(self) -> Contest:
        """Of a card that is written from it: a screen on this question, and then a test on others."""
        origin = posing.Question(self.question, self.answer).task().id
        return Contest(origin=origin, to_beat=0.0, turns=self.turns)

    def priority(self) -> int:
        informative = 10 * bool(self.cards) + 5 * (self.times > 1) + 3 * (self.evidence > LONG_EVIDENCE)
        return informative - 20 * self.refusals


def credit(bank: Library, attempts: Sequence[Episode]) -> None:
    """A question counts once for a card, by the majority of the well-formed attempts that saw it. A tie does not."""
    well_formed = list(filter(posing.answered, attempts))
    for card_id in {card_id for episode in well_formed for card_id in episode.skill_ids}:
        results = [episode.success for episode in well_formed if card_id in episode.skill_ids]
        if 2 * sum(results) != len(results):
            helped = 2 * sum(results) > len(results)
            bank.credit([replace(well_formed[0], skill_ids=[card_id], success=helped, graded=False)])


def _has_answer(text: str, answer: str) -> bool:
    return f" {' '.join(words(answer))} " in f" {' '.join(words(text))} "


def _missed_passage(question: posing.Question, attempt: Episode, retriever: Retriever) -> str:
    """Without it a teacher cannot tell a bad query from a misread passage."""
    if _has_answer(" ".join(posing.evidence(attempt)), question.answer):
        return ""
    (found,) = retriever.search([f"{question.text} {question.answer}"], 3)
    return next((shorten(passage.text, 2000) for passage in found if _has_answer(passage.text, question.answer)), "")


def enqueue(
    queue: list[Failure],
    question: posing.Question,
    attempts: Sequence[Episode],
    bank: Library,
    size: int,
    retriever: Retriever | None = None,
) -> None:
    """Informative: a well-formed wrong answer after a search. A question has one place, however often it fails."""
    searched = [episode for episode in attempts if posing.moves(episode, "search")]
    wrong = [episode for episode in searched if posing.answered(episode) and not episode.success]
    if not wrong:
        return
    for known in queue:
        if known.question == question.text and known.answer == question.answer:
            known.times += len(wrong)
            return
    attempt = "\n".join(f"> {turn.action}\n{shorten(turn.result, 2000)}" for turn in wrong[0].turns if turn.action)
    shown = [describe(skill) for skill in bank.live() if skill.id in wrong[0].skill_ids]  # so never a contender
    evidence = sum(map(len, posing.evidence(wrong[0])))
    failure = Failure(question.text, question.answer, shorten(attempt, 8000), shown, evidence, len(wrong))
    failure.turns = len(wrong[0].turns)
    if retriever:
        failure.missed = _missed_passage(question, wrong[0], retriever)
    queue.append(failure)
    if len(queue) > size:
        queue.remove(min(queue, key=Failure.priority))


# --- Distilling failures into cards ---


def request(failure: Failure) -> str:
    story = f"A search agent got this wrong.\nQuestion: {failure.question}\n{failure.attempt}"
    cards = ["These cards did not help:\n" + "\n".join(failure.cards)] if failure.cards else []
    paragraphs = [f"{story}\nThe right answer: {failure.answer}", *cards, ASK]
    if failure.missed:  # last, since a small teacher writes about what it has just read
        missed = f'Its searches never brought up the passage that has the answer: "{failure.missed}"'
        paragraphs.append(f"{missed} Say what to put in the search query.")
    return "\n\n".join(paragraphs)


def read_card(reply: Reply, failure: Failure, mask_names: bool = False) -> dict[str, str]:
    """Of a reply that was cut off, only what is whole. Raises ValueError with what is wrong."""
    card = {"title": "Lesson"} | read_skill(replace(reply, text=DETAIL.sub("", reply.text)))
    details = DETAIL.findall(after_thinking(reply.text if reply.finished else reply.text.rpartition("\n")[0]))
    confusions = [f"Usual confusion: {text.strip()}" for kind, text in details if kind.lower() == "confusion"]
    queries = [f"Query: {text.strip()}" for kind, text in details if kind.lower() == "query"]
    parts = confusions[:1] + queries[:MAX_TEMPLATES]
    card["principle"] = " ".join([card["principle"], *(shorten(part, MAX_CHARACTERS) for part in parts)])
    if mask_names:
        card = {field: _masked(text, failure) for field, text in card.items()}
    if names_entity(" ".join(card.values()), failure):
        raise ValueError("it names an entity of the question")
    return card


def _names_in(text: str) -> set[str]:
    return {word for word in re.findall(r"\w+", text) if word[0].isupper() and word.casefold() not in OPENERS}


def _masked(text: str, failure: Failure) -> str:
    names = _names_in(f"{failure.question} {failure.answer}")
    return re.sub(r"\w+", lambda word: "[name]" if word[0] in names else word[0], text)


def names_entity(text: str, failure: Failure) -> bool:
    """The answer, or a word that both the question and the card write with a capital."""
    return _has_answer(text, failure.answer) or not _names_in(failure.question).isdisjoint(_names_in(text))


def nearly_same(text: str, bank: Library, rules: CardRules) -> bool:
    """As any card that the bank ever had: one that was evicted does not come back."""
    others = [skill.text for skill in bank.skills]
    if bank.embedder:
        cosines = similarities(bank.embedder, text, others, "query")
        return any(cosine > rules.same_cosine for cosine in cosines)
    own = set(terms(text))
    other_terms = [set(terms(other)) for other in others]
    return any(len(own & other) > SAME_WORDS * len(own | other) for other in other_terms)


def distil(bank: Library, queue: list[Failure], teacher: Teacher, rules: CardRules, step: int) -> list[dict[str, Any]]:
    """One pass. A failure leaves the queue only once the teacher has answered."""
    if not queue or len(queue) < rules.min_queued:
        return []
    if rules.promotion == "contest" and len(bank.in_state("contender")) >= rules.contests:
        return []

    def add_card(failure: Failure, reply: Reply) -> dict[str, Any]:
        queue.remove(failure)
        if not reply.finished and rules.promotion == "uses":  # half a card can harm, and this rule would not test it
            raise ValueError("it was cut off at --teacher-tokens")
        card = read_card(reply, failure, rules.mask_names)
        if nearly_same(Skill("", card["title"], card["principle"], card.get("when_to_apply", "")).text, bank, rules):
            return {"outcome": "copy"}
        entry: dict[str, Any] = {"state": "active"}
        if rules.promotion == "contest":
            entry = {"state": "contender", "contest": failure.contest()}
        added = bank.add(step, "distilled", extra={"distilled": True}, **entry | card)
        return {"outcome": "usable", "skill": added.id}

    chosen = sorted(queue, key=Failure.priority, reverse=True)[: rules.max_distilled]
    requests = []
    for place, failure in enumerate(chosen):
        seed = derive_seed(teacher.seed, "distil", step, place)
        requests.append(Request(request(failure), seed, partial(add_card, failure)))
    exchanges = teacher.consult(requests)
    for failure, asked in zip(chosen, requests, strict=True):
        if isinstance(asked.error, ValueError):
            failure.refusals += 1
    return exchanges


# --- Evicting ---


def net_score(card: Skill) -> float:
    """Helpful less hurt."""
    return 2 * card.successes - card.uses


def _distilled(bank: Library) -> list[Skill]:
    return [card for card in bank.live() if card.extra.get("distilled")]


def evict(bank: Library, rules: CardRules, step: int) -> None:
    """Seed cards stay, even if they alone are over the cap.

    A card that won its contest is not judged by its net score: on hard questions it can help and still mostly lose.
    """
    for card in _distilled(bank):
        if not card.contest and card.uses >= rules.evict_uses and net_score(card) < 0:
            bank.move(card, "retired", step, "hurt more than helped")
    excess = max(0, len(bank.live()) - rules.cap)
    for card in sorted(_distilled(bank), key=net_score)[:excess]:
        bank.move(card, "retired", step, "cap")
