"""Opens `episodes.db` so that the run never notices."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from treadle.dashboard.runs import StoredRun, Unreadable
from treadle.runtime.redaction import redact


@contextmanager
def reading(run: StoredRun) -> Iterator[sqlite3.Connection]:
    """A reader never holds up the writer's log. Without that log, one that is not `immutable` would leave files."""
    path, log, _ = (
        run.within(run.folder.episodes.path.with_suffix(f".db{end}"))
        for end in ("", "-wal", "-shm")
    )
    if not path.exists():
        raise Unreadable("This run has no episodes.db.")
    try:
        mode = "mode=ro" if log.exists() else "immutable=1"
        with closing(sqlite3.connect(f"{path.as_uri()}?{mode}", uri=True)) as database:
            database.row_factory = sqlite3.Row
            database.create_function("redact", 1, redact)  # older runs logged secrets
            yield database
    except (sqlite3.Error, ValueError) as error:
        raise Unreadable(f"episodes.db is damaged: {error}.") from None
