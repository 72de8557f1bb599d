"""SkillOS (arXiv 2605.06614): train a curator that keeps the skills of a frozen agent, the executor.

    python train_curator.py --env alfworld --model Qwen/Qwen3-8B --executor URL --judge URL --out runs/curator

--model is the curator. A group is one sequence of related tasks, and each of its rollouts starts from an empty
repository. Defaults are the paper's, but for --outcome: a small executor cannot judge itself. Ours: the rollouts of a
group share the executor's random numbers, so that their rewards differ by what the curator wrote, and less by luck.
"""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

import envs
import train_grpo
from skillforge import files, ranks, saved, stats
from skillforge.benchmark import Benchmark, choose_tasks
from skillforge.chat import agent_precision, agent_role, connect, frozen_agent, sampler_chat
from skillforge.config import (
    AtLeastOne,
    AtLeastZero,
    Auto,
    ModelFlags,
    NotNegative,
    PromptFlags,
    PromptForm,
    RunFlags,
    TrainingFlags,
    launch,
    prompt_form,
    settle,
)
from skillforge.episodes import Chat, Episode, UserError
from skillforge.judge import Judge, JudgeFlags, connect_judge
from skillforge.prompts import Tokens
from skillforge.rollout import ModelPlayer, warn_of_cut_replies
from skillforge.runs import Meter, Run
from skillforge.skillos import curation, streams, task_groups
from skillforge.skillos.memories import MEMORIES
from skillforge.skillos.streams import Stream, Visit
from skillforge.skills import Library
from skillforge.stats import derive_seed

PAPERS_FORM = PromptForm(history=3, top_k=5)  # the executor's, unless it was trained here


@dataclass(kw_only=True)
class TrainCurator(RunFlags, ModelFlags, PromptFlags, TrainingFlags, train_grpo.Grpo, JudgeFlags):
    MAIN_FLAGS = "out resume env data model executor judge steps tasks_per_step group_size stream_length lr lora_rank"

    model: str = "Qwen/Qwen3-8B"
    """The curator: a hub name, a model folder or a run folder."""
    executor: str | None = None
    """The frozen agent: a local model or an OpenAI-compatible URL. Default: a frozen copy of --model."""
    api_model: str | None = None
    """When --executor is a URL, the model's name there. Default: the only one that it serves."""
    judge: str | None = None
    """Who judges the skills and tags problems: a local model or a URL. Default: the executor's model."""
    steps: AtLeastOne = 60
    """Steps to train for. Each plays one batch and learns from it."""
    tasks_per_step: AtLeastOne = 32
    """Sequences of tasks in a batch. Each is played by one group."""
    group_size: AtLeastOne = 8
    """Rollouts in a group, which all play the same sequence."""
    stream_length: AtLeastZero = 10
    """The most tasks in a sequence."""
    outcome: Literal["judged", "true"] = "true"
    """What the curator is told of a task: the executor's verdict, as in the paper, or the truth. Rewards are true."""
    groups: Literal["type", "tags", "random"] = "type"
    """What relates the tasks of a sequence. tags: the paper's for reasoning. random: its ablation."""
    tagged: AtLeastOne = 2000
    """Under --groups tags, the number of training problems that are tagged and drawn from."""
    tags: Path | None = None
    """Where the problems' tags are cached, to share them between runs. Default: tags.jsonl in --out."""
    task_weight: NotNegative = 1.0
    """The reward's weight for r_task, the success on every task but the first."""
    call_weight: NotNegative = 1.0
    """The reward's weight for r_fc, the share of calls that were valid."""
    content_weight: NotNegative = 0.1
    """The reward's weight for r_cnt, the judge's approval. At 0 the judge is not asked."""
    compression_weight: NotNegative = 0.05
    """The reward's weight for r_comp, how much shorter the repository is than what the curator read."""
    divide_by_std: bool = False
    """Divide advantages by the group's standard deviation."""
    curator_tokens: AtLeastOne = 4096
    """The curator's reply after each task is cut off after this many tokens."""
    curator_prompt_tokens: AtLeastOne = streams.PROMPT_TOKENS
    """About the most tokens that the curator reads. A longer attempt loses its middle."""
    history: Literal["auto", "all"] | AtLeastZero = "auto"
    """N: the executor's prompt has the last N turns. all: a transcript. auto: the executor's, else 3."""
    top_k: Auto | AtLeastZero = "auto"
    """Skills retrieved for a task. auto: the executor's, else 5."""


def r_task(stream: Stream) -> float:
    """No skill can have helped with the first task."""
    return fmean(visit.episode.outcome for visit in stream.scored if visit.number > 1)


def r_fc(stream: Stream) -> float:
    """A reply without a call scores 0."""

    def valid_share(visit: Visit) -> float:
        return fmean(call.fault is None for call in visit.calls) if visit.calls else 0.0

    return fmean(map(valid_share, stream.scored))


def r_comp(stream: Stream, tokens: Tokens) -> float:
    def saving(visit: Visit) -> float:
        repository = "\n".join(map(curation.markdown, stream.repository_after(visit.number)))
        return max(0.0, 1 - len(tokens.encode(repository)) / len(visit.reply.prompt))

    return fmean(map(saving, stream.scored))


def content_question(visit: Visit) -> str:
    """Empty if the curator wrote no skill, which earns nothing."""
    written = "\n\n".join(call.content for call in visit.calls if call.content)
    if not written:
        return ""
    wanted = "Are they abstract, reusable, actionable and faithful to the attempt?"
    return f"An agent's attempt:\n{visit.story()}\n\nSkills written from it:\n{written}\n\n{wanted}"


def r_cnt(stream: Stream, verdicts: dict[str, bool | None]) -> float:
    """A reply that the judge gave no verdict on is left out."""
    approvals = [verdicts.get(content_question(visit), False) for visit in stream.scored]
    return fmean([approved for approved in approvals if approved is not None] or [0])


def reward_terms(stream: Stream, verdicts: dict[str, bool | None] | None, tokens: Tokens) -> dict[str, float]:
    """Without a judge r_cnt is left out, and not logged as 0."""
    judged = {} if verdicts is None else {"r_cnt": r_cnt(stream, verdicts)}
    return {"r_task": r_task(stream), "r_fc": r_fc(stream), **judged, "r_comp": r_comp(stream, tokens)}


def reward(terms: dict[str, float], flags: TrainCurator) -> float:
    weights = {
        "r_task": flags.task_weight,
        "r_fc": flags.call_weight,
        "r_cnt": flags.content_weight,
        "r_comp": flags.compression_weight,
    }
    return sum(weights[name] * value for name, value in terms.items())


def draw_streams(draw: task_groups.Draw, step: int, flags: TrainCurator) -> list[Stream]:
    """Group after group. The rollouts of one share its tasks, and nothing of their repositories."""
    drawn = []
    for group in range(flags.tasks_per_step):
        seed = derive_seed(flags.seed, "curator", step, group)
        tasks = draw(random.Random(seed))
        drawn += [Stream(tasks, seed, derive_seed(seed, member)) for member in range(flags.group_size)]
    return drawn


def _has_reward(stream: Stream) -> bool:
    return any(visit.number > 1 for visit in stream.scored)


def into_groups(played: list[Stream], size: int) -> list[list[Stream]]:
    """A rollout whose later tasks all ended in errors has no reward, and leaves its group."""
    groups = [list(filter(_has_reward, played[start : start + size])) for start in range(0, len(played), size)]
    if not any(groups):
        cause = next(episode.error for episode in streams.episodes_of(played) if episode.error)
        raise UserError(f"no rollout could be scored; fix it and use --resume. The first error: {cause}")
    return [group for group in groups if group]


def as_episode(stream: Stream) -> Episode:
    """All that the curator wrote in one rollout, which shares one advantage."""
    return Episode(stream.tasks[0], rows=[row for visit in stream.scored for row in visit.as_episode().rows])


def ask_judge(played: list[Stream], judge: Judge) -> dict[str, bool | None]:
    """The verdict on each distinct question."""
    asked = [content_question(visit) for stream in played for visit in stream.scored]
    questions = [question for question in dict.fromkeys(asked) if question]
    return dict(zip(questions, judge.ask_on_all_ranks(questions), strict=True))


def call_figures(played: Sequence[Stream]) -> dict[str, float]:
    """Calls a task, by kind, and the size of a repository at the end."""
    visits = [visit for stream in played for visit in stream.scored]
    counts = Counter("invalid" if call.fault else call.name for visit in visits for call in visit.calls)
    kinds = {"inserts": curation.INSERT, "updates": curation.UPDATE, "deletes": curation.DELETE, "invalid": "invalid"}
    figures = {f"calls_{name}": counts[kind] / len(visits) for name, kind in kinds.items()}
    figures["curator_cut_replies"] = fmean(not visit.reply.finished for visit in visits)
    return figures | {"skills": fmean(len(stream.library.live()) for stream in played)}


def record_sample(run: Run, step: int, stream: Stream) -> None:
    """One rollout, to read: its episodes, the curator's replies, and its repository as Markdown."""
    run.log("samples.jsonl", step, *(visit.episode.readable() for visit in stream.visits[-2:]))
    run.log("curator.jsonl", step, *(visit.record() for visit in stream.scored))
    with files.whole_folder(run.folder / "repository") as folder:
        ranks.on_first(lambda: streams.write_repository(stream, folder))


def related_tasks(benchmark: Benchmark, tagger: Chat, flags: TrainCurator) -> task_groups.Draw:
    tasks = choose_tasks(benchmark, benchmark.train_split, flags.tagged if flags.groups == "tags" else None)
    if flags.groups != "tags":
        return task_groups.by_type(tasks, flags.stream_length, mixed=flags.groups == "random")
    tags = ranks.on_first(lambda: task_groups.tag(tasks, tagger, flags.tags or flags.out / "tags.jsonl"))
    return task_groups.by_tags(tasks, tags, flags.stream_length)


def report(step: int, metrics: dict[str, Any], flags: TrainCurator) -> None:
    terms = "  ".join(f"{name} {value:.2f}" for name, value in metrics.items() if name.startswith("r_"))
    terms += "  cut {cut_replies:4.0%} playing, {curator_cut_replies:4.0%} curating".format(**metrics)
    line = "reward {reward:.3f}  {terms}  skills {skills:.1f}  gap {gap:.4f}  {seconds:.1f}s"
    ranks.say(f"step {step:>3}/{flags.steps}  {line.format(terms=terms, **metrics)}")
    train_grpo.warn_of_gap(metrics["gap"], flags)
    warn_of_cut_replies(metrics["cut_replies"])
    warn_of_cut_replies(metrics["curator_cut_replies"], "--curator-tokens")
    if metrics["errors"]:
        ranks.say(f"warning: {metrics['errors']} episodes ended in an error, and were neither scored nor curated")


def main(flags: TrainCurator) -> None:
    # Everything that can be refused comes before any weights load.
    settle(flags, flags.executor)
    executor_name = flags.executor or flags.model
    form = prompt_form(flags, executor_name, flags.env, defaults=PAPERS_FORM)
    train_grpo.check_groups(flags.temperature, flags.group_size)
    if flags.skills or flags.stream_length < 2:
        raise UserError("a rollout starts empty and is scored from its second task: no --skills, --stream-length 2+")
    run = Run(flags, form)
    benchmark = run.watch(envs.from_flags(flags, flags.concurrency))
    choose_tasks(benchmark, benchmark.train_split, None)
    checkpoint, done = run.last_checkpoint()
    if run.trained_for(flags.steps):
        return
    tokens = Tokens(flags.model, form.think)
    judge = connect_judge(flags, model_flags=flags)

    from skillforge.learner import check_setup, load_policy  # only now, since torch takes seconds to load

    check_setup(flags, training=flags, out=flags.out, steps=flags.steps)
    if flags.dry_run:
        connect(agent_role(replace(flags, model=executor_name), form, benchmark, "executor"), flags)
        return

    # A process has one vLLM engine, and that is the curator's.
    frozen = replace(flags, model=executor_name, sampler="transformers", load_in_4bit=False)
    executor, executor_chat = frozen_agent(frozen, form, benchmark, "executor")
    self_judge = Judge(executor_chat, flags.judge_tokens, flags.seed)
    judge = judge or self_judge
    run.start(agent_precision=agent_precision(frozen))
    draw = related_tasks(benchmark, judge.chat, flags)
    curator_form = replace(form, max_prompt_tokens=flags.curator_prompt_tokens, max_reply_tokens=flags.curator_tokens)
    learner, sampler = load_policy(flags, flags, curator_form, checkpoint, reference=flags.kl > 0)
    play = partial(
        streams.play_streams,
        benchmark,
        player=executor,
        memory=MEMORIES["curator"],
        write=streams.chat_writer(sampler_chat(lambda: sampler, tokens), flags.curator_tokens, form.temperature),
        form=form,
        self_judge=self_judge if flags.outcome == "judged" else None,
        prompt_tokens=flags.curator_prompt_tokens,
    )
    library = Library.load(checkpoint / saved.LIBRARY) if checkpoint else Library()  # a sample: no rollout reads it

    with run.catching_signals():
        for step in ranks.progress("SkillOS", done, flags.steps):
            meter = Meter(learner.device)
            benchmark.begin_step(step)

            # Retrieve, execute, curate and apply, in all rollouts together.
            with meter.phase("play"):
                played = ranks.spread(play, draw_streams(draw, step, flags))
            groups = into_groups(played, flags.group_size)
            streams.warn_of_lost_replies(played)
            if isinstance(executor, ModelPlayer):
                executor.sampler.sleep()  # the judge and the update need the memory of its cache

            # The four terms of the reward.
            with meter.phase("judge"):
                verdicts = ask_judge(played, judge) if flags.content_weight else None
            terms = [[reward_terms(stream, verdicts, tokens) for stream in group] for group in groups]
            rewards = [[reward(own_terms, flags) for own_terms in group] for group in terms]

            rollouts = [list(map(as_episode, group)) for group in groups]
            metrics = stats.figures(streams.episodes_of(played)) | call_figures(list(chain(*groups)))
            metrics |= streams.use_figures(played)
            with meter.phase("update"):
                sampler.sleep()
                metrics |= train_grpo.update(learner, train_grpo.weighted_rows(rollouts, rewards, flags), flags)
            with meter.phase("sync"):
                sampler.sync(learner.weights())

            for name in terms[0][0]:
                metrics[name] = fmean(own_terms[name] for own_terms in chain(*terms))
            metrics |= train_grpo.reward_figures(rewards) | meter.figures(list(chain(*rollouts)))
            metrics["unclear_verdicts"] = list((verdicts or {}).values()).count(None)
            run.log("metrics.jsonl", step, metrics)
            record_sample(run, step, groups[0][0])
            report(step, metrics, flags)
            library = groups[0][0].library
            run.end_step(step, learner, library, state={}, force=step == flags.steps)
        run.save_model("final", learner, library, step=max(done, flags.steps))


if __name__ == "__main__":
    launch({TrainCurator: main}, __doc__)
