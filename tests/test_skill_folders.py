"""Folders of Agent Skills as people lay them out, and what an export keeps of them."""

import time

import pytest
import skills_ref
import yaml

from skillforge import Library, Skill, agent_skills, files


def write_skill(path, name, more=""):
    files.write_text(path, f"---\nname: {name}\ndescription: When asked.\n{more}---\nDo it well.\n")


def test_skills_load_from_any_depth(tmp_path):
    repository = tmp_path / "repository"
    places = [
        "",
        "template",
        "skills/pdf",
        "skills/pdf/forms",
        "plugins/a/skills/b",
        ".claude/skills/c",
        "../elsewhere",
    ]
    for number, place in enumerate(places):
        write_skill(repository / place / "SKILL.md", f"skill-{number}")
    write_skill(repository / "skills/lower/skill.md", "lower")
    write_skill(repository / "node_modules/theirs/SKILL.md", "theirs")
    (repository / "linked").symlink_to(tmp_path / "elsewhere")
    (repository / "twice").symlink_to(repository / "skills")
    (repository / "skills/loop").symlink_to(repository)
    loaded = sorted(skill.id for skill in Library.load(repository).skills)
    assert loaded == ["lower", *(f"skill-{number}" for number in range(len(places)))]


def test_an_export_leaves_a_skills_own_keys_where_they_were(tmp_path):
    own = {"author": "a --- team", "version": "1.0", "no": "", "a: b": "c", "needs": {"tools": ["git", {"x": "y"}]}}
    more = {"metadata": own, "allowed-tools": "Bash(git:*) " * 60 + "Read", "license": "MIT"}
    write_skill(tmp_path / "in/pdf/SKILL.md", "pdf", yaml.safe_dump(more))
    skills = Library.load(tmp_path / "in").skills
    agent_skills.write_folder(skills, tmp_path / "out")
    front = yaml.safe_load((tmp_path / "out/pdf/SKILL.md").read_text().split("---")[1])
    front["metadata"] = {key: value for key, value in front["metadata"].items() if not key.startswith("skillforge-")}
    assert front == {"name": "pdf", "description": "When asked."} | more
    assert skills_ref.validate(tmp_path / "out/pdf") == [] and Library.load(tmp_path / "out").skills == skills


@pytest.mark.parametrize("own", [{"author": "me", "stars": 3, "skillforge-uses": "9", "tags": []}, {}, "text", None])
def test_metadata_that_the_format_cannot_hold_is_not_lost(own):
    skill = Skill("s1", "Look", "Look first.", extra={"metadata": own})
    assert agent_skills.parse(agent_skills.render(skill, "look"))[0] == skill


def test_names_are_numbered_in_linear_time():
    titles = ["Look"] * 20_000 + ["Look 2", "Look 30000"] + [f"{'w' * 61}{number % 999:03}" for number in range(20_000)]
    began = time.process_time()
    names = agent_skills.unique_names(titles)
    assert time.process_time() - began < 15  # a search from 1 for each title takes minutes
    assert names[:3] == ["look", "look-2", "look-3"] and len(set(names)) == len(titles) and max(map(len, names)) == 64


def test_titles_in_other_scripts_get_valid_names_of_their_own(tmp_path):
    titles = ["三角形的面积", "圆的面积", "めんせき", "삼각형의 넓이", "พื้นที่สามเหลี่ยม"]
    skills = [Skill(f"s{number}", title, title) for number, title in enumerate(titles)]
    agent_skills.write_folder(skills, tmp_path)
    assert [skills_ref.validate(folder) for folder in tmp_path.iterdir()] == [[]] * 5
    assert not list(tmp_path.glob("skill*")) and Library.load(tmp_path).skills == skills
