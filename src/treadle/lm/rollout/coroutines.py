"""Runs coroutines without an event loop, so that the worker decides when anything happens.

A coroutine runs until it awaits a `Pending` that has no value. It goes on at the moment when that
gets one, inside the call to `resolve`. So nothing depends on threads or timing, and a worker can
run inside a program that has an asyncio loop of its own, such as a notebook.
"""

from collections.abc import Coroutine, Generator
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Pending(Generic[T]):
    """A value that will arrive later. Any number of coroutines can await it."""

    def __init__(self) -> None:
        self._has_value = False
        self._value: T
        self._waiting: list[Coroutine[Any, None, None]] = []

    def resolve(self, value: T) -> None:
        """Set the value, and run each coroutine that awaits it until that has to wait again."""
        self._value = value
        self._has_value = True
        while self._waiting:
            run(self._waiting.pop(0))

    def __await__(self) -> Generator["Pending[T]", None, T]:
        if not self._has_value:
            yield self
        return self._value

    def add_waiter(self, coroutine: Coroutine[Any, None, None]) -> None:
        """Remember a coroutine that has stopped at this value."""
        self._waiting.append(coroutine)


def run(coroutine: Coroutine[Any, None, None]) -> None:
    """Run a coroutine until it ends or has to wait.

    To cancel it, drop what it waits for. It is then freed like any other object.
    """
    try:
        awaited = coroutine.send(None)
    except StopIteration:
        return
    awaited.add_waiter(coroutine)
