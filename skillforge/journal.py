"""Work that a --resume must not pay for again: each episode as it ends, and each reply of an API as it arrives.

They lie in the run's folder `unfinished`, until the result that they belong to has been written.
"""

import hashlib
import json
import shutil
import threading
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from skillforge import files, ranks
from skillforge.benchmark import Benchmark
from skillforge.config import PromptForm
from skillforge.episodes import Episode, Reply
from skillforge.rollout import Job, Player, play, report_troubles
from skillforge.skills import as_prompt


class Journal:
    def __init__(self, run: Path, about: Any = None, with_rows: bool = False, name: str = "unfinished") -> None:
        """What was kept under another `about`, such as an older checkpoint of the model, is not used."""
        self.folder = run / name
        self.about = about
        self.with_rows = with_rows
        self.file = self.folder / f"{uuid.uuid4().hex}.jsonl"  # one for each process, so that no two lines mix
        self.lock = threading.Lock()
        self.kept: dict[str, Any] = ranks.on_first(self._read)

    def _read(self) -> dict[str, Any]:
        kept: dict[str, Any] = {}
        for path in self.folder.glob("*.jsonl"):
            with path.open("rb") as lines:
                kept.update(json.loads(line) for line in lines if line.endswith(b"\n"))  # a kill can cut the last short
        return kept

    def _key(self, *facts: Any) -> str:
        return hashlib.sha256(json.dumps([self.about, *facts], default=str).encode()).hexdigest()

    def _key_of(self, job: Job) -> str:
        skill_ids = [skill.id for skill in job.skills]
        return self._key(job.task, job.seed, skill_ids, as_prompt(job.skills, job.task.goal), job.withheld_ids)

    def _write(self, key: str, record: dict[str, Any]) -> None:
        with self.lock:
            self.folder.mkdir(parents=True, exist_ok=True)
            files.append_jsonl(self.file, [[key, record]])

    def reply_to(self, request: dict[str, Any]) -> Reply | None:
        record = self.kept.get(self._key(request))
        if not record:
            return None
        message = record.get("message", {})
        if record.get("tool_calls"):  # an earlier release kept the calls apart, and again at the end of the text
            spoken = record["text"].partition("<tool_call>")[0].strip()
            message = {"role": "assistant", "content": spoken or None, "tool_calls": record["tool_calls"]}
        return Reply(record["text"], finished=record["finished"], message=message)

    def keep_reply(self, request: dict[str, Any], reply: Reply) -> None:
        self._write(self._key(request), {"text": reply.text, "finished": reply.finished, "message": reply.message})

    def keep_episode(self, job: Job, episode: Episode, even_an_error: bool = False) -> None:
        """Else one that ended in an error is played again."""
        if episode.error is None or even_an_error:
            rows = [vars(row) for row in episode.rows] if self.with_rows else []
            self._write(self._key_of(job), episode.readable() | {"rows": rows})

    def episode_of(self, job: Job) -> Episode | None:
        """If an earlier process kept it."""
        record = self.kept.get(self._key_of(job)) if self.kept else None
        return Episode.from_json(record) if record else None

    def play_here(
        self, benchmark: Benchmark, jobs: Sequence[Job], player: Player, form: PromptForm, label: str | None = None
    ) -> list[Episode]:
        """As `play` in rollout.py, but only what is missing."""
        kept = [self.episode_of(job) for job in jobs]
        missing = [job for job, episode in zip(jobs, kept, strict=True) if episode is None]
        played = iter(play(benchmark, missing, player, form, label, self.keep_episode))
        return [episode or next(played) for episode in kept]

    def play(
        self, benchmark: Benchmark, jobs: list[Job], player: Player, form: PromptForm, label: str | None = None
    ) -> list[Episode]:
        """As `play_on_all_ranks`, but only what is missing."""
        kept = sum(self._key_of(job) in self.kept for job in jobs) if self.kept else 0
        if kept:
            ranks.say(f"{kept} of {len(jobs)} episodes were kept, and {len(jobs) - kept} are left to play")
        shown = label if ranks.rank() == 0 else None
        episodes = ranks.spread(lambda share: self.play_here(benchmark, share, player, form, shown), jobs)
        report_troubles(episodes, self.folder.parent)
        return episodes

    def restore(self, jobs: Sequence[Job], episodes: Sequence[Episode]) -> None:
        """Take a stored result back in, so that `play` repeats only its errors."""
        for job, episode in zip(jobs, episodes, strict=False):
            if episode.task == job.task and episode.error is None:
                self.kept[self._key_of(job)] = episode.readable()

    def clear(self) -> None:
        self.kept = {}
        if ranks.rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)
