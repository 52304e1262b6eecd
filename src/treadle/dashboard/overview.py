"""A run at a glance: its problems, its scores and totals, and its charts."""

import re
from typing import Any

import numpy as np

from treadle.dashboard.curves import Curve, known_points
from treadle.dashboard.episodes import facets
from treadle.dashboard.metrics import (
    Columns,
    between,
    column_or_nans,
    column_or_zeros,
    read_metrics,
)
from treadle.dashboard.panels import Panel, charts, overview_panels, scores_training_rows
from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.runtime.metrics.ranking import EXCLUDED
from treadle.runtime.storage.folder import METADATA, ROWS_CHANGED_AT

MAX_WARNINGS = 200


def overview(run: StoredRun, first: int | None, last: int | None) -> dict[str, Any]:
    """Return the overview. Its charts cover the steps from `first` to `last`, and the rest all."""
    panels = overview_panels(run.summary()["kind"])
    columns, problems = read_metrics(run)
    held_out = _curve(columns, "eval_reward")
    score_by_step = dict(zip(held_out.x, held_out.y, strict=True))
    clips = [clip | {"score": score_by_step.get(clip["step"])} for clip in run.clips()]
    verdict = run.verdict()
    headline = _totals(columns) | _scores(run, columns)
    if verdict and "scores" in verdict:
        # These are the delivered model's, which need not be the last one that was scored.
        headline["held_out"] = verdict["scores"]
    return {
        "verdict": verdict,
        "problems": [*problems, *_database_problems(run)],
        "warnings": run.warnings()[:MAX_WARNINGS],
        "headline": headline,
        "charts": charts(panels, between(columns, first, last)),
        "clips": clips,
        "settings": run.settings(),
    }


def other_metrics(run: StoredRun, first: int | None, last: int | None) -> list[dict[str, Any]]:
    """Return a chart for each metric that the overview lacks, with its held-out counterpart."""
    columns = between(read_metrics(run).columns, first, last)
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
    return charts(panels, columns)


def _database_problems(run: StoredRun) -> list[str]:
    if not run.folder.episodes.path.exists():
        return []
    try:
        facets(run)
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
    }


def _scores(run: StoredRun, columns: Columns) -> dict[str, Any]:
    """Return the first and the latest scores since a resume last changed how the run is scored."""
    held_out_scores = []
    changes = run.json_lines(run.folder.changes.path)
    if changes and changes[-1]:
        change = changes[-1]
        columns = between(columns, change["step"] + 1, None)
        if change.get("eval_reward") is not None:
            # This is the score of the resumed weights, measured in the new way.
            held_out_scores.append(change["eval_reward"])
    held_out_scores.extend(_curve(columns, "eval_reward").y)
    held_out = None
    if held_out_scores:
        held_out = [held_out_scores[0], held_out_scores[-1]]

    since_rows_changed = between(columns, _rows_changed_at(run) + 1, None)
    rewards = _curve(since_rows_changed, "reward").y
    window = _window(len(rewards))
    reward = None
    if len(rewards):
        reward = [rewards[:window].mean(), rewards[-window:].mean()]

    return {
        "reward": reward,
        "recent": window,
        "held_out": held_out,
        "held_out_excluded": _excluded_from_last_evaluation(columns),
        "scores_training_rows": scores_training_rows(columns),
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
