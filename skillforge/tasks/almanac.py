"""The almanac: a small generated corpus of facts about invented people, with one- and two-hop questions.

Self-play reads the passages, and poses questions whose answers are one half of the people. The test's answers are the
other half. Another edition, with other people and other relations, gives a small model its warm-up.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skillforge import files
from skillforge.episodes import Benchmark, Episode
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.rollout import Job, Live, Reply, derive_seed, play
from skillforge.skills import Library
from skillforge.tasks import posing
from skillforge.tasks.search import Corpus
from skillforge.tokens import Tokens

RELATIONS = {
    "warm-up": ("painted", "married", "hired", "rescued", "taught", "visited", "robbed", "paid", "followed", "blamed"),
    "main": ("coached", "defeated", "interviewed", "replaced"),
}
OPENINGS = "Bal Cor Dun Fen Gar Hal Jor Kel Lam Mor Nor Pel Ros Sal Tor Ven Wil Yar"  # of names
ENDINGS = "ton by den ford ley man ric son ta vin wick ard berg field"
PEOPLE = 120
MAX_MISSES = 200  # in a row


@dataclass(frozen=True)
class Fact:
    subject: str
    relation: str
    object: str

    def __str__(self) -> str:
        return f"{self.subject} {self.relation} {self.object}."


def draw_facts(edition: str) -> list[Fact]:
    """Everyone is the subject of two facts, of different relations, and the object of two."""
    names = [opening + ending for opening in OPENINGS.split() for ending in ENDINGS.split()]
    random.Random("almanac").shuffle(names)
    people, rng = names[list(RELATIONS).index(edition) * PEOPLE :][:PEOPLE], random.Random(edition)
    return [
        Fact(person, relation, people[(place + distance) % PEOPLE])
        for place, person in enumerate(people)
        for relation, distance in zip(rng.sample(RELATIONS[edition], 2), rng.sample((7, 31), 2), strict=True)
    ]


def chains(facts: list[Fact]) -> list[list[Fact]]:
    """Each fact alone, and each with one that goes on from it."""
    return [[fact] for fact in facts] + [[a, b] for a in facts for b in facts if b.subject == a.object]


def question(chain: Sequence[Fact]) -> posing.Question:
    first = f"{chain[0].subject} {chain[0].relation}"
    text = f"What is the name of the person that {first}?"
    if len(chain) == 2:
        text = f"{first} someone. What is the name of the person that this someone {chain[1].relation}?"
    return posing.Question(text, chain[-1].object)


def write(edition: str, folder: Path) -> None:
    """corpus.jsonl, targets.txt and 100 test questions of each length. Writing an edition again changes nothing."""
    facts, rng = draw_facts(edition), random.Random(edition)
    people = list(dict.fromkeys(fact.subject for fact in facts))
    texts = {name: " ".join(str(fact) for fact in facts if fact.subject == name) for name in people}
    passages, targets = [{"id": x, "title": x, "text": text} for x, text in texts.items()], people[: PEOPLE // 2]
    content = {"corpus.jsonl": files.as_lines(passages), "targets.txt": "".join(f"{name}\n" for name in targets)}
    for hops in (1, 2):
        held_out = [question(x) for x in chains(facts) if len(x) == hops and x[-1].object not in targets]
        rows = [{"question": x.text, "answer": x.answer} for x in rng.sample(held_out, 100)]
        content[f"{hops}-hop_test.jsonl"] = files.as_lines(rows)
    for path in folder.glob("[!.]*"):
        if path.name not in content or files.read_text(path) != content[path.name]:
            raise UserError(f"--out {folder} holds other files: name a new folder")
    for name in (name for name in content if not (folder / name).exists()):
        files.write_text(folder / name, content[name])


@dataclass
class Script:
    """A player whose replies are fixed in advance, for each task's id."""

    plans: dict[str, list[str]]
    tokens: Tokens

    def reply(self, batch: Sequence[Live], max_tokens: int) -> list[Reply]:
        texts = [self.plans[live.job.task.id][len(live.episode.turns)] for live in batch]
        return [Reply(text, [*self.tokens.encode(text), self.tokens.end]) for text in texts]


def demonstrations(corpus: Benchmark, library: Library, tokens: Tokens, flags: Common, count: int) -> list[Episode]:
    """For train_sft.py: right play of the three games, on the warm-up edition. Half the solvers see skills."""
    facts, rng = draw_facts("warm-up"), random.Random(derive_seed(flags.seed, "almanac"))
    if not (isinstance(corpus, Corpus) and corpus.retriever.search([facts[0].subject], 1)[0]):
        raise UserError(
            "--role selfplay needs the almanac as --data: write it with `envs.py almanac --edition warm-up`"
        )
    by_length = {hops: [chain for chain in chains(facts) if len(chain) == hops] for hops in (1, 2)}
    episodes: list[Episode] = []

    def show(game: Corpus, job: Job, searches: list[str], last: str) -> Episode:
        script = Script({job.task.id: [*(f"<search>{query}</search>" for query in searches), last]}, tokens)
        return replace(play(game, [job], script, replace(flags, max_turns=3))[0], success=True)

    misses = 0
    while len(episodes) < count:
        if misses == MAX_MISSES:
            raise UserError("the warm-up's searches never bring up their facts: raise passages or --max-prompt-tokens")
        chain = rng.choice(by_length[1 + len(episodes) // 3 % 2])  # in turn, or misses would favour one hop
        asked = question(chain)
        job = Job(posing.Posing.task(asked.answer, len(chain)), [], 0)
        posed = show(posing.Posing(corpus), job, [x.object for x in chain[::-1]], f"<question>{asked.text}</question>")
        if not all(str(fact) in turn.result for fact, turn in zip(chain[::-1], posed.turns, strict=False)):
            misses += 1
            continue  # a challenger can only go on from what its last search brought up
        misses = 0
        pool = [passage for episode in episodes[-30:] for passage in posing.evidence(episode)]
        checking = posing.Checking(corpus, [asked], [posing.with_distractors(posing.evidence(posed), pool, 4, rng)])
        answer, skills = f"<answer>{asked.answer}</answer>", library.nearest(asked.text, rng.choice((0, flags.top_k)))
        solved = show(posing.Solving(corpus, [asked]), Job(asked.task(), skills, 0), [x.subject for x in chain], answer)
        episodes += [posed, show(checking, Job(checking.tasks()[0], [], 0), [], answer), solved]
    return episodes[:count]
