"""Tries the user's rewards or task on one row, with fixed replies in the model's place."""

import itertools
from collections.abc import Iterator
from typing import Any

from treadle.errors import LimitReached, UserError
from treadle.tasks.chat import ChatRequest, Reply, ToolCall
from treadle.tasks.data.calls import with_calls
from treadle.tasks.data.chat_columns import SYSTEM_COLUMNS, TOOL_COLUMNS, may_be_schemas
from treadle.tasks.data.examples import Example
from treadle.tasks.messages import Message, Prompt, as_messages
from treadle.tasks.processes.protocol import Answer, Chat, Done, Start, TaskRequest
from treadle.tasks.rewards.calling import Completion, RewardRequest
from treadle.tasks.rewards.scores import Failure, Score, combine
from treadle.tasks.scoring import UserCode

GARBAGE = "}{ \\boxed{ <answer> 1/0 ```  ¯\\_(ツ)_/¯ ####"
THE_ANSWER = "the answer"


class Trial:
    """Runs the user's code as training would."""

    def __init__(self, code: UserCode, max_calls: int) -> None:
        self._code = code
        self._max_calls = max_calls
        self._jobs = itertools.count()
        self._chats: list[ChatRequest] = []  # that a task made for the latest row
        self.first_chat: ChatRequest | None = None
        self.roles: dict[str, None] = {}

    def results(self, example: Example) -> dict[str, Score | Failure]:
        """Score the row's own answer, spelled as it would be taught, and two replies that are wrong."""
        self._chats = []
        replies = {} if example.answer is None else {THE_ANSWER: example.right_reply()}
        replies["empty text"] = {"role": "assistant", "content": ""}
        replies["garbage"] = {"role": "assistant", "content": GARBAGE}
        return {name: self._score(example, message) for name, message in replies.items()}

    def unused_columns(self, example: Example) -> Iterator[str]:
        """Point out what a task left out of its calls, of the row that was just tried."""
        if not self._chats:
            return
        texts = [message["content"] for chat in self._chats for message in as_messages(chat.prompt)]
        for column in SYSTEM_COLUMNS:
            system = example.row.lookup(column)
            if isinstance(system, str) and not any(system.strip() in text for text in texts):
                yield f"A task writes its own prompts, and this one did not show the model the row's '{column}'."
        for column in TOOL_COLUMNS:
            if may_be_schemas(example.row.lookup(column), column) and not any(
                chat.tools for chat in self._chats
            ):
                yield f"A task offers its own tools, and this one offered none, though the row has '{column}'."

    def _score(self, example: Example, message: Message) -> Score | Failure:
        scorer = self._code.scorers[example.task]
        if scorer.task is not None:
            return self._run(scorer.task, self._code.task_request(example, True, 1, 1), message)
        reply = _reply(example.prompt, message)
        completion = Completion(reply, [0] * reply.completion_tokens)
        results = []
        for function in scorer.rewards:
            # Two, because a reward that takes a batch may compare its members.
            size = 2 if self._code.pool.signatures[function].takes_batch else 1
            results.append(
                self._run(function, RewardRequest(example, [completion] * size, 1, 1), message)
            )
        return combine(scorer.names, scorer.weights, results)

    def _run(
        self, function: int, request: RewardRequest | TaskRequest, message: Message
    ) -> Score | Failure:
        pool = self._code.pool
        calls = 0
        pool.send(Start(next(self._jobs), function, request))
        while True:  # the pool keeps the deadline
            for event in pool.poll(0.1):
                if isinstance(event, Done):
                    return event.results if isinstance(event.results, Failure) else event.results[0]
                if isinstance(event, Chat):
                    calls += 1
                    self._chats.append(event.request)
                    self.first_chat = self.first_chat or event.request
                    self.roles[event.request.role] = None
                    is_allowed = calls <= self._max_calls
                    reply = (
                        _reply(event.request.prompt, message)
                        if is_allowed
                        else LimitReached("max_calls")
                    )
                    pool.send(Answer(event.job, event.call, reply))


def _reply(prompt: Prompt, message: Message) -> Reply:
    calls = []
    for number, call in enumerate(message.get("tool_calls", ())):
        calls.append(
            ToolCall(f"call_{number}", call["function"]["name"], call["function"]["arguments"])
        )
    text = with_calls(message["content"], calls)
    # Roughly, without a tokenizer: its words and the end. No sampled reply has none, and rewards divide by it.
    tokens = len(text.split()) + 1
    return Reply(text, [*as_messages(prompt), message], "finished", calls, completion_tokens=tokens)


def described(result: Score | Failure) -> dict[str, Any]:
    if isinstance(result, Failure):
        return {"reward": None, "failure": result.reason}
    return {"reward": result.value, "parts": result.parts}


def faults(results: dict[str, Score | Failure], place: str) -> Iterator[str]:
    """Yield a warning for each thing that is wrong with a trial's results. Code that never worked is refused."""
    failures = {name: result for name, result in results.items() if isinstance(result, Failure)}
    # A task that raises at one of the policy's limits is given failure_reward, which must not pass for its score.
    logs = [result.logged for result in results.values() if isinstance(result, Score)]
    if logs and all(log.get("limit_reached") for log in logs):
        detail = logs[0].get("raised") or logs[0].get("limit")
        yield f"The task raised on every reply that was tried, so it never gave a reward of its own.\n{detail}"
    if failures:
        name, failure = next(iter(failures.items()))
        if len(failures) == len(results):
            raise UserError(
                f"Your code failed on {place}, whatever stood in for the model's reply. With {name}:\n{failure.detail}"
            )
        texts = " and ".join(failures)
        yield f"On {texts} the episode is excluded, not scored low. Return 0 for bad answers.\n{failure.detail}"
    values = {name: result.value for name, result in results.items() if isinstance(result, Score)}
    if values and all(value is None for value in values.values()):
        yield "The reward was None on every text, and such episodes are excluded. Does the function return its score?"
    right = values.pop(THE_ANSWER, None)
    if right is not None and any(value is not None and value >= right for value in values.values()):
        yield (
            "The row's own answer scores no better than empty text or garbage. "
            "Unless it lacks a format that you ask for, mend the reward."
        )
    for result in results.values():
        if errors := [v for k, v in getattr(result, "logged", {}).items() if k.endswith("_error")]:
            yield f"A reward with weight 0 failed: {errors[0]}"
            break
