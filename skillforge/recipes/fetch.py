"""`./run.sh setup RECIPE`: fetch its models and data, for a machine that then runs offline."""

import shlex
from pathlib import Path

from skillforge import saved
from skillforge.recipes import processes
from skillforge.recipes.catalogue import Sesa
from skillforge.recipes.request import Flag, shared_flags, split_flags, value_of, words_of
from skillforge.recipes.routing import Router, Stage

_CHAT_MODELS = ("model", "teacher", "executor", "judge", "curator")  # the flags that name one

# By the calls that will load the model, which also work through a mirror that lists no files.
_FETCH_MODEL = """
import sys
import transformers
loader, name = sys.argv[1:]
transformers.AutoTokenizer.from_pretrained(name)
getattr(transformers, loader).from_pretrained(name, device_map="meta")
"""


def _variants(flags: list[Flag]) -> list[list[Flag]]:
    """The flags of each of an ablation's own variants, which are given as NAME=FLAGS."""
    words = words_of([flag for flag in flags if flag.name == "variants"])
    return [split_flags(shlex.split(word.partition("=")[2])) for word in words if "=--" in word]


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


def _fetch_models(router: Router, stages: list[Stage]) -> None:
    request = router.request
    trained_later = {f"{request.out}/{stage.folder}" for stage in stages}
    models: list[tuple[str, str | None]] = []
    for stage in stages:
        flags = [flag for flag in split_flags(router.arguments(stage)) if flag.words[-1] not in trained_later]
        for own_flags in [flags, *_variants(flags)]:
            models += _models_in(own_flags)
    models += [("AutoModelForCausalLM", name) for name in request.recipe.other_models]
    for loader, name in dict.fromkeys(models):
        if name and _is_on_the_hub(name):
            processes.run(["-c", _FETCH_MODEL, loader, name])


def fetch(router: Router, stages: list[Stage], scripts: Path) -> None:
    request = router.request
    _fetch_models(router, stages)
    if isinstance(request.recipe, Sesa):
        return  # its corpus is generated, or the user's own

    envs = str(scripts / "envs.py")
    flags = [*shared_flags(request.recipe), *request.flags]
    env = value_of(flags, "env") or "smithy"
    data = [flag for flag in flags if flag.name == "data"]
    options = [flag for flag in flags if flag.name == "env-options"]
    if env == "alfworld":
        processes.run([envs, "download", env, *words_of(data)])
    # Starting one task builds the benchmark's index, or says how to get its data.
    processes.run([envs, "play", "--env", env, *words_of(data), *words_of(options)], quiet=True)
