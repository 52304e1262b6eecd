"""Values that can change, such as lists. Each process has a copy, and a change to one is repeated on the other."""

import importlib
from collections.abc import Callable
from itertools import chain
from operator import is_
from typing import Any, NamedTuple


class Container(NamedTuple):
    """How to copy one type. A copy is made empty and then filled, so that it can contain itself."""

    contents: Callable[[Any], list[Any]]
    fill: Callable[[Any, list[Any]], None]
    shape: Callable[[Any], list[Any]] = lambda value: []  # what its constructor needs
    empty: Callable[..., Any] = lambda kind, *shape: kind(*shape)
    state: Callable[[Any], list[Any]] | None = (
        None  # to notice a change by, where `contents` will not do
    )

    def snapshot(self, value: Any) -> list[Any]:
        return (self.state or self.contents)(value)

    def has_changed(self, value: Any, snapshot: list[Any]) -> bool:
        now = self.snapshot(value)
        if self.state:
            return now != snapshot
        return len(now) != len(snapshot) or not all(map(is_, now, snapshot))


def _fill_sequence(sequence: Any, items: list[Any]) -> None:
    del sequence[:]
    sequence.extend(items)


def _fill_deque(queue: Any, items: list[Any]) -> None:
    queue.clear()
    queue.extend(items)


def _fill_set(members: set[Any], items: list[Any]) -> None:
    members.clear()
    members.update(items)


def _keys_and_values(mapping: Any) -> list[Any]:
    return list(chain.from_iterable(mapping.items()))


def _fill_mapping(mapping: Any, items: list[Any]) -> None:
    mapping.clear()
    for key, value in zip(items[::2], items[1::2], strict=True):
        mapping[key] = value


def _array_contents(array: Any) -> list[Any]:
    return list(array.flat) if array.dtype.hasobject else [array.tobytes()]


def _fill_array(array: Any, items: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, item in enumerate(items):
            array.flat[index] = item
    elif array.size:
        array.flat = importlib.import_module("numpy").frombuffer(items[0], array.dtype)


def _empty_array(_: Any, shape: tuple[int, ...], dtype: Any) -> Any:
    return importlib.import_module("numpy").zeros(shape, dtype)


def _column(series: Any) -> list[Any]:
    """The categories of a categorical column are not in its type's name."""
    if str(series.dtype) == "category":
        return [series.tolist(), (series.cat.categories, series.cat.ordered)]
    return [series.tolist(), str(series.dtype)]


def _series(items: list[Any], dtype: Any) -> Any:
    pandas = importlib.import_module("pandas")
    return pandas.Series(
        items, dtype=dtype if isinstance(dtype, str) else pandas.CategoricalDtype(*dtype)
    )


def _fill_series(series: Any, contents: list[Any]) -> None:
    index, name, column = contents
    series.__init__(_series(*column).set_axis(index), name=name)


def _frame_contents(frame: Any) -> list[Any]:
    return [frame.index, frame.columns, *(_column(series) for _, series in frame.items())]


def _fill_frame(frame: Any, contents: list[Any]) -> None:
    index, names, *columns = contents
    frame.__init__(
        {place: _series(*column) for place, column in enumerate(columns)}, index=range(len(index))
    )
    frame.index = index
    frame.columns = names


def _table_state(table: Any) -> list[Any]:
    return [table.to_csv(), str(table.dtypes)]


MAPPING = Container(_keys_and_values, _fill_mapping)
ATTRIBUTES = Container(
    lambda value: _keys_and_values(vars(value)),
    lambda value, items: _fill_mapping(vars(value), items),
    empty=lambda kind: kind.__new__(kind),
)
CONTAINERS = {
    "builtins.list": Container(list, _fill_sequence),
    "builtins.bytearray": Container(list, _fill_sequence),
    "builtins.set": Container(list, _fill_set),
    "builtins.dict": MAPPING,
    "collections.Counter": MAPPING,
    "collections.OrderedDict": MAPPING,
    "collections.defaultdict": MAPPING._replace(shape=lambda mapping: [mapping.default_factory]),
    "collections.deque": Container(list, _fill_deque, lambda queue: [(), queue.maxlen]),
    "types.SimpleNamespace": ATTRIBUTES,
    "array.array": Container(list, _fill_sequence, lambda array: [array.typecode], state=list),
    "numpy.ndarray": Container(
        _array_contents,
        _fill_array,
        lambda array: [array.shape, array.dtype.descr if array.dtype.names else array.dtype.str],
        _empty_array,
        state=lambda array: [array.tobytes()],
    ),
    "pandas.Series": Container(
        lambda series: [series.index, series.name, _column(series)],
        _fill_series,
        state=_table_state,
    ),
    "pandas.DataFrame": Container(_frame_contents, _fill_frame, state=_table_state),
}
