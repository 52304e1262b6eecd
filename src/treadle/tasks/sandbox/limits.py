"""Feeds a program, collects its output, and ends it when it and its children together pass a limit."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import psutil

FIRST_LOOK, RAREST_LOOK = 0.05, 0.5  # seconds; a look reads the whole process table


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory: int  # bytes
    processes: int
    output: int  # bytes
    disk: int  # bytes of all the files in `folder`
    folder: Path


@dataclass(frozen=True)
class Result:
    output: str  # standard output and error together
    exit_code: int
    limit: str | None = None  # that ended it: "time", "memory", "disk" or "output"

    @property
    def ok(self) -> bool:
        return not (self.exit_code or self.limit)


def kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def watch(process: subprocess.Popen[bytes], given: bytes, limits: Limits) -> Result:
    assert process.stdin and process.stdout
    output, limit, pipe = bytearray(), None, process.stdout

    def collect() -> None:
        with pipe:
            output.extend(pipe.read(limits.output + 1))
            if len(output) > limits.output:
                kill(process)

    (reader := threading.Thread(target=collect, daemon=True)).start()
    threading.Thread(target=_feed, args=(process.stdin, given), daemon=True).start()
    try:
        limit = _wait(process, limits)
    finally:
        kill(process)
        process.wait()
    reader.join(1)  # without a sandbox, a stray process may hold the pipe open
    text = output[: limits.output].decode(errors="replace")
    return Result(text, process.returncode, "output" if len(output) > limits.output else limit)


def _feed(pipe: IO[bytes], given: bytes) -> None:
    with contextlib.suppress(BrokenPipeError), pipe:
        pipe.write(given)


def _wait(process: subprocess.Popen[bytes], limits: Limits) -> str | None:
    """The clock stops while a program only waits for a core, since a busy machine is not its fault."""
    pause, spent, computed, looked = FIRST_LOOK, 0.0, 0.0, time.monotonic()
    while True:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(pause)
            return None
        seconds, memory, is_running = _usage(process.pid)
        waited, looked = time.monotonic() - looked, time.monotonic()
        spent += max(seconds - computed, waited / 20) if is_running else waited
        computed, pause = seconds, min(2 * pause, RAREST_LOOK)
        if memory > limits.memory or spent > limits.seconds:
            return "memory" if memory > limits.memory else "time"
        if pause == RAREST_LOOK and _bytes_in(limits.folder) > limits.disk:
            return "disk"


def _bytes_in(folder: Path) -> int:
    """Ask `du`, since Python's own walk fails on a folder that is nested a thousand deep."""
    answer = subprocess.run(
        ["du", "-sk", folder], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    return int(answer.stdout.partition(b"\t")[0] or 0) * 2**10


def _usage(pid: int) -> tuple[float, int, bool]:
    seconds, memory, is_running, root = 0.0, 0, False, psutil.Process(pid)
    for member in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.Error), member.oneshot():
            seconds += sum(member.cpu_times()[:4])  # its ended children's too
            memory += member.memory_info().rss
            is_running |= member.status() == psutil.STATUS_RUNNING
    return seconds, memory, is_running
