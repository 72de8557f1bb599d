"""SESA (arXiv 2607.29468): a challenger poses questions about a corpus, and a solver with a skill memory answers them.

    python train_selfplay.py --data my-documents --model Qwen/Qwen3-4B --out runs/selfplay

No labelled question is read. Both roles start from --model, have their own weights and are trained by GRPO. The
saved model is the solver, with the bank beside it and the challenger inside it. docs/sesa.md lists what is ours.
"""

from __future__ import annotations

import random
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import envs
import train_grpo
from skillforge import files, ranks, stats, trials
from skillforge.chat import connect_teacher, sampler_chat
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    Auto,
    ContestRules,
    ModelFlags,
    NotNegative,
    PromptFlags,
    PromptForm,
    RunFlags,
    TeacherFlags,
    TrainingFlags,
    launch,
    prompt_form,
    settle,
)
from skillforge.episodes import Episode, UserError
from skillforge.judge import Judge, JudgeFlags, connect_judge
from skillforge.prompts import Tokens
from skillforge.rollout import Job, ModelPlayer, Player, play, play_on_all_ranks
from skillforge.runs import Meter, Run
from skillforge.sesa import cards, posing
from skillforge.sesa.posing import Posed, Question
from skillforge.skills import Library, describe_events
from skillforge.stats import derive_seed, draw_tasks
from skillforge.tasks.search.benchmark import Corpus
from skillforge.teacher import Teacher, describe_replies

if TYPE_CHECKING:
    from skillforge.learner import Learner
    from skillforge.sampler import Sampler


PAPERS_FORM = PromptForm(top_k=3, max_turns=10)  # unless the model was trained here


@dataclass(kw_only=True)
class TrainSelfplay(
    RunFlags,
    ModelFlags,
    PromptFlags,
    TrainingFlags,
    train_grpo.Grpo,
    cards.CardRules,
    ContestRules,
    TeacherFlags,
    JudgeFlags,
):
    MAIN_FLAGS = "out resume data model targets steps tasks_per_step group_size lr lora_rank teacher ssp"

    env: str = "search"
    """Self-play knows no benchmark but search. --data and --env-options name its corpus."""
    model: str = "Qwen/Qwen3-4B"
    """Where both roles start: a hub name, a model folder or a run folder."""
    targets: Path | None = None
    """A text file of answers to pose questions about, one a line. Default: the corpus's titles."""
    steps: AtLeastOne = 150
    """Steps to train for. Each plays one batch of both roles and learns from it."""
    tasks_per_step: AtLeastOne = 64
    """Targets in a batch."""
    questions_per_target: AtLeastZero = 4
    """Questions that the challenger poses for one target. They are its group."""
    max_hops: AtLeastOne = 3
    """Targets are split evenly over 1 to this many hops."""
    enforce_hops: bool = False
    """A question is invalid after fewer searches than its hops. Else the challenger may settle on one-hop questions."""
    distractors: AtLeastZero = 4
    """Passages from other episodes that the evidence check mixes in."""
    group_size: AtLeastOne = 5
    """The solver's attempts at one question."""
    solver_tasks: AtLeastZero = 256
    """If fewer questions than this are valid, recent ones fill the solver's batch."""
    buffer_steps: AtLeastOne = 10
    """The recent questions that can fill the solver's batch are forgotten every so many steps."""
    penalty: NotNegative = 0.1
    """The paper's lambda: the challenger's loss for a question that is invalid, always solved or never solved."""
    invalid_penalty: NotNegative | None = None
    """A larger loss for an invalid question keeps the challenger from drifting to them. Default: --penalty."""
    judge: str | None = None
    """Who decides on answers that are no exact match: a local model or a URL. Default: they are wrong."""
    ssp: bool = False
    """Run the baseline, SSP: self-play with no memory and no shaping."""
    shaping: bool = True
    """Reward the challenger with 4p(1 - p), p being the solver's success. --no-shaping: 1 - p, and 0 if invalid."""
    seed_bank: bool = True
    """Start with the seed cards. --no-seed-bank starts with none."""
    kl: NotNegative = 0.01
    """Weight of the KL penalty. The reference is --model."""
    top_k: Auto | AtLeastZero = "auto"
    """Cards retrieved for a question. auto: the model's, else 3."""
    max_turns: Auto | AtLeastOne | None = "auto"
    """An episode of either role ends after this many turns. auto: the model's, else 10."""


@dataclass
class Waiting:
    """What a checkpoint holds besides the weights and the bank."""

    buffer: list[Question] = field(default_factory=list)
    queue: list[cards.Failure] = field(default_factory=list)
    asked: list[Question] = field(default_factory=list)  # the latest valid ones, which contests draw from

    @classmethod
    def load(cls, checkpoint: Path) -> Waiting:
        state = files.read_json(checkpoint / "state.json")
        buffer = [Question(**record) for record in state["buffer"]]
        queue = [cards.Failure(**record) for record in state["queue"]]
        return cls(buffer, queue, [Question(**record) for record in state.get("asked", [])])


@dataclass
class Role:
    learner: Learner
    sampler: Sampler  # with vLLM, one engine serves both roles

    def player(self) -> ModelPlayer:
        """Call it each time that the role takes over."""
        self.sampler.sync(self.learner.weights())
        return ModelPlayer(self.sampler, self.learner.tokens, self.learner.temperature)

    def learn(self, groups: list[list[Episode]], rewards: list[list[float]], flags: TrainSelfplay) -> dict[str, float]:
        if not groups:
            return {}
        self.sampler.sleep()
        rows = train_grpo.weighted_rows(groups, rewards, flags)
        return train_grpo.update(self.learner, rows, flags) | train_grpo.reward_figures(rewards)


def load_roles(flags: TrainSelfplay, form: PromptForm, checkpoint: Path | None) -> tuple[Role, Role]:
    """The challenger and the solver."""
    from skillforge.learner import load_learner, load_policy, sampler_for

    solver = Role(*load_policy(flags, flags, form, checkpoint, reference=flags.kl > 0))
    solver.sampler.sleep()
    challenger_checkpoint = checkpoint / "challenger" if checkpoint else None
    learner = load_learner(flags, flags, form, challenger_checkpoint, reference=flags.kl > 0)
    learner.share_base(solver.learner)
    in_place = getattr(solver.sampler, "shared", False)  # it samples from the solver's own model, and cannot swap
    sampler = sampler_for(learner) if in_place else solver.sampler
    return Role(learner, sampler), solver


def pose(
    corpus: Corpus, targets: list[str], player: Player, form: PromptForm, step: int, flags: TrainSelfplay
) -> list[Posed]:
    """Group after group, with the rule filters applied."""
    start = (step - 1) * flags.tasks_per_step
    drawn = draw_tasks(targets, start, flags.tasks_per_step, derive_seed(flags.seed, "targets"))
    orders = []  # a target and its hops, for each episode
    for number, target in enumerate(drawn, start):
        orders += [(target, 1 + number % flags.max_hops)] * flags.questions_per_target
    jobs = []
    for number, (target, hops) in enumerate(orders):
        jobs.append(Job(posing.Posing.task(target, hops), [], derive_seed(flags.seed, "pose", step, number)))
    episodes = play_on_all_ranks(posing.Posing(corpus), jobs, player, form)
    posed = []
    for episode, (target, hops) in zip(episodes, orders, strict=True):
        fault = posing.rule_fault(episode, target, hops if flags.enforce_hops else 1)
        posed.append(Posed(episode, posing.question_in(episode, target), fault))
    return posed


def check_evidence(
    corpus: Corpus,
    posed: list[Posed],
    player: Player,
    form: PromptForm,
    judge: Judge | None,
    step: int,
    flags: TrainSelfplay,
) -> None:
    """The solver, without search or skills, must recover the answer from the evidence. An error is no pass."""
    rng = random.Random(derive_seed(flags.seed, "check", step))
    pool = [passage for entry in posed for passage in posing.evidence(entry.episode)]
    candidates = [entry for entry in posed if not entry.fault]
    cases = [(entry.question, tuple(posing.evidence(entry.episode))) for entry in candidates]
    distinct = list(dict.fromkeys(cases))  # equal episodes get one verdict
    shown = [posing.with_distractors(list(evidence), pool, flags.distractors, rng) for _, evidence in distinct]
    game = posing.Checking(corpus, [question for question, _ in distinct], shown)
    jobs = [Job(task, [], rng.getrandbits(62)) for task in game.tasks()]
    one_turn = replace(form, max_turns=1)
    episodes = ranks.spread(lambda share: play(game, share, player, one_turn), jobs)
    posing.second_opinion(list(zip(game.questions, episodes, strict=True)), judge)
    passed = {case for case, episode in zip(distinct, episodes, strict=True) if episode.success}
    for entry, case in zip(candidates, cases, strict=True):
        if case not in passed:
            entry.fault = "unanswerable"


def fill(valid: list[Question], buffer: list[Question], places: int, seed: int) -> list[Question]:
    earlier = [question for question in buffer if question not in valid]
    free_places = max(0, places - len(valid))
    return valid + random.Random(seed).sample(earlier, min(len(earlier), free_places))


def solve(
    corpus: Corpus,
    valid: list[Question],
    waiting: Waiting,
    bank: Library,
    player: Player,
    form: PromptForm,
    step: int,
    flags: TrainSelfplay,
) -> list[tuple[Question, list[Episode]]]:
    """A group for each valid question, then those of the contests (ours), then recent questions in any places left.

    An attempt that ended in an error leaves its group.
    """
    asked = {question.task(): question for question in waiting.asked}
    rng = random.Random(derive_seed(flags.seed, "contest", step))
    drawn = trials.draw_contests(bank, list(asked), flags, form.top_k, flags.group_size, flags.solver_tasks, rng)
    questions = fill(valid, waiting.buffer, flags.solver_tasks - len(drawn), derive_seed(flags.seed, "fill", step))
    groups: list[tuple[Question, trials.Group]] = []
    for question in questions:
        groups.append((question, [(bank.nearest(question.text, form.top_k), [])] * flags.group_size))
    groups += [(asked[task], group) for task, group in drawn]

    jobs: list[Job] = []
    for question, group in groups:
        for shown, withheld in group:
            jobs.append(Job(question.task(), shown, derive_seed(flags.seed, "solve", step, len(jobs)), withheld))
    questions = [question for question, _ in groups]
    episodes = play_on_all_ranks(posing.Solving(corpus, questions), jobs, player, form)
    attempts = []
    for number, question in enumerate(questions):
        played = stats.scored(episodes[number * flags.group_size : (number + 1) * flags.group_size])
        if played:
            attempts.append((question, played))
    return attempts


def challenger_reward(p: float | None, flags: TrainSelfplay) -> float:
    """p is the solver's success rate, and None for an invalid question."""
    if flags.ssp or not flags.shaping:
        return 0.0 if p is None else 1 - p
    if p is None and flags.invalid_penalty is not None:
        return -flags.invalid_penalty
    return 4 * p * (1 - p) if p and p < 1 else -flags.penalty


def challenger_groups(
    posed: list[Posed], rates: dict[Question, float], flags: TrainSelfplay
) -> tuple[list[list[Episode]], list[list[float]]]:
    """The groups and their rewards. An episode that errors kept from being scored leaves its group."""
    groups = []
    rewards = []
    for start in range(0, len(posed), flags.questions_per_target):
        group = posed[start : start + flags.questions_per_target]
        scored = [entry for entry in group if not entry.episode.error and (entry.fault or entry.question in rates)]
        if scored:
            successes = [None if entry.fault else rates[entry.question] for entry in scored]
            groups.append([entry.episode for entry in scored])
            rewards.append([challenger_reward(success, flags) for success in successes])
    return groups, rewards


def tend_bank(
    run: Run, flags: TrainSelfplay, step: int, bank: Library, queue: list[cards.Failure], teacher: Teacher | None
) -> tuple[Library, list[cards.Failure], dict[str, int]]:
    """Rank 0 does it, and all ranks take its bank and queue."""
    known = len(bank.events)
    exchanges = cards.distil(bank, queue, teacher, flags, step) if teacher else []
    if flags.retire:
        cards.evict(bank, flags, step)
    for line in describe_events(bank, bank.events[known:]):
        ranks.say(line)
    if exchanges:
        ranks.say(describe_replies(exchanges))
    return bank, queue, run.log_cycle(step, bank, known, exchanges)


def _how_often(success: float) -> str:
    if success == 0:
        return "never"
    if success == 1:
        return "always"
    return "rarely" if success < 0.5 else "mostly"


def question_figures(posed: list[Posed], rates: dict[Question, float]) -> dict[str, float]:
    """What became of the questions, and how the solver's success rate is spread over the valid ones."""
    outcomes = Counter(entry.fault or "valid" for entry in posed)
    figures = {f"posed_{name}": outcomes[name] / len(posed) for name in ("valid", *posing.FAULTS)}
    solved = [_how_often(rates[entry.question]) for entry in posed if not entry.fault and entry.question in rates]
    for name in ("never", "rarely", "mostly", "always"):
        figures[f"solved_{name}"] = solved.count(name) / max(len(solved), 1)
    return figures


def record_questions(run: Run, step: int, posed: list[Posed], rates: dict[Question, float]) -> None:
    """The valid ones in FlashRAG's format, and one group whole, to read: at random, so that all hops show."""
    valid = dict.fromkeys(entry.question for entry in posed if not entry.fault)
    rows = []
    for number, question in enumerate(valid):
        row = {"id": f"{step}-{number}", "question": question.text, "golden_answers": [question.answer]}
        rows.append(row | {"metadata": {"p": rates.get(question)}})
    run.log("questions.jsonl", step, *rows)

    shown = random.Random(step).choice(posed).episode.task
    for entry in posed:
        if entry.episode.task == shown:
            outcome = {"fault": entry.fault, "p": None if entry.fault else rates.get(entry.question)}
            run.log("posed.jsonl", step, asdict(entry.question) | outcome | {"episode": entry.episode.readable()})


def report(step: int, metrics: dict[str, Any], flags: TrainSelfplay) -> None:
    solved = f"solved {metrics['success']:4.0%}" if "success" in metrics else "the solver had nothing to learn from"
    valid = f"valid {metrics['posed_valid']:4.0%}" if metrics["posed_valid"] else "no valid question"
    cut = f"cut {metrics['challenger_cut_replies']:4.0%} posing, {metrics.get('cut_replies', 0):4.0%} solving"
    rest = "cards {skills}  queued {queued}  {seconds:.1f}s".format(**metrics)
    ranks.say(f"step {step:>3}/{flags.steps}  {valid}  {solved}  {cut}  {rest}")
    train_grpo.warn_of_gap(max(metrics.get("gap", 0), metrics.get("challenger_gap", 0)), flags)


def main(flags: TrainSelfplay) -> None:
    # Everything that can be refused comes before any weights load.
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env, flags.skills, defaults=PAPERS_FORM)
    train_grpo.check_groups(flags.temperature, flags.group_size)
    if flags.questions_per_target < 2:
        raise UserError("GRPO compares the challenger's questions for a target: use --questions-per-target 2 or more")
    if flags.env != "search":
        raise UserError(f"self-play needs a corpus to search, which {flags.env} is not: drop --env")
    run = Run(flags, form)
    corpus = run.watch(envs.build(Corpus, flags.data, envs.options(flags.env_options)))
    targets = posing.read_targets(corpus, flags.targets)
    checkpoint, done = run.last_checkpoint()
    if run.trained_for(flags.steps):
        return
    remembers = not flags.ssp and form.top_k > 0
    bank = run.load_library(corpus, checkpoint)
    if not checkpoint and not (remembers and flags.seed_bank):
        bank = Library(embedder=form.embedder)
    bank.extra["retrieval"] = "relevance"
    waiting = Waiting.load(checkpoint) if checkpoint else Waiting()
    teaching = remembers and flags.distil
    teacher = connect_teacher(flags, model_flags=flags) if teaching and flags.teacher != "policy" else None
    judge = connect_judge(flags, model_flags=flags)
    Tokens(flags.model, form.think)  # refuses a model without a chat template

    from skillforge.learner import check_setup  # only now, since torch takes seconds to load

    check_setup(flags, training=flags, out=flags.out, steps=flags.steps, learners=2)
    if flags.dry_run:
        return

    run.start()
    challenger, solver = load_roles(flags, form, checkpoint)
    run.companions["challenger"] = challenger.learner
    if teaching and flags.teacher == "policy":
        teacher = Teacher(sampler_chat(lambda: solver.sampler, Tokens(flags.model)), flags.teacher_tokens, flags.seed)
    if not done:
        ranks.on_first(lambda: run.log_cycle(0, bank, len(bank.events), []))

    with run.catching_signals():
        for step in ranks.progress("SESA", done, flags.steps):
            meter = Meter(solver.learner.device)

            # Pose, filter, and check against the evidence.
            with meter.phase("pose"):
                posed = pose(corpus, targets, challenger.player(), form, step, flags)
            with meter.phase("check"):
                player = solver.player()
                check_evidence(corpus, posed, replace(player, temperature=0.0), form, judge, step, flags)
            valid = list(dict.fromkeys(entry.question for entry in posed if not entry.fault))

            # Solve.
            if flags.promotion == "contest":
                waiting.asked = list(dict.fromkeys(waiting.asked + valid))[-trials.INDEXED :]
            with meter.phase("play"):
                attempts = solve(corpus, valid, waiting, bank, player, form, step, flags)
                posing.second_opinion([(question, each) for question, group in attempts for each in group], judge)
            groups = [group for _, group in attempts]
            first_groups = dict(reversed(attempts))  # a contest may play a question again
            rates = {question: stats.success_rate(group) for question, group in first_groups.items()}
            waiting.buffer = list(dict.fromkeys(waiting.buffer + valid)) if step % flags.buffer_steps else []

            # Remember. The bank changes only now, after the step's play.
            if remembers:
                retriever = corpus.retriever if flags.show_missed else None
                for question, group in attempts:
                    cards.credit(bank, group if question in valid and group is first_groups[question] else [])
                    cards.enqueue(waiting.queue, question, group, bank, flags.queue_size, retriever)
                trials.measure_contests(bank, groups, flags)
                run.log("events.jsonl", step, *trials.decide_contests(bank, flags, step))
            metrics: dict[str, Any] = question_figures(posed, rates)
            if remembers and step % flags.distil_every == 0:
                with meter.phase("distil"):
                    tend = partial(tend_bank, run, flags, step, bank, waiting.queue, teacher)
                    bank, waiting.queue, counts = ranks.on_first(tend)
                metrics |= counts

            # Each role learns from its own episodes.
            rewards = [[float(episode.outcome) for episode in group] for group in groups]
            with meter.phase("update"):
                metrics |= solver.learn(groups, rewards, flags)
                learned = challenger.learn(*challenger_groups(posed, rates, flags), flags)
            metrics |= {f"challenger_{name}": value for name, value in learned.items()}
            metrics["challenger_cut_replies"] = stats.cut_replies([entry.episode for entry in posed])

            episodes = list(chain(*groups))
            if episodes:
                metrics |= stats.figures(episodes)
            metrics |= meter.figures(episodes) | {"skills": len(bank.live()), "queued": len(waiting.queue)}
            run.log("metrics.jsonl", step, metrics)
            run.log("samples.jsonl", step, *(group[0].readable() for group in groups[:2]))
            record_questions(run, step, posed, rates)
            report(step, metrics, flags)
            run.end_step(step, solver.learner, bank, asdict(waiting), force=step == flags.steps)
        run.save_model("final", solver.learner, bank, step=max(done, flags.steps))


if __name__ == "__main__":
    launch({TrainSelfplay: main}, __doc__)
