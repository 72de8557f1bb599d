"""The model that is trained. It takes rows of token ids, and knows nothing of episodes or of any loss.

`load_policy` gives a Learner and its sampler. An update splits the rows with `micro_batches`, calls `logprobs` and
`backward` on each, and ends with `step`. Then `weights` goes to the sampler. Under torchrun, FSDP2 shards the weights.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import checkpoint as distributed_checkpoint
from torch.utils.checkpoint import checkpoint as recomputed

from skillforge import ranks, saved
from skillforge.config import ModelFlags, PromptForm, TrainingFlags
from skillforge.episodes import Row, Unavailable, UserError
from skillforge.model import (
    AdaptedWeights,
    add_adapter,
    cannot_write,
    check_loads,
    free_bytes,
    load_model,
    local,
    pick_device,
    pick_dtype,
    save_adapter,
    take_generation_config,
    whole,
    without_weights,
)
from skillforge.packing import Pack, Tree, common_length, is_packed, new_tokens
from skillforge.prompts import Tokens
from skillforge.sampler import Sampler, TransformersSampler, announce, check_sampler, start_vllm, wants_vllm

warnings.filterwarnings("ignore", message="torch.distributed is disabled")  # saving from one process is intended

LOGIT_CHUNK = 1024  # positions whose logits exist at once: 0.6 GB in fp32 with Qwen's vocabulary
FULL_LR = 1e-6  # GRPO's defaults
LORA_LR = 2e-5


def load_policy(
    flags: ModelFlags, training: TrainingFlags, form: PromptForm, checkpoint: Path | None, reference: bool
) -> tuple[Learner, Sampler]:
    """The learner, and a sampler with its weights. `reference` keeps --model too, for a KL penalty."""
    engine = None
    if wants_vllm(flags):  # first, while the GPU is empty
        engine = start_vllm(flags, form, saved.adapter(flags.model).get("r") or training.lora_rank)
        engine.sleep()
    learner = load_learner(flags, training, form, checkpoint, reference)
    sampler = engine or sampler_for(learner)
    sampler.sync(learner.weights())
    return learner, sampler


def load_learner(
    flags: ModelFlags, training: TrainingFlags, form: PromptForm, checkpoint: Path | None, reference: bool
) -> Learner:
    default_lr = LORA_LR if uses_lora(flags, training) else FULL_LR
    lr = default_lr if training.lr is None else training.lr
    return Learner(flags, training, Tokens(flags.model, form.think), lr, form.temperature, checkpoint, reference)


def sampler_for(learner: Learner) -> Sampler:
    """With transformers. It shares the learner's model, unless that is sharded or in another precision."""
    flags = learner.flags
    device, dtype = announce(flags.model, flags, "transformers")
    if ranks.count() == 1 and learner.model.dtype == dtype:
        return TransformersSampler(learner.model, shared=True)
    model = load_model(flags.model, dtype, device, learner.training.pack, bool(flags.load_in_4bit))
    if learner.lora and not saved.adapter(flags.model):
        add_adapter(model, learner.training.lora_rank, flags.seed)
    return TransformersSampler(model)


class Learner:
    """Computes in bf16 where it can, but keeps trained weights in fp32: bf16 would swallow a step of 1e-6."""

    def __init__(
        self,
        flags: ModelFlags,
        training: TrainingFlags,
        tokens: Tokens,
        lr: float,
        temperature: float = 1.0,
        checkpoint: Path | None = None,
        reference: bool = False,
    ) -> None:
        ranks.join()
        self.flags = flags
        self.training = training
        self.tokens = tokens
        self.temperature = temperature
        self.lora = uses_lora(flags, training)
        self.device = pick_device(flags.device)
        self.dtype = pick_dtype(flags.precision, self.device)
        self.stored_dtype = stored_dtype(flags, training)
        check_loads(flags.model, to_train=True)
        self.load(flags.model)
        # The reference is --model, also after a resume. It is only the trained weights, and waits in main memory.
        self.frozen = [local(weight).to("cpu", copy=True) for weight in self.trained.values()] if reference else []
        if checkpoint:
            del self.model, self.layers, self.scorer, self.trained
            self.load(str(checkpoint))
        self.optimizer: torch.optim.Optimizer
        if self.training.adam_8bit:
            from bitsandbytes.optim import AdamW8bit

            self.optimizer = AdamW8bit(self.trained.values(), lr=lr, weight_decay=0.0)
        else:
            self.optimizer = torch.optim.AdamW(self.trained.values(), lr=lr, weight_decay=0.0, fused=True)
        if checkpoint and (checkpoint / "optimizer").exists():
            self.load_optimizer(checkpoint / "optimizer")

    def load(self, source: str) -> None:
        """Sets `model`, its `layers`, the `scorer` around it, and the weights that are `trained`."""
        flags = self.flags
        sharded = ranks.count() > 1
        place = torch.device("cpu") if sharded and not flags.load_in_4bit else self.device  # sharding moves it later
        dtype = self.dtype if self.lora else torch.float32
        self.model = load_model(source, dtype, place, self.training.pack, bool(flags.load_in_4bit))
        self.generation = take_generation_config(self.model, self.tokens.stop)
        if self.lora and not saved.adapter(source):
            add_adapter(self.model, self.training.lora_rank, flags.seed)
        for name, weight in self.model.named_parameters():
            weight.requires_grad_(not self.lora or "lora_" in name)
        self.model.eval()  # no dropout: the learner must score what the sampler drew from
        layer_classes = self.model._no_split_modules
        self.layers = [module for module in self.model.modules() if type(module).__name__ in layer_classes]
        if self.training.frozen_share:
            count = round(self.training.frozen_share * len(self.layers))
            lower = self.layers[:-1][:count]  # the top one always learns
            for module in (self.model.get_input_embeddings(), *lower):
                module.requires_grad_(False)
        if self.training.recompute == "on" or (self.training.recompute == "auto" and self.device.type != "cpu"):
            self.model.gradient_checkpointing_enable({"use_reentrant": False})
        self.scorer: Any = Scorer(self.model, self.temperature)
        if sharded:
            self.shard([*self.layers, self.scorer])
        self.trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}

    def shard(self, modules: list[Any]) -> None:
        """Each rank keeps a part of every weight, and gathers a module's weights only while it runs."""
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(self.device.type, (ranks.count(),))
        policy = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        in_4bit = {weight for weight in self.model.parameters() if hasattr(weight, "quant_state")}  # small: kept whole
        for module in modules:
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=in_4bit)

    def share_base(self, other: Learner) -> None:
        """Two adapters need their frozen base only once. Sharded, each keeps its own part of it."""
        for own, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            if ranks.count() == 1 and not own.requires_grad:
                own.data = theirs.data

    # An update

    def micro_batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Sharded passes are collectives, so a rank with fewer of them adds some that weigh nothing."""
        batches = split_rows(rows, self.training.micro_batch_tokens, is_packed(self.model))
        missing = max(ranks.gather(len(batches))) - len(batches)
        if missing:
            zeros = {name: [0.0] for name, value in vars(rows[0]).items() if isinstance(value, list)}
            batches += [[replace(rows[0], **zeros | {"ids": [0, 0], "sampled": [1]})]] * missing  # type: ignore[arg-type]
        return batches

    def reference_logprobs(self, batches: Sequence[Sequence[Row]]) -> list[Tensor]:
        """Policy and reference trade places for these passes, so the GPU never holds both."""

        def trade() -> None:
            for weight, other in zip(self.trained.values(), self.frozen, strict=True):
                if weight.is_cpu and ranks.count() == 1:  # both are whole and in main memory, so nothing is copied
                    held = weight.data
                    weight.data = other.data
                    other.data = held
                else:
                    held = local(weight).clone()
                    local(weight).copy_(other)
                    other.copy_(held)

        trade()
        logprobs = [self.logprobs(batch, grad=False) for batch in batches]
        trade()
        return logprobs

    def logprobs(self, batch: Sequence[Row], grad: bool = True) -> Tensor:
        """[sampled tokens], all rows end to end."""
        for layer in self.layers:
            layer.training = grad  # transformers recomputes only such layers; the modules inside stay as they are
        autocast = torch.autocast(self.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)
        with torch.set_grad_enabled(grad), autocast:
            logprobs = self.scorer([row.ids for row in batch], [row.sampled for row in batch])
        for layer in self.layers:
            layer.training = False  # or it would ignore the cache of a sampler that shares this model
        if ranks.count() > 1 and not grad:
            self.scorer.reshard()  # FSDP2 keeps the outermost weights gathered for a backward pass
        return logprobs

    def column(self, batch: Sequence[Row], name: str) -> Tensor:
        """One of the rows' per-token lists, in the order of `logprobs`: [sampled tokens]."""
        return torch.tensor([value for row in batch for value in getattr(row, name)], device=self.device)

    def score(self, rows: Sequence[Row]) -> list[list[float]]:
        """The log-probabilities of each row's sampled tokens, in the rows' order, without gradients, on every rank."""
        places = {id(row): place for place, row in enumerate(rows)}
        scores: dict[int | None, list[float]] = {}  # a filler row has no place
        for batch in self.micro_batches(rows):
            parts = self.logprobs(batch, grad=False).split([len(row.sampled) for row in batch])
            scores |= {places.get(id(row)): part.tolist() for row, part in zip(batch, parts, strict=True)}
        for others in ranks.gather(scores):
            scores |= others
        return [scores[place] for place in range(len(rows))]

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the whole batch's. FSDP2 averages over ranks, and we want the sum."""
        (loss * ranks.count()).backward()

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = whole(torch.nn.utils.clip_grad_norm_(self.trained.values(), self.training.grad_clip or torch.inf))
        if not norm.isfinite():
            raise UserError("the gradient is not finite: start over with a lower --lr, or resume with --precision fp32")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a sampler, one at a time, and tied ones under both names."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return AdaptedWeights(self.model) if self.lora else ((name, whole(weight)) for name, weight in parameters)

    # Checkpoints

    def save_model(self, folder: Path, exact: bool = True) -> None:
        """Only a checkpoint has to be `exact`."""
        state = {}
        for name, weight in AdaptedWeights(self.model).adapter() if self.lora else self.model.state_dict().items():
            full = whole(weight)
            if ranks.rank() == 0:
                state[name] = full.cpu() if exact or name not in self.trained else full.to("cpu", self.stored_dtype)
        ranks.on_first(lambda: self._write_model(state, folder))

    def _write_model(self, state: dict[str, Tensor], folder: Path) -> None:
        try:
            self.tokens.tokenizer.save_pretrained(folder)
            if self.lora:
                save_adapter(self.model, state, folder)
            else:
                untied = {name: state[name] for name in state if name not in self.model.all_tied_weights_keys}
                self.model.save_pretrained(folder, state_dict=untied)
            self.generation.to_json_file(folder / "generation_config.json")
        except Exception as error:
            raise cannot_write(folder, error) from error

    def save_optimizer(self, folder: Path) -> None:
        """In PyTorch's distributed format, which any number of ranks can read."""
        try:
            if self.optimizer.state and self.training.adam_8bit:
                torch.save(self.optimizer.state_dict(), folder / "optimizer")
            elif self.optimizer.state:
                state = {name: dict(self.optimizer.state[weight]) for name, weight in self.trained.items()}
                for own, moment in product(state.values(), ("exp_avg", "exp_avg_sq")):
                    own[moment] = own[moment].to("cpu", self.stored_dtype)
                distributed_checkpoint.save(state, checkpoint_id=folder / "optimizer", no_dist=ranks.count() == 1)
        except (OSError, RuntimeError, distributed_checkpoint.CheckpointException) as error:
            raise cannot_write(folder, error) from error

    def load_optimizer(self, path: Path) -> None:
        if self.training.adam_8bit:
            self.optimizer.load_state_dict(torch.load(path, map_location=self.device))
            return
        for weight in self.trained.values():  # the checkpoint is read into these
            moments = {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight)}
            self.optimizer.state[weight] = {"step": torch.zeros((), device=self.device), **moments}
        state = {name: self.optimizer.state[weight] for name, weight in self.trained.items()}
        distributed_checkpoint.load(state, checkpoint_id=path, no_dist=ranks.count() == 1)


class Scorer(nn.Module):
    """From token ids to log-probabilities. It is a module so that FSDP2 can wrap the whole computation."""

    def __init__(self, model: Any, temperature: float) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature

    def forward(self, sequences: Sequence[list[int]], sampled: Sequence[list[int]]) -> Tensor:
        """[sampled tokens]: one value for each position in `sampled`, all sequences end to end."""
        if not is_packed(self.model):
            return self.row_by_row(sequences, sampled)
        pack = Pack(Tree())
        pairs: dict[tuple[int, int], int] = {}  # numbers each distinct token, with the place before it that predicts it
        wanted = []
        path: list[int] = []
        previous: list[int] = []
        for ids, positions in zip(sequences, sampled, strict=True):
            del path[common_length(previous, ids[: positions[-1] - 1]) :]  # what the row before has walked is kept
            pack.add(path, ids[len(path) : positions[-1]])
            wanted += [pairs.setdefault((path[position - 1], ids[position]), len(pairs)) for position in positions]
            previous = ids
        places, targets = torch.tensor(list(pairs), device=self.model.device).unbind(1)
        hidden = pack.run(self.model)[places]  # [distinct, hidden]
        *earlier, last = zip(hidden.split(LOGIT_CHUNK), targets.split(LOGIT_CHUNK), strict=True)
        # All but the last chunk of logits are dropped, and made again in the backward pass.
        parts = [recomputed(self.head, *chunk, use_reentrant=False) for chunk in earlier]
        logprobs = torch.cat([*parts, self.head(*last)])  # [distinct]
        return logprobs[wanted]

    def row_by_row(self, sequences: Sequence[list[int]], sampled: Sequence[list[int]]) -> Tensor:
        """The same with the model's own attention, which computes a shared prefix again in every row."""
        logits = []
        targets = []
        for ids, positions in zip(sequences, sampled, strict=True):
            inputs = torch.tensor([ids], device=self.model.device)  # [1, length]
            wanted = torch.tensor(positions, device=self.model.device)
            logits.append(self.model(inputs, logits_to_keep=wanted - 1, use_cache=False).logits[0])
            targets.append(inputs[0, wanted])
        return self.pick(torch.cat(logits), torch.cat(targets))

    def head(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return self.pick(self.model.lm_head(hidden), tokens)

    def pick(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """Logits [tokens, vocabulary] to log-probabilities [tokens], at the temperature that they were sampled at."""
        return -nn.functional.cross_entropy(logits.float() / self.temperature, tokens, reduction="none")


# --- Dealing rows out to the ranks, and into micro-batches ---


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


def own_share(rows: Sequence[Row], pack: bool) -> list[tuple[Row, int]]:
    """This rank's rows, each with its cost in new tokens. Sorting brings rows with a common prefix together."""
    rows = sorted(rows, key=lambda row: row.ids)
    costs = new_tokens([row.ids for row in rows], pack)
    # Lay the costs end to end and cut them into equal runs. A row goes to the rank whose run holds its middle.
    run_length = (sum(costs) + 1) / ranks.count()
    share = []
    start = 0
    for row, cost in zip(rows, costs, strict=True):
        if (start + cost / 2) // run_length == ranks.rank():
            share.append((row, cost))
        start += cost
    return share


# --- What is refused before any weights load: flags that clash, and too little room on disk ---


def check_setup(flags: ModelFlags, training: TrainingFlags, out: Path, steps: int, learners: int = 1) -> None:
    """Refuse what cannot work, before any weights load."""
    uses_lora(flags, training)
    check_loads(flags.model, to_train=True)
    check_sampler(flags, training=True)
    check_room(flags, training, out, steps, learners)


def uses_lora(flags: ModelFlags, training: TrainingFlags) -> bool:
    """Also refuses the combinations that cannot work."""
    own_rank = saved.adapter(flags.model).get("r")
    if own_rank and training.lora_rank not in (0, own_rank):
        raise UserError(
            f"{flags.model} is an adapter of rank {own_rank}, which training continues: use --lora-rank {own_rank}"
        )
    if flags.load_in_4bit and not (own_rank or training.lora_rank):
        raise UserError("--load-in-4bit weights cannot be trained: add --lora-rank 16")
    if training.adam_8bit and ranks.count() > 1:
        raise UserError("--adam-8bit does not work on weights that are sharded over ranks: drop it, or use one process")
    return bool(own_rank or training.lora_rank)


def check_room(flags: ModelFlags, training: TrainingFlags, out: Path, steps: int, learners: int = 1) -> None:
    def check() -> None:
        written = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())  # by the run that we resume
        needed = learners * peak_bytes(flags, training, steps) - written
        free = free_bytes(out)
        if needed > free:
            raise Unavailable(
                f"models and checkpoints will take {needed / 1e9:.3g} GB of disk, and {out} has {free / 1e9:.3g} GB "
                "free: make room, name an --out on another disk, or train less with --lora-rank"
            )

    ranks.on_first(check)


def peak_bytes(flags: ModelFlags, training: TrainingFlags, steps: int, itemsize: int = 0) -> int:
    """The checkpoints, and the best and the final model. `itemsize` stands for another machine's `stored_dtype`."""
    weights = trained_weights(flags.model, training.lora_rank)
    model = weights * (itemsize or stored_dtype(flags, training).itemsize)
    moments = 2 * weights if training.adam_8bit else 2 * model
    checkpoint = 4 * weights + moments
    saves = math.ceil(steps / training.save_every)
    if saves > training.keep_checkpoints:  # the peak comes as one more is written, before there is a final model
        return (training.keep_checkpoints + 1) * checkpoint + model
    return saves * checkpoint + 2 * model


def trained_weights(source: str, lora_rank: int) -> int:
    model = without_weights(source)
    rank = lora_rank or saved.adapter(source).get("r")
    if not rank:
        return model.num_parameters()
    matrices = [weight for name, weight in model.named_parameters() if weight.ndim > 1 and "embed" not in name]
    return sum(rank * sum(weight.shape) for weight in matrices)


def stored_dtype(flags: ModelFlags, training: TrainingFlags) -> torch.dtype:
    """Of Adam's moments and of finished models. On a GPU those were sampled in bf16, and no resume is bit for bit."""
    device = pick_device(flags.device)
    is_full = not (training.lora_rank or saved.adapter(flags.model))
    return pick_dtype(flags.precision, device) if is_full and device.type == "cuda" else torch.float32
