"""What `seed` and `evolve` will spend, and where it will go, for --dry-run. A token is taken to be four characters."""

from dataclasses import dataclass
from statistics import fmean
from urllib.parse import urlsplit

from tabulate import tabulate

from skillforge import saved
from skillforge.benchmark import Benchmark
from skillforge.config import PromptForm
from skillforge.episodes import Task
from skillforge.masking import hide_secrets
from skillforge.skills import Library, as_prompt
from skillforge.text import printable

SEES = {
    "agent": "the instructions, the tasks, their observations and the skills",
    "teacher": "the instructions, the skills, and training episodes with their feedback",
    "judge": "tasks, their right answers and the agent's answers",
}


@dataclass
class Spending:
    role: str
    source: str  # a URL or a local model
    fewest_calls: int
    most_calls: int
    prompt_tokens: float  # of one call
    reply_tokens: int  # the limit of one call


def first_prompt_tokens(benchmark: Benchmark, form: PromptForm, tasks: list[Task], library: Library) -> float:
    """Without the observation, since a dry run starts no task."""
    shared = form.system() + benchmark.instructions + benchmark.reply_format(form.think)
    own = [task.goal + as_prompt(library.retrieve(task, form.top_k), task.goal) for task in tasks[:50]]
    return (len(shared) + fmean(map(len, own))) / 4


def _span(low: float, high: float) -> str:
    return f"{low:,.0f}" if round(low) == round(high) else f"{low:,.0f} to {high:,.0f}"


def print_plan(roles: list[Spending], max_calls: int, max_tokens: int) -> None:
    rows = []
    for each in roles:
        prompts = _span(each.fewest_calls * each.prompt_tokens, each.most_calls * each.prompt_tokens)
        replies = f"up to {each.most_calls * each.reply_tokens:,}"
        rows.append([each.role, _span(each.fewest_calls, each.most_calls), prompts, replies])
    print(tabulate(rows, ["role", "calls", "prompt tokens", "reply tokens"], "plain", disable_numparse=True))
    print("Prompt tokens are an estimate. Long observations, and the history of an episode, add to them.")
    print(f"The run stops at {max_calls:,} calls or {max_tokens:,} tokens.")
    for each in roles:
        if saved.is_url(each.source):
            server = urlsplit(each.source).netloc.rpartition("@")[2]
            print(printable(f"The {each.role} at {server} is sent {SEES[each.role]}."))
        else:
            print(printable(f"The {each.role}, {hide_secrets(each.source)}, runs on this machine."))
