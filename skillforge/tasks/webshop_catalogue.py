"""WebShop's data files, read once into a cache: the products in SQLite, and a memory-mapped BM25 index of them."""

from __future__ import annotations

import hashlib
import json
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import bm25s
import numpy as np
import Stemmer
from filelock import FileLock
from tqdm import tqdm

from skillforge import files
from skillforge.errors import UserError

CACHE_FORMAT = 2  # raise it after changing what is cached, the search terms included
MAX_ITEMS_BYTES, MAX_TABLE_BYTES = 20 * 10**9, 2 * 10**9  # the full product file is about 5 GB
MAX_PRODUCT_CHARACTERS = 2**22
GET_DATA = "download WebShop's files as docs/webshop.md says, or set --data"
PUNCTUATION = re.compile(r"\s*([\[,\]]?)\s*")
LEVEL_MARK = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"

# As in Lucene's English analyser, "men's", "9.5" and "1,000" are one word each, and so is an emoji.
EMOJI = r"[\xa9\xae\u2122\u2600-\u27bf\u2b50\U0001f300-\U0001faff]"
WORD = re.compile(r"\w+(?:(?:(?<=[a-z])['.:](?=[a-z])|(?<=\d)[.,;'](?=\d))\w+)*|" + EMOJI)
STOP_WORDS = frozenset(bm25s.stopwords.STOPWORDS_EN)
STEMMER = Stemmer.Stemmer("porter")


@dataclass
class Product:
    asin: str
    title: str
    description: str
    bullets: list[str]
    prices: list[float]  # one, or the two ends of a range
    options: dict[str, list[str]]
    category: str
    query: str
    levels: list[str]  # of `product_category`
    attributes: list[str] = field(default_factory=list)
    nouns: list[str] = field(default_factory=list)


class Instruction(NamedTuple):
    """What a shopper asks of one product. A synthetic one has all its options, a human one the values it names."""

    product: int
    category: str
    text: str
    attributes: list[str]
    options: dict[str, list[str]] | list[str]


class Sources(NamedTuple):
    items: Path
    attributes: Path
    human: Path
    nouns: Path


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()


def find_sources(data: Path | None) -> Sources:
    """`data` is a product file, or a folder whose smallest product file is meant."""
    items = Path(data or cache_home() / "webshop").expanduser()
    if not items.is_file():
        if not (found := sorted(path for path in items.glob("items_shuffle*.json") if path.is_file())):
            raise UserError(f"no items_shuffle*.json in {items}: {GET_DATA}")
        items = min(found, key=lambda path: path.stat().st_size)
    if not items.name.startswith("items_shuffle"):
        raise UserError(f"{items} is not named like a product file: give an items_shuffle*.json, or its folder")
    names = items.name.replace("items_shuffle", "items_ins_v2"), "items_human_ins.json", "title_nouns.json"
    sources = Sources(items, *map(items.with_name, names))
    if not sources.attributes.is_file():
        raise UserError(f"{sources.attributes} is missing: {GET_DATA}")
    for path in sources:
        limit = MAX_ITEMS_BYTES if path == items else MAX_TABLE_BYTES
        if path.exists() and path.stat().st_size > limit:
            raise UserError(f"{path} is over the limit of {limit // 10**9} GB: check that it is the right file")
    return sources


@contextmanager
def reading(path: Path, place: str = "") -> Iterator[None]:
    """Turn whatever is wrong with a file into one line."""
    try:
        yield
    except UserError:
        raise
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}): check the path") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text: save it again as UTF-8") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}{place}: {error}; mend it, or download the file again") from None


def read_table(path: Path) -> dict[str, Any]:
    """A map from asin to anything. An absent file is an empty map."""
    with reading(path):
        table = files.parse_json(path.read_text(encoding="utf-8-sig"), path) if path.exists() else {}
        if not isinstance(table, dict):
            raise ValueError("it is not a map from asin to entry")
        return table


def read_list(path: Path) -> Iterator[tuple[int, Any]]:
    """A JSON list's entries, numbered from 1, a few megabytes at a time: parsed whole, 5 GB would fill the memory."""
    decoder, text, at, lines, number = json.JSONDecoder(), "", 0, 0, 0
    with reading(path), path.open(encoding="utf-8-sig") as file:
        while True:
            if len(text) - at < MAX_PRODUCT_CHARACTERS and (more := file.read(MAX_PRODUCT_CHARACTERS)):
                text, at, lines = text[at:] + more, 0, lines + text.count("\n", 0, at)
            mark = PUNCTUATION.match(text, at)
            assert mark  # the pattern also matches nothing
            if number and mark[1] == "]" and mark.end() == len(text):
                return
            number += 1
            try:
                if mark[1] != (expected := "[" if number == 1 else ","):
                    raise json.JSONDecodeError(f"Expecting {expected!r}", text, mark.start(1))
                entry, at = decoder.raw_decode(text, mark.end())
            except json.JSONDecodeError as error:
                place = f"line {lines + error.lineno}, at product {number}"
                raise ValueError(f"not a JSON list of products ({place}: {error.msg})") from None
            yield number, entry


def get(record: Any, key: str, kind: Any = str) -> Any:
    """A field of the right kind, or ValueError. Null counts as empty text."""
    if not isinstance(record, dict) or key not in record:
        raise ValueError(f"it has no {key!r}")
    value = "" if record[key] is None else record[key]
    if not isinstance(value, kind):
        raise ValueError(f"its {key!r} cannot be {value!r:.40}")
    return value


def texts(record: Any, key: str) -> list[str]:
    value = get(record, key, str | list)
    values = [value] if value and isinstance(value, str) else list(value)
    if not all(isinstance(text, str) for text in values):
        raise ValueError(f"its {key!r} is not a list of texts")
    return values


def read_prices(pricing: str) -> list[float]:
    amounts = re.findall(r"\$\s*(\d*\.?\d+)", pricing.replace(",", ""))
    if pricing.strip() and not amounts:
        raise ValueError(f"its 'pricing' has no dollar amount: {pricing!r:.40}")
    return [float(amount) for amount in amounts[:2]] or [100.0]


def read_options(record: Any) -> dict[str, list[str]]:
    groups = get(record, "customization_options", dict) if record.get("customization_options") else {}
    return {
        name.strip().lower(): [get(x, "value").strip().replace("/", " | ").lower() for x in get(groups, name, list)]
        for name in groups
        if groups[name]
    }


def read_products(path: Path) -> Iterator[Product]:
    seen = {"nan"}
    for number, record in read_list(path):
        with reading(path, f", product {number}"):
            asin = get(record, "asin")
            if asin in seen or len(asin) > 10:  # the original shop drops these too
                continue
            seen.add(asin)
            product = Product(
                asin=asin,
                title=get(record, "name"),
                description=get(record, "full_description"),
                bullets=texts(record, "small_description") or [""],
                prices=read_prices(get(record, "pricing") if record.get("pricing") else ""),
                options=read_options(record),
                category=get(record, "category"),
                query=get(record, "query").strip().lower(),
                levels=[level.strip() for level in get(record, "product_category").split(LEVEL_MARK)],
            )
        yield product


def load_tagger(nouns: Path, asin: str) -> Any:
    try:
        import spacy

        return spacy.load("en_core_web_sm", exclude=["parser", "ner", "lemmatizer"])
    except (ImportError, OSError):
        remedy = "run `pip install spacy && python -m spacy download en_core_web_sm` in this environment"
        raise UserError(f"scoring needs the nouns of each title, and {nouns} lacks {asin}: {remedy}") from None


def with_nouns(products: Iterator[Product], path: Path) -> Iterator[Product]:
    """Take each title's nouns from the file. spaCy finds those that it lacks, and they are added to it."""
    nouns, tagger = read_table(path), None
    while batch := list(islice(products, 1000)):
        if lacking := [product for product in batch if product.asin not in nouns]:
            tagger = tagger or load_tagger(path, lacking[0].asin)
            for product, words in zip(lacking, tagger.pipe(product.title for product in lacking), strict=True):
                nouns[product.asin] = [word.text.lower() for word in words if word.pos_ in ("NOUN", "PROPN")]
        with reading(path):
            for product in batch:
                product.nouns = texts(nouns, product.asin)
        yield from batch
    if tagger:
        with suppress(UserError):  # the folder may be read-only, and the cache has them anyway
            files.write_text(path, json.dumps(nouns))


@lru_cache(maxsize=2**18)
def stem(word: str) -> str:
    """The empty string for a stop word."""
    word = word.removesuffix("'s")
    return "" if word in STOP_WORDS else word if len(word) < 3 else STEMMER.stemWord(word)


def search_terms(text: str) -> list[str]:
    words = WORD.findall(text.lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))
    return list(filter(None, map(stem, words)))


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
        return length - above % 2 ** max(above.bit_length() - 4, 0)


def read_instructions(number: int, product: Product, entries: list[Any], kind: str) -> Iterator[Instruction]:
    for entry in entries:
        text = get(entry, "instruction")
        if text and (attributes := texts(entry, "instruction_attributes")):
            if kind == "human":
                yield Instruction(
                    number, product.category, text.strip("."), attributes, texts(entry, "instruction_options")
                )
            else:
                yield Instruction(number, product.category, text, attributes, product.options)


def build(sources: Sources, folder: Path) -> None:
    attributes, human = read_table(sources.attributes), read_table(sources.human)
    tables: dict[str, list[Any]] = {"asins": [], "prices": [], "synthetic": [], "human": []}
    vocabulary: dict[str, int] = {}
    documents = []
    products = with_nouns(read_products(sources.items), sources.nouns)
    with closing(sqlite3.connect(folder / "products.sqlite")) as database, database:
        database.execute("create table products (number integer primary key, record text)")
        for number, product in enumerate(tqdm(products, "indexing", unit=" products", leave=False, disable=None)):
            with reading(sources.attributes, f", {product.asin}"):
                entry = get(attributes, product.asin, dict) if product.asin in attributes else {}
                product.attributes = texts(entry, "attributes") if "attributes" in entry else []
                if "instruction" in entry:
                    tables["synthetic"] += read_instructions(number, product, [entry], "synthetic")
            if product.asin in human:
                with reading(sources.human, f", {product.asin}"):
                    tables["human"] += read_instructions(number, product, get(human, product.asin, list), "human")
            tables["asins"].append(product.asin)
            tables["prices"].append(product.prices)
            terms = search_terms(searched_text(product))
            documents.append(Document(vocabulary.setdefault(term, len(vocabulary)) for term in terms))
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
    stats = [path.exists() and (path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return digest((CACHE_FORMAT, stats))


def cached(sources: Sources, home: Path) -> Path:
    """The cache of the files as they are now. It is built if need be, and appears whole or not at all."""
    data = stamp(sources.items, sources.attributes, sources.human)
    folder = home / f"{data}-{stamp(sources.nouns)}"
    if not folder.is_dir():
        shutil.rmtree(home, ignore_errors=True)  # older data, or a build that was killed
        (partial := home / "partial").mkdir(parents=True)
        build(sources, partial)
        folder = partial.rename(home / f"{data}-{stamp(sources.nouns)}")  # the build may have added nouns
    return folder


class Catalogue:
    """Products are known by their number, which is their place in the file."""

    def __init__(self, sources: Sources, goals: str) -> None:
        home = cache_home() / "skillforge" / "webshop" / digest(sources.items.absolute())
        try:
            home.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(home.with_suffix(".lock")):  # of ranks that start together, one builds and the rest wait
                folder = cached(sources, home)
            self.asins: list[str] = json.loads((folder / "asins.json").read_text())
            self.prices: list[list[float]] = json.loads((folder / "prices.json").read_text())
            self.instructions = [Instruction(*row) for row in json.loads((folder / f"{goals}.json").read_text())]
            self.index = bm25s.BM25.load(folder / "index", mmap=True, show_progress=False)
            address = f"{(folder / 'products.sqlite').absolute().as_uri()}?mode=ro&immutable=1"
            self.database = sqlite3.connect(address, uri=True, check_same_thread=False)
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
        if not (terms := search_terms(query)):
            return []
        scores = self.index.get_scores(terms)
        hits = np.flatnonzero(scores > 0)
        if len(hits) > count:
            hits = hits[scores[hits] >= np.partition(scores[hits], -count)[-count]]
        return sorted(hits.tolist(), key=lambda number: (-scores[number], self.asins[number]))[:count]
