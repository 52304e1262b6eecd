"""`episodes.db`: the newest episodes of a run and its timeline, in SQLite."""

import json
import sqlite3
from collections.abc import Collection, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from treadle.runtime.groups import TRAIN
from treadle.runtime.metrics.timeline import Span
from treadle.runtime.security.redaction import redact
from treadle.runtime.storage.retention import Retention

KEPT_SPANS = 100_000
LOCK_TIMEOUT_SECONDS = 60


class EpisodeRecord(NamedTuple):
    """One episode as it is stored and shown, in either domain."""

    step: int
    split: str
    row: int
    member: int  # its place in its group
    reward: float | None  # None if the episode was excluded
    end_reason: str
    completion: str
    # What else the domain records, stored as JSON. Its `images`, by digest, go to their own table.
    detail: dict[str, Any]
    prompt: str = ""  # the message that its first reply answered
    advantage: float | None = None
    length: int = 0  # sampled tokens, or environment steps
    task: str = ""
    roles: Sequence[str] = ()


# `detail` is large. It comes last, and the indexes hold all that can be filtered by, so that
# listing episodes never reads it. `labels` holds the values that the dashboard's filters offer.
# `removed` counts the episodes that were removed for their age.
SCHEMA = """
CREATE TABLE IF NOT EXISTS episodes (
    id INTEGER PRIMARY KEY, step INTEGER, split TEXT, row INTEGER, member INTEGER, reward REAL,
    advantage REAL, length INTEGER, end_reason TEXT, task TEXT, roles TEXT, prompt TEXT,
    completion TEXT, detail TEXT
);
CREATE INDEX IF NOT EXISTS by_step
    ON episodes (step, id, reward, split, row, end_reason, task, roles);
CREATE INDEX IF NOT EXISTS by_reward
    ON episodes (reward, id, step, split, row, end_reason, task, roles);
CREATE TABLE IF NOT EXISTS labels (kind TEXT, name TEXT, PRIMARY KEY (kind, name)) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS images (digest TEXT PRIMARY KEY, last_episode INTEGER, url TEXT);
CREATE TABLE IF NOT EXISTS removed (
    step INTEGER, split TEXT, episodes INTEGER, PRIMARY KEY (step, split)
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS timeline (
    id INTEGER PRIMARY KEY, step INTEGER, lane TEXT, activity TEXT, start REAL, end REAL
)"""
COLUMNS = ", ".join(EpisodeRecord._fields)
PLACEHOLDERS = ", ".join(f":{name}" for name in EpisodeRecord._fields)
NEWEST_EPISODE = "(SELECT max(id) FROM episodes)"


class EpisodeLog:
    """Writes a run's episodes and spans. Each method that writes is one transaction."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # It stays open between steps, since closing it waits for the disk.
        self._connection: sqlite3.Connection | None = None
        self._retention = Retention()

    def add(
        self, records: Sequence[EpisodeRecord], keep: int, protected_steps: Collection[int] = ()
    ) -> None:
        """Store episodes without their secrets, and delete all but the newest `keep`.

        The held-out episodes of the protected steps stay too.

        This takes `images` out of each record's `detail`. An image is stored once, and stays for
        as long as the last episode that shows it.
        """
        images = {}
        for record in records:
            images.update(record.detail.pop("images", {}))
        if any(record.split != TRAIN for record in records):
            self._retention.reset()
        with self._writer() as database:
            database.executemany(
                f"INSERT INTO episodes ({COLUMNS}) VALUES ({PLACEHOLDERS})", map(_to_row, records)
            )
            database.executemany("INSERT OR IGNORE INTO labels VALUES (?, ?)", _labels(records))
            database.executemany(
                f"REPLACE INTO images VALUES (?, {NEWEST_EPISODE}, ?)", images.items()
            )
            self._retention.remove_old(database, keep, protected_steps)

    def forget_evaluation(self, step: int, split: str) -> None:
        """Delete a held-out set's episodes of one step, because it is scored again."""
        self._retention.reset()
        with self._writer() as database:
            for table in ("episodes", "removed"):
                database.execute(f"DELETE FROM {table} WHERE step = ? AND split = ?", (step, split))

    def add_spans(self, step: int, spans: Sequence[Span]) -> None:
        """Store a step's part of the timeline, and delete the oldest spans."""
        rows = [(step, *span) for span in spans]
        with self._writer() as database:
            database.executemany("INSERT INTO timeline VALUES (NULL, ?, ?, ?, ?, ?)", rows)
            database.execute(
                "DELETE FROM timeline WHERE id <= (SELECT max(id) FROM timeline) - ?", (KEPT_SPANS,)
            )

    def rewind(self, step: int) -> None:
        """Delete all that was stored after a step."""
        self._retention.reset()
        with self._writer() as database:
            for table in ("episodes", "removed", "timeline"):
                database.execute(f"DELETE FROM {table} WHERE step > ?", (step,))

    def redact(self) -> None:
        """Mask the secrets in episodes that an older version logged."""
        with self._writer() as database:
            database.create_function("redact", 1, redact)
            database.create_function("redact_json", 1, _redact_json)
            # Without this, the old text stays in the file's free pages.
            database.execute("PRAGMA secure_delete = ON")
            database.execute(
                "UPDATE episodes SET prompt = redact(prompt), completion = redact(completion), "
                "detail = redact_json(detail)"
            )

    def evaluated(self, step: int) -> list[EpisodeRecord]:
        """Return the episodes of the evaluation at a step."""
        query = f"SELECT {COLUMNS} FROM episodes WHERE step = ? AND split != ? ORDER BY id"
        with closing(self._connect()) as database:
            return [_from_row(row) for row in database.execute(query, (step, TRAIN))]

    def latest_evaluations(self) -> dict[str, int]:
        """Return the last step of which each held-out set has episodes."""
        query = "SELECT split, max(step) FROM episodes WHERE split != ? GROUP BY split"
        with closing(self._connect()) as database:
            return dict(database.execute(query, (TRAIN,)))

    def close(self) -> None:
        """Put all that was written on the disk. A later write opens the database again."""
        connection = self._connection
        if connection is None:
            return
        self._connection = None
        # Closing would do this too, but not while anyone is reading the file.
        connection.execute("PRAGMA wal_checkpoint(PASSIVE)")
        connection.close()

    def _writer(self) -> sqlite3.Connection:
        """Return the open connection. A `with` block on it is a transaction, and leaves it open."""
        if self._connection is None:
            self._connection = self._connect()
        return self._connection

    def _connect(self) -> sqlite3.Connection:
        database = sqlite3.connect(self.path, timeout=LOCK_TIMEOUT_SECONDS)
        # With a write-ahead log, someone who reads the file never blocks the run.
        database.execute("PRAGMA journal_mode = WAL")
        database.execute("PRAGMA synchronous = NORMAL")
        database.executescript(f"BEGIN; {SCHEMA}; COMMIT")
        return database


def _labels(records: Sequence[EpisodeRecord]) -> list[tuple[str, str]]:
    """Return the kind and the name of each label that these episodes have."""
    labels = set()
    for record in records:
        labels.add(("split", record.split))
        labels.add(("end_reason", record.end_reason))
        labels.add(("task", record.task))
        labels.update(("role", role) for role in record.roles)
    return [(kind, name) for kind, name in labels if name]


def _to_row(record: EpisodeRecord) -> dict[str, Any]:
    row = redact(record._asdict())
    row["detail"] = json.dumps(row["detail"], default=_as_redacted_text)
    row["roles"] = json.dumps(record.roles)
    return row


def _from_row(values: Sequence[Any]) -> EpisodeRecord:
    row = dict(zip(EpisodeRecord._fields, values, strict=True))
    row["detail"] = json.loads(row["detail"])
    row["roles"] = json.loads(row["roles"])
    return EpisodeRecord(**row)


def _as_redacted_text(value: Any) -> str:
    return redact(str(value))


def _redact_json(text: str) -> str:
    return json.dumps(redact(json.loads(text)))
