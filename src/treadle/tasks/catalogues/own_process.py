"""Runs a catalogue's script under another Python, in a process for each episode.

A *server* loads the script once, and forks for each episode. So an episode starts within
milliseconds, and nothing that it does to its process reaches another. The server's side is
`scripts/serve.py`, which also describes the messages.
"""

import asyncio
import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil
import uv

from treadle.errors import EpisodeFailed, UserError
from treadle.runtime.security.redaction import redact
from treadle.tasks.catalogues.installing import Packages, interpreter

SCRIPTS = Path(__file__).with_name("scripts")
# How long loading a script may take, and a call outside an episode. In one, `timeout` applies.
WAIT_SECONDS = 600.0
MAX_MESSAGE_BYTES = 2**24
# A call outside an episode may return all the rows of a data set.
MAX_ASKED_BYTES = 2**30
STDERR_DESCRIPTOR = 2

# A script gets only these of the user's environment variables, and those that it names.
VARIABLES = (
    *("HOME", "USER", "LANG", "LC_ALL", "LC_CTYPE", "TZ", "TMPDIR", "LD_LIBRARY_PATH"),
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_OFFLINE", "NLTK_DATA"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
    *("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy"),
)
FIXED_VARIABLES = {
    # A fork has none of its parent's threads, and would wait for a pool of them in vain.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}


class _Fork(NamedTuple):
    """This side of one forked process."""

    connection: socket.socket
    # Nothing is sent on it. When it closes, also because this process dies, the fork is killed.
    lifeline: socket.socket

    def close(self) -> None:
        """End the fork, and the processes that it has started."""
        self.connection.close()
        self.lifeline.close()


class _Server:
    """A process that has loaded a script."""

    def __init__(self, command: Sequence[str], variables: Mapping[str, str]) -> None:
        self._control, server_end = socket.socketpair()
        with server_end:
            self._process = subprocess.Popen(
                [*command, str(server_end.fileno())],
                pass_fds=[server_end.fileno()],
                env=variables,
                # This is the server's lifeline.
                stdin=subprocess.PIPE,
                stdout=STDERR_DESCRIPTOR,
                start_new_session=True,
            )
        self._control.settimeout(WAIT_SECONDS)

    def load(self, script: Path, arguments: Mapping[str, Any]) -> None:
        """Wait until the server has loaded the script."""
        with self._control.makefile("rb") as answers:
            request = {"script": str(script), "arguments": arguments}
            _call_blocking(self._control, answers, request)

    def fork(self) -> _Fork:
        """Start a fork. This raises an OSError if the server has gone."""
        connection, fork_end = socket.socketpair()
        lifeline, watched_end = socket.socketpair()
        fork = _Fork(connection, lifeline)
        try:
            with fork_end, watched_end:
                socket.send_fds(self._control, [b"f"], [fork_end.fileno(), watched_end.fileno()])
        except OSError:
            fork.close()
            raise
        return fork

    def stop(self) -> None:
        """End the server. Its forks go on until their episodes end."""
        self._control.close()
        self._process.kill()
        self._process.communicate()


# This process's servers, by all that they were started with.
_servers: dict[str, _Server] = {}
_servers_lock = threading.Lock()


def stop_servers() -> None:
    """End this process's servers. Each starts again when it is next needed."""
    with _servers_lock:
        while _servers:
            _, server = _servers.popitem()
            server.stop()


class RemoteEpisode:
    """One episode's process, which holds its own copy of what the script's `load` returned."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self._process_id: int | None = None

    async def call(self, method: str, /, **arguments: Any) -> Any:
        """Call a method of the script's object, and return its result."""
        if self._process_id is None:
            self._process_id = await self._next_result()
        self._writer.write(_encoded({"method": method, "arguments": arguments}))
        return await self._next_result()

    def kill(self) -> None:
        """Kill the process and all that it has started, also outside its process group."""
        if self._process_id is None:
            return
        with suppress(psutil.Error, OSError):
            descendants = psutil.Process(self._process_id).children(recursive=True)
            # The group comes first, since its watching shell is among the descendants.
            os.killpg(self._process_id, signal.SIGKILL)
            for process in descendants:
                with suppress(psutil.Error):
                    process.kill()

    async def _next_result(self) -> Any:
        try:
            line = await self._reader.readline()
        except ConnectionError:
            line = b""
        except ValueError:
            detail = f"the environment answered with over {MAX_MESSAGE_BYTES:,} bytes"
            raise EpisodeFailed("huge_observation", detail) from None
        return _result_in(line)


class OwnProcess:
    """A catalogue's script, with the Python that runs it. Equal ones share their server."""

    def __init__(
        self,
        script: Path,
        packages: Packages,
        *,
        python: str | None = None,
        arguments: Mapping[str, Any] = {},
        variables: Sequence[str] = (),
    ) -> None:
        """Start nothing yet.

        Args:
            script: A file with a function `load(**arguments)`, which returns an object.
            packages: What is installed for the script, unless the user has named a `python`.
            variables: The names of further environment variables that the script needs.
        """
        self._script = script
        self._packages = packages
        self._python = python
        self._arguments = dict(arguments)
        self._variables = tuple(variables)

    def install(self) -> Path:
        """Return the interpreter, and make its environment first if need be."""
        if self._python is None:
            return interpreter(self._packages)
        found = shutil.which(Path(self._python).expanduser())
        if found is None:
            raise UserError(f"task_options.python: there is no program {self._python}.")
        return Path(found).absolute()

    def ask(self, method: str, /, **arguments: Any) -> Any:
        """Call a method outside any episode, and wait for it. Any failure is a `UserError`."""
        with self._failing_as_user_error(), closing(self._fork()) as fork:
            fork.connection.settimeout(WAIT_SECONDS)
            with fork.connection.makefile("rb") as answers:
                # The first message holds the process's id.
                _call_blocking(fork.connection, answers, request=None)
                request = {"method": method, "arguments": arguments}
                return _call_blocking(fork.connection, answers, request)

    @asynccontextmanager
    async def episode(self) -> AsyncIterator[RemoteEpisode]:
        """Start a process for one episode, and kill it at the end."""
        with closing(await asyncio.to_thread(self._fork)) as fork:
            reader, writer = await asyncio.open_unix_connection(
                sock=fork.connection.dup(), limit=MAX_MESSAGE_BYTES
            )
            remote = RemoteEpisode(reader, writer)
            try:
                yield remote
            except asyncio.CancelledError:
                # The script has had no chance to end what it started.
                remote.kill()
                raise
            finally:
                writer.transport.abort()

    def _fork(self) -> _Fork:
        key = repr(vars(self))
        with _servers_lock:
            if key in _servers:
                try:
                    return _servers[key].fork()
                except OSError:
                    _servers.pop(key).stop()
            _servers[key] = self._start_server()
            return _servers[key].fork()

    def _start_server(self) -> _Server:
        python = self.install()
        names = [name for name in (*VARIABLES, *self._variables) if name in os.environ]
        variables = FIXED_VARIABLES | {name: os.environ[name] for name in names}
        folders = [python.parent, Path(uv.find_uv_bin()).parent, os.getenv("PATH", os.defpath)]
        variables["PATH"] = os.pathsep.join(map(str, folders))

        server = _Server([str(python), "-uP", str(SCRIPTS / "serve.py")], variables)
        try:
            server.load(self._script, self._arguments)
        except BaseException:
            server.stop()
            raise
        return server

    @contextmanager
    def _failing_as_user_error(self) -> Iterator[None]:
        try:
            yield
        except (EpisodeFailed, OSError) as error:
            message = f"task: {self._packages.name} failed in its own process: {error}"
            if self._python:
                needed = " ".join(self._packages.requirements)
                message += f"\n{self._python} must be Python {self._packages.python} with {needed}."
            raise UserError(message) from None


def _encoded(message: Mapping[str, Any]) -> bytes:
    return json.dumps(message, default=str).encode() + b"\n"


def _call_blocking(
    connection: socket.socket, answers: IO[bytes], request: Mapping[str, Any] | None
) -> Any:
    """Send a request, if there is one, and return the result that comes next."""
    try:
        if request is not None:
            connection.sendall(_encoded(request))
        line = answers.readline(MAX_ASKED_BYTES)
    except TimeoutError:
        raise EpisodeFailed("timeout", f"it gave no answer in {WAIT_SECONDS:g} s") from None
    except ConnectionError:
        line = b""
    return _result_in(line)


def _result_in(line: bytes) -> Any:
    """Return the result in a message, or raise the failure that it reports."""
    try:
        message = json.loads(line)
    except ValueError:
        raise EpisodeFailed("crash", "the environment's process ended without an answer") from None
    if "refusal" in message:
        raise UserError(redact(message["refusal"]))
    if "error" in message:
        raise EpisodeFailed("error", redact(message["error"]))
    if "ended" in message:
        raise EpisodeFailed("crash", f"the environment's process {message['ended']}")
    return message["result"]
