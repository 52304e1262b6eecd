"""A sandbox whose folders can appear at any place, for tasks that were written for a container."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from treadle.tasks.sandbox import bwrap
from treadle.tasks.sandbox.limits import SandboxResult
from treadle.tasks.sandbox.sandbox import Sandbox

MAX_PROCESSES = 64
ENTER_FOLDER_SCRIPT = 'cd "$0" && exec env -- "$@"'


class MountingSandbox(Sandbox):
    """Each command sees only those of the sandbox's folders that are mounted for it."""

    def new_folder(self, copy_of: Path | None = None) -> Path:
        """Make a folder that commands may write in, and that lasts as long as the sandbox."""
        folder = Path(tempfile.mkdtemp(dir=self._limits.folder))
        if copy_of is not None:
            # Links stay links, so that none brings in a file from elsewhere on this machine.
            shutil.copytree(copy_of, folder, symlinks=True, dirs_exist_ok=True)
        folder.chmod(0o755)
        if self._user is not None:
            for path in (folder, *folder.rglob("*")):
                os.chown(path, uid=self._user, gid=-1, follow_symlinks=False)
        return folder

    def run_with(
        self,
        command: Sequence[str],
        *,
        mounts: Mapping[str, Path],
        workdir: str,
        variables: Mapping[str, str],
        seconds: float,
        stdin: str = "",
    ) -> SandboxResult:
        """Run a program in `workdir`. No place of `mounts` may lie inside another."""
        prefix = bwrap.command_prefix(
            self._folder,
            self._user,
            memory_bytes=self._limits.memory_bytes,
            processes=MAX_PROCESSES,
            mounts=mounts,
        )
        # The variables are set inside, where they have no effect on bubblewrap itself.
        assignments = [f"{name}={value}" for name, value in variables.items()]
        entry = ["/bin/sh", "-c", ENTER_FOLDER_SCRIPT, workdir, *assignments]
        limits = replace(self._limits, seconds=seconds)
        return self._run_process([*prefix, *entry, *command], stdin, limits)
