"""Serves the dashboard over HTTP. It only reads."""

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
from treadle.dashboard.episodes import Selection, WholeNumber
from treadle.dashboard.metrics import read_metrics
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.page import ASSET_TYPES, assets, page
from treadle.dashboard.report import report
from treadle.dashboard.runs import CLIP_TYPES, DAMAGE, StoredRun, Unreadable, explained, find_runs
from treadle.dashboard.timing import timing
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.system.http import HttpServer

HEADERS = {
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}
# This leaves out `image/svg+xml`, which can hold scripts.
SAFE_IMAGE_URL = re.compile("data:(?P<media_type>image/[a-z]+);base64,(?P<data>.*)", re.DOTALL)

Query = dict[str, Any]


class _StepRange(BaseModel):
    """The query of a view that can be narrowed to some steps."""

    first: WholeNumber | None = None
    last: WholeNumber | None = None


class _GroupQuery(BaseModel):
    """The query for a group, which names any one of its episodes."""

    id: WholeNumber


def _overview(run: StoredRun, query: Query) -> Response:
    steps = _StepRange(**query)
    return _json(overview(run, steps.first, steps.last))


def _other_metrics(run: StoredRun, query: Query) -> Response:
    steps = _StepRange(**query)
    return _json(other_metrics(run, steps.first, steps.last))


def _time(run: StoredRun, query: Query) -> Response:
    steps = _StepRange(**query)
    return _json(timing(run, steps.first, steps.last))


def _facets(run: StoredRun, query: Query) -> Response:
    return _json(episodes.facets(run))


def _episodes(run: StoredRun, query: Query) -> Response:
    return _json(episodes.page(run, Selection(**query)))


def _group(run: StoredRun, query: Query) -> Response:
    return _json(episodes.group(run, _GroupQuery(**query).id))


def _export(run: StoredRun, query: Query) -> Response:
    selection = Selection(**query)
    # This raises for a damaged database, which cannot be refused once the stream has begun.
    episodes.facets(run)
    return StreamingResponse(
        episodes.exported_lines(run, selection),
        headers=_download_headers(run, "jsonl"),
        media_type="application/jsonl",
    )


def _file(run: StoredRun, query: Query) -> Response:
    """Return a clip, or an episode's image."""
    name = query.get("name", "")
    if any(clip["name"] == name for clip in run.clips()):
        path = run.checked_path(run.folder.path / name)
        return FileResponse(path, media_type=CLIP_TYPES[path.suffix])
    image = SAFE_IMAGE_URL.fullmatch(episodes.image_url(run, name))
    if not image:
        raise Unreadable("That image is not one that can be shown.")
    return Response(base64.b64decode(image["data"]), media_type=image["media_type"])


def _report(run: StoredRun, query: Query) -> Response:
    return HTMLResponse(report(run), headers=_download_headers(run, "html"))


# What can be asked about one run, as `/api/NAME?run=RUN`.
RUN_ROUTES: dict[str, Callable[[StoredRun, Query], Response]] = {
    "overview": _overview,
    "metrics": _other_metrics,
    "time": _time,
    "facets": _facets,
    "episodes": _episodes,
    "group": _group,
    "export": _export,
    "file": _file,
    "report": _report,
}


class Dashboard(HttpServer):
    """Serves the runs below a folder from a background thread, until it is closed."""

    def __init__(self, root: Path, host: str, port: int, token: str | None) -> None:
        self._root = root
        self._token = token
        self._is_local = host in LOOPBACK
        self._assets = assets()
        # The runs as of the last listing.
        self._runs = find_runs(root)
        super().__init__(self._app, host, port)
        threading.Thread(target=self._read_ahead).start()

    def _read_ahead(self) -> None:
        """Read the latest run, which the page opens with, while the browser is still loading."""
        # Any damage is reported when the page asks for that run.
        with suppress(*DAMAGE):
            read_metrics(max(self._runs.values(), key=_last_step_time))

    async def _app(self, scope: Any, receive: Any, send: Any) -> None:
        request = Request(scope, receive)
        response = self._refusal(request)
        if response is None:
            response = await run_in_threadpool(self._respond, request)
        response.headers.update(HEADERS)
        await response(scope, receive, send)

    def _refusal(self, request: Request) -> Response | None:
        # Any web page can point a name of its own at loopback.
        if self._is_local and _host_name(request) not in LOOPBACK:
            return _error(403, "This dashboard answers only as localhost.")
        if self._token and not secrets.compare_digest(_password(request), self._token.encode()):
            challenge = {"www-authenticate": 'Basic realm="Treadle", charset="UTF-8"'}
            return _error(401, "Give TREADLE_TOKEN as the password, with any name.", challenge)
        if request.method not in ("GET", "HEAD"):
            return _error(405, "The dashboard only reads.")
        return None

    def _respond(self, request: Request) -> Response:
        folder, _, name = request.scope["path"].strip("/").partition("/")
        if not folder:
            return HTMLResponse(page("Treadle", url_of=_static_url, allowed_source="'self'"))
        if folder == "static" and name in self._assets:
            path = self._assets[name]
            return FileResponse(path, media_type=ASSET_TYPES[path.suffix])
        if folder != "api" or name not in (*RUN_ROUTES, "runs", "compare"):
            return _error(404, "There is no such page.")
        try:
            return self._respond_to_api(name, request)
        except ValidationError as error:
            problem = error.errors()[0]
            return _error(400, f"{problem['loc'][0]}: {problem['msg']}.")
        except DAMAGE as error:
            return _error(404, explained(error))

    def _respond_to_api(self, route: str, request: Request) -> Response:
        query: Query = {key: value for key, value in request.query_params.items() if value}
        if route == "runs":
            self._runs = find_runs(self._root)
            return _json([_list_entry(run) for run in self._runs.values()])
        if route == "compare":
            runs = [self._find_run(name) for name in request.query_params.getlist("run")]
            return _json(compare(runs, Comparison(**query)))

        run = self._find_run(query.get("run", ""))
        # Reading the recipe refuses a run of a newer format.
        run.recipe()
        return RUN_ROUTES[route](run, query)

    def _find_run(self, name: str) -> StoredRun:
        """Look a run up by name. The name is never made into a path, which could lead elsewhere."""
        run = self._runs.get(name)
        if run is None:
            run = find_runs(self._root).get(name)
        if run is None:
            raise Unreadable(f"There is no run called '{name}' here.")
        return run


def _last_step_time(run: StoredRun) -> float:
    return run.folder.metrics.path.stat().st_mtime


def _static_url(path: Path) -> str:
    return f"./static/{path.name}"


def _host_name(request: Request) -> str:
    """Return the Host header without its port, and without the brackets of an IPv6 address."""
    without_port = re.sub(r":[0-9]+$", "", request.headers.get("host", ""))
    return without_port.strip("[]").lower()


def _password(request: Request) -> bytes:
    """Return the password of basic authentication, or a bearer token."""
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    try:
        if scheme.lower() != "basic":
            return credentials.encode("latin-1")
        _, _, password = base64.b64decode(credentials).partition(b":")
    except ValueError:
        return b""
    return password


def _list_entry(run: StoredRun) -> dict[str, Any]:
    try:
        return {"name": run.name, **run.summary()}
    except DAMAGE as error:
        return {"name": run.name, "state": "unreadable", "why": explained(error), "stamp": ""}


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    body = json.dumps(value, allow_nan=False)
    return Response(body, status_code=status, headers=headers, media_type="application/json")


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return _json({"error": message}, status, headers)


def _download_headers(run: StoredRun, suffix: str) -> dict[str, str]:
    stem = re.sub("[^A-Za-z0-9_-]", "-", run.name)
    return {"content-disposition": f'attachment; filename="{stem}.{suffix}"'}
