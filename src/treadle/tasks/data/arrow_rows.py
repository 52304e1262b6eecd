"""Reads rows from Parquet files, Arrow tables and `datasets`.

Arrow gives all objects of a column the same keys, and fills those that an object lacked with null.
These nulls are no content, and are removed. A null in a list, in a map or in JSON text was written
by someone, and stays.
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
    """Read a whole Parquet file, unless it would not fit in memory."""
    try:
        metadata = pyarrow.parquet.read_metadata(path)
        row_groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
        refuse_unless_fitting(path, sum(group.total_byte_size for group in row_groups))
        return pyarrow.parquet.read_table(path)
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a readable Parquet file: {error}") from None


def copy_to_memory(table: pyarrow.Table) -> pyarrow.Table:
    """Copy a table. `datasets` maps its files, so that a change to one would reach a live run."""
    batches = [batch.take(np.arange(len(batch))) for batch in table.to_batches()]
    return pyarrow.Table.from_batches(batches, table.schema)


class ArrowRows:
    """A `RowStore` over an Arrow table."""

    def __init__(
        self, table: pyarrow.Table, name: str, folder: Path = Path(), features: Any = None
    ) -> None:
        """`features` are those of a `datasets.Dataset`, which decode its images."""
        self._table = table
        self._name = name
        self._folder = folder
        self._features = features
        self._types = dict(zip(table.column_names, table.schema.types, strict=True))
        # The names are spelt as they will be in each row.
        self.column_names = list(as_row(self._types, name).row)

    def __len__(self) -> int:
        return self._table.num_rows

    def read(self, start: int, stop: int) -> list[PlacedRow]:
        """Build the rows from `start` up to `stop`."""
        records = self._table.slice(start, stop - start).to_pylist()
        rows = []
        for number, record in enumerate(records, start + 1):
            place = f"{self._name}, row {number}"
            try:
                placed = as_row(self._decode(record), place)
            except (ValueError, OSError, RecursionError) as error:
                raise UserError(
                    f"{place} cannot be read: {error}. Mend or remove the row."
                ) from None
            placed.row.folder = self._folder
            rows.append(placed)
        return rows

    def _decode(self, record: dict[str, Any]) -> dict[str, Any]:
        has_features = self._features is not None
        if has_features:
            record = self._features.decode_example(record)
        return {
            name: _as_written(record[name], arrow_type, is_json_parsed=has_features)
            for name, arrow_type in self._types.items()
        }


def without_added_nulls(record: dict[str, Any], schema: pyarrow.Schema) -> dict[str, Any]:
    """Return a record of an Arrow table as it was before it was given the table's types."""
    return {
        field.name: _as_written(record[field.name], field.type, is_json_parsed=False)
        for field in schema
    }


def _as_written(value: Any, arrow_type: Any, is_json_parsed: bool) -> Any:
    """Return a value as it was before it was given its Arrow type."""
    if getattr(arrow_type, "extension_name", None) == "arrow.json":
        if is_json_parsed or value is None:
            return value
        return json.loads(value)
    if isinstance(value, dict) and pyarrow.types.is_struct(arrow_type):
        written = {}
        for field in arrow_type:
            if value.get(field.name) is not None:
                written[field.name] = _as_written(value[field.name], field.type, is_json_parsed)
        return written
    if not isinstance(value, list):
        return value
    if pyarrow.types.is_map(arrow_type):
        return {key: _as_written(item, arrow_type.item_type, is_json_parsed) for key, item in value}
    if pyarrow.types.is_nested(arrow_type) and hasattr(arrow_type, "value_type"):
        return [_as_written(item, arrow_type.value_type, is_json_parsed) for item in value]
    return value
