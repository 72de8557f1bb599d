"""--env sql: what wins, what a query may do, and GeoQuery's download."""

import functools
import os
import random
import re
import shutil
import sqlite3
import threading
from contextlib import closing
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import envs
import forge
import train_sft
from skillforge import Skill, UserError, files
from skillforge.config import launch
from skillforge.frozen.seed import Seed
from skillforge.skillos import memories
from skillforge.tasks import sql

GOLD = "SELECT name FROM town WHERE people > 100 /* GOLD */"
GEOQUERY = Path(os.environ.get("SKILLFORGE_TEST_DATA", "missing"), "geoquery")


@pytest.fixture
def data(tmp_path):
    folder = tmp_path / "odd? #name"
    folder.mkdir()
    with closing(sqlite3.connect(folder / "towns.db")) as connection:
        connection.executescript(
            "CREATE TABLE town(name, people); INSERT INTO town VALUES ('ash', 50), ('birch', 150), ('elm', 300)"
        )
    for split in sql.SPLITS:
        files.write_jsonl(folder / f"{split}.jsonl", [{"question": f"which towns are big, {split}", "sql": GOLD}])
    return folder


def answer(data, reply, finished=True):
    benchmark = envs.load("sql", data)
    action = benchmark.read_action(reply, finished)
    return action and benchmark.start(benchmark.tasks("train")[0]).step(action)


@pytest.mark.parametrize(
    "reply",
    [
        "select name from town where people >= 150 order by name desc",
        "SELECT name\nFROM town\nWHERE name NOT IN ('ash', ';');\nThat lists them.",
        "Here it is:\n```sql\nSELECT a.name FROM town a, town b WHERE a.people > 60\n```",
        "<think>No</think><action>```sql\nWITH t AS (SELECT * FROM town) SELECT name FROM t LIMIT 1, 2```</action>",
    ],
)
def test_any_query_with_the_golds_rows_wins(data, reply):
    assert answer(data, reply).success


@pytest.mark.parametrize(
    ("reply", "feedback"),
    [
        ("SELECT name FROM town", "It returned ash; birch; elm. The expected rows are birch; elm."),
        ("SELECT name, people FROM town WHERE people > 100", "It returned birch, 150; elm, 300."),
        ("SELECT 'elm'", "It returned elm."),
        ("-- nothing", "It returned no rows."),
        ("SELECT size FROM town", "no such column: size"),
        ("SELECT '\ud800'; ", "SQLite says"),
        ("SELECT '\0';", "SQLite says"),
    ],
)
def test_a_loss_tells_the_teacher_why_and_the_agent_nothing(data, reply, feedback):
    step = answer(data, reply)
    assert step.done and not step.success and feedback in step.feedback and "elm" not in step.observation


def test_a_query_that_was_cut_off_is_no_action(data):
    assert answer(data, "SELECT name FROM town WHERE people > 100", finished=False) is None
    assert answer(data, "SELECT name FROM town WHERE people > 100; This", finished=False).success


ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("DELETE FROM town", "not authorized"),
        ("CREATE TEMP TABLE t(a)", "not authorized"),
        ("ATTACH 'other.db' AS other", "not authorized"),
        ("VACUUM INTO 'copy.db'", "auth"),
        ("PRAGMA writable_schema = 1", "not authorized"),
        ("SELECT load_extension('x')", "not authorized"),
        ("SELECT zeroblob(1000000000)", "too big"),
        (ENDLESS + "SELECT count(*) FROM n", "interrupted"),
        (ENDLESS + "SELECT zeroblob(90000) FROM n", "the result is over"),
        (ENDLESS + "SELECT hex(zeroblob(40000)) || i FROM n ORDER BY 1", "too much memory|interrupted"),
    ],
)
def test_a_query_can_only_read_and_is_bounded(data, query, cause, monkeypatch):
    monkeypatch.chdir(data)
    monkeypatch.setattr(sql, "SECONDS", 1.0)
    before = {path: path.read_bytes() for path in data.iterdir()}
    with pytest.raises(sqlite3.Error, match=cause):
        sql.run_query(data / "towns.db", query)
    assert {path: path.read_bytes() for path in data.iterdir()} == before


def test_the_gold_query_reaches_no_model_and_no_file_of_a_run(data, api, tmp_path):
    api.answer = lambda messages: "Rule: Filter by people." if "An agent plays" in str(messages) else "SELECT 1"
    forge.run_seed(Seed(env="sql", data=data, model=api.url, out=tmp_path / "out", episodes=2, general=1))
    sent = str(api.requests)
    assert "town(name, people), such as ('ash', 50)" in sent.replace("\\'", "'") and "expected rows are birch" in sent
    assert "GOLD" not in sent + "".join(path.read_text() for path in (tmp_path / "out").rglob("*.json*"))


def test_an_example_is_adapted_by_swapping_its_names():
    example = Skill("s1", "roads from o'hare to york", "SELECT 'road' FROM r WHERE a = 'o''hare' AND b = 'york'")

    query = sql.adapted(example, "roads from new york to o'hare", {"york", "new york", "o'hare"})

    assert query == "SELECT 'road' FROM r WHERE a = 'new york' AND b = 'o''hare'"


def test_the_warm_up_teaches_to_adapt_examples_and_to_do_without_them_but_no_gold_query(data):
    with closing(sqlite3.connect(data / "towns.db")) as connection:
        connection.executescript(
            """CREATE TABLE "order"("group", "a b"); INSERT INTO "order" VALUES ('o''ak', 1); CREATE TABLE bare(x)"""
        )
    towns = ["ash", "birch", "elm"]
    files.write_jsonl(data / "train.jsonl", [{"question": f"who outgrew {town}", "sql": GOLD} for town in towns])
    benchmark = envs.load("sql", data)
    rng = random.Random(0)
    kinds = set()

    for _ in range(100):
        task, examples = benchmark.practice(rng)
        game = benchmark.start(task)
        query = benchmark.expert(task, examples, rng)(game.reset())

        assert game.step(query).success
        assert sql.literal(task.goal.split()[-1]) in query
        assert "GOLD" not in query + str(examples)
        follows = task.goal.startswith("who outgrew")
        assert not follows or query.split("'")[0] in {example.principle.split("'")[0] for example in examples}
        kinds.add((follows, bool(examples)))

    assert kinds == {(True, True), (False, True), (False, False)}
    with pytest.raises(UserError, match="--executor"):
        benchmark.expert(benchmark.tasks("train")[0], [], rng)


def test_a_curator_learns_to_note_an_experts_win_after_the_executors_failure(data, api, other_api, shallow, tmp_path):
    rows = [{"question": f"big towns, {kind} {n}", "sql": GOLD} for kind in ("easy", "hard") for n in range(3)]
    files.write_jsonl(data / "train.jsonl", rows)
    won = "SELECT name FROM town WHERE people > 60"
    api.answer = lambda messages: won if "easy" in str(messages) else "SELECT 2"
    other_api.answer = lambda messages: "SELECT 1"
    roles = {"model": shallow, "role": "curator", "expert": api.url, "executor": other_api.url, "think": False}
    train_sft.main(train_sft.TrainSft(env="sql", data=data, out=tmp_path / "out", expert_episodes=6, epochs=1, **roles))
    turns = [row["turns"][0] for row in files.read_jsonl(tmp_path / "out/episodes.jsonl")]
    assert len(turns) == 6 and all("> SELECT 1" in turn["observation"] for turn in turns)
    assert sum(won in turn["reply"] for turn in turns) >= 4
    assert not re.search("GOLD|hard|SELECT 2", str(turns)) and "GOLD" not in str(api.requests + other_api.requests)
    assert {task.type for task in envs.load("sql", data).tasks("train")} == {"town"}


def test_an_expert_is_shown_its_earlier_wins(data, api, other_api, shallow, tmp_path, monkeypatch):
    monkeypatch.setattr(memories, "EXPERTS_BATCH", 2)
    files.write_jsonl(data / "train.jsonl", [{"question": f"big towns {n}", "sql": GOLD} for n in range(4)])
    won = "SELECT name FROM town WHERE people > 60"
    api.answer = other_api.answer = lambda messages: won
    roles = {"model": shallow, "role": "curator", "expert": api.url, "executor": other_api.url, "think": False}

    train_sft.main(train_sft.TrainSft(env="sql", data=data, out=tmp_path / "out", expert_episodes=4, epochs=1, **roles))

    assert [won in str(request) for request in api.requests if "big towns" in str(request)] == [False] * 2 + [True] * 2


def test_a_table_of_your_own_with_gaps_and_a_folder_that_lacks_something(data, capsys):
    (data / "train.jsonl").unlink()
    (data / "Train.csv").write_text("Question;SQL\na;SELECT 1\nb;SELECT nothing\nc;SELECT 2\n")
    assert [task.goal for task in envs.load("sql", data).tasks("train")] == ["a", "c"]
    assert "skipped 1 rows" in capsys.readouterr().out
    (data / "Train.csv").write_text("question,query\na,SELECT 1\n")
    with pytest.raises(UserError, match="`sql`"):
        envs.load("sql", data).tasks("train")
    (data / "towns.db").write_text("not a database, though it is named so")
    with pytest.raises(UserError, match="give a SQLite database"):
        envs.load("sql", data)
    with pytest.raises(UserError, match=r"one SQLite file.*download --env sql"):
        envs.load("sql", data / "nowhere")


@pytest.mark.skipif(not GEOQUERY.is_dir(), reason="needs the real samples in SKILLFORGE_TEST_DATA")
def test_the_download_gives_geoquerys_official_split(tmp_path):
    shutil.copy(GEOQUERY / "upstream/geography.json", tmp_path)
    shutil.copy(GEOQUERY / "database.sqlite", tmp_path / "geography-db.added-in-2020.sqlite")
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(UserError, match="could not download"):
            sql.download(tmp_path / "geo", f"{url}/missing")
        launch({envs.Download: envs.download}, "", ["--env", "sql", "--data", str(tmp_path / "geo"), "--url", url])
        server.shutdown()
    ours, reference = envs.load("sql", tmp_path / "geo"), envs.load("sql", GEOQUERY)
    assert [len(ours.tasks(split)) for split in sql.SPLITS] == [526, 48, 270]
    assert all(ours.tasks(split) == reference.tasks(split) for split in sql.SPLITS)
    assert ours.expected == reference.expected


def test_a_gold_query_is_run_as_it_is_written(data):
    query = "SELECT 'O\u2019Hare'"
    files.write_jsonl(data / "train.jsonl", [{"question": "which airport", "sql": query}])
    assert answer(data, query).success
