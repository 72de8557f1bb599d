"""Running a recipe: the checks, each stage as a command of its own, then the report and the closing table."""

import contextlib
import io
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import tyro
from tabulate import tabulate

from skillforge import machine, saved
from skillforge.config import without_secrets
from skillforge.episodes import UserError
from skillforge.files import LOCK, take_lock
from skillforge.recipes.catalogue import Sesa, SkillForge
from skillforge.recipes.plans import (
    Flag,
    Request,
    Router,
    Stage,
    has_flag,
    make_plan,
    read_flags,
    read_request,
    split_flags,
    value_of,
    words_of,
)
from skillforge.skills import describe_winners
from skillforge.stages import latest_library
from skillforge.summary import summarise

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
_SAME_WORK = ("seed", "device", "precision")  # any other flag may change how the time divides among the stages


class Runner:
    """`scripts` is the folder that holds them, and `load` gives a script's dataclass and its main function."""

    def __init__(
        self, words: list[str], scripts: Path, load: Callable[[str], tuple[type, Callable[..., None]]]
    ) -> None:
        self.words = words
        self.scripts = scripts
        self.load = load
        self.request = read_request(words)
        self.router = Router(self.request, lambda script: load(script)[0])
        self.plan = make_plan(self.request, self.router)
        self.flags = [*read_flags(self.request.recipe.shared), *self.request.flags]

    def carry_out(self) -> None:
        match self.request.action:
            case "run":
                self.run_all()
            case "dry-run":
                self.dry_run()
            case "check":
                self.router.check_flags(self.plan.stages)
                self.check_gpus()
                self.run_stage(self.plan.stages[0], f"{self.request.out}-check-{os.getpid()}")
            case "setup":
                self.router.check_flags([*self.plan.dry_runs, *self.plan.stages])
                self.fetch_models()
                self.fetch_data()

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
        notes = execute(self.command("run.py", *self.words, "--dry-run"), capture=True)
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

    def run_stage(self, stage: Stage, out: str) -> None:
        ranks = 1 if stage.script == "ablate.py" else self.request.gpus  # ablate.py starts torchrun itself
        command = self.command(stage.script, *self.arguments(stage), "--out", f"{out}/{stage.folder}", ranks=ranks)
        print(f"$ {shlex.join(without_secrets(command))}")
        execute(command)

    # Before the first stage

    def dry_run(self) -> None:
        """Whatever a script would refuse, it refuses now. All of them check in this process, so torch loads once."""
        self.router.check_flags([*self.plan.dry_runs, *self.plan.stages])
        self.check_out()
        self.check_gpus()
        self.say_if_self_taught()
        for flags in self.plan.almanacs:
            execute(self.command("envs.py almanac", *flags))
        for stage in self.plan.dry_runs:
            flag_class, main = self.load(stage.script)
            arguments = [*self.arguments(stage), "--dry-run", "--out", f"{self.request.out}/dry-run"]
            try:
                with contextlib.redirect_stdout(io.StringIO()):  # the stage itself will say the same
                    main(tyro.cli(flag_class, args=arguments, prog=stage.script))
            except UserError as error:
                if not (self.plan.without_questions and "there are no questions" in str(error)):
                    raise
                print(_NO_QUESTIONS)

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
        if wanted <= 1:
            return
        if has_flag(self.flags, "adam-8bit"):
            raise UserError(f"--adam-8bit does not work on {wanted} ranks: drop it, or use --gpus 1")
        found = len(machine.gpus())
        if found < wanted and value_of(self.flags, "device") != "cpu":
            raise UserError(f"this needs {wanted} GPUs and finds {found}: use --gpus N, alfworld-lora or alfworld-cpu")

    def say_if_self_taught(self) -> None:
        trainer = next(stage for stage in self.plan.stages if stage.role == "trainer")
        teacher = value_of(split_flags(self.arguments(trainer)), "teacher") or "policy"
        for method, departure in _SELF_TAUGHT.items():
            if isinstance(self.request.recipe, method) and teacher == "policy":
                print(f"note: {departure} --teacher names another model, local or behind a URL.")

    # ./run.sh setup RECIPE, for a machine that then runs offline

    def fetch_models(self) -> None:
        trained_later = {f"{self.request.out}/{stage.folder}" for stage in self.plan.stages}
        models: list[tuple[str, str | None]] = []
        for stage in self.plan.stages:
            flags = [flag for flag in split_flags(self.arguments(stage)) if flag.words[-1] not in trained_later]
            for own_flags in [flags, *_variants(flags)]:
                models += _models_in(own_flags)
        models += [("AutoModelForCausalLM", name) for name in self.request.recipe.other_models]
        for loader, name in dict.fromkeys(models):
            if name and _is_on_the_hub(name):
                fetch_model(loader, name)

    def fetch_data(self) -> None:
        if isinstance(self.request.recipe, Sesa):
            return  # its corpus is generated, or the user's own
        env = value_of(self.flags, "env") or "smithy"
        data = words_of([flag for flag in self.flags if flag.name == "data"])
        options = words_of([flag for flag in self.flags if flag.name == "env-options"])
        if env == "alfworld":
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


# --- The models that a command loads ---

_CHAT_MODELS = ("model", "teacher", "executor", "judge", "curator")  # the flags that name one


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
