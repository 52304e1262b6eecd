"""What a task is handed: a thin client of the recorder, which owns rendering and tokens."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.tasks.messages import Message, Prompt, checked_prompt


@dataclass(frozen=True)
class Reply:
    """The result of one model call."""

    text: str
    messages: list[Message]  # the conversation so far, this reply included
    end_reason: str  # "finished" (an end token), "stop" (a stop string) or "truncated"


@dataclass(frozen=True)
class ChatRequest:
    prompt: Prompt
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


class Episode:
    """One attempt at one row. Every model call made through it is trained with the reward that the task returns."""

    def __init__(self, ask: Callable[[ChatRequest], Any], *, training: bool) -> None:
        self._ask = ask
        self.training = training  # false in evaluation
        self.logged: dict[str, Any] = {}

    def chat(self, messages: Prompt, *, max_tokens: int | None = None, stop: str | Sequence[str] = ()) -> Any:
        """Make one model call and return its `Reply`. Await it in an `async def` task.

        `max_tokens` can lower the recipe's limit, and `stop` adds to its stop strings. Raises `LimitReached` when
        the context is full or the episode has made `max_calls` calls.
        """
        try:
            prompt = json.loads(json.dumps(checked_prompt(messages), default=str))  # plain data, for the trainer
        except ValueError as error:
            raise ValueError(f"the prompt given to episode.chat {error}") from None
        stops = (stop,) if isinstance(stop, str) else tuple(stop)
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
        if max_tokens is not None and not (isinstance(max_tokens, int) and max_tokens > 0):
            raise ValueError(f"max_tokens must be a whole number above 0, not {max_tokens!r}")
        return self._ask(ChatRequest(prompt, max_tokens, stops))

    def log(self, **values: Any) -> None:
        """Record diagnostics with the episode. Numbers are also averaged into the metrics, as `log/NAME`."""
        self.logged.update(values)
