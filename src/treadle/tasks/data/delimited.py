"""CSV and TSV as people save them.

The standard library parses; this finds the delimiter and the header. Readers that sniff by themselves guess cell
types and can pass over ragged lines in silence, and either would change what is trained on.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.cells import (
    SAMPLE_RECORDS,
    CellTable,
    Record,
    expected_in,
    find_header,
    gather_cells,
)
from treadle.tasks.data.files import TextFile
from treadle.tasks.data.labels import is_bare_label

DELIMITERS = ",;\t|"
DECLARATION = re.compile(r'"?sep=(.)"?.*', re.IGNORECASE)  # Excel's, on the first line


def read_delimited(file: TextFile, expected: Collection[str]) -> CellTable | None:
    """`expected` are column names that mark a line as the header. An empty file has no table."""
    csv.field_size_limit(2**31 - 1)
    headers = _headers_by_delimiter(file, expected)
    if not headers:
        return None
    delimiter = _best_delimiter(file, headers, expected)
    header = headers[delimiter]
    name = str(file.path)
    records = _records(file, delimiter, **_dialect(file, delimiter, header))
    try:
        table = gather_cells(
            file.path, name, "line", header, _checked(records, name, delimiter, header)
        )
    except csv.Error as error:
        raise UserError(
            f'{name}, {error}. A cell that starts with " must end with one, and a " inside it must be doubled.'
        ) from None
    return replace(table, delimiter=delimiter)


def _records(file: TextFile, delimiter: str, **dialect: Any) -> Iterator[Record]:
    """The records that are not blank, each with the line on which it starts."""
    lines = file.lines()
    first = next(lines, "")
    if DECLARATION.match(first):
        first = "\n"
    reader = csv.reader(itertools.chain([first], lines), delimiter=delimiter, **dialect)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line}: {error}") from None


def _headers_by_delimiter(file: TextFile, expected: Collection[str]) -> dict[str, Record]:
    declared = DECLARATION.match(next(file.lines(), ""))
    headers = {}
    for delimiter in declared[1] if declared else DELIMITERS:
        sample = list(
            itertools.islice(_records(file, delimiter, skipinitialspace=True), SAMPLE_RECORDS)
        )
        header = find_header(sample, expected)
        if header:
            headers[delimiter] = header
    return headers


def _best_delimiter(file: TextFile, headers: dict[str, Record], expected: Collection[str]) -> str:
    """The header decides. If it has a single column, any delimiter that splits no row will do."""
    ranks = {
        mark: (len(expected_in(header.cells, expected)), header.filled)
        for mark, header in headers.items()
    }
    best = [mark for mark in headers if ranks[mark] == max(ranks.values())]
    if len(best) == 1:
        return best[0]
    return min(best, key=lambda mark: max(len(record.cells) for record in _records(file, mark)))


def _dialect(file: TextFile, delimiter: str, header: Record) -> dict[str, Any]:
    """The options for `csv.reader`. Much TSV is written without any quoting, so that a quote is part of its cell."""
    header_text = next(itertools.islice(file.lines(), header.number - 1, None))
    is_spaced = 0 < header_text.count(delimiter) == header_text.count(delimiter + " ")
    quoted = {"strict": True, "skipinitialspace": is_spaced}
    unquoted = {"quoting": csv.QUOTE_NONE}
    if delimiter != "\t" or '"' in header_text or not any('"' in line for line in file.lines()):
        return quoted
    try:
        starts = {record.number for record in _records(file, delimiter, **quoted)}
    except csv.Error:
        return unquoted

    inside_quotes = []
    for record in _records(file, delimiter, **unquoted):
        if record.number > header.number and not len(record.cells) == len(header.cells) > 1:
            return quoted
        if record.number not in starts:
            inside_quotes.append(record.number)
    if inside_quotes:
        raise UserError(
            f'{file.path}, line {inside_quotes[0]} is a row of its own, or part of a quoted cell above it. Put " '
            "around every cell that holds one, and double those inside."
        )
    return quoted


def _checked(
    records: Iterable[Record], name: str, delimiter: str, header: Record
) -> Iterator[Record]:
    """Refuse a record that has more or fewer cells than the header, unless it is a short line of totals."""
    width = len(header.cells)
    last_named = max(index for index, cell in enumerate(header.cells) if cell.strip())
    for record in records:
        if record.number > header.number and len(record.cells) != width:
            is_short = len(record.cells) <= last_named and not is_bare_label(record.cells[0])
            if is_short or any(map(str.strip, record.cells[width:])):
                raise UserError(
                    f"{name}, line {record.number}: the header on line {header.number} has {width} cells, but "
                    f"{delimiter.join(record.cells)[:60]!r} has {len(record.cells)}. Put double quotes around a cell "
                    f"that holds {delimiter!r} or a line break, and remove notes and code fences."
                )
        yield record
