"""Reading the command line of ./run.sh: which recipe, what to do with it, and the flags for its stages."""

import shlex
from dataclasses import dataclass, field

from skillforge.episodes import UserError
from skillforge.recipes.catalogue import DEFAULT, RECIPES, Recipe


@dataclass
class Flag:
    words: list[str]
    """As typed, with its values: ["--seeds", "0", "1"]."""

    @property
    def name(self) -> str:
        return self.words[0].removeprefix("--").replace("_", "-")

    def value(self) -> str:
        if len(self.words) < 2 or not self.words[1]:
            raise UserError(f"--{self.name} needs a value: write it after the flag")
        return self.words[1]


@dataclass
class Request:
    name: str
    recipe: Recipe
    model: str
    gpus: int
    out: str
    """Kept as typed, not as a Path: a stage's --model is made from it, and --resume compares that as text."""
    action: str = "run"
    """run, dry-run, check or setup."""
    ablate: bool = False
    resume: bool = False
    skills: list[str] = field(default_factory=list)
    """--skills and its file, for the first stages. The later ones find the library beside their model."""
    flags: list[Flag] = field(default_factory=list)
    """All the others, which routing.py hands to the stages."""


def split_flags(words: list[str]) -> list[Flag]:
    """A word that starts with two dashes begins a flag. Any other, -1 for one, is a value of the flag before it."""
    flags: list[Flag] = []
    takes_values = False
    for word in words:
        if word.startswith("--"):
            flags.append(Flag(word.split("=", 1)))
            takes_values = "=" not in word
        elif takes_values:
            flags[-1].words.append(word)
        else:
            raise UserError(f"'{word}' is not a flag: write ./run.sh RECIPE --flag value")
    return flags


def shared_flags(recipe: Recipe) -> list[Flag]:
    return split_flags(shlex.split(recipe.shared))


def words_of(flags: list[Flag]) -> list[str]:
    words = []
    for flag in flags:
        words += flag.words
    return words


def has_flag(flags: list[Flag], name: str) -> bool:
    return any(flag.name == name for flag in flags)


def value_of(flags: list[Flag], name: str) -> str | None:
    """The last one wins, as in the scripts."""
    values = [flag.value() for flag in flags if flag.name == name]
    return values[-1] if values else None


def read_request(words: list[str]) -> Request:
    action = "run"
    if words and words[0] == "setup":
        action = "setup"
        words = words[1:]

    name = DEFAULT
    if words and not words[0].startswith("--"):
        name = words[0]
        words = words[1:]
    if name == "test":
        raise UserError("the tests are not installed with the package: run ./run.sh test in a checkout")
    if name not in RECIPES:
        raise UserError(f"there is no recipe '{name}': ./run.sh --help lists them")

    recipe = RECIPES[name]
    request = Request(name, recipe, recipe.model, recipe.gpus, out=f"runs/{name}", action=action)
    for flag in split_flags(words):
        _add_flag(request, flag)
    return request


def _add_flag(request: Request, flag: Flag) -> None:
    match flag.name:
        case "out":
            request.out = flag.value()
        case "model":
            request.model = flag.value()
        case "gpus":
            if not flag.value().isdecimal():
                raise UserError(f"--gpus is {flag.value()}: give a whole number")
            request.gpus = int(flag.value())
        case "skills":
            request.skills = flag.words
        case "resume":
            request.resume = True
        case "ablate":
            request.ablate = True
        case "check" | "dry-run":
            request.action = flag.name
        case _:
            request.flags.append(flag)
