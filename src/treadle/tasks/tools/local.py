"""Tools over local data: read-only SQL, and search."""

import os
import re
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from treadle.errors import ToolError, UserError

READING = (
    sqlite3.SQLITE_SELECT,
    sqlite3.SQLITE_READ,
    sqlite3.SQLITE_FUNCTION,
    sqlite3.SQLITE_RECURSIVE,
)
LONGEST_VALUE = 1_000_000  # bytes
LONGEST_CELL, MOST_WORDS = 2000, 64
DOCUMENT_SUFFIXES = (".txt", ".md")


def sql_tool(
    database: str | os.PathLike[str], *, rows: int = 20, seconds: float = 5
) -> Callable[[str], str]:
    """A tool `sql` for an SQLite file, which it cannot change. Its description lists the tables."""
    address = Path(database).resolve().as_uri() + "?mode=ro"
    try:
        with closing(sqlite3.connect(address, uri=True)) as connection:
            tables = connection.execute(
                "SELECT own.name, group_concat(field.name, ', ') FROM sqlite_master own, pragma_table_info(own.name) "
                "field WHERE own.type IN ('table', 'view') AND own.name NOT LIKE 'sqlite_%' GROUP BY own.name"
            ).fetchall()
    except sqlite3.Error as error:
        raise UserError(
            f"{Path(database).absolute()} is not an SQLite database ({error}). Check the path."
        ) from None

    def sql(query: str) -> str:
        deadline = time.monotonic() + seconds
        with closing(sqlite3.connect(address, uri=True)) as connection:
            connection.set_authorizer(_only_reading)
            connection.set_progress_handler(lambda: time.monotonic() > deadline, 1000)
            connection.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, LONGEST_VALUE)
            try:
                found = (cursor := connection.execute(query)).fetchmany(rows + 1)
            except sqlite3.Error as error:
                reasons = {
                    "interrupted": f"the query took over {seconds:g} s",
                    "not authorized": "only SELECT works",
                }
                raise ToolError(reasons.get(str(error), str(error))) from None
        lines = [[column[0] for column in cursor.description or ()], *found[:rows]]
        note = "\n(more rows are left out)" if len(found) > rows else "" if found else "\n(no rows)"
        return "\n".join(" | ".join(_cell(value) for value in line) for line in lines) + note

    sql.__doc__ = f"Run an SQLite SELECT query. Tables: {'; '.join(f'{name}({fields})' for name, fields in tables)}."
    return sql


def _only_reading(action: int, *_: str | None) -> int:
    """A read-only connection could still attach other files, and write to those."""
    return sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY


def _cell(value: object) -> str:
    return "NULL" if value is None else str(value)[:LONGEST_CELL]


def search_tool(
    documents: Iterable[str] | str | os.PathLike[str], *, results: int = 3
) -> Callable[[str], str]:
    """A tool `search` that ranks texts by BM25. A text file, or a folder of them, is searched by paragraph."""
    texts = (
        _paragraphs(Path(documents))
        if isinstance(documents, str | os.PathLike)
        else list(documents)
    )
    if not texts:
        raise UserError(
            f"There is nothing to search in {documents}. Give texts, a text file or a folder of them."
        )
    index = _Index(texts)

    def search(query: str) -> str:
        """Search the documents."""
        return "\n\n".join(index.best(query, results)) or "Nothing was found."

    return search


class _Index:
    def __init__(self, texts: list[str]) -> None:
        self._texts, self._lock = texts, threading.Lock()
        self._database = sqlite3.connect(":memory:", check_same_thread=False)
        self._database.execute(
            "CREATE VIRTUAL TABLE documents USING fts5(text, tokenize = 'porter unicode61')"
        )
        self._database.executemany("INSERT INTO documents VALUES (?)", ((text,) for text in texts))

    def __reduce__(self) -> tuple[type, tuple[list[str]]]:
        """A task in a script takes its tools along to other processes, where the index is built again."""
        return _Index, (self._texts,)

    def best(self, query: str, count: int) -> list[str]:
        terms = " OR ".join(f'"{word}"' for word in re.findall(r"\w+", query)[:MOST_WORDS]) or '""'
        with self._lock:
            ranked = "SELECT text FROM documents(?) ORDER BY rank, rowid LIMIT ?"
            return [text for (text,) in self._database.execute(ranked, (terms, count))]


def _paragraphs(path: Path) -> list[str]:
    documents = (file for file in path.rglob("*") if file.suffix.lower() in DOCUMENT_SUFFIXES)
    files = sorted(documents) if path.is_dir() else [path]
    found = []
    for file in files:
        try:
            found += re.split(r"\n\s*\n", file.read_text("utf-8-sig"))
        except (OSError, UnicodeError) as error:
            raise UserError(
                f"Cannot search {file}, which must be a text file in UTF-8: {error}"
            ) from None
    return [text.strip() for text in found if text.strip()]
