"""Connects episodes with the two things that they wait for: the sampler, and the user's code.

Episodes are coroutines, and run without an event loop. One runs until it awaits a `Pending` that
has no value, and goes on inside the call that gives it one. So nothing depends on threads or
timing, and a worker can run in a program that has an asyncio loop of its own, such as a notebook.
"""

import itertools
from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeVar

from treadle.errors import BadRequest, LimitReached
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import Sampler
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.processes.protocol import Cancel, Done, Event, Outcome, Start, TaskRequest
from treadle.tasks.rewards.calling import RewardRequest
from treadle.tasks.scoring import UserCode

T = TypeVar("T")


class Pending(Generic[T]):
    """A value that will arrive later. Any number of coroutines can await it."""

    def __init__(self) -> None:
        self._has_value = False
        self._value: T
        self._waiting: list[Coroutine[Any, None, None]] = []

    def resolve(self, value: T) -> None:
        """Set the value, and run each coroutine that awaits it until that has to wait again."""
        self._value = value
        self._has_value = True
        while self._waiting:
            run(self._waiting.pop(0))

    def __await__(self) -> Generator["Pending[T]", None, T]:
        if not self._has_value:
            yield self
        return self._value

    def add_waiter(self, coroutine: Coroutine[Any, None, None]) -> None:
        """Remember a coroutine that has stopped at this value."""
        self._waiting.append(coroutine)


def run(coroutine: Coroutine[Any, None, None]) -> None:
    """Run a coroutine until it ends or has to wait.

    To cancel it, see that its `Pending` is never resolved, and close it. The two refer to each
    other, so they would otherwise stay in memory until the garbage collector runs.
    """
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        return
    awaited.add_waiter(coroutine)


class Job:
    """One call of a reward or a task, which runs in another process."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.done: Pending[Done] = Pending()
        # Only a task has events before it is done, such as its calls to the model.
        self.next_event: Pending[Event] = Pending()

    def deliver(self, event: Event) -> None:
        """Pass an event on to the coroutines that await it."""
        awaited = self.next_event
        self.next_event = Pending()
        awaited.resolve(event)
        if isinstance(event, Done):
            self.done.resolve(event)


class RequestRouter:
    """Sends out episodes' requests, and resumes each episode when its answer has arrived."""

    def __init__(self, sampler: Sampler, code: UserCode) -> None:
        self.sampler = sampler
        self.code = code
        self.jobs: dict[int, Job] = {}
        self._job_ids = itertools.count()

    async def generate(self, recorder: Recorder, chat: ChatRequest) -> Outcome:
        """Return the model's reply, or the error that says why there is none."""
        pending: Pending[Outcome] = Pending()
        try:
            self.sampler.ask(recorder, chat, on_reply=pending.resolve)
        except (BadRequest, LimitReached) as refusal:
            pending.resolve(refusal)
        outcome = await pending
        if not isinstance(outcome, Reply):
            recorder.record_refusal(outcome)
        return outcome

    def start_job(
        self, recorder: Recorder, function: int, request: RewardRequest | TaskRequest
    ) -> Job:
        """Start one of the user's functions for an episode, without waiting for it."""
        job_id = next(self._job_ids)
        job = Job(recorder)
        self.jobs[job_id] = job
        self.code.pool.send(Start(job_id, function, request))
        return job

    def step(self, wait_seconds: float) -> None:
        """Let the sampler take one step, and then take in what the user's code has done.

        It waits only if there is nothing to sample and some of the user's code is running.
        """
        if self.sampler.busy or not self.jobs:
            wait_seconds = 0
        self.sampler.step()
        for event in self.code.pool.poll(wait_seconds):
            job = self.jobs.get(event.job)
            if job is None:
                continue  # it was cancelled
            if isinstance(event, Done):
                del self.jobs[event.job]
            job.deliver(event)

    def cancel(self, recorder: Recorder) -> int:
        """Stop all that an episode waits for, and return the tokens of its unfinished calls."""
        for job_id, job in list(self.jobs.items()):
            if job.recorder is recorder:
                del self.jobs[job_id]
                self.code.pool.send(Cancel(job_id))
        return self.sampler.stop(recorder)
