"""Runs blocking tools on threads, so that a turn's calls and a process's episodes go on at once."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from treadle.runtime.system.threads import Abandoned, abandon

# A thread that still lives this long after it was told to stop is stuck.
GRACE_SECONDS = 1.0

_abandoned_at: dict[threading.Thread, float] = {}


async def in_thread(function: Callable[[], Any]) -> Any:
    """Call a function on a new thread. If the wait is cancelled, the thread is told to stop."""
    result: Future[Any] = Future()
    thread = threading.Thread(
        target=_call_into, args=(function, result), name="treadle-tool", daemon=True
    )
    thread.start()
    try:
        return await asyncio.wrap_future(result)
    except asyncio.CancelledError:
        if thread.is_alive():
            abandon(thread)
            _abandoned_at[thread] = time.monotonic()
        raise


def _call_into(function: Callable[[], Any], result: Future[Any]) -> None:
    # Either error means that nobody waits for the result any more.
    with contextlib.suppress(Abandoned, InvalidStateError):
        try:
            value = function()
        except (StopIteration, SystemExit) as error:
            # The event loop would refuse the first of these, and would stop at the second.
            result.set_exception(RuntimeError(repr(error)))
        except Exception as error:
            result.set_exception(error)
        else:
            result.set_result(value)


def any_stuck() -> bool:
    """Say whether a thread is stuck in native code, where only the end of the process stops it."""
    for thread in list(_abandoned_at):
        if not thread.is_alive():
            del _abandoned_at[thread]
    now = time.monotonic()
    return any(now - moment > GRACE_SECONDS for moment in _abandoned_at.values())
