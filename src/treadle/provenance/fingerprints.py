"""Fingerprints of the code that a recipe names, so that a resume can tell what has changed."""

import ast
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType
from typing import Any

import numpy as np

from treadle.config.paths import functions_in
from treadle.provenance.named_files import DIGITS, command_files, file_digest
from treadle.tasks.functions import BUILT_IN, BUILT_IN_REVISION, name_of
from treadle.tasks.pinning import read_source, sources_of
from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, parsed, read_with_imports

PLAIN_TYPES = (str, bytes, int, float, type(None))


def digest(parts: Iterable[str]) -> str:
    total = hashlib.sha256()
    for part in parts:
        total.update(part.encode(errors="surrogatepass") + b"\0")
    return total.hexdigest()[:DIGITS]


def code_fingerprints(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a fingerprint for each setting that names code. Moving, reformatting or commenting it changes none."""
    fingerprints = {}
    for key, value in values.items():
        parts = [
            part for function in functions_in({key: value}) for part in _function_parts(function)
        ]
        parts += map(_script_digest, command_files({key: value}))
        if parts:
            fingerprints[key] = digest(parts)
    return fingerprints


def _script_digest(file: Path) -> str:
    if file.suffix == ".py":
        return digest(_module_parts({file: file.read_bytes()}))
    return file_digest(file)


def uses_a_built_in_reward(values: Mapping[str, Any]) -> bool:
    return any(map(_is_built_in_reward, functions_in(values)))


def _is_built_in_reward(function: Function) -> bool:
    return isinstance(function, str) and function in BUILT_IN["reward"] and function != "none"


def _function_parts(function: Function) -> Iterator[str]:
    yield name_of(function)
    if _is_built_in_reward(function):
        yield f"revision {BUILT_IN_REVISION}"
    elif not isinstance(function, str):
        yield from _object_parts(function, set())
    elif file_of(function):
        yield from _module_parts(sources_of([function]))
    else:
        yield function
        with suppress(PackageNotFoundError, ValueError):
            yield version(function.partition(":")[0].partition(".")[0])


def _module_parts(sources: Sources) -> list[str]:
    return sorted(ast.unparse(parsed(source)) for source in sources.values())


def _object_parts(value: Any, seen: set[int]) -> Iterator[str]:
    """Describe a function that was given in Python by its code and by the values that it refers to.

    Its file would not do: a script's or a notebook's holds the run's settings too, which a resume may change.
    """
    if isinstance(value, PLAIN_TYPES):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    for inner in _referred_to(value):
        yield from _object_parts(inner, seen)


def _referred_to(value: Any) -> list[Any]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(item for item in map(repr, value) if " at 0x" not in item)
    if isinstance(value, re.Pattern):
        return [value.pattern]
    if isinstance(value, np.ndarray):
        return (
            value.ravel().tolist()
            if value.dtype.hasobject
            else [hashlib.sha256(value.tobytes()).hexdigest()]
        )
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.ismodule(value):
        file = file_of(value)
        return (
            list(_module_parts(read_with_imports([file], read_source)))
            if file
            else [value.__name__]
        )
    if not _is_the_users(value):
        name = getattr(value, "__qualname__", type(value).__name__)
        return [name, getattr(value, "__wrapped__", None), *_options_of(value)]
    if inspect.isfunction(value):
        cells = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # an empty one
                cells.append(cell.cell_contents)
        used = [
            value.__globals__[name]
            for name in _names_in(value.__code__)
            if name in value.__globals__
        ]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, *cells, *used]
    if inspect.isclass(value):
        members = [
            getattr(member, "__func__", member)
            for name, member in vars(value).items()
            if name != "__module__"
        ]
        return [
            *value.__bases__,
            *(member for member in members if inspect.isfunction(member) or not callable(member)),
        ]
    return [type(value), getattr(value, "__dict__", None)]


def _options_of(value: Any) -> list[Any]:
    """Return what a library's callable object was made with, such as the model and the label of a `RewardModel`."""
    if not callable(value) or inspect.isclass(value):
        return []
    return [
        option
        for option in getattr(value, "__dict__", {}).values()
        if isinstance(option, PLAIN_TYPES)
    ]


def _is_the_users(value: Any) -> bool:
    return getattr(value, "__module__", None) == "__main__" or file_of(value) is not None


def _names_in(code: CodeType) -> list[str]:
    nested = [
        name
        for constant in code.co_consts
        if isinstance(constant, CodeType)
        for name in _names_in(constant)
    ]
    return [*code.co_names, *nested]
