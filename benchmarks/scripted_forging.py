"""Forging on ALFWorld with a real teacher, and the warm-up's expert in the place of a model that obeys perfectly.

    python -m benchmarks.scripted_forging --data FOLDER --teacher HuggingFaceTB/SmolLM2-1.7B-Instruct --out runs/ideas

Episodes cost almost nothing here, so this shows in minutes whether the teacher has good ideas and the contest finds
them. It works for any benchmark whose expert obeys the skills, such as the smithy with `--env smithy --env-options`.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import envs
import forge
from skillforge import stats, trials
from skillforge.benchmark import Benchmark
from skillforge.chat import connect_teacher
from skillforge.config import (
    ModelFlags,
    PromptFlags,
    PromptForm,
    Rules,
    RunFlags,
    TeacherFlags,
    launch,
    prompt_form,
    settle,
)
from skillforge.episodes import Reply
from skillforge.rollout import RunningEpisode, play_each_once, play_on_all_ranks
from skillforge.runs import Run
from skillforge.skills import Library, describe_winners
from skillforge.teacher import Evidence

TURN_LIMITS = (6, 9, 12, 20, 30, 50)


@dataclass(kw_only=True)
class ScriptedForging(RunFlags, ModelFlags, PromptFlags, Rules, TeacherFlags):
    env: str = "alfworld"
    env_options: tuple[str, ...] = ("warm_up=advice",)
    max_turns: int | None = 12
    top_k: int = 4
    retire: bool = False
    promotion: Literal["uses", "contest"] = "contest"
    steps: int = 16
    tasks_per_step: int = 10
    group_size: int = 4
    forge_every: int = 4
    contests: int = 1
    drop_odds: int = 5
    new_skills: int | None = 1
    max_mutations: int | None = 0
    max_failures: int = 1
    teacher_tries: int = 0
    teacher_tokens: int = 80


@dataclass
class Obedient:
    benchmark: Benchmark
    tokens: None = None

    def reply(self, batch: Sequence[RunningEpisode], max_tokens: int) -> list[Reply]:
        replies = []
        for live in batch:
            if live.expert is None:
                live.expert = self.benchmark.expert(live.job.task, live.job.skills, random.Random(live.job.seed))
            replies.append(Reply(live.expert(live.dialogue.step)))
        return replies


def success_by_limit(benchmark: Benchmark, library: Library, form: PromptForm, seed: int) -> str:
    """The agent is never told its limit, so one play under the longest shows them all."""
    valid = benchmark.tasks(benchmark.valid_split)
    longest = replace(form, max_turns=max(TURN_LIMITS))
    episodes = play_each_once(benchmark, valid, library, Obedient(benchmark), longest, seed, repeats=3)
    rates = []
    for limit in TURN_LIMITS:
        rate = fmean(episode.success and len(episode.turns) <= limit for episode in episodes)
        rates.append(f"{limit} turns {rate:.1%}")
    return ", ".join(rates)


def main(flags: ScriptedForging) -> None:
    settle(flags)
    form = prompt_form(flags, flags.model, flags.env)
    run = Run(flags, form)
    benchmark = envs.from_flags(flags)
    library = run.load_library(benchmark)
    train = benchmark.tasks(benchmark.train_split)
    valid = benchmark.tasks(benchmark.valid_split)
    player = Obedient(benchmark)
    teacher = connect_teacher(flags, model_flags=flags)
    evidence = Evidence()
    run.start()
    before = play_each_once(benchmark, valid, library, player, form, flags.seed, repeats=3)
    print(f"before: {success_by_limit(benchmark, library, form, flags.seed)}")
    for step in range(1, flags.steps + 1):
        start = (step - 1) * flags.tasks_per_step
        tasks = stats.draw_tasks(train, start, flags.tasks_per_step, stats.derive_seed(flags.seed, "grpo"))
        jobs = trials.plan_jobs(library, tasks, train, flags, form.top_k, flags.group_size, True, flags.seed, step)
        episodes = play_on_all_ranks(benchmark, jobs, player, form)
        trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)
        evidence.add(episodes, flags.max_failures)
        run.log("metrics.jsonl", step, stats.figures(episodes))
        if step % flags.forge_every == 0:
            asked = teacher if step < flags.steps else None
            forge.forge_library(run, library, flags, step, asked, benchmark, train, evidence)
    after = play_each_once(benchmark, valid, library, player, form, flags.seed, repeats=3)
    print(f"after: {success_by_limit(benchmark, library, form, flags.seed)}")
    print(*describe_winners(library), sep="\n")
    print(f"{benchmark.valid_split}: before {stats.success_rate(before):.1%}, after {stats.success_rate(after):.1%}")
    print(f"in points: {stats.paired([before], [after])}")


if __name__ == "__main__":
    launch({ScriptedForging: main}, __doc__)
