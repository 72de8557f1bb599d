"""The reasoning benchmark. All rows here are invented."""

import csv
import os
from pathlib import Path

import pytest

from skillforge.episodes import UserError
from skillforge.skills import Library
from skillforge.tasks.reasoning import Reasoning


@pytest.fixture
def benchmark(tmp_path):
    (tmp_path / "aime24_train.jsonl").write_text('{"problem": "Square 5.", "answer": "025"}')
    (tmp_path / "aime25.jsonl").write_text('{"question": "Double 35.", "answer": 70.0}')
    lines = [f'{{"question": "Halve {n}.", "final_answer": "\\\\frac{{{n}}}{{2}}", "topic": "x"}}' for n in range(9)]
    (tmp_path / "deepmath.jsonl").write_text("\n".join(lines))
    return Reasoning(tmp_path)


def wins(benchmark, task, reply):
    step = benchmark.start(task).step(reply)
    assert step.done and step.score == step.success
    return step.success


def test_aime_is_for_testing_and_deepmath_for_training(benchmark):
    assert {task.type for split in ("train", "valid") for task in benchmark.tasks(split)} == {"deepmath"}
    square, double = benchmark.tasks("test")
    assert wins(benchmark, square, r"It is \boxed{25}.") and wins(benchmark, double, r"\boxed{70}")
    assert not wins(benchmark, square, r"\boxed{25}, or rather \boxed{26}") and not wins(benchmark, square, "25")


@pytest.mark.parametrize(
    ("reply", "finished", "action"),
    [
        (r"<think>\boxed{1}</think> So \boxed{\frac{1}{2}}.", True, r"\boxed{\frac{1}{2}}"),
        (r"\boxed{\left\{ 1 \right.}", True, r"\boxed{\left\{ 1 \right.}"),
        (r"<think>\boxed{1}</think> No idea.", True, None),
        (r"<think>\boxed{1}", True, None),
        (r"Perhaps \boxed{1}, but", False, None),
        (r"Done.</think> \boxed{1}, since", False, r"\boxed{1}"),
        (r"\boxed{\frac{1}{2}", True, None),
        (r"I put it inside \boxed{}.", True, None),
    ],
)
def test_only_a_final_closed_box_is_an_answer(benchmark, reply, finished, action):
    assert benchmark.read_action(reply, finished) == action


def test_gpqa_choices_are_shuffled_by_row_and_checked_by_letter(tmp_path):
    def load(numbers):
        with (tmp_path / "gpqa_diamond.csv").open("w", newline="") as file:
            header = ["Pre-Revision Question", "Question", "Correct Answer"]
            csv.writer(file).writerow(header + [f"Incorrect Answer {n}" for n in (1, 2, 3)])
            csv.writer(file).writerows(
                ["old", f"Which gas,\nin flask {n}?", "neon\n", "tin", "salt", "ice"] for n in numbers
            )
        return Reasoning(tmp_path)

    benchmark = load(range(30))
    letters = set()
    assert benchmark.tasks("test") == load(reversed(range(30))).tasks("all")
    for task in benchmark.tasks("test"):
        (letter,) = [x for x in "ABCD" if wins(benchmark, task, rf"\boxed{{\text{{({x})}}}}")]
        assert f"{letter}) neon" in task.goal.splitlines()
        letters.add(letter)
    assert letters == set("ABCD")


def test_missing_data_says_how_to_get_it(tmp_path):
    with pytest.raises(UserError, match="hf download"):
        Reasoning()
    with pytest.raises(UserError, match="no questions in"):
        Reasoning(tmp_path)


def test_seed_skills_are_retrieved(benchmark):
    assert len(Library.load(benchmark.seed_skills).retrieve(benchmark.tasks("train")[0], k=6)) == 6


def test_real_samples():
    if not os.environ.get("SKILLFORGE_TEST_DATA"):
        pytest.skip("needs the AIME and DeepMath samples: set SKILLFORGE_TEST_DATA")
    benchmark = Reasoning(Path(os.environ["SKILLFORGE_TEST_DATA"]) / "reasoning")
    assert [task.type for task in benchmark.tasks("test")] == ["aime24"] * 3 + ["aime25"] * 3
    assert len(benchmark.tasks("all")) == 20
    for task in benchmark.tasks("all"):
        gold = benchmark.questions.by_id[task.id].answers[0].replace("dfrac", "frac")
        assert wins(benchmark, task, rf"\boxed{{{gold}}}") and not wins(benchmark, task, r"\boxed{1}")
