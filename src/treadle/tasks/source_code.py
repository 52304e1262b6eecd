"""Finds the files that a user's function is made of, without running any of them."""

import ast
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, lru_cache, partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from treadle.runtime.settings import user_path
from treadle.tasks.settings import Function

# In a child process this variable keeps the user's PYTHONPATH, for programs that bring their own
# Python.
USER_PYTHONPATH = "TREADLE_USERS_PYTHONPATH"

# What has been read from the source of this many files is remembered.
CACHED_FILES = 16

# The text of some files, by their resolved paths.
Sources = dict[Path, bytes]


class PackageLocation(NamedTuple):
    """The package that a file is in. A file in no package has its folder as root, and no parts."""

    root: Path  # the folder that the package is imported from
    parts: list[str]  # of the package's dotted name


def is_installed(path: Path) -> bool:
    """Say whether a file belongs to Python, an installed package or Treadle, and not the user."""
    return any(path.is_relative_to(folder) for folder in _installed_folders())


@cache
def _installed_folders() -> list[Path]:
    treadle_folder = Path(__file__).resolve().parents[1]
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return [treadle_folder, *(Path(folder).resolve() for folder in folders)]


# A run goes through its code several times: to pin it, to find its data and to store it.
@lru_cache(maxsize=CACHED_FILES)
def parse_source(source: bytes) -> ast.Module:
    """Parse a file. One with a mistake counts as empty, since importing it explains the mistake."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


# This is cached because it is asked again for each of a file's relative imports.
@lru_cache(maxsize=CACHED_FILES)
def _relative_depth(source: bytes) -> int:
    """Return the most dots that any of a file's imports begins with."""
    levels = [
        node.level for node in ast.walk(parse_source(source)) if isinstance(node, ast.ImportFrom)
    ]
    return max(levels, default=0)


def has_relative_imports(source: bytes) -> bool:
    """Say whether a file has an import such as `from . import neighbour`."""
    return _relative_depth(source) > 0


def package_of(file: Path, source: bytes) -> PackageLocation:
    """Find a file's package. A relative import also reveals one that has no `__init__.py`."""
    depth = _relative_depth(source)
    root = file.parent
    parts: list[str] = []
    while root != root.parent:
        is_package = (root / "__init__.py").is_file() or len(parts) < depth
        if not is_package:
            break
        parts.insert(0, root.name)
        root = root.parent
    return PackageLocation(root, parts)


def file_of(function: Function | ModuleType) -> Path | None:
    """Return the user's file that defines a function.

    There is none if the function is built in, installed, or was typed into a prompt.
    """
    if isinstance(function, str):
        location, _, _ = function.rpartition(":")
        return _file_at(location)
    if isinstance(function, partial):
        function = function.func
    module_file = getattr(inspect.getmodule(function), "__file__", None)
    if not module_file:
        return None
    file = Path(module_file).resolve()
    if file.suffix != ".py" or not file.is_file() or is_installed(file):
        return None
    return file


def _file_at(location: str) -> Path | None:
    """Return the user's file for what stands before the colon in `FILE.py:f` or `MODULE:f`."""
    if not location:
        return None
    if location.endswith(".py"):
        file = user_path(location)
        if not file.is_file():
            return None
        return file.resolve()
    files = list(_module_files(location.split("."), sys.path))
    return files[-1] if files else None


def read_with_imports(files: Iterable[Path], read: Callable[[Path], bytes]) -> Sources:
    """Read these files and all the user's modules that they import, also inside functions."""
    sources: Sources = {}
    for first in files:
        package = package_of(first, read(first))
        # `load_function` extends the path in the same way.
        search_path = [*sys.path, str(first.parent), str(package.root)]
        waiting = [first]
        while waiting:
            file = waiting.pop()
            if file not in sources:
                sources[file] = read(file)
                waiting += _imported_files(file, sources[file], search_path)
    return sources


def _imported_files(file: Path, source: bytes, search_path: list[str]) -> Iterator[Path]:
    for node in _import_statements(source):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name.split("."), search_path)
        else:
            yield from _files_of_from_import(node, file, source, search_path)


@lru_cache(maxsize=CACHED_FILES)
def _import_statements(source: bytes) -> list[ast.Import | ast.ImportFrom]:
    nodes = ast.walk(parse_source(source))
    return [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]


def _files_of_from_import(
    node: ast.ImportFrom, file: Path, source: bytes, search_path: list[str]
) -> Iterator[Path]:
    module_parts: list[str] = []
    if node.level > 0:
        package = package_of(file, source)
        # One dot is the file's package, and each further dot goes up by one.
        module_parts += package.parts[: len(package.parts) - node.level + 1]
        search_path = [str(package.root)]
    if node.module:
        module_parts += node.module.split(".")
    for alias in node.names:
        # The imported name may be a module itself.
        yield from _module_files([*module_parts, alias.name], search_path)


def _module_files(parts: list[str], search_path: list[str]) -> Iterator[Path]:
    """Yield the user's files that importing a module would run: its packages', and then its own."""
    for depth, part in enumerate(parts):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None and depth == 0:
            # A project that is installed for editing has another finder.
            with suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(part)
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            file = Path(spec.origin).resolve()
            if is_installed(file):
                return
            yield file
        search_path = list(spec.submodule_search_locations or [])
