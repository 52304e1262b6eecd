"""What the page can ask about one run, as `/api/NAME?run=RUN`."""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

from starlette.responses import FileResponse, HTMLResponse, Response, StreamingResponse

from treadle.dashboard import episodes
from treadle.dashboard.clips import CLIP_TYPES, clips
from treadle.dashboard.evaluations import evaluation, evaluation_list
from treadle.dashboard.groups import group
from treadle.dashboard.holdings import facets
from treadle.dashboard.outcome import outcome
from treadle.dashboard.overview import other_metrics, overview
from treadle.dashboard.queries import (
    EvaluationQuery,
    GroupQuery,
    RepliesQuery,
    Selection,
    StepRange,
)
from treadle.dashboard.replies import replies
from treadle.dashboard.report import report
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.dashboard.timing import timing

# This leaves out `image/svg+xml`, which can hold scripts.
SAFE_IMAGE_URL = re.compile("data:(?P<media_type>image/[a-z]+);base64,(?P<data>.*)", re.DOTALL)

Query = dict[str, Any]


def json_response(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Return a value as JSON that a browser accepts."""
    body = json.dumps(value, allow_nan=False)
    return Response(body, status_code=status, headers=headers, media_type="application/json")


def download_headers(name: str, suffix: str) -> dict[str, str]:
    """Return the headers that make a browser save a response as a file."""
    stem = re.sub("[^A-Za-z0-9_-]", "-", name)
    return {"content-disposition": f'attachment; filename="{stem}.{suffix}"'}


def _outcome(run: StoredRun, query: Query) -> Response:
    return json_response(outcome(run))


def _overview(run: StoredRun, query: Query) -> Response:
    steps = StepRange(**query)
    return json_response(overview(run, steps.first, steps.last))


def _other_metrics(run: StoredRun, query: Query) -> Response:
    steps = StepRange(**query)
    return json_response(other_metrics(run, steps.first, steps.last))


def _time(run: StoredRun, query: Query) -> Response:
    steps = StepRange(**query)
    return json_response(timing(run, steps.first, steps.last))


def _replies(run: StoredRun, query: Query) -> Response:
    return json_response(replies(run, RepliesQuery(**query)))


def _evaluations(run: StoredRun, query: Query) -> Response:
    return json_response(evaluation_list(run))


def _evaluation(run: StoredRun, query: Query) -> Response:
    return json_response(evaluation(run, EvaluationQuery(**query)))


def _facets(run: StoredRun, query: Query) -> Response:
    return json_response(facets(run))


def _episodes(run: StoredRun, query: Query) -> Response:
    return json_response(episodes.page(run, Selection(**query)))


def _count(run: StoredRun, query: Query) -> Response:
    return json_response(episodes.count(run, Selection(**query)))


def _group(run: StoredRun, query: Query) -> Response:
    return json_response(group(run, GroupQuery(**query).id))


def _export(run: StoredRun, query: Query) -> Response:
    selection = Selection(**query)
    # This raises for a damaged database, which cannot be refused once the stream has begun.
    facets(run)
    return StreamingResponse(
        episodes.exported_lines(run, selection),
        headers=download_headers(run.name, "jsonl"),
        media_type="application/jsonl",
    )


def _file(run: StoredRun, query: Query) -> Response:
    """Return a clip, or an episode's image."""
    name = query.get("name", "")
    if any(clip["name"] == name for clip in clips(run)):
        path = run.checked_path(run.folder.path / name)
        return FileResponse(path, media_type=CLIP_TYPES[path.suffix])
    image = SAFE_IMAGE_URL.fullmatch(episodes.image_url(run, name))
    if not image:
        raise Unreadable("That image is not one that can be shown.")
    return Response(base64.b64decode(image["data"]), media_type=image["media_type"])


def _report(run: StoredRun, query: Query) -> Response:
    return HTMLResponse(report(run), headers=download_headers(run.name, "html"))


RUN_ROUTES: dict[str, Callable[[StoredRun, Query], Response]] = {
    "outcome": _outcome,
    "overview": _overview,
    "metrics": _other_metrics,
    "time": _time,
    "replies": _replies,
    "evaluations": _evaluations,
    "evaluation": _evaluation,
    "facets": _facets,
    "episodes": _episodes,
    "count": _count,
    "group": _group,
    "export": _export,
    "file": _file,
    "report": _report,
}
