"""Each parser either reads what it is given or refuses it with its own error.

Remote workers' episodes are tested in `remote/`.
"""

import json
from collections import Counter
from pathlib import Path

import httpx
import numpy as np
import pytest
import tiny
import tomli_w
from fuzzing import damaged_bytes, damaged_json
from scripted import call, sampler, serving

import treadle
from treadle import UserError
from treadle.control.logs.reading import read_log
from treadle.control.settings import LogSettings
from treadle.launch.recipes import load_recipes
from treadle.lm.chat.demonstrations import demonstrate
from treadle.remote import protocol
from treadle.runtime.transfer import deltas
from treadle.tasks.chat import ChatRequest, tool_schema
from treadle.tasks.data.best_episodes import best_episodes
from treadle.tasks.data.layouts import to_examples
from treadle.tasks.data.load import load_rows
from treadle.tasks.settings import DataSettings

SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}


def assert_reads_or_refuses(read, inputs, refusal):
    """Also check that the damage is neither always harmless nor always fatal."""
    outcomes = Counter()
    for given in inputs:
        try:
            read(given)
            outcomes["read"] += 1
        except refusal:
            outcomes["refused"] += 1
        except Exception as error:
            error.add_note(f"The input was {given!r:.1000}")
            raise
    assert len(outcomes) == 2


def test_damaged_tool_calls():
    renderer, tokenizer = sampler([]).renderer, tiny.byte_tokenizer()
    question, tools = {"role": "user", "content": "Add."}, (tool_schema("add", "Adds.", SCHEMA),)

    def read(reply):
        tokens = tokenizer.encode(reply.decode(errors="replace"))
        if (
            parsed := renderer.read_calls(ChatRequest([question], tools=tools), [5], tokens, ())
        ) is None:
            raise UserError
        for name, arguments in parsed.calls:
            assert type(name) is str
            assert type(arguments) is dict
        assert (
            json.loads(json.dumps(parsed.calls, allow_nan=False, ensure_ascii=False).encode())
            is not None
        )

    sound = f"So: {call('add', a=1, b=[2.5, {'c': 'x'}])}\n{call('add')} done".encode()
    assert_reads_or_refuses(read, damaged_bytes(sound, 500), UserError)


@pytest.mark.parametrize("kind", [np.int16, np.int32])
def test_damaged_deltas(kind):
    old = np.arange(3000, dtype=kind)
    sound = deltas.encode(old, old + (old % 37 == 0).astype(kind))
    assert_reads_or_refuses(
        lambda delta: deltas.apply(delta, old.copy()), damaged_bytes(sound, 1500), ValueError
    )


def test_a_delta_cannot_unpack_to_more_than_its_chunk():
    large = np.zeros(10**6, np.int16)
    with pytest.raises(ValueError, match="larger"):
        deltas.apply(
            deltas.encode(large, large + (np.arange(10**6) % 5 == 0).astype(np.int16)), large[:100]
        )


def test_damaged_messages_between_a_run_and_its_workers():
    turn = protocol.Heartbeat(
        session="s", seen_offer=1, attempt_ids=[1, 2], results={1: {"episodes": [[1.5, "text"]]}}
    )
    texts = map(protocol.zstandard.compress, damaged_bytes(turn.model_dump_json().encode(), 500))
    for inputs in (damaged_bytes(protocol.encode(turn), 500), texts):
        assert_reads_or_refuses(
            lambda raw: protocol.decode(protocol.Heartbeat, raw, 10**5), inputs, ValueError
        )


CALL = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
REQUESTS = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Add."}]},
            {"role": "assistant", "content": None, "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "1", "content": "2"},
        ],
        "tools": [
            {
                "type": "function",
                "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA},
            }
        ],
        "tool_choice": "auto",
        "response_format": {"type": "text"},
        "stop": ["x"],
        "n": 2,
    },
    "responses": {
        "instructions": "Be brief.",
        "input": [
            {
                "type": "message",
                "role": "user",
                "content": [{"type": "input_text", "text": "Add."}],
            },
            {"type": "function_call", "call_id": "1", "name": "add", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "2"},
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]},
            {
                "type": "custom_tool_call",
                "call_id": "2",
                "namespace": "n",
                "name": "c",
                "input": "",
            },
            {"type": "tool_search_output", "call_id": "3", "tools": [{"type": "web_search"}]},
            {"type": "additional_tools", "tools": [{"type": "tool_search", "execution": "client"}]},
            {"type": "agent_message", "content": [{"type": "input_text", "text": "Go."}]},
        ],
        "tools": [
            {"type": "function", "name": "add", "parameters": SCHEMA},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "c"}]},
        ],
        "include": ["message.output_text.logprobs"],
        "text": {"format": {"type": "text"}},
    },
    "messages": {
        "system": [{"type": "text", "text": "Be brief."}],
        "messages": [
            {"role": "user", "content": "Add."},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": "s"},
                    {"type": "tool_use", "id": "1", "name": "add", "input": {"a": 1}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "2"}],
            },
        ],
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "tool_choice": {"type": "auto"},
        "max_tokens": 5,
    },
}


@pytest.mark.parametrize("route", REQUESTS)
def test_damaged_requests(route):
    with (
        serving(sampler(lambda _: "ok")) as url,
        httpx.Client(headers={"x-api-key": "secret"}) as client,
    ):

        def read(body):
            response = client.post(f"{url}/v1/{route}", json=body)
            if response.status_code == 400:
                raise UserError(response.json()["error"]["message"])
            assert response.status_code == 200

        assert_reads_or_refuses(read, damaged_json(REQUESTS[route], 200), UserError)


ROWS = [
    {"prompt": [{"role": "user", "content": "Hi"}], "answer": ["a", 1]},
    {"prompt": "Two", "answer": "b"},
]


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("rows.csv", lambda: damaged_bytes(b'prompt,answer\n"a, ""b""",1\n"c\nd",2\ne,3\n', 400)),
        ("rows.tsv", lambda: damaged_bytes(b'prompt\tanswer\nsay "a"\t1\nb\t2\n', 400)),
        ("rows.jsonl", lambda: damaged_bytes("\n".join(map(json.dumps, ROWS)).encode(), 400)),
        (
            "rows.json",
            lambda: (json.dumps(own).encode() for own in damaged_json({"data": ROWS}, 400)),
        ),
    ],
)
@pytest.mark.slow
def test_damaged_data_files(name, inputs):
    def read(data):
        Path(name).write_bytes(data)
        list(to_examples(load_rows(name, DataSettings()), DataSettings()))

    assert_reads_or_refuses(read, inputs(), UserError)


STEP = {"episode": 1, "obs": [0, 1], "action": 0.5, "reward": 1, "done": False, "next_obs": [0, 1]}


@pytest.mark.parametrize("imitates", [False, True])
@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        (
            "log.csv",
            lambda: damaged_bytes(
                b'episode,obs,act,reward,done\n1,"[0, 1]",1,1,0\n1,"[2, 3]",0,0,1\n', 400
            ),
        ),
        (
            "log.json",
            lambda: (
                json.dumps(own).encode()
                for own in damaged_json([STEP, dict(STEP, obs=[0, 1])], 400)
            ),
        ),
    ],
)
@pytest.mark.slow
def test_damaged_logs(name, inputs, imitates):
    def read(data):
        Path(name).write_bytes(data)
        assert np.isfinite(
            read_log(LogSettings(data=name), None, (), imitates=imitates).fragment.actions
        ).all()

    assert_reads_or_refuses(read, inputs(), UserError)


@pytest.mark.parametrize(
    "sound",
    [
        {
            "model": "m",
            "reward": ["f1", "r.py:f"],
            "reward_options": {"f1": {}},
            "lora": {"alpha": 4},
            "max_turns": {"0": 2},
            "tasks": {
                "a": {"data": "a.csv", "command": "run it", "task_options": {"env": "e.py:f"}}
            },
            "method_options": {"replay": {}},
            "stages": [
                {"name": "a", "algorithm": "sft", "data": ["a.csv"]},
                {"policies": {"p": {"lr": 0.1}}},
            ],
        },
        {
            "env": "e.py:f",
            "wrappers": [{"name": "w.py:f"}],
            "control_rate": 5,
            "stages": [
                {"algorithm": "bc", "data": "a.csv", "columns": {"action": ["a"]}},
                {"guide": "g.py:f"},
            ],
        },
    ],
)
@pytest.mark.slow
def test_damaged_recipes(sound):
    def read(data):
        Path("recipe.toml").write_bytes(data)
        load_recipes("recipe.toml", {})

    texts = (
        tomli_w.dumps(own).encode() for own in damaged_json(sound, 400) if "None" not in repr(own)
    )
    for inputs in (texts, damaged_bytes(tomli_w.dumps(sound).encode(), 200)):
        assert_reads_or_refuses(read, inputs, UserError)


def test_damaged_episodes_for_sft(byte_model):
    settings = {"data": [{"prompt": "a", "answer": "b"}], "reward": "exact", "pass_threshold": 0}
    treadle.rollout(byte_model, **settings, samples=1, max_tokens=2, inline=True, out="sound.jsonl")
    renderer = sampler([]).renderer

    def read(episode):
        for example in best_episodes(load_rows([episode], DataSettings()), None).examples:
            for taught in demonstrate(renderer, example, version=0).calls:
                assert max(taught.context + taught.tokens) < 264

    sound = json.loads(Path("sound.jsonl").read_text())
    assert_reads_or_refuses(read, damaged_json(sound, 400), UserError)
