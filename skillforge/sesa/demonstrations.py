"""A small model's warm-up, for train_sft.py: right play of self-play's three games, on the almanac's other edition."""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

from skillforge.agent.rollout import Job, RunningEpisode, play
from skillforge.benchmark import Benchmark
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.flags import Common
from skillforge.library.store import Library
from skillforge.model.tokens import Tokens
from skillforge.randomness import derive_seed
from skillforge.replies import Reply
from skillforge.sesa import almanac, posing
from skillforge.tasks.search.benchmark import Corpus

MAX_MISSES = 200  # in a row


@dataclass
class Script:
    """A player whose replies are fixed in advance, for each task's id."""

    plans: dict[str, list[str]]
    tokens: Tokens

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> list[Reply]:
        texts = [self.plans[live.job.task.id][len(live.episode.turns)] for live in batch]
        return [Reply(text, [*self.tokens.encode(text), self.tokens.end]) for text in texts]


def demonstrations(corpus: Benchmark, library: Library, tokens: Tokens, flags: Common, count: int) -> list[Episode]:
    """A challenger's episode, an evidence check and a solver's episode, in turn. Half the solvers see skills."""
    facts = almanac.draw_facts("warm-up")
    if not (isinstance(corpus, Corpus) and corpus.retriever.search([facts[0].subject], 1)[0]):
        raise UserError(
            "--role selfplay needs the almanac as --data: write it with `envs.py almanac --edition warm-up`"
        )
    by_length = {hops: [chain for chain in almanac.chains(facts) if len(chain) == hops] for hops in (1, 2)}

    def show(game: Corpus, job: Job, queries: list[str], last: str) -> Episode:
        searches = [f"<search>{query}</search>" for query in queries]
        script = Script({job.task.id: [*searches, last]}, tokens)
        (episode,) = play(game, [job], script, replace(flags, max_turns=3))
        return replace(episode, success=True)

    rng = random.Random(derive_seed(flags.seed, "almanac"))
    episodes: list[Episode] = []
    misses = 0
    while len(episodes) < count:
        if misses == MAX_MISSES:
            raise UserError("the warm-up's searches never bring up their facts: raise passages or --max-prompt-tokens")
        hops = 1 + len(episodes) // 3 % 2  # in turn, or misses would favour one hop
        chain = rng.choice(by_length[hops])
        asked = almanac.question(chain)

        backwards = chain[::-1]
        job = Job(posing.Posing.task(asked.answer, hops), [], 0)
        queries = [fact.object for fact in backwards]
        posed = show(posing.Posing(corpus), job, queries, f"<question>{asked.text}</question>")
        if not all(str(fact) in turn.result for fact, turn in zip(backwards, posed.turns, strict=False)):
            misses += 1
            continue  # a challenger can only go on from what its last search brought up
        misses = 0

        answer = f"<answer>{asked.answer}</answer>"
        pool = [passage for episode in episodes[-30:] for passage in posing.evidence(episode)]
        checking = posing.Checking(corpus, [asked], [posing.with_distractors(posing.evidence(posed), pool, 4, rng)])
        checked = show(checking, Job(checking.tasks()[0], [], 0), [], answer)

        skills = library.nearest(asked.text, rng.choice((0, flags.top_k)))
        queries = [fact.subject for fact in chain]
        solved = show(posing.Solving(corpus, [asked]), Job(asked.task(), skills, 0), queries, answer)
        episodes += [posed, checked, solved]
    return episodes[:count]
