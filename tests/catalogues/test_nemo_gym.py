"""`nemo-gym:NAME` with the real package, and `nemo-gym:URL` with one of its servers on a port."""

import os
import socket
import subprocess

import pytest
from catalogues.playing import player
from scripted import call, is_one_row

from treadle.errors import UserError
from treadle.tasks.catalogues import nemo_gym_servers
from treadle.tasks.catalogues.installing import interpreter
from treadle.tasks.catalogues.nemo_gym_formats import prompt_of
from treadle.tasks.catalogues.own_process import SCRIPTS, stop_servers

COUNTER = "example_session_state_mgmt"
SERVE = f"""
import sys, socket, uvicorn, nemo_gym_script
app = nemo_gym_script.load("{COUNTER}", None)._client._transport.app
config = uvicorn.Config(app, log_level="critical")
uvicorn.Server(config).run([socket.socket(fileno=int(sys.argv[1]))])
"""


@pytest.fixture(scope="module")
def play():
    with player() as play:
        yield play
    stop_servers()


def add(*counts):
    return "".join(call("increment_counter", count=count) for count in counts)


@pytest.mark.slow
def test_a_server_keeps_each_episodes_state_whether_it_is_started_here_or_not(play, tmp_path):
    row = play.rows(f"nemo-gym:{COUNTER}")[0]
    assert (row["initial_count"], row["expected_count"]) == (3, 6)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = subprocess.Popen(
            [interpreter(nemo_gym_servers.PACKAGES), "-c", SERVE, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            env={"PATH": os.defpath, "HOME": str(tmp_path), "PYTHONPATH": str(SCRIPTS)},
            cwd=tmp_path,
        )
    try:
        for task in (f"nemo-gym:{COUNTER}", f"nemo-gym:{url}"):
            right = play(task, row, [add(1, 2), call("get_counter_value"), "6"])
            assert (right.failure, right.reward) == (None, 1)
            assert '{"count":6}' in right.contexts[-1]
            assert is_one_row(right.calls)

            # The model cannot reach a route that is not among its tools.
            wrong = play(task, row, [add("many") + call("verify"), "6"])
            assert wrong.reward == 0
            assert "valid integer" in wrong.contexts[-1]
            assert "there is no tool 'verify'" in wrong.contexts[-1]

            broken = play(task, row | {"expected_count": "six"}, ["6"])
            assert (broken.reward, broken.failure.reason) == (None, "server_error")
    finally:
        server.kill()
        server.wait()
    assert play(f"nemo-gym:{url}", row, ["6"]).failure.reason == "unreachable"
    with pytest.raises(UserError, match="no server answers"):
        nemo_gym_servers.check(url, {})


@pytest.mark.slow
def test_a_server_grades_the_answer_without_the_thoughts(play):
    row = {
        "responses_create_params": {"input": "Which is a bird?\nA: cat\nB: owl"},
        "options": [{"A": "cat"}, {"B": "owl"}],
        "expected_answer": "B",
    }
    replies = [r"\boxed{B}", r"\boxed{A}", r"<think>\boxed{B}</think>I cannot say."]
    assert [play("nemo-gym:mcqa", row, [reply]).reward for reply in replies] == [1, 0, 0]


def test_a_server_that_runs_the_models_code_is_refused():
    with pytest.raises(UserError, match="outside any sandbox"):
        nemo_gym_servers.check("math_with_code", {})


def test_an_address_with_a_login_is_refused_since_it_would_be_stored():
    with pytest.raises(UserError, match="no login and no query") as refusal:
        nemo_gym_servers.check("http://ann:sesame@127.0.0.1:0", {})
    assert "sesame" not in str(refusal.value)


def test_a_row_may_begin_with_earlier_tool_calls():
    items = [
        {"role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
        {"type": "function_call", "call_id": "1", "name": "add", "arguments": '{"n": 2}'},
        {"type": "function_call_output", "call_id": "1", "output": "5"},
    ]
    made = {"type": "function", "id": "1", "function": {"name": "add", "arguments": {"n": 2}}}
    assert prompt_of({"input": items}) == [
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": "", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": "1", "content": "5"},
    ]
