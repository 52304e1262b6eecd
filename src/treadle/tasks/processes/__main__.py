"""A child process: `python -m treadle.tasks.processes DESCRIPTOR`. It never imports torch."""

import os
import threading
import traceback
from multiprocessing.connection import Connection

from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.processes.child import connect_to_parent
from treadle.tasks.processes.host import JobHost
from treadle.tasks.processes.protocol import Loaded

IDLE_TURN_SECONDS = 60


def main() -> None:
    """Load the program, and run jobs on the main thread until the process is killed."""
    connection = connect_to_parent()
    try:
        program = connection.recv()
        host = JobHost(program, connection.send)
    except UserError as error:
        connection.send(Loaded([], error=str(error)))
        return
    except Exception as error:
        connection.send(Loaded([], error=user_traceback(error)))
        return
    connection.send(Loaded(host.signatures))

    threading.Thread(target=_receive_commands, args=(connection, host), daemon=True).start()
    while True:
        host.turn(IDLE_TURN_SECONDS)


def _receive_commands(connection: Connection, host: JobHost) -> None:
    try:
        while True:
            host.submit(connection.recv())
    except EOFError:
        # The trainer has gone.
        pass
    except Exception:
        # A row cannot be unpickled here.
        traceback.print_exc()
        os._exit(1)


main()
