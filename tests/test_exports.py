import functools
import json
import random
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import skills_ref
from helpers import CHATML, SMALL, THINKING, Scripted, environment, grpo_flags, make_model, rows_of

import forge
import train_grpo
import train_sft
from skillforge import files, saved
from skillforge.config import PromptForm
from skillforge.episodes import Reply, UserError
from skillforge.prompts import Tokens
from skillforge.reporting.export import Export, cold_start, run_export
from skillforge.reporting.furnace import (
    MENU,
    QUESTIONS,
    RETIREMENTS,
    SNAPSHOTS,
    read_label,
    retirement_events,
    sft_episodes,
    summarise,
    trajectory,
)
from skillforge.rollout import ExpertPlayer, Job, play
from skillforge.skills import Library, Lift, Skill
from skillforge.stages import Stage, pre_retirement_episodes
from skillforge.tasks import smithy
from skillforge.teacher import Teacher, outcome_of

NASTY = [
    *("---", "-----", "\n---\n", "../x", "/etc", "a: b", "# c", '"', "'", "\\", "\\x2d", "{a}", "[1]", "null", "no"),
    *("\r\n", "\r", "\n\n", "\t", "\0", "\x85", "\u2028", "\ufeff", "\ud800", "é", "鉄", "🔥", "<b>", "*a", "&a", "!x"),
    *("Look", " first ", "long " * 250, "w" * 70, "1e3"),
]


def obedient(_, tokens, temperature):
    """In place of a model's player: it does what the skills say."""
    expert = ExpertPlayer(smithy.Smithy(), tokens)

    def script(live):
        reply = expert.reply([live], 0)[0]
        return replace(reply, logprobs=[-1.0] * len(reply.ids))

    return Scripted(script, tokens)


def inventive(conversations, seeds, *_):
    return [
        Reply(f"Rule: Quench it in {random.Random(seed).choice(list(smithy.BATHS))}, {seed % 99}.") for seed in seeds
    ]


@functools.cache
def make_recipe(model, folder, steps=5, **changes):
    """The real scripts, with a scripted player and teacher."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forge, "ModelPlayer", obedient)
        patch.setattr(train_grpo, "ModelPlayer", obedient)
        patch.setattr(train_grpo, "connect_teacher", lambda flags, model_flags: Teacher(inventive))
        with patch.context() as briefly:
            briefly.setattr("skillforge.sampler.load_sampler", lambda flags, form: None)
            shared = SMALL | {"model": model, "top_k": 4}
            strict = {"max_pre_retired": 2, "significance": 1, "pre_retire_below": 0.6, "pre_retire_uses": 20}
            forge.run_pre_retire(forge.PreRetire(out=folder / "pre", episodes=80, **shared | strict))
        train_sft.main(train_sft.TrainSft(source=folder / "pre", out=folder / "sft", model=model, epochs=1))
        rules = {"forge_every": 2, "teacher": "scripted", "fitness": "lift", "retire_harm": 0.1, "stable_uses": 5}
        train_grpo.main(grpo_flags(folder / "sft", folder / "grpo", steps=steps, top_k=4, **rules | changes))
    return folder


@pytest.fixture
def recipe(tiny, tmp_path_factory):
    return make_recipe(tiny, tmp_path_factory.getbasetemp() / "scripted-recipe")


def export(source, out, to="furnace", **flags):
    run_export(Export(source=source, to=to, out=out, **flags))
    return {path.name: files.read_json(path) for path in out.glob("*.json")}


def export_skills(folder, *skills):
    Library(list(skills)).save(folder / "library.json")
    export(folder / "library.json", folder / "out", "agent-skills")
    return folder / "out"


def nasty_skill(rng, number):
    def text():
        return "".join(rng.choices(NASTY, k=rng.randint(1, 5))) + rng.choice("x-.")

    def maybe(value, default=None):
        return rng.choice([value, default])

    uses = rng.randrange(100)
    return Skill(
        id=f"{text()}{number}.",
        title=rng.choice([text(), "The same " * 9, "鉄", "..", "../x"]),
        principle=text(),
        when_to_apply=maybe(text(), ""),
        task_type=maybe(text()),
        state=rng.choice(["trial", "active", "stable", "retired"]),
        uses=uses,
        successes=rng.randint(0, uses),
        generation=rng.randrange(3),
        parent=maybe(text()),
        average=rng.random(),
        extra=maybe({text(): [text(), {"n": 1.5}, None], "name": 1, "place": "x", "license": maybe(text(), 3)}, {}),
        lift=maybe(Lift(-rng.random(), rng.random(), rng.random(), rng.random()), Lift()),
    )


@pytest.mark.parametrize("seed", range(4))
def test_agent_skills_are_valid_and_lose_nothing(tmp_path, seed):
    rng = random.Random(seed)
    out = export_skills(tmp_path, *(nasty_skill(rng, number) for number in range(30)))
    live = Library.load(tmp_path / "library.json").live()
    assert Library.load(out).skills == live
    assert [skills_ref.validate(folder) for folder in out.iterdir()] == [[]] * len(live)
    assert {path.name for path in tmp_path.iterdir()} == {"library.json", "out"}


def test_a_title_that_is_a_path_stays_inside_and_passes_the_reference_command(tmp_path):
    out = export_skills(tmp_path, Skill("s1", "../x", "Look --- first.", "Before --- acting."))
    assert list(tmp_path.rglob("SKILL.md")) == [out / "x" / "SKILL.md"]
    subprocess.run([Path(sys.executable).with_name("agentskills"), "validate", out / "x"], check=True)
    assert skills_ref.read_properties(out / "x").description == "../x: Look --- first. When to use: Before --- acting."


def test_examples_are_exported_only_on_request(tmp_path, capsys):
    skill = Skill("s1", "Lost", "Answer lost.", extra={"examples": [{"task": "Ann Lee lost it", "answer": "lost"}]})
    out = export_skills(tmp_path, skill)
    assert "Ann Lee" not in files.read_text(out / "lost" / "SKILL.md") and "--examples" in capsys.readouterr().out
    export(tmp_path / "library.json", tmp_path / "with", "agent-skills", examples=True)
    assert Library.load(tmp_path / "with").skills == [skill] and "1 examples" in capsys.readouterr().out


def test_skills_that_people_wrote_load_after_the_exported_ones(tmp_path):
    out = export_skills(tmp_path, Skill("s1", "Zinc", "Melt it."))
    (out / "no").mkdir()
    text = "\ufeff---\nname: no\ndescription: >\n  When asked\n  twice.\nlicense: MIT\n---\n# No\n\n---\nRefuse.\n"
    (out / "no" / "SKILL.md").write_text(text, encoding="utf-8", newline="\r\n")
    own = Skill("no", "no", "# No\n\n---\nRefuse.", "When asked twice.", extra={"license": "MIT"})
    assert Library.load(out).skills == [Skill("s1", "Zinc", "Melt it."), own]
    assert Library.load(out / "no").skills == Library.load(out / "no" / "SKILL.md").skills == [own]
    files.write_text(out / "copy" / "SKILL.md", files.read_text(out / "zinc" / "SKILL.md") + "Then cool it.")
    with pytest.raises(UserError, match=r"zinc.SKILL.md: .*copy.SKILL.md has the id 's1' too"):
        Library.load(out)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("Just text.", "no front matter"),
        ("---\nname: a\ndescription: b\nBody.", "no front matter"),
        ("---\nname: a\ndescription: b\n- c\n---\nBody.", "line 4 is not valid YAML"),
        ("---\nname: a\0\n---\nBody.", "not valid YAML"),
        ("---\n- a\n---\nBody.", "`name` is missing"),
        ("---\nname: a\ndescription: [b]\n---\nBody.", "`description` is missing"),
        ("---\nname: a\ndescription: b\n---\n", "no body"),
        ("---\nname: a\ndescription: b\nmetadata: c\n---\nBody.", "`metadata` is not a map"),
        ("---\nname: a\ndescription: b\nmetadata:\n  skillforge-extra: 3\n---\nBody.", "`skillforge-extra`"),
        ("---\nname: a\ndescription: b\nmetadata:\n  skillforge-state: old\n---\nBody.", "unknown state"),
    ],
)
def test_a_broken_skill_gets_one_line_with_file_and_cause(tmp_path, text, cause):
    files.write_text(tmp_path / "a" / "SKILL.md", text)
    with pytest.raises(UserError) as error:
        Library.load(tmp_path)
    message = str(error.value)
    assert message.startswith(f"{tmp_path / 'a' / 'SKILL.md'}: ") and cause in message and "\n" not in message


def test_a_run_exports_its_latest_library(recipe, tmp_path):
    export(recipe, tmp_path / "out", "agent-skills")
    assert Library.load(tmp_path / "out").skills == Library.load(recipe / "grpo" / "final" / "skills.json").live()


def test_a_furnace_holds_the_whole_run_even_after_a_move(recipe, tmp_path):
    whole = export(recipe, tmp_path / "whole")
    kept, final = rows_of(recipe / "sft" / "episodes.jsonl"), Library.load(recipe / "grpo" / "final" / "skills.json")
    assert [(x["task"], x["skill_ids"]) for x in whole[saved.TRAJECTORIES]] == [
        (x["task"], x["skill_ids"]) for x in kept
    ]
    rows, events = whole[SNAPSHOTS], whole[RETIREMENTS]
    assert sorted({row["step"] for row in rows}) == [0, 2, 4, 5]
    assert {x["skill_id"]: x["uses"] for x in rows if x["step"] == 5} == {x.id: x.uses for x in final.live()}
    left = [(x["skill"], x["step"], x["reason"]) for x in final.events if x["to"] == "retired"]
    assert sorted((x["skill_id"], x["retirement_step"], x["reason"]) for x in events) == sorted(left)
    assert {x["reason"] for x in events} == {"pre-retirement", "harmful lift"}
    assert {x["label_source"] for x in events} == {None} and "no labels" in whole["summary.json"]["lacks"][0]

    moved = Path(shutil.copytree(recipe, tmp_path / "moved"))
    assert cold_start(Stage.at(moved / "grpo")) == moved / "pre"
    assert export(moved / "grpo", tmp_path / "stage") == whole


def test_a_furnace_says_what_a_run_lacks(recipe, tmp_path, capsys):
    assert export(recipe / "pre", tmp_path / "pre")[saved.TRAJECTORIES]
    assert "only snapshot 0" in capsys.readouterr().out
    alone = Path(shutil.copytree(recipe / "grpo", tmp_path / "alone"))
    config = files.read_json(alone / "config.json")
    files.write_json(alone / "config.json", config | {"flags": config["flags"] | {"model": "some/hub-model"}})
    assert export(alone, tmp_path / "out")[saved.TRAJECTORIES] == []
    assert "no SFT episodes" in capsys.readouterr().out
    with pytest.raises(UserError, match="holds no SFT episodes"):
        train_sft.main(train_sft.TrainSft(source=tmp_path / "out", out=tmp_path / "sft"))
    with pytest.raises(UserError, match="holds no history"):
        export(recipe / "sft", tmp_path / "none")


@pytest.mark.parametrize(("step", "rule"), [(0, "used in SFT but is not in snapshot 0"), (2, "lived at step 2")])
def test_a_broken_integrity_rule_leaves_no_folder(recipe, tmp_path, step, rule):
    run = Path(shutil.copytree(recipe, tmp_path / "run"))
    path = run / "grpo" / "libraries" / f"step-{step:06d}.json"
    Library(events=Library.load(path).events).save(path)
    with pytest.raises(UserError, match=rule):
        export(run, tmp_path / "out")
    assert list(tmp_path.iterdir()) == [run]


def test_the_papers_summary():
    library = Library([Skill("s1", "A", "a"), Skill("s2", "B", "b", uses=4)])
    library.move(library.skills[1], "retired", 99, "an earlier run")
    snapshots = {}
    for step, counts in [(0, (0, 0)), (10, (10, 8)), (20, (20, 10)), (30, (40, 12))]:
        first = library.skills[0]
        first.uses, first.successes = counts
        if step == 10:
            library.move(first, "stable", step, "stabilised")
            child, _ = (library.add(step, "mutation", title="C", principle="c", parent="s1") for _ in range(2))
        if step == 20:
            child.uses, child.successes = 10, 1
            library.move(child, "retired", step, "low fitness")
        if step == 30:
            library.move(first, "retired", step, "low fitness")
        snapshots[step] = Library([replace(skill) for skill in library.skills], list(library.events))
    events = retirement_events(snapshots, min_uses=5)
    assert [(x["skill_id"], x["birth_step"], x["retirement_step"], x["siblings"]) for x in events] == [
        ("s2", 0, 0, []),
        ("s3", 10, 20, ["s4"]),
        ("s1", 0, 30, []),
    ]
    assert summarise(events) == pytest.approx(
        {
            "retired_before_step_1": 1,
            "retired_in_the_run": 2,
            "mean_peak_fitness": (0.8 + 0.1) / 2,  # the child's 0.5 at birth is no measurement
            "mean_fitness_drop": (0.5 + 0) / 2,
            "mean_lifespan_steps": (30 + 10) / 2,
            "share_once_stable": 0.5,
            "share_delayed_obsolescence": 0.5,
        }
    )


def test_labels_are_the_teachers_and_a_users_edits_are_safe(recipe, api, tmp_path):
    first, second, *_ = export(recipe, tmp_path / "plain")[RETIREMENTS]

    def answer(messages):
        request = messages[0]["content"]
        if first["principle"] in request:
            return "6" if "Which kind" in request else "It names the wrong bath. And more."
        return 400 if second["principle"] in request else "Hmm."

    api.answer = answer
    out = export(recipe, tmp_path / "out", teacher=api.url)
    labels = [(x["failure_category"], x["flaw"], x["label_source"]) for x in out[RETIREMENTS]]
    assert labels[0] == ("contradicts environment", "It names the wrong bath.", "model-labelled")
    assert set(labels[1:]) == {(None, None, None)}
    assert out["summary.json"]["replies"]["flaw"] == {"usable": 1, "failed": 1, "unusable": len(labels) - 2}
    assert "Failed with" in str(api.requests)

    (tmp_path / "out" / RETIREMENTS).write_text("mine")
    with pytest.raises(UserError, match="not empty"):
        export(recipe, tmp_path / "out")
    assert (tmp_path / "out" / RETIREMENTS).read_text() == "mine"


@pytest.mark.parametrize(
    ("key", "text", "label"),
    [
        ("failure_category", "The best fit is number 2, as it fits 3 tasks", "overly specific"),
        ("failure_category", "<think>1?</think> **Scope mismatch**", "scope mismatch"),
        ("failure_category", "The best fit is number 1: overly specific.", None),
        ("failure_category", "2 or 3", None),
        ("failure_category", "The best fit is number 12.", None),
        ("failure_category", "<think>2", None),
        ("failure_category", MENU, None),
        ("flaw", "The rule is wrong because oil cracks it. It also", "The rule is wrong because oil cracks it."),
        ("flaw", "The rule is wrong because it names the", None),
        ("flaw", "The rule is wrong because.", None),
    ],
)
def test_a_label_is_never_guessed(key, text, label):
    read = functools.partial(read_label, QUESTIONS[key][2])
    assert outcome_of(Reply(text, finished=False), read).get("label") == label


@pytest.mark.parametrize(
    "form",
    [
        PromptForm(history=1),
        PromptForm(history="all", think=False),
        PromptForm(history="all", max_prompt_tokens=150, think=False),
    ],
)
def test_trajectories_give_the_rows_that_another_tokenizer_would_have_played(tiny, tmp_path, form):
    other = make_model(tmp_path, template=THINKING.replace("<|im_start|>{{", "<|im_start|>Now {{"))
    (tmp_path / "tokenizer.json").write_text((tmp_path / "tokenizer.json").read_text().replace("im_start", "start"))

    def played(tokens):
        def script(live):  # the second reply is cut off
            text = ["heat", "use é", "dance <|im_end|>"][min(len(live.episode.turns), 2)]
            return Reply(text, tokens.encode(text), finished=False) if text == "use é" else text

        job = Job(smithy.Smithy().tasks("train")[0], [Skill("s1", "鉄", "Heat  it , first.")], 0)
        return play(smithy.Smithy(), [job], Scripted(script, tokens), form)[0]

    def rows(episode):
        return [(row.ids, row.sampled) for row in episode.rows]

    own, others = Tokens(tiny, form.think), Tokens(other, form.think)
    episode = played(own)
    files.write_json(tmp_path / saved.TRAJECTORIES, [trajectory(episode, own)])
    files.write_json(tmp_path / "summary.json", {"form": {"think": form.think}})
    assert rows(sft_episodes(tmp_path, own)[0]) == rows(episode)
    if form.max_prompt_tokens == 150:  # where a prompt is cut depends on the tokenizer
        assert episode.cuts
    else:
        assert rows(sft_episodes(tmp_path, others)[0]) == rows(played(others)) != rows(episode)


def test_sft_from_an_export_equals_sft_from_pre_retirement(recipe, tiny, tmp_path):
    trajectories = export(recipe, tmp_path / "export")[saved.TRAJECTORIES]
    assert 0 < len(trajectories) < sum(episode.success for episode in pre_retirement_episodes(recipe / "pre"))
    flags = train_sft.TrainSft(source=tmp_path / "export", out=tmp_path / "sft", model=tiny, epochs=1)
    train_sft.main(flags)
    for name in ("model.safetensors", saved.LIBRARY, saved.NOTE):
        assert (tmp_path / "sft" / "final" / name).read_bytes() == (recipe / "sft" / "final" / name).read_bytes()
    assert cold_start(Stage.at(tmp_path / "sft")) == tmp_path / "export"

    path = tmp_path / "export" / saved.TRAJECTORIES
    path.write_text(json.dumps([trajectories[0] | {"task": vars(smithy.Smithy().tasks("test")[0])}]))
    with pytest.raises(UserError, match="not training tasks"):
        train_sft.main(replace(flags, out=tmp_path / "leak"))
    path.write_text('[{"task": "x"}]')
    with pytest.raises(UserError, match="is not as exported"):
        train_sft.main(replace(flags, out=tmp_path / "broken"))


CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
WITH_TOOLS = (  # like Qwen2.5's
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}{% for m in messages %}"
    "{% if m.role == 'tool' %}<|im_start|>user\n<tool_response>\n{{ m.content }}\n</tool_response><|im_end|>\n"
    "{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def pre_retire_with_system_prompt(model, folder, monkeypatch, has_tools):
    """Two episodes of three turns. Returns the flags that name their environment."""
    tools = "tools = [{'name': 'look', 'description': 'Look.', 'parameters': {'type': 'object'}}]" if has_tools else ""
    step = "self.turn = getattr(self, 'turn', 0) + 1\nreturn Step('A wall.', done=self.turn == 3, success=True)"
    shared = {"env": environment(folder, step, tools), "precision": "fp32"}
    (folder / "system.txt").write_text("You are a smith.\n")

    def player(_, tokens, temperature):
        replies = [CALL, "Hm.", CALL] if has_tools else ["look"] * 3
        return Scripted(lambda live: replies[len(live.episode.turns)], tokens)

    monkeypatch.setattr(forge, "ModelPlayer", player)
    monkeypatch.setattr("skillforge.sampler.load_sampler", lambda flags, form: None)
    flags = forge.PreRetire(model=model, out=folder / "pre", episodes=2, **SMALL | shared)
    forge.run_pre_retire(replace(flags, system_prompt=folder / "system.txt", max_reply_tokens=99))
    return shared


@pytest.mark.parametrize(("template", "has_tools"), [(CHATML, False), (CHATML, True), (WITH_TOOLS, True)])
def test_a_system_prompt_and_tools_stay_out_of_the_text_and_come_back_in_sft(
    tmp_path, monkeypatch, template, has_tools
):
    model = make_model(tmp_path / "model", template=template, num_hidden_layers=1)
    shared = pre_retire_with_system_prompt(model, tmp_path, monkeypatch, has_tools)
    (tmp_path / "system.txt").unlink()
    out = tmp_path / "export"
    first, *later = export(tmp_path / "pre", out)[saved.TRAJECTORIES][0]["conversations"][0]
    assert first["context"].startswith("Act by calling" if has_tools else "Reply with one action.")
    assert [exchange.get("role") for exchange in later] == ["tool" if has_tools else None, None]
    assert [exchange["context"] for exchange in later] == ["A wall."] * 2

    def rows(episodes):
        return [(row.ids, row.sampled) for episode in episodes for row in episode.rows]

    assert rows(sft_episodes(out, Tokens(model))) == rows(pre_retirement_episodes(tmp_path / "pre"))
    train_sft.main(train_sft.TrainSft(source=out, out=tmp_path / "sft", model=model, epochs=1, **shared))
    assert (tmp_path / "sft" / "final" / saved.SYSTEM_PROMPT).read_text() == "You are a smith.\n"


def test_a_run_that_kept_no_system_prompt_needs_the_file_as_it_was(shallow, tmp_path, monkeypatch):
    pre_retire_with_system_prompt(shallow, tmp_path, monkeypatch, has_tools=False)
    whole = export(tmp_path / "pre", tmp_path / "whole")
    (tmp_path / "pre" / saved.SYSTEM_PROMPT).unlink()
    assert export(tmp_path / "pre", tmp_path / "older") == whole
    (tmp_path / "system.txt").write_text("You are a careful smith of the king.")
    with pytest.raises(UserError, match="another system prompt"):
        export(tmp_path / "pre", tmp_path / "edited")


def test_an_export_does_not_store_the_password_of_a_teacher_that_it_had_no_need_of(shallow, api, tmp_path, monkeypatch):
    pre_retire_with_system_prompt(shallow, tmp_path, monkeypatch, has_tools=False)
    written = export(tmp_path / "pre", tmp_path / "out", teacher=api.url.replace("//", "//me:hunter2@"))
    assert "hunter2" not in str(written) and "@127.0.0.1" in written["summary.json"]["teacher"]
