"""The trainer's handle on one child process, and the child's on the trainer."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from treadle.tasks.pinning import pin, pinned_sources
from treadle.tasks.scratch import REMOVE, SCRATCH, remove

CHILD_MARKER = "TREADLE_CHILD"
USERS_PATH = "TREADLE_USERS_PYTHONPATH"  # for programs that bring a Python of their own


class Child:
    """Reads and writes on threads of its own, so that a stuck process blocks nobody."""

    def __init__(
        self, program: bytes, on_message: Callable[["Child", object], None], module: str
    ) -> None:
        """The child runs `module`. `on_message` gets None once the process has gone."""
        self._connection, theirs = Pipe()
        self._scratch = Path(
            tempfile.gettempdir(), f"treadle-{uuid.uuid4().hex}"
        )  # made when it is needed
        paths = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            USERS_PATH: os.getenv("PYTHONPATH", ""),
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-uPm", module, str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | paths | {CHILD_MARKER: "1", SCRATCH: str(self._scratch)},
                stdin=subprocess.PIPE,  # never written to: the child watches for its closing
                stdout=2,  # standard output is for results
                start_new_session=True,  # Ctrl-C is the trainer's, and a kill takes the child's own children too
            )
        self.loaded = self.retiring = False
        self.busy_since: float | None = time.monotonic()  # None while it can take a job
        self.progressed_at = 0.0  # when one of its jobs last had news
        self._writer = ThreadPoolExecutor(1)
        self._reader = threading.Thread(target=self._read, args=(on_message,), daemon=True)
        self._reader.start()
        self.send(pickle.dumps(pinned_sources()))
        self.send(program)

    def send(self, pickled: bytes) -> None:
        self._writer.submit(
            self._connection.send_bytes, pickled
        )  # if it fails, the reader reports the death

    def _read(self, on_message: Callable[["Child", object], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                on_message(self, self._connection.recv())
        on_message(self, None)

    def kill(self) -> str:
        """End the process and all that it started, and say how it ended."""
        with contextlib.suppress(
            ProcessLookupError, PermissionError
        ):  # macOS refuses if only zombies are left
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        remove(self._scratch)
        status = self._process.returncode
        self._writer.shutdown(wait=False, cancel_futures=True)
        return (
            f"exited with status {status}"
            if status >= 0
            else f"was ended by a signal: {signal.strsignal(-status)}"
        )


def connect_to_parent() -> Connection:
    # Standard input closes when the trainer dies. A shell then ends this process and all that it started, which
    # a thread could not do while native code holds the interpreter.
    subprocess.Popen(["/bin/sh", "-c", f"read _; {REMOVE}; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(
        connection.fileno(), False
    )  # or a grandchild would hide this process's death
    pin(connection.recv())  # before any of the user's code is imported
    return connection
