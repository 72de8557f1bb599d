"""Play every task of a split once, and write results.json and one row a task.

    python evaluate.py --env alfworld --model runs/grpo --split valid_unseen --out runs/test
    python evaluate.py --model http://localhost:8000/v1 --out runs/api

A trained model is given the library and the prompt form that were saved with it. The library is never changed.
"""

from dataclasses import dataclass

import envs
from skillforge import files, ranks, saved, scores
from skillforge.chat import api_chat
from skillforge.episodes import Episode
from skillforge.flags import Common, launch
from skillforge.rollout import ChatPlayer, ModelPlayer, Player
from skillforge.runs import Run, library_path, load_library, warn_of_stray_types
from skillforge.tokens import Tokens


@dataclass(kw_only=True)
class Evaluate(Common):
    split: str | None = None
    """Default: the benchmark's test split."""
    limit: int | None = None
    """Only this many tasks, spread evenly over the split."""
    api_model: str | None = None
    """When --model is an OpenAI-compatible URL, the model's name there. Default: the only one that it serves."""


def load_player(flags: Evaluate) -> Player:
    if saved.is_url(flags.model):
        return ChatPlayer(api_chat(flags.model, flags.api_model, "model", "--api-model"), flags.temperature)
    tokens = Tokens(flags.model, flags.think)
    from skillforge.sampler import load_sampler

    return ModelPlayer(load_sampler(flags), tokens, flags.temperature)


def main(flags: Evaluate) -> None:
    run, benchmark = Run(flags), envs.load(flags.env, flags.data)
    split = flags.split or benchmark.test_split
    tasks, library = scores.choose_tasks(benchmark, split, flags.limit), load_library(flags, benchmark)
    if flags.limit is None:
        warn_of_stray_types(library, tasks)
    results = run.folder / "results.json"
    outdated = results.exists() and files.read_json(results)["evaluated"]["model_step"] != run.model_step
    if flags.dry_run or (not outdated and run.finished(results.name)):
        return
    player = load_player(flags)
    run.start()
    episodes = scores.play_each_once(benchmark, tasks, library, player, flags)
    if ranks.rank() != 0:
        return

    total = scores.with_interval(episodes)
    per_type = {name or "untyped": scores.with_interval(group) for name, group in scores.by_type(episodes).items()}
    subject = {
        "env": benchmark.name,
        "split": split,
        "model": saved.locate(flags.model),
        "model_step": run.model_step,
        "skills": library_path(flags, benchmark),
    }
    settings = {name: getattr(flags, name) for name in ("api_model", "top_k", "temperature", "seed", "limit")}
    files.write_jsonl(run.folder / "episodes.jsonl", map(Episode.readable, episodes))
    files.write_json(results, total | {"per_type": per_type, "evaluated": subject | settings})
    for name, row in [*sorted(per_type.items()), (f"all of {split}", total)]:
        print(f"{name:<24} n={row['n']:<5} {row['success']:6.1%}  [{row['interval'][0]:.1%}, {row['interval'][1]:.1%}]")
    print(
        f"{total['turns']:.1f} turns an episode, {total['malformed']:.1%} malformed replies, {total['errors']} errors"
    )


if __name__ == "__main__":
    launch({Evaluate: main}, __doc__)
