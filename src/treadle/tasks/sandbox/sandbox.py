"""A work folder, and programs that can reach nothing else."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal

from treadle.errors import ToolError, UserError
from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.limits import Limits, Result, kill, watch
from treadle.tasks.scratch import work_folder

Isolation = Literal["bubblewrap", "none"]


def check_isolation(isolation: str) -> None:
    if isolation not in ("bubblewrap", "none"):
        raise UserError(f"isolation cannot be {isolation!r}. It is 'bubblewrap' or 'none'.")
    if isolation == "bubblewrap":
        bwrap.require_bubblewrap()


class Sandbox:
    """Use it in a `with` block. Files last as long as that; no process outlives the call that started it.

    The limits are for each call. `python` and `shell` are tools for `episode.run`.
    """

    def __init__(
        self,
        *,
        seconds: float = 10,
        memory_mb: int = 1024,
        processes: int = 32,
        output_kb: int = 1024,
        disk_mb: int = 4096,
        isolation: Isolation = "bubblewrap",
    ) -> None:
        check_isolation(isolation)
        self._stack = ExitStack()
        self._running: set[subprocess.Popen[bytes]] = set()
        parent = self._stack.enter_context(work_folder())  # which keeps other users out
        self._limits = Limits(
            seconds, memory_mb * 2**20, processes, output_kb * 2**10, disk_mb * 2**20, parent
        )
        self._folder = parent / "work"
        self._folder.mkdir()
        self._user: int | None = None
        self._walls: list[str] = []
        self._home = str(self._folder)
        if isolation == "bubblewrap":
            self._user = bwrap.lend(self._folder)
            self._home = bwrap.WORK
            self._walls = bwrap.walled(self._folder, self._user, self._limits.memory, processes)

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._running.copy():
            kill(process)
        self._stack.close()

    def run(self, command: str | Sequence[str], stdin: str = "") -> Result:
        """A shell command, or a program and its arguments. It blocks: an `async` task uses `asyncio.to_thread`."""
        process = subprocess.Popen(
            [*self._walls, *(["/bin/sh", "-c", command] if isinstance(command, str) else command)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._folder,
            env=bwrap.environment(self._home),
            process_group=0,
        )
        self._running.add(process)
        try:
            return watch(process, stdin.encode(errors="replace"), self._limits)
        finally:
            self._running.discard(process)

    def python(self, code: str) -> str:
        """Run a Python script, and return what it prints. Files are kept between calls, and variables are not."""
        return _for_a_model(self.run([sys.executable, "-u", "-"], code))

    def shell(self, command: str) -> str:
        """Run a shell command, and return what it prints. Files are kept between calls."""
        return _for_a_model(
            self.run(["/bin/sh", "-c", 'eval "$(cat)"'], command)
        )  # an argument's length is limited

    def write(self, name: str, text: str) -> None:
        if not (path := self._inside(name)) or (path.exists() and not path.is_file()):
            raise ToolError(f"{name} is not a file in the work folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8", "replace")
        for own in (path, *path.parents) if self._user else ():
            if own.is_relative_to(self._folder.resolve()):
                os.chown(own, self._user or -1, -1)

    def read(self, name: str) -> str | None:
        """None unless it is a plain file in the work folder."""
        path = self._inside(name)
        return (
            path.read_text("utf-8", "replace")
            if path and os.access(path, os.R_OK) and path.is_file()
            else None
        )

    def _inside(self, name: str) -> Path | None:
        """A program may have left a link to anywhere."""
        if not self._folder.exists():
            raise UserError("The sandbox has been closed. Use it inside its `with` block.")
        path = Path(os.path.realpath(self._folder / str(name).removeprefix(f"{bwrap.WORK}/")))
        return path if path.is_relative_to(self._folder.resolve()) else None


def _for_a_model(result: Result) -> str:
    if result.ok:
        return result.output or "[no output]"
    ending = (
        f"[stopped at the {result.limit} limit]"
        if result.limit
        else f"[exit status {result.exit_code}]"
    )
    return f"{result.output.rstrip()}\n{ending}".lstrip()
