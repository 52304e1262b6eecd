"""Finds the episodes that a selection matches: a page of them, their number, or all of them."""

import json
import re
import sqlite3
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from treadle.dashboard.database import open_database
from treadle.dashboard.queries import Selection
from treadle.dashboard.runs import StoredRun, Unreadable, parse_json
from treadle.dashboard.searching import Hit, find, like_pattern
from treadle.runtime.security.redaction import redact

PAGE_SIZE = 40
# After this long, a search answers with what it has, and where to go on.
PAGE_SECONDS = 0.12
EXCERPT_CHARACTERS = 240

LISTED_COLUMNS = (
    "id, step, split, row, member, reward, advantage, length, end_reason, task, roles, "
    f"substr(redact(prompt), -{EXCERPT_CHARACTERS}) AS prompt, "
    f"substr(redact(completion), 1, {EXCERPT_CHARACTERS}) AS completion, "
    f"substr(redact(answer_in(detail)), 1, {EXCERPT_CHARACTERS}) AS answer"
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


class _Matches(NamedTuple):
    """The episodes on one page, and the `after_` fields of the next page, if there is one."""

    # By id, in order. Each has its hit if a text was searched for.
    hits: dict[int, Hit | None]
    next_page: dict[str, Any] | None


def page(run: StoredRun, selection: Selection) -> dict[str, Any]:
    """Return one page of the selected episodes."""
    with open_database(run) as database:
        matches = _find_page(database, selection, PAGE_SIZE)
        episodes = read_episodes(database, list(matches.hits))
    for episode in episodes:
        hit = matches.hits[episode["id"]]
        episode["hit"] = hit._asdict() if hit else None
    return {"episodes": episodes, "next": matches.next_page}


def count(run: StoredRun, selection: Selection) -> dict[str, Any]:
    """Count the selected episodes. A search counts for a moment, and says where to go on."""
    with open_database(run) as database:
        if selection.text.strip():
            matches = _find_page(database, selection, size=None)
            return {"count": len(matches.hits), "next": matches.next_page}
        query = f"SELECT count(*) FROM episodes INDEXED BY by_step WHERE {_filters(selection)}"
        (total,) = database.execute(query, _parameters(selection)).fetchone()
    return {"count": total, "next": None}


def exported_lines(run: StoredRun, selection: Selection) -> Iterator[str]:
    """Yield all selected episodes as JSON Lines.

    Each page is read by itself, since a long read would let the run's write-ahead log grow.
    """
    next_page: dict[str, Any] | None = {"after_id": None}
    while next_page:
        with open_database(run) as database:
            matches = _find_page(database, selection.model_copy(update=next_page), PAGE_SIZE)
            episodes = read_episodes(database, list(matches.hits), "*")
            records = [redact(_exported_record(database, episode)) for episode in episodes]
        yield "".join(json.dumps(record) + "\n" for record in records)
        next_page = matches.next_page


def read_episodes(
    database: sqlite3.Connection, ids: list[int], columns: str = LISTED_COLUMNS
) -> list[dict[str, Any]]:
    """Return these columns of the episodes with these ids."""
    episodes = []
    for episode_id in ids:
        query = f"SELECT {columns} FROM episodes WHERE id = ?"
        row = database.execute(query, (episode_id,)).fetchone()
        # The run may just have removed it.
        if row is not None:
            episodes.append(dict(row) | {"roles": parse_json(row["roles"])})
    return episodes


def image_url(run: StoredRun, digest: str) -> str:
    """Return the data URL of an image that an episode refers to."""
    with open_database(run) as database:
        url = _stored_image(database, digest)
    if url is None:
        raise Unreadable("That image is no longer kept.")
    return url


def _find_page(database: sqlite3.Connection, selection: Selection, size: int | None) -> _Matches:
    is_search = bool(selection.text.strip())
    deadline = time.monotonic() + PAGE_SECONDS
    hits: dict[int, Hit | None] = {}
    for sort_key, episode_id, may_match in _candidates(database, selection):
        if not is_search:
            hits[episode_id] = None
        elif may_match:
            hit = _search_episode(database, episode_id, selection)
            if hit:
                hits[episode_id] = hit
        if len(hits) == size or (is_search and time.monotonic() > deadline):
            return _Matches(hits, {"after_key": sort_key, "after_id": episode_id})
    return _Matches(hits, None)


def _candidates(database: sqlite3.Connection, selection: Selection) -> Iterator[sqlite3.Row]:
    """Yield the filtered episodes in order: the sort key, the id, and if it may hold the text.

    The text is a column and not a condition, so that a search can stop at any row when time is up.
    """
    column, direction = ORDERS[selection.order]
    operator = "<" if direction == "DESC" else ">"
    may_match = "detail LIKE :pattern" if selection.text else "1"

    def episodes_where(condition: str) -> sqlite3.Cursor:
        return database.execute(
            f"SELECT {column}, id, {may_match} FROM episodes INDEXED BY by_{column} "
            f"WHERE {condition} AND {_filters(selection)} "
            f"ORDER BY {column} {direction}, id {direction}",
            _parameters(selection),
        )

    # Episodes without a reward come last in both directions. A page among them has no `after_key`.
    if selection.after_id is None:
        yield from episodes_where(f"{column} IS NOT NULL")
    elif selection.after_key is not None:
        yield from episodes_where(f"({column}, id) {operator} (:after_key, :after_id)")
    else:
        yield from episodes_where(f"{column} IS NULL AND id {operator} :after_id")
        return
    yield from episodes_where(f"{column} IS NULL")


def _filters(selection: Selection) -> str:
    conditions = [sql for name, sql in CONDITIONS.items() if getattr(selection, name) is not None]
    return " AND ".join(conditions) or "1"


def _parameters(selection: Selection) -> dict[str, Any]:
    parameters = selection.model_dump()
    parameters["quoted_role"] = json.dumps(selection.role)
    parameters["pattern"] = like_pattern(selection.text)
    return parameters


def _search_episode(
    database: sqlite3.Connection, episode_id: int, selection: Selection
) -> Hit | None:
    row = database.execute("SELECT detail FROM episodes WHERE id = ?", (episode_id,)).fetchone()
    if row is None:
        return None
    detail = parse_json(row["detail"])
    if not find(detail, selection.text, selection.within):
        return None
    # An excerpt could cut a secret in two, so secrets go first. That is too slow for every episode.
    return find(redact(detail), selection.text, selection.within)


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
