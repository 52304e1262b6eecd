"""Serves the dashboard over HTTP. It only reads."""

import base64
import re
import secrets
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, Response

from treadle.dashboard.comparing import Comparison, compare
from treadle.dashboard.metrics import read_metrics
from treadle.dashboard.page import ASSET_TYPES, assets, page
from treadle.dashboard.queries import explain_refusal
from treadle.dashboard.report import comparison_report
from treadle.dashboard.routes import RUN_ROUTES, Query, download_headers, json_response
from treadle.dashboard.run_list import RunList
from treadle.dashboard.runs import DAMAGE, StoredRun, Unreadable, explained, find_runs
from treadle.runtime.settings import LOOPBACK
from treadle.runtime.system.http import HttpServer

HEADERS = {
    "x-content-type-options": "nosniff",
    "x-frame-options": "DENY",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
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
        self._list = RunList()
        super().__init__(self._app, host, port)
        threading.Thread(target=self._read_ahead).start()

    def _read_ahead(self) -> None:
        """Read the latest run while the browser is still loading."""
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
            return _asset_response(self._assets[name], request)
        if folder != "api" or name not in (*RUN_ROUTES, "runs", "compare", "comparison-report"):
            return _error(404, "There is no such page.")
        try:
            return self._respond_to_api(name, request)
        except ValidationError as error:
            return _error(400, explain_refusal(error))
        except DAMAGE as error:
            return _error(404, explained(error))

    def _respond_to_api(self, route: str, request: Request) -> Response:
        query: Query = {key: value for key, value in request.query_params.items() if value}
        if route == "runs":
            self._runs = find_runs(self._root)
            return json_response([self._list.entry(run) for run in self._runs.values()])
        if route in ("compare", "comparison-report"):
            runs = find_runs(self._root)
            names = list(dict.fromkeys(request.query_params.getlist("run")))
            answer = compare(names, runs, Comparison(**query))
            if route == "compare":
                return json_response(answer)
            entries = [self._list.entry(runs[name]) for name in names if name in runs]
            headers = download_headers("comparison", "html")
            return HTMLResponse(comparison_report(answer, entries), headers=headers)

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


def _asset_response(path: Path, request: Request) -> Response:
    """Return one of the page's files, unless the browser has it. Plotly's is about 5 MB."""
    response = FileResponse(path, media_type=ASSET_TYPES[path.suffix], stat_result=path.stat())
    version = response.headers["etag"]
    if request.headers.get("if-none-match") == version:
        return Response(status_code=304, headers={"etag": version})
    return response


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


def _error(status: int, message: str, headers: dict[str, str] | None = None) -> Response:
    return json_response({"error": message}, status, headers)
