"""Spreads jobs over child processes, keeps their deadlines and replaces children that hang or die.

A child takes a new job whenever its thread is free, so blocking functions run one to a process and waiting ones
run many to a process. When a child is lost with several jobs, nobody knows which was to blame: each runs again in a
process of its own, where only the guilty one fails.
"""

import contextlib
import queue
import threading
import time
from collections import deque
from dataclasses import dataclass, field

import cloudpickle

from treadle.errors import RunFailed, UserError
from treadle.tasks.pinning import pinned, sources_of
from treadle.tasks.processes.child import Child
from treadle.tasks.processes.protocol import (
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
GROW_AFTER_SECONDS = 0.1  # of every child being busy while jobs wait
CANCEL_GRACE_SECONDS = 1.0
MIN_LOAD_SECONDS = 120.0  # a short `timeout` is about calls; imports still get their time


@dataclass(eq=False)
class Job:
    id: int
    pickled: bytes
    function: int
    alone: bool = False
    child: Child | None = None
    deadline: float = 0.0
    open_calls: set[str] = field(default_factory=set)  # the clock stops while the model works
    most_neighbours: int = 0
    timed_out: bool = False
    abandoned: bool = False


class Supervisor:
    """A `Pool`. All its state belongs to one thread, which keeps time while the trainer computes."""

    def __init__(self, program: Program, *, timeout: float, processes: int) -> None:
        self._program = _pickle(program, "The reward or task")
        self._sources = sources_of(entry.function for entry in program.entries)
        self._timeout, self._limit = timeout, processes
        self._inbox: queue.SimpleQueue[tuple[Child | None, object]] = queue.SimpleQueue()
        self._outbox: queue.SimpleQueue[Event | Loaded | Exception] = queue.SimpleQueue()
        self._children: dict[Child, set[Job]] = {}
        self._jobs: dict[int, Job] = {}
        self._waiting: deque[Job] = deque()
        self._closing = False
        self.signatures: list[Signature] = []
        self._runs_tasks = any(entry.key == "task" for entry in program.entries)
        self._residence: Child | None = None  # of the functions that one process serves
        self._thread = threading.Thread(
            target=self._supervise, name="treadle-supervisor", daemon=True
        )
        self._thread.start()
        try:
            if isinstance(first := self._outbox.get(), Exception):
                raise first
        except BaseException:
            self.close()
            raise

    def send(self, command: Command) -> None:
        self._inbox.put((None, (command, _pickle(command, "A row"))))

    def poll(self, wait: float) -> list[Event]:
        events: list[Event] = []
        try:
            while True:
                event = self._outbox.get(timeout=0 if events else wait)
                if isinstance(event, Exception):
                    raise event
                assert not isinstance(event, Loaded)
                events.append(event)
        except queue.Empty:
            return events

    def close(self) -> None:
        self._closing = True
        self._thread.join()

    def _supervise(self) -> None:
        with pinned(
            self._sources
        ):  # so that a child which starts later runs the same code as the first
            self._serve()

    def _serve(self) -> None:
        try:
            self._spawn()
            next_tick = 0.0
            while not self._closing:
                with contextlib.suppress(queue.Empty):
                    self._receive(*self._inbox.get(timeout=TICK_SECONDS))
                self._dispatch()
                if (
                    self._inbox.empty() and (now := time.monotonic()) >= next_tick
                ):  # hear answers before judging
                    self._enforce_deadlines(now)
                    self._grow(now)
                    next_tick = now + TICK_SECONDS
        except Exception as error:
            self._outbox.put(error)
        finally:
            for child in self._children:
                child.kill()

    def _receive(self, child: Child | None, message: object) -> None:
        if child is None:
            assert isinstance(message, tuple)
            self._obey(*message)
        elif child not in self._children:
            return  # its last words before it was killed
        elif message is None:
            self._lose(child)
        elif isinstance(message, Loaded):
            self._welcome(child, message)
        elif isinstance(message, Free):
            child.busy_since = None
        elif isinstance(message, Retire):
            child.retiring = True
        elif isinstance(message, Chat | Done) and (job := self._jobs.get(message.job)):
            if not job.timed_out:
                child.progressed_at = time.monotonic()
            if isinstance(message, Done):
                self._children[child].remove(job)
                self._finish(job, message)
                if child.retiring and not self._children[child]:
                    self._lose(child)
            elif not (job.timed_out or job.abandoned):
                job.open_calls.add(message.call)
                self._outbox.put(message)

    def _obey(self, command: Command, pickled: bytes) -> None:
        if isinstance(command, Start):
            self._jobs[command.job] = Job(command.job, pickled, command.function)
            self._waiting.append(self._jobs[command.job])
        elif (job := self._jobs.get(command.job)) is None:
            return
        elif isinstance(command, Answer):
            if job.child and command.call in job.open_calls:
                job.open_calls.remove(command.call)
                job.deadline = time.monotonic() + self._timeout
                job.child.send(pickled)
        elif job.child:
            job.abandoned = True
            self._cancel(job)
        else:
            self._waiting.remove(self._jobs.pop(job.id))

    def _spawn(self) -> None:
        child = Child(self._program, lambda *news: self._inbox.put(news), "treadle.tasks.processes")
        self._children[child] = set()

    def _welcome(self, child: Child, loaded: Loaded) -> None:
        if loaded.error:
            raise self._load_error(loaded.error)
        child.loaded, child.busy_since = True, None
        if not self.signatures:
            self.signatures = loaded.signatures
            self._outbox.put(loaded)

    def _load_error(self, message: str) -> Exception:
        if self.signatures:
            return RunFailed(f"A new process for your code did not start: {message}")
        return UserError(message)

    def _dispatch(self) -> None:
        while self._waiting:
            job = self._waiting[0]
            if not (free := self._free_for(job)):
                return
            self._waiting.popleft()
            job.child = min(free, key=lambda child: len(self._children[child]))
            if self.signatures[job.function].is_resident:
                self._residence = job.child
            job.child.busy_since = time.monotonic()
            job.deadline = job.child.busy_since + self._timeout
            self._children[job.child].add(job)
            for neighbour in (jobs := self._children[job.child]):
                neighbour.most_neighbours = max(neighbour.most_neighbours, len(jobs) - 1)
            job.child.send(job.pickled)

    def _free_for(self, job: Job) -> list[Child]:
        is_resident = self.signatures[job.function].is_resident
        is_housed = is_resident and self._residence in self._children
        # A task may block after its first model call, too late to be moved, so tasks share only a full pool.
        crowded = len(self._children) == self._limit and all(
            child.loaded for child in self._children
        )
        needs_own = job.alone or (self._runs_tasks and not (crowded or is_resident))
        return [
            child
            for child, jobs in self._children.items()
            if child.busy_since is None
            and not child.retiring
            and (child is self._residence or not is_housed)
            if not (jobs and (needs_own or next(iter(jobs)).alone))
        ]

    def _grow(self, now: float) -> None:
        while self._runs_tasks and len(self._children) < min(len(self._jobs), self._limit):
            self._spawn()
        stalled = self._waiting and all(
            child.loaded
            and (child.busy_since is None or now - child.busy_since > GROW_AFTER_SECONDS)
            for child in self._children
        )
        if stalled and len(self._children) < self._limit:
            self._spawn()

    def _enforce_deadlines(self, now: float) -> None:
        allowed = max(self._timeout, MIN_LOAD_SECONDS)
        for child, jobs in list(self._children.items()):
            if not child.loaded and now - (child.busy_since or now) > allowed:
                raise self._load_error(
                    f"Importing your code took over {allowed:g} s. Raise timeout if it needs to."
                )
            late = [job for job in jobs if now > self._due(job, child) and not job.open_calls]
            if any(
                job.timed_out or job.abandoned for job in late
            ):  # it did not obey the cancellation
                self._lose(child)
                continue
            for job in late:
                job.timed_out = True
                self._cancel(job)

    def _due(self, job: Job, child: Child) -> float:
        """While its neighbours make progress, a job may only be waiting for the thread, and gets their time too."""
        if job.timed_out or job.abandoned:
            return job.deadline
        patience = job.deadline + self._timeout * job.most_neighbours
        return max(job.deadline, min(child.progressed_at + self._timeout, patience))

    def _cancel(self, job: Job) -> None:
        assert job.child
        job.open_calls.clear()
        job.deadline = time.monotonic() + CANCEL_GRACE_SECONDS
        job.child.send(cloudpickle.dumps(Cancel(job.id)))

    def _lose(self, child: Child) -> None:
        jobs, ending = self._children.pop(child), child.kill()
        if not child.loaded:
            raise self._load_error(f"The process that imports your code {ending}.")
        for job in sorted(jobs, key=lambda job: job.id):
            if len(jobs) == 1 or job.abandoned:
                self._finish(job, Done(job.id, Failure("crash", f"its process {ending}")))
            else:
                self._jobs[job.id] = Job(job.id, job.pickled, job.function, alone=True)
                self._waiting.append(self._jobs[job.id])
                self._outbox.put(Restarted(job.id))

    def _finish(self, job: Job, done: Done) -> None:
        del self._jobs[job.id]
        if job.timed_out and isinstance(done.results, Failure):
            done = Done(
                job.id,
                Failure(
                    "timeout", f"it took over {self._timeout:g} s; raise timeout if it needs to"
                ),
            )
        if not job.abandoned:
            self._outbox.put(done)


def _pickle(value: object, what: str) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except Exception as error:  # objects refuse with errors of their own choice
        raise UserError(
            f"{what} cannot be sent to another process ({error}). "
            "Put the function in a file and name it as FILE.py:FUNCTION, or set inline=True."
        ) from None
