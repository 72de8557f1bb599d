"""One process to an --out. The lock is the operating system's, so it goes with its process, however that ends."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from skillforge.errors import UserError

LOCK = ".lock"


def take_lock(folder: Path) -> BaseFileLock:
    """It is held for as long as the caller keeps the result. A process may take its own lock again."""
    lock = FileLock(folder.resolve() / LOCK, is_singleton=True, thread_local=False)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"--out {folder} is in use by another process: let that end, or name a new folder") from None
    except OSError as error:  # a folder that is read-only, or a network drive without locks
        print(f"warning: cannot lock {folder} ({error.strerror}), so a second process there would go unnoticed")
    return lock
