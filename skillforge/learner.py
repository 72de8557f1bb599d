"""The model that is trained: load, shard, score rows, step, save. It knows nothing of episodes or of any loss."""

import itertools
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from skillforge import models, ranks, saved
from skillforge.episodes import Row
from skillforge.errors import UserError
from skillforge.flags import Training
from skillforge.packing import Scorer
from skillforge.tokens import Tokens

warnings.filterwarnings("ignore", message="torch.distributed is disabled")  # saving from one process is intended


def uses_lora(flags: Training) -> bool:
    """Also refuses the combinations that cannot work."""
    own = saved.adapter(flags.model).get("r")
    if own and flags.lora_rank not in (0, own):
        raise UserError(f"{flags.model} is an adapter of rank {own}, which training continues: use --lora-rank {own}")
    if flags.load_in_4bit and not (own or flags.lora_rank):
        raise UserError("--load-in-4bit weights cannot be trained: add --lora-rank 16")
    if flags.adam_8bit and ranks.count() > 1:
        raise UserError("--adam-8bit does not work on weights that are sharded over ranks: drop it, or use one process")
    return bool(own or flags.lora_rank)


def local(tensor: Any) -> Tensor:
    """This rank's part of a weight."""
    return tensor.detach().to_local() if hasattr(tensor, "to_local") else tensor.detach()


def common_length(a: list[int], b: list[int]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def own_share(rows: Sequence[Row], pack: bool) -> list[tuple[Row, int]]:
    """This rank's rows, each with its cost in new tokens. Sorting brings rows with a common prefix together."""
    rows = sorted(rows, key=lambda row: row.ids)
    costs = [
        len(row.ids) - (common_length(row.ids, rows[n - 1].ids) if pack and n else 0) for n, row in enumerate(rows)
    ]
    # Lay the costs end to end and cut them into equal runs. A row goes to the rank whose run holds its middle.
    run_length = (sum(costs) + 1) / ranks.count()
    ends = zip(rows, costs, itertools.accumulate(costs), strict=True)
    return [(row, cost) for row, cost, end in ends if (end - cost / 2) // run_length == ranks.rank()]


def split_rows(rows: Sequence[Row], budget: int, pack: bool) -> list[list[Row]]:
    """This rank's micro-batches, of up to `budget` distinct tokens. A longer row is never cut."""
    batches: list[list[Row]] = []
    used = 0
    for row, cost in own_share(rows, pack):
        if pack and batches and used + cost <= budget:
            batches[-1].append(row)
            used += cost
        else:
            batches.append([row])
            used = len(row.ids)
    return batches


class Learner:
    """Computes in bf16 where it can, but keeps trained weights in fp32: bf16 would swallow a step of 1e-6."""

    def __init__(
        self,
        flags: Training,
        tokens: Tokens,
        lr: float,
        temperature: float = 1.0,
        checkpoint: Path | None = None,
        reference: bool = False,
    ) -> None:
        ranks.join()
        self.flags, self.tokens, self.temperature, self.lora = flags, tokens, temperature, uses_lora(flags)
        self.device = models.pick_device(flags.device)
        self.dtype = models.pick_dtype(flags.precision, self.device)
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
        flags, sharded = self.flags, ranks.count() > 1
        place = torch.device("cpu") if sharded and not flags.load_in_4bit else self.device  # sharding moves it later
        self.model = models.load_model(
            source, self.dtype if self.lora else torch.float32, place, flags.pack, flags.load_in_4bit
        )
        if self.lora and not saved.adapter(source):
            models.add_adapter(self.model, flags.lora_rank, flags.seed)
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(not self.lora or "lora_" in name)
        self.model.eval()  # no dropout: the learner must score what the sampler drew from
        self.layers = [
            module for module in self.model.modules() if type(module).__name__ in self.model._no_split_modules
        ]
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

    def share_base(self, other: "Learner") -> None:
        """Two adapters need their frozen base only once. Sharded, each keeps its own part of it."""
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if ranks.count() == 1 and not own.requires_grad:
                own.data = theirs.data

    def micro_batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Sharded passes are collectives, so a rank with fewer of them adds some that weigh nothing."""
        batches = split_rows(rows, self.flags.micro_batch_tokens, self.model.config._attn_implementation == "packed")
        filler = [Row([0, 0], sampled=[1], logprobs=[0.0], advantages=[0.0], weights=[0.0])]
        return batches + [filler] * (max(ranks.gather(len(batches))) - len(batches))

    def column(self, batch: Sequence[Row], name: str) -> Tensor:
        """One of the rows' per-token lists, in the order of `logprobs`."""
        return torch.tensor([value for row in batch for value in getattr(row, name)], device=self.device)

    def logprobs(self, batch: Sequence[Row], grad: bool = True) -> Tensor:
        for layer in self.layers:
            layer.training = grad  # transformers recomputes only such layers; the modules inside stay as they are
        with (
            torch.set_grad_enabled(grad),
            torch.autocast(self.device.type, torch.bfloat16, self.dtype == torch.bfloat16),
        ):
            logprobs = self.scorer([row.ids for row in batch], [row.sampled for row in batch])
        for layer in self.layers:
            layer.training = False  # or it would ignore the cache of a sampler that shares this model
        if ranks.count() > 1 and not grad:
            self.scorer.reshard()  # FSDP2 keeps the outermost weights gathered for a backward pass
        return logprobs

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the whole batch's. FSDP2 averages over ranks, and we want the sum."""
        (loss * ranks.count()).backward()

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = float(
            models.whole(torch.nn.utils.clip_grad_norm_(self.trained.values(), self.flags.grad_clip or torch.inf))
        )
        if not norm < torch.inf:
            raise UserError(
                "the gradient is not finite: start again with a lower --lr, or resume with --precision fp32"
            )
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def reference_logprobs(self, batches: Sequence[Sequence[Row]]) -> list[Tensor]:
        """Policy and reference trade places for these passes, so the card never holds both."""

        def trade() -> None:
            for weight, other in zip(map(local, self.trained.values()), self.frozen, strict=True):
                held = weight.clone()
                weight.copy_(other)
                other.copy_(held)

        trade()
        logprobs = [self.logprobs(batch, grad=False) for batch in batches]
        trade()
        return logprobs

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        return models.merged_weights(self.model)

    def save_model(self, folder: Path) -> None:
        state = {}
        for name, weight in (self.trained if self.lora else self.model.state_dict()).items():
            full = models.whole(weight)
            if ranks.rank() == 0:
                state[name] = full.cpu()
        if ranks.rank() != 0:
            return
        self.tokens.tokenizer.save_pretrained(folder)
        if self.lora:
            from safetensors.torch import save_file

            self.model.peft_config["default"].save_pretrained(folder)
            named = {f"base_model.model.{name.replace('.default.', '.')}": weight for name, weight in state.items()}
            save_file(named, folder / "adapter_model.safetensors")
        else:
            tied = self.model.all_tied_weights_keys
            self.model.save_pretrained(folder, state_dict={name: state[name] for name in state if name not in tied})

    def save_optimizer(self, folder: Path) -> None:
        """In PyTorch's distributed format, which any number of ranks can read."""
        import torch.distributed.checkpoint as dcp

        if self.optimizer.state and self.flags.adam_8bit:
            torch.save(self.optimizer.state_dict(), folder / "optimizer")
        elif self.optimizer.state:
            state = {name: self.optimizer.state[weight] for name, weight in self.trained.items()}
            dcp.save(state, checkpoint_id=folder / "optimizer", no_dist=ranks.count() == 1)

    def load_optimizer(self, path: Path) -> None:
        import torch.distributed.checkpoint as dcp

        if self.flags.adam_8bit:
            self.optimizer.load_state_dict(torch.load(path, map_location=self.device))
            return
        for weight in self.trained.values():
            moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=self.device), **moments}
        state = {name: self.optimizer.state[weight] for name, weight in self.trained.items()}
        dcp.load(state, checkpoint_id=path, no_dist=ranks.count() == 1)
