"""Blocking tools run on threads, so that a turn's calls and a process's episodes go on side by side."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from treadle.runtime.abandoning import Abandoned, abandon

GRACE_SECONDS = 1.0

_abandoned: dict[threading.Thread, float] = {}  # since when


async def in_thread(call: Callable[[], Any]) -> Any:
    future: Future[Any] = Future()

    def work() -> None:
        with contextlib.suppress(Abandoned, InvalidStateError):
            try:
                result = call()
            except (
                Exception,
                SystemExit,
            ) as error:  # an event loop would take these two personally
                is_plain = not isinstance(error, StopIteration | SystemExit)
                future.set_exception(error if is_plain else RuntimeError(repr(error)))
            else:
                future.set_result(result)

    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        return await asyncio.wrap_future(future)
    except asyncio.CancelledError:
        if thread.is_alive():
            abandon(thread)
            _abandoned[thread] = time.monotonic()
        raise


def any_stuck() -> bool:
    """In native code, where only the end of the process can stop it."""
    for thread in [thread for thread in _abandoned if not thread.is_alive()]:
        del _abandoned[thread]
    return any(time.monotonic() - since > GRACE_SECONDS for since in _abandoned.values())
