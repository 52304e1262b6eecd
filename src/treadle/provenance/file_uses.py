"""Tells from a module's text which of the files that it names it reads, and which it writes."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

# The names of functions and methods, as in `np.load`, `pandas.read_csv`, `Path.write_text` and `DataFrame.to_json`.
READING = re.compile(r"open|load\w*|read_\w+")
WRITING = re.compile(r"write_\w+|save\w*|to_(csv|json|parquet|excel)")
WRITING_MODE = re.compile(r"[bt]?([awx][bt]?\+?|r[bt]?\+)[bt]?")
DATABASES = ("shelve.open", "dbm.open")  # which are written without a mode that says so
LOOKING = re.compile(
    r"Path|str|join\w*|with_name|abspath|exists|isfile"
)  # which leave a file as it is
PATH_METHODS = ("write_text", "write_bytes")  # whose argument is the content, and not the file


class FileUses(NamedTuple):
    """Texts in a module, any of which may be a file's name."""

    named: set[str]
    only_read: set[str]  # and handed to nothing that could write it
    only_written: set[str]


def file_uses(code: ast.AST, module: ast.Module, arguments: Iterable[tuple[str, str]]) -> FileUses:
    """Follow each text to the calls in `code` that open it, also through the variables of its module.

    `arguments` are further variables, each with its text.
    """
    texts_of: dict[str, set[str]] = defaultdict(set)  # by variable
    for name, text in arguments:
        texts_of[name].add(text)
    for node in ast.walk(module):
        # What is computed from a file's content is not the file.
        if (
            isinstance(node, ast.Assign | ast.AnnAssign)
            and node.value
            and not _reads_a_file(node.value)
        ):
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                texts_of[ast.unparse(target)] |= _texts_in(node.value, texts_of)

    named = _texts_in(code, texts_of)
    read: set[str] = set()
    written: set[str] = set()
    handed_on: set[str] = set()
    for call in ast.walk(code):
        if not isinstance(call, ast.Call):
            continue
        # The file is the object of a method, or else the first argument.
        places = [call.func] if _verb(call) in PATH_METHODS else [call.func, *call.args[:1]]
        files = {
            text
            for place in places
            for text in _texts_in(place, texts_of)
            if not WRITING_MODE.fullmatch(text)
        }
        if _writes(call, texts_of):
            written |= files
            if not files:  # so it may be any of them
                handed_on |= named
        elif READING.fullmatch(_verb(call)) and ast.unparse(call.func) not in DATABASES:
            read |= files
        elif not LOOKING.fullmatch(_verb(call)):
            given = [
                argument for argument in (*call.args, *call.keywords) if not _reads_a_file(argument)
            ]
            handed_on.update(*(_texts_in(argument, texts_of) for argument in given))
    return FileUses(named, read - written - handed_on, written - read)


def _verb(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _reads_a_file(value: ast.AST) -> bool:
    return any(
        isinstance(node, ast.Call) and READING.fullmatch(_verb(node)) for node in ast.walk(value)
    )


def _writes(call: ast.Call, texts_of: dict[str, set[str]]) -> bool:
    if _verb(call) != "open":
        return bool(WRITING.fullmatch(_verb(call)))
    return any(map(WRITING_MODE.fullmatch, _texts_in(call, texts_of)))


def _texts_in(code: ast.AST, texts_of: dict[str, set[str]]) -> set[str]:
    texts = set()
    for node in ast.walk(code):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts.add(node.value)
        elif isinstance(node, ast.Name | ast.Attribute):
            texts |= texts_of.get(ast.unparse(node), set())
    return texts
