"""SESA's cards under --promotion contest, and its judge in evaluate.py."""

import random
from dataclasses import replace

import pytest
from helpers import SMALL, Scripted, rows_of
from selfplay_on_ranks import FACTS, fluent_reply, meaning, reader
from test_selfplay import RIGHT, WRONG, bank_of, cache, data, failures, flags_of  # noqa: F401

import evaluate
import train_selfplay
from skillforge import files, trials
from skillforge.episodes import Reply
from skillforge.rollout import ModelPlayer
from skillforge.sesa import almanac, cards
from skillforge.skills import Library
from skillforge.tasks.search.benchmark import Corpus

CARD = "Rule: Copy the name of the person letter by letter."


def distil(bank, rules, text=CARD):
    return cards.distil(bank, failures(1), lambda *_: [Reply(text)], rules, 1)


def test_the_papers_rule_is_the_default_and_admits_a_card_at_once():
    distil(bank := Library(), flags_of())
    assert len(bank.live()) == 1


@pytest.mark.parametrize(("with_card", "result"), [(0.4, "won"), (0.2, "lost"), (0.0, "lost")])
def test_a_card_gets_in_only_if_it_helps(data, with_card, result):  # noqa: F811
    """The solver wins one question in five without the card. So the paper's rule would evict even the good one."""

    def solver(live):
        if not live.episode.turns:
            return f"<search>{live.job.task.goal.split()[-2]}</search>"
        chance = with_card if "letter by letter" in str(live.dialogue.messages) else 0.2
        return reader(live) if random.Random(live.job.seed).random() < chance else "<answer>no</answer>"

    flags = flags_of(promotion="contest", group_size=5)
    bank = bank_of(3)
    bank.extra["retrieval"] = "relevance"
    distil(bank, flags)
    card = bank.skills[-1]
    corpus = Corpus(data)
    for step in range(1, 11):
        if card.state == "contender":
            assert card not in bank.nearest(CARD, 9)
        questions = [almanac.question([fact]) for fact in FACTS[10 * step : 10 * step + 10]]
        attempts = train_selfplay.solve(corpus, questions, bank, Scripted(solver), step, flags)
        assert {len(episode.skill_ids) for group in attempts.values() for episode in group} == {flags.top_k}
        for group in attempts.values():
            cards.credit(bank, group)
        trials.measure(bank, attempts.values(), flags)
        trials.settle(bank, flags, step)
        cards.evict(bank, flags, step)
    assert cards.net_score(card) < 0
    assert (card.contest.result, card in bank.live()) == (result, result == "won")


def test_a_card_is_credited_by_the_attempts_that_saw_it():
    cards.credit(bank := bank_of(2), [WRONG, WRONG, WRONG, replace(RIGHT, skill_ids=["s2"])])
    assert [(card.uses, card.successes) for card in bank.skills] == [(1, 0), (1, 1)]


def test_failures_wait_while_enough_cards_contend():
    rules = flags_of(promotion="contest", contests=1)
    assert len(distil(bank := Library(), rules)) == 1
    assert distil(bank, rules, "Rule: Search twice before you answer.") == []


def test_training_admits_a_winner_and_resumes_in_the_middle_of_its_contest(shallow, data, tmp_path, api, monkeypatch):  # noqa: F811
    def obedient(live, luck):
        return meaning(live, 1 if "letter by letter" in str(live.dialogue.messages) else luck)

    monkeypatch.setattr(ModelPlayer, "reply", fluent_reply([], obedient))
    api.answer = lambda messages: CARD
    settings = {"data": data, "teacher": api.url, "promotion": "contest", "distil_every": 1, "seed_bank": False}
    settings |= {"tasks_per_step": 4, "admit_odds": 50, "resume": True}
    train_selfplay.main(flags_of(shallow, tmp_path / "whole", steps=5, **settings))
    train_selfplay.main(flags_of(shallow, tmp_path / "broken", steps=2, **settings))
    (halfway,) = Library.load(tmp_path / "broken/final/skills.json").skills
    assert halfway.state == "contender" and halfway.contest.groups
    train_selfplay.main(flags_of(shallow, tmp_path / "broken", steps=5, **settings))

    whole, broken = (Library.load(tmp_path / name / "final/skills.json") for name in ("whole", "broken"))
    assert whole == broken and [card.contest.result for card in whole.live()] == ["won"]
    assert [event["reason"] for event in rows_of(tmp_path / "whole/events.jsonl")] == ["distilled", "won its contest"]


def test_evaluation_scores_search_answers_by_a_judge_as_training_does(tmp_path, api):
    given = {"Exact?": "Ines Roca", "Close?": "Ms Roca", "Wrong?": "Mira", "Silent?": None}
    rows = [{"question": question, "answers": ["Ines Roca", "I. Roca"], "split": "test"} for question in given]
    files.write_jsonl(tmp_path / "data/quiz.jsonl", rows)
    files.write_jsonl(tmp_path / "data/corpus.jsonl", [{"id": 1, "title": "Ines Roca", "text": "She paints."}])
    judged = []

    def answer(messages):
        text = messages[0]["content"]
        if "Reference answer: Ines Roca or I. Roca" in text:
            judged.append(text)
            return "Yes." if "Ms Roca" in text else "No."
        return next((f"<answer>{name}</answer>" for question, name in given.items() if name and question in text), "")

    def results(**judge):
        flags = SMALL | {"env": "search", "data": tmp_path / "data", "resume": True} | judge
        evaluate.main(evaluate.Evaluate(model=api.url, out=tmp_path / "out", **flags))
        return files.read_json(tmp_path / "out/results.json")

    api.answer = answer
    assert results()["success"] == 0.25
    second = results(judge=api.url)
    assert (second["success"], second["exact_match"], second["evaluated"]["scored_by"]) == (0.5, 0.25, "judge")
    assert len(judged) == 2
    assert sum(row["success"] for row in rows_of(tmp_path / "out/episodes.jsonl")) == 2
