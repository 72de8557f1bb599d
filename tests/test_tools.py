"""A system prompt and native tool calls: behind an API, and through a local model's chat template."""

import itertools
import json

import pytest
from helpers import CHATML, Scripted, environment, evaluated, make_model

import envs
from skillforge import PromptForm, UserError
from skillforge.prompts import Tokens
from skillforge.rollout import Job, play
from skillforge.tools import declarations, read_action

STEP = """
call = json.loads(action)
if call["name"] == "price":
    return Step(f"{call['arguments']['item']} costs 3")
return Step("Paid.", done=True, success=call["arguments"] == {"total": 6})
"""
TOOLS = """
tools = [
    {"name": "price", "description": "Look it up.", "parameters": {"type": "object"}},
    {"type": "function", "function": {"name": "pay", "parameters": {"type": "object"}}},
]
"""
WITH_TOOLS = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + CHATML


def call(call_id, name, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


@pytest.fixture
def system(tmp_path):
    (tmp_path / "system.txt").write_text("You are the {cashier}.\r\n", encoding="utf-8-sig")
    return tmp_path / "system.txt"


def test_an_api_gets_the_tools_and_an_answer_to_each_call(api, tmp_path, system):
    def agent(messages):
        if messages[-1]["role"] == "tool":
            return {"content": None, "tool_calls": [call("c", "pay", total=6)]}
        return {"content": None, "tool_calls": [call("a", "price", item="tea"), call("b", "price", item="ink")]}

    api.answer = agent
    env = environment(tmp_path, STEP, TOOLS, tasks=1)
    results, _ = evaluated(tmp_path / "out", env=env, model=api.url, history="all", system_prompt=system)
    assert (results["success"], results["turns"], results["malformed"]) == (1, 2, 0)
    request = api.requests[-1]
    assert api.requests[0]["tools"] == request["tools"]  # the probe's
    assert [tool["function"]["name"] for tool in request["tools"]] == ["price", "pay"]
    assert request["messages"][0] == {"role": "system", "content": "You are the {cashier}."}
    assert [made["id"] for made in request["messages"][2]["tool_calls"]] == ["a", "b"]
    answers = [(message["tool_call_id"], message["content"]) for message in request["messages"][3:]]
    assert answers == [("a", "tea costs 3"), ("b", "ink costs 3")]


def prompts_of_a_local_agent(tmp_path, template, system):
    tokens = Tokens(make_model(tmp_path / "model", template=template), False)
    benchmark = envs.load(environment(tmp_path, STEP, TOOLS))
    calls = [{"name": "price", "arguments": {"item": "tea"}}, {"name": "pay", "arguments": {"total": 6}}]
    replies = [f"<tool_call>{json.dumps(one)}</tool_call>" for one in calls]
    player = Scripted(lambda live: replies[len(live.episode.turns)], tokens)
    form = PromptForm(history="all", think=False, system_prompt=system)
    (played,) = play(benchmark, [Job(benchmark.tasks("test")[0], [], 0)], player, form)
    assert played.success and len(played.rows) == 1
    return tokens, player


def test_a_local_model_gets_what_its_chat_template_would_write(tmp_path, system):
    tokens, player = prompts_of_a_local_agent(tmp_path, WITH_TOOLS, system)
    tools = declarations(envs.load(tmp_path / "own_environment.py"))
    assert [message["role"] for message in player.prompts[1]] == ["system", "user", "assistant", "tool"]
    for messages, ids in zip(player.prompts, player.ids, strict=True):
        expected = tokens.tokenizer.apply_chat_template(messages, tools, tokenize=False, add_generation_prompt=True)
        assert tokens.tokenizer.decode(ids) == expected


@pytest.mark.parametrize("template", [CHATML, NO_SYSTEM])
def test_what_a_template_has_no_place_for_is_said_in_words(tmp_path, system, template):
    tokens, player = prompts_of_a_local_agent(tmp_path, template, system)
    first = tokens.tokenizer.decode(player.ids[0])
    assert "You are the {cashier}." in first and '"description": "Look it up."' in first and "<tool_call>" in first


def test_calls_are_read_in_any_wrapping_but_never_from_a_broken_one():
    one = '{"name": "pay", "arguments": {"total": 6}}'
    for reply in (one, f"Sure.<tool_call>\n{one}\n</tool_call>", one.replace("arguments", "parameters"), f"[{one}]"):
        assert read_action(reply, finished=True) == one
    assert read_action(f"<tool_call>{one[:-5]}", finished=True) is None
    assert read_action("It is six.", finished=True) == "It is six."


def test_a_tool_without_a_name_or_a_missing_system_prompt_is_refused_before_any_call(api, tmp_path):
    with pytest.raises(UserError, match="without a name"):
        evaluated(tmp_path / "out", env=environment(tmp_path, STEP, "tools = [{'title': 'pay'}]"), model=api.url)
    with pytest.raises(UserError, match=r"absent\.txt"):
        evaluated(tmp_path / "out", model=api.url, system_prompt=tmp_path / "absent.txt")
    assert not api.requests


def test_a_call_in_text_is_read_in_any_order_of_keys():
    one = '{"name": "pay", "arguments": {"total": 6}}'
    for name, arguments in itertools.product(("arguments", "parameters"), ({"total": 6}, '{"total": 6}')):
        for pairs in itertools.permutations({"type": "function", "id": "1", "name": "pay", name: arguments}.items()):
            assert read_action(json.dumps(dict(pairs), indent=1), finished=True) == one
    assert read_action(f'{{"type": "function", "function": {one}}}', finished=True) == one
    assert read_action('{"name": "Ada"}', finished=True) == '{"name": "Ada"}'
    for unreadable in (one[:-3], '<function=pay>{"total": 6}</function>'):
        assert read_action(unreadable, finished=True) is None


def shop(api, tmp_path, first_reply):
    """An agent that begins with this reply, and then pays. Returns the episode."""
    api.answer = lambda messages: {"tool_calls": [call("z", "pay", total=6)]} if messages[1:] else first_reply
    step = 'return Step("Noted.", done="total" in action, success=True)'
    env = environment(tmp_path, step, TOOLS, tasks=1)
    _, (episode,) = evaluated(tmp_path / "out", env=env, model=api.url, history="all")
    assert episode["success"] and len(episode["turns"]) == 2
    return episode


def test_a_message_goes_back_as_it_came(api, tmp_path):
    signed = call("a", "price", item="tea") | {"extra_content": {"google": {"thought_signature": "abc"}}}
    reply = {"role": "assistant", "content": "Let me see.", "reasoning_content": "Hm.", "tool_calls": [signed]}
    shop(api, tmp_path, reply)
    assert api.requests[-1]["messages"][1] == reply


def test_a_server_that_refuses_its_own_reasoning_goes_without(api, tmp_path):
    complaint = (400, {"error": {"message": "property 'reasoning' is unsupported"}})
    api.objection = lambda request: complaint if any("reasoning" in one for one in request["messages"]) else None
    shop(api, tmp_path, {"content": None, "reasoning": "Hm.", "tool_calls": [call("a", "price", item="tea")]})


def test_a_call_that_the_text_repeats_is_carried_out_once(api, tmp_path):
    one = '{"name": "price", "arguments": {"item": "tea"}}'
    reply = {"content": f"<tool_call>{one}</tool_call>", "tool_calls": [call("a", "price", item="tea")]}
    assert shop(api, tmp_path, reply)["turns"][0]["action"] == one


def is_valid(message):
    try:
        arguments = [json.loads(one["function"]["arguments"]) for one in message.get("tool_calls", [])]
    except (ValueError, TypeError):
        return False
    return all(isinstance(one, dict) for one in arguments) and bool(arguments or (message["content"] or "").strip())


@pytest.mark.parametrize(
    "reply",
    [
        *(
            {"content": "", "tool_calls": [{"function": {"name": "price", "arguments": x}}]}
            for x in ('{"it', "", "[1]")
        ),
        *({"content": content, "tool_calls": None} for content in ("", None, "\n")),
        {"content": None, "function_call": {"name": "price", "arguments": "{}"}},
    ],
)
def test_the_agent_recovers_from_a_reply_that_the_server_would_not_take_back(api, tmp_path, reply):
    api.objection = lambda request: None if all(map(is_valid, request["messages"])) else 400
    shop(api, tmp_path, reply)


@pytest.mark.parametrize(
    ("text", "action"),
    [
        ('{"type": "function", "function": {"name": "pay"}}', '{"name": "pay", "arguments": {}}'),
        ('{"type": "function", "name": "pay", "args": {"total": 6}}', '{"name": "pay", "arguments": {"total": 6}}'),
        ('{"type": "tool_use", "name": "pay", "input": {"total": 6}}', '{"name": "pay", "arguments": {"total": 6}}'),
        ('{"type": "function", "name": "pay", "param', None),
        ('{"name": "Ann", "input": 6}', '{"name": "Ann", "input": 6}'),
    ],
)
def test_a_call_that_names_its_type_is_read_whole_or_is_malformed(text, action):
    assert read_action(text, finished=True) == action
