import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from helpers import ROOT, SMALL, episode, run
from test_exports import export, recipe  # noqa: F401 - recipe is a fixture

import forge
import report
from skillforge import files
from skillforge.episodes import Episode, Task, UserError
from skillforge.frozen.evolve import Evolve
from skillforge.reporting import figures
from skillforge.reporting.page import changes
from skillforge.reporting.reading import differing_flags, find_runs
from skillforge.skills import Library, Lift, Skill
from skillforge.summary import summarise

MARKUP = '"><script>alert(1)</script>'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pieces = [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self.pieces).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.pieces.append(data)

    def pictures(self):
        return {attributes["alt"] for tag, attributes in self.tags if tag == "img"}


def page_of(*runs, out=None):
    report.main(report.Report(list(runs), out))
    return Page(out or runs[0] / "report.html")


def write_stage(folder, command="Evolve", metrics=(), **flags):
    settings = {"out": str(folder), "model": "some/model", "env": "smithy"} | flags
    files.write_json(folder / "config.json", {"command": command, "flags": settings})
    files.write_jsonl(folder / "metrics.jsonl", ({"step": step} | row for step, row in enumerate(metrics, 1)))
    return folder


def write_results(folder, success, **flags):
    results = {"n": 8, "success": success, "interval": [success - 0.2, success + 0.1], "malformed": 0, "errors": 0}
    by_type = {"per_type": {"iron": results}, "evaluated": {"split": "test", "skills": None}}
    files.write_json(write_stage(folder, "Evaluate", **flags) / "results.json", results | by_type)


def test_a_stacked_metric_may_begin_when_a_run_is_resumed(drawn, tmp_path):
    metrics = [{"posed_valid": 1.0}, {"posed_valid": 0.5, "posed_too_few_hops": 0.5}]
    page_of(write_stage(tmp_path, "TrainSelfplay", metrics))
    assert drawn["What became of the questions"].get_legend_handles_labels()[1] == ["valid", "too few hops"]


def test_a_recipes_page_shows_what_happened(recipe, drawn, tmp_path):  # noqa: F811
    folder = Path(shutil.copytree(recipe, tmp_path / "run"))
    write_results(folder / "test-grpo", 0.75, model=str(folder / "grpo"))
    write_results(folder / "test-sft", 0.5, model=str(folder / "sft"))
    page, library = page_of(folder), Library.load(folder / "grpo" / "final" / "skills.json")
    metrics = list(files.read_jsonl(folder / "grpo" / "metrics.jsonl"))

    assert page.text.index("test-sft 50.0% 30.0% to 60.0%") < page.text.index("test-grpo 75.0% 55.0% to 85.0%")
    for title, key in [("Training success", "success"), ("Sampler gap (log-probability)", "gap")]:
        assert list(drawn[title].lines[0].get_ydata()) == [row[key] for row in metrics]
    assert {"Skills by state", "Seconds a step, by phase", "SFT loss"} < page.pictures()
    for skill in library.skills:
        assert (
            f"{skill.principle} {skill.task_type or 'general'} {skill.state} {skill.successes}/{skill.uses}"
        ) in page.text
        if interval := skill.lift.interval():
            assert "{:+.1f} [{:+.1f}, {:+.1f}]".format(*(100 * x for x in interval)) in page.text
    for skill in library.in_state("retired"):
        event = [event for event in library.events if event["skill"] == skill.id][-1]
        assert f"{skill.principle} {event['reason']} 0 {event['step']}" in page.text
    last = list(files.read_jsonl(folder / "grpo" / "samples.jsonl"))[-1]
    seen = page.text.rpartition(last["task"]["goal"])[2].partition("Turns")[0].split()
    assert [word for word in seen if word in {x.id for x in library.skills}] == last["skill_ids"] + last["withheld_ids"]
    for stage in ("pre", "sft", "test-sft"):
        assert "Skills" in page_of(folder / stage).text


def test_markup_stays_text_and_the_page_stands_alone_without_torch(tmp_path):
    folder = write_stage(tmp_path / r"$\oops$ <i>", metrics=[{"success": 0.5}], note=MARKUP)
    title = f"$^$ 鉄 {MARKUP}"
    library = Library([Skill(MARKUP, title, MARKUP, MARKUP, MARKUP, uses=9, lift=Lift(1, 2, 1))])
    library.save(folder / "libraries" / "step-000000.json")
    library.move(library.add(1, MARKUP, title="Child", principle=f"{MARKUP} <i>", parent=MARKUP), "retired", 1, MARKUP)
    library.save(folder / "skills.json")
    played = episode(False, [MARKUP])
    played.turns[0].observation = played.turns[0].reply = played.turns[0].result = played.error = MARKUP
    files.write_jsonl(folder / "samples.jsonl", [{"step": 1} | played.readable()])
    other = write_stage(tmp_path / "other", metrics=[{"success": 0.25}], note="plain")
    (tmp_path / "blocked").mkdir()
    (tmp_path / "blocked" / "torch.py").write_text("raise SystemExit('torch was imported')")

    out = tmp_path / "pages" / "both.html"
    without_torch = os.environ | {"PYTHONPATH": str(tmp_path / "blocked")}
    result = run("report.py", folder, other, "--out", out, env=without_torch)
    page = Page(out)
    assert "Warning" not in result.stderr
    assert not {"script", "i", "link"} & {tag for tag, _ in page.tags}
    assert f"{title} : {MARKUP} When: {MARKUP}" in page.text and folder.name in page.text
    links = [value for _, attributes in page.tags for key, value in attributes.items() if key in ("src", "href")]
    assert links and all(link.startswith(("data:image/png;base64,iVBOR", "#")) for link in links)
    assert out.with_name("both-success.png").read_bytes().startswith(b"\x89PNG")
    pdf = (out.with_name("both-figures") / "success.pdf").read_bytes()
    assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf
    assert "<svg" in (out.with_name("both-figures") / "success.svg").read_text()


def test_a_run_that_is_still_going(recipe, drawn, tmp_path):  # noqa: F811
    folder = Path(shutil.copytree(recipe / "grpo", tmp_path / "run", ignore=shutil.ignore_patterns("final", "check*")))
    for name in ("metrics.jsonl", "samples.jsonl"):
        whole = (folder / name).read_bytes().splitlines(keepends=True)[:3]
        (folder / name).write_bytes(b"".join(whole) + '{"step": 4, "reply": "é'.encode()[:-1])
    page = page_of(folder)
    assert "at step 3 of 5" in page.text and "As of run, step 2." in page.text
    assert list(drawn["Training success"].lines[0].get_xdata()) == [1, 2, 3]

    page = page_of(write_stage(tmp_path / "new", "TrainGrpo", steps=9))
    assert "at step 0 of 9" in page.text and not page.pictures()


def test_an_ablation_is_drawn_by_variant_with_the_metrics_that_it_has(drawn, tmp_path):
    write_stage(tmp_path, "Ablate")
    for variant, logged in [("lift", {"success": 0.5}), ("ratio", {"success": 0.25, "kl": 0.1})]:
        for seed in (0, 1):
            write_stage(tmp_path / variant / f"seed-{seed}" / "grpo", metrics=[logged], fitness=variant, seed=seed)
            write_results(tmp_path / variant / f"seed-{seed}" / "test", 0.5 + seed / 10)
    difference = {"mean": -0.1, "low": -0.2, "high": -0.05}
    files.write_json(tmp_path / "summary.json", {"lift": {}, "ratio": {"difference": difference}})
    page = page_of(tmp_path)
    assert "ratio against lift -10.0 [-20.0, -5.0] worse" in page.text
    assert page.pictures() == {"Training success", "KL from the reference", "Held-out success, with 95% intervals"}
    lift, ratio = drawn["Training success"].lines
    assert lift.get_color() != ratio.get_color()
    assert "--fitness lift --seed 1 ratio/seed-0" in page.text and "ratio/seed-1/test 60.0%" in page.text


def test_seeds_are_drawn_as_their_mean_in_a_band_by_step_and_by_episodes(drawn, tmp_path):
    logged = {0: [(0.2, 8, 0), (0.4, 15, 1), (0.9, 8, 0)], 1: [(0.4, 8, 0), (0.8, 24, 0)]}  # seed 1 is still going
    for seed, steps in logged.items():
        metrics = [{"success": x, "env_gold": 10 * x, "n": n, "errors": errors} for x, n, errors in steps]
        write_stage(tmp_path / f"own/seed-{seed}/grpo", "Bonus", metrics, seed=seed)
    page_of(tmp_path)
    mean, ahead = drawn["Training success"].lines
    assert list(mean.get_ydata()) == pytest.approx([0.3, 0.6]) and list(ahead.get_ydata()) == [0.2, 0.4, 0.9]
    (band,) = drawn["Training success"].collections
    edges = sorted({y for x, y in band.get_paths()[0].vertices if x == 2})
    assert edges == pytest.approx([0.6 - 0.08**0.5, 0.6 + 0.08**0.5])
    mean, ahead = drawn["Training success, by episodes"].lines
    assert list(mean.get_xdata()) == [8, 28] and list(ahead.get_xdata()) == [8, 24, 32]
    assert list(drawn["Environment: gold"].lines[0].get_ydata()) == [3, 6]


def test_the_summary_shows_each_variants_seeds_interval_and_notes():
    difference = {"mean": 0.1, "low": -0.05, "high": 0.3, "reward": "success"}
    table = {"a": {"per_seed": [0.25, 0.75], "notes": []}}
    table["b"] = {"per_seed": [0.5, 0.7], "difference": difference, "notes": ["tested with --top-k 0, not 4"]}
    figure = figures.summary("", table, ["red", "blue"])
    left, right = figure.axes
    assert [list(line.get_xdata()) for line in left.lines] == [[25, 75], [50], [50, 70], [60]]
    assert right.collections[0].get_segments()[0].tolist() == [[-5, 1], [30, 1]]
    assert left.get_yticklabels()[1].get_text() == "b (1)" and figure.get_supxlabel().startswith("(1) tested with")


def test_evolve_shows_its_comparison_once_it_has_one(api, drawn, tmp_path):
    api.answer = lambda messages: ["heat", "use press", "quench in oil"][min(len(messages) // 2, 2)]
    settings = {"steps": 2, "tasks_per_step": 2, "group_size": 2, "limit": 8, "max_mutations": 0}
    forge.run_evolve(Evolve(model=api.url, out=tmp_path / "run", **SMALL | settings))
    compared, page = files.read_json(tmp_path / "run" / "comparison.json"), page_of(tmp_path / "run")
    assert f"run after {compared['after']['success']:.1%}" in page.text and "within noise" in page.text
    assert "run finished" in page.text and "Lift, with 95% intervals" in " ".join(page.pictures())
    assert {row["step"] for row in export(tmp_path / "run", tmp_path / "out")["library_snapshots.json"]} == {0, 2}
    (tmp_path / "run" / "comparison.json").unlink()
    assert "run not finished" in page_of(tmp_path / "run").text


def test_the_page_shows_no_secret_that_an_older_run_stored(drawn, tmp_path):
    def older_run(name):
        options = {"api_options": f'{{"api_key": "secret-{name}"}}', "env_options": [f"password=secret-{name}", "n=3"]}
        folder = write_stage(tmp_path / name, teacher=f"http://me:secret-{name}@localhost/v1", **options)
        failed = episode(False).readable() | {"error": f"cannot reach postgres://me:secret-{name}@localhost/shop"}
        files.write_jsonl(folder / "samples.jsonl", [failed])
        return folder

    text = page_of(older_run("a"), older_run("b")).text
    assert "secret-" not in text and all(kept in text for kept in ("@localhost/v1", "n=3", "@localhost/shop"))


def test_runs_of_two_versions_are_compared_and_each_versions_seeds_are_pooled(drawn, tmp_path):
    folders = []
    for version, wins, own_flags in [("old", 2, {"withhold": 2}), ("new", 6, {"api_model": None})]:
        for seed in (0, 1):
            folder = tmp_path / version / f"seed-{seed}"
            write_results(folder, wins / 8, seed=seed, **own_flags)
            played = [Episode(Task(str(number), "Go."), success=number < wins) for number in range(8)]
            files.write_jsonl(folder / "episodes.jsonl", map(Episode.readable, played))
            files.write_json(folder / "inputs.json", {"inputs": {"code": {"evaluate.py": version}}})
            folders.append(folder)
    text = page_of(*folders).text
    assert "old pools 2 seeds" in text and "new pools 2 seeds" in text and "new against old, on 8 tasks +50.0" in text
    assert "different versions of the code" in text and "different versions" not in page_of(*folders[:2]).text
    assert differing_flags(find_runs(folders)) == ["seed"]


def test_the_manuals_example_adds_a_chart(drawn, tmp_path, monkeypatch):
    manual = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    (example,) = re.findall(r"[^`\n]*\bChart\([^`\n]*", manual)
    monkeypatch.setitem(figures.CHARTS, "learning", eval(f"[{example}]", vars(figures)))
    assert page_of(write_stage(tmp_path, metrics=[{"trained_rows": 15}])).pictures() == {"Rows trained on"}


def test_the_closing_table_of_evaluations_that_were_run_by_hand(tmp_path):
    for name, wins in [("001", 2), ("better", 6)]:
        played = [Episode(Task(str(number), "Go."), success=number < wins) for number in range(8)]
        write_results(tmp_path / f"test-{name}", wins / 8)
        files.write_jsonl(tmp_path / f"test-{name}" / "episodes.jsonl", map(Episode.readable, played))
    command = [sys.executable, "-m", "skillforge.summary", tmp_path, "001", "better:001"]
    printed = " ".join(subprocess.check_output(command, cwd=ROOT, text=True).split())
    assert "001 8 25.0% 5.0% to 35.0% better 8 75.0%" in printed and "better against 001, paired, in points" in printed
    assert files.read_json(tmp_path / "summary.json")["better"]["against"]["001"]["mean"] == 0.5
    with pytest.raises(UserError, match="test-absent"):
        summarise(tmp_path, ["absent"])


def test_a_lineage_shows_the_words_that_changed():
    assert changes("Quench iron in oil now.", "Always Quench iron in brine now.") == [
        ("added", "Always"),
        ("kept", "Quench iron in"),
        ("removed", "oil"),
        ("added", "brine"),
        ("kept", "now."),
    ]


def test_mistakes_get_one_line(tmp_path):
    with pytest.raises(UserError, match="there is no run in"):
        page_of(tmp_path / "missing")
    folder = write_stage(tmp_path / "run")
    with pytest.raises(UserError, match=r"ends in \.html"):
        page_of(folder, out=folder / "config.json")
    (folder / "metrics.jsonl").write_text('{"step": 1}\nbroken\n')
    with pytest.raises(UserError, match=r"metrics\.jsonl, line 2"):
        page_of(folder)
