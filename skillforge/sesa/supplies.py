"""What self-play keeps between steps: the questions and failures that wait, and the targets to ask about."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path

from skillforge import files
from skillforge.episodes import UserError
from skillforge.sesa.cards import Failure
from skillforge.sesa.posing import Question
from skillforge.tasks.search.benchmark import Corpus
from skillforge.tasks.search.retrievers import LocalIndex


@dataclass
class Waiting:
    """What a checkpoint holds besides the weights and the bank."""

    buffer: list[Question] = field(default_factory=list)
    queue: list[Failure] = field(default_factory=list)

    @classmethod
    def load(cls, checkpoint: Path) -> Waiting:
        state = files.read_json(checkpoint / "state.json")
        buffer = [Question(**record) for record in state["buffer"]]
        queue = [Failure(**record) for record in state["queue"]]
        return cls(buffer, queue)


def read_targets(corpus: Corpus, path: Path | None) -> list[str]:
    if path:
        names = files.read_text(path).splitlines()
    elif isinstance(corpus.retriever, LocalIndex):
        index = corpus.retriever
        # A title such as "Titanic (1997 film)" stands for the answer Titanic.
        names = [re.sub(r" \([^()]*\)$", "", index[place].title) for place in range(len(index))]
    else:
        raise UserError("a retrieval server does not list its titles: give --targets, a file with one answer a line")
    targets = list(dict.fromkeys(name.strip() for name in names if name.strip()))
    if not targets:
        raise UserError(f"{path or 'the corpus'} has no titles to ask about: give --targets, with one answer a line")
    return targets
