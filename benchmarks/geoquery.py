"""Does forging add to GRPO? The recipe `sql-cpu` against its rivals, on GeoQuery.

    python -m benchmarks.geoquery --ceiling FILE --out runs/geoquery

Every arm plays the same number of episodes, its teacher's included. It chooses its learning rate on the validation
file with the first seed, and then plays the test file once for each seed. Whatever is finished is kept, so the command
can be run again, or side by side with other --arms.
"""

import random
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import cast

import tyro
from tabulate import tabulate

import train_sft
from skillforge import Episode, Library, Skill, Task, files, stats
from skillforge.benchmark import Expert
from skillforge.config import prompt_form
from skillforge.prompts import Tokens
from skillforge.recipes.catalogue import LARGEST_MODEL, RECIPES, SkillForge
from skillforge.reporting import figures, reading
from skillforge.rollout import ExpertPlayer, Job, play
from skillforge.runs import Run
from skillforge.stages import Stage, read_episodes
from skillforge.tasks import sql

RECIPE = cast(SkillForge, RECIPES["sql-cpu"])

# Each arm's changes to the recipe. A step is 128 episodes, and the recipe's teacher plays nearly two steps' worth.
NO_SKILLS = "--top-k 0 --library fixed --promotion uses"
ARMS = {
    "forging": "",
    "no-skills": f"{NO_SKILLS} --steps 13",
    "append": "--promotion uses",
    "paper": "--promotion uses --retire --explore --max-mutations 5 --new-skills 0 --teacher-request paper --steps 12",
    "ceiling": "--library fixed --promotion uses --steps 13",
    "sft": NO_SKILLS,
}
HEADLINE = ("forging", "no-skills", "append")  # the others get one seed, and validate only at the end


@dataclass
class Experiment:
    out: Path
    data: Path = sql.DEFAULT_DATA
    ceiling: Path | None = None
    """A library that was written from the gold queries. Without it, that arm is left out."""
    arms: tuple[str, ...] = tuple(ARMS)
    """Those to run. The table shows all that have been tested."""
    seeds: tuple[int, ...] = (0, 1, 2)
    rates: tuple[float, ...] = (2e-5, 5e-5, 1e-4)
    test: bool = True
    """--no-test stops after the search for a learning rate."""

    def call(self, script: str, settings: str, out: Path, *more: object) -> None:
        words = [*shlex.split(f"{script} {RECIPE.shared} {settings}"), "--data", self.data, *more, "--out", out]
        subprocess.run([sys.executable, *map(str, words), "--resume"], check=True)

    def start_of(self, arm: str) -> list[object]:
        """The model and the skills that it starts from."""
        if arm == "sft":
            return ["--model", self.imitate_the_teacher()]
        if arm == "paper":  # it only rewrites skills, so it needs some. One step's episodes go to those
            settings = f"--teacher {LARGEST_MODEL} --teacher-tokens 80 --episodes 128 --temperature 0.7"
            self.call("forge.py seed", settings, self.out / "paper/seeds", "--model", RECIPE.model)
            return ["--model", RECIPE.model, "--skills", self.out / "paper/seeds/skills.json"]
        return ["--model", RECIPE.model, *(["--skills", self.ceiling] if arm == "ceiling" else [])]

    def train(self, arm: str, rate: float, seed: int) -> Stage:
        folder = self.out / arm / f"lr-{rate:g}-seed-{seed}"
        if not (folder / "final").exists():
            validation = f"--valid-every {3 if arm in HEADLINE else 100} --valid-flags='--temperature 0'"
            settings = f"{RECIPE.grpo} {validation} {ARMS[arm]} --lr {rate} --seed {seed}"
            self.call("train_grpo.py", settings, folder, *self.start_of(arm))
            for large in ("checkpoints", "best"):
                shutil.rmtree(folder / large)
        return Stage(folder, "TrainGrpo", {})

    def best_rate(self, arm: str) -> float:
        """By the mean of the last two validations, since the validation file is small."""
        valid = {}
        for rate in self.rates:
            curve = reading.points(self.train(arm, rate, self.seeds[0]), "valid_success")
            valid[rate] = fmean(success for _, success in curve[-2:])
        print(f"{arm} on validation:", ", ".join(f"{success:.1%} at {rate:g}" for rate, success in valid.items()))
        return max(self.rates, key=lambda rate: valid[rate])

    def run(self, arm: str) -> None:
        rate = self.best_rate(arm)
        for seed in (self.seeds if arm in HEADLINE else self.seeds[:1]) if self.test else ():
            model = self.train(arm, rate, seed).folder / "final"
            shown = {arm: "--top-k 0" if NO_SKILLS in ARMS[arm] else ""}
            if arm == "forging" and seed == self.seeds[0]:
                shown["forging, tested with no skills"] = "--top-k 0"
            for name, flags in shown.items():
                out = self.out / "tests" / name / str(seed)
                self.call("evaluate.py", f"{RECIPE.evaluate} {flags}", out, "--model", model)

    def imitate_the_teacher(self) -> Path:
        """SFT, with no skills, on every task that the teacher won in forging's first seed."""
        folder = self.out / "sft/wins"
        if not (folder / "final").exists():
            forged = self.trained("forging")[0]
            tries = [Episode.from_json(each) for exchange in forged.log("teacher.jsonl") for each in exchange["tries"]]
            wins = [episode for episode in tries if episode.success]
            flags = train_sft.TrainSft(
                out=folder, env="sql", data=self.data, model=RECIPE.model, think=False, top_k=0, resume=True
            )
            flags.episodes_per_step = 8
            flags.frozen_share = 0.5
            form = prompt_form(flags, flags.model, flags.env)
            tokens = Tokens(flags.model, form.think)
            replay = Replay(self.data, [str(win.turns[-1].action) for win in wins])
            episodes = play(replay, [Job(win.task, [], 0) for win in wins], ExpertPlayer(replay, tokens), form)
            run = Run(flags, form)
            run.start()
            train_sft.train(run, flags, episodes, Library(), tokens, train_sft.FULL_LR)
        return folder

    def tests(self, name: str) -> list[Stage]:
        folders = sorted(path.parent for path in (self.out / "tests" / name).glob("*/results.json"))
        return [stage for stage in map(Stage.at, folders) if stage]

    def trained(self, arm: str) -> list[Stage]:
        """The runs whose models were tested."""
        return [Stage(Path(test.flags["model"]).parent, "TrainGrpo", {}) for test in self.tests(arm)]


class Replay(sql.Sql):
    """Its expert gives these queries, one after another."""

    def __init__(self, data: Path, queries: list[str]) -> None:
        super().__init__(data)
        self.tasks("train")
        self.queries = iter(queries)

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        return lambda _: next(self.queries)


# --- Rivals with no model ---


def retrieval_alone(benchmark: sql.Sql, split: str, examples: list[Skill]) -> list[Episode]:
    """It answers with the adapted query of the nearest example. Names do not count towards nearness."""
    names = benchmark.names
    by_id = {example.id: example for example in examples}
    index = Library([Skill(each.id, sql.nameless(each.title, names), "", extra=each.extra) for each in examples])
    episodes = []
    for task in benchmark.tasks(split):
        (nearest,) = index.nearest(sql.nameless(task.goal, names), 1)
        query = sql.adapted(by_id[nearest.id], task.goal, names)
        episodes.append(Episode(task, [], success=benchmark.start(task).step(query).success))
    return episodes


def links(benchmark: sql.Sql, library: Library, episodes: list[Episode]) -> list[float]:
    """Shares of the tasks: an adapted skill answers it; such a skill was shown; it was then won; it was won without."""
    names = benchmark.names
    shares = []
    for episode in episodes:
        env = benchmark.start(episode.task)
        fitting = {each.id for each in library.live() if env.step(sql.adapted(each, episode.task.goal, names)).success}
        was_shown = not fitting.isdisjoint(episode.skill_ids)
        shares.append([bool(fitting), was_shown, was_shown and episode.success, not was_shown and episode.success])
    return [fmean(column) for column in zip(*shares, strict=True)]


# --- The table and the curves ---


def report(experiment: Experiment) -> None:
    played = {}
    for folder in sorted((experiment.out / "tests").iterdir()):
        played[folder.name] = [read_episodes(test.folder / "episodes.jsonl") for test in experiment.tests(folder.name)]
    ours = played["forging"]

    benchmark = sql.Sql(experiment.data)
    libraries = [Library.load(run.folder / "final") for run in experiment.trained("forging")]
    played["no model: forging's nearest skill"] = [
        retrieval_alone(benchmark, "test", each.live()) for each in libraries
    ]
    rows = files.read_jsonl(benchmark.folder / "train.jsonl")
    golds = [Skill(str(number), row["question"], row["sql"]) for number, row in enumerate(rows)]
    played["no model: the nearest gold query"] = [retrieval_alone(benchmark, "test", golds)] * len(ours)

    table = []
    for name, seeds in played.items():
        rates = [stats.success_rate(episodes) for episodes in seeds]
        counts = [max(reading.episodes_played(run).values()) for run in experiment.trained(name)]
        gain = "" if name == "forging" else stats.paired(seeds, ours[: len(seeds)])
        table.append([name, f"{fmean(rates):.1%}", ", ".join(f"{rate:.1%}" for rate in rates), counts, gain])
    print(tabulate(table, ["arm", "success", "by seed", "episodes in GRPO", "forging's gain over it"]))

    shares = []
    for arm in ("forging", "append"):
        by_seed = []
        for run, episodes in zip(experiment.trained(arm), played.get(arm, []), strict=True):
            library = Library.load(run.folder / "final")
            by_seed.append([len(library.live()), *(100 * share for share in links(benchmark, library, episodes))])
        shares.append([arm, *(fmean(column) for column in zip(*by_seed, strict=True))])
    headers = ["arm", "skills", "% that a skill fits", "and is shown", "and are won", "% won otherwise"]
    print("", tabulate(shares, headers, floatfmt=".1f"), sep="\n")

    lines = []
    for arm, colour in zip(HEADLINE, reading.PALETTE, strict=False):
        for run in experiment.trained(arm):
            lines.append(figures.Line(arm, colour, reading.points(run, "valid_success"), reading.episodes_played(run)))
    curves = figures.curves("GeoQuery: success on the validation questions", lines, share=True)
    (experiment.out / "curves.png").write_bytes(figures.png(curves))


def main(experiment: Experiment) -> None:
    for arm in experiment.arms:
        if arm != "ceiling" or experiment.ceiling:
            experiment.run(arm)
    if experiment.test and experiment.tests("forging"):
        report(experiment)


if __name__ == "__main__":
    main(tyro.cli(Experiment, description=__doc__))
