"""A server on the real `openenv`, which runs in an environment of its own."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest
from catalogues.install import OPENENV
from catalogues.playing import brief_run, outcomes, play_rows, shown
from runs import episodes
from scripted import call, is_one_row, sampler

import treadle
from treadle.tasks.catalogues.installing import interpreter

pytestmark = pytest.mark.slow


@pytest.fixture
def url(tmp_path):
    script = Path(__file__).with_name("openenv_server.py")
    variables = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "DO_NOT_TRACK": "1"}
    with socket.create_server(("127.0.0.1", 0)) as listening:
        command = [interpreter(OPENENV), "-P", script, str(listening.fileno())]
        server = subprocess.Popen(command, pass_fds=[listening.fileno()], env=variables)
        address = f"http://127.0.0.1:{listening.getsockname()[1]}"
    yield address
    server.kill()
    server.wait()


def open_the_lock(context):
    code = re.search(r"The code is (\d+)", context)
    if code:
        return call("unlock", code=int(code[1]))
    if "Error" in context:
        return call("hint")
    return call("unlock", code="any")


def count_on(context):
    seed = int(re.search(r"What follows (\d+)", context)[1])
    if "Error" not in context:
        return '{"number": "next"}'
    if seed > 100:
        return f'{{"number": {100 - seed}}}'
    return f'I say {{"number": {seed + 1}}}'


def check_tools_and_lists_of_tasks(task, model):
    scripted = sampler(open_the_lock, max_tokens=200)
    rows = [{"split": "train", "index": index} for index in range(3)]
    played = play_rows(scripted, rows, task=task, inline=True)
    assert outcomes(played) == [0.5] * 3
    assert "Read the note on the lock." in scripted.engine.contexts[0]
    assert "The code is 102." in shown(played[2])[-1]
    assert [turn.reward for turn in played[0].turns.values()] == [-0.25, -0.25, None]
    assert is_one_row(played[0].calls)

    treadle.train(**brief_run(model, task) | {"holdout": 0, "eval_data": "catalogue:all"})
    assert all("of train." in str(episode["messages"]) for episode in episodes("run"))
    assert all("of test." in str(episode["messages"]) for episode in episodes("run", "eval"))
    assert len(episodes("run", "eval")) == 2 * 3


def check_replies_as_actions(address):
    # The server has room for one episode, so the others have to wait.
    rows = [{"seed": seed} for seed in (3, 4, 101, 102, 5)]
    played = play_rows(sampler(count_on), rows, task=f"openenv:{address}", inline=True)
    assert outcomes(played) == [0, 0, "error", "huge_observation", 0]
    assert "The counter broke." in played[2].failure.detail
    assert [turn.reward for turn in played[0].turns.values()] == [-1, None]

    options = {"url": address, "action": "number", "observation": "text"}
    as_released = {"task": "openenv", "task_options": options, "inline": True}
    (episode,) = play_rows(sampler(["8"]), [{"seed": 7}], **as_released)
    assert (episode.reward, shown(episode)) == (1, ["What follows 7?"])

    assert treadle.check(task=f"openenv:{address}", inline=True)["rows"]["train"] == 850
    hung = play_rows(sampler(count_on), [{"seed": 103}], task=f"openenv:{address}", timeout=2)
    assert outcomes(hung) == ["timeout"]


def test_a_server_is_played_through_tools_and_through_replies(url, byte_model):
    check_tools_and_lists_of_tasks(f"openenv:{url}/lock", byte_model)
    check_replies_as_actions(f"{url}/count")
    for name, words in [
        (url, "is no OpenEnv server"),
        (f"{url}/lock?token=abc", "no login and no query"),
        ("lock", "name the server's address"),
    ]:
        with pytest.raises(treadle.UserError, match=words):
            treadle.check(task=f"openenv:{name}")
    with pytest.raises(treadle.UserError, match="Did you mean 'train'"):
        treadle.check(task=f"openenv:{url}/lock", task_options={"split": "trian"})
