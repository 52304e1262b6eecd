"""Where a run's time and money went."""

import re
from itertools import pairwise
from typing import Any

import numpy as np

from treadle.dashboard.curves import Curve, averaged
from treadle.dashboard.database import reading
from treadle.dashboard.metrics import Columns, amounts, between, history
from treadle.dashboard.overview import Panel, charts
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.runtime.rollouts import Activity
from treadle.runtime.timeline import EVALUATE, LEARNER, OTHER

MOST_BARS, MOST_SPANS, MOST_LANES = 100, 4000, 32
LAST_STEPS = 12  # of the timeline, unless a range is chosen
PAUSE_SECONDS = 1  # the learner's spans abut, unless the run was stopped
DROPS = re.compile("(policy/.+/)?(dropped|dropped_at_end|excluded)/.+")
PANELS = (
    Panel(
        "Bytes sent",
        "(weight|sent)_bytes",
        "weight: to one worker, for a version. sent: by the run, in all.",
    ),
    Panel("Workers", "(workers|parked)"),
    Panel("Cost a step", "(cost)"),
    Panel(
        "Length of dropped episodes",
        "dropped_length/(.+)",
        "If they are longer than the rest, training is biased.",
    ),
)


def timing(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any]:
    whole, problems = history(run)
    columns = between(whole, max(1, first or 0), last)
    seconds = {str(kind): amounts(columns, f"{kind}_seconds") for kind in Activity}
    seconds[OTHER] = np.maximum(0, amounts(columns, "step_seconds") - sum(seconds.values()))
    drops = {key: amounts(columns, key) for key in columns if DROPS.fullmatch(key)}
    try:
        timeline = _timeline(run, first, last)
    except Unreadable as error:
        timeline, problems = None, [*problems, str(error)]
    return {
        "problems": problems,
        "timeline": timeline,
        "seconds": _bars(columns, seconds),
        "evaluating": amounts(between(whole, first, last), "eval_seconds").sum(),
        "drops": _bars(columns, drops),
        "charts": charts(PANELS, columns),
        "totals": {
            key: amounts(columns, key).sum() for key in ("weight_bytes", "sent_bytes", "cost")
        },
        "workers": run.lines(run.folder.workers),
    }


def _bars(columns: Columns, parts: Columns) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "total": values.sum(),
            **averaged(Curve(columns["step"], values), MOST_BARS).to_json(),
        }
        for name, values in parts.items()
        if values.any()
    ]


def _timeline(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any] | None:
    """The end of the range, as far back as can be drawn, and since the run was last started."""
    with reading(run) as database:
        newest = database.execute("SELECT step FROM timeline ORDER BY id DESC LIMIT 1").fetchone()
        last = min(newest[0], newest[0] if last is None else last) if newest else 0
        first = last - LAST_STEPS + 1 if first is None else first
        query = "SELECT * FROM timeline WHERE step BETWEEN ? AND ? ORDER BY id DESC LIMIT ?"
        spans = database.execute(query, (first, last, MOST_SPANS)).fetchall()
    if len(spans) == MOST_SPANS:  # its earliest step would lack some
        spans = [span for span in spans if span["step"] > spans[-1]["step"]] or spans
    own = pairwise(span for span in spans if span["lane"] == LEARNER)
    if resumed := next(
        (later for later, earlier in own if later["start"] - earlier["end"] > PAUSE_SECONDS), None
    ):
        spans = [span for span in spans if span["id"] >= resumed["id"]]
    if not spans:
        return None
    began, is_alone = (
        min(span["start"] for span in spans),
        all(span["lane"] == LEARNER for span in spans),
    )
    lanes = [_lane_in_one_process(span["activity"]) if is_alone else span["lane"] for span in spans]
    names = sorted(set(lanes), key=lambda name: (name != LEARNER, len(name), name))
    return {
        "steps": [spans[-1]["step"], spans[0]["step"]],
        "lanes": names[:MOST_LANES],
        "hidden": len(names[MOST_LANES:]),
        "spans": [
            [
                names.index(lane),
                _activity(span, lane),
                span["start"] - began,
                span["end"] - span["start"],
                span["step"],
            ]
            for span, lane in zip(spans, lanes, strict=True)
            if lane in names[:MOST_LANES]
        ],
    }


def _lane_in_one_process(activity: str) -> str:
    return "worker" if activity in (Activity.SAMPLE, Activity.REWARD, EVALUATE) else LEARNER


def _activity(span: Any, lane: str) -> str:
    """While others sample or score, the learner itself is idle."""
    is_idle = lane == LEARNER and span["activity"] in (Activity.SAMPLE, Activity.REWARD)
    return Activity.WAIT if is_idle else span["activity"]
