"""Calls a reward in the convention that its parameter names reveal: Treadle's, TRL's or verl's."""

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
from treadle.tasks.rewards.thoughts import USUAL_FORMAT, ThoughtFormat


@dataclass(frozen=True)
class Completion:
    reply: Reply
    tokens: list[int]


@dataclass(frozen=True)
class RewardRequest:
    """One row's completions: all of them for a reward that takes a batch, otherwise one."""

    example: Example
    completions: Sequence[Completion]
    step: int
    total_steps: int


def _single_arguments(request: RewardRequest, completion: Completion) -> dict[str, Any]:
    example, reply = request.example, completion.reply
    extra = example.row.get("extra_info") or {}
    return {
        "completion": reply.text,
        "answer": example.answer,
        "prompt": example.prompt,
        "messages": reply.messages,
        "truncated": reply.end_reason == "truncated",
        "completion_tokens": len(completion.tokens),
        "thought_format": ThoughtFormat(reply.starts_in_thoughts, reply.thought_marks),
        "step": request.step,
        # verl's names
        "solution_str": reply.text,
        "ground_truth": example.answer,
        "data_source": example.row.get("data_source"),
        "extra_info": {"num_turns": None, "rollout_reward_scores": {}, **extra}
        if isinstance(extra, dict)
        else extra,
    }


def _compared_arguments(example: Example, reply: Reply) -> dict[str, Any]:
    """Return what a built-in reward compares: the answer's meaning, and with a reference call the reply's calls."""
    if not example.reference_calls:
        return {"answer": example.reference}
    calls = calls_text(made_calls(reply.tool_calls))
    return {
        "answer": example.reference,
        "completion": calls,
        "thought_format": USUAL_FORMAT,
    }  # they hold no thoughts


def _batch_arguments(request: RewardRequest, logs: list[dict[str, Any]]) -> dict[str, Any]:
    singles = [_single_arguments(request, completion) for completion in request.completions]
    is_text = isinstance(request.example.prompt, str)

    def log_extra(column: str, values: Sequence[Any]) -> None:
        for log, value in zip(logs, values, strict=True):
            log[column] = value

    plural = (
        "prompt",
        "solution_str",
        "ground_truth",
        "data_source",
        "extra_info",
    )  # TRL's first, then verl's
    like_columns = ("answer", "ground_truth", "truncated", "completion_tokens", "thought_format")
    return {
        **{f"{name}s": [single[name] for single in singles] for name in plural},
        **{name: [single[name] for single in singles] for name in like_columns},
        "step": request.step,
        "completions": [
            single["completion"] if is_text else single["messages"][-1:] for single in singles
        ],
        "completion_ids": [completion.tokens for completion in request.completions],
        "trainer_state": SimpleNamespace(
            global_step=max(0, request.step - 1), max_steps=request.total_steps
        ),
        "log_extra": log_extra,
        "log_metric": lambda name, value: log_extra(name, [value] * len(logs)),
    }


# What a function's **kwargs gets besides the columns. The other names must be asked for.
TRL_KEYWORDS: Sequence[str] = (
    "prompts",
    "completions",
    "completion_ids",
    "trainer_state",
    "log_extra",
    "log_metric",
)
NATIVE_KEYWORDS = (
    "completion",
    "answer",
    "prompt",
    "messages",
    "truncated",
    "completion_tokens",
    "step",
)
ANSWER_NAMES = ("answer", "ground_truth", "ground_truths")


@dataclass(frozen=True)
class Signature:
    """All that the trainer needs to know about a user's function, which it never imports itself."""

    names: tuple[str, ...]
    required: tuple[str, ...]
    takes_any_keyword: bool
    is_async: bool
    is_resident: bool  # it holds something large, so one process serves all its calls
    is_built_in: bool
    options: tuple[
        str, ...
    ]  # a built-in reward's, which no column may fill: a data set must not turn off the sandbox

    @classmethod
    def of(cls, function: Callable[..., Any]) -> "Signature":
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        is_built_in = str(getattr(function, "__module__", "")).startswith("treadle.tasks.rewards.")
        return cls(
            names=tuple(p.name for p in named),
            required=tuple(p.name for p in named if p.default is p.empty),
            takes_any_keyword=any(p.kind is p.VAR_KEYWORD for p in parameters),
            is_async=any(map(inspect.iscoroutinefunction, (function, type(function).__call__))),
            is_resident=getattr(function, "is_resident", False),
            is_built_in=is_built_in,
            options=tuple(p.name for p in named if is_built_in and p.kind is p.KEYWORD_ONLY),
        )

    @property
    def takes_batch(self) -> bool:
        return any(name in self.names for name in (*TRL_KEYWORDS, "solution_strs"))

    def arguments(self, request: RewardRequest, logs: list[dict[str, Any]]) -> dict[str, Any]:
        """The keyword arguments that can be filled. A required one may be missing; see `lacking`."""
        row, count = request.example.row, len(request.completions)
        if self.takes_batch:
            offered, unasked = _batch_arguments(request, logs), TRL_KEYWORDS
        else:
            offered, unasked = _single_arguments(request, request.completions[0]), NATIVE_KEYWORDS
            if self.is_built_in and "answer" in self.names:
                offered |= _compared_arguments(request.example, request.completions[0].reply)
        arguments = {}
        for name in (*self.names, *((*row, *unasked) if self.takes_any_keyword else ())):
            if name in offered and not (name == "ground_truth" and name in row):
                arguments[name] = offered[name]
            elif name in row and name not in self.options:
                arguments[name] = [row[name]] * count if self.takes_batch else row[name]
        if self._first_is_unnamed_completion({*offered, *map(column_key, row)}):
            arguments[self.names[0]] = offered["completion"]
        return arguments

    def _first_is_unnamed_completion(self, known: set[str]) -> bool:
        """As in `lambda text, answer: ...`."""
        asks_for_reply = self.takes_batch or {"completion", "solution_str", "messages"} & set(
            self.names
        )
        return not asks_for_reply and bool(self.required) and column_key(self.names[0]) not in known

    def lacking(self, example: Example) -> list[str]:
        """The required parameters for which this example has nothing."""
        request = RewardRequest(example, [Completion(Reply("", [], "finished"), [])], 0, 0)
        filled = self.arguments(request, [{}])
        no_answer = example.answer is None or example.answer in ("", [])
        return [
            name
            for name in self.required
            if name not in filled or (no_answer and name in ANSWER_NAMES)
        ]


async def call_reward(
    invoke: Callable[..., Awaitable[Any]], signature: Signature, request: RewardRequest
) -> list[Score | Failure]:
    """One result for each completion."""
    logs: list[dict[str, Any]] = [{} for _ in request.completions]
    returned = await invoke(**signature.arguments(request, logs))
    if not signature.takes_batch:
        returned = [returned]
    if (
        isinstance(returned, str | Mapping)
        or not hasattr(returned, "__len__")
        or len(returned) != len(logs)
    ):
        detail = (
            f"it takes a batch, so it must return {len(logs)} values, not {repr(returned)[:200]}"
        )
        return [Failure("not_a_number", detail)] * len(logs)
    return [to_score(value, log) for value, log in zip(returned, logs, strict=True)]
