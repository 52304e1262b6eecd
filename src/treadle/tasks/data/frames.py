"""Reads rows from pandas, which keeps the arrays and the nulls that Parquet gave nested values."""

from collections import defaultdict
from typing import Any

from treadle.tasks.data.limits import refuse_if_huge

# The types of `pandas.NA` and `pandas.NaT`, by name, so that pandas need not be imported.
MISSING_TYPES = ("NAType", "NaTType")


def records_of_frame(frame: Any, name: str) -> list[dict[Any, Any]]:
    """Return a table's rows as dictionaries of plain Python values."""
    records = []
    for number, record in enumerate(frame.to_dict("records"), 1):
        refuse_if_huge(record, f"{name}, row {number}")
        for column, value in record.items():
            if type(value).__name__ in MISSING_TYPES:
                record[column] = None
        records.append(_without_arrays(record))
    remove_added_nulls(records)
    return records


def _without_arrays(value: Any) -> Any:
    """Return a copy in which flat arrays are lists. Any other array may be an image, and stays."""
    if hasattr(value, "tolist") and getattr(value, "ndim", 1) <= 1:
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_arrays(item) for item in value]
    return value


def remove_added_nulls(records: list[dict[Any, Any]]) -> None:
    """Remove, in place, the nulls that Arrow added to nested objects. Columns keep their nulls."""
    for column in _values_by_key(records):
        groups = _objects_by_position(column)
        # Arrow gives all objects in one position the same keys. If any differ, the column came from
        # JSON, and someone wrote its nulls.
        if not all(map(_have_same_keys, groups)):
            continue
        for group in groups:
            for item in group:
                _remove_nulls(item)


def _have_same_keys(objects: list[dict[Any, Any]]) -> bool:
    return all(item.keys() == objects[0].keys() for item in objects)


def _remove_nulls(item: dict[Any, Any]) -> None:
    null_keys = [key for key, value in item.items() if value is None]
    for key in null_keys:
        del item[key]


def _values_by_key(objects: list[dict[Any, Any]]) -> list[list[Any]]:
    """Return, for each key that any object has, all the values under it."""
    values = defaultdict(list)
    for item in objects:
        for key, value in item.items():
            values[key].append(value)
    return list(values.values())


def _objects_by_position(values: list[Any]) -> list[list[dict[Any, Any]]]:
    """Return the objects in a column's values, at any depth, grouped as Arrow would type them."""
    objects = []
    list_items = []
    for value in values:
        if isinstance(value, dict):
            objects.append(value)
        elif isinstance(value, list):
            list_items += value
    groups = []
    if objects:
        groups.append(objects)
    for inner_values in _values_by_key(objects):
        groups += _objects_by_position(inner_values)
    if list_items:
        groups += _objects_by_position(list_items)
    return groups
