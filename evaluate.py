"""Play every task of a split once, and write results.json and one row a task.

    python evaluate.py --env alfworld --model runs/grpo --split valid_unseen --out runs/test
    python evaluate.py --model http://localhost:8000/v1 --out runs/api

A trained model is given the library and the prompt form that were saved with it. The library is never changed.
"""

from dataclasses import dataclass
from statistics import fmean

import envs
from skillforge import files, ranks, saved, scores
from skillforge.chat import frozen_agent
from skillforge.episodes import Episode
from skillforge.flags import Frozen, launch
from skillforge.runs import Run, library_path, load_library, warn_of_stray_types


@dataclass(kw_only=True)
class Evaluate(Frozen):
    split: str | None = None
    """Default: the benchmark's test split."""
    limit: int | None = None
    """Only this many tasks, spread evenly over the split."""


def main(flags: Evaluate) -> None:
    run, benchmark = Run(flags), envs.from_flags(flags)
    split = flags.split or benchmark.test_split
    tasks, library = scores.choose_tasks(benchmark, split, flags.limit), load_library(flags, benchmark)
    if flags.limit is None:
        warn_of_stray_types(library, tasks)
    results = run.folder / "results.json"
    outdated = results.exists() and files.read_json(results)["evaluated"]["model_step"] != run.model_step
    if flags.dry_run or (not outdated and run.finished(results.name)):
        return
    player, _ = frozen_agent(flags)
    run.start()
    episodes = scores.play_each_once(benchmark, tasks, library, player, flags)
    if ranks.rank() != 0:
        return

    total = scores.with_interval(episodes)
    per_type = {name or "untyped": scores.with_interval(group) for name, group in scores.by_type(episodes).items()}
    subject = {
        "env": benchmark.name,
        "settings": dict(benchmark.settings),
        "split": split,
        "model": saved.locate(flags.model),
        "model_step": run.model_step,
        "skills": library_path(flags, benchmark),
    }
    settings = {name: getattr(flags, name) for name in ("api_model", "top_k", "temperature", "seed", "limit")}
    files.write_jsonl(run.folder / "episodes.jsonl", map(Episode.readable, episodes))
    over_types = {key: fmean(row[key] for row in per_type.values()) for key in ("success", "score")}
    files.write_json(
        results, total | {"per_type": per_type, "mean_over_types": over_types, "evaluated": subject | settings}
    )

    partial_credit = benchmark.score_name != "score" or total["score"] != total["success"]
    for name, row in [*sorted(per_type.items()), (f"all of {split}", total), ("mean over types", over_types)]:
        count = f"n={row['n']}" if "n" in row else ""
        interval = "[{:.1%}, {:.1%}]".format(*row["interval"]) if "n" in row else ""
        score = f"{benchmark.score_name} {row['score']:.3f}" if partial_credit else ""
        print(f"{name:<24} {count:<7} {row['success']:6.1%}  {interval:<17} {score}".rstrip())
    print(
        f"{total['turns']:.1f} turns an episode, {total['malformed']:.1%} malformed replies, {total['errors']} errors"
    )


if __name__ == "__main__":
    launch({Evaluate: main}, __doc__)
