"""The kinds of event that an episode records."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal


@dataclass(frozen=True)
class Event:
    """One thing that happened in an episode."""

    kind: ClassVar[str]

    # Its place among the episode's events, from 0.
    step: int
    # The role that acted. It is empty for the episode itself.
    role: str
    # The index of the model call that it belongs to. It is None before the role's first call.
    call: int | None


@dataclass(frozen=True)
class Spawn(Event):
    """A role set another to work for the first time."""

    kind = "spawn"

    child: str


@dataclass(frozen=True)
class Message(Event):
    """A reply of the model, or a text that the task passed from one role to another."""

    kind = "message"

    text: str
    # The role that it went to. It is None for a reply of the model.
    to: str | None = None
    # Why the reply ended, as in `Reply.end_reason`.
    end_reason: str | None = None


@dataclass(frozen=True)
class ToolCall(Event):
    """The model asked for a tool. What came of it is filled in when that is known."""

    kind = "tool_call"

    name: str
    # The arguments as the model wrote them.
    arguments: dict[str, Any]
    verdict: Literal["allowed", "rewritten", "blocked"] = "allowed"
    # The arguments that the tool got instead, if a hook rewrote them.
    rewritten: dict[str, Any] | None = None
    # What the model read. Both are None while the tool runs, and if it never ran.
    result: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Aggregate(Event):
    """The task made one result of several replies."""

    kind = "aggregate"

    # The indices of the model calls whose replies went into it.
    sources: tuple[int, ...]
    result: str


@dataclass(frozen=True)
class NoteRead(Event):
    """A role read a shared note. One that nobody has written has version 0 and no text."""

    kind = "note_read"

    name: str
    version: int
    text: str | None


@dataclass(frozen=True)
class NoteWrite(Event):
    """A role wrote a shared note, or tried to."""

    kind = "note_write"

    name: str
    # The note's version afterwards.
    version: int
    text: str
    # The notes that had changed since the role read them. If there are any, nothing was written.
    stale: tuple[str, ...] = ()


@dataclass(frozen=True)
class Stop(Event):
    """A loop of `run` ended, or the episode did."""

    kind = "stop"

    of: Literal["loop", "episode"]
    reason: str


KINDS: dict[str, type[Event]] = {kind.kind: kind for kind in Event.__subclasses__()}
