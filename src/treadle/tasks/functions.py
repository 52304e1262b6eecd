"""Users' functions by name: `exact`, `FILE.py:FUNCTION`, or the function itself."""

import importlib.util
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from treadle.errors import UserError, did_you_mean, require
from treadle.tasks.settings import Function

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

importing: set[Path] = set()  # users' files whose top level is running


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
    file, _, name = function.rpartition(":")
    if not file.endswith(".py"):
        if not known or function.endswith(".py"):
            raise UserError(f"{key}: '{function}' does not name a function. Write FILE.py:FUNCTION.")
        raise UserError(
            f"{key}: there is no {key} '{function}'.{did_you_mean(function, known)} "
            f"Choose from {', '.join(known)}, or write FILE.py:FUNCTION."
        )
    if not Path(file).is_file():
        raise UserError(f"{key}: there is no file {file}. Check the path.")
    functions = {own: value for own, value in vars(_import_file(Path(file))).items() if callable(value)}
    if name not in functions:
        raise UserError(f"{key}: {file} has no function '{name}'.{did_you_mean(name, functions)}")
    return functions[name]


def _import_file(path: Path) -> ModuleType:
    return _import_version(path.resolve(), path.stat().st_mtime_ns)


@cache
def _import_version(path: Path, modified: int) -> ModuleType:
    """Several rewards from one file share its module, and an edited file is read again."""
    spec = importlib.util.spec_from_file_location(f"treadle_user_{path.stem}", path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # its neighbours can be imported, as for a script
    importing.add(path)
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise UserError(f"{path} failed while it was imported:\n{user_traceback(error)}") from None
    finally:
        importing.discard(path)
    return module


def user_traceback(error: BaseException) -> str:
    """A traceback without Treadle's own frames."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = user_frames(report.stack)
    return "".join(report.format()).strip()


def user_frames(stack: traceback.StackSummary) -> list[traceback.FrameSummary]:
    return [frame for frame in stack if not frame.filename.startswith((PACKAGE_FOLDER, "<frozen"))]
