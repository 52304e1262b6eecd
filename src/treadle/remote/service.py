"""The answering side of HTTP, for the coordinator and for relays. It trusts no request."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from http import HTTPStatus
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from treadle.remote.protocol import (
    NAME_HEADER,
    PROTOCOL_HEADER,
    VERSION_HEADERS,
    Message,
    decode,
    encode,
)
from treadle.remote.settings import host_and_port
from treadle.remote.tokens import RequestRefused, TokenAuth
from treadle.runtime.system.http import BodyTooLarge, HttpServer, read_body

UPLOAD_TIMEOUT_SECONDS = 600
SMALL_REQUEST_BYTES = 2**20


class Caller(NamedTuple):
    """Who has sent a request: the name that its token allows, and the address that it came from."""

    name: str
    host: str


class Route(NamedTuple):
    """One kind of request, and how it is answered."""

    request_type: type[Message]
    # It may be called on any thread, and refuses a request by raising `RequestRefused`.
    answer: Callable[[Caller, Any], Message | AsyncIterator[bytes]]
    # The most bytes in a request, both as it is sent and when it is unpacked.
    limit: int = SMALL_REQUEST_BYTES


class Service(HttpServer):
    """A server that checks each request's token, version and size before its route answers it."""

    def __init__(
        self,
        routes: Mapping[str, Route],
        auth: TokenAuth,
        address: str,
        cert: str | None,
        key: str | None,
        *,
        matching_headers: Sequence[str] = (PROTOCOL_HEADER,),
    ) -> None:
        """Start to listen. A caller's `matching_headers` must be as in `VERSION_HEADERS` here."""
        self.auth = auth
        self._routes = routes
        self._matching_headers = matching_headers
        host, port = host_and_port(address)
        super().__init__(self._app, host, port, cert, key)

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except (ClientDisconnect, TimeoutError):
            response = Response(status_code=HTTPStatus.REQUEST_TIMEOUT)
        except RequestRefused as refusal:
            response = PlainTextResponse(str(refusal), refusal.status)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        # The token is checked first, so that no byte of a stranger's body is read.
        caller = self._authenticate(request)
        self._check_versions(request)
        route = self._routes.get(request.scope["path"].lstrip("/"))
        if route is None:
            raise RequestRefused(HTTPStatus.NOT_FOUND, "it is not that kind of server")

        message = await _read_message(request, route)
        reply = await run_in_threadpool(route.answer, caller, message)
        if isinstance(reply, Message):
            return Response(encode(reply))
        return StreamingResponse(reply)

    def _authenticate(self, request: Request) -> Caller:
        name = request.headers.get(NAME_HEADER, "")
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        self.auth.admit(name, token)
        host, _ = request.scope["client"]
        return Caller(name, host)

    def _check_versions(self, request: Request) -> None:
        for header in self._matching_headers:
            ours = VERSION_HEADERS[header]
            theirs = request.headers.get(header, "none")
            if theirs != ours:
                raise RequestRefused(
                    HTTPStatus.UPGRADE_REQUIRED,
                    f"it has Treadle's {header.removeprefix('treadle-')} {ours}, and the caller "
                    f"{theirs:.40}. Install the same version on both sides",
                )


async def _read_message(request: Request, route: Route) -> Message:
    try:
        body = await asyncio.wait_for(read_body(request, route.limit), UPLOAD_TIMEOUT_SECONDS)
        return await run_in_threadpool(decode, route.request_type, body, route.limit)
    except BodyTooLarge:
        raise RequestRefused(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE, f"a request can have {route.limit:,} bytes"
        ) from None
    except ValueError:
        raise RequestRefused(HTTPStatus.BAD_REQUEST, "the request is malformed") from None
