"""What a step of self-play records of the challenger's questions."""

import random
from collections import Counter
from dataclasses import asdict

from skillforge.runs import Run
from skillforge.sesa.posing import FAULTS, Posed, Question


def _how_often(success: float) -> str:
    if success == 0:
        return "never"
    if success == 1:
        return "always"
    return "rarely" if success < 0.5 else "mostly"


def question_figures(posed: list[Posed], rates: dict[Question, float]) -> dict[str, float]:
    """What became of the questions, and how the solver's success rate is spread over the valid ones."""
    outcomes = Counter(entry.fault or "valid" for entry in posed)
    figures = {f"posed_{name}": outcomes[name] / len(posed) for name in ("valid", *FAULTS)}
    solved = [_how_often(rates[entry.question]) for entry in posed if not entry.fault and entry.question in rates]
    for name in ("never", "rarely", "mostly", "always"):
        figures[f"solved_{name}"] = solved.count(name) / max(len(solved), 1)
    return figures


def record_questions(run: Run, step: int, posed: list[Posed], rates: dict[Question, float]) -> None:
    """The valid ones in FlashRAG's format, and one group whole, to read: at random, so that all hops show."""
    valid = dict.fromkeys(entry.question for entry in posed if not entry.fault)
    rows = []
    for number, question in enumerate(valid):
        row = {"id": f"{step}-{number}", "question": question.text, "golden_answers": [question.answer]}
        rows.append(row | {"metadata": {"p": rates.get(question)}})
    run.log("questions.jsonl", step, *rows)

    shown = random.Random(step).choice(posed).episode.task
    for entry in posed:
        if entry.episode.task == shown:
            outcome = {"fault": entry.fault, "p": None if entry.fault else rates.get(entry.question)}
            run.log("posed.jsonl", step, asdict(entry.question) | outcome | {"episode": entry.episode.readable()})
