"""The files that a sandboxed command sees, each at its usual path and read-only.

They start from a skeleton: a folder that stands for `/` and holds copies of the agent's code.
Installed programs and the paths that the user named are mounted on it. Where those hold something
that must be hidden, the skeleton is mounted again on top of it.
"""

import os
import shutil
import stat
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from treadle.errors import UserError
from treadle.tasks.commands.agent_files import (
    SECRET_NAME,
    agent_files_in,
    is_code,
    is_run_folder,
    looks_secret,
)
from treadle.tasks.commands.dependencies import CommandDependencies
from treadle.tasks.sandbox import bwrap

AGENT_HOME = "/home/agent"
MAX_CODE_FILES = 50_000
# Files and folders in which programs keep keys.
KEY_STORES = (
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
    ".netrc",
    ".npmrc",
    ".pypirc",
    ".pgpass",
    ".bash_history",
    ".zsh_history",
    "huggingface/token",
)


class SandboxFilesystem:
    """The file system for one command, which all of its episodes in a process share."""

    def __init__(
        self,
        skeleton: Path,
        dependencies: CommandDependencies,
        readable: Sequence[Path],
        private: Collection[Path],
    ) -> None:
        """Fill the empty folder `skeleton`.

        The user has named the `readable` paths. `private` ones stay hidden, unless named too.
        """
        self._skeleton = skeleton
        self._mounts: dict[Path, Path] = {}  # what is mounted, by its place in the sandbox
        self.search_path = dependencies.search_path

        for path in readable:
            if path.is_file() and os.access(path, os.X_OK):
                dependencies.add_program(path)
        named = {dependencies.follow_links(path) for path in readable}
        private = {path for path in private if path not in named}

        self._copy_agent(dependencies, private)
        for path in dependencies.installed:
            self._mount(path)
        hidden = {*private, *map(Path, bwrap.PROJECT_FOLDERS)}
        for path in named:
            secrets = set(_secrets_within(path))
            hidden |= secrets
            self._show(path, hidden=private | secrets)
        for path in sorted(hidden - named):
            self._hide(path)
        self._finish_skeleton(dependencies.links)

    def mount_arguments(self) -> list[str]:
        """Return bubblewrap's arguments for these files. The sandbox must have its /tmp already."""
        arguments = []
        for entry in (*self._skeleton.iterdir(), *self._in_skeleton("/tmp").iterdir()):
            name = f"/{entry.relative_to(self._skeleton)}"
            is_made_for_each_sandbox = name in ("/tmp", "/dev", "/proc")
            if entry.is_symlink():
                arguments += ["--symlink", str(entry.readlink()), name]
            elif not is_made_for_each_sandbox:
                arguments += ["--ro-bind", str(entry), name]

        # In sorted order, a folder comes before all that is within it.
        for place, source in sorted(self._mounts.items()):
            is_shown_already = source == place and self._shows_original(place.parent)
            if place.exists() and not is_shown_already:
                arguments += ["--ro-bind", str(source), str(place)]
        return arguments

    def _in_skeleton(self, path: Path | str) -> Path:
        return self._skeleton / Path(path).relative_to("/")

    def _shows_original(self, path: Path) -> bool:
        """Say whether the innermost mount around a path is this machine's, not the skeleton's."""
        for place in (path, *path.parents):
            if place in self._mounts:
                return self._mounts[place] == place
        return False

    def _copy_agent(self, dependencies: CommandDependencies, private: Collection[Path]) -> None:
        for file in dependencies.named_files:
            if _may_copy_named_file(file, private):
                self._copy(file)
        for folder in dependencies.code_folders:
            if dependencies.is_installed(folder) or folder in private or is_run_folder(folder):
                continue
            for count, file in enumerate(agent_files_in(folder, private), start=1):
                if count > MAX_CODE_FILES:
                    raise UserError(
                        f"command: {folder} has too many source files. "
                        "Give the agent its own folder."
                    )
                self._copy(file)

    def _copy(self, file: Path) -> None:
        copy = self._in_skeleton(file)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, copy)
        copy.chmod(0o755 if os.access(file, os.X_OK) else 0o644)

    def _make_mount_point(self, path: Path) -> None:
        mount_point = self._in_skeleton(path)
        mount_point.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            mount_point.mkdir(exist_ok=True)
        else:
            mount_point.touch()

    def _mount(self, path: Path) -> None:
        self._make_mount_point(path)
        self._mounts[path] = path

    def _show(self, path: Path, hidden: Collection[Path]) -> None:
        """Mount a path that the user named, or else copy what is in it and not `hidden`."""
        if _can_mount(path):
            self._mount(path)
        elif path.is_file():
            self._copy(path)
        elif path.is_dir() and not self._skeleton.is_relative_to(path):
            self._make_mount_point(path)
            for child in path.iterdir():
                if child not in hidden and not child.is_symlink():
                    self._show(child, hidden)
        else:
            raise UserError(
                f"command_paths: {path} cannot be shown whole. "
                "Name what the command needs within it."
            )

    def _hide(self, path: Path) -> None:
        if not (path.exists() and self._shows_original(path)):
            return
        self._make_mount_point(path)
        cover = self._in_skeleton(path)
        if path.is_file() and cover.stat().st_size == 0:
            # An empty file that could be read would pass for the real one.
            cover.chmod(0)
        self._mounts[path] = cover

    def _finish_skeleton(self, links: dict[Path, Path]) -> None:
        # These are the mount points for what each episode adds.
        for place in ("/tmp", "/etc", AGENT_HOME, bwrap.WORK_FOLDER):
            self._in_skeleton(place).mkdir(parents=True, exist_ok=True)
        for place in ("/etc/passwd", "/etc/group"):
            self._in_skeleton(place).touch()

        for link in links:
            self._in_skeleton(link).parent.mkdir(parents=True, exist_ok=True)
        # The command must be able to enter the folders, whatever the umask is.
        for folder, _, _ in os.walk(self._skeleton):
            Path(folder).chmod(0o755)
        # Links come last, so that nothing is ever written through one.
        for link, target in links.items():
            if not self._in_skeleton(link).exists():
                self._in_skeleton(link).symlink_to(target)


def _may_copy_named_file(file: Path, private: Collection[Path]) -> bool:
    """Say whether being on the command line is enough for a file to be shown."""
    if is_code(file) or os.access(file, os.X_OK):
        return True
    if any(place in private for place in (file, *file.parents)):
        return False
    if any(map(is_run_folder, file.parents)):
        return False
    is_in_a_key_store = any(f"/{store}/" in f"{file}/" for store in KEY_STORES)
    return not (is_in_a_key_store or looks_secret(file))


def _can_mount(path: Path) -> bool:
    if path in (Path("/"), Path("/tmp")):
        # The sandbox has its own of these two.
        return False
    if os.geteuid() != 0:
        return True
    # Under root a command runs as another user, who cannot read what is only for its owner.
    needed = stat.S_IROTH
    if path.is_dir():
        needed |= stat.S_IXOTH
    return path.stat().st_mode & needed == needed


def _secrets_within(root: Path) -> Iterator[Path]:
    """Yield the key stores, key files and run folders below a folder that the user named."""
    for parent, folder_names, file_names in os.walk(root):
        secrets = []
        for name in list(folder_names):
            folder = Path(parent, name)
            if _is_secret_folder(folder):
                secrets.append(folder)
                folder_names.remove(name)
            elif name in ("node_modules", "site-packages"):
                folder_names.remove(name)
        for name in file_names:
            file = Path(parent, name)
            if _is_secret_file(file):
                secrets.append(file)
        # A link needs no hiding, since it can lead only to what is shown anyway.
        yield from (path for path in secrets if not path.is_symlink())


def _is_secret_folder(folder: Path) -> bool:
    if _is_key_store(folder):
        return True
    return os.access(folder, os.X_OK) and is_run_folder(folder)


def _is_secret_file(file: Path) -> bool:
    if _is_key_store(file):
        return True
    return bool(SECRET_NAME.search(file.name)) and not is_code(file)


def _is_key_store(path: Path) -> bool:
    if path.name.startswith(".env"):
        return True
    return any(str(path).endswith(f"/{store}") for store in KEY_STORES)
