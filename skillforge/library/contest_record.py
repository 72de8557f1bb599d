"""The record of the contest that a skill played to get in. contests.py fills it."""

from dataclasses import dataclass


@dataclass
class Contest:
    rival: str | None = None  # the skill whose place it plays for. None: it plays against its own absence
    retrieved_as: str = ""  # its parent's text, or its tasks' words, so that it is shown where it was tried
    about: str = ""  # words. If there are any, it plays only tasks whose goal has one of them
    groups: int = 0
    evidence: float = 0.0  # the log-likelihood ratio of a gain to no gain
    wins: int | float = 0  # under --reward score, the sum of the scores
    episodes: int = 0
    rival_wins: int | float = 0
    rival_episodes: int = 0
    idle: int = 0  # groups that were played since its last one
    result: str = "open"  # then won, lost or undecided
