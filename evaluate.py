"""Play every task of a split once, and write results.json and one row a task.

    python evaluate.py --env alfworld --model runs/grpo --split valid_unseen --out runs/test
    python evaluate.py --model http://localhost:8000/v1 --out runs/api
    python evaluate.py --env alfworld --model MODEL --memory curator --curator runs/curator --out runs/stream

A trained model is given the library and the prompt form that were saved with it. The library is never changed.
With --memory the tasks arrive as a stream, as in SkillOS: the memory starts empty and is edited after each task.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Any

import envs
from skillforge import files, ranks, saved, stats
from skillforge.benchmark import choose_tasks
from skillforge.chat import connect, frozen_agent
from skillforge.config import (
    AtLeastOne,
    ModelFlags,
    PromptFlags,
    RunFlags,
    launch,
    prompt_form,
    settle,
    without_secrets,
)
from skillforge.episodes import Episode, UserError
from skillforge.journal import Journal
from skillforge.rollout import play_each_once, require_complete, warn_of_cut_replies
from skillforge.runs import Run
from skillforge.skills import warn_of_stray_types
from skillforge.stream_flags import Streaming


@dataclass(kw_only=True)
class Evaluate(RunFlags, ModelFlags, PromptFlags, Streaming):
    MAIN_FLAGS = "out resume env data model api_model skills split limit repeats temperature"

    split: str | None = None
    """The split to play. Default: the benchmark's test split."""
    limit: AtLeastOne | None = None
    """Play only this many tasks, spread evenly over the split."""
    repeats: AtLeastOne = 1
    """Play each task under this many sampling seeds, from --seed up."""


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
        results["per_seed"] = [stats.success_rate(part) for part in stats.in_parts(episodes, flags.repeats)]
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
    for name, row in rows:
        count = f"n={row['n']}" if "n" in row else ""
        interval = "[{:.1%}, {:.1%}]".format(*row["interval"]) if "n" in row else ""
        score = f"{score_name} {row['score']:.3f}" if has_partial_credit else ""
        print(f"{name:<24} {count:<7} {row['success']:6.1%}  {interval:<17} {score}".rstrip())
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
    settle(flags)
    streaming = flags.memory != "library"
    if (streaming and flags.skills) or (flags.curator and not streaming):
        raise UserError("a stream starts empty, and only a stream is curated: give --skills, or --memory and --curator")
    if streaming and flags.repeats > 1:
        raise UserError("a stream is repeated in other orders: use --orders in place of --repeats")
    form = prompt_form(flags, flags.model, flags.env)
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    split = flags.split or benchmark.test_split
    tasks = choose_tasks(benchmark, split, flags.limit)
    library = run.load_library(benchmark)
    if flags.limit is None and not streaming:
        warn_of_stray_types(library, tasks)
    judges_answers = bool(flags.judge) and not streaming and benchmark.name == "search"
    if flags.judge and not (streaming or judges_answers):
        ranks.say("warning: --judge is not asked: it judges search answers, or the attempts of a --memory stream")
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
    journal = Journal(run.folder, about=[run.model_step, run.numbers()])
    curator = None
    if flags.curator:
        curator = connect("curator", flags.curator, flags.curator_model, flags, form.think, journal)
    judge = connect("judge", flags.judge, flags.judge_model, flags) if flags.judge else None
    if flags.dry_run:
        return

    player, own_chat = frozen_agent(flags, form, keeper=journal)
    run.start()
    more: dict[str, Any] = {}
    if streaming:
        from skillforge.skillos import evaluation, streams

        played = evaluation.play_streams(
            benchmark, tasks, player, curator or own_chat, judge or own_chat, flags, journal
        )
        episodes = streams.episodes_of(played)
        warn_of_cut_replies(stats.cut_replies(episodes))
        more["stream"] = evaluation.stream_results(played, flags)
    else:
        episodes = play_each_once(benchmark, tasks, library, player, form, flags.seed, flags.repeats, journal.play)
    if judge and judges_answers:
        from skillforge.sesa import judging

        more |= judging.judge_answers(benchmark, episodes, judge, flags)
    if ranks.rank() == 0:
        results = write_results(episodes, evaluated, more, flags)
        print_results(results, benchmark.score_name)
        if not results["incomplete"]:
            journal.clear()
    ranks.gather("written")  # a rank that fails takes the others with it
    require_complete(episodes, flags.max_error_share)


if __name__ == "__main__":
    launch({Evaluate: main}, __doc__)
