"""Commands that work where they are printed: in a checkout or installed, from any folder, activated or not."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

_PACKAGE = Path(__file__).parent
INSTALLED = (_PACKAGE / "scripts").is_dir()
SCRIPTS = _PACKAGE / "scripts" if INSTALLED else _PACKAGE.parent


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _program(name: str) -> str | None:
    """One of this Python's programs: by name if the shell would find that one, else by path. None if it lacks it."""
    path = Path(sys.executable).with_name(name)
    if not path.exists():
        return None
    return name if shutil.which(name) == str(path) else _from_here(path)


def _python() -> str:
    return _program("python") or sys.executable


def command(script: str, torchrun: Sequence[str] = ()) -> list[str]:
    """The words that start a script such as forge.py. With `torchrun`'s options, they start it on several ranks."""
    name = script.removesuffix(".py")
    target = ["-m", "skillforge", name] if INSTALLED else [_from_here(SCRIPTS / script)]
    if torchrun:
        launcher = _program("torchrun")
        return [*([launcher] if launcher else [_python(), "-m", "torch.distributed.run"]), *torchrun, *target]
    own = _program("skillforge") if INSTALLED else None
    return [own, name] if own else [_python(), *target]


def as_typed(text: str) -> str:
    """Messages are written as for the top of an activated checkout. This rewrites their commands for here."""

    def script(found: re.Match[str]) -> str:
        is_ours = (SCRIPTS / found["script"]).exists()
        return shlex.join(command(found["script"], (found["options"] or "").split())) if is_ours else found[0]

    def page(found: re.Match[str]) -> str:
        return _from_here(SCRIPTS / found[0]) if (SCRIPTS / found[0]).exists() else found[0]

    python = shlex.quote(_python())
    recipes = command("run.py") if INSTALLED else [_from_here(SCRIPTS / "run.sh")]
    text = re.sub(r"(?<=&& )python(?= -m)", lambda _: python, text)
    text = re.sub(r"(?<=`)pip(?= install)", lambda _: f"{python} -m pip", text)
    text = re.sub(r"(?<=`)hf(?= download)", lambda _: shlex.quote(_program("hf") or "hf"), text)
    text = re.sub(r"(?:(?<=`)|\bpython |\btorchrun (?P<options>--\S+ \d+) )(?P<script>\w+\.py)(?= )", script, text)
    if recipes != ["run.sh"]:
        text = re.sub(r"(?<!\S)\./run\.sh(?! test)", lambda _: shlex.join(recipes), text)
    return re.sub(r"(?:(?<=\()|(?<=see )|(?<=as ))docs/\w+\.md", page, text)
