"""Sequences of related tasks for the curator: by type, or by SkillOS's tags and gates for problems that have none."""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import json_repair

from skillforge import files, ranks, skills
from skillforge.chat import ask_all
from skillforge.episodes import Chat, Task, UserError, final_answer

WEIGHTS = {"concepts": 5, "skills": 4, "strategies": 3, "pitfalls": 1, "topics": 2}
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
SAME_PHRASE = 0.60  # the cosine above which two phrases count as one
MAX_TOPIC = 0.65  # a successor's topics overlap by at most this,
MIN_OVERALL = 0.30  # and all its tags together by at least this
MAX_OVERALL = 0.85  # and at most this
SHORTEST_CHAIN = 5
MAX_PHRASES = 8  # of each kind
TAG_BATCH = 64
TAG_TOKENS = 1024
REQUEST = (
    "{goal}\n\nDo not solve this problem. Describe it as one JSON object: for each of "
    + ", ".join(WEIGHTS)
    + " a list of up to four short phrases, and under difficulty a number from 1 to 10."
)

Tags = dict[str, Any]  # phrases for each key of WEIGHTS, and "difficulty"
Same = Callable[[str, str], bool]
Draw = Callable[[random.Random], list[Task]]


def by_type(tasks: Sequence[Task], length: int, mixed: bool = False) -> Draw:
    """Each type as often as it has tasks. `mixed` ignores types: the paper's ablation."""
    pools = defaultdict(list)
    for task in tasks:
        pools[None if mixed else task.type].append(task)
    usable = [pool for pool in pools.values() if len(pool) > 1]
    if not usable:
        raise UserError("no two training tasks have the same type: use --groups random")

    def draw(rng: random.Random) -> list[Task]:
        (pool,) = rng.choices(usable, weights=list(map(len, usable)))
        return rng.sample(pool, min(length, len(pool)))

    return draw


def read_tags(reply: str) -> Tags | None:
    """None unless the reply holds one JSON object with all that was asked for."""
    try:
        record: Any = json_repair.loads(reply[reply.index("{") : reply.rindex("}") + 1])
        if not all(isinstance(record[kind], list) for kind in WEIGHTS):
            return None
        tags: Tags = {}
        for kind in WEIGHTS:
            tags[kind] = sorted({phrase.strip().lower() for phrase in record[kind][:MAX_PHRASES]})
        return tags | {"difficulty": float(record["difficulty"])}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return None


def tag(tasks: Sequence[Task], tagger: Chat, cache: Path) -> dict[str, Tags]:
    """By task id. Each task is asked about once: the cache also notes those whose reply could not be read."""
    known = {row["id"]: row["tags"] for row in files.read_jsonl(cache)} if cache.exists() else {}
    missing = [task for task in tasks if task.id not in known]
    for start in range(0, len(missing), TAG_BATCH):
        batch = missing[start : start + TAG_BATCH]
        requests = [REQUEST.format(goal=task.goal) for task in batch]
        replies = ask_all(tagger, "tagger", requests, [0] * len(batch), TAG_TOKENS, 0.0)
        known |= {task.id: read_tags(final_answer(reply)) for task, reply in zip(batch, replies, strict=True)}
        files.write_jsonl(cache, ({"id": name, "tags": tags} for name, tags in known.items()))
        ranks.say(f"tagged {start + len(batch)} of {len(missing)} problems")
    return {task.id: known[task.id] for task in tasks if known[task.id]}


def same_phrase(a: str, b: str) -> bool:
    return a == b or skills.similarities(EMBEDDER, a, [b], "query")[0] > SAME_PHRASE


def matched(phrases: list[str], others: list[str], same: Same) -> int:
    return sum(any(same(phrase, other) for other in others) for phrase in phrases)


def jaccard(a: list[str], b: list[str], same: Same) -> float:
    shared = min(matched(a, b, same), matched(b, a, same))
    return shared / (len(a) + len(b) - shared) if shared else 0.0


def follows(last: Tags, then: Tags, same: Same) -> float | None:
    """How similar a successor is, or None if a gate refuses it."""
    if then["difficulty"] < last["difficulty"] or not matched(then["concepts"], last["concepts"], same):
        return None
    overlap = {kind: jaccard(last[kind], then[kind], same) for kind in WEIGHTS}
    overall = sum(WEIGHTS[kind] * overlap[kind] for kind in WEIGHTS) / sum(WEIGHTS.values())
    related = overlap["skills"] and (overlap["strategies"] or overlap["pitfalls"])
    brings_more = any(matched(then[kind], last[kind], same) < len(then[kind]) for kind in ("concepts", "skills"))
    fits = overlap["topics"] <= MAX_TOPIC and MIN_OVERALL <= overall <= MAX_OVERALL
    return overall if related and brings_more and fits else None


def by_tags(tasks: Sequence[Task], tags: dict[str, Tags], length: int, same: Same = same_phrase) -> Draw:
    """From a random problem, always on to the most similar one that may follow."""
    tagged = [task for task in tasks if task.id in tags]
    shortest = min(SHORTEST_CHAIN, length)
    successors: dict[Task, list[Task]] = {}

    def after(last: Task) -> list[Task]:
        if last not in successors:
            similarities = {task: follows(tags[last.id], tags[task.id], same) for task in tagged}
            allowed = {task: similarity for task, similarity in similarities.items() if similarity}
            successors[last] = sorted(allowed, key=lambda task: -allowed[task])
        return successors[last]

    def draw(rng: random.Random) -> list[Task]:
        for first in rng.sample(tagged, len(tagged)):
            chain = [first]
            while len(chain) < length:
                unused = [task for task in after(chain[-1]) if task not in chain]
                if not unused:
                    break
                chain.append(unused[0])
            if len(chain) >= shortest:
                return chain
        raise UserError(
            f"{len(tagged)} problems have readable tags, and no {shortest} of them form a chain: "
            "raise --tagged, use a stronger --judge with a new --tags, or use --groups random"
        )

    return draw
