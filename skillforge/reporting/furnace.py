"""The paper's SkillFurnace data set: SFT trajectories, snapshots of the library, and labelled retirements.

The paper gives the contents of the three files. Their key names are ours.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any

from skillforge import files
from skillforge.episodes import Episode, Reply, Row, Task, Turn, UserError, after_thinking
from skillforge.prompts import Tokens, adapt_template
from skillforge.saved import SYSTEM_PROMPT, TRAJECTORIES
from skillforge.skills import Library, Skill, describe
from skillforge.stats import derive_seed, scored
from skillforge.teacher import MAX_CHARACTERS, MIN_WORDS, Request, Teacher, answer_in, describe_episode
from skillforge.text import COLONS, STOPS, words
from skillforge.tools import Calls, read_action

Record = dict[str, Any]

SNAPSHOTS = "library_snapshots.json"
RETIREMENTS = "retirement_events.json"


# --- The trajectories: from token ids to text, and back ---


def as_played(tokens: Tokens, folder: Path, form: Record) -> tuple[Tokens, Tokens | None]:
    """The chat template with an export's system prompt and tools. With tools, also the one for a call's result."""
    system = files.read_text(folder / SYSTEM_PROMPT).strip() if form.get("system_prompt") else ""
    tools = form.get("tools", [])
    if not (system or tools):
        return tokens, None
    opening, results = adapt_template(tokens, system, tools, form["think"])
    return opening, results if tools else None


def _is_call(turn: Turn) -> bool:
    return isinstance(read_action(after_thinking(turn.reply), turn.finished), Calls)


def as_exchanges(row: Row, turns: list[Turn], tokens: Tokens, results: Tokens | None) -> list[Record]:
    """One conversation as text. Prompts are read back from the ids, so they are what the model saw, cuts and all."""
    exchanges = []
    start = 0  # of the next prompt in the ids
    for turn in dict.fromkeys(row.turns):
        places = [place for place, owner in zip(row.sampled, row.turns, strict=True) if owner == turn]
        from_tool = results if start and _is_call(turns[turn - 1]) else None
        template = from_tool or tokens
        closing = [] if row.ids[start - 1] in tokens.stop else [tokens.end]  # added after a reply that was cut off
        opening = closing + template.between if start else template.before
        begin = start + len(opening)
        if row.ids[start:begin][-3:] != opening[-3:]:  # only its end, since a template may begin with today's date
            raise UserError("these episodes were played with another system prompt or other tools: pre-retire again")
        context = tokens.decode(row.ids[begin : places[0] - len(template.after)])
        action = turns[turn].reply
        if not tokens.decode([row.ids[place] for place in places]).startswith("<think>"):
            action = action.removeprefix("<think>")  # the chat template wrote it, not the model
        exchange = {"context": context, "action": action, "finished": row.ids[places[-1]] in tokens.stop}
        exchanges.append(exchange | {"role": "tool"} if from_tool else exchange)
        start = places[-1] + 1
    return exchanges


def as_row(exchanges: list[Record], tokens: Tokens, results: Tokens | None = None) -> Row:
    """The way back, for any tokenizer."""
    row = Row([])
    for turn, exchange in enumerate(exchanges):
        template = results if results and exchange.get("role") == "tool" else tokens
        prompt = template.continued(row.ids, exchange["context"]) if turn else template.opening(exchange["context"])
        reply = tokens.encode(exchange["action"])
        if exchange["finished"]:
            reply.append(tokens.end)
        row.sampled += range(len(prompt), len(prompt) + len(reply))
        row.ids = prompt + reply
    return row


def trajectory(episode: Episode, tokens: Tokens, results: Tokens | None = None) -> Record:
    conversations = [as_exchanges(row, episode.turns, tokens, results) for row in episode.rows]
    return {"task": vars(episode.task), "skill_ids": episode.skill_ids, "conversations": conversations}


def played_with(folder: Path) -> Record:
    """The prompt form of an export's trajectories."""
    form = files.read_json(folder / "summary.json").get("form")
    if not form:
        raise UserError(f"{folder} holds no SFT episodes: export a run that began with `forge.py pre-retire`")
    return form


def read_trajectories(folder: Path) -> list[Record]:
    path = folder / TRAJECTORIES
    return files.parse_json(files.read_text(path, max_bytes=sys.maxsize), path)  # a long run's may have gigabytes


def sft_episodes(folder: Path, tokens: Tokens) -> list[Episode]:
    templates = as_played(tokens, folder, played_with(folder))

    def episode(record: Record) -> Episode:
        rows = [as_row(exchanges, *templates) for exchanges in record["conversations"] if exchanges]
        exchanges = chain(*record["conversations"])
        turns = [Turn(exchange["context"], exchange["action"], exchange["action"]) for exchange in exchanges]
        return Episode(Task(**record["task"]), record["skill_ids"], turns, rows, success=True, score=1.0)

    try:
        return [episode(record) for record in read_trajectories(folder)]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / TRAJECTORIES} is not as exported ({error!r}): fix it, or export again") from None


# --- The library's history: snapshots and retirements. The report shows them too ---


WAS_GOOD = 0.7  # delayed obsolescence: fitness reached this,
NOW_BAD = 0.4  # and later fell below this


def identity(skill: Skill) -> Record:
    keys = ("title", "principle", "when_to_apply", "task_type", "generation", "parent")
    return {"skill_id": skill.id} | {key: getattr(skill, key) for key in keys}


def standing(skill: Skill, min_uses: int) -> Record:
    lift = skill.lift.interval()
    return {
        "state": skill.state,
        "uses": skill.uses,
        "successes": skill.successes,
        "fitness": skill.fitness(min_uses),
        "lift": dict(zip(("estimate", "low", "high"), lift, strict=True)) if lift else None,
    }


def snapshot_rows(snapshots: dict[int, Library], min_uses: int) -> list[Record]:
    """A retired skill has its last row in the first snapshot that shows it retired."""
    rows = []
    gone: set[str] = set()
    for step, library in snapshots.items():
        present = [skill for skill in library.skills if skill.id not in gone]
        rows += [{"step": step} | identity(skill) | standing(skill, min_uses) for skill in present]
        gone |= {skill.id for skill in library.in_state("retired")}
    return rows


def own_events(snapshots: dict[int, Library]) -> list[Record]:
    """What happened before the first snapshot is at step 0, whatever an earlier run's steps were."""
    earlier = len(snapshots[min(snapshots)].events)
    events = snapshots[max(snapshots)].events
    return [event | {"step": 0} for event in events[:earlier]] + events[earlier:]


def _went_stale(fitnesses: list[float]) -> bool:
    return any(fitness >= WAS_GOOD and min(fitnesses[place:]) < NOW_BAD for place, fitness in enumerate(fitnesses))


def _grouped(records: list[Record], key: str) -> dict[str, list[Record]]:
    groups = defaultdict(list)
    for record in records:
        groups[record[key]].append(record)
    return groups


def retirement_events(snapshots: dict[int, Library], min_uses: int) -> list[Record]:
    library = snapshots[max(snapshots)]
    events = _grouped(own_events(snapshots), "skill")
    rows = _grouped(snapshot_rows(snapshots, min_uses), "skill_id")
    children = _grouped([identity(skill) for skill in library.skills], "parent")

    def retirement(skill: Skill) -> Record:
        changes = events[skill.id]
        history = rows[skill.id]
        last = next((event for event in changes if event["to"] == "retired"), {"step": 0, "reason": "not recorded"})
        measured = [row["fitness"] for row in history if row["uses"] >= min_uses]  # below that, 0.5 is a placeholder
        family = [child["skill_id"] for child in children[skill.parent]] if skill.parent else []
        return identity(skill) | {
            "siblings": [other for other in family if other != skill.id],
            "birth_step": next((event["step"] for event in changes if event["from"] is None), 0),
            "retirement_step": last["step"],
            "reason": last["reason"],
            "peak_fitness": max(measured, default=None),
            "final_fitness": measured[-1] if measured else None,
            "once_stable": any("stable" in (event["from"], event["to"]) for event in changes),
            "delayed_obsolescence": _went_stale(measured),
            "failure_category": None,
            "flaw": None,
            "label_source": None,
            "fitness_history": [{key: row[key] for key in ("step", *standing(skill, min_uses))} for row in history],
            "transitions": [{key: event[key] for key in ("step", "from", "to", "reason")} for event in changes],
        }

    return sorted(map(retirement, library.in_state("retired")), key=lambda event: event["retirement_step"])


def broken_rules(
    trajectories: list[Record], rows: list[Record], retirements: list[Record], steps: list[int]
) -> list[str]:
    """The paper's two integrity rules."""
    present = {(row["step"], row["skill_id"]) for row in rows}
    used = sorted({skill_id for record in trajectories for skill_id in record["skill_ids"]})
    broken = []
    for skill_id in used:
        if (0, skill_id) not in present:
            broken.append(f"{skill_id} is used in SFT but is not in snapshot 0")
    for event in retirements:
        for step in steps:
            if event["birth_step"] <= step <= event["retirement_step"] and (step, event["skill_id"]) not in present:
                broken.append(f"{event['skill_id']} lived at step {step} but is not in that snapshot")
    return broken


def summarise(retirements: list[Record]) -> Record:
    """The paper's figures. Skills that left before the first step have no life to measure, and are counted apart."""
    lived = [event for event in retirements if event["retirement_step"] > 0]
    measured = [event for event in lived if event["peak_fitness"] is not None]
    columns = {
        "mean_peak_fitness": [event["peak_fitness"] for event in measured],
        "mean_fitness_drop": [event["peak_fitness"] - event["final_fitness"] for event in measured],
        "mean_lifespan_steps": [event["retirement_step"] - event["birth_step"] for event in lived],
        "share_once_stable": [event["once_stable"] for event in lived],
        "share_delayed_obsolescence": [event["delayed_obsolescence"] for event in lived],
    }
    counts = {"retired_before_step_1": len(retirements) - len(lived), "retired_in_the_run": len(lived)}
    return counts | {name: fmean(values) if values else None for name, values in columns.items()}


# --- Having a teacher say why each retired skill failed ---


CATEGORIES = {  # the names are the paper's, and the glosses ours
    "overly rigid ordering": "it fixes an order of steps that does not always hold",
    "overly specific": "it fits only a few tasks",
    "premature specialization": "it commits to one choice before looking",
    "hallucinated action": "it names an action that does not exist",
    "redundant with policy": "the agent does this anyway",
    "contradicts environment": "it says something that is false here",
    "scope mismatch": "it is shown for the wrong tasks",
    "vague or tautological": "it does not say what to do",
}
MENU = "\n".join(f"{number}. {name}: {gloss}" for number, (name, gloss) in enumerate(CATEGORIES.items(), 1))
FLAW_OPENING = "The rule is wrong because"
FAILURES_SHOWN = 3


def read_category(answer: Reply) -> str:
    """By name, or by a number that no other number or name contradicts."""
    names = list(CATEGORIES)
    chosen = {name for name in names if " ".join(words(name)) in " ".join(words(answer.text))}
    first_numbers = re.match(r"\D{0,40}?(\d+(?:\s*(?:,|or|and|to)\s*\d+|\.\d+)*)", answer.text)
    if first_numbers:
        by_number = {str(number): name for number, name in enumerate(names, 1)}
        chosen.add(by_number.get(first_numbers[1], ""))
    if len(chosen) != 1 or "" in chosen:
        raise ValueError("it does not choose one category")
    return chosen.pop()


def read_flaw(answer: Reply) -> str:
    """The first sentence, if it is whole and says something."""
    sentence, *rest = re.split(rf"(?<=[.!?])\s|(?<=[{STOPS}])|\n", answer.text, maxsplit=1)
    if not (answer.finished or rest or sentence.endswith((".", "!", "?"))):
        raise ValueError("it was cut off")
    only_announces = sentence.rstrip("* ").endswith(COLONS)
    if len(words(sentence.removeprefix(FLAW_OPENING))) < MIN_WORDS or only_announces:
        raise ValueError("it names no flaw")
    if len(sentence) > MAX_CHARACTERS:
        raise ValueError(f"it is over {MAX_CHARACTERS} characters")
    return sentence.strip()


# One question at a time, with the answer begun: a small model manages no more.
QUESTIONS: dict[str, tuple[str, str, Callable[[Reply], str]]] = {
    "failure_category": (
        f"Which kind of flaw does the rule have?\n{MENU}\nAnswer with one number from 1 to 8.",
        "The best fit is number",
        read_category,
    ),
    "flaw": ("What is wrong with the rule? Answer in one short sentence.", FLAW_OPENING, read_flaw),
}


def case_against(skill: Skill, environment: str, episodes: Sequence[Episode]) -> str:
    lost = [episode for episode in scored(episodes) if skill.id in episode.skill_ids and not episode.success]
    failures = list(dict.fromkeys(map(describe_episode, lost)))[-FAILURES_SHOWN:]
    wins = round(skill.successes, 1)
    record = f"It won {wins} of the {skill.uses} episodes that showed the rule, which was then retired."
    opening = f"An agent plays {environment}. It was given this rule:\n{describe(skill)}\n{record}"
    if not failures:
        return opening
    return "\n\n".join([opening, "Some episodes that it lost:", *failures])


def read_label(read: Callable[[Reply], str], reply: Reply) -> Record:
    answer = Reply(answer_in(reply), finished=reply.finished)
    openings = tuple(opening for _, opening, _ in QUESTIONS.values())
    if not (reply.finished or "</think>" in reply.text or answer.text.startswith(openings)):
        raise ValueError("it was cut off before its answer")  # a server's chat template may have opened <think>
    return {"outcome": "usable", "label": read(answer)}


def label(retirements: list[Record], cases: list[str], teacher: Teacher) -> list[Record]:
    """Fill in the labels that the teacher gives a usable reply for. Returns what it was asked and what came of it."""
    exchanges = []
    for key, (question, opening, read) in QUESTIONS.items():
        requests = []
        for event, case in zip(retirements, cases, strict=True):
            seed = derive_seed(teacher.seed, key, event["skill_id"])
            about = {"skill_id": event["skill_id"], "asked_for": key}
            requests.append(Request(f"{case}\n\n{question}", seed, partial(read_label, read), about, opening))
        for event, exchange in zip(retirements, teacher.consult(requests), strict=True):
            exchanges.append(exchange)
            if exchange["outcome"] == "usable":
                event[key] = exchange["label"]
                event["label_source"] = "model-labelled"
    return exchanges
