"""Finds episodes: a page of them, a group, one row's history, or all that match."""

import json
import re
import sqlite3
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from treadle.dashboard.conversations import texts, threads
from treadle.dashboard.database import reading
from treadle.dashboard.runs import StoredRun, Unreadable, parsed
from treadle.runtime.redaction import redact

PAGE, PAGE_SECONDS = (
    40,
    0.12,
)  # a search that finds little answers with what it has, and where to go on
EXCERPT = 240
MOST_IN_A_GROUP, MOST_IN_A_HISTORY = 128, 400
LISTED = (
    "id, step, split, row, member, reward, advantage, length, end_reason, task, roles, "
    f"substr(redact(prompt), -{EXCERPT}) AS prompt, substr(redact(completion), 1, {EXCERPT}) AS completion"
)
ORDERS = {
    "newest": ("step", "DESC"),
    "oldest": ("step", "ASC"),
    "best": ("reward", "DESC"),
    "worst": ("reward", "ASC"),
}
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

Whole = Annotated[int, Field(ge=0, lt=2**63)]


class Selection(BaseModel, allow_inf_nan=False):
    first: Whole | None = None
    last: Whole | None = None
    least: float | None = None
    most: float | None = None
    split: str | None = None
    row: Whole | None = None
    end: str | None = None
    task: str | None = None
    role: str | None = None
    text: str = Field("", max_length=1000)
    order: Literal["newest", "oldest", "best", "worst"] = "newest"
    after_key: float | None = None  # the step or reward, and the id, at which the page before ended
    after_id: Whole | None = None


def _matches(
    database: sqlite3.Connection, selection: Selection
) -> tuple[list[int], dict[str, Any] | None]:
    """A page's ids, and where the next one starts."""
    (key, direction), given = ORDERS[selection.order], selection.model_dump(exclude_none=True)
    conditions = [
        f"{key} IS NOT NULL",
        *(condition for name, condition in CONDITIONS.items() if name in given),
    ]
    if selection.after_id is not None:
        conditions.append(
            f"({key}, id) {'<' if direction == 'DESC' else '>'} (:after_key, :after_id)"
        )
    # As it would stand in the JSON, which rules most episodes out without parsing them.
    stored = re.sub(r"[!%_]", r"!\g<0>", json.dumps(selection.text)[1:-1])
    candidates = database.execute(
        f"SELECT {key}, id, {'detail LIKE :stored ESCAPE :mark' if selection.text else 1} FROM episodes "
        f"INDEXED BY by_{key} WHERE {' AND '.join(conditions)} ORDER BY {key} {direction}, id {direction}",
        {
            "after_key": None,
            **given,
            "quoted_role": json.dumps(selection.role),
            "stored": f"%{stored}%",
            "mark": "!",
        },
    )
    found, deadline, wanted = [], time.monotonic() + PAGE_SECONDS, selection.text.lower()
    for place, identity, may_match in candidates:
        if may_match and (
            not wanted or any(wanted in own.lower() for own in texts(_detail(database, identity)))
        ):
            found.append(identity)
        if len(found) == PAGE or (wanted and time.monotonic() > deadline):
            return found, {"after_key": place, "after_id": identity}
    return found, None


def _detail(database: sqlite3.Connection, identity: int) -> dict[str, Any]:
    stored = database.execute("SELECT detail FROM episodes WHERE id = ?", (identity,)).fetchone()
    return parsed(stored[0]) if stored else {}


def _listed(
    database: sqlite3.Connection, identities: list[int], columns: str = LISTED
) -> list[dict[str, Any]]:
    rows = (
        database.execute(f"SELECT {columns} FROM episodes WHERE id = ?", (own,)).fetchone()
        for own in identities
    )
    return [
        dict(row) | {"roles": parsed(row["roles"])} for row in rows if row
    ]  # the run may just have removed one


def page(run: StoredRun, selection: Selection) -> dict[str, Any]:
    with reading(run) as database:
        found, following = _matches(database, selection)
        return {"episodes": _listed(database, found), "next": following}


def facets(run: StoredRun) -> dict[str, Any]:
    """What there is to filter by."""
    with reading(run) as database:
        labels = defaultdict(list)
        for kind, name in database.execute("SELECT kind, name FROM labels"):
            labels[kind].append(name)
        ends = [
            f"(SELECT {end}({column}) FROM episodes)"
            for column in ("id", "step")
            for end in ("min", "max")
        ]
        oldest, newest, first, last = database.execute(f"SELECT {', '.join(ends)}").fetchone()
    kept, removed = (newest - oldest + 1, oldest - 1) if newest else (0, 0)
    return {
        "labels": labels,
        "kept": kept,
        "removed": removed,
        "first": first,
        "last": last,
        "newest": newest,
    }


def group(run: StoredRun, identity: int) -> dict[str, Any]:
    """The episodes that one was compared with, and their row's reward at each step that has it."""
    with reading(run) as database:
        if not (
            own := database.execute(
                "SELECT step, split, row FROM episodes WHERE id = ?", (identity,)
            ).fetchone()
        ):
            raise Unreadable(
                "The run does not hold that episode. It keeps only the newest keep_episodes."
            )
        nearest = database.execute(
            "SELECT id FROM episodes WHERE step = ? AND split = ? AND row = ? ORDER BY abs(id - ?) LIMIT ?",
            (*own, identity, MOST_IN_A_GROUP),
        )
        episodes = _listed(database, sorted(row[0] for row in nearest), f"{LISTED}, detail")
        details = {episode["id"]: redact(parsed(episode.pop("detail"))) for episode in episodes}
        # A control run's rows are not the same problem twice.
        history = _history(database, own) if "messages" in details[identity] else []
    epoch = details[identity].get("epoch")  # small data repeats within a step
    shown = [
        each | _shown(detail)
        for each in episodes
        if (detail := details[each["id"]]).get("epoch") == epoch
    ]
    return dict(own) | {"episodes": shown, "history": history}


def _history(database: sqlite3.Connection, episode: sqlite3.Row) -> list[dict[str, Any]]:
    """Of its row. A long one is thinned, but keeps this episode's step."""
    steps = database.execute(
        "SELECT step, min(id) AS id, avg(reward) AS reward, min(reward) AS least, max(reward) AS most "
        "FROM episodes INDEXED BY by_step WHERE row = ? AND split = ? GROUP BY step",
        (episode["row"], episode["split"]),
    ).fetchall()
    every = len(steps) // MOST_IN_A_HISTORY + 1
    return [
        dict(own)
        for place, own in enumerate(steps)
        if place % every == 0 or own["step"] == episode["step"]
    ]


def _shown(detail: dict[str, Any]) -> dict[str, Any]:
    kept = {key: detail.get(key) for key in ("origin", "hinted", "parts", "logged", "error")}
    return kept | {"by_role": detail.get("roles", {}), "threads": threads(detail)}


def image(run: StoredRun, digest: str) -> str:
    """Its data URL."""
    with reading(run) as database:
        if not (
            found := database.execute(
                "SELECT url FROM images WHERE digest = ?", (digest,)
            ).fetchone()
        ):
            raise Unreadable("That image is no longer kept.")
        return found[0]


def exported(run: StoredRun, selection: Selection) -> Iterator[str]:
    """JSON Lines, a page at a time, since a long read would let the run's log grow."""
    following: dict[str, Any] | None = {"after_id": None}
    while following:
        with reading(run) as database:
            found, following = _matches(database, selection.model_copy(update=following))
            lines = [redact(_whole(database, episode)) for episode in _listed(database, found, "*")]
        yield "".join(json.dumps(line) + "\n" for line in lines)


def _whole(database: sqlite3.Connection, episode: dict[str, Any]) -> dict[str, Any]:
    digests = set(re.findall("sha256:[0-9a-f]{64}", detail := episode.pop("detail")))
    stored = (
        database.execute("SELECT digest, url FROM images WHERE digest = ?", (own,)).fetchone()
        for own in digests
    )
    images = dict(filter(None, stored))
    return episode | {"detail": parsed(detail)} | ({"images": images} if images else {})
