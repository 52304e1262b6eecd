"""Runs a coroutine for the other process, even while this thread's event loop waits for it.

An async test awaits the solution, which awaits a callback of the test. The test's loop is then
blocked in a remote call, so the callback needs a second loop. asyncio has no public way to start
one in the same thread. Another thread will not do, because the callback may use what belongs to
this one, such as an SQLite connection. So this module, and no other, uses the underscored
functions that asyncio exports for the authors of event loops and tasks.

asyncio is slow to import and few tests need it, so it is imported inside the functions.
"""

import contextlib
from collections.abc import Awaitable, Iterator
from typing import Any

# Loops are reused, since locks, tasks and generators belong to the loop that first ran them.
_loops: list[Any] = []


def run_to_completion(awaitable: Awaitable[Any]) -> Any:
    """Block until the awaitable has ended, and return its result."""
    with _running_loop_set_aside():
        return _idle_loop().run_until_complete(as_coroutine(awaitable))


async def as_coroutine(awaitable: Awaitable[Any]) -> Any:
    """Wrap any awaitable in a real coroutine, which is all that `asyncio.run` accepts."""
    return await awaitable


def _idle_loop() -> Any:
    import asyncio

    for loop in _loops:
        if not loop.is_running():
            return loop
    loop = asyncio.new_event_loop()
    _loops.append(loop)
    return loop


@contextlib.contextmanager
def _running_loop_set_aside() -> Iterator[None]:
    """Have asyncio believe that no loop and no task are running in this thread."""
    import asyncio

    blocked_loop = _running_loop()
    if blocked_loop is None:
        yield
        return

    # Since Python 3.14 the running task belongs to the thread, and would block the second loop.
    blocked_task = asyncio.current_task()
    if blocked_task is not None:
        asyncio._leave_task(blocked_loop, blocked_task)
    asyncio._set_running_loop(None)
    try:
        yield
    finally:
        asyncio._set_running_loop(blocked_loop)
        if blocked_task is not None:
            asyncio._enter_task(blocked_loop, blocked_task)


def _running_loop() -> Any:
    import asyncio

    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None
