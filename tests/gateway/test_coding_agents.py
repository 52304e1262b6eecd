"""What coding agents send beyond plain functions and one system message."""

import anthropic
import openai
import pytest
import tiny
from scripted import call, is_one_row, one_episode, sampler, serving

from treadle.lm.chat.demonstrations import demonstrate
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row

SPAWN = {"type": "function", "name": "spawn", "parameters": {"type": "object"}}
PATCH_FORMAT = {"type": "grammar", "syntax": "regex", "definition": "PATCH.*"}
TOOLS = [
    {"type": "namespace", "name": "agents", "description": "Manages agents.", "tools": [SPAWN]},
    {"type": "custom", "name": "patch", "description": "Edits.", "format": PATCH_FORMAT},
    {"type": "web_search"},
]
SCRIPTS = {"type": "namespace", "name": "js", "tools": [{"type": "custom", "name": "run"}]}
LATE = {"type": "function", "name": "late", "description": "Was searched for."}


def respond(client, stream, **request):
    if not stream:
        response = client.responses.create(model="any", **request)
        return openai.types.responses.Response.model_validate(response.to_dict())
    with client.responses.stream(model="any", **request) as events:
        return events.get_final_response()


def test_namespaces_and_custom_tools_go_there_and_back_and_turns_share_their_tokens():
    def responses_agent(episode, stream):
        client = openai.OpenAI(base_url=episode.base_url, api_key=episode.api_key)
        history = [
            {"type": "additional_tools", "role": "developer", "tools": [SCRIPTS]},
            {"type": "configuration_update", "reasoning": {"effort": "low"}},
            {"role": "user", "content": "Go."},
        ]
        spawn, patch, run = respond(client, stream, input=history, tools=TOOLS).output
        assert (spawn.type, spawn.namespace, spawn.name) == ("function_call", "agents", "spawn")
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", 'a\n"é"')
        assert (run.type, run.namespace, run.name) == ("custom_tool_call", "js", "run")
        for item in (spawn, patch, run):
            history.append(item)
        for item in (spawn, patch, run):
            history.append({"type": f"{item.type}_output", "call_id": item.call_id, "output": "ok"})
        parts = [
            {"type": "input_text", "text": "Payload: "},
            {"type": "encrypted_content", "encrypted_content": "found it"},
        ]
        history.append({"type": "agent_message", "author": "/root/a", "content": parts})
        assert respond(client, stream, input=history, tools=TOOLS).output_text == "Done."

    def messages_agent(episode):
        address = episode.base_url.removesuffix("/v1")
        client = anthropic.Anthropic(base_url=address, api_key=episode.api_key)
        history = []
        for number in range(2):
            billing = f"x-anthropic-billing-header: cc_version=2.1; cch={number};"
            system = [{"type": "text", "text": text} for text in (billing, "Be brief.")]
            history.append({"role": "user", "content": "Go."})
            reply = client.messages.create(model="x", max_tokens=9, system=system, messages=history)
            history.append({"role": "assistant", "content": reply.content})

    calls = call("agents__spawn", x=1) + call("patch", input='a\n"é"') + call("js__run", input="1")
    model = sampler([calls, "Done."] * 2 + ["One.", "Two."], max_tokens=500)
    with one_episode(model) as (address, episode):
        responses_agent(address, stream=False)
        responses_agent(address, stream=True)
        messages_agent(address)
    assert all(is_one_row(episode.calls[first : first + 2]) for first in (0, 2, 4))

    prompt = model.engine.contexts[1]
    for words in ("Manages agents.", "PATCH.*", "u:Payload: found it"):
        assert words in prompt
    assert "web_search" not in prompt
    assert sum("'web_search'" in notice for notice in episode.notices) == 1
    assert model.engine.contexts[4].startswith("<s>s:Be brief.</s>")


def test_a_clients_tool_search_is_a_function_and_what_it_finds_can_be_called():
    tools = [{"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}]
    history = [{"role": "user", "content": "Go."}]
    model = sampler([call("tool_search", query="late"), call("late")])
    with serving(model) as url:
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="secret")
        (search,) = respond(client, stream=True, input=history, tools=tools).output
        found = {"type": "tool_search_output", "call_id": search.call_id, "tools": [LATE]}
        (late,) = respond(client, stream=False, input=[*history, search, found], tools=tools).output
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "late"})
    assert late.name == "late"
    assert ["Was searched for." in prompt for prompt in model.engine.contexts] == [False, True]


TURN = "<s>{{ m.role[0] }}:{{ m.content }}</s>"
END = "{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
EACH = "{% for m in messages %}"
# As Qwen3.5's template does.
ONE_SYSTEM = "{% if m.role == 'system' and not loop.first %}{{ raise_exception('no') }}{% endif %}"
# With the rule above, this is as Gemma 3's template does.
IN_TURNS = (
    "{% if not loop.first and loop.previtem.role == m.role %}{{ raise_exception('no') }}{% endif %}"
)
NO_SYSTEM = "{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
SYSTEM_ON_TOP = (
    "{% for m in messages if m.role == 'system' %}" + TURN + "{% endfor %}"
    "{% for m in messages if m.role != 'system' %}"
)
FIRST_SYSTEM_ONLY = (
    "{% for m in messages[:1] + messages[1:] | rejectattr('role', 'eq', 'system') | list %}"
)
CALLED = '<s>a:<tool_call>{"name": "f", "arguments": {}}</tool_call></s>'
RESULT = "<tool_result>R"


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (
            EACH,
            f"<s>s:A</s><s>s:B</s><s>u:C</s><s>u:D</s><s>s:E</s>{CALLED}"
            f"<s>u:{RESULT}</tool_result></s><s>s:F</s><s>u:G</s><s>a:ok</s><s>s:H</s>",
        ),
        *[
            (
                loop,
                f"<s>s:A\n\nB</s><s>u:C</s><s>u:D\n\nE</s>{CALLED}"
                f"<s>u:{RESULT}\n\nF</tool_result></s><s>u:G</s><s>a:ok</s><s>u:H</s>",
            )
            for loop in (EACH + ONE_SYSTEM, SYSTEM_ON_TOP)
        ],
        (
            EACH + NO_SYSTEM,
            f"<s>u:A\n\nB</s><s>u:C</s><s>u:D\n\nE</s>{CALLED}"
            f"<s>u:{RESULT}\n\nF</tool_result></s><s>u:G</s><s>a:ok</s><s>u:H</s>",
        ),
        (
            EACH + ONE_SYSTEM + IN_TURNS,
            f"<s>s:A\n\nB</s><s>u:C\n\nD\n\nE</s>{CALLED}"
            f"<s>u:{RESULT}\n\nF</tool_result>\n\nG</s><s>a:ok</s><s>u:H</s>",
        ),
    ],
    ids=["any order", "one system", "system on top", "no system", "in turns"],
)
def test_messages_are_joined_in_place_and_only_where_the_template_needs_that(loop, expected):
    def said(role, text):
        return {"role": role, "content": text}

    first = [said("developer", "B"), said("user", "C"), said("user", "D"), said("system", "E")]
    second = [
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "R"},
        said("developer", "F"),
        said("user", "G"),
    ]
    third = [said("assistant", "ok"), said("system", "H")]
    model = sampler([call("f"), "ok", "end"], tiny.byte_tokenizer(loop + TURN + END))
    with one_episode(model) as (address, episode):
        client = openai.OpenAI(**address._asdict())
        for items in (first, first + second, first + second + third):
            client.responses.create(model="any", instructions="A", input=items)
    assert model.engine.contexts[-1] == expected + "<s>a:"
    assert is_one_row(episode.calls)


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        (EACH + ONE_SYSTEM + IN_TURNS, "<s>s:A\n\nB</s><s>u:C\n\nD</s><s>a:E</s><s>u:F</s>"),
        (FIRST_SYSTEM_ONLY, "<s>s:A\n\nB</s><s>u:C</s><s>u:D</s><s>a:E</s><s>u:F</s>"),
        (SYSTEM_ON_TOP, "<s>s:A</s><s>s:B</s><s>s:F</s><s>u:C</s><s>u:D</s><s>a:E</s>"),
    ],
    ids=["refused", "dropped", "moved"],
)
def test_a_transcript_is_joined_too_if_the_template_would_not_show_a_system_message(loop, expected):
    roles = ["system", "system", "user", "user", "assistant", "system", "assistant"]
    messages = [
        {"role": role, "content": text} for role, text in zip(roles, "ABCDEFG", strict=True)
    ]
    renderer = sampler([], tiny.byte_tokenizer(loop + TURN + END)).renderer
    episode = demonstrate(renderer, Example("here", Row(), messages), version=0)
    assert episode.failure is None
    assert renderer.decode(episode.calls[-1].context) == expected + "<s>a:"
    assert [renderer.decode(own.tokens) for own in episode.calls] == ["E</s>", "G</s>"]


@pytest.mark.parametrize(
    ("returned", "continues"),
    [
        ({"all": False, "path": "a", "text": "x\ny"}, True),
        ({"all": True, "path": "a", "text": "x\ny"}, False),
        ({"path": "a", "text": "[shortened]"}, False),
    ],
)
def test_a_call_that_comes_back_tidied_is_the_models_own_and_a_rewritten_one_is_not(
    returned, continues
):
    schema = {"type": "object", "properties": {"all": {"type": "boolean", "default": False}}}
    request = {
        "model": "any",
        "max_tokens": 200,
        "tools": [{"name": "edit", "input_schema": schema}],
    }
    history = [{"role": "user", "content": "Go."}]
    model = sampler([call("edit", text="x  \ny", path="a"), "Done."])
    with one_episode(model) as ((url, key), episode):
        client = anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=key)
        (made,) = client.messages.create(**request, messages=history).content
        result = {"type": "tool_result", "tool_use_id": made.id, "content": "ok"}
        history.append({"role": "assistant", "content": [made.to_dict() | {"input": returned}]})
        history.append({"role": "user", "content": [result]})
        client.messages.create(**request, messages=history)
    assert is_one_row(episode.calls) == continues
    assert (call("edit", **returned) in model.engine.contexts[-1]) != continues
