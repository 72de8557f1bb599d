"""Having a teacher say why each retired skill failed. SkillFurnace marks such labels as model-labelled."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from skillforge.episodes import Episode, Reply
from skillforge.skills import Skill, describe
from skillforge.stats import derive_seed, scored
from skillforge.teacher import MAX_CHARACTERS, MIN_WORDS, Request, Teacher, answer_in, describe_episode
from skillforge.text import COLONS, STOPS, words

Record = dict[str, Any]

CATEGORIES = {  # the names are the paper's, and the glosses ours
    "overly rigid ordering": "it fixes an order of steps that does not always hold",
    "overly specific": "it fits only a few tasks",
    "premature specialization": "it commits to one choice before looking",
    "hallucinated action": "it names an action that does not exist",
    "redundant with policy": "the agent does this anyway",
    "contradicts environment": "it says something that is false here",
    "scope mismatch": "it is shown for the wrong tasks",
    "vague or tautological": "it does not say what to do",
}
MENU = "\n".join(f"{number}. {name}: {gloss}" for number, (name, gloss) in enumerate(CATEGORIES.items(), 1))
FLAW_OPENING = "The rule is wrong because"
FAILURES_SHOWN = 3


def read_category(answer: Reply) -> str:
    """By name, or by a number that no other number or name contradicts."""
    names = list(CATEGORIES)
    chosen = {name for name in names if " ".join(words(name)) in " ".join(words(answer.text))}
    first_numbers = re.match(r"\D{0,40}?(\d+(?:\s*(?:,|or|and|to)\s*\d+|\.\d+)*)", answer.text)
    if first_numbers:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        chosen.add(by_number.get(first_numbers[1], ""))
    if len(chosen) != 1 or "" in chosen:
        raise ValueError("it does not choose one category")
    return chosen.pop()


def read_flaw(answer: Reply) -> str:
    """The first sentence, if it is whole and says something."""
    sentence, *rest = re.split(rf"(?<=[.!?])\s|(?<=[{STOPS}])|\n", answer.text, maxsplit=1)
    if not (answer.finished or rest or sentence.endswith((".", "!", "?"))):
        raise ValueError("it was cut off")
    only_announces = sentence.rstrip("* ").endswith(COLONS)
    if len(words(sentence.removeprefix(FLAW_OPENING))) < MIN_WORDS or only_announces:
        raise ValueError("it names no flaw")
    if len(sentence) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    return sentence.strip()


# One question at a time, with the answer begun: a small model manages no more.
QUESTIONS: dict[str, tuple[str, str, Callable[[Reply], str]]] = {
    "failure_category": (
        f"Which kind of flaw does the rule have?\n{MENU}\nAnswer with one number from 1 to 8.",
        "The best fit is number",
        read_category,
    ),
    "flaw": ("What is wrong with the rule? Answer in one short sentence.", FLAW_OPENING, read_flaw),
}


def case_against(skill: Skill, environment: str, episodes: Sequence[Episode]) -> str:
    lost = [episode for episode in scored(episodes) if skill.id in episode.skill_ids and not episode.success]
    failures = list(dict.fromkeys(map(describe_episode, lost)))[-FAILURES_SHOWN:]
    wins = round(skill.successes, 1)
    record = f"It won {wins} of the {skill.uses} episodes that showed the rule, which was then retired."
    opening = f"An agent plays {environment}. It was given this rule:\n{describe(skill)}\n{record}"
    if not failures:
        return opening
    return "\n\n".join([opening, "Some episodes that it lost:", *failures])


def read_label(read: Callable[[Reply], str], reply: Reply) -> Record:
    answer = Reply(answer_in(reply), finished=reply.finished)
    openings = tuple(opening for _, opening, _ in QUESTIONS.values())
    if not (reply.finished or "</think>" in reply.text or answer.text.startswith(openings)):
        raise ValueError("it was cut off before its answer")  # a server's chat template may have opened <think>
    return {"outcome": "usable", "label": read(answer)}


def label(retirements: list[Record], cases: list[str], teacher: Teacher) -> list[Record]:
    """Fill in the labels that the teacher gives a usable reply for. Returns what it was asked and what came of it."""
    exchanges = []
    for key, (question, opening, read) in QUESTIONS.items():
        requests = []
        for event, case in zip(retirements, cases, strict=True):
            seed = derive_seed(teacher.seed, key, event["skill_id"])
            about = {"skill_id": event["skill_id"], "asked_for": key}
            requests.append(Request(f"{case}\n\n{question}", seed, partial(read_label, read), about, opening))
        for event, exchange in zip(retirements, teacher.consult(requests), strict=True):
            exchanges.append(exchange)
            if exchange["outcome"] == "usable":
                event[key] = exchange["label"]
                event["label_source"] = "model-labelled"
    return exchanges
