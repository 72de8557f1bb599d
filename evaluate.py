"""Play every task of a split once, and write results.json and one row a task.

    python evaluate.py --env alfworld --model runs/grpo --split valid_unseen --out runs/test
    python evaluate.py --model http://localhost:8000/v1 --out runs/api
    python evaluate.py --env alfworld --model MODEL --memory curator --curator runs/curator --out runs/stream

A trained model is given the library and the prompt form that were saved with it. The library is never changed.
With --memory the tasks arrive as a stream, as in SkillOS: the memory starts empty and is edited after each task.
"""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any, Literal

import envs
from skillforge import chat, files, judge, ranks, saved, scores, streams
from skillforge.chat import Chat
from skillforge.episodes import Benchmark, Episode, Task
from skillforge.errors import UserError
from skillforge.flags import Frozen, launch
from skillforge.rollout import Player, derive_seed
from skillforge.runs import Run, library_path, load_library, warn_of_stray_types
from skillforge.streams import Stream


@dataclass(kw_only=True)
class Evaluate(Frozen, streams.Curating):
    split: str | None = None
    """Default: the benchmark's test split."""
    limit: int | None = None
    """Only this many tasks, spread evenly over the split."""
    repeats: int = 1
    """Play each task under this many sampling seeds, from --seed up."""
    memory: Literal["library", "none", "curator", "reasoningbank", "memp"] = "library"
    """library: --skills, unchanged. The others are streams, with no memory or with one that is kept in that way."""
    curator: str | None = None
    """Who writes the memory: a local model, a run folder or an OpenAI-compatible URL. Default: --model."""
    curator_model: str | None = None
    """The model's name at that URL. Default: the only one that it serves."""
    outcome: Literal["judged", "true"] = "judged"
    """What the memory is told of a task: a judge's view of the attempt, or the truth. The score is always the truth."""
    judge: str | None = None
    """That judge: a local model or a URL. Default: --model judges itself."""
    orders: int = 3
    """Of the tasks in a stream. Each order plays every task once."""
    stream_per_type: bool = False
    """Give each task type a stream and a memory of its own."""


def draw_streams(tasks: list[Task], flags: Evaluate) -> list[Stream]:
    """Order after order. They depend on --seed alone, so that all kinds of memory meet the same streams."""
    drawn = []
    for order in range(flags.orders):
        seed, parts = derive_seed(flags.seed, "stream", order), defaultdict(list)
        for task in random.Random(seed).sample(tasks, len(tasks)):
            parts[task.type if flags.stream_per_type else None].append(task)
        drawn += [Stream(part, seed, derive_seed(seed, name)) for name, part in parts.items()]
    return drawn


def play_streams(
    benchmark: Benchmark, tasks: list[Task], player: Player, writer: Chat, judge_chat: Chat, flags: Evaluate
) -> list[Stream]:
    memory, write = streams.MEMORIES[flags.memory], streams.chat_writer(writer, flags)
    judging = judge_chat if flags.outcome == "judged" and flags.memory != "none" else None
    played = ranks.spread(
        lambda share: streams.play_streams(benchmark, share, player, memory, write, flags, judging),
        draw_streams(tasks, flags),
    )
    scores.check_errors(streams.episodes_of(played))
    return played


def stream_results(played: list[Stream], flags: Evaluate) -> dict[str, Any]:
    """Also writes what the memory was asked, and each stream's last repository as Markdown and as a library."""
    for number, stream in enumerate(played, 1):
        with files.whole_folder(flags.out / "repositories" / f"stream-{number}") as folder:
            ranks.on_first(partial(streams.write_repository, stream, folder))
    visits = [visit for stream in played for visit in stream.visits if visit.episode.error is None]
    ranks.on_first(lambda: files.write_jsonl(flags.out / "curator.jsonl", (x.record() for x in visits if x.request)))
    size = len(played) // flags.orders
    orders = [streams.episodes_of(played[start : start + size]) for start in range(0, len(played), size)]
    return {name: getattr(flags, name) for name in ("memory", "curator", "outcome", "orders")} | {
        "per_order": [scores.success_rate(order) for order in orders],
        "repository_size": fmean(len(stream.library.live()) for stream in played),
        "outcome_accuracy": fmean(visit.won == visit.episode.success for visit in visits),
    }


def write_results(episodes: list[Episode], evaluated: dict[str, Any], more: dict[str, Any], flags: Evaluate) -> Any:
    figures = partial(scores.with_interval, repeats=flags.repeats if flags.memory == "library" else flags.orders)
    per_type = {name or "untyped": figures(group) for name, group in scores.by_type(episodes).items()}
    over_types = {key: fmean(row[key] for row in per_type.values()) for key in ("success", "score")}
    settings = {name: getattr(flags, name) for name in ("api_model", "top_k", "temperature", "seed", "limit")}
    results = figures(episodes) | more
    if flags.repeats > 1:
        per_seed = [scores.success_rate(part) for part in scores.in_parts(episodes, flags.repeats)]
        results |= {"repeats": flags.repeats, "per_seed": per_seed}
    results |= {"per_type": per_type, "mean_over_types": over_types, "evaluated": evaluated | settings}
    files.write_jsonl(flags.out / "episodes.jsonl", map(Episode.readable, episodes))
    files.write_json(flags.out / "results.json", results)
    return results


def print_results(results: dict[str, Any], score_name: str) -> None:
    partial_credit = score_name != "score" or results["score"] != results["success"]
    totals = {f"all of {results['evaluated']['split']}": results, "mean over types": results["mean_over_types"]}
    for name, row in chain(sorted(results["per_type"].items()), totals.items()):
        count = f"n={row['n']}" if "n" in row else ""
        interval = "[{:.1%}, {:.1%}]".format(*row["interval"]) if "n" in row else ""
        score = f"{score_name} {row['score']:.3f}" if partial_credit else ""
        print(f"{name:<24} {count:<7} {row['success']:6.1%}  {interval:<17} {score}".rstrip())
    print("{turns:.1f} turns an episode, {malformed:.1%} malformed replies, {errors} errors".format(**results))
    if "per_seed" in results:
        print(f"by seed: {', '.join(f'{rate:.1%}' for rate in results['per_seed'])}")
    if stream := results.get("stream"):
        print(f"by order: {', '.join(f'{rate:.1%}' for rate in stream['per_order'])}", end="; ")
        print(
            "{repository_size:.1f} skills at the end; {outcome} outcomes, {outcome_accuracy:.0%} right".format(**stream)
        )


def main(flags: Evaluate) -> None:
    streaming = flags.memory != "library"
    if flags.skills if streaming else flags.curator:
        raise UserError("a stream starts empty, and only a stream is curated: give --skills, or --memory and --curator")
    if streaming and flags.repeats > 1:
        raise UserError("a stream is repeated in other orders: use --orders in place of --repeats")
    run, benchmark = Run(flags), envs.from_flags(flags)
    split = flags.split or benchmark.test_split
    tasks, library = scores.choose_tasks(benchmark, split, flags.limit), load_library(flags, benchmark)
    if flags.limit is None and not streaming:
        warn_of_stray_types(library, tasks)
    evaluated = {
        "env": benchmark.name,
        "settings": dict(benchmark.settings),
        "split": split,
        "model": saved.locate(flags.model),
        "model_step": run.model_step,
        "curator_step": saved.note(flags.curator).get("step") if flags.curator else None,
        "skills": None if streaming else library_path(flags, benchmark),
    }
    results = run.folder / "results.json"
    before = files.read_json(results)["evaluated"] if results.exists() else evaluated
    outdated = any(before.get(key) != evaluated[key] for key in ("model_step", "curator_step"))
    if not outdated and run.finished(results.name):
        return
    curator = chat.connect("curator", flags.curator, flags.curator_model, flags, flags.think) if flags.curator else None
    judge_chat = judge.connect(flags)
    if flags.dry_run:
        return
    player, own = chat.frozen_agent(flags)
    run.start()
    if streaming:
        played = play_streams(benchmark, tasks, player, curator or own, judge_chat or own, flags)
        episodes, more = streams.episodes_of(played), {"stream": stream_results(played, flags)}
    else:
        episodes, more = scores.play_each_once(benchmark, tasks, library, player, flags, flags.repeats), {}
    if ranks.rank() == 0:
        print_results(write_results(episodes, evaluated, more, flags), benchmark.score_name)


if __name__ == "__main__":
    launch({Evaluate: main}, __doc__)
