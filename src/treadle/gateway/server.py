"""The HTTP server, on a thread of its own."""

import asyncio
import contextlib
import json
import secrets
import socket
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable
from concurrent.futures import Future
from typing import Any, NamedTuple

import uvicorn
from pydantic import Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from treadle.errors import BadRequest, ContextFull, LimitReached, UserError
from treadle.gateway.api import Event, Exchange, Fields, Refusal
from treadle.gateway.chat_completions import ChatCompletions
from treadle.gateway.messages import CountTokens, Messages
from treadle.gateway.responses import Responses
from treadle.tasks.chat import ChatRequest, Reply

LARGEST_REQUEST = 2**23  # bytes
LOOPBACK = ("127.0.0.1", "localhost", "::1")
APIS: dict[str, type[Exchange]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
    "messages/count_tokens": CountTokens,
}

Progress = Callable[[Reply], None]  # hears a reply so far


class Desk(NamedTuple):
    """What stands behind one `base_url`."""

    key: str | None
    ask: Callable[[ChatRequest, Progress | None], Future[Reply]]
    reward: Callable[[str, float], None] | None = None  # for a response's id; raises Refusal
    model: str = "treadle"


class _Reward(Fields):
    id: str
    reward: float = Field(ge=-1e6, le=1e6)  # a larger one would drown those that it is compared with


class Gateway:
    def __init__(self, host: str, port: int) -> None:
        self.desks: dict[str, Desk] = {}  # by the path before /v1
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=2048)
        except (OSError, OverflowError) as error:
            raise UserError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each answer waits 40 ms for its last part
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        quiet: dict[str, Any] = {"log_config": None, "log_level": "error", "access_log": False, "lifespan": "off"}
        # Connections stay open longer than clients keep them, or one could close under a request.
        patience: dict[str, Any] = {"timeout_keep_alive": 120, "timeout_graceful_shutdown": 2}
        self._server = uvicorn.Server(uvicorn.Config(self._app, interface="asgi3", ws="none", **quiet, **patience))
        self._thread = threading.Thread(target=self._server.run, args=([listener],), name="gateway", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join()

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        name, _, route = scope["path"].partition("/v1/")
        kind = APIS.get(route := route.rstrip("/"), Messages if "messages" in route else ChatCompletions)
        try:
            response = await self._answer(Request(scope, receive), name.strip("/"), route)
        except ClientDisconnect:
            return
        except (Refusal, ValidationError, BadRequest, LimitReached) as error:
            refusal = _refusal(error)
            response = JSONResponse(
                kind.error(refusal), refusal.status, {"x-should-retry": "true" if refusal.status == 503 else "false"}
            )
        await response(scope, receive, send)

    async def _answer(self, request: Request, name: str, route: str) -> Response:
        desk, raw = self._admitted(request, name if route else ""), await _body(request)
        if route == "models" and request.method == "GET":
            model = {"id": desk.model, "object": "model", "type": "model", "created": 0, "owned_by": "treadle"}
            return JSONResponse({"object": "list", "data": [model], "has_more": False})
        if request.method == "POST" and route == "rewards" and desk.reward:
            given = _Reward.model_validate_json(raw)
            desk.reward(given.id, given.reward)
            return JSONResponse(dict(given))
        if request.method != "POST" or route not in APIS:
            routes = ", ".join(f"/v1/{own}" for own in APIS)
            hint = "Only a server with --learn takes rewards." if route == "rewards" else f"POST to {routes}."
            raise Refusal(404, f"There is no such route. {hint}")
        exchange = APIS[route](raw)
        replies = _replies(desk, exchange, request)
        first = await anext(replies)  # a refusal has to come before a stream's status
        if exchange.body.stream:
            return StreamingResponse(_stream(exchange, first, replies), media_type="text/event-stream")
        await replies.aclose()
        return JSONResponse(exchange.whole(first))

    def _admitted(self, request: Request, name: str) -> Desk:
        desk, headers = self.desks.get(name), request.headers
        if not (name or self.desks):
            raise Refusal(503, "The model is still loading.")
        if desk and desk.key is None:
            if "origin" in headers or request.url.hostname not in LOOPBACK:  # any web page can post to loopback
                raise Refusal(403, "A browser needs a key. Start the server with TREADLE_TOKEN set.")
            return desk
        given = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
        if desk and any(secrets.compare_digest(own.encode("latin-1"), str(desk.key).encode()) for own in given):
            return desk
        raise Refusal(401, "The API key or the address is wrong, or its episode has ended.", "invalid_api_key")


async def _body(request: Request) -> bytes:
    raw, too_large = bytearray(), Refusal(413, f"A request can have {LARGEST_REQUEST:,} bytes.", "request_too_large")
    if int(request.headers.get("content-length", 0)) > LARGEST_REQUEST:
        raise too_large
    async for chunk in request.stream():
        raw += chunk
        if len(raw) > LARGEST_REQUEST:
            raise too_large
    return bytes(raw)


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, ValidationError):
        problem = max(error.errors()[:2], key=lambda own: len(own["loc"]))
        return Refusal(400, f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}")
    if isinstance(error, ContextFull):
        return Refusal(400, f"This model's maximum context length is exceeded: {error}.", "context_length_exceeded")
    return error if isinstance(error, Refusal) else Refusal(400, str(error))


async def _replies(desk: Desk, exchange: Exchange, request: Request) -> AsyncGenerator[Reply, None]:
    """The reply as it grows. Only the last has an end reason. If the client leaves, the call is cancelled."""
    loop, news = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def tell(item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the server has closed
            loop.call_soon_threadsafe(news.put_nowait, item)

    future = desk.ask(exchange.request, tell if exchange.body.stream else None)
    future.add_done_callback(tell)
    leaving = asyncio.ensure_future(request.receive())
    leaving.add_done_callback(lambda _: future.cancel())
    try:
        while (item := await news.get()) is not future:
            yield item
        if future.cancelled():
            raise ClientDisconnect
        yield future.result()
    finally:
        leaving.cancel()


async def _stream(exchange: Exchange, reply: Reply, later: AsyncIterator[Reply]) -> AsyncIterator[str]:
    sent = 0
    yield _frames(exchange.opening(reply))
    try:
        while True:
            if more := reply.text[sent:]:
                yield _frames(exchange.text(more, is_first=not sent))
            if reply.end_reason:
                yield _frames(exchange.closing(reply))
                return
            sent, reply = sent + len(more), await anext(later)
    except ClientDisconnect:
        return
    except Refusal as refusal:
        yield _frames([Event("error", exchange.error(refusal))])


def _frames(events: Iterable[Event]) -> str:
    return "".join(
        (f"event: {name}\n" if name else "") + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        for name, data in events
    )
