"""`evaluate.py --memory`: a split's tasks arrive as streams, whose memories start empty."""

import random
from collections import defaultdict
from functools import partial
from statistics import fmean
from typing import Any

from skillforge import files, ranks, stats
from skillforge.benchmark import Benchmark
from skillforge.episodes import Chat, Task
from skillforge.journal import Journal
from skillforge.rollout import Player, report
from skillforge.skillos import analyses, streams
from skillforge.skillos.memories import MEMORIES
from skillforge.skillos.streams import Stream
from skillforge.stats import derive_seed
from skillforge.stream_flags import Streaming


def draw_streams(tasks: list[Task], flags: Streaming) -> list[Stream]:
    """Order after order. They depend on --seed alone, so that all kinds of memory meet the same streams."""
    drawn = []
    for order in range(flags.orders):
        seed = derive_seed(flags.seed, "stream", order)
        parts = defaultdict(list)
        for task in random.Random(seed).sample(tasks, len(tasks)):
            parts[task.type if flags.stream_per_type else None].append(task)
        drawn += [Stream(part, seed, derive_seed(seed, name)) for name, part in parts.items()]
    return drawn


def play_streams(
    benchmark: Benchmark,
    tasks: list[Task],
    player: Player,
    writer: Chat,
    judge_chat: Chat,
    flags: Streaming,
    journal: Journal | None = None,
) -> list[Stream]:
    memory = MEMORIES[flags.memory]
    write = streams.chat_writer(writer, flags)
    self_judge = judge_chat if flags.outcome == "judged" and flags.memory != "none" else None
    played = ranks.spread(
        lambda share: streams.play_streams(benchmark, share, player, memory, write, flags, self_judge, journal),
        draw_streams(tasks, flags),
    )
    report(streams.episodes_of(played), flags.out)
    streams.warn_of_lost_replies(played)
    return played


def stream_results(played: list[Stream], flags: Streaming) -> dict[str, Any]:
    """Also writes what the memory was asked, and each stream's last repository as Markdown and as a library."""
    visits = []
    for number, stream in enumerate(played, 1):
        with files.whole_folder(flags.out / "repositories" / f"stream-{number}") as folder:
            ranks.on_first(partial(streams.write_repository, stream, folder))
        visits += [visit for visit in stream.visits if visit.episode.error is None]
    records = [visit.record() for visit in visits if visit.request]
    ranks.on_first(lambda: files.write_jsonl(flags.out / "curator.jsonl", records))

    size = len(played) // flags.orders
    orders = [streams.episodes_of(played[start : start + size]) for start in range(0, len(played), size)]
    settings = {name: getattr(flags, name) for name in ("memory", "curator", "outcome", "orders")}
    return settings | {
        "per_order": [stats.success_rate(order) for order in orders],
        "repository_size": fmean(len(stream.library.live()) for stream in played),
        **analyses.figures(played),
    }
