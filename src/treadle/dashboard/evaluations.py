"""Reads the evaluations that `treadle eval` has added to a run."""

from collections.abc import Iterator
from typing import Any

from treadle.dashboard.queries import EvaluationQuery
from treadle.dashboard.replies import end_of_text, start_of_text
from treadle.dashboard.runs import StoredRun, Unreadable, json_objects
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage.evaluations import ROWS_FILE, SUMMARY_FILE


def evaluation_list(run: StoredRun) -> dict[str, Any]:
    """Return each evaluation's score and what it was measured on, the newest first."""
    entries = []
    problems = []
    for name in reversed(run.folder.later_evaluations.names()):
        try:
            entries.append(_entry(name, _summary(run, name)))
        except Unreadable as error:
            problems.append(str(error))
    return {"evaluations": entries, "problems": problems}


def evaluation(run: StoredRun, query: EvaluationQuery) -> dict[str, Any]:
    """Return one evaluation's whole result, and the first of its chosen rows."""
    names = run.folder.later_evaluations.names()
    name = query.name or max(names, default="")
    # Only a listed name is made into a path.
    if name not in names:
        raise Unreadable("The run has no such evaluation.")
    summary = _summary(run, name)

    counts = {"wrong": 0, "right": 0, "all": 0}
    rows: list[dict[str, Any]] = []
    for row in _rows(run, name):
        kind = "right" if row.get("is_right") else "wrong"
        counts[kind] += 1
        counts["all"] += 1
        if query.rows in (kind, "all") and len(rows) < query.shown:
            rows.append(_shortened(row))
    return _entry(name, summary) | {"result": summary["result"], "counts": counts, "shown": rows}


def _summary(run: StoredRun, name: str) -> dict[str, Any]:
    summary = run.json_object(run.folder.later_evaluations.path / name / SUMMARY_FILE)
    if not isinstance(summary.get("result"), dict):
        raise Unreadable(f"The evaluation {name} is damaged, and left out.")
    return redact(summary)


def _entry(name: str, summary: dict[str, Any]) -> dict[str, Any]:
    result = summary["result"]
    return {
        "name": name,
        "time": summary.get("time"),
        "step": summary.get("step"),
        "scored_on": str(summary.get("scored_on")),
        "mean": result.get("reward"),
        "interval": (result.get("intervals") or {}).get("reward"),
        "rows": result.get("rows"),
        "episodes": result.get("episodes"),
        "are_training_rows": bool(result.get("trained_rows")),
        # An evaluation need not use the run's reward.
        "rewards": [key.removeprefix("reward/") for key in result if key.startswith("reward/")],
    }


def _rows(run: StoredRun, name: str) -> Iterator[dict[str, Any]]:
    path = run.checked_path(run.folder.later_evaluations.path / name / ROWS_FILE)
    if not path.exists():
        return
    with path.open("rb") as file:
        yield from json_objects(file)


def _shortened(row: dict[str, Any]) -> dict[str, Any]:
    shown = redact(row)
    shown["prompt"] = end_of_text(shown.get("prompt"))
    shown["answer"] = start_of_text(shown.get("answer"))
    shown["reply"] = start_of_text(shown.get("reply"))
    return shown
