"""Reads CSV and TSV as people save them.

The standard library parses, and this module finds the delimiter and the header. Readers that sniff
by themselves guess cell types and can pass over ragged lines in silence, and either would change
what is trained on.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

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
from treadle.tasks.data.total_labels import is_bare_label

DELIMITERS = ",;\t|"
# Excel can declare the delimiter on the first line, as in `sep=;`.
DECLARATION = re.compile(r'"?sep=(?P<delimiter>.)"?.*', re.IGNORECASE)


class DelimitedFile(NamedTuple):
    """A file's header and delimiter, and its records, which are yet to be read."""

    header: Record
    delimiter: str
    records: Iterator[Record]


def read_delimited(file: TextFile, expected: Collection[str]) -> CellTable | None:
    """Return the file's table, or None if the file is empty.

    `expected` are column names that mark a line as the header.
    """
    opened = open_delimited(file, expected)
    if opened is None:
        return None
    table = gather_cells(file.path, str(file.path), "line", opened.header, opened.records)
    return replace(table, delimiter=opened.delimiter)


def open_delimited(file: TextFile, expected: Collection[str]) -> DelimitedFile | None:
    """Find out how the file is written, or return None if it is empty."""
    csv.field_size_limit(2**31 - 1)
    headers = _headers_by_delimiter(file, expected)
    if not headers:
        return None
    delimiter = _best_delimiter(file, headers, expected)
    header = headers[delimiter]
    return DelimitedFile(header, delimiter, _checked_records(file, delimiter, header))


def _checked_records(file: TextFile, delimiter: str, header: Record) -> Iterator[Record]:
    name = str(file.path)
    records = _records(file, delimiter, **_dialect(file, delimiter, header))
    try:
        yield from _refusing_ragged(records, name, delimiter, header)
    except csv.Error as error:
        raise UserError(
            f'{name}, {error}. A cell that starts with " must end with one, and a " inside it must '
            "be doubled."
        ) from None


def _records(file: TextFile, delimiter: str, **dialect: Any) -> Iterator[Record]:
    """Yield the records that are not blank, each with the line on which it starts."""
    lines = file.lines()
    first_line = next(lines, "")
    if DECLARATION.match(first_line):
        # A blank line in its place keeps the line numbers right.
        first_line = "\n"
    reader = csv.reader(itertools.chain([first_line], lines), delimiter=delimiter, **dialect)
    line_number = 1
    try:
        for cells in reader:
            if _has_text(cells):
                yield Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        raise csv.Error(f"line {line_number}: {error}") from None


def _has_text(cells: list[str]) -> bool:
    return any(map(str.strip, cells))


def _headers_by_delimiter(file: TextFile, expected: Collection[str]) -> dict[str, Record]:
    """Return the header that the file would have under each possible delimiter."""
    delimiters = DELIMITERS
    declaration = DECLARATION.match(next(file.lines(), ""))
    if declaration:
        delimiters = declaration["delimiter"]
    headers = {}
    for delimiter in delimiters:
        records = _records(file, delimiter, skipinitialspace=True)
        header = find_header(list(itertools.islice(records, SAMPLE_RECORDS)), expected)
        if header:
            headers[delimiter] = header
    return headers


def _best_delimiter(file: TextFile, headers: dict[str, Record], expected: Collection[str]) -> str:
    """Choose the delimiter whose header has the most expected names, and then the most names."""
    scores = {}
    for delimiter, header in headers.items():
        scores[delimiter] = (len(expected_in(header.cells, expected)), header.filled)
    best_score = max(scores.values())
    best = [delimiter for delimiter, score in scores.items() if score == best_score]
    if len(best) == 1:
        return best[0]

    # They tie for a header with a single column. Any delimiter that splits no row will then do.
    return min(best, key=lambda delimiter: _widest_record(file, delimiter))


def _widest_record(file: TextFile, delimiter: str) -> int:
    return max(len(record.cells) for record in _records(file, delimiter))


def _dialect(file: TextFile, delimiter: str, header: Record) -> dict[str, Any]:
    """Return the options for `csv.reader`."""
    header_text = next(itertools.islice(file.lines(), header.number - 1, None))
    # In "prompt, answer", a space follows each delimiter and belongs to no cell.
    is_spaced = 0 < header_text.count(delimiter) == header_text.count(delimiter + " ")
    quoted = {"strict": True, "skipinitialspace": is_spaced}
    if delimiter != "\t" or '"' in header_text:
        return quoted
    if _is_unquoted_tsv(file, header, quoted):
        return {"quoting": csv.QUOTE_NONE}
    return quoted


def _is_unquoted_tsv(file: TextFile, header: Record, quoted: dict[str, Any]) -> bool:
    """Return whether quotes are part of their cells, since much TSV is written without quoting.

    A file that makes sense both ways, but with different rows, is refused.
    """
    if not any('"' in line for line in file.lines()):
        return False
    try:
        quoted_starts = {record.number for record in _records(file, "\t", **quoted)}
    except csv.Error:
        return True

    width = len(header.cells)
    ambiguous_lines = []
    for record in _records(file, "\t", quoting=csv.QUOTE_NONE):
        is_whole_row = width > 1 and len(record.cells) == width
        if record.number > header.number and not is_whole_row:
            return False
        if record.number not in quoted_starts:
            ambiguous_lines.append(record.number)
    if ambiguous_lines:
        raise UserError(
            f"{file.path}, line {ambiguous_lines[0]} is a row of its own, or part of a quoted cell "
            'above it. Put " around every cell that holds one, and double those inside.'
        )
    return False


def _refusing_ragged(
    records: Iterable[Record], name: str, delimiter: str, header: Record
) -> Iterator[Record]:
    """Pass the records on, and refuse one with more or fewer cells than the header."""
    width = len(header.cells)
    last_named = max(index for index, cell in enumerate(header.cells) if cell.strip())
    for record in records:
        cells = record.cells
        if record.number > header.number and len(cells) != width:
            # A line of totals may be short, and blank cells may follow the last column.
            is_short = len(cells) <= last_named and not is_bare_label(cells[0])
            is_long = _has_text(cells[width:])
            if is_short or is_long:
                text = delimiter.join(cells)[:60]
                raise UserError(
                    f"{name}, line {record.number}: the header on line {header.number} has {width} "
                    f"cells, but {text!r} has {len(cells)}. Put double quotes around a cell that "
                    f"holds {delimiter!r} or a line break, and remove notes and code fences."
                )
        yield record
