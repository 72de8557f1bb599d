"""How fast we are, each figure beside a rival's that is timed in the same run.

On a GPU of 80 GB, this prints one table for random weights of Qwen2.5-1.5B's shape. It needs no download, and times
TRL and vLLM where they are installed:
    python -m benchmarks.speed --device cuda
On a CPU, with a real model and the environment of .ci/vllm-env:
    .venv-vllm/bin/python -m benchmarks.speed --model runs/alfworld-cpu/sft --data FOLDER

Each side runs in a fresh process, so that its peak memory is its own. Loading is not timed.
"""

import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import median
from string import ascii_lowercase
from typing import Any, Literal, NamedTuple

import tokenizers
import torch
import transformers
from tabulate import tabulate

import envs
import train_grpo
from skillforge import saved
from skillforge.config import AtLeastOne, PromptForm, check_values, launch, prompt_form, settle
from skillforge.episodes import Episode, Row, Task, UserError
from skillforge.learner import load_learner, load_policy
from skillforge.model import describe_device, pick_device, pick_dtype
from skillforge.packing import new_tokens
from skillforge.prompts import Tokens
from skillforge.rollout import ExpertPlayer, Job, ModelPlayer, play, play_on_all_ranks
from skillforge.runs import Meter
from skillforge.sampler import load_sampler
from skillforge.skills import Library, Skill
from skillforge.stats import draw_tasks, into_groups

GROUP = 8
QWEN_1_5B = {
    "vocab_size": 151_936,
    "hidden_size": 1536,
    "intermediate_size": 8960,
    "num_hidden_layers": 28,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "tie_word_embeddings": True,
}
TRANSCRIPTS = {"history": "all", "show_actions": False, "top_k": 4}
Part = Literal["table", "trl", "update", "bare", "sampler", "scale"]


class Batch(NamedTuple):
    """The work of one step: a group of replies to each prompt."""

    prompts: int
    prompt_tokens: int
    reply_tokens: int
    micro_batch_tokens: int  # ours
    trl_rows: int  # in a micro-batch of TRL's


CPU_BATCH = Batch(prompts=8, prompt_tokens=400, reply_tokens=16, micro_batch_tokens=1100, trl_rows=4)
GPU_BATCH = Batch(prompts=16, prompt_tokens=1000, reply_tokens=128, micro_batch_tokens=8192, trl_rows=8)


@dataclass
class Speed:
    model: str = ""
    """For the parts on ALFWorld, one that plays it, such as runs/alfworld-cpu/sft. Default: random weights."""
    data: Path | None = None
    """The ALFWorld games."""
    parts: tuple[Part, ...] = ()
    """What to time. Default: the table on a GPU, and all the others on a CPU."""
    device: Literal["cpu", "cuda"] = "cpu"
    """Where models run."""
    precision: Literal["auto", "fp32"] = "auto"
    """What both sides compute in."""
    skip_continuous: bool = False
    """Do not try TRL with continuous batching, which on a CPU has been its slower setting."""
    groups: AtLeastOne = 1
    """Groups of 8 episodes, for the update."""
    turns: AtLeastOne = 8
    """Their turn limit. The expert needs about this many."""

    def flags(self, **changes: Any) -> tuple[train_grpo.TrainGrpo, PromptForm]:
        """Gradient checkpointing is off, as it is for the rivals."""
        own: Any = {"model": self.model, "data": self.data, "device": self.device, "precision": self.precision}
        flags = train_grpo.TrainGrpo(env="alfworld", out=Path("unused"), recompute="off", **own | changes)
        settle(flags)
        return flags, prompt_form(flags, flags.model, flags.env)

    def dtype(self) -> torch.dtype:
        return pick_dtype(self.precision, torch.device(self.device))


def apart(work: Callable[..., Any], *args: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def runs_on(device: str) -> int:
    """A GPU's first run also loads its kernels, and the median leaves it out."""
    return 3 if device == "cuda" else 1


def timed(work: Callable[[], object], device: str = "cpu") -> tuple[float, float]:
    """Seconds, and the peak memory in GB."""
    meter = Meter(torch.device(device))
    for run in range(runs_on(device)):
        with meter.phase(str(run)):
            work()
    return median(meter.seconds.values()), meter.peak_gb()


# --- A step on random prompts: ours, and the rivals' ---


def prompt_texts(tokens: Tokens, batch: Batch) -> list[str]:
    """Of common words that are one token each. They share no prefix."""
    rng = random.Random(0)
    words = [tokens.decode([token]) for token in range(300, 3000)]
    words = [word for word in words if word[:1] == " " and word[1:].isalpha() and len(tokens.encode(word * 2)) == 2]
    return ["".join(rng.choices(words, k=batch.prompt_tokens)) for _ in range(batch.prompts)]


def prompt_ids(model: str, batch: Batch) -> list[list[int]]:
    """Each prompt once for each member of its group."""
    tokens = Tokens(model)
    return [tokens.encode(text) for text in prompt_texts(tokens, batch) for _ in range(GROUP)]


def decode_step(speed: Speed, batch: Batch, engine: Literal["transformers", "vllm", "generate"]) -> float:
    """Seconds for one more token in every row: whole replies, less replies of one token, which read the prompts."""
    prompts = prompt_ids(speed.model, batch)
    if engine == "generate":
        model = transformers.AutoModelForCausalLM.from_pretrained(saved.locate(speed.model), dtype=speed.dtype())
        model.to(speed.device)
        ids = torch.tensor(prompts, device=speed.device)
        generate = partial(model.generate, ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0)
    else:
        sampler = load_sampler(*speed.flags(sampler=engine))

    def reply(length: int) -> None:
        if engine == "generate":
            generate(min_new_tokens=length, max_new_tokens=length)
        else:
            sampler.forget()
            sampler.sample(prompts, range(len(prompts)), length, 1.0, stop=[])

    whole, first = (timed(partial(reply, length), speed.device)[0] for length in (batch.reply_tokens, 1))
    return (whole - first) / (batch.reply_tokens - 1)


def our_step(speed: Speed, batch: Batch, engine: str) -> tuple[float, float, float, list[Row]]:
    """The seconds of a step, the peak memory, the seconds of its update alone, and the rows that it trained on."""
    flags, form = speed.flags(sampler=engine, micro_batch_tokens=batch.micro_batch_tokens)
    learner, sampler = load_policy(flags, flags, form, checkpoint=None, reference=True)
    prompts = prompt_ids(speed.model, batch)
    positions = list(range(batch.prompt_tokens, batch.prompt_tokens + batch.reply_tokens))
    meter = Meter(learner.device)
    updates = []
    rows: list[Row] = []

    def step() -> None:
        samples = sampler.sample(prompts, range(len(prompts)), batch.reply_tokens, 1.0, stop=[])
        episodes = []
        for number, sample in enumerate(samples):
            row = Row(prompts[number] + sample.ids, positions, sample.logprobs, [0] * batch.reply_tokens)
            episodes.append(Episode(Task("", ""), rows=[row], success=number % 2 == 0))
        rows[:] = train_grpo.training_rows(into_groups(episodes, GROUP), flags)
        sampler.sleep()
        with meter.phase("update"):
            train_grpo.update(learner, rows, flags)
        updates.append(meter.seconds["update"])
        sampler.sync(learner.weights())

    return *timed(step, speed.device), median(updates), rows


def trl_step(speed: Speed, batch: Batch, engine: Literal["generate", "continuous", "vllm"]) -> tuple[float, float]:
    """Seconds and peak memory. As in ours, the weights are in fp32, and there is a reference model."""
    import datasets
    import trl

    continuous = {"num_blocks": 192, "max_batch_tokens": 2048} if engine == "continuous" else None
    config = trl.GRPOConfig(
        tempfile.gettempdir(),
        use_cpu=speed.device == "cpu",
        bf16=speed.dtype() == torch.bfloat16,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        per_device_train_batch_size=batch.trl_rows,
        gradient_accumulation_steps=batch.prompts * GROUP // batch.trl_rows,
        num_generations=GROUP,
        max_completion_length=batch.reply_tokens,
        generation_kwargs={"min_tokens" if engine == "vllm" else "min_new_tokens": batch.reply_tokens},
        use_transformers_continuous_batching=engine == "continuous",
        transformers_continuous_batching_config=continuous,
        use_vllm=engine == "vllm",
        vllm_mode="colocate",
        vllm_enable_sleep_mode=True,
        beta=train_grpo.Grpo.kl,
        max_steps=runs_on(speed.device),
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )
    seconds = []

    class Stopwatch(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            self.began = time.perf_counter()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if speed.device == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - self.began)

    def alternating(completions: list[str], **_: Any) -> list[float]:
        return [number % 2 for number in range(len(completions))]

    data = datasets.Dataset.from_dict({"prompt": prompt_texts(Tokens(speed.model), batch)})
    trainer = trl.GRPOTrainer(saved.locate(speed.model), alternating, config, data, callbacks=[Stopwatch()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return median(seconds), Meter(torch.device(speed.device)).peak_gb()


def passes(speed: Speed, rows: list[Row], micro_batch_tokens: int) -> tuple[int, float, float]:
    """Forward and backward: ours on the rows, and plain transformers on as many distinct tokens, in rows as long."""
    flags, form = speed.flags(micro_batch_tokens=micro_batch_tokens)
    learner = load_learner(flags, flags, form, checkpoint=None, reference=False)
    bare: Any = transformers.AutoModelForCausalLM.from_pretrained(saved.locate(speed.model), dtype=torch.float32)
    bare.to(speed.device)
    distinct = sum(new_tokens(sorted(row.ids for row in rows), pack=True))
    count = max(1, round(distinct * len(rows) / sum(len(row.ids) for row in rows)))
    ids = torch.randint(bare.config.vocab_size, (count, distinct // count), device=speed.device)

    def ours() -> None:
        for batch in learner.micro_batches(rows):
            learner.backward(learner.logprobs(batch).sum())

    def plain() -> None:
        for batch in ids.split(max(1, micro_batch_tokens // ids.shape[1])):
            with torch.autocast(speed.device, torch.bfloat16, enabled=learner.dtype == torch.bfloat16):
                hidden = bare.model(batch, use_cache=False).last_hidden_state  # not even the logits
            hidden.sum().backward()

    our_seconds, plain_seconds = (min(timed(work, speed.device)[0] for _ in range(2)) for work in (ours, plain))
    return distinct, our_seconds, plain_seconds


# --- The table, for a GPU ---


def write_random_model(folder: str, shape: dict[str, Any], device: str) -> None:
    """Its tokenizer knows only words of two letters. The model's other output rows cost the same time all the same."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    words = [" " + "".join(letters) for letters in product(ascii_lowercase, repeat=2)]
    bpe.train_from_iterator(words, min_frequency=1, show_progress=False, special_tokens=["<end>"])
    inner = tokenizers.Tokenizer.from_str(bpe.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<end>", pad_token="<end>")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}<end>{% endfor %}"
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    with torch.device(device):
        model = transformers.Qwen2ForCausalLM(transformers.Qwen2Config(eos_token_id=0, pad_token_id=0, **shape))
    model.bfloat16().save_pretrained(folder)


def attempt(packages: list[str], work: Callable[..., Any], *args: Any) -> Any:
    """What `work` gives, or as text why it gave nothing. One rival's fault should not cost the whole table."""
    missing = [name for name in packages if not find_spec(name)]
    if missing:
        return f"not installed: {', '.join(missing)}"
    try:
        return apart(work, *args)
    except Exception as error:
        return f"failed: {repr(error)[:150]}"


def compared(what: str, ours: Any, rival: str, theirs: Any) -> list[str]:
    """A row of the table. Each side is its seconds, its seconds and GB, or the reason why it has none."""
    cells = []
    times = []
    for side in ours, theirs:
        if isinstance(side, str):
            cells.append(side)
            continue
        seconds, *memory = side if isinstance(side, tuple) else (side,)
        duration = f"{seconds:.2f} s" if seconds >= 0.2 else f"{seconds * 1000:.1f} ms"
        cells.append(f"{duration}, {memory[0]:.0f} GB" if memory else duration)
        times.append(seconds)
    ratio = f"{times[0] / times[1]:.2f}" if len(times) == 2 else ""
    return [what, cells[0], rival, cells[1], ratio]


def table(speed: Speed) -> None:
    batch = GPU_BATCH
    decode = apart(decode_step, speed, batch, "transformers")
    generate = attempt([], decode_step, speed, batch, "generate")
    vllm = attempt(["vllm"], decode_step, speed, batch, "vllm")
    seconds, memory, update, rows = apart(our_step, speed, batch, "transformers")
    distinct, ours, bare = apart(passes, speed, rows, batch.micro_batch_tokens)
    trl = attempt(["trl"], trl_step, speed, batch, "generate")
    with_vllm = attempt(["vllm"], our_step, speed, batch, "vllm")
    trl_with_vllm = attempt(["trl", "vllm"], trl_step, speed, batch, "vllm")
    lines = [
        compared("A decode step", decode, "generate", generate),
        compared("A decode step", decode, "vLLM", vllm),
        compared(f"Forward and backward, {distinct:,} distinct tokens", ours, "the bare model", bare),
        compared("The update, which adds the reference and Adam", update, "the bare model", bare),
        compared("A whole step", (seconds, memory), "TRL", trl),
        compared("A whole step with vLLM", with_vllm, "TRL with vLLM", trl_with_vllm),
    ]
    print(f"\n{describe_device(pick_device(speed.device), speed.dtype())}")
    print(f"torch {torch.__version__}, transformers {transformers.__version__}")
    print(f"{batch.prompts} prompts of {batch.prompt_tokens} tokens, {GROUP} replies of {batch.reply_tokens} to each\n")
    headings = ["What", "Ours", "Rival", "Theirs", "Our time / theirs"]
    print(tabulate(lines, headings, tablefmt="github", disable_numparse=True))


# --- The other parts, for a CPU and a real model ---


def against_trl(speed: Speed) -> None:
    seconds, memory, *_ = apart(our_step, speed, CPU_BATCH, "transformers")
    print(f"GRPO step: ours {seconds:.2f} s, {memory:.1f} GB")
    for engine in ["generate"] if speed.skip_continuous else ["generate", "continuous"]:
        theirs = attempt(["trl"], trl_step, speed, CPU_BATCH, engine)
        if not isinstance(theirs, str):
            theirs = f"{theirs[0]:.2f} s, {theirs[1]:.1f} GB: ours is {theirs[0] / seconds:.1f} times as fast"
        print(f"  TRL with {'continuous batching' if engine == 'continuous' else engine}: {theirs}")


def alfworld_jobs(speed: Speed, tasks: int, group: int, top_k: int) -> tuple[Any, list[Job]]:
    benchmark = envs.load("alfworld", speed.data, warm_up="advice")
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
        columns: list[Any] = [row.sampled, row.logprobs, row.turns, row.advantages, row.weights]
        rows.append(Row(ids, *(column[own] for column in columns)))
    return rows


def real_rows(speed: Speed, prompt: dict[str, Any]) -> list[Row]:
    """Groups that an expert played, searching at random, with every row given an advantage so that none is skipped."""
    flags, form = speed.flags(max_turns=speed.turns, think=False, **prompt)
    benchmark, jobs = alfworld_jobs(speed, speed.groups, GROUP, form.top_k)
    episodes = play(benchmark, jobs, ExpertPlayer(benchmark, Tokens(speed.model)), form)
    for number, episode in enumerate(episodes):
        episode.success = number % 2 == 0
    rows = train_grpo.training_rows(into_groups(episodes, GROUP), flags)
    return [replace(row, logprobs=[0.0] * len(row.sampled)) for row in rows]  # an expert records none


def update_time(speed: Speed, rows: list[Row], pack: bool) -> float:
    flags, form = speed.flags(pack=pack, micro_batch_tokens=2048)
    learner = load_learner(flags, flags, form, checkpoint=None, reference=True)
    return timed(lambda: train_grpo.update(learner, rows, flags), speed.device)[0]


def update_speed(speed: Speed) -> None:
    paper = {"history": 5, "show_actions": True, "top_k": 6}
    for name, prompt in ("the paper's prompts", paper), ("transcripts", TRANSCRIPTS):
        rows = apart(real_rows, speed, prompt)
        turns = [part for row in rows for part in row_per_turn(row)]
        packed = apart(update_time, speed, rows, True)
        plain = apart(update_time, speed, turns, False)
        print(f"Update with {name}: {len(turns)} turns, {sum(len(row.ids) for row in turns)} tokens as a row a turn")
        print(f"  ours {packed:.2f} s, a row a turn {plain:.2f} s: {plain / packed:.1f} times as fast")


def against_bare(speed: Speed) -> None:
    distinct, ours, bare = apart(passes, speed, apart(real_rows, speed, TRANSCRIPTS), 4096)
    print(f"Forward and backward on {distinct} distinct tokens: ours {ours:.2f} s, the bare model {bare:.2f} s")
    print(f"  {ours / bare:.2f} times as long")


def play_time(speed: Speed, sampler: str, tasks: int, group: int, turns: int, batch: int) -> tuple[float, float, int]:
    flags, form = speed.flags(sampler=sampler, max_turns=turns, batch_size=batch)
    benchmark, jobs = alfworld_jobs(speed, tasks, group, form.top_k)
    player = ModelPlayer(load_sampler(flags, form), Tokens(speed.model), 1.0)
    episodes: list[Episode] = []

    def play_all() -> None:
        episodes[:] = play_on_all_ranks(benchmark, jobs, player, form)

    seconds, memory = timed(play_all, speed.device)
    return seconds, memory, sum(len(episode.turns) for episode in episodes)


def against_vllm(speed: Speed) -> None:
    ours, vllm = (apart(play_time, speed, name, 4, GROUP, 15, 32) for name in ("transformers", "vllm"))
    print(f"Playing 4 groups of ALFWorld: ours {ours[0]:.1f} s for {ours[2]} turns, vLLM {vllm[0]:.1f} s for {vllm[2]}")
    print(f"  {ours[0] / ours[2] / (vllm[0] / vllm[2]):.2f} times as long a turn")


def scale(speed: Speed) -> None:
    few, many = (apart(play_time, speed, "transformers", tasks, 1, 4, 8) for tasks in (16, 160))
    print(f"Playing 16 episodes: {few[0]:.1f} s, {few[1]:.2f} GB. 160 episodes: {many[0]:.1f} s, {many[1]:.2f} GB")
    print(f"  {many[0] / few[0]:.1f} times as long")

    benchmark = envs.load("alfworld", speed.data)
    rng = random.Random(0)
    words = " ".join(skill.text for skill in Library.load(benchmark.seed_skills or "").skills).split()
    library = Library([Skill(f"s{number}", "Title", " ".join(rng.choices(words, k=40))) for number in range(1000)])
    tasks = benchmark.tasks(benchmark.train_split)[:200]
    first = timed(lambda: library.retrieve(tasks[0]))[0]
    each = timed(lambda: library.retrieve_for_training(tasks, 6))[0] / len(tasks)
    print(f"Retrieval from 1,000 skills: {each * 1e3:.1f} ms, after {first * 1e3:.0f} ms to index them")


PARTS = {"trl": against_trl, "update": update_speed, "bare": against_bare, "sampler": against_vllm, "scale": scale}


def main(speed: Speed) -> None:
    check_values(speed)
    pick_device(speed.device)  # refuses one that is not there
    parts = speed.parts or (["table"] if speed.device == "cuda" else list(PARTS))
    if not speed.model and set(parts) != {"table"}:
        raise UserError("only the table runs on random weights: give --model, or --device cuda")
    with tempfile.TemporaryDirectory() as folder:
        if not speed.model:
            apart(write_random_model, folder, QWEN_1_5B, speed.device)
        for part in parts:
            PARTS.get(part, table)(replace(speed, model=speed.model or folder))


if __name__ == "__main__":
    launch({Speed: main}, __doc__)
