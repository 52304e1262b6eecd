"""The same conversation, in the layouts that people have, is read as the same example."""

import datetime
import json
import pickle
from pathlib import Path

import numpy
import pandas
import pytest

from treadle import UserError
from treadle.tasks.data.answers import answer_text
from treadle.tasks.data.layouts import ReadOptions, to_demonstrations, to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.settings import DataSettings

PARAMETERS = {"type": "object", "properties": {"town": {"type": "string"}}}
FUNCTION = {"name": "rain", "description": "Rainfall.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
CALL = {"name": "rain", "arguments": {"town": "Oslo"}}
CALL_AS_TEXT = {"name": "rain", "arguments": '{"town": "Oslo"}'}


def say(role, content, **more):
    return {"role": role, "content": content, **more}


def shared(speaker, value, **more):
    return {"from": speaker, "value": value, **more}


def read(make, data, **reading):
    return list(make(load_rows(data, DataSettings()), DataSettings(), ReadOptions(**reading)))


def learned(row, **reading):
    (example,) = read(to_demonstrations, row if isinstance(row, str) else [row], **reading)
    return [example.prompt[place]["content"] for place in example.learned_indices()]


CONVERSATION = [
    say("user", "Wet?"),
    say("assistant", "", tool_calls=[{"type": "function", "function": CALL}]),
    say("tool", '{"mm": 4}'),
    say("assistant", "Yes."),
]
LAYOUTS = {
    "OpenAI": {
        "messages": [
            say("developer", "Be brief."),
            say("user", [{"type": "input_text", "text": "Wet?"}]),
            say("assistant", None, tool_calls=[{"function": CALL_AS_TEXT}]),
            say("tool", {"mm": 4}),
            say("assistant", [{"type": "output_text", "text": "Yes."}], weight=1),
        ],
        "tools": [TOOL],
    },
    "OpenAI's older": {
        "System Prompt": "Be brief.",
        "messages": [
            say("user", "Wet?"),
            {"role": "assistant", "function_call": CALL_AS_TEXT},
            say("function", '{"mm": 4}'),
            say("assistant", "Yes."),
        ],
        "functions": [FUNCTION],
    },
    "ShareGPT": {
        "system": "Be brief.",
        "conversations": [
            shared("human", "Wet?"),
            shared("function_call", json.dumps(CALL)),
            shared("observation", '{"mm": 4}'),
            shared("gpt", "Yes."),
        ],
        "tools": json.dumps([FUNCTION]),
    },
    "Anthropic": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            say("user", "Wet?"),
            say("assistant", [{"type": "tool_use", "name": "rain", "input": {"town": "Oslo"}}]),
            say("user", [{"type": "tool_result", "content": '{"mm": 4}'}]),
            say("assistant", "Yes."),
        ],
        "tools": [{"name": "rain", "description": "Rainfall.", "input_schema": PARAMETERS}],
    },
}


@pytest.mark.parametrize("saved_by_pandas", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_conversation(layout, saved_by_pandas):
    data = [LAYOUTS[layout]]
    if saved_by_pandas:
        pandas.DataFrame(data).to_csv("rows.csv", index=False)
        data = "rows.csv"
    whole = [say("system", "Be brief."), *CONVERSATION]
    (shown,) = read(to_demonstrations, data)
    assert shown.chat().with_system(shown.prompt) == whole
    assert len(shown.learned_indices()) == 2
    (asked,) = read(to_examples, data)
    assert asked.chat().with_system(asked.prompt) == whole[:-1]
    assert asked.answer == "Yes."
    assert shown.tools == asked.tools == (TOOL,)


def test_an_instruction_is_joined_with_its_input_and_history():
    row = {"instruction": "Add.", "input": "1 2", "output": "3", "text": "### Instruction: Add."}
    asked = read(to_examples, [row, row | {"input": ""}])
    assert [(example.prompt, example.answer) for example in asked] == [
        ("Add.\n1 2", "3"),
        ("Add.", "3"),
    ]
    assert learned(row | {"history": [["Hi", "Hello"]]}) == ["Hello", "3"]


def test_a_system_message_in_the_prompt_wins_over_the_column_and_that_is_said():
    prompt = [say("system", "Mine."), say("user", "q")]
    other, same = read(
        to_examples, [{"system": text, "prompt": prompt} for text in ("Other.", "Mine.")]
    )
    assert other.chat().with_system(other.prompt) == prompt
    assert "'system'" in other.remarks[0]
    assert not same.remarks


def test_tools_that_are_no_schemas_or_are_listed_already_are_not_shown():
    listing = f"You have <tools>{json.dumps([TOOL])}</tools>"
    hardware, listed = read(
        to_examples,
        [{"prompt": "q", "tools": ["hammer"]}, {"prompt": "q", "system": listing, "tools": [TOOL]}],
    )
    assert hardware.tools == listed.tools == ()
    assert "'tools'" in hardware.remarks[0]


MARKS = [
    {"weight": 0},
    {"weight": 0.0},
    {"train": False},
    {"loss": "false"},
    {"loss_mask": 0},
    {"masked": True},
]


@pytest.mark.parametrize("mark", MARKS, ids=str)
def test_a_marked_reply_is_context_and_no_reference(mark):
    first = [
        say("user", "a"),
        say("assistant", "bad", **mark),
        say("user", "b"),
        say("assistant", "good"),
    ]
    last = [
        say("user", "a"),
        say("assistant", "good"),
        say("user", "b"),
        say("assistant", "bad", **mark),
    ]
    assert learned({"messages": first}) == learned({"messages": last}) == ["good"]
    asked = read(to_examples, [{"messages": first}, {"messages": last}])
    assert [example.answer for example in asked] == ["good", "good"]
    assert asked[0].prompt[1] == say("assistant", "bad")


def test_a_rows_mask_and_a_completion_say_what_is_learned():
    messages = [say("user", "a"), say("assistant", "x"), say("user", "b"), say("assistant", "y")]
    assert learned({"messages": messages}) == ["x", "y"]
    assert learned({"messages": messages, "loss_mask": [0, 1, 0, 0]}) == ["x"]
    assert learned({"prompt": messages[:3], "completion": messages[3:]}) == ["y"]
    assert learned({"prompt": messages[:3], "answer": "z"}) == ["z"]
    (asked,) = read(to_examples, [{"prompt": messages[:3], "completion": messages[3:]}])
    assert asked.reference == "y"


@pytest.mark.parametrize(
    "reply",
    [
        say("assistant", "4", reasoning="Add."),
        say("assistant", "4", thinking="Add."),
        say("assistant", [{"type": "thinking", "thinking": "Add."}, {"type": "text", "text": "4"}]),
    ],
)
def test_reasoning_has_one_name(reply):
    (shown,) = read(to_demonstrations, [{"messages": [say("user", "2+2"), reply]}])
    assert shown.prompt[1] == say("assistant", "4", reasoning_content="Add.")


@pytest.mark.parametrize(
    ("reply", "columns", "message"),
    [
        ({"weight": 0}, {}, "each is marked"),
        ({"weight": 0.5}, {}, "weight is 0.5"),
        (
            {"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]},
            {},
            "whole or not at all",
        ),
        ({"content": [{"type": "input_audio"}]}, {}, "not text or images"),
        ({"tool_calls": [{"name": "rain", "arguments": "{"}]}, {}, "tool call without"),
        ({}, {"loss_mask": [1]}, "loss_mask"),
        ({}, {"tools": '[{"name": '}, "not a list of JSON schemas"),
        ({}, {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "no variable"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_row(reply, columns, message):
    with pytest.raises(UserError, match=f"row 1.*{message}"):
        learned({"messages": [say("user", "q"), say("assistant", "a") | reply], **columns})


@pytest.mark.parametrize(
    ("answer", "text"),
    [
        ({"ok": True, "who": "Zoë", "left": None}, '{"ok": true, "who": "Zoë", "left": null}'),
        ([{"name": "Ann", "role": "cook"}], '[{"name": "Ann", "role": "cook"}]'),
        ({"day": datetime.date(2020, 1, 2), "n": numpy.int64(3)}, '{"day": "2020-01-02", "n": 3}'),
        (("a", float("nan")), '["a", null]'),
        (["a", "b"], '["a", "b"]'),
        ([], "[]"),
        (False, "false"),
        (0, "0"),
        (50.0, "50"),
        (1e-05, "0.00001"),
        ("5.0", "5.0"),
        ("['a']", "['a']"),
    ],
)
def test_an_answer_is_taught_as_json(answer, text):
    assert answer_text(answer) == text
    assert learned({"prompt": "q", "answer": answer}) == [text]


def test_a_structured_reply_is_not_taken_for_a_messages_parts():
    reply = [{"type": "profile", "name": "Ann"}, {"type": "context", "name": "work"}]
    assert learned({"messages": [say("user", "q"), say("assistant", reply)]}) == [json.dumps(reply)]


def test_pythons_spelling_in_a_table_is_undone_and_a_choice_teaches_its_first_item():
    for answer in ({"ok": True, "left": None}, ["Oslo", "oslo"]):
        pandas.DataFrame({"prompt": ["q"], "answer": [answer]}).to_csv("rows.csv", index=False)
        assert learned("rows.csv") == [json.dumps(answer)]
        (asked,) = read(to_examples, "rows.csv")
        assert asked.reference == answer
        assert asked.answer == repr(answer)
    assert learned("rows.csv", accepts_any_item=True) == ["Oslo"]


@pytest.mark.parametrize(
    "answer",
    [
        CALL,
        json.dumps([CALL]),
        [{"type": "function", "function": CALL_AS_TEXT}],
        f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>",
        [say("assistant", None, tool_calls=[{"function": CALL}])],
    ],
)
def test_a_reference_call_has_one_spelling_and_is_taught_as_a_call(answer):
    rows = [{"prompt": "Wet?", "tools": [TOOL], "answer": answer}]
    assert read(to_examples, rows)[0].reference == json.dumps(CALL)
    assert read(to_demonstrations, rows)[0].prompt == CONVERSATION[:2]


def test_examples_are_built_on_demand_also_after_pickling():
    Path("rows.jsonl").write_text(
        "".join(json.dumps({"prompt": f"q{n}", "answer": n}) + "\n" for n in range(3000))
    )
    rows = load_rows("rows.jsonl", DataSettings())
    examples = to_examples(rows, DataSettings()).without([n % 3 == 0 for n in range(3000)])
    assert sum(1 for _ in examples) == 2000
    assert examples[0] is not examples[0]
    copy = pickle.loads(pickle.dumps(examples.without([n == 1 for n in range(2000)])))
    assert (
        [example.answer for example in copy[:3]]
        == [example.answer for example in copy][:3]
        == [1, 4, 5]
    )
    assert copy[-1].prompt == "q2999"


@pytest.mark.parametrize(
    "reply", [{"text": "hi"}, {"type": "file", "name": "a.txt"}, [], [{"text": "Oslo", "at": 0}]]
)
def test_a_structured_reply_in_a_conversation_is_taught_as_json(reply):
    assert learned({"messages": [say("user", "q"), say("assistant", reply)]}) == [json.dumps(reply)]


def test_messages_without_a_reply_are_themselves_the_answer():
    row = {"prompt": "Invent a question.", "answer": [say("user", "Wet?")]}
    assert learned(row) == [json.dumps(row["answer"])]
    assert read(to_examples, [row])[0].reference == row["answer"]


def test_of_preferences_only_the_good_reply_is_learned():
    chosen = [say("user", "q"), say("assistant", "good")]
    (example,) = read(to_demonstrations, [{"prompt": "q", "chosen": chosen, "rejected": "bad"}])
    assert example.prompt == chosen
    assert learned({"prompt": "q", "completion": "good", "label": True}) == ["good"]
    with pytest.raises(UserError, match="marks a bad completion"):
        learned({"prompt": "q", "completion": "bad", "label": False})


def test_an_answer_column_belongs_to_the_last_question_and_an_output_column_yields_to_the_reply():
    opening = [say("user", "q"), say("assistant", "a"), say("user", "r")]
    (example,) = read(
        to_examples, [{"messages": [*opening, say("assistant", "bad", weight=0)], "answer": "good"}]
    )
    assert (example.prompt, example.answer) == (opening, "good")
    (example,) = read(
        to_examples, [{"messages": [*opening, say("assistant", "good")], "output": "log.txt"}]
    )
    assert (example.prompt, example.answer) == (opening, "good")


@pytest.mark.parametrize(
    "columns",
    [
        {"system_instruction": "Hush."},
        {"system": [say("system", "Hush.")]},
        {"system": json.dumps([{"type": "text", "text": "Hush."}])},
        {"messages": [say("system", "Hush."), say("user", "q"), say("assistant", "a")]},
    ],
)
def test_a_system_message_beside_a_text_prompt_is_found(columns):
    assert read(to_examples, [{"prompt": "q", **columns}])[0].system == "Hush."


@pytest.mark.parametrize(
    "columns",
    [
        {"system": {"os": "Linux"}},
        {"system": 3},
        {"tools": [{"kind": "saw"}]},
        {"functions": [{"name": "main"}]},
    ],
)
def test_a_column_that_plainly_means_something_else_is_left_to_the_rewards(columns):
    (example,) = read(to_examples, [{"prompt": "q", **columns}])
    assert (example.system, example.tools) == ("", ())
    assert "not shown" in example.remarks[0]
