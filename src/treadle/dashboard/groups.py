"""Reads the group that an episode belongs to, and its row's history."""

import sqlite3
from typing import Any

from treadle.dashboard.clips import clips
from treadle.dashboard.commands import advice_on
from treadle.dashboard.conversations import Detail, threads
from treadle.dashboard.database import open_database
from treadle.dashboard.episodes import LISTED_COLUMNS, read_episodes
from treadle.dashboard.holdings import removed_episodes
from treadle.dashboard.runs import StoredRun, Unreadable, parse_json
from treadle.runtime.groups import TRAIN
from treadle.runtime.security.redaction import redact

MAX_GROUP_EPISODES = 128
MAX_HISTORY_STEPS = 400
# The end reason of an episode that was given to the model to imitate.
DEMONSTRATED = "demonstrated"
SHOWN_KEYS = ("origin", "hinted", "parts", "logged", "error", "columns", "trajectory", "answer")


def group(run: StoredRun, episode_id: int) -> dict[str, Any]:
    """Return the episodes that one was compared with, and their row's reward at each step."""
    with open_database(run) as database:
        query = "SELECT step, split, row FROM episodes WHERE id = ?"
        group_key = database.execute(query, (episode_id,)).fetchone()
        if group_key is None:
            raise Unreadable(
                "The run does not hold that episode. It removes old ones, as keep_episodes says."
            )
        is_control = run.summary()["kind"] == "control"
        # A control run's episodes are not compared by row, so all of a step and set are shown.
        same_row = "" if is_control else "AND row = :row"
        nearest = database.execute(
            f"SELECT id FROM episodes WHERE step = :step AND split = :split {same_row} "
            "ORDER BY abs(id - :id) LIMIT :limit",
            {**group_key, "id": episode_id, "limit": MAX_GROUP_EPISODES},
        )
        ids = sorted(row["id"] for row in nearest)
        episodes = read_episodes(database, ids, f"{LISTED_COLUMNS}, detail")
        history = [] if is_control else _row_history(database, group_key)
        removed = removed_episodes(database)

    details = {}
    for episode in episodes:
        details[episode["id"]] = redact(parse_json(episode.pop("detail")))
    # With little data a row comes up several times in a step, and the epoch tells the groups apart.
    epoch = details[episode_id].get("epoch")
    members: list[dict[str, Any]] = []
    for episode in episodes:
        detail = details[episode["id"]]
        if detail.get("epoch") == epoch:
            members.append(episode | _shown_detail(run, detail) | {"clip": _clip(run, episode)})

    # Older runs could remove the first part of a group.
    missing = 0
    if removed and not is_control and len(ids) < MAX_GROUP_EPISODES:
        missing = min(member["member"] for member in members)
    return {
        **group_key,
        "episodes": members,
        "history": history,
        "removed": removed,
        "missing": missing,
        "stores_rows": "answer" in details[episode_id],
    }


def _row_history(database: sqlite3.Connection, group_key: sqlite3.Row) -> list[dict[str, Any]]:
    """Return a row's rewards at each step. A long history is thinned, but keeps this group's."""
    # A demonstration has the row's answer, so its reward says nothing of the model.
    own_reward = "CASE WHEN end_reason != :demonstrated THEN reward END"
    steps = database.execute(
        f"SELECT step, min(id) AS id, avg({own_reward}) AS reward, "
        f"min({own_reward}) AS least, max({own_reward}) AS most "
        "FROM episodes INDEXED BY by_step WHERE row = :row AND split = :split GROUP BY step",
        {**group_key, "demonstrated": DEMONSTRATED},
    ).fetchall()
    stride = len(steps) // MAX_HISTORY_STEPS + 1
    history = []
    for index, step in enumerate(steps):
        if index % stride == 0 or step["step"] == group_key["step"]:
            history.append(dict(step))
    return history


def _shown_detail(run: StoredRun, detail: Detail) -> dict[str, Any]:
    shown = {key: detail.get(key) for key in SHOWN_KEYS}
    shown["by_role"] = detail.get("roles", {})
    shown["events"] = detail.get("events", [])
    shown["threads"] = threads(detail)
    shown["advice"] = advice_on(run, detail.get("error"))
    return shown


def _clip(run: StoredRun, episode: dict[str, Any]) -> str | None:
    """Return the name of an episode's clip. An evaluation films its first episode."""
    if episode["split"] == TRAIN or episode["row"] != 0:
        return None
    for clip in clips(run):
        if clip["step"] == episode["step"]:
            return clip["name"]
    return None
