"""Starting Python for one command, and passing signals on to it."""

import functools
import os
import signal
import subprocess
import sys

from skillforge.recipes import one_process

STOPPED = 128 + signal.SIGTERM

# glibc hands large blocks back to the system at once, and on a CPU a step then spends much of its time on page faults.
_KEEP_FREED_MEMORY = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000"


@functools.cache
def count_gpus() -> int:
    """By nvidia-smi, because asking torch would load it."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    except OSError:
        return 0
    return sum(line.startswith("GPU") for line in listing.stdout.splitlines())


def run(arguments: list[str], quiet: bool = False) -> None:
    """`python ARGUMENTS`. If it fails, it has said why, and the recipe ends with its status."""
    result = execute(arguments, quiet)
    if result.returncode != 0:
        sys.exit(result.returncode)


def execute(arguments: list[str], quiet: bool = False, keep_errors: bool = False) -> subprocess.CompletedProcess[str]:
    """SIGTERM and Ctrl-C are passed on as SIGTERM. The command is given time to save, and then the recipe ends."""
    if one_process.is_on():
        return one_process.execute(arguments, quiet, keep_errors)
    child: subprocess.Popen[str] | None = None
    stopped = False

    def pass_on(*_: object) -> None:
        nonlocal stopped
        stopped = True
        if child is not None:
            child.terminate()

    sys.stdout.flush()  # in a log file, our lines must come before the command's
    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        child = subprocess.Popen(
            [sys.executable, *arguments],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL if quiet else None,
            stderr=subprocess.PIPE if keep_errors else None,
            text=True,
            env=_environment(),
            preexec_fn=_ignore_ctrl_c,
        )
        if stopped:  # the signal came while it was starting
            child.terminate()
        _, errors = child.communicate()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stopped:
        sys.exit(STOPPED)

    status = child.returncode
    if status < 0:  # a signal killed it, which a shell reports as 128 and the signal's number
        status = 128 - status
    return subprocess.CompletedProcess(arguments, status, stderr=errors)


def _ignore_ctrl_c() -> None:
    """The terminal sends it to the command too, which would die with a traceback if it were still loading."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


def _environment() -> dict[str, str]:
    environment = dict(os.environ)
    if count_gpus() == 0 and not environment.get("GLIBC_TUNABLES"):
        environment["GLIBC_TUNABLES"] = _KEEP_FREED_MEMORY
    return environment
