"""The values that cross between the two processes as copies, each taken apart into simpler ones.

The receiver builds a value with the constructor that this file names, so a copy always compares
and calculates as its real type does. Only exact types are copied: a subclass may behave otherwise.
"""

import abc
import importlib
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from .containers import CONTAINERS


class Copier(NamedTuple):
    parts: Callable[[Any], list[Any]]
    build: Callable[..., Any] = lambda kind, *parts: kind(*parts)


def _attributes(*names: str) -> Callable[[Any], list[Any]]:
    return lambda value: [getattr(value, name) for name in names]


def _with_fold(kind: Any, *parts: Any) -> Any:
    return kind(*parts[:-1], fold=parts[-1])


DAY = ("year", "month", "day")
TIME_OF_DAY = ("hour", "minute", "second", "microsecond", "tzinfo", "fold")
FROM_ITEMS = Copier(list, lambda kind, *items: kind(items))
FROM_TEXT = Copier(lambda value: [str(value)])
FROM_HEX = Copier(lambda value: [value.hex()], lambda kind, digits: kind.fromhex(digits))
PANDAS_VALUES = Copier(
    lambda value: [value.tolist(), str(value.dtype), value.name],
    lambda kind, items, dtype, name: kind(items, dtype=dtype, name=name),
)

# By package and name, so that a package is imported only if one of its values crosses.
COPIERS = {
    "builtins.tuple": FROM_ITEMS,
    "builtins.frozenset": FROM_ITEMS,
    "builtins.bytes": FROM_HEX,
    "builtins.complex": Copier(_attributes("real", "imag")),
    "builtins.range": Copier(_attributes("start", "stop", "step")),
    "builtins.slice": Copier(_attributes("start", "stop", "step")),
    "datetime.date": Copier(_attributes(*DAY)),
    "datetime.time": Copier(_attributes(*TIME_OF_DAY), _with_fold),
    "datetime.datetime": Copier(_attributes(*DAY, *TIME_OF_DAY), _with_fold),
    "datetime.timedelta": Copier(_attributes("days", "seconds", "microseconds")),
    "datetime.timezone": Copier(lambda zone: list(zone.__getinitargs__())),
    "zoneinfo.ZoneInfo": Copier(_attributes("key")),
    "decimal.Decimal": FROM_TEXT,
    "fractions.Fraction": Copier(_attributes("numerator", "denominator")),
    "uuid.UUID": FROM_TEXT,
    "re.Pattern": Copier(
        _attributes("pattern", "flags"), lambda _, *parts: sys.modules["re"].compile(*parts)
    ),
    **{f"pathlib.{name}": FROM_TEXT for name in ("PosixPath", "PurePosixPath", "PureWindowsPath")},
    **{
        f"ipaddress.IPv{version}{name}": FROM_TEXT
        for version in "46"
        for name in ("Address", "Network")
    },
    "pandas.Timestamp": Copier(
        lambda time: [time.isoformat(), time.tzinfo, time.unit],
        lambda kind, text, zone, unit: kind(text, tz=zone).as_unit(unit),
    ),
    "pandas.Timedelta": Copier(lambda span: [span.to_timedelta64()]),
    "pandas.Index": PANDAS_VALUES,
    "pandas.DatetimeIndex": Copier(
        lambda index: [index.tolist(), str(index.dtype), index.name, index.freqstr],
        lambda kind, items, dtype, name, step: kind(items, dtype=dtype, name=name, freq=step),
    ),
    "pandas.RangeIndex": Copier(
        _attributes("start", "stop", "step", "name"),
        lambda kind, *parts: kind(*parts[:3], name=parts[3]),
    ),
    "pandas.MultiIndex": Copier(
        lambda index: [index.tolist(), list(index.names)],
        lambda kind, items, names: kind.from_tuples(items, names=names),
    ),
}

# The classes that the solution may name, besides exceptions. None of them runs a text or opens a file when it is made.
HARMLESS_CLASSES = {
    *COPIERS,
    *CONTAINERS,
    *(f"builtins.{name}" for name in ("int", "float", "str", "bool", "object", "type")),
    *(f"enum.{name}" for name in ("Enum", "IntEnum", "StrEnum", "Flag", "IntFlag")),
    *(f"collections.{name}" for name in ("UserDict", "UserList", "UserString", "ChainMap")),
    "pathlib.Path",
}
# Objects that are compared by identity.
CONSTANTS = {
    "builtins": ("NotImplemented", "Ellipsis"),
    "dataclasses": ("MISSING", "_FIELD"),
    "pandas": ("NA", "NaT"),
}


def class_name(kind: type) -> str:
    """Return a name such as "pathlib.Path" for a class that its package offers, or else an empty text."""
    module = str(kind.__module__)
    for place in (module.partition(".")[0], module):
        if getattr(sys.modules.get(place), kind.__name__, None) is kind:
            return f"{place}.{kind.__name__}"
    return ""


def is_nameable(kind: type) -> bool:
    """Say whether both processes have this class, and the solution may refer to it."""
    name = class_name(kind)
    package = name.partition(".")[0]
    if issubclass(kind, BaseException):
        # With unittest's exceptions a solution could skip a test.
        return package in {*sys.stdlib_module_names, "numpy", "pandas"} - {"unittest"}
    return name in HARMLESS_CLASSES or _is_numpy_scalar(kind)


def named_class(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    kind = getattr(named_module(module), attribute)
    if not (isinstance(kind, type) and is_nameable(kind)):
        raise ValueError(f"{name} may not cross")
    return kind


def named_module(name: str, libraries: Iterable[str] = ()) -> Any:
    """Return a well-known module, or None. Importing a module such as `unittest.__main__` would run a program."""
    if (
        name.partition(".")[0] in {*sys.stdlib_module_names, "numpy", "pandas", *libraries}
        and "__" not in name
    ):
        return importlib.import_module(name)
    return None


def library_class(module: str, name: str) -> type | None:
    """Return this process's own class of that name, if its module is loaded here too."""
    if module == "builtins":
        return {"generator": types.GeneratorType, "async_generator": types.AsyncGeneratorType}.get(
            name
        )
    if module in ("__main__", "solution") or module not in sys.modules:
        return None
    kind: Any = vars(sys.modules[module]).get(name)
    if type(kind) not in (type, abc.ABCMeta):
        return None
    # With a test runner's exceptions a solution could skip a test. The module that names one need not be its home.
    homes = {str(ancestor.__module__).partition(".")[0] for ancestor in kind.__mro__}
    return None if homes & {"unittest", "pytest", "_pytest"} else kind


def constant_name(value: Any) -> list[str] | None:
    for module, names in CONSTANTS.items():
        for name in names:
            if module in sys.modules and getattr(sys.modules[module], name, None) is value:
                return [module, name]
    return None


def named_constant(module: str, name: str) -> Any:
    if name not in CONSTANTS[module]:
        raise ValueError(f"{name} may not cross")
    return getattr(importlib.import_module(module), name)


def copier_for(kind: type) -> Copier | None:
    """Return how to copy a value that cannot change, or None if its type is not copied."""
    if issubclass(kind, BaseException) and is_nameable(kind):
        return Copier(_exception_parts, _exception)
    if _is_numpy_scalar(kind):
        return Copier(lambda number: [number.dtype.str, number.tobytes()], _numpy_scalar)
    return COPIERS.get(class_name(kind))


def _is_numpy_scalar(kind: type) -> bool:
    numpy = sys.modules.get("numpy")
    if numpy is None or not class_name(kind).startswith("numpy."):
        return False
    return issubclass(kind, numpy.generic) and not issubclass(kind, numpy.void | numpy.object_)


def _numpy_scalar(kind: Any, dtype: str, content: bytes) -> Any:
    if not content:
        return kind()
    return sys.modules["numpy"].frombuffer(content, dtype)[0]  # which refuses arrays of objects


def _exception_parts(error: BaseException) -> list[Any]:
    arguments = error.__reduce__()[1]
    return [arguments, dict(vars(error)), error.__cause__]


def _exception(
    kind: Any, arguments: tuple[Any, ...], attributes: dict[str, Any], cause: Any
) -> BaseException:
    try:
        error = kind(*arguments)
    except TypeError:  # its constructor takes other arguments than it keeps
        error = kind.__new__(kind, *arguments)
    vars(error).update(attributes)
    error.__cause__ = cause
    return error
