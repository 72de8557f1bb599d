"""The manual's commands, flags, links and examples are those of the code."""

import contextlib
import io
import json
import pkgutil
import re
import runpy
import shlex
import sys

import pytest
from helpers import ROOT, rows_of

import evaluate
from skillforge import files
from skillforge.recipes.catalogue import RECIPES

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
SCRIPTS = sorted(ROOT.glob("*.py"))
SUBCOMMANDS = {
    "forge.py": ["pre-retire", "cycle", "show", "seed", "evolve", "export"],
    "envs.py": ["play", "download", "almanac"],
}
OTHERS_FLAGS = {"--nproc-per-node", "--served-model-name", "--dtype", "--max-model-len", "--port"}
OTHERS_FLAGS |= {"--repo-type", "--local-dir"}  # of torchrun, vllm serve and hf


class Parsed(Exception):
    pass


def documented(pattern):
    """The lines of the manual's code blocks that begin so, as words."""
    blocks = [block for text in PAGES.values() for block in re.findall(r"```\w*\n(.*?)```", text, re.S)]
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines() if re.match(pattern, line)]
    return [shlex.split(part, comments=True) for line in lines for part in line.split("&&")]


def start(script, args, monkeypatch):
    def stop(_):
        raise Parsed

    monkeypatch.setattr("skillforge.config.check_ranges", stop)  # the first thing after parsing
    monkeypatch.setattr(sys, "argv", [script, *args])
    runpy.run_path(str(ROOT / script), run_name="__main__")


@pytest.mark.parametrize("words", documented(r"(python|torchrun .*) \w+\.py"), ids=" ".join)
def test_each_documented_command_parses(words, monkeypatch):
    place = next(n for n, word in enumerate(words) if word.endswith(".py"))
    with pytest.raises(Parsed):
        start(words[place], words[place + 1 :], monkeypatch)


def test_each_flag_that_the_manual_names_exists(monkeypatch):
    monkeypatch.setenv("COLUMNS", "400")
    with contextlib.redirect_stdout(io.StringIO()) as helps:
        for script in (path.name for path in SCRIPTS):
            for command in SUBCOMMANDS.get(script, [""]):
                with pytest.raises(SystemExit, match="0"):
                    start(script, [*command.split(), "--help"], monkeypatch)
    known = set(re.findall(r"--[\w-]+", helps.getvalue())) | OTHERS_FLAGS | {"--check", "--ablate"}
    for path in [*ROOT.glob("benchmarks/*.py"), ROOT / "tests/lift_simulation.py"]:
        known |= {"--" + name.replace("_", "-") for name in re.findall(r"(\w+): ", path.read_text())}
        known |= set(re.findall(r'add_argument\("(--[\w-]+)"', path.read_text()))
    for name, text in [*PAGES.items(), ("the catalogue", repr(RECIPES))]:
        assert set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text)) <= known, name


def test_each_documented_recipe_exists():
    named = {x for text in PAGES.values() for x in re.findall(r"\./run\.sh (?:setup )?([a-z][\w-]*)", text)}
    assert named - {"test", "setup"} <= set(RECIPES)


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub(r"```.*?```", "", text, flags=re.S)):
            assert (path.parent / target).exists(), (path, target)


def test_the_readmes_sizes_have_not_drifted():
    sizes = dict(re.findall(r"^\| `(\w+\.py)` \| (\d+) \|", PAGES[ROOT / "README.md"], re.M))
    assert set(sizes) == {path.name for path in SCRIPTS}
    for path in SCRIPTS:
        assert int(sizes[path.name]) == pytest.approx(len(path.read_text().splitlines()), rel=0.15), path.name


def play_example(number, api, folder):
    (folder / "own.py").write_text(
        re.findall(r"```python\n(.*?)```", PAGES[ROOT / "docs/environments.md"], re.S)[number]
    )
    evaluate.main(evaluate.Evaluate(env=str(folder / "own.py"), model=api.url, out=folder / "out"))
    return files.read_json(folder / "out/results.json")


def test_the_first_environment_runs(api, tmp_path):
    api.answer = lambda messages: "50"
    results = play_example(0, api, tmp_path)
    assert (results["n"], results["success"]) == (50, 0.1)


def test_the_environment_with_tools_runs(api, tmp_path):
    def agent(messages):
        text = messages[-1]["content"]
        prices = dict(re.findall(r"(\w+) costs (\d+)", text))
        calls = [("steal", {})] if "Bad call" not in text else []
        items = [item for pair in re.findall(r"do (\w+) and (\w+)", text) for item in pair]
        calls += [("price", {"item": item}) for item in items if item not in prices]
        name, arguments = [*calls, ("submit", {"total": sum(map(int, prices.values()))})][0]
        return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"

    api.answer = agent
    results = play_example(1, api, tmp_path)
    assert (results["n"], results["success"], results["turns"]) == (3, 1, 4)
    assert rows_of(tmp_path / "out/episodes.jsonl")[0]["turns"][1]["result"] == "rope costs 7."


def test_the_walk_through_names_functions_where_they_are():
    named = re.findall(r"`([\w.]+)` in\s+`([\w/]+\.py)`", PAGES[ROOT / "docs/step.md"])
    assert len(named) > 15
    for name, file in named:
        module = file.removesuffix(".py").replace("/", ".")
        assert pkgutil.resolve_name(f"{module}:{name}" if (ROOT / file).exists() else f"skillforge.{module}:{name}")


def test_the_files_that_the_manual_names_exist():
    for page, text in PAGES.items():
        for name in re.findall(r"`((?:skillforge|tests|benchmarks)/[\w/.]*)`", text):
            assert (ROOT / name).exists(), (page, name)
