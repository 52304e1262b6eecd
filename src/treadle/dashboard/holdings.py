"""Says which episodes a run still holds, and what there is to filter them by."""

import sqlite3
from collections import defaultdict
from typing import Any

from treadle.dashboard.database import open_database
from treadle.dashboard.runs import StoredRun


def facets(run: StoredRun) -> dict[str, Any]:
    """Return the values that the filters offer, the range of steps, and what was removed."""
    with open_database(run) as database:
        labels = defaultdict(list)
        for kind, name in database.execute("SELECT kind, name FROM labels"):
            labels[kind].append(name)
        # SQLite answers a lone min or max from an index, but scans the table for several.
        newest_id, first_step, last_step = database.execute(
            "SELECT (SELECT max(id) FROM episodes), "
            "(SELECT min(step) FROM episodes), (SELECT max(step) FROM episodes)"
        ).fetchone()
        return {
            "labels": labels,
            "removed": removed_episodes(database),
            "first": first_step,
            "last": last_step,
            "newest": newest_id,
        }


def removed_episodes(database: sqlite3.Connection) -> dict[str, int] | None:
    """Return how many `episodes` were removed and `up_to` which step, or None if none were."""
    if database.execute("SELECT 1 FROM sqlite_master WHERE name = 'removed'").fetchone():
        episodes, step = database.execute("SELECT sum(episodes), max(step) FROM removed").fetchone()
        if episodes:
            return {"episodes": episodes, "up_to": step}
        return None

    # Older runs kept no such record, and removed episodes strictly from the oldest on.
    oldest = database.execute("SELECT id, step FROM episodes ORDER BY id LIMIT 1").fetchone()
    if oldest is None or oldest["id"] == 1:
        return None
    return {"episodes": oldest["id"] - 1, "up_to": oldest["step"]}
