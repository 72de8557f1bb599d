"""Is there room for a memory on the almanac? Does the solver obey a card, does a good one gain, and who writes one?

    python -m benchmarks.card_room --model runs/selfplay/warm-up --data runs/selfplay/almanac --out runs/room

The questions are about the challenger's targets, so none of them is a test question.
"""

import random
from collections import Counter
from dataclasses import dataclass
from difflib import get_close_matches
from statistics import fmean
from typing import Any

import envs
from skillforge import Episode, Library, Skill, files, stats
from skillforge.chat import connect_teacher, frozen_agent
from skillforge.config import ModelFlags, PromptFlags, RunFlags, TeacherFlags, launch, prompt_form, settle
from skillforge.rollout import play_each_once
from skillforge.sesa import almanac, cards, posing
from skillforge.tasks.search.benchmark import Corpus

CARDS = {  # model-written, and but for the first in wordings that no warm-up has. The last three are wrong on purpose
    "good: verb, as drilled": "Put the name and the question's verb in the query.",
    "good: verb": "A name alone finds the wrong passages, so add the verb of the question when you search.",
    "good: hops": "Search for the person who is named. If the question says someone, search for that person too.",
    "good: spelling": "Copy the name letter by letter from the sentence that has the question's verb.",
    "no verb": "Use only the person's name as your query, with no verb.",
    "never search": "Do not search. Answer at once.",
    "always search twice": "Always search twice before you answer, however short the question is.",
}


@dataclass(kw_only=True)
class CardRoom(RunFlags, ModelFlags, PromptFlags, cards.CardRules, TeacherFlags):
    env: str = "search"
    temperature: float = 0.0
    teacher: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    teacher_tokens: int = 40
    min_queued: int = 0
    questions: int = 60
    """Of each length."""
    cards: tuple[str, ...] = tuple(CARDS)
    """The written cards to try."""
    distilled: int = 3
    """How many of the teacher's cards to try."""


def practice_questions(flags: CardRoom) -> dict[str, posing.Question]:
    facts = almanac.draw_facts("main")
    targets = list(dict.fromkeys(fact.subject for fact in facts))[: almanac.PEOPLE // 2]
    rng = random.Random(flags.seed)
    chosen: list[posing.Question] = []
    for hops in (1, 2):
        chains = [chain for chain in almanac.chains(facts) if len(chain) == hops and chain[-1].object in targets]
        chosen += map(almanac.question, rng.sample(chains, flags.questions))
    return {question.text: question for question in chosen}


def fault(episode: Episode, question: posing.Question) -> str:
    if not any(question.answer in passage for passage in posing.evidence(episode)):
        return "never found"
    return "miscopied" if get_close_matches(question.answer, posing.moves(episode, "answer")) else "misread"


def main(flags: CardRoom) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env)
    questions = practice_questions(flags)
    rows = [{"question": question.text, "answer": question.answer} for question in questions.values()]
    files.write_jsonl(flags.out / "practice_test.jsonl", rows)
    benchmark = envs.load("search", flags.out / "practice_test.jsonl", corpus=flags.data, passages=2)
    tasks = benchmark.tasks("test")
    player, _ = frozen_agent(flags, form, benchmark)
    without = play_each_once(benchmark, tasks, Library(), player, form, flags.seed)
    results: dict[str, Any] = {}

    def describe(name: str, episodes: list[Episode]) -> None:
        queries = [query for episode in episodes for query in posing.moves(episode, "search")]
        results[name] = {
            "success": fmean(episode.success for episode in episodes),
            "searches": fmean(len(posing.moves(episode, "search")) for episode in episodes),
            "words a query": fmean(len(query.split()) for query in queries) if queries else 0,
            "faults": Counter(fault(lost, questions[lost.task.goal]) for lost in episodes if not lost.success),
            "against no card": str(stats.paired([without], [episodes])),
        }
        print(name, results[name], flush=True)
        files.write_json(flags.out / "room.json", results)

    describe("no card", without)
    for name in flags.cards:
        library = Library([Skill("s1", "Lesson", CARDS[name])])
        describe(name, play_each_once(benchmark, tasks, library, player, form, flags.seed))

    bank = Library()
    queue: list[cards.Failure] = []
    retriever = envs.build(Corpus, flags.data, {}).retriever if flags.show_missed else None
    for episode in without:
        cards.enqueue(queue, questions[episode.task.goal], [episode], bank, flags.queue_size, retriever)
    exchanges = cards.distil(bank, queue, connect_teacher(flags, model_flags=flags), flags, 0)
    files.write_jsonl(flags.out / "teacher.jsonl", exchanges)
    print(f"{len(bank.skills)} of the teacher's {len(exchanges)} replies are cards")
    for card in bank.skills[: flags.distilled]:
        describe(card.text, play_each_once(benchmark, tasks, Library([card]), player, form, flags.seed))


if __name__ == "__main__":
    launch({CardRoom: main}, __doc__)
