"""A skill, the library that holds skills in one JSON file, and retrieval by BM25.

Skill and Library are all that a first reading needs. skill_files.py and agent_skills.py read the kinds of file.
"""

from __future__ import annotations

import functools
import math
import random
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter, ValidationError
from rank_bm25 import BM25Plus
from tabulate import tabulate

from skillforge import agent_skills, ranks, saved, skill_files
from skillforge.episodes import Episode, Task, UserError
from skillforge.skill_files import AVERAGE_DECAY
from skillforge.text import CUT, printable, shorten, terms

TOP_K = 6  # the paper's, for a library that does not say how many skills to retrieve
EXPLORED_SHARE = 0.2  # of the training tasks, where there is only one place in the prompt
CUES_KEPT = 32  # of each kind, for one skill
CUE_SHARE = 0.6
_RECORDING = threading.Lock()  # the threads of a user's program may share one library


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

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Skill:
        """From the checked fields that the readers give."""
        values: dict[str, Any] = record | {"lift": Lift(**record["lift"]), "contest": _take_contest(record["extra"])}
        return cls(**values)

    def record(self) -> dict[str, Any]:
        """As it is saved."""
        record = asdict(self)
        sums = record.pop("lift")
        if any(sums.values()):
            record["lift"] = skill_files.LiftSums.model_construct(**sums).model_dump(by_alias=True)
        if self.contest is None:
            del record["contest"]
        extra = record.pop("extra")
        return record | extra

    @property
    def examples(self) -> list[dict[str, str]]:
        """The solved tasks that it may carry: [{"task": "...", "answer": "..."}]. Any other shape is the user's own."""
        entries = self.extra.get("examples")
        if not isinstance(entries, list):
            return []
        return [entry for entry in entries if isinstance(entry, dict) and set(entry) == {"task", "answer"}]

    def cues(self, kind: str) -> list[str]:
        """The words of tasks where it `helped`, or where it `harmed`. Forging notes them, and retrieval heeds them."""
        cues = self.extra.get(f"{kind}_on")
        return [cue for cue in cues if isinstance(cue, str)] if isinstance(cues, list) else []

    def note(self, kind: str, cue: str) -> None:
        if cue and cue not in self.cues(kind) and self.extra.get(f"{kind}_on", []) == self.cues(kind):  # else yours
            self.extra[f"{kind}_on"] = [*self.cues(kind), cue][-CUES_KEPT:]

    @property
    def is_disproved(self) -> bool:
        """It was retired on evidence, and not because its contest ran out of time."""
        return self.state == "retired" and not (self.contest and self.contest.result == "undecided")

    @property
    def text(self) -> str:
        return f"{self.title} {self.principle} {self.when_to_apply}"

    @property
    def search_text(self) -> str:
        """What it is retrieved by. Examples say better than its rule which tasks it is for."""
        text = self.contest.retrieved_as if self.contest and self.contest.retrieved_as else self.text
        return " ".join([text, *(str(example["task"]) for example in self.examples)])


def describe(skill: Skill, goal: str = "") -> str:
    """As the agent reads it. Of the examples that a skill carries, it shows the one nearest to the task's goal."""
    condition = f" When: {skill.when_to_apply}" if skill.when_to_apply else ""
    return f"- {skill.title}: {skill.principle}{condition}{_nearest_example(skill, goal)}"


def as_prompt(skills: Sequence[Skill], goal: str = "") -> str:
    return "\n".join(["Skills:", *(describe(skill, goal) for skill in skills)]) if skills else ""


def _nearest_example(skill: Skill, goal: str) -> str:
    """As text for the prompt. A task is never shown as its own example: training would learn nothing from it."""

    def is_the_goal(task: str) -> bool:  # a long task was shortened when it became an example
        return task.strip() == goal.strip() or task == shorten(goal, len(task) - len(CUT))

    others = [example for example in skill.examples if not is_the_goal(str(example["task"]))]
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
    extra: dict[str, Any] = field(default_factory=dict)  # the file's other keys: skill_files.Retrieval, or yours
    embedder: str | None = field(default=None, compare=False)  # a model to retrieve by, in place of BM25
    flags: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)  # the run's, for your own retrieval

    def __post_init__(self) -> None:
        self._indexed: list[str] = []  # the texts that `_bm25` was built from
        self._bm25: Any = None
        self._ledger = skill_files.Ledger([vars(skill) for skill in self.skills])

    # Its file

    @classmethod
    def load(cls, path: str | Path) -> Library:
        """Read our format, a plain list of skills, a SkillRL bank, a folder of Agent Skills, or a run's library."""
        path = saved.library_in(Path(path).expanduser())
        is_agent_skills = path.is_dir() or path.suffix.lower() == ".md"
        records, events, extra = agent_skills.read_folder(path) if is_agent_skills else skill_files.read_file(path)
        library = cls([Skill.from_record(record) for record in records], events, extra)
        for skill in library.in_state("contender"):
            if not skill.contest:
                raise UserError(f"{path}: {skill.id!r} needs the `contest` of a contender: use the state trial")
        library._ledger.source = path.resolve()
        return library

    def save(self, path: str | Path) -> None:
        """After `record`, or in the file that it came from, outcomes that others have saved meanwhile are kept."""
        with _RECORDING:
            self._ledger.save(Path(path), [skill.record() for skill in self.skills], self.events, self.extra)

    def export(self, folder: str | Path, examples: bool = False) -> None:
        """The live skills as Agent Skills, with the way of retrieval. Examples are the user's data: only on request."""
        records = []
        for skill in self.live():
            records.append(skill.record())
            if skill.examples and not examples:
                del records[-1]["examples"]
        settings = skill_files.checked_retrieval(self.extra)
        retired_types = self._known_types() - {skill.task_type for skill in self.live()}
        if retired_types:
            settings["retired_types"] = sorted(retired_types)
        unclaimed = self.extra.get(agent_skills.ORIGINS)
        unclaimed = dict(unclaimed) if isinstance(unclaimed, dict) else {}
        origins = {}
        for skill in self.live():  # the oldest first, so a child gets its parent's folder only if that has left
            owner = next((name for name in self.lineage(skill) if name in unclaimed), None) if unclaimed else None
            if owner:
                origins[skill.id] = unclaimed.pop(owner)
        agent_skills.write_folder(records, settings, Path(folder).expanduser(), origins)

    # Its skills

    def live(self) -> list[Skill]:
        """Those that retrieval can show. A contender is shown only in its contest."""
        return [skill for skill in self.skills if skill.state not in ("retired", "contender")]

    def in_state(self, state: str) -> list[Skill]:
        return [skill for skill in self.skills if skill.state == state]

    def lineage(self, skill: Skill) -> list[str]:
        """Its id, its parent's, and so on."""
        parents = {each.id: each.parent for each in self.skills}
        ids = [skill.id]
        while (parent := parents.get(ids[-1])) and parent not in ids:
            ids.append(parent)
        return ids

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

    def merge(self, first: Skill, second: Skill, step: int, **texts: Any) -> Skill:
        """One skill with this title and principle takes the place of two. It starts on trial, with no counts."""
        for skill in (first, second):
            self.move(skill, "retired", step, "merged")
        merged = self.add(step, "merged", parent=first.id, extra={"merged_from": [first.id, second.id]}, **texts)
        merged.generation = max(first.generation, second.generation) + 1
        merged.task_type = first.task_type if first.task_type == second.task_type else None
        return merged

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
        episode = Episode(Task("", ""), [skill.id for skill in skills], score=score, graded=True)
        with _RECORDING:
            self._ledger.has_recorded = True
            self.credit([episode])

    # Retrieval

    @property
    def top_k(self) -> int | None:
        """The number of skills in a prompt that it was made or validated with, if that is known."""
        return self.extra.get("top_k")

    def relevance(self, query: str) -> dict[str, float]:
        """Of each live skill, by id: the best match of its text or a cue. 0 if a cue where it harmed matches better."""
        live = self.live()
        texts = [text for skill in live for text in (skill.search_text, *skill.cues("helped"), *skill.cues("harmed"))]
        scores = similarities(self.embedder, query, texts) if self.embedder else self._match(query, texts)
        score_of = dict(zip(texts, scores, strict=True))
        relevance = {}
        for skill in live:
            best = max(score_of[text] for text in (skill.search_text, *skill.cues("helped")))
            worst = max((score_of[text] for text in skill.cues("harmed")), default=0.0)
            relevance[skill.id] = best if best >= max(worst, 0.0) else 0.0
        return relevance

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

    def _is_cued(self, skill: Skill, goal: str) -> bool:
        """Does the goal have most of one of its cues? Words that few of the library's cues have count for more."""
        cues = [set(cue.split()) for other in self.live() for cue in other.cues("helped")]
        counts = Counter(word for cue in cues for word in cue)

        def weight(words: set[str]) -> float:
            return math.fsum(math.log(1 + len(cues) / counts[word]) for word in words)

        own = [set(cue.split()) for cue in skill.cues("helped")]
        return not own or any(weight(cue.intersection(terms(goal))) >= CUE_SHARE * weight(cue) for cue in own)

    def rank_by(self, min_uses: int, moving_average: bool) -> None:
        """Which fitness retrieval ranks by. It is saved with the library, so that evaluation ranks as training did."""
        self.extra.pop("ranked_by_fitness", None)
        if min_uses != 5 or moving_average:
            self.extra["ranked_by_fitness"] = {"min_uses": min_uses, "moving_average": moving_average}

    def _fitness(self, skill: Skill) -> float:
        ranking = self.extra.get("ranked_by_fitness") or {}
        return skill.fitness(ranking.get("min_uses", 5), ranking.get("moving_average", False))

    def _known_types(self) -> set[str]:
        """An export leaves out the retired skills, but lists their types."""
        types = {skill.task_type for skill in self.skills if skill.task_type}
        return types | set(self.extra.get("retired_types") or [])

    def candidates(self, task: Task) -> list[Skill]:
        """General skills and those of the task's type; all live skills if the library never knew that type."""
        if task.type not in self._known_types():
            return self.live()
        return [skill for skill in self.live() if skill.task_type in (None, task.type)]

    def merits(self, task: Task) -> dict[str, float]:
        """Of each candidate, by id: its relevance, scaled to 0..1, plus its fitness."""
        candidates = self.candidates(task)
        relevance = self.relevance(task.goal)
        top = max((relevance[skill.id] for skill in candidates), default=0) or 1
        return {skill.id: relevance[skill.id] / top + self._fitness(skill) for skill in candidates}

    def retrieve(
        self,
        task: Task | str,
        k: int | None = None,
        planned: Counter[str] | None = None,
        suspects: Collection[str] = (),
    ) -> list[Skill]:
        """The k best by their merits. Deterministic, and changes nothing. Training and evaluation both come here.

        Training passes `planned`, the uses that its batch has already handed out. One place then goes to the
        least-used candidate, trial skills first and then `suspects`: without it some skills would never be judged.
        """
        task = Task("", task) if isinstance(task, str) else task
        if k is None:
            k = self.top_k or TOP_K
        if k < 0:
            raise UserError(f"cannot retrieve {k} skills: ask for 0 or more")
        if self.extra.get("retrieval") == "relevance":  # a library of SkillOS or SESA says so in its file
            return self.nearest(task.goal, k)
        if self.extra.get("retrieval") == "cues":  # an agent that copies examples is better off without a wrong one
            return [skill for skill in self.nearest(task.goal, k) if self._is_cued(skill, task.goal)]
        merits = self.merits(task)
        ranked = sorted(self.candidates(task), key=lambda skill: -merits[skill.id])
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
        """With k = 1 the least-used skill would take the only place, so then only some tasks explore."""
        planned: Counter[str] = Counter()
        rng = random.Random(sum(skill.uses for skill in self.skills))  # the same on every rank, and after a resume
        retrieved = []
        for task in tasks:
            explores = explore and (k > 1 or rng.random() < EXPLORED_SHARE)
            skills = self.retrieve(task, k, planned if explores else None, suspects)
            planned.update({skill.id: group_size for skill in skills})
            retrieved.append(skills)
        return retrieved


# --- What lift and the contest have found out about a skill. trials.py measures it ---


CLEAR_Z = 2.75  # well above 1.96, since every skill is looked at again in every cycle
CLEAR_HARM = 5.0
HARM_EFFECT = 0.7  # the loss, in log-odds, that `harm` is quickest to find
_LEAST_VARIANCE = 1.0  # about three groups' worth. Without this floor, sums that fade together would keep their z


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
    rival: str | None = None  # the live skill that it replaces if it wins
    retrieved_as: str = ""  # what retrieval matches, if not its own text
    about: str = ""  # words. It is tested on the training tasks whose goals are most like them
    groups: int = 0  # of the confirmation
    evidence: float = 0.0  # the log of the odds of a gain, in the weaker of its two tests
    wins: int | float = 0  # under --reward score, the sum of the scores
    episodes: int = 0
    rival_wins: int | float = 0  # of the episodes that went without it
    rival_episodes: int = 0
    idle: int = 0  # groups that were open to it since a task last retrieved it
    result: str = "open"  # then won, lost or undecided
    # A file of an earlier release has only the fields above.
    origin: str = ""  # the id of the task that it was written from
    to_beat: float | None = None  # the outcome of the failure there, until it has passed its screen
    turns: int = 0  # of that failure
    screened: int = 0  # episodes of its screen
    played: list[str] = field(default_factory=list)  # the ids of the tasks of its groups
    over_today: list[float] = field(default_factory=list)  # each group's gain over the prompt as it is without it
    over_nothing: list[float] = field(default_factory=list)  # and over that prompt with its place left empty
    rival_harm: list[float] = field(default_factory=list)  # the gain of an empty place over its rival


_CONTEST = TypeAdapter(Contest)


def _take_contest(extra: dict[str, Any]) -> Contest | None:
    """Anything under `contest` but what forging wrote is a key of the user's own, and stays."""
    with suppress(ValidationError):
        contest = _CONTEST.validate_python(extra.get("contest"))
        if {"rival", "retrieved_as", "evidence", "result"} <= set(extra["contest"]) <= set(vars(contest)):
            del extra["contest"]
            return contest
    return None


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


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _rule(skill: Skill) -> str:
    return f"{skill.title}: {shorten(skill.principle, 800)}"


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
        "skill": [_rule(skill) for skill in skills],
    }
    if not any(skill.lift.weight for skill in skills):
        del columns["lift [95% interval]"]
    cells = {heading: [_one_line(cell) for cell in column] for heading, column in columns.items()}
    return tabulate(cells, headers="keys", tablefmt="plain", disable_numparse=True).splitlines()


def describe_contest(contest: Contest) -> str:
    own = f"{round(contest.wins, 1)}/{contest.episodes} wins with it"
    return f"{own}, {round(contest.rival_wins, 1)}/{contest.rival_episodes} without, in {contest.groups} groups"


def describe_winners(library: Library) -> list[str]:
    """Each skill that won its contest, below its parent."""
    by_id = {skill.id: skill for skill in library.skills}
    lines = []
    for skill in library.skills:
        if skill.contest and skill.contest.result == "won":
            lines.append(_one_line(f"{skill.id} won its contest: {describe_contest(skill.contest)}"))
            if skill.parent in by_id:
                lines.append(f"  was: {_one_line(_rule(by_id[skill.parent]))}")
            lines.append(f"  {'now' if skill.parent else 'new'}: {_one_line(_rule(skill))}")
    return lines


def describe_events(library: Library, events: list[dict[str, Any]]) -> list[str]:
    principles = {skill.id: " ".join(skill.principle.split()) for skill in library.skills}
    lines = []
    for event in events:
        change = f"{event['skill']} {event['from'] or 'new'} -> {event['to']}"
        cause = f"{event['reason']}, {round(event['successes'], 1)}/{event['uses']}"
        lines.append("  " + _one_line(f"{change} ({cause}): {principles.get(event['skill'], '')[:80]}"))
    return lines


def warn_of_stray_types(library: Library, tasks: list[Task]) -> None:
    """A mistyped `task_type` would otherwise just keep its skill out of the prompts."""
    known = {task.type for task in tasks if task.type}
    stray = {skill.task_type for skill in library.live() if skill.task_type} - known
    if known and stray:
        ranks.say(f"warning: no task has the task_type {sorted(stray)} of some skills; the types are {sorted(known)}")
