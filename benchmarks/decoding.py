"""The sampler's own time for one token of 128 rows of 1,000 tokens, without the model. A GPU has to wait for it.

    python -m benchmarks.decoding

The rows are 16 groups of 8. The time is the mean over their first 128 tokens.
"""

import random
import time
from array import array
from statistics import fmean
from types import SimpleNamespace

import torch
import tyro

from skillforge.packing import Pack, Tree


def milliseconds(keep_blocks: bool, rows_end: bool) -> float:
    no_model = SimpleNamespace(device=torch.device("cpu"), model=lambda **_: SimpleNamespace(last_hidden_state=[0]))
    rng = random.Random(0)
    tree = Tree()
    prompts = [rng.choices(range(100_000), k=1000) for _ in range(16)]
    paths = [array("q") for _ in range(128)]
    lengths = [rng.randrange(512) if rows_end else 512 for _ in paths]
    times = []
    last = None
    for step in range(129):
        began = time.thread_time()
        pack = Pack(tree)
        for row, path in enumerate(paths):
            if step <= lengths[row]:
                pack.add(path, [rng.randrange(100_000)] if step else prompts[row // 8])
        pack.run(no_model, last if keep_blocks else None)
        last = pack
        times.append(time.thread_time() - began)
    return 1000 * fmean(times[1:])  # the first pass reads the prompts


def main() -> None:
    torch.set_num_threads(1)
    for rows_end, case in ((False, "no row ends"), (True, "rows end as it goes")):
        kept, anew = milliseconds(True, rows_end), milliseconds(False, rows_end)
        print(f"{case}: {kept:.2f} ms a token, and {anew:.2f} ms if every pass is laid out anew")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
