"""A contract is a function `(event, earlier)` that says whether an event may follow those before.

The ready-made ones pick events by a tool's name, by a class of event, or by a function of an event.
"""

from collections.abc import Callable, Sequence
from typing import Any

from treadle.tasks.events.kinds import Event, NoteWrite, ToolCall

Contract = Callable[[Event, Sequence[Event]], Any]
Selector = str | type[Event] | Callable[[Any], Any]


def never(what: Selector) -> Contract:
    """Return a contract that any such event breaks."""
    return at_most(0, what)


def at_most(count: int, what: Selector) -> Contract:
    """Return a contract that allows `count` such events. Blocked and failed calls count too."""
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"at_most takes a whole number of at least 0 first, not {count!r:.80}")
    matches = _matcher(what)

    def holds(event: Event, earlier: Sequence[Event]) -> bool:
        if not matches(event):
            return True
        return sum(map(matches, earlier)) < count

    return holds


def before(first: Selector, then: Selector) -> Contract:
    """Return a contract that allows an event like `then` only after one like `first` succeeded."""
    is_first = _matcher(first)
    is_then = _matcher(then)

    def holds(event: Event, earlier: Sequence[Event]) -> bool:
        if not is_then(event):
            return True
        return any(is_first(other) and _succeeded_before(other, event) for other in earlier)

    return holds


def first_breaking(contract: Contract, events: Sequence[Event]) -> Event | None:
    """Return the first event that breaks a contract, or None if it holds throughout."""
    for event in events:
        holds = contract(event, events[: event.step])
        # A forgotten `return` would otherwise break every episode, and so would an `async def`
        # break none.
        if not hasattr(holds, "__bool__") or holds is None:
            raise TypeError(f"a contract must return True or False, not {holds!r:.80}")
        if not holds:
            return event
    return None


def _matcher(what: Selector) -> Callable[[Event], bool]:
    if isinstance(what, str):
        return lambda event: isinstance(event, ToolCall) and event.name == what
    if isinstance(what, type):
        if not issubclass(what, Event):
            raise TypeError(f"{what.__name__} is not one of the classes in treadle.events")
        return lambda event: isinstance(event, what)
    if not callable(what):
        raise TypeError(
            f"pick events by a tool's name, a class of event or a function, not by {what!r:.80}"
        )
    return lambda event: bool(what(event))


def _succeeded_before(first: Event, then: Event) -> bool:
    if isinstance(first, NoteWrite):
        return not first.stale
    if not isinstance(first, ToolCall):
        return True
    # The tool calls of one reply run at the same time.
    is_simultaneous = isinstance(then, ToolCall) and then.call == first.call
    return first.result is not None and not is_simultaneous
