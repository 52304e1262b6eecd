"""One row's episodes in progress: single replies that rewards score, or runs of a task."""

import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

from treadle.errors import BadRequest, LimitReached
from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.sampler import Callback, Sampler, assistant_message, conversation
from treadle.lm.rollout.specs import EpisodeSpec, GroupSpec
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.data.calls import with_calls
from treadle.tasks.messages import Prompt, followed_by
from treadle.tasks.processes.protocol import (
    Answer,
    Cancel,
    Chat,
    Done,
    Event,
    Outcome,
    Restarted,
    Start,
    TaskRequest,
)
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode

PROBE_CHAT = ChatRequest("hello", max_tokens=4)
FIRST_QUESTION, LAST_QUESTION = "First answer only this:", "Now answer the original question."


class RequestRouter:
    """Routes what the sampler and the user's code finish back to whoever asked."""

    def __init__(self, sampler: Sampler, code: UserCode) -> None:
        self.sampler, self.code, self._job_ids = sampler, code, itertools.count()
        self.jobs: dict[int, tuple[Recorder, Callable[[Event], None]]] = {}

    def ask(self, recorder: Recorder, chat: ChatRequest, then: Callback) -> None:
        def observe(outcome: Outcome) -> None:
            if not isinstance(outcome, Reply):
                recorder.hear_refusal(outcome)
            then(outcome)

        try:
            self.sampler.ask(recorder, chat, observe)
        except (BadRequest, LimitReached) as refusal:
            observe(refusal)

    def run(
        self,
        recorder: Recorder,
        function: int,
        request: RewardRequest | TaskRequest,
        on: Callable[[Event], None],
    ) -> None:
        job = next(self._job_ids)
        self.jobs[job] = (recorder, on)
        self.code.pool.send(Start(job, function, request))

    def turn(self, wait: float) -> None:
        """Step the sampler. With nothing to sample, wait for the user's code."""
        wait = wait if self.jobs and not self.sampler.busy else 0
        self.sampler.step()
        for event in self.code.pool.poll(wait):
            if (
                job := self.jobs.pop(event.job, None)
                if isinstance(event, Done)
                else self.jobs.get(event.job)
            ):
                job[1](event)

    def stop(self, recorder: Recorder) -> int:
        """And say how many tokens its unfinished calls had."""
        for job in [job for job, (owner, _) in self.jobs.items() if owner is recorder]:
            del self.jobs[job]
            self.code.pool.send(Cancel(job))
        return self.sampler.stop(recorder)


def start_probe(board: RequestRouter, recorder: Recorder, role: str) -> None:
    """A few tokens, without the user's code."""
    board.ask(recorder, replace(PROBE_CHAT, role=role), lambda _: recorder.finish(Score(0.0)))


class RewardRollout:
    """Each reply goes to the rewards as it ends; a reward that takes a batch waits for the whole group."""

    def __init__(
        self,
        board: RequestRouter,
        members: Mapping[Recorder, EpisodeSpec],
        judging: RewardRequest,
        finish: Callable[[Recorder, Score | Failure], None] = Recorder.finish,
    ) -> None:
        self._board, self._judging, self._finish = board, judging, finish
        self._scorer = board.code.scorers[judging.example.task]
        self._replies: dict[Recorder, Completion] = {}
        self._results: dict[Recorder, dict[int, Score | Failure]] = {
            recorder: {} for recorder in members
        }  # by reward
        for recorder, member in members.items():
            chat = replace(
                judging.example.chat(followed_by(judging.example.prompt, member.hint)),
                lead=member.lead,
            )
            board.ask(recorder, chat, partial(self._replied, recorder, member))

    def _replied(self, recorder: Recorder, member: EpisodeSpec, reply: Outcome) -> None:
        if not isinstance(reply, Reply):
            self._finish(recorder, Failure("error", str(reply)))
        else:
            if member.hint or member.lead:  # rewards judge the whole answer to the row's own prompt
                text = member.lead + reply.text
                messages = conversation(
                    self._judging.example.chat(), assistant_message(text, reply.tool_calls)
                )
                reply = replace(reply, text=text, messages=messages)
            if reply.tool_calls:  # nothing runs them here, so they are part of what is judged
                written = reply.text_with_calls and member.lead + reply.text_with_calls
                reply = replace(reply, text=written or with_calls(reply.text, reply.tool_calls))
            self._replies[recorder] = Completion(reply, recorder.trajectory.calls[-1].tokens)
        all_in = all(other in self._replies or other.done for other in self._results)
        for function in self._scorer.rewards:
            takes_batch = self._board.code.pool.signatures[function].takes_batch
            due = (self._results if all_in else []) if takes_batch else [recorder]
            if judged := [own for own in due if own in self._replies]:
                request = replace(self._judging, completions=[self._replies[own] for own in judged])
                self._board.run(
                    recorder, function, request, partial(self._scored, function, judged)
                )

    def _scored(self, function: int, judged: list[Recorder], event: Event) -> None:
        if not isinstance(event, Done):
            return
        scorer = self._scorer
        for index, recorder in enumerate(judged):
            results = self._results[recorder]
            results[function] = (
                event.results if isinstance(event.results, Failure) else event.results[index]
            )
            if len(results) == len(scorer.rewards):
                self._finish(
                    recorder,
                    combine(scorer.names, scorer.weights, [results[own] for own in scorer.rewards]),
                )


class ChainRollout:
    """One episode that is asked a row's sub-questions in turn, and then the row's own, until an answer is wrong.

    The row's rewards judge each answer. The episode's reward is the share of the chain that it got through.
    """

    def __init__(
        self, board: RequestRouter, recorder: Recorder, judging: RewardRequest, brief: GroupSpec
    ) -> None:
        self._board, self._judging, self._pass_threshold = board, judging, brief.pass_threshold
        self._chain, self._passed = [*brief.chain, (LAST_QUESTION, judging.example.answer)], 0
        self._ask(
            recorder, followed_by(judging.example.prompt, f"{FIRST_QUESTION} {self._chain[0][0]}")
        )

    def _ask(self, recorder: Recorder, prompt: Prompt) -> None:
        example = replace(self._judging.example, prompt=prompt)
        if self._passed < len(self._chain) - 1:
            example = example.with_answer(self._chain[self._passed][1])
        RewardRollout(
            self._board,
            {recorder: EpisodeSpec(0)},
            replace(self._judging, example=example),
            self._hear,
        )

    def _hear(self, recorder: Recorder, result: Score | Failure) -> None:
        if isinstance(result, Failure) or result.value is None:
            is_out_of_room = self._passed and isinstance(result, Failure) and recorder.hit_a_limit
            recorder.finish(self._score() if is_out_of_room else result)
            return
        self._passed += (is_right := result.value >= self._pass_threshold)
        if is_right and self._passed < len(self._chain):
            question, _ = self._chain[self._passed]
            self._ask(
                recorder, [*recorder.trajectory.messages, {"role": "user", "content": question}]
            )
        else:
            recorder.finish(self._score())

    def _score(self) -> Score:
        return Score(self._pass_threshold * (self._passed / len(self._chain)))


class TaskRollout:
    """One episode of a task, which decides for itself when to call the model."""

    def __init__(self, board: RequestRouter, recorder: Recorder, request: TaskRequest) -> None:
        assert request.scorer.task is not None
        self._board, self._recorder = board, recorder
        board.run(recorder, request.scorer.task, request, self._hear)

    def _hear(self, event: Event) -> None:
        board, recorder = self._board, self._recorder
        if isinstance(event, Chat):
            board.ask(
                recorder,
                event.request,
                lambda reply: board.code.pool.send(Answer(event.job, event.call, reply)),
            )
            return
        board.sampler.stop(recorder)  # calls that the task no longer waits for
        if isinstance(event, Restarted):
            recorder.restart()
        else:
            recorder.finish(
                event.results if isinstance(event.results, Failure) else event.results[0]
            )
