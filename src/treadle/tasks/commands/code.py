"""Tells an agent's code from the other files that lie beside it: data with answers, keys, and runs."""

import os
import re
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from treadle.runtime import credentials

CODE_SUFFIXES = frozenset(
    {
        ".py",
        ".so",
        ".js",
        ".mjs",
        ".cjs",
        ".jsx",
        ".ts",
        ".mts",
        ".cts",
        ".tsx",
        ".node",
        ".wasm",
        ".sh",
        ".bash",
    }
    | {
        ".rb",
        ".pl",
        ".pm",
        ".lua",
        ".php",
        ".r",
        ".jl",
        ".java",
        ".class",
        ".jar",
        ".awk",
        ".jq",
        ".j2",
        ".jinja",
    }
)
TEXT_SUFFIXES = frozenset({".txt", ".md", ".json", ".yaml", ".yml", ".toml", ".ini", ".cfg"})
AGENT_TEXT = re.compile(
    r"config|settings|prompt|template|instruction|system|schema|tools|^package\.json$",
    re.IGNORECASE,
)
SECRET_NAME = re.compile(
    r"secret|credential|password|api.?keys?\b|^id_[a-z0-9]+$|\.(env|pem|key|p12)$", re.IGNORECASE
)
ANSWER_NAME = re.compile(r"(answers|solutions?|tests?|data|datasets?)(\.\w+)?", re.IGNORECASE)
CROWDED = 2000  # entries, beyond which a folder without code is taken for data
LARGEST_SEARCHED = 2**20  # bytes of a file that is searched for keys


def is_code(path: Path) -> bool:
    return path.suffix.lower() in CODE_SUFFIXES


def is_shared(folder: Path) -> bool:
    """Whether a folder holds all kinds of things, as a home folder does, and is no one project's."""
    home = Path.home().resolve()
    return home.is_relative_to(folder) or folder in (
        home / ".local",
        Path("/tmp"),
        Path(tempfile.gettempdir()),
    )


def is_run(folder: Path) -> bool:
    return (folder / "recipe.toml").exists() and (folder / "metrics.jsonl").exists()


def looks_secret(path: Path) -> bool:
    """Whether a file that is not code has a secret's name, or is text that holds one."""
    if path.name.startswith(".") or SECRET_NAME.search(path.name):
        return True
    return bool(credentials.in_option(_beginning(path)))


def code_in(folder: Path, private: Collection[Path]) -> Iterator[Path]:
    """Yield the source files in and below a folder, with the prompts and configuration that go with them."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith(".")]
    if len(entries) > CROWDED and not any(map(is_code, entries)):
        return
    for entry in entries:
        if not os.access(entry, os.R_OK) or entry in private:
            continue
        if entry.is_file():
            if entry.resolve() not in private and _belongs_to_the_agent(entry.resolve()):
                yield entry
        elif entry.is_dir() and not entry.is_symlink() and _may_hold_code(entry):
            yield from code_in(entry, private)


def _may_hold_code(folder: Path) -> bool:
    if (
        not os.access(folder, os.X_OK)
        or folder.name in ("node_modules", "__pycache__")
        or is_run(folder)
    ):
        return False
    if (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists():
        return False
    if _is_package(folder):
        return folder.name not in ("test", "tests")
    return not (is_shared(folder.parent) or ANSWER_NAME.fullmatch(folder.name))


def _belongs_to_the_agent(file: Path) -> bool:
    in_package = _is_package(file.parent)
    is_script = not file.suffix and os.access(file, os.X_OK) and _beginning(file).startswith("#!")
    if is_code(file) or is_script:
        if (
            SECRET_NAME.search(file.name) and not in_package
        ):  # a library's module of that name holds none
            return False
        return not credentials.holds_provider_key(_beginning(file))
    if file.suffix.lower() not in TEXT_SUFFIXES or ANSWER_NAME.fullmatch(file.name):
        return False
    is_wanted = AGENT_TEXT.search(file.name) or AGENT_TEXT.match(file.parent.name)
    return bool(is_wanted) and not looks_secret(file)


def _is_package(folder: Path) -> bool:
    return (folder / "__init__.py").exists()


def _beginning(file: Path) -> str:
    with file.open("rb") as opened:
        return opened.read(LARGEST_SEARCHED).decode(errors="replace")
