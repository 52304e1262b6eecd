"""Opens `episodes.db` so that the run never notices."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from treadle.dashboard.runs import StoredRun, Unreadable, parse_json
from treadle.runtime.security.redaction import redact


@contextmanager
def open_database(run: StoredRun) -> Iterator[sqlite3.Connection]:
    """Open a run's episodes for reading. Damage that a query meets is raised as `Unreadable`."""
    path = run.checked_path(run.folder.episodes.path)
    # SQLite opens these two by itself.
    write_ahead_log = run.checked_path(path.with_suffix(".db-wal"))
    run.checked_path(path.with_suffix(".db-shm"))
    if not path.exists():
        raise Unreadable("This run has no episodes.db.")

    if write_ahead_log.exists():
        # With that log, a reader never holds up the writer.
        mode = "mode=ro"
    else:
        # Without it, any other mode would leave files in the run folder.
        mode = "immutable=1"
    try:
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as database:
            database.row_factory = sqlite3.Row
            # Older runs logged secrets.
            database.create_function("redact", 1, redact)
            database.create_function("answer_in", 1, _answer_in)
            yield database
    except (sqlite3.Error, ValueError) as error:
        raise Unreadable(f"episodes.db is damaged: {error}.") from None


def _answer_in(detail: str) -> str | None:
    """Return a row's expected answer. SQLite's own JSON functions refuse the NaN of a log."""
    return parse_json(detail).get("answer")
