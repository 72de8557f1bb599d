"""The manual's command in which a stable skill goes stale, played by a script that obeys the skills shown."""

import pytest
from helpers import ROOT, credit, form_of
from test_docs import documented
from test_recipe_commands import commands_of, stages_in  # noqa: F401

import envs
import forge
import train_grpo
from benchmarks.scripted_forging import Obedient
from skillforge.reporting.furnace import retirement_events
from skillforge.rollout import play_each_once, play_on_all_ranks
from skillforge.skills import Library
from skillforge.stats import draw_tasks


@pytest.mark.parametrize(("seed", "changes"), [(0, True), (1, True), (2, True), (0, False)])
def test_only_the_skill_whose_rule_changed_is_retired_and_it_was_stable(commands_of, seed, changes):  # noqa: F811
    (words,) = documented(r"\./run\.sh .*changing-rule")
    stages = stages_in(commands_of(" ".join([*words[1:], "--seed", str(seed)])))
    flags = stages["grpo"]
    smithy = envs.load(flags.env, ROOT / flags.data if changes else None)
    library = Library.load(ROOT / stages["warm-up"].skills)
    train = smithy.tasks("train")
    player = Obedient(smithy)
    form = form_of(flags)

    first = play_each_once(
        smithy, draw_tasks(train, 0, stages["pre-retire"].episodes, seed), library, player, form, seed
    )
    library.credit(first)
    forge.pre_retire(library, first, stages["pre-retire"])
    for step in range(1, flags.steps + 1):
        smithy.begin_step(step)
        jobs = train_grpo.draw_jobs(train, library, step, flags, form.top_k)
        credit(library, play_on_all_ranks(smithy, jobs, player, form), flags)
        if step % flags.forge_every == 0:
            forge.cycle(library, flags, step)

    retired = retirement_events({0: Library(), flags.steps: library}, flags.min_uses)
    assert [(event["title"], event["once_stable"]) for event in retired] == ([("Iron", True)] if changes else [])
