"""From whatever `data` names to rows."""

import codecs
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.settings import user_path
from treadle.tasks.data.delimited import read_delimited
from treadle.tasks.data.generators import GENERATORS, is_generated
from treadle.tasks.data.json_files import read_json
from treadle.tasks.data.rows import ANSWER_COLUMNS, PROMPT_COLUMNS, PlacedRow, as_row, column_key
from treadle.tasks.settings import DataSettings

MAX_ITERATOR_ROWS = 1_000_000  # rows are held in memory, so an endless iterator has to be refused
TEXT_READERS = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".csv": read_delimited,
    ".tsv": read_delimited,
}
SUFFIXES = (*TEXT_READERS, ".parquet")
HUB_ID = re.compile(r"(?P<path>[\w-][\w.-]*/[\w.-]+)(:(?P<name>[\w.-]+))?(@(?P<split>.+))?")


def load_rows(data: Any, settings: DataSettings, *, key: str = "data", held_out: bool = False) -> list[PlacedRow]:
    """`key` is the setting that named the data. `held_out` picks a Hub data set's default split."""
    if data is None:
        raise UserError(
            f"No {key} is set. Pass --{key.replace('_', '-')} FILE, or seeds:N for a task that needs no rows."
        )
    names = data_names(data)
    rows = (
        [row for name in names for row in _from_name(name, settings, key, held_out)]
        if names
        else _from_iterable(data, key)
    )
    if not rows:
        raise UserError(f"{', '.join(names) or key} has no rows.")
    return rows


def data_names(data: Any) -> list[str]:
    """The paths or Hub ids that `data` consists of; none if it holds rows, which may be bare prompts."""
    if isinstance(data, str | os.PathLike):
        return [os.fspath(data)]
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        names = [os.fspath(item) for item in data]
        # One sure name is enough, so that a misspelt one beside it is reported and not trained on as a prompt.
        if all(map(HUB_ID.fullmatch, names)) or any(map(_is_path, names)) or all(map(is_generated, names)):
            return names
    return []


def is_file_name(name: str) -> bool:
    return _suffix(Path(name)) in SUFFIXES


def _is_path(text: str) -> bool:
    looks_like_file = is_file_name(text) and " " not in text
    return looks_like_file or (("/" in text or is_file_name(text)) and os.path.exists(text))  # noqa: PTH110 (a prompt can be too long for pathlib)


def _from_iterable(data: Any, name: str) -> list[PlacedRow]:
    if hasattr(data, "iterrows"):  # a pandas table would yield its column names
        data = data.to_dict("records")
    if isinstance(data, Mapping) or not isinstance(data, Iterable):
        hint = f" Choose one of its parts ({', '.join(map(str, data))})." if isinstance(data, Mapping) else ""
        raise UserError(f"{name} must be a path, a Hub id or an iterable of rows, not {type(data).__name__}.{hint}")
    data = data if hasattr(data, "__len__") else listed(data, name)
    return [as_row(value, f"{name}, row {index}") for index, value in enumerate(data, 1)]


def listed(rows: Iterable[Any], name: str) -> list[Any]:
    if len(first := list(itertools.islice(rows, MAX_ITERATOR_ROWS + 1))) > MAX_ITERATOR_ROWS:
        raise UserError(f"{name} yields more than {MAX_ITERATOR_ROWS:,} rows. Cut it with itertools.islice.")
    return first


def _from_name(name: str, settings: DataSettings, key: str, held_out: bool) -> list[PlacedRow]:
    if is_generated(name):
        kind, _, rest = name.partition(":")
        return _from_iterable(GENERATORS[kind](rest, held_out), name)
    path = user_path(name)
    if path.is_dir():
        return _from_folder(path, settings)
    if path.exists():
        return _from_file(path, settings)
    if not is_file_name(name) and (hub := HUB_ID.fullmatch(name)):
        return _from_hub(name, hub, "test" if held_out else "train")
    neighbours = (other.name for other in path.parent.glob("*") if _suffix(other) in SUFFIXES)
    raise UserError(f"{key}: there is no file or folder {name}. Check the path.{did_you_mean(path.name, neighbours)}")


def _suffix(path: Path) -> str:
    return path.suffix.lower().strip()


def _from_folder(folder: Path, settings: DataSettings) -> list[PlacedRow]:
    if (folder / "state.json").exists() and any(folder.glob("*.arrow")):
        require("datasets", "A folder from save_to_disk")
        import datasets

        return _from_iterable(datasets.load_from_disk(str(folder)), str(folder))
    files = sorted(path for path in folder.iterdir() if _suffix(path) in SUFFIXES and not path.name.startswith("."))
    if not files:
        raise UserError(f"The folder {folder} has no data files ({', '.join(SUFFIXES)}). Name a file.")
    held_out = [path for path in files if re.search(r"(^|[\W_])(test|val|valid|validation|eval|dev)[\W_]", path.name)]
    if 0 < len(held_out) < len(files):
        raise UserError(f"The folder {folder} mixes held-out data ({held_out[0].name}) with other files. Name a file.")
    return [row for path in files for row in _from_file(path, settings)]


def _from_file(path: Path, settings: DataSettings) -> list[PlacedRow]:
    suffix = _suffix(path)
    if suffix not in SUFFIXES:
        raise UserError(f"{path}: Treadle reads {', '.join(SUFFIXES)}. Save the file as one of these, such as CSV.")
    try:
        if suffix == ".parquet":
            rows = _from_parquet(path)
        else:
            rows = TEXT_READERS[suffix](_read_text(path, settings.encoding), str(path), _expected_columns(settings))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error}") from None
    folder = path.parent
    for _, row in rows:
        row.folder = folder
    return rows


def _read_text(path: Path, encoding: str) -> str:
    try:
        return path.read_text("utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding)
    except UnicodeError as error:
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding: "
            "--encoding cp1252 (Excel on Windows) or --encoding utf-16."
        ) from None


def _expected_columns(settings: DataSettings) -> Collection[str]:
    chosen = [column_key(name) for name in (settings.prompt_column, settings.answer_column) if name]
    return {*PROMPT_COLUMNS, *ANSWER_COLUMNS, *chosen}


def _from_parquet(path: Path) -> list[PlacedRow]:
    import pyarrow.parquet

    try:
        return _from_iterable(pyarrow.parquet.read_table(path).to_pylist(), str(path))
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def _from_hub(name: str, parts: re.Match[str], default_split: str) -> list[PlacedRow]:
    require("datasets", f"There is no file {name}, and loading it from the Hub")
    import datasets

    try:
        dataset = datasets.load_dataset(parts["path"], parts["name"], split=parts["split"] or default_split)
    except Exception as error:  # the Hub's client has no common base class
        raise UserError(
            f"{name} is not a file or folder here, and the Hub did not serve it: {error}\n"
            "Check the path. A Hub id is OWNER/NAME, with :CONFIG and @SPLIT where needed."
        ) from None
    return _from_iterable(dataset, name)
