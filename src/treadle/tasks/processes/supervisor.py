"""Spreads jobs over child processes, keeps their deadlines, and replaces those that hang or die.

A child takes a new job whenever its thread is free. So functions that block run one to a process,
and functions that wait run many to a process. When a child is lost with several jobs, nobody knows
which was to blame. Each of them then runs again alone in a process, where only the culprit fails.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import cloudpickle

from treadle.errors import RunFailed, UserError
from treadle.tasks.pinning import pinned, sources_of
from treadle.tasks.processes.child import Child
from treadle.tasks.processes.protocol import (
    Accepted,
    Answer,
    Cancel,
    Chat,
    Command,
    Done,
    Event,
    Free,
    Loaded,
    Program,
    Restarted,
    Retire,
    Start,
)
from treadle.tasks.rewards.calling import Signature
from treadle.tasks.rewards.scores import Failure

TICK_SECONDS = 0.05
# Another child is started when jobs wait and every child has been busy for this long.
GROW_AFTER_SECONDS = 0.1
CANCEL_GRACE_SECONDS = 1.0
# A short `timeout` is meant for calls. Imports still get this long.
MIN_LOAD_SECONDS = 120.0


@dataclass(eq=False)
class _JobState:
    """What the supervisor knows about a job that has not ended. Times are `time.monotonic`."""

    id: int
    function: int
    pickled_start: bytes
    must_run_alone: bool = False
    child: "_ChildState | None" = None  # None while the job waits for one
    deadline: float = 0.0
    # A job cannot be late while it has a model call open.
    open_calls: set[str] = field(default_factory=set)
    # The most other jobs that have been in its process at once.
    max_neighbours: int = 0
    timed_out: bool = False
    cancelled_by_worker: bool = False

    @property
    def is_stopping(self) -> bool:
        """Say whether its host has been told to cancel it."""
        return self.timed_out or self.cancelled_by_worker


@dataclass(eq=False)
class _ChildState:
    """What the supervisor knows about a child process. Times are `time.monotonic`."""

    process: Child
    busy_since: float | None  # None while it can take a job
    jobs: set[_JobState] = field(default_factory=set)
    is_loaded: bool = False
    is_retiring: bool = False
    last_progress: float = 0.0  # when one of its jobs last sent a message


class _FromWorker(NamedTuple):
    """A command in the inbox. Its sender pickles it, and so gets the error if that fails."""

    command: Command
    pickled: bytes


class _FromChild(NamedTuple):
    """A child's message in the inbox. It is None once the process has gone."""

    process: Child
    message: object


class Supervisor:
    """A `Pool` of child processes.

    Its state belongs to one background thread, which keeps the deadlines while the trainer
    computes. `send` and `poll` only touch that thread's inbox and outbox.
    """

    def __init__(self, program: Program, *, timeout: float, processes: int) -> None:
        """Start the first child, and wait until it has loaded the program."""
        self._pickled_program = _pickle(program, "The reward or task")
        self._sources = sources_of(spec.function for spec in program.functions)
        self._runs_tasks = any(spec.kind == "task" for spec in program.functions)
        self._timeout = timeout
        self._max_children = processes
        self.signatures: list[Signature] = []

        self._children: dict[Child, _ChildState] = {}
        # A resident function holds something large, so this one child serves all its calls.
        self._resident_child: _ChildState | None = None
        self._jobs: dict[int, _JobState] = {}
        self._waiting: deque[_JobState] = deque()

        self._inbox: queue.SimpleQueue[_FromWorker | _FromChild] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Event | Loaded | Exception] = queue.SimpleQueue()
        self._is_closing = False
        self._thread = threading.Thread(target=self._run, name="treadle-supervisor", daemon=True)
        self._thread.start()
        try:
            loaded = self._outbox.get()
            if isinstance(loaded, Exception):
                raise loaded
        except BaseException:
            self.close()
            raise

    def send(self, command: Command) -> None:
        """Queue a command for the background thread."""
        self._inbox.put(_FromWorker(command, _pickle(command, "A row")))

    def poll(self, wait: float) -> list[Event]:
        """Return the events since the last poll, or raise what has ended the background thread."""
        events: list[Event] = []
        while True:
            try:
                event = self._outbox.get(timeout=0 if events else wait)
            except queue.Empty:
                return events
            if isinstance(event, Exception):
                raise event
            assert not isinstance(event, Loaded)
            events.append(event)

    def close(self) -> None:
        """Kill all children."""
        self._is_closing = True
        self._thread.join()

    # All that follows runs on the background thread.

    def _run(self) -> None:
        # With the sources pinned, a child that starts later runs the same code as the first.
        with pinned(self._sources):
            try:
                self._start_child()
                self._supervise()
            except Exception as error:
                self._outbox.put(error)
            finally:
                for process in self._children:
                    process.kill()

    def _supervise(self) -> None:
        next_tick = 0.0
        while not self._is_closing:
            with contextlib.suppress(queue.Empty):
                item = self._inbox.get(timeout=TICK_SECONDS)
                if isinstance(item, _FromWorker):
                    self._on_command(item.command, item.pickled)
                else:
                    self._on_message(item.process, item.message)
            self._assign_waiting_jobs()

            # The inbox is emptied first, since it may hold the result of a job that seems late.
            now = time.monotonic()
            if self._inbox.empty() and now >= next_tick:
                self._enforce_deadlines(now)
                self._start_children_if_needed(now)
                next_tick = now + TICK_SECONDS

    def _on_command(self, command: Command, pickled: bytes) -> None:
        if isinstance(command, Start):
            self._enqueue(_JobState(command.job, command.function, pickled))
            return
        job = self._jobs.get(command.job)
        if job is None:
            return

        if isinstance(command, Accepted):
            if job.child and command.call in job.open_calls:
                job.child.process.send(pickled)
        elif isinstance(command, Answer):
            if job.child and command.call in job.open_calls:
                job.open_calls.remove(command.call)
                job.deadline = time.monotonic() + self._timeout
                job.child.process.send(pickled)
        elif job.child:
            job.cancelled_by_worker = True
            self._cancel(job)
        else:
            del self._jobs[job.id]
            self._waiting.remove(job)

    def _on_message(self, process: Child, message: object) -> None:
        child = self._children.get(process)
        if child is None:
            # It sent this before it was killed.
            return
        if message is None:
            self._remove_child(child)
        elif isinstance(message, Loaded):
            self._on_loaded(child, message)
        elif isinstance(message, Free):
            child.busy_since = None
        elif isinstance(message, Retire):
            child.is_retiring = True
        elif isinstance(message, Chat | Done):
            self._on_job_event(child, message)

    def _on_loaded(self, child: _ChildState, loaded: Loaded) -> None:
        if loaded.error:
            raise self._load_error(loaded.error)
        child.is_loaded = True
        child.busy_since = None
        if not self.signatures:
            # This is the first child, which `__init__` waits for.
            self.signatures = loaded.signatures
            self._outbox.put(loaded)

    def _load_error(self, message: str) -> Exception:
        if self.signatures:
            return RunFailed(f"A new process for your code did not start: {message}")
        return UserError(message)

    def _on_job_event(self, child: _ChildState, event: Chat | Done) -> None:
        job = self._jobs.get(event.job)
        if job is None:
            return
        if not job.timed_out:
            child.last_progress = time.monotonic()

        if isinstance(event, Done):
            child.jobs.remove(job)
            self._finish(job, event)
            if child.is_retiring and not child.jobs:
                self._remove_child(child)
        elif not job.is_stopping:
            job.open_calls.add(event.call)
            self._outbox.put(event)

    def _finish(self, job: _JobState, done: Done) -> None:
        del self._jobs[job.id]
        if job.cancelled_by_worker:
            return
        if job.timed_out and isinstance(done.results, Failure):
            detail = f"it took over {self._timeout:g} s; raise timeout if it needs to"
            done = Done(job.id, Failure("timeout", detail, done.results.events))
        self._outbox.put(done)

    # Which child runs a job

    def _enqueue(self, job: _JobState) -> None:
        self._jobs[job.id] = job
        self._waiting.append(job)

    def _assign_waiting_jobs(self) -> None:
        while self._waiting:
            candidates = self._children_that_can_take(self._waiting[0])
            if not candidates:
                return
            least_loaded = min(candidates, key=lambda child: len(child.jobs))
            self._assign(self._waiting.popleft(), least_loaded)

    def _children_that_can_take(self, job: _JobState) -> list[_ChildState]:
        children = list(self._children.values())
        is_resident = self.signatures[job.function].is_resident
        all_loaded = all(child.is_loaded for child in children)
        is_pool_full = len(children) == self._max_children and all_loaded
        # A task may block after its first model call, when it is too late to move its neighbours.
        # So tasks share a process only once no more can be started.
        avoids_sharing = self._runs_tasks and not is_pool_full and not is_resident
        needs_empty_child = job.must_run_alone or avoids_sharing

        if is_resident and self._resident_child is not None:
            children = [self._resident_child]
        return [child for child in children if _has_room(child, needs_empty_child)]

    def _assign(self, job: _JobState, child: _ChildState) -> None:
        if self.signatures[job.function].is_resident:
            self._resident_child = child
        now = time.monotonic()
        job.child = child
        job.deadline = now + self._timeout
        child.busy_since = now
        child.jobs.add(job)
        for neighbour in child.jobs:
            neighbour.max_neighbours = max(neighbour.max_neighbours, len(child.jobs) - 1)
        child.process.send(job.pickled_start)

    # Starting and ending children

    def _start_children_if_needed(self, now: float) -> None:
        if self._runs_tasks:
            while len(self._children) < min(len(self._jobs), self._max_children):
                self._start_child()
        if not self._waiting or len(self._children) >= self._max_children:
            return
        if not any(_may_soon_be_free(child, now) for child in self._children.values()):
            self._start_child()

    def _start_child(self) -> None:
        def on_message(process: Child, message: object) -> None:
            self._inbox.put(_FromChild(process, message))

        process = Child(self._pickled_program, on_message, "treadle.tasks.processes")
        self._children[process] = _ChildState(process, busy_since=time.monotonic())

    def _remove_child(self, child: _ChildState) -> None:
        """Kill a child. A job that had it to itself fails, and jobs that shared it run again."""
        del self._children[child.process]
        if child is self._resident_child:
            self._resident_child = None
        how_it_ended = child.process.kill()
        if not child.is_loaded:
            raise self._load_error(f"The process that imports your code {how_it_ended}.")

        for job in sorted(child.jobs, key=lambda job: job.id):
            if len(child.jobs) == 1 or job.cancelled_by_worker:
                self._finish(job, Done(job.id, Failure("crash", f"its process {how_it_ended}")))
            else:
                retry = _JobState(job.id, job.function, job.pickled_start, must_run_alone=True)
                self._enqueue(retry)
                self._outbox.put(Restarted(job.id))

    # Deadlines

    def _enforce_deadlines(self, now: float) -> None:
        """Cancel late jobs, and kill a child that does not obey a cancellation in time."""
        for child in list(self._children.values()):
            if not child.is_loaded:
                self._check_load_time(child, now)
            late_jobs = [job for job in child.jobs if self._is_late(job, child, now)]
            if any(job.is_stopping for job in late_jobs):
                self._remove_child(child)
                continue
            for job in late_jobs:
                job.timed_out = True
                self._cancel(job)

    def _check_load_time(self, child: _ChildState, now: float) -> None:
        allowed = max(self._timeout, MIN_LOAD_SECONDS)
        if child.busy_since is not None and now - child.busy_since > allowed:
            raise self._load_error(
                f"Importing your code took over {allowed:g} s. Raise timeout if it needs to."
            )

    def _is_late(self, job: _JobState, child: _ChildState, now: float) -> bool:
        if job.open_calls or now <= job.deadline:
            return False
        if job.is_stopping:
            return True
        # While its neighbours make progress, a job may only be waiting for the thread that they
        # share. It then gets their time too.
        has_child_stalled = now > child.last_progress + self._timeout
        return has_child_stalled or now > job.deadline + self._timeout * job.max_neighbours

    def _cancel(self, job: _JobState) -> None:
        assert job.child is not None
        job.open_calls.clear()
        job.deadline = time.monotonic() + CANCEL_GRACE_SECONDS
        job.child.process.send(cloudpickle.dumps(Cancel(job.id)))


def _has_room(child: _ChildState, must_be_empty: bool) -> bool:
    if child.busy_since is not None or child.is_retiring:
        return False
    if not child.jobs:
        return True
    # A job that must run alone is its child's only one, so it is enough to look at any.
    any_job = next(iter(child.jobs))
    return not (must_be_empty or any_job.must_run_alone)


def _may_soon_be_free(child: _ChildState, now: float) -> bool:
    """Say whether a child is still loading, or has only just begun a job."""
    if not child.is_loaded:
        return True
    return child.busy_since is not None and now - child.busy_since <= GROW_AFTER_SECONDS


def _pickle(value: object, description: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        # An object that refuses to be pickled may raise any exception.
        raise UserError(
            f"{description} cannot be sent to another process ({error}). "
            "Put the function in a file and name it as FILE.py:FUNCTION, or set inline=True."
        ) from None
