"""Copies the values of the libraries that the tests import, such as a SymPy expression or a parsed URL.

Such a value is of no use as a proxy, since its library expects the real thing. Only pickle knows how to copy them all.
Unpickling can call whatever it may name, so here it may name nothing outside those libraries.
"""

import enum
import io
import pickle
import sys
from typing import Any

from .containers import CONTAINERS
from .values import COPIERS, class_name

# Their objects equal everything, run other code, or must see the changes that the other process makes.
NEVER_COPIED = {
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
# What the values of other libraries are made of.
PARTS = {*COPIERS, *CONTAINERS, "builtins.object", "builtins.int", "builtins.float", "numpy.dtype"}
ARRAY_BUILDERS = ("_reconstruct", "_frombuffer", "scalar")  # NumPy's


class Libraries:
    def __init__(self, packages: list[str]) -> None:
        self.packages = set(packages) - NEVER_COPIED

    def copies(self, kind: type) -> bool:
        """An object that is compared by identity, such as a file, is not a value."""
        is_value = kind.__eq__ is not object.__eq__ or issubclass(kind, enum.Enum)
        return is_value and str(kind.__module__).partition(".")[0] in self.packages

    def pickled(self, value: Any) -> str | None:
        """Return None if the other process could not build the value."""
        if not self.copies(type(value)):
            return None
        try:
            text = pickle.dumps(value).hex()
            self.unpickled(text)
        except Exception:
            return None
        return text

    def unpickled(self, text: str) -> Any:
        return _Unpickler(bytes.fromhex(text), self).load()


class _Unpickler(pickle.Unpickler):
    def __init__(self, content: bytes, libraries: Libraries) -> None:
        super().__init__(io.BytesIO(content))
        self._libraries = libraries

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        is_imported = package in self._libraries.packages
        if (module, name) == (
            "builtins",
            "getattr",
        ):  # by which Python 3.11 finds the member of an enumeration
            return _member
        if (is_imported or module in sys.modules) and "__" not in module and "." not in name:
            found = super().find_class(module, name)
            if self._is_allowed(found, package, name):
                return found
        raise pickle.UnpicklingError(f"{module}.{name} may not cross")

    def _is_allowed(self, found: Any, package: str, name: str) -> bool:
        if isinstance(found, type) and (
            class_name(found) in PARTS or self._libraries.copies(found)
        ):
            return True
        if package == "numpy" and name in ARRAY_BUILDERS:
            return True
        # A library's values hold objects of its other classes, and are often rebuilt by a private function.
        home = str(getattr(found, "__module__", "")).partition(".")[0]
        is_own = home in self._libraries.packages and home not in sys.stdlib_module_names
        return is_own and (isinstance(found, type) or name.startswith("_"))


def _member(kind: Any, name: str) -> Any:
    if not isinstance(kind, enum.EnumType):
        raise pickle.UnpicklingError("only an enumeration's attributes may cross")
    return kind[name]
