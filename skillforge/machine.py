"""What a machine with an NVIDIA GPU must have, and what to do when it has not.

run.sh runs this file before anything is installed, so it imports only the standard library.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from itertools import takewhile
from pathlib import Path

OLDEST_DRIVER = 580  # for CUDA 13, which the pinned torch and vLLM are built with
MAIN_MEMORY = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")  # bytes


def gpus() -> list[str]:
    """The GPUs that CUDA will see, named as in CUDA_VISIBLE_DEVICES. By nvidia-smi, since torch is slow to load."""
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False).stdout
    numbers = re.findall(r"^GPU (\d+)", listing, re.MULTILINE)
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return numbers

    def exists(name: str) -> bool:
        return name in numbers or (name.startswith(("GPU-", "MIG-")) and name in listing)

    named = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]
    return list(takewhile(exists, named))  # CUDA reads the list up to its first wrong entry


def driver() -> str | None:
    """The NVIDIA driver's version, if there is a GPU that the user has not hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    versions = result.stdout.split()  # one for each GPU
    return versions[0] if result.returncode == 0 and versions else None


def driver_fault() -> str | None:
    version = driver() or ""
    major = version.split(".")[0]
    if major.isdecimal() and int(major) < OLDEST_DRIVER:
        return (
            f"the NVIDIA driver is {version}, and the pinned torch needs {OLDEST_DRIVER} or later: "
            "update the driver, or see docs/gpus.md for a torch that suits this one"
        )
    return None


def compiler_fault() -> str | None:
    """Triton, which vLLM uses, builds a small C module when it starts. This looks where Triton does."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "vLLM needs a C compiler: install gcc (apt install build-essential), or name yours in CC"
    headers = sysconfig.get_path("include", sysconfig.get_default_scheme().replace("posix_local", "posix_prefix"))
    if not Path(headers, "Python.h").exists():
        package = f"python3.{sys.version_info.minor}-dev"
        return f"vLLM needs Python's headers, and {headers} has no Python.h: install them (apt install {package})"
    return None


def put_programs_on_path() -> None:
    """vLLM runs ninja, which pip puts beside this Python. Nobody need have activated that environment."""
    programs = sysconfig.get_path("scripts")
    if programs not in os.get_exec_path():
        os.environ["PATH"] = os.pathsep.join([programs, *os.get_exec_path()])


if __name__ == "__main__" and driver():
    for fault in (driver_fault(), compiler_fault()):
        if fault:
            print(f"warning: {fault}", file=sys.stderr)
