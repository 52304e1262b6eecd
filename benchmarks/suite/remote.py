"""Starts a remote worker on this machine, for the arms that learn from one."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from unittest import mock

from treadle.runtime.settings import TOKEN_VARIABLE


def free_address():
    """Return an address on loopback at which nothing listens."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextmanager
def one_remote_worker(task_function):
    """Start a worker, and yield the address at which it waits for a run.

    `task_function` is the run's `task`, or None if it has only rewards.
    """
    address = free_address()
    with (
        mock.patch.dict(os.environ, {TOKEN_VARIABLE: secrets.token_hex(24)}),
        tempfile.TemporaryDirectory() as cache,
    ):
        command = [sys.executable, "-m", "treadle", "worker", "--join", f"http://{address}"]
        command += ["--cache", cache]
        if task_function is not None:
            task_file, _, _ = task_function.rpartition(":")
            command += ["--task", task_file]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as worker:
            try:
                yield address
            finally:
                worker.kill()
