"""Tells an agent's code from the other files beside it: data with answers, keys, and runs."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from treadle.runtime.security import credentials

CODE_SUFFIX = re.compile(
    r"\.(py|so|js|mjs|cjs|jsx|ts|mts|cts|tsx|node|wasm|sh|bash"
    r"|rb|pl|pm|lua|php|r|jl|java|class|jar|awk|jq|j2|jinja)"
)
TEXT_SUFFIXES = frozenset({".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"})
# These three match the names of files and folders.
AGENT_TEXT_NAME = re.compile(
    r"config|settings|prompt|template|instruction|system|schema|tools|^package\.json$",
    re.IGNORECASE,
)
SECRET_NAME = re.compile(
    r"secret|credential|password|api.?keys?\b|^id_[a-z0-9]+$|\.(env|pem|key|p12)$", re.IGNORECASE
)
ANSWER_NAME = re.compile(r"(answers|solutions?|tests?|data|datasets?)(\.\w+)?", re.IGNORECASE)
# A folder with more entries than this, and no code among them, is taken for data.
DATA_FOLDER_ENTRIES = 2000
# So much of a file is searched for keys.
SEARCHED_BYTES = 2**20


def is_code(path: Path) -> bool:
    """Say whether a file's suffix is that of source code or of a library."""
    return bool(CODE_SUFFIX.fullmatch(path.suffix.lower()))


def is_general_folder(folder: Path) -> bool:
    """Say whether a folder holds all kinds of things, as a home does, and is no one project's."""
    home = Path.home().resolve()
    if home.is_relative_to(folder):
        return True
    return folder in (home / ".local", Path("/tmp"), Path(tempfile.gettempdir()))


def is_run_folder(folder: Path) -> bool:
    """Say whether a folder holds a run of Treadle, whose episodes may hold answers."""
    return (folder / "recipe.toml").exists() and (folder / "metrics.jsonl").exists()


def looks_secret(path: Path) -> bool:
    """Say whether a file that is not code has a secret's name, or is text that holds a secret."""
    if path.name.startswith(".") or SECRET_NAME.search(path.name):
        return True
    return bool(credentials.in_option(_read_start(path)))


def agent_files_in(folder: Path, private: Collection[Path]) -> Iterator[Path]:
    """Yield the source files in and below a folder, with their prompts and configuration."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    if len(entries) > DATA_FOLDER_ENTRIES and not any(map(is_code, entries)):
        return
    for entry in entries:
        if not os.access(entry, os.R_OK) or entry in private:
            continue
        if entry.is_file():
            real_file = entry.resolve()
            if real_file not in private and _belongs_to_the_agent(real_file):
                yield entry
        elif entry.is_dir() and not entry.is_symlink() and _may_hold_code(entry):
            yield from agent_files_in(entry, private)


def _may_hold_code(folder: Path) -> bool:
    if not os.access(folder, os.X_OK) or folder.name in ("node_modules", "__pycache__"):
        return False
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    if is_environment or is_run_folder(folder):
        return False
    if _is_package(folder):
        return folder.name not in ("test", "tests")
    return not (is_general_folder(folder.parent) or ANSWER_NAME.fullmatch(folder.name))


def _belongs_to_the_agent(file: Path) -> bool:
    if is_code(file) or _is_script(file):
        # A library's module with a name such as `credentials.py` holds no secret.
        if SECRET_NAME.search(file.name) and not _is_package(file.parent):
            return False
        return not credentials.holds_provider_key(_read_start(file))
    if file.suffix.lower() not in TEXT_SUFFIXES or ANSWER_NAME.fullmatch(file.name):
        return False
    if not (AGENT_TEXT_NAME.search(file.name) or AGENT_TEXT_NAME.match(file.parent.name)):
        return False
    return not looks_secret(file)


def _is_script(file: Path) -> bool:
    return not file.suffix and os.access(file, os.X_OK) and _read_start(file).startswith("#!")


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


def _read_start(path: Path) -> str:
    with path.open("rb") as file:
        return file.read(SEARCHED_BYTES).decode(errors="replace")
