"""Play every task of a split once, and write results.json and one row a task.

    python evaluate.py --env alfworld --model runs/grpo --split valid_unseen --out runs/test
    python evaluate.py --model http://localhost:8000/v1 --out runs/api
    python evaluate.py --env alfworld --model MODEL --memory curator --curator runs/curator --out runs/stream

A trained model is given the library and the prompt form that were saved with it. The library is never changed.
With --memory the tasks arrive as a stream, as in SkillOS: the memory starts empty and is edited after each task.
"""

from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import Any, Literal

from tabulate import tabulate

import envs
from skillforge import files, ranks, saved, stats
from skillforge.api import Role
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision, connect, frozen_agent
from skillforge.config import AtLeastOne, ModelFlags, PromptFlags, PromptForm, RunFlags, launch, prompt_form, settle
from skillforge.episodes import Chat, Episode, Task, UserError
from skillforge.journal import Journal
from skillforge.judge import Judge, JudgeFlags, connect_judge
from skillforge.masking import without_secrets
from skillforge.rollout import Player, play_each_once, report_troubles, require_complete
from skillforge.runs import Run
from skillforge.skills import warn_of_stray_types
from skillforge.text import printable


@dataclass(kw_only=True)
class Evaluate(RunFlags, ModelFlags, PromptFlags, JudgeFlags):
    MAIN_FLAGS = "out resume env data model api_model skills split limit repeats temperature"

    split: str | None = None
    """The split to play. Default: the benchmark's test split."""
    limit: AtLeastOne | None = None
    """Play only this many tasks, spread evenly over the split."""
    repeats: AtLeastOne = 1
    """Play each task under this many sampling seeds, from --seed up."""
    judge: str | None = None
    """A local model or a URL. It judges a stream's attempts in place of --model, or else inexact free answers."""

    # SkillOS's streams
    memory: Literal["library", "none", "wins", "curator", "reasoningbank", "memp"] = "library"
    """library: --skills, unchanged. The others are streams, with no memory or with one that is kept in that way."""
    orders: AtLeastOne = 3
    """Orders in which a stream's tasks arrive. Each order plays every task once."""
    stream_per_type: bool = False
    """Give each task type a stream and a memory of its own."""
    outcome: Literal["judged", "true"] = "judged"
    """What the memory is told of a task: a judge's view of the attempt, or the truth. The score is always the truth."""
    curator: str | None = None
    """Who writes the memory: a local model, a run folder or an OpenAI-compatible URL. Default: --model."""
    curator_model: str | None = None
    """When --curator is a URL, the model's name there. Default: the only one that it serves."""
    curator_key_variable: str | None = None
    """When --curator is a URL, the environment variable that holds its key. Default: the agent's, on its server."""
    curator_tokens: AtLeastOne = 4096
    """The curator's reply after each task is cut off after this many tokens."""
    curator_prompt_tokens: AtLeastOne = 16384
    """About the most tokens that the curator reads. A longer attempt loses its middle."""


def _success_by_part(episodes: list[Episode], parts: int) -> list[float]:
    """For each sampling seed or order. One whose episodes all ended in errors has no rate, and is left out."""
    return [stats.success_rate(part) for part in stats.in_parts(episodes, parts) if stats.scored(part)]


def play_as_streams(
    benchmark: Benchmark,
    tasks: list[Task],
    player: Player,
    curator: Chat,
    judge: Judge,
    flags: Evaluate,
    form: PromptForm,
    journal: Journal,
) -> tuple[list[Episode], dict[str, Any]]:
    """The episodes, and the streams' figures. Also writes what the memory was asked, and each last repository."""
    from skillforge.skillos import memories, streams

    play = partial(
        streams.play_streams,
        benchmark,
        player=player,
        memory=memories.MEMORIES[flags.memory],
        write=streams.chat_writer(curator, flags.curator_tokens, form.temperature),
        form=form,
        self_judge=judge if flags.outcome == "judged" and flags.memory != "none" else None,
        prompt_tokens=flags.curator_prompt_tokens,
        journal=journal,
    )
    played = ranks.spread(play, streams.in_orders(tasks, flags.orders, flags.stream_per_type, flags.seed))
    episodes = streams.episodes_of(played)
    report_troubles(episodes, flags.out)
    streams.warn_of_lost_replies(played)

    for number, stream in enumerate(played, 1):
        with files.whole_folder(flags.out / "repositories" / f"stream-{number}") as folder:
            ranks.on_first(partial(streams.write_repository, stream, folder))
    records = [visit.record() for stream in played for visit in stream.scored if visit.request]
    ranks.on_first(lambda: files.write_jsonl(flags.out / "curator.jsonl", records))
    return episodes, {
        "memory": flags.memory,
        "curator": flags.curator,
        "outcome": flags.outcome,
        "orders": flags.orders,
        "per_order": _success_by_part(episodes, flags.orders),
        "repository_size": fmean(len(stream.library.live()) for stream in played),
        **streams.use_figures(played),
    }


def _success_by_turn(episodes: list[Episode]) -> list[float]:
    """What a limit of 1, 2, 3... turns would have given. The agent is never told its limit."""
    lengths = [len(episode.turns) for episode in episodes if episode.success]
    longest = max(len(episode.turns) for episode in episodes)
    return [sum(length <= limit for length in lengths) / len(episodes) for limit in range(1, longest + 1)]


def write_results(episodes: list[Episode], evaluated: dict[str, Any], more: dict[str, Any], flags: Evaluate) -> Any:
    repeats = flags.repeats if flags.memory == "library" else flags.orders
    results = stats.with_interval(episodes, repeats) | more
    results["incomplete"] = results["errors"] > 0
    results["reward"] = flags.reward
    if flags.repeats > 1:
        results["repeats"] = flags.repeats
        results["per_seed"] = _success_by_part(episodes, flags.repeats)
    results["success_by_turn"] = _success_by_turn(stats.scored(episodes))
    per_type = {}
    for name, group in stats.by_type(episodes).items():
        per_type[name or "untyped"] = stats.with_interval(group, repeats)
    results["per_type"] = per_type
    results["mean_over_types"] = {key: fmean(row[key] for row in per_type.values()) for key in ("success", "score")}
    results["evaluated"] = evaluated
    files.write_jsonl(flags.out / "episodes.jsonl", map(Episode.readable, episodes))
    files.write_json(flags.out / "results.json", results)
    return results


def print_results(results: dict[str, Any], score_name: str) -> None:
    has_partial_credit = score_name != "score" or results["score"] != results["success"]
    rows = sorted(results["per_type"].items())
    rows.append((f"all of {results['evaluated']['split']}", results))
    rows.append(("mean over types", results["mean_over_types"]))
    table = []
    for name, row in rows:
        count = f"n={row['n']}" if "n" in row else ""
        interval = "[{:.1%}, {:.1%}]".format(*row["interval"]) if "n" in row else ""
        score = f"{score_name} {row['score']:.3f}" if has_partial_credit else ""
        table.append([printable(name), count, f"{row['success']:.1%}", interval, score])
    print(tabulate(table, tablefmt="plain", colalign=("left", "left", "right"), disable_numparse=True))
    cut = f", {results['cut_replies']:.1%} cut off" if "cut_replies" in results else ""  # earlier releases lack it
    replies = f"{results['malformed']:.1%} malformed replies{cut}"
    print(f"{results['turns']:.1f} turns an episode, {replies}, {results['errors']} errors")
    if results.get("incomplete"):
        print("INCOMPLETE: these figures leave out the episodes that ended in an error. --resume plays those again")
    if "per_seed" in results:
        print(f"by seed: {', '.join(f'{rate:.1%}' for rate in results['per_seed'])}")
    if "stream" in results:
        stream = results["stream"]
        print(f"by order: {', '.join(f'{rate:.1%}' for rate in stream['per_order'])}", end="; ")
        print(f"{stream['repository_size']:.1f} skills at the end", end="; ")
        print(f"{stream['outcome']} outcomes, {stream['outcome_accuracy']:.0%} right")


def _is_up_to_date(run: Run, evaluated: dict[str, Any]) -> bool:
    """An evaluation is done again when its model has trained on or its judge changed, and completed after errors."""
    results = run.folder / "results.json"
    if not results.exists() or files.read_json(results)["errors"]:
        return False
    before = files.read_json(results)["evaluated"]
    same_models = all(before.get(key) == evaluated[key] for key in ("model_step", "curator_step", "scored_by"))
    return same_models and run.finished(results.name)


def main(flags: Evaluate) -> None:
    settle(flags, flags.curator)
    streaming = flags.memory != "library"
    if (streaming and flags.skills) or (flags.curator and not streaming):
        raise UserError("a stream starts empty, and only a stream is curated: give --skills, or --memory and --curator")
    if streaming and flags.repeats > 1:
        raise UserError("a stream is repeated in other orders: use --orders in place of --repeats")
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    split = flags.split or benchmark.test_split
    tasks = choose_tasks(benchmark, split, flags.limit)
    library = run.load_library(benchmark)
    if flags.limit is None and not streaming:
        warn_of_stray_types(library, tasks)
    judges_answers = bool(flags.judge) and not streaming and (benchmark.name == "search" or benchmark.takes_a_judge)
    if flags.judge and not (streaming or judges_answers):
        ranks.say(
            "warning: --judge is not asked: it judges search or free answers, or the attempts of a --memory stream"
        )
    evaluated = {
        "env": benchmark.name,
        "settings": without_secrets(dict(benchmark.settings)),
        "split": split,
        "model": saved.locate(flags.model),
        "model_step": run.model_step,
        "curator_step": saved.note(flags.curator).get("step") if flags.curator else None,
        "skills": None if streaming else run.library_path(benchmark),
        "scored_by": "judge" if judges_answers else None,
    }
    evaluated |= {name: run.settings[name] for name in ("api_model", "top_k", "temperature", "seed", "limit")}
    if _is_up_to_date(run, evaluated):
        ranks.on_first(lambda: print_results(files.read_json(run.folder / "results.json"), benchmark.score_name))
        return
    precision = None if flags.dry_run else agent_precision(flags)  # it loads torch, which a dry run does not wait for
    evaluated["precision"] = precision
    about = [run.model_step, run.numbers(), *(["judged"] if judges_answers and benchmark.takes_a_judge else [])]
    journal = Journal(run.folder, about=[*about, precision] if precision else about)  # one result, one precision
    curator = None
    if flags.curator:
        settings = (flags.curator_tokens, form.temperature, flags.curator_key_variable)
        curator = connect(Role("curator", flags.curator, flags.curator_model, *settings), flags, form.think, journal)
    judge = connect_judge(flags, model_flags=flags)
    if judge and judges_answers:
        benchmark.use_judge(judge.ask)
    if flags.dry_run:
        return

    player, own_chat = frozen_agent(flags, form, benchmark, keeper=journal)
    run.start()
    more: dict[str, Any] = {}
    if streaming:
        judge = judge or Judge(own_chat, flags.judge_tokens, flags.seed)
        curator = curator or own_chat
        episodes, more["stream"] = play_as_streams(benchmark, tasks, player, curator, judge, flags, form, journal)
    else:
        episodes = play_each_once(benchmark, tasks, library, player, form, flags.seed, flags.repeats, journal.play)
    if judge and judges_answers and not benchmark.takes_a_judge:
        from skillforge.sesa import posing

        more |= posing.judge_answers(benchmark, episodes, judge)
    if ranks.rank() == 0:
        results = write_results(episodes, evaluated, more, flags)
        print_results(results, benchmark.score_name)
        if not results["incomplete"]:
            journal.clear()
    ranks.gather("written")  # a rank that fails takes the others with it
    require_complete(episodes, flags.max_error_share)


if __name__ == "__main__":
    launch({Evaluate: main}, __doc__)
