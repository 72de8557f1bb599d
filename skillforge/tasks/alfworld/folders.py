"""Where ALFWorld's game files lie: json_2.1.1/<split>/<task>/<trial>/game.tw-pddl."""

import os
from pathlib import Path

GAMES_FOLDER = "json_2.1.1"
GAME_FILE = "game.tw-pddl"
SPLITS = ("train", "valid_train", "valid_seen", "valid_unseen")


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
