"""Remote calls between the two processes.

Either process may call the other, also while it waits for an answer, so calls nest as they would
on one stack. Each message is a line of JSON, in one of three forms:

    [side effects, "call", operation, target, arguments, keywords]
    [side effects, "returned", value]
    [side effects, "raised", exception]

The side effects are what one process would simply have seen, such as printed text or a patch.
"""

import abc
import operator
import os
import socket
import threading
from collections.abc import Callable

# These are imported by name, since the tests may patch the module.
from json import dumps, loads
from typing import Any

from .codec import MessageCodec
from .event_loops import run_to_completion
from .proxies import SPECIAL_METHODS

OPERATIONS: dict[str, Callable[..., Any]] = {
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "__await__": run_to_completion,
    # Unlike the methods themselves, these fall back on other methods or raise the usual TypeError.
    "__call__": operator.call,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "__iter__": iter,
    "__len__": len,
    "__hash__": hash,
}


class RpcEndpoint(abc.ABC):
    """One end of the connection. Each of the two processes has a subclass."""

    def __init__(self, connection: socket.socket, id_sign: int) -> None:
        self.codec = MessageCodec(self.forward, id_sign)
        self._stream = connection.makefile("rwb")
        # Only one thread at a time may have calls under way.
        self._lock = threading.RLock()
        # This counts the calls in both directions.
        self._open_calls = 0

    def call(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Have the other process carry out an operation on one of its objects."""
        with self._lock:
            self._send("call", operation, target, arguments, tuple(keywords.items()))
            self._open_calls += 1
            kind, *body = self._receive()
            while kind == "call":
                self._answer(*body)
                kind, *body = self._receive()
            self._close_call()

        outcome = body[0]
        self.on_call_ended()
        if kind == "raised":
            self.on_remote_error(outcome)
            raise outcome
        return outcome

    def forward(self, operation: str, proxy: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Pass an operation on a proxy to the object that it stands for."""
        return self.call(operation, proxy, *arguments, **keywords)

    def serve(self) -> None:
        """Answer calls until the other process ends."""
        while True:
            _, *body = self._receive()
            self._answer(*body)

    def execute(self, operation: str, target: Any, /, *arguments: Any, **keywords: Any) -> Any:
        """Carry out an operation that the other process has called for."""
        if operation in OPERATIONS:
            return OPERATIONS[operation](target, *arguments, **keywords)
        if operation not in SPECIAL_METHODS:
            raise TypeError(f"there is no operation {operation}")
        method = getattr(type(target), operation)
        return method(target, *arguments, **keywords)

    @abc.abstractmethod
    def take_side_effects(self) -> Any:
        """Return what has happened here since the last message, to be sent with the next."""

    @abc.abstractmethod
    def apply_side_effects(self, side_effects: Any) -> None:
        """Repeat here what has happened in the other process."""

    def on_call_ended(self) -> None:  # noqa: B027 (a subclass need not override it)
        """React to the end of a call that this process made."""

    def on_remote_error(self, error: BaseException) -> None:  # noqa: B027
        """React to an exception from the other process, just before it is raised here."""

    def _answer(self, operation: str, target: Any, arguments: Any, keywords: Any) -> None:
        self._open_calls += 1
        try:
            value = self.execute(operation, target, *arguments, **dict(keywords))
        except BaseException as error:
            self._send("raised", error)
        else:
            self._send("returned", value)
        self._close_call()

    def _close_call(self) -> None:
        self._open_calls -= 1
        if self._open_calls == 0:
            self.codec.forget_old_containers()

    # A broken connection ends the process at once, and raises nothing. A test that expects an
    # exception would otherwise pass.

    def _send(self, *parts: Any) -> None:
        try:
            message = self.codec.encode_message([self.take_side_effects(), *parts])
            self._stream.write(dumps(message, check_circular=False).encode() + b"\n")
            self._stream.flush()
        except BaseException:
            os._exit(1)

    def _receive(self) -> list[Any]:
        try:
            message = loads(self._stream.readline())
            side_effects, *parts = self.codec.decode_message(message)
            self.apply_side_effects(side_effects)
        except BaseException:
            os._exit(1)
        return parts
