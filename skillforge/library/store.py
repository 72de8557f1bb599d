"""The skill store: one JSON file, and BM25 retrieval."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rank_bm25 import BM25Plus

from skillforge import files, locating
from skillforge.episodes import Episode, Task
from skillforge.errors import UserError
from skillforge.library import embeddings
from skillforge.library.skill import Skill
from skillforge.library.skill_files import FORMAT, RANKING, read_library
from skillforge.text import terms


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
        records, events, extra = read_library(locating.library_in(Path(path).expanduser()))
        return cls([Skill(**record) for record in records], events, extra)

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

    def credit(self, episodes: Iterable[Episode], decay: float = 0.95) -> None:
        """Count each episode's outcome for every skill that it retrieved. Errors are not outcomes."""
        by_id = {skill.id: skill for skill in self.skills}
        for episode in episodes:
            if episode.error is not None:
                continue
            for skill_id in episode.skill_ids:
                skill = by_id[skill_id]
                skill.uses += 1
                skill.successes += episode.outcome
                skill.average = decay * skill.average + (1 - decay) * episode.outcome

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
        scores = embeddings.similarities(self.embedder, query, texts) if self.embedder else self._match(query, texts)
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
