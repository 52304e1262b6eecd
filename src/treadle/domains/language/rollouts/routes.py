"""The HTTP side of `treadle rollout --serve`. It passes each request to the thread that samples."""

import asyncio
import contextlib
import json
import queue
import re
import secrets
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from treadle.errors import UserError
from treadle.gateway.api import ApiError
from treadle.runtime.security.redaction import redact
from treadle.runtime.settings import LOOPBACK, TOKEN_VARIABLE
from treadle.runtime.system.http import BodyTooLarge, HttpServer, read_body

# It imports torch, which is slow.
if TYPE_CHECKING:
    from treadle.domains.language.rollouts.jobs import RolloutService

T = TypeVar("T")

MAX_REQUEST_BYTES = 2**23
MAX_OPEN_REQUESTS = 64
MAX_WAIT_SECONDS = 60
# A request that waits for episodes looks for them this often.
LOOK_SECONDS = 0.02
JOB_ROUTE = re.compile(r"/jobs/([A-Za-z0-9_.-]{1,100})")
WEIGHTS_ROUTE = re.compile(r"/weights/([0-9]{1,15})")
ROUTES = "GET /status; PUT, GET and DELETE /jobs/NAME; PUT /weights/VERSION"


class _FetchQuery(BaseModel):
    """What follows the `?` in a request for episodes."""

    model_config = ConfigDict(extra="forbid")

    after: int = Field(0, ge=0)
    wait: float = Field(0, ge=0, le=MAX_WAIT_SECONDS)


class RolloutServer(HttpServer):
    """Listens on a background thread. Requests are answered once it has a `service`."""

    def __init__(self, host: str, port: int, token: str | None) -> None:
        self.service: RolloutService | None = None
        self._token = token
        self._open_requests = 0
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = queue.SimpleQueue()
        super().__init__(self._app, host, port)

    def run_calls(self, wait_seconds: float) -> None:
        """Do what the requests so far have asked for. The thread that samples calls this."""
        with contextlib.suppress(queue.Empty):
            for _ in range(max(1, self._calls.qsize())):
                function, future = self._calls.get(timeout=wait_seconds)
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function())
                    except Exception as error:
                        future.set_exception(error)

    async def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        future: Future[T] = Future()
        self._calls.put((partial(function, *arguments), future))
        return await asyncio.wrap_future(future)

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        """Answer one request, as an ASGI application."""
        request = Request(scope, receive)
        status = 200
        self._open_requests += 1
        try:
            try:
                self._authorize(request)
                body = await self._answer(request)
            except ClientDisconnect:
                return
            except Exception as error:
                refusal = _as_refusal(error)
                status = refusal.status
                body = _json({"error": redact(str(refusal))})
            await Response(body, status, media_type="application/json")(scope, receive, send)
        finally:
            self._open_requests -= 1

    def _authorize(self, request: Request) -> None:
        if self._token is None:
            # Any web page can send a request to loopback.
            if "origin" in request.headers or request.url.hostname not in LOOPBACK:
                raise ApiError(403, f"A browser needs a key. Start with {TOKEN_VARIABLE} set.")
            return
        _, _, given = request.headers.get("authorization", "").partition(" ")
        if not secrets.compare_digest(given.encode("latin-1"), self._token.encode()):
            raise ApiError(401, f"Send the server's {TOKEN_VARIABLE} as Authorization: Bearer KEY.")

    async def _answer(self, request: Request) -> bytes:
        service = self.service
        if service is None:
            raise ApiError(503, "The model is still loading.")
        if self._open_requests > MAX_OPEN_REQUESTS:
            raise ApiError(429, "Too many requests are open. Try again shortly.")
        body = await read_body(request, MAX_REQUEST_BYTES)
        path = request.scope["path"]
        job = JOB_ROUTE.fullmatch(path)
        weights = WEIGHTS_ROUTE.fullmatch(path)
        if request.method == "GET" and path == "/status":
            return _json(await self._call(service.status))
        if request.method == "PUT" and job:
            return _json(await self._call(service.submit, job[1], body))
        if request.method == "GET" and job:
            query = _FetchQuery.model_validate(dict(request.query_params))
            return await self._episodes(service, job[1], query)
        if request.method == "DELETE" and job:
            return _json(await self._call(service.cancel, job[1]))
        if request.method == "PUT" and weights:
            return _json(await self._call(service.load_weights, int(weights[1]), body))
        raise ApiError(
            404, f"The routes are: {ROUTES}. A name has up to 100 letters, digits and signs of _.-"
        )

    async def _episodes(self, service: "RolloutService", name: str, query: _FetchQuery) -> bytes:
        """Answer as soon as the job has new episodes or is done, or when the wait is over."""
        deadline = time.monotonic() + query.wait
        while True:
            state, lines = await self._call(service.fetch, name, query.after)
            if lines or state["done"] or time.monotonic() >= deadline:
                break
            await asyncio.sleep(LOOK_SECONDS)
        # The episodes are JSON already.
        return _json(state).removesuffix(b"}") + b', "episodes": [' + b",".join(lines) + b"]}"


def _json(value: Any) -> bytes:
    return json.dumps(value).encode()


def _as_refusal(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, BodyTooLarge):
        return ApiError(413, f"A request can have {MAX_REQUEST_BYTES:,} bytes.")
    if isinstance(error, ValidationError):
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        return ApiError(400, f"{place or 'The request'}: {problem['msg']}")
    if isinstance(error, UserError):
        return ApiError(400, str(error))
    # One request's failure must not end the other clients' jobs.
    return ApiError(500, "".join(traceback.format_exception_only(error)).strip())
