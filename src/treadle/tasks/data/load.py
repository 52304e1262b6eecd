"""From whatever `data` names to rows.

The readers are imported where they are used, since every command imports this file and Arrow is slow to load.
"""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from treadle.errors import UserError, require
from treadle.runtime.settings import user_path
from treadle.tasks.data import limits
from treadle.tasks.data.files import (
    JSON,
    PARQUET,
    SUFFIXES,
    UNREAD_TABLES,
    TextFile,
    data_files,
    format_of,
    unread_format,
)
from treadle.tasks.data.frames import records_of_frame, remove_added_nulls
from treadle.tasks.data.generators import GENERATORS, is_generated
from treadle.tasks.data.json_files import read_json
from treadle.tasks.data.labels import may_be_totals
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, as_row, column_key
from treadle.tasks.data.sequences import ObjectRows, PackedRows, RowSequence, RowStore, SelectedRows
from treadle.tasks.settings import DataSettings

MAX_ITERATOR_ROWS = 1_000_000  # rows are held in memory, so an endless iterator has to be refused
HEADER_WORDS = (
    *PROMPT_COLUMNS,
    *ANSWER_COLUMNS,
    "instruction",
    "conversation",
    "conversations",
    "completion",
)
HUB_ID = re.compile(r"(?P<path>[\w-][\w.-]*/[\w.-]+)(:(?P<name>[\w.-]+))?(@(?P<split>.+))?")


class _Reading(NamedTuple):
    """How the rows of one setting are read."""

    key: str
    held_out: bool
    as_in_1_0: bool
    encoding: str
    prompts: Collection[str]  # the names that a column of prompts may have
    answers: Collection[str]


def load_rows(
    data: Any,
    settings: DataSettings,
    *,
    key: str = "data",
    held_out: bool = False,
    as_in_1_0: bool = False,
) -> RowSequence:
    """`key` is the setting that named the data. `held_out` picks a Hub data set's default split.

    Checkpoints refer to rows by number. So a run that release 1.0 began goes on `as_in_1_0`: rows of totals and
    decimal commas stay, and of a folder only the plain text and Parquet files count.
    """
    if data is None:
        flag = key.replace("_", "-")
        raise UserError(
            f"No {key} is set. Pass --{flag} FILE, or seeds:N for a task that needs no rows."
        )
    prompts = (
        [column_key(settings.prompt_column)]
        if settings.prompt_column
        else (*PROMPT_COLUMNS, "instruction")
    )
    answers = (
        [column_key(settings.answer_column)]
        if settings.answer_column
        else (*ANSWER_COLUMNS, "completion")
    )
    reading = _Reading(key, held_out, as_in_1_0, settings.encoding, prompts, answers)
    names = data_names(data)
    if names:
        rows = RowSequence.joined([_from_name(name, reading) for name in names])
    else:
        rows = _without_totals(rows_of_object(data, key), reading)
    if not rows:
        sentences = [f"{', '.join(names) or key} has no rows.", *rows.notices]
        raise UserError(" ".join(dict.fromkeys(sentences)))
    return rows


def data_names(data: Any) -> list[str]:
    """The paths or Hub ids that `data` consists of; none if it holds rows, which may be bare prompts."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        names = [os.fspath(item) for item in data]
        # One sure name is enough, so that a misspelt one beside it is reported and not trained on as a prompt.
        if (
            all(map(HUB_ID.fullmatch, names))
            or any(map(_is_path, names))
            or all(map(is_generated, names))
        ):
            return names
    return []


def is_file_name(name: str) -> bool:
    return format_of(Path(name)) in (*SUFFIXES, *UNREAD_TABLES)


def _is_path(text: str) -> bool:
    if is_file_name(text) and " " not in text:
        return True
    return ("/" in text or is_file_name(text)) and os.path.exists(text)  # noqa: PTH110 (prompts are too long)


def rows_of_object(data: Any, name: str) -> RowStore:
    """The rows of a data set, a table or any iterable."""
    if _is_plain_dataset(data):
        return _copied_arrow_rows(data.with_format("arrow")[:], name, data.features)
    if hasattr(data, "to_batches"):
        return _copied_arrow_rows(data, name)
    if hasattr(data, "iterrows"):  # a pandas table would yield its column names
        data = records_of_frame(data, name)
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        hint = (
            f" Choose one of its parts ({', '.join(map(str, data))})."
            if isinstance(data, Mapping)
            else ""
        )
        raise UserError(
            f"{name} must be a path, a Hub id or an iterable of rows, not {type(data).__name__}.{hint}"
        )
    values = data if hasattr(data, "__len__") else listed(data, name)
    rows = [as_row(value, f"{name}, row {index}") for index, value in enumerate(values, 1)]
    for place, row in rows:
        limits.refuse_if_huge(row, place)
    if hasattr(
        data, "with_format"
    ):  # a data set that streams or transforms its rows, which come from Arrow
        remove_added_nulls([row for _, row in rows])
    return ObjectRows(rows)


def _is_plain_dataset(data: Any) -> bool:
    """Whether it is a `datasets.Dataset` that yields its rows as they are stored."""
    if not (hasattr(data, "with_format") and hasattr(data, "format")):
        return False
    return data.format["type"] is None and data.format["columns"] == data.column_names


def _copied_arrow_rows(table: Any, name: str, features: Any = None) -> RowStore:
    from treadle.tasks.data.arrow_rows import own_copy

    return _arrow_rows(own_copy(table), name, features=features)


def _arrow_rows(table: Any, name: str, folder: Path = Path(), features: Any = None) -> RowStore:
    from treadle.tasks.data.arrow_rows import ArrowRows

    store = ArrowRows(table, name, folder, features)
    for place, row in RowSequence([store]):
        limits.refuse_if_huge(row, place)
    return store


def listed(rows: Iterable[Any], name: str) -> list[Any]:
    if len(first := list(itertools.islice(rows, MAX_ITERATOR_ROWS + 1))) > MAX_ITERATOR_ROWS:
        raise UserError(
            f"{name} yields more than {MAX_ITERATOR_ROWS:,} rows. Cut it with itertools.islice."
        )
    return first


def _from_name(name: str, reading: _Reading) -> RowSequence:
    if is_generated(name):
        kind, _, rest = name.partition(":")
        generated = enumerate(GENERATORS[kind](rest, reading.held_out), 1)
        rows = (as_row(row, f"{name}, row {index}") for index, row in generated)
        return RowSequence([PackedRows(rows, name, Path())])
    path = user_path(name)
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        require("datasets", "A folder from save_to_disk")
        import datasets

        store = rows_of_object(datasets.load_from_disk(str(path)), str(path))
        return _without_totals(store, reading)
    hub_id = HUB_ID.fullmatch(name)
    if hub_id and not (path.exists() or is_file_name(name)):
        dataset = _hub_dataset(name, hub_id, "test" if reading.held_out else "train")
        return _without_totals(rows_of_object(dataset, name), reading)
    files, notices = data_files(name, reading.key, as_in_1_0=reading.as_in_1_0)
    sequences = [_from_file(file, reading) for file in files]
    notices += [
        f"{file} has no rows." for file, rows in zip(files, sequences, strict=True) if not rows
    ]
    return RowSequence.joined(sequences, notices)


def _from_file(path: Path, reading: _Reading) -> RowSequence:
    expected = {*HEADER_WORDS, *reading.prompts, *reading.answers}
    if format_of(path) not in SUFFIXES:
        raise unread_format(path)
    if format_of(path) in JSON:
        rows = read_json(TextFile(path, reading.encoding).text(), str(path), expected)
        return _without_totals(PackedRows(rows, str(path), path.parent), reading, [path])
    if format_of(path) == PARQUET:
        from treadle.tasks.data.arrow_rows import read_parquet

        return _without_totals(
            _arrow_rows(read_parquet(path), str(path), path.parent), reading, [path]
        )
    return _from_tables(path, expected, reading)


def _from_tables(path: Path, expected: Collection[str], reading: _Reading) -> RowSequence:
    from treadle.tasks.data.cells import refuse_faults
    from treadle.tasks.data.decimals import with_decimal_points
    from treadle.tasks.data.tables import read_tables, without_totals

    tables, notices = read_tables(path, reading.encoding, expected, is_log=False)
    if reading.as_in_1_0:
        return RowSequence(tables, notices, [path])
    stores = []
    for table in tables:
        table, about_numbers = with_decimal_points(table, reading.prompts, reading.answers)
        table, about_totals = without_totals(table, reading.prompts, reading.answers)
        refuse_faults(table)  # in any column, since a task or a reward may read it
        stores.append(table)
        notices += [*about_numbers, *about_totals]
    return RowSequence(stores, notices, [path])


def _without_totals(store: RowStore, reading: _Reading, files: Iterable[Path] = ()) -> RowSequence:
    """For rows that are no cells of text. They may still have been converted from a spreadsheet."""
    rows = RowSequence([store], files=files)
    if reading.as_in_1_0 or not rows or not may_be_totals(rows[-1].row, reading.prompts):
        return rows
    from treadle.tasks.data.totals import find_totals, outline

    prompts = [name for name in rows.column_names if column_key(name) in reading.prompts]
    answers = [name for name in rows.column_names if column_key(name) in reading.answers]
    table = outline((row for _, row in rows), rows.column_names)
    totals = find_totals(table, lambda index: rows[index].place, prompts, answers)
    return RowSequence(
        [SelectedRows(store, totals.rows) if totals.rows else store], totals.notices, files
    )


def _hub_dataset(name: str, parts: re.Match[str], default_split: str) -> Any:
    require("datasets", f"There is no file {name}, and loading it from the Hub")
    import datasets

    try:
        return datasets.load_dataset(
            parts["path"], parts["name"], split=parts["split"] or default_split
        )
    except Exception as error:  # the Hub's client has no common base class
        raise UserError(
            f"{name} is not a file or folder here, and the Hub did not serve it: {error}\n"
            "Check the path. A Hub id is OWNER/NAME, with :CONFIG and @SPLIT where needed."
        ) from None
