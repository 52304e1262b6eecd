"""One row's episodes in progress: single replies that rewards score, or runs of a task."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from treadle.errors import LimitReached
from treadle.lm.engine.requests import Engine, Generation, Request
from treadle.lm.recorder import PromptTooLong, Recorder
from treadle.lm.rendering import CannotRender, Rendered
from treadle.tasks.data.examples import Example
from treadle.tasks.episode import ChatRequest, Reply
from treadle.tasks.processes.protocol import Answer, Cancel, Chat, Done, Event, Restarted, Start, TaskRequest
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode

PROBE_CHAT = ChatRequest("hello", max_tokens=4)


@dataclass
class Switchboard:
    """Routes what the engine and the user's code finish back to whoever asked."""

    engine: Engine
    code: UserCode
    held: dict[Recorder, list[tuple[Request, Callable[[Generation], object]]]] = field(default_factory=dict)
    generations: dict[Generation, tuple[Recorder, Callable[[Generation], object]]] = field(default_factory=dict)
    jobs: dict[int, tuple[Recorder, Callable[[Event], None]]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._job_ids = itertools.count()

    def sample(self, recorder: Recorder, chat: ChatRequest, prompt: Rendered, then: Callable[[Reply], None]) -> None:
        """The request is held until it is released."""
        request = recorder.request(chat, prompt)
        self.held.setdefault(recorder, []).append((request, lambda done: then(recorder.record(chat, prompt, done))))

    def release(self, recorder: Recorder) -> None:
        """Give an episode's oldest held request to the engine."""
        request, listener = self.held[recorder].pop(0)
        if not self.held[recorder]:
            del self.held[recorder]
        self.generations[self.engine.generate(request)] = (recorder, listener)

    def run(
        self, recorder: Recorder, function: int, request: RewardRequest | TaskRequest, on: Callable[[Event], None]
    ) -> None:
        job = next(self._job_ids)
        self.jobs[job] = (recorder, on)
        self.code.pool.send(Start(job, function, request))

    def turn(self, wait: float) -> None:
        """Step the engine. With nothing to sample, wait for the user's code."""
        wait = wait if self.jobs and not self.engine.busy else 0
        for generation in self.engine.step():
            if listener := self.generations.pop(generation, None):
                listener[1](generation)
        for event in self.code.pool.poll(wait):
            if job := self.jobs.pop(event.job, None) if isinstance(event, Done) else self.jobs.get(event.job):
                job[1](event)

    def unfinished(self, recorder: Recorder) -> list[Generation]:
        return [generation for generation, (owner, _) in self.generations.items() if owner is recorder]

    def stop_sampling(self, recorder: Recorder) -> None:
        self.held.pop(recorder, None)
        for generation in self.unfinished(recorder):
            del self.generations[generation]
            self.engine.abort(generation)

    def stop(self, recorder: Recorder) -> None:
        self.stop_sampling(recorder)
        for job in [job for job, (owner, _) in self.jobs.items() if owner is recorder]:
            del self.jobs[job]
            self.code.pool.send(Cancel(job))


def refusal(error: PromptTooLong | CannotRender) -> Failure:
    if isinstance(error, PromptTooLong):
        return Failure("prompt_too_long", f"the prompt {error}. Shorten it, raise max_context or choose another model")
    return Failure("bad_prompt", f"the prompt {error}")


def start_probe(board: Switchboard, recorder: Recorder) -> None:
    """A few tokens, without the user's code."""
    try:
        prompt = recorder.render(PROBE_CHAT.prompt)
    except (PromptTooLong, CannotRender) as error:
        recorder.finish(refusal(error))
    else:
        board.sample(recorder, PROBE_CHAT, prompt, lambda _: recorder.finish(Score(0.0)))


class RewardRollout:
    """Each reply goes to the rewards as it ends; a reward that takes a batch waits for the whole group."""

    def __init__(self, board: Switchboard, recorders: list[Recorder], example: Example, step: int, total_steps: int):
        self._board, self._recorders = board, recorders
        self._request = lambda members: RewardRequest(example, [self._replies[m] for m in members], step, total_steps)
        self._replies: dict[int, Completion] = {}
        self._results: list[dict[int, Score | Failure]] = [{} for _ in recorders]  # by member, then by reward
        try:
            prompt = recorders[0].render(example.prompt)
        except (PromptTooLong, CannotRender) as error:
            for recorder in recorders:
                recorder.finish(refusal(error))
            return
        for member, recorder in enumerate(recorders):
            board.sample(recorder, ChatRequest(example.prompt), prompt, partial(self._replied, member))

    def _replied(self, member: int, reply: Reply) -> None:
        recorder = self._recorders[member]
        self._replies[member] = Completion(reply, recorder.trajectory.calls[0].tokens)
        for function, signature in enumerate(self._board.code.pool.signatures):
            members = list(range(len(self._recorders))) if signature.takes_batch else [member]
            if all(other in self._replies for other in members):
                self._board.run(recorder, function, self._request(members), partial(self._scored, function, members))

    def _scored(self, function: int, members: list[int], event: Event) -> None:
        if not isinstance(event, Done):
            return
        code = self._board.code
        for index, member in enumerate(members):
            results = self._results[member]
            results[function] = event.results if isinstance(event.results, Failure) else event.results[index]
            if len(results) == len(code.names):
                self._recorders[member].finish(combine(code.names, code.weights, [results[f] for f in sorted(results)]))


class TaskRollout:
    """One episode of a task, which decides for itself when to call the model."""

    def __init__(self, board: Switchboard, recorder: Recorder, request: TaskRequest) -> None:
        self._board, self._recorder = board, recorder
        board.run(recorder, 0, request, self._hear)

    def _hear(self, event: Event) -> None:
        if isinstance(event, Chat):
            self._chat(event)
            return
        self._board.stop_sampling(self._recorder)  # calls that the task no longer waits for
        if isinstance(event, Restarted):
            self._recorder.restart()
        else:
            self._recorder.finish(event.results if isinstance(event.results, Failure) else event.results[0])

    def _chat(self, chat: Chat) -> None:
        def answer(reply: Reply | LimitReached) -> None:
            self._board.code.pool.send(Answer(chat.job, chat.call, reply))

        try:
            self._board.sample(self._recorder, chat.request, self._recorder.render(chat.request.prompt), answer)
        except LimitReached as limit:
            answer(limit)
        except (PromptTooLong, CannotRender) as error:
            self._board.stop(self._recorder)
            self._recorder.finish(refusal(error))
