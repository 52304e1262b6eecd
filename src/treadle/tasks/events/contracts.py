"""A contract is a function `(event, earlier)` that says whether an event may follow those before.

The ready-made ones pick events by a tool or its name, by a class of event, or with `where`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.tasks.events.kinds import Event, NoteWrite, ToolCall
from treadle.tasks.functions import name_of

Contract = Callable[[Event, Sequence[Event]], Any]


@dataclass(frozen=True)
class Matcher:
    """Picks some of an episode's events."""

    matches: Callable[[Event], Any]
    # It is set if those are the calls of one tool.
    tool_name: str | None = None


@dataclass(frozen=True)
class ReadyMade:
    """A contract that shows how it picks events, so that a mistake in that can be pointed out."""

    holds: Contract
    matchers: tuple[Matcher, ...]

    def __call__(self, event: Event, earlier: Sequence[Event]) -> Any:
        """Say whether the event may follow the earlier ones."""
        return self.holds(event, earlier)


# A bare function is always a tool, and is never called here, since a tool may have effects.
Selector = str | Callable[..., Any] | type[Event] | Matcher


def where(predicate: Callable[[Any], Any]) -> Matcher:
    """Pick the events for which `predicate(event)` is true."""
    if not callable(predicate):
        raise TypeError(f"where takes a function of an event, not {predicate!r:.80}")
    return Matcher(predicate)


def never(what: Selector) -> Contract:
    """Return a contract that any such event breaks."""
    return at_most(0, what)


def at_most(count: int, what: Selector) -> Contract:
    """Return a contract that allows `count` such events. Blocked and failed calls count too."""
    if not isinstance(count, int) or count < 0:
        raise ValueError(f"at_most takes a whole number of at least 0 first, not {count!r:.80}")
    matcher = _matcher(what)

    def holds(event: Event, earlier: Sequence[Event]) -> bool:
        if not matcher.matches(event):
            return True
        return sum(1 for other in earlier if matcher.matches(other)) < count

    return ReadyMade(holds, (matcher,))


def before(first: Selector, then: Selector) -> Contract:
    """Return a contract that allows an event like `then` only after one like `first` succeeded."""
    firsts = _matcher(first)
    thens = _matcher(then)

    def holds(event: Event, earlier: Sequence[Event]) -> bool:
        if not thens.matches(event):
            return True
        return any(firsts.matches(other) and _succeeded_before(other, event) for other in earlier)

    return ReadyMade(holds, (firsts, thens))


def matchers_of(contract: Contract) -> tuple[Matcher, ...]:
    """Return how a ready-made contract picks events. Of any other, that is not known."""
    if isinstance(contract, ReadyMade):
        return contract.matchers
    return ()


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


def _matcher(what: Selector) -> Matcher:
    if isinstance(what, Matcher):
        return what
    if isinstance(what, type):
        if not issubclass(what, Event):
            raise TypeError(f"{what.__name__} is not one of the classes in treadle.events")
        return Matcher(lambda event: isinstance(event, what))
    if isinstance(what, str):
        return _calls_of(what)
    if not callable(what):
        raise TypeError(
            "pick events by a tool, its name, a class of event or events.where, "
            f"not by {what!r:.80}"
        )
    if name_of(what) == "lambda":
        raise TypeError("a function here means a tool. To test events, write events.where(lambda)")
    return _calls_of(name_of(what))


def _calls_of(tool_name: str) -> Matcher:
    return Matcher(lambda event: isinstance(event, ToolCall) and event.name == tool_name, tool_name)


def _succeeded_before(first: Event, then: Event) -> bool:
    if isinstance(first, NoteWrite):
        return not first.stale
    if not isinstance(first, ToolCall):
        return True
    # The tool calls of one reply run at the same time.
    is_simultaneous = isinstance(then, ToolCall) and then.call == first.call
    return first.result is not None and not is_simultaneous
