"""The model that is trained: score rows, step, save. It knows nothing of episodes or of any loss."""

from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed import checkpoint

from skillforge import ranks
from skillforge.episodes import Row
from skillforge.errors import UserError
from skillforge.model.adapters import merged_weights, save_adapter
from skillforge.model.batching import split_rows
from skillforge.model.disk import cannot_write
from skillforge.model.packing import is_packed
from skillforge.model.trainable import TrainableModel
from skillforge.model.weights import local, whole


class Learner(TrainableModel):
    def micro_batches(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Sharded passes are collectives, so a rank with fewer of them adds some that weigh nothing."""
        batches = split_rows(rows, self.flags.micro_batch_tokens, is_packed(self.model))
        missing = max(ranks.gather(len(batches))) - len(batches)
        filler = [Row([0, 0], sampled=[1], logprobs=[0.0], advantages=[0.0], weights=[0.0])]
        return batches + [filler] * missing

    def column(self, batch: Sequence[Row], name: str) -> Tensor:
        """One of the rows' per-token lists, in the order of `logprobs`: [sampled tokens]."""
        return torch.tensor([value for row in batch for value in getattr(row, name)], device=self.device)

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

    def backward(self, loss: Tensor) -> None:
        """`loss` is this micro-batch's share of the whole batch's. FSDP2 averages over ranks, and we want the sum."""
        (loss * ranks.count()).backward()

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = whole(torch.nn.utils.clip_grad_norm_(self.trained.values(), self.flags.grad_clip or torch.inf))
        if not norm.isfinite():
            raise UserError("the gradient is not finite: start over with a lower --lr, or resume with --precision fp32")
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(norm)

    def reference_logprobs(self, batches: Sequence[Sequence[Row]]) -> list[Tensor]:
        """Policy and reference trade places for these passes, so the card never holds both."""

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

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        """For a sampler, one at a time, and tied ones under both names."""
        parameters = self.model.named_parameters(remove_duplicate=False)
        return merged_weights(self.model) if self.lora else ((name, whole(weight)) for name, weight in parameters)

    def save_model(self, folder: Path, exact: bool = True) -> None:
        """Only a checkpoint has to be `exact`."""
        state = {}
        for name, weight in merged_weights(self.model).adapter() if self.lora else self.model.state_dict().items():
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
        except Exception as error:
            raise cannot_write(folder, error) from error

    def save_optimizer(self, folder: Path) -> None:
        """In PyTorch's distributed format, which any number of ranks can read."""
        try:
            if self.optimizer.state and self.flags.adam_8bit:
                torch.save(self.optimizer.state_dict(), folder / "optimizer")
            elif self.optimizer.state:
                state = {name: dict(self.optimizer.state[weight]) for name, weight in self.trained.items()}
                for own, moment in product(state.values(), ("exp_avg", "exp_avg_sq")):
                    own[moment] = own[moment].to("cpu", self.stored_dtype)
                checkpoint.save(state, checkpoint_id=folder / "optimizer", no_dist=ranks.count() == 1)
        except (OSError, RuntimeError, checkpoint.CheckpointException) as error:
            raise cannot_write(folder, error) from error
