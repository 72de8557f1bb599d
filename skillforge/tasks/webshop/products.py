"""WebShop's data files: finding them, reading their products and instructions, and saying what is wrong with one."""

from __future__ import annotations

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import ijson

from skillforge import files
from skillforge.episodes import Unavailable, UserError
from skillforge.tasks.index_cache import cache_home

MAX_ITEMS_BYTES = 20 * 10**9  # the full product file is about 5 GB
MAX_TABLE_BYTES = 2 * 10**9
MAX_PRODUCT_CHARACTERS = 2**22
_PIECE_CHARACTERS = 2**16  # read at a time
_MAX_DEPTH = 1000  # of brackets within brackets, about where Python's own parser gives up
GET_DATA = "download WebShop's files as docs/webshop.md says, or set --data"


class Sources(NamedTuple):
    items: Path
    attributes: Path
    human: Path
    nouns: Path


def find_sources(data: Path | None) -> Sources:
    """`data` is a product file, or a folder whose smallest product file is meant."""
    items = Path(data or cache_home() / "webshop").expanduser()
    if not items.is_file():
        found = sorted(path for path in items.glob("items_shuffle*.json") if path.is_file())
        if not found:
            raise Unavailable(f"no items_shuffle*.json in {items}: {GET_DATA}")
        items = min(found, key=lambda path: path.stat().st_size)
    if not items.name.startswith("items_shuffle"):
        raise UserError(f"{items} is not named like a product file: give an items_shuffle*.json, or its folder")
    sources = Sources(
        items=items,
        attributes=items.with_name(items.name.replace("items_shuffle", "items_ins_v2")),
        human=items.with_name("items_human_ins.json"),
        nouns=items.with_name("title_nouns.json"),
    )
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
        raise UserError(f"{path}{place}: {error}; fix it, or download the file again") from None


def read_table(path: Path) -> dict[str, Any]:
    """A map from asin to anything. An absent file is an empty map."""
    with reading(path):
        table = files.parse_json(files.read_text(path, MAX_TABLE_BYTES), path) if path.exists() else {}
        if not isinstance(table, dict):
            raise ValueError("it is not a map from asin to entry")
        return table


class _Feed:
    """Hands a file to ijson, at most a line at a time: ijson itself neither counts lines nor limits an entry's size."""

    def __init__(self, path: Path, file: TextIO) -> None:
        self.path = path
        self.file = file
        self.line = 1  # of the last piece
        self.line_ended = False
        self.characters = 0  # since the end of the last entry

    def read(self, size: int) -> bytes:
        if self.characters > MAX_PRODUCT_CHARACTERS:
            raise ijson.JSONError(f"it is over the limit of {MAX_PRODUCT_CHARACTERS:,} characters")
        if self.line_ended:
            self.line += 1
        with reading(self.path):  # here, so that a wrong encoding is not reported as wrong JSON
            piece = self.file.readline(size)
        self.line_ended = piece.endswith("\n")
        self.characters += len(piece)
        return piece.encode()


def _entries(feed: _Feed) -> Iterator[Any]:
    """Not `ijson.items`, which takes other things than a list, and memory by the square of the depth of nesting."""
    events = ijson.basic_parse(feed, buf_size=_PIECE_CHARACTERS, use_float=True)
    first_event, _ = next(events)
    if first_event != "start_array":
        raise ijson.JSONError("it does not start with '['")
    depth = 0  # inside the current entry
    builder = ijson.ObjectBuilder()
    for event, value in events:
        if event in ("start_map", "start_array"):
            depth += 1
            if depth > _MAX_DEPTH:
                raise ijson.JSONError("it is nested too deeply")
        elif event in ("end_map", "end_array"):
            depth -= 1
            if depth < 0:  # the list has ended, and ijson goes on to check that nothing follows
                continue
        builder.event(event, value)
        if depth == 0:
            yield builder.value
            feed.characters = 0


def _open(path: Path) -> TextIO:
    """An encoding is told from the whole file. One that is too large for that is read as UTF-8, as it is published."""
    if path.stat().st_size > files.MAX_BYTES:
        return path.open(encoding="utf-8-sig")
    return io.StringIO(files.read_text(path))


def read_list(path: Path) -> Iterator[tuple[int, Any]]:
    """A JSON list's entries, numbered from 1, one at a time: parsed whole, 5 GB would fill the memory."""
    with reading(path), _open(path) as file:
        feed = _Feed(path, file)
        number = 1
        try:
            for entry in _entries(feed):
                yield number, entry
                number += 1
            if number == 1:
                raise ijson.JSONError("the list is empty")
        except (ijson.JSONError, UnicodeDecodeError) as error:  # the second for half of a surrogate pair
            cause = str(error).splitlines()[0]  # the other lines quote the text
            place = f"line {feed.line}, at product {number}"
            raise ValueError(f"not a JSON list of products ({place}: {cause})") from None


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
    if not value:
        return []
    if isinstance(value, str):
        return [value]
    if not all(isinstance(text, str) for text in value):
        raise ValueError(f"its {key!r} is not a list of texts")
    return list(value)


# --- From records to products ---


LEVEL_MARK = "\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}"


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


def read_prices(pricing: str) -> list[float]:
    amounts = re.findall(r"\$\s*(\d*\.?\d+)", pricing.replace(",", ""))
    if pricing.strip() and not amounts:
        raise ValueError(f"its 'pricing' has no dollar amount: {pricing!r:.40}")
    if not amounts:
        return [100.0]  # as in the original shop
    return [float(amount) for amount in amounts[:2]]


def read_options(record: Any) -> dict[str, list[str]]:
    if not record.get("customization_options"):
        return {}
    groups = get(record, "customization_options", dict)
    options = {}
    for name in groups:
        if not groups[name]:
            continue
        values = []
        for choice in get(groups, name, list):
            value = get(choice, "value").strip().lower()
            values.append(value.replace("/", " | "))
        options[name.strip().lower()] = values
    return options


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
    nouns = read_table(path)
    tagger = None
    while True:
        batch = list(islice(products, 1000))
        if not batch:
            break
        lacking = [product for product in batch if product.asin not in nouns]
        if lacking:
            if tagger is None:
                tagger = load_tagger(path, lacking[0].asin)
            tagged = tagger.pipe(product.title for product in lacking)
            for product, words in zip(lacking, tagged, strict=True):
                nouns[product.asin] = [word.text.lower() for word in words if word.pos_ in ("NOUN", "PROPN")]
        with reading(path):
            for product in batch:
                product.nouns = texts(nouns, product.asin)
        yield from batch
    if tagger is not None:
        with suppress(UserError):  # the folder may be read-only, and the cache has them anyway
            files.write_text(path, json.dumps(nouns))


def read_instructions(number: int, product: Product, entries: list[Any], kind: str) -> Iterator[Instruction]:
    for entry in entries:
        text = get(entry, "instruction")
        if not text:
            continue
        attributes = texts(entry, "instruction_attributes")
        if not attributes:
            continue
        if kind == "human":
            values = texts(entry, "instruction_options")
            yield Instruction(number, product.category, text.strip("."), attributes, values)
        else:
            yield Instruction(number, product.category, text, attributes, product.options)
