"""Stores rows compactly, and makes Python objects of them only when they are asked for."""

import bisect
import copy
import itertools
import pickle
from abc import abstractmethod
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

from treadle.tasks.data.rows import PlacedRow, Row, column_key

Item = TypeVar("Item")

# Iteration builds this many rows at once. They are few, since a row may hold images.
BATCH_ROWS = 64


class RowStore(Protocol):
    """The rows of one file, one sheet or one Python object."""

    @property
    def column_names(self) -> Sequence[str]:
        """Every column that any of the rows has."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Build the rows from `start` up to `stop` afresh."""


class ChainedSequence(Sequence[Item]):
    """A sequence that consists of several parts, and builds each item when it is asked for."""

    def __init__(self, part_lengths: Iterable[int]) -> None:
        # The index of each part's first item, and last the length of the whole.
        self._starts = [0, *itertools.accumulate(part_lengths)]

    @abstractmethod
    def _build(self, part_index: int, offset: int) -> Item:
        """Build the item at an offset within one part."""

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        # A range resolves slices and negative indices, and raises IndexError.
        positions = range(len(self))
        if isinstance(index, slice):
            return [self[position] for position in positions[index]]
        position = positions[index]
        part_index = bisect.bisect_right(self._starts, position) - 1
        return self._build(part_index, position - self._starts[part_index])


class RowSequence(ChainedSequence[PlacedRow]):
    """The rows of several stores in turn. Each is built on demand, so a change to one is not kept.

    Attributes:
        notices: Sentences for the user, on what was left out or converted.
        files: The files that the rows came from.
    """

    def __init__(
        self, stores: Iterable[RowStore], notices: Iterable[str] = (), files: Iterable[Path] = ()
    ) -> None:
        self._stores = list(stores)
        super().__init__(map(len, self._stores))
        self.notices = tuple(notices)
        self.files = tuple(files)

    @classmethod
    def joined(
        cls, sequences: Sequence["RowSequence"], notices: Iterable[str] = ()
    ) -> "RowSequence":
        """Chain several sequences. `notices` come before those that they have."""
        stores: list[RowStore] = []
        all_notices = list(notices)
        files: list[Path] = []
        for sequence in sequences:
            stores += sequence._stores
            all_notices += sequence.notices
            files += sequence.files
        return cls(stores, all_notices, files)

    @property
    def column_names(self) -> tuple[str, ...]:
        """Every column that any row has."""
        names = itertools.chain.from_iterable(store.column_names for store in self._stores)
        return tuple(dict.fromkeys(names))

    def columns_among(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return the names that some row has a column for. For `column.key`, `column` is enough."""
        keys = set(map(column_key, self.column_names))
        present = []
        for name in names:
            outer_name = name.partition(".")[0]
            if column_key(name) in keys or column_key(outer_name) in keys:
                present.append(name)
        return tuple(present)

    def without(self, indices: Sequence[int], notice: str) -> "RowSequence":
        """Return the sequence without the rows at these indices, and with one more notice."""
        stores = []
        for store, start in zip(self._stores, self._starts, strict=False):
            stores.append(SelectedRows(store, left_out=(index - start for index in indices)))
        return RowSequence(stores, [*self.notices, notice], self.files)

    def _build(self, part_index: int, offset: int) -> PlacedRow:
        return self._stores[part_index].read(offset, offset + 1)[0]

    def __iter__(self) -> Iterator[PlacedRow]:
        for store in self._stores:
            for start in range(0, len(store), BATCH_ROWS):
                stop = min(start + BATCH_ROWS, len(store))
                yield from store.read(start, stop)


class ObjectRows:
    """A store of rows that were given in Python. They may hold any object, so none is converted."""

    def __init__(self, rows: Iterable[PlacedRow]) -> None:
        self._rows = list(rows)
        names = itertools.chain.from_iterable(row.keys() for _, row in self._rows)
        self.column_names = list(dict.fromkeys(names))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Return shallow copies of the rows from `start` up to `stop`."""
        return [PlacedRow(place, copy.copy(row)) for place, row in self._rows[start:stop]]


class PackedRows:
    """A store of rows whose columns and types may differ, as in JSON, in one block of bytes.

    The bytes are pickles that this class wrote. They never come from a file.
    """

    def __init__(self, rows: Iterable[PlacedRow], name: str, folder: Path) -> None:
        """Each row's place starts with `name`, which is stored only once."""
        self._name = name
        self._folder = folder
        self._bytes = bytearray()
        # Where each row begins in the bytes, and last where they end.
        self._offsets = array("q", [0])
        columns: dict[str, Any] = {}
        for place, row in rows:
            self._bytes += pickle.dumps((place.removeprefix(name), dict(row)))
            self._offsets.append(len(self._bytes))
            columns.update(row)
        self.column_names = list(columns)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Unpack the rows from `start` up to `stop`."""
        rows = []
        for begin, end in itertools.pairwise(self._offsets[start : stop + 1]):
            place_in_file, values = pickle.loads(self._bytes[begin:end])
            row = Row(values)
            row.folder = self._folder
            rows.append(PlacedRow(self._name + place_in_file, row))
        return rows


class SelectedRows:
    """A store without some of its rows."""

    def __init__(self, store: RowStore, left_out: Iterable[int]) -> None:
        self._store = store
        self.column_names = store.column_names
        unwanted = set(left_out)
        self._kept = array("q", (index for index in range(len(store)) if index not in unwanted))

    def __len__(self) -> int:
        return len(self._kept)

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Build the rows from `start` up to `stop`, counting only those that are kept."""
        indices = self._kept[start:stop]
        if not indices:
            return []
        first = indices[0]
        rows = self._store.read(first, indices[-1] + 1)
        return [rows[index - first] for index in indices]
