import os
import signal
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import psutil
import pytest
from nodes import eventually

from treadle.errors import Interrupted, RunFailed
from treadle.launch.studies.pools import ProcessPool
from treadle.runtime.system.signals import StopRequest

pytestmark = pytest.mark.slow


def test_jobs_run_side_by_side_and_a_crash_costs_only_its_own():
    def meet(own, other):
        Path(own).touch()
        deadline = time.monotonic() + 120
        while not Path(other).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return Path(other).exists()

    def fail():
        raise RunFailed("The gradient is not finite.")

    jobs = {
        "first": partial(meet, "a", "b"),
        "second": partial(meet, "b", "a"),
        "crash": partial(os._exit, 3),
        "failure": fail,
        "last": os.getpid,
    }
    with closing(ProcessPool(2, None, StopRequest(print))) as pool:
        outcomes = dict(pool.run(jobs.items()))
    assert outcomes["first"].value and outcomes["second"].value
    assert outcomes["crash"].error == "Its process exited with status 3."
    assert outcomes["failure"].error == "The gradient is not finite."
    assert eventually(lambda: not psutil.pid_exists(outcomes["last"].value))


def test_a_signal_to_the_command_lets_its_jobs_save():
    def work(command):
        with StopRequest(lambda: None) as request:
            os.kill(command, signal.SIGTERM)
            try:
                for _ in range(12_000):
                    request.check()
                    time.sleep(0.01)
            except Interrupted:
                Path("saved").touch()
                raise

    with (
        pytest.raises(Interrupted),
        StopRequest(lambda: None) as request,
        closing(ProcessPool(1, None, request)) as pool,
    ):
        list(pool.run([(0, partial(work, os.getpid()))]))
    assert Path("saved").exists()
