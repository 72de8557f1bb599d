"""The recipes. To add one, copy a record in RECIPES and change it.

A record gives each stage its flags, as you would type them. It says only how the recipe departs from the scripts'
defaults, which are the papers' numbers. plans.py puts the stages in order.

`./run.sh --help` runs this file before anything is installed, so it imports only the standard library.
"""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Recipe:
    about: str
    """Its line in --help."""
    model: str
    shared: str
    """Flags for every stage whose script has them. A stage's own flags win over these."""
    evaluate: str = ""
    """Each evaluate.py at the end."""
    gpus: int = 1
    other_models: tuple[str, ...] = ()
    """Chat models that no flag names, such as one that your environment loads, for `./run.sh setup` to fetch too."""
    minutes: dict[str, float] = field(default_factory=dict, kw_only=True, compare=False)
    """What each stage took on one CPU core in fp32, by its folder, if it was measured. The time left comes from it."""


@dataclass(frozen=True)
class SkillForge(Recipe):
    warm_up: str = ""
    """train_sft.py on an expert's episodes, for a model that is too small ever to win. Empty: no such stage."""
    cold_start: bool = True
    """Pre-retire, and fine-tune on those episodes. False: GRPO starts from the model as it is."""
    pre_retire: str = ""
    """forge.py pre-retire."""
    sft: str = ""
    """train_sft.py on the wins of pre-retirement: the cold start."""
    grpo: str = ""
    """train_grpo.py."""
    evaluate_start: str = ""
    """Further flags for the evaluations of the models from before GRPO."""
    as_published: bool = False
    """Start from SkillRL's ALFWorld skills, which `./run.sh setup` fetches, and refuse to run without a --teacher."""


@dataclass(frozen=True)
class SkillOS(Recipe):
    executor: str = ""
    """train_sft.py, which teaches a small executor to follow skills. Empty: the executor is the model as it is."""
    executor_model: str = ""
    """The executor's model. Empty: the curator's."""
    rival_model: str = ""
    """Who writes the baselines' memories, and is the untrained curator. Empty: the curator's model."""
    streams: str = ""
    """Flags for all the stages after that one, which play streams of tasks."""
    warm_up: str = ""
    """train_sft.py, which teaches a small curator to write calls. Empty: no such stage."""
    curator: str = ""
    """train_curator.py."""


@dataclass(frozen=True)
class Sesa(Recipe):
    warm_up: str = ""
    """train_sft.py on a generated almanac. Self-play then reads another, unless --data is given. Empty: neither."""
    selfplay: str = ""
    """train_selfplay.py, for SESA and for its baseline SSP."""
    almanac: str = ""
    """Further flags of `envs.py almanac`, for both editions."""


SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL_TEACHER = f"--teacher {SMALL_MODEL} --teacher-tokens 40"
FEW_LESSONS = "--promotion contest --teacher-tries 0 --new-skills 1"  # that teacher would win nothing
MIDDLE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
LARGEST_MODEL = "HuggingFaceTB/SmolLM3-3B"
CHEAP_PROMPTS = "--history all --no-think --no-show-actions"
QWEN3 = "--no-think"  # its own thinking would not end within a reply of 512 tokens

# The forging testbed's prompts and warm-up, with which GRPO has been seen to learn. A third of the games are won at
# first, so retirement by success would take good skills too.
TWELVE_TURNS = f"--env alfworld {CHEAP_PROMPTS} --top-k 4 --max-reply-tokens 16 --max-turns 12"
ADVICE = """--env-options warm_up=advice --expert-episodes 1000 --epochs 1 --episodes-per-step 2 --max-turns 30
    --frozen-share 0.5"""
# Small groups, since each task shows only where its own things lie.
CONTEST = """--group-size 4 --kl 0 --frozen-share 0.67 --valid-every 0 --promotion contest --forge-every 4 --contests 1
    --drop-odds 5 --new-skills 1 --max-mutations 0 --no-retire --max-failures 1 --teacher-tokens 80
    --teacher-tries 0"""

DEFAULT = "smithy"
RECIPES: dict[str, Recipe] = {
    "smithy": SkillForge(
        about="SkillForge in a small built-in world, on a CPU",
        model=SMALL_MODEL,
        shared=f"--env smithy {CHEAP_PROMPTS} --top-k 4 --max-reply-tokens 8 --micro-batch-tokens 1536",
        # After a longer warm-up, a policy that is wrong is wrong in all of a group, and there is no win to learn from.
        warm_up="--expert-episodes 600 --epochs 1 --episodes-per-step 4 --lr 4e-4 --frozen-share 0.5",
        pre_retire="--episodes 160",
        sft="--epochs 1 --frozen-share 0.5",
        # At a higher rate the policy learns a rule before the skill that states it can win its contest.
        # Lift, since the paper's fitness calls a useless skill stable, and after a weak cold start retires true ones.
        # The teacher would win no order, so it writes from the agent's episodes alone.
        # An order takes three turns. In training, the few episodes that need more would take many passes of their own.
        # Training success is flat by the last steps. A validation costs two of them, and has not chosen an earlier one.
        grpo=f"""--steps 24 --tasks-per-step 12 --group-size 8 --lr 2e-5 --kl 0 --frozen-share 0.67 --max-turns 3
            --valid-every 0 --save-every 12 --fitness lift --promotion contest --forge-every 1 --admit-odds 5
            --drop-odds 3 --max-mutations 4 --new-skills 0 --max-failures 1 --teacher {MIDDLE_MODEL}
            --teacher-tokens 12 --teacher-tries 0""",
        evaluate="--temperature 1 --max-turns 5",
        evaluate_start="--limit 48",
        minutes={"warm-up": 3.4, "pre-retire": 1, "sft": 0.9, "grpo": 7.1}
        | {"test-warm-up": 0.4, "test-sft": 0.4, "test-grpo": 1.4},
    ),
    "sql-cpu": SkillForge(
        about="SkillForge on GeoQuery's text-to-SQL, from an untouched model and no skills, on a CPU",
        model=MIDDLE_MODEL,
        shared="--env sql --no-think --top-k 1 --max-reply-tokens 40",
        cold_start=False,
        # This model cannot follow a rule in prose, but it can adapt an example.
        # An example has won a task already, and the run is short. So one clear gain on another task admits it.
        # A 1.7B teacher seldom wins the commonest questions, even in eight tries.
        grpo=f"""--steps 11 --tasks-per-step 32 --group-size 4 --lr 5e-5 --temperature 0.7 --kl 0 --frozen-share 0.5
            --valid-every 0 --no-explore --no-retire --forge-every 2 --max-mutations 0 --new-skills 16
            --teacher {LARGEST_MODEL} --teacher-tokens 40 --teacher-tries 3 --teacher-request example
            --promotion contest --contests 24 --admit-odds 1.4 --drop-odds 2 --contest-groups 3""",
        evaluate="--temperature 0",
    ),
    "alfworld-cpu": SkillForge(
        about="SkillForge on ALFWorld, on a CPU",
        model=SMALL_MODEL,
        shared=f"--env alfworld {CHEAP_PROMPTS} --top-k 4 --max-reply-tokens 16 --batch-size 48",
        warm_up="--env-options warm_up=drills --expert-episodes 1000 --epochs 1 --episodes-per-step 2 --lr 2e-4",
        pre_retire="--episodes 48 --max-turns 25 --temperature 0.4",
        sft="--epochs 1 --lr 5e-6 --episodes-per-step 8",
        grpo=f"""--steps 10 --tasks-per-step 4 --group-size 4 --lr 3e-6 --max-turns 25 --valid-every 0
            {FEW_LESSONS} --forge-every 5 {SMALL_TEACHER} --max-failures 3""",
        evaluate="--temperature 0.4 --max-turns 50 --repeats 3 --batch-size 144",
    ),
    "alfworld-forge": SkillForge(
        about="Our testbed for forging: ALFWorld in 12 turns, from a model that knows no places, on a CPU",
        model=SMALL_MODEL,
        shared=f"{TWELVE_TURNS} --batch-size 48",
        warm_up=f"{ADVICE} --lr 3e-4",
        pre_retire="--episodes 48",
        sft="--epochs 1 --lr 5e-6 --episodes-per-step 8 --frozen-share 0.5",
        grpo=f"--steps 16 --tasks-per-step 10 --lr 3e-5 {CONTEST} --teacher {LARGER_MODEL}",
    ),
    "webshop-cpu": SkillForge(
        about="SkillForge on WebShop, on a CPU",
        model=SMALL_MODEL,
        shared=f"""--env webshop {CHEAP_PROMPTS} --top-k 2 --max-reply-tokens 72 --max-turns 6 --batch-size 16
            --micro-batch-tokens 1536""",
        warm_up="--expert-episodes 100 --epochs 1 --episodes-per-step 1 --lr 2e-4",
        pre_retire="--episodes 32 --temperature 0.7",
        sft="--epochs 1 --lr 2e-5 --episodes-per-step 4",
        grpo=f"""--steps 2 --tasks-per-step 2 --group-size 4 --lr 5e-6 --valid-every 0
            {FEW_LESSONS} --forge-every 2 {SMALL_TEACHER} --max-failures 2 --max-mutations 2""",
        evaluate="--temperature 0.4 --limit 30",
    ),
    "search-cpu": SkillForge(
        about="SkillForge on search QA, on a CPU",
        model=SMALL_MODEL,
        shared="""--env search --history all --no-think --top-k 2 --max-reply-tokens 48 --max-turns 3 --batch-size 32
            --micro-batch-tokens 1536""",
        warm_up="--expert-episodes 120 --epochs 1 --episodes-per-step 1 --lr 2e-4",
        pre_retire="--episodes 48 --temperature 0.7",
        sft="--epochs 1 --lr 2e-5 --episodes-per-step 4",
        grpo=f"""--steps 2 --tasks-per-step 4 --group-size 4 --lr 5e-6 --valid-every 0
            {FEW_LESSONS} --forge-every 2 {SMALL_TEACHER} --max-failures 2 --max-mutations 2""",
        evaluate="--temperature 0 --limit 50",
    ),
    "alfworld-t4": SkillForge(
        about="SkillForge on ALFWorld in 12 turns, on a free 16 GB T4, which has no bf16",
        model=SMALL_MODEL,
        shared=f"{TWELVE_TURNS} --precision fp32 --sampler transformers",
        warm_up=f"{ADVICE} --lr 3e-4",
        pre_retire="--episodes 48",
        sft="--epochs 1 --lr 5e-6 --episodes-per-step 8 --frozen-share 0.5",
        # The testbed's own teacher takes 11 GB of main memory in fp32, which is nearly all that a free notebook has.
        grpo=f"--steps 16 --tasks-per-step 10 --lr 3e-5 {CONTEST} --teacher {MIDDLE_MODEL}",
    ),
    # The testbed's learning rates are divided by 3, as this model is nearly 3 times as wide.
    "alfworld-hour": SkillForge(
        about="SkillForge on ALFWorld in 12 turns with a 1.5B model, sized for an hour on one 24 GB GPU",
        model="Qwen/Qwen2.5-1.5B-Instruct",
        shared=f"{TWELVE_TURNS} --gpu-memory 0.4",
        warm_up=f"{ADVICE} --lr 1e-4",
        pre_retire="--episodes 48",
        sft="--epochs 1 --lr 2e-6 --episodes-per-step 8 --frozen-share 0.5",
        grpo=f"--steps 32 --tasks-per-step 16 --lr 1e-5 --save-every 16 {CONTEST} --teacher {MIDDLE_MODEL}",
    ),
    "alfworld-lora": SkillForge(
        about="SkillForge on ALFWorld with LoRA, on one 24 GB GPU",
        model="Qwen/Qwen2.5-3B-Instruct",
        shared="--env alfworld --gpu-memory 0.55 --lora-rank 32",
        grpo="--teacher-request paper",
    ),
    "alfworld": SkillForge(
        about="SkillForge on ALFWorld with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen2.5-7B-Instruct",
        gpus=8,
        shared="--env alfworld --micro-batch-tokens 16384",
        grpo="--teacher-request paper",
    ),
    "alfworld-paper": SkillForge(
        about="SkillForge on ALFWorld as close to the paper as we come, on 8 GPUs. It needs --teacher",
        model="Qwen/Qwen2.5-7B-Instruct",
        gpus=8,
        as_published=True,
        shared="--env alfworld --micro-batch-tokens 16384",
        grpo="--teacher-request paper --exact-kl --importance-cap 0",
        evaluate="--split valid_unseen --repeats 5",
    ),
    "webshop": SkillForge(
        about="SkillForge on WebShop with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen2.5-7B-Instruct",
        gpus=8,
        shared="--env webshop --max-prompt-tokens 6000 --max-reply-tokens 768 --micro-batch-tokens 16384",
        pre_retire="--episodes 450",
        grpo="--teacher-request paper --cap 95",
    ),
    "search": SkillForge(
        about="SkillForge on search QA with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen2.5-7B-Instruct",
        gpus=8,
        shared="--env search --max-prompt-tokens 5000 --max-reply-tokens 700 --micro-batch-tokens 16384",
        pre_retire="--episodes 400",
        grpo="--teacher-request paper --cap 85 --valid-limit 500",
    ),
    # The SkillForge paper has no such run: the limit on replies is SkillOS's.
    "reasoning": SkillForge(
        about="SkillForge on reasoning problems, on 8 GPUs",
        model="Qwen/Qwen2.5-7B-Instruct",
        gpus=8,
        shared="--env reasoning --max-reply-tokens 4096 --micro-batch-tokens 16384",
        grpo="--teacher-request paper --valid-limit 500",
    ),
    "curator": SkillOS(
        about="SkillOS in the small built-in world, on a CPU",
        model=SMALL_MODEL,
        shared=f"--env smithy {CHEAP_PROMPTS} --top-k 4 --max-reply-tokens 8 --micro-batch-tokens 1536",
        executor="--expert-episodes 2000 --epochs 1 --episodes-per-step 8 --lr 2e-4",
        streams="--env-options worlds=8",
        warm_up="--role curator --expert-episodes 400 --epochs 1 --episodes-per-step 4 --lr 3e-4",
        curator=f"""--steps 20 --tasks-per-step 2 --stream-length 4 --lr 2e-5 --kl 0 --curator-tokens 144
            --judge {SMALL_MODEL} --judge-tokens 3""",
        evaluate="--stream-per-type --outcome true --curator-tokens 144",
    ),
    "curator-sql": SkillOS(
        about="SkillOS on GeoQuery's text-to-SQL, on a CPU",
        model=SMALL_MODEL,
        executor_model=MIDDLE_MODEL,
        rival_model=LARGER_MODEL,
        shared="--env sql --no-think --top-k 2 --max-reply-tokens 40 --curator-tokens 128 --micro-batch-tokens 1536",
        # Untouched, it copies an example with the names of the wrong question.
        executor="--expert-episodes 320 --epochs 1 --episodes-per-step 8 --lr 1e-4 --frozen-share 0.4",
        # This executor wins too seldom for its own wins to fill a memory. So the curator learns from a larger model's.
        warm_up=f"""--role curator --expert {LARGER_MODEL} --expert-episodes 720 --epochs 1 --episodes-per-step 4
            --lr 4e-4 --frozen-share 0.3""",
        curator="""--steps 8 --tasks-per-step 2 --group-size 4 --stream-length 12 --lr 2e-5 --kl 0 --frozen-share 0.5
            --temperature 0.7 --content-weight 0""",
        evaluate="--stream-per-type --limit 135 --outcome true --temperature 0",
    ),
    "curator-alfworld": SkillOS(
        about="SkillOS on ALFWorld with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen3-8B",
        gpus=8,
        shared=f"""--env alfworld {QWEN3} --history 3 --top-k 5 --gpu-memory 0.4 --max-turns 30
            --micro-batch-tokens 20480""",
        curator="--outcome judged",
        evaluate="--split valid_seen",
    ),
    "curator-webshop": SkillOS(
        about="SkillOS on WebShop with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen3-8B",
        gpus=8,
        shared=f"""--env webshop {QWEN3} --history 3 --top-k 5 --gpu-memory 0.4 --max-turns 30
            --micro-batch-tokens 20480""",
        curator="--outcome judged --steps 50",
    ),
    "curator-reasoning": SkillOS(
        about="SkillOS on reasoning problems with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen3-8B",
        gpus=8,
        shared="""--env reasoning --history 3 --top-k 5 --gpu-memory 0.4 --max-reply-tokens 4096
            --micro-batch-tokens 20480""",
        curator="--outcome judged --steps 100 --groups tags --stream-length 12",
    ),
    "selfplay": Sesa(
        about="SESA on a small generated almanac, on a CPU",
        model=SMALL_MODEL,
        shared="""--env search --env-options passages=2 --history all --no-think --top-k 2 --max-reply-tokens 40
            --max-turns 3 --micro-batch-tokens 1536""",
        warm_up="--role selfplay --expert-episodes 600 --epochs 1 --episodes-per-step 3 --lr 2e-4",
        selfplay=f"""--steps 30 --tasks-per-step 10 --questions-per-target 2 --max-hops 2 --solver-tasks 10
            --lr 1e-5 --kl 0 --invalid-penalty 0.3 --enforce-hops
            --promotion contest --distil-every 5 --min-queued 4 --max-distilled 6 {SMALL_TEACHER}""",
        evaluate="--temperature 0",
    ),
    "selfplay-habit": Sesa(
        about="Our testbed for SESA's memory: an almanac that needs a search habit which the solver lacks, on a CPU",
        model=SMALL_MODEL,
        almanac="--scattered",
        shared="""--env search --env-options passages=2 --history all --no-think --top-k 1 --max-reply-tokens 40
            --max-turns 3 --micro-batch-tokens 1536""",
        warm_up="--role selfplay --expert-episodes 2400 --epochs 1 --episodes-per-step 6 --lr 4e-4 --frozen-share 0.5",
        # The teacher's first line is its rule. What follows takes three times as long, and distracts this solver.
        # At a temperature of 1, miscopied names hide what a card gains. Few cards are good, so many must play.
        selfplay=f"""--steps 12 --tasks-per-step 10 --questions-per-target 2 --max-hops 2 --solver-tasks 32
            --lr 1e-5 --kl 0 --frozen-share 0.67 --temperature 0.7 --invalid-penalty 0.3 --enforce-hops --no-seed-bank
            --promotion contest --admit-odds 5 --drop-odds 3 --contests 12 --distil-every 2 --min-queued 2
            --max-distilled 8 --show-missed --mask-names --teacher {LARGER_MODEL} --teacher-tokens 28""",
        evaluate="--temperature 0",
    ),
    "selfplay-search": Sesa(
        about="SESA on search QA with the paper's model and sizes, on 8 GPUs",
        model="Qwen/Qwen3-4B",
        gpus=8,
        shared=f"""--env search {QWEN3} --history all --top-k 3 --max-turns 10 --max-prompt-tokens 8192
            --embedder intfloat/e5-base-v2 --micro-batch-tokens 16384""",
        evaluate="--temperature 0",
    ),
}

# From each model's config.json, so that --dry-run can size these recipes offline. Any other model's is fetched.
SHAPES = {  # family, vocabulary, width, inner width, layers, heads, heads of keys, whether the output layer is tied
    SMALL_MODEL: ("llama", 49152, 576, 1536, 30, 9, 3, True),
    MIDDLE_MODEL: ("llama", 49152, 960, 2560, 32, 15, 5, True),
    LARGER_MODEL: ("llama", 49152, 2048, 8192, 24, 32, 32, True),
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", 151936, 1536, 8960, 28, 12, 2, True),
    "Qwen/Qwen2.5-3B-Instruct": ("qwen2", 151936, 2048, 11008, 36, 16, 2, True),
    "Qwen/Qwen2.5-7B-Instruct": ("qwen2", 152064, 3584, 18944, 28, 28, 4, False),
}
OFFICIAL_SPLITS = {"alfworld": {"train": 3553, "valid_seen": 140, "valid_unseen": 134}}
SKILLRL_URL = (
    "https://raw.githubusercontent.com/aiming-lab/SkillRL/48c8446/memory_data/alfworld/claude_style_skills.json"
)
SKILLRL_SHA256 = "e8a953beac1809591fadf0d3509db5dea6e66b0fb56ddb573cf30e6d8879e909"

_USAGE = f"""\
./run.sh                   set up, then the whole pipeline on the {DEFAULT}, into runs/{DEFAULT}
./run.sh RECIPE [flags]    another recipe, into runs/RECIPE or --out
./run.sh RECIPE --dry-run  on any machine: print the stages, data, downloads, memory, disk and hours
./run.sh RECIPE --verify   only refuse what the run would refuse here: flags, data, models, teacher, GPUs, disk
./run.sh RECIPE --ablate   one cold start, then variants over several seeds; see ablate.py
./run.sh RECIPE --check    a few minutes that prove sample, sleep, update, sync and resume on this machine
./run.sh setup [RECIPE]    only fetch packages, model and data, for a machine that then runs offline
./run.sh test              in a checkout: set up, then linters, type checker and tests

A flag goes to the stages whose scripts have it; see docs/recipes.md. --gpus N changes the number of ranks.
After `pip install`, `skillforge run` stands for ./run.sh.

Recipes:"""


def usage() -> str:
    lines = [f"  {name:<19}{recipe.about}" for name, recipe in RECIPES.items()]
    return "\n".join([_USAGE, *lines])


if __name__ == "__main__":
    print(usage())
