"""`./run.sh setup RECIPE`: fetch its models and data, for a machine that then runs offline."""

from pathlib import Path

from skillforge.recipes import processes
from skillforge.recipes.catalogue import Sesa
from skillforge.recipes.request import Request, shared_flags, value_of, words_of

# By the calls that will load the model, which also work through a mirror that lists no files.
_FETCH_MODEL = """
import sys
import transformers
transformers.AutoTokenizer.from_pretrained(sys.argv[1])
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], device_map="meta")
"""


def fetch(request: Request, scripts: Path) -> None:
    for model in (request.model, *request.recipe.other_models):
        if not Path(model).is_dir():
            processes.run(["-c", _FETCH_MODEL, model])
    if isinstance(request.recipe, Sesa):
        return  # its corpus is generated, or the user's own

    envs = str(scripts / "envs.py")
    shared = shared_flags(request.recipe)
    flags = [*shared, *request.flags]
    env = value_of(shared, "env") or "smithy"
    data = [flag for flag in flags if flag.name == "data"]
    options = [flag for flag in flags if flag.name == "env-options"]
    if env == "alfworld":
        processes.run([envs, "download", env, *words_of(data)])
    # Starting one task builds the benchmark's index, or says how to get its data.
    processes.run([envs, "play", "--env", env, *words_of(data), *words_of(options)], quiet=True)
