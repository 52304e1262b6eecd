"""Files that a run depends on and cannot hold in memory: an agent's scripts, and data that the user's code opens."""

import ast
import hashlib
import shlex
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from treadle.config.paths import functions_in, tables_in, with_absolute_paths
from treadle.errors import RunFailed
from treadle.provenance.file_uses import file_uses
from treadle.runtime.folder import RunFolder
from treadle.tasks.functions import name_of
from treadle.tasks.pinning import sources_of
from treadle.tasks.settings import Function
from treadle.tasks.source_code import parsed, read_with_imports

DIGITS = 16  # of a SHA-256. A fingerprint guards against accidents, not forgery
OPTIONS = ("reward_options", "task_options", "env_args", "eval_env_args")
# Files that count as soon as the code names them. One with another suffix counts only if the code is seen to read it.
DATA_SUFFIXES = {
    ".csv",
    ".db",
    ".json",
    ".jsonl",
    ".md",
    ".npy",
    ".npz",
    ".parquet",
    ".sqlite",
    ".toml",
    ".tsv",
}
DATA_SUFFIXES |= {".txt", ".xlsx", ".xml", ".yaml", ".yml", ".j2", ".jinja", ".sql", ".py", ".sh"}
LONGEST_FILE_NAME = 255  # characters
LARGEST_SCRIPT = 2**21  # bytes. A larger file is a program, such as the interpreter


class DataFile(NamedTuple):
    path: Path
    is_read: bool  # for certain. Otherwise it is only named, and may be one that the code writes


class FileWatch:
    """Notices when one of these files is changed under a running job."""

    def __init__(
        self, values: Mapping[str, Any], warn: Callable[[str], None], *, are_copied: bool = False
    ) -> None:
        """Where the files `are_copied` to a cluster's nodes, the run does not need the originals to stay."""
        self._warn = warn
        self._are_copied = are_copied
        data = data_files_of_code(values).values()
        inputs = [*command_files(values), *(file.path for file in data if file.is_read)]
        self._digests = {file: file_digest(file) for file in inputs}
        self._stamps = {file: _stamp(file) for file in (*inputs, *(file.path for file in data))}

    def check(self) -> None:
        """Stop if an input has changed. A file that the code itself may be writing is only pointed out."""
        for file in [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]:
            if file not in self._digests:
                del self._stamps[file]
                self._warn(
                    f"{file}, which your code names, has changed during the run. If the code reads it, stop and "
                    "resume, so that scores from before are not compared with later ones."
                )
            elif file.is_file() and file_digest(file) == self._digests[file]:
                self._stamps[file] = _stamp(file)
            elif file.exists() or not self._are_copied:
                raise changed_under_the_run(file)


def changed_under_the_run(file: Path | str) -> RunFailed:
    return RunFailed(
        f"Stopped, because {file} has changed, and the run depends on it. Resume to go on with the new version, or "
        "put the old one back first."
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGITS]


def _stamp(file: Path) -> tuple[int, int] | None:
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def command_files(values: Mapping[str, Any]) -> list[Path]:
    """Return the files that an agent's command line names, with the modules that its Python scripts import."""
    named: list[Path] = []
    for table in (values, *tables_in(values).values()):
        line = with_absolute_paths({"command": table.get("command")})["command"]
        with suppress(ValueError):  # a line that cannot be split is refused where it is checked
            words = [
                Path(word) for word in shlex.split(line or "") if len(word) <= LONGEST_FILE_NAME
            ]
            named += [word.resolve() for word in words if word.is_absolute() and word.is_file()]
    named = [file for file in named if file.stat().st_size <= LARGEST_SCRIPT]
    scripts = read_with_imports([file for file in named if file.suffix == ".py"], Path.read_bytes)
    return sorted({*named, *scripts})


def data_files_of_code(values: Mapping[str, Any]) -> dict[str, DataFile]:
    """Return the data files that the user's code names in its text or gets as an option, by the names they go by.

    Those that it writes and never reads are no inputs, and are left out.
    """
    tables = (values, *tables_in(values).values())
    options = [
        option for table in tables for key in OPTIONS for option in _options_in(table.get(key))
    ]
    mentions = [(text, Path.cwd()) for _, text in options]
    read: set[str] = set()
    written: set[str] = set()
    functions = list(functions_in(values))
    for file, source in sources_of(functions).items():
        module = parsed(source)
        # The script that started the run also names the run's own data and output.
        code = _definitions(module, functions) if _is_main_script(file) else module
        uses = file_uses(code, module, options)
        mentions += [(text, file.parent) for text in sorted(uses.named)]
        read |= uses.only_read
        written |= uses.only_written

    found = {}
    for name, folder in mentions:
        suffix = Path(name).suffix.lower() if len(name) <= LONGEST_FILE_NAME else ""
        is_input = suffix in DATA_SUFFIXES or (suffix and name in read)
        if name in written or not is_input:
            continue
        for path in (Path(name), folder / name):
            with suppress(OSError, ValueError):
                if path.is_file() and not _is_a_result(path.resolve()):
                    found[path.name] = DataFile(path.resolve(), name in read)
    return found


def _definitions(module: ast.Module, functions: list[Function]) -> ast.Module:
    """Return the part of a module that defines these functions."""
    names = set(map(name_of, functions))
    definitions = [
        node
        for node in ast.walk(module)
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    ]
    return ast.Module([definition for definition in definitions if definition.name in names], [])


def _is_a_result(file: Path) -> bool:
    """Say whether a file is in a run folder. Code that names one reads what a run wrote, as a rule."""
    return any(RunFolder(folder).is_run() for folder in file.parents)


def _is_main_script(file: Path) -> bool:
    main = getattr(sys.modules["__main__"], "__file__", None)
    return main is not None and Path(main).resolve() == file


def _options_in(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    """Yield each text among options, after the name of the argument that the code gets it in."""
    if isinstance(value, str):
        yield name, value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _options_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _options_in(item, name)
