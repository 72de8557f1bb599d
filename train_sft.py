"""Supervised training on winning episodes: cross-entropy on the replies, and on nothing else.

The cold start of the paper uses the pre-retirement episodes that succeeded and saw no retired skill:
    python train_sft.py --env alfworld --from runs/pre-retire --out runs/sft
A SkillFurnace export holds the same episodes as text, so --from that trains any other model on them.
A model that is too small ever to win first imitates the benchmark's expert, which is our addition:
    python train_sft.py --env alfworld --expert-episodes 600 --epochs 1 --out runs/warm-up
"""

from __future__ import annotations

import math
import random
import time
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Annotated, Literal

import tyro

import envs
from skillforge import files, ranks, saved
from skillforge.benchmark import Benchmark
from skillforge.chat import frozen_agent
from skillforge.config import (
    REMEMBERED,
    AtLeastOne,
    ModelFlags,
    PromptFlags,
    PromptForm,
    RunFlags,
    TrainingFlags,
    launch,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, Player, play
from skillforge.runs import Run
from skillforge.skills import Library
from skillforge.stages import pre_retirement_episodes, pre_retirement_flags, retirement_filter
from skillforge.stats import derive_seed, draw_tasks

if TYPE_CHECKING:
    from skillforge.learner import Learner

FULL_LR = 1e-4
LORA_LR = 3e-4


@dataclass(kw_only=True)
class TrainSft(RunFlags, ModelFlags, PromptFlags, TrainingFlags):
    MAIN_FLAGS = "out resume env data model source expert_episodes epochs episodes_per_step lr lora_rank"

    source: Annotated[Path | None, tyro.conf.arg(name="from")] = None
    """A pre-retirement folder or furnace export. Its prompt form is used, and its library unless --skills is given."""
    expert_episodes: AtLeastOne | None = None
    """Let the benchmark's expert play this many episodes, in place of --from."""
    role: Literal["agent", "curator", "selfplay"] = "agent"
    """Whose replies the expert's episodes show: the agent's, a curator's, or those of self-play's three games."""
    executor: str | None = None
    """Under --role curator, the model or URL whose attempts the curator reads. Default: the benchmark's expert."""
    expert: str | None = None
    """Under --role curator, a model or URL whose wins the curator learns to note, whatever the executor did."""
    epochs: AtLeastOne = 3
    """Passes over the kept episodes."""
    episodes_per_step: AtLeastOne = 16
    """Episodes in the batch of one optimiser step."""
    save_every: AtLeastOne = 100
    """Steps between checkpoints."""


def curators_episodes(
    flags: TrainSft, form: PromptForm, benchmark: Benchmark, tokens: Tokens, count: int
) -> list[Episode]:
    from skillforge.skillos import memories

    def player(model: str) -> Player:
        frozen = replace(flags, model=model, sampler="transformers", load_in_4bit=False)
        return frozen_agent(frozen, replace(form, temperature=0.0), benchmark)[0]

    executor = player(flags.executor) if flags.executor else None
    taught = None
    if flags.expert:
        taught = memories.experts_lessons(benchmark, player(flags.expert), form, flags.seed, count)
    return memories.demonstrations(benchmark, tokens, form, flags.seed, count, executor, taught)


def expert_episodes(
    flags: TrainSft, form: PromptForm, benchmark: Benchmark, library: Library, tokens: Tokens, count: int
) -> list[Episode]:
    if flags.role == "curator":
        return curators_episodes(flags, form, benchmark, tokens, count)
    if flags.role == "selfplay":
        from skillforge.sesa import almanac

        return almanac.demonstrations(benchmark, library, tokens, form, flags.seed, count)
    rng = random.Random(derive_seed(flags.seed, "practice"))
    tasks = draw_tasks(benchmark.tasks(benchmark.train_split), 0, count, derive_seed(flags.seed, "expert"))
    jobs = []
    for task, retrieved in zip(tasks, library.retrieve_for_training(tasks, form.top_k), strict=True):
        task, skills = benchmark.practice(rng) or (task, retrieved)
        if skills is None:
            skills = library.retrieve(task, form.top_k)
        jobs.append(Job(task, skills[: form.top_k], rng.getrandbits(62)))
    return play(benchmark, jobs, ExpertPlayer(benchmark, tokens), form)


def with_form_of(folder: Path, form: PromptForm) -> PromptForm:
    """The prompts are already built, so the model learns, and must remember, the form that they were played in."""
    if saved.is_export(folder):
        from skillforge.reporting import furnace

        played = furnace.played_with(folder)
    else:
        played = pre_retirement_flags(folder)
    values = {name: played[name] for name in REMEMBERED if name in played and name != "max_turns"}
    for name, file in (("prompt", saved.WORDING), ("system_prompt", saved.SYSTEM_PROMPT)):
        if values.get(name):
            values[name] = folder / file if (folder / file).exists() else Path(values[name])
    return replace(form, **values)


def recorded_episodes(folder: Path, benchmark: Benchmark, tokens: Tokens) -> list[Episode]:
    if saved.is_export(folder):
        from skillforge.reporting import furnace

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


def _update(learner: Learner, batch: list[Episode]) -> dict[str, float]:
    """One optimiser step on the mean cross-entropy of the batch's sampled tokens."""
    rows = [row for episode in batch for row in episode.rows]
    weight = 1 / sum(len(row.sampled) for row in rows)
    weighted = [replace(row, weights=[weight] * len(row.sampled)) for row in rows]
    loss = 0.0
    for micro_batch in learner.micro_batches(weighted):
        logprobs = learner.logprobs(micro_batch)  # [sampled tokens]
        share = -(logprobs * learner.column(micro_batch, "weights")).sum()
        learner.backward(share)
        loss += share.item()
    return {"loss": sum(ranks.gather(loss)), "grad_norm": learner.step()}


def train(run: Run, flags: TrainSft, episodes: list[Episode], library: Library, tokens: Tokens, lr: float) -> None:
    from skillforge.learner import Learner, check_room
    from skillforge.model import describe_device

    checkpoint, done = run.last_checkpoint()
    order = draw_tasks(episodes, 0, flags.epochs * len(episodes), derive_seed(flags.seed, "sft"))
    steps = math.ceil(len(order) / flags.episodes_per_step)
    check_room(flags, training=flags, out=flags.out, steps=steps)
    learner = Learner(flags, training=flags, tokens=tokens, lr=lr, checkpoint=checkpoint)
    ranks.say(f"{flags.model}: {describe_device(learner.device, learner.dtype)}, no sampler")
    progress = ranks.progress("SFT", done, steps)
    with run.catching_signals():
        for step in progress:
            began = time.perf_counter()
            batch = order[(step - 1) * flags.episodes_per_step : step * flags.episodes_per_step]
            learner.optimizer.param_groups[0]["lr"] = lr * schedule(step, steps)
            metrics = _update(learner, batch)
            metrics["seconds"] = time.perf_counter() - began
            run.log("metrics.jsonl", step, metrics)
            progress.set_postfix(loss=f"{metrics['loss']:.3f}")
            run.end_step(step, learner, library, state={})
        run.save_model("final", learner, library, step=steps)
    run.drop_checkpoints()
    ranks.say(f"trained for {steps} steps: {run.folder / 'final'}")


def main(flags: TrainSft) -> None:
    settle(flags)
    if (flags.source is None) == (flags.expert_episodes is None):
        raise UserError("give either --from, a pre-retirement folder or a furnace export, or --expert-episodes N")
    if (flags.executor or flags.expert) and (flags.role != "curator" or flags.source):
        raise UserError("--executor and --expert are for a curator's warm-up: add --role curator and --expert-episodes")
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    if flags.source and not flags.dry_run:
        form = with_form_of(flags.source, form)
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    if run.finished("final"):
        return
    if flags.skills or not flags.source:
        library = run.load_library(benchmark)
    elif not flags.dry_run:  # a recipe's dry run comes before --from has been made
        library = Library.load(flags.source / saved.LIBRARY)
    if flags.dry_run:
        return

    from skillforge.learner import check_room, uses_lora
    from skillforge.model import check_loads

    tokens = Tokens(flags.model, form.think)
    check_loads(flags.model, to_train=True)
    check_room(flags, training=flags, out=flags.out, steps=1)  # the least that it takes, before the episodes are made
    if flags.source:
        played = recorded_episodes(flags.source, benchmark, tokens)
    else:
        played = expert_episodes(flags, form, benchmark, library, tokens, flags.expert_episodes or 0)
    kept = retirement_filter(played, library)
    if not kept:
        raise UserError(
            f"none of the {len(played)} episodes is a win to learn from: warm up with --expert-episodes first"
        )
    per_type = dict(Counter(str(episode.task.type) for episode in kept).most_common())
    counts = shorten(", ".join(f"{count} {name}" for name, count in per_type.items() if name != "None"), 200)
    ranks.say(f"kept {len(kept)} of {len(played)} episodes" + (f": {counts}" if counts else ""))

    default_lr = LORA_LR if uses_lora(flags, training=flags) else FULL_LR
    run.start()
    ranks.on_first(lambda: files.write_jsonl(run.folder / "episodes.jsonl", map(Episode.readable, kept)))
    ranks.on_first(lambda: files.write_json(run.folder / "summary.json", {"played": len(played), "kept": per_type}))
    train(run, flags, kept, library, tokens, default_lr if flags.lr is None else flags.lr)


if __name__ == "__main__":
    launch({TrainSft: main}, __doc__)
