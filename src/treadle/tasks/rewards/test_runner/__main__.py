"""Starts the two processes, and prints the verdict. The request comes on standard input."""

import contextlib
import ctypes
import json
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from .protocol import READY, RunRequest
from .solution_process import SolutionProcess
from .tests_process import TestsProcess

PR_SET_DUMPABLE = 4  # from <linux/prctl.h>
RECURSION_LIMIT = 4000  # a call from one process to the other takes several frames
STDIN = 0
STDOUT = 1
STDERR = 2


def main() -> None:
    """Fork into the solution's process and the tests' process."""
    sys.setrecursionlimit(RECURSION_LIMIT)
    # Integers of any size are sent as text.
    sys.set_int_max_str_digits(0)
    tests_socket, solution_socket = socket.socketpair()

    # The fork comes before the request is read, so the solution's memory never holds the request.
    if os.fork() == 0:
        tests_socket.close()
        _serve_solution(solution_socket)
    solution_socket.close()
    _run_tests(tests_socket)


def _serve_solution(connection: socket.socket) -> NoReturn:
    _redirect_to_null(STDIN, STDOUT, STDERR)
    with contextlib.suppress(BaseException):
        SolutionProcess(connection).serve()
    os._exit(0)


def _run_tests(connection: socket.socket) -> NoReturn:
    _shut_out_solution()
    request = RunRequest(**json.load(sys.stdin))
    tests = TestsProcess(connection, request)
    # All of this package is imported by now, and the solution is to find an empty work folder.
    shutil.rmtree(Path(__file__).parent)

    report = os.fdopen(os.dup(STDOUT), "w")
    print(f"\n{READY}", file=report, flush=True)
    # What the tests and the solution print must not count against the sandbox's output limit.
    _redirect_to_null(STDOUT, STDERR)

    # The timer's signal ends this process, and then no verdict is printed.
    signal.setitimer(signal.ITIMER_REAL, request.seconds)
    verdict = tests.run()
    print(request.secret, json.dumps(verdict), file=report, flush=True)
    # An ordinary exit would wait for threads that the tests have left running.
    os._exit(0)


def _shut_out_solution() -> None:
    """Keep the solution from putting code into this process, and from reading its memory."""
    # The solution can write to the work folder, so nothing may be imported from there.
    sys.path[:] = [folder for folder in sys.path if Path(folder).resolve() != Path.cwd()]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, 0, 0, 0)


def _redirect_to_null(*descriptors: int) -> None:
    for descriptor in descriptors:
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


if __name__ == "__main__":
    main()
