"""GRPO that forges its skill library as it trains (SkillForge, arXiv 2610.09832).

    python train_grpo.py --env alfworld --model runs/sft --out runs/grpo
    torchrun --nproc-per-node 8 train_grpo.py --env alfworld --model runs/sft --out runs/grpo

Defaults are the paper's. Two things are ours: rows whose advantages are all zero are skipped, KL term included
(--exact-kl keeps them), and a capped importance weight corrects for rounding between sampler and learner.
"""

from __future__ import annotations

import random
from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal

import envs
import forge
from skillforge import files, lift, ranks, saved, scores, teacher
from skillforge.chat import Chat, sampler_chat
from skillforge.episodes import Benchmark, Episode, Row, Task
from skillforge.errors import UserError
from skillforge.flags import Common, Training, launch
from skillforge.meter import Meter, Tally
from skillforge.rollout import Job, ModelPlayer, derive_seed, draw_tasks
from skillforge.runs import Run, load_library, warn_of_stray_types
from skillforge.skills import Library
from skillforge.tokens import Tokens

if TYPE_CHECKING:
    from torch import Tensor

    from skillforge.learner import Learner
    from skillforge.sampler import Sampler

FULL_LR, LORA_LR = 1e-6, 2e-5


@dataclass(kw_only=True)
class Forging(Common, forge.Rules):
    """Playing groups and forging the library: the part that needs no training, and that `forge.py evolve` shares."""

    steps: int = 200
    """Each plays one batch and learns from it."""
    tasks_per_step: int = 16
    """Groups in a batch."""
    group_size: int = 8
    """Episodes of one task."""
    library: Literal["forge", "fixed", "append"] = "forge"
    """forge: the paper's cycle. fixed: the skills stay as they are. append: SkillRL's growth. For none, --top-k 0."""
    forge_every: int = 10
    """Steps between cycles."""
    average_decay: float = 0.95
    """Of the moving average, per episode."""
    withhold: int = 2
    """Under lift, the episodes of a group that go without each skill. At most half of them do."""
    suspect_harm: float = 1.5
    """Past this evidence of harm a skill is tried more often, and withheld from half of each group."""
    lift_decay: float = 0.97
    """Of the sums behind the lift, per step."""


@dataclass(kw_only=True)
class Grpo(Training):
    """The update, which train_curator.py and train_selfplay.py share."""

    clip: float = 0.2
    """How far a token's probability ratio may move from 1 within a step."""
    kl: float = 0.001
    """Weight of the KL penalty. The reference is --model."""
    exact_kl: bool = False
    """Also train on rows with no advantage, for their KL term."""
    divide_by_std: bool = True
    """Divide advantages by the group's standard deviation."""
    loss_mean: Literal["episode", "token"] = "episode"
    """episode: average within each episode, then over episodes. token: over all sampled tokens."""
    updates_per_batch: int = 1
    """Optimiser steps, each over the whole batch."""
    importance_cap: float = 2.0
    """Largest weight for a token that the learner finds likelier than the sampler did. 0: no correction."""
    gap_warning: float = 0.1
    """Warn when sampler and learner differ by more than this, in mean log-probability."""


@dataclass(kw_only=True)
class TrainGrpo(Grpo, Forging):
    malformed_penalty: float = 0.0
    """Taken from an episode's reward, times the share of its replies that were malformed."""
    turn_advantage: bool = False
    """Add GiGPO's advantage of each turn (arXiv 2505.10978)."""
    gamma: float = 0.95
    """Its discount."""
    valid_every: int = 5
    """Steps between validations. The best model is kept, the later one on a tie. 0: never."""
    valid_limit: int | None = None
    """Validate on only this many tasks."""


def draw_jobs(train: list[Task], library: Library, step: int, flags: Forging) -> list[Job]:
    """The episodes of a group share their task and skills, and differ in their seed. Under lift each lacks a few."""
    start, size, by_lift = (step - 1) * flags.tasks_per_step, flags.group_size, flags.fitness == "lift"
    tasks = draw_tasks(train, start, flags.tasks_per_step, derive_seed(flags.seed, "grpo"))
    suspects = {
        skill.id for skill in library.live() if by_lift and flags.suspect_harm < skill.lift.harm <= flags.retire_harm
    }
    rng, jobs = random.Random(derive_seed(flags.seed, "withhold", step)), []
    for t, skills in enumerate(library.retrieve_for_training(tasks, flags.top_k, size, suspects)):
        counts = [size // 2 if skill.id in suspects else min(flags.withhold, size // 2) for skill in skills]
        for member, withheld in enumerate(lift.withhold(skills, counts, size, rng) if by_lift else [[]] * size):
            shown = [skill for skill in skills if skill.id not in withheld]
            jobs.append(Job(tasks[t], shown, derive_seed(flags.seed, "grpo", step, t, member), withheld))
    return jobs


def into_groups(episodes: list[Episode], size: int) -> list[list[Episode]]:
    """An episode that ended in an error has no reward, and leaves its group."""
    groups = [episodes[start : start + size] for start in range(0, len(episodes), size)]
    scored = [[episode for episode in group if episode.error is None] for group in groups]
    return [group for group in scored if group]


def credit(library: Library, episodes: list[Episode], flags: Forging) -> None:
    library.credit(episodes, flags.average_decay)
    if flags.fitness == "lift":
        lift.measure(library.live(), into_groups(episodes, flags.group_size), flags.lift_decay)


def reward(episode: Episode, flags: TrainGrpo) -> float:
    malformed = sum(turn.action is None for turn in episode.turns) / max(len(episode.turns), 1)
    return episode.success - flags.malformed_penalty * malformed


def centred(values: list[float]) -> list[float]:
    """Equal values give exactly zero: rounding in their mean would otherwise be divided up into a signal."""
    mean = values[0] if min(values) == max(values) else fmean(values)
    return [value - mean for value in values]


def episode_advantages(rewards: list[float], divide_by_std: bool = True) -> list[float]:
    """Over the episodes of one group, not their turns: a long episode counts once in the baseline."""
    advantages = centred(rewards)
    scale = stdev(rewards) + 1e-6 if divide_by_std and any(advantages) else 1.0
    return [advantage / scale for advantage in advantages]


def turn_advantages(group: list[Episode], rewards: list[float], gamma: float) -> dict[tuple[int, int], float]:
    """GiGPO. For (episode, turn): its discounted return, less the mean over the group's turns that saw the same."""
    returns: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for e, episode in enumerate(group):
        for t, turn in enumerate(episode.turns):
            returns[turn.observation][e, t] = rewards[e] * gamma ** (len(episode.turns) - 1 - t)
    return {
        key: value for same in returns.values() for key, value in zip(same, centred(list(same.values())), strict=True)
    }


def weighted_rows(
    groups: list[list[Episode]], all_rewards: list[list[float]], flags: Grpo, gamma: float | None = None
) -> list[Row]:
    """Give each sampled token its advantage and its weight in the loss. The weights of a batch sum to 1."""
    episodes = [episode for group in groups for episode in group]
    all_tokens = sum(len(row.sampled) for episode in episodes for row in episode.rows)
    rows = []
    for group, rewards in zip(groups, all_rewards, strict=True):
        of_turn = {} if gamma is None else turn_advantages(group, rewards, gamma)
        for e, advantage in enumerate(episode_advantages(rewards, flags.divide_by_std)):
            own_tokens = sum(len(row.sampled) for row in group[e].rows)
            for row in group[e].rows:
                weight = 1 / (own_tokens * len(episodes)) if flags.loss_mean == "episode" else 1 / all_tokens
                advantages = [advantage + of_turn.get((e, turn), 0.0) for turn in row.turns]
                rows.append(replace(row, advantages=advantages, weights=[weight] * len(row.sampled)))
    return rows


def training_rows(groups: list[list[Episode]], flags: TrainGrpo) -> list[Row]:
    rewards = [[reward(episode, flags) for episode in group] for group in groups]
    return weighted_rows(groups, rewards, flags, flags.gamma if flags.turn_advantage else None)


def grpo_loss(
    new: Tensor, old: Tensor, sampler: Tensor, reference: Tensor, advantages: Tensor, flags: Grpo
) -> tuple[Tensor, Tensor]:
    """Each token's loss and KL, from its log-probability now, before this step, as sampled and in the reference."""
    ratio = (new - old).exp()
    surrogate = (ratio * advantages).minimum(ratio.clamp(1 - flags.clip, 1 + flags.clip) * advantages)
    importance = (old - sampler).exp().clamp(max=flags.importance_cap) if flags.importance_cap else 1.0
    d = (reference - new).clamp(max=20)  # keeps exp(d) finite
    kl = d.exp() - d - 1
    return -importance * surrogate + flags.kl * kl, kl


def update(learner: Learner, rows: list[Row], flags: Grpo) -> dict[str, float]:
    """Learn from rows. This knows nothing of episodes or skills."""
    useful = [row for row in rows if flags.exact_kl or any(row.advantages)]
    batches = learner.micro_batches(useful or rows[:1])  # with nothing to learn, one row still measures the gap
    reference = learner.reference_logprobs(batches) if flags.kl else None
    old: list[Tensor] = []
    tally, grad_norm = Tally(), 0.0
    for repeat in range(flags.updates_per_batch if useful else 1):
        for b, batch in enumerate(batches):
            sampled, advantages, weights = (learner.column(batch, x) for x in ("logprobs", "advantages", "weights"))
            new = learner.logprobs(batch, grad=bool(useful))
            if repeat == 0:  # the weights have not moved yet, so this pass gives the old log-probabilities too
                old.append(new.detach())
            losses, kl = grpo_loss(new, old[b], sampled, reference[b] if reference else new, advantages, flags)
            if repeat == 0:
                tally.add(weights, losses, kl=kl, gap=(new - sampled).abs())
            if useful:
                learner.backward((losses * weights).sum())
        if useful:
            grad_norm = learner.step()
    return tally.figures() | {"grad_norm": grad_norm, "trained_rows": len(useful)}


def forge_library(
    run: Run,
    flags: Forging,
    step: int,
    library: Library,
    chat: Chat | None,
    benchmark: Benchmark,
    evidence: forge.Evidence,
) -> tuple[Library, dict[str, int]]:
    """One cycle. Rank 0 runs it, and all ranks take its library."""
    known = len(library.events)
    operations = forge.append_only if flags.library == "append" else forge.cycle
    exchanges = operations(library, flags, step, chat, benchmark.name, evidence)
    for line in forge.describe_events(library, library.events[known:]):
        ranks.say(line)
    if exchanges:
        ranks.say(forge.describe_replies(exchanges))
    rate = fmean(success for results in evidence.outcomes.values() for success in results)
    if flags.library == "forge" and flags.retire and flags.fitness != "lift" and rate < flags.retire_below:
        ranks.say(f"warning: at {rate:.0%} success even good skills fall below --retire-below; try --fitness lift")
    return library, run.log_cycle(step, library, known, exchanges)


def validate(benchmark: Benchmark, tasks: list[Task], library: Library, player: ModelPlayer, flags: TrainGrpo) -> float:
    """Only the number comes back: held-out episodes never reach fitness or the teacher."""
    return scores.success_rate(scores.play_each_once(benchmark, tasks, library, player, flags))


def reward_figures(rewards: list[list[float]]) -> dict[str, float]:
    return {"reward": fmean(chain(*rewards)), "flat_groups": fmean(len(set(group)) == 1 for group in rewards)}


def report(step: int, metrics: dict[str, Any], flags: TrainGrpo) -> None:
    line = (
        "success {success:4.0%}  flat {flat_groups:4.0%}  kl {kl:.3f}  gap {gap:.4f}  skills {skills}  {seconds:.1f}s"
    )
    valid = f"  valid {metrics['valid_success']:.1%}" if "valid_success" in metrics else ""
    ranks.say(f"step {step:>3}/{flags.steps}  {line.format(**metrics)}{valid}")
    warn_of_gap(metrics["gap"], flags)


def warn_of_gap(gap: float, flags: Grpo) -> None:
    if gap > flags.gap_warning:
        ranks.say(f"WARNING: sampler and learner disagree by {gap:.2f} a token: training is off-policy")


def check_groups(temperature: float, *sizes: int) -> None:
    if temperature == 0 or min(sizes) < 2:
        raise UserError(
            "GRPO compares different episodes of a task: use --temperature above 0 and --group-size 2 or more"
        )


def check_setup(flags: Grpo) -> None:
    """Refuse what cannot work, before any weights load."""
    from skillforge.learner import uses_lora
    from skillforge.sampler import wants_vllm

    uses_lora(flags)
    wants_vllm(flags)


def load_learner(flags: Grpo, tokens: Tokens, checkpoint: Path | None = None) -> Learner:
    from skillforge.learner import Learner, uses_lora

    lr = (LORA_LR if uses_lora(flags) else FULL_LR) if flags.lr is None else flags.lr
    return Learner(flags, tokens, lr, flags.temperature, checkpoint, reference=flags.kl > 0)


def load_policy(flags: Grpo, tokens: Tokens, checkpoint: Path | None = None) -> tuple[Learner, Sampler]:
    from skillforge.sampler import load_sampler, wants_vllm

    engine = load_sampler(flags, asleep=True) if wants_vllm(flags) else None  # first, while the card is empty
    learner = load_learner(flags, tokens, checkpoint)
    sampler = engine or load_sampler(flags, learner.model)
    sampler.sync(learner.weights())
    return learner, sampler


def main(flags: TrainGrpo) -> None:
    check_groups(flags.temperature, flags.group_size)
    run, benchmark = Run(flags), envs.from_flags(flags)
    train = scores.choose_tasks(benchmark, benchmark.train_split, None)
    valid = scores.choose_tasks(benchmark, benchmark.valid_split, flags.valid_limit) if flags.valid_every else []
    checkpoint, done = run.last_checkpoint()
    if run.trained_for(flags.steps):
        return
    library = load_library(flags, benchmark, checkpoint)
    evidence = forge.Evidence(**files.read_json(checkpoint / "state.json")) if checkpoint else forge.Evidence()
    warn_of_stray_types(library, train)
    forging = flags.library != "fixed" and flags.top_k > 0
    chat = None
    if forging and flags.mutations and flags.teacher != "policy":
        chat = teacher.connect(flags)  # before the policy loads, so that a dead URL shows at once
    tokens = Tokens(flags.model, flags.think)

    check_setup(flags)
    if flags.dry_run:
        return
    run.start()
    learner, sampler = load_policy(flags, tokens, checkpoint)
    player = ModelPlayer(sampler, tokens, flags.temperature)
    if flags.teacher == "policy":
        chat = sampler_chat(lambda: sampler, Tokens(flags.model))
    if not done:
        ranks.on_first(lambda: library.save(run.folder / "libraries" / "step-000000.json"))

    with run.catching_signals():
        for step in ranks.progress("GRPO", done, flags.steps):
            meter = Meter(learner.device)
            benchmark.begin_step(step)

            # Draw tasks, retrieve, play, and credit the skills.
            jobs = draw_jobs(train, library, step, flags)
            with meter.phase("play"):
                episodes = scores.play_on_all_ranks(benchmark, jobs, player, flags)
            credit(library, episodes, flags)
            evidence.add(episodes, flags.max_failures)

            # Compute advantages, update, and send the new weights to the sampler.
            groups = into_groups(episodes, flags.group_size)
            metrics = scores.figures(episodes) | reward_figures([[reward(x, flags) for x in group] for group in groups])
            with meter.phase("update"):
                sampler.sleep()
                metrics |= update(learner, training_rows(groups, flags), flags)
            with meter.phase("sync"):
                sampler.sync(learner.weights())

            if forging and step % flags.forge_every == 0:
                with meter.phase("forge"):
                    cycle = partial(forge_library, run, flags, step, library, chat, benchmark, evidence)
                    library, counts = ranks.on_first(cycle)
                metrics |= counts
                evidence.outcomes.clear()

            best = False
            if valid and (step % flags.valid_every == 0 or step == flags.steps):
                with meter.phase("validate"):
                    metrics["valid_success"] = success = validate(benchmark, valid, library, player, flags)
                    record = ranks.on_first(lambda: saved.note_in(run.folder / "best").get("valid_success", 0))
                    if best := success >= record:
                        run.save_model("best", learner, library, step=step, valid_success=success)

            metrics |= meter.figures(episodes) | {"skills": len(library.live())}
            run.log("metrics.jsonl", step, metrics)
            run.log("samples.jsonl", step, *(episode.readable() for episode in groups[0][:2]))
            report(step, metrics, flags)
            run.end_step(step, learner, library, asdict(evidence), force=best or step == flags.steps)
        run.save_model("final", learner, library, step=max(done, flags.steps))


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
