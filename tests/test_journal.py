"""A run that breaks keeps what it has paid for, says that it is incomplete, and ends as an unbroken one would."""

import pytest
from helpers import SMALL, Scripted, as_args, environment, evaluated, rows_of, run

import envs
import forge
from skillforge import Library, PromptForm, Skill, UserError, files
from skillforge.frozen import evolve, seed
from skillforge.frozen.evolve import Evolve
from skillforge.frozen.seed import Seed
from skillforge.rollout import Job, play, report

TWO_TURNS = (
    "self.turns = getattr(self, 'turns', 0) + 1\nreturn Step('On.', done=self.turns == 2, success=self.number % 2)"
)


def answer(messages):
    return f"Rule: Think of number {sum(map(ord, str(messages)))}."


def run_evaluate(out, **flags):
    return evaluated(out, **flags)


def run_seed(out, **flags):
    seed.run_seed(Seed(out=out, episodes=8, general=2, **flags))
    return Library.load(out), rows_of(out / "episodes.jsonl")


def run_evolve(out, **flags):
    Library([Skill("s1", "Calm", "Be calm.")]).save(out.with_name("skills.json"))
    small = {"steps": 2, "tasks_per_step": 2, "group_size": 2, "skills": out.with_name("skills.json")}
    evolve.run_evolve(Evolve(out=out, **small | flags))
    return Library.load(out), files.read_json(out / "comparison.json")["after"]


@pytest.mark.parametrize("status", [400, 503])
@pytest.mark.parametrize(("command", "calls"), [(run_evaluate, 12), (run_seed, 12), (run_evolve, 12), (run_evolve, 52)])
def test_no_answered_call_is_made_again(api, tmp_path, command, calls, status):
    flags = {"env": environment(tmp_path, TWO_TURNS), "model": api.url, "concurrency": 1, "resume": True}
    api.answer = answer
    whole = command(tmp_path / "whole", **flags)
    needed = len(api.requests)

    api.requests.clear()
    api.answer = lambda messages: status if len(api.requests) > calls else answer(messages)
    with pytest.raises(UserError, match="--resume"):
        command(tmp_path / "broken", **flags)
    api.requests.clear()
    api.answer = answer
    assert command(tmp_path / "broken", **flags) == whole
    assert calls + len(api.requests) - 1 == needed  # each start tries the URL with one call
    assert not (tmp_path / "broken/unfinished").exists()


def test_errors_mark_the_result_keep_a_traceback_and_are_played_again(api, tmp_path):
    step = "assert self.number < 2 or (HERE / '.mended').exists(), 'the till is down'\nreturn Step('', done=True)"
    args = as_args(env=environment(tmp_path, step), model=api.url, out=tmp_path / "out", think=False, resume=True)
    broken = run("evaluate.py", *args, check=False)
    assert broken.returncode and "INCOMPLETE" in broken.stdout and "6 of 8" in broken.stderr
    assert files.read_json(tmp_path / "out/results.json")["incomplete"]
    assert 'own_environment.py", line' in (tmp_path / "out/traceback.txt").read_text()

    (tmp_path / ".mended").touch()
    results, _ = evaluated(tmp_path / "out", env=args[1], model=api.url)
    assert (results["n"], results["incomplete"]) == (8, False)


def test_episodes_that_were_kept_under_another_limit_do_not_count(api, tmp_path, capsys):
    flags = {"env": environment(tmp_path, TWO_TURNS), "model": api.url, "batch_size": 1}
    api.answer = lambda messages: 503 if len(api.requests) > 4 else "go"
    with pytest.raises(UserError, match="--resume"):
        evaluated(tmp_path / "out", max_turns=1, **flags)
    api.answer = lambda messages: "go"
    assert evaluated(tmp_path / "out", max_turns=2, **flags)[0]["turns"] == 2
    assert "--max-turns has changed" in capsys.readouterr().out


def test_at_a_share_of_0_one_error_fails_the_run(api, tmp_path):
    env = environment(tmp_path, "return Step('', done=True, score=1 / self.number)")
    assert evaluated(tmp_path / "borne", env=env, model=api.url)[0]["incomplete"]
    with pytest.raises(UserError, match="1 of 8"):
        evaluated(tmp_path / "strict", env=env, model=api.url, max_error_share=0.0)


def test_pre_retirement_plays_only_what_is_missing(warm, tmp_path):
    step = """
    if self.number == 5 and (HERE / ".stop").exists():
        raise KeyboardInterrupt
    with (HERE / "played.log").open("a") as log:
        log.write(f"{self.number}\\n")
    return Step("", done=True, success=len(action) % 2)
    """
    Library([Skill("s1", "Calm", "Be calm.")]).save(tmp_path / "skills.json")
    flags = {"env": environment(tmp_path, step), "skills": tmp_path / "skills.json", "episodes": 8, "batch_size": 1}

    def played(out):
        forge.run_pre_retire(forge.PreRetire(model=warm, out=out, resume=True, **SMALL | flags))
        return [row | {"rows": [tokens["ids"] for tokens in row["rows"]]} for row in rows_of(out / "episodes.jsonl")]

    whole = played(tmp_path / "whole")
    (tmp_path / ".stop").touch()
    with pytest.raises(KeyboardInterrupt):
        played(tmp_path / "broken")
    assert len((tmp_path / "played.log").read_text().split()) > 8
    (tmp_path / ".stop").unlink()
    assert played(tmp_path / "broken") == whole
    assert len((tmp_path / "played.log").read_text().split()) == 16


def test_skills_that_do_not_fit_are_dropped_whole_and_get_no_credit(tmp_path, capsys):
    library = Library([Skill(f"s{n}", f"Title {n}", f"Start {n}. {'word ' * 1320} End {n}.") for n in range(6)])
    benchmark = envs.load(environment(tmp_path, "return Step('', done=True, success=True)"))
    player = Scripted(lambda live: "go")
    jobs = [Job(benchmark.tasks("test")[0], library.skills, 0)]
    episodes = play(benchmark, jobs, player, PromptForm(max_prompt_tokens=4096))
    library.credit(episodes)
    prompt = player.prompts[0][0]["content"]
    assert [skill.uses for skill in library.skills] == [1, 1, 0, 0, 0, 0]
    assert [(skill.principle in prompt, skill.title in prompt) for skill in library.skills[1:3]] == [(1, 1), (0, 0)]
    report(episodes, None)
    assert "s2, s3, s4, s5" in capsys.readouterr().out
