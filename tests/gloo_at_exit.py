"""For torchrun. Gloo's thread lets go of a tensor only after the script's last line."""

import atexit
import sys
import weakref
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from skillforge import ranks


def main(folder):
    freed = []
    atexit.register(lambda: Path(folder, str(ranks.rank())).write_text(str(freed)))  # the first in is the last to run
    ranks.gather(None)
    sys.setswitchinterval(1)
    tensor = torch.ones(1)
    weakref.finalize(tensor, freed.append, "freed").atexit = False
    torch.distributed.all_reduce(tensor, async_op=True)


if __name__ == "__main__":
    main(sys.argv[1])
