"""The events of an agent that runs its own tools, and hooks on its calls, with the real SDKs."""

import json
import sys
from contextlib import ExitStack, contextmanager
from functools import partial

import clients
import openai
import pytest
from scripted import answer_at_once, as_sampled, call, is_one_row, play, sampler, trained

import treadle
from treadle.gateway.episodes import listen
from treadle.lm.engine.requests import Sampling
from treadle.lm.rollout.recorder import Recorder
from treadle.tasks.state import EpisodeState

BLOCKED = "<tool_result>Error: the call was blocked: not 13</tool_result>"
TWO = "<tool_result>two</tool_result>"
ADD = {"model": "any", "tools": [{"type": "function", "function": {"name": "add"}}]}


def no_13(call):
    if call.arguments["a"] == 13:
        raise treadle.ToolError("not 13")
    return {"a": min(call.arguments["a"], 2)}


@contextmanager
def hooked(model):
    """Gives an episode with that hook, and the list of its calls. No process is started."""
    recorder = Recorder(Sampling(), "seed", max_calls=20)
    ask = partial(answer_at_once, model, recorder)
    with ExitStack() as stack:
        state = EpisodeState(ask=ask, listen=listen, wait=None, resources=stack, turn_limit=None)
        episode = treadle.Episode(state, training=True)
        episode.before_tool(no_13)
        yield episode, recorder.trajectory.calls


def client_of(episode):
    return openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)


@pytest.mark.parametrize("agent", [clients.chat_completions, clients.responses, clients.messages])
def test_a_hook_covers_each_apis_agent_and_its_turns_still_continue_the_sampled_tokens(agent):
    mixed = call("add", a=7) + call("add", a=13) + call("add", a=1)
    model = sampler([call("add", a=13), mixed, call("add", a=9), call("add", a=13), "done"])
    with hooked(model) as (episode, calls):
        role = episode.role("agent")
        seen = agent(role.base_url, role.api_key, stream=agent is not clients.responses)
    assert seen == ([{"a": 2}, {"a": 1}, {"a": 2}], "done")
    assert trained(calls) == as_sampled(calls)
    assert is_one_row(calls)
    results = model.engine.contexts[4].replace(BLOCKED, "✗").replace(TWO, "✓")
    assert [mark for mark in results if mark in "✗✓"] == list("✗✓✗✓✓✗")

    blocked = (13, "blocked", None, None)
    expected = [blocked, (7, "rewritten", {"a": 2}, "two"), blocked, (1, "allowed", None, "two")]
    expected += [(9, "rewritten", {"a": 2}, "two"), blocked]
    assert [
        (event.arguments["a"], event.verdict, event.rewritten, event.result)
        for event in episode.events
        if event.kind == "tool_call"
    ] == expected


def test_a_reply_without_calls_still_leads_back_to_the_blocked_turn_before_it():
    with hooked(sampler([call("add", a=13), "I may not.", "It is 13."])) as (episode, calls):
        history = []
        for text in ("Add.", "Why?"):
            history.append({"role": "user", "content": text})
            response = client_of(episode).chat.completions.create(messages=history, **ADD)
            history.append(response.choices[0].message)
    assert len(calls) == 3
    assert is_one_row(calls)


def test_a_hook_covers_each_choice_and_either_can_be_continued():
    script = [call("add", a=13), call("add", a=9), call("add", a=1), "done", "done"]
    with hooked(sampler(script)) as (episode, calls):
        create = partial(client_of(episode).chat.completions.create, **ADD)
        shown = {}
        for choice in create(messages=[clients.ASKING], n=2).choices:
            (made,) = choice.message.tool_calls
            shown[json.loads(made.function.arguments)["a"]] = choice.message
        for message in (shown[1], shown[2]):
            result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "two"}
            create(messages=[clients.ASKING, message, result])
    blocked, rewritten, after_blocked, first_end, second_end = calls
    assert is_one_row([blocked, after_blocked, first_end])
    assert is_one_row([rewritten, second_end])


def test_a_previous_response_stands_for_what_the_model_saw_before_a_hook():
    script = [call("add", a=13), call("add", a=9), call("add", a=13), "I may not.", "It is 13."]
    with hooked(sampler(script)) as (episode, calls):
        tools = [{"type": "function", "name": "add"}]
        create = partial(client_of(episode).responses.create, model="any", tools=tools)
        first = create(input="Add.")
        (made,) = first.output
        result = {"type": "function_call_output", "call_id": made.call_id, "output": "two"}
        second = create(input=[result], previous_response_id=first.id)
        third = create(input="Why?", previous_response_id=second.id)
    assert (json.loads(made.arguments), third.output_text) == ({"a": 2}, "It is 13.")
    assert is_one_row(calls)
    assert [reply.id for reply in episode.replies] == ["", first.id, "", second.id, third.id]


@pytest.mark.slow
def test_an_agent_gets_no_call_on_which_the_hook_failed():
    def task(episode, row):
        import httpx

        episode.before_tool(lambda call: 1 / 0)
        body = ADD | {"messages": [clients.ASKING]}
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


@pytest.mark.slow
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
