"""Stops a thread that runs a user's code, once nobody waits for its result.

A tool that has timed out, or an environment that hangs, would otherwise go on for ever. A loop in
Python would also take the interpreter's lock from every other episode of its process.

Python's `threading` cannot stop a thread. A flag needs the user's code to look at it, a signal
reaches only the main thread, and a trace function would slow all of that code and displace
debuggers. What remains is `PyThreadState_SetAsyncExc`, a documented function of CPython's C API,
which is called here through ctypes.

What can go wrong:

- The exception arrives only when the thread next runs Python code. A thread that sleeps, waits for
  a lock or is inside native code goes on until that call returns. So callers never wait for the
  thread, and they make it a daemon.
- It can arrive at any line, even in a `finally` block, and leave the user's objects half changed.
  So the thread's result is never used.
- The user's code can swallow it with a bare `except:`.
"""

import ctypes
import threading


class Abandoned(BaseException):
    """Ends work that nobody waits for any more. `except Exception` does not catch it."""


def abandon(thread: threading.Thread) -> None:
    """Raise `Abandoned` in a thread as soon as it runs Python code, and return at once."""
    if thread.ident is None:
        return
    thread_id = ctypes.c_ulong(thread.ident)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread_id, ctypes.py_object(Abandoned))
