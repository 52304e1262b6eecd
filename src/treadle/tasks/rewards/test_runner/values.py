"""How to copy the values that cannot change, by taking each apart into simpler ones.

The receiver builds a value with the constructor that this file names, so a copy always compares
and calculates as its real type does. Only exact types are copied: a subclass may behave otherwise.
"""

import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple


def _construct(cls: Any, *parts: Any) -> Any:
    return cls(*parts)


class ValueCopier(NamedTuple):
    """How to copy one type: `build(cls, *parts(value))` equals the value."""

    parts: Callable[[Any], list[Any]]
    build: Callable[..., Any] = _construct


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    """Return a function that lists these attributes of a value."""

    def _parts(value: Any) -> list[Any]:
        return [getattr(value, name) for name in names]

    return _parts


def _build_time(cls: Any, *parts: Any) -> Any:
    *positional, fold = parts
    return cls(*positional, fold=fold)


def _build_pattern(_: Any, pattern: str | bytes, flags: int) -> Any:
    return re.compile(pattern, flags)


def _build_range_index(cls: Any, start: int, stop: int, step: int, name: Any) -> Any:
    return cls(start, stop, step, name=name)


def _build_numpy_scalar(cls: Any, dtype: str, content: bytes) -> Any:
    if not content:
        return cls()
    # `frombuffer` refuses arrays of objects, so the bytes cannot be taken for an address.
    return sys.modules["numpy"].frombuffer(content, dtype)[0]


def _exception_parts(error: BaseException) -> list[Any]:
    constructor_arguments = error.__reduce__()[1]
    return [constructor_arguments, dict(vars(error)), error.__cause__]


def _build_exception(
    cls: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], cause: Any
) -> BaseException:
    try:
        error = cls(*arguments)
    except TypeError:
        # Its constructor takes other arguments than those that it keeps.
        error = cls.__new__(cls, *arguments)
    vars(error).update(attributes)
    error.__cause__ = cause
    return error


DATE_FIELDS = ("year", "month", "day")
TIME_FIELDS = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")

FROM_ITEMS = ValueCopier(parts=list, build=lambda cls, *items: cls(items))
FROM_TEXT = ValueCopier(parts=lambda value: [str(value)])

# These two serve whole families of types.
EXCEPTION = ValueCopier(_exception_parts, _build_exception)
NUMPY_SCALAR = ValueCopier(
    parts=lambda number: [number.dtype.str, number.tobytes()],
    build=_build_numpy_scalar,
)

# The keys are names and not types, so that a package is imported only if one of its values is sent.
VALUES = {
    "builtins.tuple": FROM_ITEMS,
    "builtins.frozenset": FROM_ITEMS,
    "builtins.bytes": ValueCopier(
        parts=lambda content: [content.hex()],
        build=lambda cls, digits: cls.fromhex(digits),
    ),
    "builtins.complex": ValueCopier(_attributes("real", "imag")),
    "builtins.range": ValueCopier(_attributes("start", "stop", "step")),
    "builtins.slice": ValueCopier(_attributes("start", "stop", "step")),
    "datetime.date": ValueCopier(_attributes(*DATE_FIELDS)),
    "datetime.time": ValueCopier(_attributes(*TIME_FIELDS), _build_time),
    "datetime.datetime": ValueCopier(_attributes(*DATE_FIELDS, *TIME_FIELDS), _build_time),
    "datetime.timedelta": ValueCopier(_attributes("days", "seconds", "microseconds")),
    "datetime.timezone": ValueCopier(parts=lambda zone: list(zone.__getinitargs__())),
    "zoneinfo.ZoneInfo": ValueCopier(_attributes("key")),
    "decimal.Decimal": FROM_TEXT,
    "fractions.Fraction": ValueCopier(_attributes("numerator", "denominator")),
    "uuid.UUID": FROM_TEXT,
    "re.Pattern": ValueCopier(_attributes("pattern", "flags"), _build_pattern),
    "pathlib.PosixPath": FROM_TEXT,
    "pathlib.PurePosixPath": FROM_TEXT,
    "pathlib.PureWindowsPath": FROM_TEXT,
    "ipaddress.IPv4Address": FROM_TEXT,
    "ipaddress.IPv4Network": FROM_TEXT,
    "ipaddress.IPv6Address": FROM_TEXT,
    "ipaddress.IPv6Network": FROM_TEXT,
    "pandas.Timestamp": ValueCopier(
        parts=lambda time: [time.isoformat(), time.tzinfo, time.unit],
        build=lambda cls, text, zone, unit: cls(text, tz=zone).as_unit(unit),
    ),
    "pandas.Timedelta": ValueCopier(parts=lambda span: [span.to_timedelta64()]),
    "pandas.Index": ValueCopier(
        parts=lambda index: [index.tolist(), str(index.dtype), index.name],
        build=lambda cls, items, dtype, name: cls(items, dtype=dtype, name=name),
    ),
    "pandas.DatetimeIndex": ValueCopier(
        parts=lambda index: [index.tolist(), str(index.dtype), index.name, index.freqstr],
        build=lambda cls, items, dtype, name, freq: cls(items, dtype=dtype, name=name, freq=freq),
    ),
    "pandas.RangeIndex": ValueCopier(
        parts=_attributes("start", "stop", "step", "name"),
        build=_build_range_index,
    ),
    "pandas.MultiIndex": ValueCopier(
        parts=lambda index: [index.tolist(), list(index.names)],
        build=lambda cls, items, names: cls.from_tuples(items, names=names),
    ),
}
