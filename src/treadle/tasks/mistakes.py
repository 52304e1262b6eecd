"""Tells an error that the policy's mistake caused from a bug in the task that merely came after one.

The first is scored, so that the policy learns to avoid it. The second says nothing about the policy, and is excluded.
So an error needs evidence to be the policy's: it has to be about the very thing that went wrong.
"""

import json
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.errors import LimitReached

SHOWN_CHARACTERS = (
    40  # of a reply that are looked for in a message, since messages shorten long values
)

# How clients and agent frameworks word a refused call, and a reply that they could not use.
REFUSED = re.compile(r"\b400\b|Bad ?Request|Context\w*Exceeded|context.length", re.IGNORECASE)
UNUSABLE = re.compile(
    r"LengthFinishReason|finish_reason|max_(output_)?tokens|IncompleteOutput|ModelBehavior|OutputPars|json_invalid"
    r"|JSONDecodeError|in JSON|of JSON input|response\.(in)?complete"
)
# Python's errors for taking a tool call from a reply that has none.
NOTHING_THERE = re.compile(
    r"IndexError|StopIteration|'NoneType' object is not|not enough values to unpack"
)
ERROR_LINE = re.compile(
    r"^\S.*(?:Error|Exception|error|not found|No such file|denied|panicked).*|^Error.*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Mistake:
    """What the policy did in its latest call that may make a task raise."""

    kind: str  # "truncated", "bad_tool_call", "unknown tool", "max_turns", or the words of a `LimitReached`
    reply: str | None = None  # the text of that call, unless it was refused for reaching a limit
    unknown_tools: tuple[str, ...] = ()

    def explains(self, error: BaseException) -> bool:
        """Say whether a task's exception, or one that led to it, is about this mistake."""
        return any(self._explains_alone(cause) for cause in _causes(error))

    def explains_exit(self, stderr: str) -> bool:
        """Say whether a command failed because of this mistake. One that shows no error of its own has given up."""
        errors = [found[0] for found in ERROR_LINE.finditer(stderr)]
        return not errors or any(self._is_about(error, stderr) for error in errors)

    def _explains_alone(self, error: BaseException) -> bool:
        if isinstance(error, json.JSONDecodeError):  # which may as well be about a row's text
            return self._is_in_the_reply(error.doc.strip())
        frames = traceback.extract_tb(error.__traceback__)
        code = frames[-1].line if frames else ""
        return self._is_about(f"{type(error).__name__}: {error}", code or "")

    def _is_about(self, message: str, code: str) -> bool:
        """`message` is the error's class and words, and `code` holds the line that raised it."""
        if re.match(
            "(Name|UnboundLocal|Import|ModuleNotFound|Indentation|Attribute)Error", message
        ):
            return False
        if self.reply is None:
            return self.kind in message or bool(REFUSED.search(message))
        if self.unknown_tools:
            return any(
                re.search(rf"(?<!\w){re.escape(name)}(?!\w)", message)
                for name in self.unknown_tools
            )
        if "tool_calls" in code and NOTHING_THERE.search(message):
            return True
        if self._quotes_the_reply(message):
            return True
        # A missing option or a wrong argument may be called `max_tokens` too.
        return bool(UNUSABLE.search(message)) and not message.startswith(("KeyError", "TypeError"))

    def _is_in_the_reply(self, text: str) -> bool:
        """An empty text is in every reply, so it is evidence only against an empty one."""
        if self.reply is None:
            return False
        return text in self.reply if text else not self.reply.strip()

    def _quotes_the_reply(self, message: str) -> bool:
        """Python quotes a value in an error as `repr` does, as in "could not convert string to float: 'abc'"."""
        assert self.reply is not None
        return any(
            repr(text)[:SHOWN_CHARACTERS] in message for text in (self.reply, self.reply.strip())
        )


def reached_a_limit(error: BaseException) -> bool:
    """Say whether an exception is a `LimitReached`, or was raised from one on purpose."""
    return any(isinstance(cause, LimitReached) for cause in _causes(error))


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception and those that it wraps. One that merely arose while another was handled is a new fault."""
    yield error
    if error.__cause__ is not None and error.__cause__ is not error:
        yield from _causes(error.__cause__)
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])
