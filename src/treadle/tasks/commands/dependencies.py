"""Works out which files a command needs: its programs, their libraries and the agent's code."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from treadle.tasks.commands.agent_files import is_code, is_general_folder
from treadle.tasks.sandbox import bwrap

# What programs look up about the system. The rest of /etc can hold passwords.
SYSTEM_SETTINGS = (
    "/etc/hosts",
    "/etc/nsswitch.conf",
    "/etc/resolv.conf",
    "/etc/services",
    "/etc/protocols",
    "/etc/localtime",
    "/etc/os-release",
    "/etc/mime.types",
    "/etc/fonts",
    "/etc/ssl/certs",
    "/etc/ssl/openssl.cnf",
    "/etc/pki/tls/certs",
    "/etc/pki/ca-trust",
    "/sys/devices/system/cpu",
)
# These are always there, because scripts and the model's commands call them.
INTERPRETERS = ("python", "python3", "node")
# One of these beside a `bin` folder shows that its parent is an installation.
INSTALLATION_MARKS = ("pyvenv.cfg", "conda-meta", "include", "lib/node_modules")
# An absolute path within a longer word, as in `--config=/a/b` or `sh -c 'python /a/b.py'`.
PATH_IN_A_WORD = re.compile(r"(?<![\w./}])/[^\s:;,'\"|&<>()]+")
PROBE_SECONDS = 60

# This prints the interpreter, its two prefixes, and the folders that it imports from, including
# those of editable installs.
PYTHON_PROBE = """
import sys
finders = [module for name, module in sys.modules.items() if name.startswith("__editable__")]
editable = [path for finder in finders for path in getattr(finder, "MAPPING", {}).values()]
print("\\n".join([sys.executable, sys.prefix, sys.base_prefix] + sys.path + editable))
"""


class CommandDependencies:
    """The paths that a command needs. They are real paths, and `links` has the links to them."""

    def __init__(self, words: Sequence[str], variables: Mapping[str, str]) -> None:
        """Examine a command line, which will run with these environment variables.

        Its columns must not be filled in yet, since a row's text may give access to nothing.
        """
        self.installed: set[Path] = set()  # shown whole
        self.code_folders: set[Path] = set()  # shown with only their code
        self.named_files: set[Path] = set()  # named on the command line
        self.links: dict[Path, Path] = {}  # each with its target
        self._variables = variables
        self._programs: set[Path] = set()
        self._probes: dict[str, list[str]] = {}
        self.search_path = self._search_path_without_shims()

        for place in (*bwrap.SYSTEM_PATHS, *SYSTEM_SETTINGS):
            self._add_installed(Path(place))
        for java_settings in Path("/etc").glob("java*"):
            self._add_installed(java_settings)
        # This Python runs `entry.py`.
        for part in bwrap.installed_parts(Path(sys.base_prefix)):
            self._add_installed(part)
        for name in INTERPRETERS:
            self._add_program_by_name(name)
        for word in words:
            self._add_word(word)

    def follow_links(self, path: Path) -> Path:
        """Return the real path of something that exists, and note each link on the way."""
        real_path = Path("/")
        for part in path.absolute().parts[1:]:
            real_path = Path(os.path.normpath(real_path / part))
            if real_path.is_symlink():
                target = real_path.readlink()
                self.links[real_path] = target
                real_path = self.follow_links(real_path.parent / target)
        return real_path

    def add_program(self, path: Path) -> None:
        """Add a program or a script, with its interpreter and all that it was installed with."""
        if path in self._programs or not path.is_file():
            return
        self._programs.add(path)
        real_path = self.follow_links(path)
        self._add_installation(path.parent)
        self._add_installation(real_path.parent)
        if re.fullmatch(r"(python|pypy)[\d.]*", path.name):
            self._add_python(path)

        if self.is_installed(real_path):
            self._add_interpreter_of(real_path)
            return
        self.named_files.add(real_path)
        if _first_line(real_path).startswith("#!") or is_code(real_path):
            self._add_interpreter_of(real_path)
            self._add_project(real_path.parent)

    def is_installed(self, real_path: Path) -> bool:
        """Say whether a path is shown anyway, as part of something that is installed."""
        for place in (real_path, *real_path.parents):
            if place in self.installed:
                return True
            if str(place) in bwrap.PROJECT_FOLDERS:
                return False
        return False

    def _search_path_without_shims(self) -> str:
        """Return PATH with real programs in place of a version manager's shims.

        A shim is a stand-in that picks a version, for which it needs the user's home folder.
        """
        user_path = self._variables["PATH"]
        folders = [folder for folder in user_path.split(os.pathsep) if folder.startswith("/")]
        for name in INTERPRETERS:
            program = shutil.which(name, path=user_path)
            if program is None:
                continue
            program_folder = str(Path(program).parent)
            if program_folder not in folders:
                continue
            probe_lines = self._probe(program)
            if not probe_lines:
                continue
            real_program = Path(probe_lines[0])
            if real_program.resolve() != Path(program).resolve():
                folders.insert(folders.index(program_folder), str(real_program.parent))
        kept = [folder for folder in dict.fromkeys(folders) if Path(folder).name != "shims"]
        return os.pathsep.join(kept)

    def _probe(self, interpreter: str) -> list[str]:
        """Ask Python or Node about itself, and return the lines that it prints, or none on failure.

        The first line is the program that really ran.
        """
        if interpreter in self._probes:
            return self._probes[interpreter]
        if Path(interpreter).name == "node":
            arguments = ["-p", "process.execPath"]
        else:
            arguments = ["-c", PYTHON_PROBE]
        # A version manager chooses by the user's variables, so the probe gets them all.
        variables = {**os.environ, "PYTHONPATH": self._variables.get("PYTHONPATH", "")}
        probe = subprocess.run(
            [interpreter, *arguments],
            env=variables,
            capture_output=True,
            text=True,
            timeout=PROBE_SECONDS,
        )
        lines = []
        if probe.returncode == 0:
            lines = probe.stdout.splitlines()
        self._probes[interpreter] = lines
        return lines

    def _add_word(self, word: str) -> None:
        """Add the programs, files and folders that one word of a command line names."""
        self._add_program_by_name(word)
        for name in [word, *PATH_IN_A_WORD.findall(word)]:
            # `Path.exists` would raise on a word that is too long for a file's name.
            if name.startswith("/") and os.path.exists(name):  # noqa: PTH110
                self._add_named_path(Path(name))

    def _add_named_path(self, path: Path) -> None:
        if path.is_file():
            if is_code(path) or os.access(path, os.X_OK):
                self.add_program(path)
            else:
                self.named_files.add(self.follow_links(path))
        elif path.is_dir() and not is_general_folder(path.resolve()):
            self._add_project(self.follow_links(path))

    def _add_program_by_name(self, name: str) -> None:
        if "/" in name:
            return
        program = shutil.which(name, path=self.search_path)
        if program is not None:
            self.add_program(Path(program))

    def _add_installed(self, path: Path) -> None:
        if path.exists():
            self.installed.add(self.follow_links(path))

    def _add_installation(self, program_folder: Path) -> None:
        """Add the Python or Conda environment, Node version or `node_modules` around a program."""
        for folder in reversed([program_folder, *program_folder.parents]):
            if folder.name == "node_modules":
                self._add_installed(folder)
                return

        prefix = program_folder.parent
        is_marked = any((prefix / mark).exists() for mark in INSTALLATION_MARKS)
        if program_folder.name != "bin" or not is_marked or is_general_folder(prefix.resolve()):
            return
        for part in bwrap.installed_parts(prefix):
            self._add_installed(part)
        # An environment's scripts may not name its Python in their first line.
        self.add_program(program_folder / "python")

    def _add_python(self, interpreter: Path) -> None:
        """Add a Python's installation, and all that it imports from."""
        probe_lines = self._probe(str(interpreter))
        if not probe_lines:
            return
        _, prefix, base_prefix, *import_path = probe_lines
        for root in (Path(prefix), Path(base_prefix)):
            if is_general_folder(root):
                self._add_installed(root / "bin")
                continue
            for part in bwrap.installed_parts(root):
                self._add_installed(part)
        for entry in import_path:
            if entry:
                self._add_import_path_entry(Path(entry))

    def _add_import_path_entry(self, entry: Path) -> None:
        if not entry.exists() or self.is_installed(self.follow_links(entry)):
            return
        is_standard_library = entry.name.startswith(("python3", "lib-dynload"))
        if entry.is_file() or is_standard_library or entry.name.endswith("-packages"):
            self._add_installed(entry)
        else:
            self.code_folders.add(self.follow_links(entry))

    def _add_interpreter_of(self, script: Path) -> None:
        line = _first_line(script)
        if line.startswith("#!"):
            for word in line.removeprefix("#!").split():
                self._add_word(word)

    def _add_project(self, folder: Path) -> None:
        """Add the code beside a script, and what that code may load."""
        self.code_folders.add(folder)

        # Node also looks in the folders above, for its package and for libraries.
        ancestors = [folder, *folder.parents]
        for ancestor in ancestors:
            if (ancestor / "package.json").is_file() and not is_general_folder(ancestor):
                self.code_folders.add(ancestor)
                break
        for ancestor in ancestors:
            self._add_installed(ancestor / "node_modules")

        # A shell script may activate a virtual environment of the project.
        if not is_general_folder(folder):
            for mark in (*folder.glob("pyvenv.cfg"), *folder.glob("*/pyvenv.cfg")):
                self._add_installation(mark.parent / "bin")


def without_shims(words: Sequence[str]) -> list[str]:
    """Return a command in which a version manager's shim is looked up on the sandbox's PATH."""
    program, *arguments = words
    if Path(program).parent.name == "shims":
        program = Path(program).name
    return [program, *arguments]


def _first_line(path: Path) -> str:
    if not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return file.readline(500).decode(errors="replace")
