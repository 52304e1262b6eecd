"""The first program in a sandbox without a network: `python entry.py DESCRIPTOR PORT PROGRAM ...`.

It listens on the gateway's port, hands that socket out to the bridge, and becomes the program. It is run with the
standard library alone.
"""

import os
import signal
import socket
import sys


def main() -> None:
    descriptor, port, *words = sys.argv[1:]
    with (
        socket.socket(fileno=int(descriptor)) as outside,
        socket.create_server(("127.0.0.1", int(port))) as listener,
    ):
        socket.send_fds(outside, [b"listening"], [listener.fileno()])
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores these, and the program would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvp(words[0], words)


if __name__ == "__main__":
    main()
