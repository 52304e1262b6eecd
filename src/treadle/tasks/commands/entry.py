"""The first program in a sandbox without a network: `python entry.py DESCRIPTOR PORT PROGRAM ...`.

It runs with the standard library alone.
"""

import os
import signal
import socket
import sys


def main() -> None:
    """Listen on the gateway's port, hand that socket to the forwarder, and become the program."""
    descriptor, port, *command = sys.argv[1:]
    with (
        socket.socket(fileno=int(descriptor)) as forwarder,
        socket.create_server(("127.0.0.1", int(port))) as listener,
    ):
        socket.send_fds(forwarder, [b"listening"], [listener.fileno()])
    # Python ignores these two signals, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execvp(command[0], command)


if __name__ == "__main__":
    main()
