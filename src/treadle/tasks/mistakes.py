"""Tells an error that the policy's mistake caused from a bug in the task that came after one.

The first is scored, so that the policy learns to avoid it. The second says nothing about the
policy, and its episode is excluded. So an error needs evidence to count as the policy's: it has to
be about the very thing that went wrong.
"""

import json
import re
import traceback
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.errors import EpisodeFailed, LimitReached, UserError

# Error messages shorten long values, so only this much of a reply is looked for in them.
QUOTED_CHARACTERS = 40

# These errors come from a bug in the code, whatever the model wrote.
CODE_BUG = re.compile("(Name|UnboundLocal|Import|ModuleNotFound|Indentation|Attribute)Error")
# How clients and agent frameworks word a refused call, and a reply that they could not use.
REFUSED_CALL = re.compile(
    r"\b400\b|Bad ?Request|Context\w*Exceeded|context.(length|window)", re.IGNORECASE
)
UNUSABLE_REPLY = re.compile(
    r"LengthFinishReason|finish_reason|max_(output_)?tokens|IncompleteOutput|ModelBehavior"
    r"|OutputPars|json_invalid|JSONDecodeError|in JSON|of JSON input|response\.(in)?complete"
)
# Python's errors for taking a tool call from a reply that has none.
MISSING_ITEM = re.compile(
    r"IndexError|StopIteration|'NoneType' object is not|not enough values to unpack"
)
# A line of a program's standard error that reports an error.
ERROR_LINE = re.compile(
    r"^\S.*(?:Error|Exception|error|not found|No such file|denied|panicked).*|^(?:Error|ERROR: ).*",
    re.MULTILINE,
)


@dataclass(frozen=True)
class Mistake:
    """What the policy did in its latest call that may make a task raise."""

    # "truncated", "bad_tool_call", "unknown tool", "max_turns", or the message of a `LimitReached`.
    kind: str
    # The text of the reply. It is None if the call was refused for reaching a limit.
    reply: str | None = None
    unknown_tools: tuple[str, ...] = ()

    def explains(self, error: BaseException) -> bool:
        """Say whether a task's exception, or one that led to it, is about this mistake."""
        return any(self._explains_alone(cause) for cause in _causes(error))

    def explains_exit(self, stderr: str) -> bool:
        """Say whether a command failed because of this mistake."""
        error_lines = ERROR_LINE.findall(stderr)
        if not error_lines:
            # An agent that shows no error has given up on the model.
            return True
        return any(self._is_about(line, code=stderr) for line in error_lines)

    def _explains_alone(self, error: BaseException) -> bool:
        if isinstance(error, json.JSONDecodeError):
            # The text that did not parse may as well be a row's.
            return self._is_in_the_reply(error.doc.strip())
        frames = traceback.extract_tb(error.__traceback__)
        raising_line = ""
        if frames:
            raising_line = frames[-1].line or ""
        return self._is_about(f"{type(error).__name__}: {error}", code=raising_line)

    def _is_about(self, message: str, code: str) -> bool:
        """Judge an error by its class and words, and by `code`, which holds the raising line."""
        if CODE_BUG.match(message):
            return False
        if self.reply is None:
            return self.kind in message or bool(REFUSED_CALL.search(message))
        if self.unknown_tools:
            return any(_has_word(message, name) for name in self.unknown_tools)
        if "tool_calls" in code and MISSING_ITEM.search(message):
            return True
        if _quotes(message, self.reply) or _quotes(message, self.reply.strip()):
            return True
        if message.startswith(("KeyError", "TypeError")):
            # A missing option or a wrong argument may be called `max_tokens` too.
            return False
        return bool(UNUSABLE_REPLY.search(message))

    def _is_in_the_reply(self, text: str) -> bool:
        if self.reply is None:
            return False
        if not text:
            # An empty text is in every reply, so it is evidence only against an empty one.
            return not self.reply.strip()
        return text in self.reply


def is_caused_by_policy(error: Exception, mistake: Mistake | None) -> bool:
    """Say whether a task's exception should be scored, given the policy's latest mistake."""
    if _is_infrastructure(error):
        return False
    if any(isinstance(cause, LimitReached) for cause in _causes(error)):
        return True
    return mistake is not None and mistake.explains(error)


def _is_infrastructure(error: Exception) -> bool:
    if isinstance(error, UserError | EpisodeFailed):
        return True
    # Each HTTP client has a different class for a failed connection.
    return any("Connect" in base.__name__ for base in type(error).__mro__)


def _causes(error: BaseException) -> Iterator[BaseException]:
    """Yield an exception and those that it wraps on purpose.

    One that merely arose while another was handled is a new fault, so `__context__` is not read.
    """
    yield error
    if error.__cause__ is not None and error.__cause__ is not error:
        yield from _causes(error.__cause__)
    if isinstance(error, BaseExceptionGroup):
        yield from _causes(error.exceptions[0])


def _has_word(message: str, word: str) -> bool:
    return bool(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", message))


def _quotes(message: str, text: str) -> bool:
    """Look for a text's `repr`, as in "could not convert string to float: 'abc'"."""
    return repr(text)[:QUOTED_CHARACTERS] in message
