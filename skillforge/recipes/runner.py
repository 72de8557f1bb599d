"""Running a recipe: the checks, each stage as a command of its own, then the report and the closing table."""

import os
import shlex
import sys
import time
from collections.abc import Callable
from pathlib import Path

from skillforge import hints
from skillforge.episodes import UserError
from skillforge.files import LOCK, take_lock
from skillforge.recipes import processes
from skillforge.recipes.catalogue import Sesa, SkillForge
from skillforge.recipes.fetch import fetch
from skillforge.recipes.forecast import Forecast
from skillforge.recipes.plans import Plan, make_plan
from skillforge.recipes.request import Request, has_flag, shared_flags, split_flags, value_of
from skillforge.recipes.routing import Router, Stage
from skillforge.skills import describe_winners
from skillforge.stages import latest_library
from skillforge.summary import summarise

_SECONDS_TO_SAVE = 1800  # after a signal, before torchrun kills the ranks
_SELF_TAUGHT = {
    SkillForge: (
        "the policy is its own teacher here. The paper's is a model of another family: "
        "with its own model as teacher it reports 72.2, with no mutation 72.3, and with that teacher 73.2."
    ),
    Sesa: "the solver distils its own cards here, which departs from the paper.",
}


def carry_out(request: Request, scripts: Path, flag_class_of: Callable[[str], type]) -> None:
    """`scripts` is the folder that holds them, and `flag_class_of` gives the dataclass of each."""
    began = time.monotonic()
    router = Router(request, flag_class_of)
    plan = make_plan(request, router)
    router.check_flags([*plan.dry_runs, *plan.stages])

    if request.action == "setup":
        fetch(router, plan.stages, scripts)
        return
    if request.action == "check":
        _check_gpus(request)
        _run_stage(plan.stages[0], f"{request.out}-check-{os.getpid()}", router, scripts)
        return

    _check_out(request)
    _check_gpus(request)
    _say_if_self_taught(plan, router)
    for flags in plan.almanacs:
        processes.run([str(scripts / "envs.py"), "almanac", *flags])
    plan = _dry_run(plan, router, scripts)
    if request.action == "dry-run":
        return

    _lock = take_lock(Path(request.out))  # held until this function ends
    forecast = Forecast(request, plan.stages)
    print(forecast.opening())
    for stage in plan.stages:
        print(f"\n{forecast.heading(stage)}")
        _run_stage(stage, request.out, router, scripts)

    if plan.report:
        processes.run([str(scripts / "report.py"), plan.report])
    if plan.table:
        summarise(Path(request.out), plan.table)
    if plan.winners_in:
        for line in describe_winners(latest_library(Path(plan.winners_in))):
            print(line)
    minutes, seconds = divmod(int(time.monotonic() - began), 60)
    print(f"Finished in {minutes} min {seconds} s.")
    if plan.last_line:
        print(plan.last_line)


def can_share_a_process(request: Request) -> bool:
    """Only the end of a process surely frees a card, a vLLM engine, or what a user's own environment holds."""
    flags = [*shared_flags(request.recipe), *request.flags]
    has_own_environment = (value_of(flags, "env") or "").endswith(".py")
    on_one_cpu = request.gpus <= 1 and processes.count_gpus() == 0 and value_of(flags, "sampler") != "vllm"
    return on_one_cpu and request.action in ("run", "dry-run") and not (request.ablate or has_own_environment)


def _check_out(request: Request) -> None:
    out = Path(request.out)
    if out.is_file():
        raise UserError(f"--out {request.out} is a file: name a new folder")
    if request.resume or not out.exists():
        return
    for path in out.iterdir():
        if not path.name.startswith(("almanac", ".almanac", LOCK)):  # which a dry run leaves behind
            raise UserError(f"--out {request.out} is not empty: name a new folder, or add --resume to go on with it")


def _check_gpus(request: Request) -> None:
    if request.gpus <= 1:
        return
    flags = [*shared_flags(request.recipe), *request.flags]
    if has_flag(flags, "adam-8bit"):
        raise UserError(f"--adam-8bit does not work on {request.gpus} ranks: drop it, or use --gpus 1")
    found = processes.count_gpus()
    if found < request.gpus and value_of(flags, "device") != "cpu":
        raise UserError(
            f"this needs {request.gpus} GPUs and finds {found}: use --gpus N, alfworld-lora or alfworld-cpu"
        )


def _say_if_self_taught(plan: Plan, router: Router) -> None:
    trainer = next(stage for stage in plan.stages if stage.role == "trainer")
    teacher = value_of(split_flags(router.arguments(trainer)), "teacher") or "policy"
    for method, departure in _SELF_TAUGHT.items():
        if isinstance(router.request.recipe, method) and teacher == "policy":
            print(f"note: {departure} --teacher names another model, local or behind a URL.")


def _dry_run(plan: Plan, router: Router, scripts: Path) -> Plan:
    """Returns the plan to go on with."""
    for stage in plan.dry_runs:
        script, *subcommand = stage.script.split()
        command = [str(scripts / script), *subcommand, *router.arguments(stage)]
        command += ["--dry-run", "--out", f"{router.request.out}/dry-run"]
        if plan.without_questions is None or script != "evaluate.py":
            processes.run(command, quiet=True)
            continue

        result = processes.execute(command, quiet=True, keep_errors=True)
        if "there are no questions" in result.stderr:
            return plan.without_questions
        if result.returncode != 0:
            sys.exit(result.stderr.strip())
    return plan


def _run_stage(stage: Stage, out: str, router: Router, scripts: Path) -> None:
    """Echo the command as one would type it, and run it."""
    script, *subcommand = stage.script.split()
    arguments = [*subcommand, *router.arguments(stage), "--out", f"{out}/{stage.folder}"]

    shown = hints.command(script)
    launcher = []
    gpus = router.request.gpus
    if gpus > 1 and script != "ablate.py":  # which starts torchrun itself
        options = ["--nproc-per-node", str(gpus), "--shutdown-timeout", str(_SECONDS_TO_SAVE)]
        shown = hints.command(script, torchrun=options)
        launcher = ["-m", "torch.distributed.run", *options]

    print(f"$ {shlex.join([*shown, *arguments])}")
    processes.run([*launcher, str(scripts / script), *arguments])
