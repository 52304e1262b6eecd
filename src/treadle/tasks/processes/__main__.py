"""A child process: `python -m treadle.tasks.processes DESCRIPTOR`. It never imports torch."""

import os
import threading
import traceback
from multiprocessing.connection import Connection

from treadle.errors import UserError
from treadle.tasks.functions import user_traceback
from treadle.tasks.processes.child import connect_to_parent
from treadle.tasks.processes.host import Host
from treadle.tasks.processes.protocol import Loaded


def main() -> None:
    connection = connect_to_parent()
    try:
        host = Host(connection.recv(), connection.send)
    except Exception as error:
        connection.send(
            Loaded([], str(error) if isinstance(error, UserError) else user_traceback(error))
        )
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
