"""A child process: `python -m treadle.tasks.processes DESCRIPTOR`. It never imports torch."""

import os
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Connection

from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.processes.host import Host
from treadle.tasks.processes.protocol import Loaded


def main() -> None:
    # Standard input closes when the trainer dies. A shell then ends this process and all that it started, which
    # a thread could not do while native code holds the interpreter.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # or a grandchild would hide this process's death
    try:
        host = Host(connection.recv(), connection.send)
    except Exception as error:
        connection.send(Loaded([], str(error) if isinstance(error, UserError) else user_traceback(error)))
        return
    connection.send(Loaded(host.signatures))
    threading.Thread(target=_listen, args=(connection, host), daemon=True).start()
    while True:
        host.turn(60)


def _listen(connection: Connection, host: Host) -> None:
    try:
        while True:
            host.submit(connection.recv())
    except EOFError:
        pass  # the trainer has gone
    except Exception:  # a row that cannot be unpickled here
        traceback.print_exc()
        os._exit(1)


main()
