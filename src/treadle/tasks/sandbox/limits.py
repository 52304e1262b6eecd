"""Feeds a program, collects its output, and ends it when it and its children pass a limit."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import psutil

# Each measurement reads the whole process table, so the pause between two of them doubles.
FIRST_PAUSE_SECONDS = 0.05
LONGEST_PAUSE_SECONDS = 0.5
# However busy the machine is, a program ends after this many times its time limit.
MAX_SLOWDOWN = 20


@dataclass(frozen=True)
class SandboxLimits:
    """What a program and its children may use together."""

    seconds: float
    memory_bytes: int
    output_bytes: int
    # The limit for all the files in `folder`.
    disk_bytes: int
    folder: Path


@dataclass(frozen=True)
class SandboxResult:
    """How a program in the sandbox ended."""

    # Standard output and standard error, together.
    output: str
    exit_code: int
    # The limit that ended it, if any: "time", "memory", "disk" or "output".
    limit: str | None = None

    @property
    def ok(self) -> bool:
        """Say whether it exited with status 0, within its limits."""
        return self.exit_code == 0 and self.limit is None


class _Usage(NamedTuple):
    """One measurement of a process and its descendants."""

    cpu_seconds: float
    memory_bytes: int
    # Some process is on a core, or is waiting for one, for a disk or for a lock of the kernel.
    is_working: bool


def kill_group(process: subprocess.Popen[bytes]) -> None:
    """Kill the process group that a process leads, if anything is left of it."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def run_within_limits(
    process: subprocess.Popen[bytes], stdin: bytes, limits: SandboxLimits
) -> SandboxResult:
    """Give a started process its input, and wait until it ends or has to be killed."""
    output = bytearray()
    reader = threading.Thread(
        target=_read_output, args=(process, output, limits.output_bytes), daemon=True
    )
    reader.start()
    threading.Thread(target=_write_input, args=(process.stdin, stdin), daemon=True).start()
    try:
        limit = _wait_for_exit_or_limit(process, limits)
    finally:
        kill_group(process)
        process.wait()
    # Without isolation, a process that has left the group may hold the pipe open.
    reader.join(timeout=1)

    if len(output) > limits.output_bytes:
        limit = "output"
    text = output[: limits.output_bytes].decode(errors="replace")
    return SandboxResult(text, process.returncode, limit)


def _read_output(process: subprocess.Popen[bytes], output: bytearray, max_bytes: int) -> None:
    assert process.stdout is not None
    with process.stdout as pipe:
        output.extend(pipe.read(max_bytes + 1))
        if len(output) > max_bytes:
            kill_group(process)


def _write_input(pipe: IO[bytes], content: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(content)


def _wait_for_exit_or_limit(process: subprocess.Popen[bytes], limits: SandboxLimits) -> str | None:
    """Return the name of the first limit that is passed, or None if the process ends before."""
    pause = FIRST_PAUSE_SECONDS
    charged_seconds = 0.0
    last_cpu_seconds = 0.0
    last_measured = time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(pause)
            return None
        usage = _measure(process.pid)
        now = time.monotonic()
        elapsed = now - last_measured
        if usage.is_working:
            # Such waiting hardly counts, since a busy machine is not the program's fault.
            charged_seconds += max(usage.cpu_seconds - last_cpu_seconds, elapsed / MAX_SLOWDOWN)
        else:
            charged_seconds += elapsed
        last_measured = now
        last_cpu_seconds = usage.cpu_seconds
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

        if usage.memory_bytes > limits.memory_bytes:
            return "memory"
        if charged_seconds > limits.seconds:
            return "time"
        if pause == LONGEST_PAUSE_SECONDS and _bytes_in(limits.folder) > limits.disk_bytes:
            return "disk"


def _measure(pid: int) -> _Usage:
    cpu_seconds = 0.0
    memory_bytes = 0
    is_working = False
    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error), process.oneshot():
            times = process.cpu_times()
            # The last two are the times of its children that have ended.
            cpu_seconds += times.user + times.system + times.children_user + times.children_system
            memory_bytes += process.memory_info().rss
            if process.status() in (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP):
                is_working = True
    return _Usage(cpu_seconds, memory_bytes, is_working)


def _bytes_in(folder: Path) -> int:
    """Ask `du`, since `os.walk` fails on a folder that is nested a thousand deep."""
    du = subprocess.run(["du", "-sk", folder], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    kilobytes, _, _ = du.stdout.partition(b"\t")
    return int(kilobytes or 0) * 2**10
