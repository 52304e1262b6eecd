"""What happens in one episode. Each kind is a coroutine that returns the episode's score.

An `await` gives way to the other episodes, so the engine generates all their replies together.
"""

from collections.abc import Iterable
from contextlib import ExitStack, closing
from dataclasses import replace

from treadle.lm.rollout.recorder import Recorder
from treadle.lm.rollout.replies import assistant_message, conversation
from treadle.lm.rollout.router import Job, Pending, RequestRouter, run
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.data.calls import with_calls
from treadle.tasks.data.examples import Example
from treadle.tasks.processes.protocol import Accepted, Answer, Chat, Done, Restarted, TaskRequest
from treadle.tasks.replies import written_reply
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine

PROBE_CHAT = ChatRequest("hello", max_tokens=4)


async def reward_episode(
    router: RequestRouter, recorder: Recorder, chat: ChatRequest, rewards: "GroupRewards"
) -> Score | Failure:
    """Generate one reply, and score it with the run's rewards."""
    reply = await router.generate(recorder, chat)
    if not isinstance(reply, Reply):
        rewards.leave_out(recorder)
        return Failure("error", str(reply))

    tokens = recorder.trajectory.calls[-1].tokens
    completion = Completion(_reply_to_score(reply, chat, rewards.request.example), tokens)
    return await rewards.score(recorder, completion)


async def task_episode(
    router: RequestRouter, recorder: Recorder, request: TaskRequest
) -> Score | Failure:
    """Run the user's task, and answer its calls to the model until it returns a reward."""
    assert request.reward_spec.task is not None
    job = router.start_job(recorder, request.reward_spec.task, request)
    with ExitStack() as open_calls:
        while True:
            event = await job.next_event
            match event:
                case Chat():
                    # A task may make several calls at once, so each gets a coroutine of its own.
                    answer = _answer_call(router, recorder, event)
                    run(open_calls.enter_context(closing(answer)))
                case Restarted():
                    router.sampler.stop(recorder)
                    recorder.restart()
                case Done():
                    # The task no longer waits for any call that is still being generated.
                    router.sampler.stop(recorder)
                    return _result_of(event, index=0)


async def written_episode(recorder: Recorder, rewards: "GroupRewards") -> Score | Failure:
    """Score the demonstration that the recorder holds, as if the model had sampled its reply."""
    if recorder.trajectory.failure:
        rewards.leave_out(recorder)
        return recorder.trajectory.failure
    call = recorder.trajectory.calls[-1]
    reply = written_reply(recorder.trajectory.messages, completion_tokens=len(call.tokens))
    reply.prompt_tokens = len(call.context)
    return await rewards.score(recorder, Completion(reply, call.tokens))


async def probe_episode(router: RequestRouter, recorder: Recorder, role: str) -> Score:
    """Generate a few tokens without the user's code, only to compare their log-probabilities."""
    await router.generate(recorder, replace(PROBE_CHAT, role=role))
    return Score(0.0)


class GroupRewards:
    """Scores the replies to one row.

    Most rewards get each reply as soon as it ends. A reward that takes a batch is called once,
    with all of the group's replies.
    """

    def __init__(
        self, router: RequestRouter, request: RewardRequest, recorders: Iterable[Recorder]
    ) -> None:
        """Take the group's episodes, and a request that lacks only the completions."""
        self.request = request
        self._router = router
        self._reward_spec = router.code.reward_specs[request.example.task]
        # The episodes that have or may yet have a reply, in the group's order.
        self._recorders = list(recorders)
        self._completions: dict[Recorder, Completion] = {}
        # The jobs of the rewards that take a batch, by function, once all replies are in.
        self._batch_jobs: Pending[dict[int, Job]] = Pending()

    async def score(self, recorder: Recorder, completion: Completion) -> Score | Failure:
        """Return the weighted sum of the rewards for one episode's reply."""
        functions = self._reward_spec.rewards
        # All jobs start before any is awaited, so that they run side by side.
        jobs = {
            function: self._start(function, recorder, [completion])
            for function in functions
            if not self._takes_batch(function)
        }
        self._completions[recorder] = completion
        self._start_batch_jobs_if_due()

        results = []
        for function in functions:
            if function in jobs:
                results.append(_result_of(await jobs[function].done, index=0))
            else:
                batch_jobs = await self._batch_jobs
                done = await batch_jobs[function].done
                results.append(_result_of(done, self._recorders.index(recorder)))
        return combine(self._reward_spec.names, self._reward_spec.weights, results)

    def leave_out(self, recorder: Recorder) -> None:
        """Stop waiting for an episode that got no reply."""
        self._recorders.remove(recorder)
        self._start_batch_jobs_if_due()

    def _start_batch_jobs_if_due(self) -> None:
        if not self._recorders or len(self._completions) < len(self._recorders):
            return
        completions = [self._completions[recorder] for recorder in self._recorders]
        jobs = {
            function: self._start(function, self._recorders[-1], completions)
            for function in self._reward_spec.rewards
            if self._takes_batch(function)
        }
        self._batch_jobs.resolve(jobs)

    def _takes_batch(self, function: int) -> bool:
        return self._router.code.pool.signatures[function].takes_batch

    def _start(self, function: int, recorder: Recorder, completions: list[Completion]) -> Job:
        request = replace(self.request, completions=completions)
        return self._router.start_job(recorder, function, request)


async def _answer_call(router: RequestRouter, recorder: Recorder, call: Chat) -> None:
    def tell_host(prompt_tokens: int) -> None:
        router.code.pool.send(Accepted(call.job, call.call, prompt_tokens))

    chat = call.request
    # Only an HTTP client's request has an id.
    if chat.id:
        chat = replace(chat, on_accepted=tell_host)
    reply = await router.generate(recorder, chat)
    router.code.pool.send(Answer(call.job, call.call, reply))


def _result_of(done: Done, index: int) -> Score | Failure:
    """Return a job's result for one completion. A job that failed as a whole fails for each."""
    if isinstance(done.results, Failure):
        return done.results
    return done.results[index]


def _reply_to_score(reply: Reply, chat: ChatRequest, example: Example) -> Reply:
    """Return the reply as rewards see it: as the whole answer to the row's own prompt."""
    row_chat = example.chat()
    if chat != row_chat:
        # The model had help: a longer prompt, or a beginning for its reply.
        text = chat.lead + reply.text
        messages = conversation(row_chat, assistant_message(text, reply.tool_calls))
        reply = replace(reply, text=text, messages=messages)
    if not reply.tool_calls:
        return reply
    # Nothing runs the tool calls here, so they are part of the text that is scored.
    if reply.text_with_calls:
        return replace(reply, text=chat.lead + reply.text_with_calls)
    return replace(reply, text=with_calls(reply.text, reply.tool_calls))
