"""Passages, and two ways to find them: a BM25 index kept on disk, and a retrieval server."""

from __future__ import annotations

import functools
import json
import re
import sys
import unicodedata
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import bm25s
import numpy as np
import regex
import Stemmer
import urllib3

from skillforge import files
from skillforge.episodes import UserError
from skillforge.tasks.index_cache import find_or_build, index_home, locked
from skillforge.tasks.questions import digest
from skillforge.tasks.tables import find_files, read_jsonl
from skillforge.text import LETTER, RUN, STOPS, WORD, pairs

# --- Passages, read from passage files or cut from documents ---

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
    for record in read_jsonl(path):
        return (record.has("contents") or record.has("text")) and not record.has("question")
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
    for record in read_jsonl(path):
        passage_id = record.cells.get("id", record.place)
        text = record.cells.get("contents", record.get("text"))
        if not isinstance(text, str):
            raise UserError(f"{path}, {record.place}: the passage has no text; put it under `contents`")
        if record.has("contents"):
            yield Passage.from_contents(passage_id, text)
        else:
            yield Passage(str(passage_id), str(record.get("title") or ""), text)


def chunk(path: Path) -> Iterator[Passage]:
    """Passages of whole sentences where they fit, each titled with the document's opening heading or file name."""
    text = files.read_text(path).strip()
    heading = re.match(r"#+ +(.+)", text)
    title = heading[1].strip() if heading else path.stem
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


# --- The local index ---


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


# --- A retrieval server, in the protocol of Search-R1 or of SkillRL ---


PROTOCOLS = ("search-r1", "skillrl")
RETRIES = 3
BACKOFF_SECONDS = 1.0
CONCURRENT_CALLS = 16


class Server:
    """A retrieval server. It is tried at once, so that a wrong URL or protocol shows before any long work."""

    def __init__(self, url: str, protocol: str = "search-r1", timeout: float = 60) -> None:
        if protocol not in PROTOCOLS:
            raise UserError(f"there is no protocol {protocol!r}: use {' or '.join(PROTOCOLS)}")
        parts = re.fullmatch(r"(https?://[^/@?#\s]+)(/[^?#\s]*)?", url)
        if not parts:  # the URL is not quoted, as it may hold a password
            raise UserError("write the retriever's URL as in http://localhost:8000/retrieve, without password or query")
        host, path = parts.groups()
        self.url = f"{host}/retrieve" if path in (None, "/") else url
        self.protocol = protocol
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
        if not queries:
            return []
        if self.protocol == "search-r1":
            return self._post_alone({"queries": list(queries)}, len(queries), k)

        def ask(query: str) -> list[Passage]:
            return self.post({"query": query}, 1, k)[0]

        with ThreadPoolExecutor(CONCURRENT_CALLS) as threads:  # SkillRL's server takes one query a request
            return list(threads.map(ask, queries))

    def _post_alone(self, request: dict[str, Any], count: int, k: int) -> list[list[Passage]]:
        """Search-R1's server answers each call in a thread, and its GPU index is not thread-safe: ranks take turns."""
        home = index_home("search", f"server-{digest(self.url)}")
        try:
            with locked(home):
                return self.post(request, count, k)
        except OSError as error:
            raise UserError(f"cannot keep a lock in {home.parent} ({error}): set XDG_CACHE_HOME") from None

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
    results = []
    try:
        for hits in json.loads(reply)["result"]:
            passages = []
            for hit in hits[:k]:
                document = hit["document"]
                passages.append(Passage.from_contents(document.get("id", ""), document["contents"]))
            results.append(passages)
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"its reply is not a list of results: {reply[:80]!r}") from None
    if len(results) != count:  # there is no telling which query was left out
        raise ValueError(f"{len(results)} results for {count} queries")
    return results
