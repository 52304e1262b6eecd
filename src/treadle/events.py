"""The kinds of event in an episode, and ready-made contracts over them."""

from treadle.tasks.events.contracts import at_most, before, never, where
from treadle.tasks.events.kinds import (
    Aggregate,
    Event,
    Message,
    NoteRead,
    NoteWrite,
    Spawn,
    Stop,
    ToolCall,
)

__all__ = [
    "Aggregate",
    "Event",
    "Message",
    "NoteRead",
    "NoteWrite",
    "Spawn",
    "Stop",
    "ToolCall",
    "at_most",
    "before",
    "never",
    "where",
]
