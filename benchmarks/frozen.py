"""A frozen model on a CPU, in int8 against fp32: time, peak memory, and how far its probabilities move.

python -m benchmarks.frozen --model HuggingFaceTB/SmolLM2-1.7B-Instruct
"""

from typing import Literal

import numpy as np
import torch
import tyro

from benchmarks.speed import apart, timed
from skillforge.config import ModelFlags
from skillforge.packing import Pack, Tree
from skillforge.prompts import Tokens
from skillforge.sampler import load_frozen_sampler
from skillforge.skills import Library, as_prompt
from skillforge.tasks.alfworld.benchmark import ALFWorld

PROMPT_TOKENS = 550
REPLY_TOKENS = 36
REPLIES = 3  # to one request, as a teacher gives


def answer(model: str, precision: Literal["fp32", "int8"]) -> tuple[float, float, np.ndarray]:
    """Seconds, GB, and the log-probabilities after each of the prompt's first 200 tokens. Loading is not timed."""
    sampler = load_frozen_sampler(model, ModelFlags(device="cpu", precision=precision))
    skills = Library.load(ALFWorld.seed_skills).skills
    prompt = Tokens(model).opening(as_prompt(skills, ""))[:PROMPT_TOKENS]
    seconds, memory = timed(lambda: sampler.sample([prompt] * REPLIES, range(REPLIES), REPLY_TOKENS, 1.0, stop=[]))
    pack = Pack(Tree())
    pack.add([], prompt[:200])
    with torch.no_grad():
        logits = sampler.model.lm_head(pack.run(sampler.model))  # type: ignore[attr-defined]
    return seconds, memory, logits.log_softmax(dim=-1).numpy()


def main(model: str) -> None:
    exact_seconds, exact_memory, exact = apart(answer, model, "fp32")
    seconds, memory, rounded = apart(answer, model, "int8")
    print(f"fp32 {exact_seconds:.1f} s, {exact_memory:.1f} GB. int8 {seconds:.1f} s, {memory:.1f} GB")
    print(f"  {exact_seconds / seconds:.1f} times as fast")
    divergence = (np.exp(exact) * (exact - rounded)).sum(axis=-1).mean()
    agreement = (exact.argmax(axis=-1) == rounded.argmax(axis=-1)).mean()
    print(f"  KL {divergence:.3f} a token, and the same likeliest token at {agreement:.0%} of {len(exact)} places")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
