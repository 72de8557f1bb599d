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

from skillforge.episodes import UserError
from skillforge.tasks.search.benchmark import Search
from skillforge.tasks.search.retrievers import PASSAGE_WORDS, LocalIndex, read_passages
from skillforge.tasks.tables import read_jsonl

RARE_WORDS = 5_000_000  # stand-ins for the names that a larger corpus would add
RARE_SHARE = 0.06
BATCH = 1000


def recall(index: LocalIndex, path: Path) -> None:
    rows = []
    for record in read_jsonl(path):
        gold = record.get("metadata.gold_passage_ids") or record.get("metadata.heuristic_passage_ids")
        if gold:
            rows.append((record.get("question"), set(gold)))
    if not rows:
        return
    for top in (3, 10):
        shares = []  # of each question's gold passages, the share that was found
        for question, gold in rows:
            found = {passage.id for passage in index.best(question, top)}
            shares.append(len(gold & found) / len(gold))
        some = mean(share > 0 for share in shares)
        every = mean(share == 1 for share in shares)
        figures = f"recall {mean(shares):.1%}, any {some:.1%}, all {every:.1%}"
        print(f"{path.stem}, {len(rows)} questions, top {top}: {figures}")


def expert_wins(benchmark: Search) -> None:
    tasks = benchmark.tasks("train")
    wins = 0
    for task in tasks:
        env = benchmark.start(task)
        expert = benchmark.expert(task, [], random.Random(0))
        step = env.reset()
        while not step.done:
            step = env.step(expert(step))
        wins += step.success
    print(f"expert: won {wins} of {len(tasks)} training questions")


def synthesise(sample: Path, corpus: Path, count: int) -> None:
    """Words drawn as often as the sample uses them, and a long tail of invented ones that follows Zipf's law."""
    sample_words = []
    for passage in read_passages(sample):
        sample_words += passage.text.split()
    words = np.array(sample_words, dtype=object)
    rng = np.random.default_rng(0)
    with corpus.open("w", encoding="utf-8") as file:
        for start in range(0, count, BATCH):
            size = min(BATCH, count - start)
            drawn = rng.choice(words, (size, 2 + PASSAGE_WORDS))  # two for the title
            rare = rng.random(drawn.shape) < RARE_SHARE
            ranks = 1000 * (RARE_WORDS / 1000) ** rng.random(rare.sum())
            drawn[rare] = [f"w{int(rank)}" for rank in ranks]
            for number, row in enumerate(drawn, start):
                title = " ".join(row[:2])
                text = " ".join(row[2:])
                contents = f'"{title}"\n{text}'
                file.write(json.dumps({"id": str(number), "contents": contents}) + "\n")


def megabytes(name: str) -> int:
    """A figure of this process, from Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    line = next(line for line in lines if line.startswith(name))
    kilobytes = int(line.split()[1])
    return kilobytes // 1024


def time_index(corpus: Path) -> None:
    began = time.perf_counter()
    began_cpu = time.process_time()
    index = LocalIndex(corpus)
    seconds = time.perf_counter() - began
    cpu_seconds = time.process_time() - began_cpu
    disk = sum(path.stat().st_size for path in index.folder.iterdir())
    print(f"corpus: {len(index):,} passages, {corpus.stat().st_size >> 20} MB, {len(index.terms):,} stems")
    print(f"index: {seconds:.1f} s ({cpu_seconds:.1f} s of CPU), peak {megabytes('VmHWM')} MB")
    print(f"cache: {disk >> 20} MB")


def time_queries(corpus: Path, queries: list[str]) -> None:
    began = time.perf_counter()
    index = LocalIndex(corpus)
    print(f"start from the cache: {1000 * (time.perf_counter() - began):.0f} ms")
    times = []  # in milliseconds
    began_cpu = time.process_time()
    for query in queries:
        began = time.perf_counter()
        index.search([query], 3)
        times.append(1000 * (time.perf_counter() - began))
    spread = f"mean {mean(times):.1f} ms, 99th percentile {np.percentile(times, 99):.1f}, slowest {max(times):.1f}"
    cpu_each = 1000 * (time.process_time() - began_cpu) / len(times)
    print(f"{len(times)} queries: {spread}; {cpu_each:.1f} ms of CPU each")
    print(f"memory: {megabytes('RssAnon')} MB private, {megabytes('RssFile')} MB of mapped files")


def in_new_process(function: Callable[..., None], *arguments: object) -> None:
    """So that each figure for memory is that stage's own."""
    process = multiprocessing.get_context("spawn").Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"{function.__name__} failed with exit code {process.exitcode}")


def measure(data: Path, passages: int | None, scratch: Path) -> None:
    benchmark = Search(data)
    sample = data / "corpus.jsonl"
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
