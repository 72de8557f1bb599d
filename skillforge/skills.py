"""A skill, the library that holds skills in one JSON file, and retrieval by BM25."""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from rank_bm25 import BM25Plus
from tabulate import tabulate

from skillforge import files, ranks, saved
from skillforge.episodes import Episode, Task, UserError
from skillforge.skill_files import FORMAT, RANKING, read_library
from skillforge.text import terms

AVERAGE_DECAY = 0.95  # the share of a moving average that is kept from one episode to the next


@dataclass
class Skill:
    id: str
    title: str
    principle: str
    when_to_apply: str = ""
    task_type: str | None = None  # None: a general skill
    state: str = "active"  # trial, active, stable or retired; or contender, while it plays its contest
    uses: int = 0  # U: episodes that retrieved it
    successes: float = 0  # C: those of them that succeeded. Under --reward score, the sum of their scores
    generation: int = 0
    parent: str | None = None
    average: float = 0.5  # moving average of success, for --fitness average
    extra: dict[str, Any] = field(default_factory=dict)  # keys of the user's own, kept as they are
    lift: Lift = field(default_factory=lambda: Lift())  # measured only under --fitness lift
    contest: Contest | None = None  # only under --promotion contest

    def fitness(self, min_uses: int = 5, moving_average: bool = False) -> float:
        """C/U or its moving average, and 0.5 until there is some evidence."""
        if moving_average and self.uses >= min_uses:
            return self.average
        return self.successes / self.uses if self.uses >= max(min_uses, 1) else 0.5

    def tried_elsewhere(self, parent: str | None) -> bool:
        """A contest for another skill's place, not won, says nothing of how its rule would do in this one."""
        return self.contest is not None and self.contest.result != "won" and self.parent != parent

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Skill:
        """From the checked fields that skill_files.py reads."""
        lift = Lift(**{name: record["lift"].get(key, 0.0) for name, key in SAVED_AS.items()})
        contest = Contest(**record["contest"]) if record.get("contest") else None
        values: dict[str, Any] = record | {"lift": lift, "contest": contest}
        return cls(**values)

    def record(self) -> dict[str, Any]:
        """As it is saved."""
        record = asdict(self)
        sums = record.pop("lift")
        if any(sums.values()):
            record["lift"] = {SAVED_AS[name]: value for name, value in sums.items()}
        if self.contest is None:
            del record["contest"]
        extra = record.pop("extra")
        return record | extra

    @property
    def text(self) -> str:
        return f"{self.title} {self.principle} {self.when_to_apply}"

    @property
    def search_text(self) -> str:
        text = self.contest.retrieved_as if self.contest and self.contest.retrieved_as else self.text
        return f"{text} {_example_tasks(self.extra)}" if "examples" in self.extra else text


def describe(skill: Skill, goal: str = "") -> str:
    """As the agent reads it. Of the examples that a skill carries, it shows the one nearest to the task's goal."""
    condition = f" When: {skill.when_to_apply}" if skill.when_to_apply else ""
    example = _nearest_example(skill.extra, goal) if "examples" in skill.extra else ""
    return f"- {skill.title}: {skill.principle}{condition}{example}"


def as_prompt(skills: Sequence[Skill], goal: str = "") -> str:
    return "\n".join(["Skills:", *(describe(skill, goal) for skill in skills)]) if skills else ""


def _examples(extra: dict[str, Any]) -> list[dict[str, str]]:
    """The solved tasks that a skill may carry: [{"task": "...", "answer": "..."}]. Any other shape is the user's own.

    They say better than its rule which tasks it is for, so it is retrieved by them too. A prompt shows only one.
    """
    entries = extra["examples"] if isinstance(extra["examples"], list) else []
    return [entry for entry in entries if isinstance(entry, dict) and set(entry) == {"task", "answer"}]


def _example_tasks(extra: dict[str, Any]) -> str:
    return " ".join(str(example["task"]) for example in _examples(extra))


def _nearest_example(extra: dict[str, Any], goal: str) -> str:
    """As text for the prompt. A task is never shown as its own example: training would learn nothing from it."""
    others = [example for example in _examples(extra) if example["task"] != goal]
    if not others:
        return ""
    index = BM25Plus([terms(str(example["task"])) or [""] for example in others], delta=0)
    example = others[index.get_scores(terms(goal)).argmax()]
    return f"\n  Example: {example['task']} -> {example['answer']}"


# --- The library ---


@dataclass
class Library:
    skills: list[Skill] = field(default_factory=list)  # the retired too
    events: list[dict[str, Any]] = field(default_factory=list)  # every birth and change of state, oldest first
    extra: dict[str, Any] = field(default_factory=dict)
    embedder: str | None = field(default=None, compare=False)  # a model to retrieve by, in place of BM25

    def __post_init__(self) -> None:
        self._indexed: list[str] = []  # the texts that `_bm25` was built from
        self._bm25: Any = None

    @classmethod
    def load(cls, path: str | Path) -> Library:
        """Read our format, a plain list of skills, a SkillRL bank, a folder of Agent Skills, or a run's library."""
        records, events, extra = read_library(saved.library_in(Path(path).expanduser()))
        return cls([Skill.from_record(record) for record in records], events, extra)

    def save(self, path: str | Path) -> None:
        records = [skill.record() for skill in self.skills]
        files.write_json(Path(path), {"format": FORMAT, **self.extra, "skills": records, "events": self.events})

    def live(self) -> list[Skill]:
        """Those that retrieval can show. A contender is shown only in its contest."""
        return [skill for skill in self.skills if skill.state not in ("retired", "contender")]

    def in_state(self, state: str) -> list[Skill]:
        return [skill for skill in self.skills if skill.state == state]

    def add(self, step: int, reason: str, state: str = "trial", **fields: Any) -> Skill:
        """A new skill, under an id that this library has never used."""
        numbers = [int(skill.id[1:]) for skill in self.skills if re.fullmatch(r"s\d{1,18}", skill.id)]
        skill = Skill(id=f"s{max(numbers, default=0) + 1}", state=state, **fields)
        self.skills.append(skill)
        self._log(skill, None, step, reason)
        return skill

    def move(self, skill: Skill, state: str, step: int, reason: str) -> None:
        before = skill.state
        skill.state = state
        self._log(skill, before, step, reason)

    def rewrite(self, skill: Skill, step: int, **changes: Any) -> Skill:
        """A child with the same counts takes the skill's place, so that its earlier text stays on record."""
        self.move(skill, "retired", step, "rewritten")
        kept = {key: getattr(skill, key) for key in ("title", "principle", "when_to_apply", "uses", "successes")}
        return self.add(step, "rewritten", "active", parent=skill.id, generation=skill.generation + 1, **kept | changes)

    def _log(self, skill: Skill, before: str | None, step: int, reason: str) -> None:
        change = {"step": step, "skill": skill.id, "from": before, "to": skill.state, "reason": reason}
        self.events.append(change | {"uses": skill.uses, "successes": skill.successes})

    def credit(self, episodes: Iterable[Episode]) -> None:
        """Count each episode's outcome for every skill that it retrieved. Errors are not outcomes."""
        by_id = {skill.id: skill for skill in self.skills}
        for episode in episodes:
            if episode.error is not None:
                continue
            for skill_id in episode.skill_ids:
                skill = by_id[skill_id]
                skill.uses += 1
                skill.successes += episode.outcome
                skill.average = AVERAGE_DECAY * skill.average + (1 - AVERAGE_DECAY) * episode.outcome

    def record(self, skills: Iterable[Skill], outcome: float) -> None:
        """For your own program: count one outcome, a bool or a score from 0 to 1, for the skills that it showed."""
        if not 0 <= outcome <= 1:
            raise UserError(f"the outcome is {outcome}: give True, False or a score from 0 to 1")
        score = int(outcome) if outcome in (0, 1) else float(outcome)
        self.credit([Episode(Task("", ""), [skill.id for skill in skills], score=score, graded=True)])

    def relevance(self, query: str) -> dict[str, float]:
        """Of each live skill, by id."""
        live = self.live()
        texts = [skill.search_text for skill in live]
        scores = similarities(self.embedder, query, texts) if self.embedder else self._match(query, texts)
        return {skill.id: max(0.0, score) for skill, score in zip(live, scores, strict=True)}

    def _match(self, query: str, texts: list[str]) -> list[float]:
        """BM25. Unlike BM25Okapi, BM25Plus keeps the IDF positive in a small library."""
        if not texts:
            return []
        if texts != self._indexed:
            self._bm25 = BM25Plus([terms(text) or [""] for text in texts], delta=0)
            self._indexed = texts
        known_words = [word for word in terms(query) if word in self._bm25.idf]
        return self._bm25.get_scores(known_words).tolist()

    def nearest(self, query: str, k: int) -> list[Skill]:
        """The k most relevant, and nothing else: how SkillOS and SESA retrieve."""
        relevance = self.relevance(query)
        return sorted(self.live(), key=lambda skill: -relevance[skill.id])[:k]

    def rank_by(self, min_uses: int, moving_average: bool) -> None:
        """Which fitness retrieval ranks by. It is saved with the library, so that evaluation ranks as training did."""
        self.extra.pop(RANKING, None)
        if min_uses != 5 or moving_average:
            self.extra[RANKING] = {"min_uses": min_uses, "moving_average": moving_average}

    def _fitness(self, skill: Skill) -> float:
        ranking = self.extra.get(RANKING) or {}
        return skill.fitness(ranking.get("min_uses", 5), ranking.get("moving_average", False))

    def candidates(self, task: Task) -> list[Skill]:
        """General skills and those of the task's type; all live skills if the library never knew that type."""
        if task.type is None or all(skill.task_type != task.type for skill in self.skills):
            return self.live()
        return [skill for skill in self.live() if skill.task_type in (None, task.type)]

    def retrieve(
        self, task: Task | str, k: int = 6, planned: Counter[str] | None = None, suspects: Collection[str] = ()
    ) -> list[Skill]:
        """The k best by relevance (scaled to 0..1) plus fitness. Deterministic, and changes nothing.

        Training passes `planned`, the uses that its batch has already handed out. One place then goes to the
        least-used candidate, trial skills first and then `suspects`: without it some skills would never be judged.
        """
        task = Task("", task) if isinstance(task, str) else task
        if k < 0:
            raise UserError(f"cannot retrieve {k} skills: ask for 0 or more")
        if self.extra.get("retrieval") == "relevance":  # a library of SkillOS or SESA says so in its file
            return self.nearest(task.goal, k)
        candidates = self.candidates(task)
        relevance = self.relevance(task.goal)
        top = max((relevance[skill.id] for skill in candidates), default=0) or 1
        ranked = sorted(candidates, key=lambda skill: -(relevance[skill.id] / top + self._fitness(skill)))
        chosen: dict[str, Skill] = {}

        def fill(skills: Iterable[Skill], places: int) -> None:
            """A skill is never shown beside its own child."""
            for skill in skills:
                if len(chosen) >= min(places, k):
                    return
                if not any(skill.parent == other.id or other.parent == skill.id for other in chosen.values()):
                    chosen[skill.id] = skill

        if planned is not None:
            least_used = sorted(ranked, key=lambda skill: skill.uses + planned[skill.id])
            fill(sorted(least_used, key=lambda skill: (skill.state != "trial", skill.id not in suspects)), 1)
        own_type = [skill for skill in ranked if task.type is not None and skill.task_type == task.type]
        taken_by_others = sum(skill not in own_type for skill in chosen.values())
        fill(own_type, taken_by_others + k // 2)  # half of the places for the task's own type
        fill(ranked, k)  # the rest by rank
        return [skill for skill in ranked if skill.id in chosen]

    def retrieve_for_training(
        self, tasks: Iterable[Task], k: int, group_size: int = 1, suspects: Collection[str] = (), explore: bool = True
    ) -> list[list[Skill]]:
        planned: Counter[str] = Counter()
        retrieved = []
        for task in tasks:
            skills = self.retrieve(task, k, planned if explore else None, suspects)
            planned.update({skill.id: group_size for skill in skills})
            retrieved.append(skills)
        return retrieved


# --- What lift and the contest have found out about a skill. trials.py measures it ---


CLEAR_Z = 2.75  # well above 1.96, since every skill is looked at again in every cycle
CLEAR_HARM = 5.0
HARM_EFFECT = 0.7  # the loss, in log-odds, that `harm` is quickest to find
_LEAST_VARIANCE = 1.0  # about three groups' worth. Without this floor, sums that fade together would keep their z
SAVED_AS = {"extra_wins": "a", "weight": "b", "variance": "v", "harm": "harm"}  # the keys in a skills file


@dataclass
class Lift:
    """Fading sums over groups. The lift is extra_wins / weight: the slope of success against being shown."""

    extra_wins: float = 0.0  # wins with the skill, beyond what its groups' mean success would give
    weight: float = 0.0  # the sum of (shown - the share of its group that was shown it)^2
    variance: float = 0.0  # of `extra_wins`, if the skill does nothing
    harm: float = 0.0  # a CUSUM: the log-likelihood ratio of harm to no effect, since it was last zero

    def add(self, extra_wins: float, weight: float, variance: float, decay: float) -> None:
        """One step's sums. Older steps fade, since what a skill does changes as the policy learns."""
        self.harm = max(0.0, self.harm - HARM_EFFECT * extra_wins - HARM_EFFECT**2 / 2 * variance)
        self.extra_wins = decay * self.extra_wins + extra_wins
        self.weight = decay * self.weight + weight
        self.variance = decay**2 * self.variance + variance

    @property
    def z(self) -> float:
        """The lift in standard errors."""
        return self.extra_wins / math.sqrt(max(self.variance, _LEAST_VARIANCE))

    def interval(self) -> tuple[float, float, float] | None:
        """The lift, as a share of episodes, and its 95% interval. None if it was never measured."""
        if not self.weight:
            return None
        estimate = self.extra_wins / self.weight
        margin = 1.96 * math.sqrt(self.variance + 0.25) / self.weight  # a few groups, all won, prove no lift of 0
        return estimate, max(-1.0, estimate - margin), min(1.0, estimate + margin)

    def verdict(self) -> str:
        has_faded = self.variance < _LEAST_VARIANCE  # `harm` itself does not fade
        if (self.harm > CLEAR_HARM and not has_faded) or self.z < -CLEAR_Z:
            return "harms"
        return "helps" if self.z > CLEAR_Z else "not enough evidence"

    def describe(self) -> str:
        interval = self.interval()
        if not interval:
            return "not measured"
        estimate, low, high = interval
        return f"{estimate:+.2f} [{low:+.2f}, {high:+.2f}] {self.verdict()}"


@dataclass
class Contest:
    rival: str | None = None  # the skill whose place it plays for. None: it plays against its own absence
    retrieved_as: str = ""  # its parent's text, or its tasks' words, so that it is shown where it was tried
    about: str = ""  # words. If there are any, it plays only tasks whose goal has one of them
    groups: int = 0
    evidence: float = 0.0  # the log-likelihood ratio of a gain to no gain
    wins: int | float = 0  # under --reward score, the sum of the scores
    episodes: int = 0
    rival_wins: int | float = 0
    rival_episodes: int = 0
    idle: int = 0  # groups that were played since its last one
    result: str = "open"  # then won, lost or undecided


# --- Optional: retrieval by an embedding model with mean pooling, such as e5 or all-MiniLM ---


@functools.cache
def load_embedder(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot load the embedding model {name} ({cause}): check its name, and the network") from None


@functools.lru_cache(maxsize=2**16)
def embed(name: str, text: str, kind: str = "query") -> np.ndarray:
    """Of length 1. Computed alone and on the CPU, so that it is the same in every batch and on every rank."""
    import torch

    tokenizer, model = load_embedder(name)
    text = f"{kind}: {text}" if "e5-" in name.lower() else text  # e5 was trained with these prefixes
    with torch.no_grad():
        states = model(**tokenizer(text, truncation=True, max_length=512, return_tensors="pt")).last_hidden_state
    return torch.nn.functional.normalize(states[0].float().mean(dim=0), dim=0).numpy()


def similarities(name: str, query: str, texts: Sequence[str], kind: str = "passage") -> list[float]:
    """Cosines. With kind="query" the two sides are treated alike."""
    asked = embed(name, query)
    return [float(asked @ embed(name, text, kind)) for text in texts]


# --- For the terminal ---


def _one_line(skill: Skill) -> str:
    return " ".join(f"{skill.title}: {skill.principle}".split())


def _best_first(skill: Skill) -> tuple[bool, float, float]:
    return skill.state == "retired", -skill.lift.z, -skill.fitness()


def describe_library(library: Library) -> list[str]:
    """Best first. The lift has a column if it was measured."""
    skills = sorted(library.skills, key=_best_first)
    columns = {
        "id": [skill.id for skill in skills],
        "state": [skill.state for skill in skills],
        "fitness": [f"{skill.fitness():.2f}" for skill in skills],
        "C/U": [f"{round(skill.successes, 1)}/{skill.uses}" for skill in skills],
        "lift [95% interval]": [skill.lift.describe() for skill in skills],
        "parent": [skill.parent or "-" for skill in skills],
        "type": [skill.task_type or "general" for skill in skills],
        "skill": [_one_line(skill) for skill in skills],
    }
    if not any(skill.lift.weight for skill in skills):
        del columns["lift [95% interval]"]
    return tabulate(columns, headers="keys", tablefmt="plain", disable_numparse=True).splitlines()


def describe_contest(contest: Contest) -> str:
    rival = f"with {contest.rival}" if contest.rival else "without"
    own = f"{round(contest.wins, 1)}/{contest.episodes} wins with it"
    return f"{own}, {round(contest.rival_wins, 1)}/{contest.rival_episodes} {rival}, in {contest.groups} groups"


def describe_winners(library: Library) -> list[str]:
    """Each skill that won its contest, below its parent."""
    by_id = {skill.id: skill for skill in library.skills}
    lines = []
    for skill in library.skills:
        if skill.contest and skill.contest.result == "won":
            lines.append(f"{skill.id} won its contest: {describe_contest(skill.contest)}")
            if skill.parent in by_id:
                lines.append(f"  was: {_one_line(by_id[skill.parent])}")
            lines.append(f"  {'now' if skill.parent else 'new'}: {_one_line(skill)}")
    return lines


def describe_events(library: Library, events: list[dict[str, Any]]) -> list[str]:
    principles = {skill.id: " ".join(skill.principle.split()) for skill in library.skills}
    lines = []
    for event in events:
        change = f"{event['skill']} {event['from'] or 'new'} -> {event['to']}"
        cause = f"{event['reason']}, {round(event['successes'], 1)}/{event['uses']}"
        lines.append(f"  {change} ({cause}): {principles.get(event['skill'], '')[:80]}")
    return lines


def warn_of_stray_types(library: Library, tasks: list[Task]) -> None:
    """A mistyped `task_type` would otherwise just keep its skill out of the prompts."""
    known = {task.type for task in tasks if task.type}
    stray = {skill.task_type for skill in library.live() if skill.task_type} - known
    if known and stray:
        ranks.say(f"warning: no task has the task_type {sorted(stray)} of some skills; the types are {sorted(known)}")
