"""Works out which of this machine's files a command needs: its programs, their libraries and the agent's code."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.tasks.commands.code import is_code, is_shared
from treadle.tasks.sandbox import bwrap

# What programs look up about the system. The rest of /etc can hold passwords.
SYSTEM_SETTINGS = (
    *(
        "/etc/hosts",
        "/etc/nsswitch.conf",
        "/etc/resolv.conf",
        "/etc/services",
        "/etc/protocols",
        "/etc/localtime",
    ),
    *("/etc/os-release", "/etc/mime.types", "/etc/fonts", "/etc/ssl/certs", "/etc/ssl/openssl.cnf"),
    *("/etc/pki/tls/certs", "/etc/pki/ca-trust", "/sys/devices/system/cpu"),
)
INSTALLATION_MARKS = ("pyvenv.cfg", "conda-meta", "include", "lib/node_modules")
PATH_IN_A_WORD = re.compile(
    r"(?<![\w./}])/[^\s:;,'\"|&<>()]+"
)  # as in `--config=/a/b` or `sh -c 'python /a/b.py'`
PROBE_SECONDS = 60

# Prints the interpreter, its two prefixes, and the folders that it imports from, those of editable installs included.
PYTHON_PROBE = """
import sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
editable = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
print("\\n".join([sys.executable, sys.prefix, sys.base_prefix] + sys.path + editable))
"""


class Needs:
    """All its paths are real ones, and `links` has the links that lead to them."""

    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        """`words` is the command before its columns are filled in, since a row's text must open nothing."""
        self.installed: set[Path] = set()  # shown whole
        self.code_folders: set[Path] = set()  # shown with only their code
        self.named_files: set[Path] = set()  # on the command line
        self.links: dict[Path, Path] = {}
        self._environment = environment
        self._programs: set[Path] = set()
        self._probes: dict[str, list[str]] = {}
        self.search_path = self._search_path()

        for place in (*bwrap.SYSTEM, *SYSTEM_SETTINGS, *map(str, Path("/etc").glob("java*"))):
            self._add_installed(Path(place))
        for part in bwrap.installed_parts(Path(sys.base_prefix)):  # it runs the entry script
            self._add_installed(part)
        for name in (
            "python",
            "python3",
            "node",
        ):  # which scripts and the model's own commands call
            self._add_by_name(name)
        for word in words:
            self._add_word(word)

    def follow(self, path: Path) -> Path:
        """Return the real path of something that exists, and note each link on the way."""
        real = Path("/")
        for part in path.absolute().parts[1:]:
            real = Path(os.path.normpath(real / part))
            if real.is_symlink():
                self.links[real] = real.readlink()
                real = self.follow(real.parent / real.readlink())
        return real

    def add_program(self, path: Path) -> None:
        """Add a program or a script, with its interpreter and all that it was installed with."""
        if path in self._programs or not path.is_file():
            return
        self._programs.add(path)
        real = self.follow(path)
        self._add_installation(path.parent)
        self._add_installation(real.parent)
        if re.fullmatch(r"(python|pypy)[\d.]*", path.name):
            self._add_python(path)
        if self.is_installed(real):
            self._add_interpreter(real)
            return
        self.named_files.add(real)
        if _first_line(real).startswith("#!") or is_code(real):
            self._add_interpreter(real)
            self._add_project(real.parent)

    def is_installed(self, real: Path) -> bool:
        for folder in (real, *real.parents):
            if folder in self.installed:
                return True
            if str(folder) in bwrap.PROJECT_FOLDERS:
                return False
        return False

    def _search_path(self) -> str:
        """Return PATH with real programs in place of a version manager's stand-ins, which need the user's home."""
        folders = [
            folder
            for folder in self._environment["PATH"].split(os.pathsep)
            if folder.startswith("/")
        ]
        for name in ("python", "python3", "node"):
            found = shutil.which(name, path=self._environment["PATH"])
            if not found or str(Path(found).parent) not in folders:
                continue
            told = self._probe(found)
            if told and Path(told[0]).resolve() != Path(found).resolve():
                folders.insert(folders.index(str(Path(found).parent)), str(Path(told[0]).parent))
        return os.pathsep.join(
            folder for folder in dict.fromkeys(folders) if Path(folder).name != "shims"
        )

    def _probe(self, interpreter: str) -> list[str]:
        """Ask Python or Node about itself. The first line of the answer is the program that really ran."""
        if interpreter not in self._probes:
            question = (
                ["-p", "process.execPath"]
                if Path(interpreter).name == "node"
                else ["-c", PYTHON_PROBE]
            )
            # A version manager chooses by the user's own variables.
            variables = {**os.environ, "PYTHONPATH": self._environment.get("PYTHONPATH", "")}
            answer = subprocess.run(
                [interpreter, *question],
                env=variables,
                capture_output=True,
                text=True,
                timeout=PROBE_SECONDS,
            )
            self._probes[interpreter] = [] if answer.returncode else answer.stdout.splitlines()
        return self._probes[interpreter]

    def _add_word(self, word: str) -> None:
        self._add_by_name(word)
        for name in [word, *PATH_IN_A_WORD.findall(word)]:
            if not (name.startswith("/") and os.path.exists(name)):  # noqa: PTH110 (pathlib's raises on a long word)
                continue
            path = Path(name)
            if path.is_file() and (is_code(path) or os.access(path, os.X_OK)):
                self.add_program(path)
            elif path.is_file():
                self.named_files.add(self.follow(path))
            elif path.is_dir() and not is_shared(path.resolve()):
                self._add_project(self.follow(path))

    def _add_by_name(self, name: str) -> None:
        found = None if "/" in name else shutil.which(name, path=self.search_path)
        if found:
            self.add_program(Path(found))

    def _add_installed(self, path: Path) -> None:
        if path.exists():
            self.installed.add(self.follow(path))

    def _add_installation(self, program_folder: Path) -> None:
        """Add the virtual environment, Conda environment, Node version or package folder that a program lies in."""
        for folder in reversed([program_folder, *program_folder.parents]):
            if folder.name == "node_modules":
                self._add_installed(folder)
                return
        prefix = program_folder.parent
        is_marked = any((prefix / mark).exists() for mark in INSTALLATION_MARKS)
        if program_folder.name == "bin" and is_marked and not is_shared(prefix.resolve()):
            for part in bwrap.installed_parts(prefix):
                self._add_installed(part)
            if (
                program_folder / "python"
            ).exists():  # its scripts may not name it in their first line
                self.add_program(program_folder / "python")

    def _add_python(self, interpreter: Path) -> None:
        told = self._probe(str(interpreter))
        if not told:
            return
        _, prefix, base_prefix, *import_path = told
        for root in (Path(prefix), Path(base_prefix)):
            parts = [root / "bin"] if is_shared(root) else bwrap.installed_parts(root)
            for part in parts:
                self._add_installed(part)
        for entry in map(Path, filter(None, import_path)):
            if not entry.exists() or self.is_installed(self.follow(entry)):
                continue
            holds_packages = entry.name.endswith("-packages") or entry.name.startswith(
                ("python3", "lib-dynload")
            )
            if entry.is_file() or holds_packages:
                self._add_installed(entry)
            else:
                self.code_folders.add(self.follow(entry))

    def _add_interpreter(self, script: Path) -> None:
        line = _first_line(script)
        for word in line[2:].split() if line.startswith("#!") else ():
            self._add_word(word)

    def _add_project(self, folder: Path) -> None:
        """Add a script's neighbours. Node also looks in the folders above, for its package and for libraries."""
        self.code_folders.add(folder)
        upwards = [folder, *folder.parents]
        packages = [
            above
            for above in upwards
            if (above / "package.json").is_file() and not is_shared(above)
        ]
        self.code_folders.update(packages[:1])
        for above in upwards:
            self._add_installed(above / "node_modules")
        if not is_shared(folder):
            for mark in (
                *folder.glob("pyvenv.cfg"),
                *folder.glob("*/pyvenv.cfg"),
            ):  # a shell script may activate it
                self._add_installation(mark.parent / "bin")


def without_shims(words: Sequence[str]) -> list[str]:
    """A program that is named by its version manager's stand-in is looked for on the sandbox's PATH instead."""
    program = Path(words[0])
    return [program.name if program.parent.name == "shims" else words[0], *words[1:]]


def _first_line(path: Path) -> str:
    if not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return file.readline(500).decode(errors="replace")
