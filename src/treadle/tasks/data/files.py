"""Which files a name stands for, and how they are opened."""

import bz2
import codecs
import gzip
import lzma
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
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
PLAIN_SUFFIXES = (*JSON, *DELIMITED, PARQUET)  # neither a workbook nor compressed
DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstandard.open,
}
READ_ERRORS = (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError)
# These can only be data, so a run that passed over them would learn from less than it was given.
UNREAD_TABLES = (".xls", ".xlsb", ".ods", ".numbers", ".feather", ".arrow", ".orc", ".avro")
HELD_OUT_NAME = re.compile(
    r"(^|[\W_])(test|val|valid|validation|eval|dev)([\W_\d]|$)", re.IGNORECASE
)
# What operating systems, open spreadsheets and Spark leave in a folder.
LITTER = re.compile(
    r"\._.*|~\$.*|\.~lock\..*|\..*\.crc|_SUCCESS|Thumbs\.db|desktop\.ini|__MACOSX|__pycache__"
)
USUAL_ENCODINGS = {"utf-8": "utf-8", "cp1252": "cp1252 (Excel on Windows)", "utf-16": "utf-16"}
NAMES_SHOWN = 8
BLOCK_BYTES = 2**20


class Listing(NamedTuple):
    files: list[Path]
    notices: list[str]  # name what was not read


def _last_suffix(path: Path) -> str:
    return path.suffix.lower().strip()


def _without_compression(path: Path) -> Path:
    return Path(path.stem) if _last_suffix(path) in DECOMPRESSORS else path


def format_of(path: Path) -> str:
    """The suffix that says how to read the file: `.csv` for `Rows.CSV.gz`. Only text may be compressed."""
    inner = _last_suffix(_without_compression(path))
    return inner if inner in (*JSON, *DELIMITED) else _last_suffix(path)


def unread_format(path: Path) -> UserError:
    return UserError(
        f"{path}: Treadle reads {', '.join(SUFFIXES)}, and text compressed as {', '.join(DECOMPRESSORS)}. "
        "Unpack the file if it is an archive, or save it as one of these, such as .xlsx or CSV."
    )


def some_of(names: Sequence[object]) -> str:
    """The first few names, and how many more there are."""
    shown = ", ".join(map(str, names[:NAMES_SHOWN]))
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN:,} more"


def data_files(name: str, key: str, *, as_in_1_0: bool = False) -> Listing:
    """The file, or the data files of the folder. `key` is the setting that named it."""
    path = user_path(name)
    if not path.exists():
        neighbours = (other.name for other in path.parent.glob("*") if format_of(other) in SUFFIXES)
        hint = did_you_mean(path.name, neighbours)
        raise UserError(f"{key}: there is no file or folder {name}. Check the path.{hint}")
    if not path.is_dir():
        return Listing([path], [])

    everything = list(_files_under(path, frozenset()))
    visible = [file for file in everything if not file.name.startswith(".")]
    if as_in_1_0:
        files = [
            file for file in visible if file.parent == path and _last_suffix(file) in PLAIN_SUFFIXES
        ]
    else:
        files = _files_to_read(path, visible)
    if not files:
        holds = (
            f" It holds {some_of([file.relative_to(path) for file in everything])}."
            if everything
            else ""
        )
        raise UserError(
            f"The folder {path} has no data files ({', '.join(SUFFIXES)}). Name a file.{holds}"
        )
    held_out = [file for file in files if HELD_OUT_NAME.search(str(file.relative_to(path)))]
    if 0 < len(held_out) < len(files):
        example = held_out[0].relative_to(path)
        raise UserError(
            f"The folder {path} mixes held-out data ({example}) with other files. Name a file."
        )
    reason = "They are hidden, lie in a subfolder or have the name of one that is read. To use one, name it too."
    if as_in_1_0:
        reason = "The run began without them."
    return Listing(files, _notices(path, sorted(set(everything) - set(files)), reason))


def _files_under(folder: Path, parents: frozenset[Path]) -> Iterator[Path]:
    """All files in name order, without those of the system and of tools such as Git."""
    if folder.resolve() in parents:  # a link that leads back up
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise UserError(
            f"Cannot list the folder {folder}: {error}. Name its files one by one."
        ) from None
    for entry in entries:
        is_hidden = entry.name.startswith(".")
        if LITTER.fullmatch(entry.name):
            continue
        if entry.is_dir():
            if not is_hidden:
                yield from _files_under(entry, parents | {folder.resolve()})
        elif not is_hidden or format_of(entry) in SUFFIXES:
            yield entry


def _files_to_read(folder: Path, files: list[Path]) -> list[Path]:
    """Subfolders beside data files often hold old versions, so they count only in a folder that has none itself."""
    tables = [file for file in files if format_of(file) in (*SUFFIXES, *UNREAD_TABLES)]
    tables = [file for file in tables if file.parent == folder] or tables
    # `rows.xlsx` or `rows.csv.gz` beside `rows.csv` is what that was made from, and would count its rows twice.
    plain = {(file.parent, file.stem) for file in tables if _last_suffix(file) in PLAIN_SUFFIXES}
    readable = {(file.parent, file.stem) for file in tables if format_of(file) in SUFFIXES}
    chosen = []
    for file in tables:
        stem = (file.parent, _without_compression(file).stem)
        if format_of(file) in UNREAD_TABLES:
            if stem not in readable:
                raise unread_format(file)
        elif _last_suffix(file) in PLAIN_SUFFIXES or stem not in plain:
            chosen.append(file)
    return chosen


def _notices(folder: Path, unread: list[Path], reason: str) -> list[str]:
    data = [
        file.relative_to(folder)
        for file in unread
        if format_of(file) in (*SUFFIXES, *UNREAD_TABLES)
    ]
    others = [
        file.relative_to(folder)
        for file in unread
        if format_of(file) not in (*SUFFIXES, *UNREAD_TABLES)
    ]
    notices = []
    if data:
        notices.append(
            f"In the folder {folder}, these data files are not read: {some_of(data)}. {reason}"
        )
    if others:
        # One of each suffix comes first, so that a thousand pictures cannot hide an archive.
        examples = list({_last_suffix(file): file for file in reversed(others)}.values())
        ordered = list(dict.fromkeys([*sorted(examples), *others]))
        notices.append(
            f"In the folder {folder}, these files are in no data format and not read: {some_of(ordered)}."
        )
    return notices


def _open(path: Path, mode: str, encoding: str | None = None) -> Any:
    opener = DECOMPRESSORS.get(_last_suffix(path), open)
    return opener(path, mode, encoding=encoding)


@contextmanager
def _reading(path: Path, encoding: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise UserError(f"Cannot read {path}: {error}. Check the file, or copy it again.") from None
    except UnicodeError as error:
        others = " or ".join(
            f"--encoding {label}" for name, label in USUAL_ENCODINGS.items() if name != encoding
        )
        raise UserError(
            f"{path} is not {encoding} text ({error}). Save all the data as UTF-8, or name its encoding: {others}."
        ) from None


class TextFile:
    """A file of text, perhaps compressed, that can be read several times without being held in memory."""

    def __init__(self, path: Path, encoding: str, *, is_log: bool = False) -> None:
        self.path = path
        self._is_log = is_log
        self._encoding = encoding
        with _reading(path, encoding):
            self._refuse_if_too_large()
            self._refuse_misnamed_utf_8()

    @contextmanager
    def _opened(self) -> Iterator[TextIO]:
        with _reading(self.path, self._encoding), _open(self.path, "rt", self._encoding) as file:
            yield file

    def text(self) -> str:
        with self._opened() as file:
            return file.read().removeprefix("\ufeff")

    def lines(self) -> Iterator[str]:
        with self._opened() as file:
            for line in file:
                yield line.removeprefix("\ufeff")  # joined files keep their byte-order marks

    def _blocks(self) -> Iterator[bytes]:
        with _open(self.path, "rb") as file:
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")

    def _refuse_if_too_large(self) -> None:
        refuse_unless_fitting(self.path, self.path.stat().st_size, is_log=self._is_log)
        if _last_suffix(self.path) not in DECOMPRESSORS:
            return
        size = 0  # counted, since the size that a compressed file states may be absent or false
        for block in self._blocks():
            size += len(block)
            refuse_unless_fitting(self.path, size, is_log=self._is_log)
        if _last_suffix(self.path) == ".zst":
            self._refuse_cut_off_zstandard()

    def _refuse_cut_off_zstandard(self) -> None:
        """The `zstandard` package reads a file that ends early as if it were whole. Arrow's reader does not."""
        import pyarrow

        with pyarrow.input_stream(str(self.path), compression="zstd") as stream:
            while stream.read(BLOCK_BYTES):
                pass

    def _refuse_misnamed_utf_8(self) -> None:
        """An encoding such as cp1252 accepts nearly any bytes, and would turn each `é` of UTF-8 into `Ã©`."""
        if not re.match(r"cp125|iso8859|mac", codecs.lookup(self._encoding).name):
            return
        try:
            is_ascii = [text.isascii() for text in codecs.iterdecode(self._blocks(), "utf-8")]
        except UnicodeError:
            return
        if not all(is_ascii):
            raise UserError(
                f"{self.path} is UTF-8 text, which --encoding {self._encoding} would garble. Remove that setting, and "
                "save any other data files as UTF-8 too."
            )
