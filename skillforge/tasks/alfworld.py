"""ALFWorld: household tasks in text. Finds, lists and downloads the official games, which alfworld_game.py plays."""

from __future__ import annotations

import http.client
import json
import os
import random
import re
import tempfile
import urllib.request
import zipfile
import zlib
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from skillforge.episodes import Benchmark, Expert, Task
from skillforge.errors import UserError
from skillforge.tasks.alfworld_drills import drill
from skillforge.tasks.alfworld_expert import Odds, Searcher
from skillforge.tasks.alfworld_game import Game, Problem, read_problem, read_sentence, read_wording
from skillforge.tasks.alfworld_sweeper import Sweeper

if TYPE_CHECKING:
    from skillforge.skills import Skill

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
MAX_BYTES = 2 * 10**9  # for the archive, and again for the games in it
GAMES_FOLDER, GAME_FILE = "json_2.1.1", "game.tw-pddl"
SLIPS, WITH_SKILLS = 0.07, 0.25  # in a drill: the expert's chance of each mistake, and the chance of seeing skills
SPLITS = ("train", "valid_train", "valid_seen", "valid_unseen")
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


def games_folder(data: Path | None) -> Path:
    """Where the splits are, or will be after a download."""
    folder = Path(data or os.environ.get("ALFWORLD_DATA") or "~/.cache/alfworld").expanduser()
    if (folder / GAMES_FOLDER).is_dir():
        return folder / GAMES_FOLDER
    return folder if folder.name == GAMES_FOLDER or any_game(folder) else folder / GAMES_FOLDER


def any_game(folder: Path) -> Path | None:
    return next((path for split in SPLITS for path in folder.glob(f"{split}/*/*/{GAME_FILE}")), None)


class ALFWorld(Benchmark):
    name = "alfworld"
    max_turns = 50
    valid_split, test_split = "valid_seen", "valid_unseen"
    seed_skills = Path(__file__).parent.parent / "seeds" / "alfworld.json"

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
            task_type = TASK_TYPES.get(path.parent.parent.name.split("-")[0])
            if task_type is None or "movable" in task_id or "Sliced" in task_id:  # as the official loader does
                continue
            goal = read_game(path, lambda file: file.get("solvable") and read_sentence(file["grammar"]))
            if goal:
                tasks.append(Task(task_id, goal, task_type))
        if not tasks:
            remedy = "run `python envs.py download alfworld` with a new --data folder"
            raise UserError(f"{self.folder / split} has no solvable games: {remedy}")
        return tasks

    def load_problem(self, task_id: str) -> Problem:
        if seeded := DRILL.fullmatch(task_id):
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
        task_type = rng.choice(sorted({str(task.type) for task in self.training_tasks}))  # rare types get their share
        game = rng.choice([task for task in self.training_tasks if task.type == task_type])
        name = f"drill-{rng.getrandbits(32)}/{game.id}"
        return Task(name, self.problem(name).sentence, game.type), None if rng.random() < WITH_SKILLS else []

    @cached_property
    def odds(self) -> Odds:
        """Where things tend to be. Counted on training games only, so that held-out rooms teach nothing."""
        odds = Odds()
        for task in self.training_tasks:
            facts = self.problem(task.id).facts
            odds.count_room([receptacle for receptacle, _ in facts["receptacleatlocation"]], facts["inreceptacle"])
        return odds

    def expert(self, task: Task, skills: Sequence[Skill], rng: random.Random) -> Expert:
        if self.warm_up == "drills":
            return Sweeper(task.goal, self.odds, rng, SLIPS if DRILL.fullmatch(task.id) else 0.0)
        return Searcher(task.goal, self.odds, rng)


def fetch(url: str, archive: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
        while chunk := response.read(1 << 20):
            file.write(chunk)
            if file.tell() > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")


def unpack(archive: Path, folder: Path) -> None:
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
            archive, staged = Path(scratch, "games.zip"), Path(scratch, GAMES_FOLDER)
            fetch(url, archive)
            unpack(archive, staged)
            staged.rename(folder)
    except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        remedy = f"try again, or unzip it into {folder.parent} by hand"
        raise UserError(f"could not download {url} ({error}): {remedy}") from error
    return folder
