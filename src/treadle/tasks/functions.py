"""Loads a function that a setting names: `exact`, `FILE.py:FUNCTION` or `MODULE:FUNCTION`."""

import importlib.util
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.security.redaction import redact
from treadle.tasks.pinning import PinnedLoader, read_source
from treadle.tasks.settings import Function
from treadle.tasks.source_code import has_relative_imports, package_of

PACKAGE_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"


class BuiltIn(NamedTuple):
    """Where a built-in function is. It is imported only when it is used."""

    location: str  # MODULE:FUNCTION, below `treadle.tasks`
    requires: str | None = None  # an optional package


# The built-in functions by the setting that can name them, and then by name.
BUILT_IN: dict[str, dict[str, BuiltIn]] = {
    "reward": {
        "exact": BuiltIn("rewards.builtin:exact"),
        "f1": BuiltIn("rewards.builtin:f1"),
        "math": BuiltIn("rewards.builtin:math", requires="math-verify"),
        "regex": BuiltIn("rewards.builtin:regex"),
        "json": BuiltIn("rewards.builtin:json_reward"),
        "none": BuiltIn("rewards.builtin:none"),
        "tests": BuiltIn("rewards.code:tests"),
        "judge": BuiltIn("rewards.judge:judge"),
        "svg": BuiltIn("rewards.drawing:svg", requires="resvg-py"),
        "reasoning_gym": BuiltIn("rewards.generated:reasoning_gym", requires="reasoning-gym"),
    },
    "task": {
        "gymnasium": BuiltIn("environments:gymnasium_task"),
        "openenv": BuiltIn("catalogues.openenv_servers:openenv_task", requires="websockets"),
    },
}

# Raise this when a built-in reward would score some answer differently. A resumed run then scores
# its model again.
BUILT_IN_REVISION = 2

# The user's files and modules whose top level is running at this moment.
importing: set[str] = set()


def name_of(function: Function) -> str:
    """Return the short name of a function, which messages and metrics use."""
    if isinstance(function, str):
        if "://" in function:
            # This is a server's address, whose last part is only its port.
            return function
        _, _, name = function.rpartition(":")
        return name
    # A `functools.partial` is called after the function in it.
    unwrapped = getattr(function, "func", function)
    name = getattr(unwrapped, "__name__", type(unwrapped).__name__)
    return name.strip("<>")


def load_function(function: Function, key: str) -> Callable[..., Any]:
    """Return the function that the setting `key` names. A callable is returned as it is."""
    if not isinstance(function, str):
        return function
    built_in = BUILT_IN.get(key, {}).get(function)
    if built_in is not None:
        if built_in.requires:
            require(built_in.requires, f"The {key} '{function}'")
        return pkgutil.resolve_name(f"treadle.tasks.{built_in.location}")

    location, _, name = function.rpartition(":")
    if location.endswith(".py"):
        module = _import_file(location, key)
    elif re.fullmatch(r"\w+(\.\w+)*", location):
        module = _import_module(location, key)
    else:
        raise _unknown_function(function, key)

    if not callable(getattr(module, name, None)):
        known = [other for other, value in vars(module).items() if callable(value)]
        raise UserError(f"{key}: {location} has no function '{name}'.{did_you_mean(name, known)}")
    return getattr(module, name)


def _unknown_function(function: str, key: str) -> UserError:
    if key not in BUILT_IN or function.endswith(".py"):
        return UserError(f"{key}: '{function}' does not name a function. Write FILE.py:FUNCTION.")
    known = BUILT_IN[key]
    return UserError(
        f"{key}: there is no {key} '{function}'.{did_you_mean(function, known)} "
        f"Choose from {', '.join(known)}, or write FILE.py:FUNCTION."
    )


def _import_module(name: str, key: str) -> ModuleType:
    top_package, _, _ = name.partition(".")
    if importlib.util.find_spec(top_package) is None:
        raise UserError(f"{key}: there is no module {name}. Install it, or write FILE.py:FUNCTION.")
    with _importing_user_code(name):
        return importlib.import_module(name)


def _import_file(path: str, key: str) -> ModuleType:
    if not Path(path).is_file():
        raise UserError(f"{key}: there is no file {path}. Check the path.")
    file = Path(path).resolve()
    return _module_of(file, read_source(file))


@cache
def _module_of(file: Path, source: bytes) -> ModuleType:
    """Run a file as a module. Rewards from one file share it, until the file's `source` changes."""
    package = package_of(file, source)
    # The file can import its neighbours as a script would, and its package as a module would.
    for folder in (str(file.parent), str(package.root)):
        if folder not in sys.path:
            sys.path.append(folder)

    name = f"treadle_user_{file.stem}"
    if has_relative_imports(source):
        _refuse_a_hidden_package(file, package.root / package.parts[0])
        name = ".".join([*package.parts, name])
    spec = importlib.util.spec_from_file_location(
        name, file, loader=PinnedLoader(name, str(file)), submodule_search_locations=None
    )
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    with _importing_user_code(str(file)):
        spec.loader.exec_module(module)
    return module


def _refuse_a_hidden_package(file: Path, package: Path) -> None:
    """Refuse relative imports that would reach another package of the same name."""
    if package not in _folders_of_package(package.name):
        raise UserError(
            f"{file} imports its neighbours relatively, "
            f"but `import {package.name}` does not find its package, {package}. "
            "Give that folder a name that is an identifier, and that no other package has."
        )


def _folders_of_package(name: str) -> list[Path]:
    if not name.isidentifier():
        return []
    spec = importlib.util.find_spec(name)
    if spec is None or spec.submodule_search_locations is None:
        return []
    return [Path(folder).resolve() for folder in spec.submodule_search_locations]


@contextmanager
def _importing_user_code(name: str) -> Iterator[None]:
    """Note that an import is under way, and report its failure as the user's mistake."""
    importing.add(name)
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} failed while it was imported:\n{user_traceback(error)}") from None
    finally:
        importing.discard(name)


def user_traceback(error: BaseException) -> str:
    """Format an exception's traceback, without Treadle's frames and without secrets."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = user_frames(report.stack)
    return redact("".join(report.format()).strip())


def user_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    """Return the frames that belong neither to Treadle nor to Python's import machinery."""
    return [frame for frame in stack if not frame.filename.startswith((PACKAGE_FOLDER, "<frozen"))]
