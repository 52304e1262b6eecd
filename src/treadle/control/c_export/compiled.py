"""Compiles an exported C file for this machine, and calls it."""

import ctypes
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from treadle.control.c_export.source import prefix_of, state_type
from treadle.control.spaces import Team

# The first of these that works is used. With -P, a user's folder named ziglang is not run instead.
COMPILERS = (("cc",), (sys.executable, "-P", "-m", "ziglang", "cc", "-nostdlib"))
FLAGS = ("-std=c99", "-O1", "-shared", "-fPIC", "-fno-stack-protector", "-fno-sanitize=undefined")
COMPILE_SECONDS = 120


class NoCompiler(Exception):
    """No compiler on this machine has built a library that can be loaded."""


class CompiledPolicy:
    """The functions of a C file, with one state."""

    def __init__(self, source: Path, team: Team, memory_size: int) -> None:
        library = _compile_and_load(source)
        prefix = prefix_of(source.stem)
        self._reset = library[f"{prefix}_reset"]
        self._reset.restype = None
        self._act = library[f"{prefix}_act"]
        self._team = team
        self.state = np.zeros((), state_type(team, memory_size))

    def reset(self, position: Any = None) -> None:
        """Start an episode, from the actuators' position if one is given."""
        if position is None:
            self._reset(self.state.ctypes, None)
        else:
            self._reset(self.state.ctypes, np.array(position, np.float32).ctypes)

    def act(self, inputs: Any, mask: Any = None) -> tuple[np.ndarray, bool]:
        """Return the action for the flattened parts of an observation, and the flag."""
        space = self._team.actions
        action = np.zeros(space.shape, ctypes.c_long if space.kind == "choice" else np.float32)
        arrays = [self.state, np.array(inputs, np.float32)]
        if self._team.masked:
            arrays.append(np.array(mask, np.uint8))
        flag = self._act(*(array.ctypes for array in [*arrays, action]))
        return action, bool(flag)


def _compile_and_load(source: Path) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory(prefix="treadle-", ignore_cleanup_errors=True) as folder:
        library = Path(folder, "policy.so")
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), folder)
        for compiler in COMPILERS:
            with suppress(OSError, subprocess.SubprocessError):
                subprocess.run(
                    [*compiler, *FLAGS, source.resolve(), "-o", library],
                    env=os.environ | caches,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=COMPILE_SECONDS,
                    check=True,
                )
                return ctypes.CDLL(str(library))
    raise NoCompiler
