"""The side of the protocol that calls users' code: many rewards or tasks at once, on one thread."""

import asyncio
import contextlib
import inspect
import threading
import uuid
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from treadle.errors import BadRequest
from treadle.tasks.catalogues.table import load_task
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.functions import load_function, user_traceback
from treadle.tasks.processes.protocol import (
    Accepted,
    Answer,
    Cancel,
    Chat,
    Command,
    Done,
    Free,
    FunctionSpec,
    HostMessage,
    Outcome,
    Program,
    Retire,
    Start,
    TaskRequest,
)
from treadle.tasks.processes.task_runner import TaskRunner
from treadle.tasks.rewards.calling import RewardRequest, Signature, call_reward
from treadle.tasks.rewards.scores import Failure, Score
from treadle.tasks.tools import threads

# This is so high for tasks that hand a blocking client to `asyncio.to_thread`.
MAX_THREADS = 1024
# A cancelled job has unwound after this many turns.
TURNS_TO_UNWIND = 4


class _OpenCall(NamedTuple):
    """A model call that waits for its `Answer`."""

    job: int
    reply: Future[Reply]
    on_accepted: Callable[[int], None] | None


class _BlockingCall(NamedTuple):
    """A piece of code that is not `async`, which waits for the event loop to pause."""

    function: Callable[[], Any]
    result: asyncio.Future[Any]


class JobHost:
    """Loads a program, and runs each job as a task of one event loop.

    The loop runs only within `turn`. Code that is not `async` runs while the loop is paused, so
    that it may start an event loop itself. It stays on the same thread, where signals work.
    """

    def __init__(self, program: Program, send: Callable[[HostMessage], None]) -> None:
        self._specs = program.functions
        self._functions = [_load(spec) for spec in self._specs]
        self.signatures = [Signature.of(function) for function in self._functions]
        self._task_runner = TaskRunner(
            signatures=self.signatures,
            listen=program.listen,
            run_reward=self._run_reward,
            run_blocking=self._run_blocking,
        )
        self._send = send
        self._send_lock = threading.Lock()

        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MAX_THREADS))
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._cancelled_jobs: set[int] = set()
        self._open_calls: dict[str, _OpenCall] = {}
        self._blocking_calls: deque[_BlockingCall] = deque()
        self._must_report_free = False

    def submit(self, command: Command) -> None:
        """Take a command, from any thread.

        Model calls are answered here and not on the event loop, because a task that calls the
        gateway with a blocking client holds up the loop until it has its answer.
        """
        if isinstance(command, Answer):
            self._answer(command.call, command.reply)
        elif isinstance(command, Accepted):
            self._accept(command)
        elif isinstance(command, Start):
            self._loop.call_soon_threadsafe(self._start_job, command)
        else:
            self._loop.call_soon_threadsafe(self._cancel_job, command)
            if command.job in self._jobs:
                self._cancelled_jobs.add(command.job)
                self._refuse_open_calls(command.job)

    def turn(self, wait: float) -> None:
        """Run the loop until a job pauses it or `wait` seconds pass, and then one blocking call."""
        if self._blocking_calls:
            wait = 0
        timer = self._loop.call_later(wait, self._loop.stop)
        self._loop.run_forever()
        timer.cancel()

        if self._blocking_calls:
            _execute(self._blocking_calls.popleft())
        if self._must_report_free and not self._blocking_calls:
            self._must_report_free = False
            # Through the loop, it follows the messages of the code that has just run.
            self._loop.call_soon(self._emit, Free())

    def close(self) -> None:
        """Cancel all jobs, and let them unwind."""
        for job in self._jobs.values():
            job.cancel()
        for _ in range(TURNS_TO_UNWIND * len(self._jobs)):
            self.turn(0)
        self._loop.close()

    def _emit(self, message: HostMessage) -> None:
        with self._send_lock:
            self._send(message)

    # Jobs

    def _start_job(self, start: Start) -> None:
        self._jobs[start.job] = self._loop.create_task(self._run_job(start))

    def _cancel_job(self, cancel: Cancel) -> None:
        job = self._jobs.get(cancel.job)
        if job is not None:
            # A job that was cancelled before its first step would end without sending `Done`.
            self._loop.call_soon(job.cancel)

    async def _run_job(self, start: Start) -> None:
        # Pause the loop as soon as this job waits, so that `turn` can report the host as free.
        self._must_report_free = True
        self._loop.stop()

        results: list[Score | Failure] | Failure
        try:
            if isinstance(start.request, TaskRequest):
                score = await self._run_task(start.job, start.function, start.request)
                results = score if isinstance(score, Failure) else [score]
            else:
                results = await self._run_reward(start.function, start.request)
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            # Neither `sys.exit` nor math-verify's timeout raises an Exception.
            results = Failure("error", user_traceback(error))

        del self._jobs[start.job]
        self._cancelled_jobs.discard(start.job)
        self._refuse_open_calls(start.job)
        if threads.any_stuck():
            self._emit(Retire())
        self._emit(Done(start.job, results))
        self._loop.stop()

    async def _run_reward(self, index: int, request: RewardRequest) -> list[Score | Failure]:
        signature = self.signatures[index]
        options = self._specs[index].options

        async def invoke(**arguments: Any) -> Any:
            call = partial(self._functions[index], **(arguments | options))
            if signature.is_async:
                returned = call()
            else:
                returned = await self._run_blocking(call)
            if inspect.isawaitable(returned):
                return await returned
            return returned

        return await call_reward(invoke, signature, request)

    async def _run_task(self, job: int, index: int, request: TaskRequest) -> Score | Failure:
        return await self._task_runner.run(
            task=partial(self._functions[index], **self._specs[index].options),
            is_async=self.signatures[index].is_async,
            request=request,
            ask=partial(self._ask, job),
        )

    def _run_blocking(self, function: Callable[[], Any]) -> asyncio.Future[Any]:
        """Pause the event loop so that `turn` calls `function`, and return its future result."""
        result = self._loop.create_future()
        self._blocking_calls.append(_BlockingCall(function, result))
        self._loop.stop()
        return result

    # Model calls, which may come from any thread

    def _ask(self, job: int, request: ChatRequest) -> Future[Reply]:
        # The id is unique beyond this process, so that a restarted job cannot get an old answer.
        call = uuid.uuid4().hex
        reply: Future[Reply] = Future()
        self._open_calls[call] = _OpenCall(job, reply, request.on_accepted)
        if job in self._cancelled_jobs or job not in self._jobs:
            self._refuse_open_calls(job)
        else:
            # A function cannot go to another process, so `Accepted` comes back in its place.
            self._emit(Chat(job, call, replace(request, on_accepted=None)))
            self._loop.call_soon_threadsafe(self._loop.stop)
        return reply

    def _accept(self, accepted: Accepted) -> None:
        open_call = self._open_calls.get(accepted.call)
        if open_call and open_call.on_accepted:
            open_call.on_accepted(accepted.prompt_tokens)

    def _answer(self, call: str, outcome: Outcome) -> None:
        # Either error means that nobody waits for this answer any more.
        with contextlib.suppress(KeyError, InvalidStateError):
            reply = self._open_calls.pop(call).reply
            if isinstance(outcome, Exception):
                reply.set_exception(outcome)
            else:
                reply.set_result(outcome)

    def _refuse_open_calls(self, job: int) -> None:
        for call, open_call in self._open_calls.copy().items():
            if open_call.job == job:
                self._answer(call, BadRequest("The episode has ended."))


def _load(spec: FunctionSpec) -> Callable[..., Any]:
    if spec.kind == "task":
        return load_task(spec.function)
    return load_function(spec.function, spec.kind)


def _execute(call: _BlockingCall) -> None:
    if call.result.cancelled():
        return
    try:
        call.result.set_result(call.function())
    except KeyboardInterrupt:
        raise
    except StopIteration as error:
        # A future refuses to hold this exception.
        call.result.set_exception(RuntimeError(repr(error)))
    except BaseException as error:
        call.result.set_exception(error)
