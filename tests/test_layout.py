"""The core stays small, plain and apart from the rest. import-linter checks the direction of the package's imports."""

import ast
import graphlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, as_args, grpo_flags

import train_grpo
from skillforge.runs import Run

SCRIPTS = {path.stem: path for path in ROOT.glob("*.py")}
SOURCES = [*SCRIPTS.values(), *ROOT.glob("skillforge/**/*.py")]
OPTIONAL = (
    r"skillforge\.(skillos|sesa|formats|reporting|recipes|tasks\.(?!smithy))|train_curator|train_selfplay|report$"
)


def length(path):
    return len(path.read_text().splitlines())


def test_a_step_with_forging_calls_into_at_most_3000_lines(warm, tmp_path, monkeypatch):
    """The step also validates, saves a checkpoint and has a local teacher write a child."""
    called = set()
    end_step = Run.end_step

    def trace(benchmark, step):
        sys.setprofile(lambda frame, event, _: called.add(frame.f_code.co_filename))

    def end_step_and_trace(*args, **options):
        end_step(*args, **options)
        sys.setprofile(None)

    monkeypatch.setattr("skillforge.tasks.smithy.Smithy.begin_step", trace)
    monkeypatch.setattr(Run, "end_step", end_step_and_trace)
    monkeypatch.setattr("skillforge.teacher.read_skill", lambda reply: {"principle": "Try the sand."})
    forging = {"forge_every": 1, "retire_below": 0.0, "valid_every": 1, "valid_limit": 2}
    try:
        train_grpo.main(grpo_flags(warm, tmp_path, steps=1, **forging))
    finally:
        sys.setprofile(None)
    opened = {path.name: length(path) for path in SOURCES if str(path) in called and path.name != "smithy.py"}
    assert {"train_grpo.py", "forge.py", "teacher.py", "learner.py", "saved.py"} <= set(opened)
    assert sum(opened.values()) <= 3000, str(opened)
    print(len(opened), sum(opened.values()), opened)


def test_no_file_has_400_lines():
    assert [path.name for path in SOURCES if length(path) >= 400] == []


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


def modules_after(program, *args, python=sys.executable):
    program += "\nimport json, sys\nprint(json.dumps(list(sys.modules)))"
    result = subprocess.run([python, "-c", program, *args], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


PIPELINE = """
import json, runpy, sys
for sys.argv in json.loads(sys.argv[1]):
    runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_a_run_of_skillforge_imports_no_other_method_or_benchmark(warm, tmp_path):
    def stage(*command, **flags):
        return [*command, *as_args(model=warm, out=tmp_path / command[0], **SMALL | {"top_k": 0} | flags)]

    stages = [
        stage("forge.py", "pre-retire", episodes=96),
        stage("train_sft.py", "--from", str(tmp_path / "forge.py"), epochs=1),
        stage("train_grpo.py", steps=1, tasks_per_step=1, top_k=1, forge_every=1, valid_limit=1, teacher_tokens=4),
        stage("evaluate.py", limit=2),
    ]
    loaded = modules_after(PIPELINE, json.dumps(stages), python=PYTHON)
    assert Path(tmp_path, "evaluate.py", "results.json").exists()
    assert [name for name in loaded if re.match(OPTIONAL, name)] == []


def test_the_package_offers_its_main_names_without_torch():
    program = (
        "from skillforge import *\nassert Library([Skill('s1', 'Look', 'Look first.')]).retrieve(Task('', 'look'))"
    )
    assert not {"torch", "transformers"} & set(modules_after(program))


@pytest.mark.parametrize("path", SOURCES, ids=lambda path: str(path.relative_to(ROOT)))
def test_one_thought_a_line(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    walruses = [node for node in nodes if isinstance(node, ast.NamedExpr)]
    assignments = [node for node in nodes if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Tuple)]
    parallel = [node for node in assignments if isinstance(node.value, ast.Tuple)]
    variables = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    one_letter = [node for node in variables if re.fullmatch("[a-z]", node.id)]
    assert [node.lineno for node in walruses + parallel + one_letter] == []
