"""Finds the files and the code that a recipe's values name."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from treadle.lm.presets import PARTS
from treadle.runtime.settings import as_list, user_path
from treadle.tasks.data.load import data_names, is_file_name

# The settings that name code.
ONE_FUNCTION = ("task", "env", "eval_env", "encoder", "guide", "teacher", *PARTS)
MANY_FUNCTIONS = ("reward", "wrappers", "select", "keep")
NAMED_TABLES = ("tasks", "policies")


def tables_in(values: Mapping[str, Any], key: str = "tasks") -> dict[Any, Any]:
    """A mix's tasks, the policies or the stages. What is malformed is left for validation to name."""
    given = values.get(key)
    tables = dict(enumerate(given)) if key == "stages" and isinstance(given, list) else given
    return (
        tables
        if isinstance(tables, dict) and all(isinstance(own, dict) for own in tables.values())
        else {}
    )


def with_functions(values: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `change` to everything that names code."""

    def one(item: Any) -> Any:
        return (
            item | {"name": change(item["name"])}
            if isinstance(item, dict) and "name" in item
            else change(item)
        )

    changed = {key: change(values[key]) for key in ONE_FUNCTION if values.get(key)}
    changed |= {
        key: [one(item) for item in as_list(values[key])]
        for key in MANY_FUNCTIONS
        if values.get(key)
    }
    if isinstance(options := values.get("task_options"), dict) and options.get("env"):
        changed["task_options"] = options | {"env": change(options["env"])}
    for key in NAMED_TABLES:
        if tables := tables_in(values, key):
            changed[key] = {name: with_functions(own, change) for name, own in tables.items()}
    return {**values, **changed}


def functions_in(values: Mapping[str, Any]) -> list[Any]:
    found: list[Any] = []
    with_functions(values, found.append)
    return found


def with_paths(values: Mapping[str, Any], locate: Callable[[str], Path]) -> dict[str, Any]:
    """Apply `locate` to every value that is a path, as opposed to a Hub id, a built-in name or an object."""

    def place(name: Any) -> Any:
        name = os.fspath(name) if isinstance(name, os.PathLike) else name
        is_path = isinstance(name, str) and name and (is_file_name(name) or locate(name).exists())
        return str(locate(name)) if is_path else name

    def data(value: Any) -> Any:
        if type(value) is dict:
            return {name: data(item) for name, item in value.items()}
        names = [place(name) for name in data_names(value)]
        return value if not names else names if isinstance(value, list | tuple) else names[0]

    def paths(value: Any) -> Any:
        """A program among them may be a link that must not be followed."""
        names = [
            os.fspath(name) if isinstance(name, os.PathLike) else name
            for name in as_list(value or [])
        ]
        return [unfollowed(name) if isinstance(name, str) else name for name in names]

    def code(function: Any) -> Any:
        file, _, name = function.rpartition(":") if isinstance(function, str) else ("", "", "")
        return f"{locate(file)}:{name}" if file.endswith(".py") else function

    def command(line: Any) -> Any:
        try:
            words = shlex.split(line) if isinstance(line, str) else []
        except ValueError:
            return line
        return shlex.join(map(program_or_file, words)) or line

    def unfollowed(name: str) -> str:
        """Its own name is kept, since a virtual environment's python is a link that must not be followed."""
        return str(locate(str(Path(name).parent)).absolute() / Path(name).name)

    def program_or_file(word: str) -> str:
        is_file = re.fullmatch(r"[\w./-]{0,200}[./][\w-]{1,50}", word) and locate(word).is_file()
        return unfollowed(word) if is_file else word

    def server(section: Any) -> Any:
        """A bare name is looked for on the PATH."""
        program = section.get("program") if isinstance(section, dict) else None
        if not isinstance(program, str) or "/" not in program:
            return section
        return section | {"program": unfollowed(program)}

    rules: dict[str, Callable[[Any], Any]] = {
        "model": place,
        "teacher": place,
        "guide": place,
        "tls_cert": place,
        "tls_key": place,
        "data": data,
        "command": command,
        "command_paths": paths,
        "server": server,
        "eval_data": data,
        "out": lambda value: str(locate(value)) if isinstance(value, str) else value,
    }
    located = {key: rules[key](value) if key in rules else value for key, value in values.items()}
    located |= with_functions(
        {key: value for key, value in located.items() if key not in NAMED_TABLES}, code
    )
    for key in NAMED_TABLES:
        if tables := tables_in(values, key):
            located[key] = {name: with_paths(own, locate) for name, own in tables.items()}
    if stages := tables_in(values, "stages"):
        located["stages"] = [with_paths(own, locate) for own in stages.values()]
    return located


def with_absolute_paths(values: Mapping[str, Any]) -> dict[str, Any]:
    return with_paths(values, lambda name: user_path(name).resolve())
