"""WebShop's products and the instructions that ask for them, from the records of the data files."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from skillforge import files
from skillforge.episodes import UserError
from skillforge.tasks.webshop.sources import get, read_list, read_table, reading, texts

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
