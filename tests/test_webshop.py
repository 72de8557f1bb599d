import json
import os
import random
import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from skillforge import files
from skillforge.episodes import UserError
from skillforge.skills import Library
from skillforge.tasks.webshop import catalogue as webshop_catalogue
from skillforge.tasks.webshop import products
from skillforge.tasks.webshop.benchmark import Shopper, WebShop
from skillforge.tasks.webshop.products import Instruction, read_list
from skillforge.tasks.webshop.shop import SEP, Goal, draw_limit, matches, purchase_score, type_factor

TYPES = {"beauty", "electronics", "fashion", "garden", "grocery"}
SPLITS = ("train", "valid", "test")
ITEMS = "items_shuffle_1000.json"
ATTRIBUTES = "items_ins_v2_1000.json"
HUMAN = "items_human_ins.json"
NOUNS = "title_nouns.json"


def item(asin, name, pricing="$12.00", options=None, **fields):
    groups = {name: values and [{"value": value} for value in values] for name, values in (options or {}).items()}
    record = {"asin": asin, "name": name, "pricing": pricing, "customization_options": groups or ""}
    record |= {"full_description": "", "small_description": "", "category": "fashion", "query": name}
    return record | {"product_category": name} | fields


def asks(text, *attributes):
    return {"attributes": list(attributes), "instruction": text, "instruction_attributes": list(attributes)}


def write_shop(folder, items, attributes, human=None):
    folder.mkdir(exist_ok=True)
    nouns = {record["asin"]: record["name"].lower().split() for record in items}
    for name, value in {ITEMS: items, ATTRIBUTES: attributes, NOUNS: nouns, HUMAN: human or {}}.items():
        (folder / name).write_text(json.dumps(value, indent=1))
    return folder


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    options = {"Size ": ["S/M", " Large"], "Color": ["Red", "Navy Blue"], "Style": None, "Fit": []}
    items = [
        item("COAT", "Rain Coat", "$20.00 - $28.50", options, small_description=["Has a hood ", "Taped seams"]),
        item("CAPE", "Coat Cape", "$1,200.00", full_description="Wholly waterproof, caf\xe9 style."),
        item("LAMP", "Desk Lamp", "", category="garden"),
        item("LAMP", "Repeated Lamp"),
        item("nan", "Lost Lamp"),
        item("FAR-TOO-LONG", "Long Lamp"),
        *(item(f"SOCK{number:02}", "Wool Socks") for number in reversed(range(55))),
    ]
    attributes = {"COAT": asks("Find me waterproof coats", "waterproof"), "CAPE": asks("Find me capes", "waterproof")}
    wish = {"instruction": "a navy blue rain coat, large.", "instruction_options": ["navy blue", "large"]}
    human = {"COAT": [wish | {"instruction_attributes": ["hood"]}, wish | {"instruction_attributes": []}]}
    return write_shop(tmp_path / "data", items, attributes, human)


@pytest.fixture
def large(tmp_path):
    """50 products and 1,330 goals, 900 of them for one product."""
    sizes = [900, *[10] * 42, 4, *[1] * 6]
    items = [
        item(f"P{n}", f"Thing{n}", "$5.00 - $90.00", {"size": [f"{100 + k}cm" for k in range(size)]})
        for n, size in enumerate(sizes)
    ]
    return write_shop(tmp_path / "large", items, {x["asin"]: asks(f"Find me {x['name']}", "new") for x in items})


def visit(shop, words):
    return shop.start(next(task for task in shop.tasks("test") if words in task.goal))


def run(env, *actions):
    return [env.step(action) for action in actions][-1]


def body(step):
    return step.observation.split(SEP)[3:]


def expert_play(shop, task, expert):
    env = shop.start(task)
    actions = []
    step = env.reset()
    while not step.done and len(actions) < shop.max_turns:
        actions.append(expert(step))
        step = env.step(actions[-1])
    return step, actions


# Goals and splits


def test_products_and_goals(data):
    shop = WebShop(data)
    assert shop.catalogue.asins[:4] == ["COAT", "CAPE", "LAMP", "SOCK54"]
    assert shop.prices[:3] == [random.Random(0).uniform(20, 28.5), 1200, 100]
    cape, *coats = sorted(task.goal for task in shop.tasks("test"))
    assert cape == "Find me capes"
    (limit,) = {goal.rpartition(", and price lower than ")[2] for goal in coats}
    assert limit in ("40.00 dollars", "50.00 dollars", "60.00 dollars")
    assert coats == [
        f"Find me waterproof coats with color: {colour}, and size: {size}, and price lower than {limit}"
        for colour in ("navy blue", "red")
        for size in ("large", "s | m")
    ]


@pytest.mark.parametrize("price, limits", [(9.99, {20, 30, 40}), (10, {30, 40, 50}), (979, {990}), (980, {10**6})])
def test_price_limits(price, limits):
    assert {draw_limit(price, random.Random(seed)) for seed in range(50)} == limits


def test_human_goals_match_colours_loosely(data):
    shop = WebShop(data, goals="human", goal_seed="3")
    assert shop.settings == {"goals": "human", "split": "usual", "goal_seed": 3, "products": 58}
    (task,) = shop.tasks("test")
    assert re.fullmatch(r"a navy blue rain coat, large, and price lower than \d0.00 dollars", task.goal)
    step, actions = expert_play(shop, task, Shopper(task.goal))
    assert step.success and actions[1:] == ["click[coat]", "click[large]", "click[navy blue]", "click[buy now]"]


@pytest.mark.parametrize("split", ["usual", "product"])
def test_splits_are_disjoint_and_the_same_under_any_seed_and_rank(large, split, tmp_path):
    shop = WebShop(large, split=split)
    tasks = [task for name in SPLITS for task in shop.tasks(name)]
    assert len({task.id for task in tasks}) == len({task.goal for task in tasks}) == len(tasks)
    script = f"""import json, pathlib, random, sys
from skillforge.tasks.webshop.benchmark import WebShop
random.seed(7)
shop = WebShop(pathlib.Path({str(large)!r}), split={split!r})
assert "torch" not in sys.modules
print(json.dumps([vars(task) for name in {SPLITS} for task in shop.tasks(name)]))"""
    other = {"RANK": "1", "WORLD_SIZE": "2", "PYTHONHASHSEED": "7", "XDG_CACHE_HOME": str(tmp_path / "other")}
    output = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | other, cwd=Path(__file__).parents[1]
    )
    assert json.loads(output) == [vars(task) for task in tasks]


def test_usual_split(large):
    shop = WebShop(large)
    ids = [[task.id for task in shop.tasks(name)] for name in ("test", "train", "valid")]
    assert ids == [[f"synthetic-0/{n}" for n in range(*ends)] for ends in ((0, 500), (500, 830), (830, 1330))]


def test_product_split_shares_no_product_and_is_balanced(large, monkeypatch):
    shop = WebShop(large, split="product")
    counts = [Counter(task.goal.split()[2] for task in shop.tasks(name)) for name in SPLITS]
    assert [len(count) for count in counts] == [30, 10, 10]
    total = sum(counts, Counter())
    assert len(total) == 50 and total["Thing0"] == 20 and total["Thing1"] == 10
    monkeypatch.setattr("skillforge.tasks.webshop.benchmark.HELD_OUT", 15)
    shop = WebShop(large, split="product")
    assert len(shop.tasks("test")) == len(shop.tasks("valid")) == 15
    assert len({task.goal.split()[2] for task in shop.tasks("train")}) > 30


def test_another_goal_seed_is_another_shop(large):
    first = WebShop(large)
    second = WebShop(large, goal_seed="1")
    assert first.prices != second.prices
    assert {task.id for task in first.tasks("test")}.isdisjoint(task.id for task in second.tasks("test"))
    with pytest.raises(UserError, match="not a task of this shop"):
        second.start(first.tasks("test")[0])


@pytest.mark.parametrize("name, value", [("goals", "Human"), ("split", "test"), ("goal_seed", "1.5")])
def test_bad_options_are_refused(data, name, value):
    with pytest.raises(UserError, match=f"{name}={value}"):
        WebShop(data, **{name: value})


@pytest.mark.parametrize("split, message", [("dev", "train, valid, test"), ("train", "5 goals leave none")])
def test_unknown_and_empty_splits_are_refused(data, split, message):
    with pytest.raises(UserError, match=message):
        WebShop(data).tasks(split)


# Pages, search and score


def test_pages(data):
    env = visit(WebShop(data), "capes")
    home = env.reset()
    assert home.observation == "WebShop [SEP] Instruction: [SEP] Find me capes [SEP] Search"
    results = env.step("search[Raining]")
    assert body(results) == ["Page 1 (Total results: 1)", "Next >", "COAT", "Rain Coat", "$20.0 to $28.5"]
    assert results.actions == ["click[back to search]", "click[next >]", "click[coat]"]
    page = env.step("click[COAT]")
    assert body(page)[:9] == [
        "< Prev",
        "size",
        "s | m",
        "large",
        "color",
        "red",
        "navy blue",
        "Rain Coat",
        "Price: $20.0 to $28.5",
    ]
    assert body(env.step("click[features]")) == ["< Prev", "Has a hood", "Taped seams"]
    assert body(run(env, "click[< prev]", "click[description]")) == ["< Prev"]
    assert env.step("click[< prev]") == page
    for invalid in ("click[cape]", "click[]", "search[]", "buy now", "Click[buy now]", "click[search]", ""):
        assert env.step(invalid) == page
    assert env.step("click[< prev]") == results
    assert env.step("click[back to search]") == home


def test_an_agent_may_write_capitals(data):
    shop = WebShop(data)
    replies = ["Search[Cape]", "<ACTION>CLICK[CAPE]</ACTION>", "Click[Buy Now]"]
    assert run(visit(shop, "capes"), *map(shop.read_action, replies)).success


def test_results_come_ten_a_page_with_ties_by_asin(data):
    env = visit(WebShop(data), "capes")
    second = run(env, "search[sock]", "click[next >]")
    assert body(second)[:3] == ["Page 2 (Total results: 50)", "< Prev", "Next >"]
    assert body(second)[3::3] == [f"SOCK{number}" for number in range(10, 20)]
    assert run(env, "click[sock12]", "click[< prev]") == second
    assert body(run(env, *["click[next >]"] * 4)) == ["Page 6 (Total results: 50)", "< Prev", "Next >"]


@pytest.mark.parametrize(
    "query, hits",
    [("hoods", [0]), ("navy", [0]), ("CAF\xc9", [1]), ("desk's", [2]), ("cape coat", [1, 0]), ("seams", []), ("a", [])],
)
def test_search_covers_title_description_first_bullet_and_options(data, query, hits):
    assert WebShop(data).catalogue.search(query) == hits


@pytest.mark.parametrize(
    "goal, clicks, score",
    [
        ("red, and size: large", ["coat", "red", "large"], 1),
        ("red, and size: large", ["coat", "navy blue", "red", "reviews", "< prev", "large"], 1),
        ("red, and size: large", ["coat", "red", "large", "navy blue"], 3 / 4),
        ("red, and size: large", ["coat", "red", "large", "< prev", "coat"], 2 / 4),
        ("red, and size: large", ["cape"], 1 / 4),
        ("red, and size: large", ["lamp"], 0),
        ("navy blue, and size: s | m", ["coat", "navy blue", "s | m"], 1),
    ],
)
def test_purchases(data, goal, clicks, score):
    env = visit(WebShop(data), goal)
    before = run(env, "search[coat lamp]", *(f"click[{text}]" for text in clicks))
    assert not before.done and before.score == 0
    step = env.step("click[buy now]")
    assert (step.done, step.score, step.success, step.actions) == (True, score, score == 1, [])
    assert env.step("search[coat]") == step


def test_a_colour_inside_a_value_replaces_it(data):
    product = WebShop(data).catalogue.product(0)
    instruction = Instruction(0, "fashion", "", ["waterproof"], [])

    def score(option):
        return purchase_score(Goal(instruction, [option], 30), product, product, ["standard"], 30)

    assert score(("size", "standard")) == 2 / 3  # the chosen value became "tan"
    assert score("standard") == 1


@pytest.mark.parametrize(
    "shared, count, query, levels, factor",
    [
        (0, 5, "q", "AB", 0),
        (1, 11, "q", "AB", 0.1),
        (1, 10, "q", "X", 1),
        (1, 10, "other", "BA", 1),
        (1, 5, "other", "AX", 0.5),
        (1, 4, "other", "X", 1),
        (0, 0, "other", "X", 0.5),
    ],
)
def test_type_factor(shared, count, query, levels, factor):
    wanted = SimpleNamespace(nouns=["noun"] * count, query="q", levels=list("ABC"))
    bought = SimpleNamespace(nouns=["noun"] * shared + ["else"], query=query, levels=list(levels))
    assert type_factor(bought, wanted) == factor


def test_matching_rounds_and_ignores_case_order_and_latin_accents():
    assert matches("Free, Gluten", ["salty", "gluten free"])
    assert matches("\xe9\xe9\xe9tui", ["tui"])
    assert matches("abcdefg", ["abcdefx"])  # 85.7
    assert not matches("a" * 23 + "bbbb", ["a" * 23 + "cccc"])  # 85.2


# Expert and seed skills


def test_expert_skips_dear_products_and_those_without_the_options(tmp_path):
    red = {"color": ["red"]}
    items = [item("A", "Red Hat", "$500.00", red), item("B", "Red Color Hat"), item("C", "Felt Cap", options=red)]
    shop = WebShop(write_shop(tmp_path / "hats", items, {"C": asks("Find me hats", "felt")}), split="product")
    (task,) = shop.tasks("train")
    step, actions = expert_play(shop, task, shop.expert(task, [], random.Random(0)))
    assert actions == ["search[hats with color: red]", *(f"click[{x}]" for x in ("b", "< prev", "c", "red", "buy now"))]
    assert step.success


@pytest.mark.parametrize("split", ["valid", "test"])
def test_expert_refuses_held_out_tasks(large, split):
    shop = WebShop(large)
    with pytest.raises(UserError, match="training tasks only"):
        shop.expert(shop.tasks(split)[0], [], random.Random(0))


def test_each_type_retrieves_its_own_seed_skills(data):
    library = Library.load(WebShop.seed_skills)
    task = WebShop(data).tasks("test")[0]
    assert {skill.task_type for skill in library.skills} == TYPES | {None}
    for name in TYPES:
        assert {skill.task_type for skill in library.retrieve(replace(task, type=name))} == {name, None}


# Files and the cache


def test_data_is_a_file_or_the_smallest_in_a_folder(data, cache):
    with pytest.raises(UserError, match=re.escape(f"{cache / 'webshop'}: download")):
        WebShop()
    more = [*files.read_json(data / ITEMS), item("MORE", "More")]
    (data / "items_shuffle.json").write_text(json.dumps(more, indent=1))
    assert len(WebShop(data).prices) == 58
    with pytest.raises(UserError, match=r"items_ins_v2\.json is missing"):
        WebShop(data / "items_shuffle.json")
    (data / "items_ins_v2.json").write_bytes((data / ATTRIBUTES).read_bytes())
    files.write_json(data / NOUNS, files.read_json(data / NOUNS) | {"MORE": []})
    assert len(WebShop(data / "items_shuffle.json").prices) == 59


def test_only_human_goals_need_their_file(data):
    (data / HUMAN).unlink()
    assert len(WebShop(data).goals) == 5
    with pytest.raises(UserError, match=f"{HUMAN} is missing"):
        WebShop(data, goals="human")


@pytest.mark.parametrize(
    "encoding, streamed", [("utf-8-sig", False), ("utf-8-sig", True), ("utf-16", False), ("cp1252", False)]
)
def test_encodings_line_ends_and_chunk_edges_change_nothing(data, monkeypatch, encoding, streamed):
    def contents(shop):
        return shop.tasks("test"), [shop.catalogue.product(number) for number in range(len(shop.prices))]

    clean = contents(WebShop(data))
    for path in data.iterdir():
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_text(f"\n{text}\n", encoding=encoding, newline="\r\n")
    if streamed:
        monkeypatch.setattr(files, "MAX_BYTES", 100)
    monkeypatch.setattr(products, "_PIECE_CHARACTERS", 7)
    assert contents(WebShop(data)) == clean


@pytest.mark.parametrize(
    "name, old, new, message",
    [
        (ITEMS, b'"Desk Lamp",', b'"Desk Lamp"', r"line 49, at product 3: parse error"),
        (ITEMS, b"\n]", b"", "at product 62: parse error: premature EOF"),
        (ITEMS, b"\n]", b"] []", "at product 62"),
        (ITEMS, b"[", b"<html>", "line 1, at product 1: lexical error"),
        (ITEMS, b"Desk", b"D\x81sk", "save it again as UTF-8"),
        (ITEMS, b'"name": "Coat Cape",', b"", "product 2: it has no 'name'"),
        (ITEMS, b'"$1,200.00"', b"12", "product 2: its 'pricing' cannot be 12"),
        (ITEMS, b"$1,200.00", b"cheap", "product 2: its 'pricing' has no dollar amount"),
        (ITEMS, b'"value"', b'"text"', "product 1: it has no 'value'"),
        (ATTRIBUTES, b'"waterproof"', b"3", "COAT: its 'attributes' is not a list of texts"),
        (ATTRIBUTES, b'"CAPE":', b'"CAPE"', r"line 11, column \d+: not valid JSON"),
        (HUMAN, b"instruction_options", b"options", "COAT: it has no 'instruction_options'"),
        (NOUNS, b'"rain"', b"null", "its 'COAT' is not a list of texts"),
    ],
)
def test_a_broken_file_gets_one_line(data, name, old, new, message, monkeypatch):
    monkeypatch.setattr(products, "_PIECE_CHARACTERS", 7)
    (data / name).write_bytes((data / name).read_bytes().replace(old, new, 1))
    with pytest.raises(UserError, match=f"^{re.escape(str(data / name))}[^/]*{message}") as caught:
        WebShop(data)
    assert "\n" not in str(caught.value)


def test_a_product_file_that_is_too_large_to_read_whole_must_be_utf_8(data, monkeypatch):
    monkeypatch.setattr(files, "MAX_BYTES", 100)
    (data / ITEMS).write_bytes((data / ITEMS).read_bytes().replace(b"Desk", b"D\xe9sk"))
    with pytest.raises(UserError, match=f"{ITEMS} is not UTF-8 text"):
        WebShop(data)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "product 1: parse error"),
        (" [ ] ", "product 1: the list is empty"),
        ('{"item": {}}', "product 1: it does not start with '['"),
        ('[{}, {"price": NaN}]', "product 2: lexical error"),
        (r'[{}, "\ude00"]', "product 2: 'utf-8' codec"),
        ("[{}, " + "9" * 5000 + "]", "product 2: parse error: integer overflow"),
        ("[{}, " + "[" * 10**6, "product 2: it is nested too deeply"),
        ('[{}, "' + "a" * 2**23 + '"]', "product 2: it is over the limit of 4,194,304 characters"),
    ],
    ids=lambda text: text[:20],
)
def test_what_is_no_list_of_products_gets_one_line(tmp_path, text, message):
    path = tmp_path / ITEMS
    path.write_text(text)
    with pytest.raises(UserError, match=f"^{re.escape(str(path))}: .*{re.escape(message)}") as caught:
        list(read_list(path))
    assert "\n" not in str(caught.value)


def test_a_list_is_read_as_json_reads_it_and_may_be_longer_than_an_entrys_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(products, "MAX_PRODUCT_CHARACTERS", 80)
    monkeypatch.setattr(products, "_PIECE_CHARACTERS", 7)
    entries = [{"price": 0.1, "count": 3, "weight": 2.0, "tags": [[], {"\U0001f600": None}]}, [], "text", 1e30] * 20
    path = tmp_path / ITEMS
    path.write_text(json.dumps(entries))
    assert repr(list(read_list(path))) == repr(list(enumerate(entries, 1)))


@pytest.mark.parametrize("name, gigabytes", [(ITEMS, 20), (ATTRIBUTES, 2)])
def test_a_file_over_the_limit_is_refused(data, name, gigabytes):
    os.truncate(data / name, gigabytes * 10**9 + 1)
    with pytest.raises(UserError, match=f"{name} is over the limit of {gigabytes} GB"):
        WebShop(data)
    (data / name).unlink()


@pytest.fixture
def builds(monkeypatch):
    made = []
    build = webshop_catalogue.build
    monkeypatch.setattr(webshop_catalogue, "build", lambda *arguments: (made.append(1), build(*arguments)))
    return made


def test_eight_that_start_together_build_once_and_leave_the_data_alone(data, builds):
    before = sorted(data.iterdir())
    with ThreadPoolExecutor(8) as pool:
        shops = list(pool.map(WebShop, [data] * 8))
    assert [shop.catalogue.search("lamp") for shop in shops] == [[2]] * 8
    assert len(builds) == 1 and sorted(data.iterdir()) == before


@pytest.mark.parametrize("name", [ITEMS, ATTRIBUTES, HUMAN, NOUNS])
def test_a_changed_file_replaces_the_cache(data, cache, builds, name):
    running = WebShop(data)
    (data / name).write_text((data / name).read_text().replace("Desk", "Table") + "\n")
    assert WebShop(data).catalogue.search("table") == ([2] if name == ITEMS else [])
    assert len(builds) == 2 and len(list(cache.rglob("products.sqlite"))) == 1
    assert running.catalogue.product(2).title == "Desk Lamp"


def test_an_interrupted_build_is_never_used(data, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(webshop_catalogue.bm25s.BM25, "save", interrupt)
        WebShop(data)
    assert WebShop(data).catalogue.search("lamp") == [2]


def test_a_damaged_cache_is_named(data, cache):
    WebShop(data)
    next(cache.rglob("products.sqlite")).write_text("damaged")
    with pytest.raises(UserError, match=r"cannot use the cache .*: delete it"):
        WebShop(data)


@pytest.mark.parametrize("writable", [True, False])
def test_spacy_is_needed_once_and_only_for_titles_without_nouns(data, monkeypatch, writable):
    tagged = []

    def pipe(titles):
        for title in titles:
            tagged.append(title)
            yield [SimpleNamespace(text=word, pos_="NOUN" if word == "Lamp" else "ADJ") for word in title.split()]

    def refuse(*_):
        raise UserError("read-only")

    nouns = files.read_json(data / NOUNS)
    del nouns["LAMP"]
    files.write_json(data / NOUNS, nouns)
    monkeypatch.setitem(sys.modules, "spacy", None)
    with pytest.raises(UserError, match=r"^scoring .* lacks LAMP: run `pip install spacy"):
        WebShop(data)
    if not writable:
        monkeypatch.setattr(files, "write_text", refuse)
    monkeypatch.setitem(sys.modules, "spacy", SimpleNamespace(load=lambda *_, **__: SimpleNamespace(pipe=pipe)))
    WebShop(data)
    monkeypatch.setitem(sys.modules, "spacy", None)
    assert WebShop(data).catalogue.product(2).nouns == ["lamp"] and tagged == ["Desk Lamp"]
    assert files.read_json(data / NOUNS) == (nouns | {"LAMP": ["lamp"]} if writable else nouns)


# Recordings of the original shop


@pytest.fixture(scope="module")
def samples():
    if not os.environ.get("SKILLFORGE_TEST_DATA"):
        pytest.skip("needs WebShop's 1,000 products and recordings of the original: set SKILLFORGE_TEST_DATA")
    return Path(os.environ["SKILLFORGE_TEST_DATA"]) / "webshop"


@pytest.fixture(scope="module")
def real(samples, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        return WebShop(samples)


def score_of(shop, place, asin, options):
    goal = shop.goals[place]
    number = shop.catalogue.asins.index(asin)
    product = shop.catalogue.product
    wanted = product(goal.instruction.product)
    return purchase_score(goal, wanted, product(number), list(options.values()), shop.prices[number])


def test_recorded_goals_and_prices(real, samples):
    recorded = files.read_json(samples / "oracle_goals_seed0.json")
    goals = recorded["goals_0_499"]
    assert len(real.goals) == recorded["n_goals"]
    assert dict(zip(real.catalogue.asins, real.prices, strict=True)) == recorded["prices"]
    assert [(x.goal, x.type) for x in real.tasks("test")] == [(x["instruction_text"], x["category"]) for x in goals]
    scores = [score_of(real, place, goal["asin"], goal["goal_options"]) for place, goal in enumerate(goals)]
    assert scores == recorded["gold_purchase_reward_0_499"]
    assert {task.type for task in real.tasks("train")} == TYPES


def test_recorded_purchases(real, samples):
    rows = list(files.read_jsonl(samples / "oracle_rewards.jsonl"))
    assert [score_of(real, x["goal_index"], x["asin"], x["options"]) for x in rows] == [x["reward"] for x in rows]


def test_recorded_top_hits(real, samples):
    rows = list(files.read_jsonl(samples / "oracle_search.jsonl"))
    catalogue = real.catalogue
    same = sum(catalogue.asins[catalogue.search(row["query"])[0]] == row["hits"][0][0] for row in rows)
    assert same >= 0.95 * len(rows)


def recorded_ranking(catalogue, steps):
    """Our ranking for the first step's search, with the products that the recording shows put in their places."""
    hits = type(catalogue).search(catalogue, steps[0]["action"][len("search[") : -1])
    for number, step in enumerate(steps):
        if number and step["action"].startswith("search["):
            break
        if page := re.search(r"Page (\d+) \(Total", step["obs"]):
            shown = [catalogue.asins.index(text.upper()) for text in step["clickables"] if text.isalnum()]
            start = 10 * (int(page[1]) - 1)
            hits[start : start + 10] = shown
    return hits


def test_recorded_pages_given_the_recorded_ranking(real, samples, monkeypatch):
    tasks = real.tasks("test")
    for episode in files.read_jsonl(samples / "oracle_episodes_seed0.jsonl"):
        env = real.start(tasks[episode["goal_index"]])
        assert env.reset().observation == episode["reset"]["obs"]
        for number, recorded in enumerate(episode["steps"]):
            rest = episode["steps"][number:]
            monkeypatch.setattr(real.catalogue, "search", lambda _, rest=rest: recorded_ranking(real.catalogue, rest))
            step = env.step(recorded["action"])
            assert (step.observation, step.score, step.done) == (recorded["obs"], recorded["reward"], recorded["done"])
            if not step.done and not recorded["has_search_bar"]:
                assert step.actions == [f"click[{text}]" for text in recorded["clickables"]]


def test_expert_wins_most_real_training_tasks(real):
    tasks = real.tasks("train")[:200]
    plays = [expert_play(real, task, real.expert(task, [], random.Random(0))) for task in tasks]
    assert all(step.done for step, _ in plays)
    assert sum(step.success for step, _ in plays) > 120
