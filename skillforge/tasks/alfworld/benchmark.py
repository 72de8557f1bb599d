"""The ALFWorld benchmark: it lists the official games as tasks, starts them, and offers an expert and drills.

The games lie in json_2.1.1/<split>/<task>/<trial>/game.tw-pddl, where `download` puts them.
"""

from __future__ import annotations

import io
import json
import os
import random
import re
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import pooch

from skillforge import files
from skillforge.benchmark import Attempt, Benchmark, Expert
from skillforge.episodes import Task, Unavailable, UserError
from skillforge.skills import Skill
from skillforge.tasks.alfworld import searches
from skillforge.tasks.alfworld.drills import Follower, Sweeper, drill, hide_on_the_way, write_advice
from skillforge.tasks.alfworld.expert import Odds, Searcher, kind
from skillforge.tasks.alfworld.game import Game, Problem, read_problem, read_sentence, read_wording

GAMES_FOLDER = "json_2.1.1"
GAME_FILE = "game.tw-pddl"
SPLITS = ("train", "valid_train", "valid_seen", "valid_unseen")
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


def games_folder(data: Path | None) -> Path:
    """Where the splits are, or will be after a download."""
    folder = Path(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
    if (folder / GAMES_FOLDER).is_dir():
        return folder / GAMES_FOLDER
    if folder.name == GAMES_FOLDER or any_game(folder):
        return folder
    return folder / GAMES_FOLDER


def any_game(folder: Path) -> Path | None:
    for split in SPLITS:
        for path in folder.glob(f"{split}/*/*/{GAME_FILE}"):
            return path
    return None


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
    seed_skills: Path = Path(__file__).with_name("skills.json")

    def __init__(self, data: Path | None = None, warm_up: str = "games") -> None:
        super().__init__(data)
        if warm_up not in ("games", "drills", "advice"):
            raise UserError(f"the option warm_up is {warm_up!r}: choose games, drills or advice")
        self.warm_up = warm_up
        self.folder = games_folder(data)
        sample = any_game(self.folder)
        if sample is None:
            remedy = "run `python envs.py download alfworld` or set --data"
            raise Unavailable(f"no ALFWorld games in {self.folder}: {remedy}")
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

    def read_action(self, reply: str, finished: bool = True) -> str | None:
        """The official engine knows only lower case, so SkillRL lower-cases each reply for it."""
        return super().read_action(reply.lower(), finished)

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

    def sum_up(self, tasks: Sequence[Sequence[Attempt]]) -> str:
        return searches.sum_up(tasks)

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        seeded = DRILL.fullmatch(task.id)
        slips = SLIPS if seeded else 0.0
        if self.warm_up == "advice":
            seed = int(seeded["seed"]) if seeded else rng.getrandbits(32)
            return Follower(task.goal, skills, self.place_command, seed, slips)
        if self.warm_up == "drills":
            return Sweeper(task.goal, self.odds, rng, slips)
        return Searcher(task.goal, self.odds, rng)


# --- Downloading the games ---

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"


MAX_BYTES = 2 * 10**9  # for the archive, and again for the games in it


class _LimitedFile(io.FileIO):
    """So that a wrong URL cannot fill the disk."""

    def write(self, chunk: Any) -> int:
        if self.tell() + len(chunk) > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
        return super().write(chunk)


def unpack(archive: Path, folder: Path) -> None:
    """Only the game files, whatever folder the archive wraps them in."""
    with zipfile.ZipFile(archive) as zipped:
        games = [member for member in zipped.infolist() if member.filename.endswith(f"/{GAME_FILE}")]
        if sum(member.file_size for member in games) > MAX_BYTES:
            raise ValueError(f"it unpacks to over the limit of {MAX_BYTES:,} bytes")
        for member in games:
            parts = PurePosixPath(member.filename).parts[-4:]  # split, task, trial, file
            if len(parts) == 4 and parts[0] in SPLITS:
                member.filename = "/".join(parts)
                zipped.extract(member, folder)  # `extract` keeps every path inside the folder
    if any_game(folder) is None:
        raise ValueError("it holds no games")


def download(data: Path | None = None, url: str = GAMES_URL) -> Path:
    """Fetch the official games, unless the folder has games already, and return the folder."""
    folder = games_folder(data)
    if any_game(folder):
        return folder
    if folder.is_dir() and any(folder.iterdir()):
        raise UserError(f"{folder} holds other files and no games: give another folder with --data")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        # Unpacking beside the target lets one rename make the games appear whole or not at all.
        with tempfile.TemporaryDirectory(prefix=".download-", dir=folder.parent) as scratch:
            archive = Path(scratch, "games.zip")
            staged = Path(scratch, GAMES_FOLDER)
            with _LimitedFile(archive, "w") as file:
                pooch.HTTPDownloader(progressbar=sys.stderr.isatty(), timeout=60)(url, file, pooch=None)
            unpack(archive, staged)
            staged.rename(folder)
    except (OSError, ValueError, zipfile.BadZipFile, zlib.error) as error:
        remedy = f"try again, or unzip it into {folder.parent} by hand"
        raise UserError(f"could not download {url} ({error}): {remedy}") from error
    return folder
