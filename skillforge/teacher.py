"""The teacher, a model that writes skills: what it is shown, how it is asked, and how its reply is read.

Small models write poor JSON, so the teacher answers in a sentence, with a title and a condition if it can manage them.
"""

import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean
from typing import Any

from skillforge import edits, ranks
from skillforge.episodes import Chat, Episode, Messages, Reply, after_thinking, still_thinking
from skillforge.skills import Library, Skill
from skillforge.stats import above_the_mean, derive_seed, scored
from skillforge.text import COLON, COLONS, NEGATION, STOPS, shorten, terms, unnumbered, words

CASES_KEPT = 64
_ERROR = re.compile(r"(?i)error|exception|traceback|\b(failed|invalid|denied|not found|timed out|unable to)\b")
_ERRORS_SHOWN = 5  # of one episode, however little room there is

# One lost task, in a form that a checkpoint can hold. `_as_case` lists its keys.
Case = dict[str, Any]


@dataclass
class Evidence:
    """Only training episodes are ever added."""

    of_skill: dict[str, list[str]] = field(default_factory=dict)  # id -> its latest failures, as text
    of_type: dict[str, list[str]] = field(default_factory=dict)
    outcomes: dict[str, list[float]] = field(default_factory=dict)  # task type -> results since the last cycle
    cases: list[Case] = field(default_factory=list)  # oldest first
    instructions: str = ""  # the benchmark's

    def add(self, episodes: Iterable[Episode], keep: int) -> None:
        by_task = defaultdict(list)
        for episode in scored(list(episodes)):
            by_task[episode.task].append(episode)
            task_type = episode.task.type or ""
            self.outcomes.setdefault(task_type, []).append(episode.outcome)
            if episode.outcome < 1:
                failure = describe_episode(episode)
                _remember(self.of_type.setdefault(task_type, []), failure, keep)
                for skill_id in episode.skill_ids:
                    _remember(self.of_skill.setdefault(skill_id, []), failure, keep)
        for group in by_task.values():
            if any(episode.outcome < 1 for episode in group):
                _remember(self.cases, _as_case(group), CASES_KEPT)


def _remember(latest: list[Any], entry: Any, keep: int) -> None:
    """`latest` stays the last `keep` distinct entries."""
    if entry in latest:
        latest.remove(entry)
    latest.append(entry)
    while len(latest) > keep:
        del latest[0]


def _actions(episode: Episode) -> list[str]:
    return [shorten(turn.action or "(no action)", 200) for turn in episode.turns]


def _on_the_way(episode: Episode, room: int) -> str:
    """The results before the last two. Errors are always shown, and then the others while they fit in `room`."""
    turns = episode.turns[:-2]
    lines = [f"\nAfter {shorten(turn.action or '(no action)', 200)}: {shorten(turn.result, 400)}" for turn in turns]
    errors = [number for number, turn in enumerate(turns) if _ERROR.search(turn.result[:80])]
    chosen = set(errors[:_ERRORS_SHOWN])
    used = sum(len(lines[number]) for number in chosen)
    for number in [*errors, *reversed(range(len(turns)))]:
        if number not in chosen and used + len(lines[number]) <= room:
            chosen.add(number)
            used += len(lines[number])
    return "".join(lines[number] for number in sorted(chosen))


def _course(episode: Episode, room: int = 0) -> str:
    verdict = "Won" if episode.success else "Failed"
    if episode.graded:
        verdict = f"Scored {episode.score:.2f} of 1"
    feedback = f"\nFeedback: {shorten(episode.feedback, 1000)}" if episode.feedback else ""
    actions = shorten("; ".join(_actions(episode)), 3000)
    earlier = _on_the_way(episode, room)
    last = " / ".join(shorten(turn.result, 400) for turn in episode.turns[-2:])
    if sum(len(turn.action or "") + len(turn.result) for turn in episode.turns) < room:  # nothing need be shortened
        actions = "; ".join(turn.action or "(no action)" for turn in episode.turns)
        earlier = "".join(f"\nAfter action {place}: {turn.result}" for place, turn in enumerate(episode.turns[:-2], 1))
        last = " / ".join(turn.result for turn in episode.turns[-2:])
    return f"Actions: {actions}{earlier}\n{verdict} with: {last}{feedback}"


def describe_episode(episode: Episode, room: int = 0) -> str:
    """Goal, first observation, every action, errors, the outcome and the last results. What is shortened says so.

    An episode of fewer than `room` characters is shown whole. A forging cycle gives no room, since it shows many.
    """
    start = " ".join(episode.turns[0].observation.split()) if episode.turns else ""
    return f"Task: {shorten(episode.task.goal, 1000)}\nStart: {shorten(start, 600)}\n{_course(episode, room)}"


def _choices(group: Sequence[Episode]) -> dict[str, float]:
    """Where episodes that had done the same went on differently: how much more often each next action then won.

    Counting all the actions of wins would credit those that only follow from winning. Numbers are left out, so that
    choices add up over tasks.
    """
    forks = defaultdict(list)  # the actions so far -> each episode's next action and its outcome
    for episode in group:
        actions = _actions(episode)
        for number, action in enumerate(actions):
            forks[tuple(actions[:number])].append((unnumbered(action), episode.outcome))
    return above_the_mean(forks.values())


def _effects(group: Sequence[Episode]) -> dict[str, float]:
    """Where the group's prompts differed in one place: how much better it did with each skill there than without."""
    shown = [set(episode.skill_ids) for episode in group]
    differing = [ids - set.intersection(*shown) for ids in shown]
    if max(map(len, differing)) > 1:
        return {}
    effects = {}
    for skill_id in sorted(set.union(*differing)):
        with_it = fmean(episode.outcome for episode in group if skill_id in episode.skill_ids)
        effects[skill_id] = with_it - fmean(episode.outcome for episode in group if skill_id not in episode.skill_ids)
    return effects


def _ending(episode: Episode) -> str:
    """The last thing that it was told. An agent's closing words get no answer."""
    results = [turn.result for turn in episode.turns if turn.result]
    return shorten(" ".join([*results[-1:], episode.feedback]), 1000)


def _fork(better: Episode, lost_by: Sequence[str]) -> str:
    """Its first action that differs from those of the loss."""
    return next((own for own, other in zip(_actions(better), lost_by, strict=False) if own != other), "")


def _scene(win: Episode, loss: Episode) -> str:
    """What the loss saw where it parted from the win, if that was before its last turn."""
    pairs = zip(win.turns, loss.turns[:-1], strict=False)
    return shorten(next((lost.observation for won, lost in pairs if won.action != lost.action), ""), 1000)


def won_by(win: Episode, lost_by: Sequence[str]) -> Case:
    """The keys of a case that tell of a win."""
    solution = "; ".join(" ".join(turn.action.split()) for turn in win.turns if turn.action)
    return {"win": _course(win), "solution": shorten(solution, 2 * MAX_CHARACTERS), "fork": _fork(win, lost_by)}


def _outlasted_by(group: Sequence[Episode], loss: Episode) -> Case:
    """Where none won: an admissible action with which another episode got past the turn that ended this one."""
    forks = [_fork(episode, _actions(loss)) for episode in group if len(episode.turns) > len(loss.turns)]
    return {"win": "", "fork": next((fork for fork in forks if fork in loss.last_offer), "")}


def _as_case(group: Sequence[Episode]) -> Case:
    """Its loss is the worst that saw the most skills, with the commonest ending. Its win is the best and shortest."""
    endings = Counter(map(_ending, group))
    loss = min(group, key=lambda episode: (episode.outcome, -len(episode.skill_ids), -endings[_ending(episode)]))
    win = max(group, key=lambda episode: (episode.outcome, -len(episode.turns)))
    return {
        "task": str(loss.task.id),
        "goal": shorten(loss.task.goal, 1000),
        "type": loss.task.type,
        "is_new": True,  # until a lesson has been asked for
        # Of the loss
        "skills": loss.skill_ids,
        "failure": describe_episode(loss),
        "actions": _actions(loss),
        "offer": loss.last_offer,
        "ending": _ending(loss),
        "scene": _scene(win, loss) if win.outcome > loss.outcome else "",
        "outcome": loss.outcome,
        # Of the group
        "choices": _choices(group),
        "effects": _effects(group),
        "attempts": [[_actions(episode), episode.outcome] for episode in group],
    } | (won_by(win, _actions(loss)) if win.outcome > loss.outcome else _outlasted_by(group, loss))


# --- Asking ---


LABELS = {"title": "title", "rule": "principle", "principle": "principle", "when": "when_to_apply"}
LABELS["when to apply"] = "when_to_apply"
LABELS |= {  # a teacher that answers in the tasks' language may translate the labels too
    **dict.fromkeys(["标题", "標題", "タイトル", "제목", "หัวข้อ"], "title"),
    **dict.fromkeys(["规则", "規則", "原则", "原則", "ルール", "규칙", "กฎ"], "principle"),
    **dict.fromkeys(["何时", "何時", "时机", "适用", "条件", "條件", "いつ", "언제", "조건", "เมื่อ"], "when_to_apply"),
}
LABELLED = re.compile(rf"^[\W\d]*({'|'.join(LABELS)})[*_\"]*[:{COLON}][*_ ]*(.*)$", re.IGNORECASE)
_ANY_LABEL = re.compile(rf"\W*\w+(?: \w+)?\W*:|\W*\w{{1,4}}\W*{COLON}")
_LIST_ITEM = re.compile(r"\s*(?:[-*•]|\d+[.)]|step \d+\W)\s", re.IGNORECASE)
_FILLER = frozenset({"agent", "should", "must", "always", "you", "to", "be", "sure", "make", "then", "every", "please"})
_NEGATIONS = frozenset({"not", "no", "never", "avoid", "t"})  # "t" is what `words` leaves of n't
TEMPERATURE = 0.7

MIN_WORDS = 3  # of a usable principle
MAX_CHARACTERS = 800
ASK = "Write one better rule for the agent, as one short sentence that says what to do."
FORM = "Answer as `Rule: ...`. You may add lines `Title: ...` and `When: ...`."
JSON_FORM = 'Answer with nothing but JSON: {"title": "...", "principle": "...", "when_to_apply": "..."}'
FIRST_WORDS = "Rule: The agent should"  # without them a small model just continues the list of failures

Record = dict[str, Any]


@dataclass
class Request:
    text: str
    seed: int
    use: Callable[[Reply], Record]  # acts on the reply, and gives its `outcome`. A ValueError makes it unusable
    about: Record = field(default_factory=dict)  # for the log
    first_words: str = FIRST_WORDS
    error: Exception | None = None  # set if the call failed


@dataclass
class Teacher:
    chat: Chat
    max_tokens: int = 1024
    seed: int = 0

    def consult(self, requests: Sequence[Request]) -> list[Record]:
        """Ask, and use each reply. Returns what came of each: a failed call or an unusable reply is only noted."""
        if not requests:
            return []
        conversations = [conversation(request.text, request.first_words) for request in requests]
        replies = self.chat(conversations, [request.seed for request in requests], self.max_tokens, TEMPERATURE)
        exchanges = []
        for request, reply in zip(requests, replies, strict=True):
            if isinstance(reply, Exception):
                request.error = reply
            exchanges.append({"request": request.text} | request.about | outcome_of(reply, request.use))
        errors = [request.error for request in requests if request.error]
        if errors:
            ranks.say(f"warning: the teacher failed {len(errors)} of {len(requests)} calls: {errors[0]}")
        return exchanges

    def write_skills(self, library: Library, step: int, requests: list[tuple[str, Any]], reason: str) -> list[Record]:
        """Add a skill for each usable reply that is no copy. A request is its text, and the skill's default fields."""

        def add_skill(defaults: Record, reply: Reply) -> Record:
            fields = defaults | read_skill(reply)
            if any(is_near_copy(fields["principle"], skill.principle) for skill in library.skills):
                return {"outcome": "copy"}
            for parent in library.skills:
                if parent.id == fields.get("parent") and edits.is_long(parent):
                    fields = defaults | {"principle": edits.edited(parent.principle, fields["principle"])}
            return {"outcome": "usable", "skill": library.add(step, reason, **fields).id}

        asked = []
        for place, (text, defaults) in enumerate(requests):
            seed = derive_seed(self.seed, "teacher", step, place)
            about = {"parent": defaults.get("parent")}
            first_words = "{" if text.endswith(JSON_FORM) else FIRST_WORDS
            asked.append(Request(text, seed, partial(add_skill, defaults), about, first_words))
        return self.consult(asked)


def conversation(request: str, first_words: str = FIRST_WORDS) -> Messages:
    return [{"role": "user", "content": request}, {"role": "assistant", "content": first_words}]


def outcome_of(reply: Reply | Exception, use: Callable[[Reply], Record]) -> Record:
    if isinstance(reply, Exception):
        return {"outcome": "failed", "cause": str(reply)}
    try:
        return {"reply": reply.text} | use(reply)
    except ValueError as error:
        return {"reply": reply.text, "outcome": "unusable", "cause": str(error)}


def describe_replies(exchanges: list[dict[str, Any]]) -> str:
    outcomes = Counter(exchange["outcome"] for exchange in exchanges)
    counts = ", ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    return f"  the teacher's {len(exchanges)} replies: {counts}"


# --- Reading a reply ---


def is_near_copy(text: str, other: str) -> bool:
    """The same words, give or take a few. A short rule with one word swapped is no copy: it may be a correction."""
    own = {word.removesuffix("s") for word in terms(text) if word not in _FILLER}
    theirs = {word.removesuffix("s") for word in terms(other) if word not in _FILLER}
    if own & _NEGATIONS != theirs & _NEGATIONS or NEGATION.findall(text) != NEGATION.findall(other):
        return False
    least_shared = 0.75 if own <= theirs or theirs <= own else 0.9
    return len(own & theirs) >= least_shared * len(own | theirs)


def answer_in(reply: Reply) -> str:
    if still_thinking(reply.text):
        raise ValueError("it never left its reasoning")
    return after_thinking(reply.text)


def as_labelled_lines(text: str) -> list[str] | None:
    """A line `key: value` for each text in the reply's JSON object. None if it holds no such object."""
    try:
        record = json.loads(text[text.index("{") : text.rindex("}") + 1])
    except (ValueError, RecursionError):
        return None
    lines = []
    for key, value in record.items():
        parts = value if isinstance(value, list) else [value]
        if all(isinstance(part, str) for part in parts):
            lines.append(f"{key.replace('_', ' ')}: {' '.join(' '.join(parts).split())}")
    return lines


def _lines_of(text: str) -> list[str]:
    lines = as_labelled_lines(text) if "{" in text else None
    text = re.sub(r"(?:(?<=\.)|;) +(?=(?:Title|When):)", "\n", text)  # a label may follow on the same line
    return text.splitlines() if lines is None else [line for line in lines if LABELLED.match(line)]


def _whole_rule(first: str, following: list[str]) -> str:
    """A rule goes on up to a label or a blank line. A list, and what a colon announces, may follow a blank line."""
    lines = [first]
    after_blank = False
    for line in following:
        is_announced = not words(lines[-1]) or lines[-1].rstrip("* ").endswith(COLONS)
        is_item = _LIST_ITEM.match(line)
        if not words(line):
            after_blank = True
        elif LABELLED.match(line) or (not is_item and not is_announced and (after_blank or _ANY_LABEL.match(line))):
            break
        else:
            lines.append(line.strip())
            after_blank = False
    return "\n".join(lines).strip()


def read_skill(reply: Reply) -> dict[str, str]:
    """The fields in a reply: JSON, labelled lines, or just a sentence. Raises ValueError with what is wrong."""
    text = answer_in(reply)
    # A server's chat template may open <think> itself. Reasoning that is then cut off has no tag, only a prose opening.
    opens_an_answer = LABELLED.match(text.split("\n")[0]) or text.startswith(("{", "```"))
    if not (reply.finished or "</think>" in reply.text or opens_an_answer):
        raise ValueError("it was cut off before its answer")
    lines = _lines_of(text)
    fields: dict[str, str] = {}
    prose = ""
    for number, line in enumerate(lines, 1):
        labelled = LABELLED.match(line)
        if labelled and LABELS[labelled[1].lower()] not in fields:
            name = LABELS[labelled[1].lower()]
            fields[name] = _whole_rule(labelled[2], lines[number:]) if name == "principle" else labelled[2]
        elif not labelled and not prose and words(line) and not line.rstrip("* ").endswith(COLONS):
            prose = _whole_rule(line, lines[number:])
    rule = fields.get("principle") or prose
    if not reply.finished and text.endswith(rule.rpartition("\n")[2]):  # cut off: keep only what is whole
        sentence_ends = [end.end() for end in re.finditer(rf"(?m)(?<!^\d)\.(?!\d)|[{STOPS}]", rule)]
        rule = rule[: max(sentence_ends, default=0)]
    fields = {name: value for name, value in fields.items() if reply.finished or not text.endswith(value)}
    fields["principle"] = rule
    fields = {name: value.strip(' \t"`*-') for name, value in fields.items()}

    principle = fields["principle"]
    is_fragment = principle.startswith(("{", "[", "<")) or principle.endswith(COLONS)
    if len(words(principle)) < MIN_WORDS or is_fragment:
        raise ValueError("it holds no rule")
    if max(map(len, fields.values())) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    our_words = " ".join(words(f"{ASK} {FORM} {FIRST_WORDS}"))
    quotes_an_episode = principle.startswith(("Task:", "Actions:", "Won with:", "Failed with:"))
    if quotes_an_episode or " ".join(words(principle)) in our_words:
        raise ValueError("it repeats the request")
    return {name: value for name, value in fields.items() if words(value)}


# --- Requests for a child of a skill ---


_SKILLS_LISTED = 6  # of those that exist, and as many that were tried
_CHOICES_LISTED = 6
_CLEAR_CHOICE = 1.3  # standard errors. It only has to beat noise often enough for a contest to be worth playing


def _describe_parent(parent: Skill, fitness: float) -> str:
    condition = f" When: {parent.when_to_apply}" if parent.when_to_apply else ""
    record = f"It won {parent.successes:.0f} of the {parent.uses} episodes that showed it (fitness {fitness:.2f})."
    return f'Its rule is "{parent.title}": {parent.principle}{condition}\n{record}'


def mutation_request(environment: str, parent: Skill, fitness: float, failures: Sequence[str]) -> str:
    """--teacher-request paper: the parent and its failures, to be analysed, and the answer in JSON."""
    paragraphs = [f"An agent plays {environment}.", _describe_parent(parent, fitness)]
    if failures:
        paragraphs += ["Some episodes that it lost:", *failures]
    paragraphs.append(f"Analyse why it failed in spite of the rule, and write one better variant. {JSON_FORM}")
    return "\n\n".join(paragraphs)


def cases_about(skill: Skill, cases: Sequence[Case]) -> list[Case]:
    """Of those that showed it, the ones whose goal shares the most words with it."""
    cases = [case for case in cases if skill.id in case["skills"]]
    shared = [len(set(terms(case["goal"])) & set(terms(skill.search_text))) for case in cases]
    return [case for case, count in zip(cases, shared, strict=True) if count == max(shared)]


def better_choices(cases: Sequence[Case]) -> list[str]:
    """The actions that won more often than their alternatives, over all these cases. The best first."""
    gains = defaultdict(list)
    for case in cases:
        for action, gain in case["choices"].items():
            gains[action].append(gain)
    clearness = {action: sum(own) / (math.hypot(*own) or 1) for action, own in gains.items()}
    least = min(_CLEAR_CHOICE, max(clearness.values(), default=0))  # one case alone reaches only 1
    clear = [action for action in gains if clearness[action] >= least and clearness[action] > 0]
    return sorted(clear, key=lambda action: -sum(gains[action]))[:_CHOICES_LISTED]


def _listed(heading: str, skills: Sequence[Skill]) -> list[str]:
    lines = [f"- {shorten(' '.join(skill.principle.split()), 300)}" for skill in skills[-_SKILLS_LISTED:]]
    return ["\n".join([heading, *lines])] if skills else []


def opening(environment: str, evidence: Evidence, others: Sequence[Skill], tried: Sequence[Skill]) -> str:
    paragraphs = [f"An agent plays {environment}. {evidence.instructions}".strip()]
    paragraphs += _listed("It already has these rules:", others)
    paragraphs += _listed("These were tried, and did not help:", tried)
    return "\n\n".join(paragraphs)


def describe_case(case: Case) -> str:
    return case["failure"] + (f"\nAnother attempt at the same task won.\n{case['win']}" if case["win"] else "")


def evidence_request(environment: str, library: Library, evidence: Evidence, parent: Skill, most: int) -> str:
    """For a child of `parent`. It shows the last `most` cases, those with a win first."""
    cases = cases_about(parent, evidence.cases)
    shown = sorted(cases, key=lambda case: bool(case["win"]))[::-1][:most]
    seen = {skill_id for case in shown for skill_id in case["skills"]}
    others = [skill for skill in library.live() if skill.id in seen and skill is not parent]
    tried = [skill for skill in library.skills if skill.is_disproved and skill.parent == parent.id]
    paragraphs = [opening(environment, evidence, others, tried), _describe_parent(parent, parent.fitness())]
    in_a_case = [case["failure"] for case in shown]
    further = [failure for failure in evidence.of_skill.get(parent.id, []) if failure not in in_a_case]
    paragraphs += [*further[::-1][: most - len(shown)], *map(describe_case, reversed(shown)), f"{ASK} {FORM}"]
    choices = better_choices(cases)
    if choices:  # last, since a small teacher writes about what it has just read
        paragraphs.append(f"For {parent.title}, the agent won more often when it chose to {' or '.join(choices)}.")
    return "\n\n".join(paragraphs)


# --- Requests of --library append ---


_PER_TYPE = 3  # SkillRL's limit of new skills for a task type, in one cycle


def growth_request(environment: str, task_type: str | None, failures: Sequence[str]) -> str:
    opening = f"An agent plays {environment}, and often loses tasks of the type {task_type or 'general'}:"
    return "\n\n".join([opening, *failures, f"{ASK} {FORM}"])


def growth_requests(environment: str, evidence: Evidence, below: float, most: int) -> list[tuple[str, Any]]:
    """For each task type whose success is `below` this, a few requests that each show other failures."""
    requests = []
    for task_type, outcomes in evidence.outcomes.items():
        if fmean(outcomes) >= below:
            continue
        failures = evidence.of_type.get(task_type, [])
        for part in range(min(_PER_TYPE, most, len(failures))):
            request = growth_request(environment, task_type, failures[part::_PER_TYPE])
            request = f"{evidence.instructions}\n\n{request}".lstrip()
            requests.append((request, {"title": "Lesson", "task_type": task_type or None}))
    return requests
