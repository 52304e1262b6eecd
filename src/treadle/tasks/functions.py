"""Users' functions by name: `exact`, `FILE.py:FUNCTION`, `MODULE:FUNCTION`, or the function itself."""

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
from typing import Any

from treadle.errors import UserError, did_you_mean, require
from treadle.runtime.redaction import redact
from treadle.tasks.pinning import PinnedLoader, read_source
from treadle.tasks.settings import Function
from treadle.tasks.source_code import has_relative_imports, package_of

PACKAGE_FOLDER = f"{Path(__file__).parents[1]}{os.sep}"
# By setting and name: where it is in this package, and what must be installed. Each is imported when it is used.
BUILT_IN: dict[str, dict[str, tuple[str, str | None]]] = {
    "reward": {
        "exact": ("rewards.builtin:exact", None),
        "f1": ("rewards.builtin:f1", None),
        "math": ("rewards.builtin:math", "math-verify"),
        "regex": ("rewards.builtin:regex", None),
        "json": ("rewards.builtin:json_reward", None),
        "none": ("rewards.builtin:none", None),
        "tests": ("rewards.code:tests", None),
        "judge": ("rewards.judge:judge", None),
        "svg": ("rewards.drawing:svg", "resvg-py"),
        "reasoning_gym": ("rewards.generated:reasoning_gym", "reasoning-gym"),
    },
    "task": {
        "gymnasium": ("environments:gymnasium_task", None),
        "openenv": ("environments:openenv_task", "websockets"),
    },
}

# Raise it when a built-in reward would score some answer otherwise. A resumed run then scores its model again.
BUILT_IN_REVISION = 2

importing: set[str] = set()  # users' files whose top level is running


def name_of(function: Function) -> str:
    if isinstance(function, str):
        return function.rpartition(":")[2]
    named = getattr(function, "func", function)  # through functools.partial
    return getattr(named, "__name__", type(named).__name__).strip("<>")


def load_function(function: Function, key: str) -> Callable[..., Any]:
    """`key` is the setting that named it."""
    if not isinstance(function, str):
        return function
    if function in (known := BUILT_IN.get(key, {})):
        home, package = known[function]
        if package:
            require(package, f"The {key} '{function}'")
        return pkgutil.resolve_name(f"treadle.tasks.{home}")
    home, _, name = function.rpartition(":")
    if home.endswith(".py"):
        if not Path(home).is_file():
            raise UserError(f"{key}: there is no file {home}. Check the path.")
        file = Path(home).resolve()
        module = _import_file(file, read_source(file))
    elif re.fullmatch(r"\w+(\.\w+)*", home):
        module = _import_module(home, key)
    elif not known or function.endswith(".py"):
        raise UserError(f"{key}: '{function}' does not name a function. Write FILE.py:FUNCTION.")
    else:
        raise UserError(
            f"{key}: there is no {key} '{function}'.{did_you_mean(function, known)} "
            f"Choose from {', '.join(known)}, or write FILE.py:FUNCTION."
        )
    if not callable(getattr(module, name, None)):
        functions = [other for other, value in vars(module).items() if callable(value)]
        raise UserError(f"{key}: {home} has no function '{name}'.{did_you_mean(name, functions)}")
    return getattr(module, name)


def _import_module(name: str, key: str) -> ModuleType:
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        raise UserError(f"{key}: there is no module {name}. Install it, or write FILE.py:FUNCTION.")
    with _explaining_an_import(name):
        return importlib.import_module(name)


@cache
def _import_file(file: Path, source: bytes) -> ModuleType:
    """Several rewards from one file share its module, and other `source` makes a new one."""
    root, package = package_of(file, source)
    # Its neighbours can be imported as for a script, and its package as for a module.
    sys.path += [
        folder for folder in dict.fromkeys([str(file.parent), str(root)]) if folder not in sys.path
    ]
    name = f"treadle_user_{file.stem}"
    if has_relative_imports(source):
        _refuse_a_hidden_package(file, root / package[0])
        name = ".".join([*package, name])
    spec = importlib.util.spec_from_file_location(
        name, file, loader=PinnedLoader(name, str(file)), submodule_search_locations=None
    )
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    with _explaining_an_import(str(file)):
        spec.loader.exec_module(module)
    return module


def _refuse_a_hidden_package(file: Path, package: Path) -> None:
    """Relative imports go by the package's name, so they would reach another package of that name."""
    spec = importlib.util.find_spec(package.name) if package.name.isidentifier() else None
    folders = [
        Path(folder).resolve() for folder in (spec and spec.submodule_search_locations) or []
    ]
    if package not in folders:
        raise UserError(
            f"{file} imports its neighbours relatively, but `import {package.name}` does not find its package, "
            f"{package}. Give that folder a name that is an identifier, and that no other package has."
        )


@contextmanager
def _explaining_an_import(name: str) -> Iterator[None]:
    importing.add(name)
    try:
        yield
    except (Exception, SystemExit) as error:
        raise UserError(f"{name} failed while it was imported:\n{user_traceback(error)}") from None
    finally:
        importing.discard(name)


def user_traceback(error: BaseException) -> str:
    """A traceback without Treadle's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = user_frames(report.stack)
    return redact("".join(report.format()).strip())


def user_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in stack if not frame.filename.startswith((PACKAGE_FOLDER, "<frozen"))]
