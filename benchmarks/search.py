"""Measure the local index: recall of the gold passages, or time and memory on a synthetic corpus.

python -m benchmarks.search --data FOLDER [--passages 1000000]

FOLDER holds corpus.jsonl and question files whose rows name their gold passages under `metadata`.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import mean

import numpy as np

from skillforge.errors import UserError
from skillforge.tasks.questions import field, json_rows
from skillforge.tasks.retrievers import PASSAGE_WORDS, LocalIndex, read_passages
from skillforge.tasks.search import Search

RARE_SHARE, RARE_WORDS = 0.06, 5_000_000  # stand-ins for the names that a larger corpus would add
BATCH = 1000


def recall(index: LocalIndex, path: Path) -> None:
    keys = ("metadata.gold_passage_ids", "metadata.heuristic_passage_ids")
    rows = [(row["question"], set(gold)) for _, row in json_rows(path) if (gold := field(row, keys))]
    for k in (3, 10) if rows else ():
        shares = [len(gold & {x.id for x in index.best(question, k)}) / len(gold) for question, gold in rows]
        some, every = mean(share > 0 for share in shares), mean(share == 1 for share in shares)
        print(
            f"{path.stem}, {len(rows)} questions, top {k}: recall {mean(shares):.1%}, any {some:.1%}, all {every:.1%}"
        )


def expert_wins(benchmark: Search) -> None:
    tasks, wins = benchmark.tasks("train"), 0
    for task in tasks:
        env, expert = benchmark.start(task), benchmark.expert(task, [], random.Random(0))
        step = env.reset()
        while not step.done:
            step = env.step(expert(step))
        wins += step.success
    print(f"expert: won {wins} of {len(tasks)} training questions")


def synthesise(sample: Path, corpus: Path, count: int) -> None:
    """Words drawn as often as the sample uses them, and a long tail of invented ones that follows Zipf's law."""
    words = np.array([word for passage in read_passages(sample) for word in passage.text.split()], dtype=object)
    rng = np.random.default_rng(0)
    with corpus.open("w", encoding="utf-8") as file:
        for start in range(0, count, BATCH):
            drawn = rng.choice(words, (min(BATCH, count - start), 2 + PASSAGE_WORDS))
            rare = rng.random(drawn.shape) < RARE_SHARE
            drawn[rare] = [f"w{int(rank)}" for rank in 1000 * (RARE_WORDS / 1000) ** rng.random(rare.sum())]
            for number, row in enumerate(drawn, start):
                contents = f'"{" ".join(row[:2])}"\n{" ".join(row[2:])}'
                file.write(json.dumps({"id": str(number), "contents": contents}) + "\n")


def megabytes(name: str) -> int:
    """A figure of this process, from Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) // 1024


def time_index(corpus: Path) -> None:
    began, cpu = time.perf_counter(), time.process_time()
    index = LocalIndex(corpus)
    seconds, disk = time.perf_counter() - began, sum(path.stat().st_size for path in index.folder.iterdir())
    print(f"corpus: {len(index):,} passages, {corpus.stat().st_size >> 20} MB, {len(index.terms):,} stems")
    print(f"index: {seconds:.1f} s ({time.process_time() - cpu:.1f} s of CPU), peak {megabytes('VmHWM')} MB")
    print(f"cache: {disk >> 20} MB")


def time_queries(corpus: Path, queries: list[str]) -> None:
    began = time.perf_counter()
    index = LocalIndex(corpus)
    print(f"start from the cache: {1000 * (time.perf_counter() - began):.0f} ms")
    times, cpu = [], time.process_time()
    for query in queries:
        began = time.perf_counter()
        index.search([query], 3)
        times.append(1000 * (time.perf_counter() - began))
    spread = f"mean {mean(times):.1f} ms, 99th percentile {np.percentile(times, 99):.1f}, slowest {max(times):.1f}"
    print(f"{len(times)} queries: {spread}; {1000 * (time.process_time() - cpu) / len(times):.1f} ms of CPU each")
    print(f"memory: {megabytes('RssAnon')} MB private, {megabytes('RssFile')} MB of mapped files")


def in_new_process(function: Callable[..., None], *arguments: object) -> None:
    """So that each figure for memory is that stage's own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed with exit code {process.exitcode}")


def measure(data: Path, passages: int | None, scratch: Path) -> None:
    benchmark, sample = Search(data), data / "corpus.jsonl"
    if passages:
        corpus = scratch / "corpus.jsonl"
        synthesise(sample, corpus, passages)
        in_new_process(time_index, corpus)
        in_new_process(time_queries, corpus, [task.goal for task in benchmark.tasks("all")])
    else:
        for path in sorted(data.glob("*.jsonl")):
            recall(LocalIndex(sample), path)
        expert_wins(benchmark)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--passages", type=int, help="time a synthetic corpus of this size")
    flags = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        try:
            measure(flags.data, flags.passages, Path(scratch))
        except UserError as error:
            raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
