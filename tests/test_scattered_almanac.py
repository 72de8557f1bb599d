"""The almanac in which a query needs the question's verb, its warm-up, and what its teacher is shown."""

from pathlib import Path

import pytest
from helpers import SMALL, Scripted
from test_selfplay import cache, flags_of  # noqa: F401

import train_selfplay
import train_sft
from skillforge.episodes import Reply
from skillforge.prompts import Tokens
from skillforge.sesa import advice, almanac, cards, demonstrations, posing
from skillforge.skills import Library
from skillforge.tasks.search.benchmark import Corpus

FACTS = almanac.draw_facts("main")


def scattered(folder, edition="main"):
    almanac.write(edition, folder, scattered=True)
    return Corpus(folder, passages=2)


def finds(corpus, query, fact):
    return str(fact) in [passage.text for passage in corpus.retriever.search([query], 2)[0]]


def test_a_name_alone_finds_half_of_the_facts_and_with_the_verb_all(tmp_path):
    corpus = scattered(tmp_path)
    assert 0.4 < sum(finds(corpus, fact.subject, fact) for fact in FACTS) / len(FACTS) < 0.6
    assert sum(finds(corpus, f"{fact.subject} {fact.relation}", fact) for fact in FACTS) / len(FACTS) > 0.97


def test_the_warm_ups_solver_adds_the_verb_only_when_a_card_says_so_and_never_guesses(tiny, tmp_path):
    tokens = Tokens(tiny)
    flags = train_sft.TrainSft(out=Path("unused"), **SMALL | {"top_k": 2})
    shown = demonstrations.demonstrations(scattered(tmp_path, "warm-up"), Library(), tokens, flags, 200)
    advising = {text.format(verb=verb) for text in advice._ADD_THE_VERB for verb in almanac.MORE_VERBS.split()}
    kinds = set()
    for solved in [x for x in shown if posing.moves(x, "search") and posing.moves(x, "answer")]:
        prompt = tokens.decode(solved.rows[0].ids)
        is_advised = any(text in prompt for text in advising)
        assert {len(query.split()) for query in posing.moves(solved, "search")} == {1 + is_advised}
        assert posing.moves(solved, "answer")[0] in solved.turns[-2].result
        kinds.add((is_advised, bool(solved.skill_ids)))
    assert kinds == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("is_found", [True, False])
def test_the_teacher_is_shown_the_passage_only_if_the_search_missed_it(tmp_path, is_found):
    corpus = scattered(tmp_path)
    fact = next(fact for fact in FACTS if finds(corpus, fact.subject, fact) == is_found)
    question = almanac.question([fact])
    solver = Scripted(lambda live: "<answer>no</answer>" if live.episode.turns else f"<search>{fact.subject}</search>")
    attempts = train_selfplay.solve(corpus, [question], Library(), solver, 1, flags_of())[question]
    for retriever in corpus.retriever, None:
        cards.enqueue(queue := [], question, attempts, Library(), 9, retriever)
        assert (f'has the answer: "{fact}"' in cards.request(queue[0])) == bool(retriever and not is_found)


def test_a_card_that_names_an_entity_is_refused_or_masked():
    failure = cards.Failure("What is the name of the person that Corton coached?", "Balby", "", [], 0, 1)
    reply = Reply("Rule: Search for whom Corton coached, as Corton's passage has Balby.\nWhen: What Cortona did")
    with pytest.raises(ValueError, match="names an entity"):
        cards.read_card(reply, failure)
    card = cards.read_card(reply, failure, mask_names=True)
    assert card["principle"] == "Search for whom [name] coached, as [name]'s passage has [name]."
    assert card["when_to_apply"] == "What Cortona did"
