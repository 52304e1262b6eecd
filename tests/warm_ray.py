"""Has Ray's nodes fork their workers from the server of `warm`, which has torch imported already.

Such a worker is not its node's child. So a test that a cluster takes its processes with it needs
Ray's own way of starting them.
"""

import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import warm


@contextmanager
def forked_workers(python=None):
    """This holds for the nodes that this process starts within the block."""
    # Ray reads its variables when it is imported, so the server must not import it.
    from ray._private import services

    start_process = services.start_ray_process
    python = python or warm.python()
    start = subprocess.list2cmdline([*python, __file__, "worker"])

    def start_with_forked_workers(command, kind, **options):
        if kind == "raylet":
            # The script that is replaced prepares a runtime environment, and Treadle asks for none.
            cold_start = r"(?<=^--python_worker_command=).*setup_worker\.py"
            changed = [re.sub(cold_start, start, word) for word in command]
            assert changed != command
            command = changed
        return start_process(command, kind, **options)

    with patch.object(services, "start_ray_process", start_with_forked_workers):
        yield


def treadle_command(*words):
    """Return the arguments for `warm` that run `treadle`, with forked workers in its cluster."""
    return [__file__, "driver", shlex.join(warm.python()), *words]


def run_driver(python, *words):
    sys.argv = ["treadle", *words]
    with forked_workers(shlex.split(python)):
        runpy.run_module("treadle", run_name="__main__", alter_sys=True)


def run_worker(script, *words):
    # When a worker ends, Ray kills its process group.
    os.setpgid(0, 0)
    # That word is for the script that was replaced.
    sys.argv = [script, *(word for word in words if word != "--language=PYTHON")]
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    role, *arguments = sys.argv[1:]
    if role == "driver":
        run_driver(*arguments)
    else:
        # A worker must find no module of the tests that it would not find otherwise.
        del sys.path[0]
        run_worker(*arguments)
