"""A child process: `python -m treadle.tasks.processes DESCRIPTOR`. It never imports torch."""

import asyncio
import ctypes
import os
import signal
import sys
import threading
from multiprocessing.connection import Connection

from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.processes.host import Host
from treadle.tasks.processes.protocol import Loaded

PR_SET_PDEATHSIG = 1


def main() -> None:
    if sys.platform == "linux":  # ends this process with its parent, even if it is stuck in native code
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # or a grandchild would hide this process's death
    try:
        host = Host(connection.recv(), connection.send)
    except Exception as error:
        connection.send(Loaded([], str(error) if isinstance(error, UserError) else user_traceback(error)))
        return
    connection.send(Loaded(host.signatures))
    loop = asyncio.new_event_loop()
    threading.Thread(target=_listen, args=(connection, loop, host), daemon=True).start()
    loop.run_forever()


def _listen(connection: Connection, loop: asyncio.AbstractEventLoop, host: Host) -> None:
    try:
        while True:
            loop.call_soon_threadsafe(host.handle, connection.recv())
    finally:  # the trainer has gone
        os.killpg(0, signal.SIGKILL)


main()
