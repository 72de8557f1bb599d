"""WebShop: find and buy the product that an instruction describes. Goals, splits, score, pages and an expert.

The rules are those of the original shop, oddities included, so that scores can be compared with published ones.
webshop_catalogue.py reads the data files and searches them.
"""

from __future__ import annotations

import itertools
import json
import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rapidfuzz import fuzz, utils

from skillforge.episodes import Benchmark, Expert, Step, Task
from skillforge.errors import UserError
from skillforge.tasks.webshop_catalogue import GET_DATA, Catalogue, Instruction, Product, find_sources

if TYPE_CHECKING:
    from skillforge.skills import Skill

HELD_OUT = 500  # goals in `test`, and again in `valid`
GOALS_PER_PRODUCT = 20  # at most, in the split by product
NO_LIMIT = 1_000_000
PAGE_SIZE = 10
EXPERT_TRIES = 3  # products that the expert opens before it settles
SEP = " [SEP] "
ACTION = re.compile(r"(.+)\[(.+)\]")
LATIN_1 = dict.fromkeys(range(128, 256))  # thefuzz drops these characters before it compares
COLOURS = """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream
crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo
ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor
mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow""".split()  # noqa: SIM905
RECEIPT = (  # the original's last page, with its empty fields and its spelling
    "Thank you for shopping with us!|Your code:|None|(Paste it in your MTurk interface.)|Purchased|asin|{asin}|options|"
    "{options}|attrs|None|category|None|query|None|product category|None|Target|asin|options|attrs|price upper|"
    "instuction text|category|product category|query|Goal|None|Reward|Your score (min 0.0, max 1.0)|{score}|"
    "Reward Details|None"
).replace("|", SEP)

Links = dict[str, Callable[[], object]]  # what a click on each text does
Option = tuple[str, str] | str  # a synthetic goal's (name, value), or a human goal's value


class Goal(NamedTuple):
    instruction: Instruction
    options: Sequence[Option]
    limit: int

    def text(self) -> str:
        pairs = ", and ".join(": ".join(option) for option in self.options if isinstance(option, tuple))
        price = f", and price lower than {self.limit:.2f} dollars" if self.limit < NO_LIMIT else ""
        return self.instruction.text + (f" with {pairs}" if pairs else "") + price


def draw_limit(price: float, rng: random.Random) -> int:
    above = range(int(price // 10) * 10 + 10, 1000, 10)[:4]
    return max(rng.sample(above, 2)) if len(above) >= 2 else NO_LIMIT


def goals_of(instruction: Instruction, limit: int) -> list[Goal]:
    """A human instruction is one goal. A synthetic one is a goal for each combination of the product's options."""
    if isinstance(instruction.options, list):
        return [Goal(instruction, instruction.options, limit)]
    groups = [[(name, value) for value in values] for name, values in sorted(instruction.options.items())]
    return [Goal(instruction, options, limit) for options in itertools.product(*groups)]


def draw_prices_and_goals(catalogue: Catalogue, seed: int) -> tuple[list[float], list[Goal]]:
    """The draws come in the original's order, so that a seed gives the same shop here and there."""
    rng = random.Random(seed)
    prices = [rng.uniform(*ends) if len(ends) == 2 else ends[0] for ends in catalogue.prices]
    goals = []
    for instruction in catalogue.instructions:
        goals += goals_of(instruction, draw_limit(prices[instruction.product], rng))
    random.Random(seed).shuffle(goals)
    return prices, goals


def usual_split(goals: Sequence[Goal]) -> dict[str, Sequence[int]]:
    places = range(len(goals))
    rest = places[HELD_OUT:]
    return {"train": rest[:-HELD_OUT], "valid": rest[-HELD_OUT:], "test": places[:HELD_OUT]}


def product_split(goals: Sequence[Goal], seed: int) -> dict[str, Sequence[int]]:
    """No product is in two splits, and none outweighs the others: ten of them make 40% of the usual goals."""
    by_product = defaultdict(list)
    for place, goal in enumerate(goals):
        by_product[goal.instruction.product].append(place)
    groups = [by_product[product][:GOALS_PER_PRODUCT] for product in sorted(by_product)]
    random.Random(seed).shuffle(groups)
    splits: dict[str, Sequence[int]] = {}
    for name in ("test", "valid"):
        places: list[int] = []
        for _ in range(len(by_product) // 5):  # a small shop keeps three fifths of its products for training
            if len(places) < HELD_OUT:
                places += groups.pop()
        splits[name] = sorted(places[:HELD_OUT])
    return splits | {"train": sorted(itertools.chain(*groups))}


def matches(wanted: str, candidates: Sequence[str]) -> bool:
    def plain(text: str) -> str:
        return utils.default_process(text.translate(LATIN_1))

    return any(round(fuzz.token_set_ratio(plain(wanted), plain(candidate))) > 85 for candidate in candidates)


def as_colour(option: Option) -> str:
    """`in` finds part of a value, but only a whole member of a pair: that is why some goals cannot be won."""
    return next((colour for colour in COLOURS if colour in option), str(option))


def has_attribute(product: Product, attribute: str) -> bool:
    texts = product.title, " ".join(product.bullets), product.description
    return matches(attribute, product.attributes) or any(attribute in text.lower() for text in texts)


def type_factor(bought: Product, wanted: Product) -> float:
    """How far the purchase is the right kind of thing."""
    shared = len(set(bought.nouns) & set(wanted.nouns)) / len(wanted.nouns) if wanted.nouns else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    same_shelf = bought.query == wanted.query or len(set(bought.levels) & set(wanted.levels)) >= 2
    return 1.0 if same_shelf or shared > 0.2 else 0.5


def purchase_score(goal: Goal, wanted: Product, bought: Product, chosen: Sequence[str], price: float) -> float:
    values = [as_colour(value) for value in chosen]
    met = [has_attribute(bought, attribute) for attribute in goal.instruction.attributes]
    met += [matches(as_colour(option), values) for option in goal.options]
    met.append(price <= goal.limit)
    return type_factor(bought, wanted) * (sum(met) / len(met))


def price_tag(product: Product) -> str:
    return " to ".join(f"${price}" for price in product.prices)


def web_json(value: object) -> str:
    """JSON as the original's page templates write it."""
    return re.sub("[<>&']", lambda mark: f"\\u{ord(mark[0]):04x}", json.dumps(value, sort_keys=True))


class Visit:
    """One shopper's way through the pages. A page is its visible strings and its links."""

    def __init__(self, catalogue: Catalogue, prices: Sequence[float], goal: Goal) -> None:
        self.catalogue, self.prices, self.goal = catalogue, prices, goal
        self.reset()

    def reset(self) -> Step:
        self.links: Links = {}
        self.page = Step(SEP.join(["WebShop", "Instruction:", self.goal.text().strip(), "Search"]), ["search[words]"])
        return self.page

    def step(self, action: str) -> Step:
        if not self.page.done and (parts := ACTION.match(action.strip())):
            verb, words = parts[1], parts[2].lower()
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
        for number in hits[(page - 1) * PAGE_SIZE : page * PAGE_SIZE]:
            product = self.catalogue.product(number)
            strings += [product.asin, product.title, price_tag(product)]
            links[product.asin.lower()] = partial(self.show_product, product, self.prices[number], {}, back)
        self.show(strings, links)

    def show_product(self, product: Product, price: float, chosen: dict[str, str], back: Callable[[], object]) -> None:
        with_options = partial(self.show_product, product, price, back=back)
        here: Links = {"< prev": partial(with_options, chosen)}
        links: Links = {
            "< prev": back,
            "description": partial(self.show, ["< Prev", product.description], here),
            "features": partial(self.show, ["< Prev", *(f" {bullet}" for bullet in product.bullets)], here),
            "reviews": partial(self.show, ["< Prev"], here),
            "buy now": partial(self.buy, product, price, chosen),
        }
        strings = ["< Prev"]
        for name, values in product.options.items():
            strings += [name, *values]
            links |= {value: partial(with_options, chosen | {name: value}) for value in values}
        strings += [product.title, f"Price: {price_tag(product)}", "Rating: N.A."]
        self.show([*strings, "Description", "Features", "Reviews", "Buy Now"], links)

    def buy(self, product: Product, price: float, chosen: dict[str, str]) -> None:
        wanted = self.catalogue.product(self.goal.instruction.product)
        score = purchase_score(self.goal, wanted, product, list(chosen.values()), price)
        receipt = RECEIPT.format(asin=product.asin, options=web_json(chosen), score=score)
        self.page = Step(receipt, done=True, success=score == 1, score=score)


class Shopper:
    """The expert. It sees the goal and the pages: it buys the first affordable result that has the goal's options."""

    def __init__(self, goal: str) -> None:
        wish, _, limit = goal.lower().removeprefix("find me ").partition(", and price lower than ")
        self.wish, self.limit = wish, float(limit.split()[0]) if limit else NO_LIMIT
        self.named = re.findall(r"\w: (.+?)(?=, and [^:,]+: |$)", wish)
        self.plan = self.actions()

    def __call__(self, step: Step) -> str:
        self.page = step
        return next(self.plan, "click[back to search]")

    def actions(self) -> Iterator[str]:
        yield f"search[{re.sub(r'[][]', '', self.wish)}]"
        for tries, asin in enumerate(self.affordable()[:EXPERT_TRIES]):
            if tries:
                yield "click[< prev]"
            yield f"click[{asin.lower()}]"
            if all(f"click[{value}]" in self.page.actions for value in self.named):
                break
        yield from (f"click[{value}]" for value in self.named or self.mentioned())
        yield "click[buy now]"

    def affordable(self) -> list[str]:
        results = re.findall(r"\[SEP\] (\w+) \[SEP\] .*?\$([\d.]+)(?= to \$| \[SEP\]|$)", self.page.observation)
        return [asin for asin, price in results if float(price) <= self.limit] or [asin for asin, _ in results]

    def mentioned(self) -> list[str]:
        """The page's option values that a goal in free wording contains."""
        values = [action[len("click[") : -1] for action in self.page.actions[6:]]  # six buttons come first
        found = [value for value in values if re.search(rf"(?<![\w.-]){re.escape(value)}(?!\w)", self.wish)]
        return [value for value in found if not any(value != other and value in other for other in found)]


def check_option(name: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise UserError(f"webshop has no {name}={value}: choose {' or '.join(allowed)}")


class WebShop(Benchmark):
    name = "webshop"
    instructions = "Buy the product that fits the task. Commands: search[words], click[text]. End with click[buy now]."
    max_turns = 15
    shows_reward = True
    seed_skills = Path(__file__).parent.parent / "seeds" / "webshop.json"

    def __init__(
        self, data: Path | None = None, goals: str = "synthetic", split: str = "usual", goal_seed: str = "0"
    ) -> None:
        super().__init__(data)
        check_option("goals", goals, ("synthetic", "human"))
        check_option("split", split, ("usual", "product"))
        if not re.fullmatch(r"[0-9]{1,18}", str(goal_seed)):
            raise UserError(f"webshop has no goal_seed={goal_seed}: give a whole number, such as 0")
        sources, seed = find_sources(data), int(goal_seed)
        source = sources.human if goals == "human" else sources.attributes
        if not source.is_file():
            raise UserError(f"{source} is missing: {GET_DATA}")
        self.catalogue = Catalogue(sources, goals)
        self.prices, self.goals = draw_prices_and_goals(self.catalogue, seed)
        if not self.goals:
            raise UserError(f"{source} has no instruction for any product of {sources.items.name}: {GET_DATA}")
        self.splits = usual_split(self.goals) if split == "usual" else product_split(self.goals, seed)
        self.id_prefix = f"{goals}-{seed}/"
        self.settings = {"goals": goals, "split": split, "goal_seed": seed, "products": len(self.prices)}

    def task(self, place: int) -> Task:
        goal = self.goals[place]
        return Task(f"{self.id_prefix}{place}", goal.text(), goal.instruction.category)

    def tasks(self, split: str) -> list[Task]:
        if split not in self.splits:
            raise UserError(f"webshop has no split {split!r}: choose one of train, valid, test")
        if not self.splits[split]:
            remedy = "more products" + (", or --env-options split=product" if self.settings["split"] == "usual" else "")
            raise UserError(f"webshop's {len(self.goals)} goals leave none for {split!r}: use {remedy}")
        return [self.task(place) for place in self.splits[split]]

    def place(self, task: Task) -> int:
        place = task.id.removeprefix(self.id_prefix)
        if not (place.isdecimal() and int(place) < len(self.goals) and self.task(int(place)) == task):
            raise UserError(f"{task.id} is not a task of this shop: check --data and --env-options")
        return int(place)

    def start(self, task: Task) -> Visit:
        return Visit(self.catalogue, self.prices, self.goals[self.place(task)])

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.place(task) not in self.splits["train"]:
            raise UserError(f"{task.id} is held out: the expert plays training tasks only")
        return Shopper(task.goal)
