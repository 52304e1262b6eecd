"""A server's replies and the rewards that clients give them, as the loop's experience."""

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
from treadle.runtime.rollouts import Activity

KEPT_REPLIES = 100_000
BASELINE_REWARDS = 128
POLL_SECONDS = 0.05
SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
CREATE TABLE IF NOT EXISTS replies (
    number INTEGER PRIMARY KEY, id TEXT UNIQUE, time REAL, episode TEXT, reward REAL, used_as INTEGER UNIQUE
);
CREATE INDEX IF NOT EXISTS unused ON replies (number) WHERE reward IS NOT NULL AND used_as IS NULL;
"""


class Traffic:
    """For any thread. Without a path it is kept in memory alone."""

    def __init__(self, path: Path | None) -> None:
        self._database = sqlite3.connect(
            path or ":memory:", check_same_thread=False, isolation_level=None
        )
        self._database.executescript(SCHEMA)
        self._lock, self._codec = threading.Lock(), TypeAdapter(Trajectory)

    def _query(self, sql: str, *values: object) -> list[tuple[Any, ...]]:
        with self._lock:
            return self._database.execute(sql, values).fetchall()

    def add(self, identity: str, episode: Trajectory) -> None:
        text = self._codec.dump_json(episode).decode()
        self._query(
            "INSERT INTO replies (id, time, episode) VALUES (?, ?, ?)", identity, time.time(), text
        )
        self._query(
            "DELETE FROM replies WHERE number <= (SELECT max(number) FROM replies) - ?",
            KEPT_REPLIES,
        )

    def reward(self, identity: str, reward: float) -> float | None:
        """The reward that stands, which is the first; None for an unknown id."""
        update = "UPDATE replies SET reward = ifnull(reward, ?) WHERE id = ? RETURNING reward"
        found = self._query(update, reward, identity)
        return found[0][0] if found else None

    def claim(self, row: int) -> Trajectory | None:
        """The oldest rewarded reply that is not used becomes this row, and stays it across a restart."""
        unused = "SELECT min(number) FROM replies INDEXED BY unused WHERE reward IS NOT NULL AND used_as IS NULL"
        self._query(f"UPDATE OR IGNORE replies SET used_as = ? WHERE number = ({unused})", row)
        for text, reward in self._query(
            "SELECT episode, reward FROM replies WHERE used_as = ?", row
        ):
            before = "SELECT reward FROM replies WHERE used_as < ? ORDER BY used_as DESC LIMIT ?"
            earlier = torch.tensor(
                [own for (own,) in self._query(before, row, BASELINE_REWARDS)], dtype=torch.float64
            )
            episode = self._codec.validate_json(text)
            return replace(
                episode, reward=reward, given_advantage=running_advantage(reward, earlier)
            )
        return None

    def close(self) -> None:
        with self._lock:
            self._database.close()


class ReplySource:
    """Row numbers, for ever."""

    handed_out = 0

    def next(self) -> Work:
        self.handed_out += 1
        return Work(TRAIN, self.handed_out - 1, 0)

    def observe(self, group: Group) -> None:
        """Clients decide what comes next."""

    def state(self) -> dict[str, Any]:
        return {"replies": self.handed_out}

    def restore(self, state: dict[str, Any]) -> None:
        if "replies" not in state:
            raise UserError(
                "out holds a run that was trained on rows. Serve it as the model, with a new --out."
            )
        self.handed_out = state["replies"]


class TrafficWorker:
    """A lease ends when a rewarded reply is there for it."""

    saturated, activity = False, Activity.REWARD

    def __init__(
        self, claim: Callable[[int], Trajectory | None], version: Callable[[], int]
    ) -> None:
        self._claim, self._version = claim, version
        self._waiting: list[Lease] = []
        self._aborted: list[Group] = []

    def start(self, lease: Lease) -> None:
        self._waiting.append(lease)

    def poll(self) -> list[Group]:
        """One reply at a time, under the newest version: so none waits in the buffer, and no checkpoint holds one."""
        ended, self._aborted = self._aborted, []
        if self._waiting and (episode := self._claim(self._waiting[0].work.row)):
            lease, oldest = (
                replace(self._waiting.pop(0), version=self._version()),
                episode.calls[0].versions[0][1],
            )
            return [*ended, Group(lease, oldest, [episode], length=episode.tokens)]
        time.sleep(POLL_SECONDS)
        return ended

    def refresh_weights(self) -> None:
        """Do nothing, because the server's thread refreshes them before each of its steps."""

    def abort(self, lease: Lease, reason: str) -> None:
        if lease in self._waiting:
            self._waiting.remove(lease)
            self._aborted.append(Group(lease, lease.version, dropped=reason))

    def sleep(self) -> None:
        """The server goes on."""
