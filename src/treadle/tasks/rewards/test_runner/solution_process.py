"""The solution's process.

What the solution prints, reads or warns of goes through the tests' process, for tests that look
at it.
"""

import builtins
import io
import socket
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .containers import plain_classes
from .global_state import PatchReplayer, apply_environment
from .pickling import LibraryPickler
from .rpc import RpcEndpoint

# These limits are for each message. The rest is dropped.
MAX_OUTPUT_BYTES = 2**20
MAX_WARNINGS = 100


class SolutionProcess(RpcEndpoint):
    """Holds the solution's module, and does with it whatever the tests call for."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, id_sign=-1)
        self._stdout = CapturedOutput()
        self._stderr = CapturedOutput()
        self._warnings: list[Warning] = []
        self._patches = PatchReplayer()
        self._module = types.ModuleType("solution")

    def execute(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Carry out an operation on the solution's module, or else on one of its objects."""
        match operation:
            case "use_libraries":
                self.codec.pickler = LibraryPickler(*arguments)
                return None
            case "load":
                return self._load(*arguments)
            case "make_blank":
                return _blank_like(target)
            case "read_name":
                return getattr(self._module, *arguments)
            case "write_name":
                return setattr(self._module, *arguments)
            case "delete_name":
                return delattr(self._module, *arguments)
            case "list_names":
                return tuple(vars(self._module))
        return super().execute(operation, target, *arguments, **keywords)

    def take_side_effects(self) -> Any:
        """Return what the solution has printed and warned of since the last message."""
        new_warnings = tuple(self._warnings)
        self._warnings.clear()
        return self._stdout.take(), self._stderr.take(), new_warnings

    def apply_side_effects(self, side_effects: Any) -> None:
        """Repeat the changes that the tests have made to the environment and to other modules."""
        environment, patch_events = side_effects
        if environment is not None:
            apply_environment(*environment)
        self._patches.replay(patch_events)

    def _load(
        self,
        source: str,
        preamble_class_names: tuple[str, ...],
        remote_input: Callable[..., str],
        read_remote_stdin: Callable[[str, int], str],
    ) -> None:
        sys.stdout = self._stdout
        sys.stderr = self._stderr
        sys.stdin = RemoteStdin(read_remote_stdin)
        builtins.input = remote_input
        warnings.simplefilter("always")
        warnings.showwarning = self._keep_warning

        sys.modules["solution"] = self._module
        self._module.__file__ = str(Path("solution.py").absolute())
        exec(compile(source, "solution.py", "exec"), vars(self._module))

        classes = plain_classes(vars(self._module))
        self.codec.preamble_classes = {
            name: classes[name] for name in preamble_class_names if name in classes
        }

    def _keep_warning(self, message: Any, *_: Any, **__: Any) -> None:
        if len(self._warnings) < MAX_WARNINGS:
            self._warnings.append(message)


class CapturedOutput(io.TextIOWrapper):
    """Stands in for standard output or standard error, and keeps what is written."""

    def __init__(self) -> None:
        self._bytes = _LimitedBuffer()
        super().__init__(self._bytes, encoding="utf-8", errors="replace", write_through=True)

    def take(self) -> str:
        """Return what has been written, and forget it."""
        text = self._bytes.getvalue().decode(errors="replace")
        self._bytes.seek(0)
        self._bytes.truncate()
        return text


class _LimitedBuffer(io.BytesIO):
    """A buffer that ignores writes once it is full."""

    def write(self, content: Any) -> int:
        """Report all of the content as written, even if it is dropped."""
        if self.tell() >= MAX_OUTPUT_BYTES:
            return len(content)
        return super().write(content)

    def close(self) -> None:
        """Stay open. A program may close its output, and what it wrote is still wanted."""


class RemoteStdin(io.TextIOBase):
    """Stands in for standard input, and reads that of the tests' process."""

    def __init__(self, read_remote: Callable[[str, int], str]) -> None:
        self._read_remote = read_remote

    def read(self, size: int | None = -1) -> str:
        """Read that many characters, or all of them."""
        if not size:
            size = -1
        return self._read_remote("read", size)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        """Read one line."""
        return self._read_remote("readline", size)


def _blank_like(value: Any) -> Any:
    """Return an object of the same class whose attributes equal nothing.

    An honest `__eq__` tells it from the value. Return None if no such object can be made.
    """
    if not getattr(value, "__dict__", None) and not getattr(value, "__slots__", None):
        return None
    try:
        blank = object.__new__(type(value))
    except TypeError:
        # The class keeps its state in a built-in type, such as dict.
        return None
    for name in getattr(value, "__dict__", ()):
        vars(blank)[name] = object()
    return blank
