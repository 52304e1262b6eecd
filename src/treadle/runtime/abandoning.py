"""A thread cannot be killed, but it can be told to stop as soon as it runs Python code."""

import ctypes
import threading


class Abandoned(BaseException):
    """Ends work that nobody waits for any more."""


def abandon(thread: threading.Thread) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(
        ctypes.c_ulong(thread.ident or 0), ctypes.py_object(Abandoned)
    )
