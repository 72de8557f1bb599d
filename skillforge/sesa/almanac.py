"""The almanac: a small generated corpus of facts about invented people, with one- and two-hop questions.

Self-play reads the passages, and poses questions whose answers are one half of the people. The test's answers are the
other half. Another edition, with other people and other relations, gives a small model its warm-up.

Scattered, each fact is a passage of its own. A name is then in four passages, and a search for it alone shows only two.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from skillforge import files
from skillforge.benchmark import Benchmark
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import Job, RunningEpisode, play
from skillforge.sesa import posing
from skillforge.skills import Library, Skill
from skillforge.stats import derive_seed
from skillforge.tasks.search.benchmark import Corpus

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


# --- Cards for the scattered warm-up. They are model-written, in the manner of a small teacher's ---

_ADD_THE_VERB = (
    "Put the name and the question's verb in the query.",
    "Search for the name together with what that person did.",
    "Search with the key words. Query: [name] {verb}",
    "The agent should add the action from the question to its search.",
    "The agent should include the relationship in the search query, and not only the name.",
    "The agent should search for the whole question.",
    "The agent should search for the name of the person that [name] {verb}.",
    'The agent should search for "[name] {verb}".',
    'The agent should use a query with the word "{verb}" in it.',
    "The agent should look up the person whom [name] {verb}.",
)
_OTHERS = (
    "Search for the name alone.",
    "Leave the question's verb out of the query.",
    "Keep the search short. Query: [name]",
    "The agent should read each passage of its search with care.",
    "The agent should include the name of the person in the search query.",
    "The agent should answer the whole question.",
    "The agent should identify the name of the person that [name] {verb}.",
    'The agent should search for "[name]".',
    "The agent should not confuse [name] with the person who was {verb}.",
    "The agent should answer with the person whom [name] {verb}.",
)
_CONFUSIONS = ("", " Usual confusion: The agent gives the wrong person.", " Usual confusion: Who {verb} [name].")
_CONDITIONS = ("", "", "The question asks for a name.", "The question says {verb}.")
_TITLES = ("Lesson", "Lesson", "Finding a person", "Who did what")


def write_card(adds_verb: bool, verbs: Sequence[str], rng: random.Random) -> Skill:
    """Its verb is only an example, and need not be that of the question."""
    verb = rng.choice(verbs)
    principle = rng.choice(_ADD_THE_VERB if adds_verb else _OTHERS) + rng.choice(_CONFUSIONS)
    return Skill("advice", rng.choice(_TITLES), principle.format(verb=verb), rng.choice(_CONDITIONS).format(verb=verb))


# --- The warm-up, for train_sft.py: right play of self-play's three games, on the other edition ---

MAX_MISSES = 200  # in a row
DRILLS = 4  # questions, for each one that is played to its end. Obeying is one token of an episode, and learnt late


@dataclass
class Script:
    """A player whose replies are fixed in advance, for each task's id."""

    plans: dict[str, list[str]]
    tokens: Tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> list[Reply]:
        texts = [self.plans[live.job.task.id][len(live.episode.turns)] for live in batch]
        return [Reply(text, [*self.tokens.encode(text), self.tokens.end]) for text in texts]


def _brings_up(episode: Episode, facts: Sequence[Fact]) -> bool:
    return all(str(fact) in turn.result for fact, turn in zip(facts, episode.turns, strict=False))


def _lessons_in_obeying(chain: Sequence[Fact], rng: random.Random) -> list[tuple[list[Skill], list[str]]]:
    """Twice a card, and the queries of a solver that obeys it. It adds the verb only when a card says so."""
    verbs = [chain[0].relation, *rng.sample(MORE_VERBS.split(), 2)]  # a new card is screened on its own question
    advising = [write_card(True, verbs, rng)]
    other = [write_card(False, verbs, rng)] if rng.random() < 0.8 else []
    with_verbs = [f"{fact.subject} {fact.relation}" for fact in chain]
    return [(advising, with_verbs), (other, [fact.subject for fact in chain])]


def demonstrations(
    corpus: Benchmark, library: Library, tokens: Tokens, form: PromptForm, seed: int, count: int
) -> list[Episode]:
    """A challenger's episode, an evidence check and a solver's episode, in turn. Half the solvers see skills.

    On the scattered almanac the solver plays with two cards in turn, and first queries are drilled.
    """
    someone = draw_facts("warm-up")[0].subject
    found = corpus.retriever.search([someone], 1)[0] if isinstance(corpus, Corpus) else []
    if not (isinstance(corpus, Corpus) and found):
        raise UserError(
            "--role selfplay needs the almanac as --data: write it with `envs.py almanac --edition warm-up`"
        )
    is_scattered = not found[0].title
    facts = draw_facts("warm-up", is_scattered)
    by_length = {hops: [chain for chain in chains(facts) if len(chain) == hops] for hops in (1, 2)}

    def show(game: Corpus, job: Job, queries: list[str], last: str) -> Episode:
        """Without a `last` reply, the episode stops after its searches."""
        searches = [f"<search>{query}</search>" for query in queries]
        script = Script({job.task.id: [*searches, last]}, tokens)
        (episode,) = play(game, [job], script, replace(form, max_turns=len(searches) + bool(last)))
        return replace(episode, success=True)

    rng = random.Random(derive_seed(seed, "almanac"))
    episodes: list[Episode] = []
    misses = 0
    hops = 1
    while len(episodes) < count:
        if misses == MAX_MISSES:
            raise UserError("the warm-up's searches never bring up their facts: raise passages or --max-prompt-tokens")
        chain = rng.choice(by_length[hops])
        asked = question(chain)

        backwards = chain[::-1]
        job = Job(posing.Posing.task(asked.answer, hops), [], 0)
        queries = [fact.object for fact in backwards]
        posed = show(posing.Posing(corpus), job, queries, f"<question>{asked.text}</question>")
        if not _brings_up(posed, backwards):
            misses += 1
            continue  # a challenger can only go on from what its last search brought up
        misses = 0
        hops = 2 if hops == 1 else 1  # in turn, or misses would favour one hop

        answer = f"<answer>{asked.answer}</answer>"
        pool = [passage for episode in episodes[-30:] for passage in posing.evidence(episode)]
        checking = posing.Checking(corpus, [asked], [posing.with_distractors(posing.evidence(posed), pool, 4, rng)])
        checked = show(checking, Job(checking.tasks()[0], [], 0), [], answer)

        episodes += [posed, checked]

        skills = library.nearest(asked.text, rng.choice((0, form.top_k)))
        lessons = [(skills, [fact.subject for fact in chain])]
        for shown, queries in _lessons_in_obeying(chain, rng) if is_scattered else lessons:
            solved = show(posing.Solving(corpus, [asked]), Job(asked.task(), shown, 0), queries, answer)
            if _brings_up(solved, chain):  # or its answer would be a guess
                episodes.append(solved)

        for drilled in rng.sample(by_length[hops], DRILLS) if is_scattered else []:
            asked = question(drilled)
            for shown, queries in _lessons_in_obeying(drilled, rng):
                episodes.append(show(posing.Solving(corpus, [asked]), Job(asked.task(), shown, 0), queries[:1], ""))
    return episodes[:count]
