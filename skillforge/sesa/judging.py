"""A judge's second opinion on search answers, in train_selfplay.py and in evaluate.py."""

from collections.abc import Sequence
from typing import Any

from skillforge import ranks, stats
from skillforge.episodes import Chat, Episode
from skillforge.sesa import cards, posing
from skillforge.sesa.posing import Question
from skillforge.skillos import judge
from skillforge.stream_flags import JudgeFlags


def second_opinion(attempts: list[tuple[Question, Episode]], model: Chat | None, flags: JudgeFlags) -> None:
    """The judge may accept a well-formed answer that is no exact match."""
    if model is None:
        return
    wrong = [(question, episode) for question, episode in attempts if cards.answered(episode) and not episode.success]
    requests = [
        f"Question: {question.text}\nReference answer: {question.answer}\n"
        f"Given answer: {posing.moves(episode, 'answer')[0]}\nDo the two answers mean the same?"
        for question, episode in wrong
    ]
    verdicts = ranks.spread(lambda share: judge.ask(model, share, flags), requests)
    judge.warn_of_missing(verdicts)
    for (_, episode), verdict in zip(wrong, verdicts, strict=True):
        episode.success = bool(verdict)


def judge_answers(search: Any, episodes: Sequence[Episode], model: Chat, flags: JudgeFlags) -> dict[str, float]:
    """An evaluation's episodes of the search benchmark. Returns their success before the judge had its say."""
    exact_match = stats.success_rate(episodes)
    attempts = []
    for episode in episodes:
        answers = " or ".join(search.start(episode.task).answers)
        attempts.append((Question(episode.task.goal, answers), episode))
    second_opinion(attempts, model, flags)
    ranks.say(f"the judge's verdicts count below; by exact match alone, success is {exact_match:.1%}")
    return {"exact_match": exact_match}
