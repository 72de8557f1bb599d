"""Two ways to find passages: a local BM25 index over a corpus, and a client for a retrieval server."""

from __future__ import annotations

import functools
import json
import os
import re
import shutil
import sys
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import bm25s
import numpy as np
import Stemmer
import urllib3
from filelock import FileLock

from skillforge import files
from skillforge.errors import UserError
from skillforge.tasks.questions import digest, field, find_files, json_rows

INDEX_FORMAT = 1  # raise it whenever the same corpus would give another index
MAX_CORPUS_BYTES = 4 * 2**30
PASSAGE_WORDS = 100  # as in wiki-18
DOCUMENTS = (".txt", ".md", ".markdown")
STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
STEMMER = Stemmer.Stemmer("english", 0)
PROTOCOLS = ("search-r1", "skillrl")
RETRIES, BACKOFF_SECONDS, CONCURRENT_CALLS = 3, 1.0, 16


class Passage(NamedTuple):
    id: str
    title: str
    text: str

    @classmethod
    def from_contents(cls, id: object, contents: str) -> Passage:
        """FlashRAG's `contents` is the quoted title, a newline and the text."""
        title, newline, text = contents.partition("\n")
        return cls(str(id), re.sub(r'^"(.*)"$', r"\1", title.strip()), text) if newline else cls(str(id), "", contents)


class Retriever(Protocol):
    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        """For each query at most k passages, the best first."""


def is_passage_file(path: Path) -> bool:
    first = next((row for _, row in json_rows(path)), {}) if path.suffix.lower() == ".jsonl" else {}
    return ("contents" in first or "text" in first) and "question" not in first


def corpus_files(corpus: Path) -> list[Path]:
    """A folder's passage files, or else its documents. The README that comes with a download is not a document."""
    found = find_files(corpus, (".jsonl", *DOCUMENTS))
    documents = [path for path in found if path.suffix.lower() in DOCUMENTS and path != corpus / "README.md"]
    return [path for path in found if is_passage_file(path)] or documents


def read_passages(path: Path) -> Iterator[Passage]:
    if path.suffix.lower() in DOCUMENTS:
        yield from chunk(path)
        return
    for place, row in json_rows(path):
        id, text = row.get("id", place), row.get("contents", row.get("text"))
        if not isinstance(text, str):
            raise UserError(f"{path}, {place}: the passage has no text; put it under `contents`")
        title = field(row, ["title"]) or ""
        yield Passage.from_contents(id, text) if "contents" in row else Passage(str(id), str(title), text)


def chunk(path: Path) -> Iterator[Passage]:
    """Passages of whole sentences where they fit, each titled with the document's opening heading or file name."""
    text = files.read_text(path).strip()
    heading = re.match(r"#+ +(.+)", text)
    passages: list[list[str]] = [[]]
    for sentence in re.split(r"(?<=[.!?])\s+|\n\s*\n", text):
        words = sentence.split()
        for start in range(0, len(words), PASSAGE_WORDS):
            piece = words[start : start + PASSAGE_WORDS]
            if len(passages[-1]) + len(piece) > PASSAGE_WORDS:
                passages.append([])
            passages[-1] += piece
    for number, words in enumerate(filter(None, passages), 1):
        yield Passage(f"{path.name}#{number}", heading[1] if heading else path.stem, " ".join(words))


def index_words(text: str) -> list[str]:
    """Lower-cased, without accents and stop words."""
    unaccented = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text.lower()))
    return [word for word in re.findall(r"[^\W_]+", unaccented) if word not in STOP_WORDS]


def term(word: str) -> int:
    """A 64-bit hash of the stem. Numbers can be memory-mapped, where a vocabulary would be loaded by every rank."""
    return int(digest(STEMMER.stemWord(word)), 16)


def build_index(paths: Sequence[Path], folder: Path) -> None:
    columns: dict[int, int] = {}
    column = functools.cache(lambda word: columns.setdefault(term(word), len(columns)))
    rows, offsets = [], [0]
    with (folder / "passages.jsonl").open("wb") as store:
        for path in paths:
            for passage in read_passages(path):
                rows.append(array("i", map(column, index_words(f"{passage.title} {passage.text}"))))
                line = json.dumps(passage, ensure_ascii=False) + "\n"
                offsets.append(offsets[-1] + store.write(line.encode(errors="replace")))
    if not columns:
        raise UserError(f"there are no words to search in {paths[0]}: check the corpus")
    np.save(folder / "offsets.npy", offsets)
    np.save(folder / "terms.npy", np.array(sorted(columns), dtype=np.uint64))
    np.save(folder / "columns.npy", [columns[key] for key in sorted(columns)])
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
        state = [(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()]
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "skillforge" / "search"
        home = cache / digest(str(corpus.resolve()))
        self.folder = home / digest(repr([INDEX_FORMAT, state]))
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with FileLock(home.with_suffix(".lock")):  # one rank builds, and the others wait for it
                if not self.folder.exists():
                    print(f"Indexing {corpus} into {home}", file=sys.stderr)
                    shutil.rmtree(home, ignore_errors=True)  # an outdated index, or an interrupted one
                    (home / "partial").mkdir(parents=True)
                    build_index(paths, home / "partial")
                    (home / "partial").rename(self.folder)
                self.load()
        except OSError as error:
            raise UserError(f"cannot keep an index in {home} ({error}): delete it, or set XDG_CACHE_HOME") from None

    def load(self) -> None:
        self.bm25 = bm25s.BM25.load(self.folder, mmap=True, load_vocab=False)
        self.store = np.memmap(self.folder / "passages.jsonl", mode="r")
        self.offsets, self.terms, self.columns = (
            np.load(self.folder / f"{name}.npy", mmap_mode="r") for name in ("offsets", "terms", "columns")
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, place: int) -> Passage:
        place = range(len(self))[place]
        return Passage(*json.loads(self.store[self.offsets[place] : self.offsets[place + 1]].tobytes()))

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        return [self.best(query, k) for query in queries]

    def best(self, query: str, k: int) -> list[Passage]:
        """Only passages that share a word with the query. Ties go to the earlier one."""
        terms = np.array(sorted({term(word) for word in index_words(query)}), dtype=np.uint64)
        places = np.searchsorted(self.terms, terms).clip(max=len(self.terms) - 1)
        scores = self.bm25.get_scores_from_ids(self.columns[places[self.terms[places] == terms]])
        found: list[Passage] = []
        while len(found) < k and scores[top := int(scores.argmax())] > 0:
            found.append(self[top])
            scores[top] = 0
        return found


class Server:
    """A retrieval server. It is tried at once, so that a wrong URL or protocol shows before any long work."""

    def __init__(self, url: str, protocol: str = "search-r1", timeout: float = 60) -> None:
        if protocol not in PROTOCOLS:
            raise UserError(f"there is no protocol {protocol!r}: use {' or '.join(PROTOCOLS)}")
        parts = re.fullmatch(r"(https?://[^/@?#\s]+)(/[^?#\s]*)?", url)
        if not parts:  # the URL is not quoted, as it may hold a password
            raise UserError("write the retriever's URL as in http://localhost:8000/retrieve, without password or query")
        self.url, self.protocol = f"{parts[1]}/retrieve" if parts[2] in (None, "/") else url, protocol
        self.pool = urllib3.PoolManager(maxsize=CONCURRENT_CALLS, timeout=timeout)
        self.retries = urllib3.Retry(0)
        self.search(["test"], 1)
        self.retries = urllib3.Retry(
            RETRIES,
            allowed_methods=["POST"],
            status_forcelist=[429, 500, 502, 503, 504],
            backoff_factor=BACKOFF_SECONDS,
            respect_retry_after_header=False,  # the wait has to stay bounded
        )

    def search(self, queries: Sequence[str], k: int) -> list[list[Passage]]:
        if self.protocol == "search-r1":
            return self.post({"queries": list(queries)}, len(queries), k) if queries else []
        with ThreadPoolExecutor(CONCURRENT_CALLS) as threads:  # SkillRL's server takes one query a request
            return list(threads.map(lambda query: self.post({"query": query}, 1, k)[0], queries))

    def post(self, request: dict[str, Any], count: int, k: int) -> list[list[Passage]]:
        body = request | {"topk": k, "return_scores": True}
        try:
            response = self.pool.request("POST", self.url, json=body, retries=self.retries, redirect=False)
            if response.status != 200:
                raise ValueError(f"HTTP status {response.status}")
            return read_results(response.data, count, k)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            cause = getattr(error, "reason", None) or error
            remedy = f"check that it is up and speaks protocol={self.protocol}; --resume continues a run"
            raise UserError(f"the retriever at {self.url} failed ({cause}): {remedy}") from None


def read_results(reply: bytes, count: int, k: int) -> list[list[Passage]]:
    try:
        documents = [[hit["document"] for hit in hits[:k]] for hits in json.loads(reply)["result"]]
        results = [[Passage.from_contents(x.get("id", ""), x["contents"]) for x in found] for found in documents]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"its reply is not a list of results: {reply[:80]!r}") from None
    if len(results) != count:  # there is no telling which query was left out
        raise ValueError(f"{len(results)} results for {count} queries")
    return results
