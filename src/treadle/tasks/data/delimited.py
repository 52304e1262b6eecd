"""CSV and TSV as people save them.

The standard library parses; this finds the delimiter and the header. Readers that sniff by themselves guess cell
types and can pass over ragged lines in silence, and either would change what is trained on.
"""

import csv
import io
import itertools
import re
from collections.abc import Collection, Iterator
from statistics import mode
from typing import Any, NamedTuple

from treadle.errors import UserError
from treadle.tasks.data.rows import PlacedRow, Row, column_key, refuse_repeats

DELIMITERS = ",;\t|"
SAMPLE_RECORDS = 50  # the header must be among these


class Record(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_delimited(text: str, name: str, expected: Collection[str]) -> list[PlacedRow]:
    """`expected` are column names that mark a line as the header."""
    csv.field_size_limit(2**31 - 1)
    delimiters = DELIMITERS
    if declared := re.match(r'"?sep=(.)"?.*', text, re.IGNORECASE):
        delimiters, text = declared[1], text[declared.end() :]
    headers = {d: header for d in delimiters if (header := _find_header(text, d, expected))}
    if not headers:
        return []
    # The header decides. If it has a single column, any delimiter that splits no row will do.
    ranks = {d: (len(_hits(h, expected)), h.filled, -_widest(text, d)) for d, h in headers.items()}
    delimiter = max(headers, key=ranks.__getitem__)
    header = headers[delimiter]
    columns = [column_key(cell) or f"column_{index + 1}" for index, cell in enumerate(header.cells)]
    refuse_repeats(columns, f"{name}, line {header.line}")

    records = [r for r in _parse(text, name, delimiter, header) if r.line > header.line and r.cells != header.cells]
    named = {index for index, cell in enumerate(header.cells) if cell.strip()}
    for record in records:
        if len(record.cells) <= max(named) or any(cell.strip() for cell in record.cells[len(columns) :]):
            raise UserError(
                f"{name}, line {record.line}: the header on line {header.line} has {len(columns)} cells, but "
                f"{delimiter.join(record.cells)[:60]!r} has {len(record.cells)}. Put double quotes around a cell "
                f"that holds {delimiter!r} or a line break, and remove notes, totals and code fences."
            )
    cells = [record.cells + [""] * len(columns) for record in records]
    used = [index for index in range(len(columns)) if index in named or any(row[index].strip() for row in cells)]
    return [
        PlacedRow(f"{name}, line {record.line}", Row({columns[index]: row[index] for index in used}))
        for record, row in zip(records, cells, strict=True)
    ]


def _records(text: str, delimiter: str, **dialect: Any) -> Iterator[Record]:
    """The records that are not blank, each with the line on which it starts."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect)
    line = 1
    try:
        for cells in reader:
            if (record := Record(line, cells)).filled:
                yield record
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def _parse(text: str, name: str, delimiter: str, header: Record) -> list[Record]:
    header_text = text.split("\n", header.line)[header.line - 1]
    spaced = 0 < header_text.count(delimiter) == header_text.count(delimiter + " ")
    may_be_raw = delimiter == "\t" and '"' not in header_text  # much TSV is written without any quoting
    raw = list(_records(text, delimiter, quoting=csv.QUOTE_NONE)) if may_be_raw and '"' in text else []
    try:
        records = list(_records(text, delimiter, strict=True, skipinitialspace=spaced))
    except csv.Error as error:
        if raw:
            return raw
        raise UserError(
            f'{name}, {error}. A cell that starts with " must end with one, and a " inside it must be doubled.'
        ) from None
    if len(raw) > len(records) and all(len(r.cells) == len(header.cells) > 1 for r in raw if r.line > header.line):
        line = min({record.line for record in raw} - {record.line for record in records})
        raise UserError(
            f'{name}, line {line} is a row of its own, or part of a quoted cell above it. Put " around every cell '
            "that holds one, and double those inside."
        )
    return records


def _sample(text: str, delimiter: str) -> list[Record]:
    return list(itertools.islice(_records(text, delimiter, skipinitialspace=True), SAMPLE_RECORDS))


def _widest(text: str, delimiter: str) -> int:
    return max(len(record.cells) for record in _records(text, delimiter))


def _hits(record: Record, expected: Collection[str]) -> set[str]:
    return {column_key(cell) for cell in record.cells}.intersection(expected)


def _find_header(text: str, delimiter: str, expected: Collection[str]) -> Record | None:
    """Pass over titles, which are narrower than the table. One expected word alone may be a cell of data."""
    sample = _sample(text, delimiter)
    if not sample:
        return None
    for index, record in enumerate(sample):
        hits = len(_hits(record, expected))
        if hits > 1 or (hits and all(above.filled < max(2, record.filled) for above in sample[:index])):
            return record
    usual = min(2, mode(record.filled for record in reversed(sample)))
    return next(record for record in sample if record.filled >= usual)
