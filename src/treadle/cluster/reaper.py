"""Ends all that a private Ray cluster has started, however its driver ends.

Left alone, Ray's agents and its half-started workers would spend minutes trying to reach the dead cluster. Workers have
process groups of their own, so they are found by session.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import Any

import psutil


@contextmanager
def janitor() -> Iterator[Callable[..., Any]]:
    """Gives a Popen whose processes and their offspring end with this block, or with this process."""
    command = [sys.executable, "-P", __file__]
    sweeper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def start(*arguments: Any, **options: Any) -> Any:
        process = subprocess.Popen(*arguments, **options, start_new_session=True)
        assert sweeper.stdin
        sweeper.stdin.write(b"%d\n" % process.pid)
        return process

    try:
        yield start
    finally:
        sweeper.communicate(
            b"\n"
        )  # closing is not enough where a fork of this process holds the pipe


def _sweep(sessions: set[int]) -> None:
    for _ in range(2):  # one may have forked just before it was killed
        for pid in psutil.pids():
            with suppress(OSError):
                if os.getsid(pid) in sessions:
                    os.kill(pid, signal.SIGKILL)


def _born(pid: int) -> float | None:
    with suppress(psutil.Error):
        return psutil.Process(pid).create_time()
    return None


if __name__ == "__main__":
    leaders = {int(line): _born(int(line)) for line in takewhile(str.strip, sys.stdin)}
    _sweep(
        {pid for pid, born in leaders.items() if _born(pid) in (born, None)}
    )  # unless a stranger has its number now
