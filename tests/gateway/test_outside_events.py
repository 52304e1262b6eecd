"""The events of an agent that runs its own tools, and hooks on its calls, with the real SDKs."""

import sys

import clients
import pytest
from scripted import as_sampled, call, is_one_row, play, sampler, trained

import treadle

pytestmark = pytest.mark.slow

BLOCKED = "<tool_result>Error: the call was blocked: not 13</tool_result>"
TWO = "<tool_result>two</tool_result>"


def test_a_hook_covers_each_apis_agent_and_its_turns_still_continue_the_sampled_tokens():
    def no_13(call):
        if call.arguments["a"] == 13:
            raise treadle.ToolError("not 13")
        return {"a": min(call.arguments["a"], 2)}

    def task(episode, row):
        import openai

        episode.before_tool(no_13)
        seen = []
        for agent in (clients.chat_completions, clients.responses, clients.messages):
            role = episode.role(agent.__name__)
            seen.append(agent(role.base_url, role.api_key, stream=agent is not clients.responses))

        # A reply without calls has no id by which to find the blocked turn before it.
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        tools = [{"type": "function", "function": {"name": "add"}}]
        history = []
        for text in ("Add.", "Why?"):
            history.append({"role": "user", "content": text})
            response = client.chat.completions.create(model="any", messages=history, tools=tools)
            history.append(response.choices[0].message)
        episode.log(seen=seen)
        return 1

    mixed = call("add", a=7) + call("add", a=13) + call("add", a=1)
    script = [call("add", a=13), mixed, call("add", a=9), call("add", a=13), "done"]
    model = sampler([*script * 3, call("add", a=13), "I may not.", "It is 13."], max_calls=20)
    episode = play(model, task=task)
    assert episode.reward == 1, episode.failure
    assert episode.logged["seen"] == str([([{"a": 2}, {"a": 1}, {"a": 2}], "done")] * 3)
    assert trained(episode.calls) == as_sampled(episode.calls)
    for first in (0, 5, 10, 15):
        assert is_one_row(episode.calls[first : first + 5])
    for last in (4, 9, 14):
        results = model.engine.contexts[last].replace(BLOCKED, "✗").replace(TWO, "✓")
        assert [mark for mark in results if mark in "✗✓"] == list("✗✓✗✓✓✗")

    calls = [event for event in episode.events if event["kind"] == "tool_call"]
    blocked = (13, "blocked", None, None)
    expected = [blocked, (7, "rewritten", {"a": 2}, "two"), blocked, (1, "allowed", None, "two")]
    expected += [(9, "rewritten", {"a": 2}, "two"), blocked]
    assert [
        (event["arguments"]["a"], event["verdict"], event["rewritten"], event["result"])
        for event in calls
    ] == [*expected * 3, blocked]


def test_an_agent_gets_no_call_on_which_the_hook_failed():
    def task(episode, row):
        import httpx

        episode.before_tool(lambda call: 1 / 0)
        body = {"model": "any", "messages": [clients.ASKING]}
        body["tools"] = [{"type": "function", "function": {"name": "add"}}]
        url = f"{episode.base_url}/chat/completions"
        response = httpx.post(url, json=body, headers={"x-api-key": episode.api_key})
        episode.log_message("test", f"{response.status_code} {'tool_calls' in response.text}")
        return 1

    episode = play(sampler([call("add", a=1)]), task=task)
    assert (episode.reward, episode.failure.reason) == (None, "hook")
    assert "ZeroDivisionError" in episode.failure.detail
    assert episode.events[-2]["text"] == "400 False"


AGENT = """
import json, os, urllib.request

messages = [{"role": "user", "content": "Add."}]
tools = [{"type": "function", "function": {"name": "add"}}]
headers = {"x-api-key": os.environ["OPENAI_API_KEY"]}
while messages[-1]["role"] != "assistant":
    body = json.dumps({"model": "any", "messages": messages, "tools": tools}).encode()
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    response = json.load(urllib.request.urlopen(urllib.request.Request(url, body, headers)))
    messages.append(response["choices"][0]["message"])
    for call in messages[-1].get("tool_calls") or ():
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": str(len(messages))})
"""


def test_a_commands_reward_reads_the_events_and_checks_contracts(tmp_path):
    def frugal(events):
        broken = events.check(one_add=treadle.events.at_most(1, "add"), turn_reward=-1)
        return {"score": int(broken["one_add"].result), "last": events[-1].reason}

    (tmp_path / "agent.py").write_text(AGENT)
    model = sampler([call("add", a=1), call("add", a=2), "done"])
    command = f"{sys.executable} {tmp_path / 'agent.py'}"
    episode = play(model, command=command, reward=[frugal], row={"prompt": "go"})
    assert episode.reward == 4, episode.failure
    assert (episode.logged["broke/one_add"], episode.logged["last"]) == (1, "finished")
    assert [turn.reward for turn in episode.turns.values()] == [0, -1, 0]
