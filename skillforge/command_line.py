"""How a script starts: its flags are parsed, or explained in groups, and its function is called."""

import io
import re
import runpy
import shlex
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields, make_dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import tyro

from skillforge import hints, ranks
from skillforge.errors import UserError
from skillforge.flags import Common, remembered_form
from skillforge.ranges import check_ranges

Commands = Mapping[Any, Any]  # a dataclass of flags -> the function that takes it


class Elsewhere(NamedTuple):
    """A command that another file carries out. That file is run as the program, and only when it is asked for."""

    module: str
    help: str


def launch(
    commands: Commands, about: str | None, args: Sequence[str] | None = None, others: Mapping[str, Elsewhere] = {}
) -> None:
    """Parse one of the dataclasses and call its function. A UserError ends the script with its one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's odd character must not end a run in a log file
    args = sys.argv[1:] if args is None else args
    about = hints.as_typed(about or "")
    try:
        if args and args[0] in others:
            runpy.run_module(others[args[0]].module, run_name="__main__", alter_sys=True)
        elif len(commands) == 1:
            (kind,) = commands
            commands[kind](_parse(kind, args, about, _program()))
        else:
            kind = _choose_command(commands, others, args, about)
            commands[kind](_parse(kind, args[1:], hints.as_typed(kind.__doc__), f"{_program()} {args[0]}"))
    except UserError as error:
        where = f" on rank {ranks.rank()}" if ranks.count() > 1 else ""
        sys.exit(f"error{where}: {hints.as_typed(' '.join(str(error).split()))}")
    except KeyboardInterrupt:
        sys.exit(130)


def _program() -> str:
    """How this script is started, for the usage line."""
    script = Path(sys.argv[0])
    is_ours = script.resolve().parent == hints.SCRIPTS.resolve()
    return shlex.join(hints.command(script.name)) if is_ours else sys.argv[0]


def _choose_command(commands: Commands, others: Mapping[str, Elsewhere], args: Sequence[str], about: str | None) -> Any:
    """The class PreRetire is the command pre-retire."""
    named = {re.sub("(?<=.)(?=[A-Z])", "-", kind.__name__).lower(): kind for kind in commands}
    command = args[0].replace("_", "-") if args else ""
    if command not in named:
        for name, other in others.items():
            named[name] = make_dataclass(name, [], namespace={"__doc__": other.help})
        # This lists the commands, and exits.
        tyro.extras.subcommand_cli_from_dict(named, args=args[:1], description=about, prog=_program())
    return named[command]


def _parse(kind: Any, args: Sequence[str], about: str | None, program: str | None = None) -> Any:
    if hasattr(kind, "MAIN_FLAGS") and {"-h", "--help"} & set(args):
        tyro.cli(_in_groups(kind), args=["--help"], description=about, prog=program)
    flags = tyro.cli(kind, args=args, description=about, prog=program)
    check_ranges(flags)
    if isinstance(flags, Common):  # only now is the model known, and with it the defaults that it brings
        defaults = replace(flags, **remembered_form(flags))
        if defaults != flags:
            flags = tyro.cli(kind, args=args, default=defaults, prog=program)
    return flags


def _heading(kind: Any, flag: str) -> str:
    """That of the class which first declares the flag."""
    if flag in kind.MAIN_FLAGS.split():
        return "main"
    declaring = [base for base in kind.__mro__ if flag in vars(base).get("__annotations__", {})]
    return getattr(declaring[-1], "HEADING", "other")


def _in_groups(kind: Any) -> Any:
    """For --help alone: tyro draws a box for each nested class, so nest a subclass a heading, with its flags."""
    headings = {flag.name: _heading(kind, flag.name) for flag in reversed(fields(kind))}
    groups = []
    for heading in dict.fromkeys(["main", *headings.values()]):
        shown = {flag.name: flag for flag in fields(kind) if headings[flag.name] == heading}
        group = type(heading, (kind,), {"__dataclass_fields__": shown, "__doc__": " "})
        groups.append((heading, group))
    return tyro.conf.OmitArgPrefixes[make_dataclass("Groups", groups)]  # type: ignore[misc]
