"""Reads a CSV file or a workbook as tables of text cells."""

from collections.abc import Collection
from pathlib import Path

from treadle.tasks.data.cells import CellTable
from treadle.tasks.data.delimited import read_delimited
from treadle.tasks.data.files import WORKBOOKS, TextFile, format_of
from treadle.tasks.data.totals import find_totals


def read_tables(
    path: Path, encoding: str, expected: Collection[str], *, is_log: bool
) -> tuple[list[CellTable], list[str]]:
    """Return the file's tables, and notices for the user.

    `expected` are column names that mark a line as the header. `is_log` says that the cells are a
    control log's numbers, and not text for a language model.
    """
    if format_of(path) in WORKBOOKS:
        # openpyxl is slow to import.
        from treadle.tasks.data.workbooks import read_workbook

        return read_workbook(path, expected, as_shown=not is_log)
    table = read_delimited(TextFile(path, encoding, is_log=is_log), expected)
    if table is None:
        return [], []
    return [table], []


def without_totals(
    table: CellTable, prompts: Collection[str] = (), answers: Collection[str] = ()
) -> tuple[CellTable, list[str]]:
    """Return the table without its rows of totals, and notices that name them."""
    totals = find_totals(table.cells, table.place, prompts, answers)
    return table.without(totals.rows), totals.notices
