"""What a retriever has to do, and the built-in one: a BM25 index of a corpus, kept on disk. server.py has the other."""

from __future__ import annotations

import functools
import json
import re
import sys
import unicodedata
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import bm25s
import numpy as np
import Stemmer

from skillforge.episodes import UserError
from skillforge.tasks.index_cache import find_or_build, index_home, locked
from skillforge.tasks.questions import digest
from skillforge.tasks.search.passages import Passage, corpus_files, read_passages
from skillforge.text import RUN, WORD, pairs

INDEX_FORMAT = 2  # raise it whenever the same corpus would give another index
MAX_CORPUS_BYTES = 4 * 2**30
STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
STEMMER = Stemmer.Stemmer("english", 0)


class Retriever(Protocol):
    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """For each query at most k passages, the best first."""


def index_words(text: str) -> list[str]:
    """Lower-cased, without accents and stop words."""
    decomposed = unicodedata.normalize("NFKD", text.lower())
    unaccented = re.sub("[\u0300-\u036f]", "", decomposed)
    if not unaccented.isascii():  # a script without spaces is indexed by pairs of letters
        unaccented = RUN.sub(pairs, unicodedata.normalize("NFC", unaccented))
    return [word for word in WORD.findall(unaccented.replace("_", " ")) if word not in STOP_WORDS]


def term(word: str) -> int:
    """A 64-bit hash of the stem. Numbers can be memory-mapped, where a vocabulary would be loaded by every rank."""
    return int(digest(STEMMER.stemWord(word)), 16)


def build_index(paths: Sequence[Path], folder: Path) -> None:
    columns: dict[int, int] = {}  # term -> its column in the matrix of scores

    @functools.cache
    def column_of(word: str) -> int:
        return columns.setdefault(term(word), len(columns))

    rows = []  # for each passage, the columns of its words
    offsets = [0]  # where each passage starts in the store, and where the last one ends
    with (folder / "passages.jsonl").open("wb") as store:
        for path in paths:
            for passage in read_passages(path):
                words = index_words(f"{passage.title} {passage.text}")
                rows.append(array("i", map(column_of, words)))
                line = json.dumps(passage, ensure_ascii=False) + "\n"
                written = store.write(line.encode(errors="replace"))
                offsets.append(offsets[-1] + written)
    if not columns:
        raise UserError(f"there are no words to search in {paths[0]}: check the corpus")
    terms = sorted(columns)
    np.save(folder / "offsets.npy", offsets)
    np.save(folder / "terms.npy", np.array(terms, dtype=np.uint64))
    np.save(folder / "columns.npy", [columns[key] for key in terms])
    bm25 = bm25s.BM25(k1=0.9, b=0.4, csc_backend="scipy")  # Anserini's settings for passages
    bm25.index((rows, columns), create_empty_token=False, show_progress=False)
    bm25.vocab_dict = {}
    bm25.save(folder, show_progress=False)


class LocalIndex:
    """BM25 over a passage file or a folder of documents. It is also the sequence of its passages."""

    def __init__(self, corpus: Path) -> None:
        paths = corpus_files(corpus)
        if not paths:
            remedy = "give corpus= a .jsonl file of `id` and `contents` or a folder of .txt or .md files"
            raise UserError(f"there are no passages in {corpus}: in --env-options, {remedy}, or retriever= a URL")
        stats = {str(path.resolve()): path.stat() for path in paths}
        if sum(stat.st_size for stat in stats.values()) > MAX_CORPUS_BYTES:
            limit = f"the local index's limit of {MAX_CORPUS_BYTES >> 30} GB"
            raise UserError(f"{corpus} is over {limit}: serve it, and use --env-options retriever=URL")
        state = [(path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for path, stat in stats.items()]
        name = digest(repr([INDEX_FORMAT, state]))
        home = index_home("search", digest(str(corpus.resolve())))

        def build(folder: Path) -> None:
            print(f"Indexing {corpus} into {home}", file=sys.stderr)
            build_index(paths, folder)

        try:
            with locked(home):
                self.folder = find_or_build(home, lambda: name, build)
                self.load()
        except OSError as error:
            raise UserError(f"cannot keep an index in {home} ({error}): delete it, or set XDG_CACHE_HOME") from None

    def load(self) -> None:
        self.bm25 = bm25s.BM25.load(self.folder, mmap=True, load_vocab=False)
        self.store = np.memmap(self.folder / "passages.jsonl", mode="r")
        self.offsets = np.load(self.folder / "offsets.npy", mmap_mode="r")
        self.terms = np.load(self.folder / "terms.npy", mmap_mode="r")
        self.columns = np.load(self.folder / "columns.npy", mmap_mode="r")

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, place: int) -> Passage:
        place = range(len(self))[place]  # as in a list: -1 is the last, and beyond the end is an IndexError
        start = self.offsets[place]
        end = self.offsets[place + 1]
        line = self.store[start:end].tobytes()
        return Passage(*json.loads(line))

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        return [self.best(query, k) for query in queries]

    def best(self, query: str, k: int) -> list[Passage]:
        """Only passages that share a word with the query. Ties go to the earlier one."""
        distinct = {term(word) for word in index_words(query)}
        terms = np.array(sorted(distinct), dtype=np.uint64)
        places = np.searchsorted(self.terms, terms).clip(max=len(self.terms) - 1)
        known = self.terms[places] == terms  # the place of a term that the corpus lacks holds another
        scores = self.bm25.get_scores_from_ids(self.columns[places[known]])
        found: list[Passage] = []
        while len(found) < k:
            top = int(scores.argmax())
            if scores[top] <= 0:
                break
            found.append(self[top])
            scores[top] = 0
        return found
