"""Removes the oldest episodes from `episodes.db`, but not the evaluations that a user compares."""

import json
import re
import sqlite3
from collections.abc import Collection

from treadle.runtime.groups import TRAIN

# Of each held-out set, only this many rows are protected. They are the same rows at each step.
PROTECTED_ROWS = 5000
IMAGE_DIGEST = re.compile("sha256:[0-9a-f]+")

IS_PROTECTED = (
    f"(split != '{TRAIN}' AND row < {PROTECTED_ROWS} "
    "AND step IN (SELECT value FROM json_each(:steps)))"
)
IS_REMOVED = f"id > :checked AND id <= :last AND NOT {IS_PROTECTED}"
COUNT_REMOVED = f"""
INSERT INTO removed SELECT step, split, count(*) FROM episodes WHERE {IS_REMOVED}
GROUP BY step, split
ON CONFLICT (step, split) DO UPDATE SET episodes = episodes + excluded.episodes"""


class Retention:
    """Decides which episodes and images stay.

    It remembers what it has looked at, so that a step does not read the protected episodes again.
    """

    def __init__(self) -> None:
        self._protected_steps: frozenset[int] = frozenset()
        # Each episode up to this id is protected, since all others have been removed.
        self._checked_id = 0
        self._protected_images: set[str] | None = None

    def reset(self) -> None:
        """Forget what was looked at, because evaluations were added or deleted."""
        self._checked_id = 0
        self._protected_images = None

    def remove_old(
        self, database: sqlite3.Connection, keep: int, protected_steps: Collection[int]
    ) -> None:
        """Remove all but the newest `keep` episodes and the evaluations of the protected steps.

        A group goes whole, so a few less may stay. If `keep` is 0, nothing is protected.
        """
        steps = frozenset(protected_steps if keep else ())
        if steps != self._protected_steps:
            self._protected_steps = steps
            self.reset()
        last_id = _newest_id(database) - keep
        if last_id <= self._checked_id:
            return

        last_id = _end_of_group(database, last_id)
        values = {"checked": self._checked_id, "last": last_id, "steps": json.dumps(list(steps))}
        database.execute(COUNT_REMOVED, values)
        database.execute(f"DELETE FROM episodes WHERE {IS_REMOVED}", values)
        self._remove_images(database, last_id)
        # SQLite gives out the ids after the newest one again.
        self._checked_id = min(last_id, _newest_id(database))

    def _remove_images(self, database: sqlite3.Connection, last_id: int) -> None:
        """Remove the images that no episode after `last_id` shows, and no protected one."""
        query = "SELECT digest FROM images WHERE last_episode <= ?"
        old_images = {digest for (digest,) in database.execute(query, (last_id,))}
        if not old_images:
            return
        if self._protected_images is None:
            self._protected_images = _images_of_evaluations(database, self._protected_steps)
        unused = [(digest,) for digest in old_images - self._protected_images]
        database.executemany("DELETE FROM images WHERE digest = ?", unused)


def _newest_id(database: sqlite3.Connection) -> int:
    (newest,) = database.execute("SELECT max(id) FROM episodes").fetchone()
    return newest or 0


def _end_of_group(database: sqlite3.Connection, episode_id: int) -> int:
    """Return the id of the last episode in that episode's group. A group's ids are consecutive."""
    query = "SELECT id, step, split, row FROM episodes WHERE id >= ? ORDER BY id"
    episodes = database.execute(query, (episode_id,))
    last_id, *group = episodes.fetchone()
    if last_id != episode_id:
        # That episode is gone already, and its group with it.
        return episode_id
    for next_id, *next_group in episodes:
        if next_group != group:
            break
        last_id = next_id
    return int(last_id)


def _images_of_evaluations(database: sqlite3.Connection, steps: Collection[int]) -> set[str]:
    query = f"SELECT detail FROM episodes WHERE {IS_PROTECTED}"
    digests = set()
    for (detail,) in database.execute(query, {"steps": json.dumps(list(steps))}):
        digests.update(IMAGE_DIGEST.findall(detail))
    return digests
