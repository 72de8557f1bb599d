"""Question files as people save them, and their splits."""

import json
import random
import unicodedata

import pyarrow.parquet
import pytest

from skillforge.episodes import UserError
from skillforge.tasks.questions import Question, Questions
from skillforge.tasks.tables import MAX_BYTES, SUFFIXES, find_files

CLEAN = 'question,answer\nWho runs the café?,Zoë\n"How many, in all?",25\n'
LINES = '{"question": "Who runs the café?", "answer": "Zoë"}\n{"question": "How many, in all?", "answer": %s}\n'


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(data):
    return Questions(find_files(data, SUFFIXES))


def rows(numbers):
    return [{"id": place, "question": f"What is in box {n}?", "answer": f"toy {n}"} for place, n in enumerate(numbers)]


def splits(data):
    return {question.text: question.split for question in load(data).by_id.values()}


SAVED = {
    "byte-order mark.csv": "\ufeff" + CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "blank rows.csv": "\n,\n" + CLEAN.replace("Zoë\n", "Zoë\n\n , \n"),
    "headings.csv": CLEAN.replace("question,answer", "QUESTION , Golden Answers"),
    "semicolons.csv": "answer;question;\nZoë;Who runs the café?;\n25;How many, in all?;\n",
    "tabs.tsv": "question\tanswer\nWho runs the café?\tZoë\nHow many, in all?\t25",
    "decomposed accents.csv": unicodedata.normalize("NFD", CLEAN),
    "no-break spaces.csv": CLEAN.replace(" ", "\u00a0"),
    "list in a cell.csv": CLEAN.replace("Zoë", '"[""Zoë""]"'),
    "leading zero.csv": CLEAN.replace("25", "025"),
    "decimal.csv": CLEAN.replace("25", "25.0"),
    "windows.jsonl": "\ufeff" + (LINES % '"25"').replace("\n", "\r\n\r\n").replace("question", "Question"),
    "list.jsonl": LINES % '["25", ""]',
    "float.jsonl": LINES % "25.0",
}


@pytest.mark.parametrize("name", SAVED)
def test_saved_forms_read_like_the_clean_file(tmp_path, name):
    clean = load(write(tmp_path / "clean" / "quiz.csv", CLEAN))
    saved = load(write(tmp_path / f"quiz.{name.split('.')[1]}", SAVED[name]))
    assert saved.tasks("all") == clean.tasks("all") and saved.tasks("test") == clean.tasks("test")
    assert {x.text: x.answers[0] for x in saved.by_id.values()} == {
        "Who runs the café?": "Zoë",
        "How many, in all?": "25",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", CLEAN + "Why, then?,because\n", "line 4: more cells than headings"),
        ("q.csv", CLEAN + '"Two\nlines?",yes\nWhy?,\n', "line 6: the answer is missing"),
        ("q.csv", CLEAN + '"Why?,because\nHow?,so\n', "line 4: unexpected end of data"),
        ("q.csv", CLEAN + "Why?,['a' 'b']\n", "line 4: cannot read the answers"),
        ("q.csv", "\nMy quiz\n" + CLEAN, "line 2: no column is headed `question`"),
        ("q.csv", "question,Answer,answer\nWhy?,a,b\n", "line 1: 'answer' is there twice"),
        ("q.csv", "question,answer,split\nWhy?,so,later\n", "line 2: there is no split 'later'"),
        ("q.csv", CLEAN.encode("cp1252"), "line 2: not UTF-8"),
        ("q.jsonl", LINES % "", "line 2, column 45: not valid JSON"),
        ("q.jsonl", LINES % "NaN", "line 2: found nan where text belongs"),
        ("q.jsonl", '\n["Why?"]\n', "line 2: not a JSON object"),
        ("q.jsonl", '{"answer": "so"}', "line 1: the question is missing"),
        ("q.jsonl", "\n", "holds no questions"),
        ("q.parquet", CLEAN, "not a readable parquet file"),
        ("q.xlsx", CLEAN, "not a question file"),
    ],
)
def test_a_faulty_file_is_named_with_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError) as error:
        load(write(tmp_path / name, content))
    assert str(tmp_path / name) in str(error.value) and message in str(error.value)


def test_oversized_files_and_lines_are_refused(tmp_path):
    with (tmp_path / "q.jsonl").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
        with pytest.raises(UserError, match="over the limit of 2 GB"):
            load(tmp_path)
        file.truncate(MAX_BYTES)
        with pytest.raises(UserError, match="line 1: over the limit of 16 MB"):
            load(tmp_path)


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Who?", "reward_model": {"ground_truth": {"target": ["Ann", "Anna"]}}},
        {"env_kwargs": {"question": "Who?", "ground_truth": {"target": ["Ann", "Anna"]}}},
        {"env_kwargs": {"question": "Who?", "ground_truth": ["Ann", "Anna"]}},
    ],
)
def test_search_r1_and_skillrl_parquet(tmp_path, row):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row | {"data_source": "nq"}]), tmp_path / "test.parquet")
    assert list(load(tmp_path).by_id.values()) == [Question("Who?", ("Ann", "Anna"), "nq", "test")]


def test_files_name_the_data_set_and_the_split(tmp_path):
    names = ["nq/train", "nq/dev", "nq/test", "hotpotqa_dev", "own/data/train-00001-of-00002", "test/b", ".cache/a"]
    for number, name in enumerate(names):
        write(tmp_path / f"{name}.jsonl", rows([number]))
    found = sorted((x.text, x.dataset, x.split) for x in load(tmp_path).by_id.values())
    expected = [("nq", "train"), ("nq", "valid"), ("nq", "test"), ("hotpotqa", "test"), ("own", "train"), ("b", "test")]
    assert [entry[1:] for entry in found] == expected


def test_a_task_id_and_its_split_depend_on_neither_seed_nor_row_order(tmp_path):
    loaded = []
    for seed in (1, 2):
        random.seed(seed)
        loaded.append(load(write(tmp_path / "quiz.jsonl", rows(random.sample(range(500), 500)))))
    first, second = ([x.tasks(split) for split in ("train", "valid", "test")] for x in loaded)
    assert first == second
    assert len({task.goal for tasks in first for task in tasks}) == sum(map(len, first)) == 500
    assert all(30 < len(tasks) < 70 for tasks in first[1:])
    before = splits(tmp_path)
    assert before.items() <= splits(write(tmp_path / "quiz.jsonl", rows(range(900)))).items()


def test_a_task_id_is_the_same_in_every_process(tmp_path):
    assert load(write(tmp_path / "quiz.jsonl", rows([7]))).tasks("all")[0].id == "quiz/2e2478afb23369f6"


def test_a_test_question_is_never_trained_on(tmp_path):
    write(tmp_path / "a_train.jsonl", [*rows(range(1, 30)), {"question": "what is in  box 0", "answer": "a toy"}])
    write(tmp_path / "b_test.jsonl", rows([0]))
    assert {text for text, split in splits(tmp_path).items() if split == "test"} == {
        "What is in box 0?",
        "what is in  box 0",
    }


def test_tiny_files(tmp_path):
    for start in range(0, 90, 3):
        path = write(tmp_path / "quiz.jsonl", rows(range(start, start + 3)))
        assert load(path).sizes() == {"train": 1, "valid": 1, "test": 1}
    one = load(write(path, rows([0])))
    assert len(one.tasks("all")) == 1
    with pytest.raises(UserError, match=r"1 train, 0 valid, 0 test.*--split all"):
        one.tasks("test")
    with pytest.raises(UserError, match="no split 'dev'"):
        one.tasks("dev")
