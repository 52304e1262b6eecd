"""Ready-made tools over local data: read-only SQL, and search."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from treadle.errors import ToolError, UserError

READING_ACTIONS = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)
LIST_TABLES = """
    SELECT tables.name, group_concat(columns.name, ', ')
    FROM sqlite_master AS tables, pragma_table_info(tables.name) AS columns
    WHERE tables.type IN ('table', 'view') AND tables.name NOT LIKE 'sqlite_%'
    GROUP BY tables.name
"""
INSTRUCTIONS_BETWEEN_TIME_CHECKS = 1000
MAX_VALUE_BYTES = 1_000_000
MAX_CELL_CHARACTERS = 2000
MAX_QUERY_WORDS = 64
DOCUMENT_SUFFIXES = (".txt", ".md")


def sql_tool(
    database: str | os.PathLike[str], *, rows: int = 20, seconds: float = 5
) -> Callable[[str], str]:
    """Return a tool `sql` that reads an SQLite file. Its description lists the tables."""
    uri = Path(database).resolve().as_uri() + "?mode=ro"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            tables = connection.execute(LIST_TABLES).fetchall()
    except sqlite3.Error as error:
        raise UserError(
            f"{Path(database).absolute()} is not an SQLite database ({error}). Check the path."
        ) from None

    def sql(query: str) -> str:
        """Run a query. The docstring that the model reads is set below."""
        return _run_query(uri, query, max_rows=rows, seconds=seconds)

    listing = "; ".join(f"{name}({columns})" for name, columns in tables)
    sql.__doc__ = f"Run an SQLite SELECT query. Tables: {listing}."
    return sql


def _run_query(uri: str, query: str, *, max_rows: int, seconds: float) -> str:
    """Return a query's result as a table in text."""
    deadline = time.monotonic() + seconds

    def is_late() -> bool:
        return time.monotonic() > deadline

    with closing(sqlite3.connect(uri, uri=True)) as connection:
        connection.set_authorizer(_allow_only_reading)
        connection.set_progress_handler(is_late, INSTRUCTIONS_BETWEEN_TIME_CHECKS)
        connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_VALUE_BYTES)
        try:
            cursor = connection.execute(query)
            # One row more shows whether some are left out.
            rows = cursor.fetchmany(max_rows + 1)
        except sqlite3.Error as error:
            explanations = {
                "interrupted": f"the query took over {seconds:g} s",
                "not authorized": "only SELECT works",
            }
            raise ToolError(explanations.get(str(error), str(error))) from None

    header = [name for name, *_ in cursor.description or ()]
    lines = [" | ".join(map(_cell_text, row)) for row in [header, *rows[:max_rows]]]
    if len(rows) > max_rows:
        lines.append("(more rows are left out)")
    elif not rows:
        lines.append("(no rows)")
    return "\n".join(lines)


def _allow_only_reading(action: int, *_: str | None) -> int:
    # A read-only connection could still attach other files, and write to those.
    if action in READING_ACTIONS:
        return sqlite3.SQLITE_OK
    return sqlite3.SQLITE_DENY


def _cell_text(value: object) -> str:
    if value is None:
        return "NULL"
    return str(value)[:MAX_CELL_CHARACTERS]


def search_tool(
    documents: Iterable[str] | str | os.PathLike[str], *, results: int = 3
) -> Callable[[str], str]:
    """Return a tool `search` that ranks texts by BM25.

    A text file, or a folder of them, is searched by paragraph.
    """
    if isinstance(documents, str | os.PathLike):
        texts = _paragraphs(Path(documents))
    else:
        texts = list(documents)
    if not texts:
        raise UserError(
            f"There is nothing to search in {documents}. "
            "Give texts, a text file or a folder of them."
        )
    index = _SearchIndex(texts)

    def search(query: str) -> str:
        """Search the documents."""
        matches = "\n\n".join(index.best_matches(query, results))
        return matches or "Nothing was found."

    return search


class _SearchIndex:
    """SQLite's full-text index over some texts, in memory."""

    def __init__(self, texts: list[str]) -> None:
        self._texts = texts
        self._lock = threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE documents USING fts5(text, tokenize = 'porter unicode61')"
        )
        self._database.executemany("INSERT INTO documents VALUES (?)", ((text,) for text in texts))

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        # A task in a script takes its tools along to other processes, which build the index again.
        return _SearchIndex, (self._texts,)

    def best_matches(self, query: str, count: int) -> list[str]:
        """Return up to `count` texts that hold any word of the query, the best first."""
        words = re.findall(r"\w+", query)[:MAX_QUERY_WORDS]
        if not words:
            return []
        # In quotes, a word such as NEAR is not read as an operator.
        expression = " OR ".join(f'"{word}"' for word in words)
        statement = "SELECT text FROM documents(?) ORDER BY rank, rowid LIMIT ?"
        with self._lock:
            return [text for (text,) in self._database.execute(statement, (expression, count))]


def _paragraphs(path: Path) -> list[str]:
    files = [path]
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in DOCUMENT_SUFFIXES)
    paragraphs = []
    for file in files:
        try:
            text = file.read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot search {file}, which must be a text file in UTF-8: {error}"
            ) from None
        paragraphs += re.split(r"\n\s*\n", text)
    return [paragraph.strip() for paragraph in paragraphs if paragraph.strip()]
