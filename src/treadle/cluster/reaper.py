"""Ends every process that a private Ray cluster has started, however its driver ends.

Left alone, Ray's agents and its half-started workers would spend minutes trying to reach the dead
cluster. A driver that is killed cannot clean up, so this file also runs as a script, in a process
of its own. That process reads process ids from the driver, and acts when the pipe closes.

Ray's workers have process groups of their own, so they are found by their Unix session.
"""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil


@contextmanager
def reaped_popen() -> Iterator[Callable[..., Any]]:
    """Yield a `Popen` whose processes end with this block or this process, and so do theirs."""
    command = [sys.executable, "-P", __file__]
    reaper = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)

    def popen(*arguments: Any, **options: Any) -> Any:
        process = subprocess.Popen(*arguments, **options, start_new_session=True)
        assert reaper.stdin
        reaper.stdin.write(b"%d\n" % process.pid)
        return process

    try:
        yield popen
    finally:
        # An empty line ends the list. Closing the pipe would not, if a fork of this process has it.
        reaper.communicate(b"\n")


def _reap() -> None:
    """Read the ids of session leaders until the list ends, and then kill their sessions."""
    start_times: dict[int, float | None] = {}
    for line in sys.stdin:
        if not line.strip():
            break
        pid = int(line)
        start_times[pid] = _start_time(pid)

    # A leader may have ended long ago, and an unrelated process may have been given its id.
    sessions = {pid for pid, started in start_times.items() if _start_time(pid) in (started, None)}
    _kill_sessions(sessions)
    # A process may have forked just before it was killed.
    _kill_sessions(sessions)


def _kill_sessions(sessions: set[int]) -> None:
    for pid in psutil.pids():
        with suppress(OSError):
            if os.getsid(pid) in sessions:
                os.kill(pid, signal.SIGKILL)


def _start_time(pid: int) -> float | None:
    """Return when the process with that id was started, or None if there is none."""
    try:
        return psutil.Process(pid).create_time()
    except psutil.Error:
        return None


if __name__ == "__main__":
    _reap()
