"""Fingerprints of what a run reads, so that --resume can say what has changed. Only contents count, never dates.

An input's fingerprint has a digest for each of its parts: the files of a folder, or "" for the input as a whole.
"""

import codecs
import hashlib
import os
import shutil
import subprocess
from collections import defaultdict
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

from skillforge import api, files, saved
from skillforge.benchmark import Benchmark
from skillforge.episodes import UserError
from skillforge.masking import hide_secrets

Parts = dict[str, str]
Inputs = dict[str, Parts]  # by the name of a flag, or one of _NO_FLAGS

CHECKOUT = Path(__file__).resolve().parents[1]
CODE = ("code", "env")  # the inputs whose change does not stop a resumed run
FILE = "inputs.json"
WHOLE_BYTES = 128 * 2**20  # of one input, the smallest files are read whole until this is spent,
SAMPLED_BYTES = 16 * 2**20  # and the others share this, in blocks that are spread evenly over each
_BLOCK = 4096
_MOST_FILES = 100_000  # of a folder. Those that come later by name are not looked at
_MOST_PARTS = 100  # a folder with more entries has one digest
_OUTPUTS = ("out", "tags")
_MODELS = {"model": "api_model", "executor": "api_model", "curator": "curator_model", "embedder": ""}  # -> its name
_NO_FLAGS = {
    "code": "the code",
    "corpus": "the corpus",
    "seed_skills": "the benchmark's seed skills",
    "tasks": "the benchmark's tasks",
}


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _file_digest(path: Path, blocks: int | None = None) -> str:
    """Of the whole file, however an editor ends its lines. Or of its size and so many blocks, first and last too."""
    try:
        if blocks is None:
            return _digest(path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n"))
        size = path.stat().st_size
        pieces = [str(size).encode()]
        with path.open("rb", buffering=0) as file:
            for number in range(blocks):
                file.seek(max(size - _BLOCK, 0) * number // (blocks - 1))
                pieces.append(file.read(_BLOCK))
        return _digest(b"".join(pieces))
    except OSError:
        return "unreadable"


def _is_litter(name: str) -> bool:
    """What gathers in a folder while it is in use."""
    is_report = name.startswith("report") and name.endswith((".html", ".png", "-figures"))
    return is_report or name.startswith(".") or name.endswith(("__pycache__", ".log", ".out"))


def _is_no_input(folder: Path) -> bool:
    return _is_litter(folder.name) or os.path.exists(folder / files.LOCK) or bool(saved.config_of(folder))


def _of_files(paths: list[Path], folder: Path) -> Parts:
    """A part for each entry of the folder. If the folder is itself the one file, that part is ""."""
    sizes = {path: path.stat().st_size for path in paths if os.path.isfile(path)}  # reading a pipe would empty it
    digests = {}
    spent = 0
    for path in sorted(sizes, key=lambda path: sizes[path]):
        spent += sizes[path]
        if spent <= WHOLE_BYTES:
            digests[path] = _file_digest(path)
    large = [path for path in sizes if path not in digests]
    for path in large:
        digests[path] = _file_digest(path, blocks=max(2, SAMPLED_BYTES // _BLOCK // len(large)))

    entries = defaultdict(list)
    for path in sizes:
        entry, *inside = path.parts[len(folder.parts) :] or ("",)
        entries[entry].append((inside, digests[path]))
    parts = {entry: _digest(repr(members).encode()) for entry, members in entries.items()}
    return parts if len(parts) <= _MOST_PARTS else {"": _digest(repr(parts).encode())}


def _of_path(path: Path) -> Parts:
    path = path.expanduser()
    if not path.is_dir():
        return _of_files([path], path)
    if saved.config_of(path):  # such as --from: only what a later stage reads of it
        return _of_files([path / "episodes.jsonl", path / saved.LIBRARY, path / saved.WORDING], path)
    inside = (file for file in files.walk(path, is_skipped=_is_no_input) if not _is_litter(file.name))
    return _of_files(list(islice(inside, _MOST_FILES)), path)


def _of_model(model: str) -> Parts | None:
    """A folder by its files, and a hub's model by the revision in the cache. None if it is not there yet."""
    folder = Path(saved.locate(model))
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        with suppress(ValueError):  # it is no name of a model, as loading it will say
            cached = try_to_load_from_cache(model, "config.json")
            if isinstance(cached, str):
                return {"revision": Path(cached).parent.name}
        return None
    paths = [path for path in sorted(folder.iterdir()) if not _is_litter(path.name) and path.name != "README.md"]
    parts = _of_files(paths, folder) | {"step": str(saved.note_in(folder).get("step"))}
    base = saved.adapter(model).get("base_model_name_or_path")
    if base and Path(base).is_dir() and Path(base).resolve() != folder:
        parts["its base"] = _digest(repr(_of_model(base)).encode())
    return parts


def _of_server(role: str, values: dict[str, Any]) -> Parts | None:
    """The name of the one model that it serves. None if it does not answer: a finished run needs no server."""
    with suppress(Exception):
        key = api.key_for(values[role], values.get(f"{role}_key_variable"), values)
        (served,) = api.open_client(values[role], key, timeout=5, max_retries=0).models.list()
        return {served.id: "served"}
    return None


def of_code(env: str, script: Path) -> Inputs:
    """Our scripts and package. For your own script or --env, its file, and the modules that lie beside it."""
    ours = list(CHECKOUT.glob("skillforge/**/*.py"))
    if (CHECKOUT / "train_grpo.py").exists():  # else we are installed, and this is site-packages
        ours += CHECKOUT.glob("*.py")
    inputs = {"code": {str(path.relative_to(CHECKOUT)): _file_digest(path) for path in ours}}
    if script not in ours:
        folder = script.parent
        inputs["code"] |= {f"{folder.name}/{path.name}": _file_digest(path) for path in folder.glob("*.py")}
    if env.endswith(".py"):
        own = Path(env).expanduser()
        inputs["env"] = {"": _file_digest(own)}
        beside = {*own.parent.glob("*.py"), *own.parent.glob("[!.]*/*.py")} - {own}
        inputs["code"] |= {str(path.relative_to(own.parent)): _file_digest(path) for path in beside}
    return inputs


def of_flags(values: dict[str, Any]) -> Inputs:
    """Of every flag that is a Path, one of your own too, and of the models that play or are trained."""
    found: dict[str, Parts | None] = {}
    for name, value in values.items():
        if isinstance(value, Path) and name not in _OUTPUTS:
            found[name] = _of_path(value)
        elif name in _MODELS and value and not saved.is_url(value):
            found[name] = _of_model(value)
        elif name in _MODELS and value and not values.get(_MODELS[name]):
            found[name] = _of_server(name, values)
    for option in values["env_options"]:
        if option.startswith("corpus="):
            found["corpus"] = _of_path(Path(option.removeprefix("corpus=")))
    return {name: parts for name, parts in found.items() if parts is not None}


def of_benchmark(benchmark: Benchmark, values: dict[str, Any]) -> Inputs:
    """What a benchmark finds by itself, without a flag. The tasks are those that the command tests or trains on."""
    inputs = {}
    has_other_skills = values["skills"] or Path(saved.locate(values["model"]), saved.LIBRARY).exists()
    if benchmark.seed_skills and not has_other_skills:
        inputs["seed_skills"] = _of_path(Path(benchmark.seed_skills))
    split = (values["split"] or benchmark.test_split) if "split" in values else benchmark.train_split
    with suppress(NotImplementedError, AttributeError, UserError):  # self-play needs no tasks; others say what is wrong
        tasks = [(task.id, task.goal, task.type) for task in benchmark.tasks(split)]
        inputs["tasks"] = {split: _digest(repr(tasks).encode())}
    return inputs


def changes(before: Inputs, now: Inputs, settings: dict[str, Any]) -> list[str]:
    """In words, each input that both have and that differs."""
    described = []
    for name in now:
        if name not in before or before[name] == now[name]:
            continue
        what = _NO_FLAGS.get(name) or f"--{name.strip('_').replace('_', '-')} {settings[name]}"
        parts = sorted(part for part in before[name] | now[name] if before[name].get(part) != now[name].get(part))
        named = ", ".join(part for part in parts[:5] if part) + (" and more" if len(parts) > 5 else "")
        described.append(f"{what} ({named})" if named else what)
    return described


def git(*arguments: str) -> str:
    """What git says of the checkout. Nothing where there is no git, or no repository."""
    if not ((CHECKOUT / ".git").exists() and shutil.which("git")):
        return ""
    result = subprocess.run(["git", "-C", str(CHECKOUT), *arguments], capture_output=True, check=False)
    return result.stdout.decode(errors="replace")


def uncommitted_diff(env: str) -> str:
    """The changes to the checkout's tracked files, but for your own --env. People paste keys into code."""
    own = Path(env).expanduser().resolve()
    left_out = [f":(exclude,literal){own.relative_to(CHECKOUT)}"] if own.is_relative_to(CHECKOUT) else []
    return hide_secrets(git("diff", "HEAD", "--no-color", "--no-ext-diff", "--", ".", *left_out), is_code=True)
