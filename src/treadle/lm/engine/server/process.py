"""One life of an inference server: its process, its scratch folder and its address."""

import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx

from treadle.errors import UserError
from treadle.lm.engine.server.backends import Json, ServerBackend, ServerLaunch
from treadle.lm.settings import EngineSettings, ServerSettings

# This script runs the server. A subshell waits for the end of standard input, which comes however
# Treadle ends. It then ends the whole process group, and removes the scratch folders.
WATCHDOG_SCRIPT = """
weights=$1; shift
exec 3<&0
(trap "" TERM; read _ <&3; kill -TERM 0; sleep 3; rm -rf "$0" "$weights"; kill -KILL 0) &
exec "$@" </dev/null 3<&-
"""
# Files here are in main memory. Only Linux has it.
SHARED_MEMORY = "/dev/shm"
QUOTED_LINES = 6
# pydantic gives its reason in a line of its own.
ERROR_PATTERN = re.compile(
    r"[\w.]*(Error|Exception|: error): .*|(Assertion failed|Value error), .*"
)


class ServerFault(Exception):
    """The server failed in a way that a restart may mend."""


class ServerRefusal(ServerFault):
    """The server refused a request, and would do so again after a restart."""


def find_program(settings: EngineSettings) -> str:
    """Return the absolute path of the server's program, or say how to install it."""
    name = settings.server.program or settings.engine
    command = name
    if name.startswith("~"):
        command = str(Path(name).expanduser())
    program = shutil.which(command)
    if program is None:
        raise UserError(
            f"engine: there is no program '{name}' that can be run. Install {settings.engine} in "
            "an environment of its own, and name its program with "
            f"--set server.program=ENV/bin/{settings.engine}."
        )
    return str(Path(program).absolute())


def check_status(response: httpx.Response) -> None:
    """Raise a `ServerFault` unless the response says that the request succeeded."""
    if response.is_success:
        return
    route = response.url.path
    message = f"it answered {route} with status {response.status_code}: {response.text[:500]}"
    if response.is_client_error:
        raise ServerRefusal(message)
    raise ServerFault(message)


class ServerProcess:
    """A server that has been started, and that ends when this process does."""

    def __init__(
        self, program: str, backend: ServerBackend, launch: ServerLaunch, settings: ServerSettings
    ) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix="treadle-"))
        self._shared_folder = self.folder
        if os.access(SHARED_MEMORY, os.W_OK):
            self._shared_folder = Path(tempfile.mkdtemp(prefix="treadle-", dir=SHARED_MEMORY))
        self._timeout = settings.timeout
        # Letters come first, so that no parser takes the key for a number.
        self._key = f"key{secrets.token_hex(24)}"

        address: Path | int
        self._socket: str | None = None
        if backend.takes_unix_socket:
            address = self.folder / "socket"
            self._socket = str(address)
            self._url = "http://localhost"
        else:
            address = _free_port()
            self._url = f"http://127.0.0.1:{address}"
        options = self.client_options(httpx.HTTPTransport)
        self._client = httpx.Client(**options, timeout=settings.timeout)

        command = [
            program,
            *backend.arguments(launch, address),
            *backend.key_arguments(self._key, self.folder),
            *settings.args,
        ]
        environment = {
            "GLOO_SOCKET_IFNAME": "lo",
            **os.environ,
            # Servers call compilers and helpers that their own environment installed beside them.
            "PATH": os.pathsep.join([str(Path(program).parent), *os.get_exec_path()]),
            "TMPDIR": str(self.folder),
            **backend.environment,
            **settings.env,
        }
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", WATCHDOG_SCRIPT, self.folder, self._shared_folder, *command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._started_at = time.monotonic()
        self._has_answered = False

    def client_options(self, transport: type) -> dict[str, Any]:
        """Return the arguments for an httpx client of this server, with that class of transport."""
        # There is no TLS here, and loading certificates for each stream would take longer than its
        # first token.
        return {
            "base_url": self._url,
            "transport": transport(uds=self._socket, verify=False),
            "headers": {"Authorization": f"Bearer {self._key}"},
            "trust_env": False,
        }

    def folder_for_weights(self, size: int) -> Path:
        """Return where so many bytes can be handed to the server: in memory, if there is room."""
        if shutil.disk_usage(self._shared_folder).free > 2 * size:
            return self._shared_folder
        return self.folder

    def is_up(self) -> bool:
        """Return False while the server starts. Raise a `ServerFault` if it died or is late."""
        status = self._process.poll()
        if status is not None:
            raise ServerFault(f"it ended with status {status}")
        if self._has_answered:
            return True
        if time.monotonic() - self._started_at > self._timeout:
            raise ServerFault(f"it was not ready within server.timeout, {self._timeout:g} s")
        with suppress(httpx.TransportError):
            self._has_answered = self._client.get("/health", timeout=5).is_success
        return self._has_answered

    def post(self, route: str, body: Json) -> None:
        """Send a command, and raise a `ServerFault` unless it succeeds."""
        try:
            check_status(self._client.post(route, json=body))
        except httpx.TransportError as error:
            raise ServerFault(f"it did not answer {route} ({error!r})") from None

    def log_excerpt(self) -> str:
        """Return the last errors in the log, or else its end, as indented lines for a message."""
        if not self.folder.exists():
            return ""
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        matches = [ERROR_PATTERN.search(line) for line in lines if "WARNING" not in line]
        distinct_errors = list(dict.fromkeys(match[0] for match in matches if match))
        if distinct_errors:
            lines = distinct_errors
        return "".join(f"\n  {line[:600]}" for line in lines[-QUOTED_LINES:])

    def close(self) -> None:
        """End the server and all that it started, and remove its folder."""
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        self._client.close()
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=2)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for folder in (self.folder, self._shared_folder):
            shutil.rmtree(folder, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        _, port = probe.getsockname()
        return port
