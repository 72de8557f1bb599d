"""Measure WebShop's first build, its start-up from the cache, a step and the memory, and report how the expert did.

python -m benchmarks.webshop --data FOLDER [--products 100000]

With --products the shop is synthetic: the given products are repeated under new asins, each with one new word.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import resource
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from time import perf_counter, process_time

from skillforge.episodes import UserError
from skillforge.tasks.webshop.benchmark import WebShop
from skillforge.tasks.webshop.products import Sources, find_sources, read_list, read_table

PLAYS = 2000


def synthesise(sample: Sources, count: int, folder: Path) -> None:
    originals = [record for _, record in read_list(sample.items)]
    copies = {f"S{number:09}": originals[number % len(originals)] for number in range(count)}
    folder.mkdir()
    with (folder / "items_shuffle.json").open("w") as file:
        for number, (asin, record) in enumerate(copies.items()):
            copy = record | {"asin": asin, "full_description": f"{record['full_description']} {asin}"}
            file.write("[" if number == 0 else ",")
            file.write(json.dumps(copy))
        file.write("]")
    for name, source in (("items_ins_v2.json", sample.attributes), ("title_nouns.json", sample.nouns)):
        table = read_table(source)
        entries = {asin: table[record["asin"]] for asin, record in copies.items() if record["asin"] in table}
        (folder / name).write_text(json.dumps(entries))


@contextmanager
def measured(label: str) -> Iterator[None]:
    began = perf_counter()
    began_cpu = process_time()
    yield
    seconds = perf_counter() - began
    cpu_seconds = process_time() - began_cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "darwin":  # Linux counts kilobytes, and macOS bytes
        peak *= 1024
    print(f"{label}: {seconds:.2f} s, {cpu_seconds:.2f} s of CPU, peak {peak >> 20} MB")


def build(data: Path) -> None:
    with measured("first build"):
        WebShop(data)


def start_and_play(data: Path) -> None:
    with measured("start-up from the cache"):
        shop = WebShop(data)
    with measured("listing the training tasks"):
        tasks = shop.tasks("train")
    rng = random.Random(0)
    wins = 0
    times = defaultdict(list)
    played = rng.sample(tasks, min(PLAYS, len(tasks)))
    with measured(f"{len(played)} of {len(tasks)} training tasks played"):
        for task in played:
            env = shop.start(task)
            expert = shop.expert(task, [], rng)
            step = env.reset()
            for _ in range(shop.max_turns):
                action = expert(step)
                began = perf_counter()
                began_cpu = process_time()
                step = env.step(action)
                took = (perf_counter() - began, process_time() - began_cpu)
                times["step"].append(took)
                if action.startswith("search"):
                    times["search alone"].append(took)
                if step.done:
                    break
            wins += step.success
    for label, pairs in times.items():
        wall = 1000 * mean(seconds for seconds, _ in pairs)
        cpu = 1000 * mean(cpu_seconds for _, cpu_seconds in pairs)
        print(f"{label}: {wall:.2f} ms, {cpu:.2f} ms of CPU, over {len(pairs)}")
    print(f"expert: won {wins} of {len(played)}, {len(times['step']) / len(played):.1f} turns a play")


def in_new_process(work: Callable[..., object], *arguments: object) -> None:
    """So that each peak of memory is the work's own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        pool.submit(work, *arguments).result()


def measure(sources: Sources, products: int | None, scratch: Path) -> None:
    os.environ["XDG_CACHE_HOME"] = str(scratch / "cache")
    if products:
        in_new_process(synthesise, sources, products, scratch / "data")
        sources = find_sources(scratch / "data")
    print(f"product file: {sources.items.stat().st_size >> 20} MB")
    in_new_process(build, sources.items)
    disk = sum(path.stat().st_size for path in (scratch / "cache").rglob("*"))
    print(f"cache: {disk >> 20} MB")
    in_new_process(start_and_play, sources.items)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="an items_shuffle file, or its folder")
    parser.add_argument("--products", type=int, help="synthesise a shop of this size from --data")
    flags = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as scratch:
            measure(find_sources(flags.data), flags.products, Path(scratch))
    except UserError as error:
        raise SystemExit(str(error)) from error


if __name__ == "__main__":
    main()
