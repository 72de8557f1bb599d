"""`skillforge.evolve` around a plain function, against GEPA and against the agent's own wins, on GeoQuery.

    pip install gepa
    python -m benchmarks.your_agent --out runs/your-agent

All arms share the function and the number of its runs, and those with a teacher share that too. Each arm plays the test
file once for each seed. Whatever is finished is kept, so the command can be run again, or side by side with other
--arms.
"""

import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal, cast

import tyro
from tabulate import tabulate

import skillforge
from skillforge import Episode, Library, Outcome, Task, as_prompt, files, stats
from skillforge.chat import ask_all, local_chat
from skillforge.config import ModelFlags
from skillforge.episodes import Chat, Reply
from skillforge.recipes.catalogue import LARGER_MODEL, LARGEST_MODEL
from skillforge.stages import read_episodes
from skillforge.tasks import sql
from skillforge.teacher import TEMPERATURE

BATCH = 96
TOP_K = 3
EVOLVE: dict[str, Any] = {
    "teacher_request": "example",
    "teacher_tokens": 40,
    "teacher_tries": 2,
    "new_skills": 18,
    "max_mutations": 0,
    "tasks_per_step": 48,
    "group_size": 2,
    "forge_every": 1,
    "contests": 24,
    "admit_odds": 1,
    "drop_odds": 2,
    "contest_groups": 4,
}
Advice = Callable[[Task], str]  # what an arm puts into the prompt


class Agent:
    """What a user would bring. Calls from several threads share a batch, as on a server."""

    def __init__(self, benchmark: sql.Sql, flags: ModelFlags, sample_rows: bool) -> None:
        self.benchmark = benchmark
        self.instructions = (
            benchmark.instructions if sample_rows else re.sub(", such as .*", "", benchmark.instructions)
        )
        self.chat = local_chat(flags.model, flags, scored=True)
        self.replies: dict[str, Reply] = {}  # it decodes greedily, so a repeated prompt is a run but no work
        self.waiting: list[str] = []
        self.lock = threading.Lock()

    def reply(self, prompt: str) -> Reply:
        self.waiting.append(prompt)
        time.sleep(0.1)  # for the others to join
        with self.lock:
            if prompt not in self.replies:
                batch = sorted(set(self.waiting) - set(self.replies))
                replies = ask_all(self.chat, "agent", batch, [0] * len(batch), 56, 0.0)
                self.replies |= dict(zip(batch, replies, strict=True))
        return self.replies[prompt]

    def __call__(self, task: Task, skills: str) -> Outcome:
        prompt = f"{self.instructions}\nReply with the query alone.\n\n{skills}\n\nQuestion: {task.goal}"
        reply = self.reply(prompt)
        query = self.benchmark.read_action(reply.text, reply.finished) or reply.text
        step = self.benchmark.start(task).step(query)
        trace = [{"role": "user", "content": prompt}, {"role": "assistant", "content": " ".join(query.split())}]
        return Outcome(step.success, trace, step.feedback)

    def run_all(self, tasks: Sequence[Task], advice: Advice) -> list[Outcome]:
        with ThreadPoolExecutor(BATCH) as pool:
            return list(pool.map(self, tasks, list(map(advice, tasks))))


def query_in(outcome: Outcome) -> str:
    return cast(list[dict[str, str]], outcome.trace)[-1]["content"]


def from_library(library: Library) -> Advice:
    return lambda task: as_prompt(library.retrieve(task, TOP_K), task.goal)


@dataclass
class Experiment:
    out: Path
    data: Path = sql.DEFAULT_DATA
    model: str = LARGER_MODEL
    precision: Literal["auto", "int8"] = "auto"
    """Of the agent and the teacher. On a CPU, int8 takes about half the time."""
    teacher: str = LARGEST_MODEL
    sample_rows: bool = False
    """The agent's prompt shows each table's first row, and not only its columns."""
    runs: int = 1000
    """Of the agent, for each arm and seed, without the test."""
    arms: tuple[str, ...] = ("no-skills", "evolve", "own-wins", "gepa")
    """Those to run. The table shows all that have been tested."""
    seeds: tuple[int, ...] = (0, 1, 2)
    split: str = "test"

    def __post_init__(self) -> None:
        self.benchmark = sql.Sql(self.data)
        self.train = self.benchmark.tasks("train")
        self.agent = Agent(self.benchmark, ModelFlags(model=self.model, precision=self.precision), self.sample_rows)

    def evolve(self, folder: Path, seed: int) -> Advice:
        settings: dict[str, Any] = EVOLVE | {"max_runs": self.runs, "top_k": TOP_K, "concurrency": BATCH, "seed": seed}
        settings["precision"] = self.precision
        return from_library(skillforge.evolve(self.agent, self.train, teacher=self.teacher, out=folder, **settings))

    def own_wins(self, folder: Path, seed: int) -> Advice:
        """Each win is an example for the runs after it. A question that was lost is asked again later."""
        library = Library(extra={"retrieval": "relevance"})
        queue = random.Random(seed).sample(self.train, len(self.train))
        left = 0 if (folder / "skills.json").exists() else self.runs
        while left and queue:
            batch = queue[: min(BATCH // 2, left)]
            del queue[: len(batch)]
            left -= len(batch)
            for task, outcome in zip(batch, self.agent.run_all(batch, from_library(library)), strict=True):
                if outcome.score:
                    library.add(0, "won", "active", title=task.goal, principle=query_in(outcome))
                else:
                    queue.append(task)
        if library.skills:
            library.save(folder / "skills.json")
        return from_library(Library.load(folder / "skills.json"))

    def gepa(self, folder: Path, seed: int) -> Advice:
        """It writes the text that stands in the place of the skills. Its teacher sees the tables, as ours does."""
        import gepa

        tasks = random.Random(seed).sample(self.train, len(self.train))
        teacher = local_chat(self.teacher, ModelFlags(precision=self.precision))
        result = gepa.optimize(
            {"advice": "Skills:"},
            trainset=tasks[48:],
            valset=tasks[:48],
            adapter=GepaAdapter(self.agent, teacher, seed),
            reflection_minibatch_size=8,
            max_metric_calls=self.runs,
            run_dir=str(folder),
            seed=seed,
        )
        files.write_json(folder / "best.json", result.best_candidate | {"runs": result.total_metric_calls})
        return lambda task: result.best_candidate["advice"]

    def advice(self, arm: str, seed: int) -> Advice:
        if arm == "no-skills":
            return lambda task: ""
        learn = {"evolve": self.evolve, "own-wins": self.own_wins, "gepa": self.gepa}[arm]
        return learn(self.out / arm / str(seed), seed)

    def test(self, arm: str, seed: int) -> None:
        path = self.out / self.split / arm / f"{seed}.jsonl"
        if not path.exists():
            tasks = self.benchmark.tasks(self.split)
            outcomes = self.agent.run_all(tasks, self.advice(arm, seed))
            episodes = [
                Episode(task, success=bool(outcome.score), feedback=f"{query_in(outcome)}\n{outcome.feedback}")
                for task, outcome in zip(tasks, outcomes, strict=True)
            ]
            files.write_jsonl(path, map(Episode.readable, episodes))


@dataclass
class GepaAdapter:
    agent: Agent
    teacher: Chat
    seed: int

    def evaluate(self, batch: list[Task], candidate: dict[str, str], capture_traces: bool = False) -> Any:
        from gepa import EvaluationBatch

        outcomes = self.agent.run_all(batch, lambda task: candidate["advice"])
        attempts = list(zip(batch, outcomes, strict=True))
        return EvaluationBatch(outcomes, [float(outcome.score) for outcome in outcomes], attempts)

    def make_reflective_dataset(self, candidate: Any, evaluated: Any, components: Any) -> dict[str, Any]:
        records = [
            {"task": task, "query": query_in(outcome), "feedback": outcome.feedback, "won": outcome.score}
            for task, outcome in evaluated.trajectories
        ]
        return {"advice": records}

    def propose_new_texts(self, candidate: dict[str, str], dataset: Any, components: Any) -> dict[str, str]:
        """It adds solved examples, as `evolve` does here. Asked to rewrite the text, this teacher never improved it."""
        benchmark = self.agent.benchmark
        solved = {record["task"]: record["query"] for record in dataset["advice"] if record["won"]}
        lost = [record for record in dataset["advice"] if not record["won"]]
        request = "Question: {task.goal}\nThis query is wrong: {query}\n{feedback}\nReply with the right query alone."
        requests = [f"{self.agent.instructions}\n\n{request.format(**record)}" for record in lost]
        seeds = [stats.derive_seed(self.seed, "gepa", text) for text in requests]
        for record, reply in zip(lost, ask_all(self.teacher, "teacher", requests, seeds, 64, TEMPERATURE), strict=True):
            query = benchmark.read_action(reply.text, reply.finished)
            if query and benchmark.start(record["task"]).step(query).success:  # this check is not counted as a run
                solved[record["task"]] = " ".join(query.split())
        examples = [f"- {task.goal}: {query}" for task, query in solved.items()]
        return {"advice": "\n".join([candidate["advice"], *examples])}


def report(folder: Path) -> None:
    played = {arm.name: list(map(read_episodes, sorted(arm.glob("*.jsonl")))) for arm in sorted(folder.iterdir())}
    ours = played.get("evolve")
    table = []
    for arm, seeds in played.items():
        rates = list(map(stats.success_rate, seeds))
        gain = stats.paired((seeds * len(ours))[: len(ours)], ours) if ours and arm != "evolve" else ""
        table.append([arm, f"{fmean(rates):.1%}", ", ".join(f"{rate:.1%}" for rate in rates), gain])
    print(tabulate(table, ["arm", "success", "by seed", "evolve's gain over it"]))


def main(experiment: Experiment) -> None:
    for arm in experiment.arms:
        for seed in (0,) if arm == "no-skills" else experiment.seeds:
            experiment.test(arm, seed)
    report(experiment.out / experiment.split)


if __name__ == "__main__":
    main(tyro.cli(Experiment, description=__doc__))
