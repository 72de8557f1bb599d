"""Sentence embeddings, for models that are used with mean pooling, such as e5 and all-MiniLM."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from skillforge.errors import UserError


@functools.cache
def load(name: str) -> tuple[Any, Any]:
    import transformers

    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoTokenizer.from_pretrained(name), transformers.AutoModel.from_pretrained(name).eval()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"cannot load the embedding model {name} ({cause}): check its name, and the network") from None


@functools.lru_cache(maxsize=2**16)
def embed(name: str, text: str, kind: str = "query") -> np.ndarray:
    """Of length 1. Computed alone and on the CPU, so that it is the same in every batch and on every rank."""
    import torch

    tokenizer, model = load(name)
    text = f"{kind}: {text}" if "e5-" in name.lower() else text  # e5 was trained with these prefixes
    with torch.no_grad():
        states = model(**tokenizer(text, truncation=True, max_length=512, return_tensors="pt")).last_hidden_state
    return torch.nn.functional.normalize(states[0].float().mean(dim=0), dim=0).numpy()


def similarities(name: str, query: str, texts: Sequence[str], kind: str = "passage") -> list[float]:
    """Cosines. With kind="query" the two sides are treated alike."""
    asked = embed(name, query)
    return [float(asked @ embed(name, text, kind)) for text in texts]
