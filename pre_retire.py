"""Pre-retirement, SkillForge's first stage: the untrained model tries the seed skills, and the worst ones leave.

python forge.py pre-retire --env alfworld --model MODEL --skills FILE --out DIR
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import envs
from skillforge import files, inputs, ranks, saved, scores
from skillforge.agent import troubles
from skillforge.agent.journal import Journal
from skillforge.agent.local import ModelPlayer
from skillforge.agent.rollout import Job
from skillforge.command_line import launch
from skillforge.episodes import Episode
from skillforge.flags import Common, settle
from skillforge.library.news import describe_events
from skillforge.library.skill import Skill
from skillforge.library.store import Library
from skillforge.model import policy
from skillforge.model.tokens import Tokens
from skillforge.randomness import derive_seed, draw_tasks
from skillforge.ranges import AtLeastOne, AtLeastZero, ZeroToOne
from skillforge.runs import Run


@dataclass(kw_only=True)
class PreRetire(Common):
    """Play training tasks with the seed library and retire its worst skills. The episodes feed train_sft.py."""

    HEADING = "retirement"
    MAIN_FLAGS = "out resume env data model skills episodes"

    episodes: AtLeastOne = 500
    """Training episodes to play."""
    pre_retire_below: ZeroToOne = 0.3
    """A skill is retired only if the share of its uses that succeeded is below this."""
    pre_retire_uses: AtLeastZero = 3
    """A skill is retired only if it has at least this many uses."""
    significance: ZeroToOne = 0.05
    """A skill is retired only if it is below its task types' success at this level (one-sided binomial). 1: always."""
    max_pre_retired: AtLeastZero | None = 3
    """The most skills to retire, lowest first. None: no limit. 0: no pre-retirement."""
    stable_above: ZeroToOne = 0.7
    """A surviving skill starts stable if at least this share of its uses succeeded, and otherwise active."""


def pre_retire(library: Library, episodes: list[Episode], flags: PreRetire) -> None:
    """The two guards are ours: a weak model scores under 0.3 with every skill, and would empty the library."""
    from scipy.stats import binomtest

    wins: dict[str, float] = defaultdict(int)  # by skill id
    chances = defaultdict(list)  # by skill id: for each of its episodes, the success rate of that task's type
    for group in scores.by_type(episodes).values():
        rate = scores.mean_outcome(group)
        for episode in group:
            for skill_id in episode.skill_ids:
                wins[skill_id] += episode.outcome
                chances[skill_id].append(rate)

    def clearly_worse(skill: Skill) -> bool:
        if not chances[skill.id]:
            return flags.significance == 1
        whole_wins = math.ceil(wins[skill.id])  # graded scores vary less than wins: the test errs towards keeping
        test = binomtest(whole_wins, len(chances[skill.id]), fmean(chances[skill.id]), alternative="less")
        return test.pvalue <= flags.significance

    def ratio(skill: Skill) -> float:
        return skill.fitness(min_uses=1)

    tried = [skill for skill in library.live() if skill.uses >= flags.pre_retire_uses]
    failing = [skill for skill in tried if ratio(skill) < flags.pre_retire_below and clearly_worse(skill)]
    for skill in sorted(failing, key=ratio)[: flags.max_pre_retired]:
        library.move(skill, "retired", 0, "pre-retirement")
    for skill in library.live():
        state = "stable" if ratio(skill) >= flags.stable_above else "active"
        if state != skill.state:
            library.move(skill, state, 0, "pre-retirement")


def run_pre_retire(flags: PreRetire) -> None:
    settle(flags)
    run = Run(flags)
    benchmark = run.watch(envs.from_flags(flags))
    library = inputs.load_library(flags, benchmark)
    train = inputs.choose_tasks(benchmark, benchmark.train_split, None)
    tasks = draw_tasks(train, 0, flags.episodes, derive_seed(flags.seed, "pre-retire"))
    inputs.warn_of_stray_types(library, train)
    if flags.dry_run or run.finished("summary.json"):
        return
    tokens = Tokens(flags.model, flags.think)
    player = ModelPlayer(policy.load_sampler(flags), tokens, flags.temperature)
    run.start()

    jobs = []
    for number, skills in enumerate(library.retrieve_for_training(tasks, flags.top_k)):
        jobs.append(Job(tasks[number], skills, derive_seed(flags.seed, "pre-retire", number)))
    journal = Journal(run.folder, about=run.numbers(), with_rows=True)
    episodes = journal.play(benchmark, jobs, player, flags, "pre-retirement")
    troubles.require_complete(episodes, flags.max_error_share)
    if ranks.rank() != 0:
        return
    known = len(library.events)
    library.credit(episodes)
    pre_retire(library, episodes, flags)

    library.save(run.folder / saved.LIBRARY)
    with_tokens = (episode.readable() | {"rows": [vars(row) for row in episode.rows]} for episode in episodes)
    files.write_jsonl(run.folder / "episodes.jsonl", with_tokens)
    files.write_json(run.folder / "summary.json", scores.figures(episodes) | {"vocabulary": tokens.fingerprint()})
    journal.clear()
    print(f"won {scores.success_rate(episodes):.1%} of {len(episodes)} training episodes")
    print(f"{scores.cut_replies(episodes):.1%} of the replies were cut off")
    print(*describe_events(library, library.events[known:]), sep="\n")


if __name__ == "__main__":
    launch({PreRetire: run_pre_retire}, __doc__)
