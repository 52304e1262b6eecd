"""Runs many rewards or tasks at once on one thread."""

import asyncio
import contextlib
import inspect
import uuid
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import greenlet

from treadle.errors import LimitReached
from treadle.tasks.episode import ChatRequest, Episode, Reply
from treadle.tasks.functions import load_function, user_traceback
from treadle.tasks.processes.protocol import Answer, Chat, Command, Done, Free, Program, Start, TaskRequest
from treadle.tasks.rewards.calling import Signature, call_reward
from treadle.tasks.rewards.scores import Failure, Score, to_score


class _PlainTask(greenlet.greenlet):
    """Lets a plain `def` task wait for the model without a thread of its own, where signals would not work."""


class Host:
    """`async` code runs on an event loop. Plain code runs between the loop's turns, so it may start a loop itself."""

    def __init__(self, program: Program, emit: Callable[[Chat | Done | Free], None]) -> None:
        self._program, self._emit = program, emit
        self._functions = [load_function(function, program.key) for function in program.functions]
        self.signatures = [Signature.of(function) for function in self._functions]
        self._loop = asyncio.new_event_loop()
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._calls: dict[str, asyncio.Future[Reply | LimitReached]] = {}
        self._plain: deque[tuple[Callable[[], Any], asyncio.Future[Any]]] = deque()
        self._owes_free = False

    def submit(self, command: Command) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._handle, command)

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
                    result.set_exception(RuntimeError(repr(error)) if isinstance(error, StopIteration) else error)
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
        elif isinstance(command, Answer):
            if (call := self._calls.pop(command.call, None)) and not call.done():
                call.set_result(command.reply)
        elif job := self._jobs.get(command.job):
            job.cancel()

    def _tell(self, news: Chat | Done) -> None:
        self._emit(news)
        self._loop.stop()

    def _between_turns(self, call: Callable[[], Any]) -> asyncio.Future[Any]:
        self._plain.append((call, result := self._loop.create_future()))
        self._loop.stop()
        return result

    async def _run(self, start: Start) -> None:
        function, signature = self._functions[start.function], self.signatures[start.function]
        self._owes_free = True
        self._loop.stop()

        async def invoke(**arguments: Any) -> Any:
            call = partial(function, **arguments | self._program.options[start.function])
            return await _awaited(call() if signature.is_async else await self._between_turns(call))

        results: list[Score | Failure] | Failure
        try:
            if isinstance(start.request, TaskRequest):
                results = [await self._play(start.job, function, signature, start.request)]
            else:
                results = await call_reward(invoke, signature, start.request)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and math-verify's timeout are not Exceptions
            results = Failure("error", user_traceback(error))
        del self._jobs[start.job]
        self._tell(Done(start.job, results))

    async def _play(self, job: int, task: Any, signature: Signature, request: TaskRequest) -> Score | Failure:
        episode = Episode(partial(self._ask, job), training=request.training)
        call = partial(task, episode, request.row)
        try:
            returned = await _awaited(call() if signature.is_async else await self._play_plain(call))
        except LimitReached as limit:
            returned = self._program.failure_reward
            episode.log(limit_reached=1, limit=str(limit))
        return to_score(returned, episode.logged)

    async def _play_plain(self, call: Callable[[], Any]) -> Any:
        task = _PlainTask(call)
        handed_back = await self._between_turns(task.switch)  # a model call to wait for; at last, the result
        while not task.dead:
            try:
                resume = partial(task.switch, await handed_back)
            except BaseException as error:
                resume = partial(task.throw, type(error), error)
            handed_back = await self._between_turns(resume)
        return handed_back

    def _ask(self, job: int, request: ChatRequest) -> Any:
        current = greenlet.getcurrent()
        if not isinstance(current, _PlainTask) or current.parent is None:
            return self._chat(job, request)
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            raise TypeError("a plain task cannot call episode.chat inside its own event loop; make it `async def`")
        return current.parent.switch(self._chat(job, request))

    async def _chat(self, job: int, request: ChatRequest) -> Reply:
        call = uuid.uuid4().hex  # unique beyond this process, so that a retried job cannot get an old answer
        future = self._calls[call] = self._loop.create_future()
        self._tell(Chat(job, call, request))
        try:
            reply = await future
        finally:
            self._calls.pop(call, None)
        if isinstance(reply, LimitReached):
            raise reply
        return reply


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value
