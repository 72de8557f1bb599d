"""The ALFWorld benchmark: it lists the official games as tasks, starts them, and offers an expert and drills."""

from __future__ import annotations

import json
import random
import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skillforge.benchmark import Benchmark, Expert
from skillforge.episodes import Task
from skillforge.errors import UserError
from skillforge.tasks.alfworld.drills import drill
from skillforge.tasks.alfworld.expert import Odds, Searcher
from skillforge.tasks.alfworld.folders import GAME_FILE, SPLITS, any_game, games_folder
from skillforge.tasks.alfworld.game import Game
from skillforge.tasks.alfworld.problem import Problem, read_problem, read_sentence, read_wording
from skillforge.tasks.alfworld.sweeper import Sweeper

if TYPE_CHECKING:
    from skillforge.library.skill import Skill

SLIPS = 0.07  # in a drill, the expert's chance of each mistake
WITH_SKILLS = 0.25  # in a drill, the chance of seeing skills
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


class ALFWorld(Benchmark):
    name = "alfworld"
    max_turns = 50
    valid_split = "valid_seen"
    test_split = "valid_unseen"
    seed_skills = Path(__file__).parents[2] / "seeds" / "alfworld.json"

    def __init__(self, data: Path | None = None, warm_up: str = "games") -> None:
        super().__init__(data)
        if warm_up not in ("games", "drills"):
            raise UserError(f"the option warm_up is {warm_up!r}: choose games or drills")
        self.warm_up = warm_up
        self.folder = games_folder(data)
        sample = any_game(self.folder)
        if sample is None:
            raise UserError(f"no ALFWorld games in {self.folder}: run `python envs.py download alfworld` or set --data")
        self.train_split = "train" if (self.folder / "train").is_dir() else "valid_train"
        wording = read_game(sample, lambda file: read_wording(file["pddl_domain"], file["grammar"]))
        place = wording.place_command.format(o="X", r="Y")
        commands = f"go to Y, open Y, take X from Y, {place}, clean/heat/cool X with Y, use X"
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
        if seeded:
            return drill(self.problem(seeded["game"]), int(seeded["seed"]))
        return read_game(self.folder / task_id / GAME_FILE, read_problem)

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
        if self.warm_up == "drills":
            slips = SLIPS if DRILL.fullmatch(task.id) else 0.0
            return Sweeper(task.goal, self.odds, rng, slips)
        return Searcher(task.goal, self.odds, rng)
