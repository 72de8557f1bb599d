"""SESA (arXiv 2607.29468): a challenger poses questions about a corpus, and a solver with a skill memory answers them.

    python train_selfplay.py --data my-documents --model Qwen/Qwen3-4B --out runs/selfplay

No labelled question is read. Both roles start from --model, have their own weights and are trained by GRPO. The
saved model is the solver, with the bank beside it and the challenger inside it. docs/sesa.md lists what is ours.
"""

from __future__ import annotations

import random
import re
from collections import Counter
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import envs
import train_grpo
from skillforge import cards, files, judge, ranks, scores, teacher
from skillforge.chat import Chat, sampler_chat
from skillforge.episodes import Episode
from skillforge.errors import UserError
from skillforge.flags import launch
from skillforge.meter import Meter
from skillforge.rollout import Job, ModelPlayer, Player, derive_seed, draw_tasks, play
from skillforge.runs import Run, load_library
from skillforge.skills import Library
from skillforge.tasks import posing
from skillforge.tasks.posing import Question
from skillforge.tasks.retrievers import LocalIndex
from skillforge.tasks.search import Corpus
from skillforge.tokens import Tokens

if TYPE_CHECKING:
    from skillforge.learner import Learner
    from skillforge.sampler import Sampler


@dataclass(kw_only=True)
class TrainSelfplay(train_grpo.Grpo, cards.CardRules, judge.JudgeFlags):
    env: str = "search"
    """Self-play knows no other benchmark. --data and --env-options name its corpus."""
    model: str = "Qwen/Qwen3-4B"
    """Where both roles start: a hub name, a model folder or a run folder."""
    targets: Path | None = None
    """A text file of answers to pose questions about, one a line. Default: the corpus's titles."""
    steps: int = 150
    """Each plays one batch of both roles and learns from it."""
    tasks_per_step: int = 64
    """Targets in a batch."""
    questions_per_target: int = 4
    """The challenger's group."""
    max_hops: int = 3
    """Targets are split evenly over 1 to this many hops."""
    enforce_hops: bool = False
    """A question is invalid after fewer searches than its hops. Else the challenger may settle on one-hop questions."""
    distractors: int = 4
    """Passages from other episodes that the evidence check mixes in."""
    group_size: int = 5
    """The solver's attempts at one question."""
    solver_tasks: int = 256
    """If fewer questions than this are valid, recent ones fill the solver's batch."""
    buffer_steps: int = 10
    """Those recent questions are forgotten every so many steps."""
    penalty: float = 0.1
    """Lambda: the challenger's loss for a question that is invalid, always solved or never solved."""
    invalid_penalty: float | None = None
    """A larger loss for an invalid question keeps the challenger from drifting to them. Default: --penalty."""
    judge: str | None = None
    """Decides on answers that are no exact match: a local model or a URL. Default: they are wrong."""
    ssp: bool = False
    """The baseline: no memory, and no shaping."""
    shaping: bool = True
    """--no-shaping rewards the challenger with 1 - p in place of 4p(1 - p), and an invalid question with 0."""
    seed_bank: bool = True
    """--no-seed-bank starts with no cards."""
    kl: float = 0.01
    """Weight of the KL penalty. The reference is --model."""
    top_k: int = 3
    """Cards retrieved for a question."""
    max_turns: int | None = 10
    """Turn limit of both roles."""


@dataclass
class Posed:
    """One episode of the challenger."""

    episode: Episode
    question: Question
    fault: str | None  # None: the question is valid


@dataclass
class Waiting:
    """What a checkpoint holds besides the weights and the bank."""

    buffer: list[Question] = field(default_factory=list)
    queue: list[cards.Failure] = field(default_factory=list)

    @classmethod
    def load(cls, checkpoint: Path) -> Waiting:
        state = files.read_json(checkpoint / "state.json")
        return cls([Question(**x) for x in state["buffer"]], [cards.Failure(**x) for x in state["queue"]])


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


def load_roles(flags: TrainSelfplay, tokens: Tokens, checkpoint: Path | None) -> tuple[Role, Role]:
    from skillforge.sampler import load_sampler

    solver = Role(*train_grpo.load_policy(flags, tokens, checkpoint))
    solver.sampler.sleep()
    learner = train_grpo.load_learner(flags, tokens, checkpoint and checkpoint / "challenger")
    learner.share_base(solver.learner)
    in_place = getattr(solver.sampler, "shared", False)  # it samples from the solver's own model, and cannot swap
    return Role(learner, load_sampler(flags, learner.model) if in_place else solver.sampler), solver


def read_targets(corpus: Corpus, path: Path | None) -> list[str]:
    if not path and not isinstance(corpus.retriever, LocalIndex):
        raise UserError("a retrieval server does not list its titles: give --targets, a file with one answer a line")
    index: Any = corpus.retriever
    # A title such as "Titanic (1997 film)" stands for the answer Titanic.
    names = files.read_text(path).splitlines() if path else (re.sub(r" \([^()]*\)$", "", x.title) for x in index)
    if not (targets := list(dict.fromkeys(filter(None, map(str.strip, names))))):
        raise UserError(f"{path or 'the corpus'} has no titles to ask about: give --targets, with one answer a line")
    return targets


def pose(corpus: Corpus, targets: list[str], player: Player, step: int, flags: TrainSelfplay) -> list[Posed]:
    """Group after group, with the rule filters applied."""
    start, size = (step - 1) * flags.tasks_per_step, flags.questions_per_target
    drawn = draw_tasks(targets, start, flags.tasks_per_step, derive_seed(flags.seed, "targets"))
    hops = [1 + (start + t) % flags.max_hops for t in range(len(drawn))]
    tasks = list(map(posing.Posing.task, drawn, hops))
    jobs = [Job(tasks[n // size], [], derive_seed(flags.seed, "pose", step, n)) for n in range(len(tasks) * size)]
    episodes = scores.play_on_all_ranks(posing.Posing(corpus), jobs, player, flags)
    cases = [(x, drawn[n // size], hops[n // size] if flags.enforce_hops else 1) for n, x in enumerate(episodes)]
    return [Posed(x, posing.question_in(x, target), posing.rule_fault(x, target, least)) for x, target, least in cases]


def second_opinion(attempts: list[tuple[Question, Episode]], model: Chat | None, flags: TrainSelfplay) -> None:
    """The judge may accept a well-formed answer that is no exact match."""
    wrong = [(question, x) for question, x in attempts if model and cards.answered(x) and not x.success]
    requests = [
        f"Question: {question.text}\nReference answer: {question.answer}\n"
        f"Given answer: {posing.moves(episode, 'answer')[0]}\nDo the two answers mean the same?"
        for question, episode in wrong
    ]
    verdicts = ranks.spread(lambda share: judge.ask(model, share, flags), requests) if model else []
    for (_, episode), verdict in zip(wrong, verdicts, strict=True):
        episode.success = bool(verdict)


def check_evidence(
    corpus: Corpus, posed: list[Posed], player: Player, judge_chat: Chat | None, step: int, flags: TrainSelfplay
) -> None:
    """The solver, without search or skills, must recover the answer from the evidence. An error is no pass."""
    rng = random.Random(derive_seed(flags.seed, "check", step))
    pool = [passage for x in posed for passage in posing.evidence(x.episode)]
    cases = {id(x): (x.question, tuple(posing.evidence(x.episode))) for x in posed if not x.fault}
    distinct = list(dict.fromkeys(cases.values()))  # equal episodes get one verdict
    shown = [posing.with_distractors(list(own), pool, flags.distractors, rng) for _, own in distinct]
    game = posing.Checking(corpus, [question for question, _ in distinct], shown)
    jobs, form = [Job(task, [], rng.getrandbits(62)) for task in game.tasks()], replace(flags, max_turns=1)
    episodes = ranks.spread(lambda share: play(game, share, player, form, flags.batch_size), jobs)
    second_opinion(list(zip(game.questions, episodes, strict=True)), judge_chat, flags)
    passed = {case for case, episode in zip(distinct, episodes, strict=True) if episode.success}
    for x in posed:
        if not x.fault and cases[id(x)] not in passed:
            x.fault = "unanswerable"


def fill(valid: list[Question], buffer: list[Question], places: int, seed: int) -> list[Question]:
    earlier = [question for question in buffer if question not in valid]
    return valid + random.Random(seed).sample(earlier, min(len(earlier), max(0, places - len(valid))))


def solve(
    corpus: Corpus, questions: list[Question], bank: Library, player: Player, step: int, flags: TrainSelfplay
) -> dict[Question, list[Episode]]:
    """Each question's attempts, without those that ended in an error."""
    size, shown = flags.group_size, [bank.nearest(question.text, flags.top_k) for question in questions]
    jobs = [
        Job(questions[n // size].task(), shown[n // size], derive_seed(flags.seed, "solve", step, n))
        for n in range(len(questions) * size)
    ]
    episodes = scores.play_on_all_ranks(posing.Solving(corpus, questions), jobs, player, flags)
    attempts = {x: [y for y in episodes[q * size : (q + 1) * size] if not y.error] for q, x in enumerate(questions)}
    return {question: group for question, group in attempts.items() if group}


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
    """An episode that errors kept from being scored leaves its group."""
    size = flags.questions_per_target
    groups = [posed[start : start + size] for start in range(0, len(posed), size)]
    groups = [[x for x in group if not x.episode.error and (x.fault or x.question in rates)] for group in groups]
    rewards = [[challenger_reward(None if x.fault else rates[x.question], flags) for x in group] for group in groups]
    return [[x.episode for x in group] for group in groups if group], list(filter(None, rewards))


def tend_bank(
    run: Run, flags: TrainSelfplay, step: int, bank: Library, queue: list[cards.Failure], chat: Chat | None
) -> tuple[Library, list[cards.Failure], dict[str, int]]:
    """Rank 0 does it, and all ranks take its bank and queue."""
    known = len(bank.events)
    exchanges = cards.distil(bank, queue, chat, flags, step) if chat else []
    cards.evict(bank, flags, step)
    if failed := [exchange["cause"] for exchange in exchanges if exchange["outcome"] == "failed"]:
        ranks.say(f"warning: the teacher failed {len(failed)} calls, whose failures stay queued: {failed[0]}")
    return bank, queue, run.log_cycle(step, bank, known, exchanges)


def question_figures(posed: list[Posed], rates: dict[Question, float]) -> dict[str, float]:
    """What became of the questions, and how the solver's success rate is spread over the valid ones."""
    outcomes = Counter(x.fault or "valid" for x in posed)
    fresh = [rates[x.question] for x in posed if not x.fault and x.question in rates]
    spread = Counter("never" if p == 0 else "always" if p == 1 else "rarely" if p < 0.5 else "mostly" for p in fresh)
    figures = {f"posed_{name}": outcomes[name] / len(posed) for name in ("valid", *posing.FAULTS)}
    return figures | {f"solved_{x}": spread[x] / max(len(fresh), 1) for x in ("never", "rarely", "mostly", "always")}


def record_questions(run: Run, step: int, posed: list[Posed], rates: dict[Question, float]) -> None:
    """The valid ones in FlashRAG's format, and one group whole, to read: at random, so that all hops show."""
    valid = dict.fromkeys(x.question for x in posed if not x.fault)
    rows = [
        {"id": f"{step}-{n}", "question": x.text, "golden_answers": [x.answer], "metadata": {"p": rates.get(x)}}
        for n, x in enumerate(valid)
    ]
    run.log("questions.jsonl", step, *rows)
    shown = random.Random(step).choice(posed).episode.task
    for x in (x for x in posed if x.episode.task == shown):
        outcome = {"fault": x.fault, "p": None if x.fault else rates.get(x.question)}
        run.log("posed.jsonl", step, asdict(x.question) | outcome | {"episode": x.episode.readable()})


def report(step: int, metrics: dict[str, Any], flags: TrainSelfplay) -> None:
    solved = f"solved {metrics['success']:4.0%}" if "success" in metrics else "the solver had nothing to learn from"
    valid = f"valid {metrics['posed_valid']:4.0%}" if metrics["posed_valid"] else "no valid question"
    rest = "cards {skills}  queued {queued}  {seconds:.1f}s".format(**metrics)
    ranks.say(f"step {step:>3}/{flags.steps}  {valid}  {solved}  {rest}")
    train_grpo.warn_of_gap(max(metrics.get("gap", 0), metrics.get("challenger_gap", 0)), flags)


def main(flags: TrainSelfplay) -> None:
    train_grpo.check_groups(flags.temperature, flags.group_size)
    if flags.questions_per_target < 2:
        raise UserError("GRPO compares the challenger's questions for a target: use --questions-per-target 2 or more")
    if flags.env != "search":
        raise UserError(f"self-play needs a corpus to search, which {flags.env} is not: drop --env")
    run, corpus = Run(flags), envs.build(Corpus, flags.data, envs.options(flags))
    targets, (checkpoint, done) = read_targets(corpus, flags.targets), run.last_checkpoint()
    if run.trained_for(flags.steps):
        return
    remembers = not flags.ssp and flags.top_k > 0
    bank = load_library(flags, corpus, checkpoint)
    if not checkpoint and not (remembers and flags.seed_bank):
        bank = Library(embedder=flags.embedder)
    bank.extra["retrieval"], waiting = "relevance", Waiting.load(checkpoint) if checkpoint else Waiting()
    teaching = remembers and flags.distil
    chat, judge_chat = teacher.connect(flags) if teaching and flags.teacher != "policy" else None, judge.connect(flags)
    tokens = Tokens(flags.model, flags.think)
    train_grpo.check_setup(flags)
    if flags.dry_run:
        return
    run.start()
    challenger, solver = load_roles(flags, tokens, checkpoint)
    run.companions["challenger"] = challenger.learner
    if teaching and flags.teacher == "policy":
        chat = sampler_chat(lambda: solver.sampler, Tokens(flags.model))
    if not done:
        ranks.on_first(lambda: run.log_cycle(0, bank, len(bank.events), []))

    with run.catching_signals():
        for step in ranks.progress("SESA", done, flags.steps):
            meter = Meter(solver.learner.device)

            # Pose, filter, and check against the evidence.
            with meter.phase("pose"):
                posed = pose(corpus, targets, challenger.player(), step, flags)
            with meter.phase("check"):
                player = solver.player()
                check_evidence(corpus, posed, replace(player, temperature=0.0), judge_chat, step, flags)
            valid = list(dict.fromkeys(x.question for x in posed if not x.fault))

            # Solve the valid questions, and recent ones in the places that are left.
            questions = fill(valid, waiting.buffer, flags.solver_tasks, derive_seed(flags.seed, "fill", step))
            with meter.phase("play"):
                attempts = solve(corpus, questions, bank, player, step, flags)
                second_opinion([(x, episode) for x in attempts for episode in attempts[x]], judge_chat, flags)
            rates = {question: scores.success_rate(group) for question, group in attempts.items()}
            waiting.buffer = list(dict.fromkeys(waiting.buffer + valid)) if step % flags.buffer_steps else []

            # Remember. The bank changes only now, after the step's play.
            for question, group in attempts.items() if remembers else []:
                cards.credit(bank, group if question in valid else [])
                cards.enqueue(waiting.queue, question, group, bank, flags.queue_size)
            metrics: dict[str, Any] = question_figures(posed, rates)
            if remembers and step % flags.distil_every == 0:
                with meter.phase("distil"):
                    tend = partial(tend_bank, run, flags, step, bank, waiting.queue, chat)
                    bank, waiting.queue, counts = ranks.on_first(tend)
                metrics |= counts

            # Each role learns from its own episodes.
            groups = list(attempts.values())
            with meter.phase("update"):
                metrics |= solver.learn(groups, [[float(x.success) for x in group] for group in groups], flags)
                learned = challenger.learn(*challenger_groups(posed, rates, flags), flags)
            metrics |= {f"challenger_{name}": value for name, value in learned.items()}

            metrics |= (scores.figures(list(chain(*groups))) if groups else {}) | meter.figures(list(chain(*groups)))
            metrics |= {"skills": len(bank.live()), "queued": len(waiting.queue)}
            run.log("metrics.jsonl", step, metrics)
            run.log("samples.jsonl", step, *(group[0].readable() for group in groups[:2]))
            record_questions(run, step, posed, rates)
            report(step, metrics, flags)
            run.end_step(step, solver.learner, bank, asdict(waiting), force=step == flags.steps)
        run.save_model("final", solver.learner, bank, step=max(done, flags.steps))


if __name__ == "__main__":
    launch({TrainSelfplay: main}, __doc__)
