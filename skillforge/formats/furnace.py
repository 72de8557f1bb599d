"""The paper's SkillFurnace data set: its three files, and the SFT trajectories in the first, to text and back.

The paper gives the contents of the files. Their key names are ours. history.py makes the other two.
"""

from itertools import chain
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.episodes import Episode, Row, Task, Turn, UserError
from skillforge.prompts import Tokens
from skillforge.saved import TRAJECTORIES

Record = dict[str, Any]

SNAPSHOTS = "library_snapshots.json"
RETIREMENTS = "retirement_events.json"


def as_exchanges(row: Row, turns: list[Turn], tokens: Tokens) -> list[Record]:
    """One conversation as text. Prompts are read back from the ids, so they are what the model saw, cuts and all."""
    exchanges = []
    start = 0
    for turn in dict.fromkeys(row.turns):
        places = [place for place, owner in zip(row.sampled, row.turns, strict=True) if owner == turn]
        closing = [] if row.ids[start - 1] in tokens.stop else [tokens.end]  # added after a reply that was cut off
        opening = closing + tokens.between if start else tokens.before
        context = tokens.decode(row.ids[start + len(opening) : places[0] - len(tokens.after)])
        finished = row.ids[places[-1]] in tokens.stop
        action = turns[turn].reply
        if not tokens.decode([row.ids[place] for place in places]).startswith("<think>"):
            action = action.removeprefix("<think>")  # the chat template wrote it, not the model
        exchanges.append({"context": context, "action": action, "finished": finished})
        start = places[-1] + 1
    return exchanges


def as_row(exchanges: list[Record], tokens: Tokens) -> Row:
    """The way back, for any tokenizer."""
    row = Row([])
    for turn, exchange in enumerate(exchanges):
        prompt = tokens.continued(row.ids, exchange["context"]) if turn else tokens.opening(exchange["context"])
        reply = tokens.encode(exchange["action"])
        if exchange["finished"]:
            reply.append(tokens.end)
        row.sampled += range(len(prompt), len(prompt) + len(reply))
        row.ids = prompt + reply
    return row


def trajectory(episode: Episode, tokens: Tokens) -> Record:
    conversations = [as_exchanges(row, episode.turns, tokens) for row in episode.rows]
    return {"task": vars(episode.task), "skill_ids": episode.skill_ids, "conversations": conversations}


def played_with(folder: Path) -> Record:
    """The prompt form of an export's trajectories."""
    form = files.read_json(folder / "summary.json").get("form")
    if not form:
        raise UserError(f"{folder} holds no SFT episodes: export a run that began with `forge.py pre-retire`")
    return form


def read_trajectories(folder: Path) -> list[Record]:
    path = folder / TRAJECTORIES  # it may well be over the size limit of readers.read_json
    return files.parse_json(path.read_text(encoding="utf-8-sig"), path)


def sft_episodes(folder: Path, tokens: Tokens) -> list[Episode]:
    def episode(record: Record) -> Episode:
        rows = [as_row(exchanges, tokens) for exchanges in record["conversations"] if exchanges]
        exchanges = chain(*record["conversations"])
        turns = [Turn(exchange["context"], exchange["action"], exchange["action"]) for exchange in exchanges]
        return Episode(Task(**record["task"]), record["skill_ids"], turns, rows, success=True, score=1.0)

    try:
        return [episode(record) for record in read_trajectories(folder)]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{folder / TRAJECTORIES} is not as exported ({error!r}): mend it, or export again") from None
