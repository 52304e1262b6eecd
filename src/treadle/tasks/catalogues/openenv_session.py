"""One episode's connection to an OpenEnv server."""

import asyncio
import json
import random
import re
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

from websockets.asyncio.client import ClientConnection, connect
from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode

from treadle.errors import EpisodeFailed, ToolError
from treadle.tasks.environments import EnvResponse

CONNECT_SECONDS = 60
CLOSE_SECONDS = 0.5
MAX_MESSAGE_BYTES = 2**24
# An episode waits this long for a full server, which is less than the default `timeout`.
WAIT_FOR_ROOM_SECONDS = 100
SERVER_FULL = "server_full"


class Session:
    """An environment on a server, which lasts as long as its WebSocket."""

    def __init__(self, socket: ClientConnection) -> None:
        self._socket = socket
        # Parallel tool calls take turns, since an answer does not say what it answers.
        self._lock = asyncio.Lock()

    async def reset(self, options: dict[str, Any]) -> EnvResponse:
        """Start an episode."""
        return _as_response(await self.ask("reset", options))

    async def step(self, action: dict[str, Any]) -> EnvResponse:
        """Take an action. One that the server finds invalid raises a `ToolError`."""
        return _as_response(await self.ask("step", action))

    async def tools(self) -> list[dict[str, Any]]:
        """Return the environment's tools, or none if its actions are of another kind."""
        try:
            response = await self.step({"type": "list_tools"})
        except ToolError:
            return []
        except EpisodeFailed as error:
            if error.reason != "error":
                raise
            return []
        if not isinstance(response.observation, dict):
            return []
        return response.observation.get("tools") or []

    async def ask(self, kind: str, fields: dict[str, Any] | None = None) -> Any:
        """Send a message, and return the data of the answer."""
        request: dict[str, Any] = {"type": kind}
        if fields is not None:
            request["data"] = fields
        async with self._lock:
            # A full server says so and then closes the connection. What it said can still be read.
            with suppress(ConnectionClosed):
                await self._socket.send(json.dumps(request, default=str))
            text = await self._receive()
        try:
            message = json.loads(text)
            answer = message["data"]
            if message["type"] == "error":
                raise _error_in(answer, kind)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise _nonsense(text) from None
        return answer

    async def _receive(self) -> str | bytes:
        try:
            return await self._socket.recv()
        except ConnectionClosed as closed:
            if closed.sent and closed.sent.code == CloseCode.MESSAGE_TOO_BIG:
                detail = f"the OpenEnv server answered with over {MAX_MESSAGE_BYTES:,} bytes"
                raise EpisodeFailed("huge_observation", detail) from None
            raise EpisodeFailed("crash", f"the OpenEnv server hung up: {closed}") from None


@asynccontextmanager
async def open_session(url: str) -> AsyncIterator[Session]:
    """Connect to a server. If it has no room for another environment, wait for some."""
    # Only the WebSocket keeps an environment. Each HTTP call would make a new one.
    address = re.sub("^http", "ws", url).rstrip("/").removesuffix("/ws") + "/ws"
    deadline = time.monotonic() + WAIT_FOR_ROOM_SECONDS
    pause = 0.05  # seconds
    while True:
        async with await _connect(address) as socket:
            session = Session(socket)
            if await _has_room(session, may_wait=time.monotonic() < deadline):
                yield session
                return
        await asyncio.sleep(random.uniform(pause, 2 * pause))
        pause = min(1.0, 2 * pause)


async def _connect(address: str) -> ClientConnection:
    try:
        return await connect(
            address,
            open_timeout=CONNECT_SECONDS,
            close_timeout=CLOSE_SECONDS,
            ping_interval=None,
            max_size=MAX_MESSAGE_BYTES,
        )
    except OSError as error:
        raise EpisodeFailed("unreachable", f"no OpenEnv server answers: {error!r}") from None


async def _has_room(session: Session, *, may_wait: bool) -> bool:
    """Ask something harmless, to which a full server answers that it is full."""
    try:
        await session.ask("state")
    except EpisodeFailed as error:
        if error.reason == SERVER_FULL and may_wait:
            return False
        # An environment need not have a state before its first reset.
        if error.reason != "error":
            raise
    return True


def _as_response(answer: Any) -> EnvResponse:
    if not isinstance(answer, dict) or "observation" not in answer:
        raise _nonsense(answer)
    return EnvResponse(answer["observation"], answer.get("reward"), bool(answer.get("done")))


def _nonsense(answer: Any) -> EpisodeFailed:
    return EpisodeFailed("bad_observation", f"the OpenEnv server answered {answer!r:.200}")


def _error_in(answer: dict[str, Any], kind: str) -> Exception:
    code = answer.get("code")
    message = answer.get("message")
    if kind == "step" and code == "VALIDATION_ERROR":
        return ToolError(f"{message}: {json.dumps(answer.get('errors', ''))}")
    problem = f"the OpenEnv server answered {code}: {message}"
    if code == "CAPACITY_REACHED":
        remedy = "Start the server with a higher max_concurrent_envs."
        return EpisodeFailed(SERVER_FULL, f"{problem} {remedy}")
    return EpisodeFailed("error", problem)
