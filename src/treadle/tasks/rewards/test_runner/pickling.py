"""Copies the values of the libraries that the tests import, such as a SymPy expression or a URL.

Such a value is of no use as a proxy, since its library expects the real thing, and only pickle
knows how to copy them all. Unpickling can call whatever it may name, so here it may name nothing
outside those libraries.
"""

import enum
import io
import pickle
import sys
from typing import Any

from .allowlist import package_of, public_name
from .containers import CONTAINERS
from .values import VALUES

# Their objects equal everything, run other code, or must see the other process's changes.
NEVER_PICKLED_PACKAGES = {
    "solution",
    "builtins",
    "pytest",
    "_pytest",
    "unittest",
    "mock",
    "types",
    "typing",
    "collections",
}
# The values of the libraries are made of these.
BASIC_CLASSES = {
    *VALUES,
    *CONTAINERS,
    "builtins.object",
    "builtins.int",
    "builtins.float",
    "numpy.dtype",
}
# NumPy's pickles name these functions.
NUMPY_BUILDERS = ("_reconstruct", "_frombuffer", "scalar")


class LibraryPickler:
    """Pickles the values of the given packages, as hexadecimal text."""

    def __init__(self, packages: list[str]) -> None:
        self.packages = set(packages) - NEVER_PICKLED_PACKAGES

    def dumps(self, value: Any) -> str | None:
        """Return the pickled value, or None if the other process could not build it."""
        if not _is_value_class(type(value), self.packages):
            return None
        try:
            text = pickle.dumps(value).hex()
            self.loads(text)
        except Exception:
            return None
        return text

    def loads(self, text: str) -> Any:
        """Return the value. Raise UnpicklingError if it names what is not allowed."""
        return _RestrictedUnpickler(bytes.fromhex(text), self.packages).load()


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that finds only basic classes, and what belongs to the given packages."""

    def __init__(self, content: bytes, packages: set[str]) -> None:
        super().__init__(io.BytesIO(content))
        self._packages = packages

    def find_class(self, module: str, name: str) -> Any:
        """Return the class or function that a pickle names, if it is allowed."""
        # This is how Python 3.11 pickles the member of an enumeration.
        if module == "builtins" and name == "getattr":
            return _enum_member

        may_import = package_of(module) in self._packages or module in sys.modules
        if may_import and "__" not in module and "." not in name:
            candidate = super().find_class(module, name)
            if self._is_allowed(candidate, module, name):
                return candidate
        raise pickle.UnpicklingError(f"{module}.{name} may not cross")

    def _is_allowed(self, candidate: Any, module: str, name: str) -> bool:
        is_class = isinstance(candidate, type)
        if is_class and public_name(candidate) in BASIC_CLASSES:
            return True
        if is_class and _is_value_class(candidate, self._packages):
            return True
        if package_of(module) == "numpy" and name in NUMPY_BUILDERS:
            return True

        defining_package = package_of(getattr(candidate, "__module__", ""))
        if defining_package not in self._packages or defining_package in sys.stdlib_module_names:
            return False
        # A library's values hold objects of its other classes, and a private function often
        # rebuilds them.
        return is_class or name.startswith("_")


def _is_value_class(cls: type, packages: set[str]) -> bool:
    """Say whether this is a class of values from those packages.

    An object that is compared by identity, such as a file, is not a value.
    """
    is_value = cls.__eq__ is not object.__eq__ or issubclass(cls, enum.Enum)
    return is_value and package_of(cls.__module__) in packages


def _enum_member(cls: Any, name: str) -> Any:
    if not isinstance(cls, enum.EnumType):
        raise pickle.UnpicklingError("only an enumeration's attributes may cross")
    return cls[name]
