"""Paired differences between evaluations. Runs that differ only in their seed are pooled first, wherever they lie."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from skillforge import files, fingerprints, saved, stats
from skillforge.config import Rules, TeacherFlags
from skillforge.episodes import Episode
from skillforge.masking import without_secrets
from skillforge.runs import MAY_CHANGE
from skillforge.stages import Stage, is_complete, read_episodes
from skillforge.stats import Difference

_NO_PART_OF_A_VARIANT = {"seed", *MAY_CHANGE} - {"steps", "teacher", "teacher_model", "judge", "judge_model"}
_NO_PART_OF_A_TEST = {"model", *_NO_PART_OF_A_VARIANT} - {"precision"}
_BOOKKEEPING = {"out", "seed", "resume", "dry_run", "accept_changes", "save_every", "keep_checkpoints", "gap_warning"}
_RUNS_IN_NO_ARM = ("ablate.py", "report.py", "skillforge/reporting/")
CANNOT_DIFFER = "cannot differ"
SAME_WEIGHTS = "ended with the same weights"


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

    @cached_property
    def stages(self) -> list[Stage]:
        """In an ablation, its training and itself. Nothing elsewhere."""
        found = [Stage.at(self.folder.with_name(name)) for name in ("grpo", "test")]
        return [stage for stage in found if stage] if all(found) and self.folder.name == "test" else []


@dataclass
class Pool:
    """The evaluations of one variant."""

    by_seed: dict[Any, Evaluation] = field(default_factory=dict)

    @property
    def first(self) -> Evaluation:
        return next(iter(self.by_seed.values()))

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


def _record(stage: Stage) -> dict[str, Any]:
    """The first release wrote none."""
    path = stage.folder / fingerprints.FILE
    return files.read_json(path) if path.exists() else {}


def _inputs(stage: Stage) -> fingerprints.Inputs:
    return _record(stage).get("inputs", {})


# --- What an arm's difference from its baseline does not show ---


def _idle_flags(flags: dict[str, Any]) -> dict[str, str]:
    """The flags of train_grpo.py that have no effect beside these others, each with what it would need."""
    rules = Rules(**{field.name: flags[field.name] for field in fields(Rules) if field.name in flags})
    teacher = "parents max_failures teacher_request teacher_tries " + " ".join(
        field.name for field in fields(TeacherFlags)
    )
    cycle = f"""{teacher} forge_every promote_uses demote_below retire retire_below retire_seed_uses retire_child_uses
        max_retirements stable_above stable_uses cap max_mutations new_skills stable_z demote_z"""
    several_steps = flags.get("mini_batches", 1) * flags.get("updates_per_batch", 1) > 1
    has_a_cycle = flags.get("top_k") != 0 and flags.get("steps", 1) >= flags.get("forge_every", 1)
    needs = [  # the flags, what they need, and whether it is there
        ("clip clip_high", "--mini-batches or --updates-per-batch above 1", several_steps),
        ("gamma", "--turn-advantage", flags.get("turn_advantage")),
        ("retire_harm stable_z demote_z", "--fitness lift", rules.fitness == "lift"),
        ("demote_below stable_above retire_seed_uses retire_child_uses", "no --fitness lift", rules.fitness != "lift"),
        ("contests admit_odds drop_odds contest_groups", "--promotion contest", rules.promotion == "contest"),
        ("parents", "--promotion uses", rules.promotion == "uses"),
        ("teacher_tries", "--promotion contest, or --new-skills above 0", rules.lessons),
        ("cap max_retirements retire_seed_uses retire_child_uses", "--retire", rules.retire),
        (teacher, "--max-mutations or --new-skills above 0", rules.asks_teacher),
        (cycle, "a library that is not fixed", flags.get("library") != "fixed"),
        (f"{cycle} library", "a forging cycle: skills, and --steps of --forge-every or more", has_a_cycle),
        ("explore", "--top-k above 0", flags.get("top_k") != 0),
        ("valid_limit valid_flags", "--valid-every above 0", flags.get("valid_every")),
    ]
    return {name: need for names, need, is_met in needs if not is_met for name in names.split()}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def why_alike(own: dict[str, Any], baseline: dict[str, Any]) -> str:
    """Why two trainings with these flags must compute the same. Nothing if they can differ."""
    differing = sorted(name for name in own.keys() & baseline.keys() - _BOOKKEEPING if own[name] != baseline[name])
    idle = _idle_flags(own)
    if not set(differing) <= idle.keys() & _idle_flags(baseline).keys():
        return ""
    return ", and ".join(f"{_flag(name)} needs {idle[name]}" for name in differing) or "it has the same flags"


def _other_test(own: Stage, baseline: Stage) -> list[str]:
    """A file counts by its content, wherever it lies."""
    contents, baselines_contents = (stage.flags | _inputs(stage) for stage in (own, baseline))
    notes = []
    for name in sorted(own.flags.keys() & baseline.flags.keys() - _NO_PART_OF_A_TEST):
        if contents[name] != baselines_contents[name] and own.flags[name] != baseline.flags[name]:
            value, usual = (without_secrets(stage.flags[name], name) for stage in (own, baseline))
            notes.append(f"tested with {_flag(name)} {value}, not {usual}")
    return notes


def _other_code(own: Stage, baseline: Stage) -> list[str]:
    """The files that differ, and what changed before it was resumed. ablate.py and the report run in no arm."""
    code, usual = (_inputs(stage).get("code", {}) for stage in (own, baseline))
    if bool(code) != bool(usual):
        return ["code that cannot be compared, since a run recorded none"]
    names = sorted({name for name, _ in code.items() ^ usual.items() if not name.startswith(_RUNS_IN_NO_ARM)})
    if own.flags.get("env") == baseline.flags.get("env") and _inputs(own).get("env") != _inputs(baseline).get("env"):
        names.insert(0, own.flags["env"])
    named = ", ".join(names[:3]) + (" and more" if len(names) > 3 else "")
    changes = [f"on after a change to {change}" for change in _record(own).get("accepted_changes", [])]
    return [f"other code ({named})", *changes] if names else changes


def _weights(evaluation: Evaluation) -> dict[str, str]:
    """The digests of the model that was tested."""
    parts = _inputs(evaluation.stages[-1]).get("model", {})
    return {name: digest for name, digest in parts.items() if name.endswith((".safetensors", "its base"))}


def caveats(pool: Pool, baseline: Pool) -> list[str]:
    """Of an arm of an ablation. Its code and its test are held against those of the baseline's first seed."""
    if not all(each.stages for each in (*pool.by_seed.values(), *baseline.by_seed.values())):
        return []
    training, test = baseline.first.stages
    seeds_of = defaultdict(list)
    for evaluation in pool.by_seed.values():
        own_training, own_test = evaluation.stages
        code = _other_code(own_training, training) + _other_code(own_test, test)
        for note in dict.fromkeys(_other_test(own_test, test) + [f"ran {what}" for what in code]):
            seeds_of[note].append(str(own_training.flags.get("seed")))
    notes = []
    for note, seeds in seeds_of.items():
        notes.append(note if len(seeds) == len(pool.by_seed) else f"seed {', '.join(seeds)} {note}")
    if pool is baseline:
        return notes

    pairs = [(own, baseline.by_seed[seed]) for seed, own in pool.by_seed.items() if seed in baseline.by_seed]
    same_weights = pairs and all(_weights(own) and _weights(own) == _weights(other) for own, other in pairs)
    reason = "" if notes or not pairs else why_alike(pool.first.stages[0].flags, training.flags)
    if same_weights:
        notes.insert(0, SAME_WEIGHTS)
    return [f"{CANNOT_DIFFER}: {reason}", *notes] if reason else notes


# --- A variant against its baseline ---


Row = dict[str, Any]
Table = dict[str, Row]  # a row for each variant. The first is the baseline


def row_of(pool: Pool, baseline: Pool) -> Row:
    rates = pool.means("success")
    row = {"n": len(pool.first.episodes), "success": fmean(rates), "seeds": list(pool.by_seed), "per_seed": rates}
    row["steps"] = saved.note_in(pool.first.folder.with_name("grpo") / "final").get("step")
    if pool.reward == "score":
        row |= {"score": fmean(pool.means("score")), "score_per_seed": pool.means("score")}
    if pool is not baseline and pool.tasks & baseline.tasks:
        row["difference"] = asdict(pool.against(baseline))
    return row | {"notes": caveats(pool, baseline)}


def table_of(pools: dict[str, Pool]) -> Table:
    return {name: row_of(pool, next(iter(pools.values()))) for name, pool in pools.items()}


def in_words(row: Row) -> str:
    """Where training changed nothing, the difference gets no verdict, which would read as a finding."""
    notes = row.get("notes", [])
    difference = str(Difference(**row["difference"])) if row.get("difference") else ""
    if difference and any(note.startswith((CANNOT_DIFFER, SAME_WEIGHTS)) for note in notes):
        return f"{difference.rpartition(']')[0]}] {'; '.join(notes)}"
    return "; ".join(filter(None, [difference, *notes]))


# --- Any evaluations, wherever they lie ---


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
    differences: dict[str, str] = field(default_factory=dict)
    table: Table = field(default_factory=dict)  # if seeds were pooled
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
    elif found.pooled_as:
        found.table = table_of({name: each.pool for name, each in zip(_names(variants), variants, strict=True)})

    names = _names(variants)
    pairs = list(_pairs(variants))
    for place, baseline in pairs:
        pool = variants[place].pool
        shared = pool.tasks & variants[baseline].pool.tasks
        name = f"{names[place]} against {names[baseline]}, on {len(shared)} tasks"
        found.differences[name] = in_words(row_of(pool, variants[baseline].pool))
    for place, name in enumerate(names):
        if len(names) > 1 and not any(place in pair for pair in pairs):
            found.notes.append(f"{name} shares no task with another evaluation, so it has no paired difference")
    return found
