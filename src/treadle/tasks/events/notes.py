"""Notes that an episode's roles share. A write that rests on an outdated read is refused."""

from collections.abc import Callable
from typing import Any, NamedTuple

from treadle.errors import StaleRead, ToolError
from treadle.tasks.events.kinds import NoteRead, NoteWrite
from treadle.tasks.events.log import EventLog


class Note(NamedTuple):
    """A note's text, and how often it has been written."""

    text: str | None
    version: int


UNWRITTEN = Note(None, 0)


class Notes:
    """One role's access to the episode's notes. It remembers which versions the role has read."""

    def __init__(
        self, shared: dict[str, Note], log: EventLog, record: Callable[..., object]
    ) -> None:
        """`record(kind, **fields)` adds an event in the role's name."""
        self._shared = shared
        # With the log's lock, the events are in the order in which the notes changed.
        self._lock = log.lock
        self._log = log
        self._record = record
        self._versions_read: dict[str, int] = {}

    def read(self, name: str) -> str | None:
        """Return a note's text, or None if nobody has written it."""
        _require_text("a note's name", name)
        with self._lock:
            note = self._shared.get(name, UNWRITTEN)
            self._versions_read[name] = note.version
            self._record(NoteRead, name=name, version=note.version, text=note.text)
        return note.text

    def write(self, name: str, text: str) -> None:
        """Set a note's text. Raises `StaleRead` if any note that was read has changed since."""
        _require_text("a note's name", name)
        _require_text("a note", text)
        with self._lock:
            stale = self._stale_names()
            version = self._shared.get(name, UNWRITTEN).version
            if not stale:
                version += 1
                self._shared[name] = Note(text, version)
                if name in self._versions_read:
                    self._versions_read[name] = version
            self._record(NoteWrite, name=name, version=version, text=text, stale=stale)
        if stale:
            raise StaleRead(stale)

    def fork(self) -> "Notes":
        """Return an access with no reads yet, for one of several parallel calls in a role."""
        return Notes(self._shared, self._log, self._record)

    @property
    def tools(self) -> list[Callable[..., Any]]:
        """The tools `read_note` and `write_note`, for `run`."""

        async def read_note(name: str) -> str:
            """Read a note that the team shares."""
            text = self.read(name)
            if text is None:
                names = ", ".join(self._shared) or "none yet"
                raise ToolError(f"there is no note '{name}'. The notes are: {names}")
            return text

        async def write_note(name: str, text: str) -> str:
            """Replace the text of a note that the team shares."""
            self.write(name, text)
            return "Written."

        return [read_note, write_note]

    def _stale_names(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, version in self._versions_read.items()
            if self._shared.get(name, UNWRITTEN).version != version
        )


def _require_text(what: str, value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"{what} must be text, not {value!r:.80}. json.dumps makes text of data")
