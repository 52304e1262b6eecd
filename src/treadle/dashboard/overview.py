"""A run at a glance: its problems, its totals, and its charts."""

import re
from typing import Any

import numpy as np

from treadle.dashboard.clips import clips
from treadle.dashboard.curves import Curve, known_points
from treadle.dashboard.database import open_database
from treadle.dashboard.metrics import (
    Columns,
    between,
    column_or_nans,
    column_or_zeros,
    read_metrics,
)
from treadle.dashboard.panels import Panel, charts, overview_panels
from treadle.dashboard.run_warnings import warnings
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.runtime.metrics.ranking import EXCLUDED
from treadle.runtime.storage.folder import METADATA, ROWS_CHANGED_AT


def overview(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any]:
    """Return the overview. Its charts cover the steps from `first` to `last`, and the rest all."""
    panels = overview_panels(run.summary()["kind"])
    columns, problems = read_metrics(run)
    held_out = _curve(columns, "eval_reward")
    score_by_step = dict(zip(held_out.x, held_out.y, strict=True))
    return {
        "problems": [*problems, *_database_problems(run)],
        "warnings": warnings(run),
        "totals": _totals(columns),
        "training": _training_reward(run, columns),
        "charts": charts(panels, columns, first, last),
        "clips": [clip | {"score": score_by_step.get(clip["step"])} for clip in clips(run)],
        "settings": run.settings(),
    }


def other_metrics(run: StoredRun, first: int | None, last: int | None) -> list[dict[str, Any]]:
    """Return a chart for each metric that the overview lacks, with its held-out counterpart."""
    columns = read_metrics(run).columns
    shown_panels = overview_panels(run.summary()["kind"])
    keys = set()
    for key in columns.keys() - {"step"}:
        if not any(re.fullmatch(panel.pattern, key) for panel in shown_panels):
            keys.add(key)

    names = set()
    for key in keys:
        training_key = re.sub("^(eval|validation)_", "", key)
        if training_key in keys:
            names.add(training_key)
        else:
            names.add(key)
    panels = [Panel(name, f"(?:eval_|(validation)_)?{re.escape(name)}") for name in sorted(names)]
    return charts(panels, columns, first, last)


def _database_problems(run: StoredRun) -> list[str]:
    if not run.folder.episodes.path.exists():
        return []
    try:
        with open_database(run) as database:
            database.execute("SELECT max(id) FROM episodes")
    except Unreadable as error:
        return [str(error)]
    return []


def _curve(columns: Columns, key: str) -> Curve:
    return known_points(columns["step"], column_or_nans(columns, key))


def _totals(columns: Columns) -> dict[str, Any]:
    seconds = column_or_zeros(columns, "step_seconds")
    recent_step_seconds = None
    if len(seconds):
        window = _window(len(_curve(columns, "reward").y))
        recent_step_seconds = seconds[-window:].mean()
    return {
        "seconds": seconds.sum(),
        "step_seconds": recent_step_seconds,
        "episodes": column_or_zeros(columns, "episodes").sum(),
        "env_steps": column_or_zeros(columns, "env_steps").max(initial=0),
        "updates": column_or_zeros(columns, "updates").max(initial=0),
        "excluded": column_or_zeros(columns, "excluded").sum(),
        "held_out_excluded": _excluded_from_last_evaluation(columns),
    }


def _training_reward(run: StoredRun, columns: Columns) -> dict[str, Any] | None:
    """Return the mean of the first and of the latest steps since the scoring or rows changed."""
    changes = run.json_lines(run.folder.changes.path)
    changed_at = _rows_changed_at(run)
    if changes and changes[-1]:
        changed_at = max(changed_at, changes[-1]["step"])
    steps, rewards, _, _ = _curve(between(columns, changed_at + 1, None), "reward")
    if not len(rewards):
        return None
    window = _window(len(rewards))
    return {
        "first": {"mean": rewards[:window].mean(), "steps": [steps[0], steps[window - 1]]},
        "latest": {"mean": rewards[-window:].mean(), "steps": [steps[-window], steps[-1]]},
    }


def _rows_changed_at(run: StoredRun) -> int:
    step = run.settings().get(f"{METADATA}.{ROWS_CHANGED_AT}", "")
    if not step.isdecimal():
        return 0
    return int(step)


def _excluded_from_last_evaluation(columns: Columns) -> float:
    evaluated_steps = _curve(columns, "eval_reward").x
    if not len(evaluated_steps):
        return 0.0
    evaluation = between(columns, evaluated_steps[-1], evaluated_steps[-1])
    keys = [key for key in evaluation if re.fullmatch(EXCLUDED, key)]
    return sum(column_or_zeros(evaluation, key).sum() for key in keys)


def _window(steps: int) -> int:
    """Return the number of steps whose mean stands for the start or the end of a run."""
    return int(np.clip(steps // 2, 1, max(5, steps // 50)))
