"""When a reply equals a gold answer, by the rule of each benchmark."""

import random
from decimal import Decimal

import pytest

from skillforge.tasks.equality import exact_match, f1, same_answer, same_math

RULES = {
    "answers": lambda reply, gold: same_answer(reply, [gold]),
    "search": lambda reply, gold: exact_match(reply, [gold]),
    "reasoning": same_math,
}
MINUS = "\u2212"


@pytest.mark.parametrize("rule", RULES)
def test_a_gold_accepts_itself(rule):
    rng = random.Random(0)
    pieces = [*"0157.,-+=<$%#*_'\"()[]{}/:\\ xBé北½²", MINUS, "the ", "Answer: ", "cm", r"\frac{1}{2}", r"\text{a}"]
    for _ in range(1000):
        gold = "".join(rng.choices(pieces, k=rng.randint(1, 7))).strip() or "0"
        assert RULES[rule](gold, gold), gold


@pytest.mark.parametrize("rule", RULES)
def test_a_different_number_never_wins(rule):
    """The near misses have the gold's digits, so that they would win if a rule dropped too much."""
    rng = random.Random(0)
    for _ in range(12):
        number = rng.choice([rng.randint(1, 9), rng.randint(11, 99), rng.randint(101, 999)])
        other = number + rng.randint(1, 9)
        marked = [f"{mark}{number}" for mark in (".", "0.", "-", MINUS, "<", "> ", "≤", "1.", "1/", f"{other} = ")]
        near = [*marked, f"{number}0", f"{number}.5", f"{number}²", f"{number}½", f"{number} or {other}", str(other)]
        if number > 10:
            near += [f"{str(number)[:-1]}{mark}{number % 10}" for mark in ".,-:/ "]
        for wrong in near:
            reply = rng.choice(["{}", "{}.", "Answer: {}", "The answer is {}"] if rule == "answers" else ["{}", "{}."])
            assert not RULES[rule](reply.format(wrong), str(number)), (wrong, number)
        for gold in marked[:5]:
            assert not RULES[rule](str(number), gold), gold


@pytest.mark.parametrize("rule", ["answers", "reasoning"])
def test_a_number_wins_however_it_is_written(rule):
    rng = random.Random(0)
    for _ in range(100):
        value = Decimal(rng.randint(-(10**7), 10**7)).scaleb(-rng.randint(0, 3))
        for reply in (f"{value:,}", f"{value:.4f}", f"{value:+}", f"{value}.".replace("-", MINUS)):
            assert RULES[rule](reply, str(value)), (reply, value)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    "reply", ["0" * 20000 + "x", "1" * 10**5, "5 " + "a " * 10**5, "5 " + "m" * 900 + "?"], ids=len
)
def test_a_very_long_reply_loses(rule, reply):
    assert not RULES[rule](reply, "5 cm") and not RULES[rule](reply, "0")


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("Lost card", ["Lost_Card.", '"LOST CARD"', "The answer is: lost card"], ["not lost card", "card", ""]),
        ("Lost card", ["**Answer:** lost card", "**Label**: `lost card`"], ["lost card or billing"]),
        ("5", ["Answer: 5.", "**Answer: 5**", "5.0"], ["Answer: .5", "Answer: <5", f"Answer: {MINUS}5", "(5)", "$5"]),
        ("-5", [f"Answer: {MINUS}5"], ["Answer: 5"]),
        ("$5", ["Answer: $5", "$5.00"], ["€5", "$50"]),
        ("#5", ["Answer: #5"], ["5"]),
        ("0.7", ["0.70", ".7"], ["0.07", "7", "0.7%"]),
        ("2.5", ["2.50"], ["25"]),
        ("(B)", ["B", "b)", "Answer: (B)."], ["(A)", "(B) or (C)"]),
        ("B", ["(B)", '**"(B)"**.'], ["B+", "B*"]),
        ("01", ["Label: 01"], ["001", "1"]),
        ("C++", ["c++"], ["C"]),
        ("5'", ["Answer: 5'"], ['5"']),
        ("***", ["Answer: ***"], ["*", "*****"]),
    ],
)
def test_labels_and_short_answers(gold, right, wrong):
    assert [reply for reply in right + wrong if same_answer(reply, [gold])] == right


@pytest.mark.parametrize(
    ("answer", "gold", "match", "overlap"),
    [
        ("The  U.S.A.", ["France", "usa"], True, 1.0),
        ("O\u2019Hara", ["O'Hara"], True, 1.0),
        ("Mira", ["Mira Voss"], False, 2 / 3),
        ("Mira Mira Voss", ["Voss", "Mira Voss"], False, 0.8),
        ("theatre", ["atre"], False, 0.0),
        ("1200 km", ["1,200 km"], True, 1.0),
        ("25 million", ["2.5 million"], False, 0.5),
        ("B52", ["B-52"], True, 1.0),
        ("Tolz", ["Tölz"], False, 0.0),
    ],
)
def test_exact_match_and_f1(answer, gold, match, overlap):
    assert exact_match(answer, gold) is match and f1(answer, gold) == pytest.approx(overlap)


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
18 => 9 + 9 = 18 | x = y = 18 | m + n = 18 | f(3) = 18 | a_{10} = 18 != 17 = 18 | 2+2=18 | x = 17 = 18 | 18 = 17
18 => \sum_{i=1}^{3} 3i | 18.0 != 17 \equiv 18 | 17 == 18 | \text{17 = 18} | 18 \text{ lakh}
18 => x = 18 != 2x = 18 | -x = 18 | 18 \text{ halves}
x = 18 => 18 | x = 9 + 9 = 18 != x = 17 = 18 | 17 = 18
1, 2 => x = 1, x = 2 | x = 1 \text{ or } x = 2 != 3 = 1, 2 | x = 1, x = 3 = 2
(1, 2) => (x, y) = (1, 2) != (1, 3) = (1, 2)
14 (plums) => 14 | 14 plums | 14 \text{ (plums)} != 15 | 14 pears | 15 (plums)
2.5 (square feet) => 2.5 | \frac{5}{2} != 25
1/2 (cup) => 0.5 != 2
12 (T-shirts) => 12 != 13
7 (Skittles) => 7 != 8
6 (months) => 6 | 6 months != 7
5 ($) => 5 != 6
3 (million) => 3000000 != 3
2(x) => 2x != 2
x \le 3 => x ≤ 3 | 3 \ge x != x < 3
\begin{pmatrix} 1 \\ 0.5 \end{pmatrix} => \begin{pmatrix}1\\1/2\end{pmatrix} != \begin{pmatrix}1\\2\end{pmatrix}
"""


@pytest.mark.parametrize("case", CASES.strip().splitlines())
def test_only_the_golds_meaning_wins(case):
    gold, answers = case.split(" => ")
    right, wrong = (part.split(" | ") for part in answers.split(" != "))
    assert [answer for answer in [gold, *right, *wrong] if same_math(answer, gold)] == [gold, *right]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        (r"\dfrac{\pi}{8}", r"\pi/8", r"\pi/4"),
        (r"$\frac{1}{2}$", "0.5", "0.6"),
        ("Yes", r"\text{yes}", "sey"),
        ("C", r"\text{C}", "D"),
        ("3", "x = 3", "2, 3"),
        ("[0, 1)", "[0,1)", "[0,1]"),
        (r"\mathbb{Z}_5", r"\mathbb{Z} _5", r"\mathbb{Z}_7"),
    ],
)
def test_answers_are_compared_by_meaning(gold, right, wrong):
    assert same_math(right, gold) and not same_math(wrong, gold)
