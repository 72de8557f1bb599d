"""Supervised training on winning episodes: cross-entropy on the replies, and on nothing else.

The cold start of the paper uses the pre-retirement episodes that succeeded and saw no retired skill:
    python train_sft.py --env alfworld --from runs/pre-retire --out runs/sft
A SkillFurnace export holds the same episodes as text, so --from that trains any other model on them.
A model that is too small ever to win first imitates the benchmark's expert, which is our addition:
    python train_sft.py --env alfworld --expert-episodes 600 --epochs 1 --out runs/warm-up
"""

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, fields, replace
from pathlib import Path
from textwrap import shorten
from typing import Annotated, Literal

import tyro

import envs
from skillforge import files, furnace, ranks, saved, streams
from skillforge.episodes import Benchmark, Episode
from skillforge.errors import UserError
from skillforge.flags import Training, launch
from skillforge.prompts import Form
from skillforge.rollout import ExpertPlayer, Job, derive_seed, draw_tasks, play
from skillforge.runs import Run, load_library, pre_retirement_episodes, pre_retirement_flags, retirement_filter
from skillforge.skills import Library
from skillforge.tokens import Tokens

FULL_LR, LORA_LR = 1e-4, 3e-4


@dataclass(kw_only=True)
class TrainSft(Training):
    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """A pre-retirement folder or furnace export. Its prompt form is used, and its library unless --skills is given."""
    expert_episodes: int | None = None
    """Let the benchmark's expert play this many episodes, in place of --from."""
    role: Literal["agent", "curator", "selfplay"] = "agent"
    """Whose replies those episodes show: the agent's, a curator's, or those of self-play's three games."""
    epochs: int = 3
    """Passes over the kept episodes."""
    episodes_per_step: int = 16
    """The batch of one optimiser step."""
    save_every: int = 100
    """Steps between checkpoints."""


def expert_episodes(
    flags: TrainSft, benchmark: Benchmark, library: Library, tokens: Tokens, count: int
) -> list[Episode]:
    if flags.role == "curator":
        return streams.demonstrations(benchmark, tokens, flags, count)
    if flags.role == "selfplay":
        from skillforge.tasks import almanac

        return almanac.demonstrations(benchmark, library, tokens, flags, count)
    rng = random.Random(derive_seed(flags.seed, "practice"))
    tasks = draw_tasks(benchmark.tasks(benchmark.train_split), 0, count, derive_seed(flags.seed, "expert"))
    jobs = []
    for task, retrieved in zip(tasks, library.retrieve_for_training(tasks, flags.top_k), strict=True):
        task, skills = benchmark.practice(rng) or (task, retrieved)
        skills = library.retrieve(task, flags.top_k) if skills is None else skills
        jobs.append(Job(task, skills[: flags.top_k], rng.getrandbits(62)))
    return play(benchmark, jobs, ExpertPlayer(benchmark, tokens), flags)


def with_form_of(folder: Path, flags: TrainSft) -> TrainSft:
    """The prompts are already built, so the model learns, and must remember, the form that they were played in."""
    played = furnace.played_with(folder) if furnace.is_export(folder) else pre_retirement_flags(folder)
    form = {field.name: played[field.name] for field in fields(Form) if field.name in set(played) - {"max_turns"}}
    form["prompt"] = form["prompt"] and folder / saved.WORDING
    return replace(flags, **form)


def recorded_episodes(folder: Path, benchmark: Benchmark, tokens: Tokens) -> list[Episode]:
    if furnace.is_export(folder):
        episodes = furnace.sft_episodes(folder, tokens)
    elif files.read_json(folder / "summary.json").get("vocabulary") == tokens.fingerprint():
        episodes = pre_retirement_episodes(folder)
    else:
        raise UserError(
            f"the episodes in {folder} are in another model's tokens: train from their `forge.py export --to furnace`"
        )
    if not {episode.task for episode in episodes} <= set(benchmark.tasks(benchmark.train_split)):
        raise UserError(f"{folder} has tasks that are not training tasks of {benchmark.name}: check --env and --data")
    return episodes


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate: up over the first twentieth of the steps, then down in a line."""
    rise = math.ceil(steps / 20)
    return min(step / rise, (steps + 1 - step) / (steps + 1 - rise))


def main(flags: TrainSft) -> None:
    if (flags.source is None) == (flags.expert_episodes is None):
        raise UserError("give either --from, a pre-retirement folder or a furnace export, or --expert-episodes N")
    if flags.source and not flags.dry_run:
        flags = with_form_of(flags.source, flags)
    run, benchmark = Run(flags), envs.from_flags(flags)
    inherits = flags.source and not flags.skills  # a dry run comes before --from has been made
    if run.finished("final") or (flags.dry_run and inherits):
        return
    library = (
        Library.load(flags.source / saved.LIBRARY) if flags.source and inherits else load_library(flags, benchmark)
    )
    if flags.dry_run:
        return
    tokens = Tokens(flags.model, flags.think)
    if flags.source:
        played = recorded_episodes(flags.source, benchmark, tokens)
    else:
        played = expert_episodes(flags, benchmark, library, tokens, flags.expert_episodes or 0)
    kept = retirement_filter(played, library)
    if not kept:
        raise UserError(
            f"none of the {len(played)} episodes is a win to learn from: warm up with --expert-episodes first"
        )
    per_type = dict(Counter(str(episode.task.type) for episode in kept).most_common())
    counts = shorten(", ".join(f"{n} {name}" for name, n in per_type.items() if name != "None"), 200)
    ranks.say(f"kept {len(kept)} of {len(played)} episodes" + (f": {counts}" if counts else ""))

    from skillforge.learner import Learner, uses_lora

    lr = (LORA_LR if uses_lora(flags) else FULL_LR) if flags.lr is None else flags.lr
    run.start()
    ranks.on_first(lambda: files.write_jsonl(run.folder / "episodes.jsonl", map(Episode.readable, kept)))
    ranks.on_first(lambda: files.write_json(run.folder / "summary.json", {"played": len(played), "kept": per_type}))
    checkpoint, done = run.last_checkpoint()
    learner = Learner(flags, tokens, lr, checkpoint=checkpoint)
    order = draw_tasks(kept, 0, flags.epochs * len(kept), derive_seed(flags.seed, "sft"))
    steps = math.ceil(len(order) / flags.episodes_per_step)

    with run.catching_signals():
        for step in (bar := ranks.progress("SFT", done, steps)):
            began = time.perf_counter()
            batch = order[(step - 1) * flags.episodes_per_step : step * flags.episodes_per_step]
            rows = [row for episode in batch for row in episode.rows]
            weight = 1 / sum(len(row.sampled) for row in rows)
            loss = 0.0
            for micro_batch in learner.micro_batches(
                [replace(row, weights=[weight] * len(row.sampled)) for row in rows]
            ):
                share = -(learner.logprobs(micro_batch) * learner.column(micro_batch, "weights")).sum()
                learner.backward(share)
                loss += share.item()
            learner.optimizer.param_groups[0]["lr"] = lr * schedule(step, steps)
            metrics = {
                "loss": sum(ranks.gather(loss)),
                "grad_norm": learner.step(),
                "seconds": time.perf_counter() - began,
            }
            run.log("metrics.jsonl", step, metrics)
            bar.set_postfix(loss=f"{metrics['loss']:.3f}")
            run.end_step(step, learner, library, state={})
        run.save_model("final", learner, library, step=steps)
    run.drop_checkpoints()
    ranks.say(f"trained for {steps} steps: {run.folder / 'final'}")


if __name__ == "__main__":
    launch({TrainSft: main}, __doc__)
