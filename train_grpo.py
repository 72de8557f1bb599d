"""GRPO that forges its skill library as it trains (SkillForge, arXiv 2610.09832). docs/step.md walks through a step.

    python train_grpo.py --env alfworld --model runs/sft --out runs/grpo
    torchrun --nproc-per-node 8 train_grpo.py --env alfworld --model runs/sft --out runs/grpo

The default numbers are the paper's. The method departs from it by default in these ways (docs/skillforge.md):
- Rows whose advantages are all zero are skipped, KL term included. --exact-kl keeps them.
- A capped importance weight corrects for rounding between sampler and learner. --importance-cap 0 drops it.
- Retrieval is by BM25 plus fitness, and one place goes to the least-used skill. --no-explore gives that place back.
- The policy is its own teacher, unless --teacher names another.
- The teacher sees wins beside losses, and answers in a sentence. --teacher-request paper asks as the paper does.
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
from skillforge import files, ranks, saved, stats, trials
from skillforge.benchmark import choose_tasks
from skillforge.chat import connect_teacher, sampler_chat
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    ContestRules,
    ModelFlags,
    NotNegative,
    PromptFlags,
    PromptForm,
    Rules,
    RunFlags,
    TeacherFlags,
    TrainingFlags,
    ZeroToOne,
    launch,
    overridden,
    prompt_form,
    settle,
    split_line,
)
from skillforge.episodes import Episode, Row, Task, UserError
from skillforge.prompts import Briefing, Tokens, rows_under
from skillforge.rollout import Job, ModelPlayer, play_each_once, play_on_all_ranks
from skillforge.runs import Meter, Run
from skillforge.skills import Library, Skill, warn_of_stray_types
from skillforge.teacher import Evidence, Teacher

if TYPE_CHECKING:
    from torch import Tensor

    from skillforge.learner import Learner


@dataclass(kw_only=True)
class Grpo:
    """The update, which train_curator.py and train_selfplay.py share."""

    clip: NotNegative = 0.2
    """How far a token's probability ratio may move from 1. It acts only from a batch's second optimiser step on."""
    clip_high: NotNegative | None = None
    """A separate limit on how far the ratio may rise, as in DAPO (arXiv 2503.14476). Default: --clip."""
    kl: NotNegative = 0.001
    """Weight of the KL penalty. The reference is --model."""
    exact_kl: bool = False
    """Also train on rows with no advantage, for their KL term."""
    divide_by_std: bool = True
    """Divide advantages by the group's standard deviation."""
    loss_mean: Literal["episode", "token"] = "episode"
    """episode: average the loss within each episode, then over episodes. token: over all sampled tokens."""
    updates_per_batch: AtLeastOne = 1
    """Passes over each batch."""
    mini_batches: AtLeastOne = 1
    """Parts into which a pass divides the batch, as in verl. Each gets an optimiser step of its own."""
    importance_cap: NotNegative = 2.0
    """Largest weight for a token that the learner finds likelier than the sampler did. 0: no correction."""
    gap_warning: NotNegative = 0.1
    """Warn when sampler and learner differ by more than this, in mean log-probability."""


@dataclass(kw_only=True)
class TrainGrpo(RunFlags, ModelFlags, PromptFlags, TrainingFlags, Grpo, Rules, ContestRules, TeacherFlags):
    MAIN_FLAGS = "out resume env data model skills steps tasks_per_step group_size lr lora_rank teacher"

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
    explore: bool = True
    """In training, one of the --top-k places goes to the least-used skill. --no-explore fills them all by rank."""
    malformed_penalty: NotNegative = 0.0
    """Taken from an episode's reward, times the share of its replies that were malformed."""
    turn_advantage: bool = False
    """Add GiGPO's advantage of each turn (arXiv 2505.10978)."""
    gamma: ZeroToOne = 0.95
    """Under --turn-advantage, the discount of the reward for each turn before the last."""
    dynamic_sampling: AtLeastZero = 0
    """Drop groups whose rewards are all equal, and play up to this many more batches to replace them, as in DAPO."""
    valid_every: AtLeastZero = 5
    """Steps between validations. The best model is kept, the later one on a tie. 0: never."""
    valid_limit: AtLeastOne | None = None
    """Validate on only this many tasks. Default: on the whole split."""
    valid_flags: str = ""
    """Prompt flags for validation alone, as in --valid-flags="--top-k 0". Its temperature is 1 unless given here."""


def draw_jobs(train: list[Task], library: Library, step: int, flags: TrainGrpo, top_k: int) -> list[Job]:
    """The step's tasks, each with its retrieved skills, as a group of jobs."""
    start = (step - 1) * flags.tasks_per_step
    tasks = stats.draw_tasks(train, start, flags.tasks_per_step, stats.derive_seed(flags.seed, "grpo"))
    return trials.plan_jobs(library, tasks, train, flags, top_k, flags.group_size, flags.explore, flags.seed, step)


def informative(groups: list[list[Episode]], flags: TrainGrpo) -> list[list[Episode]]:
    """Dynamic sampling keeps a batch's worth of the groups whose rewards differ."""
    differing = [group for group in groups if len({reward(episode, flags) for episode in group}) > 1]
    return differing[: flags.tasks_per_step]


def reward(episode: Episode, flags: TrainGrpo) -> float:
    malformed = sum(turn.action is None for turn in episode.turns) / max(len(episode.turns), 1)
    return episode.outcome + sum(turn.reward for turn in episode.turns) - flags.malformed_penalty * malformed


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
        at_the_end = rewards[member] - sum(turn.reward for turn in episode.turns)
        for number, turn in enumerate(episode.turns):
            from_here = episode.turns[number:]
            on_the_way = sum(later.reward * gamma**delay for delay, later in enumerate(from_here))
            by_observation[turn.observation][member, number] = on_the_way + at_the_end * gamma ** (len(from_here) - 1)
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
    """The baseline is always the whole group's, also where a trial showed its halves different skills."""
    return weighted_rows(groups, rewards_of(groups, flags), flags, flags.gamma if flags.turn_advantage else None)


def grpo_loss(
    new: Tensor, old: Tensor, sampler: Tensor, reference: Tensor, advantages: Tensor, flags: Grpo
) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's loss, its KL, and whether the clip took its gradient.

    They come from its log-probability now, before this batch, as sampled and in the reference.
    Every tensor here is [sampled tokens]: those of a micro-batch's rows, end to end. Only `new` has a gradient.
    """
    ratio = (new - old).exp()
    clipped = ratio.clamp(1 - flags.clip, 1 + (flags.clip if flags.clip_high is None else flags.clip_high))
    surrogate = (ratio * advantages).minimum(clipped * advantages)
    importance = (old - sampler).exp().clamp(max=flags.importance_cap) if flags.importance_cap else 1.0
    log_ratio = (reference - new).clamp(max=20)  # keeps its exponential finite
    kl = log_ratio.exp() - log_ratio - 1
    return -importance * surrogate + flags.kl * kl, kl, surrogate < ratio * advantages


def into_mini_batches(rows: list[Row], count: int) -> list[list[Row]]:
    """Runs of neighbouring rows, each reweighted so that it weighs as much as the whole batch."""
    parts = [rows[len(rows) * part // count : len(rows) * (part + 1) // count] for part in range(count)]
    whole = sum(sum(row.weights) for row in rows)
    mini_batches = []
    for part in filter(None, parts):
        scale = whole / sum(sum(row.weights) for row in part)
        mini_batches.append([replace(row, weights=[weight * scale for weight in row.weights]) for row in part])
    return mini_batches


@dataclass
class MicroBatch:
    """The rows of one forward pass, with two of their log-probabilities. Each is [sampled tokens]."""

    rows: list[Row]
    old: Tensor | None = None  # before this batch's first optimiser step
    reference: Tensor | None = None


def update(learner: Learner, rows: list[Row], flags: Grpo) -> dict[str, float]:
    """Learn from rows. This knows nothing of episodes or skills.

    A mini-batch gets one optimiser step. Its micro-batches only save memory: their gradients add up.
    """
    parts = into_mini_batches(rows, flags.mini_batches)
    useful = [[row for row in part if flags.exact_kl or any(row.advantages)] for part in parts]
    learning = any(useful)
    to_score = [part for part in useful if part] if learning else [rows[:1]]  # one row still measures the gap
    mini_batches = [[MicroBatch(own_rows) for own_rows in learner.micro_batches(part)] for part in to_score]

    batches = list(chain(*mini_batches))
    if flags.kl:
        for batch, logprobs in zip(batches, learner.reference_logprobs([each.rows for each in batches]), strict=True):
            batch.reference = logprobs
    for batch in chain(*mini_batches[1:]):  # the first needs no such pass, since it is scored before any step
        batch.old = learner.logprobs(batch.rows, grad=False)

    tally = Tally()
    grad_norms: list[float] = []
    for mini_batch in mini_batches * (flags.updates_per_batch if learning else 1):
        for batch in mini_batch:
            new = learner.logprobs(batch.rows, grad=learning)
            if batch.old is None:
                batch.old = new.detach()
            reference = new if batch.reference is None else batch.reference
            as_sampled = learner.column(batch.rows, "logprobs")
            advantages = learner.column(batch.rows, "advantages")
            weights = learner.column(batch.rows, "weights")
            losses, kl, clipped = grpo_loss(new, batch.old, as_sampled, reference, advantages, flags)
            loss = (losses * weights).sum()
            if learning:
                learner.backward(loss)

            tally.add(weights, clipped=clipped)
            if len(grad_norms) < len(mini_batches):  # the first pass over the batch
                tally.add(weights, kl=kl, gap=(batch.old - as_sampled).abs())
                tally.loss += loss.item() / max(len(parts), 1)
        grad_norms.append(learner.step() if learning else 0.0)
    return tally.figures() | {"grad_norm": fmean(grad_norms), "trained_rows": sum(map(len, useful))}


def learn(learner: Learner, groups: list[list[Episode]], flags: TrainGrpo) -> dict[str, float]:
    """From episodes to new weights. Replace this to change what is learnt: examples/skill_sd.py does."""
    return update(learner, training_rows(groups, flags), flags)


def logprobs_under(
    learner: Learner, briefing: Briefing, episodes: list[Episode], skills: list[list[Skill]]
) -> list[list[float]]:
    """For each episode, how likely its sampled tokens would be if it had been shown these skills, or none."""
    rows = [rows_under(episode, shown, briefing) for episode, shown in zip(episodes, skills, strict=True)]
    scores = iter(learner.score(list(chain(*rows))))
    return [[logprob for _ in own_rows for logprob in next(scores)] for own_rows in rows]


class Tally:
    """The loss, and means over tokens, across all micro-batches and ranks."""

    def __init__(self) -> None:
        self.loss = 0.0
        self.sums = dict.fromkeys(("kl", "gap", "clipped"), 0.0)
        self.tokens = dict.fromkeys(self.sums, 0)

    def add(self, weights: Tensor, **per_token: Tensor) -> None:
        real = weights > 0  # Learner.micro_batches may add a row that weighs nothing, to keep the ranks in step
        for name, values in per_token.items():
            self.sums[name] = self.sums.get(name, 0.0) + values[real].sum().item()
            self.tokens[name] = self.tokens.get(name, 0) + int(real.sum())

    def figures(self) -> dict[str, float]:
        losses, sums, tokens = zip(*ranks.gather((self.loss, self.sums, self.tokens)), strict=True)
        figures = {"loss": sum(losses)}
        for name in self.sums:
            figures[name] = sum(own[name] for own in sums) / max(sum(own[name] for own in tokens), 1)
        return figures


def check_groups(temperature: float, *sizes: int) -> None:
    if temperature == 0 or min(sizes) < 2:
        raise UserError(
            "GRPO compares different episodes of a task: use --temperature above 0 and --group-size 2 or more"
        )


def reward_figures(rewards: list[list[float]]) -> dict[str, float]:
    return {"reward": fmean(chain(*rewards)), "flat_groups": fmean(len(set(group)) == 1 for group in rewards)}


def reply_figures(episodes: list[Episode]) -> dict[str, float]:
    """Entropy is estimated from the samples: it is the mean of their negative log-probabilities."""
    logprobs = [logprob for episode in episodes for row in episode.rows for logprob in row.logprobs]
    replies = sum(len(episode.turns) for episode in episodes)
    return {"entropy": -fmean(logprobs or [0.0]), "reply_tokens": len(logprobs) / max(replies, 1)}


def validation_form(flags: TrainGrpo, form: PromptForm) -> PromptForm:
    """That of training, at the paper's temperature, and then --valid-flags."""
    default = PromptFlags(**vars(replace(form, temperature=1.0)))
    asked = overridden(default, split_line(flags.valid_flags, "--valid-flags"), "--valid-flags")
    if asked.embedder != form.embedder:
        raise UserError("validation retrieves as training does: drop --embedder from --valid-flags")
    return prompt_form(asked, flags.model, flags.env)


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
    form = prompt_form(flags, flags.model, flags.env, flags.skills)
    check_groups(flags.temperature, flags.group_size)
    valid_form = validation_form(flags, form)
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    train = choose_tasks(benchmark, benchmark.train_split, None)
    valid = choose_tasks(benchmark, benchmark.valid_split, flags.valid_limit) if flags.valid_every else []
    if run.trained_for(flags.steps):
        return
    checkpoint, done = run.last_checkpoint()
    library = run.load_library(benchmark, checkpoint)
    warn_of_stray_types(library, train)
    evidence = Evidence(**files.read_json(checkpoint / "state.json")) if checkpoint else Evidence()
    forging = flags.library != "fixed" and form.top_k > 0
    has_own_teacher = forging and flags.asks_teacher and flags.teacher != "policy"
    teacher = connect_teacher(flags, model_flags=flags) if has_own_teacher else None
    Tokens(flags.model, form.think)  # refuses a model without a chat template

    from skillforge.learner import check_setup, load_policy  # only now, since torch takes seconds to load

    check_setup(flags, training=flags, out=flags.out, steps=flags.steps)
    if flags.dry_run:
        return

    run.start()
    learner, sampler = load_policy(flags, training=flags, form=form, checkpoint=checkpoint, reference=flags.kl > 0)
    player = ModelPlayer(sampler, learner.tokens, form.temperature)
    valid_player = ModelPlayer(sampler, Tokens(flags.model, valid_form.think), valid_form.temperature)
    play = partial(play_on_all_ranks, out=flags.out)
    if flags.teacher == "policy":
        teacher = Teacher(sampler_chat(lambda: sampler, Tokens(flags.model)), flags.teacher_tokens, flags.seed)
    if not done:
        run.save_snapshot(0, library)

    with run.catching_signals():
        for step in ranks.progress("GRPO", done, flags.steps):
            meter = Meter(learner.device)
            benchmark.begin_step(step)

            # Draw tasks, retrieve, play, and credit the skills.
            draw = partial(draw_jobs, train, library, step, top_k=form.top_k)
            with meter.phase("play"):
                episodes = play(benchmark, draw(flags), player, form)
                for again in range(1, flags.dynamic_sampling + 1):  # off by default
                    if len(informative(stats.into_groups(episodes, flags.group_size), flags)) < flags.tasks_per_step:
                        other_tasks = draw(replace(flags, seed=stats.derive_seed(flags.seed, again)))
                        episodes += play(benchmark, other_tasks, player, form)
            groups = stats.into_groups(episodes, flags.group_size)
            trials.credit(library, groups, flags)
            evidence.add(episodes, flags.max_failures)

            # Compute advantages, update, and send the new weights to the sampler.
            metrics = stats.figures(episodes) | reward_figures(rewards_of(groups, flags)) | reply_figures(episodes)
            with meter.phase("update"):
                sampler.sleep()
                metrics |= learn(learner, informative(groups, flags) if flags.dynamic_sampling else groups, flags)
            with meter.phase("sync"):
                sampler.sync(learner.weights())

            # Forge. Rank 0 does it, and all ranks take its library.
            if forging:
                run.log("events.jsonl", step, *trials.decide_contests(library, flags, step))
            if forging and step % flags.forge_every == 0:
                with meter.phase("forge"):
                    append = flags.library == "append"
                    cycle = partial(
                        forge.forge_library, run, library, flags, step, teacher, benchmark, train, evidence, append
                    )
                    library, counts = ranks.on_first(cycle)
                metrics |= counts
                evidence.outcomes.clear()

            # Validate. Only the number is kept: held-out episodes never reach fitness or the teacher.
            if valid and (step % flags.valid_every == 0 or step == flags.steps):
                with meter.phase("validate"):
                    held_out = play_each_once(benchmark, valid, library, valid_player, valid_form, flags.seed, 1, play)
                    success = stats.mean_outcome(held_out)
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
