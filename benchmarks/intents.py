"""`seed` and `evolve` against GEPA and against retrieved examples, on a file of questions with labels.

    pip install gepa
    python -m benchmarks.intents --data FOLDER --model URL --teacher URL --out runs/intents --resume

All arms share the agent, its prompt and its reader of answers. Each makes its choices on the validation file, and then
plays the test file once. Whatever is finished is kept, so the command can be run again.
"""

from dataclasses import dataclass, fields, replace
from statistics import fmean
from typing import Any

import envs
from forge import run_evolve, run_seed
from skillforge import Episode, Library, Skill, Task, as_prompt, files, saved, stats
from skillforge.benchmark import choose_tasks
from skillforge.chat import ask_all, connect_teacher, frozen_agent
from skillforge.config import launch, prompt_form
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.rollout import play_each_once, require_complete
from skillforge.stages import read_episodes
from skillforge.stats import derive_seed
from skillforge.teacher import TEMPERATURE


@dataclass(kw_only=True)
class Intents(Evolve):
    env: str = "answers"
    env_options: tuple[str, ...] = ("question=text", "answer=category")
    think: bool = False
    temperature: float = 0.0
    max_reply_tokens: int = 16
    teacher_tokens: int = 80
    steps: int = 20
    group_size: int = 2
    stable_uses: int = 8
    max_failures: int = 2


SEED_EPISODES = 48
OUR_PLACES = (1, 3)
GEPA_REPLY_TOKENS = 400  # it writes a whole prompt, and not one rule


def as_flags(kind: Any, flags: Intents, **changes: Any) -> Any:
    shared = {field.name: getattr(flags, field.name) for field in fields(kind) if hasattr(flags, field.name)}
    return kind(**shared | {"resume": True} | changes)


class Arms:
    def __init__(self, flags: Intents) -> None:
        self.flags = flags
        self.form = prompt_form(flags, flags.model, flags.env)
        self.benchmark = envs.from_flags(flags)
        self.player, _ = frozen_agent(flags, self.form, self.benchmark)
        self.rows: dict[str, Any] = {}
        self.tests: dict[str, list[Episode]] = {}
        self.validation: dict[str, float] = {}

    def play(self, name: str, split: str, library: Library, **changes: Any) -> list[Episode]:
        tasks = choose_tasks(self.benchmark, split, self.flags.limit)
        path = self.flags.out / "arms" / f"{split}-{name}.jsonl"
        if not path.exists():
            form = replace(self.form, **changes)
            episodes = play_each_once(self.benchmark, tasks, library, self.player, form, self.flags.seed)
            require_complete(episodes, self.flags.max_error_share)
            files.write_jsonl(path, map(Episode.readable, episodes))
        return read_episodes(path)

    def validate(self, name: str, library: Library, top_k: int) -> float:
        key = f"{name}-{top_k}"
        self.validation[key] = stats.success_rate(self.play(key, "valid", library, top_k=top_k))
        print(f"valid {key}: {self.validation[key]:.1%}", flush=True)
        return self.validation[key]

    def length(self, library: Library, top_k: int) -> float:
        """The characters that the library adds to a prompt."""
        tasks = self.benchmark.tasks("valid")
        return fmean(len(as_prompt(library.retrieve(task, top_k), task.goal)) for task in tasks)

    def add(self, name: str, episodes: list[Episode], characters: float, **facts: Any) -> None:
        self.tests[name] = episodes
        self.rows[name] = stats.with_interval(episodes) | {"characters": round(characters)} | facts
        print(f"test {name}: {self.rows[name]['success']:.1%}", flush=True)

    def retrieval_alone(self, library: Library) -> float:
        """How often the first skill's label is right: what a program would get without asking the agent."""
        tasks = choose_tasks(self.benchmark, "test", self.flags.limit)
        return fmean(self.benchmark.start(task).step(library.retrieve(task, 1)[0].title).success for task in tasks)


def ours(arms: Arms) -> int:
    """Returns the agent's calls, but for those on the test file."""
    flags = arms.flags
    run_seed(as_flags(Seed, flags, out=flags.out / "seed", episodes=SEED_EPISODES))
    seeded = Library.load(flags.out / "seed")
    top_k = max(OUR_PLACES, key=lambda places: arms.validate("seeded", seeded, places))
    out = flags.out / "evolve"
    run_evolve(as_flags(Evolve, flags, out=out, skills=flags.out / "seed" / saved.LIBRARY, top_k=top_k))

    comparison = files.read_json(out / "comparison.json")
    last = f"after-{comparison['steps']:06d}" if comparison["accepted"] else "before"
    evolved = Library.load(out)
    arms.add("no skills", read_episodes(out / "no-skills.jsonl"), 0)
    arms.add("seed", read_episodes(out / "before.jsonl"), arms.length(seeded, top_k), top_k=top_k)
    facts = {"top_k": top_k, "retrieval_alone": arms.retrieval_alone(evolved)}
    arms.add("ours", read_episodes(out / f"{last}.jsonl"), arms.length(evolved, top_k), **facts)

    validations = (len(OUR_PLACES) + 2) * len(choose_tasks(arms.benchmark, "valid", flags.limit))
    return SEED_EPISODES + validations + comparison["steps"] * flags.tasks_per_step * flags.group_size


def rules_alone(arms: Arms) -> None:
    seeded = Library.load(arms.flags.out / "seed")
    rules = replace(seeded, skills=[replace(skill, extra={}) for skill in seeded.skills])
    top_k = max(OUR_PLACES, key=lambda places: arms.validate("rules", rules, places))
    episodes = arms.play("rules", "test", rules, top_k=top_k)
    arms.add("seed, without examples", episodes, arms.length(rules, top_k), top_k=top_k)


def retrieved_examples(arms: Arms) -> None:
    """Each training question is an entry. It is worded plainly, or as ours are: whichever validates better."""
    libraries = {
        "plain": Library(extra={"retrieval": "relevance"}),
        "worded": Library(extra={"retrieval": "relevance"}),
    }
    for task in arms.benchmark.tasks("train"):
        label = str(arms.benchmark.right_answer(task))
        example = {"examples": [{"task": task.goal, "answer": label}]}
        libraries["plain"].skills.append(Skill(task.id, label, task.goal))
        worded = Skill(task.id, label, f"Answer {label} to tasks like the example.", extra=example)
        libraries["worded"].skills.append(worded)

    choices = [("plain", 1), ("plain", 2), ("plain", 3), ("worded", 1), ("worded", 2)]
    valid = {(form, top_k): arms.validate(form, libraries[form], top_k) for form, top_k in choices}
    lengths = {(form, top_k): arms.length(libraries[form], top_k) for form, top_k in choices}
    best = max(choices, key=valid.__getitem__)
    as_long = min(choices, key=lambda choice: abs(lengths[choice] - arms.rows["ours"]["characters"]))
    for name, (form, top_k) in {"BM25 examples, best": best, "BM25 examples, as long as ours": as_long}.items():
        episodes = arms.play(f"{form}-{top_k}", "test", libraries[form], top_k=top_k)
        alone = arms.retrieval_alone(libraries[form])
        arms.add(name, episodes, lengths[form, top_k], top_k=top_k, form=form, retrieval_alone=alone)


def optimised_prompt(arms: Arms, calls: int) -> str:
    """GEPA rewrites the system prompt, with its own defaults. Half of the validation file leaves it more candidates."""
    import gepa
    from gepa.adapters.default_adapter.default_adapter import EvaluationResult

    flags = arms.flags
    candidate = flags.out / "gepa-candidate.txt"
    form = replace(arms.form, system_prompt=candidate)
    teacher = connect_teacher(flags, model_flags=flags)
    train = arms.benchmark.tasks("train")
    valid = choose_tasks(arms.benchmark, "valid", flags.limit)[::2]
    by_goal = {task.goal: task for task in train + valid}

    def as_data(tasks: list[Task]) -> list[Any]:
        return [{"input": task.goal, "answer": "", "additional_context": {}} for task in tasks]

    def agent(messages: Any) -> str:
        files.write_text(candidate, messages[0]["content"])
        task = by_goal[messages[1]["content"]]
        (episode,) = play_each_once(arms.benchmark, [task], Library(), arms.player, form, flags.seed)
        return episode.turns[0].action or episode.turns[0].reply

    def judge(data: Any, reply: str) -> Any:
        step = arms.benchmark.start(by_goal[data["input"]]).step(reply)
        return EvaluationResult(float(step.success), f"{'Right' if step.success else 'Wrong'}. {step.feedback}")

    def reflect(request: Any) -> str:
        seeds = [derive_seed(flags.seed, "gepa", request)]
        return ask_all(teacher.chat, "teacher", [request], seeds, GEPA_REPLY_TOKENS, TEMPERATURE)[0].text

    result = gepa.optimize(
        {"system_prompt": arms.benchmark.instructions},
        as_data(train),
        as_data(valid),
        task_lm=agent,
        evaluator=judge,
        reflection_lm=reflect,
        max_metric_calls=calls,
        run_dir=str(flags.out / "gepa"),
        seed=flags.seed,
    )
    return result.best_candidate["system_prompt"]


def with_gepa(arms: Arms, calls: int) -> None:
    path = arms.flags.out / "gepa.txt"
    if not path.exists():
        files.write_text(path, optimised_prompt(arms, calls))
    episodes = arms.play("gepa", "test", Library(), system_prompt=path)
    arms.add("GEPA", episodes, len(files.read_text(path)), calls=calls)


def main(flags: Intents) -> None:
    arms = Arms(flags)
    calls = ours(arms)
    retrieved_examples(arms)
    with_gepa(arms, calls)
    rules_alone(arms)
    for name, row in arms.rows.items():
        row["ours_minus_this"] = str(stats.paired([arms.tests[name]], [arms.tests["ours"]]))
        interval = "[{:.1%}, {:.1%}]".format(*row["interval"])
        print(
            f"{name:<32} {row['success']:6.1%} {interval} {row['characters']:>5} characters  {row['ours_minus_this']}"
        )
    files.write_json(flags.out / "arms.json", {"test": arms.rows, "validation": arms.validation, "calls": calls})


if __name__ == "__main__":
    launch({Intents: main}, __doc__)
