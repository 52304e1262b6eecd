"""The one way out of a sandbox without a network: connections to the gateway's port are passed on to the gateway.

It runs on threads, because a plain reward can hold up the event loop of the process that runs the command.
"""

import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

ENTRY = Path(__file__).with_name("entry.py")
MOST_CONNECTIONS = 256  # at once; further ones wait
CHUNK_BYTES = 2**16


class Bridge:
    def __init__(self, port: int) -> None:
        self._port = port
        self._outside, self.inside = socket.socketpair()
        self._listener: socket.socket | None = None
        self._room = threading.Semaphore(MOST_CONNECTIONS)
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._is_closed = False
        self._thread.start()

    def entry_words(self) -> list[str]:
        """Return what goes before the program. The process must inherit `inside`."""
        python = str(
            Path(sys.base_prefix, "bin", "python{}.{}".format(*sys.version_info)).resolve()
        )
        return [python, "-ISc", ENTRY.read_text(), str(self.inside.fileno()), str(self._port)]

    def close(self) -> None:
        """Call it once the sandbox has ended, which has ended its connections."""
        self._is_closed = True
        self.inside.close()
        self._room.release()
        for waiting in (self._outside, self._listener):
            if waiting:
                with suppress(OSError):
                    waiting.shutdown(socket.SHUT_RDWR)  # which wakes the thread

    def _serve(self) -> None:
        with suppress(OSError), self._outside:
            _, descriptors, _, _ = socket.recv_fds(self._outside, 16, 1)
            if not descriptors:
                return  # the sandbox did not start
            with socket.socket(fileno=descriptors[0]) as self._listener:
                while self._room.acquire() and not self._is_closed:
                    client, _ = self._listener.accept()
                    threading.Thread(target=self._connect, args=(client,), daemon=True).start()

    def _connect(self, client: socket.socket) -> None:
        with (
            suppress(OSError),
            client,
            socket.create_connection(("127.0.0.1", self._port)) as gateway,
        ):
            for end in (client, gateway):
                end.setsockopt(
                    socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
                )  # or each last part waits 40 ms
            requests = threading.Thread(target=_pass_on, args=(client, gateway), daemon=True)
            requests.start()
            _pass_on(gateway, client)
            requests.join()
        self._room.release()


def _pass_on(source: socket.socket, target: socket.socket) -> None:
    """The end of the stream is passed on too, since the gateway cancels a call whose client has left."""
    with suppress(OSError):
        for chunk in iter(lambda: source.recv(CHUNK_BYTES), b""):
            target.sendall(chunk)
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
