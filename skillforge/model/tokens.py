"""A model's chat template as pieces of ids, so that a transcript can grow without being tokenised again."""

import functools
import hashlib
import json
from typing import Any

from skillforge.model.templates import load_tokenizer, template_pieces


@functools.lru_cache(maxsize=128)  # the episodes of a group see the same texts
def _encode(tokenizer: Any, text: str) -> list[int]:
    return tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True, verbose=False)


class Tokens:
    def __init__(self, source: str, think: bool = False) -> None:
        self.tokenizer: Any = load_tokenizer(source)
        self.before, self.between, self.after = template_pieces(self.tokenizer, think)
        self.end = self.tokenizer.eos_token_id  # the token that closes a reply
        if self.between and self.between[0] in self.tokenizer.added_tokens_decoder:
            self.end = self.between.pop(0)
        self.stop = {self.end, self.tokenizer.eos_token_id} - {None}
        self.known = len(self.tokenizer)

    def encode(self, text: str) -> list[int]:
        """Text stays text: an observation that spells out a control token does not become one."""
        return list(_encode(self.tokenizer, text))

    def decode(self, ids: list[int]) -> str:
        """Models have more output rows than their tokenizers have tokens, and now and then they sample one."""
        return self.tokenizer.decode([token for token in ids if token < self.known and token not in self.stop])

    def opening(self, text: str) -> list[int]:
        return self.before + self.encode(text) + self.after

    def continued(self, ids: list[int], text: str) -> list[int]:
        """`ids`, which end in a reply, then the next user message."""
        closed = ids if ids[-1] in self.stop else [*ids, self.end]
        return closed + self.between + self.encode(text) + self.after

    def fingerprint(self) -> str:
        """Equal for two models when ids that one sampled mean the same to the other."""
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        return hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16]
