"""The HTTP server, on a thread of its own."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from pydantic import Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse

from treadle.errors import BadRequest, ContextFull, LimitReached
from treadle.gateway.api import ApiCall, Event, Fields, Refusal
from treadle.gateway.chat_completions import ChatCompletions
from treadle.gateway.messages import CountTokens, Messages
from treadle.gateway.responses import Responses
from treadle.runtime.http import HttpServer, TooLarge, read_body
from treadle.runtime.settings import LOOPBACK
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.role import Role

LARGEST_REQUEST = 2**23  # bytes
MOST_OPEN, MOST_OPEN_BYTES = 8192, 2**29  # of the requests that wait for their replies
APIS: dict[str, type[ApiCall]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": Messages,
    "messages/count_tokens": CountTokens,
}

Progress = Callable[[Reply], None]  # hears a reply so far


class Endpoint(NamedTuple):
    """What stands behind one `base_url`."""

    key: str | None
    ask: Callable[[ChatRequest, Progress | None], Future[Reply]]
    reward: Callable[[str, float], None] | None = None  # for a response's id; raises Refusal
    model: str = Role.model


class _Reward(Fields):
    id: str
    reward: float = Field(
        ge=-1e6, le=1e6
    )  # a larger one would drown those that it is compared with


class Gateway(HttpServer):
    def __init__(self, host: str, port: int) -> None:
        self.desks: dict[str, Endpoint] = {}  # by the path before /v1
        self._open = self._open_bytes = 0
        super().__init__(self._app, host, port)

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        name, _, route = scope["path"].partition("/v1/")
        kind = APIS.get(
            route := route.rstrip("/"), Messages if "messages" in route else ChatCompletions
        )
        request = Request(scope, receive)
        with contextlib.ExitStack() as stack:
            try:
                endpoint = self._admitted(request, name.strip("/") if route else "")
                stack.enter_context(self._room_for(request))
                response = await self._answer(request, endpoint, route)
            except ClientDisconnect:
                return
            except (Refusal, TooLarge, ValidationError, BadRequest, LimitReached) as error:
                refusal = _refusal(error)
                retry = {"x-should-retry": "true" if refusal.status in (429, 503) else "false"}
                response = JSONResponse(kind.error(refusal), refusal.status, retry)
            await response(scope, receive, send)

    @contextlib.contextmanager
    def _room_for(self, request: Request) -> Iterator[None]:
        """A body that does not tell its length may be the largest."""
        size = min(LARGEST_REQUEST, int(request.headers.get("content-length", LARGEST_REQUEST)))
        if self._open >= MOST_OPEN or self._open_bytes + size > MOST_OPEN_BYTES:
            raise Refusal(
                429, "Too many requests are waiting. Try again shortly.", "rate_limit_exceeded"
            )
        self._open, self._open_bytes = self._open + 1, self._open_bytes + size
        try:
            yield
        finally:
            self._open, self._open_bytes = self._open - 1, self._open_bytes - size

    async def _answer(self, request: Request, endpoint: Endpoint, route: str) -> Response:
        raw = await read_body(request, LARGEST_REQUEST)
        if route.partition("/")[0] == "models" and request.method == "GET":
            model = {
                "id": endpoint.model,
                "object": "model",
                "type": "model",
                "created": 0,
                "owned_by": "treadle",
            }
            return JSONResponse(
                {"object": "list", "data": [model], "has_more": False}
                if route == "models"
                else model
            )
        if request.method == "POST" and route == "rewards" and endpoint.reward:
            given = _Reward.model_validate_json(raw)
            endpoint.reward(given.id, given.reward)
            return JSONResponse(dict(given))
        if request.method != "POST" or route not in APIS:
            routes = ", ".join(f"/v1/{own}" for own in APIS)
            hint = (
                "Only a server with --learn takes rewards."
                if route == "rewards"
                else f"POST to {routes}."
            )
            raise Refusal(404, f"There is no such route. {hint}")
        exchange = APIS[route](raw)
        replies = _replies(endpoint, exchange, request)
        first = await anext(replies)  # a refusal has to come before a stream's status
        if exchange.body.stream:
            return StreamingResponse(
                _stream(exchange, first, replies), media_type="text/event-stream"
            )
        await replies.aclose()
        return JSONResponse(exchange.whole(first))

    def _admitted(self, request: Request, name: str) -> Endpoint:
        endpoint, headers = self.desks.get(name), request.headers
        if not (name or self.desks):
            raise Refusal(503, "The model is still loading.")
        if endpoint and endpoint.key is None:
            if (
                "origin" in headers or request.url.hostname not in LOOPBACK
            ):  # any web page can post to loopback
                raise Refusal(
                    403, "A browser needs a key. Start the server with TREADLE_TOKEN set."
                )
            return endpoint
        given = headers.get("x-api-key", ""), headers.get("authorization", "").partition(" ")[2]
        if endpoint and any(
            secrets.compare_digest(own.encode("latin-1"), str(endpoint.key).encode())
            for own in given
        ):
            return endpoint
        problem = "The API key or the address is wrong, or its episode has ended. In a task, use episode.api_key."
        raise Refusal(401, problem, "invalid_api_key")


def _refusal(error: Exception) -> Refusal:
    if isinstance(error, TooLarge):
        return Refusal(413, f"A request can have {LARGEST_REQUEST:,} bytes.", "request_too_large")
    if isinstance(error, ValidationError):
        problem = max(error.errors()[:2], key=lambda own: len(own["loc"]))
        return Refusal(
            400, f"{'.'.join(map(str, problem['loc'])) or 'The request'}: {problem['msg']}"
        )
    if isinstance(error, ContextFull):
        return Refusal(
            400,
            f"This model's maximum context length is exceeded: {error}.",
            "context_length_exceeded",
        )
    return error if isinstance(error, Refusal) else Refusal(400, str(error))


async def _replies(
    endpoint: Endpoint, exchange: ApiCall, request: Request
) -> AsyncGenerator[Reply, None]:
    """The reply as it grows. Only the last has an end reason. If the client leaves, the call is cancelled."""
    loop, news = asyncio.get_running_loop(), asyncio.Queue[Any]()

    def tell(item: Any) -> None:
        with contextlib.suppress(RuntimeError):  # the server has closed
            loop.call_soon_threadsafe(news.put_nowait, item)

    future = endpoint.ask(exchange.request, tell if exchange.body.stream else None)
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


async def _stream(
    exchange: ApiCall, reply: Reply, later: AsyncIterator[Reply]
) -> AsyncIterator[str]:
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


def _frames(events: Iterable[Event]) -> str:
    return "".join(
        (f"event: {name}\n" if name else "")
        + f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n"
        for name, data in events
    )
