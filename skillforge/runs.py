"""What a run writes as it goes: logs, and checkpoints that appear whole or not at all."""

from __future__ import annotations

import shutil
import sys
from typing import TYPE_CHECKING, Any

from skillforge import files, ranks, saved
from skillforge.library.store import Library
from skillforge.run_folder import RunFolder

if TYPE_CHECKING:
    from skillforge.model.learner import Learner


class Run(RunFolder):
    def log(self, name: str, step: int, *rows: dict[str, Any]) -> None:
        if ranks.rank() == 0 and rows:
            files.append_jsonl(self.folder / name, ({"step": step} | row for row in rows))
        for dashboard in self.dashboards.get(name, []):
            dashboard(step, rows[0])

    def save_snapshot(self, step: int, library: Library) -> None:
        if ranks.rank() == 0:
            library.save(self.folder / "libraries" / f"step-{step:06d}.json")

    def log_cycle(self, step: int, library: Library, known: int, exchanges: list[dict[str, Any]]) -> dict[str, int]:
        """The teacher's replies, the events after the first `known`, and the library. Returns the replies' counts."""
        self.log("teacher.jsonl", step, *exchanges)
        self.log("events.jsonl", step, *library.events[known:])
        self.save_snapshot(step, library)
        outcomes = [exchange["outcome"] for exchange in exchanges]
        return {f"teacher_{name}": outcomes.count(name) for name in ("usable", "unusable", "copy", "failed")}

    def save_model(self, name: str, learner: Learner, library: Library, state: Any = None, **facts: Any) -> None:
        """A folder that plain transformers or peft loads. With `state`, a checkpoint: the optimiser is in it too."""
        with files.whole_folder(self.folder / name) as folder:
            for inside, trained in ({"": learner} | self.companions).items():
                trained.save_model(folder / inside, exact=state is not None)
                if state is not None:
                    trained.save_optimizer(folder / inside)
            if ranks.rank() == 0:
                library.save(folder / saved.LIBRARY)
                saved.write_note(folder, self.flags, **facts)
                if state is not None:
                    files.write_json(folder / "state.json", state)

    def save_checkpoint(self, step: int, learner: Learner, library: Library, state: Any) -> None:
        self.save_model(f"checkpoints/step-{step:06d}", learner, library, state, step=step)
        self.drop_checkpoints(keep=learner.flags.keep_checkpoints)

    def drop_checkpoints(self, keep: int = 0) -> None:
        if ranks.rank() == 0:
            newest_first = saved.checkpoints(self.folder)[::-1]
            for old in newest_first[keep:]:
                shutil.rmtree(old)

    def end_step(self, step: int, learner: Learner, library: Library, state: Any, force: bool = False) -> None:
        """Save when it is due, and leave if any rank was asked to."""
        stop_signal = max(ranks.gather(max(self.signals, default=0)))
        if stop_signal or force or step % learner.flags.save_every == 0:
            self.save_checkpoint(step, learner, library, state)
        if stop_signal:
            ranks.say(f"stopped and saved at step {step}: run the same command with --resume to go on")
            sys.exit(128 + stop_signal)
