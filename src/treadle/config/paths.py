"""Finds the files and the code that a recipe's values name."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from treadle.lm.presets import PARTS
from treadle.runtime.settings import as_list, omit, pick, user_path
from treadle.tasks.catalogues.table import is_catalogue_task, with_located_path
from treadle.tasks.data.load import data_names, is_file_name

# The settings that name code.
ONE_FUNCTION = ("task", "env", "eval_env", "encoder", "guide", "teacher", *PARTS)
MANY_FUNCTIONS = ("reward", "wrappers", "select", "keep")
# The settings that hold tables of further settings, by name.
NAMED_TABLES = ("tasks", "policies")

# Returns the place that a path in a recipe stands for.
Locate = Callable[[str], Path]


def tables_in(values: Mapping[str, Any], key: str = "tasks") -> dict[Any, Any]:
    """Return a mix's tasks or the policies by name, or the stages by number.

    If they are malformed it returns none, and leaves them for validation to name.
    """
    tables = values.get(key)
    if key == "stages" and isinstance(tables, list):
        tables = dict(enumerate(tables))
    if isinstance(tables, dict) and all(isinstance(table, dict) for table in tables.values()):
        return tables
    return {}


def with_functions(values: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Return the values, with `change` applied to everything that names code."""
    changed = dict(values)
    for key in ONE_FUNCTION:
        if values.get(key):
            changed[key] = change(values[key])
    for key in MANY_FUNCTIONS:
        if values.get(key):
            changed[key] = [_with_function(item, change) for item in as_list(values[key])]

    task_options = values.get("task_options")
    if isinstance(task_options, dict) and task_options.get("env"):
        changed["task_options"] = task_options | {"env": change(task_options["env"])}
    for key in NAMED_TABLES:
        tables = tables_in(values, key)
        if tables:
            changed[key] = {name: with_functions(table, change) for name, table in tables.items()}
    return changed


def _with_function(item: Any, change: Callable[[Any], Any]) -> Any:
    """Change one item of a list. A wrapper may be a table of its name and its arguments."""
    if isinstance(item, dict) and "name" in item:
        return item | {"name": change(item["name"])}
    return change(item)


def functions_in(values: Mapping[str, Any]) -> list[Any]:
    """Return everything among the values that names code."""
    functions: list[Any] = []
    with_functions(values, functions.append)
    return functions


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values, with each path resolved from the working folder."""
    return with_paths(values, lambda name: user_path(name).resolve())


def with_paths(values: Mapping[str, Any], locate: Locate) -> dict[str, Any]:
    """Return the values, with `locate` applied to each path. A Hub id or a name is no path."""
    located = dict(values)
    for key, value in pick(values, _PATH_SETTINGS).items():
        located[key] = _PATH_SETTINGS[key](value, locate)
    located |= with_functions(omit(located, NAMED_TABLES), partial(locate_code, locate=locate))

    for key in NAMED_TABLES:
        tables = tables_in(values, key)
        if tables:
            located[key] = {name: with_paths(table, locate) for name, table in tables.items()}
    stages = tables_in(values, "stages")
    if stages:
        located["stages"] = [with_paths(stage, locate) for stage in stages.values()]
    return located


def locate_code(function: Any, locate: Locate) -> Any:
    """Apply `locate` to the file in FILE.py:FUNCTION. Anything else is returned as it is."""
    if not isinstance(function, str):
        return function
    if is_catalogue_task(function):
        return with_located_path(function, locate)
    file, _, name = function.rpartition(":")
    if not file.endswith(".py"):
        return function
    return f"{locate(file)}:{name}"


def _locate_if_path(name: Any, locate: Locate) -> Any:
    if isinstance(name, os.PathLike):
        name = os.fspath(name)
    if isinstance(name, str) and name and (is_file_name(name) or locate(name).exists()):
        return str(locate(name))
    return name


def _locate_data(data: Any, locate: Locate) -> Any:
    if type(data) is dict:
        return {name: _locate_data(rows, locate) for name, rows in data.items()}
    names = [_locate_if_path(name, locate) for name in data_names(data)]
    if not names:
        return data
    if isinstance(data, list | tuple):
        return names
    return names[0]


def _locate_folder(name: Any, locate: Locate) -> Any:
    if not isinstance(name, str):
        return name
    return str(locate(name))


def _locate_program(name: Any, locate: Locate) -> Any:
    """Locate only a file's folder. A virtual environment's python is a link that must stay one."""
    if not isinstance(name, str | os.PathLike):
        return name
    path = Path(name)
    return str(locate(str(path.parent)).absolute() / path.name)


def _locate_programs(names: Any, locate: Locate) -> list[Any]:
    return [_locate_program(name, locate) for name in as_list(names or [])]


def _locate_command(line: Any, locate: Locate) -> Any:
    """Locate each word of a command line that is the name of a file."""
    if not isinstance(line, str):
        return line
    try:
        words = shlex.split(line)
    except ValueError:
        # The command's own check says what is wrong with it.
        return line
    if not words:
        return line
    located = []
    for word in words:
        looks_like_a_path = re.fullmatch(r"[\w./-]{0,200}[./][\w-]{1,50}", word)
        if looks_like_a_path and locate(word).is_file():
            located.append(_locate_program(word, locate))
        else:
            located.append(word)
    return shlex.join(located)


def _locate_server(section: Any, locate: Locate) -> Any:
    """Locate `server.program`, unless it is a bare name, which is looked for on the PATH."""
    if not isinstance(section, dict):
        return section
    program = section.get("program")
    if not isinstance(program, str) or "/" not in program:
        return section
    return section | {"program": _locate_program(program, locate)}


def _locate_python(options: Any, locate: Locate) -> Any:
    """Locate the interpreter that a catalogue's options name, unless it is a bare name."""
    if not isinstance(options, dict):
        return options
    python = options.get("python")
    if not isinstance(python, str) or not re.fullmatch(r".*/(python|pypy)[\d.]*", python):
        return options
    return options | {"python": _locate_program(python, locate)}


# The settings that may hold paths, each with the function that locates those.
_PATH_SETTINGS: dict[str, Callable[[Any, Locate], Any]] = {
    "model": _locate_if_path,
    "teacher": _locate_if_path,
    "guide": _locate_if_path,
    "tls_cert": _locate_if_path,
    "tls_key": _locate_if_path,
    "data": _locate_data,
    "eval_data": _locate_data,
    "command": _locate_command,
    "command_paths": _locate_programs,
    "server": _locate_server,
    "task_options": _locate_python,
    "out": _locate_folder,
}
