"""Measuring a training step: its loss, and where its time and memory went."""

import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from skillforge import ranks
from skillforge.episodes import Episode


class Tally:
    """The loss, and means over tokens, across all micro-batches and ranks."""

    def __init__(self) -> None:
        self.sums: dict[str, float] = defaultdict(float)

    def add(self, weights: Any, losses: Any, **per_token: Any) -> None:
        real = weights > 0  # not a filler row
        self.sums["loss"] += (losses * weights).sum().item()
        for name, values in (per_token | {"tokens": real}).items():
            self.sums[name] += values[real].sum().item()

    def figures(self) -> dict[str, float]:
        parts = ranks.gather(dict(self.sums))
        total = {name: sum(part[name] for part in parts) for name in self.sums}
        tokens = total.pop("tokens")
        return {name: value if name == "loss" else value / tokens for name, value in total.items()}


class Meter:
    def __init__(self, device: Any) -> None:
        import torch

        self.cuda = torch.cuda if device.type == "cuda" else None
        self.began = time.perf_counter()
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if self.cuda:
            self.cuda.synchronize()
        self.seconds[name] = time.perf_counter() - began

    def peak_gb(self) -> float:
        """This rank's peak so far: on the card if there is one, else the process's."""
        if self.cuda:
            return self.cuda.max_memory_allocated() / 1e9
        unit = 1 if sys.platform == "darwin" else 1024  # bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9

    def figures(self, episodes: Sequence[Episode]) -> dict[str, float]:
        seconds = time.perf_counter() - self.began
        rows = [row for episode in episodes for row in episode.rows]
        return {f"{name}_seconds": value for name, value in self.seconds.items()} | {
            "seconds": seconds,
            "sampled_tokens_per_second": sum(len(row.sampled) for row in rows) / self.seconds["play"],
            "tokens_per_second": sum(len(row.ids) for row in rows) / seconds,  # shared ones counted in every row
            "peak_memory_gb": self.peak_gb(),
        }
