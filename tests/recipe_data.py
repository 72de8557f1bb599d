"""Made-up data for each benchmark, so easy that a tiny model learns to win it in a few seconds."""

import json
import sqlite3
from contextlib import closing

from alfworld_games import SPLITS, write_game

# The reasoning benchmark has no expert to learn from, so this one lends it one.
SOLVED_REASONING = """
from skillforge.tasks import reasoning

class Solved(reasoning.Reasoning):
    def expert(self, task, skills, rng):
        return lambda step: "\\\\boxed{7}"
"""


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_questions(path, question, answer):
    splits = ["train"] * 4 + ["valid"] * 2 + ["test"] * 4
    rows = []
    for number, split in enumerate(splits):
        rows.append({"question": question.format(number), "answer": answer, "split": split})
    write_lines(path, rows)


def write_alfworld(folder):
    for split in SPLITS:
        for trial in range(4):
            place = folder / "json_2.1.1" / split / "pick_and_place_simple-Tiny" / f"trial_{trial}"
            write_game(place, "pick_and_place_simple", moved={"book 1": "countertop 1"})


def write_webshop(folder):
    """One product, and enough wishes for it to leave some for training after 500 for validation and 500 for tests."""
    lamp = {"asin": "LAMP", "name": "Lamp", "pricing": "$5.00", "category": "garden", "query": "lamp"}
    lamp |= {"product_category": "lamp", "full_description": "", "small_description": "", "customization_options": ""}
    items = [lamp | {"asin": f"L{number}"} for number in range(1010)]
    wish = {"attributes": ["lamp"], "instruction": "Find me lamps", "instruction_attributes": ["lamp"]}
    contents = {
        "items_shuffle_1000.json": items,
        "items_ins_v2_1000.json": {item["asin"]: wish for item in items},
        "title_nouns.json": {item["asin"]: ["lamp"] for item in items},
    }
    for name, content in contents.items():
        (folder / name).write_text(json.dumps(content))


def write_search(folder):
    passages = [{"id": number, "contents": f'"Mill {number}"\nIt grinds barley.'} for number in range(10)]
    write_lines(folder / "corpus.jsonl", passages)
    write_questions(folder / "quiz.jsonl", "Mill {}?", "barley")


def write_reasoning(folder):
    write_questions(folder / "sums.jsonl", "What is 7 + {0} - {0}?", "7")


def write_sql(folder):
    with closing(sqlite3.connect(folder / "mills.sqlite")) as database:
        database.executescript("CREATE TABLE mill (crop); INSERT INTO mill VALUES ('barley')")
    for split in ("train", "valid", "test"):
        write_lines(
            folder / f"{split}.jsonl", [{"question": f"Mill {n}?", "sql": "SELECT crop FROM mill"} for n in range(4)]
        )


WRITERS = {"alfworld": write_alfworld, "webshop": write_webshop, "search": write_search, "reasoning": write_reasoning}
WRITERS["sql"] = write_sql
