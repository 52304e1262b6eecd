"""What the gateway, the dashboard and the server for remote workers have in common."""

import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.requests import Request

from treadle.errors import UserError

# Connections stay open longer than clients keep them, or one could close under a request.
KEEP_ALIVE_SECONDS = 120
SHUTDOWN_SECONDS = 2
BACKLOG = 2048  # connections that may wait to be accepted


class BodyTooLarge(Exception):
    """A body is over its limit."""


class HttpServer:
    """Serves an ASGI application on a thread of its own. Port 0 takes any free port."""

    def __init__(
        self,
        app: Callable[..., Any],
        host: str,
        port: int,
        cert: str | None = None,
        key: str | None = None,
    ) -> None:
        config = _load_config(app, cert, key)
        listener = _listen(host, port)
        self.port: int = listener.getsockname()[1]
        self.url = url_of(host, self.port, is_secure=bool(cert))
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Stop serving, and wait until the thread has ended."""
        self._server.should_exit = True
        self._thread.join()


def _load_config(app: Callable[..., Any], cert: str | None, key: str | None) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        lifespan="off",
        ssl_certfile=cert,
        ssl_keyfile=key,
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=SHUTDOWN_SECONDS,
    )
    try:
        config.load()
    except OSError as error:
        raise UserError(
            f"tls_cert and tls_key must be a certificate and its key, in PEM: {error}."
        ) from None
    return config


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if _is_ipv6(host) else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=BACKLOG)
    except (OSError, OverflowError) as error:
        raise UserError(
            f"Cannot listen on {host}:{port}: {error}. Choose another host or port."
        ) from None
    # Without this, the last packet of each answer is held back for 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _is_ipv6(host: str) -> bool:
    return ":" in host


def url_of(host: str, port: int, *, is_secure: bool) -> str:
    """Return the address of a server, such as `http://127.0.0.1:8000`."""
    scheme = "https" if is_secure else "http"
    if _is_ipv6(host):
        host = f"[{host}]"
    return f"{scheme}://{host}:{port}"


async def read_body(request: Request, limit: int) -> bytes:
    """Return a request's body, or raise `BodyTooLarge` once it is known to pass `limit` bytes."""
    if int(request.headers.get("content-length", 0)) > limit:
        raise BodyTooLarge
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise BodyTooLarge
    return bytes(body)
