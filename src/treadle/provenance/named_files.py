"""Files that a run depends on and cannot hold in memory.

These are the scripts of an agent that is run as a command, and data that the user's code opens.
"""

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
from treadle.runtime.storage.folder import RunFolder
from treadle.tasks.functions import name_of
from treadle.tasks.pinning import sources_of
from treadle.tasks.settings import Function
from treadle.tasks.source_code import parse_source, read_with_imports

# A fingerprint has this many digits of a SHA-256. It guards against accidents, not forgery.
FINGERPRINT_DIGITS = 16
# The user's code gets these settings as arguments.
OPTION_SETTINGS = ("reward_options", "task_options", "env_args", "env_ranges", "eval_env_args")
# A file with one of these suffixes counts as soon as the code names it. Any other counts only if
# the code is seen to read it.
DATA_SUFFIXES = {
    *(".csv", ".tsv", ".xlsx", ".parquet", ".npy", ".npz", ".db", ".sqlite"),
    *(".json", ".jsonl", ".toml", ".xml", ".yaml", ".yml"),
    *(".md", ".txt", ".j2", ".jinja", ".sql", ".py", ".sh"),
}
LONGEST_FILE_NAME = 255  # characters
LARGEST_SCRIPT = 2**21  # bytes. A larger file is a program, such as the interpreter


class DataFile(NamedTuple):
    """A file that the user's code names."""

    path: Path
    is_read: bool  # for certain. Otherwise it may be one that the code writes


class _Option(NamedTuple):
    """A string among the options of the user's code."""

    argument: str  # the name that the code gets it under
    text: str


class _Mention(NamedTuple):
    """A string that may name a file."""

    name: str
    folder: Path  # where a relative name may start, besides the working directory


class FileWatcher:
    """Notices when a file that a run depends on is changed during the run.

    If the files `are_copied` to a cluster's nodes, the originals may be removed.
    """

    def __init__(
        self, values: Mapping[str, Any], warn: Callable[[str], None], *, are_copied: bool = False
    ) -> None:
        self._warn = warn
        self._are_copied = are_copied
        data_files = data_files_of_code(values).values()
        inputs = command_files(values)
        inputs += [file.path for file in data_files if file.is_read]
        watched = inputs + [file.path for file in data_files]
        self._input_digests = {file: file_digest(file) for file in inputs}
        self._stamps = {file: _stamp(file) for file in watched}

    def check(self) -> None:
        """Stop if an input has changed. Only warn of a file that the code may itself be writing."""
        touched = [file for file, stamp in self._stamps.items() if _stamp(file) != stamp]
        for file in touched:
            if file in self._input_digests:
                self._check_input(file)
                continue
            # One warning is enough.
            del self._stamps[file]
            self._warn(
                f"{file}, which your code names, has changed during the run. "
                "If the code reads it, stop and resume, "
                "so that scores from before are not compared with later ones."
            )

    def _check_input(self, file: Path) -> None:
        if file.is_file() and file_digest(file) == self._input_digests[file]:
            # It was saved again with the same content.
            self._stamps[file] = _stamp(file)
            return
        if self._are_copied and not file.exists():
            return
        raise changed_input_error(file)


def changed_input_error(file: Path | str) -> RunFailed:
    """Return the error that stops a run because one of its inputs has changed."""
    return RunFailed(
        f"Stopped, because {file} has changed, and the run depends on it. "
        "Resume to go on with the new version, or put the old one back first."
    )


def file_digest(path: Path) -> str:
    """Return the fingerprint of a file's bytes."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:FINGERPRINT_DIGITS]


def _stamp(file: Path) -> tuple[int, int] | None:
    """Return a value that changes when the file is written or removed, without reading it."""
    try:
        status = file.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns


def command_files(values: Mapping[str, Any]) -> list[Path]:
    """Return the files that an agent's command names, and the modules that its scripts import."""
    files: list[Path] = []
    for table in _recipe_and_tasks(values):
        files += _files_in_command(table.get("command"))
    scripts = [file for file in files if file.stat().st_size <= LARGEST_SCRIPT]
    python_scripts = [file for file in scripts if file.suffix == ".py"]
    modules = read_with_imports(python_scripts, Path.read_bytes)
    return sorted({*scripts, *modules})


def _files_in_command(command: str | None) -> list[Path]:
    line = with_absolute_paths({"command": command})["command"]
    try:
        words = shlex.split(line or "")
        paths = [Path(word) for word in words if len(word) <= LONGEST_FILE_NAME]
        return [path.resolve() for path in paths if path.is_absolute() and path.is_file()]
    except ValueError:
        # A line that cannot be split is refused where the command is checked.
        return []


def data_files_of_code(values: Mapping[str, Any]) -> dict[str, DataFile]:
    """Return the data files that the user's code names or gets as an option, by their names.

    Those that it writes and never reads are no inputs, and are left out.
    """
    options = _options(values)
    mentions = [_Mention(option.text, Path.cwd()) for option in options]
    read: set[str] = set()
    written: set[str] = set()
    functions = list(functions_in(values))
    for file, source in sources_of(functions).items():
        module = parse_source(source)
        code = module
        if _is_main_script(file):
            # The rest of the script that started the run names the run's own data and output.
            code = _definitions(module, functions)
        uses = file_uses(code, module, tuple(options))
        mentions += [_Mention(name, file.parent) for name in sorted(uses.named)]
        read |= uses.only_read
        written |= uses.only_written

    data_files: dict[str, DataFile] = {}
    for name, folder in mentions:
        is_read = name in read
        if name in written or not _may_be_input(name, is_read=is_read):
            continue
        for path in (Path(name), folder / name):
            # A string need not be a valid path.
            with suppress(OSError, ValueError):
                if path.is_file() and not _is_in_a_run(path.resolve()):
                    _add_by_name(data_files, path.name, DataFile(path.resolve(), is_read))
    return data_files


def _add_by_name(data_files: dict[str, DataFile], name: str, file: DataFile) -> None:
    """Add a file under its bare name, which stays the same if the user's project is moved.

    Another file that had this name stays too, under a name with as many of its folders as it takes.
    """
    namesake = data_files.get(name)
    data_files[name] = file
    if namesake is None or namesake.path == file.path:
        return
    for folder in namesake.path.parents:
        name = f"{folder.name}/{name}"
        if name not in data_files or data_files[name].path == namesake.path:
            data_files[name] = namesake
            return


def _may_be_input(name: str, *, is_read: bool) -> bool:
    if len(name) > LONGEST_FILE_NAME:
        return False
    suffix = Path(name).suffix.lower()
    if not suffix:
        return False
    return is_read or suffix in DATA_SUFFIXES


def _definitions(module: ast.Module, functions: list[Function]) -> ast.Module:
    """Return the part of a module that defines these functions."""
    names = set(map(name_of, functions))
    definitions: list[ast.stmt] = []
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name in names:
            definitions.append(node)
    return ast.Module(body=definitions, type_ignores=[])


def _is_in_a_run(file: Path) -> bool:
    """Say whether a file is in a run folder, where it is as a rule a result and no input."""
    return any(RunFolder(folder).is_run() for folder in file.parents)


def _is_main_script(file: Path) -> bool:
    main = getattr(sys.modules["__main__"], "__file__", None)
    return main is not None and Path(main).resolve() == file


def _recipe_and_tasks(values: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the recipe's own settings, and those of each task in a mix."""
    return [values, *tables_in(values).values()]


def _options(values: Mapping[str, Any]) -> list[_Option]:
    options: list[_Option] = []
    for table in _recipe_and_tasks(values):
        for setting in OPTION_SETTINGS:
            options.extend(_options_in(table.get(setting)))
    return options


def _options_in(value: Any, argument: str = "") -> Iterator[_Option]:
    if isinstance(value, str):
        yield _Option(argument, value)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _options_in(item, key)
    elif isinstance(value, list):
        for item in value:
            yield from _options_in(item, argument)
