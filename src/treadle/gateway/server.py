"""The gateway's HTTP server: it checks a request's key, asks the model, and sends the answer."""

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
from treadle.gateway.api import ApiCall, ApiError, RequestPart, StreamEvent
from treadle.gateway.chat_completions import ChatCompletionsCall
from treadle.gateway.messages import CountTokensCall, MessagesCall
from treadle.gateway.responses import ResponsesCall
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.system.http import BodyTooLarge, HttpServer, read_body
from treadle.tasks.chat import ChatRequest, Reply
from treadle.tasks.role import Role

MAX_REQUEST_BYTES = 2**23
# These two limit the requests that wait for their replies at one time.
MAX_OPEN_REQUESTS = 8192
MAX_OPEN_BYTES = 2**29
# The APIs, by the route after /v1/.
APIS: dict[str, type[ApiCall]] = {
    "chat/completions": ChatCompletionsCall,
    "responses": ResponsesCall,
    "messages": MessagesCall,
    "messages/count_tokens": CountTokensCall,
}

# Is called with the partial reply each time that it has grown.
OnProgress = Callable[[Reply], None]


class Endpoint(NamedTuple):
    """What stands behind one `base_url`: a role of an episode, or a model that is being served."""

    key: str | None
    ask: Callable[[ChatRequest, OnProgress | None], Future[Reply]]
    # Takes a response's id and a reward for it, and may raise a `ApiError`.
    reward: Callable[[str, float], None] | None = None
    model: str = Role.model


class _RewardBody(RequestPart):
    """The body of a request to /v1/rewards."""

    id: str
    # A larger reward would drown those that it is compared with.
    reward: float = Field(ge=-1e6, le=1e6)


class Gateway(HttpServer):
    """Serves each endpoint at /NAME/v1, or at /v1 if its name is empty, on a background thread."""

    def __init__(self, host: str, port: int) -> None:
        self.endpoints: dict[str, Endpoint] = {}  # by name
        self._open_requests = 0
        self._open_bytes = 0
        super().__init__(self._app, host, port)

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        """Answer one request, as an ASGI application."""
        prefix, _, route = scope["path"].partition("/v1/")
        route = route.rstrip("/")
        endpoint_name = prefix.strip("/") if route else ""
        request = Request(scope, receive)
        with contextlib.ExitStack() as stack:
            try:
                endpoint = self._authorize(request, endpoint_name)
                # The request stays counted until its response has been sent.
                stack.enter_context(self._count_as_open(request))
                response = await _respond(request, endpoint, route)
            except ClientDisconnect:
                return
            except (ApiError, BodyTooLarge, ValidationError, BadRequest, LimitReached) as error:
                response = _error_response(_as_http_error(error), route)
            await response(scope, receive, send)

    def _authorize(self, request: Request, name: str) -> Endpoint:
        """Return the endpoint of that name, if the request may use it."""
        if not name and not self.endpoints:
            raise ApiError(503, "The model is still loading.")
        endpoint = self.endpoints.get(name)
        if endpoint is not None:
            if endpoint.key is None:
                _refuse_browsers(request)
                return endpoint
            if _has_key(request, endpoint.key):
                return endpoint
        raise ApiError(
            401,
            "The API key or the address is wrong, or its episode has ended. "
            "In a task, use episode.api_key.",
            "invalid_api_key",
        )

    @contextlib.contextmanager
    def _count_as_open(self, request: Request) -> Iterator[None]:
        # A body that does not tell its length may be as large as is allowed.
        stated_size = int(request.headers.get("content-length", MAX_REQUEST_BYTES))
        size = min(stated_size, MAX_REQUEST_BYTES)
        if self._open_requests >= MAX_OPEN_REQUESTS or self._open_bytes + size > MAX_OPEN_BYTES:
            raise ApiError(
                429, "Too many requests are waiting. Try again shortly.", "rate_limit_exceeded"
            )
        self._open_requests += 1
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_requests -= 1
            self._open_bytes -= size


def _refuse_browsers(request: Request) -> None:
    """Keep web pages from an endpoint that has no key, since any of them can post to loopback."""
    if "origin" in request.headers or request.url.hostname not in LOOPBACK:
        raise ApiError(403, "A browser needs a key. Start the server with TREADLE_TOKEN set.")


def _has_key(request: Request, key: str) -> bool:
    anthropic_key = request.headers.get("x-api-key", "")
    _, _, bearer_token = request.headers.get("authorization", "").partition(" ")
    return any(
        secrets.compare_digest(given.encode("latin-1"), key.encode())
        for given in (anthropic_key, bearer_token)
    )


# Routes


async def _respond(request: Request, endpoint: Endpoint, route: str) -> Response:
    raw_body = await read_body(request, MAX_REQUEST_BYTES)
    is_about_models = route == "models" or route.startswith("models/")
    if request.method == "GET" and is_about_models:
        return _models_response(endpoint, route)
    if request.method == "POST" and route in APIS:
        return await _model_call_response(APIS[route](raw_body), endpoint, request)
    if request.method == "POST" and route == "rewards" and endpoint.reward:
        body = _RewardBody.model_validate_json(raw_body)
        endpoint.reward(body.id, body.reward)
        return JSONResponse(dict(body))

    if route == "rewards":
        raise ApiError(404, "There is no such route. Only a server with --learn takes rewards.")
    api_routes = ", ".join(f"/v1/{api_route}" for api_route in APIS)
    raise ApiError(404, f"There is no such route. POST to {api_routes}.")


def _models_response(endpoint: Endpoint, route: str) -> Response:
    model = {
        "id": endpoint.model,
        "object": "model",
        "type": "model",
        "created": 0,
        "owned_by": "treadle",
    }
    if route == "models":
        return JSONResponse({"object": "list", "data": [model], "has_more": False})
    return JSONResponse(model)


async def _model_call_response(call: ApiCall, endpoint: Endpoint, request: Request) -> Response:
    replies = _growing_reply(call, endpoint, request)
    # A stream cannot turn into an error once its status is sent, so wait for the first reply.
    first_reply = await anext(replies)
    if call.body.stream:
        events = _event_stream(call, first_reply, replies)
        return StreamingResponse(events, media_type="text/event-stream")
    await replies.aclose()
    return JSONResponse(call.response(first_reply))


async def _growing_reply(
    call: ApiCall, endpoint: Endpoint, request: Request
) -> AsyncGenerator[Reply, None]:
    """Ask the model. Yield the partial replies if the client streams, and then the whole one.

    Only the whole reply has an end reason. If the client leaves, the model call is cancelled.
    """
    loop = asyncio.get_running_loop()
    # The sampler's thread adds each partial reply, and then the finished future.
    updates: asyncio.Queue[Reply | Future[Reply]] = asyncio.Queue()

    def add_update(update: Reply | Future[Reply]) -> None:
        """Pass an update to the server's loop, unless the server has closed."""
        with contextlib.suppress(RuntimeError):
            loop.call_soon_threadsafe(updates.put_nowait, update)

    on_progress = add_update if call.body.stream else None
    future = endpoint.ask(call.request, on_progress)
    future.add_done_callback(add_update)
    # The body has been read, so the next message of the request can only be its disconnection.
    disconnection = asyncio.ensure_future(request.receive())
    disconnection.add_done_callback(lambda _: future.cancel())
    try:
        while True:
            update = await updates.get()
            if isinstance(update, Future):
                break
            yield update
        if future.cancelled():
            raise ClientDisconnect
        yield future.result()
    finally:
        disconnection.cancel()


async def _event_stream(
    call: ApiCall, reply: Reply, later_replies: AsyncIterator[Reply]
) -> AsyncIterator[str]:
    yield _encode_events(call.stream_start(reply))
    sent_length = 0
    while True:
        new_text = reply.text[sent_length:]
        if new_text:
            yield _encode_events(call.stream_text(new_text, is_first=sent_length == 0))
            sent_length += len(new_text)
        if reply.end_reason:
            yield _encode_events(call.stream_end(reply))
            return
        try:
            reply = await anext(later_replies)
        except ClientDisconnect:
            return


def _encode_events(events: Iterable[StreamEvent]) -> str:
    lines = []
    for event in events:
        if event.name:
            lines.append(f"event: {event.name}\n")
        if isinstance(event.data, str):
            lines.append(f"data: {event.data}\n\n")
        else:
            lines.append(f"data: {json.dumps(event.data)}\n\n")
    return "".join(lines)


# Errors


def _as_http_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BodyTooLarge):
        return ApiError(
            413, f"A request can have {MAX_REQUEST_BYTES:,} bytes.", "request_too_large"
        )
    if isinstance(error, ValidationError):
        # A field with two forms gives a problem for each. The deeper one is about the form meant.
        problem = max(error.errors()[:2], key=lambda problem: len(problem["loc"]))
        place = ".".join(map(str, problem["loc"]))
        return ApiError(400, f"{place or 'The request'}: {problem['msg']}")
    if isinstance(error, ContextFull):
        message = f"This model's maximum context length is exceeded: {error}."
        return ApiError(400, message, "context_length_exceeded")
    return ApiError(400, str(error))


def _error_response(error: ApiError, route: str) -> Response:
    """Word an error as the API would that the client seems to use."""
    if "messages" in route:
        body = MessagesCall.error_body(error)
    else:
        body = ChatCompletionsCall.error_body(error)
    should_retry = error.status in (429, 503)
    headers = {"x-should-retry": str(should_retry).lower()}
    return JSONResponse(body, error.status, headers)
