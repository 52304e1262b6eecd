"""Loads rows from whatever the `data` setting names: files, folders, Hub ids or Python objects.

The readers that need Arrow are imported where they are used, since every command imports this file
and Arrow is slow to load.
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
    TextFile,
    data_files,
    format_of,
    is_data_file,
    unsupported_format_error,
)
from treadle.tasks.data.frames import records_of_frame, remove_added_nulls
from treadle.tasks.data.generators import generate_rows, is_generated
from treadle.tasks.data.json_files import read_json
from treadle.tasks.data.plain_tables import without_incomplete_rows
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, column_key, number_rows
from treadle.tasks.data.sequences import ObjectRows, PackedRows, RowSequence, RowStore, SelectedRows
from treadle.tasks.data.total_labels import may_be_totals
from treadle.tasks.prompt_templates import parse_template
from treadle.tasks.settings import DataSettings

# Rows are held in memory, so an endless iterator has to be refused.
MAX_ITERATOR_ROWS = 1_000_000
# Column names that tell a header from a title, and a row from an object that wraps the rows.
HEADER_WORDS = (
    *PROMPT_COLUMNS,
    *ANSWER_COLUMNS,
    "instruction",
    "conversation",
    "conversations",
    "completion",
    "row_ids",
)
# For example, openai/gsm8k:main@test[:100].
HUB_ID = re.compile(
    r"""
    (?P<path> [\w-][\w.-]* / [\w.-]+ )
    ( : (?P<config> [\w.-]+ ) )?
    ( @ (?P<split> .+ ) )?
    """,
    re.VERBOSE,
)


class _LoadOptions(NamedTuple):
    """The arguments of `load_rows`, with the names that the prompt and answer columns may have."""

    key: str
    held_out: bool
    as_in_1_0: bool
    encoding: str
    prompt_columns: Collection[str]
    answer_columns: Collection[str]

    @property
    def header_words(self) -> set[str]:
        """The column names by which a header is recognised."""
        return {*HEADER_WORDS, *self.prompt_columns, *self.answer_columns}


def load_rows(
    data: Any,
    settings: DataSettings,
    *,
    key: str = "data",
    held_out: bool = False,
    as_in_1_0: bool = False,
) -> RowSequence:
    """Return the rows that `data` names or holds. There is at least one.

    Args:
        data: A path, a Hub id, a generator's name, a list of these, or the rows themselves.
        settings: The data's encoding and its chosen columns.
        key: The setting that named the data, for messages.
        held_out: Take a Hub data set's test split, or a generator's held-out seeds, by default.
        as_in_1_0: Read as release 1.0 did, for a run that it began, since checkpoints refer to rows
            by number. Rows of totals and decimal commas stay, and of a folder only the plain text
            and Parquet files count.
    """
    if data is None:
        flag = key.replace("_", "-")
        raise UserError(
            f"No {key} is set. Pass --{flag} FILE, or seeds:N for a task that needs no rows."
        )
    options = _LoadOptions(
        key=key,
        held_out=held_out,
        as_in_1_0=as_in_1_0,
        encoding=settings.encoding,
        prompt_columns=_prompt_columns(settings),
        answer_columns=_chosen_or(settings.answer_column, (*ANSWER_COLUMNS, "completion")),
    )
    names = data_names(data)
    if names:
        rows = RowSequence.joined([_load_name(name, options) for name in names])
    else:
        rows = _without_totals(rows_of_object(data, key), options)
    if not rows:
        subject = ", ".join(names) or key
        sentences = [f"{subject} has no rows.", *rows.notices]
        raise UserError(" ".join(dict.fromkeys(sentences)))
    if settings.skip_incomplete:
        return without_incomplete_rows(rows, options.prompt_columns, options.answer_columns)
    return rows


def _prompt_columns(settings: DataSettings) -> Collection[str]:
    if settings.prompt_template:
        return [column_key(name) for name in parse_template(settings.prompt_template).columns]
    return _chosen_or(settings.prompt_column, (*PROMPT_COLUMNS, "instruction"))


def _chosen_or(chosen: str | None, usual: Collection[str]) -> Collection[str]:
    if chosen:
        return [column_key(chosen)]
    return usual


def data_names(data: Any) -> list[str]:
    """Return the paths or ids that `data` consists of, or none if it holds rows.

    A list of strings may be either, since a row may be a bare prompt.
    """
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if not isinstance(data, list | tuple):
        return []
    if not all(isinstance(item, str | os.PathLike) for item in data):
        return []
    names = [os.fspath(item) for item in data]
    if all(map(HUB_ID.fullmatch, names)) or all(map(is_generated, names)):
        return names
    # One sure path is enough, so that a misspelt one beside it is reported and not trained on.
    if any(map(_is_path, names)):
        return names
    return []


def is_file_name(name: str) -> bool:
    """Return whether the name ends like that of a data file."""
    return is_data_file(Path(name))


def _is_path(text: str) -> bool:
    if is_file_name(text) and " " not in text:
        return True
    if not (is_file_name(text) or "/" in text):
        return False
    # `Path.exists` raises an error for a text as long as a prompt may be.
    return os.path.exists(text)  # noqa: PTH110


def _load_name(name: str, options: _LoadOptions) -> RowSequence:
    """Load a generator's rows, a saved data set, a Hub id, or a file or folder."""
    if is_generated(name):
        generated = number_rows(generate_rows(name, options.held_out), name)
        return RowSequence([PackedRows(generated, name, Path())])

    path = user_path(name)
    if (path / "state.json").exists() and any(path.glob("*.arrow")):
        return _without_totals(rows_of_object(_saved_dataset(path), str(path)), options)

    hub_id = HUB_ID.fullmatch(name)
    if hub_id and not (path.exists() or is_file_name(name)):
        dataset = _hub_dataset(hub_id, options.held_out)
        return _without_totals(rows_of_object(dataset, name), options)

    files, notices = data_files(name, options.key, as_in_1_0=options.as_in_1_0)
    sequences = []
    for file in files:
        rows = _load_file(file, options)
        if not rows:
            notices.append(f"{file} has no rows.")
        sequences.append(rows)
    return RowSequence.joined(sequences, notices)


def _saved_dataset(path: Path) -> Any:
    require("datasets", "A folder from save_to_disk")
    import datasets

    return datasets.load_from_disk(str(path))


def _hub_dataset(hub_id: re.Match[str], held_out: bool) -> Any:
    name = hub_id[0]
    require("datasets", f"There is no file {name}, and loading it from the Hub")
    import datasets

    split = hub_id["split"]
    if not split:
        split = "test" if held_out else "train"
    try:
        return datasets.load_dataset(hub_id["path"], hub_id["config"], split=split)
    except Exception as error:
        # The errors of the Hub's client have no common base class.
        raise UserError(
            f"{name} is not a file or folder here, and the Hub did not serve it: {error}\n"
            "Check the path. A Hub id is OWNER/NAME, with :CONFIG and @SPLIT where needed."
        ) from None


def _load_file(path: Path, options: _LoadOptions) -> RowSequence:
    file_format = format_of(path)
    if file_format not in SUFFIXES:
        raise unsupported_format_error(path)
    if file_format in JSON:
        text = TextFile(path, options.encoding).text()
        rows = read_json(text, str(path), options.header_words)
        return _without_totals(PackedRows(rows, str(path), path.parent), options, [path])
    if file_format == PARQUET:
        from treadle.tasks.data.arrow_rows import ArrowRows, read_parquet

        store = ArrowRows(read_parquet(path), str(path), path.parent)
        _refuse_huge_rows(store)
        return _without_totals(store, options, [path])
    return _load_tables(path, options)


def _load_tables(path: Path, options: _LoadOptions) -> RowSequence:
    """Load a CSV file or a workbook, whose cells are all text."""
    from treadle.tasks.data.decimals import with_decimal_points
    from treadle.tasks.data.tables import read_tables, without_totals

    tables, notices = read_tables(path, options.encoding, options.header_words, is_log=False)
    if options.as_in_1_0:
        return RowSequence(tables, notices, [path])
    prompts = options.prompt_columns
    answers = options.answer_columns
    cleaned = []
    for table in tables:
        table, number_notices = with_decimal_points(table, prompts, answers)
        table, totals_notices = without_totals(table, prompts, answers)
        # A fault counts in any column, since a task or a reward may read it.
        table.refuse_faults()
        cleaned.append(table)
        notices += number_notices + totals_notices
    return RowSequence(cleaned, notices, [path])


def _without_totals(
    store: RowStore, options: _LoadOptions, files: Iterable[Path] = ()
) -> RowSequence:
    """Leave out rows of totals. Even JSON or Parquet may have been converted from a spreadsheet."""
    rows = RowSequence([store], files=files)
    if options.as_in_1_0 or not rows:
        return rows
    if not may_be_totals(rows[-1].row, options.prompt_columns):
        return rows
    from treadle.tasks.data.totals import as_text_table, find_totals

    prompts = [name for name in rows.column_names if column_key(name) in options.prompt_columns]
    answers = [name for name in rows.column_names if column_key(name) in options.answer_columns]
    table = as_text_table((row for _, row in rows), rows.column_names)
    totals = find_totals(table, lambda index: rows[index].place, prompts, answers)
    if totals.rows:
        store = SelectedRows(store, left_out=totals.rows)
    return RowSequence([store], totals.notices, files)


def rows_of_object(data: Any, name: str) -> RowStore:
    """Return the rows of a `datasets` data set, an Arrow or pandas table, or any iterable."""
    if _is_plain_dataset(data):
        return _copy_arrow_rows(data.with_format("arrow")[:], name, data.features)
    if hasattr(data, "to_batches"):
        return _copy_arrow_rows(data, name)
    if hasattr(data, "iterrows"):
        # Iterating over a pandas table would yield its column names.
        data = records_of_frame(data, name)
    _refuse_unless_rows(data, name)
    is_dataset = hasattr(data, "with_format")
    if not hasattr(data, "__len__"):
        data = collect_rows(data, name)
    rows = list(number_rows(data, name))
    for place, row in rows:
        limits.refuse_if_huge(row, place)
    if is_dataset:
        # It streams or transforms its rows, but they still come from Arrow.
        remove_added_nulls([row for _, row in rows])
    return ObjectRows(rows)


def collect_rows(rows: Iterable[Any], name: str) -> list[Any]:
    """Collect an iterator's rows, and refuse one that does not seem to end."""
    collected = list(itertools.islice(rows, MAX_ITERATOR_ROWS + 1))
    if len(collected) > MAX_ITERATOR_ROWS:
        raise UserError(
            f"{name} yields more than {MAX_ITERATOR_ROWS:,} rows. Cut it with itertools.islice."
        )
    return collected


def _refuse_unless_rows(data: Any, name: str) -> None:
    problem = f"{name} must be a path, a Hub id or an iterable of rows, not {type(data).__name__}."
    if isinstance(data, Mapping):
        parts = ", ".join(map(str, data))
        raise UserError(f"{problem} Choose one of its parts ({parts}).")
    if not isinstance(data, Iterable):
        raise UserError(problem)


def _is_plain_dataset(data: Any) -> bool:
    """Return whether this is a `datasets.Dataset` that yields its rows as they are stored."""
    if not (hasattr(data, "with_format") and hasattr(data, "format")):
        return False
    return data.format["type"] is None and data.format["columns"] == data.column_names


def _copy_arrow_rows(table: Any, name: str, features: Any = None) -> RowStore:
    from treadle.tasks.data.arrow_rows import ArrowRows, copy_to_memory

    store = ArrowRows(copy_to_memory(table), name, features=features)
    _refuse_huge_rows(store)
    return store


def _refuse_huge_rows(store: RowStore) -> None:
    for place, row in RowSequence([store]):
        limits.refuse_if_huge(row, place)
