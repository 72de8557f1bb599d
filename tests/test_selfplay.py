"""SESA: the filters, the rewards, the memory of cards, and train_selfplay.py."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import SMALL, Scripted, as_args, rows_of, run, weights_of
from selfplay_on_ranks import FACTS, fluent_reply, reader, recording_roles

import report
import train_selfplay
import train_sft
from skillforge import files
from skillforge.episodes import Episode, Reply, Task, Turn, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import ModelPlayer
from skillforge.runs import Run
from skillforge.sesa import almanac, cards, demonstrations, posing, supplies
from skillforge.sesa.posing import Posed, Question
from skillforge.skills import Library, Skill, similarities
from skillforge.tasks.search.benchmark import Corpus, Search

LONG = "Which person is it that the famous painter from the north once hired?"
SIZES = {"steps": 2, "tasks_per_step": 2, "group_size": 4, "solver_tasks": 6, "max_turns": 3, "lr": 1e-4}
MEMORY = {"distil_every": 2, "min_queued": 1, "max_distilled": 1, "teacher_tokens": 4}


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    almanac.write("main", folder := tmp_path_factory.mktemp("almanac"))
    return folder


def flags_of(model="", out="unused", **changes):
    return train_selfplay.TrainSelfplay(model=model, out=Path(out), **SMALL | SIZES | MEMORY | changes)


def played(*actions, success=False, skill_ids=(), found="A passage."):
    turns = [Turn("", action or "", action, f"<information>\n{found}\n</information>") for action in actions]
    return Episode(Task("t", ""), list(skill_ids), turns, success=success)


def asking(text, *queries):
    return played(*(f"<search>{query}</search>" for query in queries), f"<question>{text}</question>")


@pytest.mark.parametrize(
    ("episode", "fault"),
    [
        (asking(LONG, "a b", "c"), None),
        (played("<search>x</search>", None), "no_question"),
        (asking("word " * 9, "x"), "too_short"),
        (asking("word " * 10, "x"), None),
        (asking(LONG.ljust(1000, "?"), "x"), None),
        (asking(LONG.ljust(1001, "?"), "x"), "too_long"),
        (asking(f"{LONG} Is it INES ROCA?", "x"), "leaks_answer"),
        (asking(f"{LONG} Think of Ines-Roca's hat.", "x"), "leaks_answer"),
        (asking(f"{LONG} Not Ines Rocamora.", "x"), None),
        (asking(LONG), "no_search"),
        (asking(LONG, "the painter", "Painter!"), "repeated_query"),
    ],
)
def test_each_filter(episode, fault):
    assert posing.rule_fault(episode, "Ines Roca") == fault


@pytest.mark.parametrize(("enforce", "faults"), [(False, [None] * 3), (True, [None, None, "too_few_hops"])])
def test_hops_are_enforced_only_when_asked(data, enforce, faults):
    moves = ["<search>one</search>", "<search>two</search>", f"<question>{LONG}</question>"]
    player = Scripted(lambda live: moves[len(live.episode.turns)])
    flags = flags_of(tasks_per_step=3, questions_per_target=2, enforce_hops=enforce)
    assert [x.fault for x in train_selfplay.pose(Corpus(data), ["Ines"], player, 1, flags)[::2]] == faults


def test_the_challengers_reward_at_each_p():
    rates = [None, 0, 0.2, 0.4, 0.6, 0.8, 1]
    shaped = [train_selfplay.challenger_reward(p, flags_of()) for p in rates]
    assert shaped == pytest.approx([-0.1, -0.1, 0.64, 0.96, 0.96, 0.64, -0.1])
    stricter = [train_selfplay.challenger_reward(p, flags_of(invalid_penalty=0.3)) for p in rates]
    assert stricter == pytest.approx([-0.3, *shaped[1:]])
    for flags in flags_of(ssp=True), flags_of(shaping=False), flags_of(ssp=True, invalid_penalty=0.3):
        assert [train_selfplay.challenger_reward(p, flags) for p in rates] == pytest.approx(
            [0, 1, 0.8, 0.6, 0.4, 0.2, 0]
        )


def checked(data, player, *cases, judge=None):
    posed = [Posed(played("<search>x</search>", found=found), question, None) for question, found in cases]
    train_selfplay.check_evidence(Corpus(data), posed, player, judge, 1, flags_of())
    return posed


def test_a_question_that_leaks_or_lacks_evidence_earns_nothing(data):
    good, unsupported, leaking = (almanac.question([fact]) for fact in FACTS[:6:2])
    player = Scripted(reader)
    posed = checked(data, player, (good, str(FACTS[0])), (unsupported, "It rained."))
    assert [x.fault for x in posed] == [None, "unanswerable"]
    assert "It rained." in str(player.prompts[0]) and "Skills" not in str(player.prompts)
    episode = asking(f"{leaking.text} {leaking.answer}", "x")
    posed.append(Posed(episode, leaking, posing.rule_fault(episode, leaking.answer)))
    _, rewards = train_selfplay.challenger_groups(posed, dict.fromkeys((good, unsupported, leaking), 0.5), flags_of())
    assert rewards == [[1.0, -0.1, -0.1]]


@pytest.mark.parametrize("reply", [ValueError("too long"), "<search>more</search>"])
def test_an_error_or_a_search_in_the_check_is_no_pass(data, reply):
    player = Scripted(None)
    player.reply = lambda batch, _: [Reply(reply) if isinstance(reply, str) else reply for _ in batch]
    assert checked(data, player, (almanac.question(FACTS[:1]), str(FACTS[0])))[0].fault == "unanswerable"


@pytest.mark.parametrize(("verdict", "fault"), [("Correct.", None), ("Incorrect.", "unanswerable")])
def test_a_judges_incorrect_is_not_correct(data, verdict, fault):
    def judge(conversations, *_):
        return [Reply(verdict) for _ in conversations]

    assert checked(data, Scripted(reader), (Question(LONG, "Ines"), "It rained."), judge=judge)[0].fault == fault


def test_recent_questions_fill_the_places_that_are_left():
    a, b, c, d = (Question(name, "") for name in "abcd")
    assert train_selfplay.fill([a], [a, b], 3, 0) == [a, b]
    assert len(set(train_selfplay.fill([a], [a, b, c, d], 3, 0))) == 3
    assert train_selfplay.fill([a, b], [c], 1, 0) == [a, b]


WRONG = played("<search>x</search>", "<answer>no</answer>", skill_ids=["s1"])
RIGHT, MALFORMED = replace(WRONG, success=True), played(None, skill_ids=["s1"])


def bank_of(count=1):
    return Library([Skill(f"s{n + 1}", "Card", f"Seed text {n}.") for n in range(count)])


@pytest.mark.parametrize(
    ("attempts", "counts"),
    [
        ([RIGHT, RIGHT, WRONG], (1, 1)),
        ([RIGHT, WRONG, WRONG], (1, 0)),
        ([RIGHT, MALFORMED, MALFORMED], (1, 1)),
        ([RIGHT, WRONG], (0, 0)),
        ([MALFORMED], (0, 0)),
    ],
)
def test_a_question_counts_once_by_its_well_formed_attempts(attempts, counts):
    cards.credit(bank := bank_of(), attempts)
    assert (bank.skills[0].uses, bank.skills[0].successes) == counts


def test_the_queue_keeps_the_informative_failures():
    queue, bank = [], bank_of()

    def add(name, *attempts):
        cards.enqueue(queue, Question(name, "Ines"), attempts, bank, size=2)
        return {failure.question: failure.priority() for failure in queue}

    assert add("a", RIGHT, MALFORMED, played("<answer>no search</answer>")) == {}
    assert add("a", WRONG) == {"a": 10}
    assert add("a", WRONG) == {"a": 15}
    assert add("b", played("<search>x</search>", "<answer>no</answer>", found="x" * 1001)) == {"a": 15, "b": 3}
    assert add("c", WRONG) == {"a": 15, "c": 10}


def failures(count):
    return [
        cards.Failure(f"Whom did Mira Voss hire in {n}?", "Ines", "> x", ["- Old card"], 0, 1) for n in range(count)
    ]


def test_a_teachers_outage_loses_no_failure():
    queue, bank, rules = failures(3), bank_of(), cards.CardRules(min_queued=3)
    assert cards.distil(bank, queue[:2], None, rules, 1) == []
    replies = [ConnectionError("down"), Reply("Rule: Search for the employer first."), ConnectionError("down")]
    cards.distil(bank, queue, lambda *_: replies, rules, 1)
    assert queue == failures(3)[::2] and len(bank.live()) == 2


def test_a_request_that_the_teacher_refuses_does_not_block_the_queue():
    queue, bank, rules = failures(2), Library(), cards.CardRules(min_queued=1, max_distilled=1)

    def chat(conversations, *_):
        return [ValueError("too long") if "in 0?" in str(conversations) else Reply("Rule: Search for the employer.")]

    assert [cards.distil(bank, queue, chat, rules, step)[0]["outcome"] for step in (1, 2)] == ["failed", "usable"]
    assert [x.question for x in queue] == [failures(1)[0].question]


@pytest.mark.parametrize(
    ("question", "card", "named"),
    [
        ("Venta coached someone. Who?", "Search for Venta first.", True),
        ('Who wrote "Inception"?', "Search for Inception.", True),
        ("Whom did Émile hire?", "Look for Émile.", True),
        ("Whom did Mira Voss hire?", "Start from Voss.", True),
        ("What happened in May?", "What you need may be a date.", False),
    ],
)
def test_a_cards_entities(question, card, named):
    assert cards.names_entity(card, replace(failures(1)[0], question=question)) == named


def test_distillation_refuses_entities_and_near_duplicates():
    replies = {
        "Title: Hiring\nConfusion: Who hired whom.\nRule: Check the direction.\nWhen: hire\nQuery: X hired": "usable",
        "Title: Hiring\nConfusion: Who hired whom.\nRule: Check that direction.\nWhen: hire\nQuery: X hired": "copy",
        "Rule: Search for Mira Voss first.": "unusable",
        "Rule: The answer is Ines.": "unusable",
        "Rule: Read every passage before answering.": "usable",
    }
    queue, bank = failures(5), Library()
    exchanges = cards.distil(bank, queue, lambda *_: list(map(Reply, replies)), cards.CardRules(min_queued=1), 1)
    assert [x["outcome"] for x in exchanges] == list(replies.values()) and not queue
    assert "- Old card" in exchanges[0]["request"]
    assert bank.skills[0].principle == "Check the direction. Usual confusion: Who hired whom. Query: X hired"


def test_eviction_spares_seeds_and_the_cap_takes_the_lowest_net_score():
    bank = bank_of(5)
    for card, (uses, successes) in zip(bank.skills, [(9, 0), (3, 1), (2, 0), (4, 2), (3, 3)], strict=True):
        card.uses, card.successes, card.extra = uses, successes, {"distilled": card.id != "s1"}
    cards.evict(bank, cards.CardRules(), 1)
    assert [card.id for card in bank.live()] == ["s1", "s3", "s4", "s5"]
    for cap, kept in (3, ["s1", "s4", "s5"]), (2, ["s1", "s5"]), (0, ["s1"]):
        cards.evict(bank, cards.CardRules(cap=cap), 1)
        assert [card.id for card in bank.live()] == kept


def test_an_embedder_retrieves_and_finds_duplicates_by_the_cosine(shallow):
    bank = Library([Skill("a", "Iron", "Quench iron in oil."), Skill("b", "Axe", "Use the file.")], embedder=shallow)
    query = bank.skills[1].text
    cosines = similarities(shallow, query, [skill.text for skill in bank.skills])
    assert cosines[0] < 0.9 and cosines[1] == pytest.approx(1)
    assert bank.relevance(query) == {"a": max(0, cosines[0]), "b": cosines[1]}
    assert bank.retrieve(Task("", query), 1) == bank.nearest(query, 1) == bank.skills[1:]
    assert cards.nearly_same(query, bank, cards.CardRules())
    assert not cards.nearly_same("Never rush.", bank, cards.CardRules())
    with pytest.raises(UserError, match="cannot load the embedding model"):
        Library(bank.skills, embedder="/no/such/model").relevance("")


def test_the_almanacs_editions_share_nothing_and_its_questions_have_one_answer(data):
    warm_up = {word for fact in almanac.draw_facts("warm-up") for word in str(fact).rstrip(".").split()}
    assert warm_up.isdisjoint(word for fact in FACTS for word in str(fact).rstrip(".").split())
    questions = [almanac.question(chain) for chain in almanac.chains(FACTS)]
    assert len({x.text for x in questions}) == len(questions)
    assert len(Search(data).tasks("test")) == 200


def test_no_test_question_has_a_target_as_its_answer(data):
    targets = supplies.read_targets(Corpus(data), data / "targets.txt")
    answers = {row["answer"] for path in data.glob("*_test.jsonl") for row in rows_of(path)}
    assert len(targets) == 60 and answers.isdisjoint(targets)


def test_a_title_is_a_target_without_its_bracket_and_a_runs_log_is_no_passage(tmp_path):
    files.write_text(tmp_path / "Titanic (1997 film).md", "A ship sinks.")
    Run(flags_of("a/model", tmp_path / "runs/old")).start()
    files.write_jsonl(tmp_path / "runs/old/posed.jsonl", [{"text": "Who?"}])
    assert supplies.read_targets(Corpus(tmp_path), None) == ["Titanic"]


def test_a_warm_up_that_can_find_no_evidence_says_so(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    flags = train_sft.TrainSft(out=Path("unused"), **SMALL)
    with pytest.raises(UserError, match="raise passages"):
        demonstrations.demonstrations(Corpus(tmp_path, passages="1"), bank_of(), Tokens(shallow), flags, 3)


def test_the_warm_up_plays_the_three_games_rightly(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    flags = train_sft.TrainSft(out=Path("unused"), **SMALL)
    shown = demonstrations.demonstrations(Corpus(tmp_path), bank_of(), Tokens(shallow), flags, 30)
    for posed, check, solved in zip(shown[::3], shown[1::3], shown[2::3], strict=True):
        assert posing.rule_fault(posed, posing.moves(solved, "answer")[0]) is None and not posed.skill_ids
        assert check.score == solved.score == 1
    assert [len(posing.moves(posed, "search")) for posed in shown[::3]] == [1, 2] * 5


def test_the_warm_up_searches_for_no_name_that_it_has_not_seen(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    flags = train_sft.TrainSft(out=Path("unused"), **SMALL)
    for episode in demonstrations.demonstrations(Corpus(tmp_path), bank_of(), Tokens(shallow), flags, 90):
        seen = [episode.task.goal, *(turn.result for turn in episode.turns)]
        assert all(query in text for query, text in zip(posing.moves(episode, "search"), seen, strict=False))


def test_the_warm_up_trains_and_names_no_type_where_tasks_have_none(shallow, tmp_path, capsys):
    almanac.write("warm-up", data := tmp_path / "almanac")
    changes = {"env": "search", "data": data, "role": "selfplay", "expert_episodes": 3, "epochs": 1}
    train_sft.main(train_sft.TrainSft(model=shallow, out=tmp_path / "out", **SMALL | changes))
    assert "kept 3 of 3 episodes\n" in capsys.readouterr().out
    assert (tmp_path / "out/final/model.safetensors").exists()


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
    roles = train_selfplay.load_roles(flags, Tokens(shallow), None)

    def state(role):
        sample = role.player().sampler.sample([[5, 6, 7]], [0], 4, 1.0, [])
        return sample, [weight.sum().item() for _, weight in role.learner.weights()]

    group = [x.episode for x in train_selfplay.pose(Corpus(data), [FACTS[0].object], roles[0].player(), 1, flags)][:2]
    for learning, other in roles, roles[::-1]:
        before = state(learning), state(other)
        learning.learn([group], [[1.0, 0.0]], flags)
        assert state(learning)[0] != before[0][0] and state(other) == before[1]


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_resume_restores_both_roles_the_bank_and_the_queue(shallow, data, tmp_path, api, fluent, lora_rank):
    settings = {"data": data, "teacher": api.url, "lora_rank": lora_rank, "resume": True}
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
        assert bool(supplies.Waiting.load(tmp_path / f"checkpoints/step-{steps:06}").buffer) == kept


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
