"""Runs many rewards or tasks at once on one thread."""

import asyncio
import contextlib
import inspect
import threading
import uuid
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import greenlet

from treadle.errors import BadRequest, LimitReached, UserError
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.command import Left
from treadle.tasks.episode import Episode
from treadle.tasks.functions import load_function, user_traceback
from treadle.tasks.mistakes import Mistake, reached_a_limit
from treadle.tasks.processes.protocol import (
    Answer,
    Cancel,
    Chat,
    Command,
    Done,
    Free,
    Outcome,
    Program,
    Retire,
    Start,
    TaskRequest,
)
from treadle.tasks.rewards.calling import RewardRequest, Signature, call_reward
from treadle.tasks.rewards.scores import Failure, Score, combine, plain, to_score, with_credit
from treadle.tasks.state import EpisodeState
from treadle.tasks.tools import threads

MOST_THREADS = 1024  # for tasks that hand a blocking client to asyncio.to_thread


class _PlainTask(greenlet.greenlet):
    """Lets a plain `def` task wait for the model without a thread of its own, where signals would not work."""


def _wait(coroutine: Coroutine[Any, Any, Reply]) -> Any:
    current = greenlet.getcurrent()
    if not isinstance(current, _PlainTask) or current.parent is None:
        return coroutine
    with contextlib.suppress(RuntimeError):
        asyncio.get_running_loop()
        coroutine.close()
        raise TypeError(
            "a plain task cannot call the model inside its own event loop; make it `async def`"
        )
    return current.parent.switch(coroutine)


def _no_gateway(_: Any) -> Any:
    raise UserError("The gateway cannot answer a task that runs inline. Remove inline.")


class Host:
    """`async` code runs on an event loop. Plain code runs between the loop's turns, so it may start a loop itself."""

    def __init__(
        self, program: Program, emit: Callable[[Chat | Done | Free | Retire], None]
    ) -> None:
        self._program, self._send, self._sending = program, emit, threading.Lock()
        self._functions = [load_function(entry.function, entry.key) for entry in program.entries]
        self.signatures = [Signature.of(function) for function in self._functions]
        self._loop = asyncio.new_event_loop()
        self._loop.set_default_executor(ThreadPoolExecutor(MOST_THREADS))
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._calls: dict[str, tuple[int, Future[Reply]]] = {}  # each with its job
        self._cancelled: set[int] = set()
        self._plain: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._owes_free = False

    def submit(self, command: Command) -> None:
        """From any thread. Answers go around the loop, which a task with a blocking client holds up."""
        if isinstance(command, Answer):
            self._answer(command.call, command.reply)
            return
        self._loop.call_soon_threadsafe(self._handle, command)
        if isinstance(command, Cancel) and command.job in self._jobs:
            self._cancelled.add(command.job)
            self._hang_up(command.job)

    def turn(self, wait: float) -> None:
        """Run the loop until a job has news or `wait` seconds have passed, then one piece of plain code."""
        timer = self._loop.call_later(0 if self._plain else wait, self._loop.stop)
        self._loop.run_forever()
        timer.cancel()
        if self._plain:
            call, result = self._plain.popleft()
            if not result.cancelled():
                try:
                    result.set_result(call())
                except KeyboardInterrupt:
                    raise
                except BaseException as error:  # a future takes no StopIteration
                    result.set_exception(
                        RuntimeError(repr(error)) if isinstance(error, StopIteration) else error
                    )
        if self._owes_free and not self._plain:
            self._owes_free = False
            self._loop.call_soon(self._emit, Free())  # after the news of the code that just ran

    def close(self) -> None:
        for job in self._jobs.values():
            job.cancel()
        for _ in range(4 * len(self._jobs)):  # enough turns for each to unwind
            self.turn(0)
        self._loop.close()

    def _handle(self, command: Command) -> None:
        if isinstance(command, Start):
            self._jobs[command.job] = self._loop.create_task(self._run(command))
        elif job := self._jobs.get(command.job):
            self._loop.call_soon(job.cancel)  # after its first step, or it would end without a word

    def _emit(self, news: Chat | Done | Free | Retire) -> None:
        with self._sending:
            self._send(news)

    def _between_turns(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        self._plain.append((call, result := self._loop.create_future()))
        self._loop.stop()
        return result

    async def _run(self, start: Start) -> None:
        self._owes_free = True
        self._loop.stop()
        results: list[Score | Failure] | Failure
        try:
            if isinstance(start.request, TaskRequest):
                results = [await self._play(start.job, start.function, start.request)]
            else:
                results = await self._reward(start.function, start.request)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and math-verify's timeout are not Exceptions
            results = Failure("error", user_traceback(error))
        del self._jobs[start.job]
        self._cancelled.discard(start.job)
        self._hang_up(start.job)
        if threads.any_stuck():
            self._emit(Retire())
        self._emit(Done(start.job, results))
        self._loop.stop()

    async def _reward(self, index: int, request: RewardRequest) -> list[Score | Failure]:
        signature = self.signatures[index]

        async def invoke(**arguments: Any) -> Any:
            call = partial(
                self._functions[index], **arguments | self._program.entries[index].options
            )
            return await _awaited(call() if signature.is_async else await self._between_turns(call))

        return await call_reward(invoke, signature, request)

    async def _play(self, job: int, index: int, request: TaskRequest) -> Score | Failure:
        ask, listen = partial(self._ask, job), self._program.listen or _no_gateway
        async with contextlib.AsyncExitStack() as resources:
            state = EpisodeState(ask, listen, _wait, resources, request.turn_limit)
            episode = Episode(state, training=request.training)
            call = partial(
                self._functions[index], episode, request.row, **self._program.entries[index].options
            )
            try:
                returned = await _awaited(
                    call() if self.signatures[index].is_async else await self._play_plain(call)
                )
            except Exception as error:
                mistake = state.mistake
                if _is_infrastructure(error) or not (
                    reached_a_limit(error) or (mistake and mistake.explains(error))
                ):
                    raise
                returned = request.scorer.failure_reward
                raised = None if isinstance(error, LimitReached) else user_traceback(error)
                episode.log(
                    limit_reached=1, limit=mistake.kind if mistake else str(error), raised=raised
                )
            turns = state.turns()  # before the rewards take their time
            if isinstance(returned, Left):
                score = await self._judge(request, returned, state.mistake)
            else:
                score = to_score(returned, {})
        if isinstance(score, Score):
            score = replace(score, logged=score.logged | plain(state.logged))
        return with_credit(score, turns, state.role_rewards)

    async def _judge(
        self, request: TaskRequest, left: Left, mistake: Mistake | None
    ) -> Score | Failure:
        assert request.judging
        scorer, judging = request.scorer, left.shown_to(request.judging)
        is_judged = any("exit_code" in self.signatures[index].names for index in scorer.rewards)
        if left.exit_code and not (is_judged or (mistake and mistake.explains_exit(left.stderr))):
            problem = f"the command exited with status {left.exit_code}; a reward that takes exit_code would judge that"
            return Failure("error", f"{problem}.\n{left.stderr[-2000:].strip()}")
        results = [(await self._reward(index, judging))[0] for index in scorer.rewards]
        return combine(scorer.names, scorer.weights, results)

    async def _play_plain(self, call: Callable[[], Any]) -> Any:
        task = _PlainTask(call)
        handed_back = await self._between_turns(
            task.switch
        )  # a model call to wait for; at last, the result
        while not task.dead:
            try:
                resume = partial(task.switch, await handed_back)
            except BaseException as error:
                resume = partial(task.throw, type(error), error)
            handed_back = await self._between_turns(resume)
        return handed_back

    def _ask(self, job: int, request: ChatRequest) -> Future[Reply]:
        call = (
            uuid.uuid4().hex
        )  # unique beyond this process, so that a retried job cannot get an old answer
        self._calls[call] = job, (future := Future[Reply]())
        if job in self._cancelled or job not in self._jobs:
            self._hang_up(job)
        else:
            self._emit(Chat(job, call, request))
            self._loop.call_soon_threadsafe(self._loop.stop)
        return future

    def _answer(self, call: str, outcome: Outcome) -> None:
        with contextlib.suppress(KeyError, InvalidStateError):  # nobody waits for it any more
            _, future = self._calls.pop(call)
            future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(
                outcome
            )

    def _hang_up(self, job: int) -> None:
        for call, (owner, _) in self._calls.copy().items():
            if owner == job:
                self._answer(call, BadRequest("The episode has ended."))


def _is_infrastructure(error: Exception) -> bool:
    """Whatever the policy did before. Each HTTP client has a class of its own for a failed connection."""
    return isinstance(error, UserError) or any(
        "Connect" in kind.__name__ for kind in type(error).__mro__
    )


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
