import io
import json
import os
import random
import re
import shutil
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from alfworld_games import GAMES, write_game, write_games
from helpers import Scripted
from test_alfworld_drills import drills

import envs
from skillforge.config import PromptForm
from skillforge.episodes import Task, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import Job, play
from skillforge.tasks.alfworld.benchmark import TASK_TYPES, ALFWorld, download

TYPES = {"pick_and_place", "look_at_obj_in_light", "clean", "heat", "cool", "pick_two"}
both_wordings = pytest.mark.parametrize("wording", ["move", "put"])


@pytest.fixture(scope="module")
def samples():
    if not os.environ.get("SKILLFORGE_TEST_DATA"):
        pytest.skip("needs the official games and engine traces: set SKILLFORGE_TEST_DATA")
    return Path(os.environ["SKILLFORGE_TEST_DATA"]) / "alfworld"


@pytest.fixture(scope="module")
def official(samples, tmp_path_factory):
    benchmarks = {}
    for wording in ("move", "put"):
        folder = tmp_path_factory.mktemp(wording)
        with tarfile.open(next(samples.glob(f"games_*_{wording}_syntax.tar.xz"))) as archive:
            archive.extraction_filter = getattr(tarfile, "data_filter", None)  # Python before 3.11.4 has none
            archive.extractall(folder)
        benchmarks[wording] = ALFWorld(folder)
    return benchmarks


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def start_recorded(benchmark, record):
    return benchmark.start(Task(record["game"].removesuffix("/game.tw-pddl"), goal=""))


def task_of(benchmark, task_type, split="valid_unseen"):
    return next(task for task in benchmark.tasks(split) if task.type == task_type)


def tiny_game(folder, task_type="pick_and_place", wording="move"):
    benchmark = ALFWorld(write_games(folder, wording))
    return benchmark.start(task_of(benchmark, task_type))


def run(env, script):
    """The last step of a script whose actions must all be admissible."""
    for action in script.split(", "):
        step = env.step(action)
        assert step.observation != "Nothing happens.", action
    return step


def expert_play(benchmark, task, seed=0):
    env = benchmark.start(task)
    expert = benchmark.expert(task, [], random.Random(seed))
    step = env.reset()
    actions = []
    while not step.done and len(actions) < benchmark.max_turns:
        actions.append(expert(step))
        assert actions[-1] in step.actions
        step = env.step(actions[-1])
    return actions, step.success


# The official games


@pytest.mark.parametrize(("wording", "states"), [("move", 1225), ("put", 203)])
def test_every_recorded_state_equals_the_engines(official, samples, wording, states):
    compared = 0
    for trace in rows(samples / f"engine_traces_{wording}_syntax.jsonl"):
        env = start_recorded(official[wording], trace)
        for record in [trace["reset"], *trace["steps"]]:
            step = env.step(record["action"]) if "action" in record else env.reset()
            expected = (record["obs"], record["admissible"], record.get("won", False))
            assert (step.observation, step.actions, step.success) == expected, trace["game"]
            compared += 1
    assert compared == states


@both_wordings
def test_every_plan_wins(official, samples, wording):
    plans = rows(samples / "plans_move_syntax.jsonl")
    assert len(plans) == 474
    for record in plans:
        script = ", ".join(record["plan"])
        if wording == "put":
            script = re.sub(r"move (\w+ \d+) to", r"put \1 in/on", script)
        step = run(start_recorded(official[wording], record), script)
        assert (step.done, step.success, step.score) == (True, True, 1.0), record["game"]


def test_official_splits_have_their_sizes_and_types(official):
    for split, size in [("valid_train", 200), ("valid_seen", 140), ("valid_unseen", 134)]:
        tasks = official["move"].tasks(split)
        assert len(tasks) == size
        assert {task.type for task in tasks} == TYPES


@both_wordings
def test_expert_wins_the_official_validation_games(official, wording):
    benchmark = official[wording]
    assert [task.id for task in benchmark.tasks("valid_seen") if not expert_play(benchmark, task)[1]] == []


# The rules


def test_opening_text_lists_the_room_and_look_does_not(tmp_path):
    env = tiny_game(tmp_path)
    opening = env.reset().observation
    assert "you see a cabinet 2, a cabinet 1, a countertop 1," in opening
    assert opening.endswith("a sinkbasin 1, and a sink 1.\n\nYour task is to: put some book on desk.")
    assert env.step("look").observation.endswith("you see nothing.")


@pytest.mark.parametrize(
    ("wording", "arrival", "placing", "reply", "help_text"),
    [
        ("move", "desk 1", "move pen 1 to desk 1", "You move the pen 1 to the desk 1.", "Some advice.\n"),
        ("put", "loc 4", "put pen 1 in/on desk 1", "You put the pen 1 in/on the desk 1.", "Nothing happens."),
    ],
)
def test_wording_comes_from_the_file(tmp_path, wording, arrival, placing, reply, help_text):
    env = tiny_game(tmp_path, wording=wording)
    assert env.step("go to desk 1").observation.startswith(f"You arrive at {arrival}. On the desk 1,")
    actions = env.step("take pen 1 from desk 1").actions
    assert [action for action in actions if action.startswith(("put", "move"))] == [placing]
    assert env.step(placing).observation == reply
    assert env.step("help").observation == help_text
    actions = run(env, "go to countertop 1, take apple 1 from countertop 1, go to sink 1").actions
    assert "clean apple 1 with sinkbasin 1" in actions
    assert ("clean apple 1 with sink 1" in actions) == (wording == "put")
    assert re.findall(r"\b(?:put|move)\b", ALFWorld(tmp_path).instructions) == [wording]


def test_the_engine_strips_a_command_and_matches_it_exactly(tmp_path):
    env = tiny_game(tmp_path)
    for action in ("", "Go to desk 1", "go to  desk 1", "go to desk 2", "take pen 1 from desk 1"):
        assert env.step(action).observation == "Nothing happens."
    assert env.step(" go to desk 1\n").observation.startswith("You arrive")


@pytest.mark.parametrize("reply", ["Go to desk 1", "<think>Hm.</think><Action> GO TO Desk 1 </Action>"])
def test_an_agent_or_a_person_may_write_capitals(tmp_path, reply, monkeypatch, capsys):
    benchmark = ALFWorld(write_games(tmp_path))
    job = Job(benchmark.tasks("train")[0], [], 0)
    (episode,) = play(benchmark, [job], Scripted(lambda _: reply), PromptForm(max_turns=1))
    assert episode.turns[0].action == "go to desk 1" and episode.turns[0].result.startswith("You arrive at desk 1.")

    monkeypatch.setattr("sys.stdin", io.StringIO(reply))
    envs.play(envs.Play("alfworld", tmp_path))
    assert "You arrive at desk 1." in capsys.readouterr().out


def test_doors_stop_taking_and_placing_but_not_cooling(tmp_path):
    env = tiny_game(tmp_path)
    assert "take mug 1 from cabinet 2" not in env.step("go to cabinet 2").actions
    actions = run(env, "open cabinet 2, take mug 1 from cabinet 2, go to fridge 1").actions
    assert "cool mug 1 with fridge 1" in actions
    assert "move mug 1 to fridge 1" not in actions
    assert "move mug 1 to fridge 1" in env.step("open fridge 1").actions


def test_hands_hold_one_thing_and_receptacles_are_choosy(tmp_path):
    env = tiny_game(tmp_path)
    assert "take pen 2 from desk 1" not in run(env, "go to desk 1, take pen 1 from desk 1").actions
    assert not any("pen 1 to" in action for action in run(env, "go to fridge 1, open fridge 1").actions)


def test_descriptions_follow_the_treatments(tmp_path):
    env = tiny_game(tmp_path)
    slicing = "take knife 1 from countertop 1, slice apple 1 with knife 1, move knife 1 to countertop 1"
    for script, words in [
        ("go to countertop 1, take apple 1 from countertop 1, go to microwave 1, heat apple 1 with microwave 1", "hot"),
        ("go to fridge 1, cool apple 1 with fridge 1", "cold"),
        ("go to sinkbasin 1, clean apple 1 with sinkbasin 1", "cool and clean"),
        (f"go to countertop 1, move apple 1 to countertop 1, {slicing}", "cool and clean sliced"),
    ]:
        run(env, script)
        env.step("take apple 1 from countertop 1")
        assert env.step("examine apple 1").observation == f"This is a {words} apple 1."


def test_receptacles_that_share_a_location(tmp_path):
    env = tiny_game(tmp_path)
    assert "go to shelf 2" not in env.step("go to shelf 1").actions
    step = run(env, "take book 1 from shelf 2, move book 1 to shelf 1, look")
    assert step.observation == "You are facing the shelf 2, and shelf 1. Next to it, you see a book 1."
    step = run(env, "take book 1 from shelf 1, look")
    assert step.observation.endswith("you see nothing.")
    step = run(env, "move book 1 to shelf 2, look")
    assert step.observation.endswith("you see a book 1.")  # once: it is out of shelf 1, and back in shelf 2


def test_two_things_must_end_in_the_same_receptacle(tmp_path):
    env = tiny_game(tmp_path, "pick_two")
    for number in (1, 2):
        pen = f"pen {number}"
        cabinet = f"cabinet {number}"
        step = run(
            env, f"go to desk 1, take {pen} from desk 1, go to {cabinet}, open {cabinet}, move {pen} to {cabinet}"
        )
        assert not step.success
    assert run(env, "take pen 2 from cabinet 2, go to cabinet 1, move pen 2 to cabinet 1").success


def test_the_lamp_counts_only_where_it_stands(tmp_path):
    env = tiny_game(tmp_path, "look_at_obj_in_light")
    assert run(env, "go to desk 1, use desklamp 1, use desklamp 1").observation == "You turn on the desklamp 1."
    assert not run(env, "go to shelf 2, take book 1 from shelf 2").success
    assert env.step("go to desk 1").success


def test_plays_of_one_game_share_no_state(tmp_path):
    benchmark = ALFWorld(write_games(tmp_path))
    task = task_of(benchmark, "pick_and_place")
    env = benchmark.start(task)
    opening = env.reset()
    desk = env.step("go to desk 1")
    run(env, "take pen 1 from desk 1")
    assert benchmark.start(task).step("go to desk 1") == desk
    assert (env.reset(), env.step("go to desk 1")) == (opening, desk)


# The expert and the seed skills


@both_wordings
@pytest.mark.parametrize("task_type", sorted(TYPES))
def test_expert_wins_each_type(tmp_path, wording, task_type):
    benchmark = ALFWorld(write_games(tmp_path, wording))
    assert expert_play(benchmark, task_of(benchmark, task_type))[1]


def play_with_moved(root, kind, moved, seed=0):
    write_game(root / "valid_unseen" / f"{kind}-Tiny" / "trial_1", kind, moved=moved)
    benchmark = ALFWorld(root)
    return expert_play(benchmark, task_of(benchmark, TASK_TYPES[kind]), seed)


def test_expert_cannot_know_where_a_thing_is_before_seeing_it(tmp_path):
    root = write_games(tmp_path)
    near, near_won = play_with_moved(root, "pick_and_place_simple", {"book 1": "cabinet 1"})
    far, far_won = play_with_moved(root, "pick_and_place_simple", {"book 1": "cabinet 2"})
    seen = near.index("open cabinet 1") + 1
    assert near_won and far_won
    assert near[:seen] == far[:seen]
    assert near[0] == "go to shelf 1"  # books were on shelves in training
    assert far[seen : seen + 2] == ["go to cabinet 2", "open cabinet 2"]


def test_expert_does_not_deliver_one_thing_twice(tmp_path):
    moved = {"pen 1": "shelf 1, shelf 2", "pen 2": "cabinet 2"}
    assert play_with_moved(write_games(tmp_path), "pick_two_obj_and_place", moved)[1]


def test_expert_varies_with_its_seed_only(tmp_path):
    root = write_games(tmp_path)
    plays = [play_with_moved(root, "pick_and_place_simple", {"book 1": "cabinet 2"}, seed)[0] for seed in (0, 0, 1)]
    assert plays[0] == plays[1] != plays[2]


@pytest.mark.parametrize("split", ["train", "valid_train", "valid_seen", "valid_unseen"])
def test_odds_come_from_the_training_split_only(tmp_path, split):
    root = write_games(tmp_path)
    before = ALFWorld(root).odds.of("book", "fridge")
    for kind in GAMES:
        write_game(root / split / f"{kind}-Tiny" / "trial_2", kind, moved={"book 1": "fridge 1"})
    assert (ALFWorld(root).odds.of("book", "fridge") != before) == (split == "train")


@both_wordings
def test_drills_are_new_training_games_that_can_be_won(official, wording, tiny):
    benchmark = ALFWorld(official[wording].folder, warm_up="drills")
    games = {task.id: task for task in benchmark.tasks("valid_train")}
    played = drills(benchmark, Tokens(tiny), 60)
    originals = [games[episode.task.id.split("/", 1)[1]] for episode in played]
    assert {episode.task.type for episode in played} == TYPES
    assert sum(episode.task.goal != game.goal for episode, game in zip(played, originals, strict=True)) > 50
    assert sum(episode.success for episode in played) > 55
    for episode, game in zip(played, originals, strict=True):
        assert not benchmark.start(episode.task).reset().done
        assert benchmark.problem(game.id) == official[wording].load_problem(game.id)  # the game itself is unharmed
        assert official[wording].problem(episode.task.id) == benchmark.problem(episode.task.id)


def test_seed_skills_cover_each_type_and_fit_both_wordings():
    skills = json.loads(ALFWorld.seed_skills.read_text())["skills"]
    assert {skill["task_type"] for skill in skills} == TYPES | {None}
    assert len({skill["id"] for skill in skills}) == len(skills)
    for skill in skills:
        words = re.findall(r"[\w/]+", f"{skill['title']} {skill['principle']} {skill['when_to_apply']}".lower())
        assert ("put" in words or "in/on" in words) == ("move" in words), skill["id"]


# Finding the data


def test_data_is_the_folder_its_parent_or_a_default(tmp_path, monkeypatch):
    home = write_games(tmp_path / ".cache" / "alfworld")
    other = write_games(tmp_path / "other")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("ALFWORLD_DATA", raising=False)
    assert ALFWorld().folder == home
    monkeypatch.setenv("ALFWORLD_DATA", str(other.parent))
    assert ALFWorld().folder == other
    assert ALFWorld(home).folder == ALFWorld(home.parent).folder == home
    renamed = other.rename(tmp_path / "renamed")
    assert ALFWorld(renamed).folder == renamed


def test_training_falls_back_on_valid_train(tmp_path):
    root = write_games(tmp_path)
    assert ALFWorld(root).train_split == "train"
    shutil.rmtree(root / "train")
    assert ALFWorld(root).train_split == "valid_train"


def test_tasks_are_sorted_and_filtered_like_the_official_loaders(tmp_path):
    root = write_games(tmp_path / "movable")  # the user's own path filters nothing
    kind = "pick_and_place_simple"
    write_game(root / "train" / f"{kind}-AppleSliced" / "trial_1", kind)
    write_game(root / "train" / "pick_and_place_with_movable_recep-Pen" / "trial_1", kind)
    write_game(root / "train" / f"{kind}-Tiny" / "trial_2", kind, solvable=False)
    tasks = ALFWorld(root).tasks("train")
    assert [task.id for task in tasks] == [f"train/{kind}-Tiny/trial_1" for kind in sorted(GAMES)]
    assert (tasks[0].goal, tasks[0].type) == ("look at book under the desklamp.", "look_at_obj_in_light")


def test_missing_data_and_splits_name_a_remedy(tmp_path):
    with pytest.raises(UserError, match=r"python envs\.py download alfworld"):
        ALFWorld(tmp_path / "absent")
    root = write_games(tmp_path)
    with pytest.raises(UserError, match="no split 'test': choose one of train, valid_train, valid_seen, valid_unseen"):
        ALFWorld(root).tasks("test")
    shutil.rmtree(root / "valid_seen")
    (root / "valid_seen").mkdir()
    with pytest.raises(UserError, match="valid_seen has no solvable games"):
        ALFWorld(root).tasks("valid_seen")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"solvable": true}', ""),
        ('"grammar"', '"other"'),
        ("PutObject", "Other"),
        ("(:goal", "(:other"),
        ("(:goal (and", "(:goal (or"),
        ("(atLocation agent1", "(other agent1"),
    ],
)
def test_a_broken_game_is_named_in_one_line(tmp_path, old, new):
    benchmark = ALFWorld(write_games(tmp_path))
    path = benchmark.folder / task_of(benchmark, "heat").id / "game.tw-pddl"
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(UserError, match="is not a readable game") as caught:
        benchmark.start(task_of(benchmark, "heat"))
    assert str(path) in str(caught.value)
    assert "\n" not in str(caught.value)


# Downloading


@pytest.fixture
def server(monkeypatch):
    """Serves `server.body` at `server.url`, or a 404 while it is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404 if self.server.body is None else 200)
            self.end_headers()
            self.wfile.write(self.server.body or b"")

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body = None
        server.url = f"http://127.0.0.1:{server.server_port}/games.zip"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def zipped(files):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def files_in(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def games(tmp_path):
    return files_in(write_games(tmp_path / "source").parent)


def test_download_adds_the_games_and_nothing_else(tmp_path, server, games):
    data = tmp_path / "data"
    data.mkdir()
    (data / "notes.txt").write_bytes(b"mine")
    server.body = zipped(games | {"notes.txt": "theirs", "../../a/b/game.tw-pddl": "astray"})
    assert download(data, server.url) == data / "json_2.1.1"
    assert files_in(data) == games | {"notes.txt": b"mine"}
    assert not (tmp_path / "a").exists()
    assert len(ALFWorld(data).tasks("train")) == 6


def test_download_leaves_existing_files_alone(tmp_path, server, games):
    server.body = zipped(games)
    old = write_games(tmp_path / "old", "put")
    before = files_in(old)
    assert download(old.parent, server.url) == old
    assert files_in(old) == before
    busy = tmp_path / "busy" / "json_2.1.1"
    busy.mkdir(parents=True)
    (busy / "notes.txt").write_bytes(b"mine")
    with pytest.raises(UserError, match="holds other files"):
        download(busy, server.url)
    assert files_in(busy) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("cause", ["404", "not a zip", "no games", "is over the limit", "unpacks to over the limit"])
def test_a_failed_download_leaves_nothing(tmp_path, server, games, monkeypatch, cause):
    whole = zipped(games)
    server.body = {"404": None, "not a zip": whole[:1000], "no games": zipped({"a.txt": ""})}.get(cause, whole)
    if "limit" in cause:
        limit = len(whole) if "unpacks" in cause else len(whole) - 1
        monkeypatch.setattr("skillforge.tasks.alfworld.benchmark.MAX_BYTES", limit)
    with pytest.raises(UserError, match=cause):
        download(tmp_path / "data", server.url)
    assert list((tmp_path / "data").iterdir()) == []
