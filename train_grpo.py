"""GRPO that forges its skill library as it trains (SkillForge, arXiv 2610.09832). docs/step.md walks through a step.

    python train_grpo.py --env alfworld --model runs/sft --out runs/grpo
    torchrun --nproc-per-node 8 train_grpo.py --env alfworld --model runs/sft --out runs/grpo

Defaults are the paper's. Two things are ours: rows whose advantages are all zero are skipped, KL term included
(--exact-kl keeps them), and a capped importance weight corrects for rounding between sampler and learner.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import chain
from statistics import fmean, stdev
from typing import TYPE_CHECKING, Any, Literal

import envs
import forge
from skillforge import inputs, ranks, readers, saved, scores
from skillforge.agent import chat
from skillforge.agent.local import ModelPlayer, sampler_chat
from skillforge.agent.playing import play_each_once, play_on_all_ranks
from skillforge.agent.rollout import Job
from skillforge.benchmark import Benchmark
from skillforge.command_line import launch
from skillforge.episodes import Episode, Row, Task
from skillforge.flags import Common, Training, settle
from skillforge.library import contests, controls, news, trials, withholding
from skillforge.library.evidence import Evidence
from skillforge.library.store import Library
from skillforge.model import policy
from skillforge.model.meter import Meter, Tally
from skillforge.model.tokens import Tokens
from skillforge.randomness import derive_seed, draw_tasks
from skillforge.ranges import AtLeastOne, AtLeastZero, NotNegative, ZeroToOne
from skillforge.replies import Chat
from skillforge.runs import Run

if TYPE_CHECKING:
    from torch import Tensor

    from skillforge.model.learner import Learner


@dataclass(kw_only=True)
class Forging(Common, forge.Rules, withholding.Withholding, controls.Exploring):
    """Playing groups and forging the library: the part that needs no training, and that `forge.py evolve` shares."""

    HEADING = "forging"

    steps: AtLeastOne = 200
    """Steps to train for. Each plays one batch and learns from it."""
    tasks_per_step: AtLeastOne = 16
    """Tasks in a batch. Each is played by one group."""
    group_size: AtLeastOne = 8
    """Episodes in a group, which all play the same task."""
    library: Literal["forge", "fixed", "append"] = "forge"
    """forge: the paper's cycle. fixed: the skills stay as they are. append: SkillRL's growth. For none, --top-k 0."""
    forge_every: AtLeastOne = 10
    """Steps between forging cycles."""
    average_decay: ZeroToOne = 0.95
    """Under --fitness average, the share of a skill's moving average that is kept from one episode to the next."""


@dataclass(kw_only=True)
class Grpo(Training):
    """The update, which train_curator.py and train_selfplay.py share."""

    HEADING = "update"

    clip: NotNegative = 0.2
    """How far a token's probability ratio may move from 1 within a step."""
    kl: NotNegative = 0.001
    """Weight of the KL penalty. The reference is --model."""
    exact_kl: bool = False
    """Also train on rows with no advantage, for their KL term."""
    divide_by_std: bool = True
    """Divide advantages by the group's standard deviation."""
    loss_mean: Literal["episode", "token"] = "episode"
    """episode: average the loss within each episode, then over episodes. token: over all sampled tokens."""
    updates_per_batch: AtLeastOne = 1
    """Optimiser steps for each batch, each over the whole of it."""
    importance_cap: NotNegative = 2.0
    """Largest weight for a token that the learner finds likelier than the sampler did. 0: no correction."""
    gap_warning: NotNegative = 0.1
    """Warn when sampler and learner differ by more than this, in mean log-probability."""


@dataclass(kw_only=True)
class TrainGrpo(Grpo, Forging):
    HEADING = "reward"
    MAIN_FLAGS = "out resume env data model skills steps tasks_per_step group_size lr lora_rank teacher"

    malformed_penalty: NotNegative = 0.0
    """Taken from an episode's reward, times the share of its replies that were malformed."""
    turn_advantage: bool = False
    """Add GiGPO's advantage of each turn (arXiv 2505.10978)."""
    gamma: ZeroToOne = 0.95
    """Under --turn-advantage, the discount of the reward for each turn before the last."""
    pool_contests: bool = False
    """Take advantages over both halves of a contest, also in groups of 8 or more. More rows are then trained on."""
    valid_every: AtLeastZero = 5
    """Steps between validations. The best model is kept, the later one on a tie. 0: never."""
    valid_limit: AtLeastOne | None = None
    """Validate on only this many tasks. Default: on the whole split."""


def draw_jobs(train: list[Task], library: Library, step: int, flags: Forging) -> list[Job]:
    """The episodes of a group share their task and skills, and differ in their seed."""
    start = (step - 1) * flags.tasks_per_step
    tasks = draw_tasks(train, start, flags.tasks_per_step, derive_seed(flags.seed, "grpo"))
    library.rank_by(flags.min_uses, moving_average=flags.fitness == "average")
    suspects = withholding.suspects(library.live(), flags) if flags.fitness == "lift" else set()
    retrieved = library.retrieve_for_training(tasks, flags.top_k, flags.group_size, suspects, flags.explore)
    groups: list[trials.Group] = [[(skills, [])] * flags.group_size for skills in retrieved]
    if flags.fitness == "lift" or flags.promotion == "contest":  # ours: a group then also compares prompts
        groups = trials.plan(library, tasks, retrieved, flags, derive_seed(flags.seed, "withhold", step))
    jobs = []
    for number, group in enumerate(groups):
        for member, (shown, withheld) in enumerate(group):
            jobs.append(Job(tasks[number], shown, derive_seed(flags.seed, "grpo", step, number, member), withheld))
    return jobs


def into_groups(episodes: list[Episode], size: int) -> list[list[Episode]]:
    """An episode that ended in an error has no reward, and leaves its group."""
    groups = [scores.scored(episodes[start : start + size]) for start in range(0, len(episodes), size)]
    return [group for group in groups if group]


def credit(library: Library, episodes: list[Episode], flags: Forging) -> None:
    library.credit(episodes, flags.average_decay)
    groups = into_groups(episodes, flags.group_size)
    if flags.fitness == "lift":
        withholding.measure(library.live(), groups, flags.lift_decay, in_halves=flags.split_share > 0)
    if flags.promotion == "contest":
        contests.measure(library, groups, flags)


def reward(episode: Episode, flags: TrainGrpo) -> float:
    malformed = sum(turn.action is None for turn in episode.turns) / max(len(episode.turns), 1)
    return episode.outcome - flags.malformed_penalty * malformed


def centred(values: list[float]) -> list[float]:
    """Equal values give exactly zero: rounding in their mean would otherwise be divided up into a signal."""
    mean = values[0] if min(values) == max(values) else fmean(values)
    return [value - mean for value in values]


def episode_advantages(rewards: list[float], divide_by_std: bool = True) -> list[float]:
    """Over the episodes of one group, not their turns: a long episode counts once in the baseline."""
    advantages = centred(rewards)
    scale = stdev(rewards) + 1e-6 if divide_by_std and any(advantages) else 1.0
    return [advantage / scale for advantage in advantages]


def turn_advantages(
    group: list[Episode], rewards: list[float], gamma: float, divide_by_std: bool = False
) -> dict[tuple[int, int], float]:
    """GiGPO. For (episode, turn): its discounted return, against those of the group's turns that saw the same."""
    by_observation: dict[str, dict[tuple[int, int], float]] = defaultdict(dict)
    for member, episode in enumerate(group):
        for number, turn in enumerate(episode.turns):
            turns_left = len(episode.turns) - 1 - number
            by_observation[turn.observation][member, number] = rewards[member] * gamma**turns_left
    advantages: dict[tuple[int, int], float] = {}
    for returns in by_observation.values():
        advantages.update(zip(returns, episode_advantages(list(returns.values()), divide_by_std), strict=True))
    return advantages


def weighted_rows(
    groups: list[list[Episode]], all_rewards: list[list[float]], flags: Grpo, gamma: float | None = None
) -> list[Row]:
    """Give each sampled token its advantage and its weight in the loss. The weights of a batch sum to 1."""
    episodes = list(chain(*groups))
    all_tokens = sum(len(row.sampled) for episode in episodes for row in episode.rows)
    rows = []
    for group, rewards in zip(groups, all_rewards, strict=True):
        of_turn = {} if gamma is None else turn_advantages(group, rewards, gamma, flags.divide_by_std)
        for member, advantage in enumerate(episode_advantages(rewards, flags.divide_by_std)):
            own_tokens = sum(len(row.sampled) for row in group[member].rows)
            for row in group[member].rows:
                weight = 1 / (own_tokens * len(episodes)) if flags.loss_mean == "episode" else 1 / all_tokens
                advantages = [advantage + of_turn.get((member, turn), 0.0) for turn in row.turns]
                rows.append(replace(row, advantages=advantages, weights=[weight] * len(row.sampled)))
    return rows


def rewards_of(groups: list[list[Episode]], flags: TrainGrpo) -> list[list[float]]:
    return [[reward(episode, flags) for episode in group] for group in groups]


def training_rows(groups: list[list[Episode]], flags: TrainGrpo) -> list[Row]:
    contests_apart = flags.promotion == "contest" and not flags.pool_contests
    has_halves = flags.split_share > 0 if flags.fitness == "lift" else contests_apart
    if has_halves and flags.group_size >= 8:  # smaller halves would too often be flat
        groups = trials.by_prompt(groups)
    return weighted_rows(groups, rewards_of(groups, flags), flags, flags.gamma if flags.turn_advantage else None)


def grpo_loss(
    new: Tensor, old: Tensor, sampler: Tensor, reference: Tensor, advantages: Tensor, flags: Grpo
) -> tuple[Tensor, Tensor]:
    """Each token's loss and KL, from its log-probability now, before this step, as sampled and in the reference.

    Every tensor here is [sampled tokens]: those of a micro-batch's rows, end to end. Only `new` has a gradient.
    """
    ratio = (new - old).exp()
    clipped = ratio.clamp(1 - flags.clip, 1 + flags.clip)
    surrogate = (ratio * advantages).minimum(clipped * advantages)
    importance = (old - sampler).exp().clamp(max=flags.importance_cap) if flags.importance_cap else 1.0
    log_ratio = (reference - new).clamp(max=20)  # keeps its exponential finite
    kl = log_ratio.exp() - log_ratio - 1
    return -importance * surrogate + flags.kl * kl, kl


def update(learner: Learner, rows: list[Row], flags: Grpo) -> dict[str, float]:
    """Learn from rows. This knows nothing of episodes or skills."""
    useful = [row for row in rows if flags.exact_kl or any(row.advantages)]
    learning = len(useful) > 0
    batches = learner.micro_batches(useful if learning else rows[:1])  # one row still measures the gap
    references = learner.reference_logprobs(batches) if flags.kl else None
    old: list[Tensor] = []  # for each micro-batch, its log-probabilities before this step
    tally = Tally()
    for repeat in range(flags.updates_per_batch if learning else 1):
        for number, batch in enumerate(batches):
            new = learner.logprobs(batch, grad=learning)  # [sampled tokens], as is each column
            if repeat == 0:  # the weights have not moved yet, so this pass gives the old log-probabilities too
                old.append(new.detach())
            as_sampled = learner.column(batch, "logprobs")
            advantages = learner.column(batch, "advantages")
            weights = learner.column(batch, "weights")
            reference = references[number] if references else new
            losses, kl = grpo_loss(new, old[number], as_sampled, reference, advantages, flags)
            if repeat == 0:
                tally.add(weights, losses, kl=kl, gap=(new - as_sampled).abs())
            if learning:
                learner.backward((losses * weights).sum())
        grad_norm = learner.step() if learning else 0.0
    return tally.figures() | {"grad_norm": grad_norm, "trained_rows": len(useful)}


def forge_library(
    run: Run, flags: Forging, step: int, library: Library, chat: Chat | None, benchmark: Benchmark, evidence: Evidence
) -> tuple[Library, dict[str, int]]:
    """One cycle. Rank 0 runs it, and all ranks take its library."""
    known = len(library.events)
    evidence.instructions = benchmark.instructions
    operations = forge.append_only if flags.library == "append" else forge.cycle
    exchanges = operations(library, flags, step, chat, benchmark.name, evidence)
    for line in news.describe_events(library, library.events[known:]):
        ranks.say(line)
    if exchanges:
        ranks.say(news.describe_replies(exchanges))
    rate = fmean(chain(*evidence.outcomes.values()))
    retires_by_success = flags.library == "forge" and flags.retire and flags.fitness != "lift"
    if retires_by_success and library.skills and rate < flags.retire_below:
        ranks.say(f"warning: at {rate:.0%} success even good skills fall below --retire-below; try --fitness lift")
    return library, run.log_cycle(step, library, known, exchanges)


def validate(benchmark: Benchmark, tasks: list[Task], library: Library, player: ModelPlayer, flags: TrainGrpo) -> float:
    """Only the number comes back: held-out episodes never reach fitness or the teacher."""
    return scores.mean_outcome(play_each_once(benchmark, tasks, library, player, flags))


def reward_figures(rewards: list[list[float]]) -> dict[str, float]:
    return {"reward": fmean(chain(*rewards)), "flat_groups": fmean(len(set(group)) == 1 for group in rewards)}


def report(step: int, metrics: dict[str, Any], flags: TrainGrpo) -> None:
    line = "success {success:4.0%}  flat {flat_groups:4.0%}  cut {cut_replies:4.0%}  kl {kl:.3f}  gap {gap:.4f}"
    line += "  skills {skills}"
    valid = f"  valid {metrics['valid_success']:.1%}" if "valid_success" in metrics else ""
    ranks.say(f"step {step:>3}/{flags.steps}  {line.format(**metrics)}  {metrics['seconds']:.1f}s{valid}")
    warn_of_gap(metrics["gap"], flags)


def warn_of_gap(gap: float, flags: Grpo) -> None:
    if gap > flags.gap_warning:
        ranks.say(f"WARNING: sampler and learner disagree by {gap:.2f} a token: training is off-policy")


def main(flags: TrainGrpo) -> None:
    # Everything that can be refused comes before any weights load.
    settle(flags)
    policy.check_groups(flags.temperature, flags.group_size)
    run = Run(flags)
    benchmark = run.watch(envs.from_flags(flags))
    train = inputs.choose_tasks(benchmark, benchmark.train_split, None)
    valid = inputs.choose_tasks(benchmark, benchmark.valid_split, flags.valid_limit) if flags.valid_every else []
    if run.trained_for(flags.steps):
        return
    checkpoint, done = run.last_checkpoint()
    library = inputs.load_library(flags, benchmark, checkpoint)
    inputs.warn_of_stray_types(library, train)
    evidence = Evidence(**readers.read_json(checkpoint / "state.json")) if checkpoint else Evidence()
    forging = flags.library != "fixed" and flags.top_k > 0
    teacher = chat.connect_teacher(flags) if forging and flags.asks_teacher and flags.teacher != "policy" else None
    tokens = Tokens(flags.model, flags.think)
    policy.check_setup(flags)
    if flags.dry_run:
        return

    run.start()
    learner, sampler = policy.load_policy(flags, tokens, checkpoint)
    player = ModelPlayer(sampler, tokens, flags.temperature)
    if flags.teacher == "policy":
        teacher = sampler_chat(lambda: sampler, Tokens(flags.model))
    if not done:
        run.save_snapshot(0, library)

    with run.catching_signals():
        for step in ranks.progress("GRPO", done, flags.steps):
            meter = Meter(learner.device)
            benchmark.begin_step(step)

            # Draw tasks, retrieve, play, and credit the skills.
            jobs = draw_jobs(train, library, step, flags)
            with meter.phase("play"):
                episodes = play_on_all_ranks(benchmark, jobs, player, flags)
            credit(library, episodes, flags)
            evidence.add(episodes, flags.max_failures)

            # Compute advantages, update, and send the new weights to the sampler.
            groups = into_groups(episodes, flags.group_size)
            metrics = scores.figures(episodes) | reward_figures(rewards_of(groups, flags))
            with meter.phase("update"):
                sampler.sleep()
                metrics |= update(learner, training_rows(groups, flags), flags)
            with meter.phase("sync"):
                sampler.sync(learner.weights())

            if forging and step % flags.forge_every == 0:
                with meter.phase("forge"):
                    cycle = partial(forge_library, run, flags, step, library, teacher, benchmark, evidence)
                    library, counts = ranks.on_first(cycle)
                metrics |= counts
                evidence.outcomes.clear()

            if valid and (step % flags.valid_every == 0 or step == flags.steps):
                with meter.phase("validate"):
                    success = validate(benchmark, valid, library, player, flags)
                    metrics["valid_success"] = success
                    record = ranks.on_first(lambda: saved.note_in(run.folder / "best").get("valid_success", 0))
                    if success >= record:
                        run.save_model("best", learner, library, step=step, valid_success=success)

            metrics |= meter.figures(episodes) | {"skills": len(library.live())}
            run.log("metrics.jsonl", step, metrics)
            run.log("samples.jsonl", step, *(episode.readable() for episode in groups[0][:2]))
            report(step, metrics, flags)
            run.end_step(step, learner, library, asdict(evidence), force=step == flags.steps)
        run.save_model("final", learner, library, step=max(done, flags.steps))


if __name__ == "__main__":
    launch({TrainGrpo: main}, __doc__)
