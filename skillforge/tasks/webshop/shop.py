"""The shop's rules: the goals that are drawn from a seed, the score of a purchase, and the pages."""

from __future__ import annotations

import itertools
import json
import random
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from rapidfuzz import fuzz, utils

from skillforge.episodes import Step
from skillforge.tasks.webshop.catalogue import Catalogue
from skillforge.tasks.webshop.products import Instruction, Product

NO_LIMIT = 1_000_000

Option = tuple[str, str] | str  # a synthetic goal's (name, value), or a human goal's value


# --- Goals ---


class Goal(NamedTuple):
    instruction: Instruction
    options: Sequence[Option]
    limit: int

    def text(self) -> str:
        text = self.instruction.text
        pairs = [": ".join(option) for option in self.options if isinstance(option, tuple)]
        if pairs:
            text += " with " + ", and ".join(pairs)
        if self.limit < NO_LIMIT:
            text += f", and price lower than {self.limit:.2f} dollars"
        return text


def draw_limit(price: float, rng: random.Random) -> int:
    """The higher of two of the next four multiples of ten."""
    next_ten = int(price // 10) * 10 + 10
    above = range(next_ten, 1000, 10)[:4]
    if len(above) < 2:
        return NO_LIMIT
    return max(rng.sample(above, 2))


def goals_of(instruction: Instruction, limit: int) -> list[Goal]:
    """A human instruction is one goal. A synthetic one is a goal for each combination of the product's options."""
    if isinstance(instruction.options, list):
        return [Goal(instruction, instruction.options, limit)]
    groups = []
    for name, values in sorted(instruction.options.items()):
        groups.append([(name, value) for value in values])
    return [Goal(instruction, options, limit) for options in itertools.product(*groups)]


def draw_prices_and_goals(catalogue: Catalogue, seed: int) -> tuple[list[float], list[Goal]]:
    """The draws come in the original's order, so that a seed gives the same shop here and there."""
    rng = random.Random(seed)
    prices = []
    for ends in catalogue.prices:
        if len(ends) == 2:
            prices.append(rng.uniform(*ends))
        else:
            prices.append(ends[0])
    goals = []
    for instruction in catalogue.instructions:
        limit = draw_limit(prices[instruction.product], rng)
        goals += goals_of(instruction, limit)
    random.Random(seed).shuffle(goals)
    return prices, goals


# --- The score of a purchase ---


LATIN_1 = dict.fromkeys(range(128, 256))  # thefuzz drops these characters before it compares
COLOURS = """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream
crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo
ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor
mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow""".split()  # noqa: SIM905


def _plain(text: str) -> str:
    return utils.default_process(text.translate(LATIN_1))


def matches(wanted: str, candidates: Sequence[str]) -> bool:
    for candidate in candidates:
        likeness = fuzz.token_set_ratio(_plain(wanted), _plain(candidate))  # 0 to 100
        if round(likeness) > 85:
            return True
    return False


def as_colour(option: Option) -> str:
    """`in` finds part of a value, but only a whole member of a pair: that is why some goals cannot be won."""
    for colour in COLOURS:
        if colour in option:
            return colour
    return str(option)


def has_attribute(product: Product, attribute: str) -> bool:
    if matches(attribute, product.attributes):
        return True
    texts = [product.title, " ".join(product.bullets), product.description]
    return any(attribute in text.lower() for text in texts)


def type_factor(bought: Product, wanted: Product) -> float:
    """How far the purchase is the right kind of thing."""
    shared_nouns = set(bought.nouns) & set(wanted.nouns)
    share = len(shared_nouns) / len(wanted.nouns) if wanted.nouns else 0.2
    if share == 0:
        return 0.0
    if share < 0.1:
        return 0.1
    shared_levels = set(bought.levels) & set(wanted.levels)
    same_shelf = bought.query == wanted.query or len(shared_levels) >= 2
    if same_shelf or share > 0.2:
        return 1.0
    return 0.5


def purchase_score(goal: Goal, wanted: Product, bought: Product, chosen: Sequence[str], price: float) -> float:
    values = [as_colour(value) for value in chosen]
    met = [has_attribute(bought, attribute) for attribute in goal.instruction.attributes]
    met += [matches(as_colour(option), values) for option in goal.options]
    met.append(price <= goal.limit)
    return type_factor(bought, wanted) * (sum(met) / len(met))


# --- The pages ---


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
