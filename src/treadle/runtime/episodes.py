"""`episodes.db`: the newest episodes of a run, in SQLite."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from treadle.runtime.groups import TRAIN


class EpisodeRecord(NamedTuple):
    step: int
    split: str
    row: int
    member: int
    reward: float | None  # None if the episode was excluded
    end_reason: str
    completion: str
    detail: dict[str, Any]  # the domain's own, stored as JSON; its `images`, by digest, go to their own table


SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY, step INTEGER, split TEXT, row INTEGER, member INTEGER,
    reward REAL, end_reason TEXT, completion TEXT, detail TEXT
);
CREATE TABLE IF NOT EXISTS images (digest TEXT PRIMARY KEY, last_episode INTEGER, url TEXT)"""


class EpisodeLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: sqlite3.Connection | None = None  # stays open, since closing waits for the disk

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=60)
        database.execute("PRAGMA journal_mode = WAL")  # so that someone reading the file never blocks the run
        database.execute("PRAGMA synchronous = NORMAL")
        database.executescript(SCHEMA)
        return database

    def _transaction(self) -> sqlite3.Connection:
        self._writer = self._writer or self._connect()
        return self._writer

    def close(self) -> None:
        if writer := self._writer:
            self._writer = None
            writer.close()

    def add(self, records: Sequence[EpisodeRecord], keep: int) -> None:
        images = {digest: url for record in records for digest, url in record.detail.pop("images", {}).items()}
        rows = [(*record[:-1], json.dumps(record.detail, default=str)) for record in records]
        with self._transaction() as database:
            database.executemany("INSERT INTO episodes VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)", rows)
            database.executemany("REPLACE INTO images VALUES (?, (SELECT max(id) FROM episodes), ?)", images.items())
            database.execute("DELETE FROM images WHERE last_episode <= (SELECT max(id) FROM episodes) - ?", (keep,))
            database.execute("DELETE FROM episodes WHERE id <= (SELECT max(id) FROM episodes) - ?", (keep,))

    def rewind(self, step: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM episodes WHERE step > ?", (step,))

    def evaluated(self, step: int) -> list[EpisodeRecord]:
        with closing(self._connect()) as database:
            rows = database.execute("SELECT * FROM episodes WHERE step = ? AND split != ? ORDER BY id", (step, TRAIN))
            return [EpisodeRecord._make([*row[1:-1], json.loads(row[-1])]) for row in rows]
