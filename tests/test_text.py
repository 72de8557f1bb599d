"""Chinese, Japanese, Korean and Thai, in retrieval, in a teacher's rules and in search QA."""
# ruff: noqa: RUF001 - full-width punctuation is the point

import unicodedata

import pytest

from skillforge import Episode, Library, Reply, Skill, Task, Turn
from skillforge.reporting.furnace import read_flaw
from skillforge.sesa.posing import rule_fault
from skillforge.tasks.equality import exact_match, f1
from skillforge.tasks.search.retrievers import LocalIndex, chunk
from skillforge.teacher import is_near_copy, read_skill
from skillforge.text import words

# A task, the text that fits it, and another in the same language.
LANGUAGES = [
    ("求这个三角形的面积", "求三角形的面积时先找底和高", "解方程时先把未知数移到一边"),
    ("烧水", "水开了就关火", "先把门打开"),
    ("この三角形の面積を求めよ", "三角形の面積は底辺と高さから求める", "方程式では未知数を左辺に集める"),
    ("ﾄﾏﾄをあらって", "トマトはさきにあらう", "ドアはさいごにしめる"),
    ("이 삼각형의 넓이를 구하시오", "삼각형은 밑변과 높이로 넓이가 정해진다", "방정식은 미지수를 한쪽으로 옮긴다"),
    ("จงหาพื้นที่ของสามเหลี่ยมนี้", "พื้นที่สามเหลี่ยมต้องหาฐานและความสูงก่อน", "แก้สมการโดยย้ายตัวแปรไปข้างเดียว"),
    ("用Python排序", "python的sorted返回新列表", "先检查文件是否存在"),
]


@pytest.mark.parametrize(("goal", "fitting", "other"), LANGUAGES)
def test_a_task_retrieves_the_skill_that_fits(goal, fitting, other):
    library = Library([Skill("s1", "", other), Skill("s2", "", "Look first."), Skill("s3", "", fitting)])
    for spelled in (goal, unicodedata.normalize("NFD", goal)):
        assert library.retrieve(Task("", spelled), k=1) == library.nearest(spelled, 1) == [library.skills[2]]


@pytest.mark.parametrize(("goal", "fitting", "other"), LANGUAGES)
def test_a_query_finds_the_passage_that_fits(goal, fitting, other, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "corpus.jsonl").write_text(f'{{"text": "{other}"}}\n{{"text": "{fitting}"}}\n')
    assert [passage.text for passage in LocalIndex(tmp_path / "corpus.jsonl").best(goal, 1)] == [fitting]


@pytest.mark.parametrize("rule", [fitting for _, fitting, _ in LANGUAGES])
def test_a_rule_is_a_rule(rule):
    assert read_skill(Reply(rule)) == read_skill(Reply(f"Rule: {rule}")) == {"principle": rule}


def test_labels_and_sentences_in_the_teachers_language():
    reply = Reply("标题：面积\n规则：先找底和高。\n条件：求面积时\n解释：这样更快。")
    assert read_skill(reply) == {"title": "面积", "principle": "先找底和高。", "when_to_apply": "求面积时"}
    assert read_skill(Reply("Rule：先找底和高。然后再", finished=False)) == {"principle": "先找底和高。"}
    assert read_flaw(Reply("油会使它开裂。而且", finished=False)) == "油会使它开裂。"
    for text in ("好的。", "规则：请按以下步骤："):
        with pytest.raises(ValueError, match="no rule"):
            read_skill(Reply(text))


@pytest.mark.parametrize(
    ("rule", "text", "is_copy"),
    [
        ("把青铜放在油里淬火", "请把青铜放在油里淬火。", True),
        ("把青铜放在油里淬火", "把青铜放在水里淬火", False),
        ("把青铜放在油里淬火", "不要把青铜放在油里淬火", False),
        ("青銅は油で焼き入れする", "青銅は油で焼き入れするな", False),
        ("청동은 기름에 담금질한다", "청동은 기름에 안 담금질한다", False),
        ("ชุบสำริดในน้ำมันทุกครั้ง", "ห้ามชุบสำริดในน้ำมันทุกครั้ง", False),
    ],
)
def test_a_rewording_is_a_near_copy_and_a_correction_is_not(rule, text, is_copy):
    assert is_near_copy(text, rule) == is_copy


def test_a_vowel_mark_does_not_split_a_word():
    assert words("त्रिभुज का क्षेत्रफल") == ["त्रिभुज", "का", "क्षेत्रफल"]


@pytest.mark.parametrize(
    ("gold", "right", "wrong"),
    [
        ("红楼梦", "《红楼梦》。", "红楼"),
        ("1964年", "１９６４ 年", "1946年"),
        ("レオナルド・ダ・ヴィンチ", "レオナルド ダ ヴィンチ", "レオナルド"),
        ("세종 대왕", "세종대왕", "세조"),
        ("ข้าว", "ข้าว.", "ขาว"),
        ("A", "(a)", "the"),
        ("2.5", "2.5.", "25"),
        ("-5", "-5", "5"),
        ("1,200", "1200", "1.200"),
    ],
)
def test_search_answers(gold, right, wrong):
    assert exact_match(right, [gold]) and not exact_match(wrong, [gold])


@pytest.mark.parametrize(("target", "fault"), [("曹雪芹", None), ("红楼梦", "leaks_answer")])
def test_a_posed_question_is_long_enough_and_can_give_its_answer_away(target, fault):
    actions = ["<search>红楼梦</search>", "<question>清代小说红楼梦的作者是谁？</question>"]
    episode = Episode(Task("", ""), [], [Turn("", action, action) for action in actions])
    assert rule_fault(episode, target) == fault


def test_part_of_an_answer_earns_part_of_the_score():
    assert f1("北京", ["北京大学"]) == pytest.approx(2 / 3)


def test_a_document_is_cut_into_passages(tmp_path):
    (tmp_path / "area.txt").write_text("求三角形的面积时，先找底和高。" * 100 + "长" * 1000)
    texts = [passage.text for passage in chunk(tmp_path / "area.txt")]
    assert max(map(len, texts)) < 250 and texts[0].endswith("。")
    assert "".join(texts).replace(" ", "") == (tmp_path / "area.txt").read_text()
