"""Paired differences between evaluations. Runs that differ only in their seed are pooled first, wherever they lie."""

import csv
import io
import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

from tabulate import tabulate

from skillforge import files, fingerprints, saved, stats
from skillforge.episodes import Episode
from skillforge.runs import MAY_CHANGE
from skillforge.stages import Stage, is_complete, read_episodes
from skillforge.stats import Difference

_NO_PART_OF_A_VARIANT = {"seed", *MAY_CHANGE} - {"steps", "teacher", "teacher_model", "judge", "judge_model"}


@dataclass
class Evaluation:
    folder: Path

    @cached_property
    def results(self) -> dict[str, Any]:
        return files.read_json(self.folder / "results.json")

    @cached_property
    def episodes(self) -> list[Episode]:
        return read_episodes(self.folder / "episodes.jsonl")

    @property
    def is_complete(self) -> bool:
        return (self.folder / "episodes.jsonl").exists() and is_complete(self.folder / "results.json")


@dataclass
class Pool:
    """The evaluations of one variant."""

    by_seed: dict[Any, Evaluation] = field(default_factory=dict)

    @property
    def reward(self) -> str:
        return stats.shared_reward([evaluation.results for evaluation in self.by_seed.values()])

    def means(self, reward: str) -> list[float]:
        """One for each seed."""
        played = [stats.scored(evaluation.episodes) for evaluation in self.by_seed.values()]
        return [fmean(getattr(episode, reward) for episode in episodes) for episodes in played]

    @cached_property
    def tasks(self) -> set[tuple[str, str]]:
        """Those that every seed scored. Two files of questions may use the same ids, so the goal counts too."""
        played = [stats.scored(evaluation.episodes) for evaluation in self.by_seed.values()]
        return set.intersection(*({(episode.task.id, episode.task.goal) for episode in part} for part in played))

    def against(self, baseline: "Pool") -> Difference:
        """Paired by task, and by seed too if both have the same seeds."""
        tasks = self.tasks & baseline.tasks

        def played(pool: Pool) -> list[list[Episode]]:
            parts = [pool.by_seed[seed].episodes for seed in sorted(pool.by_seed)]
            return [[episode for episode in part if (episode.task.id, episode.task.goal) in tasks] for part in parts]

        reward = self.reward if self.reward == baseline.reward else "success"
        return stats.paired(played(baseline), played(self), reward, set(self.by_seed) == set(baseline.by_seed))


def _inputs(stage: Stage) -> fingerprints.Inputs:
    record = stage.folder / fingerprints.FILE
    return files.read_json(record)["inputs"] if record.exists() else {}


def _origin(stage: Stage) -> tuple[str, tuple[int, ...]]:
    """All that made this stage what it is but for the seeds, and then those: its own and its earlier stages'."""
    made = {name: value for name, value in stage.flags.items() if name not in _NO_PART_OF_A_VARIANT}
    made |= {name: parts for name, parts in _inputs(stage).items() if name != "tasks"}
    seeds = (stage.flags.get("seed", 0),)
    for flag in ("model", "executor", "curator", "source"):
        place = stage.place_of(flag)
        earlier = Stage.at(place) if place and place.resolve() != stage.folder else None
        # A cold start that lies elsewhere is shared, and is known by its content wherever each copy of it is.
        if earlier and (stage.command == "Evaluate" or earlier.folder.resolve().parent == stage.folder.parent):
            made[flag], earlier_seeds = _origin(earlier)
            seeds += earlier_seeds
    return json.dumps([stage.command, made], sort_keys=True), seeds


@dataclass
class _Variant:
    origin: str
    named_folder: Path  # the one on the command line that holds its first run
    role: str  # that run's place in it
    pool: Pool = field(default_factory=Pool)
    labels: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        """What its runs' names share."""
        paths = [label.split("/") for label in self.labels]
        shared = [part for part in paths[0] if all(part in path for path in paths)]
        return "/".join(shared) or " + ".join(self.labels)


def _variants(named: list[Path], labelled: list[tuple[str, Stage]], pooling: bool) -> list[_Variant]:
    variants: list[_Variant] = []
    for label, stage in labelled:
        origin, seeds = _origin(stage)
        # A seed that comes twice is no second sample: it is a copy, or differs in a way that was not recorded.
        same = [variant for variant in variants if variant.origin == origin and seeds not in variant.pool.by_seed]
        if not (same and pooling):
            folder = next(folder.resolve() for folder in named if stage.folder.is_relative_to(folder.resolve()))
            same = [_Variant(origin, folder, re.sub(r"seed-\d+/", "", str(stage.folder.relative_to(folder))))]
            variants += same
        same[0].pool.by_seed[seeds] = Evaluation(stage.folder)
        same[0].labels.append(label)
    return variants


def _pairs(variants: list[_Variant]) -> Iterator[tuple[int, int]]:
    """Each variant meets the first of all, the first in its own folder, and its first namesake in another."""
    for place, variant in enumerate(variants):
        earlier = [other for other in range(place) if variants[other].pool.tasks & variant.pool.tasks]
        neighbours = [other for other in earlier if variants[other].named_folder == variant.named_folder]
        namesakes = [other for other in earlier if variants[other].role == variant.role]
        for baseline in sorted({*earlier[:1], *neighbours[:1], *namesakes[:1]}):
            yield place, baseline


@dataclass
class Comparison:
    differences: dict[str, Difference] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)  # on each pool, and each evaluation that is left out
    pooled_as: dict[Path, str] = field(default_factory=dict)  # by an evaluation's folder

    def lines(self) -> list[str]:
        return [*self.notes, *(f"{name}: {difference}" for name, difference in self.differences.items())]


def _names(variants: list[_Variant]) -> list[str]:
    names = [variant.name for variant in variants]
    if len(set(names)) == len(names):
        return names
    return [f"{variant.name} (as in {variant.labels[0]})" for variant in variants]


def compare(named: list[Path], labelled: list[tuple[str, Stage]]) -> Comparison:
    """Of the evaluations that were found in the `named` folders, each with its label."""
    found = Comparison()
    complete = []
    for label, stage in labelled:
        if Evaluation(stage.folder).is_complete:
            complete.append((label, stage))
        else:
            found.notes.append(f"{label} is not complete, and is left out")
    if len({json.dumps(_inputs(stage).get("code"), sort_keys=True) for _, stage in complete}) > 1:
        found.notes.append("These evaluations ran different versions of the code. Seeds are pooled only within one")

    variants = _variants(named, complete, pooling=True)
    for name, variant in zip(_names(variants), variants, strict=True):
        pool = variant.pool
        if len(pool.by_seed) > 1:
            mean = format(fmean(pool.means(pool.reward)), ".3f" if pool.reward == "score" else ".1%")
            found.notes.append(f"{name} pools {len(pool.by_seed)} seeds: {pool.reward} {mean}")
            found.pooled_as |= {evaluation.folder: name for evaluation in pool.by_seed.values()}
    if len(variants) == 1:  # then it is the seeds that are to be compared
        variants = _variants(named, complete, pooling=False)

    names = _names(variants)
    pairs = list(_pairs(variants))
    for place, baseline in pairs:
        pool = variants[place].pool
        shared = pool.tasks & variants[baseline].pool.tasks
        name = f"{names[place]} against {names[baseline]}, on {len(shared)} tasks"
        found.differences[name] = pool.against(variants[baseline].pool)
    for place, name in enumerate(names):
        if len(names) > 1 and not any(place in pair for pair in pairs):
            found.notes.append(f"{name} shares no task with another evaluation, so it has no paired difference")
    return found


# --- An ablation's table: in the terminal, in summary.json and in summary.csv ---


Table = dict[str, dict[str, Any]]  # a row for each variant. The first is the baseline


def table_of(pools: dict[str, Pool]) -> Table:
    baseline = next(iter(pools.values()))
    table = {}
    for name, pool in pools.items():
        first = next(iter(pool.by_seed.values()))
        rates = pool.means("success")
        row = {"n": len(first.episodes), "success": fmean(rates), "seeds": list(pool.by_seed), "per_seed": rates}
        row["steps"] = saved.note_in(first.folder.with_name("grpo") / "final").get("step")
        if pool.reward == "score":
            row |= {"score": fmean(pool.means("score")), "score_per_seed": pool.means("score")}
        if pool is not baseline and pool.tasks & baseline.tasks:
            row["difference"] = asdict(pool.against(baseline))
        table[name] = row
    return table


def summarise(out: Path, names: list[str], swept: dict[str, dict[str, str]]) -> Table:
    """Of every run that has finished in `out`, under this command line or an earlier one.

    `swept` has the flag and the value of each variant that --sweep made.
    """
    earlier = files.read_json(out / "summary.json") if (out / "summary.json").exists() else {}
    keeps_its_baseline = earlier and next(iter(earlier)) not in names
    pools = {name: Pool() for name in ([*earlier, *names] if keeps_its_baseline else [*names, *earlier])}
    tests = sorted(out.glob("*/seed-[0-9]*/test"), key=lambda test: (len(test.parent.name), test))
    for test in tests:
        seed = test.parent.name.removeprefix("seed-")
        if seed.isdecimal() and Evaluation(test).is_complete:
            pools.setdefault(test.parents[1].name, Pool()).by_seed[int(seed)] = Evaluation(test)

    table = table_of({name: pool for name, pool in pools.items() if pool.by_seed})
    for name, row in table.items():
        sweep = swept.get(name) or earlier.get(name, {}).get("sweep")
        if sweep:
            row["sweep"] = sweep
    files.write_json(out / "summary.json", table)
    files.write_text(out / "summary.csv", _as_csv(table))
    return table


def _as_csv(table: Table) -> str:
    """One header and plain numbers, as pandas, pgfplots and spreadsheets want it."""
    records = []
    for name, row in table.items():
        record = {"variant": name, **row.get("sweep", {}), "steps": row["steps"], "seeds": len(row["seeds"])}
        record["n"] = row["n"]
        for reward, by_seed in (("success", row["per_seed"]), ("score", row.get("score_per_seed", []))):
            if by_seed:
                record |= {reward: fmean(by_seed), f"{reward}_sd": stdev(by_seed) if len(by_seed) > 1 else None}
        if "difference" in row:
            difference = row["difference"]
            record |= {"baseline": next(iter(table)), "difference_in": difference["reward"]}
            record |= {"difference": difference["mean"], "low": difference["low"], "high": difference["high"]}
        records.append({key: f"{value:.6g}" if isinstance(value, float) else value for key, value in record.items()})
    text = io.StringIO()
    columns = dict.fromkeys(key for record in records for key in record)
    writer = csv.DictWriter(text, list(columns), lineterminator="\n")
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def print_table(table: Table) -> None:
    baseline, first = next(iter(table.items()))
    print(f"\n{len(first['seeds'])} seeds, {first['n']} tasks. Points against {baseline}, with a paired 95% interval.")
    lines = []
    for name, row in table.items():
        per_seed = " ".join(f"{rate:.1%}" for rate in row["per_seed"])
        score = f"score {row['score']:.3f}" if "score" in row else ""
        difference = Difference(**row["difference"]) if "difference" in row else ""
        lines.append([name, f"{row['success']:.1%}", f"({per_seed})", score, difference])
    print(tabulate(lines, tablefmt="plain", disable_numparse=True, colalign=("left", "right")))
    if any(len(row["seeds"]) == 1 for row in table.values()):
        print("With one seed, the intervals leave out how much one training run differs from another.")
