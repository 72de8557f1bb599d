"""From failures to new skills (ours). Start at `Lessons.write`.

Failures are grouped into kinds. For each kind the teacher may try the task, and then writes one lesson. A lesson that
the library already has only tells it where else that skill applies. Any other becomes a contender, which trials.py
screens and confirms.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import cycle
from statistics import fmean

from skillforge import edits, ranks
from skillforge.benchmark import Attempt, Benchmark
from skillforge.config import PromptForm, Rules
from skillforge.episodes import Episode, Messages, Reply, Task
from skillforge.prompts import in_words
from skillforge.rollout import Job, RunningEpisode, play
from skillforge.skills import Contest, Library, Skill
from skillforge.stats import derive_seed, scored
from skillforge.teacher import (
    ASK,
    FIRST_WORDS,
    FORM,
    MAX_CHARACTERS,
    TEMPERATURE,
    Case,
    Evidence,
    Record,
    Request,
    Teacher,
    answer_in,
    describe_case,
    is_near_copy,
    opening,
    read_skill,
    won_by,
)
from skillforge.text import terms, unnumbered
from skillforge.tools import declarations
from skillforge.trials import Goals, contests_of, goal_words

CLEAR_EFFECT = 0.75  # within one group. A smaller difference is too often luck to say where a skill applies
SAME_GOAL = 0.8  # of likeness
FEW_ACTIONS = 6  # a longer list of those that are left says nothing
CHANCES = 3  # the contests that one lesson may lose

Kind = list[Case]  # the first one stands for all


@dataclass
class Practice:
    """What forging may do with the training tasks. The default has none, as in `forge.py cycle`."""

    goals: Goals = field(default_factory=lambda: Goals([]))
    top_k: int = 1
    play: Callable[[Teacher, list[Job], bool], list[Episode]] | None = None  # lets the teacher try
    sum_up: Callable[[Sequence[Sequence[Attempt]]], str] = Benchmark().sum_up

    @classmethod
    def of(cls, benchmark: Benchmark, goals: Goals, form: PromptForm) -> "Practice":
        return cls(goals, form.top_k, partial(_teacher_plays, benchmark, form), benchmark.sum_up)


@dataclass
class Lessons:
    """One cycle's work."""

    library: Library
    rules: Rules
    step: int
    teacher: Teacher
    environment: str
    evidence: Evidence
    practice: Practice

    def __post_init__(self) -> None:
        self.goals = self.practice.goals
        self.by_example = self.rules.teacher_request == "example"
        self.by_contest = self.rules.promotion == "contest"
        self.instructions = set(terms(self.evidence.instructions))

    # --- When a skill applies ---

    def subject(self, case: Case) -> set[str]:
        """The telling words of its goal. If some of them were on show where it went wrong, it is about those."""
        telling = self.goals.telling(goal_words(case["goal"]))
        return telling.intersection(terms(case["scene"] or case["ending"])) or telling

    def cue(self, case: Case, rule: str = "") -> set[str]:
        """The words that say what kind of task this is. If a rule names some of them, it is about those.

        A task's own values are left out: words that no other goal has, or that an action only copies from the goal.
        """
        words = goal_words(case["goal"])
        copied = set(terms(case.get("solution") or " ".join(case["actions"]))) - self.instructions
        shared = {word for word in words if self.goals.counts[word] > 1}
        named = set() if self.by_example else self.goals.telling(words.intersection(terms(rule)))
        return named & self.subject(case) or named or shared - copied or shared

    def note(self, skill: Skill, kind: str, case: Case) -> None:
        skill.note(kind, " ".join(sorted(self.cue(case, skill.text))))

    def note_effects(self, cases: Sequence[Case]) -> None:
        """From the groups in which a trial showed a skill to only some episodes."""
        by_id = {skill.id: skill for skill in self.library.skills}
        for case in cases:
            for skill_id, effect in case.pop("effects", {}).items():
                skill = by_id.get(skill_id)
                if skill and abs(effect) >= CLEAR_EFFECT and not self.is_about_others(skill, case):
                    self.note(skill, "helped" if effect > 0 else "harmed", case)

    def is_about_others(self, skill: Skill, case: Case) -> bool:
        """A rule that only fills a spare place in the prompt can seem to have an effect there, by luck."""
        subject = self.goals.telling(terms(skill.text))
        return not self.by_example and bool(subject) and subject.isdisjoint(goal_words(case["goal"]))

    # --- Kinds of failure ---

    def is_alike(self, case: Case, other: Case) -> bool:
        """A rule is for tasks that failed in the same way. An example is for those that ask the same."""
        own, theirs = self.cue(case), self.cue(other)
        if self.by_example:
            return self.goals.likeness(own, theirs) >= SAME_GOAL
        if unnumbered(case["ending"]) != unnumbered(other["ending"]):
            return False
        own |= self.subject(case).intersection(terms(case["ending"]))
        theirs |= self.subject(other).intersection(terms(other["ending"]))
        return bool(self.goals.telling(own & theirs) or not self.goals.telling(own | theirs))

    def stake(self, kind: Kind) -> float:
        """How much a lesson could win: the kind's losses, times the training goals of its shape."""
        losses = sum(1 - fmean(outcome for _, outcome in case["attempts"]) for case in kind)
        return losses * max(1, *(self.goals.shapes[self.goals.shape(case["goal"])] for case in kind))

    def is_for(self, skill: Skill, case: Case) -> bool:
        """Has it been written for such a failure, or helped with one?"""
        words = self.cue(case) if self.by_example else self.subject(case)
        if not self.by_example and not edits.is_long(skill) and words and words <= set(terms(skill.text)):
            return True
        return any(self.goals.likeness(set(cue.split()), words) >= SAME_GOAL for cue in skill.cues("helped"))

    def is_due(self, case: Case) -> bool:
        """Not if the group mostly won. Nor if a skill for it was withheld, or has only just won its place."""
        if not case["is_new"] or fmean(outcome < 1 for _, outcome in case["attempts"]) < 0.5:
            return False
        task = self.goals.by_id.get(case["task"])
        retrieved = self.library.retrieve(task, self.practice.top_k) if task else []
        return not any(self.is_for(skill, case) for skill in retrieved if skill.id not in case["skills"])

    def kinds(self, cases: Sequence[Case]) -> list[Kind]:
        """Those with a new failure, and no contender yet. The most at stake comes first."""
        kinds: list[Kind] = []
        for case in cases:
            kind = next((kind for kind in kinds if self.is_alike(case, kind[0])), None)
            if kind:
                kind.append(case)
            else:
                kinds.append([case])
        contests = contests_of(self.library)
        due = []
        for kind in kinds:
            new = [case for case in kind if self.is_due(case)]
            tasks = {case["task"] for case in kind}
            if new and not any(contest.origin in tasks or self.is_for(skill, new[-1]) for skill, contest in contests):
                first = max(reversed(new), key=lambda case: bool(case["win"]))
                due.append((self.stake(new), [first, *(case for case in reversed(kind) if case is not first)]))
        return [kind for _, kind in sorted(due, key=lambda pair: -pair[0])]

    # --- The teacher tries, and writes ---

    def shown_to_teacher(self, task: Task) -> list[Skill]:
        """Contenders too: each came from a win or from feedback. Short examples keep its own replies simple."""
        skills = [replace(skill, state="active") for skill in self.library.skills if skill.state != "retired"]
        known = replace(self.library, skills=skills)
        if not self.by_example:
            return known.retrieve(task, self.practice.top_k)
        shortest = sorted(skills, key=lambda skill: len(skill.principle))[:3]
        return shortest + [skill for skill in reversed(known.nearest(task.goal, 2)) if skill not in shortest]

    def try_tasks(self, cases: Sequence[Case]) -> dict[str, list[Episode]]:
        """By the task's id. A case whose task the teacher wins gets that win."""
        jobs = []
        for case in cases:
            task = self.goals.by_id.get(case["task"])
            if task and (self.by_example or not case["win"]):  # a weak agent's rare win is often a fluke
                skills = self.shown_to_teacher(task)
                for number in range(self.rules.teacher_tries):
                    jobs.append(Job(task, skills, derive_seed(self.teacher.seed, "try", self.step, task.id, number)))
        episodes = self.practice.play(self.teacher, jobs, self.by_example) if self.practice.play and jobs else []
        errors = [episode.error for episode in episodes if episode.error]
        if errors:
            ranks.say(f"warning: {len(errors)} of the teacher's {len(episodes)} tries ended in an error: {errors[0]}")
        tries: dict[str, list[Episode]] = {}
        for episode in episodes:
            tries.setdefault(str(episode.task.id), []).append(episode)
        for case in cases:
            wins = [episode for episode in scored(tries.get(case["task"], [])) if episode.outcome > case["outcome"]]
            if wins:
                case |= won_by(_most_typical(wins), case["actions"])
        return tries

    def request(self, kind: Kind, seed: int, about: Record) -> Request:
        """It ends with the choice that mattered, since a small teacher writes about what it has just read."""
        case = kind[0]
        subject = self.subject(case)
        shown = [skill for skill in self.library.live() if skill.id in case["skills"]]
        tried = [skill for skill in self.library.skills if skill.is_disproved and self.is_for(skill, case)]
        paragraphs = [opening(self.environment, self.evidence, shown, tried)]
        paragraphs += [*map(describe_case, reversed(kind[: self.rules.max_failures])), f"{ASK} {FORM}"]
        skill, places = self.to_edit(case)
        if skill:
            lines = "\n".join(skill.principle.split("\n")[place] for place in places)
            ask = "If one of them is wrong, add a line `Remove: ` that quotes it."
            paragraphs.insert(-1, f'Its skill "{skill.title}" has these lines:\n{lines}\n{ask}')

        name = f"For {min(subject) if len(subject) == 1 else 'these tasks'},"
        lost_by = {action for other in kind for action in other["actions"][-1:]}
        untried = [action for action in case["offer"] if action not in lost_by]
        if case["fork"]:
            paragraphs.append(f"{name} it seems that the agent should {case['fork']}.")
        elif 0 < len(untried) <= FEW_ACTIONS:  # a wrong guess costs only its screen
            guess = f"{name} one guess is that the agent should {untried[seed % len(untried)]}."
            paragraphs.append(f"Actions that remain: {'; '.join(untried)}.\n\n{guess}")
        first_words = f"Rule: {name} the agent should" if len(subject) == 1 else FIRST_WORDS
        return Request("\n\n".join(paragraphs), seed, partial(self.add_rule, case), about, first_words)

    # --- What a lesson is: known, a child of a skill, or new ---

    def says_the_same(self, lesson: str, case: Case, skill: Skill) -> bool:
        """But for the values of their tasks. A rule may be about a word that several goals have: that is no value."""
        own, theirs = (re.findall(r"\w+|[^\w\s]", text.casefold()) for text in (lesson, skill.principle))
        own_values = set(own).difference(theirs) & goal_words(case["goal"])
        their_values = {word for word in set(theirs).difference(own) if self.goals.counts[word]}
        if self.by_example:  # the instructions name the things of all tasks, and seldom a value
            are_values = not (own_values & self.instructions and their_values & self.instructions)
        else:
            are_values = all(self.goals.counts[word] <= 1 for word in own_values | their_values)
        same_rest = [word for word in own if word not in own_values] == [w for w in theirs if w not in their_values]
        if same_rest and are_values and bool(own_values) == bool(their_values):
            return True
        other_subject = self.goals.telling(set(terms(lesson)) ^ set(terms(skill.principle)))
        return not self.by_example and not other_subject and is_near_copy(lesson, skill.principle)

    def parent_of(self, lesson: str, case: Case) -> Skill | None:
        """A skill about the same tasks and no others, which the lesson rewords, or which advised what lost."""
        own = set(terms(lesson))
        subject = self.goals.telling(own & self.cue(case, lesson))
        mistake = set(terms(" ".join(case["actions"][-1:]))) - own
        shares = {}
        for place, skill in enumerate(self.library.skills):
            theirs = set(terms(skill.principle))
            same_tasks = (theirs & subject or not subject) and not self.goals.telling(theirs - own)
            if (
                _was_in_use(skill)
                and same_tasks
                and not edits.is_long(skill)
                and (len(own & theirs) >= len(theirs) / 2 or theirs & mistake)
            ):
                shares[place] = (skill.state != "retired", len(own & theirs) / len(own | theirs))
        return self.library.skills[max(shares, key=lambda place: shares[place])] if shares else None

    def to_edit(self, case: Case) -> tuple[Skill | None, list[int]]:
        """A long skill that was shown in this failure and speaks of it, with the places of those lines."""
        goal = goal_words(case["goal"])
        evidence = goal.union(terms(" ".join([*case["actions"][-1:], case["ending"]])))
        of_other_tasks = self.goals.telling(self.goals.counts) - goal
        for skill in self.library.live():
            if self.by_contest and skill.id in case["skills"] and edits.is_long(skill):
                places = edits.touched(skill.principle, evidence, of_other_tasks)
                if places:
                    return skill, places
        return None, []

    def merge(self, lesson: str, case: Case) -> Record | None:
        """None if the library has no such lesson, or if it deserves another contest."""
        if not self.by_contest:
            is_copy = any(skill.principle == lesson for skill in self.library.skills)
            return {"outcome": "copy"} if is_copy else None
        twins = [skill for skill in self.library.skills if self.says_the_same(lesson, case, skill)]
        for twin in twins:
            if twin.state != "retired":
                self.note(twin, "helped", case)
                return {"outcome": "copy" if twin.id in case["skills"] else "merged", "into": twin.id}
        return {"outcome": "copy"} if any(map(_was_in_use, twins)) or len(twins) >= CHANCES else None

    def add(self, fields: Record, case: Case, edited: Skill | None = None) -> Record:
        known = None if edited else self.merge(fields["principle"], case)
        if known:
            return known
        cue = self.cue(case, "" if edited else " ".join(fields.values()))
        about = " ".join(sorted(cue))
        named = sorted(cue.intersection(terms(fields["principle"])))
        born: Record = {
            "title": " ".join(self.goals.telling(named) and named).capitalize() or "Lesson",
            "generation": 1,
        }
        parent = edited
        if self.by_contest and not (edited or self.by_example):
            parent = self.parent_of(fields["principle"], case)
        if parent:
            born = child_of(parent)
        if self.by_contest:
            contest = Contest(about=about, origin=case["task"], to_beat=case["outcome"], turns=len(case["actions"]))
            if parent and parent.state != "retired":
                contest.rival = parent.id
            if self.by_example:  # it needs no screen, since it is a win of that task
                contest = replace(contest, retrieved_as=about, to_beat=None)
            born |= {"state": "contender", "contest": contest}
        skill = self.library.add(self.step, "mutation", **born | fields)
        if self.by_contest:
            self.note(skill, "helped", case)
        return {"outcome": "usable", "skill": skill.id, "parent": skill.parent}

    def add_rule(self, case: Case, reply: Reply) -> Record:
        skill, places = self.to_edit(case)
        rest = replace(reply, text=edits.REMOVE.sub("", reply.text).strip())
        if not skill:
            return self.add(read_skill(rest), case)
        unwanted = edits.REMOVE.findall(answer_in(reply))
        rule = read_skill(rest)["principle"] if rest.text or not unwanted else ""
        if any(is_near_copy(rule, line) for line in skill.principle.splitlines() if line.strip()):
            rule = ""
        text = edits.edited(skill.principle, rule, places, unwanted)
        tried = [other.state for other in self.library.skills if other.principle == text]
        if set(tried) - {"retired"} or len(tried) >= CHANCES:
            return {"outcome": "copy"}
        return self.add({"principle": text}, case, skill)

    def add_example(self, case: Case, tries: Sequence[Episode]) -> Record:
        if tries and not scored(tries) and not case["win"]:
            return {"outcome": "failed", "cause": tries[0].error}
        if not case["win"] or not 0 < len(case["solution"]) <= MAX_CHARACTERS:
            return {"outcome": "unusable", "cause": "there is no win that is short enough to show"}
        if not self.library.live():  # how often an example's tasks were won says nothing of which task it fits
            self.library.extra["retrieval"] = "cues" if self.by_contest and self.practice.top_k == 1 else "relevance"
        return {"reply": case["solution"]} | self.add({"title": case["goal"], "principle": case["solution"]}, case)

    def add_summary(self, cases: Sequence[Case], reply: Reply) -> Record:
        """A rule for all tasks has few of their words, so it is retrieved by their goals."""
        fields: Record = {"title": "Lesson", "generation": 1} | read_skill(reply)
        if any(is_near_copy(fields["principle"], skill.principle) for skill in self.library.skills):
            return {"outcome": "copy"}
        if self.by_contest:
            words = self.goals.telling(word for case in cases for word in goal_words(case["goal"]))
            fields |= {"state": "contender", "contest": Contest(retrieved_as=" ".join(sorted(words)))}
        return {"outcome": "usable", "skill": self.library.add(self.step, "mutation", **fields).id}

    def write(self) -> list[Record]:
        cases = [case for case in self.evidence.cases if "is_new" in case]  # an older checkpoint's lack too much
        if self.by_contest:
            self.note_effects(cases)
            for case in cases:  # the agent's own wins cost nothing to read
                if self.by_example and case["is_new"] and case["win"] and self.merge(case["solution"], case):
                    case["is_new"] = False
            if len(self.library.in_state("contender")) >= self.rules.contests:
                return []

        seed = partial(derive_seed, self.teacher.seed, "lesson", self.step)
        requests = []
        summary = "" if self.by_example else self.practice.sum_up([case["attempts"] for case in cases])
        if summary:  # it shows no episode and no other rule: a small teacher would write about those
            text = f"{opening(self.environment, self.evidence, [], [])}\n\n{summary} {FORM}"
            requests.append(Request(text, seed("summary"), partial(self.add_summary, cases), {"parent": None}))

        kinds = self.kinds(cases)[: self.rules.lessons - len(requests)]
        tries = self.try_tasks([kind[0] for kind in kinds])
        exchanges = []
        for kind in kinds:
            case = kind[0]
            own_tries = tries.pop(case["task"], [])
            about = {"parent": None, "task": case["task"], "tries": [episode.readable() for episode in own_tries]}
            if self.by_example:
                exchanges.append({"request": case["goal"]} | about | self.add_example(case, own_tries))
            else:
                requests.append(self.request(kind, seed(len(requests)), about))
            for asked in kind:
                asked["is_new"] = False
        return exchanges + self.teacher.consult(requests)


def _was_in_use(skill: Skill) -> bool:
    """Unlike a contender that never got in."""
    return not skill.contest or skill.contest.result == "won"


def _most_typical(wins: Sequence[Episode]) -> Episode:
    """Of the best, the one whose words the others share most. A win by a fluke is seldom found twice."""
    used = [set(terms(" ".join(turn.action or "" for turn in win.turns))) for win in wins]
    shared = [fmean(len(own & other) / max(len(own | other), 1) for other in used) for own in used]
    return wins[max(range(len(wins)), key=lambda place: (wins[place].outcome, shared[place]))]


def child_of(parent: Skill) -> Record:
    """A child's fields. What the teacher writes then takes the place of its title and condition."""
    fields: Record = {"title": parent.title, "when_to_apply": parent.when_to_apply, "task_type": parent.task_type}
    fields["extra"] = {key: value for key, value in parent.extra.items() if key in ("examples", "helped_on")}
    if edits.is_long(parent):  # an edit keeps all the user's keys
        fields["extra"] = dict(parent.extra)
    return fields | {"parent": parent.id, "generation": parent.generation + 1}


# --- The teacher as a player ---


def as_solved_turns(briefing: str, examples: Sequence[Skill], question: str) -> Messages:
    """A small teacher wins several times as often if the examples seem to be its own earlier replies."""
    texts = [*(text for example in examples for text in (example.title, example.principle)), question]
    texts[0] = f"{briefing}\n\n{texts[0]}".strip()
    return [{"role": role, "content": text} for role, text in zip(cycle(("user", "assistant")), texts)]


@dataclass
class _TeacherPlayer:
    teacher: Teacher
    preface: str  # the agent's system prompt and tools, since a teacher takes plain messages alone
    examples_as_turns: bool
    tokens: None = None

    def conversation(self, live: RunningEpisode) -> Messages:
        if not (self.examples_as_turns and live.job.skills):
            return as_solved_turns(self.preface, [], live.dialogue.messages[-1]["content"])
        goal, observation = live.job.task.goal, live.dialogue.step.observation
        briefing = "\n".join(live.dialogue.briefing.fields.values())
        question = goal if observation.endswith(goal) else f"{goal}\n{observation}"
        return as_solved_turns(f"{self.preface}\n\n{briefing}", live.job.skills, question)

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> Sequence[Reply | Exception]:
        seeds = [live.seed() for live in batch]
        return self.teacher.chat(list(map(self.conversation, batch)), seeds, self.teacher.max_tokens, TEMPERATURE)


def _teacher_plays(
    benchmark: Benchmark, form: PromptForm, teacher: Teacher, jobs: list[Job], by_example: bool
) -> list[Episode]:
    """It was not trained on the task, so it is always shown the admissible actions, and all that it has done."""
    turns = form.max_turns or benchmark.max_turns
    player = _TeacherPlayer(teacher, in_words(form.system(), declarations(benchmark)), by_example and turns == 1)
    return play(benchmark, jobs, player, replace(form, history=turns, show_actions=True))
