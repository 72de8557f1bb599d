"""How soon forging learns 12 hidden rules from no skills, with the defaults of `forge.py evolve`.

    python -m tests.rules_simulation --seeds 20

Each task needs one rule, and a failure's feedback names it. Scripts stand in for agent and teacher: the agent obeys a
rule about its task and otherwise guesses, and the teacher repeats the last feedback that it is shown.
"""

import itertools
import random
import re
from pathlib import Path
from statistics import fmean

import tyro

import forge
from skillforge import Benchmark, Library, Reply, Step, Task, stats, trials
from skillforge.config import PromptForm
from skillforge.frozen.evolve import Evolve
from skillforge.lessons import Practice
from skillforge.rollout import play, play_each_once
from skillforge.teacher import Evidence, Teacher

GOODS = ("tea", "glass", "wool", "paint", "books", "cheese", "lamps", "seeds", "rope", "soap", "nails", "maps")
TOWNS = ("Ash", "Birch", "Cedar", "Elm", "Fir")
WAYS = ("rail", "road", "sea", "air")
RULES = dict(zip(GOODS, itertools.cycle(WAYS)))


class Order:
    def __init__(self, task):
        self.goods = task.id.split()[1]

    def reset(self):
        return Step("How does it go?")

    def step(self, action):
        if action == RULES[self.goods]:
            return Step("It arrives.", done=True, success=True)
        return Step("It comes back.", done=True, feedback=f"Always send {self.goods} by {RULES[self.goods]}.")


class Depot(Benchmark):
    def tasks(self, split):
        orders = enumerate(itertools.product(GOODS, TOWNS * 2), len(split) * 1000)
        return [
            Task(f"{number} {goods}", f"Ship order {number}: {goods} to {town}.") for number, (goods, town) in orders
        ]

    def start(self, task):
        return Order(task)


def answer(messages, rng):
    """As agent, and as teacher."""
    text = messages[0]["content"]
    if "Feedback: " in text:
        return "Rule: " + re.findall("Feedback: (.*)", text)[-1]
    goods = re.search(r"order \d+: (\w+)", text)[1]
    advised = re.search(rf"send {goods} by (\w+)", text)
    return advised[1] if advised else rng.choice(WAYS)


class Agent:
    tokens = None

    def reply(self, batch, max_tokens):
        return [Reply(answer(live.dialogue.messages, random.Random(live.seed()))) for live in batch]


def teach(conversations, seeds, *_):
    return [Reply(answer(messages, random.Random(seed))) for messages, seed in zip(conversations, seeds, strict=True)]


def learn(seed, episodes=1000, top_k=6, **changes):
    """The library after at most this many episodes, the teacher's included, and its success on other tasks."""
    flags = Evolve(out=Path("unused"), **changes)
    depot, form, library, evidence = Depot(), PromptForm(think=False, top_k=top_k), Library(), Evidence()
    train = depot.tasks("train")
    practice = Practice.of(depot, trials.Goals(train), form)
    for step in itertools.count(1):
        episodes -= flags.tasks_per_step * flags.group_size
        if episodes < 0:
            break
        tasks = stats.draw_tasks(train, step * flags.tasks_per_step, flags.tasks_per_step, seed)
        jobs = trials.plan_jobs(library, tasks, train, flags, top_k, flags.group_size, True, seed, step)
        played = play(depot, jobs, Agent(), form)
        trials.credit(library, stats.into_groups(played, flags.group_size), flags)
        evidence.add(played, flags.max_failures)
        trials.settle_contests(library, flags, step)
        if step % flags.forge_every == 0:
            exchanges = forge.cycle(library, flags, step, Teacher(teach, seed=seed), "a depot", evidence, practice)
            episodes -= sum(len(exchange["tries"]) for exchange in exchanges)
    return library, stats.success_rate(play_each_once(depot, depot.tasks("test"), library, Agent(), form, seed))


def main(seeds: int = 20, top_k: int = 6, tasks_per_step: int = 16, group_size: int = 4):
    for episodes in (400, 700, 1000):
        sizes = {"tasks_per_step": tasks_per_step, "group_size": group_size}
        rates = [learn(seed, episodes, top_k, **sizes)[1] for seed in range(seeds)]
        print(f"within {episodes} episodes: {fmean(rates):.1%} on average, and at least {min(rates):.1%}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
