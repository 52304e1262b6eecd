"""The classes, modules and constants that a message may refer to by name.

The receiver looks a name up in its own process. The solution writes half of the messages, so
nothing may be allowed here that would let it run code in the tests' process, or skip a test.
"""

import abc
import importlib
import sys
import types
from collections.abc import Collection
from typing import Any

from .containers import CONTAINERS
from .values import VALUES

TRUSTED_PACKAGES = {*sys.stdlib_module_names, "numpy", "pandas"}
# With the exceptions of these packages, a solution could skip a test.
TEST_FRAMEWORKS = {"unittest", "pytest", "_pytest"}

# These are allowed besides exceptions. None of them runs a string or opens a file when it is made.
HARMLESS_CLASSES = {
    *VALUES,
    *CONTAINERS,
    *(f"builtins.{name}" for name in ("int", "float", "str", "bool", "object", "type")),
    *(f"enum.{name}" for name in ("Enum", "IntEnum", "StrEnum", "Flag", "IntFlag")),
    *(f"collections.{name}" for name in ("UserDict", "UserList", "UserString", "ChainMap")),
    "pathlib.Path",
}
# These objects are compared by identity, so neither a copy nor a proxy would do.
CONSTANTS = (
    "builtins.NotImplemented",
    "builtins.Ellipsis",
    "dataclasses.MISSING",
    # `dataclasses.asdict` looks for this marker in the fields of a proxy. It has no public name.
    "dataclasses._FIELD",
    "pandas.NA",
    "pandas.NaT",
)
# These classes belong to `builtins`, but cannot be looked up there.
GENERATOR_CLASSES = {"generator": types.GeneratorType, "async_generator": types.AsyncGeneratorType}


def package_of(dotted_name: Any) -> str:
    """Return "numpy" for "numpy.linalg". A class's `__module__` need not be a string."""
    return str(dotted_name).partition(".")[0]


def public_name(cls: type) -> str:
    """Return a name such as "pathlib.Path", or "" if the class cannot be found under its name."""
    module = str(cls.__module__)
    for location in (package_of(module), module):
        if getattr(sys.modules.get(location), cls.__name__, None) is cls:
            return f"{location}.{cls.__name__}"
    return ""


def is_allowed_class(cls: type) -> bool:
    """Say whether both processes have this class, and a message may name it."""
    name = public_name(cls)
    if issubclass(cls, BaseException):
        package = package_of(name)
        return package in TRUSTED_PACKAGES and package not in TEST_FRAMEWORKS
    return name in HARMLESS_CLASSES or is_numpy_scalar(cls)


def is_numpy_scalar(cls: type) -> bool:
    """Say whether this is a NumPy type such as `float32`, which cannot hold Python objects."""
    numpy = sys.modules.get("numpy")
    if numpy is None or not public_name(cls).startswith("numpy."):
        return False
    return issubclass(cls, numpy.generic) and not issubclass(cls, numpy.void | numpy.object_)


def resolve_class(name: str) -> Any:
    """Return the class with this public name. Raise ValueError if it is not allowed."""
    module, _, attribute = name.rpartition(".")
    cls = getattr(resolve_module(module), attribute)
    if not isinstance(cls, type) or not is_allowed_class(cls):
        raise ValueError(f"{name} may not cross")
    return cls


def resolve_module(name: str, libraries: Collection[str] = ()) -> Any:
    """Import a module of a trusted package or of the tests' libraries. Return None for others."""
    package = package_of(name)
    if package not in TRUSTED_PACKAGES and package not in libraries:
        return None
    # Importing a module such as `unittest.__main__` would run a program.
    if "__" in name:
        return None
    return importlib.import_module(name)


def local_class(module: str, name: str) -> type | None:
    """Return this process's own version of a library's class, if its module is loaded here too."""
    if module == "builtins":
        return GENERATOR_CLASSES.get(name)
    if module in ("__main__", "solution") or module not in sys.modules:
        return None
    cls: Any = vars(sys.modules[module]).get(name)
    if type(cls) not in (type, abc.ABCMeta):
        return None
    # The module that has a name for a class need not be the one that defines it.
    defining_packages = {package_of(ancestor.__module__) for ancestor in cls.__mro__}
    if defining_packages & TEST_FRAMEWORKS:
        return None
    return cls


def constant_name(value: Any) -> str | None:
    """Return the value's name if it is one of the `CONSTANTS`."""
    for name in CONSTANTS:
        module, _, attribute = name.partition(".")
        if module in sys.modules and getattr(sys.modules[module], attribute, None) is value:
            return name
    return None


def resolve_constant(name: str) -> Any:
    """Return the constant with this name. Raise ValueError if it is not allowed."""
    if name not in CONSTANTS:
        raise ValueError(f"{name} may not cross")
    module, _, attribute = name.partition(".")
    return getattr(importlib.import_module(module), attribute)
