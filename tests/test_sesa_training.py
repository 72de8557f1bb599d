"""Whole runs of train_selfplay.py, and its judge in evaluate.py."""

import pytest
import torch
from helpers import SMALL, as_args, rows_of, run, weights_of
from selfplay_on_ranks import FACTS, fluent_reply, meaning, recording_roles
from test_sesa import CARD, FORM, MEMORY, SIZES, flags_of

import evaluate
import report
import train_selfplay
from skillforge import files
from skillforge.rollout import ModelPlayer
from skillforge.sesa import almanac
from skillforge.skills import Library
from skillforge.tasks.search.benchmark import Corpus, Search


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    almanac.write("main", folder := tmp_path_factory.mktemp("almanac"))
    return folder


@pytest.fixture
def fluent(monkeypatch):
    monkeypatch.setattr(ModelPlayer, "reply", fluent_reply(seen := []))
    return seen


def test_both_roles_learn_and_only_the_solver_sees_skills(shallow, data, tmp_path, api, fluent, drawn):
    train_selfplay.main(flags_of(shallow, tmp_path, data=data, teacher=api.url))
    assert {"Skills:" in prompt for goal, prompt in fluent if goal.startswith("The answer is")} == {False}
    assert any("Skills:" in prompt for _, prompt in fluent)
    start, solver, challenger = map(weights_of, (shallow, tmp_path / "final", tmp_path / "final/challenger"))
    for a, b in (start, solver), (start, challenger), (solver, challenger):
        assert not any(torch.equal(a[name], b[name]) for name in a)
    metrics = rows_of(tmp_path / "metrics.jsonl")
    assert max(row[key] for row in metrics for key in ("gap", "challenger_gap")) < 1e-3  # each sampled its own weights
    assert metrics[1]["teacher_usable"] == 1 and metrics[1]["skills"] == metrics[0]["skills"] + 1

    written = rows_of(tmp_path / "questions.jsonl")
    reused = Search(tmp_path / "questions.jsonl", corpus=data)
    assert {x.goal for x in reused.tasks("train")} <= {row["question"] for row in written} != set()
    report.main(report.Report([tmp_path]))
    page = (tmp_path / "report.html").read_text()
    assert "What became of the questions" in page and rows_of(tmp_path / "posed.jsonl")[0]["answer"] in page


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4}, {"precision": "bf16"}], ids=["full", "lora", "one sampler"])
def test_one_roles_update_leaves_the_other_unchanged(shallow, data, fluent, settings):
    flags = flags_of(shallow, **settings | {"lr": 1e-2})
    roles = train_selfplay.load_roles(flags, FORM, None)

    def state(role):
        sample = role.player().sampler.sample([[5, 6, 7]], [0], 4, 1.0, [])
        return sample, [weight.sum().item() for _, weight in role.learner.weights()]

    group = [
        x.episode for x in train_selfplay.pose(Corpus(data), [FACTS[0].object], roles[0].player(), FORM, 1, flags)
    ][:2]
    for learning, other in roles, roles[::-1]:
        before = state(learning), state(other)
        learning.learn([group], [[1.0, 0.0]], flags)
        assert state(learning)[0] != before[0][0] and state(other) == before[1]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_resume_restores_both_roles_the_bank_and_the_queue(shallow, data, tmp_path, api, fluent, lora_rank):
    settings = {"data": data, "teacher": api.url, "lora_rank": lora_rank, "promotion": "contest", "resume": True}
    train_selfplay.main(flags_of(shallow, tmp_path / "whole", steps=3, **settings))
    for steps in 1, 2, 3:
        train_selfplay.main(flags_of(shallow, tmp_path / "broken", steps=steps, **settings))
    whole, broken = (tmp_path / name / "checkpoints/step-000003" for name in ("whole", "broken"))
    for role in "", "challenger":
        a, b = weights_of(whole / role), weights_of(broken / role)
        assert all(torch.equal(a[name], b[name]) for name in a)
    for name in "skills.json", "state.json":
        assert files.read_json(whole / name) == files.read_json(broken / name)
    assert all(files.read_json(broken / "state.json").values())


def test_recent_questions_are_forgotten(shallow, data, tmp_path, fluent):
    for steps, kept in (1, True), (2, False):
        train_selfplay.main(flags_of(shallow, tmp_path, data=data, ssp=True, steps=steps, buffer_steps=2, resume=True))
        assert bool(train_selfplay.Waiting.load(tmp_path / f"checkpoints/step-{steps:06}").buffer) == kept


@pytest.mark.parametrize(
    ("flag", "seeds", "new"),
    [({"ssp": True}, False, 0), ({"seed_bank": False}, False, 1), ({"distil": False}, True, 0)],
)
def test_the_baseline_and_the_ablations(shallow, data, tmp_path, api, fluent, flag, seeds, new):
    train_selfplay.main(flags_of(shallow, tmp_path, data=data, teacher=api.url, **flag))
    distilled = [bool(card.extra.get("distilled")) for card in Library.load(tmp_path / "final/skills.json").skills]
    assert (False in distilled, distilled.count(True)) == (seeds, new)


def test_a_step_with_no_valid_question_finishes_and_says_so_on_two_ranks(shallow, tmp_path):
    files.write_text(tmp_path / "documents" / "Ines Roca.md", "She paints ships.")
    args = as_args(model=shallow, data=tmp_path / "documents", out=tmp_path / "out", device="cpu", **SMALL | SIZES)
    assert run("train_selfplay.py", *args, ranks=2).stdout.count("no valid question") == 2
    assert [row["posed_no_question"] for row in rows_of(tmp_path / "out/metrics.jsonl")] == [1, 1]
    assert weights_of(tmp_path / "out/final/challenger").keys() == weights_of(shallow).keys()


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 4, "promotion": "contest"}], ids=["full", "lora, contest"])
def test_two_ranks_give_both_roles_the_gradients_of_one(shallow, data, tmp_path, api, fluent, monkeypatch, settings):
    settings = SMALL | SIZES | MEMORY | settings | {"data": data, "teacher": api.url, "device": "cpu"}
    settings |= {"distil_every": 1, "tasks_per_step": 3, "group_size": 3, "questions_per_target": 5}  # odd: uneven work
    run("tests/selfplay_on_ranks.py", *as_args(model=shallow, out=tmp_path / "two", **settings), ranks=2)
    monkeypatch.setattr(train_selfplay, "load_roles", recording_roles(one := {}))
    train_selfplay.main(flags_of(shallow, tmp_path / "one", **settings))

    two = torch.load(tmp_path / "two/gradients.pt")
    for role in "solver", "challenger":
        errors = [((a - b).norm() / b.norm()).item() for a, b in zip(two[role], one[role], strict=True)]
        assert len(errors) == 2 and max(errors) < 1e-3, (role, errors)
    assert max(row[key] for row in rows_of(tmp_path / "two/metrics.jsonl") for key in ("gap", "challenger_gap")) < 1e-3
    for name in "final/skills.json", "checkpoints/step-000002/state.json":
        assert files.read_json(tmp_path / "two" / name) == files.read_json(tmp_path / "one" / name)


def test_training_admits_a_winner_and_resumes_in_the_middle_of_its_contest(shallow, data, tmp_path, api, monkeypatch):
    def obedient(live, luck):
        return meaning(live, 1 if "letter by letter" in str(live.dialogue.messages) else luck)

    monkeypatch.setattr(ModelPlayer, "reply", fluent_reply([], obedient))
    api.answer = lambda messages: CARD
    settings = {"data": data, "teacher": api.url, "promotion": "contest", "distil_every": 1, "seed_bank": False}
    settings |= {"tasks_per_step": 4, "admit_odds": 50, "resume": True}
    train_selfplay.main(flags_of(shallow, tmp_path / "whole", steps=7, **settings))
    train_selfplay.main(flags_of(shallow, tmp_path / "broken", steps=3, **settings))
    (halfway,) = Library.load(tmp_path / "broken/final/skills.json").skills
    assert halfway.state == "contender" and halfway.contest.groups
    train_selfplay.main(flags_of(shallow, tmp_path / "broken", steps=7, **settings))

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
