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

# A subshell waits for the end of standard input, which comes however Treadle ends. Then it ends the whole group.
WATCHED = """
exec 3<&0
(trap "" TERM; read _ <&3; kill -TERM 0; sleep 3; rm -rf "$0"; kill -KILL 0) &
exec "$@" </dev/null 3<&-
"""
QUOTED_LINES = 6


class ServerFault(Exception):
    """A restart may help."""


class Refused(ServerFault):
    """It will not."""


def find_program(settings: EngineSettings) -> str:
    name = settings.server.program or settings.engine
    if found := shutil.which(Path(name).expanduser() if name.startswith("~") else name):
        return str(Path(found).absolute())
    raise UserError(
        f"engine: there is no program '{name}' that can be run. Install {settings.engine} in an environment of its "
        f"own, and name its program with --set server.program=ENV/bin/{settings.engine}."
    )


def check_status(response: httpx.Response) -> None:
    if not response.is_success:
        kind = Refused if response.is_client_error else ServerFault
        raise kind(
            f"it answered {response.url.path} with status {response.status_code}: {response.text[:500]}"
        )


class ServerProcess:
    def __init__(
        self, program: str, dialect: ServerBackend, launch: ServerLaunch, settings: ServerSettings
    ) -> None:
        self.folder, self._timeout = Path(tempfile.mkdtemp(prefix="treadle-")), settings.timeout
        address = self.folder / "socket" if dialect.takes_unix_socket else _free_port()
        self._socket = str(address) if isinstance(address, Path) else None
        self._url = "http://localhost" if self._socket else f"http://127.0.0.1:{address}"
        self._key = f"key{secrets.token_hex(24)}"  # with letters first, so that no parser takes it for a number
        self._client = httpx.Client(
            **self.client_options(httpx.HTTPTransport), timeout=settings.timeout
        )
        # Servers call compilers and helpers that their own environment installed beside them.
        path = os.pathsep.join([str(Path(program).parent), *os.get_exec_path()])
        own = {"PATH": path, "TMPDIR": str(self.folder), **dialect.environment, **settings.env}
        arguments = [
            *dialect.arguments(launch, address),
            *dialect.key_arguments(self._key, self.folder),
        ]
        with (self.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", WATCHED, self.folder, program, *arguments, *settings.args],
                env={"GLOO_SOCKET_IFNAME": "lo", **os.environ, **own},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._started, self._has_answered = time.monotonic(), False

    def client_options(self, transport: type) -> dict[str, Any]:
        # There is no TLS here, and loading certificates for each stream would take longer than its first token.
        return {
            "base_url": self._url,
            "transport": transport(uds=self._socket, verify=False),
            "headers": {"Authorization": f"Bearer {self._key}"},
            "trust_env": False,
        }

    def is_up(self) -> bool:
        """False while it starts."""
        if (status := self._process.poll()) is not None:
            raise ServerFault(f"it ended with status {status}")
        if not self._has_answered:
            if time.monotonic() - self._started > self._timeout:
                raise ServerFault(f"it was not ready within server.timeout, {self._timeout:g} s")
            with suppress(httpx.TransportError):
                self._has_answered = self._client.get("/health", timeout=5).is_success
        return self._has_answered

    def post(self, route: str, body: Json) -> None:
        try:
            check_status(self._client.post(route, json=body))
        except httpx.TransportError as error:
            raise ServerFault(f"it did not answer {route} ({error!r})") from None

    def last_words(self) -> str:
        """The log's last errors, or else its end."""
        lines = (self.folder / "log").read_text(errors="replace").splitlines()
        found = (
            re.search(r"[\w.]*(Error|Exception|: error): .*", line)
            for line in lines
            if "WARNING" not in line
        )
        errors = list(dict.fromkeys(match[0] for match in found if match))
        return "".join(f"\n  {line[:600]}" for line in (errors or lines)[-QUOTED_LINES:])

    def close(self) -> None:
        assert self._process.stdin
        if self._process.stdin.closed:
            return
        self._client.close()
        self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(2)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
