"""The speed targets, each as a ratio of two things timed in one run. Needs the environment of .ci/vllm-env.

    .venv-vllm/bin/python -m benchmarks.speed --model runs/alfworld-cpu/sft --data FOLDER

Each side runs in a fresh process, so that its peak memory is its own. Loading is not timed.
"""

import multiprocessing
import random
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
import tyro

import envs
import train_grpo
from skillforge import saved
from skillforge.episodes import Episode, Row, Task
from skillforge.learner import Learner, load_policy
from skillforge.model import pick_dtype
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, ModelPlayer, play, play_on_all_ranks
from skillforge.runs import Meter
from skillforge.sampler import load_sampler
from skillforge.skills import Library, Skill
from skillforge.stats import draw_tasks

PROMPTS = 8
GROUP = 8
PROMPT_TOKENS = 400
REPLY_TOKENS = 16
# Rows a micro-batch, and continuous batching. The fastest counts.
TRL_SETTINGS = {"cpu": ((4, False), (4, True)), "cuda": ((64, False), (16, False))}
TRANSCRIPTS = {"history": "all", "show_actions": False, "top_k": 4}
Part = Literal["trl", "update", "bare", "sampler", "scale"]


@dataclass
class Speed:
    model: str
    """For `sampler` and `scale`, one that plays ALFWorld, such as the `sft` folder of ./run.sh alfworld-cpu."""
    data: Path | None = None
    """The ALFWorld games."""
    parts: tuple[Part, ...] = ("trl", "update", "bare", "sampler", "scale")
    device: Literal["cpu", "cuda"] = "cpu"
    precision: Literal["auto", "fp32"] = "auto"
    skip_continuous: bool = False
    """Do not try TRL with continuous batching, which on a CPU has been its slower setting."""
    groups: int = 1
    """Of 8 episodes, for the update."""
    turns: int = 8
    """Their turn limit. The expert needs about this many."""

    def flags(self, **changes: Any) -> train_grpo.TrainGrpo:
        settings: Any = saved.form_of(self.model, "alfworld") | {"device": self.device, "micro_batch_tokens": 1100}
        settings |= {"precision": self.precision} | changes
        if self.device == "cuda":  # as TRL is set there
            settings |= {"micro_batch_tokens": 16384, "recompute": "off"}
        return train_grpo.TrainGrpo(model=self.model, env="alfworld", data=self.data, out=Path("unused"), **settings)


def apart(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def timed(work: Callable[[], object], device: str = "cpu") -> tuple[float, float]:
    """Seconds, and the peak memory in GB. A GPU first does the work once untimed, which loads its kernels."""
    meter = Meter(torch.device(device))
    for _ in range(2 if device == "cuda" else 1):
        with meter.phase("work"):
            work()
    return meter.seconds["work"], meter.peak_gb()


def prompts(tokens: Tokens) -> list[str]:
    """Of common words that are one token each. They share no prefix."""
    rng = random.Random(0)
    words = [tokens.decode([token]) for token in range(300, 3000)]
    words = [word for word in words if word[0] == " " and word[1:].isalpha() and len(tokens.encode(word * 2)) == 2]
    return ["".join(rng.choices(words, k=PROMPT_TOKENS)) for _ in range(PROMPTS)]


def our_step(speed: Speed) -> tuple[float, float]:
    flags = speed.flags()
    tokens = Tokens(speed.model)
    learner, sampler = load_policy(replace(flags, sampler="transformers"), tokens)
    batch = [tokens.encode(text) for text in prompts(tokens) for _ in range(GROUP)]
    positions = list(range(PROMPT_TOKENS, PROMPT_TOKENS + REPLY_TOKENS))

    def step() -> None:
        samples = sampler.sample(batch, range(len(batch)), REPLY_TOKENS, 1.0, stop=[])
        episodes = []
        for number, sample in enumerate(samples):
            row = Row(batch[number] + sample.ids, positions, sample.logprobs, [0] * REPLY_TOKENS)
            episodes.append(Episode(Task("", ""), rows=[row], success=number % 2 == 0))
        sampler.sleep()
        groups = train_grpo.into_groups(episodes, GROUP)
        train_grpo.update(learner, train_grpo.training_rows(groups, flags), flags)
        sampler.sync(learner.weights())

    return timed(step, speed.device)


def trl_step(speed: Speed, rows: int, continuous: bool) -> tuple[float, float]:
    import datasets
    import trl

    config = trl.GRPOConfig(
        tempfile.gettempdir(),
        use_cpu=speed.device == "cpu",
        bf16=pick_dtype(speed.precision, torch.device(speed.device)) == torch.bfloat16,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=PROMPTS * GROUP // rows,
        num_generations=GROUP,
        max_completion_length=REPLY_TOKENS,
        generation_kwargs={"min_new_tokens": REPLY_TOKENS},
        use_transformers_continuous_batching=continuous,
        transformers_continuous_batching_config={"num_blocks": 192, "max_batch_tokens": 2048} if continuous else None,
        beta=speed.flags().kl,
        max_steps=1,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )

    def alternating(completions: list[str], **_: Any) -> list[float]:
        return [number % 2 for number in range(len(completions))]

    data = datasets.Dataset.from_dict({"prompt": prompts(Tokens(speed.model))})
    return timed(trl.GRPOTrainer(saved.locate(speed.model), alternating, config, data).train, speed.device)


def against_trl(speed: Speed) -> None:
    seconds, memory = apart(our_step, speed)
    theirs = []
    print(f"GRPO step: ours {seconds:.2f} s, {memory:.1f} GB")
    for rows, continuous in TRL_SETTINGS[speed.device]:
        if continuous and speed.skip_continuous:
            continue
        name = f"  TRL, {rows} rows a micro-batch{', continuous batching' * continuous}"
        try:
            theirs.append(apart(trl_step, speed, rows, continuous))
            print(f"{name}: {theirs[-1][0]:.2f} s, {theirs[-1][1]:.1f} GB")
        except Exception as error:
            print(f"{name}: does not run here ({error!r})")
    print(f"  {min(theirs)[0] / seconds:.1f} times as fast (target: 7 or more, in no more memory)")


def alfworld_jobs(speed: Speed, tasks: int, group: int, top_k: int) -> tuple[Any, list[Job]]:
    benchmark = envs.from_flags(speed.flags(env_options=("warm_up=advice",)))
    library = Library.load(benchmark.seed_skills or "")
    drawn = draw_tasks(benchmark.tasks(benchmark.train_split), 0, tasks, seed=0)
    jobs: list[Job] = []
    for task in drawn:
        for _ in range(group):
            jobs.append(Job(task, library.retrieve(task, top_k), seed=len(jobs)))
    return benchmark, jobs


def row_per_turn(row: Row) -> list[Row]:
    rows = []
    for turn in sorted(set(row.turns)):
        first = row.turns.index(turn)
        own = slice(first, first + row.turns.count(turn))
        ids = row.ids[: row.sampled[own][-1] + 1]
        rows.append(
            Row(ids, row.sampled[own], row.logprobs[own], row.turns[own], row.advantages[own], row.weights[own])
        )
    return rows


def real_rows(speed: Speed, form: dict[str, Any]) -> list[Row]:
    """Groups that an expert played, searching at random, with every row given an advantage so that none is skipped."""
    flags = speed.flags(max_turns=speed.turns, think=False, **form)
    benchmark, jobs = alfworld_jobs(speed, speed.groups, GROUP, flags.top_k)
    episodes = play(benchmark, jobs, ExpertPlayer(benchmark, Tokens(speed.model)), flags)
    for number, episode in enumerate(episodes):
        episode.success = number % 2 == 0
    return train_grpo.training_rows(train_grpo.into_groups(episodes, GROUP), flags)


def update_time(speed: Speed, rows: list[Row], pack: bool) -> float:
    flags = speed.flags(pack=pack, micro_batch_tokens=2048)
    learner = Learner(flags, Tokens(speed.model), 1e-6, reference=True)
    return timed(lambda: train_grpo.update(learner, rows, flags), speed.device)[0]


def passes(speed: Speed, rows: list[Row]) -> tuple[int, float, float]:
    """Forward and backward: ours on the rows, and plain transformers on as many tokens in rows of the same length."""
    learner = Learner(speed.flags(micro_batch_tokens=4096), Tokens(speed.model), 1e-6)
    bare: Any = transformers.AutoModelForCausalLM.from_pretrained(saved.locate(speed.model), dtype=torch.float32)
    distinct = len({hash(tuple(row.ids[: place + 1])) for row in rows for place in range(len(row.ids))})
    count = max(1, round(distinct * len(rows) / sum(len(row.ids) for row in rows)))
    ids = torch.randint(100, 3000, (count, distinct // count), device=speed.device)
    bare.to(speed.device)

    def ours() -> None:
        for batch in learner.micro_batches(rows):
            learner.backward(learner.logprobs(batch).sum())

    def plain() -> None:
        with torch.autocast(speed.device, torch.bfloat16, enabled=learner.dtype == torch.bfloat16):
            bare.model(ids, use_cache=False).last_hidden_state.sum().backward()  # not even the logits

    our_seconds, plain_seconds = (min(timed(work, speed.device)[0] for _ in range(2)) for work in (ours, plain))
    return distinct, our_seconds, plain_seconds


def update_speed(speed: Speed) -> None:
    paper = {"history": 5, "show_actions": True, "top_k": 6}
    for name, form, target in ("the paper's prompts", paper, 1.5), ("transcripts", TRANSCRIPTS, 5):
        rows = apart(real_rows, speed, form)
        turns = [part for row in rows for part in row_per_turn(row)]
        packed = apart(update_time, speed, rows, True)
        plain = apart(update_time, speed, turns, False)
        print(f"Update with {name}: {len(turns)} turns, {sum(len(row.ids) for row in turns)} tokens as a row a turn")
        print(
            f"  ours {packed:.2f} s, a row a turn {plain:.2f} s: {plain / packed:.1f} times as fast (target: {target})"
        )


def against_bare(speed: Speed) -> None:
    distinct, ours, bare = apart(passes, speed, apart(real_rows, speed, TRANSCRIPTS))
    print(f"Forward and backward on {distinct} distinct tokens: ours {ours:.2f} s, the bare model {bare:.2f} s")
    print(f"  {ours / bare:.2f} times as long (target: 1.15 or less)")


def play_time(speed: Speed, sampler: str, tasks: int, group: int, turns: int, batch: int) -> tuple[float, float, int]:
    flags = speed.flags(sampler=sampler, max_turns=turns, batch_size=batch)
    benchmark, jobs = alfworld_jobs(speed, tasks, group, flags.top_k)
    player = ModelPlayer(load_sampler(flags), Tokens(speed.model), 1.0)
    episodes: list[Episode] = []

    def play_all() -> None:
        episodes[:] = play_on_all_ranks(benchmark, jobs, player, flags)

    seconds, memory = timed(play_all, speed.device)
    return seconds, memory, sum(len(episode.turns) for episode in episodes)


def against_vllm(speed: Speed) -> None:
    ours, vllm = (apart(play_time, speed, name, 4, GROUP, 15, 32) for name in ("transformers", "vllm"))
    print(f"Playing 4 groups of ALFWorld: ours {ours[0]:.1f} s for {ours[2]} turns, vLLM {vllm[0]:.1f} s for {vllm[2]}")
    print(f"  {ours[0] / ours[2] / (vllm[0] / vllm[2]):.2f} times as long a turn (target: 1.5 or less)")


def scale(speed: Speed) -> None:
    few, many = (apart(play_time, speed, "transformers", tasks, 1, 4, 8) for tasks in (16, 160))
    print(f"Playing 16 episodes: {few[0]:.1f} s, {few[1]:.2f} GB. 160 episodes: {many[0]:.1f} s, {many[1]:.2f} GB")
    print(f"  {many[0] / few[0]:.1f} times as long (target: 11 or less, at the same memory)")

    benchmark = envs.load("alfworld", speed.data)
    rng = random.Random(0)
    words = " ".join(skill.text for skill in Library.load(benchmark.seed_skills or "").skills).split()
    library = Library([Skill(f"s{number}", "Title", " ".join(rng.choices(words, k=40))) for number in range(1000)])
    tasks = benchmark.tasks(benchmark.train_split)[:200]
    first = timed(lambda: library.retrieve(tasks[0]))[0]
    each = timed(lambda: library.retrieve_for_training(tasks, 6))[0] / len(tasks)
    print(
        f"Retrieval from 1,000 skills: {each * 1e3:.1f} ms (target: under 5), after {first * 1e3:.0f} ms to index them"
    )


if __name__ == "__main__":
    settings = tyro.cli(Speed, description=__doc__)
    parts = {"trl": against_trl, "update": update_speed, "bare": against_bare, "sampler": against_vllm, "scale": scale}
    for part in settings.parts:
        parts[part](settings)
