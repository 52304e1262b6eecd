"""Runs many rewards or tasks at once on one thread, on an event loop."""

import asyncio
import inspect
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

import greenlet

from treadle.errors import LimitReached
from treadle.tasks.episode import ChatRequest, Episode, Reply
from treadle.tasks.functions import load_function, user_traceback
from treadle.tasks.processes.protocol import Answer, Chat, Command, Done, Free, Program, Start, TaskRequest
from treadle.tasks.rewards.calling import Signature, call_reward
from treadle.tasks.rewards.scores import Failure, Score, to_score


class Host:
    def __init__(self, program: Program, emit: Callable[[Chat | Done | Free], None]) -> None:
        self._program, self._emit = program, emit
        self._functions = [load_function(function, program.key) for function in program.functions]
        self.signatures = [Signature.of(function) for function in self._functions]
        self._jobs: dict[int, asyncio.Task[None]] = {}
        self._calls: dict[str, asyncio.Future[Reply | LimitReached]] = {}

    def handle(self, command: Command) -> None:
        """Call this on the event loop."""
        loop = asyncio.get_running_loop()
        if isinstance(command, Start):
            self._jobs[command.job] = loop.create_task(self._run(command))
            loop.call_soon(self._emit, Free())  # runs once the job first lets go of the thread
        elif isinstance(command, Answer):
            if (call := self._calls.pop(command.call, None)) and not call.done():
                call.set_result(command.reply)
        elif job := self._jobs.get(command.job):
            job.cancel()

    async def _run(self, start: Start) -> None:
        function, signature = self._functions[start.function], self.signatures[start.function]
        results: list[Score | Failure] | Failure
        try:
            if isinstance(start.request, TaskRequest):
                results = [await self._play(start.job, function, signature, start.request)]
            else:
                results = await call_reward(function, signature, self._program.options[start.function], start.request)
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # sys.exit and math-verify's timeout are not Exceptions
            results = Failure("error", user_traceback(error))
        del self._jobs[start.job]
        self._emit(Done(start.job, results))

    async def _play(self, job: int, task: Any, signature: Signature, request: TaskRequest) -> Score | Failure:
        def ask(chat: ChatRequest) -> Any:
            reply, current = self._chat(job, chat), greenlet.getcurrent()
            return current.parent.switch(reply) if isinstance(current, _Plain) and current.parent else reply

        episode = Episode(ask, training=request.training)
        try:
            returned = (
                task(episode, request.row) if signature.is_async else await _Plain(task).play(episode, request.row)
            )
            if inspect.isawaitable(returned):
                returned = await returned
        except LimitReached as limit:
            returned = self._program.failure_reward
            episode.log(limit_reached=1, limit=str(limit))
        return to_score(returned, episode.logged)

    async def _chat(self, job: int, request: ChatRequest) -> Reply:
        call = uuid.uuid4().hex  # unique beyond this process, so that a retried job cannot get an old answer
        future = self._calls[call] = asyncio.get_running_loop().create_future()
        self._emit(Chat(job, call, request))
        try:
            reply = await future
        finally:
            self._calls.pop(call, None)
        if isinstance(reply, LimitReached):
            raise reply
        return reply


class _Plain(greenlet.greenlet):
    """Lets a plain `def` task wait for the model without a thread of its own, where signals would not work."""

    async def play(self, *arguments: Any) -> Any:
        waiting_for: Awaitable[Any] = self.switch(*arguments)
        while not self.dead:
            try:
                result = await waiting_for
            except BaseException as error:
                waiting_for = self.throw(type(error), error)
            else:
                waiting_for = self.switch(result)
        return waiting_for  # what a greenlet hands back last is its return value
