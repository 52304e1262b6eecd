"""The server of `own_process.py`: `python serve.py DESCRIPTOR`. It needs only Python itself.

Each message is a line of JSON. The server is sent `{"script", "arguments"}`, and calls the script's
`load`. From then on it is sent pairs of sockets, and forks for each pair. A fork says its process's
id, and then answers each `{"method", "arguments"}` with one of these:

    {"result": ...}    what the method returned
    {"refusal": ...}   the message of a `sys.exit`, which is for the user
    {"error": ...}     a traceback
    {"ended": ...}     how the fork died. The server sends this in its place.
"""

import asyncio
import contextlib
import gc
import inspect
import json
import os
import random
import runpy
import select
import signal
import socket
import subprocess
import sys
import traceback
from pathlib import Path
from typing import Any, NoReturn

# How often the server looks for forks that have ended, in seconds.
REAP_SECONDS = 0.1


def main() -> None:
    """Load the script, and fork for each episode until Treadle has gone."""
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    die_when_closed(lifeline=0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    with control.makefile("rb") as requests:
        request = json.loads(requests.readline())
    # A script may import its neighbours, which hide no installed package.
    sys.path.append(str(Path(request["script"]).parent))
    try:
        script = runpy.run_path(request["script"])
        loaded = script["load"](**request["arguments"])
    except BaseException as error:
        control.sendall(encoded(failure(error)))
        return
    # A collection would write to every object, and so make each fork copy all the memory.
    gc.freeze()
    control.sendall(encoded({"result": None}))
    fork_on_request(control, loaded)


def die_when_closed(lifeline: int) -> None:
    """Have a shell kill this process's group once a descriptor closes, however stuck it is then."""
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"], stdin=lifeline)


def fork_on_request(control: socket.socket, loaded: object) -> None:
    """Start a fork for each pair of sockets that comes, and report those that die."""
    connections: dict[int, socket.socket] = {}  # by process id
    while True:
        readable, _, _ = select.select([control], [], [], REAP_SECONDS if connections else None)
        report_ended(connections)
        if not readable:
            continue
        _, descriptors, _, _ = socket.recv_fds(control, 1, 2)
        if len(descriptors) != 2:
            return
        connection = socket.socket(fileno=descriptors[0])
        lifeline = descriptors[1]
        process_id = os.fork()
        if process_id == 0:
            for inherited in (control, *connections.values()):
                inherited.close()
            run_fork(connection, lifeline, loaded)
        os.close(lifeline)
        connections[process_id] = connection


def report_ended(connections: dict[int, socket.socket]) -> None:
    """Tell the episode of each fork that has ended how it did."""
    for process_id in list(connections):
        ended_id, status = os.waitpid(process_id, os.WNOHANG)
        if not ended_id:
            continue
        code = os.waitstatus_to_exitcode(status)
        how = f"exited with status {code}"
        if code < 0:
            how = f"was ended by a signal: {signal.strsignal(-code)}"
        # Usually the episode is over, and nobody listens.
        with connections.pop(process_id) as connection, contextlib.suppress(OSError):
            connection.send(encoded({"ended": how}), socket.MSG_DONTWAIT)


def run_fork(connection: socket.socket, lifeline: int, loaded: object) -> NoReturn:
    """Answer one episode's calls."""
    try:
        os.setsid()
        connection.set_inheritable(False)
        die_when_closed(lifeline)
        os.close(lifeline)
        # Otherwise all forks would draw the same numbers. Python reseeds its own generator.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(random.getrandbits(32))

        connection.sendall(encoded({"result": os.getpid()}))
        runner = asyncio.Runner()
        for line in connection.makefile("rb"):
            connection.sendall(answer(json.loads(line), loaded, runner))
    finally:
        # The group holds this process, and what it has started.
        os.killpg(os.getpid(), signal.SIGKILL)
        os._exit(1)


def answer(request: dict[str, Any], loaded: object, runner: asyncio.Runner) -> bytes:
    """Call the method that a request names."""
    try:
        result = getattr(loaded, request["method"])(**request["arguments"])
        if inspect.iscoroutine(result):
            result = runner.run(result)
        return encoded({"result": result})
    except BaseException as error:
        return encoded(failure(error))


def failure(error: BaseException) -> dict[str, str]:
    """Return the message for an exception."""
    if isinstance(error, SystemExit) and isinstance(error.code, str):
        return {"refusal": error.code}
    return {"error": "".join(traceback.format_exception(error)).strip()}


def encoded(message: dict[str, Any]) -> bytes:
    """Return a message as a line. NumPy's values become Python's, and other objects text."""

    def as_json(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        return str(value)

    return json.dumps(message, default=as_json).encode() + b"\n"


if __name__ == "__main__":
    main()
