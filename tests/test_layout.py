"""Imports run one way, and the core loads no more than it needs. import-linter checks the package's layers."""

import ast
import graphlib
import json
import re
import subprocess
import sys
from pathlib import Path

from helpers import ROOT, SMALL, as_args

SCRIPTS = {path.stem: path for path in ROOT.glob("*.py")}
OPTIONAL = r"skillforge\.(skillos|sesa|reporting|recipes|tasks\.(?!smithy))|train_curator|train_selfplay|report$"


def test_the_scripts_import_one_another_in_one_direction():
    imports = {name: set() for name in SCRIPTS}
    for name, path in SCRIPTS.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imports[name] |= {alias.name for alias in node.names} & set(SCRIPTS)
            elif isinstance(node, ast.ImportFrom):
                imports[name] |= {node.module} & set(SCRIPTS)
    graphlib.TopologicalSorter(imports).prepare()  # raises on a circle
    assert imports["envs"] == set() and imports["train_grpo"] == {"envs", "forge"}


def test_the_package_imports_no_script():
    pattern = re.compile(rf"^\s*(?:from|import) (?:{'|'.join(SCRIPTS)})\b", re.MULTILINE)
    assert [path.name for path in ROOT.glob("skillforge/**/*.py") if pattern.search(path.read_text())] == []


def modules_after(program, *args):
    program += "\nimport json, sys\nprint(json.dumps(list(sys.modules)))"
    result = subprocess.run([sys.executable, "-c", program, *args], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


PIPELINE = """
import json, sys
import evaluate, forge, train_grpo, train_sft
from skillforge.config import launch
commands = [
    {forge.PreRetire: forge.run_pre_retire},
    {train_sft.TrainSft: train_sft.main},
    {train_grpo.TrainGrpo: train_grpo.main},
    {evaluate.Evaluate: evaluate.main},
]
for command, args in zip(commands, json.loads(sys.argv[1])):
    launch(command, "", args[1:])
"""


def test_a_run_of_skillforge_imports_no_other_method_or_benchmark(warm, tmp_path):
    def stage(*command, **flags):
        return [*command, *as_args(model=warm, out=tmp_path / command[0], **SMALL | {"top_k": 0} | flags)]

    stages = [
        stage("forge.py", episodes=96),
        stage("train_sft.py", "--from", str(tmp_path / "forge.py"), epochs=1),
        stage("train_grpo.py", steps=1, tasks_per_step=1, top_k=1, forge_every=1, valid_limit=1, teacher_tokens=4),
        stage("evaluate.py", limit=2),
    ]
    loaded = modules_after(PIPELINE, json.dumps(stages))
    assert Path(tmp_path, "evaluate.py", "results.json").exists()
    assert [name for name in loaded if re.match(OPTIONAL, name)] == []


def test_the_package_offers_its_main_names_without_torch():
    program = (
        "from skillforge import *\nassert Library([Skill('s1', 'Look', 'Look first.')]).retrieve(Task('', 'look'))"
    )
    assert not {"torch", "transformers"} & set(modules_after(program))
