"""Rows from Parquet files, Arrow tables and `datasets`.

Arrow gives all objects of a column the same keys, and fills those that an object lacked with null. These nulls are no
content, and are removed. A null in a list, in a map or in JSON text was written by someone, and stays.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from treadle.errors import UserError
from treadle.tasks.data.limits import refuse_unless_fitting
from treadle.tasks.data.rows import PlacedRow, as_row


def read_parquet(path: Path) -> pyarrow.Table:
    try:
        facts = pyarrow.parquet.read_metadata(path)
        sizes = [facts.row_group(number).total_byte_size for number in range(facts.num_row_groups)]
        refuse_unless_fitting(path, sum(sizes))
        return pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def own_copy(table: pyarrow.Table) -> pyarrow.Table:
    """`datasets` maps its files into memory, so that a change to one would reach a running job."""
    batches = [batch.take(np.arange(len(batch))) for batch in table.to_batches()]
    return pyarrow.Table.from_batches(batches, table.schema)


class ArrowRows:
    """A `RowStore` over an Arrow table. `features` are those of a `datasets.Dataset`, which decode its images."""

    def __init__(
        self, table: pyarrow.Table, name: str, folder: Path = Path(), features: Any = None
    ) -> None:
        self.table = table
        self._name = name
        self._folder = folder
        self._features = features
        self._types = dict(zip(table.column_names, table.schema.types, strict=True))
        self.column_names = list(as_row(self._types, name).row)

    def __len__(self) -> int:
        return self.table.num_rows

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        rows = []
        for number, values in enumerate(
            self.table.slice(start, stop - start).to_pylist(), start + 1
        ):
            place = f"{self._name}, row {number}"
            try:
                placed = as_row(self._content(values), place)
            except (ValueError, OSError, RecursionError) as error:
                raise UserError(
                    f"{place} cannot be read: {error}. Mend or remove the row."
                ) from None
            placed.row.folder = self._folder
            rows.append(placed)
        return rows

    def _content(self, values: dict[str, Any]) -> dict[str, Any]:
        is_decoded = self._features is not None
        if is_decoded:
            values = self._features.decode_example(values)
        return {
            name: _as_written(values[name], kind, is_decoded) for name, kind in self._types.items()
        }


def _as_written(value: Any, kind: Any, is_decoded: bool) -> Any:
    """The value before it was given the Arrow type `kind`. `is_decoded` says that JSON text is already parsed."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return value if is_decoded or value is None else json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(kind):
        present = [field for field in kind if value.get(field.name) is not None]
        return {
            field.name: _as_written(value[field.name], field.type, is_decoded) for field in present
        }
    if isinstance(value, list) and pyarrow.types.is_map(kind):
        return {key: _as_written(item, kind.item_type, is_decoded) for key, item in value}
    if isinstance(value, list) and pyarrow.types.is_nested(kind) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type, is_decoded) for item in value]
    return value
