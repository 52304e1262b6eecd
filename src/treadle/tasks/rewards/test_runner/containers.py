"""How to copy the values that can change, such as lists.

Each process has a copy, and a change to one is repeated on the other. NumPy and pandas are slow to
import and optional, so they are imported only when one of their values is sent.
"""

import importlib
import operator
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple


class ContainerCopier(NamedTuple):
    """How to copy one type. A copy is made empty and then filled, so that it can contain itself."""

    contents: Callable[[Any], list[Any]]
    fill: Callable[[Any, list[Any]], None]
    constructor_arguments: Callable[[Any], list[Any]] = lambda container: []
    make_empty: Callable[..., Any] = lambda cls, *arguments: cls(*arguments)
    # A change is usually noticed by the identities of the contents. A type that makes new objects
    # whenever it is read, as an array does, needs a fingerprint, which is compared by equality.
    fingerprint: Callable[[Any], list[Any]] | None = None

    def snapshot(self, container: Any) -> list[Any]:
        """Return what `has_changed` needs to know of the container's present state."""
        if self.fingerprint is not None:
            return self.fingerprint(container)
        return self.contents(container)

    def has_changed(self, container: Any, snapshot: list[Any]) -> bool:
        """Say whether the container has changed since the snapshot was taken."""
        current = self.snapshot(container)
        if self.fingerprint is not None:
            return current != snapshot
        return len(current) != len(snapshot) or not all(map(operator.is_, current, snapshot))


def plain_classes(namespace: dict[str, Any]) -> dict[str, type]:
    """Return a module's classes that keep all their state in attributes, as a `ListNode` does.

    `FROM_ATTRIBUTES` can copy their instances.
    """
    classes = {}
    for name, value in namespace.items():
        is_defined_here = type(value) is type and value.__module__ == namespace["__name__"]
        if is_defined_here and value.__bases__ == (object,) and "__slots__" not in vars(value):
            classes[name] = value
    return classes


def _fill_sequence(sequence: Any, items: list[Any]) -> None:
    del sequence[:]
    sequence.extend(items)


def _fill_deque(queue: Any, items: list[Any]) -> None:
    queue.clear()
    queue.extend(items)


def _fill_set(members: set[Any], items: list[Any]) -> None:
    members.clear()
    members.update(items)


def _mapping_contents(mapping: Any) -> list[Any]:
    """Return a flat list in which keys and values alternate."""
    return list(chain.from_iterable(mapping.items()))


def _fill_mapping(mapping: Any, items: list[Any]) -> None:
    mapping.clear()
    for key, value in zip(items[::2], items[1::2], strict=True):
        mapping[key] = value


def _array_arguments(array: Any) -> list[Any]:
    if array.dtype.names:
        return [array.shape, array.dtype.descr]
    return [array.shape, array.dtype.str]


def _empty_array(_: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return importlib.import_module("numpy").zeros(shape, dtype)


def _array_contents(array: Any) -> list[Any]:
    if array.dtype.hasobject:
        return list(array.flat)
    return [array.tobytes()]


def _fill_array(array: Any, items: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array.flat = importlib.import_module("numpy").frombuffer(items[0], array.dtype)


def _column_parts(series: Any) -> list[Any]:
    """Return the items and the type of a pandas column."""
    if str(series.dtype) == "category":
        # The type's name does not tell the categories.
        return [series.tolist(), (series.cat.categories, series.cat.ordered)]
    return [series.tolist(), str(series.dtype)]


def _build_column(items: list[Any], dtype: Any) -> Any:
    pandas = importlib.import_module("pandas")
    if not isinstance(dtype, str):
        dtype = pandas.CategoricalDtype(*dtype)
    return pandas.Series(items, dtype=dtype)


def _series_contents(series: Any) -> list[Any]:
    return [series.index, series.name, _column_parts(series)]


def _fill_series(series: Any, contents: list[Any]) -> None:
    index, name, column = contents
    series.__init__(_build_column(*column).set_axis(index), name=name)


def _frame_contents(frame: Any) -> list[Any]:
    columns = [_column_parts(series) for _, series in frame.items()]
    return [frame.index, frame.columns, *columns]


def _fill_frame(frame: Any, contents: list[Any]) -> None:
    index, names, *columns = contents
    # Names and labels may repeat, so the frame is built by position and labelled afterwards.
    by_position = {position: _build_column(*column) for position, column in enumerate(columns)}
    frame.__init__(by_position, index=range(len(index)))
    frame.index = index
    frame.columns = names


def _table_fingerprint(table: Any) -> list[Any]:
    return [table.to_csv(), str(table.dtypes)]


MAPPING = ContainerCopier(_mapping_contents, _fill_mapping)
FROM_ATTRIBUTES = ContainerCopier(
    contents=lambda instance: _mapping_contents(vars(instance)),
    fill=lambda instance, items: _fill_mapping(vars(instance), items),
    make_empty=lambda cls: cls.__new__(cls),
)
CONTAINERS = {
    "builtins.list": ContainerCopier(list, _fill_sequence),
    "builtins.bytearray": ContainerCopier(list, _fill_sequence),
    "builtins.set": ContainerCopier(list, _fill_set),
    "builtins.dict": MAPPING,
    "collections.Counter": MAPPING,
    "collections.OrderedDict": MAPPING,
    "collections.defaultdict": ContainerCopier(
        contents=_mapping_contents,
        fill=_fill_mapping,
        constructor_arguments=lambda mapping: [mapping.default_factory],
    ),
    "collections.deque": ContainerCopier(
        contents=list,
        fill=_fill_deque,
        constructor_arguments=lambda queue: [(), queue.maxlen],
    ),
    "types.SimpleNamespace": FROM_ATTRIBUTES,
    "array.array": ContainerCopier(
        contents=list,
        fill=_fill_sequence,
        constructor_arguments=lambda array: [array.typecode],
        fingerprint=list,
    ),
    "numpy.ndarray": ContainerCopier(
        contents=_array_contents,
        fill=_fill_array,
        constructor_arguments=_array_arguments,
        make_empty=_empty_array,
        fingerprint=lambda array: [array.tobytes()],
    ),
    "pandas.Series": ContainerCopier(
        contents=_series_contents,
        fill=_fill_series,
        fingerprint=_table_fingerprint,
    ),
    "pandas.DataFrame": ContainerCopier(
        contents=_frame_contents,
        fill=_fill_frame,
        fingerprint=_table_fingerprint,
    ),
}
