"""The gateway's HTTP server: it checks a request's key, asks the model, and sends the answer."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import Field
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response

from treadle.gateway.answering import AskWithProgress, PendingReplies, response_to
from treadle.gateway.api import ApiCall, ApiError, RequestPart
from treadle.gateway.chat_completions import ChatCompletionsCall
from treadle.gateway.errors import REFUSALS, as_api_error
from treadle.gateway.messages import CountTokensCall, MessagesCall
from treadle.gateway.responses import ResponsesCall
from treadle.gateway.responses_store import ResponseStore
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.system.http import BodyTooLarge, HttpServer, read_body
from treadle.tasks.role import Role

MAX_REQUEST_BYTES = 2**23
# These two limit the requests that wait for their replies at one time. Each choice counts as one.
MAX_OPEN_REQUESTS = 8192
MAX_OPEN_BYTES = 2**29
# The APIs, by the route after /v1/.
APIS: dict[str, type[ApiCall]] = {
    "chat/completions": ChatCompletionsCall,
    "responses": ResponsesCall,
    "messages": MessagesCall,
    "messages/count_tokens": CountTokensCall,
}


@dataclass(frozen=True)
class Endpoint:
    """What stands behind one `base_url`: a role of an episode, or a model that is being served."""

    key: str | None
    ask: AskWithProgress
    # Takes a response's id and a reward for it, and may raise a `ApiError`.
    reward: Callable[[str, float], None] | None = None
    model: str = Role.model
    responses: ResponseStore = field(default_factory=ResponseStore)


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
                stack.enter_context(self._count_as_open(1, _stated_size(request)))
                response = await self._respond(request, endpoint, route, stack)
            except ClientDisconnect:
                return
            except REFUSALS as error:
                response = _error_response(as_api_error(error), route)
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
    def _count_as_open(self, requests: int, size: int) -> Iterator[None]:
        are_too_many = self._open_requests + requests > MAX_OPEN_REQUESTS
        if are_too_many or self._open_bytes + size > MAX_OPEN_BYTES:
            raise ApiError(
                429, "Too many requests are waiting. Try again shortly.", "rate_limit_exceeded"
            )
        self._open_requests += requests
        self._open_bytes += size
        try:
            yield
        finally:
            self._open_requests -= requests
            self._open_bytes -= size

    async def _respond(
        self, request: Request, endpoint: Endpoint, route: str, stack: contextlib.ExitStack
    ) -> Response:
        """Return the response for a route. `stack` is closed once that has been sent."""
        raw_body = await _read_body(request)
        if request.method != "POST" or route not in APIS:
            return _response_without_model(request, endpoint, route, raw_body)
        call = _read_call(endpoint, route, raw_body)
        stack.enter_context(self._count_as_open(call.choices - 1, size=0))
        pending = stack.enter_context(contextlib.closing(PendingReplies(call, request)))
        pending.start(endpoint.ask)
        return await response_to(call, pending)


def _stated_size(request: Request) -> int:
    """A body that does not tell its length may be as large as is allowed."""
    stated_size = int(request.headers.get("content-length", MAX_REQUEST_BYTES))
    return min(stated_size, MAX_REQUEST_BYTES)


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


async def _read_body(request: Request) -> bytes:
    try:
        return await read_body(request, MAX_REQUEST_BYTES)
    except BodyTooLarge:
        message = f"A request can have {MAX_REQUEST_BYTES:,} bytes."
        raise ApiError(413, message, "request_too_large") from None


def _read_call(endpoint: Endpoint, route: str, raw_body: bytes) -> ApiCall:
    if route == "responses":
        return ResponsesCall(raw_body, endpoint.responses)
    return APIS[route](raw_body)


def _response_without_model(
    request: Request, endpoint: Endpoint, route: str, raw_body: bytes
) -> Response:
    is_about_models = route == "models" or route.startswith("models/")
    if request.method == "GET" and is_about_models:
        return _models_response(endpoint, route)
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


def _error_response(error: ApiError, route: str) -> Response:
    """Word an error as the API would that the client seems to use."""
    if "messages" in route:
        body = MessagesCall.error_body(error)
    else:
        body = ChatCompletionsCall.error_body(error)
    should_retry = error.status in (429, 503)
    headers = {"x-should-retry": str(should_retry).lower()}
    return JSONResponse(body, error.status, headers)
