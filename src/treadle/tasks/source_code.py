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

from treadle.runtime.settings import user_path
from treadle.tasks.settings import Function

Sources = dict[Path, bytes]  # by resolved path


def is_installed(path: Path) -> bool:
    """Say whether a file belongs to Python, to an installed package or to Treadle, and so not to the user."""
    return any(path.is_relative_to(folder) for folder in _installed_folders())


@cache
def _installed_folders() -> list[Path]:
    folders = [*site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")]
    return [Path(__file__).resolve().parents[1], *(Path(folder).resolve() for folder in folders)]


def parsed(source: bytes) -> ast.Module:
    """Parse a file. One with a mistake counts as empty here, since importing it explains the mistake."""
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


@lru_cache(maxsize=16)  # each of a file's relative imports asks
def _relative_depth(source: bytes) -> int:
    """Return the most dots that any of a file's imports begins with."""
    return max(
        (node.level for node in ast.walk(parsed(source)) if isinstance(node, ast.ImportFrom)),
        default=0,
    )


def has_relative_imports(source: bytes) -> bool:
    return _relative_depth(source) > 0


def package_of(file: Path, source: bytes) -> tuple[Path, list[str]]:
    """Return the folder that a file's package is imported from, and the parts of that package's name.

    A file that is in no package has its own folder, and no parts. A relative import shows a package that has no
    `__init__.py`.
    """
    depth = _relative_depth(source)
    root = file.parent
    parts: list[str] = []
    while root != root.parent and ((root / "__init__.py").is_file() or len(parts) < depth):
        parts.insert(0, root.name)
        root = root.parent
    return root, parts


def file_of(function: Function | ModuleType) -> Path | None:
    """Return the user's file that defines a function, or None if it is built in, installed or typed into a prompt."""
    if isinstance(function, str):
        home = function.rpartition(":")[0]
        if home.endswith(".py"):
            file = user_path(home)
            return file.resolve() if file.is_file() else None
        files = list(_module_files(home.split("."), sys.path)) if home else []
        return files[-1] if files else None
    module = inspect.getmodule(function.func if isinstance(function, partial) else function)
    file = Path(getattr(module, "__file__", None) or "").resolve()
    return file if file.suffix == ".py" and file.is_file() and not is_installed(file) else None


def read_with_imports(files: Iterable[Path], read: Callable[[Path], bytes]) -> Sources:
    """Read these files, and all of the user's modules that they import, at the top or inside a function."""
    sources: Sources = {}
    for first in files:
        root, _ = package_of(first, read(first))
        search_path = [*sys.path, str(first.parent), str(root)]  # as `load_function` extends it
        waiting = [first]
        while waiting:
            file = waiting.pop()
            if file not in sources:
                sources[file] = read(file)
                waiting += _imported_files(file, sources[file], search_path)
    return sources


def _imported_files(file: Path, source: bytes, search_path: list[str]) -> Iterator[Path]:
    for node in ast.walk(parsed(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name.split("."), search_path)
        elif isinstance(node, ast.ImportFrom):
            root, package = package_of(file, source) if node.level else (None, [])
            module = package[: len(package) - node.level + 1] + (
                node.module.split(".") if node.module else []
            )
            for alias in node.names:  # which may be a module itself
                yield from _module_files(
                    [*module, alias.name], [str(root)] if root else search_path
                )


def _module_files(parts: list[str], search_path: list[str]) -> Iterator[Path]:
    """Yield the user's files that importing a module would run: its packages' and then its own."""
    for place, part in enumerate(parts):
        spec = PathFinder.find_spec(part, search_path)
        if spec is None and place == 0:
            with suppress(ImportError, ValueError):
                spec = importlib.util.find_spec(
                    part
                )  # a project that is installed for editing has its own finder
        if spec is None:
            return
        if spec.origin and spec.origin.endswith(".py"):
            file = Path(spec.origin).resolve()
            if is_installed(file):
                return
            yield file
        search_path = list(spec.submodule_search_locations or [])
