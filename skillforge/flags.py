"""The flags that mean the same in every script.

The rollout, the sampler and the learner each ask for a small class of their own: `Playing`, `SamplerFlags` and
`LearnerFlags`. A script's flags inherit from them. HEADING names a class's group in --help.
"""

from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, get_type_hints

from skillforge import locating
from skillforge.errors import UserError
from skillforge.prompt_form import PromptForm, TokenLimits
from skillforge.ranges import AtLeastOne, AtLeastZero, NotNegative, ZeroToOne, check_ranges


@dataclass(kw_only=True)
class Compute:
    HEADING = "machine"

    seed: AtLeastZero = 0
    """The seed of all that is random."""
    device: Literal["auto", "cuda", "mps", "cpu"] = "auto"
    """Where models run. auto: the first of cuda, mps and cpu that is there."""
    precision: Literal["auto", "bf16", "fp32", "int8"] = "auto"
    """What to compute in. int8 is for frozen models on a CPU. auto: bf16 if it is fast, else fp32, or int8 over 1B."""
    concurrency: AtLeastOne = 8
    """Calls to an API that are under way at once. Above 8, as many episodes of your own environment step at once."""
    api_options: str | None = None
    """Fields to add to each request to an API, as a JSON object. A null drops one, as in '{"seed": null}'."""
    api_key_variable: str = "OPENAI_API_KEY"
    """The name of the environment variable that holds an API's key."""


@dataclass(kw_only=True)
class ModelFlags(Compute):
    model: str = "Qwen/Qwen2.5-7B-Instruct"
    """The model to start from: a hub name, a model folder or a run folder."""
    load_in_4bit: bool = False
    """Hold the frozen base model in 4 bits. Training then needs LoRA."""


@dataclass(kw_only=True)
class Playing(PromptForm, Compute):
    HEADING = "sampling"

    temperature: NotNegative = 1.0
    """The temperature at which the agent's replies are sampled. 0: always the likeliest token."""
    batch_size: AtLeastOne = 128
    """Episodes that are played at once, on each rank."""
    reward: Literal["success", "score"] = "success"
    """What counts in advantages, fitness, lift, contests and comparisons. score: the environment's, from 0 to 1."""


@dataclass(kw_only=True)
class SamplerFlags(TokenLimits, ModelFlags):
    HEADING = "sampling"

    sampler: Literal["auto", "vllm", "transformers"] = "auto"
    """The engine that samples. auto: vLLM on a GPU with bf16, if it is installed."""
    gpu_memory: ZeroToOne = 0.6
    """The share of the card that vLLM takes while it is awake."""


@dataclass(kw_only=True)
class LearnerFlags(ModelFlags):
    HEADING = "training"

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


@dataclass(kw_only=True)
class TeacherFlags(Compute):
    HEADING = "teacher"

    teacher: str = "policy"
    """Who writes skills: policy, a local model, or an OpenAI-compatible URL."""
    teacher_model: str | None = None
    """When --teacher is a URL, the model's name there. Default: the only one that it serves."""
    teacher_options: str | None = None
    """When --teacher is a URL, the fields to add to its requests, as a JSON object. Default: --api-options."""
    teacher_key_variable: str | None = None
    """When --teacher is a URL, the environment variable that holds its key. Default: --api-key-variable."""
    teacher_tokens: AtLeastOne = 1024
    """The teacher's reply is cut off after this many tokens."""
    teacher_temperature: NotNegative = 0.7
    """The temperature at which the teacher's replies are sampled."""


class _KnowsItsDefaults:
    """Notes which flags were left out when the object was made: `history=5` is a choice, and the default 5 is not."""

    __slots__ = ("_left_out",)  # not in vars(), which holds the flags alone
    _left_out: dict[str, Any]

    def __new__(cls: Any, *_: Any, **given: Any) -> Any:
        flags = object.__new__(cls)
        flags._left_out = {field.name: field.default for field in fields(cls) if field.name not in given}
        return flags


@dataclass(kw_only=True)
class Common(Playing, SamplerFlags, _KnowsItsDefaults):
    HEADING = "run"

    out: Path
    """The run's folder. It must be new or empty, unless --resume is given."""
    resume: bool = False
    """Go on with the run in --out, start it if there is none, and print its result if it is finished."""
    accept_changes: bool = False
    """Let --resume go on although the skills, data, model or code have changed. A finished evaluation is done again."""
    env: str = "smithy"
    """The benchmark: smithy, alfworld, webshop, search, reasoning, answers, or the path of your own .py file."""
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
    dry_run: bool = False
    """Check the flags, data, skills and teacher, then stop."""

    def __post_init__(self) -> None:
        with suppress(UserError):  # the model may not have been trained yet: `settle` looks again
            _adopt_form(self)

    def agent(self) -> str:
        """The model that plays the benchmark."""
        return self.model


@dataclass(kw_only=True)
class Frozen(Common):
    """For commands that train nothing, where --model may also be an OpenAI-compatible URL."""

    api_model: str | None = None
    """When --model is an OpenAI-compatible URL, the model's name there. Default: the only one that it serves."""


@dataclass(kw_only=True)
class Training(Common, LearnerFlags):
    HEADING = "training"

    lr: NotNegative | None = None
    """The learning rate. Default: the paper's for full training, and a larger one for LoRA."""
    tensorboard: bool = False
    """Also write the metrics for TensorBoard, which you install yourself."""
    wandb: bool = False
    """Also send the metrics to Weights & Biases, which you install yourself. WANDB_MODE=offline keeps them here."""


def remembered_form(flags: Common) -> dict[str, Any]:
    """A model that was trained here is prompted as it was then: these are the defaults that it brings."""
    form = locating.form_of(str(flags.agent()), str(flags.env))
    if flags.agent() != flags.model:
        form.pop("load_in_4bit", None)  # that flag is about --model
    return form


def _adopt_form(flags: Common) -> None:
    for name, value in remembered_form(flags).items():
        if name in flags._left_out and getattr(flags, name) == flags._left_out[name]:
            setattr(flags, name, value)
            flags._left_out = flags._left_out | {name: value}


def settle(flags: Any) -> None:
    """The first line of each command, so that a call from Python does what the command line does."""
    for name, hint in get_type_hints(type(flags)).items():
        value = getattr(flags, name, None)
        if isinstance(value, str) and hint in (Path, Path | None):
            setattr(flags, name, Path(value))
        elif isinstance(value, Path) and hint in (str, str | None):
            setattr(flags, name, str(value))
    check_ranges(flags)
    if isinstance(flags, Common):
        _adopt_form(flags)
