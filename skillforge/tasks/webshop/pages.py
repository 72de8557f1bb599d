"""The shop's pages, as one shopper sees and clicks them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from functools import partial

from skillforge.episodes import Step
from skillforge.tasks.webshop.catalogue import Catalogue
from skillforge.tasks.webshop.goals import Goal
from skillforge.tasks.webshop.products import Product
from skillforge.tasks.webshop.score import purchase_score

PAGE_SIZE = 10
SEP = " [SEP] "
ACTION = re.compile(r"(.+)\[(.+)\]")
RECEIPT = (  # the original's last page, with its empty fields and its spelling
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|{asin}|options|"
    "{options}|attrs|None|category|None|query|None|product category|None|Target|asin|options|attrs|price upper|"
    "instuction text|category|product category|query|Goal|None|Reward|Your score (min 0.0, max 1.0)|{score}|"
    "Reward Details|None"
).replace("|", SEP)

Links = dict[str, Callable[[], object]]  # what a click on each text does


def price_tag(product: Product) -> str:
    return " to ".join(f"${price}" for price in product.prices)


def web_json(value: object) -> str:
    """JSON as the original's page templates write it."""
    text = json.dumps(value, sort_keys=True)
    for mark in "<>&'":
        text = text.replace(mark, f"\\u{ord(mark):04x}")
    return text


class Visit:
    """One shopper's way through the pages. A page is its visible strings and its links."""

    def __init__(self, catalogue: Catalogue, prices: Sequence[float], goal: Goal) -> None:
        self.catalogue = catalogue
        self.prices = prices
        self.goal = goal
        self.reset()

    def reset(self) -> Step:
        self.links: Links = {}
        strings = ["WebShop", "Instruction:", self.goal.text().strip(), "Search"]
        self.page = Step(SEP.join(strings), ["search[words]"])
        return self.page

    def step(self, action: str) -> Step:
        parts = ACTION.match(action.strip())
        if self.page.done or not parts:
            return self.page
        verb = parts[1]
        words = parts[2].lower()
        if verb == "search":
            self.show_results(self.catalogue.search(words), 1)
        elif verb == "click" and words in self.links:
            self.links[words]()
        return self.page

    def show(self, strings: list[str], links: Links) -> None:
        self.links = {"back to search": self.reset} | links
        strings = ["Instruction:", self.goal.text(), "Back to Search", *strings]
        observation = SEP.join(text.strip() for text in strings if text)
        self.page = Step(observation, [f"click[{text}]" for text in self.links])

    def show_results(self, hits: list[int], page: int) -> None:
        strings = [f"Page {page} (Total results: {len(hits)})"]
        links: Links = {}
        for label, target in (("< Prev", page - 1), ("Next >", page + 1)):  # there is a next page even after the last
            if target > 0:
                strings.append(label)
                links[label.lower()] = partial(self.show_results, hits, target)
        back = partial(self.show_results, hits, page)
        first = (page - 1) * PAGE_SIZE
        for number in hits[first : first + PAGE_SIZE]:
            product = self.catalogue.product(number)
            strings += [product.asin, product.title, price_tag(product)]
            links[product.asin.lower()] = partial(self.show_product, product, self.prices[number], {}, back)
        self.show(strings, links)

    def show_product(self, product: Product, price: float, chosen: dict[str, str], back: Callable[[], object]) -> None:
        with_options = partial(self.show_product, product, price, back=back)
        here: Links = {"< prev": partial(with_options, chosen)}
        bullets = [f" {bullet}" for bullet in product.bullets]  # the space keeps an empty one on the page
        links: Links = {
            "< prev": back,
            "description": partial(self.show, ["< Prev", product.description], here),
            "features": partial(self.show, ["< Prev", *bullets], here),
            "reviews": partial(self.show, ["< Prev"], here),
            "buy now": partial(self.buy, product, price, chosen),
        }
        strings = ["< Prev"]
        for name, values in product.options.items():
            strings += [name, *values]
            for value in values:
                links[value] = partial(with_options, chosen | {name: value})
        strings += [product.title, f"Price: {price_tag(product)}", "Rating: N.A."]
        self.show([*strings, "Description", "Features", "Reviews", "Buy Now"], links)

    def buy(self, product: Product, price: float, chosen: dict[str, str]) -> None:
        wanted = self.catalogue.product(self.goal.instruction.product)
        score = purchase_score(self.goal, wanted, product, list(chosen.values()), price)
        receipt = RECEIPT.format(asin=product.asin, options=web_json(chosen), score=score)
        self.page = Step(receipt, done=True, success=score == 1, score=score)
