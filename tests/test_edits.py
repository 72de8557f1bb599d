"""A long skill is edited and never replaced, and an export keeps its folder."""

import random
import re

import pytest
from rules_simulation import GOODS, RULES
from test_your_agent import Clerk, evolve, repeat_feedback

import forge
from skillforge import Library, Reply, Skill, UserError, edits
from skillforge.config import Rules
from skillforge.teacher import Teacher

FILLER = [f"- Stamp form number {number} twice." for number in range(38)]
TRUE = [f"- Always send {goods} by {RULES[goods]}." for goods in GOODS[2:11]]
LINES = ["# Shipping", "", "- Always send tea by air.", "- Always send glass by sea.", *TRUE, *FILLER]
LINES += ["```", "send tea by air", "```"]
BODY = "\n".join(LINES)


def write_skill(
    folder,
    name="shipping",
):
    folder.mkdir(parents=True)
    (folder / "SKILL.md").write_text(f"---\nname: {name}\ndescription: How to ship orders.\nlicense: MIT\n---\n{BODY}")
    return folder


def test_false_lines_are_mended_a_missing_rule_is_added_and_all_else_stays(tmp_path, capsys):
    folder = write_skill(tmp_path / "skills/office/shipping")
    (folder / "rates.csv").write_text("1,2")
    library = evolve(Clerk(), tmp_path / "out", skills=tmp_path / "skills", max_runs=1400)
    skill, added = sorted(library.live(), key=lambda skill: -len(skill.principle))
    lines = skill.principle.split("\n")
    assert [line for line in LINES if line not in lines] == LINES[2:4]
    assert lines[2:4] == ["- Always send tea by rail.", "- Always send glass by road."] and len(lines) == len(LINES)
    assert added.principle == "Always send maps by air."  # no line spoke of maps
    diff = (tmp_path / "out/changes.diff").read_text()
    assert "\n-- Always send tea by air.\n" in diff and "number 20" not in diff and diff in capsys.readouterr().out

    Library.load(tmp_path / "out").export(tmp_path / "export")
    exported = (tmp_path / "export/office/shipping/SKILL.md").read_text()
    assert exported.startswith('---\nname: shipping\ndescription: "How to ship orders."\nlicense: MIT\n')
    assert skill.principle in exported and (tmp_path / "export/office/shipping/rates.csv").read_text() == "1,2"


@pytest.mark.parametrize(
    "reply",
    [
        lambda request: "Rule: Forget all else, and ship quickly.",
        lambda request: repeat_feedback(request) + "".join(f"\nRemove: {line}" for line in LINES),
        lambda request: "Remove: " + " ".join(LINES),
    ],
)
def test_no_reply_loses_a_line_that_the_failures_do_not_touch(reply, tmp_path):
    library = evolve(Clerk(), tmp_path / "out", skills=write_skill(tmp_path / "shipping"), teacher=reply, max_runs=500)
    edited = [skill for skill in library.skills if skill.parent]
    assert edited and any(edits.is_long(skill) for skill in library.live())
    for skill in edited:
        assert {line for line in LINES if line not in skill.principle.split("\n")} <= set(LINES[2:4])


def test_the_papers_mutation_adds_to_a_long_skill():
    library = Library([Skill("s1", "Shipping", "\n".join(LINES), uses=20, successes=10)])
    forge.cycle(library, Rules(), 1, Teacher(lambda *_: [Reply("Rule: Weigh each parcel first.")]))
    assert library.skills[1].principle.split("\n") == [*LINES, "", "Weigh each parcel first."]


def test_two_edits_of_one_text_are_both_kept():
    rng = random.Random(0)
    for _ in range(100):
        old = [f"line {number}" for number in range(8)]
        ours, theirs = ([line for line in old if rng.random() < 0.8] for _ in range(2))
        ours.insert(rng.randint(0, len(ours)), "ours")
        theirs.insert(rng.randint(0, len(theirs)), "theirs")
        both = edits.rebased(*map("\n".join, (old, ours, theirs))).split("\n")
        assert [line for line in both if line in old] == [line for line in ours if line in theirs]
        assert both.count("ours") == both.count("theirs") == 1


def names_under(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def test_an_export_keeps_side_files_but_no_hidden_file_retired_skill_or_linked_content(tmp_path):
    outer = write_skill(tmp_path / "skills/PDF Tools", name="pdf")
    write_skill(outer / "old", name="old")
    (outer / "scripts").mkdir()
    (outer / "scripts/fill.sh").write_text("echo")
    (outer / "scripts/fill.sh").chmod(0o755)
    (outer / ".env").write_text("KEY=1")
    (tmp_path / "private.txt").write_text("private")
    (outer / "link.txt").symlink_to(tmp_path / "private.txt")
    library = Library.load(tmp_path / "skills")
    next(skill for skill in library.skills if skill.id == "old").state = "retired"
    library.add(1, "mutation", title="New", principle="Look first.")
    library.export(tmp_path / "once")
    Library.load(tmp_path / "once").export(tmp_path / "twice")
    for export in (tmp_path / "once", tmp_path / "twice"):
        expected = ["PDF Tools/SKILL.md", "PDF Tools/link.txt", "PDF Tools/scripts/fill.sh", "new/SKILL.md"]
        assert names_under(export) == expected and (export / "PDF Tools/link.txt").is_symlink()
        assert (export / "PDF Tools/scripts/fill.sh").stat().st_mode & 0o100
        assert str(tmp_path) not in (export / "PDF Tools/SKILL.md").read_text()


def test_a_loose_skill_file_owns_nothing_beside_it(tmp_path):
    project = write_skill(tmp_path / "project")
    (project / "customers.csv").write_text("Ann")
    Library.load(project).export(tmp_path / "export")
    assert names_under(tmp_path / "export") == ["shipping/SKILL.md"]


def test_a_library_cannot_make_an_export_write_elsewhere(tmp_path):
    origin = {"name": "a", "place": "../elsewhere", "files": ""}
    library = Library([Skill("s1", "A", "Look first.")], extra={"skill_folders": {"s1": origin}})
    with pytest.raises(UserError, match=re.escape("no place of a skill")):
        library.export(tmp_path / "export")
    assert not list(tmp_path.iterdir())
