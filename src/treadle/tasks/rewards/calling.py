"""Calls a reward in the convention that its parameter names reveal: Treadle's, TRL's or verl's.

A reward asks for what it needs by naming it. Each parameter is filled with something that the
trainer knows, such as `completion`, or else with the row's column of that name. A reward that takes
a batch gets lists, with one item for each completion.
"""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

from treadle.tasks.chat import Reply
from treadle.tasks.data.calls import calls_text, made_calls
from treadle.tasks.data.examples import Example
from treadle.tasks.data.rows import column_key
from treadle.tasks.rewards.scores import Failure, Score, to_score
from treadle.tasks.rewards.thoughts import DEFAULT_THOUGHT_FORMAT, ThoughtFormat

# A function's **kwargs gets these besides the columns. The other names must be asked for.
NATIVE_KEYWORDS = (
    "completion",
    "answer",
    "prompt",
    "messages",
    "truncated",
    "completion_tokens",
    "step",
)
TRL_KEYWORDS = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)

# A function that has one of these parameters takes a batch.
BATCH_NAMES = (*TRL_KEYWORDS, "solution_strs")
ANSWER_NAMES = ("answer", "ground_truth", "ground_truths")
REPLY_NAMES = ("completion", "solution_str", "messages")


@dataclass(frozen=True)
class Completion:
    """A reply to be scored, and the ids of its tokens."""

    reply: Reply
    tokens: list[int]


@dataclass(frozen=True)
class RewardRequest:
    """One row's completions: all of them for a reward that takes a batch, and otherwise one."""

    example: Example
    completions: Sequence[Completion]
    step: int
    total_steps: int


@dataclass(frozen=True)
class Signature:
    """All that the trainer needs to know about a user's function, which it never imports itself."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool
    is_async: bool
    # A resident function holds something large, so one process serves all its calls.
    is_resident: bool
    is_built_in: bool
    # No column may fill a built-in reward's options: a data set must not turn off the sandbox.
    options: tuple[str, ...]

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        """Inspect a function, or an object that can be called."""
        module = str(getattr(function, "__module__", ""))
        is_built_in = module.startswith("treadle.tasks.rewards.")

        names = []
        required = []
        options = []
        takes_any_keyword = False
        for parameter in inspect.signature(function).parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                takes_any_keyword = True
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                continue
            names.append(parameter.name)
            if parameter.default is parameter.empty:
                required.append(parameter.name)
            if is_built_in and parameter.kind is parameter.KEYWORD_ONLY:
                options.append(parameter.name)

        has_async_call = inspect.iscoroutinefunction(type(function).__call__)
        return cls(
            names=tuple(names),
            required=tuple(required),
            takes_any_keyword=takes_any_keyword,
            is_async=inspect.iscoroutinefunction(function) or has_async_call,
            is_resident=getattr(function, "is_resident", False),
            is_built_in=is_built_in,
            options=tuple(options),
        )

    @property
    def takes_batch(self) -> bool:
        """Say whether the function scores all of a row's completions in one call."""
        return any(name in self.names for name in BATCH_NAMES)

    def arguments(self, request: RewardRequest, logs: list[dict[str, Any]]) -> dict[str, Any]:
        """Return the keyword arguments that can be filled, even if a required one is missing.

        `logs` has a dictionary for each completion, which receives what the function logs.
        """
        row = request.example.row
        available = self._available_arguments(request, logs)

        arguments = {}
        for name in self._wanted_names(row):
            # A column that is called `ground_truth` is passed as it is, whichever is the answer.
            prefers_column = name == "ground_truth" and name in row
            if name in available and not prefers_column:
                arguments[name] = available[name]
            elif name in row and name not in self.options:
                arguments[name] = row[name]
                if self.takes_batch:
                    arguments[name] = [row[name]] * len(request.completions)

        known_names = {*available, *map(column_key, row)}
        if self._first_parameter_is_completion(known_names):
            arguments[self.names[0]] = available["completion"]
        return arguments

    def missing_parameters(self, example: Example) -> list[str]:
        """Return the required parameters for which this example has nothing."""
        empty_completion = Completion(Reply("", [], "finished"), tokens=[])
        request = RewardRequest(example, [empty_completion], step=0, total_steps=0)
        filled = set(self.arguments(request, logs=[{}]))
        if example.answer is None or example.answer in ("", []):
            filled -= set(ANSWER_NAMES)
        return [name for name in self.required if name not in filled]

    def _available_arguments(
        self, request: RewardRequest, logs: list[dict[str, Any]]
    ) -> dict[str, Any]:
        if self.takes_batch:
            return batch_arguments(request, logs)
        completion = request.completions[0]
        available = single_arguments(request, completion)
        if self.is_built_in and "answer" in self.names:
            available |= _built_in_arguments(request.example, completion.reply)
        return available

    def _wanted_names(self, columns: Mapping[str, Any]) -> list[str]:
        if not self.takes_any_keyword:
            return list(self.names)
        if self.takes_batch:
            return [*self.names, *columns, *TRL_KEYWORDS]
        return [*self.names, *columns, *NATIVE_KEYWORDS]

    def _first_parameter_is_completion(self, known_names: set[str]) -> bool:
        """Say whether the completion goes by a name of the user's, as in `lambda text: ...`."""
        asks_for_reply = self.takes_batch or any(name in self.names for name in REPLY_NAMES)
        if asks_for_reply or not self.required:
            return False
        return column_key(self.names[0]) not in known_names


async def call_reward(
    invoke: Callable[..., Awaitable[Any]], signature: Signature, request: RewardRequest
) -> list[Score | Failure]:
    """Call a reward through `invoke`, and return one result for each completion."""
    count = len(request.completions)
    logs: list[dict[str, Any]] = [{} for _ in range(count)]
    returned = await invoke(**signature.arguments(request, logs))
    if not signature.takes_batch:
        returned = [returned]

    is_sequence = hasattr(returned, "__len__") and not isinstance(returned, str | Mapping)
    if not is_sequence or len(returned) != count:
        detail = f"it takes a batch, so it must return {count} values, not {returned!r:.200}"
        return [Failure("not_a_number", detail)] * count
    return [to_score(value, log) for value, log in zip(returned, logs, strict=True)]


def single_arguments(request: RewardRequest, completion: Completion) -> dict[str, Any]:
    """Return all that a reward of one completion can ask for, besides the columns."""
    example = request.example
    reply = completion.reply
    return {
        "completion": reply.text,
        "answer": example.answer,
        "prompt": example.prompt,
        "messages": reply.messages,
        "truncated": reply.end_reason == "truncated",
        "completion_tokens": len(completion.tokens),
        "thought_format": ThoughtFormat(reply.starts_in_thoughts, reply.thought_marks),
        "step": request.step,
        # These are verl's names.
        "solution_str": reply.text,
        "ground_truth": example.answer,
        "data_source": example.row.get("data_source"),
        "extra_info": _extra_info(example),
    }


def _extra_info(example: Example) -> Any:
    """Return the column `extra_info`, with the two keys that verl adds to it."""
    extra_info = example.row.get("extra_info")
    if not extra_info:
        extra_info = {}
    if not isinstance(extra_info, dict):
        return extra_info
    return {"num_turns": None, "rollout_reward_scores": {}, **extra_info}


def _built_in_arguments(example: Example, reply: Reply) -> dict[str, Any]:
    """Return what a built-in reward compares.

    That is the answer's meaning and, if the answer is a tool call, the reply's tool calls.
    """
    arguments = {"answer": example.reference}
    if example.reference_calls:
        arguments["completion"] = calls_text(made_calls(reply.tool_calls))
        # The calls hold no thoughts, even if the template opened some.
        arguments["thought_format"] = DEFAULT_THOUGHT_FORMAT
    return arguments


def batch_arguments(request: RewardRequest, logs: list[dict[str, Any]]) -> dict[str, Any]:
    """Return all that a reward of a batch can ask for, besides the columns."""
    singles = [single_arguments(request, completion) for completion in request.completions]

    def _values_of(name: str) -> list[Any]:
        return [single[name] for single in singles]

    def _log_extra(column: str, values: Sequence[Any]) -> None:
        for log, value in zip(logs, values, strict=True):
            log[column] = value

    def _log_metric(name: str, value: Any) -> None:
        for log in logs:
            log[name] = value

    # TRL gives a completion the form of its prompt: a text, or a list of messages.
    if isinstance(request.example.prompt, str):
        completions = _values_of("completion")
    else:
        completions = [messages[-1:] for messages in _values_of("messages")]
    trainer_state = SimpleNamespace(
        global_step=max(0, request.step - 1), max_steps=request.total_steps
    )
    return {
        # These are TRL's names.
        "prompts": _values_of("prompt"),
        "completions": completions,
        "completion_ids": [completion.tokens for completion in request.completions],
        "trainer_state": trainer_state,
        "log_extra": _log_extra,
        "log_metric": _log_metric,
        # These are verl's.
        "solution_strs": _values_of("solution_str"),
        "ground_truths": _values_of("ground_truth"),
        "data_sources": _values_of("data_source"),
        "extra_infos": _values_of("extra_info"),
        # These keep their singular names, as columns do.
        "answer": _values_of("answer"),
        "ground_truth": _values_of("ground_truth"),
        "truncated": _values_of("truncated"),
        "completion_tokens": _values_of("completion_tokens"),
        "thought_format": _values_of("thought_format"),
        "step": request.step,
    }
