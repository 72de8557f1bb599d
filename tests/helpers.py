import functools
import random
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import load_file

import evaluate
import train_grpo
from skillforge import files, stats, trials
from skillforge.config import prompt_form
from skillforge.episodes import Episode, Reply, Row, Task, Turn
from skillforge.learner import Learner
from skillforge.prompts import Tokens
from skillforge.skills import Library, describe
from skillforge.tasks.smithy import Smithy

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
SMALL = {
    "history": "all",
    "think": False,
    "show_actions": False,
    "top_k": 2,
    "max_reply_tokens": 6,
    "precision": "fp32",
}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Like Qwen3's, this template puts an empty thought in front of a reply when thinking is off.
THINKING = CHATML + "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
OTHER_WORDS = """That reply held no action. Nothing happens. Result: failure
Reply with either a query inside <search> </search> or the answer inside <answer> </answer> <question>
You are in the middle of a room. Looking quickly around you, you see a cabinet, countertop, shelf, desk and fridge
Instruction: [SEP] Find me lamps, and price lower than dollars Back to Search Page Total results Lamp Next Prev"""


@functools.cache
def trained_tokenizer():
    """Byte-level, as JSON. It knows the words of the usual prompts, or they would be three times as long."""
    # Not at the top: they load numba where it is installed, and vLLM's CPU build cannot start after that.
    from skillforge.sesa import almanac, posing
    from skillforge.skillos import curation
    from skillforge.tasks.search.benchmark import Search

    smithy, texts = Smithy(), ["user assistant Skills: Task: Reply with one action.", Smithy.instructions]
    for seed in range(200):
        task, skills = smithy.practice(random.Random(seed))
        env, expert = smithy.start(task), smithy.expert(task, skills, random.Random(seed))
        step = env.reset()
        while not step.done:
            texts += [task.goal, *map(describe, skills), step.observation, action := expert(step)]
            step = env.step(action)
    texts += [curation.INSTRUCTIONS, Search.instructions, posing.Posing.instructions, *OTHER_WORDS.splitlines()]
    texts += map(describe, Library.load(Search.seed_skills).skills)
    texts += map(str, almanac.draw_facts("main"))
    bpe = tokenizers.ByteLevelBPETokenizer()
    bpe.train_from_iterator(texts, 1400, 1, show_progress=False, special_tokens=["<|im_start|>", "<|im_end|>"])
    return bpe.to_str()


def make_model(folder, kind="llama", template=CHATML, dtype=torch.float32, **settings):
    """A real architecture, with a few spare output rows."""
    inner = tokenizers.Tokenizer.from_str(trained_tokenizer())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="<|im_end|>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "max_position_embeddings": 8192}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32, "tie_word_embeddings": True}
    special = {"vocab_size": len(tokenizer) + 5, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **shape | heads | special | settings)
    transformers.AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(folder)
    return str(folder)


def grpo_flags(model, out="unused", **changes):
    small = {"steps": 2, "tasks_per_step": 4, "group_size": 8, "lr": 1e-4, "valid_every": 0, "teacher_tokens": 8}
    return train_grpo.TrainGrpo(model=str(model), out=Path(out), **SMALL | small | changes)


def form_of(flags):
    return prompt_form(flags, flags.model, flags.env, flags.skills)


def jobs_of(tasks, library, step, flags):
    return train_grpo.draw_jobs(tasks, library, step, flags, 6 if flags.top_k == "auto" else flags.top_k)


def credit(library, episodes, flags):
    trials.credit(library, stats.into_groups(episodes, flags.group_size), flags)


def make_learner(model, **changes):
    flags = grpo_flags(model, **changes)
    return Learner(flags, flags, Tokens(str(model)), flags.lr, flags.temperature, reference=True)


def random_rows(seed, count=6):
    """Rows that branch off one another at random places, with a repeat and a strict prefix among them."""
    rng, sequences = random.Random(seed), [[7]]
    for _ in range(count):
        stem = rng.choice(sequences)
        tail = [rng.randrange(2, 200) for _ in range(rng.choice([3, 9, 150]))]
        sequences.append(stem[: rng.randint(1, len(stem))] + tail)
    rows = []
    for ids in [*sequences[1:], sequences[1], sequences[2][:-1]][: count + 2]:
        sampled = sorted(rng.sample(range(1, len(ids)), min(len(ids) - 1, 5)))
        advantages = [rng.uniform(-1, 1) for _ in sampled]
        rows.append(Row(ids, sampled, [-6.3] * len(sampled), [], advantages, [0.03] * len(sampled)))
    return rows


def episode(success, skill_ids=(), turns=1, task_type="iron", tokens_a_turn=2):
    played = [Turn(f"seen {n}", f"act {n}", f"act {n}", f"result {n}") for n in range(turns)]
    size = turns * tokens_a_turn
    row = Row(list(range(size + 1)), list(range(1, size + 1)), [0.0] * size, [n // tokens_a_turn for n in range(size)])
    return Episode(Task("t", "the goal", task_type), list(skill_ids), played, [row], success, float(success))


class Scripted:
    """A player that answers with `script(live)`, and keeps the prompts that it saw."""

    def __init__(self, script, tokens=None):
        self.script, self.tokens, self.prompts, self.ids = script, tokens, [], []

    def reply(self, batch, max_tokens):
        self.prompts += [live.dialogue.messages for live in batch]
        self.ids += [live.dialogue.ids for live in batch]
        answers = [self.script(live) for live in batch]
        return [x if isinstance(x, Reply) else Reply(x, self.encode(x)) for x in answers]

    def encode(self, text):
        return [*self.tokens.encode(text), self.tokens.end] if self.tokens else []


def as_args(**flags):
    args = []
    for name, value in flags.items():
        name = name.replace("_", "-")
        args += [f"--{name}"] if value is True else [f"--no-{name}"] if value is False else [f"--{name}", str(value)]
    return args


def command(script, *args, ranks=1, python=sys.executable):
    """Several ranks run on the CPU: a machine with one GPU has none for the second."""
    launcher = [python]
    if ranks > 1:
        with socket.create_server(("127.0.0.1", 0)) as unused:  # torchrun can find a port too, but takes a second
            port = unused.getsockname()[1]
        launcher = ["env", "CUDA_VISIBLE_DEVICES=", python, "-m", "torch.distributed.run"]
        launcher += [f"--master-port={port}", f"--nproc-per-node={ranks}"]
    return [*launcher, str(ROOT / script), *map(str, args)]


def run(script, *args, ranks=1, check=True, python=sys.executable, **options):
    line = command(script, *args, ranks=ranks, python=python)
    result = subprocess.run(line, capture_output=True, text=True, timeout=900, **options)
    assert not check or result.returncode == 0, result.stdout[-2000:] + result.stderr[-5000:]
    return result


def rows_of(path):
    return list(files.read_jsonl(Path(path)))


def weights_of(folder):
    return load_file(next(Path(folder).glob("*model.safetensors")))


def logprobs_of(model, ids, positions, temperature=1.0):
    """By plain transformers, with none of our code."""
    with torch.no_grad():
        logprobs = (model(torch.tensor([ids])).logits[0].float() / temperature).log_softmax(-1)
    return torch.tensor([logprobs[at - 1, ids[at]] for at in positions])


def evaluated(out, **flags):
    """Runs evaluate.py, and returns its results and episodes."""
    evaluate.main(evaluate.Evaluate(out=out, **{"think": False, "resume": True} | flags))
    return files.read_json(out / "results.json"), rows_of(out / "episodes.jsonl")


def environment(folder, step, more="", tasks=8):
    """A user's own file, of one-line tasks. `step` is the body of its step(action), which may use `self.number`."""
    path = folder / "own_environment.py"
    path.write_text(f"""
import json, pathlib, threading, time
from skillforge import Benchmark, Step, Task
HERE = pathlib.Path(__file__).parent

class Env:
    def __init__(self, number):
        self.number = number
        self.thread = threading.get_ident()
    def reset(self):
        return Step("Your move.")
    def step(self, action):
{textwrap.indent(textwrap.dedent(step).strip(), " " * 8)}

class Own(Benchmark):
    max_turns = 3
    def tasks(self, split):
        return [Task(f"{{split}} {{n}}", f"Do {{split}} job {{n}}.") for n in range({tasks})]
    def start(self, task):
        return Env(int(task.id.split()[1]))
{textwrap.indent(textwrap.dedent(more).strip(), " " * 4)}
""")
    return str(path)
