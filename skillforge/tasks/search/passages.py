"""A corpus's passages, read from passage files or cut from documents."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import regex

from skillforge import files
from skillforge.episodes import UserError
from skillforge.tasks.question_files import field, find_files, json_rows
from skillforge.text import LETTER, STOPS

PASSAGE_WORDS = 100  # as in wiki-18
DOCUMENTS = (".txt", ".md", ".markdown")
_WORD = regex.compile(rf"(?:{LETTER.pattern}){{1,2}}\p{{P}}* ?|(?:(?!{LETTER.pattern})\S)+ ?")


class Passage(NamedTuple):
    id: str
    title: str
    text: str

    @classmethod
    def from_contents(cls, id: object, contents: str) -> Passage:
        """FlashRAG's `contents` is the quoted title, a newline and the text."""
        title, newline, text = contents.partition("\n")
        if not newline:
            return cls(str(id), "", contents)
        unquoted = re.sub(r'^"(.*)"$', r"\1", title.strip())
        return cls(str(id), unquoted, text)


def is_passage_file(path: Path) -> bool:
    """Its first row decides."""
    if path.suffix.lower() != ".jsonl":
        return False
    for _, row in json_rows(path):
        has_text = "contents" in row or "text" in row
        return has_text and "question" not in row
    return False


def corpus_files(corpus: Path) -> list[Path]:
    """A folder's passage files, or else its documents. The README that comes with a download is not a document."""
    found = find_files(corpus, (".jsonl", *DOCUMENTS))
    passage_files = [path for path in found if is_passage_file(path)]
    if passage_files:
        return passage_files
    return [path for path in found if path.suffix.lower() in DOCUMENTS and path != corpus / "README.md"]


def read_passages(path: Path) -> Iterator[Passage]:
    if path.suffix.lower() in DOCUMENTS:
        yield from chunk(path)
        return
    for place, row in json_rows(path):
        passage_id = row.get("id", place)
        text = row.get("contents", row.get("text"))
        if not isinstance(text, str):
            raise UserError(f"{path}, {place}: the passage has no text; put it under `contents`")
        if "contents" in row:
            yield Passage.from_contents(passage_id, text)
        else:
            title = field(row, ["title"]) or ""
            yield Passage(str(passage_id), str(title), text)


def chunk(path: Path) -> Iterator[Passage]:
    """Passages of whole sentences where they fit, each titled with the document's opening heading or file name."""
    text = files.read_text(path).strip()
    heading = re.match(r"#+ +(.+)", text)
    title = heading[1] if heading else path.stem
    passages: list[list[str]] = [[]]  # the words of each
    for sentence in re.split(rf"(?<=[.!?])\s+|(?<=[{STOPS}])|\n\s*\n", text):
        words = _WORD.findall(" ".join(sentence.split()) + " ")  # two letters of a script without spaces count as one
        for start in range(0, len(words), PASSAGE_WORDS):
            piece = words[start : start + PASSAGE_WORDS]
            if len(passages[-1]) + len(piece) > PASSAGE_WORDS:
                passages.append([])
            passages[-1] += piece
    for number, words in enumerate(passages, 1):
        if words:  # an empty document has no passage
            yield Passage(f"{path.name}#{number}", title, "".join(words).strip())
