"""Reads JSON and JSON Lines. Either may have either extension, so one reader takes both."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.files import format_of
from treadle.tasks.data.limits import refuse_if_huge
from treadle.tasks.data.rows import PlacedRow, as_row, column_key

# Files that were joined keep their byte-order marks, which are passed over like white space.
VALUE_START = re.compile(r"[^\s\ufeff]")
# A message quotes this many characters on each side of a syntax error.
QUOTED_CHARACTERS = 15
SAMPLE_LINES = 50


def read_json(text: str, name: str, expected: Collection[str]) -> Iterator[PlacedRow]:
    """Yield the rows in the text of the file `name`.

    `expected` are column names that mark an object as a row, and not as a wrapper around the rows.
    """
    for place, value in json_values(text, name, expected):
        yield as_row(value, place)


def json_values(text: str, name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield the place of each row in the text, and the row as it is written."""
    yield from _refusing_huge(_row_values(text, name, expected))


def has_a_value_on_each_line(lines: Iterable[str]) -> bool:
    """Return whether a file is JSON Lines with several rows, going by its first lines."""
    first_lines = list(itertools.islice(filter(str.strip, lines), SAMPLE_LINES))
    try:
        return len([json.loads(line) for line in first_lines]) > 1
    except (ValueError, RecursionError):
        return False


def json_line_values(lines: Iterable[str], name: str) -> Iterator[tuple[str, Any]]:
    """Do as `json_values` does, for JSON Lines that are read one at a time."""
    for number, line in enumerate(lines, 1):
        yield from _refusing_huge(_top_level_values(line, name, first_line=number))


def _refusing_huge(values: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for place, value in values:
        if isinstance(value, dict):
            refuse_if_huge(value, place)
        else:
            refuse_if_huge([value], place)
        yield place, value


def _row_values(text: str, name: str, expected: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row's place and value. A file has one list, or one value after another."""
    values = _top_level_values(text, name)
    first_two = list(itertools.islice(values, 2))
    if len(first_two) == 1:
        _, only_value = first_two[0]
        items = _unwrap(only_value, name, expected)
        if items is not None:
            for number, item in enumerate(items, 1):
                yield f"{name}, item {number}", item
            return
    yield from first_two
    yield from values


def _top_level_values(text: str, name: str, first_line: int = 1) -> Iterator[tuple[str, Any]]:
    """Yield the place and the value of each JSON value in the text."""
    decoder = json.JSONDecoder(object_pairs_hook=_object_without_repeats)
    line = first_line
    start = 0
    end = 0
    while True:
        next_value = VALUE_START.search(text, end)
        if next_value is None:
            return
        line += text.count("\n", start, next_value.start())
        start = next_value.start()
        place = f"{name}, line {line}"
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _syntax_error(place, error, start, first_line) from None
        except RecursionError:
            raise UserError(f"{place} is nested too deeply. Flatten or remove it.") from None
        except ValueError as error:
            raise UserError(f"{place}: {error}. Mend or remove it.") from None
        yield place, value


def _syntax_error(
    place: str, error: json.JSONDecodeError, value_start: int, first_line: int
) -> UserError:
    quote_start = max(value_start, error.pos - QUOTED_CHARACTERS)
    quote = error.doc[quote_start : error.pos + QUOTED_CHARACTERS]
    line = first_line + error.lineno - 1
    problem = error.msg.removesuffix(" at")
    return UserError(
        f"{place}: not valid JSON ({problem} at line {line}, column {error.colno}, near "
        f"{quote!r}). Mend or remove it. JSON has no comments, code fences, single quotes or "
        "commas before a closing bracket."
    )


def _object_without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"the key '{key}' stands twice in one object")
            seen.add(key)
    return value


def _unwrap(value: Any, name: str, expected: Collection[str]) -> list[Any] | None:
    """Return the rows within a file's only value, or None if that value is itself a row."""
    if isinstance(value, list):
        return value
    if not isinstance(value, dict) or _has_expected_key(value, expected):
        return None

    tables = _lists_of_rows(value, name, expected)
    if len(tables) > 1:
        raise UserError(
            f"{name} holds several lists ({', '.join(tables)}). Save one in a file of its own."
        )
    if tables:
        (rows,) = tables.values()
        return rows

    # The rows may be wrapped more than once.
    nested_tables = []
    for item in value.values():
        if isinstance(item, dict):
            nested_rows = _unwrap(item, name, expected)
            if nested_rows:
                nested_tables.append(nested_rows)
    if len(nested_tables) == 1:
        return nested_tables[0]
    return None


def _lists_of_rows(
    wrapper: dict[str, Any], name: str, expected: Collection[str]
) -> dict[str, list[Any]]:
    """Return those of an object's lists that may be the file's rows, by their keys."""
    lists = {key: item for key, item in wrapper.items() if isinstance(item, list) and item}
    tables = {key: rows for key, rows in lists.items() if isinstance(rows[0], dict)}
    if format_of(Path(name)) != ".json":
        # JSON Lines with a single row is likelier than a wrapper, unless the columns are familiar.
        return {key: rows for key, rows in tables.items() if _has_expected_key(rows[0], expected)}
    if len(wrapper) == 1:
        # The only list may also hold bare prompts.
        return lists
    return tables


def _has_expected_key(value: dict[str, Any], expected: Collection[str]) -> bool:
    return any(column_key(key) in expected for key in value)
