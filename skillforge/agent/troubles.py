"""Telling the user of episodes that ended in an error, of skills that did not fit, and of replies that were cut off."""

from collections.abc import Sequence
from pathlib import Path

from skillforge import files, ranks, scores
from skillforge.episodes import Episode
from skillforge.errors import UserError

TRACEBACK = "traceback.txt"


def check_errors(episodes: Sequence[Episode], run: Path | None = None) -> None:
    """Warn, or stop if nothing else is left. The run's folder keeps the first traceback."""
    failed = [episode for episode in episodes if episode.error]
    if not failed:
        return
    first = failed[0].error
    if run:
        if ranks.rank() == 0 and not (run / TRACEBACK).exists():
            files.write_text(run / TRACEBACK, f"In the task {failed[0].task.id}:\n{failed[0].traceback}")
        first = f"{first} (see {run / TRACEBACK})"
    if len(failed) == len(episodes):
        raise UserError(f"all {len(failed)} episodes ended in an error; mend it and use --resume. The first: {first}")
    ranks.say(f"warning: {len(failed)} of {len(episodes)} episodes ended in an error, not counted: {first}")


def report(episodes: Sequence[Episode], run: Path | None) -> None:
    dropped = sorted({skill_id for episode in episodes for skill_id in episode.dropped_ids})
    if dropped:
        count = sum(bool(episode.dropped_ids) for episode in episodes)
        ranks.say(
            f"warning: in {count} of {len(episodes)} episodes some skills did not fit the prompt, and were neither"
            f" shown nor credited ({', '.join(dropped[:10])}): raise --max-prompt-tokens, or lower --top-k"
        )
    check_errors(episodes, run)
    warn_of_cut_replies(scores.cut_replies(episodes))


def warn_of_cut_replies(share: float, flag: str = "--max-reply-tokens") -> None:
    if share > 0.2:
        ranks.say(f"warning: {share:.0%} of replies were cut off: raise {flag}, or use --no-think if the model thinks")


def require_complete(episodes: Sequence[Episode], max_error_share: float, kind: str = "") -> None:
    """The episodes that get through are seldom a fair sample. Only errors that start with `kind` count.

    One accident is borne however few the episodes are, unless the share is 0.
    """
    errors = [episode.error for episode in episodes if episode.error and episode.error.startswith(kind)]
    borne = max(max_error_share * len(episodes), 1) if max_error_share else 0
    if len(errors) > borne:
        raise UserError(
            f"incomplete: {len(errors)} of {len(episodes)} episodes ended in an error. Mend it and use --resume, which"
            f" plays only those, or raise --max-error-share. The first: {errors[0]}"
        )
