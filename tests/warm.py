"""Starts Python processes that have torch and transformers imported already.

Importing those takes longer than most tests' runs. So one server imports them, and forks a process
for each command. That process imports Treadle itself, and exits as any other does.

The caller's own child is only a proxy. It hands its streams, folder and environment to the server,
passes signals on, and ends as the forked process did. A test of start-up itself, or of a process's
group or children, needs `subprocess` instead.
"""

import functools
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

LIBRARIES = [
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
    "transformers.models.llama.modeling_llama",
]
# The proxy could not pass SIGKILL on, so this signal stands for it.
KILL = signal.SIGUSR1
PASSED_ON = {signal.SIGINT: signal.SIGINT, signal.SIGTERM: signal.SIGTERM, KILL: signal.SIGKILL}
STREAMS = [0, 1, 2]
# Ray names a process by overwriting its command line, which it finds just before the first
# variable. So that one must stay where it is in memory.
FIRST_VARIABLE = "FORKED_BY_WARM"


class Popen(subprocess.Popen):
    """Takes what would follow `python`: a script or `-m MODULE`, and its arguments."""

    def __init__(self, arguments, **options):
        super().__init__([*python(), *arguments], **options)

    def kill(self):
        self.send_signal(KILL)


def run(arguments, **options):
    return subprocess.run([*python(), *arguments], **options)


def python():
    """Return the command that stands for `python`."""
    _, folder = server()
    return [sys.executable, "-I", "-S", __file__, "proxy", f"{folder.name}/socket"]


@functools.cache
def server():
    """Start the server, which ends when this process does. Return it and its folder."""
    # TMPDIR can be too long a path for a socket.
    folder = tempfile.TemporaryDirectory(dir="/tmp")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder.name}/socket")
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-P", __file__, "serve", str(listener.fileno())],
            stdin=subprocess.PIPE,
            pass_fds=[listener.fileno()],
            env={FIRST_VARIABLE: "1", **os.environ, "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"},
        )
    return process, folder


def proxy(address, arguments):
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    request = {"arguments": arguments, "folder": str(Path.cwd()), "environment": dict(os.environ)}
    socket.send_fds(connection, [b"\n"], STREAMS)
    connection.sendall(json.dumps(request).encode() + b"\n")
    for number in PASSED_ON:
        signal.signal(number, lambda own, _: connection.sendall(b"%d\n" % PASSED_ON[own]))

    status = int(connection.makefile().readline())
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status)


def serve(listener):
    """Fork for each connection. This returns only in a forked process, with its connection."""
    for name in LIBRARIES:
        importlib.import_module(name)
    # The collector would write to every object's page, and so copy it.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        readable, _, _ = select.select([listener, sys.stdin], [], [])
        if sys.stdin in readable:
            os._exit(0)
        connection, _ = listener.accept()
        if os.fork() == 0:
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return connection
        connection.close()


def answer(connection):
    """Run the command that a proxy asks for in one more fork, and tell the proxy how it ended."""
    _, streams, _, _ = socket.recv_fds(connection, 1, len(STREAMS))
    lines = connection.makefile()
    request = json.loads(lines.readline())
    pid = os.fork()
    if pid == 0:
        lines.close()
        connection.close()
        become(streams, **request)
        return

    def pass_signals_on():
        with suppress(ProcessLookupError):
            for line in lines:
                os.kill(pid, int(line))
            # The proxy is gone.
            os.kill(pid, signal.SIGKILL)

    threading.Thread(target=pass_signals_on, daemon=True).start()
    _, status = os.waitpid(pid, 0)
    with suppress(BrokenPipeError):
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))
    os._exit(0)


def become(streams, arguments, folder, environment):
    for number, stream in zip(STREAMS, streams, strict=True):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", buffering=1, errors="backslashreplace", closefd=False)
    os.chdir(folder)
    for name in os.environ.keys() - {FIRST_VARIABLE}:
        del os.environ[name]
    environment.pop(FIRST_VARIABLE, None)
    os.environ.update(environment)
    # The server has remembered its own TMPDIR.
    tempfile.tempdir = None
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))

    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        sys.path.insert(0, folder)
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        sys.path.insert(0, str(Path(arguments[0]).resolve().parent))
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    role, where, *command = sys.argv[1:]
    if role == "proxy":
        proxy(where, command)
    else:
        answer(serve(socket.socket(fileno=int(where))))
