"""Tells from a module's source which of the files that it names it reads, and which it writes.

Nothing is run, so this is a guess. Any string may be a file's name. A string is followed through
the variables that it is assigned to, up to the calls that it reaches.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

from treadle.tasks.source_code import CACHED_FILES

# These match the last name of a function, as in `np.load`, `pandas.read_csv` and `frame.to_json`.
READING = re.compile(r"open|load\w*|read_\w+")
WRITING = re.compile(r"write_\w+|save\w*|to_(csv|json|parquet|excel)")
LEAVING_ALONE = re.compile(r"Path|str|join\w*|with_name|abspath|exists|isfile")

# This matches a mode of `open` that allows writing.
WRITING_MODE = re.compile(r"[bt]?([awx][bt]?\+?|r[bt]?\+)[bt]?")
# What these open can be written without a mode that says so.
DATABASES = ("shelve.open", "dbm.open")
# The argument of these methods is the content, and not the file.
PATH_METHODS = ("write_text", "write_bytes")

# The strings that each variable may hold, by the variable's name.
_Variables = Mapping[str, set[str]]


class FileUses(NamedTuple):
    """The strings in some code, any of which may be a file's name."""

    named: set[str]  # all of them
    only_read: set[str]  # read, and passed to nothing that could write them
    only_written: set[str]


@lru_cache(maxsize=CACHED_FILES)
def file_uses(
    code: ast.AST, module: ast.Module, arguments: tuple[tuple[str, str], ...]
) -> FileUses:
    """Sort the strings in `code` by what its calls do with them.

    `code` is `module` or a part of it. `arguments` are further variables, each with its string.
    """
    variables = _strings_by_variable(module, arguments)
    named = _strings_in(code, variables)
    read: set[str] = set()
    written: set[str] = set()
    maybe_written: set[str] = set()
    for call in ast.walk(code):
        if not isinstance(call, ast.Call):
            continue
        if _writes(call, variables):
            files = _files_of(call, variables)
            written |= files
            if not files:
                # The call writes an unknown file, which may be any of the named ones.
                maybe_written |= named
        elif READING.fullmatch(_function_name(call)) and ast.unparse(call.func) not in DATABASES:
            read |= _files_of(call, variables)
        elif not LEAVING_ALONE.fullmatch(_function_name(call)):
            maybe_written |= _strings_passed_to(call, variables)
    return FileUses(named, only_read=read - written - maybe_written, only_written=written - read)


def _strings_by_variable(module: ast.Module, arguments: Iterable[tuple[str, str]]) -> _Variables:
    variables: dict[str, set[str]] = defaultdict(set)
    for name, text in arguments:
        variables[name].add(text)
    for node in ast.walk(module):
        if isinstance(node, ast.Assign):
            targets = node.targets
        elif isinstance(node, ast.AnnAssign):
            targets = [node.target]
        else:
            continue
        # What is computed from a file's content is not the file.
        if node.value is None or _reads_a_file(node.value):
            continue
        for target in targets:
            variables[ast.unparse(target)] |= _strings_in(node.value, variables)
    return variables


def _strings_in(code: ast.AST, variables: _Variables) -> set[str]:
    """Return the string literals in some code, and the strings that its variables may hold."""
    strings = set()
    for node in ast.walk(code):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            strings.add(node.value)
        elif isinstance(node, ast.Name | ast.Attribute):
            strings |= variables.get(ast.unparse(node), set())
    return strings


def _files_of(call: ast.Call, variables: _Variables) -> set[str]:
    """Return the strings that may name a call's file, in its object or its first argument."""
    strings = _strings_in(call.func, variables)
    if call.args and _function_name(call) not in PATH_METHODS:
        strings |= _strings_in(call.args[0], variables)
    return {text for text in strings if not WRITING_MODE.fullmatch(text)}


def _strings_passed_to(call: ast.Call, variables: _Variables) -> set[str]:
    strings = set()
    for argument in (*call.args, *call.keywords):
        if not _reads_a_file(argument):
            strings |= _strings_in(argument, variables)
    return strings


def _function_name(call: ast.Call) -> str:
    """Return the last name of what is called, such as `load` for `np.load(...)`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    if isinstance(call.func, ast.Name):
        return call.func.id
    return ""


def _reads_a_file(code: ast.AST) -> bool:
    calls = (node for node in ast.walk(code) if isinstance(node, ast.Call))
    return any(READING.fullmatch(_function_name(call)) for call in calls)


def _writes(call: ast.Call, variables: _Variables) -> bool:
    if _function_name(call) == "open":
        return any(WRITING_MODE.fullmatch(text) for text in _strings_in(call, variables))
    return bool(WRITING.fullmatch(_function_name(call)))
