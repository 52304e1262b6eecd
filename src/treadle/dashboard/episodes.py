"""Finds episodes: a page of them, a group, one row's history, or all that match."""

import json
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from treadle.dashboard.conversations import searchable_texts, threads
from treadle.dashboard.database import open_database
from treadle.dashboard.runs import StoredRun, Unreadable, parse_json
from treadle.runtime.security.redaction import redact

PAGE_SIZE = 40
# After this long, a search that finds little answers with what it has, and where to go on.
PAGE_SECONDS = 0.12
EXCERPT_CHARACTERS = 240
MAX_GROUP_EPISODES = 128
MAX_HISTORY_STEPS = 400

LISTED_COLUMNS = (
    "id, step, split, row, member, reward, advantage, length, end_reason, task, roles, "
    f"substr(redact(prompt), -{EXCERPT_CHARACTERS}) AS prompt, "
    f"substr(redact(completion), 1, {EXCERPT_CHARACTERS}) AS completion"
)
# The column and the direction of each order.
ORDERS = {
    "newest": ("step", "DESC"),
    "oldest": ("step", "ASC"),
    "best": ("reward", "DESC"),
    "worst": ("reward", "ASC"),
}
# The SQL for each field of a `Selection`, which applies if that field is set.
CONDITIONS = {
    "first": "step >= :first",
    "last": "step <= :last",
    "least": "reward >= :least",
    "most": "reward <= :most",
    "split": "split = :split",
    "row": "row = :row",
    "end": "end_reason = :end",
    "task": "task = :task",
    "role": "instr(roles, :quoted_role)",
}

# A whole number that fits SQLite's integers.
WholeNumber = Annotated[int, Field(ge=0, lt=2**63)]


class Selection(BaseModel, allow_inf_nan=False):
    """The filters and the order of a list of episodes, and where its next page begins."""

    # The range of steps.
    first: WholeNumber | None = None
    last: WholeNumber | None = None
    # The range of rewards.
    least: float | None = None
    most: float | None = None
    split: str | None = None
    row: WholeNumber | None = None
    end: str | None = None
    task: str | None = None
    role: str | None = None
    text: str = Field("", max_length=1000)
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    # The step or reward, and the id, at which the page before ended.
    after_key: float | None = None
    after_id: WholeNumber | None = None


class _Matches(NamedTuple):
    """The ids on one page, and the `after_` fields that select the next page, if there is one."""

    ids: list[int]
    next_page: dict[str, Any] | None


def page(run: StoredRun, selection: Selection) -> dict[str, Any]:
    """Return one page of the selected episodes."""
    with open_database(run) as database:
        matches = _find_page(database, selection)
        return {"episodes": _read_episodes(database, matches.ids), "next": matches.next_page}


def facets(run: StoredRun) -> dict[str, Any]:
    """Return the values that there are to filter by, and which episodes the run still holds."""
    with open_database(run) as database:
        labels = defaultdict(list)
        for kind, name in database.execute("SELECT kind, name FROM labels"):
            labels[kind].append(name)
        # SQLite answers a lone min or max from an index, but scans the table for several.
        oldest_id, newest_id, first_step, last_step = database.execute(
            "SELECT (SELECT min(id) FROM episodes), (SELECT max(id) FROM episodes), "
            "(SELECT min(step) FROM episodes), (SELECT max(step) FROM episodes)"
        ).fetchone()

    kept = 0
    removed = 0
    if newest_id:
        kept = newest_id - oldest_id + 1
        removed = oldest_id - 1
    return {
        "labels": labels,
        "kept": kept,
        "removed": removed,
        "first": first_step,
        "last": last_step,
        "newest": newest_id,
    }


def group(run: StoredRun, episode_id: int) -> dict[str, Any]:
    """Return the episodes that one was compared with, and their row's reward at each step."""
    with open_database(run) as database:
        query = "SELECT step, split, row FROM episodes WHERE id = ?"
        group_key = database.execute(query, (episode_id,)).fetchone()
        if group_key is None:
            raise Unreadable(
                "The run does not hold that episode. It keeps only the newest keep_episodes."
            )
        nearest = database.execute(
            "SELECT id FROM episodes WHERE step = ? AND split = ? AND row = ? "
            "ORDER BY abs(id - ?) LIMIT ?",
            (*group_key, episode_id, MAX_GROUP_EPISODES),
        )
        ids = sorted(row["id"] for row in nearest)
        episodes = _read_episodes(database, ids, f"{LISTED_COLUMNS}, detail")
        details = {}
        for episode in episodes:
            details[episode["id"]] = redact(parse_json(episode.pop("detail")))
        history = []
        # A control run has no messages, and its rows are never the same problem twice.
        if "messages" in details[episode_id]:
            history = _row_history(database, group_key)

    # With little data a row comes up several times in a step, and the epoch tells the groups apart.
    epoch = details[episode_id].get("epoch")
    members = []
    for episode in episodes:
        detail = details[episode["id"]]
        if detail.get("epoch") == epoch:
            members.append(episode | _shown_detail(detail))
    return {**dict(group_key), "episodes": members, "history": history}


def image_url(run: StoredRun, digest: str) -> str:
    """Return the data URL of an image that an episode refers to."""
    with open_database(run) as database:
        url = _stored_image(database, digest)
    if url is None:
        raise Unreadable("That image is no longer kept.")
    return url


def exported_lines(run: StoredRun, selection: Selection) -> Iterator[str]:
    """Yield all selected episodes as JSON Lines.

    Each page is read by itself, since a long read would let the run's write-ahead log grow.
    """
    next_page: dict[str, Any] | None = {"after_id": None}
    while next_page:
        with open_database(run) as database:
            matches = _find_page(database, selection.model_copy(update=next_page))
            episodes = _read_episodes(database, matches.ids, "*")
            records = [redact(_exported_record(database, episode)) for episode in episodes]
        yield "".join(json.dumps(record) + "\n" for record in records)
        next_page = matches.next_page


def _find_page(database: sqlite3.Connection, selection: Selection) -> _Matches:
    candidates = _candidates(database, selection)
    deadline = time.monotonic() + PAGE_SECONDS
    ids = []
    for sort_key, episode_id, may_match in candidates:
        if may_match and _has_text(database, episode_id, selection.text):
            ids.append(episode_id)
        is_slow_search = bool(selection.text) and time.monotonic() > deadline
        if len(ids) == PAGE_SIZE or is_slow_search:
            return _Matches(ids, {"after_key": sort_key, "after_id": episode_id})
    return _Matches(ids, None)


def _candidates(database: sqlite3.Connection, selection: Selection) -> sqlite3.Cursor:
    """Return the filtered episodes in order: the sort key, the id, and if it may hold the text.

    The text is a column and not a condition, so that a search can stop at any row when time is up.
    """
    column, direction = ORDERS[selection.order]
    parameters = selection.model_dump()
    parameters["quoted_role"] = json.dumps(selection.role)

    conditions = [f"{column} IS NOT NULL"]
    for name, condition in CONDITIONS.items():
        if parameters[name] is not None:
            conditions.append(condition)
    if selection.after_id is not None:
        operator = "<" if direction == "DESC" else ">"
        conditions.append(f"({column}, id) {operator} (:after_key, :after_id)")

    may_match = "1"
    if selection.text:
        # Looking for the text as it would stand in the JSON rules most episodes out unparsed.
        as_stored = json.dumps(selection.text)[1:-1]
        escaped = re.sub(r"[!%_]", r"!\g<0>", as_stored)
        parameters["pattern"] = f"%{escaped}%"
        may_match = "detail LIKE :pattern ESCAPE '!'"

    return database.execute(
        f"SELECT {column}, id, {may_match} FROM episodes INDEXED BY by_{column} "
        f"WHERE {' AND '.join(conditions)} ORDER BY {column} {direction}, id {direction}",
        parameters,
    )


def _has_text(database: sqlite3.Connection, episode_id: int, text: str) -> bool:
    if not text:
        return True
    row = database.execute("SELECT detail FROM episodes WHERE id = ?", (episode_id,)).fetchone()
    if row is None:
        return False
    wanted = text.lower()
    return any(wanted in part.lower() for part in searchable_texts(parse_json(row["detail"])))


def _read_episodes(
    database: sqlite3.Connection, ids: list[int], columns: str = LISTED_COLUMNS
) -> list[dict[str, Any]]:
    episodes = []
    for episode_id in ids:
        query = f"SELECT {columns} FROM episodes WHERE id = ?"
        row = database.execute(query, (episode_id,)).fetchone()
        # The run may just have removed it.
        if row is not None:
            episodes.append(dict(row) | {"roles": parse_json(row["roles"])})
    return episodes


def _row_history(database: sqlite3.Connection, group_key: sqlite3.Row) -> list[dict[str, Any]]:
    """Return a row's rewards at each step. A long history is thinned, but keeps this group's."""
    steps = database.execute(
        "SELECT step, min(id) AS id, avg(reward) AS reward, min(reward) AS least, "
        "max(reward) AS most FROM episodes INDEXED BY by_step WHERE row = ? AND split = ? "
        "GROUP BY step",
        (group_key["row"], group_key["split"]),
    ).fetchall()
    stride = len(steps) // MAX_HISTORY_STEPS + 1
    history = []
    for index, step in enumerate(steps):
        if index % stride == 0 or step["step"] == group_key["step"]:
            history.append(dict(step))
    return history


def _shown_detail(detail: dict[str, Any]) -> dict[str, Any]:
    shown = {key: detail.get(key) for key in ("origin", "hinted", "parts", "logged", "error")}
    shown["by_role"] = detail.get("roles", {})
    shown["threads"] = threads(detail)
    return shown


def _stored_image(database: sqlite3.Connection, digest: str) -> str | None:
    row = database.execute("SELECT url FROM images WHERE digest = ?", (digest,)).fetchone()
    if row is None:
        return None
    return row["url"]


def _exported_record(database: sqlite3.Connection, episode: dict[str, Any]) -> dict[str, Any]:
    """Return the episode with its detail parsed, and with the images that it refers to."""
    record = dict(episode)
    detail_text = record.pop("detail")
    record["detail"] = parse_json(detail_text)
    images = {}
    for digest in set(re.findall("sha256:[0-9a-f]{64}", detail_text)):
        url = _stored_image(database, digest)
        if url is not None:
            images[digest] = url
    if images:
        record["images"] = images
    return record
