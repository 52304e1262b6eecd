"""A process of `ProcessPool`: `python -m treadle.launch.studies.job_process DESCRIPTOR`."""

import os
import pickle
import signal
import threading
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any

from treadle.launch.studies.pools import STOP, attempt_quietly
from treadle.tasks.processes.child import CHILD_MARKER, connect_to_parent
from treadle.tasks.source_code import USER_PYTHONPATH


def main() -> None:
    """Run jobs on the main thread, where a run can catch signals, until the process is killed."""
    connection = connect_to_parent()
    # Unlike a reward's process, this one is meant to start runs.
    del os.environ[CHILD_MARKER]
    # A run hands this variable on to programs that bring their own Python.
    os.environ["PYTHONPATH"] = os.environ.pop(USER_PYTHONPATH)
    messages: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_receive, args=(connection, messages), daemon=True).start()
    while True:
        pickled_job, threads = messages.get()
        connection.send(attempt_quietly(partial(_load_and_run, pickled_job), threads))


def _load_and_run(pickled_job: bytes) -> Any:
    # Loading imports the user's code, which can fail as a job can.
    job = pickle.loads(pickled_job)
    return job()


def _receive(connection: Connection, messages: SimpleQueue[Any]) -> None:
    with suppress(EOFError, OSError):
        while True:
            message = connection.recv()
            if message == STOP:
                os.kill(os.getpid(), signal.SIGTERM)
            elif message is not None:
                messages.put(message)


if __name__ == "__main__":
    main()
