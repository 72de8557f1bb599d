"""Running a recipe: its plan, the checks, each stage as a command of its own, then the report and the closing table."""

import contextlib
import functools
import io
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any

import pooch
import tyro
from tabulate import tabulate

from skillforge import files, machine, saved
from skillforge.config import check_values, prompt_form
from skillforge.episodes import Unavailable, UserError
from skillforge.files import LOCK, take_lock
from skillforge.masking import hide_secrets, without_secrets
from skillforge.recipes import catalogue, costs
from skillforge.recipes.catalogue import OFFICIAL_SPLITS, SHAPES, Sesa, SkillForge
from skillforge.recipes.plans import (
    Flag,
    Request,
    Router,
    Stage,
    has_flag,
    make_plan,
    read_flags,
    read_request,
    skillrl_bank,
    split_flags,
    value_of,
    words_of,
)
from skillforge.skills import Library, describe_winners
from skillforge.stages import latest_library
from skillforge.summary import summarise
from skillforge.tasks.alfworld.benchmark import GAMES_URL
from skillforge.tasks.sql import GEOQUERY_URL
from skillforge.text import printable

_SECONDS_TO_SAVE = 1800  # after a signal, before torchrun kills the ranks
_NO_QUESTIONS = "note: --data has no questions, so nothing will be evaluated. Self-play writes sesa/questions.jsonl"
_SELF_TAUGHT = {
    SkillForge: (
        "the policy is its own teacher here. The paper's is a model of another family: "
        "with its own model as teacher it reports 72.2, with no mutation 72.3, and with that teacher 73.2."
    ),
    Sesa: "the solver distils its own cards here, which departs from the paper.",
}
_PURPOSES = {
    "warm-up": "teach the model the form of the task, from an expert's episodes",
    "pre-retirement": "try the seed skills, and retire the worst",
    "cold start": "learn from the wins of that trial",
    "trainer": "train by GRPO",
    "evaluation": "play the held-out tasks",
    "rival": "play the held-out tasks",
}
_UNKNOWN_SPLIT = 500  # the tasks that an estimate assumes of a split that is not here
_SAME_WORK = ("seed", "device", "precision")  # any other flag may change how the time divides among the stages


class Runner:
    """`scripts` is the folder that holds them, `load` gives a script's dataclass and main, and `envs` is envs.py."""

    def __init__(
        self, words: list[str], scripts: Path, load: Callable[[str], tuple[type, Callable[..., None]]], envs: ModuleType
    ) -> None:
        self.words = words
        self.scripts = scripts
        self.load = load
        self.envs = envs
        self.request = read_request(words)
        self.router = Router(self.request, lambda script: load(script)[0])
        self.plan = make_plan(self.request, self.router)
        self.flags = [*read_flags(self.request.recipe.shared), *self.request.flags]
        self.lacking: list[str] = []  # what --dry-run finds that this machine lacks

    def carry_out(self) -> None:
        match self.request.action:
            case "run":
                self.run_all()
            case "dry-run":
                self.dry_run()
            case "verify":
                self.check_request()
                self.write_almanacs()
                self.verify()
            case "check":
                self.router.check_flags(self.plan.stages)
                self.check_optimiser()
                self.check_gpus()
                self.run_stage(self.plan.stages[0], f"{self.request.out}-check-{os.getpid()}")
            case "setup":
                self.router.check_flags([*self.plan.dry_runs, *self.plan.stages])
                for loader, name in self.hub_models():
                    fetch_model(loader, name)
                if self.request.uses_skillrl_bank:
                    fetch_skillrl_bank()
                self.fetch_data()

    @property
    def trainer(self) -> Stage:
        return next(stage for stage in self.plan.stages if stage.role == "trainer")

    def arguments(self, stage: Stage) -> list[str]:
        return self.router.arguments(stage, first=self.plan.stages[0])

    def command(self, script: str, *arguments: str, ranks: int = 1) -> list[str]:
        """As one would type it here."""
        name, *subcommand = script.split()
        python = "python" if shutil.which("python") == sys.executable else _from_here(Path(sys.executable))
        torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", str(ranks)]
        torchrun += ["--shutdown-timeout", str(_SECONDS_TO_SAVE)]
        return [python, *(torchrun if ranks > 1 else []), _from_here(self.scripts / name), *subcommand, *arguments]

    def run_all(self) -> None:
        began = time.monotonic()
        # The checks load torch and may load a teacher. A process of their own gives that memory back.
        notes = execute(self.command("run.py", *self.words, "--verify"), capture=True)
        print(notes, end="")
        plan = self.plan.without_questions if self.plan.without_questions and _NO_QUESTIONS in notes else self.plan

        _lock = take_lock(Path(self.request.out))  # held until this function ends
        forecast = Forecast(self.request, plan.stages)
        print(forecast.opening())
        for stage in plan.stages:
            print(f"\n{forecast.heading(stage)}")
            self.run_stage(stage, self.request.out)

        if plan.report:
            execute(self.command("report.py", plan.report))
        if plan.table:
            summarise(Path(self.request.out), plan.table)
        if plan.winners_in:
            for line in describe_winners(latest_library(Path(plan.winners_in))):
                print(line)
        minutes, seconds = divmod(int(time.monotonic() - began), 60)
        print(f"Finished in {minutes} min {seconds} s.")
        if plan.winners_in:
            print(f"The skills: {shlex.join(self.command('forge.py show', plan.winners_in))}")

    def stage_command(self, stage: Stage, out: str) -> list[str]:
        ranks = 1 if stage.script == "ablate.py" else self.request.gpus  # ablate.py starts torchrun itself
        return self.command(stage.script, *self.arguments(stage), "--out", f"{out}/{stage.folder}", ranks=ranks)

    def run_stage(self, stage: Stage, out: str) -> None:
        command = self.stage_command(stage, out)
        print(f"$ {shlex.join(without_secrets(command))}")
        execute(command)

    # Before the first stage

    def check_request(self) -> None:
        self.router.check_flags([*self.plan.dry_runs, *self.plan.stages])
        self.check_out()
        self.check_optimiser()

    def check_optimiser(self) -> None:
        if has_flag(self.flags, "adam-8bit") and self.request.gpus > 1:
            raise UserError(f"--adam-8bit does not work on {self.request.gpus} ranks: drop it, or use --gpus 1")

    def write_almanacs(self) -> None:
        for flags in self.plan.almanacs:
            execute(self.command("envs.py almanac", *flags))

    def parse(self, stage: Stage, *further: str) -> Any:
        arguments = [*self.arguments(stage), *further, "--out", f"{self.request.out}/dry-run"]
        return tyro.cli(self.load(stage.script)[0], args=arguments, prog=stage.script)

    def verify(self) -> None:
        """Whatever a script would refuse, it refuses now. All of them check in this process, so torch loads once."""
        with self.noting_lacks():
            self.check_teacher()
        with self.noting_lacks():
            self.check_gpus()
        if self.request.uses_skillrl_bank and not skillrl_bank().exists():
            with self.noting_lacks():
                raise Unavailable(f"SkillRL's skills are not here yet: run `./run.sh setup {self.request.name}`")
            self.request.skills = []  # so that the scripts can check all else
            self.plan = make_plan(self.request, self.router)
        self.warn_of_stand_ins()
        for stage in self.plan.dry_runs:
            try:
                with self.noting_lacks(), contextlib.redirect_stdout(io.StringIO()):  # the stage will say the same
                    self.load(stage.script)[1](self.parse(stage, "--dry-run"))
            except UserError as error:
                if not (self.plan.without_questions and "there are no questions" in str(error)):
                    raise
                print(_NO_QUESTIONS)

    @contextlib.contextmanager
    def noting_lacks(self) -> Iterator[None]:
        """A plan may be for another machine. A run is refused."""
        try:
            yield
        except Unavailable as error:
            if self.request.action != "dry-run":
                raise
            self.lacking.append(hide_secrets(str(error), is_code=True))

    def check_out(self) -> None:
        out = Path(self.request.out)
        if out.is_file():
            raise UserError(f"--out {out} is a file: name a new folder")
        if self.request.resume or not out.exists():
            return
        for path in out.iterdir():
            if not path.name.startswith(("almanac", ".almanac", LOCK)):  # which a dry run leaves behind
                raise UserError(f"--out {out} is not empty: name a new folder, or add --resume to go on with it")

    def check_gpus(self) -> None:
        wanted = self.request.gpus
        found = len(machine.gpus())
        if wanted > max(found, 1) and value_of(self.flags, "device") != "cpu":
            raise Unavailable(f"this needs {wanted} GPUs and finds {found}: use --gpus N, or a recipe for one GPU")

    def check_teacher(self) -> None:
        teacher = value_of(split_flags(self.arguments(self.trainer)), "teacher")
        if self.request.as_published and not teacher:
            raise Unavailable(f"{self.request.name} needs a --teacher: give a URL or a model. The paper's is Kimi-K2.5")
        for method, departure in _SELF_TAUGHT.items():
            if isinstance(self.request.recipe, method) and teacher in (None, "policy"):
                print(f"note: {departure} --teacher names another model, local or behind a URL.")

    @functools.cached_property
    def splits(self) -> dict[str, int]:
        """The tasks of each split that the run plays, training first. Nothing if the data is not here."""
        trainer = self.parse(self.trainer)
        splits = {}
        with contextlib.suppress(UserError):  # the scripts' own checks say what is wrong
            benchmark = self.envs.from_flags(trainer)
            test = value_of(split_flags(self.arguments(self.plan.stages[-1])), "split") or benchmark.test_split
            for split in (benchmark.train_split, benchmark.valid_split, test):
                with contextlib.suppress(UserError):
                    splits[split] = len(benchmark.tasks(split))
        return splits

    def warn_of_stand_ins(self) -> None:
        official = OFFICIAL_SPLITS.get(value_of(self.flags, "env") or "")
        if not (official and self.splits) or self.splits.get("train", 0) >= official["train"]:
            return
        split, count = next(iter(self.splits.items()))
        print(
            f"WARNING: THE OFFICIAL TRAIN SPLIT IS MISSING. {count:,} games of {split} stand in for its "
            f"{official['train']:,}, so results will not be comparable with published ones. "
            "Run `python envs.py download alfworld --data NEW-FOLDER`, and give that as --data."
        )

    # ./run.sh RECIPE --dry-run, on any machine

    def dry_run(self) -> None:
        """A default that is missing is only listed. A --data, --skills or teacher's URL that is named must be there."""
        self.check_request()
        stages: costs.Stages = [(stage.role, self.parse(stage)) for stage in self.plan.stages]
        for _, flags in stages:
            check_values(flags)
        self.write_almanacs()
        for number, stage in enumerate(self.plan.stages, 1):
            print(f"{number}. {stage.folder}: {_PURPOSES[stage.role]}")
            print(f"   {shlex.join(without_secrets(self.stage_command(stage, self.request.out)))}")
        self.print_splits()
        self.print_downloads()
        print("\nMemory, disk and time. This is an ESTIMATE, whose assumptions are in docs/gpus.md:")
        print(self.estimate(stages), end="\n\n")
        if has_flag(self.flags, "data") and not self.splits:
            self.envs.from_flags(self.parse(self.trainer))
        if self.request.skills and not self.request.uses_skillrl_bank:
            Library.load(Path(Flag(self.request.skills).value()))
        self.verify()
        if self.lacking:
            print("This machine cannot run it yet. Checks that need these were NOT MADE:")
            print(*(f"- {printable(line)}" for line in dict.fromkeys(self.lacking)), sep="\n")
        else:
            print("The flags, data, models, teacher, number of GPUs and disk pass their checks on this machine.")

    def print_splits(self) -> None:
        official = OFFICIAL_SPLITS.get(value_of(self.flags, "env") or "", {})
        counts = ", ".join(f"{count:,} in {split}" for split, count in (self.splits or official).items())
        if not self.splits:
            counts = "not counted, as the data is not here" + (f". The official data has {counts}" if counts else "")
        print(f"\nTasks: {counts}.")

    def print_downloads(self) -> None:
        rows = []
        for _, name in self.hub_models():
            rows.append((f"{2 * costs.weights_of(name) / 1e9:.1f} GB" if name in SHAPES else "a model", name))
        if self.request.uses_skillrl_bank:
            rows.append(("the skills", catalogue.SKILLRL_URL))
        if value_of(self.flags, "env") == "alfworld" and not self.splits:
            rows.append(("the games", GAMES_URL))
        if value_of(self.flags, "env") == "sql" and not self.splits:
            rows.append(("GeoQuery", GEOQUERY_URL))
        print(f"\nDownloads, which `./run.sh setup {self.request.name}` makes unless they are here already:")
        print(tabulate(rows, tablefmt="plain") if rows else "none")

    def estimate(self, stages: costs.Stages) -> str:
        if not isinstance(self.request.recipe, SkillForge):
            return "none: memory, disk and time are estimated only for SkillForge's recipes"
        grpo = replace(dict(stages)["trainer"], model=self.request.model)  # its own is still to be trained
        form = prompt_form(grpo, grpo.model, grpo.env)
        kind = self.envs.find(grpo.env)
        sizes = OFFICIAL_SPLITS.get(grpo.env, {}) | self.splits
        episodes = costs.count_episodes(grpo, stages, kind, lambda split: sizes.get(split, _UNKNOWN_SPLIT))
        with self.noting_lacks():
            estimate = costs.Estimate(grpo, stages, form, form.max_turns or kind.max_turns, max(self.request.gpus, 1))
            table = estimate.describe(*episodes)
            return table + ("\nThat is one run of the ablation, without its test." if self.request.ablate else "")
        return "none: it needs the config of each model"

    # ./run.sh setup RECIPE, for a machine that then runs offline

    def hub_models(self) -> list[tuple[str, str]]:
        """Each with its class in transformers."""
        trained_later = {f"{self.request.out}/{stage.folder}" for stage in self.plan.stages}
        models: list[tuple[str, str | None]] = []
        for stage in self.plan.stages:
            flags = [flag for flag in split_flags(self.arguments(stage)) if flag.words[-1] not in trained_later]
            for own_flags in [flags, *_variants(flags)]:
                models += _models_in(own_flags)
        models += [("AutoModelForCausalLM", name) for name in self.request.recipe.other_models]
        return [(loader, name) for loader, name in dict.fromkeys(models) if name and _is_on_the_hub(name)]

    def fetch_data(self) -> None:
        if isinstance(self.request.recipe, Sesa):
            return  # its corpus is generated, or the user's own
        env = value_of(self.flags, "env") or "smithy"
        data = words_of([flag for flag in self.flags if flag.name == "data"])
        options = words_of([flag for flag in self.flags if flag.name == "env-options"])
        if env in ("alfworld", "sql"):
            execute(self.command("envs.py download", env, *data))
        # Starting one task builds the benchmark's index, or says how to get its data.
        execute(self.command("envs.py play", "--env", env, *data, *options), capture=True)


def _from_here(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


class Forecast:
    """What a recipe says before it starts, and how long it has to go."""

    def __init__(self, request: Request, stages: list[Stage]) -> None:
        recipe = request.recipe
        same_flags = all(flag.name in _SAME_WORK for flag in request.flags)
        as_measured = same_flags and request.model == recipe.model and not (request.resume or request.ablate)
        self.minutes = recipe.minutes if as_measured else {}
        self.stages = stages
        self.began = time.monotonic()

    def opening(self) -> str:
        rows = [(f"{number}. {stage.folder}", _PURPOSES[stage.role]) for number, stage in enumerate(self.stages, 1)]
        lines = [f"{len(self.stages)} stages will run:", tabulate(rows, tablefmt="plain")]
        if self.minutes:
            lines.append(f"That takes about {sum(self.minutes.values()):.0f} min on one ordinary CPU core.")
        return "\n".join(lines)

    def heading(self, stage: Stage) -> str:
        """The time left is the recipe's own, scaled by this machine's pace so far. Each stage has a bar for its own."""
        done = self.stages.index(stage)
        heading = f"Stage {done + 1} of {len(self.stages)}: {stage.folder}"
        if not (self.minutes and done):
            return heading
        expected = [self.minutes[each.folder] for each in self.stages]
        pace = (time.monotonic() - self.began) / 60 / sum(expected[:done])
        return f"{heading}. About {math.ceil(pace * sum(expected[done:]))} min left in all."


# --- Starting one command, and passing signals on to it ---

# glibc hands large blocks back to the system at once, and on a CPU a step then spends much of its time on page faults.
_KEEP_FREED_MEMORY = "glibc.malloc.hugetlb=1:glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=0x1000000000"


def execute(command: list[str], capture: bool = False) -> str:
    """Returns its output, if that is captured. If it fails, it has said why, and the recipe ends with its status.

    SIGTERM and Ctrl-C are passed on as SIGTERM. The command is given time to save, and then the recipe ends.
    """
    child: subprocess.Popen[str] | None = None
    stopped = False

    def pass_on(*_: object) -> None:
        nonlocal stopped
        stopped = True
        if child is not None:
            child.terminate()

    tuning = {} if machine.gpus() else {"GLIBC_TUNABLES": _KEEP_FREED_MEMORY}
    sys.stdout.flush()  # in a log file, our lines must come before the command's
    handlers = {number: signal.signal(number, pass_on) for number in (signal.SIGTERM, signal.SIGINT)}
    try:
        child = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if capture else None,
            text=True,
            env=tuning | dict(os.environ),
            preexec_fn=_ignore_ctrl_c,
        )
        if stopped:  # the signal came while it was starting
            child.terminate()
        output, _ = child.communicate()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if stopped:
        sys.exit(128 + signal.SIGTERM)
    if child.returncode < 0:  # a signal killed it, which a shell reports as 128 and the signal's number
        sys.exit(128 - child.returncode)
    if child.returncode > 0:
        sys.exit(child.returncode)
    return output or ""


def _ignore_ctrl_c() -> None:
    """The terminal sends it to the command too, which would die with a traceback if it were still loading."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)


# --- What setup fetches ---

_CHAT_MODELS = ("model", "teacher", "expert", "executor", "judge", "curator")  # the flags that name one


def _variants(flags: list[Flag]) -> list[list[Flag]]:
    """The flags of each of an ablation's own variants, which are given as NAME=FLAGS."""
    words = words_of([flag for flag in flags if flag.name == "variants"])
    return [read_flags(word.partition("=")[2]) for word in words if "=--" in word]


def _models_in(flags: list[Flag]) -> list[tuple[str, str | None]]:
    """What one command loads, each with its class in transformers. A folder stands for what it needs from the hub."""
    models = []
    embedder = value_of(flags, "embedder")
    for flag in _CHAT_MODELS:
        name = value_of(flags, flag)
        if name and Path(name).expanduser().is_dir():
            embedder = embedder or saved.form_of(name, "").get("embedder")
            name = saved.adapter(name).get("base_model_name_or_path")
        models.append(("AutoModelForCausalLM", name))
    models.append(("AutoModel", embedder))
    if value_of(flags, "groups") == "tags":
        from skillforge.skillos import task_groups

        models.append(("AutoModel", task_groups.EMBEDDER))
    return models


def _is_on_the_hub(name: str) -> bool:
    return name not in ("policy", "None") and not saved.is_url(name) and not Path(name).expanduser().is_dir()


def fetch_model(loader: str, name: str) -> None:
    """By the calls that will load it, which also work through a mirror that lists no files."""
    import transformers

    try:
        transformers.AutoTokenizer.from_pretrained(name)
        getattr(transformers, loader).from_pretrained(name, device_map="meta")
    except (OSError, ValueError) as error:
        raise UserError(f"cannot fetch the model {name}: {error}") from None


def fetch_skillrl_bank() -> None:
    """Without its 11 common mistakes, the bank has 44 skills, which is the paper's number."""
    bank = skillrl_bank()
    try:
        fetched = pooch.retrieve(catalogue.SKILLRL_URL, catalogue.SKILLRL_SHA256, "as-released.json", bank.parent)
    except (OSError, ValueError) as error:
        raise UserError(f"could not download {catalogue.SKILLRL_URL} ({error}): try again, or give --skills") from None
    skills = files.read_json(Path(fetched))
    del skills["common_mistakes"]
    files.write_json(bank, skills)
