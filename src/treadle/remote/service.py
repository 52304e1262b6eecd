"""The server's side of the protocol, for a coordinator, a relay or a swarm's run."""

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from typing import Any, NamedTuple

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse

from treadle.remote.protocol import GREETING, NAME_HEADER, PROTOCOL_HEADER, Message, decode, encode
from treadle.remote.settings import host_and_port
from treadle.remote.tokens import Refusal, TokenAuth
from treadle.runtime.http import HttpServer, TooLarge, read_body

UPLOAD_SECONDS = 600
SMALL_REQUEST = 2**20


class Caller(NamedTuple):
    name: str
    host: str


class Route(NamedTuple):
    kind: type[Message]
    answer: Callable[[Caller, Any], Message | AsyncIterator[bytes]]  # on any thread; raises Refusal
    limit: int = SMALL_REQUEST


Routes = Mapping[str, Route]


class Service(HttpServer):
    shared: Collection[str] = (
        PROTOCOL_HEADER,
    )  # of the greeting: what a caller must have in common with it

    def __init__(
        self, routes: Routes, auth: TokenAuth, address: str, cert: str | None, key: str | None
    ) -> None:
        self._routes, self._door = routes, auth
        super().__init__(self._app, *host_and_port(address), cert, key)

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        try:
            response = await self._answer(Request(scope, receive))
        except (ClientDisconnect, TimeoutError):
            response = Response(status_code=408)
        except Refusal as refusal:
            response = PlainTextResponse(str(refusal), refusal.status)
        await response(scope, receive, send)

    async def _answer(self, request: Request) -> Response:
        """No byte of a stranger's body is read."""
        name, token = request.headers.get(NAME_HEADER, ""), request.headers.get("authorization", "")
        self._door.admit(name, token.removeprefix("Bearer "))
        for header in self.shared:
            if (theirs := request.headers.get(header, "none")) != GREETING[header]:
                difference = f"{header.removeprefix('treadle-')} {GREETING[header]}, and the caller {theirs:.40}"
                raise Refusal(
                    426, f"it has Treadle's {difference}. Install the same version on both sides"
                )
        if not (route := self._routes.get(request.scope["path"].lstrip("/"))):
            raise Refusal(404, "it is not that kind of server")
        try:
            raw = await asyncio.wait_for(read_body(request, route.limit), UPLOAD_SECONDS)
            message = await run_in_threadpool(decode, route.kind, raw, route.limit)
        except TooLarge:
            raise Refusal(413, f"a request can have {route.limit:,} bytes") from None
        except ValueError:
            raise Refusal(400, "the request is malformed") from None
        answer = await run_in_threadpool(
            route.answer, Caller(name, request.scope["client"][0]), message
        )
        return (
            Response(encode(answer)) if isinstance(answer, Message) else StreamingResponse(answer)
        )
