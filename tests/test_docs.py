"""The manual's commands, flags, links and examples are those of the code."""

import argparse
import dataclasses
import inspect
import io
import json
import pkgutil
import re
import runpy
import shlex
import sys

import pytest
import tyro
from helpers import ROOT, rows_of

import envs
import evaluate
import forge
from skillforge import files
from skillforge.recipes.catalogue import RECIPES
from skillforge.recipes.plans import flag_names

PAGES = {path: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CHANGELOG = {ROOT / "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}  # apart, since it names what is gone
SCRIPTS = [*ROOT.glob("*.py"), *ROOT.glob("benchmarks/*.py"), *ROOT.glob("tests/*_simulation.py")]
SCRIPTS += [path for path in ROOT.glob("examples/*.py") if "__main__" in path.read_text()]
SUBCOMMANDS = {
    "forge.py": ["pre-retire", "cycle", "show", "seed", "evolve", "export"],
    "envs.py": ["play", "download", "almanac"],
}
RUNNERS_FLAGS = {"--check", "--verify", "--ablate", "--help"}  # run.py reads its command line without a parser
OTHERS_FLAGS = {"--nproc-per-node", "--repo-type", "--local-dir"}  # of torchrun and hf
OTHERS_FLAGS |= {"--enable-auto-tool-choice", "--tool-call-parser"}  # of vllm serve


class Parsed(Exception):
    pass


def documented(pattern):
    """The lines of the manual's code blocks that begin so, as words."""
    blocks = [block for text in PAGES.values() for block in re.findall(r"```\w*\n(.*?)```", text, re.S)]
    lines = [line.strip() for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    return [shlex.split(part, comments=True) for line in lines if re.match(pattern, line) for part in line.split("&&")]


def start(script, args, monkeypatch):
    """Run a script until its parser stops it, and return what that raised."""
    monkeypatch.setattr(sys, "argv", [str(script), *args])
    monkeypatch.setattr(sys, "path", [*sys.path])  # the examples add to it
    with pytest.raises(Parsed) as stopped:
        runpy.run_path(str(ROOT / script), run_name="__main__")
    return stopped.value


def flags_of(script, monkeypatch):
    """Those that the script gives to its parser, for any of its subcommands."""

    def from_tyro(target, **_):
        names = flag_names(target) if dataclasses.is_dataclass(target) else inspect.signature(target).parameters
        raise Parsed(*(f"--{name.replace('_', '-')}" for name in names))

    def from_argparse(parser):
        raise Parsed(*parser._option_string_actions)

    monkeypatch.setattr(tyro, "cli", from_tyro)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", from_argparse)
    commands = SUBCOMMANDS.get(script.name, [""])
    return {flag for command in commands for flag in start(script, command.split(), monkeypatch).args}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][\w-]*", text))


@pytest.mark.parametrize("words", documented(r"(python|torchrun .*) [\w/]+\.py"), ids=" ".join)
def test_each_documented_command_parses(words, monkeypatch):
    parse = tyro.cli

    def parse_and_stop(*args, **options):
        raise Parsed(parse(*args, **options))

    monkeypatch.setattr(tyro, "cli", parse_and_stop)
    place = next(n for n, word in enumerate(words) if word.endswith(".py"))
    start(words[place], words[place + 1 :], monkeypatch)


@pytest.mark.parametrize("words", documented(r"\S*python -m (benchmarks|tests)\."), ids=" ".join)
def test_each_documented_measurement_has_its_flags(words, monkeypatch):
    script = ROOT / f"{words[2].replace('.', '/')}.py"
    assert flags_in(" ".join(words)) <= flags_of(script, monkeypatch)


def test_each_flag_that_the_manual_names_exists(monkeypatch):
    known = RUNNERS_FLAGS | OTHERS_FLAGS
    for script in SCRIPTS:
        if script.name != "run.py":
            known |= flags_of(script, monkeypatch)
    known |= {f"--test-{name}" for name in flag_names(evaluate.Evaluate)}  # in a variant of ablate.py
    assert not known & {"--are", "--withhold", "--no-steps"}
    for name, text in [*PAGES.items(), ("the catalogue", repr(RECIPES))]:
        assert flags_in(text) - known == set(), name


def test_the_manual_names_each_recipe_and_no_other():
    named = {x for text in PAGES.values() for x in re.findall(r"\./run\.sh (?:setup )?([a-z][\w-]*)", text)}
    assert named - {"test", "setup"} <= set(RECIPES)
    assert [name for name in RECIPES if f"`{name}`" not in PAGES[ROOT / "docs/recipes.md"]] == []


def without_code(text):
    return re.sub(r"```.*?```", "", text, flags=re.S)


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page.read_text()), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page, text in (PAGES | CHANGELOG).items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", without_code(text)):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            assert not anchor or anchor in anchors_of(target), (page.name, file, anchor)


def test_the_pages_that_the_code_cites_exist():
    for source in [*SCRIPTS, *ROOT.glob("skillforge/**/*.py")]:
        for page in re.findall(r"docs/\w+\.md", source.read_text()):
            assert ROOT / page in PAGES, (source, page)


def output_on(page):
    """The first output that a page shows."""
    return re.findall(r"```text\n(.*?)```", PAGES[ROOT / page], re.S)[0]


def test_the_game_that_the_manual_shows_goes_so(monkeypatch, capsys):
    shown = output_on("docs/environments.md")
    typed = re.compile(r"^> (.*\n)", re.M)
    monkeypatch.setattr(sys, "stdin", io.StringIO("".join(typed.findall(shown))))
    envs.play(envs.Play())
    assert capsys.readouterr().out == typed.sub("> ", shown)


def test_the_library_that_the_manual_shows_looks_so(capsys):
    forge.run_show(forge.Show(ROOT / "skillforge/tasks/smithy_skills.json"))
    assert capsys.readouterr().out.startswith(output_on("docs/files.md").removesuffix("...\n"))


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
