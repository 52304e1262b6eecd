"""One row's episodes in progress: single replies that rewards score, or runs of a task."""

import itertools
from collections.abc import Callable
from functools import partial

from treadle.errors import BadRequest, LimitReached
from treadle.lm.recorder import Recorder
from treadle.lm.samplers import Sampler, Then
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.data.examples import Example
from treadle.tasks.processes.protocol import Answer, Cancel, Chat, Done, Event, Outcome, Restarted, Start, TaskRequest
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode

PROBE_CHAT = ChatRequest("hello", max_tokens=4)


class Switchboard:
    """Routes what the sampler and the user's code finish back to whoever asked."""

    def __init__(self, sampler: Sampler, code: UserCode) -> None:
        self.sampler, self.code, self._job_ids = sampler, code, itertools.count()
        self.jobs: dict[int, tuple[Recorder, Callable[[Event], None]]] = {}

    def ask(self, recorder: Recorder, chat: ChatRequest, then: Then) -> None:
        def hear(outcome: Outcome) -> None:
            if not isinstance(outcome, Reply):
                recorder.hear_refusal(outcome)
            then(outcome)

        try:
            self.sampler.ask(recorder, chat, hear)
        except (BadRequest, LimitReached) as refusal:
            hear(refusal)

    def run(
        self, recorder: Recorder, function: int, request: RewardRequest | TaskRequest, on: Callable[[Event], None]
    ) -> None:
        job = next(self._job_ids)
        self.jobs[job] = (recorder, on)
        self.code.pool.send(Start(job, function, request))

    def turn(self, wait: float) -> None:
        """Step the sampler. With nothing to sample, wait for the user's code."""
        wait = wait if self.jobs and not self.sampler.busy else 0
        self.sampler.step()
        for event in self.code.pool.poll(wait):
            if job := self.jobs.pop(event.job, None) if isinstance(event, Done) else self.jobs.get(event.job):
                job[1](event)

    def stop(self, recorder: Recorder) -> int:
        """And say how many tokens its unfinished calls had."""
        for job in [job for job, (owner, _) in self.jobs.items() if owner is recorder]:
            del self.jobs[job]
            self.code.pool.send(Cancel(job))
        return self.sampler.stop(recorder)


def start_probe(board: Switchboard, recorder: Recorder) -> None:
    """A few tokens, without the user's code."""
    board.ask(recorder, PROBE_CHAT, lambda _: recorder.finish(Score(0.0)))


class RewardRollout:
    """Each reply goes to the rewards as it ends; a reward that takes a batch waits for the whole group."""

    def __init__(self, board: Switchboard, recorders: list[Recorder], example: Example, step: int, total_steps: int):
        self._board, self._recorders, self._scorer = board, recorders, board.code.scorers[example.task]
        self._request = lambda members: RewardRequest(example, [self._replies[m] for m in members], step, total_steps)
        self._replies: dict[int, Completion] = {}
        self._results: list[dict[int, Score | Failure]] = [{} for _ in recorders]  # by member, then by reward
        for member, recorder in enumerate(recorders):
            board.ask(recorder, ChatRequest(example.prompt), partial(self._replied, member))

    def _replied(self, member: int, reply: Outcome) -> None:
        recorder, signatures = self._recorders[member], self._board.code.pool.signatures
        if isinstance(reply, Reply):
            self._replies[member] = Completion(reply, recorder.trajectory.calls[0].tokens)
        else:
            recorder.finish(Failure("error", str(reply)))
        all_in = all(other in self._replies or own.done for other, own in enumerate(self._recorders))
        for function in self._scorer.rewards:
            if signatures[function].takes_batch:
                members = sorted(self._replies) if all_in else []
            else:
                members = [member] if member in self._replies else []
            if members:
                self._board.run(recorder, function, self._request(members), partial(self._scored, function, members))

    def _scored(self, function: int, members: list[int], event: Event) -> None:
        if not isinstance(event, Done):
            return
        scorer = self._scorer
        for index, member in enumerate(members):
            results = self._results[member]
            results[function] = event.results if isinstance(event.results, Failure) else event.results[index]
            if len(results) == len(scorer.rewards):
                ordered = [results[own] for own in scorer.rewards]
                self._recorders[member].finish(combine(scorer.names, scorer.weights, ordered))


class TaskRollout:
    """One episode of a task, which decides for itself when to call the model."""

    def __init__(self, board: Switchboard, recorder: Recorder, request: TaskRequest) -> None:
        assert request.scorer.task is not None
        self._board, self._recorder = board, recorder
        board.run(recorder, request.scorer.task, request, self._hear)

    def _hear(self, event: Event) -> None:
        board, recorder = self._board, self._recorder
        if isinstance(event, Chat):
            board.ask(recorder, event.request, lambda reply: board.code.pool.send(Answer(event.job, event.call, reply)))
            return
        board.sampler.stop(recorder)  # calls that the task no longer waits for
        if isinstance(event, Restarted):
            recorder.restart()
        else:
            recorder.finish(event.results if isinstance(event.results, Failure) else event.results[0])
