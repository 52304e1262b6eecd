"""JSON and JSON Lines. Either may have either extension, so one reader takes both."""

import itertools
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from treadle.errors import UserError
from treadle.tasks.data.files import format_of
from treadle.tasks.data.limits import refuse_if_huge
from treadle.tasks.data.rows import PlacedRow, as_row, column_key

VALUE_START = re.compile(r"[^\s\ufeff]")  # joined files keep their byte-order marks


def read_json(text: str, name: str, expected: Collection[str]) -> Iterator[PlacedRow]:
    """`expected` are column names that mark an object as a row, and not a wrapper around the rows."""
    values = _values(text, name)
    first_two = list(itertools.islice(values, 2))
    items = _unwrap(first_two[0][1], name, expected) if len(first_two) == 1 else None
    if items is None:
        placed = (
            (f"{name}, line {line}", value) for line, value in itertools.chain(first_two, values)
        )
    else:
        placed = ((f"{name}, item {index}", item) for index, item in enumerate(items, 1))
    for place, value in placed:
        refuse_if_huge(value if isinstance(value, dict) else [value], place)
        yield as_row(value, place)


def _values(text: str, name: str) -> Iterator[tuple[int, Any]]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    line, start, end = 1, 0, 0
    while found := VALUE_START.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(
                f"{name}, line {line}: not valid JSON ({error.msg.removesuffix(' at')} at line {error.lineno}, "
                f"column {error.colno}, near {text[max(start, error.pos - 15) : error.pos + 15]!r}). Mend or remove "
                "it. JSON has no comments, code fences, single quotes or commas before a closing bracket."
            ) from None
        except RecursionError:
            raise UserError(
                f"{name}, line {line} is nested too deeply. Flatten or remove it."
            ) from None
        except ValueError as error:
            raise UserError(f"{name}, line {line}: {error}. Mend or remove it.") from None
        yield line, value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value = dict(pairs)
    if len(value) < len(pairs):
        repeated = next(key for key, item in pairs if value.pop(key, value) is value)
        raise ValueError(f"the key '{repeated}' stands twice in one object")
    return value


def _unwrap(value: Any, name: str, expected: Collection[str]) -> list[Any] | None:
    """The rows in a file's only value, or None if that value is itself a row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else None
    if any(column_key(key) in expected for key in value):
        return None
    lists = {key: item for key, item in value.items() if isinstance(item, list) and item}
    tables = {key: item for key, item in lists.items() if isinstance(item[0], dict)}
    if format_of(Path(name)) != ".json":  # JSON Lines with a single row is likelier than a wrapper
        tables = {
            key: item
            for key, item in tables.items()
            if any(column_key(own) in expected for own in item[0])
        }
    elif len(value) == 1:
        tables = lists  # bare prompts, perhaps
    if len(tables) > 1:
        raise UserError(
            f"{name} holds several lists ({', '.join(tables)}). Save one in a file of its own."
        )
    if tables:
        return next(iter(tables.values()))
    inner = [
        rows
        for item in value.values()
        if isinstance(item, dict) and (rows := _unwrap(item, name, expected))
    ]
    return inner[0] if len(inner) == 1 else None
