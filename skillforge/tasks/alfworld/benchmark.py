"""The ALFWorld benchmark: it lists the official games as tasks, starts them, and offers an expert and drills."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from skillforge import files
from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Task, UserError
from skillforge.skills import Skill
from skillforge.tasks.alfworld.advice import write_advice
from skillforge.tasks.alfworld.drills import drill
from skillforge.tasks.alfworld.expert import Odds, Searcher, kind
from skillforge.tasks.alfworld.folders import GAME_FILE, SPLITS, any_game, games_folder
from skillforge.tasks.alfworld.follower import Follower, hide_on_the_way
from skillforge.tasks.alfworld.game import Game
from skillforge.tasks.alfworld.problem import Problem, read_problem, read_sentence, read_wording
from skillforge.tasks.alfworld.sweeper import Sweeper

SLIPS = 0.07  # in a drill, the expert's chance of each mistake
WITH_SKILLS = 0.25  # in a drill, the chance of seeing skills
_ADVICE_WITH_SKILLS = 0.9  # the same under warm_up=advice
_SKILLS_IN_A_DRILL = 4
DRILL = re.compile(r"drill-(?P<seed>\d+)/(?P<game>.+)")  # its task's id
TASK_TYPES = {  # how a task folder's name begins
    "pick_and_place_simple": "pick_and_place",
    "look_at_obj_in_light": "look_at_obj_in_light",
    "pick_clean_then_place_in_recep": "clean",
    "pick_heat_then_place_in_recep": "heat",
    "pick_cool_then_place_in_recep": "cool",
    "pick_two_obj_and_place": "pick_two",
}


def read_game(path: Path, reader: Callable[[dict[str, Any]], Any]) -> Any:
    """Apply `reader` to a game file, and turn whatever is wrong with the file into one line."""
    try:
        return reader(json.loads(path.read_bytes()))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        remedy = "delete it, or run `python envs.py download alfworld` with a new --data folder"
        raise UserError(f"{path} is not a readable game ({cause}): {remedy}") from error


def _goal_if_solvable(file: dict[str, Any]) -> str | None:
    if not file.get("solvable"):
        return None
    return read_sentence(file["grammar"])


def _kinds_of_place(problem: Problem) -> list[str]:
    return sorted({kind(receptacle) for receptacle, _ in problem.facts["receptacleatlocation"]})


class ALFWorld(Benchmark):
    name = "alfworld"
    max_turns = 50
    valid_split = "valid_seen"
    test_split = "valid_unseen"
    seed_skills: Path = Path(__file__).parents[2] / "seeds" / "alfworld.json"

    def __init__(self, data: Path | None = None, warm_up: str = "games") -> None:
        super().__init__(data)
        if warm_up not in ("games", "drills", "advice"):
            raise UserError(f"the option warm_up is {warm_up!r}: choose games, drills or advice")
        self.warm_up = warm_up
        self.folder = games_folder(data)
        sample = any_game(self.folder)
        if sample is None:
            raise UserError(f"no ALFWorld games in {self.folder}: run `python envs.py download alfworld` or set --data")
        self.train_split = "train" if (self.folder / "train").is_dir() else "valid_train"
        wording = read_game(sample, lambda file: read_wording(file["pddl_domain"], file["grammar"]))
        self.place_command = wording.place_command.format(o="X", r="Y")
        commands = f"go to Y, open Y, take X from Y, {self.place_command}, clean/heat/cool X with Y, use X"
        self.instructions = f"Do the household task. Commands: {commands}."
        self.problem = lru_cache(maxsize=256)(self.load_problem)  # a group plays the same game several times

    def tasks(self, split: str) -> list[Task]:
        present = [name for name in SPLITS if (self.folder / name).is_dir()]
        if split not in present:
            raise UserError(f"{self.folder} has no split {split!r}: choose one of {', '.join(present)}")
        tasks = []
        for path in sorted(self.folder.glob(f"{split}/*/*/{GAME_FILE}")):
            task_id = path.parent.relative_to(self.folder).as_posix()
            task_folder = path.parents[1].name
            task_type = TASK_TYPES.get(task_folder.split("-")[0])
            if task_type is None or "movable" in task_id or "Sliced" in task_id:  # as the official loader does
                continue
            goal = read_game(path, _goal_if_solvable)
            if goal:
                tasks.append(Task(task_id, goal, task_type))
        if not tasks:
            remedy = "run `python envs.py download alfworld` with a new --data folder"
            raise UserError(f"{self.folder / split} has no solvable games: {remedy}")
        return tasks

    def load_problem(self, task_id: str) -> Problem:
        seeded = DRILL.fullmatch(task_id)
        if not seeded:
            return read_game(self.folder / task_id / GAME_FILE, read_problem)
        seed = int(seeded["seed"])
        problem = drill(self.problem(seeded["game"]), seed)
        if self.warm_up == "advice":
            return hide_on_the_way(problem, self._drill_skills(task_id, problem), seed)
        return problem

    def _drill_skills(self, task_id: str, problem: Problem) -> list[Skill]:
        """Seed skills that fit the drill's type, with random advice in the place of up to two of them."""
        rng = random.Random(task_id)
        task_type = TASK_TYPES[task_id.split("/")[2].split("-")[0]]
        fitting = [skill for skill in self._seeds if skill.task_type in (None, task_type)]
        skills = rng.sample(fitting, _SKILLS_IN_A_DRILL)
        titles = [skill.title for skill in self._seeds]
        for position in rng.sample(range(len(skills)), rng.choice((0, 1, 1, 1, 1, 1, 2))):
            skills[position] = write_advice(_kinds_of_place(problem), self._all_kinds_of_place, titles, rng)
        return skills if rng.random() < _ADVICE_WITH_SKILLS else []

    @cached_property
    def _seeds(self) -> list[Skill]:
        return [Skill(**record) for record in files.read_json(self.seed_skills)["skills"]]

    @cached_property
    def _all_kinds_of_place(self) -> list[str]:
        return sorted({place for task in self.training_tasks for place in _kinds_of_place(self.problem(task.id))})

    def start(self, task: Task) -> Game:
        return Game(self.problem(task.id))

    @cached_property
    def training_tasks(self) -> list[Task]:
        return self.tasks(self.train_split)

    def practice(self, rng: random.Random) -> tuple[Task, list[Skill] | None] | None:
        if self.warm_up == "games":
            return None
        task_types = sorted({str(task.type) for task in self.training_tasks})
        task_type = rng.choice(task_types)  # the type first, so that rare types get their share
        games = [task for task in self.training_tasks if task.type == task_type]
        game = rng.choice(games)
        name = f"drill-{rng.getrandbits(32)}/{game.id}"
        task = Task(name, self.problem(name).sentence, game.type)
        if self.warm_up == "advice":
            return task, self._drill_skills(name, self.problem(name))
        if rng.random() < WITH_SKILLS:
            return task, None  # None stands for the library's skills
        return task, []

    @cached_property
    def odds(self) -> Odds:
        """Where things tend to be. Counted on training games only, so that held-out rooms teach nothing."""
        odds = Odds()
        for task in self.training_tasks:
            facts = self.problem(task.id).facts
            receptacles = [receptacle for receptacle, _ in facts["receptacleatlocation"]]
            odds.count_room(receptacles, facts["inreceptacle"])
        return odds

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        seeded = DRILL.fullmatch(task.id)
        slips = SLIPS if seeded else 0.0
        if self.warm_up == "advice":
            seed = int(seeded["seed"]) if seeded else rng.getrandbits(32)
            return Follower(task.goal, skills, self.place_command, seed, slips)
        if self.warm_up == "drills":
            return Sweeper(task.goal, self.odds, rng, slips)
        return Searcher(task.goal, self.odds, rng)
