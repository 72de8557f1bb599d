"""Question files as people save them, and their splits."""

import csv
import datetime
import json
import random
import unicodedata

import openpyxl
import pyarrow.parquet
import pytest

from skillforge.episodes import UserError
from skillforge.tasks.questions import Question, Questions
from skillforge.tasks.tables import MAX_BYTES, SUFFIXES, find_files, plain_number

CLEAN = 'question,answer\nWho runs the café?,Zoë\n"How many, in all?",25\n'
LINES = '{"question": "Who runs the café?", "answer": "Zoë"}\n{"question": "How many, in all?", "answer": %s}\n'


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(json.dumps(row) + "\n" for row in content)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def load(data):
    return Questions.read(find_files(data, SUFFIXES), "search", {})


def rows(numbers):
    return [{"id": place, "question": f"What is in box {n}?", "answer": f"toy {n}"} for place, n in enumerate(numbers)]


def splits(data):
    return {question.text: question.split for question in load(data).by_id.values()}


SAVED = {
    "byte-order mark.csv": "\ufeff" + CLEAN,
    "cp1252.csv": CLEAN.encode("cp1252"),
    "utf-16.tsv": CLEAN.encode("utf-16"),
    "utf-16.jsonl": (LINES % "25").encode("utf-16"),
    "title.csv": 'Questions, and answers\n"Week 1\n\n' + CLEAN,
    "sep.csv": "sep=,\n" + CLEAN,
    "joined.csv": CLEAN + CLEAN,
    "count.csv": 'question,answers,answer\nWho runs the café?,3,Zoë\n"How many, in all?",4,25\n',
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
    assert {x.text: plain_number(x.answers[0]) for x in saved.by_id.values()} == {
        "Who runs the café?": "Zoë",
        "How many, in all?": "25",
    }


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("q.csv", CLEAN + "Why, then?,because\n", "line 4: more cells than headings"),
        ("q.csv", CLEAN + '"Two\nlines?",yes\n' + "Why?,\n" * 4, "line 6: 4 of 7 rows have no question or no answer"),
        ("q.csv", CLEAN + '"Why?,so\nHow?,thus\nWho?",Ann\n', "line 4: a quote opens here and closes on line 6"),
        ("q.csv", 'question,answer,note\n"Why?,so,\n\nHow?,thus,\nWho?",Ann,\n', "line 2: a quote opens here"),
        ("q.csv", CLEAN + '"Why?,because\nHow?,so\n', "line 4: unexpected end of data"),
        ("q.csv", CLEAN + "Why?,['a' 'b']\n", "line 4: cannot read the answers"),
        ("q.csv", "\nMy quiz\nquestion,reply\nWhy?,so\n", "no column 'answer', only 'question, reply'"),
        ("q.csv", "question,Answer,answer\nWhy?,a,b\n", "line 1: 'answer' is there twice"),
        ("q.csv", "question,answer,split\nWhy?,so,later\n", "line 2: there is no split 'later'"),
        ("q.csv", "question,answer\n中国的首都是哪里?,北京\n".encode("gbk"), "save it again as UTF-8"),
        ("q.jsonl", LINES % "", "line 2, column 45: not valid JSON"),
        ("q.jsonl", LINES % "Infinity", "line 2: found inf where text belongs"),
        ("q.jsonl", '\n["Why?"]\n', "line 2: not a JSON object"),
        ("q.jsonl", '{"answer": "so"}', "no column 'question'"),
        ("q.jsonl", "\n", "holds no questions"),
        ("q.parquet", CLEAN, "not a readable parquet file"),
        ("q.xlsx", CLEAN, "not a readable Excel file"),
        ("q.docx", CLEAN, "not a question file"),
    ],
)
def test_a_faulty_file_is_named_with_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError) as error:
        load(write(tmp_path / name, content))
    assert str(tmp_path / name) in str(error.value) and message in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
@pytest.mark.parametrize("text", ["é", "Où est l'été ?", "São João", "Hvor er Ærø?", "5 €", "£5", "5 °C ± 2", "Größe"])
def test_a_very_short_file_keeps_its_letters(tmp_path, encoding, text):
    (question,) = load(write(tmp_path / "q.csv", f"question,answer\n{text},{text}".encode(encoding))).all
    assert (question.text, question.answers) == (text, (text,))


def test_any_cells_come_back_under_any_delimiter(tmp_path):
    rng = random.Random(0)
    texts = [
        "1, 2, 3?",
        "int a;\nint b;\nint c;",
        "if x:\n\treturn",
        '"Hi", she said',
        "a;b",
        "Hi,\nhelp",
        "|x|",
        "it's",
    ]
    for _ in range(200):
        table = {text: rng.choice(texts) for text in rng.sample(texts, rng.randint(1, 4))}
        with (tmp_path / "q.csv").open("w", newline="") as file:
            csv.writer(file, delimiter=rng.choice(",;\t")).writerows([("question", "answer"), *table.items()])
        assert {question.text: question.answers[0] for question in load(tmp_path).all} == table


@pytest.mark.parametrize("asked", [['"Why?', "How?", "Who?", 'When?"'], ['"Hi" means what?', '"Bye"?']])
def test_a_quote_in_a_tsv_that_has_no_quoting_is_text(tmp_path, asked):
    path = write(tmp_path / "q.tsv", "question\tanswer\n" + "".join(f"{text}\tso\n" for text in asked))
    assert set(splits(path)) == set(asked)


def test_two_lines_that_may_be_one_cell_or_two_rows_are_pointed_out(tmp_path, capsys):
    assert "f(a,b)\nis what?" in splits(write(tmp_path / "q.csv", CLEAN + '"f(a,b)\nis what?",c\n'))
    assert "line 4: a quote opens here and closes on line 5" in capsys.readouterr().err
    load(write(tmp_path / "q.csv", CLEAN + '"Hello, Ann,\nwho?",Bob\n'))
    assert not capsys.readouterr().err


def test_a_workbook(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Fill in a question a row."])
    sheets = {
        "Quiz": [["My quiz"], [], [None, "Question", "Answer"], [1, "How many?", 25.0], [2, "Why?", "#N/A"]],
        "test": [["answer", "question"], [datetime.date(2024, 1, 5), "When?"]],
    }
    for title, table in sheets.items():
        sheet = workbook.create_sheet(title)
        for row in table:
            sheet.append(row)
    workbook.save(tmp_path / "quiz.xlsx")
    write(tmp_path / "~$quiz.xlsx", "Excel's lock")
    found = [(question.text, *question.answers, question.split) for question in load(tmp_path).all]
    assert found == [("How many?", "25", "train"), ("When?", "2024-01-05", "test")]


@pytest.mark.parametrize("gap", [{"answer": ""}, {"answer": None}, {"answer": []}, {"answer": float("nan")}, {}])
def test_a_row_without_an_answer_is_skipped_and_counted(tmp_path, capsys, gap):
    questions = load(write(tmp_path / "q.jsonl", [*rows(range(20)), {"question": "Why?"} | gap]))
    assert len(questions.all) == 20 and questions.skipped == {"skipped_rows": 1}
    assert "1 of 21 rows" in capsys.readouterr().err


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
