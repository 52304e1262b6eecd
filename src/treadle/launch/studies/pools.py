"""Runs jobs side by side. A job that fails, or takes its process with it, costs only itself."""

import os
import threading
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import cloudpickle

from treadle.errors import Interrupted, RunFailed, UserError
from treadle.runtime.security.redaction import redact
from treadle.runtime.system.signals import StopRequest
from treadle.tasks.processes.child import Child

Job = Callable[[], Any]
Key = TypeVar("Key")

POLL_SECONDS = 0.2
# How long a job that is asked to stop may take to save its run.
SAVING_SECONDS = 600
# This message asks a job's process to stop. Any other is a job.
STOP = "stop"


class Outcome(NamedTuple):
    """How a job ended: with a value, with an error, or by a signal that asked it to stop."""

    value: Any = None
    error: str | None = None
    is_user_error: bool = False
    signal_number: int | None = None


def attempt(job: Job) -> Outcome:
    """Run a job, and return its error instead of raising it."""
    try:
        return Outcome(job())
    except Interrupted as interruption:
        return Outcome(signal_number=interruption.signal_number)
    except (UserError, RunFailed, OSError) as error:
        return Outcome(error=redact(str(error)), is_user_error=isinstance(error, UserError))
    except Exception:
        return Outcome(error=redact(traceback.format_exc().strip()))


def attempt_quietly(job: Job, threads: int | None) -> Outcome:
    """Run a job in a process of its own. Its progress would be mixed with that of the others."""
    if threads:
        # This import is slow, and the command's own process may not need it.
        import torch

        torch.set_num_threads(threads)
    with Path(os.devnull).open("w") as nowhere, redirect_stderr(nowhere):
        return attempt(job)


def pickled(value: object) -> bytes:
    """Return a job as bytes for another process. They are never stored."""
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        # An object that refuses to be pickled may raise any exception.
        raise UserError(
            f"The settings cannot be sent to another process ({error}). "
            "Put your function in a file, and name it as FILE.py:FUNCTION."
        ) from None


class Pool(ABC):
    """Has room for `size` jobs at once."""

    size = 1

    def run(self, jobs: Iterable[tuple[Key, Job]]) -> Iterator[tuple[Key, Outcome]]:
        """Yield each job's key and outcome when it ends.

        A job is taken from `jobs` only when there is room for it, and after the outcomes so far
        have been handled. So `jobs` may be a generator that decides by those outcomes.
        """
        waiting = iter(jobs)
        running: dict[Future[Outcome], Key] = {}
        while True:
            while len(running) < self.size:
                upcoming = next(waiting, None)
                if upcoming is None:
                    break
                key, job = upcoming
                running[self._start(job)] = key
            if not running:
                return
            ended, _ = wait(running, POLL_SECONDS, FIRST_COMPLETED)
            self._check_stop()
            for future in ended:
                outcome = future.result()
                if outcome.signal_number:
                    raise Interrupted(outcome.signal_number)
                yield running.pop(future), outcome

    @abstractmethod
    def _start(self, job: Job) -> Future[Outcome]:
        """Start a job."""

    def _check_stop(self) -> None:
        """Raise `Interrupted` if a signal has asked the command to stop."""
        return


class InProcessPool(Pool):
    """Runs one job at a time in this process, where a run shows its progress as any other does."""

    def _start(self, job: Job) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(attempt(job))
        return future


class ProcessPool(Pool):
    """Runs jobs in child processes. Each serves many jobs, because importing torch is slow."""

    def __init__(self, size: int, threads: int | None, stop_request: StopRequest) -> None:
        """`threads` is each process's share of the cores. With None it may use them all."""
        self.size = size
        self._threads = threads
        self._stop_request = stop_request
        # Each process, with the outcome of its latest job.
        self._latest: dict[Child, Future[Outcome]] = {}
        # How each process that is gone has ended. None is killed twice, since ids are reused.
        self._gone: dict[Child, str] = {}
        self._lock = threading.Lock()

    def _start(self, job: Job) -> Future[Outcome]:
        message = pickled((pickled(job), self._threads))
        future: Future[Outcome] = Future()
        child = self._idle_child()
        if child is None:
            module = f"{__package__}.job_process"
            child = Child(pickled(None), self._on_message, module)
        self._latest[child] = future
        child.send(message)
        return future

    def _idle_child(self) -> Child | None:
        for child, future in list(self._latest.items()):
            if not future.done():
                continue
            if child not in self._gone and not future.result().error:
                return child
            # A failure may have left the process, or its GPU, unfit for further work.
            del self._latest[child]
            self._end(child)
        return None

    def _on_message(self, child: Child, message: object) -> None:
        """Take a job's outcome, or None from a process that has gone. Its thread calls this."""
        if not isinstance(message, Outcome):
            message = Outcome(error=f"Its process {self._end(child)}.")
        future = self._latest.get(child)
        if future is not None and not future.done():
            future.set_result(message)

    def _end(self, child: Child) -> str:
        with self._lock:
            if child not in self._gone:
                self._gone[child] = child.kill()
            return self._gone[child]

    def _check_stop(self) -> None:
        self._stop_request.check()

    def close(self) -> None:
        """Let the jobs that are under way save their runs, and end all processes."""
        try:
            for child, future in self._latest.items():
                if not future.done() and child not in self._gone:
                    child.send(pickled(STOP))
            wait(self._latest.values(), SAVING_SECONDS)
        finally:
            for child in self._latest:
                self._end(child)
