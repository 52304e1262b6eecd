import asyncio
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from treadle import UserError
from treadle.tasks.chat import Reply
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import Row
from treadle.tasks.processes.host import JobHost
from treadle.tasks.processes.protocol import (
    Answer,
    Cancel,
    Chat,
    Done,
    Free,
    FunctionSpec,
    Program,
    Start,
    TaskRequest,
)
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure
from treadle.tasks.scoring import UserCode
from treadle.tasks.settings import RewardSettings


def outcomes(texts, model_seconds=0, **settings):
    """Each text's reward or reason for failing. A task gets the text as `row["text"]`, and a model that echoes."""
    with closing(UserCode(RewardSettings(**settings))) as code:
        for job, text in enumerate(texts):
            reward = RewardRequest(
                Example("here", Row()), [Completion(Reply(text, [], "finished"), [])], 1, 1
            )
            code.pool.send(
                Start(job, 0, TaskRequest(Row(text=text), True) if code.is_task else reward)
            )
        results, deadline = {}, time.monotonic() + 90
        while len(results) < len(texts):
            assert time.monotonic() < deadline
            for event in code.pool.poll(0.1):
                if isinstance(event, Chat):
                    time.sleep(model_seconds)
                    code.pool.send(
                        Answer(event.job, event.call, Reply(event.request.prompt, [], "finished"))
                    )
                elif isinstance(event, Done):
                    assert event.job not in results
                    result = (
                        event.results if isinstance(event.results, Failure) else event.results[0]
                    )
                    results[event.job] = (
                        result.reason if isinstance(result, Failure) else result.value
                    )
    return [results[job] for job in range(len(texts))]


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


ENDLESS = "sum(range(10**15))"  # native code that never lets go of the interpreter
FAULTS = {
    "1 / 0": "error",
    "sys.exit(0)": "error",
    "os._exit(0)": "crash",
    "os.kill(os.getpid(), 9)": "crash",
    ENDLESS: "timeout",
    "float('nan')": "not_finite",
}


@pytest.mark.parametrize("style", ["reward", "async reward", "task", "async task"])
@pytest.mark.slow
def test_each_fault_fails_its_own_episode_and_no_other(style):
    def run(text):
        return eval(text, {"os": os, "sys": sys})

    async def async_reward(completion):
        await asyncio.sleep(0.2)  # so that many share a process when one of them goes wrong
        return run(completion)

    async def async_task(episode, row):
        return run((await episode.chat(row["text"])).text)

    settings = {
        "reward": {"reward": lambda completion: run(completion)},
        "async reward": {"reward": async_reward},
        "task": {"task": lambda episode, row: run(episode.chat(row["text"]).text)},
        "async task": {"task": async_task},
    }[style]
    texts = [text for fault in FAULTS for text in (fault, "0.5")]
    expected = [outcome for reason in FAULTS.values() for outcome in (reason, 0.5)]
    assert outcomes(texts, timeout=2, processes=2, **settings) == expected


@pytest.mark.slow
def test_more_endless_calls_than_processes_are_all_killed():
    def reward(completion):
        Path(f"{os.getpid()}.pid").touch()
        return eval(completion)

    assert outcomes([ENDLESS] * 3 + ["1"], reward=reward, timeout=1, processes=2) == [
        "timeout"
    ] * 3 + [1]
    assert all(is_gone(int(path.stem)) for path in Path().glob("*.pid"))


@pytest.mark.slow
def test_a_coroutine_that_waits_for_ever_is_cancelled_without_disturbing_its_neighbours():
    async def reward(completion):
        with Path("starts").open("a") as file:
            file.write("x")
        await asyncio.sleep(float(completion))
        return 1

    assert outcomes(["999", "0.1", "0.1"], reward=reward, timeout=2, processes=1) == [
        "timeout",
        1,
        1,
    ]
    assert Path("starts").read_text() == "xxx"


def test_a_job_that_is_cancelled_before_it_begins_ends_and_frees_its_host():
    """Or the supervisor would take the process for stuck, and kill the job's neighbours with it."""
    news = []
    with closing(
        JobHost(Program([FunctionSpec("task", lambda episode, row: 1, {})]), news.append)
    ) as host:
        host.submit(Start(0, 0, TaskRequest(Row(), True)))
        host.submit(Cancel(0))
        for _ in range(10):
            host.turn(0)
    assert {type(own) for own in news} == {Done, Free}


@pytest.mark.slow
def test_waiting_for_the_model_does_not_count_towards_the_timeout():
    assert outcomes(
        ["a"], model_seconds=2, task=lambda episode, row: len(episode.chat("abc").text), timeout=1
    ) == [3]


@pytest.mark.slow
def test_blocking_rewards_get_processes_of_their_own():
    def reward(completion):
        Path(f"{completion}.here").touch()
        while len(list(Path().glob("*.here"))) < 3:  # ends only if all three run at once
            time.sleep(0.01)
        return 1

    assert outcomes(["a", "b", "c"], reward=reward, timeout=30) == [1, 1, 1]


@pytest.mark.parametrize("kind", ["reward", "task"])
@pytest.mark.slow
def test_user_code_may_use_signals_and_finds_no_torch(kind):
    def reward(completion):
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        return "torch" not in sys.modules

    function = reward if kind == "reward" else lambda episode, row: reward(episode.chat("x").text)
    assert outcomes(["x"], **{kind: function}) == [1]


def test_a_function_that_cannot_be_pickled_runs_inline_also_under_a_running_loop():
    lock = threading.Lock()

    def task(episode, row):
        text = episode.chat(row["text"]).text
        with lock:
            return len(text)

    async def notebook():
        return outcomes(["a", "bb"], task=task, inline=True)

    with pytest.raises(UserError, match="inline=True"):
        outcomes(["a"], task=task)
    assert outcomes(["a", "bb"], task=task, inline=True) == asyncio.run(notebook()) == [1, 2]


def test_a_reward_file_can_import_its_neighbours():
    Path("code").mkdir()
    Path("code/helper.py").write_text("VALUE = 3")
    Path("code/reward.py").write_text(
        "from helper import VALUE\ndef reward(completion): return VALUE"
    )
    assert outcomes(["x"], reward="code/reward.py:reward") == [3]


@pytest.mark.slow
def test_a_killed_trainer_leaves_no_child_and_no_grandchild():
    Path("reward.py").write_text(
        "import os, pathlib, subprocess, time\n"
        "sleeper = subprocess.Popen(['sleep', '100'])\n"
        "pathlib.Path('pids').write_text(f'{os.getpid()} {sleeper.pid}')\n"
        "def reward(completion): return 1\n"
    )
    script = (
        "import os; from treadle.tasks.scoring import *\n"
        "UserCode(RewardSettings(reward='reward.py:reward')); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script], timeout=60)
    wait_until(lambda: all(is_gone(int(pid)) for pid in Path("pids").read_text().split()))


@pytest.mark.parametrize("inline", [False, True])
@pytest.mark.slow
def test_plain_code_may_run_an_event_loop_of_its_own(inline):
    def reward(completion):
        return asyncio.run(asyncio.sleep(0, result=2))

    assert outcomes(["a"], reward=reward, inline=inline) == [2]
    assert outcomes(
        ["a"], task=lambda episode, row: reward(episode.chat("x").text), inline=inline
    ) == [2]


@pytest.mark.slow
def test_time_that_neighbours_block_is_not_a_tasks_fault():
    def task(episode, row):
        episode.chat("x")
        time.sleep(0.4)
        return os.getpid()

    processes = outcomes(["a"] * 16, task=task, timeout=2, processes=2)
    assert "timeout" not in processes
    assert len(set(processes)) == 2
