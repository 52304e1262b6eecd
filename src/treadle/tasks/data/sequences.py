"""Rows that are stored compactly, and become Python objects only when they are asked for."""

import bisect
import copy
import itertools
import pickle
from array import array
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from treadle.tasks.data.rows import PlacedRow, Row


class RowStore(Protocol):
    """The rows of one file, one sheet or one Python object."""

    @property
    def column_names(self) -> Sequence[str]: ...

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Build these rows afresh."""


class RowSequence(Sequence[PlacedRow]):
    """The rows of several stores in turn. Each row is built on demand, so a change to one is not kept."""

    BATCH_ROWS = 64  # built at once while iterating: few, since a row may hold images

    def __init__(
        self, stores: Iterable[RowStore], notices: Iterable[str] = (), files: Iterable[Path] = ()
    ) -> None:
        self._stores = list(stores)
        self._starts = [0, *itertools.accumulate(map(len, self._stores))]
        self.notices = tuple(notices)  # sentences for the user, on what was left out or converted
        self.files = tuple(files)  # that the rows came from

    @classmethod
    def joined(
        cls, sequences: Sequence["RowSequence"], notices: Iterable[str] = ()
    ) -> "RowSequence":
        stores = [store for sequence in sequences for store in sequence._stores]
        inherited = [notice for sequence in sequences for notice in sequence.notices]
        files = [file for sequence in sequences for file in sequence.files]
        return cls(stores, [*notices, *inherited], files)

    @property
    def column_names(self) -> tuple[str, ...]:
        """Every column that any row has."""
        return tuple(dict.fromkeys(name for store in self._stores for name in store.column_names))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        position = range(len(self))[
            index
        ]  # counts a negative index from the end, and raises IndexError
        number = bisect.bisect_right(self._starts, position) - 1
        offset = position - self._starts[number]
        return self._stores[number].read(offset, offset + 1)[0]

    def __iter__(self) -> Iterator[PlacedRow]:
        for store in self._stores:
            for start in range(0, len(store), self.BATCH_ROWS):
                yield from store.read(start, min(start + self.BATCH_ROWS, len(store)))


class ObjectRows:
    """Rows that were given in Python. They may hold any object, so they stay as they are."""

    def __init__(self, rows: Iterable[PlacedRow]) -> None:
        self._rows = list(rows)
        self.column_names = list(dict.fromkeys(name for _, row in self._rows for name in row))

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        return [PlacedRow(place, copy.copy(row)) for place, row in self._rows[start:stop]]


class PackedRows:
    """Rows of plain values whose columns and types may differ, as those of JSON do, in one block of bytes.

    The bytes are pickles that this class wrote. They never come from a file.
    """

    def __init__(self, rows: Iterable[PlacedRow], name: str, folder: Path) -> None:
        """Each row's place starts with `name`, which is stored only once."""
        self._name = name
        self._folder = folder
        self._bytes = bytearray()
        self._offsets = array("q", [0])
        names: dict[str, Any] = {}
        for place, row in rows:
            self._bytes += pickle.dumps((place.removeprefix(name), dict(row)))
            self._offsets.append(len(self._bytes))
            names.update(row)
        self.column_names = list(names)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        rows = []
        for first, last in itertools.pairwise(self._offsets[start : stop + 1]):
            position, values = pickle.loads(self._bytes[first:last])
            row = Row(values)
            row.folder = self._folder
            rows.append(PlacedRow(self._name + position, row))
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
        return [self._store.read(index, index + 1)[0] for index in self._kept[start:stop]]
