"""Shows where a run's time and money went."""

import re
import sqlite3
from typing import Any, NamedTuple

import numpy as np

from treadle.dashboard.curves import Curve, averaged
from treadle.dashboard.database import open_database
from treadle.dashboard.metrics import Columns, between, column_or_zeros, read_metrics
from treadle.dashboard.panels import Panel, charts
from treadle.dashboard.runs import StoredRun, Unreadable, number_in
from treadle.runtime.metrics.timeline import CHECKPOINT, EVALUATE, LEARNER, OTHER
from treadle.runtime.rollouts import Activity

MAX_BARS = 100
MAX_SPANS = 4000
MAX_LANES = 32
# The timeline shows this many of the last steps, unless a range is chosen.
TIMELINE_STEPS = 12
# The learner's spans abut, so a longer gap between them means that the run was stopped.
PAUSE_SECONDS = 1
DROP_KEY = re.compile("(policy/.+/)?(dropped|dropped_at_end|excluded)/.+")
PANELS = (
    Panel(
        "Bytes sent",
        "(weight|sent)_bytes",
        "weight_bytes is one version for one worker. sent_bytes is all that the run sent.",
    ),
    Panel("Workers", "(workers|parked)"),
    Panel("Cost a step", "(cost)"),
    Panel(
        "Length of dropped episodes",
        "dropped_length/(.+)",
        "If they are longer than the rest, training is biased.",
    ),
)


class TimelineBar(NamedTuple):
    """One bar of the timeline. It is sent as a list, since there are thousands."""

    lane_index: int
    activity: str
    # This counts from the start of the timeline's first bar, without the pauses.
    start_seconds: float
    length_seconds: float
    step: int


class _Pause(NamedTuple):
    """The time between a stop and a resume. The timeline leaves it out."""

    start: float  # Unix time
    seconds: float


def timing(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any]:
    """Return the view of time, for the steps from `first` to `last`."""
    all_columns, problems = read_metrics(run)
    columns = between(all_columns, first, last)

    seconds = {
        str(activity): column_or_zeros(columns, f"{activity}_seconds") for activity in Activity
    }
    unaccounted = column_or_zeros(columns, "step_seconds") - sum(seconds.values())
    seconds[OTHER] = np.maximum(0, unaccounted)
    # These two are not part of `step_seconds`.
    seconds[EVALUATE] = _evaluation_seconds(run, columns)
    seconds[CHECKPOINT] = column_or_zeros(columns, "checkpoint_seconds")
    drops = {key: column_or_zeros(columns, key) for key in columns if DROP_KEY.fullmatch(key)}
    totals = {}
    for key in ("weight_bytes", "sent_bytes", "cost"):
        totals[key] = column_or_zeros(columns, key).sum()

    try:
        timeline = _timeline(run, first, last)
    except Unreadable as error:
        timeline = None
        problems.append(str(error))
    return {
        "problems": problems,
        "timeline": timeline,
        "seconds": _stacked_bars(columns["step"], seconds),
        "drops": _stacked_bars(columns["step"], drops),
        "charts": charts(PANELS, all_columns, first, last),
        "totals": totals,
        "workers": run.json_lines(run.folder.workers),
    }


def _evaluation_seconds(run: StoredRun, columns: Columns) -> np.ndarray:
    """Return how long each step's weights were scored for, also again after a change."""
    seconds = np.zeros(len(columns["step"]))
    changes = run.json_lines(run.folder.changes.path)
    for key in ("eval_seconds", "validation_seconds"):
        seconds += column_or_zeros(columns, key)
        for change in changes:
            seconds[columns["step"] == change.get("step")] += number_in(change, key) or 0
    return seconds


def _stacked_bars(steps: np.ndarray, parts: Columns) -> list[dict[str, Any]]:
    """Return the bars of each part that is not zero throughout."""
    series = []
    for name, values in parts.items():
        if values.any():
            bars = averaged(Curve(steps, values), MAX_BARS)
            series.append({"name": name, "total": values.sum(), **bars.to_json()})
    return series


def _timeline(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any] | None:
    """Return what each process did at the end of the range, with a lane of the chart for each."""
    spans = _read_spans(run, first, last)
    if not spans:
        return None

    if all(span["lane"] == LEARNER for span in spans):
        span_lanes = [_lane_in_one_process(span["activity"]) for span in spans]
    else:
        span_lanes = [span["lane"] for span in spans]
    lanes = sorted(set(span_lanes), key=_lane_order)
    shown_lanes = lanes[:MAX_LANES]

    origin = min(span["start"] for span in spans)
    pauses = _pauses(spans)

    def on_axis(moment: float) -> float:
        """Return the seconds for which the run had been going at a Unix time."""
        paused = sum(pause.seconds for pause in pauses if pause.start < moment)
        return moment - origin - paused

    bars = []
    for span, lane in zip(spans, span_lanes, strict=True):
        if lane in shown_lanes:
            bar = TimelineBar(
                lane_index=shown_lanes.index(lane),
                activity=_shown_activity(span["activity"], lane),
                start_seconds=on_axis(span["start"]),
                length_seconds=span["end"] - span["start"],
                step=span["step"],
            )
            bars.append(bar)
    return {
        "steps": [spans[-1]["step"], spans[0]["step"]],
        "resumes": [{"at": on_axis(pause.start), "paused": pause.seconds} for pause in pauses],
        "lanes": shown_lanes,
        "hidden": len(lanes) - len(shown_lanes),
        "spans": bars,
    }


def _read_spans(run: StoredRun, first: int | None, last: int | None) -> list[sqlite3.Row]:
    """Return the spans of as many whole steps as can be drawn, the newest first."""
    with open_database(run) as database:
        newest = database.execute("SELECT step FROM timeline ORDER BY id DESC LIMIT 1").fetchone()
        if newest is None:
            return []
        if last is None or last > newest["step"]:
            last = newest["step"]
        if first is None:
            first = last - TIMELINE_STEPS + 1
        query = "SELECT * FROM timeline WHERE step BETWEEN ? AND ? ORDER BY id DESC LIMIT ?"
        spans = database.execute(query, (first, last, MAX_SPANS)).fetchall()

    if len(spans) == MAX_SPANS:
        # The limit has cut the earliest step short, so it is left out unless it is the only one.
        whole_steps = [span for span in spans if span["step"] > spans[-1]["step"]]
        if whole_steps:
            return whole_steps
    return spans


def _pauses(spans: list[sqlite3.Row]) -> list[_Pause]:
    """Return the stretches in which no process did anything, each of which ended in a resume."""
    pauses = []
    busy_until = min(span["start"] for span in spans)
    for span in sorted(spans, key=lambda span: span["start"]):
        if span["start"] - busy_until > PAUSE_SECONDS:
            pauses.append(_Pause(busy_until, span["start"] - busy_until))
        busy_until = max(busy_until, span["end"])
    return pauses


def _lane_in_one_process(activity: str) -> str:
    """Return the lane that an activity would have if the worker were a process of its own."""
    if activity in (Activity.SAMPLE, Activity.REWARD, EVALUATE):
        return "worker"
    return LEARNER


def _lane_order(lane: str) -> tuple[bool, int, str]:
    """Sort the learner first, and "worker 9" before "worker 10"."""
    return lane != LEARNER, len(lane), lane


def _shown_activity(activity: str, lane: str) -> str:
    if lane == LEARNER and activity in (Activity.SAMPLE, Activity.REWARD):
        # While others sample or score, the learner itself is idle.
        return Activity.WAIT
    return activity
