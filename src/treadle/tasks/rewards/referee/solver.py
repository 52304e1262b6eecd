"""The solution's process. What the solution prints, reads or warns of is passed on, for tests that look at it."""

import builtins
import io
import os
import socket
import sys
import types
import warnings
from collections.abc import Callable
from typing import Any

from .libraries import Libraries
from .patches import PatchFollower
from .peer import Peer
from .surroundings import Surroundings, common_classes

MOST_PRINTED = 2**20  # characters for each call; the rest is dropped


class Printed(io.TextIOWrapper):
    """Stands in for standard output or standard error."""

    def __init__(self) -> None:
        self._bytes = _LimitedBytes()
        super().__init__(self._bytes, encoding="utf-8", errors="replace", write_through=True)

    def take(self) -> str:
        text = self._bytes.getvalue().decode(errors="replace")
        self._bytes.seek(0)
        self._bytes.truncate()
        return text


class _LimitedBytes(io.BytesIO):
    def write(self, content: Any) -> int:
        return super().write(content) if self.tell() < MOST_PRINTED else len(content)

    def close(self) -> None:
        """A program may close its output, and what it wrote is still wanted."""


class StandardInput(io.TextIOBase):
    def __init__(self, read: Callable[[str, int], str]) -> None:
        self._read = read

    def read(self, size: int | None = -1) -> str:
        return self._read("read", size or -1)

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        return self._read("readline", size)


class Solver(Peer):
    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection, sign=-1)
        self._output = Printed()
        self._errors = Printed()
        self._warnings: list[Warning] = []
        self._surroundings = Surroundings()
        self._patches = PatchFollower()
        self._module = types.ModuleType("solution")

    def perform(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        if operation == "use_libraries":
            self.wire.libraries = Libraries(*arguments)
            return None
        if operation == "load":
            return self._load(*arguments)
        if operation == "blank":
            return _blank_like(target)
        if operation == "read_name":
            return getattr(self._module, *arguments)
        if operation == "write_name":
            return setattr(self._module, *arguments)
        if operation == "delete_name":
            return delattr(self._module, *arguments)
        if operation == "list_names":
            return tuple(vars(self._module))
        return super().perform(operation, target, *arguments, **keywords)

    def news(self) -> Any:
        raised = tuple(self._warnings)
        self._warnings.clear()
        return self._output.take(), self._errors.take(), raised

    def take_news(self, news: Any) -> None:
        change, events = news
        self._surroundings.follow(change)
        self._patches.follow(events)

    def _load(
        self, source: str, class_names: tuple[str, ...], ask_input: Any, read_input: Any
    ) -> None:
        sys.stdout = self._output
        sys.stderr = self._errors
        sys.stdin = StandardInput(read_input)
        builtins.input = ask_input
        warnings.simplefilter("always")
        warnings.showwarning = self._keep_warning
        sys.modules["solution"] = self._module
        self._module.__file__ = os.path.abspath("solution.py")  # noqa: PTH100 (a module's file is a text)
        exec(compile(source, "solution.py", "exec"), vars(self._module))
        classes = common_classes(vars(self._module))
        self.wire.common_classes = {name: classes[name] for name in class_names if name in classes}

    def _keep_warning(self, message: Any, *_: Any, **__: Any) -> None:
        if len(self._warnings) < 100:
            self._warnings.append(message)


def _blank_like(value: Any) -> Any:
    """Return an object of the same class whose attributes equal nothing, or None if it has no attributes."""
    if not getattr(value, "__dict__", None) and not getattr(value, "__slots__", None):
        return None
    try:
        blank = object.__new__(type(value))
    except TypeError:  # it keeps its state in a built-in type, such as dict
        return None
    for name in getattr(value, "__dict__", ()):
        vars(blank)[name] = object()
    return blank


def serve_solution(connection: socket.socket) -> None:
    Solver(connection).serve()
