"""The one way out of a sandbox without a network: the gateway's port is forwarded to the gateway.

`entry.py` listens on that port within the sandbox, and hands the listening socket out. Connections
to it are then accepted here. This runs on threads, because a reward that is not `async` can hold
up the event loop of the process that runs the command.
"""

import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path

ENTRY_SCRIPT = Path(__file__).with_name("entry.py")
# Further connections wait until one of these ends.
MAX_CONNECTIONS = 256
CHUNK_BYTES = 2**16


class PortForwarder:
    """Passes connections to a port within one sandbox on to the same port on this machine."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._outer_end, self.sandbox_end = socket.socketpair()
        self._listener: socket.socket | None = None
        self._free_slots = threading.Semaphore(MAX_CONNECTIONS)
        self._is_closed = False
        threading.Thread(target=self._accept_connections, daemon=True).start()

    def entry_arguments(self) -> list[str]:
        """Return the arguments that go before the program, which must inherit `sandbox_end`."""
        version = f"{sys.version_info.major}.{sys.version_info.minor}"
        python = Path(sys.base_prefix, "bin", f"python{version}").resolve()
        descriptor = self.sandbox_end.fileno()
        return [str(python), "-ISc", ENTRY_SCRIPT.read_text(), str(descriptor), str(self._port)]

    def close(self) -> None:
        """Stop accepting. Call this once the sandbox has ended, and its connections with it."""
        self._is_closed = True
        self.sandbox_end.close()
        # Wake the thread, whichever of these three it is waiting for.
        self._free_slots.release()
        for awaited in (self._outer_end, self._listener):
            if awaited is not None:
                with suppress(OSError):
                    awaited.shutdown(socket.SHUT_RDWR)

    def _accept_connections(self) -> None:
        with suppress(OSError), self._outer_end:
            _, descriptors, _, _ = socket.recv_fds(self._outer_end, bufsize=16, maxfds=1)
            if not descriptors:
                # The sandbox did not start.
                return
            self._listener = socket.socket(fileno=descriptors[0])
            with self._listener:
                while True:
                    self._free_slots.acquire()
                    if self._is_closed:
                        return
                    client, _ = self._listener.accept()
                    threading.Thread(target=self._forward, args=(client,), daemon=True).start()

    def _forward(self, client: socket.socket) -> None:
        address = ("127.0.0.1", self._port)
        with suppress(OSError), client, socket.create_connection(address) as gateway:
            for end in (client, gateway):
                # Without this, the last part of each message waits for 40 ms.
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            requests = threading.Thread(target=_copy_stream, args=(client, gateway), daemon=True)
            requests.start()
            _copy_stream(gateway, client)
            requests.join()
        self._free_slots.release()


def _copy_stream(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):
        while True:
            chunk = source.recv(CHUNK_BYTES)
            if not chunk:
                break
            target.sendall(chunk)
    # The stream's end is passed on too, since the gateway cancels a call whose client has left.
    with suppress(OSError):
        target.shutdown(socket.SHUT_WR)
