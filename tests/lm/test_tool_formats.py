"""Each model's own syntax of tool calls. `benchmarks/tool_formats.py` tries the real templates."""

import json

import pytest
import round_trips
import tiny
from round_trips import QUESTION, chat_with, renderer_for, reply_to

from treadle.errors import BadRequest
from treadle.lm.chat.grammars import Grammars
from treadle.lm.templates.call_values import read_literal, value_of
from treadle.tasks.chat import ChatRequest, tool_schema

PAIRS = "{% for k, v in f.arguments.items() %}"
BARE = "{{ v if v is string else v | tojson }}"
COMMA = "{{ ',' if not loop.last }}{% endfor %}"
# For each syntax: one call `f` as a template writes it, and the tags that are single tokens.
CALLS = {
    "xml": (
        "<tool_call>\n<function={{ f.name }}>\n" + PAIRS + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
        ["<tool_call>", "</tool_call>"],
    ),
    "keys": (
        "<tool_call>{{ f.name }}" + PAIRS + "<arg_key>{{ k }}</arg_key><arg_value>" + BARE + "</arg_value>{% endfor %}</tool_call>",
        ["<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
    ),
    "dsml": (
        '<|DSML|tool_calls>\n<|DSML|invoke name="{{ f.name }}">\n' + PAIRS
        + '<|DSML|parameter name="{{ k }}" string="{{ (v is string) | tojson }}">' + BARE
        + "</|DSML|parameter>\n{% endfor %}</|DSML|invoke>\n</|DSML|tool_calls>",
        ["|DSML|"],
    ),
    "braces": (
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + PAIRS + "{{ k }}:"
        + "{% if v is string %}<|\"|>{{ v }}<|\"|>{% else %}{{ v | tojson }}{% endif %}" + COMMA + "}<tool_call|>",
        ["<|tool_call>", "<tool_call|>", '<|"|>'],
    ),
    "python": (
        "<function_calls>{{ f.name }}(" + PAIRS + "{{ k }}={{ v | pprint }}" + COMMA + ")</function_calls>",
        [],
    ),
    "named": ("[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", ["[TOOL_CALLS]", "[ARGS]"]),
}  # fmt: skip
CHANNELS = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% if m.role != 'assistant' %}"
    "<|message|>{{ m.content }}<|end|>{% else %}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ m.content }}</s>{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
CHANNEL_TAGS = ["<|start|>", "<|message|>", "<|end|>", "<|channel|>", "<|call|>"]


def renderer_writing(call, tags=(), asking="<s>a:"):
    template = (
        "{{ tools | tojson }}{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call
        + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}" + asking + "{% endif %}"
    )
    return renderer_for(tiny.byte_tokenizer(template, tags))


def renderer_of(name):
    if name == "channels":
        return renderer_for(tiny.byte_tokenizer(CHANNELS, CHANNEL_TAGS))
    call, tags = CALLS[name]
    bar = "\N{FULLWIDTH VERTICAL LINE}"
    wide_tags = [tag.replace("|DSML|", f"{bar}DSML{bar}") for tag in tags]
    return renderer_writing(call.replace("|DSML|", f"{bar}DSML{bar}"), wide_tags)


def said(renderer, text, end="</s>"):
    reply, _ = reply_to(renderer, chat_with(QUESTION), renderer.tokenizer.encode(text + end))
    return reply


def calls_of(reply):
    return [(call.name, call.arguments) for call in reply.tool_calls]


@pytest.mark.parametrize("name", [*CALLS, "channels"])
def test_calls_make_a_round_trip_and_can_be_enforced(name):
    renderer = renderer_of(name)
    assert renderer.tool_format.syntax
    for check in round_trips.CHECKS:
        check(renderer)


@pytest.mark.parametrize("name", ["xml", "keys", "dsml", "braces", "named", "channels"])
def test_a_model_that_writes_its_call_as_the_template_does_has_no_token_forced(name):
    renderer = renderer_of(name)
    arguments = {"note": "a <b>\n</b>", "code": "", "count": 12, "unit": "kg", "sizes": [1.5]}
    *tokens, _ = round_trips.written_by_the_template(renderer, [("send_parcel", arguments)])
    constraint = Grammars(renderer).constraint(chat_with(QUESTION, must_call=("send_parcel",)))
    assert all(map(constraint.take, tokens))


def test_a_call_is_read_among_text_whatever_its_line_breaks():
    written = "Sure.\n<tool_call><function=send_parcel><parameter=count>7</parameter>\n\n<parameter=note>\n\nhi\n\n</parameter></function></tool_call> Done."
    reply = said(renderer_of("xml"), written)
    assert calls_of(reply) == [("send_parcel", {"count": 7, "note": "\nhi\n"})]
    assert reply.text == "Sure.\nDone."


@pytest.mark.parametrize(
    ("name", "written"),
    [
        ("xml", '<tool_call>{"name": "wait", "arguments": {}}</tool_call>'),
        ("xml", "<tool_call>\n<function=send_parcel>\n<parameter=code>\n12"),
        ("xml", "<tool_call>\n<function=wait>\n</function>"),
        ("keys", "<tool_call>wait<arg_key>a</arg_key></tool_call>"),
        ("python", "<function_calls>wait(a=__import__('os'))</function_calls>"),
        ("python", "<function_calls>wait(a=" + "[" * 5000 + ")</function_calls>"),
        ("python", "<function_calls>wait(a='\\ud800')</function_calls>"),
        ("braces", "<|tool_call>call:wait{a:NaN}<tool_call|>"),
        ("named", "[TOOL_CALLS]wait[ARGS][1]"),
    ],
    ids=lambda value: value[:40],
)
def test_a_broken_call_is_the_policys_mistake(name, written):
    reply = said(renderer_of(name), written)
    assert (reply.end_reason, reply.tool_calls) == ("bad_tool_call", [])


def test_a_tool_that_is_named_after_the_channel_is_called_and_the_thoughts_stand_apart():
    written = (
        "<|channel|>analysis<|message|>No hurry.<|end|><|start|>assistant"
        "<|channel|>commentary to=functions.wait <|constrain|>json<|message|>{}"
    )
    reply = said(renderer_of("channels"), written, end="<|call|>")
    assert calls_of(reply) == [("wait", {})]
    assert (reply.text, reply.messages[-1]["reasoning_content"]) == ("", "No hurry.")


JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'


def test_json_calls_in_one_list_are_all_read():
    renderer = renderer_writing(f"[CALLS][{JSON_CALL}]")
    reply = said(renderer, '[CALLS][{"name": "wait"}, {"name": "wait"}]')
    assert (calls_of(reply), reply.text) == ([("wait", {})] * 2, "")


def test_after_a_prompt_that_opens_thoughts_a_forced_call_closes_them():
    renderer = renderer_writing(f"<tool_call>{JSON_CALL}</tool_call>", asking="<s>a:<think>\n")
    written = '\n</think>\n\n<tool_call>{"name": "wait", "arguments": {}}</tool_call>'
    constraint = Grammars(renderer).constraint(chat_with(QUESTION, must_call=("wait",)))
    assert all(map(constraint.take, renderer.tokenizer.encode(written)))
    reply = said(renderer, written)
    assert (calls_of(reply), reply.text) == ([("wait", {})], "\n</think>")


@pytest.mark.parametrize(
    "properties", [7, {"a": {"type": 7}}, {"a": {"type": "string", "maxLength": "x"}}]
)
def test_parameters_that_are_no_schema_are_refused_when_a_call_is_forced(properties):
    tool = tool_schema("odd", "", {"properties": properties})
    with pytest.raises(BadRequest, match="odd are no JSON schema"):
        Grammars(renderer_of("xml")).constraint(
            ChatRequest(QUESTION, tools=(tool,), must_call=("odd",))
        )


@pytest.mark.parametrize(
    ("text", "schema", "value"),
    [
        ("7", {"type": "string"}, "7"),
        ("7", {}, 7),
        ("7 kg", {"type": "integer"}, "7 kg"),
        ('"quoted"', {"type": "string"}, '"quoted"'),
        ("None", {"anyOf": [{"type": "string"}, {"type": "null"}]}, None),
        ("true", {"type": ["string", "null"]}, "true"),
        ("Infinity", {}, "Infinity"),
    ],
)
def test_the_schema_says_what_a_value_without_quotes_is(text, schema, value):
    assert value_of(text, schema) == value


def test_literals_are_read_as_python_and_json_write_them():
    value = {"a b": [None, True, -1.5e-7, 'it\'s "x"\\\n\x00\U0001f600'], "c": {}}
    for written in (repr(value), ascii(value), json.dumps(value)):
        assert read_literal(written + " rest") == (value, " rest")
