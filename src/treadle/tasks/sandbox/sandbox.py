"""A work folder, and programs that can reach nothing else."""

import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Literal, Self

from treadle.errors import ToolError, UserError
from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.limits import SandboxLimits, SandboxResult, kill_group, run_within_limits
from treadle.tasks.scratch import work_folder

Isolation = Literal["bubblewrap", "none"]


def check_isolation(isolation: str) -> None:
    """Refuse a kind of isolation that is unknown, or that this machine cannot give."""
    if isolation not in ("bubblewrap", "none"):
        raise UserError(f"isolation cannot be {isolation!r}. It is 'bubblewrap' or 'none'.")
    if isolation == "bubblewrap":
        bwrap.require_bubblewrap()


class Sandbox:
    """A place to run a model's code, for use in a `with` block.

    Files last as long as the block, and no process outlives the call that started it. The limits
    are for each call. `python` and `shell` are tools for `episode.run`.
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
        # The parent keeps other users out, whatever the permissions of the folder in it.
        parent = self._stack.enter_context(work_folder())
        self._folder = parent / "work"
        self._folder.mkdir()
        self._limits = SandboxLimits(
            seconds=seconds,
            memory_bytes=memory_mb * 2**20,
            output_bytes=output_kb * 2**10,
            disk_bytes=disk_mb * 2**20,
            folder=parent,
        )

        self._user: int | None = None
        self._home = str(self._folder)
        self._command_prefix: list[str] = []
        if isolation == "bubblewrap":
            self._user = bwrap.assign_user(self._folder)
            self._home = bwrap.WORK_FOLDER
            self._command_prefix = bwrap.command_prefix(
                self._folder,
                self._user,
                memory_bytes=self._limits.memory_bytes,
                processes=processes,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._running.copy():
            kill_group(process)
        self._stack.close()

    def run(self, command: str | Sequence[str], stdin: str = "") -> SandboxResult:
        """Run a shell command, or a program with its arguments.

        This blocks, so an `async` task calls it through `asyncio.to_thread`.
        """
        if isinstance(command, str):
            command = ["/bin/sh", "-c", command]
        return self._run_process([*self._command_prefix, *command], stdin, self._limits)

    def _run_process(self, command: list[str], stdin: str, limits: SandboxLimits) -> SandboxResult:
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self._folder,
            env=bwrap.environment(self._home),
            process_group=0,
        )
        self._running.add(process)
        try:
            return run_within_limits(process, stdin.encode(errors="replace"), limits)
        finally:
            self._running.discard(process)

    # The model reads the docstrings of `python` and `shell` as the tools' descriptions, so even a
    # line break in one would change its prompt. The first is too long for a line, and is set below.

    def python(self, code: str) -> str:
        result = self.run([sys.executable, "-u", "-"], stdin=code)
        return as_tool_output(result)

    python.__doc__ = (
        "Run a Python script, and return what it prints. "
        "Files are kept between calls, and variables are not."
    )

    def shell(self, command: str) -> str:
        """Run a shell command, and return what it prints. Files are kept between calls."""
        # The command goes in as input, because the length of an argument is limited.
        result = self.run(["/bin/sh", "-c", 'eval "$(cat)"'], stdin=command)
        return as_tool_output(result)

    def write(self, name: str, text: str) -> None:
        """Write a file in the work folder, and make any folders that lead to it."""
        path = self._path_inside(name)
        if path is None or (path.exists() and not path.is_file()):
            raise ToolError(f"{name} is not a file in the work folder")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8", errors="replace")
        if self._user is not None:
            for place in (path, *path.parents):
                if place.is_relative_to(self._folder.resolve()):
                    os.chown(place, uid=self._user, gid=-1)

    def read(self, name: str) -> str | None:
        """Return the text of a regular file in the work folder, or None if it is anything else."""
        path = self._path_inside(name)
        if path is None or not os.access(path, os.R_OK) or not path.is_file():
            return None
        return path.read_text(encoding="utf-8", errors="replace")

    def _path_inside(self, name: str) -> Path | None:
        """Return a file's real path, or None if that is outside the work folder."""
        if not self._folder.exists():
            raise UserError("The sandbox has been closed. Use it inside its `with` block.")
        relative_name = str(name).removeprefix(f"{bwrap.WORK_FOLDER}/")
        # A program may have left a link to anywhere.
        path = Path(os.path.realpath(self._folder / relative_name))
        if not path.is_relative_to(self._folder.resolve()):
            return None
        return path


def as_tool_output(result: SandboxResult) -> str:
    """Return what the model reads of a program's run."""
    if result.ok:
        return result.output or "[no output]"
    if result.limit:
        ending = f"[stopped at the {result.limit} limit]"
    else:
        ending = f"[exit status {result.exit_code}]"
    return f"{result.output.rstrip()}\n{ending}".lstrip()
