"""The almanac: a small generated corpus of facts about invented people, with one- and two-hop questions.

Self-play reads the passages, and poses questions whose answers are one half of the people. The test's answers are the
other half. Another edition, with other people and other relations, gives a small model its warm-up.

Scattered, each fact is a passage of its own. A name is then in four passages, and a search for it alone shows only two.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from skillforge import files
from skillforge.episodes import UserError
from skillforge.sesa import posing

RELATIONS = {
    "warm-up": ("painted", "married", "hired", "rescued", "taught", "visited", "robbed", "paid", "followed", "blamed"),
    "main": ("coached", "defeated", "interviewed", "replaced"),
}
# Of the scattered warm-up. With few verbs, a small model learns them by heart and cannot copy a new one into a query.
MORE_VERBS = """admired advised annoyed answered arrested avoided betrayed bribed carried challenged chased cheated
    comforted consulted crowned cured deceived defended dismissed elected employed envied escorted examined feared
    filmed forgave greeted guarded guided imitated insulted invited joined mentored mocked nominated nursed outran
    pardoned photographed praised promoted protected questioned recruited scolded sketched sponsored sued thanked
    tutored warned"""
OPENINGS = "Bal Cor Dun Fen Gar Hal Jor Kel Lam Mor Nor Pel Ros Sal Tor Ven Wil Yar"  # of names
ENDINGS = "ton by den ford ley man ric son ta vin wick ard berg field"
PEOPLE = 120


@dataclass(frozen=True)
class Fact:
    subject: str
    relation: str
    object: str

    def __str__(self) -> str:
        return f"{self.subject} {self.relation} {self.object}."


def draw_facts(edition: str, scattered: bool = False) -> list[Fact]:
    """Everyone is the subject of two facts, of different relations, and the object of two."""
    names = [opening + ending for opening in OPENINGS.split() for ending in ENDINGS.split()]
    random.Random("almanac").shuffle(names)
    first = list(RELATIONS).index(edition) * PEOPLE
    people = names[first : first + PEOPLE]
    rng = random.Random(edition)
    verbs = [*RELATIONS[edition], *(MORE_VERBS.split() if scattered and edition == "warm-up" else [])]
    facts = []
    for place, person in enumerate(people):
        relations = rng.sample(verbs, 2)
        distances = rng.sample((7, 31), 2)
        for relation, distance in zip(relations, distances, strict=True):
            facts.append(Fact(person, relation, people[(place + distance) % PEOPLE]))
    return facts


def chains(facts: list[Fact]) -> list[list[Fact]]:
    """Each fact alone, and each with one that goes on from it."""
    found = [[fact] for fact in facts]
    for first in facts:
        found += [[first, second] for second in facts if second.subject == first.object]
    return found


def question(chain: Sequence[Fact]) -> posing.Question:
    first = f"{chain[0].subject} {chain[0].relation}"
    text = f"What is the name of the person that {first}?"
    if len(chain) == 2:
        text = f"{first} someone. What is the name of the person that this someone {chain[1].relation}?"
    return posing.Question(text, chain[-1].object)


def _passages(facts: list[Fact], scattered: bool) -> list[dict[str, str]]:
    if scattered:
        shuffled = random.Random("scattered").sample(facts, len(facts))  # a search's ties go to the earlier passage
        return [{"id": str(number), "title": "", "text": str(fact)} for number, fact in enumerate(shuffled)]
    passages = []
    for name in dict.fromkeys(fact.subject for fact in facts):
        text = " ".join(str(fact) for fact in facts if fact.subject == name)
        passages.append({"id": name, "title": name, "text": text})
    return passages


def write(edition: str, folder: Path, scattered: bool = False) -> None:
    """corpus.jsonl, targets.txt and 100 test questions of each length. Writing an edition again changes nothing."""
    facts = draw_facts(edition, scattered)
    people = list(dict.fromkeys(fact.subject for fact in facts))
    passages = _passages(facts, scattered)
    targets = people[: PEOPLE // 2]
    content = {"corpus.jsonl": files.as_lines(passages), "targets.txt": "".join(f"{name}\n" for name in targets)}
    rng = random.Random(edition)
    for hops in (1, 2):
        held_out = [
            question(chain) for chain in chains(facts) if len(chain) == hops and chain[-1].object not in targets
        ]
        rows = [{"question": asked.text, "answer": asked.answer} for asked in rng.sample(held_out, 100)]
        content[f"{hops}-hop_test.jsonl"] = files.as_lines(rows)

    for path in folder.glob("[!.]*"):
        if path.name not in content or files.read_text(path) != content[path.name]:
            raise UserError(f"--out {folder} holds other files: name a new folder")
    for name, text in content.items():
        if not (folder / name).exists():
            files.write_text(folder / name, text)
