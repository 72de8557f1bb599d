"""--env answers, and the library with examples that `seed` writes for it."""

import csv
import json
import os
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from helpers import evaluated, rows_of

import envs
from skillforge import Library, UserError, as_prompt
from skillforge.frozen.seed import Seed, main

WORDS = {"Billing": "invoice", "Lost card": "wallet", "Travel": "airport"}
ROWS = [{"question": f"About my {word}, case {n}", "answer": label} for label, word in WORDS.items() for n in range(20)]


def write(path, rows, encoding="utf-8"):
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        with path.open("w", newline="", encoding=encoding) as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    return path


def splits(data, **options):
    benchmark = envs.load("answers", data, **options)
    return [{task.goal for task in benchmark.tasks(split)} for split in ("train", "valid", "test")]


def test_one_file_is_split_the_same_way_in_any_format_and_order(tmp_path):
    clean = splits(write(tmp_path / "a.csv", ROWS))
    assert all(clean) and sum(map(len, clean)) == len(set.union(*clean)) == 60
    assert splits(write(tmp_path / "b.jsonl", ROWS[::-1])) == clean
    assert splits(write(tmp_path / "c.parquet", ROWS)) == clean
    assert splits(write(tmp_path / "test.csv", ROWS, "utf-8-sig")) == clean


def test_a_folders_files_are_its_splits(tmp_path):
    parts = {"train.csv": ROWS[:40], "valid.jsonl": ROWS[40:50], "test.parquet": ROWS[50:]}
    for name, rows in parts.items():
        write(tmp_path / name, rows)
    assert splits(tmp_path) == [{row["question"] for row in rows} for rows in parts.values()]


def test_columns_are_named_by_options(tmp_path):
    data = write(tmp_path / "a.csv", [{"Customer says": row["question"], "Team": row["answer"]} for row in ROWS])
    assert splits(data, question="Customer says", answer="Team") == splits(write(tmp_path / "b.csv", ROWS))
    with pytest.raises(UserError, match="--env-options question="):
        splits(data)
    with pytest.raises(UserError, match="no column 'Group'"):
        splits(data, question="Customer says", answer="Group")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_only_the_named_columns_count(tmp_path, suffix):
    others = {"context": "It is billing.", "image": "a.png", "options": "none", "A": "x", "B": "y", "answer": "z"}
    rows = [{"text": row["question"], "team": row["answer"]} | others for row in ROWS]
    data = write(tmp_path / f"a.{suffix}", rows)
    assert splits(data, question="text", answer="team") == splits(write(tmp_path / "b.csv", ROWS))
    with_context = splits(data, question="text", answer="team", context="context")
    assert all(goal.startswith("It is billing.\n\nAbout my") for goal in set.union(*with_context))


@pytest.mark.parametrize("column", ["context", "passage", "body", "article"])
def test_no_other_column_poses_itself(tmp_path, column):
    data = write(tmp_path / "a.csv", [row | {column: f"It is {row['answer']}."} for row in ROWS])
    assert splits(data) == splits(write(tmp_path / "b.csv", ROWS))


@pytest.mark.parametrize(
    "labels", [["001", "01", "1"], ["1.1", "1.10"], ["#### #### #### 1234", "1234"], ["5", r"So \boxed{5}"]]
)
def test_labels_that_look_alike_stay_whole_and_apart(tmp_path, labels):
    rows = [{"question": f"Case {n} of {label}", "answer": label} for label in labels for n in range(5)]
    benchmark = envs.load("answers", write(tmp_path / "a.csv", rows))
    assert benchmark.labels == labels
    for task in benchmark.tasks("train"):
        winners = [label for label in labels if benchmark.start(task).step(label).success]
        assert winners == [task.goal.partition(" of ")[2]] == [benchmark.right_answer(task)]


def test_a_gold_with_a_decimal_comma_accepts_itself(tmp_path):
    (tmp_path / "a.csv").write_text("question;answer\nWhat is pi?;3,14\n")
    benchmark = envs.load("answers", tmp_path / "a.csv")
    env = benchmark.start(benchmark.tasks("train")[0])
    assert [env.step(reply).success for reply in ("3,14", "3.14", "314")] == [True, True, False]


def test_few_labels_are_shown_and_free_answers_are_not(tmp_path):
    assert "Billing, Lost card, Travel" in envs.load("answers", write(tmp_path / "a.csv", ROWS)).instructions
    free = [{"question": f"Name city {n}", "answer": f"City{n}"} for n in range(60)]
    assert "City" not in envs.load("answers", write(tmp_path / "b.csv", free)).instructions


def test_only_a_training_task_tells_its_answer(tmp_path):
    benchmark = envs.load("answers", write(tmp_path / "a.csv", ROWS))
    for split in ("train", "valid", "test"):
        task = benchmark.tasks(split)[0]
        step = benchmark.start(task).step("no idea")
        assert ("The right answer is" in step.feedback) == bool(benchmark.right_answer(task)) == (split == "train")
        assert not any(label in step.observation for label in WORDS)


def test_seed_gives_each_label_a_skill_with_training_examples(api, tmp_path):
    def agent(messages):
        text = messages[0]["content"]
        if text.startswith("An agent plays"):
            return (
                ""
                if "airport" in text
                else f"Rule: Pick it when the {'bill' if 'invoice' in text else 'card'} is named."
            )
        return text.partition(" -> ")[2].partition("\n")[0] or "billing"

    api.answer = agent
    data = write(tmp_path / "a.csv", ROWS)
    same = {"env": "answers", "data": data, "model": api.url}
    main(Seed(out=tmp_path / "seed", episodes=6, think=False, **same), envs.from_flags)
    library = Library.load(tmp_path / "seed")
    train, _, test = splits(data)
    assert sorted(skill.title for skill in library.skills) == list(WORDS)
    assert {example["task"] for skill in library.skills for example in skill.extra["examples"]} == train
    assert not any(f"{goal}\n" in row["request"] for goal in test for row in rows_of(tmp_path / "seed/teacher.jsonl"))
    assert all(f"{goal} ->" not in as_prompt(library.retrieve(goal, 1), goal) for goal in train)
    assert evaluated(tmp_path / "test", skills=tmp_path / "seed", top_k=1, **same)[0]["success"] == 1


@pytest.mark.skipif("SKILLFORGE_TEST_DATA" not in os.environ, reason="needs the real data")
def test_real_customers_questions_load():
    data = Path(os.environ["SKILLFORGE_TEST_DATA"], "intents")
    benchmark = envs.load("answers", data, question="text", answer="category")
    assert [len(benchmark.tasks(split)) for split in ("train", "valid", "test")] == [480, 120, 240]
    assert len(benchmark.labels) == 12
