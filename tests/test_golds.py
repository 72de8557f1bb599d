"""A gold means what its file meant, and only that answer wins. All rows here are invented."""

import csv
import json
import time
from decimal import Decimal

import pyarrow.parquet
import pytest

from skillforge.episodes import UserError
from skillforge.tasks.questions import Questions
from skillforge.tasks.reasoning import Reasoning, is_right
from skillforge.tasks.search.env import exact_match

# A gold, then after => the answers that win, and after != some that lose.
CASES = r"""
Lima => lima | \text{Lima} | \textbf{Lima}. | "Lima" != Mali | \text{Mali} | L i m a s | Lima, Mali | not Lima
\text{Evelyn} => Evelyn != Evenly
dog => Dog != god
UK => uk != KU
on => On != no
New York => \text{New York} | New\ York | \text{New } \text{York} != York New | York
The Nile => Nile != Line
São Paulo => são paulo != Paulo São
北京 => \text{北京} | 北京。 != 京北
H2O => h2o != HO2 | OH2
C++ => c++ != C
a b c => a b c != c b a
Route 66 => route 66 != 66 | outer 66
12 March => 12 march != 12 | 12 May | 12 charm
cat/dog => Cat/Dog != act/god
\text{(C)} => C | (c) != D
xy => yx | x y | x \cdot y != x
2ab => 2ba != 2 | 2a
2t => t \cdot 2 | 2 t != 2
2 => 2.0 | +2 | \frac{4}{2} | two | x = 2 | 2 \text{ cats} | \$2 != 2t | 2.0000001 | 2 \text{ million} | 2 x | 2i
2 => 02 | 2. != 2 \text{ or more} | \text{not } 2 | 2, 3 | 2 \text{ or } 3 | -2 | 2 \pm 1 | \frac{ 2 | 2 \text{ thirds}
0.0000001 => 10^{-7} | 1e-7 | 1 \times 10^{-7} | \frac{1}{10000000} != 0.0000004 | 0 | 0.00000011 | 10^{-8}
1e-07 => 0.0000001 | 10^{-7} != 4e-07 | e - 7 | 1 | 0
6.02E+23 => 6.02 \times 10^{23} | 602 \cdot 10^{21} != 6.03 \times 10^{23} | 6.02
1.6 \times 10^{-19} => 1.6e-19 | 16 \cdot 10^{-20} != 3.2 \times 10^{-19} | 0
\frac{1}{200!} => \dfrac{1}{200!} | 1/200! != \frac{1}{202!} | 0
0 => 0.0 | -0 | 1 - 1 + 0 != 0.0000001 | 10^{-30}
0.1234561 => .1234561 != 0.1234564 | 0.123456
0.30000000000000004 => 0.3 | \frac{3}{10} != 0.31
0.3333333333333333 => \frac13 | 1/3 != 0.33
\frac{1}{3} => 0.333333 | 0.33333333 != 0.33 | 0.333334
12345678901234567890 => 12,345,678,901,234,567,890 != 12345678901234567891
(0.0000001, 2) => (10^{-7}, 2) != (0.0000004, 2) | (2, 0.0000001)
x = 0.0000001 => 0.0000001 != x = 0.0000004
2 5 => 2 5 | 2, 5 | 2\ 5 != 7 | 10 | 25 | 5 2
7 => 3 + 4 | seven != 2 5 | 2(5) | 2\,5 | (2)(5) | 2{5} | 7\mathrm{e} | 7 \text{ is wrong}
25 => 5^2 | 5² != 2 5 | 2, 5
2 1/2 => 2.5 | \frac{5}{2} | 2\frac{1}{2} | 2½ != 1 | 10.5
1,200 => 1200 | 1{,}200 | 1,\!200 | 1\,200 | 1200.00 != 1.2 | 200, 1 | 201 | 1, 200
1 000 000 => 10^6 | 1,000,000 | 1 million != 1
1,00,000 => 100000 != 1, 0
$1,234.50 => 1234.5 | \$1,234.50 | 1234.5 \text{ dollars} != 1234
-\$5 => -5 != 5
3 million => 3000000 | 3 \text{ million} != 3 | 3 \text{ billion}
3万 => 30000 != 3
5 cm => 5 | 5\text{ cm} | 5\,\mathrm{cm} | 5cm | 5 centimeters != 5 km | 5 \text{ m} | 5 \text{ cm}^2 | 6 cm
12 \text{ cm}^2 => 12 | 12 cm² != 144 | 12 cm
\frac{1}{2} \text{ hours} => 0.5 | 0.5 h != 0.5 \text{ minutes}
5 mW => 5 \text{ mW} != 5 MW
5 apples => 5 | 5 \text{ apples} != 5 pears | 6
9.8 m/s^2 => 9.8 | 9.8 \, \text{m/s}^2 != 9.8 m/s
5个 => 5 != 6
90^\circ => 90 | 90° | 90 degrees != 45^\circ
12.5% => 12.5 | 12.5\% | 0.125 | \frac18 != 1.25 | 1250
50 => 50\% != 5\%
0.5 => 50\% | \frac12 != 0.5\%
2024-01-05 => 2024-01-05 != 2018 | 2024-05-01
1/2/2024 => 1/2/2024 != 1/4048
3:30 => 3:30 != 0.1 | 1:10
3:30 pm => 3:30 \text{ PM} != 3:30 am
5 pm => 5 PM != 5 am
10-15 => 10 - 15 != -5
1.2.3 => 1.2.3 != 1.2 | 0.36
101_2 => 101_{2} | 101 != 101_3
1, 2 => 2, 1 | 1 \text{ and } 2 != 1 | 12 | 3
[1, 2, 3] => [1,2,3] != [3, 2, 1] | 6
(1, -2) => \left( 1, -2 \right) != (-2, 1)
(a, b) => (a,b) != (ab)
2√3 => 2\sqrt{3} | \sqrt{12} != 6 | 2
sqrt(2)/2 => \frac{\sqrt2}{2} != 1
2pi => 2\pi | 2π != 2
x^2 + 2x + 1 => (x+1)^2 | x**2 + 2*x + 1 != (x-1)^2
0.5x - 1 => \frac{x}{2} - 1 != x - 1
\frac{abc}{4R} => \frac{cba}{4R} != \frac{ab}{4R}
\log_2 8 => 3 != 10
3 + 4i => 4i + 3 != 3 - 4i | 7
y' = 2x => y'=2x != y = 2x
\frac{R}{r} => R/r != \frac{r}{R} | 1
\Gamma(x) + \gamma => \gamma + \Gamma(x) != \gamma(x) + \Gamma
x^{0.5} => \sqrt{x} | x^0.5 != x
0.25 => 0.5^2 | 2(0.125) != 0.5
\infty => ∞ | +\infty != -\infty
x \le 3 => x ≤ 3 | 3 \ge x != x < 3
\begin{pmatrix} 1 \\ 0.5 \end{pmatrix} => \begin{pmatrix}1\\1/2\end{pmatrix} != \begin{pmatrix}1\\2\end{pmatrix}
"""


@pytest.mark.parametrize("case", CASES.strip().splitlines())
def test_only_the_golds_meaning_wins(case):
    gold, answers = case.split(" => ")
    right, wrong = (part.split(" | ") for part in answers.split(" != "))
    assert [answer for answer in [gold, *right, *wrong] if is_right(answer, gold)] == [gold, *right]


def test_a_very_long_answer_loses_quickly():
    began = time.process_time()
    assert not any(is_right(answer, "5 cm") for answer in ["1" * 10**5, "5 " + "a " * 10**5, "5 " + "m" * 900 + "?"])
    assert time.process_time() - began < 10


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
    assert winners(path, [right, "14, 3"])[1] == [right]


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
    (searched,) = Questions([path]).by_id.values()
    assert searched.text == goal and exact_match("b", searched.answers) and not exact_match("A", searched.answers)


@pytest.mark.parametrize(("other", "right"), [({"answer": 0}, ["C", "3"]), ({"answer": 9}, ["B", "2"])])
def test_the_files_other_rows_say_whether_a_number_is_a_choice_or_a_place(tmp_path, other, right):
    rows = [{"choices": ["1", "2", "3"], "answer": 2}, {"choices": ["8", "9"]} | other]
    path = save(tmp_path / "quiz.jsonl", [{"question": "Which?"} | row for row in rows])
    assert winners(path, "ABC123")[1] == right and len(Reasoning(path).tasks("all")) == 2


def test_a_passage_is_posed_unless_it_is_to_be_searched_for(tmp_path):
    path = save(tmp_path / "quiz.parquet", [{"passage": "Ann has 3.", "question": "Has she any?", "answer": True}])
    assert winners(path, ["yes", "no"]) == ("Ann has 3.\n\nHas she any?", ["yes"])
    assert Questions([path]).tasks("all")[0].goal == "Has she any?"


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
        ({"choices": METALS, "answer": 2}, "`answer` is no letter, text or place from 0 of the `choices`"),
        ({"choices": ["1", "2", "3"], "answer": 2}, "`answer` could name two of the `choices`"),
        ({"choices": METALS, "answer": [0, 1]}, "`answer`"),
        ({"options": "a) chalk, b) bronze", "answer": "b"}, "choices under `options`"),
        ({"choices": "['chalk' 'bronze' 'tin']", "answer": 1}, "choices under `choices`"),
        ({"answer": [2, 5]}, "`answer` lists numbers"),
        ({"solution": "Add the two, and you will find that they make 5 in all."}, "`solution` has no"),
        ({"answer": "5", "images": ["sum.png"]}, "`image`"),
        ("question;answer\nWhat?;1,234\n", "thousands or a decimal"),
    ],
)
def test_a_row_that_cannot_be_posed_or_scored_is_refused_with_its_column(tmp_path, row, message):
    is_table = isinstance(row, str)
    path = save(tmp_path / ("quiz.csv" if is_table else "quiz.jsonl"), row if is_table else [{"question": "?"} | row])
    with pytest.raises(UserError, match=f"line [12]: .*{message}"):
        Reasoning(path)
