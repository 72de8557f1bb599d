"""The flags that scripts share, and how a script starts.

A script's flags are one dataclass: its own fields, and the groups below that it lists as bases. No group has a base.
A field's docstring is its help, and its type holds its range, as in `steps: AtLeastOne = 200`.
"""

import errno
import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, make_dataclass, replace
from pathlib import Path
from string import Template
from typing import Annotated, Any, Literal, TypeVar, get_type_hints

import tyro
from pydantic import Field, TypeAdapter, ValidationError

from skillforge import files, ranks, saved
from skillforge.episodes import UserError
from skillforge.masking import hide_secrets
from skillforge.skills import Library
from skillforge.text import printable

Flags = TypeVar("Flags")
AtLeastZero = Annotated[int, Field(ge=0)]
AtLeastOne = Annotated[int, Field(ge=1)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Odds = Annotated[float, Field(ge=1, allow_inf_nan=False)]
ZeroToOne = Annotated[float, Field(ge=0, le=1)]
Auto = Literal["auto"]
Switch = tyro.conf.DisallowNone[bool | None]  # --flag, --no-flag, or None if neither is given


@dataclass(kw_only=True)
class RunFlags:
    """What is played, and where the results go."""

    out: Path
    """The run's folder. It must be new or empty, unless --resume is given."""
    resume: bool = False
    """Go on with the run in --out, start it if there is none, and print its result if it is finished."""
    accept_changes: bool = False
    """Let --resume go on although the skills, data or model have changed. A finished evaluation is done again."""
    dry_run: bool = False
    """Check the flags, data, skills and teacher, then stop."""
    env: str = "auto"
    """The benchmark: smithy, alfworld, webshop, search, reasoning, answers, sql, or the path of your own .py file.
    auto: smithy, unless the model was trained on another benchmark. Then you must say which to play."""
    data: Path | None = None
    """The file or folder that holds the benchmark's data."""
    env_options: tuple[str, ...] = ()
    """The benchmark's own choices, each as KEY=VALUE."""
    env_timeout: AtLeastZero = 600
    """Seconds that your own environment may take over one call. Then its episode ends as an error. 0: no limit."""
    env_workers: AtLeastOne | None = None
    """Episodes of your own environment that step side by side, in threads. Default: 1, or --concurrency above 8."""
    max_error_share: ZeroToOne = 0.05
    """An evaluation or pre-retirement fails if more than this share of its episodes, and over one, end in an error."""
    skills: Path | None = None
    """A skill library. Default: the one saved with the model, else the benchmark's seed skills."""


@dataclass(kw_only=True)
class ModelFlags:
    """The model, and the hardware or server that runs it."""

    model: str = "Qwen/Qwen2.5-7B-Instruct"
    """A hub name, a model folder or a run folder. Where nothing is trained, also an OpenAI-compatible URL."""
    seed: AtLeastZero = 0
    """The seed of all that is random."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """Where models run. auto: the first of cuda, mps and cpu that is there."""
    precision: Literal["auto", "bf16", "fp32", "int8"] = "auto"
    """What to compute in. auto: bf16 if it is fast, else fp32, or int8 for a large teacher or judge on a CPU."""
    load_in_4bit: Switch = None
    """Hold the frozen base model in 4 bits. Training then needs LoRA. Default: only if the model was trained so."""
    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """The engine that samples. auto: vLLM on a GPU with bf16, if it is installed."""
    gpu_memory: ZeroToOne = 0.6
    """The share of the GPU's memory that vLLM takes while it is awake."""
    api_model: str | None = None
    """When the agent is a URL, the model's name there. Default: the only one that it serves."""
    api_options: str | None = None
    """Fields to add to each request to an API, as a JSON object. A null drops one, as in '{"seed": null}'."""
    api_key_variable: str | None = None
    """The environment variable with the key of the agent's server. Default: OPENAI_API_KEY, for OpenAI alone."""
    concurrency: AtLeastOne = 8
    """Calls to an API that are under way at once. Above 8, as many episodes of your own environment step at once."""


@dataclass(kw_only=True)
class PromptFlags:
    """How the agent plays. Code reads these through `prompt_form`, which fills in those that were left out."""

    history: Literal["auto", "all"] | AtLeastZero = "auto"
    """N: a fresh prompt each turn, with the last N turns. all: a transcript, far cheaper. auto: the model's, else 5."""
    think: Switch = None
    """Ask the agent to reason before it acts. Default: as the model was trained, else on."""
    show_actions: Switch = None
    """List the admissible actions in the prompt. Default: as the model was trained, else on."""
    prompt: Auto | Path | None = "auto"
    """A file of your own wording, with $instructions $format $goal $skills $history $observation $actions."""
    system_prompt: Auto | Path | None = "auto"
    """A file with the agent's system prompt. auto: the model's, else the one in its chat template."""
    top_k: Auto | AtLeastZero = "auto"
    """Skills retrieved for an episode. 0: play without skills. auto: the library's, else the model's, else 6."""
    embedder: Auto | str | None = "auto"
    """Retrieve skills with this embedding model, such as intfloat/e5-base-v2. auto: the model's, else BM25."""
    max_turns: Auto | AtLeastOne | None = "auto"
    """An episode ends after this many turns. auto: the model's, else the benchmark's limit."""
    max_prompt_tokens: Auto | AtLeastOne = "auto"
    """A prompt with more tokens than this loses its oldest turns. auto: the model's, else 4096."""
    max_reply_tokens: Auto | AtLeastOne = "auto"
    """The agent's reply is cut off after this many tokens. auto: the model's, else 512."""
    temperature: NotNegative = 1.0
    """The temperature at which the agent's replies are sampled. 0: always the likeliest token."""
    batch_size: AtLeastOne = 128
    """Episodes that are played at once, on each rank."""
    reward: Literal["success", "score"] = "success"
    """What counts in advantages, fitness, lift, contests and comparisons. score: the environment's, from 0 to 1."""


@dataclass(kw_only=True)
class TrainingFlags:
    """The weights that are trained, their optimiser, and their checkpoints."""

    lr: NotNegative | None = None
    """The learning rate. Default: the paper's for full training, and a larger one for LoRA."""
    lora_rank: AtLeastZero = 0
    """Train a LoRA adapter of this rank. 0: all weights, or the model's own adapter if it has one."""
    frozen_share: ZeroToOne = 0.0
    """Leave the embedding and this share of the layers, from the bottom, untrained. It saves their backward pass."""
    adam_8bit: bool = False
    """Keep Adam's moments in 8 bits. It works in one process only."""
    grad_clip: NotNegative = 1.0
    """A gradient with a larger norm is scaled down to this. 0: never."""
    micro_batch_tokens: AtLeastOne = 4096
    """Distinct tokens in a forward pass. Lower it to save memory: the gradient stays the same."""
    recompute: Literal["auto", "on", "off"] = "auto"
    """Gradient checkpointing, which saves memory and costs time. auto: on, except on a CPU."""
    pack: bool = True
    """Compute shared prefixes once. --no-pack runs row by row, with the model's own attention."""
    save_every: AtLeastOne = 10
    """Steps between checkpoints."""
    keep_checkpoints: AtLeastOne = 1
    """Checkpoints to keep. Older ones are deleted."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, which you install yourself."""
    wandb: bool = False
    """Also send the metrics to Weights & Biases, which you install yourself. WANDB_MODE=offline keeps them here."""


@dataclass(kw_only=True)
class ContestRules:
    """How skills get in, and whether they can leave. SkillForge and SESA share these."""

    promotion: Literal["uses", "contest"] = "uses"
    """Who enters. uses: every new skill, as in the papers. contest: only one that wins on other tasks (ours)."""
    retire: bool = True
    """Retire skills. --no-retire turns off both retirement and the cap."""
    contests: AtLeastOne = 8
    """Contests that are played at a time. The teacher is asked for more only when there are fewer contenders."""
    admit_odds: Odds = 20
    """A contender wins at these odds of a gain. One that gains nothing does so at most once in this many contests."""
    drop_odds: Odds = 20
    """A contender loses at these odds against a gain. Lower odds drop bad ones sooner, and more good ones too."""
    contest_groups: AtLeastOne = 300
    """A contender that is still undecided after this many groups is given up."""


@dataclass(kw_only=True)
class Rules(ContestRules):
    """The forging cycle. A skill's uses are the episodes that were shown it."""

    fitness: Literal["ratio", "average", "lift"] = "ratio"
    """Who leaves. ratio: by the share of a skill's uses that won. average: by its moving one. lift: by its effect."""

    # The paper's thresholds
    min_uses: AtLeastZero = 5
    """With fewer uses than this, a skill's fitness is 0.5 and it is not mutated."""
    promote_uses: AtLeastZero = 10
    """A skill on trial becomes active after this many uses."""
    demote_below: ZeroToOne = 0.5
    """A stable skill becomes active when its fitness falls below this."""
    retire_below: ZeroToOne = 0.4
    """An active skill is retired below this fitness, and may be mutated from it up to --stable-above."""
    retire_seed_uses: AtLeastZero = 50
    """The uses that a seed skill must have before it can be retired."""
    retire_child_uses: AtLeastZero = 20
    """The uses that a mutation's child must have before it can be retired."""
    max_retirements: AtLeastZero = 3
    """The most skills that one cycle retires, lowest fitness first."""
    stable_above: ZeroToOne = 0.7
    """An active skill becomes stable at this fitness or more, and is no longer mutated above it."""
    stable_uses: AtLeastZero = 30
    """The uses that a skill must have before it can become stable."""
    cap: AtLeastZero = 100
    """With more live skills than this, the least fit of the active ones are retired."""

    # What the teacher is asked
    max_mutations: AtLeastZero | None = None
    """The most children of one cycle. Default: 5, or 2 under lift without the contest, to give each enough uses."""
    parents: Literal["weak", "inverse", "uniform", "uses"] = "weak"
    """How parents are drawn. weak: by 1 - fitness. inverse: by 1 / fitness. uses: any live skill, by its uses."""
    new_skills: AtLeastZero | None = None
    """Kinds of failure that one cycle writes a lesson for. The contest adds --max-mutations. Default: 0, there 3."""
    teacher_tries: AtLeastZero = 2
    """Times that the teacher plays a task which the agent never won, so that it can write the lesson from a win."""
    max_failures: AtLeastZero = 8
    """Recent failed episodes that the teacher sees, each beside a win of the same task if there was one."""
    teacher_request: Literal["evidence", "paper", "example"] = "evidence"
    """evidence: wins beside losses, the other skills and what was tried. paper: analyse failures, answer in JSON.
    example: a lesson is the win itself, titled with its task. It suits an agent that is too small to follow a rule."""

    # Ours: lift
    retire_harm: NotNegative = 5.0
    """Under --fitness lift, a skill is retired when the evidence that it harms is over this."""
    stable_z: NotNegative = 2.75
    """Under --fitness lift, an active skill becomes stable when its lift is this many standard errors above zero."""
    demote_z: NotNegative = 1.0
    """Under --fitness lift, a stable skill becomes active when its lift falls below this many standard errors."""

    @property
    def mutations(self) -> int:
        default = 2 if self.fitness == "lift" and self.promotion == "uses" else 5
        return default if self.max_mutations is None else self.max_mutations

    @property
    def lessons(self) -> int:
        """The contest draws no parents: whether a lesson is a child follows from what it says."""
        if self.promotion == "uses":
            return self.new_skills or 0
        default = 3 if self.mutations else 0
        return self.mutations + (default if self.new_skills is None else self.new_skills)

    @property
    def asks_teacher(self) -> bool:
        return self.mutations + self.lessons > 0


@dataclass(kw_only=True)
class TeacherFlags:
    """The model that writes skills."""

    teacher: str = "policy"
    """Who writes skills: policy, which is --model, another local model, or an OpenAI-compatible URL."""
    teacher_model: str | None = None
    """When --teacher is a URL, the model's name there. Default: the only one that it serves."""
    teacher_options: str | None = None
    """When --teacher is a URL, the fields to add to its requests, as a JSON object. Default: --api-options."""
    teacher_key_variable: str | None = None
    """When --teacher is a URL, the environment variable that holds its key. Default: the agent's, on its server."""
    teacher_tokens: AtLeastOne = 1024
    """The teacher's reply is cut off after this many tokens."""


# --- What a trained model remembers ---

WORDING = "$instructions\n$format\n\nTask: $goal\n\n$skills\n\n$history\n\n$observation\n\n$actions"
FIELDS = re.findall(r"\$(\w+)", WORDING)


@dataclass(frozen=True, kw_only=True)
class PromptForm:
    """PromptFlags with every value filled in. The defaults are the paper's."""

    history: int | Literal["all"] = 5
    think: bool = True
    show_actions: bool = True
    prompt: Path | None = None
    system_prompt: Path | None = None
    top_k: int = 6
    embedder: str | None = None
    max_turns: int | None = None
    max_prompt_tokens: int = 4096
    max_reply_tokens: int = 512
    temperature: float = 1.0
    batch_size: int = 128
    reward: str = "success"

    def wording(self, default: str = WORDING) -> Template:
        template = Template(files.read_text(self.prompt) if self.prompt else default)
        unknown = set(template.get_identifiers()) - set(FIELDS)
        if unknown:
            raise UserError(f"{self.prompt} has ${min(unknown)}: use ${', $'.join(FIELDS)}, or $$ for a dollar sign")
        if "observation" not in template.get_identifiers():
            raise UserError(f"{self.prompt} never shows the agent what it sees: add $observation")
        return template

    def system(self) -> str:
        return files.read_text(self.system_prompt).strip() if self.system_prompt else ""


LEFT_OUT = {field.name: field.default for field in fields(PromptFlags) if field.default in ("auto", None)}
REMEMBERED = list(LEFT_OUT)  # these are saved with a trained model


def prompt_form(
    flags: PromptFlags, model: str, env: str, skills: Path | None = None, defaults: PromptForm | None = None
) -> PromptForm:
    """Each value comes from the flags, else the library (only top_k), else the model's training, else the defaults."""
    remembered = {name: value for name, value in saved.form_of(model, env).items() if name in REMEMBERED}
    if skills and skills.exists() and not skills.is_fifo():  # reading a pipe would empty it
        top_k = Library.load(skills).top_k
        if top_k:
            remembered["top_k"] = top_k
    values = {field.name: getattr(flags, field.name) for field in fields(PromptFlags)}
    given = {name: value for name, value in values.items() if name not in LEFT_OUT or value != LEFT_OUT[name]}
    form = replace(defaults or PromptForm(), **remembered | given)
    form.wording()  # so that a wrong file shows now
    form.system()
    return form


# --- Starting a script ---


def check_values(flags: Any) -> None:
    """Holds each flag to its type and range. A path may be given as text, and a model's folder as a Path."""
    hints = get_type_hints(type(flags), include_extras=True)
    for field in fields(flags):
        value = getattr(flags, field.name)
        try:
            checked = TypeAdapter(hints[field.name]).validate_python(str(value) if isinstance(value, Path) else value)
        except ValidationError as error:
            remedy = error.errors()[-1]["msg"].replace("Input", "it")
            raise UserError(f"--{field.name.replace('_', '-')} is {value}: {remedy}") from None
        setattr(flags, field.name, Path(os.path.expanduser(checked)) if isinstance(checked, Path) else checked)


def split_line(line: str, what: str) -> list[str]:
    """The words of flags that were given as one text."""
    try:
        return shlex.split(line)
    except ValueError as error:
        raise UserError(f"cannot read {what} ({error}): check its quotes") from None


def overridden(flags: Flags, words: list[str], where: str) -> Flags:
    """The flags with a command line on top, checked. `where` names that line in an error."""
    if words:
        flags = tyro.cli(type(flags), args=words, default=flags, prog=where)
    check_values(flags)
    return flags


def settle(flags: ModelFlags, other_model: str | None = None) -> None:
    """The first line of each command, so that a call from Python does what the command line does.

    `other_model` is a curator or an executor.
    """
    check_values(flags)
    if flags.load_in_4bit is None:
        flags.load_in_4bit = saved.note(flags.model).get("form", {}).get("load_in_4bit", False)
    if isinstance(flags, RunFlags) and flags.env == "auto":
        flags.env = _default_env([flags.model, str(other_model or flags.model)])


def _default_env(models: list[str]) -> str:
    """A model's own benchmark is not taken for it: that needs its --data too, and may be a stranger's .py file."""
    for model in models:
        env = saved.note(model).get("env", "smithy")
        if env != "smithy":
            raise UserError(f"{model} was trained on {env}: give --env {env} and its --data, or another --env")
    return "smithy"


def launch(commands: Mapping[Any, Callable[..., None]], about: str | None, args: Sequence[str] | None = None) -> None:
    """Parse one of the dataclasses and call its function. A UserError ends the script with its one line."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a model's odd character must not end a run in a log file
    args = sys.argv[1:] if args is None else args
    kind = next(iter(commands))
    program = sys.argv[0]
    if len(commands) > 1:
        kind = _choose_command(commands, args, about)
        about = kind.__doc__
        program += f" {args[0]}"
        args = args[1:]
    wants_help = {"-h", "--help"} & set(args) and hasattr(kind, "MAIN_FLAGS")
    with plain_errors():
        commands[kind](tyro.cli(_in_groups(kind) if wants_help else kind, args=args, description=about, prog=program))


@contextmanager
def plain_errors() -> Iterator[None]:
    """What is no fault of the code ends the program without a traceback."""
    try:
        yield
        sys.stdout.flush()
    except UserError as error:
        where = f" on rank {ranks.rank()}" if ranks.count() > 1 else ""
        line = " ".join(str(error).split())
        sys.exit(f"error{where}: {printable(hide_secrets(line, is_code=True))}")
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        try:
            sys.stdout.flush()
        except OSError:  # Python would try again as it exits, and complain
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141 if error.errno == errno.EPIPE else "error: the disk is full: make room, and use --resume")


def _choose_command(commands: Mapping[Any, Any], args: Sequence[str], about: str | None) -> Any:
    """The class PreRetire is the command pre-retire."""
    named = {re.sub("(?<=.)(?=[A-Z])", "-", kind.__name__).lower(): kind for kind in commands}
    command = args[0].replace("_", "-") if args else ""
    if command not in named:
        tyro.extras.subcommand_cli_from_dict(named, args=args[:1], description=about)  # lists them, and exits
    return named[command]


def _in_groups(kind: Any) -> Any:
    """For --help alone. tyro draws a box for each nested class: one for the script's MAIN_FLAGS, then one a group."""
    headings = dict.fromkeys(kind.MAIN_FLAGS.split(), "main")
    for group in (*kind.__mro__[1:-1], kind):
        heading = group.__name__.removesuffix("Flags").lower() if group is not kind else "more"
        headings |= {name: heading for name in vars(group).get("__annotations__", {}) if name not in headings}
    boxes = []
    for heading in dict.fromkeys(headings.values()):
        shown = {name: kind.__dataclass_fields__[name] for name in headings if headings[name] == heading}
        boxes.append((heading, type(heading, (kind,), {"__dataclass_fields__": shown, "__doc__": " "})))
    return tyro.conf.OmitArgPrefixes[make_dataclass("Groups", boxes)]  # type: ignore[misc]
