"""The dashboard over HTTP. It only reads."""

import base64
import json
import re
import secrets
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse

from treadle.dashboard import episodes
from treadle.dashboard.comparing import Comparison, compare
from treadle.dashboard.episodes import Selection, Whole
from treadle.dashboard.metrics import history
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.page import TYPES, assets, page
from treadle.dashboard.report import report
from treadle.dashboard.runs import CLIP_TYPES, DAMAGE, StoredRun, Unreadable, explained, find_runs
from treadle.dashboard.timing import timing
from treadle.runtime.http import HttpServer
from treadle.runtime.settings import LOOPBACK

HEADERS = {
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


class _Steps(BaseModel):
    first: Whole | None = None
    last: Whole | None = None


class _Episode(BaseModel):
    id: Whole


Query = dict[str, Any]

# What can be asked about one run. An answer that is not a Response is sent as JSON.
ROUTES: dict[str, Callable[[StoredRun, Query], Any]] = {
    "overview": lambda run, query: overview(run, **dict(_Steps(**query))),
    "metrics": lambda run, query: other_metrics(run, **dict(_Steps(**query))),
    "time": lambda run, query: timing(run, **dict(_Steps(**query))),
    "facets": lambda run, _: episodes.facets(run),
    "episodes": lambda run, query: episodes.page(run, Selection(**query)),
    "group": lambda run, query: episodes.group(run, _Episode(**query).id),
    "export": lambda run, query: _export(run, Selection(**query)),
    "file": lambda run, query: _file(run, query.get("name", "")),
    "report": lambda run, _: HTMLResponse(report(run), headers=_download(run, "html")),
}


class Dashboard(HttpServer):
    def __init__(self, root: Path, host: str, port: int, token: str | None) -> None:
        self._root, self._token, self._is_local, self._assets = (
            root,
            token,
            host in LOOPBACK,
            assets(),
        )
        self._runs = find_runs(root)  # as of the last listing
        super().__init__(self._app, host, port)
        threading.Thread(target=self._read_ahead).start()

    def _read_ahead(self) -> None:
        """The latest run, which the page opens with, while the browser is still loading that."""
        with suppress(*DAMAGE):  # said when it is asked for
            history(
                max(self._runs.values(), key=lambda run: run.folder.metrics.path.stat().st_mtime)
            )

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        request = Request(scope, receive)
        response = self._refusal(request) or await run_in_threadpool(self._answer, request)
        response.headers.update(HEADERS)
        await response(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        host = re.sub(r":[0-9]+$", "", request.headers.get("host", "")).strip("[]").lower()
        if (
            self._is_local and host not in LOOPBACK
        ):  # any web page can point a name of its own at loopback
            return _error(403, "This dashboard answers only as localhost.")
        if self._token and not secrets.compare_digest(_password(request), self._token.encode()):
            asking = {"www-authenticate": 'Basic realm="Treadle", charset="UTF-8"'}
            return _error(401, "Give TREADLE_TOKEN as the password, with any name.", asking)
        return (
            None if request.method in ("GET", "HEAD") else _error(405, "The dashboard only reads.")
        )

    def _answer(self, request: Request) -> Response:
        folder, _, name = request.scope["path"].strip("/").partition("/")
        if not folder:
            return HTMLResponse(page("Treadle", lambda path: f"./static/{path.name}", "'self'"))
        if folder == "static" and name in self._assets:
            return FileResponse(self._assets[name], media_type=TYPES[self._assets[name].suffix])
        if folder != "api" or name not in (*ROUTES, "runs", "compare"):
            return _error(404, "There is no such page.")
        try:
            answer = self._ask(name, request)
            return answer if isinstance(answer, Response) else _json(answer)
        except ValidationError as error:
            problem = error.errors()[0]
            return _error(400, f"{problem['loc'][0]}: {problem['msg']}.")
        except DAMAGE as error:
            return _error(404, explained(error))

    def _ask(self, name: str, request: Request) -> Any:
        query = {key: value for key, value in request.query_params.items() if value}
        if name == "runs":
            self._runs = find_runs(self._root)
            return list(map(_summary, self._runs.values()))
        if name == "compare":
            return compare(
                [self._run(own) for own in request.query_params.getlist("run")], Comparison(**query)
            )
        (run := self._run(query.get("run", ""))).recipe()  # which refuses a newer format
        return ROUTES[name](run, query)

    def _run(self, name: str) -> StoredRun:
        """A name is only ever looked up, never made into a path."""
        if not (run := self._runs.get(name) or find_runs(self._root).get(name)):
            raise Unreadable(f"There is no run called '{name}' here.")
        return run


def _password(request: Request) -> bytes:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    try:
        return (
            base64.b64decode(given).partition(b":")[2]
            if scheme.lower() == "basic"
            else given.encode("latin-1")
        )
    except ValueError:
        return b""


def _summary(run: StoredRun) -> dict[str, Any]:
    try:
        return {"name": run.name, **run.summary()}
    except DAMAGE as error:
        return {"name": run.name, "state": "unreadable", "why": explained(error), "stamp": ""}


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(value, allow_nan=False), status, headers, "application/json")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _json({"error": message}, status, headers)


def _download(run: StoredRun, suffix: str) -> dict[str, str]:
    return {
        "content-disposition": f'attachment; filename="{re.sub("[^A-Za-z0-9_-]", "-", run.name)}.{suffix}"'
    }


def _export(run: StoredRun, selection: Selection) -> Response:
    episodes.facets(run)  # a refusal has to come before a stream's status
    return StreamingResponse(
        episodes.exported(run, selection), 200, _download(run, "jsonl"), "application/jsonl"
    )


def _file(run: StoredRun, name: str) -> Response:
    """A clip, or an episode's image."""
    if any(clip["name"] == name for clip in run.clips()):
        return FileResponse(
            path := run.within(run.folder.path / name), media_type=CLIP_TYPES[path.suffix]
        )
    if not (
        found := re.fullmatch(
            "data:(image/[a-z]+);base64,(.*)", episodes.image(run, name), re.DOTALL
        )
    ):
        raise Unreadable("That image is not one that can be shown.")  # SVG, which can hold scripts
    return Response(base64.b64decode(found[2]), media_type=found[1])
