"""The requests of real clients, against a template that knows no tools and one that writes XML."""

import itertools
import json
from functools import partial

import httpx
import pytest
import tiny
from gateway import client_shapes
from scripted import as_sampled, is_one_row, one_episode, sampler, trained

# Like Qwen3.5's, it takes one system message only.
XML_TEMPLATE = (
    "{{ tools | tojson if tools }}{% for m in messages %}"
    "{{ raise_exception('a late system message') if m.role == 'system' and not loop.first }}"
    "<s>{{ m.role[0] }}:{{ m.content }}{% for c in m.tool_calls %}"
    "<tool_call>\n<function={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}"
    "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>a:{% endif %}"
)
ANSWER = "333 kg"


# Both spell a call in another way than the template will.
def json_call(name, key, value):
    return f'<tool_call>{{"arguments":{{"{key}":{json.dumps(value)}}},"name":"{name}"}}</tool_call>'


def xml_call(name, key, value):
    return (
        f"<tool_call><function={name}><parameter={key}>{value}</parameter></function></tool_call>"
    )


def replies_for(client, call):
    weighing = [call("weight", "parcel", 1), "One more. " + call("weight", "parcel", 2)]
    if client == "smolagents":
        return [*weighing, call("final_answer", "answer", ANSWER)]
    if client == "smolagents_code":
        lines = ["weight(1)", "weight(2)", f"final_answer({ANSWER})"]
        return [f"Hm. <code>{line}</code> More." for line in lines]
    if client == "dspy":
        return [f"Hm.<call>{line}</call>" for line in ("weight 1", "weight 2", f"submit {ANSWER}")]
    return [*weighing, ANSWER]


def post(http, route, body):
    response = http.post(route, json=body)
    assert response.is_success, response.text
    if not body.get("stream"):
        return response.json()
    lines = [line for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line.removeprefix("data: ")) for line in lines]


@pytest.mark.parametrize(
    ("template", "call"),
    [(tiny.TEMPLATE, json_call), (XML_TEMPLATE, xml_call)],
    ids=["text", "xml"],
)
@pytest.mark.parametrize(
    ("client", "continues"),
    [
        ("codex", [True, True]),
        ("claude_code", [True, True]),
        ("langgraph", [True, True]),
        ("smolagents_code", [True, True]),
        # These rewrite what the model said, so it must not be shown its own tokens.
        ("crewai", [True, False]),
        ("smolagents", [False, False]),
        ("dspy", [False, False]),
    ],
)
def test_each_turn_continues_the_last_ones_tokens_unless_the_client_rewrote_them(
    client, continues, template, call
):
    model = sampler(replies_for(client, call), tiny.byte_tokenizer(template))
    with one_episode(model) as (address, episode):
        key = {"authorization": f"Bearer {address.api_key}"}
        with httpx.Client(base_url=address.base_url, headers=key) as http:
            assert getattr(client_shapes, client)(partial(post, http)) == ANSWER
    assert [is_one_row(pair) for pair in itertools.pairwise(episode.calls)] == continues
    assert trained(episode.calls) == as_sampled(episode.calls)
    for text in (client_shapes.QUESTION, "111 kg", "222 kg"):
        assert model.engine.contexts[-1].count(text) == 1
