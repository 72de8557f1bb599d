"""A scripted shopper for the warm-up to imitate."""

import re
from collections.abc import Iterator

from skillforge.episodes import Step
from skillforge.tasks.webshop.goals import NO_LIMIT

EXPERT_TRIES = 3  # products that the expert opens before it settles


class Shopper:
    """The expert. It sees the goal and the pages: it buys the first affordable result that has the goal's options."""

    def __init__(self, goal: str) -> None:
        request = goal.lower().removeprefix("find me ")
        self.wish, _, limit = request.partition(", and price lower than ")
        self.limit = float(limit.split()[0]) if limit else NO_LIMIT
        self.named = re.findall(r"\w: (.+?)(?=, and [^:,]+: |$)", self.wish)  # the values in "color: red, and size: s"
        self.plan = self.actions()

    def __call__(self, step: Step) -> str:
        self.page = step
        return next(self.plan, "click[back to search]")

    def actions(self) -> Iterator[str]:
        query = self.wish.replace("[", "").replace("]", "")
        yield f"search[{query}]"
        for tries, asin in enumerate(self.affordable()[:EXPERT_TRIES]):
            if tries > 0:
                yield "click[< prev]"
            yield f"click[{asin.lower()}]"
            if all(f"click[{value}]" in self.page.actions for value in self.named):
                break
        values = self.named or self.mentioned()
        for value in values:
            yield f"click[{value}]"
        yield "click[buy now]"

    def affordable(self) -> list[str]:
        results = re.findall(r"\[SEP\] (\w+) \[SEP\] .*?\$([\d.]+)(?= to \$| \[SEP\]|$)", self.page.observation)
        within_limit = [asin for asin, price in results if float(price) <= self.limit]
        if within_limit:
            return within_limit
        return [asin for asin, _ in results]

    def mentioned(self) -> list[str]:
        """The page's option values that a goal in free wording contains."""
        found = []
        for action in self.page.actions[6:]:  # six buttons come first
            value = action.removeprefix("click[").removesuffix("]")
            if re.search(rf"(?<![\w.-]){re.escape(value)}(?!\w)", self.wish):
                found.append(value)
        longest = []  # "navy blue", and not also "blue"
        for value in found:
            inside_another = any(value != other and value in other for other in found)
            if not inside_another:
                longest.append(value)
        return longest
