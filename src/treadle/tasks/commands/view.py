"""The files that a sandboxed command sees, each at its usual path and read-only.

The view starts from a skeleton: a folder that stands for `/` and holds copies of the agent's code. Installed programs
and the paths that the user named are mounted on it. The skeleton is mounted again over what those must hide.
"""

import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from treadle.errors import UserError
from treadle.tasks.commands.code import SECRET_NAME, code_in, is_code, is_run, looks_secret
from treadle.tasks.commands.needs import Needs
from treadle.tasks.sandbox import bwrap

HOME = "/home/agent"
MOST_CODE_FILES = 50_000
KEY_STORES = (
    *(
        ".ssh",
        ".aws",
        ".azure",
        ".gnupg",
        ".kube",
        ".docker",
        ".config",
        ".codex",
        ".claude",
        ".claude.json",
    ),
    *(
        ".netrc",
        ".npmrc",
        ".pypirc",
        ".pgpass",
        ".bash_history",
        ".zsh_history",
        "huggingface/token",
    ),
)


class View:
    def __init__(
        self, skeleton: Path, needs: Needs, named: Sequence[Path], private: Collection[Path]
    ) -> None:
        """`named` are the paths that the user lets it read. `private` ones stay hidden, unless they are named too."""
        self._skeleton = skeleton
        self._sources: dict[Path, Path] = {}  # what is mounted, by its place in the sandbox
        for path in named:
            if path.is_file() and os.access(path, os.X_OK):
                needs.add_program(path)
        opened = {needs.follow(path) for path in named}
        private = {path for path in private if path not in opened}

        self._copy_code(needs, private)
        for path in needs.installed:
            self._mount(path)
        hidden = {*private, *map(Path, bwrap.PROJECT_FOLDERS)}
        for path in opened:
            secrets = set(_secrets_within(path))
            hidden |= secrets
            self._open(path, private | secrets)
        for path in sorted(hidden - opened):
            self._hide(path)
        self._finish_skeleton(needs.links)

    def mounts(self) -> list[str]:
        """Return bubblewrap's words for it. The sandbox must have its /tmp already."""
        words = []
        for entry in (*self._skeleton.iterdir(), *self._copy_of(Path("/tmp")).iterdir()):
            name = f"/{entry.relative_to(self._skeleton)}"
            if entry.is_symlink():
                words += ["--symlink", str(entry.readlink()), name]
            elif name not in ("/tmp", "/dev", "/proc"):  # which are the sandbox's own
                words += ["--ro-bind", str(entry), name]
        for place in sorted(self._sources):  # so that a folder comes before all that is within it
            is_needless = self._sources[place] == place and self._shows_the_real(place.parent)
            if place.exists() and not is_needless:
                words += ["--ro-bind", str(self._sources[place]), str(place)]
        return words

    def _copy_of(self, path: Path) -> Path:
        return self._skeleton / path.relative_to("/")

    def _shows_the_real(self, path: Path) -> bool:
        for place in (path, *path.parents):
            if place in self._sources:
                return self._sources[place] == place
        return False

    def _copy_code(self, needs: Needs, private: Collection[Path]) -> None:
        for file in needs.named_files:
            is_program = is_code(file) or os.access(file, os.X_OK)
            is_private = not set(private).isdisjoint([file, *file.parents]) or any(
                map(is_run, file.parents)
            )
            if is_program or not (is_private or _is_in_a_key_store(file) or looks_secret(file)):
                self._copy(file)
        for folder in needs.code_folders:
            if needs.is_installed(folder) or folder in private or is_run(folder):
                continue
            for number, file in enumerate(code_in(folder, private)):
                if number == MOST_CODE_FILES:
                    raise UserError(
                        f"command: {folder} has too many source files. Give the agent its own folder."
                    )
                self._copy(file)

    def _copy(self, file: Path) -> None:
        copy = self._copy_of(file)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        copy.chmod(0o755 if os.access(file, os.X_OK) else 0o644)

    def _make_room_for(self, path: Path) -> None:
        copy = self._copy_of(path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            copy.mkdir(exist_ok=True)
        else:
            copy.touch()

    def _mount(self, path: Path) -> None:
        self._make_room_for(path)
        self._sources[path] = path

    def _open(self, path: Path, hidden: Collection[Path]) -> None:
        """Root's commands run as another user, so what only its owner may read has to be copied."""
        needed = 0o005 if path.is_dir() else 0o004
        is_readable = os.geteuid() != 0 or path.stat().st_mode & needed == needed
        if is_readable and path not in (
            Path("/"),
            Path("/tmp"),
        ):  # the sandbox has its own of these two
            self._mount(path)
        elif path.is_file():
            self._copy(path)
        elif path.is_dir() and not self._skeleton.is_relative_to(path):
            self._make_room_for(path)
            for child in path.iterdir():
                if not (child in hidden or child.is_symlink()):
                    self._open(child, hidden)
        else:
            raise UserError(
                f"command_paths: {path} cannot be shown whole. Name what the command needs within it."
            )

    def _hide(self, path: Path) -> None:
        if not (path.exists() and self._shows_the_real(path)):
            return
        self._make_room_for(path)
        if path.is_file() and not self._copy_of(path).stat().st_size:
            self._copy_of(path).chmod(0)  # an empty file would pass for the real one
        self._sources[path] = self._copy_of(path)

    def _finish_skeleton(self, links: dict[Path, Path]) -> None:
        for place in ("/tmp", "/etc", HOME, bwrap.WORK):
            self._copy_of(Path(place)).mkdir(parents=True, exist_ok=True)
        for place in ("/etc/passwd", "/etc/group"):
            self._copy_of(Path(place)).touch()
        for link in links:
            self._copy_of(link).parent.mkdir(parents=True, exist_ok=True)
        for folder, _, _ in os.walk(self._skeleton):
            Path(folder).chmod(0o755)  # whatever the umask
        for link, target in links.items():  # last, so that nothing is ever written through one
            if not self._copy_of(link).exists():
                self._copy_of(link).symlink_to(target)


def _is_in_a_key_store(path: Path) -> bool:
    return any(f"/{store}/" in f"{path}/" for store in KEY_STORES)


def _secrets_within(root: Path) -> Iterator[Path]:
    """Yield the key stores, `.env` files and run folders below a folder that the user named."""
    for folder, folders, files in os.walk(root):
        for name in [*folders, *files]:
            path = Path(folder, name)
            is_key_file = name in files and SECRET_NAME.search(name) and not is_code(path)
            is_store = str(path).endswith(tuple(f"/{store}" for store in KEY_STORES))
            is_secret = (
                name.startswith(".env")
                or is_key_file
                or is_store
                or (name in folders and _is_open_run(path))
            )
            if is_secret and not path.is_symlink():  # a link leads only to what is shown anyway
                yield path
            if name in folders and (is_secret or name in ("node_modules", "site-packages")):
                folders.remove(name)


def _is_open_run(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and is_run(folder)
