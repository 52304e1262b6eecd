"""Fingerprints of the code that a recipe names, so that a resume can tell what has changed.

A piece of code is described by a sequence of strings, its *parts*, and the fingerprint is their
hash. Stored runs hold such fingerprints, so a change to the parts or to their order would make
every resume report that its code has changed.
"""

import ast
import hashlib
import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from treadle.config.paths import functions_in
from treadle.provenance.named_files import FINGERPRINT_DIGITS, command_files, file_digest
from treadle.tasks.catalogues.table import is_catalogue_task, path_in
from treadle.tasks.functions import BUILT_IN, BUILT_IN_REVISION, name_of
from treadle.tasks.pinning import read_source, sources_of
from treadle.tasks.settings import Function
from treadle.tasks.source_code import Sources, file_of, parse_source, read_with_imports

PLAIN_TYPES = (str, bytes, int, float, type(None))  # their `repr` says all about them


def digest(parts: Iterable[str]) -> str:
    """Return the fingerprint of a sequence of strings."""
    sha256 = hashlib.sha256()
    for part in parts:
        sha256.update(part.encode(errors="surrogatepass") + b"\0")
    return sha256.hexdigest()[:FINGERPRINT_DIGITS]


def code_fingerprints(values: Mapping[str, Any]) -> dict[str, str]:
    """Return a fingerprint for each setting that names code.

    Moving, reformatting or commenting the code changes none of them.
    """
    fingerprints = {}
    for key, value in values.items():
        setting = {key: value}
        parts: list[str] = []
        for function in functions_in(setting):
            parts.extend(_function_parts(function))
        for script in command_files(setting):
            parts.append(_script_digest(script))
        if parts:
            fingerprints[key] = digest(parts)
    return fingerprints


def uses_a_built_in_reward(values: Mapping[str, Any]) -> bool:
    """Say whether the settings name one of the rewards that come with Treadle."""
    return any(map(_is_built_in_reward, functions_in(values)))


def _is_built_in_reward(function: Function) -> bool:
    return isinstance(function, str) and function in BUILT_IN["reward"] and function != "none"


def _script_digest(file: Path) -> str:
    if file.suffix == ".py":
        return digest(_source_parts({file: file.read_bytes()}))
    return file_digest(file)


def _function_parts(function: Function) -> Iterator[str]:
    """Describe a built-in reward, an object, a catalogue's task, or a file's or package's code."""
    yield name_of(function)
    if _is_built_in_reward(function):
        yield f"revision {BUILT_IN_REVISION}"
    elif not isinstance(function, str):
        yield from _object_parts(function, seen=set())
    elif file_of(function):
        yield from _source_parts(sources_of([function]))
    else:
        yield function
        module, _, _ = function.partition(":")
        package, _, _ = module.partition(".")
        with suppress(PackageNotFoundError, ValueError):
            yield version(package)
    if is_catalogue_task(function):
        path = path_in(function)
        if path and Path(path).is_file():
            yield _script_digest(Path(path))


def _source_parts(sources: Sources) -> list[str]:
    """Return each module's code in a standard form, without its comments and its path."""
    return sorted(ast.unparse(parse_source(source)) for source in sources.values())


def _object_parts(value: Any, seen: set[int]) -> Iterator[str]:
    """Describe a function that was given in Python by its code and the values that it refers to.

    Its file would not do. A script or a notebook also holds the run's settings, and a resume may
    change those.
    """
    if isinstance(value, PLAIN_TYPES):
        yield repr(value)
        return
    if id(value) in seen:
        return
    seen.add(id(value))
    for component in _components(value):
        yield from _object_parts(component, seen)


def _components(value: Any) -> list[Any]:
    """Return the values that decide how an object behaves."""
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, dict):
        return [*value.keys(), *value.values()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        # A set's order and an object's address differ from one process to the next.
        return sorted(text for text in map(repr, value) if " at 0x" not in text)
    if isinstance(value, re.Pattern):
        return [value.pattern]
    if isinstance(value, np.ndarray):
        return _array_components(value)
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.ismodule(value):
        return _module_components(value)
    if not _is_users_code(value):
        return _library_components(value)
    if inspect.isfunction(value):
        return _function_components(value)
    if inspect.isclass(value):
        return _class_components(value)
    return [type(value), getattr(value, "__dict__", None)]


def _array_components(array: np.ndarray) -> list[Any]:
    if array.dtype.hasobject:
        return array.ravel().tolist()
    return [hashlib.sha256(array.tobytes()).hexdigest()]


def _module_components(module: ModuleType) -> list[str]:
    """Describe a module of the user's by its source, and a library's by its name."""
    file = file_of(module)
    if file:
        return _source_parts(read_with_imports([file], read_source))
    return [module.__name__]


def _library_components(value: Any) -> list[Any]:
    """Describe a library's object by its name, what it wraps, and what it was made with."""
    name = getattr(value, "__qualname__", type(value).__name__)
    components = [name, getattr(value, "__wrapped__", None)]
    # A callable object has options, such as the model and the label of a `RewardModel`.
    if callable(value) and not inspect.isclass(value):
        attributes = getattr(value, "__dict__", {}).values()
        components += [option for option in attributes if isinstance(option, PLAIN_TYPES)]
    return components


def _function_components(function: FunctionType) -> list[Any]:
    components = [function.__code__, function.__defaults__, function.__kwdefaults__]
    for cell in function.__closure__ or ():
        # A cell is empty if its variable has not been assigned.
        with suppress(ValueError):
            components.append(cell.cell_contents)
    for name in _names_in(function.__code__):
        if name in function.__globals__:
            components.append(function.__globals__[name])
    return components


def _class_components(cls: type) -> list[Any]:
    """Describe a class by its bases, its methods and its data."""
    components: list[Any] = list(cls.__bases__)
    for name, member in vars(cls).items():
        if name == "__module__":
            continue
        # A static method or a class method wraps its function.
        unwrapped = getattr(member, "__func__", member)
        if inspect.isfunction(unwrapped) or not callable(unwrapped):
            components.append(unwrapped)
    return components


def _is_users_code(value: Any) -> bool:
    return getattr(value, "__module__", None) == "__main__" or file_of(value) is not None


def _names_in(code: CodeType) -> list[str]:
    """Return the names of globals and attributes that code uses, also in nested functions."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names += _names_in(constant)
    return names
