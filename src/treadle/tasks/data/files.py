"""Finds the files that a name stands for, and opens text files."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import zstandard

from treadle.errors import UserError, did_you_mean
from treadle.runtime.settings import user_path
from treadle.tasks.data.limits import refuse_unless_fitting

JSON = (".jsonl", ".ndjson", ".json")
DELIMITED = (".csv", ".tsv")
WORKBOOKS = (".xlsx", ".xlsm")
PARQUET = ".parquet"
SUFFIXES = (*JSON, *DELIMITED, PARQUET, *WORKBOOKS)
# A plain file is neither a workbook nor compressed.
PLAIN_SUFFIXES = (*JSON, *DELIMITED, PARQUET)
# These can only be data, so a run that passed over them would learn from less than it was given.
UNSUPPORTED_TABLES = (".xls", ".xlsb", ".ods", ".numbers", ".feather", ".arrow", ".orc", ".avro")
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)

# It is found in test.jsonl and sums-val2.csv, but not in latest.jsonl.
HELD_OUT_NAME = re.compile(
    r"(^|[\W_])(test|val|valid|validation|eval|dev)([\W_\d]|$)", re.IGNORECASE
)
# The names of what other programs leave in a folder.
SYSTEM_FILE = re.compile(
    r"""
      \._.* | __MACOSX              # macOS
    | Thumbs\.db | desktop\.ini     # Windows
    | ~\$.* | \.~lock\..*           # an open spreadsheet: ~$rows.xlsx
    | \..*\.crc | _SUCCESS          # Spark
    | __pycache__
    """,
    re.VERBOSE,
)
# The encodings that a message suggests, and how it words each.
USUAL_ENCODINGS = {"utf-8": "utf-8", "cp1252": "cp1252 (Excel on Windows)", "utf-16": "utf-16"}
SINGLE_BYTE_ENCODINGS = ("cp125", "iso8859", "mac")  # how their names begin
BYTE_ORDER_MARK = "\ufeff"
NAMES_SHOWN = 8
BLOCK_BYTES = 2**20


class DataFiles(NamedTuple):
    """The files to read, and notices that name those which are passed over."""

    files: list[Path]
    notices: list[str]


def format_of(path: Path) -> str:
    """Return the suffix that says how to read the file: `.csv` for `Rows.CSV.gz`."""
    inner = _last_suffix(_without_compression(path))
    # Only text may be compressed.
    if inner in (*JSON, *DELIMITED):
        return inner
    return _last_suffix(path)


def is_data_file(path: Path) -> bool:
    """Return whether the file's suffix is that of a data format, supported or not."""
    return format_of(path) in (*SUFFIXES, *UNSUPPORTED_TABLES)


def unsupported_format_error(path: Path) -> UserError:
    """Return the error for a file in a format that is not supported."""
    return UserError(
        f"{path}: Treadle reads {', '.join(SUFFIXES)}, and text compressed as "
        f"{', '.join(DECOMPRESSORS)}. Unpack the file if it is an archive, or save it as one of "
        "these, such as .xlsx or CSV."
    )


def abridged(names: Sequence[object]) -> str:
    """List the first few names for a message, and say how many more there are."""
    shown = ", ".join(map(str, names[:NAMES_SHOWN]))
    if len(names) <= NAMES_SHOWN:
        return shown
    return f"{shown} and {len(names) - NAMES_SHOWN:,} more"


def _last_suffix(path: Path) -> str:
    return path.suffix.lower().strip()


def _without_compression(path: Path) -> Path:
    if _last_suffix(path) in DECOMPRESSORS:
        return Path(path.stem)
    return path


def _is_plain(path: Path) -> bool:
    return _last_suffix(path) in PLAIN_SUFFIXES


def data_files(name: str, key: str, *, as_in_1_0: bool = False) -> DataFiles:
    """Return the file, or the data files of the folder. `key` is the setting that named it."""
    path = user_path(name)
    if not path.exists():
        neighbours = [file.name for file in path.parent.glob("*") if format_of(file) in SUFFIXES]
        hint = did_you_mean(path.name, neighbours)
        raise UserError(f"{key}: there is no file or folder {name}. Check the path.{hint}")
    if not path.is_dir():
        return DataFiles([path], [])

    all_files = list(_files_under(path, ancestors=frozenset()))
    visible = [file for file in all_files if not file.name.startswith(".")]
    if as_in_1_0:
        chosen = [file for file in visible if file.parent == path and _is_plain(file)]
        reason = "The run began without them."
    else:
        chosen = _files_to_read(path, visible)
        reason = (
            "They are hidden, lie in a subfolder or have the name of one that is read. "
            "To use one, name it too."
        )
    if not chosen:
        raise _no_data_files(path, all_files)
    _refuse_mixed_splits(path, chosen)
    unread = sorted(set(all_files) - set(chosen))
    return DataFiles(chosen, _unread_notices(path, unread, reason))


def _files_under(folder: Path, ancestors: frozenset[Path]) -> Iterator[Path]:
    """Yield all files in name order, without those of the system and of tools such as Git."""
    if folder.resolve() in ancestors:
        # It is a link that leads back up.
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(
            f"Cannot list the folder {folder}: {error}. Name its files one by one."
        ) from None
    for entry in entries:
        if SYSTEM_FILE.fullmatch(entry.name):
            continue
        is_hidden = entry.name.startswith(".")
        if entry.is_dir():
            if not is_hidden:
                yield from _files_under(entry, ancestors | {folder.resolve()})
        elif not is_hidden or format_of(entry) in SUFFIXES:
            yield entry


def _files_to_read(folder: Path, files: list[Path]) -> list[Path]:
    """Choose a folder's data files, so that no row is read twice."""
    tables = [file for file in files if is_data_file(file)]
    # Subfolders beside data files often hold old versions, so they count only where there are none.
    top_level = [file for file in tables if file.parent == folder]
    if top_level:
        tables = top_level

    # A `rows.xlsx` or `rows.csv.gz` beside `rows.csv` is taken to be what that was made from.
    plain_stems = {(file.parent, file.stem) for file in tables if _is_plain(file)}
    readable_stems = {(file.parent, file.stem) for file in tables if format_of(file) in SUFFIXES}
    chosen = []
    for file in tables:
        stem = (file.parent, _without_compression(file).stem)
        if format_of(file) in UNSUPPORTED_TABLES:
            if stem not in readable_stems:
                raise unsupported_format_error(file)
        elif _is_plain(file) or stem not in plain_stems:
            chosen.append(file)
    return chosen


def _no_data_files(folder: Path, all_files: list[Path]) -> UserError:
    message = f"The folder {folder} has no data files ({', '.join(SUFFIXES)}). Name a file."
    if all_files:
        names = [file.relative_to(folder) for file in all_files]
        message += f" It holds {abridged(names)}."
    return UserError(message)


def _refuse_mixed_splits(folder: Path, files: list[Path]) -> None:
    names = [str(file.relative_to(folder)) for file in files]
    held_out = [name for name in names if HELD_OUT_NAME.search(name)]
    if 0 < len(held_out) < len(names):
        raise UserError(
            f"The folder {folder} mixes held-out data ({held_out[0]}) with other files. "
            "Name a file."
        )


def _unread_notices(folder: Path, unread: list[Path], reason: str) -> list[str]:
    """Name the files that are passed over. `reason` says why, for those that are data files."""
    names = [file.relative_to(folder) for file in unread]
    data = [name for name in names if is_data_file(name)]
    others = [name for name in names if not is_data_file(name)]
    notices = []
    if data:
        notices.append(
            f"In the folder {folder}, these data files are not read: {abridged(data)}. {reason}"
        )
    if others:
        # One of each suffix comes first, so that a thousand pictures cannot hide an archive.
        first_by_suffix: dict[str, Path] = {}
        for name in others:
            first_by_suffix.setdefault(_last_suffix(name), name)
        ordered = list(dict.fromkeys([*sorted(first_by_suffix.values()), *others]))
        notices.append(
            f"In the folder {folder}, these files are in no data format and not read: "
            f"{abridged(ordered)}."
        )
    return notices


class TextFile:
    """A text file, perhaps compressed, that can be read several times and is not held in memory."""

    def __init__(
        self, path: Path, encoding: str, *, is_log: bool = False, is_streamed: bool = False
    ) -> None:
        """Refuse a file that is too large or plainly in another encoding.

        `is_log` selects the lower size limit of a control log. A file that `is_streamed` has none.
        """
        self.path = path
        self._encoding = encoding
        self._is_log = is_log
        with self._explaining_errors():
            if not is_streamed:
                self._refuse_if_too_large()
            if _last_suffix(path) == ".zst":
                self._refuse_cut_off_zstandard()
            self._refuse_misnamed_utf_8()

    def text(self) -> str:
        """Return the whole text, without a byte-order mark."""
        with self._open_text() as file:
            return file.read().removeprefix(BYTE_ORDER_MARK)

    def lines(self) -> Iterator[str]:
        """Yield each line. Files that were joined may have a byte-order mark on any line."""
        with self._open_text() as file:
            for line in file:
                yield line.removeprefix(BYTE_ORDER_MARK)

    def has_byte_order_mark(self) -> bool:
        """Return whether the text begins with that mark, by which Excel knows UTF-8."""
        with self._open_text() as file:
            return file.read(1) == BYTE_ORDER_MARK

    def _open(self, mode: str, encoding: str | None = None) -> Any:
        opener = DECOMPRESSORS.get(_last_suffix(self.path), open)
        return opener(self.path, mode, encoding=encoding)

    @contextmanager
    def _open_text(self) -> Iterator[TextIO]:
        with self._explaining_errors(), self._open("rt", self._encoding) as file:
            yield file

    def _blocks(self) -> Iterator[bytes]:
        with self._open("rb") as file:
            yield from iter(partial(file.read, BLOCK_BYTES), b"")

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            raise UserError(
                f"Cannot read {self.path}: {error}. Check the file, or copy it again."
            ) from None
        except UnicodeError as error:
            others = [label for name, label in USUAL_ENCODINGS.items() if name != self._encoding]
            flags = " or ".join(f"--encoding {label}" for label in others)
            raise UserError(
                f"{self.path} is not {self._encoding} text ({error}). Save all the data as UTF-8, "
                f"or name its encoding: {flags}."
            ) from None

    def _refuse_if_too_large(self) -> None:
        refuse_unless_fitting(self.path, self.path.stat().st_size, is_log=self._is_log)
        if _last_suffix(self.path) not in DECOMPRESSORS:
            return
        # The bytes are counted, since the size that a compressed file states may be false.
        size = 0
        for block in self._blocks():
            size += len(block)
            refuse_unless_fitting(self.path, size, is_log=self._is_log)

    def _refuse_cut_off_zstandard(self) -> None:
        """Read the file with Arrow, since `zstandard` takes one that ends early for a whole one."""
        import pyarrow

        with pyarrow.input_stream(str(self.path), compression="zstd") as stream:
            while stream.read(BLOCK_BYTES):
                pass

    def _refuse_misnamed_utf_8(self) -> None:
        """Refuse UTF-8 text that is to be read in a single-byte encoding.

        An encoding such as cp1252 accepts nearly any bytes, and would turn each `é` into `Ã©`.
        """
        if not codecs.lookup(self._encoding).name.startswith(SINGLE_BYTE_ENCODINGS):
            return
        try:
            # A list makes it decode the whole file, which may turn out not to be UTF-8 after all.
            is_ascii = [text.isascii() for text in codecs.iterdecode(self._blocks(), "utf-8")]
        except UnicodeError:
            return
        if not all(is_ascii):
            raise UserError(
                f"{self.path} is UTF-8 text, which --encoding {self._encoding} would garble. "
                "Remove that setting, and save any other data files as UTF-8 too."
            )
