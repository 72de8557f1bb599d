"""The layouts of published data sets: a gold means what its file meant. All rows here are invented."""

import csv
import json
from decimal import Decimal

import pyarrow.parquet
import pytest

from skillforge.episodes import UserError
from skillforge.tasks.equality import exact_match
from skillforge.tasks.questions import Questions
from skillforge.tasks.reasoning import Reasoning


def save(path, rows):
    if isinstance(rows, str):
        path.write_text(rows)
    elif path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    else:
        path.write_text("\n".join(map(json.dumps, rows)))
    return path


def winners(path, answers):
    """The goal that comes first in the alphabet, and which of these answers win it."""
    benchmark = Reasoning(path)
    task = min(benchmark.tasks("all"), key=lambda task: task.goal)
    return task.goal, [answer for answer in answers if benchmark.start(task).step(rf"\boxed{{{answer}}}").success]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize(
    ("row", "right", "wrong"),
    [
        ({"answer": "Half of $12 is <<12/2=6>>6, or 2 a day.\n#### 6"}, "6", "2"),
        ({"answer": "3 times 400.\r\n####1,200\r\n"}, "1200", "400"),
        ({"answer": "It falls by 3. #### -3\nThe answer is: -3"}, "-3", "3"),
        ({"solution": r"#### Step 1" + "\n" + r"So $x = \boxed{\frac{1}{2}}$, as 2 is even."}, "0.5", "2"),
        ({"solution": r"There are $\boxed 9$ of the 12."}, "9", "12"),
        ({"solution": r"It is \boxed{3}.", "answer": 0}, "0", "3"),
        ({"answer": "#### #### #### 1234"}, "#### #### #### 1234", "1234"),
        ({"answer": "7", "answers": 3, "context": "It is 7."}, "7", "3"),
        ({"answer": 1e-07}, "0.0000001", "0.0000004"),
        ({"answer": 1e22}, "10^{22}", "23"),
        ({"answer": True}, "True", "False"),
        ({"answer": ["Lima", "Ciudad de los Reyes"]}, "lima", "Mali"),
        ({"answer": "[1, 2]"}, "[1,2]", "1"),
        ({"a": 2, "b": 0, "answer": 2, "choices": None}, "2", "A"),
    ],
)
def test_golds_as_files_spell_them(tmp_path, suffix, row, right, wrong):
    path = save(tmp_path / f"quiz.{suffix}", [{"question": "What is it?"} | row])
    assert winners(path, [right, wrong]) == ("What is it?", [right])


@pytest.mark.parametrize("column", [pyarrow.array([0.1], pyarrow.float32()), pyarrow.array([Decimal("0.10")])])
def test_parquets_other_numbers(tmp_path, column):
    pyarrow.parquet.write_table(pyarrow.table({"question": ["What?"], "answer": column}), tmp_path / "quiz.parquet")
    assert winners(tmp_path, ["0.1", "0.2"])[1] == ["0.1"]


@pytest.mark.parametrize(("cell", "right"), [("3,14", "3.14"), ("1.234,5", "1234.5"), ("1,00E-07", "10^{-7}")])
def test_a_table_with_semicolons_has_decimal_commas(tmp_path, cell, right):
    path = save(tmp_path / "quiz.csv", f"question;answer\nWhat?;{cell}\n")
    assert winners(path, [right, cell, "14, 3"])[1] == [right, cell]


METALS = ["chalk", "bronze"]
LABELLED = [{"text": "chalk", "label": "A"}, {"text": "bronze", "label": "B"}]


@pytest.mark.parametrize(
    ("suffix", "row"),
    [
        *((suffix, {"choices": METALS, "answer": 1}) for suffix in ("jsonl", "csv", "parquet")),
        *((suffix, {"A": "chalk", "B": "bronze", "C": "", "answer": "B"}) for suffix in ("csv", "parquet")),
        ("jsonl", {"choices": METALS, "answer": "Bronze"}),
        ("jsonl", {"choices": METALS, "answer": ["b"]}),
        ("jsonl", {"options": METALS, "answer": "B", "answer_index": 1}),
        ("jsonl", {"options": ["(A) chalk", "(B) bronze"], "answer": "(B) bronze"}),
        ("jsonl", {"options": {"B": "bronze", "A": "chalk"}, "answer": "B"}),
        ("csv", {"Option 1": "chalk", "Option 2": "bronze", "Correct Answer": "bronze"}),
        ("parquet", {"choices": {"text": METALS, "label": ["1", "2"]}, "answerKey": "2"}),
        ("jsonl", {"question": {"stem": "Which is a metal?", "choices": LABELLED}, "answerKey": "B"}),
    ],
)
def test_choices_are_posed_and_answered_by_letter_or_text(tmp_path, suffix, row):
    path = save(tmp_path / f"quiz.{suffix}", [{"question": "Which is a metal?"} | row])
    right = ["B", r"\text{(b)}", "bronze", r"\text{B. bronze}"]
    goal = "Which is a metal?\n\nA) chalk\nB) bronze"
    assert winners(path, [*right, "A", "chalk", "1", "AB", "A) bronze"]) == (goal, right)
    (searched,) = Questions.read([path], "search", {}).by_id.values()
    assert searched.text == goal and exact_match("b", searched.answers) and not exact_match("A", searched.answers)


@pytest.mark.parametrize(("other", "right"), [({"answer": 0}, ["C", "3"]), ({"answer": 9}, ["B", "2"])])
def test_the_files_other_rows_say_whether_a_number_is_a_choice_or_a_place(tmp_path, other, right):
    rows = [{"choices": ["1", "2", "3"], "answer": 2}, {"choices": ["8", "9"]} | other]
    path = save(tmp_path / "quiz.jsonl", [{"question": "Which?"} | row for row in rows])
    assert winners(path, "ABC123")[1] == right and len(Reasoning(path).tasks("all")) == 2


def test_a_passage_is_posed_unless_it_is_to_be_searched_for(tmp_path):
    path = save(tmp_path / "quiz.parquet", [{"passage": "Ann has 3.", "question": "Has she any?", "answer": True}])
    assert winners(path, ["yes", "no"]) == ("Ann has 3.\n\nHas she any?", ["yes"])
    assert Questions.read([path], "search", {}).tasks("all")[0].goal == "Has she any?"


def test_a_context_is_posed_once_it_is_named(tmp_path, capsys):
    path = save(tmp_path / "quiz.csv", [{"context": "Ann has 3.", "question": "How many?", "answer": 3}])
    assert Reasoning(path).tasks("all")[0].goal == "How many?" and "context=context" in capsys.readouterr().err
    assert Reasoning(path, context="context").tasks("all")[0].goal == "Ann has 3.\n\nHow many?"


@pytest.mark.parametrize("gold", ["72", ["72"], '["72"]', 72])
def test_verls_parquet(tmp_path, gold):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Add 48 and 24 after "####".'}]
    row = {"data_source": "openai/gsm8k", "prompt": prompt, "reward_model": {"style": "rule", "ground_truth": gold}}
    path = save(tmp_path / "data.parquet", [row | {"extra_info": {"split": "test", "answer": "48 + 24\n#### 72"}}])
    assert winners(path, ["72", "48"]) == ('Be brief.\n\nAdd 48 and 24 after "####".', ["72"])
    assert Reasoning(path).tasks("test")[0].type == "openai/gsm8k"
    assert Reasoning(path).read_action("48 + 24\n#### 72") == r"\boxed{72}"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"choices": METALS, "answer": 2}, "the answer is no letter, text or place from 0 of the choices"),
        ({"choices": ["1", "2", "3"], "answer": 2}, "the answer could name two of the choices"),
        ({"choices": METALS, "answer": [0, 1]}, "`answer`"),
        ({"options": "a) chalk, b) bronze", "answer": "b"}, "cannot read the choices .a. chalk"),
        ({"choices": "['chalk' 'bronze' 'tin']", "answer": 1}, "cannot read the choices"),
        ({"answer": [2, 5]}, "`answer` lists numbers"),
        ({"solution": "Add the two, and you will find that they make 5 in all."}, "`solution` has no"),
        ({"answer": "5", "images": ["sum.png"]}, "`image`"),
        ("question;answer\nWhat?;1,234\n", "thousands or a decimal"),
    ],
)
def test_a_row_that_cannot_be_posed_or_scored_is_refused_with_its_cause(tmp_path, row, message):
    is_table = isinstance(row, str)
    path = save(tmp_path / ("quiz.csv" if is_table else "quiz.jsonl"), row if is_table else [{"question": "?"} | row])
    with pytest.raises(UserError, match=f"line [12]: .*{message}"):
        Reasoning(path)


def test_one_solution_without_a_result_is_skipped_and_counted(tmp_path):
    solutions = [r"It is \boxed{1}.", r"It is \boxed{2}.", r"There are none at all, as we have seen, so \boxed{}."]
    rows = [{"problem": f"Problem {number}", "solution": text} for number, text in enumerate(solutions)]
    benchmark = Reasoning(save(tmp_path / "math.jsonl", rows))
    assert len(benchmark.tasks("all")) == 2 and benchmark.settings["skipped_rows"] == 1
