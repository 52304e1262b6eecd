"""Tries the user's rewards or task on one row, with fixed replies in the model's place."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from treadle.errors import LimitReached, UserError
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.data.chat_columns import SYSTEM_COLUMNS, TOOL_COLUMNS, may_be_schemas
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message, Prompt, as_messages
from treadle.tasks.processes.protocol import Answer, Chat, Done, Start, TaskRequest
from treadle.tasks.replies import written_reply
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode

GARBAGE = "}{ \\boxed{ <answer> 1/0 ```  ¯\\_(ツ)_/¯ ####"
THE_ANSWER = "the answer"

# What each fixed reply has scored, by the reply's name.
Results = Mapping[str, Score | Failure]


class CodeTrial:
    """Runs the user's code as training would."""

    def __init__(self, code: UserCode, max_calls: int) -> None:
        self._code = code
        self._max_calls = max_calls
        self._job_ids = itertools.count(-1, -1)  # A worker that shares the pool counts upwards.
        # The model calls that a task made for the latest row.
        self._chats: list[ChatRequest] = []
        self.first_chat: ChatRequest | None = None
        # The roles that tasks have called, in the order of their first calls.
        self.roles: list[str] = []

    def results(self, example: Example) -> Results:
        """Score the row's own answer, written as it would be taught, and two wrong replies."""
        self._chats = []
        replies = {}
        if example.answer is not None:
            replies[THE_ANSWER] = example.reference_message()
        replies["empty text"] = {"role": "assistant", "content": ""}
        replies["garbage"] = {"role": "assistant", "content": GARBAGE}
        return {name: self.score(example, message) for name, message in replies.items()}

    def unused_columns(self, example: Example) -> Iterator[str]:
        """Yield a warning for each chat column of the row just tried that its task left out."""
        if not self._chats:
            return
        texts = []
        for chat in self._chats:
            texts += [message["content"] for message in as_messages(chat.prompt)]
        for column in SYSTEM_COLUMNS:
            system = example.row.lookup(column)
            if isinstance(system, str) and not any(system.strip() in text for text in texts):
                yield (
                    "A task writes its own prompts, "
                    f"and this one did not show the model the row's '{column}'."
                )

        if any(chat.tools for chat in self._chats):
            return
        for column in TOOL_COLUMNS:
            if may_be_schemas(example.row.lookup(column), column):
                yield (
                    "A task offers its own tools, "
                    f"and this one offered none, though the row has '{column}'."
                )

    def score(
        self,
        example: Example,
        message: Message,
        *,
        training: bool = True,
        others: Sequence[Message] | None = None,
    ) -> Score | Failure:
        """Return what a row's rewards or its task give a model that always sends `message`.

        A reward that takes a batch also gets the `others`, or by default the message twice.
        """
        spec = self._code.reward_specs[example.task]
        if spec.task is not None:
            task_request = self._code.task_request(
                example, training=training, step=1, total_steps=1
            )
            return self._run(spec.task, task_request, message)

        if others is None:
            others = [message]
        replies = [_reply(example.prompt, written) for written in (message, *others)]
        batch = [Completion(reply, [0] * reply.completion_tokens) for reply in replies]
        results = []
        for function in spec.rewards:
            completions = batch if self._code.pool.signatures[function].takes_batch else batch[:1]
            results.append(self._run(function, RewardRequest(example, completions, 1, 1), message))
        return combine(spec.names, spec.weights, results)

    def _run(
        self, function: int, request: RewardRequest | TaskRequest, message: Message
    ) -> Score | Failure:
        """Run one function to its end, and answer each of its model calls with `message`."""
        pool = self._code.pool
        calls = 0
        job = next(self._job_ids)
        pool.send(Start(job, function, request))
        # The pool keeps the deadline.
        while True:
            for event in pool.poll(0.1):
                if isinstance(event, Done | Chat) and event.job != job:
                    continue
                if isinstance(event, Done):
                    if isinstance(event.results, Failure):
                        return event.results
                    return event.results[0]
                if isinstance(event, Chat):
                    calls += 1
                    self._record(event.request)
                    reply: Reply | LimitReached = LimitReached("max_calls")
                    if calls <= self._max_calls:
                        reply = _reply(event.request.prompt, message)
                    pool.send(Answer(event.job, event.call, reply))

    def _record(self, chat: ChatRequest) -> None:
        self._chats.append(chat)
        if self.first_chat is None:
            self.first_chat = chat
        if chat.role not in self.roles:
            self.roles.append(chat.role)


def _reply(prompt: Prompt, message: Message) -> Reply:
    reply = written_reply([*as_messages(prompt), message], completion_tokens=0)
    # Without a tokenizer, its words and its end stand in for its tokens. Rewards may divide by
    # their number, which is never 0 for a sampled reply.
    reply.completion_tokens = len(reply.text.split()) + 1
    return reply


def describe_result(result: Score | Failure) -> dict[str, Any]:
    """Return a result as the report has it."""
    if isinstance(result, Failure):
        return {"reward": None, "failure": result.reason}
    return {"reward": result.value, "parts": result.parts}


def result_warnings(results: Results, place: str) -> Iterator[str]:
    """Yield a warning for each thing that is wrong with the results. Refuse code that never ran."""
    failures = {name: result for name, result in results.items() if isinstance(result, Failure)}
    scores = {name: result for name, result in results.items() if isinstance(result, Score)}
    if not scores:
        name, failure = next(iter(failures.items()))
        raise UserError(
            f"Your code failed on {place}, whatever stood in for the model's reply. "
            f"With {name}:\n{failure.detail}"
        )

    # A task that raises at one of the policy's limits gets failure_reward, which is not its score.
    logs = [score.logged for score in scores.values()]
    if all(log.get("limit_reached") for log in logs):
        detail = logs[0].get("raised") or logs[0].get("limit")
        yield (
            "The task raised on every reply that was tried, "
            f"so it never gave a reward of its own.\n{detail}"
        )
    if failures:
        failure = next(iter(failures.values()))
        yield (
            f"On {' and '.join(failures)} the episode is excluded, not scored low. "
            f"Return 0 for bad answers.\n{failure.detail}"
        )
    yield from _value_warnings({name: score.value for name, score in scores.items()})

    errors = []
    for log in logs:
        errors += [value for key, value in log.items() if key.endswith("_error")]
    if errors:
        yield f"A reward with weight 0 failed: {errors[0]}"


def _value_warnings(values: Mapping[str, float | None]) -> Iterator[str]:
    numbers = {name: value for name, value in values.items() if value is not None}
    if not numbers:
        yield (
            "The reward was None on every text, and such episodes are excluded. "
            "Does the function return its score?"
        )
    right = numbers.pop(THE_ANSWER, None)
    if right is not None and any(value >= right for value in numbers.values()):
        yield (
            "The row's own answer scores no better than empty text or garbage. "
            "Unless it lacks a format that you ask for, mend the reward."
        )
