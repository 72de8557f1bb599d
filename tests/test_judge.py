"""Reading a judge's yes or no."""

import pytest

from skillforge import judge
from skillforge.episodes import Reply, UserError
from skillforge.judge import Judge


def saying(text, finished):
    return lambda conversations, *_: [Reply(text, finished=finished) for _ in conversations]


@pytest.mark.parametrize(
    ("reply", "expected"),
    {
        **dict.fromkeys(["Yes.", "**Correct**", "Verdict: yes", "<think>no</think> YES"], True),
        **dict.fromkeys(["No", "Incorrect.", "Not correct", "no, though partly correct"], False),
        **dict.fromkeys(["", "Nobody knows", "It is incorrect", "<think>yes"], None),
        **dict.fromkeys(["Correct? No.", "**Correct answer:** Paris. Incorrect.", "Yes/No: No", "Correct: no"], None),
        **dict.fromkeys(["Correct: both name Paris.", "Yes, the answer is right."], True),
    }.items(),
)
def test_a_verdict_is_its_first_word(reply, expected):
    assert judge.verdict(reply) is expected


@pytest.mark.parametrize("finished", [True, False])
@pytest.mark.parametrize(("text", "verdict"), [("Yes, at first sight", True), ("No, wait, let me", False)])
def test_a_reply_that_was_cut_off_is_no_verdict(finished, text, verdict):
    assert Judge(saying(text, finished)).ask(["Is it?"]) == [verdict if finished else None]


@pytest.mark.parametrize("error", [ConnectionError("down"), ValueError("too long")])
def test_a_failed_call_ends_the_run_and_is_never_a_no(error):
    with pytest.raises(UserError, match="the judge failed"):
        Judge(lambda *_: [Reply("Yes."), error]).ask(["Is it?", "And this?"])
