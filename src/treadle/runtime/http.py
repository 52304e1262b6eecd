"""What every HTTP server here has in common."""

import socket
import threading
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.requests import Request

from treadle.errors import UserError


class TooLarge(Exception):
    """A body is over its limit."""


class HttpServer:
    """An ASGI application on a thread of its own."""

    def __init__(
        self,
        app: Callable[..., Any],
        host: str,
        port: int,
        cert: str | None = None,
        key: str | None = None,
    ) -> None:
        options: dict[str, Any] = {
            "log_config": None,
            "log_level": "error",
            "access_log": False,
            "lifespan": "off",
        }
        # Connections stay open longer than clients keep them, or one could close under a request.
        options |= {
            "timeout_keep_alive": 120,
            "timeout_graceful_shutdown": 2,
            "proxy_headers": False,
        }
        config = uvicorn.Config(
            app, interface="asgi3", ws="none", ssl_certfile=cert, ssl_keyfile=key, **options
        )
        try:
            config.load()
        except OSError as error:
            raise UserError(
                f"tls_cert and tls_key must be a certificate and its key, in PEM: {error}."
            ) from None
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise UserError(
                f"Cannot listen on {host}:{port}: {error}. Choose another host or port."
            ) from None
        listener.setsockopt(
            socket.IPPROTO_TCP, socket.TCP_NODELAY, 1
        )  # or each answer waits 40 ms for its last part
        self.port: int = listener.getsockname()[1]
        self.url = url_of(host, self.port, is_secure=bool(cert))
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()


def url_of(host: str, port: int, *, is_secure: bool) -> str:
    return f"{'https' if is_secure else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


async def read_body(request: Request, limit: int) -> bytes:
    if int(request.headers.get("content-length", 0)) > limit:
        raise TooLarge
    raw = bytearray()
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > limit:
            raise TooLarge
    return bytes(raw)
