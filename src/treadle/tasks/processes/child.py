"""Both ends of the pipe between the trainer and one child process."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path

from treadle.tasks.pinning import pin, pinned_sources
from treadle.tasks.scratch import REMOVE_SCRATCH_SCRIPT, SCRATCH_VARIABLE, remove_folder
from treadle.tasks.source_code import USER_PYTHONPATH

# The environment variable that marks a process as a child.
CHILD_MARKER = "TREADLE_CHILD"

STDERR_DESCRIPTOR = 2


class Child:
    """The trainer's handle on a child process.

    It reads and writes on separate threads, so that a stuck process blocks nobody.
    """

    def __init__(
        self, program: bytes, on_message: Callable[["Child", object], None], module: str
    ) -> None:
        """Start `python -m module`, and send it the pickled `program`.

        `on_message` is called with each message of the child, and with None once it has gone.
        """
        # The child makes this folder when it first needs it.
        self._scratch = Path(tempfile.gettempdir(), f"treadle-{uuid.uuid4().hex}")
        self._connection, child_end = Pipe()
        with child_end:
            self._process = _start_process(module, child_end.fileno(), self._scratch)
        self._writer = ThreadPoolExecutor(1)
        threading.Thread(target=self._read, args=(on_message,), daemon=True).start()
        self.send(pickle.dumps(pinned_sources()))
        self.send(program)

    def send(self, pickled: bytes) -> None:
        """Queue a message. If it cannot be written, the reader reports that the child has gone."""
        self._writer.submit(self._connection.send_bytes, pickled)

    def kill(self) -> str:
        """End the process and all that it started, and say how it ended."""
        # macOS raises PermissionError if only zombies are left in the group.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        remove_folder(self._scratch)
        self._writer.shutdown(wait=False, cancel_futures=True)

        status = self._process.returncode
        if status < 0:
            return f"was ended by a signal: {signal.strsignal(-status)}"
        return f"exited with status {status}"

    def _read(self, on_message: Callable[["Child", object], None]) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                on_message(self, self._connection.recv())
        on_message(self, None)


def _start_process(module: str, descriptor: int, scratch: Path) -> subprocess.Popen[bytes]:
    variables = {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        USER_PYTHONPATH: os.getenv("PYTHONPATH", ""),
        CHILD_MARKER: "1",
        SCRATCH_VARIABLE: str(scratch),
    }
    return subprocess.Popen(
        [sys.executable, "-uPm", module, str(descriptor)],
        pass_fds=[descriptor],
        env=os.environ | variables,
        # Nothing is written to it. The child only watches for its closing.
        stdin=subprocess.PIPE,
        # The trainer's standard output is for results.
        stdout=STDERR_DESCRIPTOR,
        # Ctrl-C then reaches only the trainer, and one kill ends the child's children too.
        start_new_session=True,
    )


def connect_to_parent() -> Connection:
    """Return the child's end of the pipe, and arrange for the child to die with the trainer."""
    # Standard input closes when the trainer dies. A shell then ends this process and all that it
    # started, which a thread could not do while native code holds the interpreter.
    subprocess.Popen(["/bin/sh", "-c", f"read _; {REMOVE_SCRATCH_SCRIPT}; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    connection = Connection(int(sys.argv[1]))
    # A grandchild that held the pipe open would hide this process's death.
    os.set_inheritable(connection.fileno(), False)
    # The sources must be pinned before any of the user's code is imported.
    pin(connection.recv())
    return connection
