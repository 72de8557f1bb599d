"""Getting a model ready for training: its adapter, its shards, its reference and its optimiser."""

import warnings
from pathlib import Path
from typing import Any

import torch

from skillforge import locating, ranks
from skillforge.errors import UserError
from skillforge.flags import LearnerFlags
from skillforge.model import disk, families, loading
from skillforge.model.scorer import Scorer
from skillforge.model.tokens import Tokens
from skillforge.model.weights import local

warnings.filterwarnings("ignore", message="torch.distributed is disabled")  # saving from one process is intended


def uses_lora(flags: LearnerFlags) -> bool:
    """Also refuses the combinations that cannot work."""
    own_rank = locating.adapter(flags.model).get("r")
    if own_rank and flags.lora_rank not in (0, own_rank):
        raise UserError(
            f"{flags.model} is an adapter of rank {own_rank}, which training continues: use --lora-rank {own_rank}"
        )
    if flags.load_in_4bit and not (own_rank or flags.lora_rank):
        raise UserError("--load-in-4bit weights cannot be trained: add --lora-rank 16")
    if flags.adam_8bit and ranks.count() > 1:
        raise UserError("--adam-8bit does not work on weights that are sharded over ranks: drop it, or use one process")
    return bool(own_rank or flags.lora_rank)


class TrainableModel:
    """Computes in bf16 where it can, but keeps trained weights in fp32: bf16 would swallow a step of 1e-6."""

    def __init__(
        self,
        flags: LearnerFlags,
        tokens: Tokens,
        lr: float,
        temperature: float = 1.0,
        checkpoint: Path | None = None,
        reference: bool = False,
    ) -> None:
        ranks.join()
        self.flags = flags
        self.tokens = tokens
        self.temperature = temperature
        self.lora = uses_lora(flags)
        self.device = loading.pick_device(flags.device)
        self.dtype = loading.pick_dtype(flags.precision, self.device)
        self.stored_dtype = disk.stored_dtype(flags)
        families.check_loads(flags.model, to_train=True)
        self.load(flags.model)
        # The reference is --model, also after a resume. It is only the trained weights, and waits in main memory.
        self.frozen = [local(weight).to("cpu", copy=True) for weight in self.trained.values()] if reference else []
        if checkpoint:
            del self.model, self.layers, self.scorer, self.trained
            self.load(str(checkpoint))
        self.optimizer: torch.optim.Optimizer
        if flags.adam_8bit:
            from bitsandbytes.optim import AdamW8bit

            self.optimizer = AdamW8bit(self.trained.values(), lr=lr, weight_decay=0.0)
        else:
            self.optimizer = torch.optim.AdamW(self.trained.values(), lr=lr, weight_decay=0.0, fused=True)
        if checkpoint and (checkpoint / "optimizer").exists():
            self.load_optimizer(checkpoint / "optimizer")

    def load(self, source: str) -> None:
        flags = self.flags
        sharded = ranks.count() > 1
        place = torch.device("cpu") if sharded and not flags.load_in_4bit else self.device  # sharding moves it later
        dtype = self.dtype if self.lora else torch.float32
        self.model = loading.load_model(source, dtype, place, flags.pack, flags.load_in_4bit)
        if self.lora and not locating.adapter(source):
            loading.add_adapter(self.model, flags.lora_rank, flags.seed)
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(not self.lora or "lora_" in name)
        self.model.eval()  # no dropout: the learner must score what the sampler drew from
        layer_classes = self.model._no_split_modules
        self.layers = [module for module in self.model.modules() if type(module).__name__ in layer_classes]
        if flags.frozen_share:
            count = min(round(flags.frozen_share * len(self.layers)), len(self.layers) - 1)  # the top one always learns
            for module in (self.model.get_input_embeddings(), *self.layers[:count]):
                module.requires_grad_(False)
        if flags.recompute == "on" or (flags.recompute == "auto" and self.device.type != "cpu"):
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.scorer: Any = Scorer(self.model, self.temperature)
        if sharded:
            self.shard([*self.layers, self.scorer])
        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def shard(self, modules: list[Any]) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (ranks.count(),))
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        in_4bit = {weight for weight in self.model.parameters() if hasattr(weight, "quant_state")}  # small: kept whole
        for module in modules:
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=in_4bit)

    def share_base(self, other: "TrainableModel") -> None:
        """Two adapters need their frozen base only once. Sharded, each keeps its own part of it."""
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if ranks.count() == 1 and not own.requires_grad:
                own.data = theirs.data

    def load_optimizer(self, path: Path) -> None:
        from torch.distributed import checkpoint

        if self.flags.adam_8bit:
            self.optimizer.load_state_dict(torch.load(path, map_location=self.device))
            return
        for weight in self.trained.values():  # the checkpoint is read into these
            moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=self.device), **moments}
        state = {name: self.optimizer.state[weight] for name, weight in self.trained.items()}
        checkpoint.load(state, checkpoint_id=path, no_dist=ranks.count() == 1)
