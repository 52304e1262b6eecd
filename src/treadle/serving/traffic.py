"""A server's replies and the rewards that clients give them, as the loop's experience.

Replies are stored as they are served. The loop's work is row numbers, and each rewarded reply
becomes the next row.
"""

import json
import sqlite3
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter

from treadle.algorithms.advantages import running_advantage
from treadle.errors import UserError
from treadle.lm.trajectory import Trajectory
from treadle.runtime.groups import TRAIN, Group, Lease, Work
from treadle.runtime.migration import marked, upgraded_episode
from treadle.runtime.rollouts import Activity

KEPT_REPLIES = 100_000
# A reply has no group, so its reward is compared with this many rewards before it.
BASELINE_REWARDS = 128
POLL_SECONDS = 0.05

# `used_as` is the row that a reply has become.
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS replies (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, time REAL, episode TEXT, reward REAL,
    used_as INTEGER UNIQUE
);
CREATE INDEX IF NOT EXISTS unused ON replies (number) WHERE reward IS NOT NULL AND used_as IS NULL;
"""
ADD = "INSERT INTO replies (id, time, episode) VALUES (?, ?, ?)"
DELETE_OLD = "DELETE FROM replies WHERE number <= (SELECT max(number) FROM replies) - ?"
SET_REWARD = "UPDATE replies SET reward = ifnull(reward, ?) WHERE id = ? RETURNING reward"
# This changes nothing if some reply is that row already.
USE_OLDEST = """
UPDATE OR IGNORE replies SET used_as = ? WHERE number = (
    SELECT min(number) FROM replies INDEXED BY unused WHERE reward IS NOT NULL AND used_as IS NULL
)
"""
FIND_ROW = "SELECT episode, reward FROM replies WHERE used_as = ?"
EARLIER_REWARDS = "SELECT reward FROM replies WHERE used_as < ? ORDER BY used_as DESC LIMIT ?"


class Traffic:
    """The database of replies and rewards, for any thread. Without a path it is only in memory."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._database = sqlite3.connect(
            path or ":memory:", check_same_thread=False, isolation_level=None
        )
        self._database.executescript(SCHEMA)
        self._lock = threading.Lock()
        self._adapter = TypeAdapter(Trajectory)

    def _query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock:
            return self._database.execute(sql, values).fetchall()

    def add(self, reply_id: str, episode: Trajectory) -> None:
        """Store a reply that has been served, and forget the oldest beyond the limit."""
        stored = marked(self._adapter.dump_python(episode, mode="json"))
        self._query(ADD, reply_id, time.time(), json.dumps(stored, separators=(",", ":")))
        self._query(DELETE_OLD, KEPT_REPLIES)

    def reward(self, reply_id: str, reward: float) -> float | None:
        """Reward a reply, and return its first reward, which stands. An unknown id gives None."""
        results = self._query(SET_REWARD, reward, reply_id)
        if not results:
            return None
        (standing,) = results[0]
        return standing

    def claim(self, row: int) -> Trajectory | None:
        """Return the reply that is this row, with its advantage, or None if there is none yet.

        The oldest rewarded reply that is unused becomes the row, and stays it across a restart.
        """
        self._query(USE_OLDEST, row)
        results = self._query(FIND_ROW, row)
        if not results:
            return None
        text, reward = results[0]
        episode = self._adapter.validate_python(upgraded_episode(json.loads(text), self._path))

        earlier = [value for (value,) in self._query(EARLIER_REWARDS, row, BASELINE_REWARDS)]
        advantage = running_advantage(reward, torch.tensor(earlier, dtype=torch.float64))
        return replace(episode, reward=reward, given_advantage=advantage)

    def close(self) -> None:
        """Close the database."""
        with self._lock:
            self._database.close()


class ReplySource:
    """Hands out row numbers, for ever."""

    def __init__(self) -> None:
        self.handed_out = 0

    def next(self) -> Work:
        """Return the next row."""
        work = Work(TRAIN, row=self.handed_out, epoch=0)
        self.handed_out += 1
        return work

    def observe(self, group: Group) -> None:
        """Do nothing, because the clients decide what comes next."""

    def state(self) -> dict[str, Any]:
        """Return how many rows were handed out."""
        return {"replies": self.handed_out}

    def restore(self, state: dict[str, Any]) -> None:
        """Go back to a saved count, unless the checkpoint is that of an ordinary run."""
        if "replies" not in state:
            raise UserError(
                "out holds a run that was trained on rows. Serve it as the model, with a new --out."
            )
        self.handed_out = state["replies"]


class TrafficWorker:
    """A worker that samples nothing. A lease ends when a rewarded reply is there for it."""

    saturated = False
    activity = Activity.REWARD

    def __init__(
        self, claim: Callable[[int], Trajectory | None], version: Callable[[], int]
    ) -> None:
        """`claim` is as in `Traffic`, and `version` returns the newest that is published."""
        self._claim = claim
        self._newest_version = version
        self._waiting: list[Lease] = []
        self._aborted: list[Group] = []

    def start(self, lease: Lease) -> None:
        """Let a lease wait for its reply."""
        self._waiting.append(lease)

    def poll(self) -> list[Group]:
        """Return the aborted leases' groups, and the next rewarded reply's if there is one."""
        ended = self._aborted
        self._aborted = []
        group = self._next_group()
        if group is None:
            time.sleep(POLL_SECONDS)
            return ended
        return [*ended, group]

    def _next_group(self) -> Group | None:
        if not self._waiting:
            return None
        episode = self._claim(self._waiting[0].work.row)
        if episode is None:
            return None
        # Replies come one at a time, and under the newest version. So none waits in the buffer,
        # and no checkpoint holds one.
        lease = replace(self._waiting.pop(0), version=self._newest_version())
        _, oldest_version = episode.calls[0].versions[0]
        return Group(lease, oldest_version, [episode], length=episode.tokens)

    def refresh_weights(self) -> None:
        """Do nothing, because the server's thread refreshes them before each of its steps."""

    def abort(self, lease: Lease, reason: str) -> None:
        """End a lease that is still waiting, as dropped."""
        if lease in self._waiting:
            self._waiting.remove(lease)
            self._aborted.append(Group(lease, lease.version, dropped=reason))

    def sleep(self) -> None:
        """Do nothing, because the server goes on answering."""
