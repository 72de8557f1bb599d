"""SESA: posing and checking questions, the solver's cards, and the almanac."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from helpers import SMALL, Scripted, rows_of
from selfplay_on_ranks import FACTS, reader
from test_judge import saying

import train_selfplay
import train_sft
from skillforge import files, trials
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply, Task, Turn, UserError
from skillforge.judge import Judge
from skillforge.prompts import Tokens
from skillforge.runs import Run
from skillforge.sesa import almanac, cards, posing
from skillforge.sesa.posing import Posed, Question
from skillforge.skills import Library, Skill, similarities
from skillforge.tasks.search.benchmark import Corpus, Search
from skillforge.teacher import Teacher

LONG = "Which person is it that the famous painter from the north once hired?"
FORM = PromptForm(history="all", think=False, show_actions=False, top_k=2, max_reply_tokens=6, max_turns=3)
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


# --- Posing and checking ---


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
    assert [x.fault for x in train_selfplay.pose(Corpus(data), ["Ines"], player, FORM, 1, flags)[::2]] == faults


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
    train_selfplay.check_evidence(Corpus(data), posed, player, FORM, judge, 1, flags_of())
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

    assert checked(data, Scripted(reader), (Question(LONG, "Ines"), "It rained."), judge=Judge(judge))[0].fault == fault


@pytest.mark.parametrize("finished", [True, False])
def test_a_verdict_that_was_cut_off_leaves_an_answer_wrong(finished, capsys):
    wrong = played("<answer>Roca</answer>")
    posing.second_opinion([(Question(LONG, "Ines Roca"), wrong)], Judge(saying("Yes", finished)))
    assert wrong.success == finished
    assert ("--judge-tokens" in capsys.readouterr().out) != finished


@pytest.mark.parametrize("finished", [True, False])
def test_a_reply_that_was_cut_off_poses_no_question(finished, data):
    moves = [Reply("<search>one</search>"), Reply(f"Say <question>{LONG}</question>, or", finished=finished)]
    player = Scripted(lambda live: moves[len(live.episode.turns)])
    posed = train_selfplay.pose(Corpus(data), ["Ines"], player, replace(FORM, max_turns=2), 1, flags_of())
    assert {entry.fault for entry in posed} == {None if finished else "no_question"}


def test_recent_questions_fill_the_places_that_are_left():
    a, b, c, d = (Question(name, "") for name in "abcd")
    assert train_selfplay.fill([a], [a, b], 3, 0) == [a, b]
    assert len(set(train_selfplay.fill([a], [a, b, c, d], 3, 0))) == 3
    assert train_selfplay.fill([a, b], [c], 1, 0) == [a, b]


# --- Cards ---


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
    cards.distil(bank, queue, Teacher(lambda *_: replies), rules, 1)
    assert queue == failures(3)[::2] and len(bank.live()) == 2


def test_a_request_that_the_teacher_refuses_does_not_block_the_queue():
    queue, bank, rules = failures(2), Library(), cards.CardRules(min_queued=1, max_distilled=1)

    def chat(conversations, *_):
        return [ValueError("too long") if "in 0?" in str(conversations) else Reply("Rule: Search for the employer.")]

    assert [cards.distil(bank, queue, Teacher(chat), rules, step)[0]["outcome"] for step in (1, 2)] == [
        "failed",
        "usable",
    ]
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
    exchanges = cards.distil(
        bank, queue, Teacher(lambda *_: list(map(Reply, replies))), cards.CardRules(min_queued=1), 1
    )
    assert [x["outcome"] for x in exchanges] == list(replies.values()) and not queue
    assert "- Old card" in exchanges[0]["request"]
    assert bank.skills[0].principle == "Check the direction. Usual confusion: Who hired whom. Query: X hired"


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize("text", ["Rule: Search for the second person too.\nConfusion: The", "Rule: Search twice. And"])
def test_a_reply_that_was_cut_off_is_no_card(finished, text):
    bank = Library()
    (exchange,) = cards.distil(bank, failures(1), Teacher(saying(text, finished)), cards.CardRules(min_queued=1), 1)
    assert (exchange["outcome"], len(bank.skills)) == (("usable", 1) if finished else ("unusable", 0))


def test_a_card_that_names_an_entity_is_refused_or_masked():
    failure = cards.Failure("What is the name of the person that Corton coached?", "Balby", "", [], 0, 1)
    reply = Reply("Rule: Search for whom Corton coached, as Corton's passage has Balby.\nWhen: What Cortona did")
    with pytest.raises(ValueError, match="names an entity"):
        cards.read_card(reply, failure)
    card = cards.read_card(reply, failure, mask_names=True)
    assert card["principle"] == "Search for whom [name] coached, as [name]'s passage has [name]."
    assert card["when_to_apply"] == "What Cortona did"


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


# --- Cards by contest ---

CARD = "Rule: Copy the name of the person letter by letter."


def distil(bank, rules, text=CARD):
    return cards.distil(bank, failures(1), Teacher(lambda *_: [Reply(text)]), rules, 1)


def test_the_papers_rule_is_the_default_and_admits_a_card_at_once():
    distil(bank := Library(), flags_of())
    assert len(bank.live()) == 1


@pytest.mark.parametrize(("with_card", "result"), [(0.4, "won"), (0.2, "lost"), (0.0, "lost")])
def test_a_card_gets_in_only_if_it_helps(data, with_card, result):
    """The solver wins one question in five without the card. So the paper's rule would evict even the good one."""

    def solver(live):
        if not live.episode.turns:
            return f"<search>{live.job.task.goal.split()[-2]}</search>"
        chance = with_card if "letter by letter" in str(live.dialogue.messages) else 0.2
        return reader(live) if random.Random(live.job.seed).random() < chance else "<answer>no</answer>"

    flags = flags_of(promotion="contest", group_size=5, solver_tasks=32)
    bank = bank_of(3)
    bank.extra["retrieval"] = "relevance"
    distil(bank, flags)
    card = bank.skills[-1]
    corpus = Corpus(data)
    waiting = train_selfplay.Waiting(asked=[almanac.question([fact]) for fact in FACTS])
    for step in range(1, 11):
        if card.state == "contender":
            assert card not in bank.nearest(CARD, 9)
        valid = waiting.asked[10 * step : 10 * step + 10]
        attempts = train_selfplay.solve(corpus, valid, waiting, bank, Scripted(solver), FORM, step, flags)
        assert [question for question, _ in attempts[:10]] == valid
        groups = [group for _, group in attempts]
        for group in groups:
            cards.credit(bank, group)
        trials.measure_contests(bank, groups, flags)
        trials.settle_contests(bank, flags, step)
        cards.evict(bank, flags, step)
    assert cards.net_score(card) < 0
    assert (card.contest.result, card in bank.live()) == (result, result == "won")


def test_a_card_that_still_fails_its_own_question_plays_no_other(data):
    solver = Scripted(lambda live: "<answer>no</answer>" if live.episode.turns else "<search>x</search>")
    flags = flags_of(promotion="contest", group_size=5, solver_tasks=8)
    waiting = train_selfplay.Waiting(asked=[almanac.question([fact]) for fact in FACTS[:20]])
    own, bank = waiting.asked[7], Library()
    ((_, attempts),) = train_selfplay.solve(Corpus(data), [own], waiting, bank, solver, FORM, 1, flags)
    cards.enqueue(waiting.queue, own, attempts, bank, 9)
    cards.distil(bank, waiting.queue, Teacher(lambda *_: [Reply(CARD)]), flags, 1)
    for step in (2, 3):
        ((question, attempts),) = train_selfplay.solve(Corpus(data), [], waiting, bank, solver, FORM, step, flags)
        assert question == own
        cards.enqueue(waiting.queue, own, attempts, bank, 9)
        trials.measure_contests(bank, [attempts], flags)
        trials.settle_contests(bank, flags, step)
    assert bank.events[-1]["reason"] == "failed its screen"
    assert "did not help" not in cards.request(waiting.queue[0])  # it was undecided when that failure was queued


@pytest.mark.parametrize(("promotion", "kept"), [("contest", [CARD.removeprefix("Rule: ")]), ("uses", [])])
def test_only_the_contest_takes_the_whole_lines_of_a_cut_off_card(promotion, kept):
    reply = Reply(f"{CARD}\nConfusion: The agent is often", finished=False)
    cards.distil(bank := Library(), failures(1), Teacher(lambda *_: [reply]), flags_of(promotion=promotion), 1)
    assert [card.principle for card in bank.skills] == kept


def test_a_card_is_credited_by_the_attempts_that_saw_it():
    cards.credit(bank := bank_of(2), [WRONG, WRONG, WRONG, replace(RIGHT, skill_ids=["s2"])])
    assert [(card.uses, card.successes) for card in bank.skills] == [(1, 0), (1, 1)]


def test_failures_wait_while_enough_cards_contend():
    rules = flags_of(promotion="contest", contests=1)
    assert len(distil(bank := Library(), rules)) == 1
    assert distil(bank, rules, "Rule: Search twice before you answer.") == []


# --- The almanac and its warm-up ---


def test_the_almanacs_editions_share_nothing_and_its_questions_have_one_answer(data):
    warm_up = {word for fact in almanac.draw_facts("warm-up") for word in str(fact).rstrip(".").split()}
    assert warm_up.isdisjoint(word for fact in FACTS for word in str(fact).rstrip(".").split())
    questions = [almanac.question(chain) for chain in almanac.chains(FACTS)]
    assert len({x.text for x in questions}) == len(questions)
    assert len(Search(data).tasks("test")) == 200


def test_no_test_question_has_a_target_as_its_answer(data):
    targets = posing.read_targets(Corpus(data), data / "targets.txt")
    answers = {row["answer"] for path in data.glob("*_test.jsonl") for row in rows_of(path)}
    assert len(targets) == 60 and answers.isdisjoint(targets)


def test_a_title_is_a_target_without_its_bracket_and_a_runs_log_is_no_passage(tmp_path):
    files.write_text(tmp_path / "Titanic (1997 film).md", "A ship sinks.")
    Run(flags_of("a/model", tmp_path / "runs/old"), FORM).start()
    files.write_jsonl(tmp_path / "runs/old/posed.jsonl", [{"text": "Who?"}])
    assert posing.read_targets(Corpus(tmp_path), None) == ["Titanic"]


def test_a_warm_up_that_can_find_no_evidence_says_so(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    with pytest.raises(UserError, match="raise passages"):
        almanac.demonstrations(Corpus(tmp_path, passages="1"), bank_of(), Tokens(shallow), FORM, 0, 3)


def test_the_warm_up_plays_the_three_games_rightly(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    shown = almanac.demonstrations(Corpus(tmp_path), bank_of(), Tokens(shallow), FORM, 0, 30)
    for posed, check, solved in zip(shown[::3], shown[1::3], shown[2::3], strict=True):
        assert posing.rule_fault(posed, posing.moves(solved, "answer")[0]) is None and not posed.skill_ids
        assert check.score == solved.score == 1
    assert [len(posing.moves(posed, "search")) for posed in shown[::3]] == [1, 2] * 5


def test_the_warm_up_searches_for_no_name_that_it_has_not_seen(shallow, tmp_path):
    almanac.write("warm-up", tmp_path)
    for episode in almanac.demonstrations(Corpus(tmp_path), bank_of(), Tokens(shallow), FORM, 0, 90):
        seen = [episode.task.goal, *(turn.result for turn in episode.turns)]
        assert all(query in text for query, text in zip(posing.moves(episode, "search"), seen, strict=False))


def test_the_warm_up_trains_and_names_no_type_where_tasks_have_none(shallow, tmp_path, capsys):
    almanac.write("warm-up", data := tmp_path / "almanac")
    changes = {"env": "search", "data": data, "role": "selfplay", "expert_episodes": 3, "epochs": 1}
    train_sft.main(train_sft.TrainSft(model=shallow, out=tmp_path / "out", **SMALL | changes))
    assert "kept 3 of 3 episodes\n" in capsys.readouterr().out
    assert (tmp_path / "out/final/model.safetensors").exists()


# --- The scattered almanac, in which a query needs the question's verb ---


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
    shown = almanac.demonstrations(scattered(tmp_path, "warm-up"), Library(), tokens, FORM, 0, 200)
    advising = {text.format(verb=verb) for text in almanac._ADD_THE_VERB for verb in almanac.MORE_VERBS.split()}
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
    waiting = train_selfplay.Waiting()
    ((_, attempts),) = train_selfplay.solve(corpus, [question], waiting, Library(), solver, FORM, 1, flags_of())
    for retriever in corpus.retriever, None:
        cards.enqueue(queue := [], question, attempts, Library(), 9, retriever)
        assert (f'has the answer: "{fact}"' in cards.request(queue[0])) == bool(retriever and not is_found)
