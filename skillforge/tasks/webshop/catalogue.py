"""WebShop's catalogue, built once into a cache: the products in SQLite, and a memory-mapped BM25 index of them."""

from __future__ import annotations

import hashlib
import json
import re
import sqlite3
from contextlib import closing
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import bm25s
import numpy as np
import Stemmer
from tqdm import tqdm

from skillforge.episodes import UserError
from skillforge.tasks.index_cache import find_or_build, index_home, locked
from skillforge.tasks.webshop.products import (
    GET_DATA,
    Instruction,
    Product,
    Sources,
    get,
    read_instructions,
    read_products,
    read_table,
    reading,
    texts,
    with_nouns,
)

CACHE_FORMAT = 2  # raise it after changing what is cached, the search terms included

# As in Lucene's English analyser, "men's", "9.5" and "1,000" are one word each, and so is an emoji.
EMOJI = r"[\xa9\xae\u2122\u2600-\u27bf\u2b50\U0001f300-\U0001faff]"
WORD = re.compile(r"\w+(?:(?:(?<=[a-z])['.:](?=[a-z])|(?<=\d)[.,;'](?=\d))\w+)*|" + EMOJI)
STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
STEMMER = Stemmer.Stemmer("porter")


@lru_cache(maxsize=2**18)
def stem(word: str) -> str:
    """The empty string for a stop word."""
    word = word.removesuffix("'s")
    if word in STOP_WORDS:
        return ""
    if len(word) < 3:
        return word
    return STEMMER.stemWord(word)


def search_terms(text: str) -> list[str]:
    text = text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    stems = map(stem, WORD.findall(text))
    return [term for term in stems if term]


def searched_text(product: Product) -> str:
    options = [f"{name}: {', '.join(values)}" for name, values in product.options.items()]
    return " ".join([product.title, product.description, *product.bullets[:1], *options])


class Document(list[int]):
    """A product's terms, by number. Its `len` is what Lucene keeps of a length in one byte, and bm25s scores by that.

    With the true length, the first page of results differs from the original's about twice as often.
    """

    def __len__(self) -> int:
        length = super().__len__()
        above = max(length - 24, 0)
        lost_bits = max(above.bit_length() - 4, 0)  # of what is above 24, only the four highest bits are kept
        return length - above % 2**lost_bits


def build(sources: Sources, folder: Path) -> None:
    attributes = read_table(sources.attributes)
    human = read_table(sources.human)
    tables: dict[str, list[Any]] = {"asins": [], "prices": [], "synthetic": [], "human": []}
    vocabulary: dict[str, int] = {}
    documents = []
    products = with_nouns(read_products(sources.items), sources.nouns)
    with closing(sqlite3.connect(folder / "products.sqlite")) as database, database:
        database.execute("create table products (number integer primary key, record text)")
        progress = tqdm(products, "indexing", unit=" products", leave=False, disable=None)
        for number, product in enumerate(progress):
            with reading(sources.attributes, f", {product.asin}"):
                entry = get(attributes, product.asin, dict) if product.asin in attributes else {}
                if "attributes" in entry:
                    product.attributes = texts(entry, "attributes")
                if "instruction" in entry:
                    tables["synthetic"] += read_instructions(number, product, [entry], "synthetic")
            if product.asin in human:
                with reading(sources.human, f", {product.asin}"):
                    entries = get(human, product.asin, list)
                    tables["human"] += read_instructions(number, product, entries, "human")
            tables["asins"].append(product.asin)
            tables["prices"].append(product.prices)
            terms = search_terms(searched_text(product))
            term_numbers = [vocabulary.setdefault(term, len(vocabulary)) for term in terms]
            documents.append(Document(term_numbers))
            database.execute("insert into products values (?, ?)", (number, json.dumps(vars(product))))
    if not vocabulary:
        raise UserError(f"{sources.items} has no products to search: {GET_DATA}")
    for name, table in tables.items():
        (folder / f"{name}.json").write_text(json.dumps(table))
    del attributes, human, tables  # building the index is the peak of memory
    index = bm25s.BM25(k1=0.9, b=0.4, method="lucene", csc_backend="scipy")
    index.index((documents, vocabulary), show_progress=False)
    index.save(folder / "index", show_progress=False)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def stamp(*paths: Path) -> str:
    """Changes whenever one of the files does."""
    stats: list[object] = []
    for path in paths:
        if path.exists():
            stat = path.stat()
            stats.append((stat.st_size, stat.st_mtime_ns))
        else:
            stats.append(False)
    return digest((CACHE_FORMAT, stats))


def cached(sources: Sources, home: Path) -> Path:
    """The cache of the files as they are now. It is built if need be, and appears whole or not at all."""
    data = stamp(sources.items, sources.attributes, sources.human)

    def name() -> str:
        return f"{data}-{stamp(sources.nouns)}"  # the nouns are stamped anew, as a build may add to them

    return find_or_build(home, name, partial(build, sources))


class Catalogue:
    """Products are known by their number, which is their place in the file."""

    def __init__(self, sources: Sources, goals: str) -> None:
        home = index_home("webshop", digest(sources.items.absolute()))
        try:
            with locked(home):
                folder = cached(sources, home)
            self.asins: list[str] = json.loads((folder / "asins.json").read_text())
            self.prices: list[list[float]] = json.loads((folder / "prices.json").read_text())
            rows = json.loads((folder / f"{goals}.json").read_text())
            self.instructions = [Instruction(*row) for row in rows]
            self.index = bm25s.BM25.load(folder / "index", mmap=True, show_progress=False)
            address = (folder / "products.sqlite").absolute().as_uri()
            self.database = sqlite3.connect(f"{address}?mode=ro&immutable=1", uri=True, check_same_thread=False)
            self.product(len(self.asins) - 1)  # a damaged file should fail here, and not in an episode
        except UserError:
            raise
        except (OSError, EOFError, ValueError, sqlite3.Error) as error:
            remedy = "delete it, or set XDG_CACHE_HOME to a writable folder with room"
            raise UserError(f"cannot use the cache {home} ({error}): {remedy}") from None

    def product(self, number: int) -> Product:
        (record,) = self.database.execute("select record from products where number = ?", (number,)).fetchone()
        return Product(**json.loads(record))

    def search(self, query: str, count: int = 50) -> list[int]:
        """The best products that share a term with the query. Equal scores go by asin, as in the original."""
        terms = search_terms(query)
        if not terms:
            return []
        scores = self.index.get_scores(terms)
        hits = np.flatnonzero(scores > 0)
        if len(hits) > count:
            lowest_kept = np.partition(scores[hits], -count)[-count]
            hits = hits[scores[hits] >= lowest_kept]
        ranked = sorted(hits.tolist(), key=lambda number: (-scores[number], self.asins[number]))
        return ranked[:count]
