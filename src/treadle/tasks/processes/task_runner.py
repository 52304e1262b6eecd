"""Runs one episode of a task within a host, and turns what it returns or raises into a score."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import greenlet

from treadle.errors import EpisodeFailed, LimitReached, UserError
from treadle.tasks.chat import Ask, Listen, Reply
from treadle.tasks.commands.task import STDERR_SHOWN_CHARACTERS, CommandResult
from treadle.tasks.data.rows import Row
from treadle.tasks.episode import Episode
from treadle.tasks.events.kinds import Stop
from treadle.tasks.events.log import Events
from treadle.tasks.events.scoring import add_events
from treadle.tasks.functions import user_traceback
from treadle.tasks.mistakes import Mistake, is_caused_by_policy
from treadle.tasks.processes.protocol import TaskRequest
from treadle.tasks.rewards.calling import RewardRequest, Signature
from treadle.tasks.rewards.scores import (
    Failure,
    Score,
    add_turn_and_role_rewards,
    combine,
    to_loggable,
    to_score,
)
from treadle.tasks.state import EpisodeState


class TaskRunner:
    """Calls tasks with a new `Episode`. The host lends it the means to call other user code."""

    def __init__(
        self,
        *,
        signatures: Sequence[Signature],
        listen: Listen | None,
        run_reward: Callable[[int, RewardRequest], Awaitable[list[Score | Failure]]],
        run_blocking: Callable[[Callable[[], Any]], Awaitable[Any]],
    ) -> None:
        self._signatures = signatures
        self._listen = listen or _refuse_to_listen
        self._run_reward = run_reward
        self._run_blocking = run_blocking

    async def run(
        self, *, task: Callable[..., Any], is_async: bool, request: TaskRequest, ask: Ask
    ) -> Score | Failure:
        """Run `task(episode, row)`. An error that the policy did not cause is a failure."""
        async with AsyncExitStack() as resources:
            state = EpisodeState(
                ask=ask,
                listen=self._listen,
                wait=_wait_if_synchronous,
                resources=resources,
                turn_limit=request.turn_limit,
            )
            try:
                score = await self._play(task, is_async, request, state)
            except EpisodeFailed as error:
                score = Failure(error.reason, str(error))
            except (Exception, asyncio.CancelledError) as error:
                # A task that has timed out is cancelled, and its events show where it was stuck.
                score = Failure("error", user_traceback(error))

        if isinstance(score, Score):
            score = replace(score, logged=score.logged | to_loggable(state.logged))
        return add_events(score, state.log)

    async def _play(
        self, task: Callable[..., Any], is_async: bool, request: TaskRequest, state: EpisodeState
    ) -> Score | Failure:
        episode = Episode(state, training=request.training)
        try:
            returned = await self._call(partial(task, episode, request.row), is_async)
        except Exception as error:
            if not is_caused_by_policy(error, state.mistake):
                _record_stop(state, "error")
                raise
            _record_stop(state, "limit")
            _log_policy_error(episode, error, state.mistake)
            returned = request.reward_spec.failure_reward
        else:
            has_crashed = isinstance(returned, CommandResult) and returned.exit_code != 0
            _record_stop(state, "error" if has_crashed else "finished")

        # The last turn ends here, so that it does not include the time that rewards take.
        turns = state.turns()
        if isinstance(returned, CommandResult):
            score = await self._score_command(request, returned, state)
        else:
            score = to_score(returned, {})
        return add_turn_and_role_rewards(score, turns, state.role_rewards)

    async def _call(self, task: Callable[[], Any], is_async: bool) -> Any:
        if is_async:
            returned = task()
        else:
            returned = await self._call_synchronous(task)
        if inspect.isawaitable(returned):
            return await returned
        return returned

    async def _call_synchronous(self, task: Callable[[], Any]) -> Any:
        """Run a `def` task piece by piece, and await each of its model calls in between."""
        task_greenlet = _TaskGreenlet(task)
        # This is a model call to wait for while the greenlet lives, and then the task's result.
        yielded = await self._run_blocking(task_greenlet.switch)
        while not task_greenlet.dead:
            try:
                reply = await yielded
                resume = partial(task_greenlet.switch, reply)
            except BaseException as error:
                resume = partial(task_greenlet.throw, type(error), error)
            yielded = await self._run_blocking(resume)
        return yielded

    async def _score_command(
        self, request: TaskRequest, result: CommandResult, state: EpisodeState
    ) -> Score | Failure:
        """Give the result of an agent's command line to the rewards, unless the agent crashed."""
        assert request.reward_request is not None
        spec = request.reward_spec
        mistake = state.mistake
        if result.exit_code != 0:
            is_scored = any("exit_code" in self._signatures[index].names for index in spec.rewards)
            if not (is_scored or (mistake and mistake.explains_exit(result.stderr))):
                return Failure(
                    "error",
                    f"the command exited with status {result.exit_code}; "
                    "a reward that takes exit_code would judge that.\n"
                    f"{result.stderr[-STDERR_SHOWN_CHARACTERS:].strip()}",
                )

        reward_request = result.added_to(request.reward_request)
        scores = []
        for index in spec.rewards:
            own_request = reward_request
            if "events" in self._signatures[index].names:
                own_request = _with_events(reward_request, Events(state.log))
            scores += await self._run_reward(index, own_request)
        return combine(spec.names, spec.weights, scores)


class _TaskGreenlet(greenlet.greenlet):
    """The stack of a task that is not `async`, which is set aside while it waits for the model.

    A thread would do that too, but signals work only on the main thread.
    """


def _wait_if_synchronous(model_call: Coroutine[Any, Any, Reply]) -> Any:
    """Return the reply in a `def` task. Anywhere else, return the coroutine, to be awaited."""
    current = greenlet.getcurrent()
    if not isinstance(current, _TaskGreenlet) or current.parent is None:
        return model_call
    if is_in_event_loop():
        model_call.close()
        raise TypeError(
            "a plain task cannot call the model inside its own event loop; make it `async def`"
        )
    return current.parent.switch(model_call)


def is_in_event_loop() -> bool:
    """Say whether an event loop is running on this thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def _with_events(request: RewardRequest, events: Events) -> RewardRequest:
    """Offer the events to a reward as a column, unless the row has one of that name."""
    if "events" in request.example.row:
        return request
    row = Row(request.example.row | {"events": events})
    return replace(request, example=replace(request.example, row=row))


def _record_stop(state: EpisodeState, reason: str) -> None:
    last_call = state.replies[-1].index if state.replies else None
    state.log.add(Stop, "", last_call, of="episode", reason=reason)


def _log_policy_error(episode: Episode, error: Exception, mistake: Mistake | None) -> None:
    limit = mistake.kind if mistake else str(error)
    raised = None
    if not isinstance(error, LimitReached):
        raised = user_traceback(error)
    episode.log(limit_reached=1, limit=limit, raised=raised)


def _refuse_to_listen(ask: Ask) -> NoReturn:
    raise UserError("The gateway cannot answer a task that runs inline. Remove inline.")
