"""`episodes.db`: the newest episodes of a run and its timeline, in SQLite."""

import json
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from treadle.runtime.groups import TRAIN
from treadle.runtime.redaction import redact
from treadle.runtime.timeline import Span

KEPT_SPANS = 100_000


class EpisodeRecord(NamedTuple):
    step: int
    split: str
    row: int
    member: int
    reward: float | None  # None if the episode was excluded
    end_reason: str
    completion: str
    detail: dict[
        str, Any
    ]  # the domain's own, stored as JSON; its `images`, by digest, go to their own table
    prompt: str = ""  # the message that its first reply answered
    advantage: float | None = None
    length: int = 0  # sampled tokens, or environment steps
    task: str = ""
    roles: Sequence[str] = ()


# `detail` is last, and the indexes hold all that can be filtered by, so that listing episodes never reads it.
SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY, step INTEGER, split TEXT, row INTEGER, member INTEGER, reward REAL, advantage REAL,
    length INTEGER, end_reason TEXT, task TEXT, roles TEXT, prompt TEXT, completion TEXT, detail TEXT
);
CREATE INDEX IF NOT EXISTS by_step ON episodes (step, id, reward, split, row, end_reason, task, roles);
CREATE INDEX IF NOT EXISTS by_reward ON episodes (reward, id, step, split, row, end_reason, task, roles);
CREATE TABLE IF NOT EXISTS labels (kind TEXT, name TEXT, PRIMARY KEY (kind, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS images (digest TEXT PRIMARY KEY, last_episode INTEGER, url TEXT);
CREATE TABLE IF NOT EXISTS timeline (
    id INTEGER PRIMARY KEY, step INTEGER, lane TEXT, activity TEXT, start REAL, end REAL
)"""
COLUMNS = ", ".join(EpisodeRecord._fields)


class EpisodeLog:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._writer: sqlite3.Connection | None = (
            None  # stays open, since closing waits for the disk
        )

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=60)
        database.execute(
            "PRAGMA journal_mode = WAL"
        )  # so that someone reading the file never blocks the run
        database.execute("PRAGMA synchronous = NORMAL")
        database.executescript(f"BEGIN; {SCHEMA}; COMMIT")
        return database

    def _transaction(self) -> sqlite3.Connection:
        self._writer = self._writer or self._connect()
        return self._writer

    def close(self) -> None:
        if writer := self._writer:
            self._writer = None
            writer.execute(
                "PRAGMA wal_checkpoint(PASSIVE)"
            )  # onto the disk, which closing skips if anyone is reading
            writer.close()

    def add(self, records: Sequence[EpisodeRecord], keep: int) -> None:
        images = {
            digest: url
            for record in records
            for digest, url in record.detail.pop("images", {}).items()
        }
        labels = {
            (kind, getattr(own, kind))
            for own in records
            for kind in ("split", "end_reason", "task")
        }
        labels |= {("role", role) for own in records for role in own.roles}
        with self._transaction() as database:
            places = ", ".join(f":{name}" for name in EpisodeRecord._fields)
            database.executemany(
                f"INSERT INTO episodes ({COLUMNS}) VALUES ({places})", map(_row, records)
            )
            database.executemany(
                "INSERT OR IGNORE INTO labels VALUES (?, ?)", [own for own in labels if own[1]]
            )
            database.executemany(
                "REPLACE INTO images VALUES (?, (SELECT max(id) FROM episodes), ?)", images.items()
            )
            database.execute(
                "DELETE FROM images WHERE last_episode <= (SELECT max(id) FROM episodes) - ?",
                (keep,),
            )
            database.execute(
                "DELETE FROM episodes WHERE id <= (SELECT max(id) FROM episodes) - ?", (keep,)
            )

    def add_spans(self, step: int, spans: Sequence[Span]) -> None:
        with self._transaction() as database:
            database.executemany(
                "INSERT INTO timeline VALUES (NULL, ?, ?, ?, ?, ?)", [(step, *own) for own in spans]
            )
            database.execute(
                "DELETE FROM timeline WHERE id <= (SELECT max(id) FROM timeline) - ?", (KEPT_SPANS,)
            )

    def rewind(self, step: int) -> None:
        with self._transaction() as database:
            database.execute("DELETE FROM episodes WHERE step > ?", (step,))
            database.execute("DELETE FROM timeline WHERE step > ?", (step,))

    def redact(self) -> None:
        """Mask the secrets in episodes that an older version logged."""
        with self._transaction() as database:
            database.create_function("redact", 1, redact)
            database.create_function(
                "redact_json", 1, lambda text: json.dumps(redact(json.loads(text)))
            )
            database.execute(
                "PRAGMA secure_delete = ON"
            )  # or the old text stays in the file's free pages
            database.execute(
                "UPDATE episodes SET prompt = redact(prompt), completion = redact(completion), "
                "detail = redact_json(detail)"
            )

    def evaluated(self, step: int) -> list[EpisodeRecord]:
        with closing(self._connect()) as database:
            query = f"SELECT {COLUMNS} FROM episodes WHERE step = ? AND split != ? ORDER BY id"
            stored = map(EpisodeRecord._make, database.execute(query, (step, TRAIN)))
            return [
                own._replace(detail=json.loads(str(own.detail)), roles=json.loads(str(own.roles)))
                for own in stored
            ]


def _row(record: EpisodeRecord) -> dict[str, Any]:
    values = redact(record._asdict())
    detail = json.dumps(values["detail"], default=lambda value: redact(str(value)))
    return values | {"detail": detail, "roles": json.dumps(record.roles)}
