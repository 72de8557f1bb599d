"""Downloading and unpacking the archive of ALFWorld's official games."""

import http.client
import tempfile
import urllib.request
import zipfile
import zlib
from pathlib import Path, PurePosixPath

from skillforge.episodes import UserError
from skillforge.tasks.alfworld.folders import GAME_FILE, GAMES_FOLDER, SPLITS, any_game, games_folder

GAMES_URL = "https://github.com/alfworld/alfworld/releases/download/0.4.0/json_2.1.2_tw-pddl.zip"
MAX_BYTES = 2 * 10**9  # for the archive, and again for the games in it


def fetch(url: str, archive: Path) -> None:
    with urllib.request.urlopen(url, timeout=60) as response, archive.open("wb") as file:
        while True:
            chunk = response.read(2**20)
            if not chunk:
                return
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
            archive = Path(scratch, "games.zip")
            staged = Path(scratch, GAMES_FOLDER)
            fetch(url, archive)
            unpack(archive, staged)
            staged.rename(folder)
    except (OSError, ValueError, http.client.HTTPException, zipfile.BadZipFile, zlib.error) as error:
        remedy = f"try again, or unzip it into {folder.parent} by hand"
        raise UserError(f"could not download {url} ({error}): {remedy}") from error
    return folder
