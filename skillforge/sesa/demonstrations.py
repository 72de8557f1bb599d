"""A small model's warm-up, for train_sft.py: right play of self-play's three games, on the almanac's other edition."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from skillforge.benchmark import Benchmark
from skillforge.config import Common
from skillforge.episodes import Episode, Reply, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import Job, RunningEpisode, play
from skillforge.sesa import advice, almanac, posing
from skillforge.skills import Library, Skill
from skillforge.stats import derive_seed
from skillforge.tasks.search.benchmark import Corpus

MAX_MISSES = 200  # in a row
DRILLS = 2  # questions, for each one that is played to its end. Obeying is one token of an episode, and learnt late


@dataclass
class Script:
    """A player whose replies are fixed in advance, for each task's id."""

    plans: dict[str, list[str]]
    tokens: Tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> list[Reply]:
        texts = [self.plans[live.job.task.id][len(live.episode.turns)] for live in batch]
        return [Reply(text, [*self.tokens.encode(text), self.tokens.end]) for text in texts]


def _brings_up(episode: Episode, facts: Sequence[almanac.Fact]) -> bool:
    return all(str(fact) in turn.result for fact, turn in zip(facts, episode.turns, strict=False))


def _lessons_in_obeying(chain: Sequence[almanac.Fact], rng: random.Random) -> list[tuple[list[Skill], list[str]]]:
    """Twice a card, and the queries of a solver that obeys it. It adds the verb only when a card says so."""
    verbs = almanac.MORE_VERBS.split()
    advising = [advice.write_card(True, verbs, rng)]
    other = [advice.write_card(False, verbs, rng)] if rng.random() < 0.8 else []
    with_verbs = [f"{fact.subject} {fact.relation}" for fact in chain]
    return [(advising, with_verbs), (other, [fact.subject for fact in chain])]


def demonstrations(corpus: Benchmark, library: Library, tokens: Tokens, flags: Common, count: int) -> list[Episode]:
    """A challenger's episode, an evidence check and a solver's episode, in turn. Half the solvers see skills.

    On the scattered almanac the solver plays with two cards in turn, and first queries are drilled.
    """
    someone = almanac.draw_facts("warm-up")[0].subject
    found = corpus.retriever.search([someone], 1)[0] if isinstance(corpus, Corpus) else []
    if not (isinstance(corpus, Corpus) and found):
        raise UserError(
            "--role selfplay needs the almanac as --data: write it with `envs.py almanac --edition warm-up`"
        )
    is_scattered = not found[0].title
    facts = almanac.draw_facts("warm-up", is_scattered)
    by_length = {hops: [chain for chain in almanac.chains(facts) if len(chain) == hops] for hops in (1, 2)}

    def show(game: Corpus, job: Job, queries: list[str], last: str) -> Episode:
        """Without a `last` reply, the episode stops after its searches."""
        searches = [f"<search>{query}</search>" for query in queries]
        script = Script({job.task.id: [*searches, last]}, tokens)
        (episode,) = play(game, [job], script, replace(flags, max_turns=len(searches) + bool(last)))
        return replace(episode, success=True)

    rng = random.Random(derive_seed(flags.seed, "almanac"))
    episodes: list[Episode] = []
    misses = 0
    hops = 1
    while len(episodes) < count:
        if misses == MAX_MISSES:
            raise UserError("the warm-up's searches never bring up their facts: raise passages or --max-prompt-tokens")
        chain = rng.choice(by_length[hops])
        asked = almanac.question(chain)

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

        skills = library.nearest(asked.text, rng.choice((0, flags.top_k)))
        lessons = [(skills, [fact.subject for fact in chain])]
        for shown, queries in _lessons_in_obeying(chain, rng) if is_scattered else lessons:
            solved = show(posing.Solving(corpus, [asked]), Job(asked.task(), shown, 0), queries, answer)
            if _brings_up(solved, chain):  # or its answer would be a guess
                episodes.append(solved)

        for drilled in rng.sample(by_length[hops], DRILLS) if is_scattered else []:
            asked = almanac.question(drilled)
            for shown, queries in _lessons_in_obeying(drilled, rng):
                episodes.append(show(posing.Solving(corpus, [asked]), Job(asked.task(), shown, 0), queries[:1], ""))
    return episodes[:count]
