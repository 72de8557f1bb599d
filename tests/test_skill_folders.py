"""Folders of Agent Skills as people lay them out, and what an export keeps of them."""

import random
import shutil
from dataclasses import replace

import pytest
import skills_ref
import yaml

from skillforge import Library, Skill, Task, UserError, agent_skills, files


def front_matter(path):
    return yaml.safe_load(path.read_text().split("---")[1])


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


def test_a_copy_of_a_skill_counts_once_and_another_skill_of_that_name_is_refused(tmp_path):
    write_skill(tmp_path / ".claude/skills/pdf/SKILL.md", "pdf")
    copy = shutil.copytree(tmp_path / ".claude", tmp_path / ".agents") / "skills/pdf/SKILL.md"
    copy.write_text(copy.read_text(), newline="\r\n")
    assert [skill.id for skill in Library.load(tmp_path).skills] == ["pdf"]
    write_skill(copy, "pdf", "license: MIT\n")
    with pytest.raises(UserError, match="has the id 'pdf' too"):
        Library.load(tmp_path)


@pytest.mark.parametrize(
    "description",
    [
        "Use when: the user's file is a PDF",
        "Reads PDFs. Triggers:\n  forms, tables: any",
        '"Fill in" a form',
        "[Beta] Reads PDFs",
        "`pdftotext` and more",
        "@mentions of a PDF",
    ],
)
def test_a_description_that_lacks_its_quotes_is_read(tmp_path, description):
    more = "argument-hint: [file] [page]\nmetadata:\n  note: see: this\n  author: 'me'\n"
    text = f"---\nname: pdf\ndescription: {description}\n{more}---\nDo it well.\n"
    files.write_text(tmp_path / "SKILL.md", text)
    (skill,) = Library.load(tmp_path).skills
    assert skill.when_to_apply == " ".join(description.split())
    assert skill.extra == {"argument-hint": "[file] [page]", "metadata": {"note": "see: this", "author": "me"}}
    with pytest.raises(ValueError, match="not valid YAML"):  # SkillOS's curator must still write valid files
        agent_skills.split(text)


def test_an_export_leaves_a_skills_own_keys_where_they_were(tmp_path):
    own = {"author": "a --- team", "version": "1.0", "no": "", "a: b": "c"}
    more = {"metadata": own, "allowed-tools": "Bash(git:*) " * 60 + "Read", "license": "MIT"}
    write_skill(tmp_path / "in/pdf/SKILL.md", "pdf", yaml.safe_dump(more))
    library = Library.load(tmp_path / "in")
    library.export(tmp_path / "out")
    front = front_matter(tmp_path / "out/pdf/SKILL.md")
    front["metadata"] = {key: value for key, value in front["metadata"].items() if not key.startswith("skillforge-")}
    assert front == {"name": "pdf", "description": "When asked."} | more
    assert skills_ref.validate(tmp_path / "out/pdf") == [] and Library.load(tmp_path / "out").skills == library.skills


@pytest.mark.parametrize(
    "own",
    [{"author": "me", "stars": 3, "skillforge-uses": "9", "tags": []}, {"needs": {"tools": ["git"]}}, {}, "text", None],
)
def test_metadata_maps_text_to_text_and_the_rest_is_not_lost(tmp_path, own):
    library = Library([Skill("s1", "Look", "Look first.", extra={"metadata": own, "allowed-tools": ["Read"]})])
    library.export(tmp_path)
    front = front_matter(tmp_path / "look/SKILL.md")
    assert {type(value) for value in [*front.pop("metadata").values(), *front.values()]} == {str}
    assert Library.load(tmp_path) == library


@pytest.mark.parametrize(
    ("fields", "description"),
    [
        ({"when_to_apply": "When it is cold."}, "Heat: Heat it. Then wait. When to use: When it is cold."),
        ({"task_type": "iron"}, "Heat: Heat it. Then wait. When to use: In tasks of the type iron."),
        ({}, "Heat: Heat it. Then wait."),
        ({"principle": "w" * 2000, "when_to_apply": "Now."}, f"Heat: {'w' * 999}… When to use: Now."),
    ],
)
def test_a_description_says_what_and_when(tmp_path, fields, description):
    Library([replace(Skill("s1", "Heat", "Heat it.\nThen wait."), **fields)]).export(tmp_path)
    assert front_matter(tmp_path / "heat/SKILL.md")["description"] == description
    assert skills_ref.validate(tmp_path / "heat") == []


@pytest.mark.parametrize("condition", ["", "When cold.", "long " * 300 + "end"])
def test_a_persons_edits_are_what_is_imported(tmp_path, condition):
    skill = Skill("s1", "Heat", "Heat it.\r\nThen wait.", condition, uses=7)
    Library([skill]).export(tmp_path)
    path = tmp_path / "heat/SKILL.md"
    text = path.read_text()
    front, _, body = text.rpartition("---")
    path.write_text(f"{front}---{body.replace('wait', 'strike')}")
    assert Library.load(tmp_path).skills == [replace(skill, principle="Heat it.\nThen strike.")]
    lines = ["description: At dawn." if line.startswith("description:") else line for line in text.split("\n")]
    path.write_text("\r\n".join(lines))
    assert Library.load(tmp_path).skills == [replace(skill, when_to_apply="At dawn.")]


@pytest.mark.parametrize(
    "settings",
    [{}, {"retrieval": "relevance", "top_k": 1}, {"ranked_by_fitness": {"min_uses": 20, "moving_average": True}}],
)
def test_an_export_retrieves_as_its_library_did(tmp_path, settings):
    rng = random.Random(0)

    def words():
        return " ".join(rng.choices(["egg", "mug", "heat", "pan", "desk", "lamp"], k=3))

    skills = [Skill("old", "Old", words(), task_type="gone", state="retired")]
    for number in range(12):
        counts = {"uses": rng.randrange(9, 30), "successes": rng.randrange(9), "average": rng.random()}
        extra = {"examples": [{"task": words(), "answer": "yes"}]}
        skills.append(Skill(f"s{number}", "T", words(), task_type=rng.choice([None, "a"]), extra=extra, **counts))
    library = Library(skills, extra=settings | {"note": "private"})
    library.export(tmp_path, examples=True)
    again = Library.load(tmp_path)
    assert "note" not in again.extra
    for task_type in [None, "a", "gone", "new"] * 5:
        task = Task("t", words(), task_type)
        assert again.retrieve(task) == library.retrieve(task)


def test_repeated_titles_are_numbered():
    titles = ["Look"] * 2000 + ["Look 2", "Look 3000"] + [f"{'w' * 61}{number % 999:03}" for number in range(2000)]
    names = agent_skills.unique_names(titles)
    assert names[:3] == ["look", "look-2", "look-3"] and len(set(names)) == len(titles) and max(map(len, names)) == 64


def test_titles_in_other_scripts_get_valid_names_of_their_own(tmp_path):
    titles = ["三角形的面积", "圆的面积", "めんせき", "삼각형의 넓이", "พื้นที่สามเหลี่ยม"]
    skills = [Skill(f"s{number}", title, title) for number, title in enumerate(titles)]
    Library(skills).export(tmp_path)
    assert [skills_ref.validate(folder) for folder in tmp_path.iterdir()] == [[]] * 5
    assert not list(tmp_path.glob("skill*")) and Library.load(tmp_path).skills == skills
